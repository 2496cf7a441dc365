"""Synthetic tasks for the demo: a shape, a digit or a letter on a background of random lines."""

import colorsys
import math
import random
from dataclasses import dataclass

from PIL import Image, ImageDraw, ImageFont

from everlearn.data.types import Example, Split, SplitIndex

IMAGE_SIZE = 96
IMAGES_PER_CLASS = {"train": 80, "test": 40}
# Corner count, and the concavity of each edge as a fraction of its distance from the center.
SHAPES = {
    "triangle": (3, 0.0),
    "square": (4, 0.0),
    "pentagon": (5, 0.0),
    "circle": (24, 0.0),
    "spark": (4, 0.5),
    "star": (5, 0.5),
    "flake": (6, 0.5),
    "sun": (9, 0.3),
}


@dataclass(frozen=True)
class SyntheticShapes:
    """A data source that renders its images deterministically from its name."""

    name: str
    classes: tuple[str, ...]
    description: str = "synthetic demo data"

    def list_split(self, split: Split) -> SplitIndex | None:
        """Render the examples of `split`, or return None if there is no such split."""
        if split not in IMAGES_PER_CLASS:
            return None
        rng = random.Random(f"{self.name} {split}")
        labels = self.classes * IMAGES_PER_CLASS[split]
        return SplitIndex([Example(_draw_image(label, rng), label) for label in labels], [])


DEMO_TASKS = (
    SyntheticShapes("shapes", tuple(SHAPES)),
    SyntheticShapes("digits", tuple("0123456789")),
    SyntheticShapes("letters", tuple("AEFHKMNRWX")),
)


def _draw_image(label: str, rng: random.Random) -> Image.Image:
    def sample_color(min_lightness: float, max_lightness: float) -> tuple[int, ...]:
        rgb = colorsys.hls_to_rgb(rng.random(), rng.uniform(min_lightness, max_lightness), 0.7)
        return tuple(round(255 * channel) for channel in rgb)

    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), sample_color(0.7, 0.95))
    draw = ImageDraw.Draw(image)
    for _ in range(6):
        draw.line([rng.uniform(0, IMAGE_SIZE) for _ in range(4)], sample_color(0.3, 0.8), width=2)

    mask = Image.new("L", image.size)
    radius = IMAGE_SIZE * rng.uniform(0.25, 0.36)
    if label in SHAPES:
        ImageDraw.Draw(mask).polygon(_compute_vertices(*SHAPES[label], radius), fill=255)
    else:
        font = ImageFont.load_default(2.2 * radius)
        ImageDraw.Draw(mask).text(
            (IMAGE_SIZE / 2, IMAGE_SIZE / 2), label, 255, font, anchor="mm", stroke_width=1
        )
    shift = (rng.randint(-8, 8), rng.randint(-8, 8))
    mask = mask.rotate(rng.uniform(-45, 45), Image.Resampling.BILINEAR, translate=shift)
    image.paste(sample_color(0.1, 0.45), mask=mask)
    return image


def _compute_vertices(
    corner_count: int, concavity: float, radius: float
) -> list[tuple[float, float]]:
    inner_radius = radius * math.cos(math.pi / corner_count) * (1 - concavity)
    polar_coordinates = (
        ((radius, inner_radius)[n % 2], math.pi * n / corner_count) for n in range(2 * corner_count)
    )
    return [
        (IMAGE_SIZE / 2 + r * math.sin(angle), IMAGE_SIZE / 2 - r * math.cos(angle))
        for r, angle in polar_coordinates
    ]
