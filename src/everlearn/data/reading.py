"""From a split's index to decoded images. An image that fits the cache is decoded only once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from everlearn.data.dataset import (
    ImageCache,
    ImageDataset,
    ImageReader,
    TaskData,
)
from everlearn.data.examples import decode_examples, describe_skipped, try_decoding
from everlearn.data.image_folder import EXPECTED_LAYOUT
from everlearn.data.intensity import SampleBounds, fit_ranges
from everlearn.data.preprocessing import IntensityRanges, Preprocessing
from everlearn.data.sources import list_training_split
from everlearn.data.types import DataSource, Example, SkippedFile, SplitIndex
from everlearn.errors import DataError
from everlearn.progress import Progress
from everlearn.results import format_names
from everlearn.utils.distributed import check_same_on_all_ranks, map_across_ranks

MAX_SAMPLE_IMAGES = 20_000
MAX_CLASSES = 25_000


@dataclass(frozen=True, slots=True)
class HighDepthReader:
    """Reads a high-bit-depth image, and keeps its sample bounds for choosing an intensity range."""

    example: Example
    bounds: SampleBounds
    read: ImageReader

    def __call__(self) -> Tensor:
        return self.read()


def _decode_uncached(
    preprocessing: Preprocessing, ranges: IntensityRanges, example: Example
) -> Tensor:
    result = try_decoding(preprocessing, [ranges], example)
    if isinstance(result, SkippedFile):
        raise DataError(f"{result.path} is no longer readable: {result.reason}.")
    return torch.from_numpy(result.variants[0])


def get_class_indices(
    split_index: SplitIndex, classes: Sequence[str], aliases: Sequence[str] = ()
) -> dict[str, int]:
    """Map class names and aliases to indices. Raises DataError for an unknown label."""
    indices = {name: index for names in (aliases, classes) for index, name in enumerate(names)}
    unknown = sorted({example.label for example in split_index.examples} - indices.keys())
    if unknown:
        raise DataError(
            f"The task has no class {format_names(map(repr, unknown))}. Labels match by name, "
            f"and its classes are {format_names(map(repr, classes))}."
        )
    return indices


def read_labeled_images(
    split_index: SplitIndex,
    classes: Sequence[str],
    preprocessing: Preprocessing,
    skipped: list[SkippedFile],
    progress: Progress,
    ranges: IntensityRanges | None,
    aliases: Sequence[str] = (),
) -> ImageDataset:
    """Decode and cache `split_index`, labeled by `classes`. Failures are added to `skipped`.

    With `ranges=None`, high-bit-depth images are only measured, until `apply_ranges`.
    """
    indices = get_class_indices(split_index, classes, aliases)
    skipped += split_index.skipped
    check_same_on_all_ranks(labels=[example.label for example in split_index.examples])
    task_ranges = [] if ranges is None else [ranges]
    decoded = decode_examples(
        split_index.examples, preprocessing, skipped, task_ranges, map_across_ranks
    )
    cache, labels, paths = ImageCache(), [], []
    readers: list[ImageReader] = []
    for example, image in progress.track(decoded, "Reading images", len(split_index.examples)):
        cached = cache.store_image(torch.from_numpy(image.variants[0])) if image.variants else None
        reader = cached or partial(_decode_uncached, preprocessing, ranges or {}, example)
        readers.append(HighDepthReader(example, image.bounds, reader) if image.bounds else reader)
        labels.append(indices[example.label])
        paths.append(example.location)
    return ImageDataset(readers, torch.tensor(labels, dtype=torch.long), paths)


def apply_ranges(
    images: ImageDataset, preprocessing: Preprocessing, ranges: IntensityRanges, progress: Progress
) -> ImageDataset:
    """Convert the high-bit-depth images to `ranges`. Return `images` itself if there are none."""
    pending = {i: r for i, r in enumerate(images.readers) if isinstance(r, HighDepthReader)}
    if not pending:
        return images
    readers, cache = list(images.readers), ImageCache()
    for index, reader in pending.items():
        readers[index] = partial(_decode_uncached, preprocessing, ranges, reader.example)
    converted = replace(images, readers=readers).select(torch.tensor(list(pending))).iter_pixels()
    tracked = progress.track(converted, "Converting to 8 bits", len(pending))
    for (index, reader), pixels in zip(pending.items(), tracked, strict=True):
        readers[index] = replace(reader, read=cache.store_image(pixels) or readers[index])
    return replace(images, readers=readers)


def limit_sample_size(split_index: SplitIndex) -> SplitIndex:
    """Return `split_index`, truncated to equal class sizes if it exceeds `MAX_SAMPLE_IMAGES`."""
    if len(split_index.examples) <= MAX_SAMPLE_IMAGES:
        return split_index
    by_class = defaultdict(list)
    for example in split_index.examples:
        by_class[example.label].append(example)
    class_size = max(1, MAX_SAMPLE_IMAGES // len(by_class))
    return SplitIndex(
        [e for examples in by_class.values() for e in examples[:class_size]], split_index.skipped
    )


def read_task(
    source: DataSource,
    preprocessing: Preprocessing,
    progress: Progress,
    known_classes: Sequence[str] = (),
    stored_ranges: IntensityRanges | None = None,
    force: bool = False,
) -> TaskData:
    """Decode the training split of `source`, and its validation split if it has one.

    For an extension, `known_classes` are those that the task has, and the images must fit
    `stored_ranges` unless `force` is set.

    Raises:
        DataError: If there are too few or too many classes, or a validation label is unknown.
    """
    split_index = list_training_split(source)
    for note in split_index.notes:
        progress.note(note)
    label_names = sorted({example.label for example in split_index.examples})
    if (class_count := len({*label_names, *known_classes})) > MAX_CLASSES:
        raise DataError(
            f"{source.name!r} has {class_count:,} classes, above the limit of {MAX_CLASSES:,} "
            f"for a task. Check that these are labels: {format_names(map(repr, label_names))}."
        )
    skipped: list[SkippedFile] = []
    train = read_labeled_images(
        split_index,
        label_names,
        preprocessing,
        skipped,
        progress,
        None,
    )

    # A class with no readable image is dropped.
    present, labels = train.labels.unique(return_inverse=True)
    classes = [label_names[index] for index in present.tolist()]
    if len(classes) < (1 if known_classes else 2):
        actual = f"only the class {classes[0]!r}" if classes else "no readable image"
        raise DataError(
            f"A task needs two classes or more, and {source.name!r} has {actual}."
            f"{describe_skipped(skipped)}\n{EXPECTED_LAYOUT}"
        )

    labeled_bounds = (
        (label, reader.bounds)
        for label, reader in zip(labels.tolist(), train.readers, strict=True)
        if isinstance(reader, HighDepthReader)
    )
    ranges = fit_ranges(labeled_bounds, stored_ranges or {}, force)
    train = apply_ranges(replace(train, labels=labels), preprocessing, ranges, progress)

    val = None
    val_index = source.list_split("val")
    check_same_on_all_ranks(has_val_split=val_index is not None)
    if val_index:
        absent = set(known_classes) - set(classes)
        unused = [
            SkippedFile(example.location, "its class has no new training image")
            for example in val_index.examples
            if example.label in absent
        ]
        examples = [example for example in val_index.examples if example.label not in absent]
        val_index = SplitIndex(examples, val_index.skipped + unused)
        val = read_labeled_images(val_index, classes, preprocessing, skipped, progress, ranges)
    return TaskData(classes, train, val or None, skipped, ranges)
