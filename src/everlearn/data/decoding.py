"""The one decoder that training, evaluation and prediction share."""

import io
import math
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from everlearn.data.high_depth import HighDepthImage, load_image, wrap_integer_array
from everlearn.data.image_formats import (
    RAW_SUFFIXES,
    UnreadableImageError,
    check_pixel_count,
    describe_pixel_limit,
    open_image,
)
from everlearn.data.intensity import SampleBounds
from everlearn.data.preprocessing import IntensityRanges, ResizeMode
from everlearn.data.types import ImageSource

MAX_ASPECT_RATIO = 2
BACKGROUND_COLOR = "white"
USER_DATA_LOCK = threading.Lock()
"""Serializes reads from a user's dataset or PIL images, which may share one open file."""

# Larger images are decoded one at a time, so that memory doesn't grow with the thread count.
_MAX_PARALLEL_PIXELS = 25_000_000
_large_image_lock = threading.Lock()

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

type Size = tuple[int, int]
type Frame = tuple[Size, tuple[float, float, float, float]]
"""The output size and the source box, as `Image.resize` takes them."""


def _get_quick_frame(size: Size, short_side: int) -> Frame:
    shortest = min(size)
    width, height = (min(side, MAX_ASPECT_RATIO * shortest) for side in size)
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    resized = round(width * short_side / shortest), round(height * short_side / shortest)
    return resized, (left, top, left + width, top + height)


def _get_exact_frame(size: Size, short_side: int) -> Frame:
    """Return the center of the image that torchvision's `Resize(short_side)` produces."""

    def crop_axis(side: int) -> tuple[int, float, float]:
        scaled_side = side * short_side // min(size)
        # An even margin leaves a center crop unchanged, however its offset is rounded.
        margin = max(0, scaled_side - MAX_ASPECT_RATIO * short_side) // 4 * 2
        return (
            scaled_side - 2 * margin,
            margin * side / scaled_side,
            side - margin * side / scaled_side,
        )

    (width, left, right), (height, top, bottom) = map(crop_axis, size)
    return (width, height), (left, top, right, bottom)


def _get_squashed_frame(size: Size, short_side: int) -> Frame:
    return (short_side, short_side), (0, 0, *size)


FRAME_FUNCTIONS: dict[ResizeMode, Callable[[Size, int], Frame]] = {
    "quick": _get_quick_frame,
    "exact": _get_exact_frame,
    "squash": _get_squashed_frame,
    "stretch": _get_squashed_frame,
}


@dataclass(frozen=True)
class DecodedImage:
    """The RGB pixels of one image, and its sample bounds if it exceeds 8 bits."""

    variants: list[NDArray[np.uint8]]
    """One for an 8-bit image. For a high-bit-depth image, one for each task's intensity ranges."""
    bounds: SampleBounds | None = None
    """None for an 8-bit image."""


def crop_center(pixels: Any, size: int) -> Any:
    """Return the central square of `size` from an array or a tensor (height, width, 3)."""
    top, left = (round((side - size) / 2) for side in pixels.shape[:2])
    return pixels[top : top + size, left : left + size]


def decode_image(
    source: ImageSource,
    short_side: int,
    interpolation: str = "bilinear",
    banner_height: int = 0,
    resize: ResizeMode = "quick",
) -> NDArray[np.uint8]:
    """Return upright RGB pixels of shape (height, width, 3), the shorter side being `short_side`.

    `banner_height` rows are cropped from the bottom first. The longer side is cropped around its
    center to about twice the shorter. `interpolation` names a Pillow filter in lower case.
    """
    return decode_variants(source, short_side, interpolation, banner_height, resize, [{}]).variants[
        0
    ]


def decode_variants(
    source: ImageSource,
    short_side: int,
    interpolation: str,
    banner_height: int,
    resize: ResizeMode,
    task_ranges: Sequence[IntensityRanges],
) -> DecodedImage:
    """Like `decode_image`, but convert a high-bit-depth image once for each of `task_ranges`.

    Raise UnreadableImageError if `source` is corrupt, unsupported or above the pixel limit.
    """
    resample = Image.Resampling[interpolation.upper()]

    def resize_image(image: Image.Image, transpose: Image.Transpose | None) -> NDArray[np.uint8]:
        image = _crop_banner(
            _remove_alpha(image if transpose is None else image.transpose(transpose)), banner_height
        )
        size, box = FRAME_FUNCTIONS[resize](image.size, short_side)
        return np.array(image.resize(size, resample, box).convert("RGB"))

    def convert_samples(samples: HighDepthImage, transpose: Image.Transpose | None) -> DecodedImage:
        variants = [
            resize_image(samples.convert_to_8_bit(ranges), transpose) for ranges in task_ranges
        ]
        return DecodedImage(variants, samples.bounds)

    if isinstance(source, np.ndarray):
        return convert_samples(wrap_integer_array(source), None)
    try:
        with _open_source(source) as image:
            _check_header(image)
            is_jpeg_file = image is not source and image.format in ("JPEG", "MPO")
            if resize in ("quick", "stretch") and is_jpeg_file:
                # JPEG can decode at a reduced scale. 2 * short_side suffices for resampling.
                full_height = image.height
                image.draft(None, (2 * short_side, 2 * short_side + banner_height))
                banner_height = math.ceil(banner_height * image.height / full_height)
            is_large = image.width * image.height > _MAX_PARALLEL_PIXELS
            with _large_image_lock if is_large else nullcontext():
                with USER_DATA_LOCK if image is source else nullcontext():
                    loaded, samples = load_image(image)
                transpose = _get_exif_transpose(loaded)
                if samples:
                    return convert_samples(samples, transpose)
                return DecodedImage([resize_image(loaded, transpose)])
    except UnreadableImageError, MemoryError:
        raise
    except Exception as error:  # Damaged files make Pillow raise errors of almost any type.
        raise UnreadableImageError(_describe_error(error)) from error


@contextmanager
def _open_source(source: Path | bytes | Image.Image) -> Iterator[Image.Image]:
    if isinstance(source, Image.Image):
        yield source
    elif isinstance(source, bytes):
        yield open_image(io.BytesIO(source))
    elif not stat.S_ISREG((path := Path(source)).stat().st_mode):
        raise UnreadableImageError("not a regular file")
    elif path.suffix.lower() in RAW_SUFFIXES:
        raise UnreadableImageError("camera raw files aren't supported; export it as JPEG")
    else:
        with path.open("rb") as file:
            yield open_image(file)


def _check_header(image: Image.Image) -> None:
    if image.format in ("EPS", "WMF"):
        raise UnreadableImageError("not a raster image")
    check_pixel_count(image)


def _get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    # `ImageOps.exif_transpose` also rewrites the metadata, and fails on many cameras' EXIF.
    transpose = None
    with suppress(Exception):  # Corrupt metadata doesn't invalidate the pixels.
        transpose = _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return transpose


def _remove_alpha(image: Image.Image) -> Image.Image:
    """Return `image` in mode L or RGB, composited over BACKGROUND_COLOR."""
    if not image.has_transparency_data:
        return image if image.mode in ("L", "RGB") else image.convert("RGB")
    if image.mode != "RGBA":
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    background = Image.new("RGB", image.size, BACKGROUND_COLOR)
    background.paste(image, mask=image)
    return background


def _crop_banner(image: Image.Image, banner_height: int) -> Image.Image:
    if image.width == 0 or image.height <= banner_height:
        raise UnreadableImageError(
            "the image has no pixels" + (" above its banner" if banner_height else "")
        )
    return image.crop((0, 0, image.width, image.height - banner_height)) if banner_height else image


def _describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    if isinstance(error, Image.DecompressionBombError):
        return describe_pixel_limit(2 * (Image.MAX_IMAGE_PIXELS or 0))
    if "truncated" in str(error).lower():
        return "the file is truncated"
    return f"the image is damaged ({' '.join(str(error).split()) or type(error).__name__})"
