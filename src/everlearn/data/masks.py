"""Finding segmentation masks among photos. Both the name and the pixels must indicate a mask."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from PIL import Image

from everlearn.data.directory_tree import Directory
from everlearn.data.image_formats import MAX_PIXELS, open_image
from everlearn.data.split_names import get_named_split, is_generic_name

MASK_WORD = (
    r"(?:(?:mask|seg|segmentation|gt|ground[\W_]?truth|label|annotation|trimap|matte|alpha)s?)"
)
MASK_DIRECTORY = re.compile(rf"(?:.*[\W_])?{MASK_WORD}(?:[\W_].*)?", re.IGNORECASE)
MASK_AFFIX = re.compile(rf"^{MASK_WORD}[\W_]+|(?:[\W_]*{MASK_WORD})+[\W_]*\d*$", re.IGNORECASE)
PHOTO_AFFIX = re.compile(
    r"^(?:image|img|photo)[\W_]+|[\W_]+(?:image|img|photo|rgb)$", re.IGNORECASE
)
UNKNOWN_AFFIXES = (re.compile(r"[\W_]*[^\W\d_]+$"), re.compile(r"^[^\W\d_]+[\W_]*"))
TREE_SAMPLE_SIZE = 16
MAX_MASK_VALUES = 32
# A stroke of width w has about 2.5 / w edges per pixel, and a filled region far fewer.
MAX_EDGE_RATIO = 0.45
MIN_SATURATED_FRACTION = 0.9


class MaskStatistics(NamedTuple):
    """The measurements of an image whose pixels could be a segmentation mask."""

    size: tuple[int, int]
    is_discrete: bool
    """Whether it has few exact values, unlike a blurred or JPEG-compressed mask."""
    edge_ratio: float
    """Edges per foreground pixel."""


def find_masks(images: Sequence[Path], root: Path) -> set[Path]:
    """Return the masks among `images`. Directory names count only below `root`."""
    groups: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    with_mask_affix, in_mask_directory = set(), set()
    for image in images:
        directories = image.parts[len(root.parts) : -1]
        other_names = [name for name in directories if not MASK_DIRECTORY.fullmatch(name)]
        stem = MASK_AFFIX.sub("", image.stem)
        if len(other_names) < len(directories):
            in_mask_directory.add(image)
        elif stem != image.stem:
            with_mask_affix.add(image)
        key = (
            *(name for name in other_names if not is_generic_name(name)),
            PHOTO_AFFIX.sub("", stem),
        )
        groups[key].append(image)
    # `0_m` and `m_0` are compared with `0`, as images with no mask word in their name.
    for key in sorted(groups, key=lambda key: len(key[-1]), reverse=True):
        for affix in UNKNOWN_AFFIXES:
            base_key = (*key[:-1], affix.sub("", key[-1]))
            if base_key != key and base_key in groups:
                groups[base_key] += groups.pop(key)
                break

    candidates = in_mask_directory if len(in_mask_directory) < len(images) else set()
    edge_ratios: dict[Path, float] = {}
    for group in groups.values():
        photos = [
            image
            for image in group
            if image not in with_mask_affix and image not in in_mask_directory
        ]
        if photos:
            candidates |= with_mask_affix.intersection(group)
        if len(photos) > 1:
            edge_ratios |= _find_unnamed_masks(photos)
    masks = {image for image in candidates if _measure_mask(image)}
    # With no mask word in the name, thin strokes are treated as line drawings.
    if edge_ratios and median(edge_ratios.values()) <= MAX_EDGE_RATIO:
        masks.update(edge_ratios)
    return masks


def find_mask_trees(parent: Directory) -> list[Directory]:
    """Return the subdirectories of `parent` that hold the masks of the photos beside them."""
    children = [child for child in parent.subdirectories if not _is_test_split(child)]
    candidates = [child for child in children if MASK_DIRECTORY.fullmatch(child.name)]
    siblings = [child for child in children if not MASK_DIRECTORY.fullmatch(child.name)]
    return [tree for tree in candidates if _is_mask_tree(tree, siblings)]


def _is_mask_tree(tree: Directory, siblings: list[Directory]) -> bool:
    names = {child.name for child in tree.subdirectories}
    photo_trees = [
        sibling
        for sibling in siblings
        if sibling.name in names or (is_generic_name(sibling.name) and sibling.subdirectories)
    ]
    # `mask/old/` beside `hat/old/` may be a class, so thin strokes count as line drawings.
    max_edge_ratio = float("inf") if photo_trees else MAX_EDGE_RATIO
    photo_trees = photo_trees or [
        sibling
        for sibling in siblings
        if any(child.name in names for child in sibling.subdirectories)
    ]
    return (
        bool(photo_trees)
        and _contains_mostly_masks(tree, max_edge_ratio)
        and not all(_contains_mostly_masks(other, float("inf")) for other in photo_trees)
    )


def _contains_mostly_masks(tree: Directory, max_edge_ratio: float) -> bool:
    images = [image for child in tree.walk(exclude=_is_test_split) for image in child.images]
    sample = [_measure_mask(image) for image in images[:: len(images) // TREE_SAMPLE_SIZE + 1]]
    mask_count = sum(mask.edge_ratio <= max_edge_ratio for mask in sample if mask)
    return mask_count > len(sample) / 2


def _is_test_split(directory: Directory) -> bool:
    return get_named_split(directory.name) == "test"


def _find_unnamed_masks(images: list[Path]) -> dict[Path, float]:
    """Return the edge ratio of each discrete image that has the size of a photo beside it."""
    lossless_images = (image for image in images if image.suffix.lower() not in (".jpg", ".jpeg"))
    statistics = {image: _measure_mask(image) for image in lossless_images}
    discrete = {image: mask for image, mask in statistics.items() if mask and mask.is_discrete}
    sizes = {_read_size(image) for image in images if discrete and image not in discrete}
    return {image: mask.edge_ratio for image, mask in discrete.items() if mask.size in sizes}


def _read_size(path: Path) -> tuple[int, int] | None:
    try:
        with path.open("rb") as file:
            return open_image(file).size
    except Exception:  # The decoder reports damaged files.
        return None


def _measure_mask(path: Path) -> MaskStatistics | None:
    """Return None unless the pixels are label values, or nearly all black and white."""
    import numpy as np  # Deferred, to keep `--help` fast.

    if not path.is_file() or not (size := _read_size(path)) or size[0] * size[1] > MAX_PIXELS:
        return None
    try:
        with path.open("rb") as file:
            image = open_image(file)
            is_lossless = image.format not in ("JPEG", "MPO")
            image.thumbnail((512, 512), Image.Resampling.NEAREST, reducing_gap=None)
            is_single_band = len(image.getbands()) == 1
            pixels = np.atleast_3d(np.asarray(image if is_single_band else image.convert("RGB")))
    except Exception:  # The decoder reports damaged files.
        return None
    codes = pixels @ 256 ** np.arange(pixels.shape[2])
    values, counts = np.unique(codes, return_counts=True)
    is_gray = np.ptp(pixels.astype(float), axis=2).max() <= 8
    is_discrete = is_lossless and len(values) <= MAX_MASK_VALUES and (is_gray or values[0] == 0)
    saturated_fraction = ((pixels < 16) | (pixels > 239)).mean()
    if not (is_discrete or (is_gray and saturated_fraction >= MIN_SATURATED_FRACTION)):
        return None
    edge_count = sum(np.count_nonzero(np.diff(codes, axis=axis)) for axis in (0, 1))
    return MaskStatistics(size, bool(is_discrete), edge_count / max(1, codes.size - counts.max()))
