"""Time and peak memory of the commands and the library, from 20 images to 50,000.

    python benchmarks/scale.py DATA/five/cars/train --counts 20 5000 50000
    python benchmarks/scale.py DATA/five/cars/train --counts 20 200 --megapixels 12

The directory's images are symlinked repeatedly to reach each count. Every add is one epoch of the
default method. The backbone has random weights, and is tiny unless another is named, so that data
handling dominates. It needs Linux.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CLASS_COUNT = 10
CREATE_SCRIPT = """
import sys, everlearn
everlearn.create(sys.argv[2], image_size=int(sys.argv[3]), pretrained=False).save(sys.argv[1])
"""
LIBRARY_SCRIPT = """
import sys, time, everlearn.model
def print_duration(name, function):
    start_time = time.perf_counter()
    result = function()
    print(f"{name} {time.perf_counter() - start_time:.2f} s", end=", ")
    return result
model_directory, data = sys.argv[1:]
model = print_duration("load", lambda: everlearn.load(model_directory))
print_duration("add", lambda: model.add("task", data, epochs=1, validation=0, force=True))
print_duration("save", lambda: model.save(model_directory))
print_duration("predict", lambda: model.predict(data))
print_duration("evaluate", lambda: model.evaluate(data))
print_duration("undo", lambda: everlearn.undo(model_directory))
"""


def measure_process(*arguments, stdout=subprocess.DEVNULL):
    """Run Python with `arguments`, and return its duration and peak memory as text."""
    start_time = time.perf_counter()
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)], stdout=stdout, stderr=errors
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(errors.read().decode())
    return f"{time.perf_counter() - start_time:.1f} s in {usage.ru_maxrss * 1024 / 1e9:.2f} GB"


def write_enlarged_image(image_path, megapixels, file):
    """Add noise, so that the file size and decoding time match a camera image's."""
    from PIL import Image

    height = round((megapixels * 1e6 * 3 / 4) ** 0.5)
    large = Image.open(image_path).convert("RGB").resize((height * 4 // 3, height))
    Image.blend(large, Image.effect_noise(large.size, 40).convert("RGB"), 0.15).save(
        file, quality=92
    )
    return file


def link_task(directory, classes, image_count):
    """Fill `directory` with `image_count` symlinks to the images in `classes`, and return it."""
    for index in range(image_count):
        images = classes[index % len(classes)]
        image_path = images[index // len(classes) % len(images)]
        link = directory / str(index % len(classes)) / f"{index}{image_path.suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(image_path.resolve())
    return directory


def main():
    """Parse the arguments, run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="A directory of class directories.")
    parser.add_argument("--counts", type=int, nargs="+", required=True)
    parser.add_argument("--megapixels", type=float, help="Enlarge one image of each class.")
    parser.add_argument("--backbone", default="test_resnet")
    parser.add_argument("--image-size", type=int, default=96)
    parser.add_argument("--only", nargs="+", help="Only these commands, and no library call.")
    args = parser.parse_args()
    classes = [
        sorted(directory.iterdir()) for directory in sorted(args.images.iterdir())[:CLASS_COUNT]
    ]

    with tempfile.TemporaryDirectory() as name:
        working_directory = Path(name)
        if args.megapixels:
            files = (working_directory / f"{index}.jpg" for index in range(CLASS_COUNT))
            classes = [
                [write_enlarged_image(images[0], args.megapixels, next(files))]
                for images in classes
            ]
        measure_process(
            "-c", CREATE_SCRIPT, working_directory / "base", args.backbone, args.image_size
        )
        for image_count in args.counts:
            data = link_task(working_directory / f"data{image_count}", classes, image_count)
            model_directory = shutil.copytree(
                working_directory / "base", working_directory / f"command{image_count}"
            )
            onnx_file = working_directory / "model.onnx"
            commands = [
                ["add", model_directory, data, "--epochs", 1, "--validation", 0, "--force"],
                ["predict", model_directory, data],
                ["evaluate", model_directory, data],
                ["evaluate", model_directory, data, "--report", working_directory / "report.html"],
                ["embed", model_directory, data, "--out", working_directory / "embeddings.npz"],
                ["audit", data, "--backbone", args.backbone, "--image-size", args.image_size],
                ["export", model_directory, onnx_file],
                ["predict", onnx_file, data, "--jsonl"],
                ["copy", model_directory, working_directory / f"copy{image_count}"],
                ["info", model_directory],
                ["undo", model_directory],
            ]
            times = [
                f"{command[0]} {measure_process('-m', 'everlearn', *command)}"
                for command in commands
                if not args.only or command[0] in args.only
            ]
            print(f"{image_count} images, command:", ", ".join(times), flush=True)
            if args.only:
                continue
            print(f"{image_count} images, library:", end=" ", flush=True)
            model_directory = shutil.copytree(
                working_directory / "base", working_directory / f"library{image_count}"
            )
            print(
                "all",
                measure_process("-c", LIBRARY_SCRIPT, model_directory, data, stdout=None),
                flush=True,
            )


if __name__ == "__main__":
    main()
