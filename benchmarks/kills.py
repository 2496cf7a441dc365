"""Kill `everlearn add` at random times, and check that nothing is ever lost.

    python benchmarks/kills.py --kills 100

After each SIGKILL the model must open, and be the one from before or after the add. The same
command must then end with tensors bit-identical to an uninterrupted run's. Every third kill targets
the milliseconds in which the model is written, and every fourth add is a model's first.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

import everlearn
from everlearn.cli import main as run_cli
from everlearn.storage import atomic_io
from everlearn.storage.model_directory import contains_model, list_checkpoints
from everlearn.training import checkpointing

OPTIONS = ["--method", "afa", "--epochs", "3", "--batch-size", "8", "--device", "cpu", "--force"]
OPTIONS += ["--backbone", "test_resnet", "--image-size", "48"]


def create_seeded_model(create_model, name, **options):
    """Call `create_model` with seeded random weights."""
    torch.manual_seed(0)
    return create_model(name, **options | {"pretrained": False})


def run_add(model_directory, data):
    """Run `everlearn add` silently with frequent checkpoints, and exit with its code."""
    timm.create_model = partial(create_seeded_model, timm.create_model)  # No download is needed.
    checkpointing.MIN_SAVE_INTERVAL_SECONDS, checkpointing.WORK_TO_SAVE_TIME_RATIO = 0, 3
    sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    sys.exit(run_cli(["add", str(model_directory), str(data), *OPTIONS]))


def start_add(model_directory, data):
    """Start `run_add` in a new process, and return the process."""
    process = multiprocessing.Process(target=run_add, args=(model_directory, data))
    process.start()
    return process


def complete_add(model_directory, data):
    """Run an uninterrupted add, and return its duration in seconds."""
    start_time, process = time.perf_counter(), start_add(model_directory, data)
    process.join()
    assert process.exitcode == 0, f"add failed on {model_directory}"
    return time.perf_counter() - start_time


def read_model_signature(model_directory):
    """Return the tasks and the checksum, which loading verifies, or None without a model."""
    if not contains_model(model_directory):
        return None
    model = everlearn.load(model_directory)
    return model.manifest.tasks, model.manifest.checksum


def write_synthetic_task(root, seed):
    """Write three classes of noisy single-color images to `root`, and return it."""
    rng = np.random.default_rng(seed)
    for label, color in enumerate(rng.integers(256, size=(3, 3))):
        (root / str(label)).mkdir(parents=True)
        for index in range(10):
            pixels = (color + rng.normal(0, 40, (56, 56, 3))).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(root / str(label) / f"{index}.png")
    return root


def kill_add(process, model_directory, seconds, during_write, rng):
    """Kill `process`, and return the phase that its directory indicates, or None if it finished."""
    while (
        during_write
        and process.is_alive()
        and not (model_directory / atomic_io.PENDING_MANIFEST_NAME).exists()
    ):
        pass
    time.sleep(rng.uniform(0, 0.004 if during_write else seconds))
    process.kill()
    process.join()
    if process.exitcode == 0:
        return None
    if (model_directory / atomic_io.PENDING_MANIFEST_NAME).exists():
        return "writing the model"
    if (model_directory / atomic_io.PARTIAL_FILE_NAME).exists():
        return "writing a checkpoint or the manifest"
    return "between writes" if list_checkpoints(model_directory) else "before or after all writes"


def main():
    """Parse the arguments, run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["everlearn.model", "everlearn.cli"])
    torch.set_num_threads(1)  # This process only checks, and shouldn't spin beside the add.
    rng, phase_counts = random.Random(args.seed), Counter()

    with tempfile.TemporaryDirectory() as name:
        working_directory = Path(name)
        tasks = [
            write_synthetic_task(working_directory / task, seed)
            for seed, task in enumerate(["first", "second"])
        ]
        complete_add(working_directory / "one", tasks[0])
        seconds = complete_add(
            shutil.copytree(working_directory / "one", working_directory / "two"), tasks[1]
        )
        signatures = [
            None,
            read_model_signature(working_directory / "one"),
            read_model_signature(working_directory / "two"),
        ]

        while (kill_count := phase_counts.total()) < args.kills:
            model_directory, task_index = (
                working_directory / "model",
                0 if kill_count % 4 == 3 else 1,
            )
            shutil.rmtree(model_directory, ignore_errors=True)
            if task_index:
                shutil.copytree(working_directory / "one", model_directory)
            phase = kill_add(
                start_add(model_directory, tasks[task_index]),
                model_directory,
                seconds,
                kill_count % 3 == 2,
                rng,
            )
            actual = read_model_signature(model_directory)
            assert actual in signatures[task_index : task_index + 2], f"damaged {phase}"
            if actual == signatures[task_index]:
                complete_add(model_directory, tasks[task_index])
            assert read_model_signature(model_directory) == signatures[task_index + 1], (
                f"different result after a kill {phase}"
            )
            if task_index:
                everlearn.undo(model_directory)
                assert read_model_signature(model_directory) == signatures[1], (
                    f"undo was lost after a kill {phase}"
                )
            phase_counts.update([phase] if phase else [])
    print(f"{args.kills} kills, no model damaged, and every result was bit-identical.")
    for phase, count in phase_counts.most_common():
        print(f"{count:4} {phase}")


if __name__ == "__main__":
    main()
