"""Single images from Python: paths, bytes, PIL images, arrays and tensors. It imports no torch."""

import os
import sys
from io import IOBase
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from everlearn.config import PathLike
from everlearn.data.types import ImageSource
from everlearn.errors import DataError

if TYPE_CHECKING:
    from torch import Tensor

type ImageInput = PathLike | bytes | IO[bytes] | Image.Image | np.ndarray | Tensor

CHANNEL_COUNTS = (1, 3, 4)
ROUNDING_TOLERANCE = 0.01


def _is_array(value: object) -> bool:
    return isinstance(value, (np.ndarray, getattr(sys.modules.get("torch"), "Tensor", ())))


def is_one_image(value: object) -> bool:
    """Return whether `value` is one image or path, although it may be iterable."""
    return (isinstance(value, str | bytes | IOBase) or _is_array(value)) and not is_batch(value)


def to_image_source(image_input: Any) -> ImageSource:
    """Convert `image_input` to what the decoder reads, or raise DataError if it is no image."""
    if isinstance(image_input, str | os.PathLike):
        return Path(image_input).expanduser()
    if isinstance(image_input, bytes | Image.Image):
        return image_input
    if isinstance(image_input, IOBase):
        return image_input.read()
    if _is_array(image_input):
        return _array_to_image(image_input)
    raise DataError(
        "An image must be a path, a file's bytes, a PIL image, an array or a tensor, "
        f"got a value of type {type(image_input).__name__}."
    )


def is_batch(image_input: Any) -> bool:
    """Return whether `image_input` is an array of several images or paths."""
    if isinstance(image_input, np.ndarray) and image_input.dtype.kind in "OU":
        return True
    return _is_array(image_input) and image_input.ndim == 4


def _array_to_image(array: Any) -> ImageSource:
    values, is_tensor = array, not isinstance(array, np.ndarray)
    if is_tensor:  # NumPy has no bfloat16.
        values = (values.float() if values.is_floating_point() else values).numpy(force=True)
    pixels = np.atleast_3d(values)
    if values.ndim == 3 and values.shape[0] in CHANNEL_COUNTS:
        # If both axes could be the channels, tensors are CHW and arrays are HWC.
        is_channels_first = is_tensor or values.shape[2] not in CHANNEL_COUNTS
        pixels = np.moveaxis(values, 0, 2) if is_channels_first else values
    if values.ndim not in (2, 3) or pixels.shape[2] not in CHANNEL_COUNTS or not pixels.size:
        raise DataError(
            "Image shape must be (height, width), or have 1, 3 or 4 channels first or last, "
            f"got {tuple(array.shape)}."
        )
    pixels = pixels if pixels.shape[2] > 1 else pixels[..., 0]
    if pixels.dtype.kind in "iu" and pixels.dtype != np.uint8:
        return pixels  # The decoder applies the task's intensity range.
    return Image.fromarray(_convert_to_uint8(pixels))


def _convert_to_uint8(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    expected = "Pixel values must be integers, or floats from 0 to 1"
    if pixels.dtype.kind != "f":
        raise DataError(f"{expected}, got {pixels.dtype}.")
    minimum, maximum = pixels.min(), pixels.max()
    if not -ROUNDING_TOLERANCE <= minimum <= maximum <= 1 + ROUNDING_TOLERANCE:
        raise DataError(
            f"{expected}, got {minimum:.3g} to {maximum:.3g}. Remove any Normalize "
            "transform, as everlearn normalizes images itself."
        )
    return (pixels.clip(0, 1).astype(np.float32) * 255).round().astype(np.uint8)
