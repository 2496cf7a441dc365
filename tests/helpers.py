"""Synthetic image data, model snapshots and parametrization helpers."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from everlearn.storage.serialization import serialize_model


def mark_slow_except(values, *fast_values):
    """Return `values` as test parameters, marked slow unless they are in `fast_values`."""
    return [
        pytest.param(value, marks=[] if value in fast_values else pytest.mark.slow)
        for value in values
    ]


def serialize_state(model):
    """Return the model's network and method states as bytes."""
    return serialize_model(model.network, model.state.states)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".lock"}


def write_class_images(directory, image_count, color, rng):
    directory.mkdir(parents=True)
    for index in range(image_count):
        height, width = rng.integers(36, 56, size=2)
        pixels = color + rng.normal(0, 12, size=3) + rng.normal(0, 25, size=(height, width, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / f"{index}.png")


def write_task_images(root, classes, *, train=10, test=4, seed=0):
    """Write noisy images of one color per class, separable even with a random backbone."""
    rng = np.random.default_rng(seed)
    colors = rng.permutation(np.array(list(np.ndindex(2, 2, 2)))) * 150 + 50
    for name, color in zip(classes, colors, strict=False):
        write_class_images(root / "train" / name, train, color, rng)
        if test:
            write_class_images(root / "test" / name, test, color, rng)
    return root


def draw_polygons(rng):
    """Return an image of random polygons, with no near-duplicate and no class signal."""
    image = Image.new("RGB", (96, 96), tuple(rng.integers(256, size=3)))
    for _ in range(8):
        points = rng.integers(96, size=6).tolist()
        ImageDraw.Draw(image).polygon(points, tuple(rng.integers(256, size=3)))
    return image


def save_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
