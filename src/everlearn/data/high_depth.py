"""Images with more than 8 bits per sample: reading all their bits, and converting them to 8."""

import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin

from everlearn.data.image_formats import UnreadableImageError, open_image
from everlearn.data.intensity import (
    UINT16_RANGE,
    Range,
    SampleBounds,
    measure_bounds,
    select_image_range,
    select_legacy_range,
)
from everlearn.data.preprocessing import IntensityRanges, SampleType

HIGH_BYTE_RANGE = (127.5, 65407.5)  # Rounding in this range equals `sample >> 8`.
ROW_CHUNK_SIZE = 256
# Pillow keeps the high byte of 16-bit color. With the opposite byte order, it keeps the low byte.
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


@dataclass(frozen=True)
class HighDepthImage:
    """An image's samples at their full bit depth."""

    samples: NDArray
    """Of shape (height, width) or (height, width, 3)."""
    sample_type: SampleType
    alpha: NDArray[np.uint8] | None = None
    legacy_range: Range | None = None
    """The range that model formats 1 to 3 apply, unless it depends on the maximum sample."""

    @cached_property
    def bounds(self) -> SampleBounds:
        """The minimum and maximum sample, without outliers."""
        return measure_bounds(self.samples, self.sample_type)

    def convert_to_8_bit(self, ranges: IntensityRanges) -> Image.Image:
        """Map the task's range to [0, 255]. NaN and infinite samples become black."""
        if ranges == "legacy":
            maximum = np.max(self.samples, where=np.isfinite(self.samples), initial=0)
            black, white = self.legacy_range or select_legacy_range(float(maximum))
        else:
            black, white = ranges.get(self.sample_type) or select_image_range(self.bounds)
        pixels = np.empty(self.samples.shape, np.uint8)
        for start in range(0, len(pixels), ROW_CHUNK_SIZE):
            rows = slice(start, start + ROW_CHUNK_SIZE)
            levels = (self.samples[rows].astype(np.float64) - black) * (255 / (white - black))
            pixels[rows] = np.nan_to_num(levels, posinf=0, neginf=0).clip(0, 255).round()
        return Image.fromarray(pixels if self.alpha is None else np.dstack([pixels, self.alpha]))


def wrap_integer_array(array: NDArray) -> HighDepthImage:
    """Wrap an `array` of shape (height, width), optionally with 3 or 4 channels last."""
    if array.ndim == 2:
        is_uint16 = array.dtype.kind == "u" and array.itemsize == 2
        return HighDepthImage(array, "integer", None, UINT16_RANGE if is_uint16 else None)
    alpha = None
    if array.shape[2] == 4:  # Alpha has the bit depth of the data, so its maximum is opaque.
        alpha = (array[..., 3] * np.float32(255 / max(array[..., 3].max(), 1))).round()
        alpha = alpha.astype(np.uint8)
    return HighDepthImage(array[..., :3], "integer", alpha, HIGH_BYTE_RANGE)


def load_image(image: Image.Image) -> tuple[Image.Image, HighDepthImage | None]:
    """Return a loaded image that has the metadata, and the samples if they exceed 8 bits."""
    tiles = getattr(image, "tile", None)
    codec, arguments = (tiles[0].codec_name, _get_arguments(tiles[0])) if tiles else ("", ("",))
    if image.mode in ("RGB", "RGBA"):
        if codec == "ppm" and arguments[-1] == 65535:
            return _load_16_bit_color(image, "RGB;16B")
        if str(arguments[0]).endswith((";16B", ";16L", ";16N")) and "a" not in arguments[0]:
            return _load_16_bit_color(image)
    image.load()
    if not image.mode.startswith(("I", "F")):
        return image, None
    samples = np.asarray(image)
    # Pillow has rescaled a PGM file from the `maxval` in its header to 65,535.
    has_maxval = codec.startswith("ppm") and arguments[-1] != 65535
    sample_type: SampleType = "float" if image.mode == "F" else "pnm" if has_maxval else "integer"
    legacy_range = UINT16_RANGE if image.mode.startswith("I;16") else None
    alpha = _get_color_key_alpha(image, samples)
    return image, HighDepthImage(samples, sample_type, alpha, legacy_range)


def _load_16_bit_color(
    image: Any, ppm_rawmode: str | None = None
) -> tuple[Image.Image, HighDepthImage]:
    # `image` stays unloaded, because a caller's image is decoded more than once.
    high_image, low_image = copies = [open_image(image.fp) for _ in range(2)]
    for copy in copies:
        copy.seek(image.tell())
        if ppm_rawmode:
            copy.tile = [copy.tile[0]._replace(codec_name="raw", args=ppm_rawmode)]
    is_gray = _get_arguments(low_image.tile[0])[0] == "LA;16B"
    is_planar = low_image.tile[0].codec_name == "libtiff" and (
        image.tag_v2.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
    )
    low_image.tile = list(map(_select_low_byte, low_image.tile))
    high_bytes, low_bytes = np.asarray(high_image), np.asarray(low_image)
    if is_planar and high_bytes[..., :3].max() < 64:  # libtiff's planes ignore the rawmode.
        raise UnreadableImageError(
            "a compressed planar TIFF with under 16 bits in use; save it interleaved or as PNG"
        )
    samples = high_bytes[..., :3].astype(np.uint16) << 8
    samples |= low_bytes[..., 1:2] if is_gray else low_bytes[..., :3]
    alpha = high_bytes[..., 3] if image.mode == "RGBA" else _get_color_key_alpha(image, samples)
    legacy_range = UINT16_RANGE if ppm_rawmode else HIGH_BYTE_RANGE
    return high_image, HighDepthImage(samples, "integer", alpha, legacy_range)


def _get_arguments(tile: Any) -> tuple[Any, ...]:
    """Return the decoder's arguments. For PNG, TIFF and PNM, the first is the rawmode."""
    return tile.args if isinstance(tile.args, tuple) and tile.args else (tile.args,)


def _select_low_byte(tile: Any) -> Any:
    rawmode, *rest = _get_arguments(tile)
    # Pillow has no "LA;16L". Read as RGBA, the low byte of L is the second channel.
    rawmode = "RGBA" if rawmode == "LA;16B" else rawmode[:-1] + _OPPOSITE_BYTE_ORDER[rawmode[-1]]
    return tile._replace(args=(rawmode, *rest) if rest else rawmode)


def _get_color_key_alpha(image: Image.Image, samples: NDArray) -> NDArray[np.uint8] | None:
    if "transparency" not in image.info:
        return None
    is_opaque = np.atleast_3d(samples != image.info["transparency"]).any(axis=2)
    return is_opaque * np.uint8(255)
