"""Listing and decoding examples, lazily and in bounded memory. Nothing here imports torch."""

import itertools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from everlearn.data.decoding import DecodedImage, UnreadableImageError, decode_variants
from everlearn.data.image_folder import find_images
from everlearn.data.image_inputs import ImageInput, is_batch, is_one_image, to_image_source
from everlearn.data.preprocessing import IntensityRanges, Preprocessing
from everlearn.data.types import Example, ImageSource, SkippedFile
from everlearn.utils.threads import parallel_map

DECODE_CHUNK_SIZE = 256

type ChunkDecoder = Callable[[Sequence[Example]], list[DecodedImage | SkippedFile]]


def iter_examples(images: ImageInput | Iterable[ImageInput]) -> Iterator[Example]:
    """Yield an unlabeled example for each image in `images`, expanding directories and batches."""

    def list_sources(item: Any) -> Iterable[ImageSource | Callable[[], ImageSource]]:
        if isinstance(item, str | os.PathLike):
            return find_images([Path(item).expanduser()])
        return [partial(to_image_source, each) for each in (item if is_batch(item) else [item])]

    items = [images] if is_one_image(images) or not isinstance(images, Iterable) else images
    sources = (source for item in items for source in list_sources(item))
    return (Example(source, label="", index=index) for index, source in enumerate(sources))


def decode_examples(
    examples: Iterable[Example],
    preprocessing: Preprocessing,
    skipped: list[SkippedFile],
    task_ranges: Sequence[IntensityRanges],
    distribute: Callable[[ChunkDecoder, Sequence[Example]], list] = operator.call,
) -> Iterator[tuple[Example, DecodedImage]]:
    """Decode in order, on every core. Failures are added to `skipped`.

    `distribute` applies a decoder to a chunk of examples, and may share that among ranks.
    """
    decode_chunk = partial(parallel_map, partial(try_decoding, preprocessing, task_ranges))
    for chunk in itertools.batched(examples, DECODE_CHUNK_SIZE, strict=False):
        for example, result in zip(chunk, distribute(decode_chunk, chunk), strict=True):
            if isinstance(result, SkippedFile):
                skipped.append(result)
            else:
                yield example, result


def try_decoding(
    preprocessing: Preprocessing, task_ranges: Sequence[IntensityRanges], example: Example
) -> DecodedImage | SkippedFile:
    """Decode `example`, or return the reason why it is unreadable."""
    source = example.source() if callable(example.source) else example.source
    size, interpolation = preprocessing.short_side, preprocessing.interpolation
    try:
        return decode_variants(
            source, size, interpolation, example.banner_height, preprocessing.resize, task_ranges
        )
    except UnreadableImageError as error:
        return SkippedFile(example.location, str(error))


def describe_skipped(skipped: Sequence[SkippedFile]) -> str:
    """Return a sentence, with a leading space, that names the first of `skipped`, or ""."""
    if not skipped:
        return ""
    more = f" (and {len(skipped) - 1} more)" if len(skipped) > 1 else ""
    return f" Can't use {skipped[0].path}: {skipped[0].reason}{more}."
