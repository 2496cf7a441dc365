"""The intensity range of high-bit-depth images: which sample values become black and white.

A file doesn't say how many of its 16 or 32 bits are in use, so the range is measured on a task's
training images. All of them share it, which preserves their relative brightness.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from everlearn.data.preprocessing import IntensityRanges, SampleType
from everlearn.errors import DataError

type Range = tuple[float, float]

BIT_DEPTHS = (8, 10, 12, 14, 16)
STANDARD_RANGES: list[Range] = [
    (0, 1),
    (-1, 1),
    *((0, 2**bits - 1) for bits in BIT_DEPTHS),
    *((-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in BIT_DEPTHS),
]
UINT16_RANGE = (0, 65535)
OVERSHOOT_TOLERANCE = 0.1
"""The fraction of a range by which samples may exceed it, as they do after resampling."""
MIN_TASK_COVERAGE = 1 / 4
MIN_IMAGE_COVERAGE = 1 / 16
MAX_MEASURED_PIXELS = 250_000
HOT_PIXEL_COUNT = 16
OUTLIER_IMAGE_FRACTION = 0.1
NO_DATA_VALUE = -9999
NO_DATA_MAGNITUDE = 1e30


@dataclass(frozen=True, slots=True)
class SampleBounds:
    """The extreme samples of one image, without hot pixels and no-data values."""

    sample_type: SampleType
    low: float
    high: float
    is_upscaled_8_bit: bool
    """Whether every sample is an 8-bit value times 256 or 257, which implies `UINT16_RANGE`."""


def measure_bounds(samples: NDArray, sample_type: SampleType) -> SampleBounds:
    """Measure `samples` of shape (height, width) or (height, width, 3)."""
    step = math.ceil(math.sqrt(samples.shape[0] * samples.shape[1] / MAX_MEASURED_PIXELS))
    grid = samples[::step, ::step].astype(np.float64)
    is_valid = (np.abs(grid) < NO_DATA_MAGNITUDE) & (grid != NO_DATA_VALUE)
    values = grid[is_valid] if is_valid.any() else np.zeros(1)
    grid[~is_valid] = np.median(values)
    # An extreme counts only where a 2 x 2 block shares it, unlike a hot pixel or a dead column.
    grid = np.pad(np.atleast_3d(grid), ((0, 1), (0, 1), (0, 0)), mode="reflect")
    blocks = np.stack([grid[:-1, :-1], grid[1:, :-1], grid[:-1, 1:], grid[1:, 1:]])
    fraction = min(HOT_PIXEL_COUNT / blocks[0, ..., 0].size, 0.25)
    inner = np.quantile(blocks.max(axis=0), fraction), np.quantile(blocks.min(axis=0), 1 - fraction)
    low, high = _extend_to_inliers(values, min(inner), max(inner))
    divisor = np.gcd.reduce(values.astype(np.int64)) if sample_type == "integer" else 1
    is_upscaled = low >= 0 and high <= 65535 and (divisor % 256 == 0 or divisor % 257 == 0)
    return SampleBounds(sample_type, low, high, bool(is_upscaled))


def select_image_range(bounds: SampleBounds) -> Range:
    """Return the range for an image whose task has none for its sample type."""
    if bounds.is_upscaled_8_bit or bounds.sample_type == "pnm":
        return UINT16_RANGE
    return _round_range(min(bounds.low, 0), bounds.high, bounds.sample_type, MIN_IMAGE_COVERAGE)


def fit_ranges(
    labeled_bounds: Iterable[tuple[int, SampleBounds]], stored: IntensityRanges, force: bool
) -> IntensityRanges:
    """Return `stored`, plus a range for each sample type that is new in the training images.

    Unless `force` is set, raise DataError if the images don't fit a stored range.
    """
    groups: dict[SampleType, dict[int, list[SampleBounds]]] = defaultdict(lambda: defaultdict(list))
    for label, bounds in labeled_bounds:
        groups[bounds.sample_type][label].append(bounds)
    fitted: dict[SampleType, Range] = {}
    stored_range: Range | None
    for sample_type, classes in groups.items():
        # Measured per class, so that a small bright class is not taken for outliers.
        lows, highs = zip(*map(_merge_bounds, classes.values()), strict=True)
        low, high = min(lows), max(highs)
        if stored == "legacy":
            stored_range = select_legacy_range(high) if sample_type == "float" else UINT16_RANGE
        else:
            stored_range = stored.get(sample_type)
        if stored_range:
            if not force:
                _check_range_compatible(low, high, stored_range)
        elif all(bounds.is_upscaled_8_bit for group in classes.values() for bounds in group):
            fitted[sample_type] = UINT16_RANGE
        else:
            fitted[sample_type] = _round_range(low, high, sample_type, MIN_TASK_COVERAGE)
    if stored == "legacy":
        return stored
    return stored | {key: (float(low), float(high)) for key, (low, high) in fitted.items()}


def select_legacy_range(maximum: float) -> Range:
    """Return the range that model formats 1 to 3 apply to a 32-bit image."""
    return 0, next((white for white in (1, 255, 65535) if maximum <= white), maximum)


def _merge_bounds(images: Sequence[SampleBounds]) -> Range:
    extremes = np.array([(bounds.low, bounds.high) for bounds in images])
    outlier_count = int(OUTLIER_IMAGE_FRACTION * len(images))
    lows, highs = np.sort(extremes, axis=0).T
    low, high = lows[outlier_count], highs[-1 - outlier_count]
    return _extend_to_inliers(extremes, low, high)


def _extend_to_inliers(values: NDArray, low: float, high: float) -> Range:
    """Extend [low, high] to the `values` that are within its own width of it."""
    inliers = values[(values >= 2 * low - high) & (values <= 2 * high - low)]
    return float(inliers.min(initial=low)), float(inliers.max(initial=high))


def _contains_range(outer: Range, low: float, high: float) -> bool:
    tolerance = OVERSHOOT_TOLERANCE * (outer[1] - outer[0])
    return outer[0] - tolerance <= low and high <= outer[1] + tolerance


def _round_range(low: float, high: float, sample_type: SampleType, min_coverage: float) -> Range:
    """Return the narrowest standard range around [low, high], unless that loses the contrast."""
    for black, white in sorted(STANDARD_RANGES, key=lambda ends: ends[1] - ends[0]):
        is_applicable = (white > 1 or sample_type == "float") and (black == 0 or low < 0)
        if is_applicable and _contains_range((black, white), low, high):
            coverage = (high - low) / (white - black) / (2 if black else 1)
            if coverage >= min_coverage or low == high:
                return black, white
    return (low, high) if low < high else (min(low, 0), max(high, 0))


def _check_range_compatible(low: float, high: float, stored: Range) -> None:
    black, white = stored
    if not _contains_range(stored, low, high):
        effect = "clipped"
    elif high - black <= MIN_IMAGE_COVERAGE * (white - black):
        effect = "almost black"
    else:
        return
    raise DataError(
        f"The new images have sample values from {low:g} to {high:g}, and would be {effect} in the "
        f"task's intensity range of {black:g} to {white:g}. Convert them to that range, add them "
        "as a new task, or use them as they are with --force (force=True in Python)."
    )
