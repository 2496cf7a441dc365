"""Time whole processes of everlearn and Avalanche, as medians of three alternating runs.

    python -m venv peer && peer/bin/pip install avalanche-lib==0.6.0 timm setuptools
    python benchmarks/speed.py DATA --avalanche peer/bin/python --out speed.json

DATA holds full_size/{first,second} and five/. Avalanche gets everlearn's allocator settings,
memory layout and precision. Runs that --out already holds are kept, so it can be continued:
name a new file when the code, the data or the machine changes.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

import torch

from everlearn.utils.device import has_bfloat16

EVERLEARN = [sys.executable, "-m", "everlearn"]
ALLOCATOR_SETTINGS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**30)}
BACKBONE = "resnet18.tv_in1k"
FIVE_TASKS = ["scenes", "birds", "flowers", "aircraft", "cars"]
METHODS_BY_STRATEGY = {
    "lwf": ["lwf", "afa"],
    "finetune": ["finetune"],
    "ewc": ["ewc"],
    "mas": ["mas"],
}
EQUAL_WORK_EPOCHS, EQUAL_WORK_IMAGE_SIZE = 6, 128
SEQUENCE_EPOCHS, SEQUENCE_IMAGE_SIZE = 3, 96
RUN_COUNT = 3
LEARNING_RATES, STRENGTHS = [3e-5, 1e-5, 1e-4], [1, 4, 16]


def run_timed(*command):
    """Run `command`, and return its duration and output. Exit if it fails."""
    start_time, environment = time.perf_counter(), os.environ | ALLOCATOR_SETTINGS
    process = subprocess.run(list(map(str, command)), env=environment, capture_output=True)
    if process.returncode:
        sys.exit(process.stderr.decode())
    return {"seconds": time.perf_counter() - start_time, "output": process.stdout.decode()}


def parse_avalanche_accuracy(result):
    """Return the mean of the accuracies that with_avalanche.py printed."""
    return fmean(json.loads(result["output"].splitlines()[-1]))


class SpeedBenchmark:
    """Runs the measurements, and caches their results in the file `args.out`."""

    def __init__(self, args, working_directory):
        self.args, self.working_directory = args, working_directory
        self.results = json.loads(args.out.read_text()) if args.out.exists() else {}
        self.two_tasks = [args.data / "full_size" / name for name in ["first", "second"]]
        self.five_tasks = [args.data / "five" / name for name in FIVE_TASKS]

    def run_cached(self, name, *command):
        """Return the result stored under `name`, running `command` if there is none."""
        if (key := f"{name}, {self.args.precision}") not in self.results:
            self.results[key] = run_timed(*command)
            self.args.out.write_text(json.dumps(self.results, indent=1))
        return self.results[key]

    def run_everlearn(self, name, *arguments):
        """Return the cached result of the everlearn command."""
        precision = ["--precision", self.args.precision]
        return self.run_cached(f"everlearn {name}", *EVERLEARN, *arguments, *precision)

    def run_avalanche(self, name, *arguments):
        """Return the cached result of with_avalanche.py."""
        program = [self.args.avalanche, Path(__file__).with_name("with_avalanche.py")]
        options = ["--backbone", BACKBONE, "--precision", self.args.precision]
        return self.run_cached(f"avalanche {name}", *program, *arguments, *options)

    def add_with_avalanche(self, name, strategy, epochs, worker_count):
        """Learn the second task. With no epochs, the first leaves a head and its importances."""
        options = ["--epochs", 0, epochs, "--image-size", EQUAL_WORK_IMAGE_SIZE]
        options += ["--workers", worker_count]
        return self.run_avalanche(name, strategy, *self.two_tasks, *options)

    def add_with_everlearn(self, name, method):
        """Learn the second task, on a copy of a model that has the first task's head."""
        base, (first, second) = self.working_directory / "base", self.two_tasks
        if not base.exists():
            options = ["--backbone", BACKBONE, "--no-pretrained-task", "--method", "features"]
            options += ["--image-size", EQUAL_WORK_IMAGE_SIZE]
            run_timed(*EVERLEARN, "add", base, first, *options)
        # Avalanche holds no image out, always flips, and doesn't check the result against chance.
        options = ["--freeze", "none", "--epochs", EQUAL_WORK_EPOCHS, "--validation", 0]
        options += ["--flip", "--force", "--method", method, "--sample", f"first={first}"]
        model = shutil.copytree(base, self.working_directory / name)
        return self.run_everlearn(name, "add", model, second, *options)

    def select_worker_count(self, task, image_size):
        """Return the number of loader workers with which Avalanche learns `task` fastest."""

        def time_epoch(count):
            options = ["--epochs", 1, "--image-size", image_size, "--workers", count]
            name = f"{count} workers on {task.name}"
            return self.run_avalanche(name, "finetune", task, *options)["seconds"]

        return min(sorted({0, 1, min(os.process_cpu_count(), 8)}), key=time_epoch)

    def measure_equal_work(self):
        """Print each method's speedup over Avalanche, with the same layers and epochs."""
        worker_count = self.select_worker_count(self.two_tasks[1], EQUAL_WORK_IMAGE_SIZE)
        for strategy, methods in METHODS_BY_STRATEGY.items():
            peer_runs, runs = [], {method: [] for method in methods}
            for index in range(RUN_COUNT):
                name = f"{strategy} {index}"
                peer_runs.append(
                    self.add_with_avalanche(name, strategy, EQUAL_WORK_EPOCHS, worker_count)
                )
                for method in methods:
                    runs[method].append(self.add_with_everlearn(f"{method} {index}", method))
            for method in methods:
                print_speedup(method, runs[method], peer_runs)

    def run_avalanche_sequence(self, name, tasks, learning_rate, strength, *options):
        """Return the result of Avalanche's LwF on `tasks`, each scored after every task."""
        options = ["--rate", learning_rate, "--strength", strength, "--score", *options]
        options += ["--image-size", SEQUENCE_IMAGE_SIZE, "--freeze", "layer2"]
        options += ["--epochs", *[SEQUENCE_EPOCHS] * len(tasks)]
        options += ["--workers", self.select_worker_count(self.five_tasks[0], SEQUENCE_IMAGE_SIZE)]
        return self.run_avalanche(name, "lwf", *tasks, *options)

    def tune_avalanche(self):
        """Return the best learning rate and strength on the last three tasks' validation images."""

        def compute_accuracy(*settings):
            name, tasks = f"tuning {settings}", self.five_tasks[-3:]
            result = self.run_avalanche_sequence(name, tasks, *settings, "--validation")
            print(f"{name}: {parse_avalanche_accuracy(result):.1%}", flush=True)
            return parse_avalanche_accuracy(result)

        strength = max(STRENGTHS, key=lambda each: compute_accuracy(LEARNING_RATES[0], each))
        return max(LEARNING_RATES, key=lambda each: compute_accuracy(each, strength)), strength

    def measure_five_tasks(self):
        """Print the time and accuracy of afa-plus, lda and Avalanche's LwF on the five tasks."""
        settings, peer_runs, runs = self.tune_avalanche(), [], {"afa-plus": [], "lda": []}
        for index in range(RUN_COUNT):
            peer_runs.append(
                self.run_avalanche_sequence(
                    f"five {index}", self.five_tasks, *settings, "--seed", index
                )
            )
            for method, results in runs.items():
                name = f"five {method} {index}"
                options = ["--backbone", BACKBONE, "--image-size", SEQUENCE_IMAGE_SIZE, "--json"]
                options += ["--seed", index, "--methods", method, "--no-pretrained-task"]
                options += ["--out", self.working_directory / name]
                results.append(self.run_everlearn(name, "compare", *self.five_tasks, *options))
        peer_accuracy = fmean(map(parse_avalanche_accuracy, peer_runs))
        for method, results in runs.items():
            summaries = [s for result in results for s in json.loads(result["output"])["summary"]]
            accuracy = fmean(
                s["metrics"]["final_mean"]["mean"] for s in summaries if s["method"] == method
            )
            label = f"five tasks, {method} at {accuracy:.1%} against {peer_accuracy:.1%}"
            print_speedup(label, results, peer_runs)


def print_speedup(label, runs, peer_runs):
    """Print the median seconds of `runs` and of `peer_runs`, and their ratio."""
    seconds, peer_seconds = (median(run["seconds"] for run in each) for each in (runs, peer_runs))
    ratio = peer_seconds / seconds
    print(f"{label}: {seconds:.0f} s against {peer_seconds:.0f} s, {ratio:.2f}x", flush=True)


def main():
    """Parse the arguments, run the benchmark and print its results."""
    names = ["equal_work", "five_tasks"]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--avalanche", required=True, help="The Python that has avalanche-lib.")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--precision",
        choices=["bfloat16", "float32"],
        default="bfloat16" if has_bfloat16(device) else "float32",
    )
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as working_directory:
        benchmark = SpeedBenchmark(args, Path(working_directory))
        for name in args.only:
            getattr(benchmark, f"measure_{name}")()


if __name__ == "__main__":
    main()
