"""Detecting image files and opening them with Pillow."""

import struct
import warnings
from contextlib import suppress
from pathlib import Path
from typing import IO

from PIL import Image, ImageFile

from everlearn.errors import DataError

# Raster formats only: for EPS, Pillow would run Ghostscript on the file.
PILLOW_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".gif", ".webp", ".bmp"),
    *(".tif", ".tiff", ".avif", ".heic", ".heif", ".hif", ".pbm", ".pgm", ".ppm", ".pnm"),
}
# Most camera raw files are TIFF containers, of which Pillow would decode only the thumbnail.
RAW_SUFFIXES = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2"}
# These are listed too, so that they are reported as unreadable and not silently skipped.
UNSUPPORTED_SUFFIXES = RAW_SUFFIXES | {".dcm", ".eps", ".exr", ".jxl", ".psd", ".svg", ".tga"}

MAX_PIXELS = 250_000_000

_PILLOW_DEFAULT_MAX_PIXELS = 2**30 // 12


class UnreadableImageError(DataError):
    """One image can't be decoded. The message is a short reason, without the path."""


def configure_pillow() -> None:
    """Set Pillow's process-wide state. Only the command calls this, since it owns its process."""
    # Some plugins apply this setting themselves, AVIF's at half its value.
    Image.MAX_IMAGE_PIXELS = 2 * MAX_PIXELS
    warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.\w+ImagePlugin")


def check_pixel_count(image: Image.Image) -> None:
    """Raise UnreadableImageError if `image` exceeds MAX_PIXELS or Pillow's configured limit."""
    limit, pillow_limit = MAX_PIXELS, Image.MAX_IMAGE_PIXELS
    if pillow_limit and image.format == "AVIF":
        limit = min(limit, pillow_limit // 2)
    elif pillow_limit and pillow_limit != _PILLOW_DEFAULT_MAX_PIXELS:
        limit = min(limit, 2 * pillow_limit)
    if image.width * image.height > limit:
        size = f"{image.width} x {image.height} pixels"
        raise UnreadableImageError(f"{size} is {describe_pixel_limit(limit)}")


def describe_pixel_limit(limit: int) -> str:
    """Return the error text for an image with more than `limit` pixels."""
    origin = " set by PIL.Image.MAX_IMAGE_PIXELS" if limit < MAX_PIXELS else ""
    return f"above the limit of {min(limit, MAX_PIXELS) / 10**6:.3g} megapixels{origin}"


def is_image_file(path: Path) -> bool:
    """Return whether `path` is an image file, by its suffix or else by its header."""
    if path.suffix.lower() in IMAGE_SUFFIXES | UNSUPPORTED_SUFFIXES:
        return True
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return _is_heic(file.read(16)) or bool(open_image(file).size)
    except Exception as error:  # An oversized image is listed, so that it is reported.
        return isinstance(error, Image.DecompressionBombError)


def open_image(file: IO[bytes]) -> ImageFile.ImageFile:
    """Open `file` lazily, detecting its format from its header, or raise UnreadableImageError."""
    file.seek(0)
    signature = file.read(16)
    if not signature:
        raise UnreadableImageError("the file is empty")
    # `Image.open` would apply Pillow's default limit, which is below MAX_PIXELS, to every format.
    Image.init()
    for name in PILLOW_FORMATS:
        factory, accept = Image.OPEN[name]
        if accept and accept(signature) is True:
            file.seek(0)
            with suppress(SyntaxError, IndexError, TypeError, struct.error):
                return factory(file, "")
    if not _is_heic(signature):
        raise UnreadableImageError("not an image in a supported format, or damaged")
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise UnreadableImageError("HEIC needs an extra: pip install 'everlearn[heic]'") from None
    file.seek(0)
    return HeifImageFile(file)


def _is_heic(signature: bytes) -> bool:
    return signature[4:8] == b"ftyp" and signature[8:12] in HEIC_BRANDS
