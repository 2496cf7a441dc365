"""Time whole commands beside those of another checkout, as medians of alternating runs.

    git worktree add ../released 0e82262
    python benchmarks/release.py CARS-49/train --baseline ../released

The directory's first classes supply the photos. It needs Linux, and nothing else running.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

SOURCE = Path(__file__).parents[1] / "src"
SMALL_CLASS_SIZE = 5


def link_photos(source, directory, image_count, class_size=None):
    """Fill `directory` with symlinks to `image_count` photos, class by class, and return it."""
    classes = (sorted(each.iterdir())[:class_size] for each in sorted(source.iterdir()))
    for path in [path for paths in classes for path in paths][:image_count]:
        (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        (directory / path.parent.name / path.name).symlink_to(path.resolve())
    return directory


def run_python(source, *arguments):
    """Run Python on the package in `source`, and return its wall-clock and CPU seconds."""
    start_time, start_cpu = time.perf_counter(), sum(os.times()[2:4])
    command, environment = [sys.executable, *map(str, arguments)], {"PYTHONPATH": str(source)}
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    return time.perf_counter() - start_time, sum(os.times()[2:4]) - start_cpu


def print_medians(title, commands, run_count, outputs=()):
    """Run `commands` in turn `run_count` times, deleting `outputs` before each round."""
    seconds = {name: [] for name in commands}
    for _ in range(run_count):
        for directory in outputs:
            shutil.rmtree(directory, ignore_errors=True)
        for name, command in commands.items():
            seconds[name].append(run_python(*command))
            print(
                f"  {name}: {seconds[name][-1][0]:.1f} s, CPU {seconds[name][-1][1]:.1f} s",
                flush=True,
            )
    for name, runs in seconds.items():
        wall, cpu = map(median, zip(*runs, strict=True))
        print(f"{title}, {name}: {wall:.1f} s, CPU {cpu:.1f} s", flush=True)


def main():
    """Parse the arguments, run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="A directory of class directories.")
    parser.add_argument("--baseline", type=Path, required=True, help="The other checkout.")
    parser.add_argument("--counts", type=int, nargs="+", default=[20, 1000])
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    variants = {
        "baseline": (args.baseline / "src", []),
        "default": (SOURCE, []),
        "126 pixels": (SOURCE, ["--image-size", 126]),
    }
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for count in args.counts:
            class_size = SMALL_CLASS_SIZE if count < 100 else None
            data = link_photos(args.images, root / str(count), count, class_size)
            commands = {
                name: [source, "-m", "everlearn", "add", root / name, data, *options]
                for name, (source, options) in variants.items()
            }
            print_medians(f"add {count}", commands, args.runs, [root / name for name in variants])
        photo = next(data.glob("*/*"))
        commands = {
            name: [source, "-m", "everlearn", "predict", root / name, photo]
            for name, (source, _) in variants.items()
        }
        commands["importing torch and timm"] = [SOURCE, "-c", "import torch, timm"]
        print_medians("predict 1", commands, args.runs)


if __name__ == "__main__":
    main()
