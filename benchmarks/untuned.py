"""Write the task directories on which no default was tuned. `everlearn compare` then runs them.

    python benchmarks/untuned.py FIVE FASHION OUT

FIVE holds the five tasks of the benchmark. FASHION holds the four .gz files of Fashion-MNIST.
OUT gets few/ (5 images a class), many/ (20 small tasks) and other/ (products and defects).
"""

import argparse
import gzip
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

TASKS = ["scenes", "birds", "flowers", "aircraft", "cars"]
SUBSET_COUNT, SUBSET_CLASS_COUNT = 4, 5
IMAGES_PER_CLASS = {"train": 40, "test": 50}
DEFECTS = ["sound", "scratch", "crack", "pits", "stain", "dent"]
IMAGE_SIZE = 152


def copy_classes(task, classes, target, train_count, test_count=None):
    """Copy the first images of each of `classes`, up to the counts, from `task` to `target`."""
    for split, count in [("train", train_count), ("test", test_count)]:
        for name in classes:
            (target / split / name).mkdir(parents=True)
            for file in sorted((task / split / name).iterdir())[:count]:
                shutil.copy(file, target / split / name)


def write_subsets(five, out):
    """Write the few-image tasks and the small tasks to `out`."""
    for index, name in enumerate(TASKS):
        classes = sorted(directory.name for directory in (five / name / "train").iterdir())
        copy_classes(five / name, classes, out / "few" / name, train_count=5)
        for subset_index in range(SUBSET_COUNT):
            target = out / "many" / f"{subset_index * len(TASKS) + index + 1:02}-{name}"
            copy_classes(
                five / name,
                classes[subset_index::SUBSET_COUNT][:SUBSET_CLASS_COUNT],
                target,
                15,
                20,
            )


def write_task(target, split, examples):
    """Write up to `IMAGES_PER_CLASS[split]` of `examples` for each label to `target`."""
    label_counts = Counter()
    for image, label in examples:
        label_counts[label] += 1
        if label_counts[label] <= IMAGES_PER_CLASS[split]:
            (target / split / label).mkdir(parents=True, exist_ok=True)
            image.save(target / split / label / f"{label_counts[label]}.png")


def read_fashion_mnist(fashion, split):
    """Return the (image, label) pairs of `split` from the directory `fashion`."""

    def read_idx(kind, header_size):
        file = fashion / f"{'t10k' if split == 'test' else split}-{kind}-ubyte.gz"
        return np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header_size)

    images = read_idx("images-idx3", 16).reshape(-1, 28, 28)
    return zip(map(Image.fromarray, images), map(str, read_idx("labels-idx1", 8)), strict=True)


def draw_surface(defect, rng):
    """Draw brushed metal under uneven light, with one faint defect at a random position."""

    def sample_noise(row_count, column_count):
        coarse = Image.fromarray(rng.normal(size=(row_count, column_count)).astype(np.float32))
        return np.asarray(coarse.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC))

    mask = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE))
    draw, center = ImageDraw.Draw(mask), rng.uniform(20, IMAGE_SIZE - 20, 2)
    direction = rng.normal(size=2)
    if defect in ("scratch", "crack"):
        jitter = rng.normal(scale=2.5 if defect == "crack" else 0, size=(12, 2))
        draw.line(
            (center + (4 * direction / np.hypot(*direction) + jitter).cumsum(0)).ravel().tolist(),
            255,
        )
    elif defect == "pits":
        for position in rng.normal(center, 8, (8, 2)):
            draw.circle(position.tolist(), 1.2, 255)
    elif defect in ("stain", "dent"):
        draw.circle(center.tolist(), rng.uniform(5, 14), 160)
        mask = mask.filter(ImageFilter.GaussianBlur(3))
    defect_mask = np.asarray(mask) / 255
    if defect == "dent":  # Lit from one side.
        defect_mask = defect_mask - np.roll(defect_mask, 4, axis=0)
    metal = (
        rng.uniform(100, 170)
        + 10 * sample_noise(3, 3)
        + 7 * sample_noise(IMAGE_SIZE, 10)
        + 4 * sample_noise(IMAGE_SIZE, IMAGE_SIZE)
    )
    return Image.fromarray(
        (metal - rng.uniform(25, 60) * defect_mask).clip(0, 255).astype(np.uint8)
    )


def main():
    """Parse the arguments and write the task directories."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["five", "fashion", "out"]:
        parser.add_argument(name, type=Path)
    args = parser.parse_args()

    write_subsets(args.five, args.out)
    rng = np.random.default_rng(0)
    for split, count in IMAGES_PER_CLASS.items():
        write_task(args.out / "other" / "products", split, read_fashion_mnist(args.fashion, split))
        surfaces = ((draw_surface(defect, rng), defect) for defect in DEFECTS * count)
        write_task(args.out / "other" / "defects", split, surfaces)


if __name__ == "__main__":
    main()
