"""Decoded images with their labels, cached in a bounded temporary file."""

import hashlib
import operator
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from everlearn.data.duplicates import group_duplicates, make_thumbnails
from everlearn.data.examples import DECODE_CHUNK_SIZE
from everlearn.data.preprocessing import IntensityRanges
from everlearn.data.splits import split_stratified
from everlearn.data.types import SkippedFile
from everlearn.utils.threads import get_local_world_size, parallel_map

MAX_CACHE_BYTES = 16 * 10**9
MAX_FREE_DISK_FRACTION = 0.5

type ImageReader = Callable[[], Tensor]
"""Returns one resized image as uint8 (height, width, 3)."""


class ImageCache:
    """A bounded temporary file of images' pixels or features, which the page cache buffers."""

    def __init__(self) -> None:
        self.used_bytes = self.capacity = 0
        self.lock = threading.Lock()
        with suppress(OSError):
            # The file has no name, so it is deleted however the process ends.
            self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self.file.close)
            free_bytes = shutil.disk_usage(tempfile.gettempdir()).free
            self.capacity = min(
                MAX_CACHE_BYTES, int(MAX_FREE_DISK_FRACTION * free_bytes) // get_local_world_size()
            )

    def store_image(self, tensor: Tensor) -> CachedImage | None:
        """Append `tensor` and return its reader, or None once the cache or the disk is full."""
        if self.used_bytes + tensor.nbytes <= self.capacity:
            content = tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
            with self.lock, suppress(OSError):
                offset = self.file.seek(self.used_bytes)
                if self.file.write(content) == tensor.nbytes:
                    self.used_bytes += tensor.nbytes
                    return CachedImage(self, offset, tensor.shape, tensor.dtype)
        self.capacity = 0
        return None


@dataclass(frozen=True, slots=True)
class CachedImage:
    """An `ImageReader` for one entry of an `ImageCache`."""

    cache: ImageCache
    offset: int
    shape: torch.Size
    dtype: torch.dtype

    def __call__(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype)
        with self.cache.lock:
            self.cache.file.seek(self.offset)
            self.cache.file.readinto(tensor.view(torch.uint8).numpy().data)
        return tensor


@dataclass(frozen=True, eq=False)
class ImageDataset:
    """Lazily read images, with each one's class index and path."""

    readers: list[ImageReader]
    labels: Tensor
    paths: list[str]

    def __len__(self) -> int:
        return len(self.readers)

    def __getitem__(self, part: slice) -> ImageDataset:
        return ImageDataset(self.readers[part], self.labels[part], self.paths[part])

    def select(self, indices: Tensor) -> ImageDataset:
        """Return the images at `indices`, in that order."""
        rows = indices.tolist()
        return ImageDataset(
            [self.readers[i] for i in rows], self.labels[indices], [self.paths[i] for i in rows]
        )

    def __add__(self, other: ImageDataset) -> ImageDataset:
        labels = torch.cat([self.labels, other.labels])
        return ImageDataset(self.readers + other.readers, labels, self.paths + other.paths)

    def iter_pixels(self) -> Iterator[Tensor]:
        """Yield each image, decoding those that aren't cached in parallel."""
        for start in range(0, len(self), DECODE_CHUNK_SIZE):
            readers = self.readers[start : start + DECODE_CHUNK_SIZE]
            if all(isinstance(reader, CachedImage) for reader in readers):
                yield from map(operator.call, readers)
            else:
                yield from parallel_map(operator.call, readers)

    def split_holdout(self, fraction: float, seed: int) -> tuple[ImageDataset, ImageDataset]:
        """Split each class at random, keeping together the copies that pixels alone reveal."""
        groups = group_duplicates(make_thumbnails(self.iter_pixels(), len(self)), self.labels)
        is_held_out = split_stratified(self.labels, groups, fraction, seed)
        return self.select((~is_held_out).nonzero()[:, 0]), self.select(is_held_out.nonzero()[:, 0])


@dataclass(frozen=True)
class TaskData:
    """Everything that `add` reads of a task."""

    classes: list[str]
    train: ImageDataset
    val: ImageDataset | None
    skipped: list[SkippedFile]
    intensity_ranges: IntensityRanges = field(default_factory=dict)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the class names, the labels and the pixels."""
        return compute_fingerprint(self.classes, [part for part in (self.train, self.val) if part])


def compute_fingerprint(classes: Sequence[str], parts: Sequence[ImageDataset]) -> str:
    """Return the SHA-256 of `classes`, and of the labels and pixels in `parts`."""
    digest = hashlib.sha256(repr((classes, [len(part) for part in parts])).encode())
    for part in parts:
        digest.update(part.labels.numpy().data)
        for pixels in part.iter_pixels():
            digest.update(pixels.numpy().data)
    return digest.hexdigest()
