"""Labeled data from Python: sequences, torch and Hugging Face datasets."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property, partial
from io import IOBase
from numbers import Real
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader

from everlearn.data.class_names import sort_names_by_index
from everlearn.data.decoding import USER_DATA_LOCK
from everlearn.data.image_inputs import to_image_source
from everlearn.data.types import (
    LABEL_COLUMN_OPTION,
    Example,
    ImageSource,
    LayoutOptions,
    SkippedFile,
    Split,
    SplitIndex,
    normalize_name,
)
from everlearn.errors import DataError

Array = np.ndarray | Tensor
type Entry = tuple[ImageSource | Callable[[], ImageSource], str | None]

EXPECTED_DATA = (
    "data must be a path, a dataset of (image, label) items, a tuple (images, labels), or a "
    'dict of those for "train", "val" and "test".'
)


@dataclass(frozen=True)
class InMemorySource:
    """Python data as a training split. Images are fetched on demand, to bound memory use."""

    data: Any
    name: str
    label_column: str | None = None
    description = "Python data"

    def list_split(self, split: Split) -> SplitIndex | None:
        """List all items for "train", and return None for any other `split`."""
        return self._train_index if split == "train" else None

    @cached_property
    def _train_index(self) -> SplitIndex:
        split_index = SplitIndex([], [])
        for index, read_entry in enumerate(_iter_entry_readers(self.data, self.label_column)):
            try:
                source, label = read_entry()
            except OSError as error:  # Pillow raises it for a damaged file.
                split_index.skipped.append(SkippedFile(f"item {index}", str(error)))
                continue
            if label is None:
                split_index.skipped.append(SkippedFile(f"item {index}", "no label"))
            else:
                split_index.examples.append(Example(source, label, index=index))
        return split_index


def _iter_entry_readers(data: Any, label_column: str | None) -> Iterator[Callable[[], Entry]]:
    hugging_face = sys.modules.get("datasets")
    if isinstance(data, getattr(hugging_face, "Dataset", ())):
        return _iter_hugging_face_readers(data, hugging_face, label_column)
    LayoutOptions(label_column=label_column).check_unset("data with no columns", "label_column")
    if isinstance(data, getattr(hugging_face, "IterableDataset", ())):
        raise DataError("Download a streamed dataset first, as with Dataset.from_list(list(…)).")
    if isinstance(data, DataLoader):
        raise DataError("Pass the DataLoader's .dataset. everlearn makes its own batches.")
    if isinstance(data, Mapping):
        data = list(data.items())
    elif isinstance(data, tuple) and len(data) == 2 and not _is_pair(data[0]):
        data = _zip_columns(*data)
    elif isinstance(data, Iterable) and (
        isinstance(data, IterableDataset) or not hasattr(data, "__getitem__")
    ):
        data = list(data)
    if not (isinstance(data, Sized) and hasattr(data, "__getitem__")) or hasattr(data, "columns"):
        raise DataError(f"{EXPECTED_DATA} Got a value of type {type(data).__name__}.")
    names_by_id: dict[int, Any] = {}
    return (partial(_read_entry, data, index, names_by_id) for index in range(len(data)))


def _is_pair(item: object) -> bool:
    return isinstance(item, tuple) and len(item) == 2


def _zip_columns(images: Any, labels: Any) -> list[tuple[Any, Any]]:
    if not all(
        isinstance(column, Sized) and not isinstance(column, str) for column in (images, labels)
    ):
        raise DataError(EXPECTED_DATA)
    if len(images) != len(labels):
        raise DataError(
            f"Expected one label per image, got {len(images)} images and {len(labels)} labels."
        )
    return list(zip(images, labels, strict=True))


def _read_entry(data: Any, index: int, names_by_id: dict[int, Any]) -> Entry:
    """Read item `index`. Only exact types are unwrapped, as a subclass may change the items."""
    if type(data) is Subset:
        return _read_entry(data.dataset, int(data.indices[index]), names_by_id)
    if type(data) is ConcatDataset:
        for part in data.datasets:
            if index < len(part):  # type: ignore[arg-type]
                return _read_entry(part, index, names_by_id)
            index -= len(part)  # type: ignore[arg-type]
    has_target_transform = getattr(data, "target_transform", None) is not None
    if id(data) not in names_by_id:
        names_by_id[id(data)] = () if has_target_transform else _get_class_names(data)
    names = names_by_id[id(data)]
    is_default_image_folder = type(data) is ImageFolder and data.loader is default_loader
    if is_default_image_folder and data.transform is None and not has_target_transform:
        path, label = data.samples[index]
        return Path(path), _parse_label(label, names)

    image, label = _unpack_item(data[index])
    image_input = to_image_source(image)
    source = (
        image_input
        if isinstance(image, str | os.PathLike | IOBase)
        else partial(_fetch_image, data, index)
    )
    return source, _parse_label(label, names)


def _get_class_names(data: Any) -> Any:
    for name in ("classes", "class_to_idx"):
        classes = getattr(data, name, None)
        if isinstance(classes, list | tuple | np.ndarray):
            return classes
        if isinstance(classes, Mapping):
            is_by_name = name == "class_to_idx"  # Even where the names are numbers.
            return sort_names_by_index(
                {str(key): value for key, value in classes.items()} if is_by_name else classes
            )
    features = getattr(data, "features", None)  # A Hugging Face dataset inside a torch one.
    return getattr(features.get("label"), "names", ()) if isinstance(features, Mapping) else ()


def _fetch_image(data: Any, index: int) -> ImageSource:
    with USER_DATA_LOCK:
        return to_image_source(_unpack_item(data[index])[0])


def _unpack_item(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping) and {"image", "label"} <= item.keys():
        return item["image"], item["label"]
    if not (isinstance(item, tuple | list) and len(item) == 2):
        size = f" of length {len(item)}" if isinstance(item, tuple | list | Mapping) else ""
        raise DataError(f"{EXPECTED_DATA} Got an item of type {type(item).__name__}{size}.")
    return item[0], item[1]


def _parse_label(label: Any, names: Sequence[Any]) -> str | None:
    """Return the class name, or None if unlabeled. An integer indexes `names`, if not empty."""
    if isinstance(label, Array) or hasattr(label, "item"):
        label = label.squeeze().tolist() if isinstance(label, Array) else label.item()
    if isinstance(label, str | bool):
        return normalize_name(str(label)).strip() or None
    if label is None or str(label) in ("nan", "<NA>"):  # What pandas leaves in an empty cell.
        return None
    if not (isinstance(label, Real) and float(label).is_integer()):
        raise DataError(f"A label must be one string or one integer, got {label!r:.60}.")
    index = int(float(label))
    if not len(names):
        return str(index)
    if index >= len(names):
        raise DataError(f"label must be below the dataset's class count {len(names)}, got {index}.")
    return normalize_name(str(names[index])) if index >= 0 else None


def _iter_hugging_face_readers(
    data: Any, datasets: Any, label_column: str | None
) -> Iterator[Callable[[], Entry]]:
    """Read the labels without the images, which are left encoded for everlearn's decoder."""

    def find_column(feature_type: type, default_names: Sequence[str]) -> str:
        typed_columns = [
            name for name, feature in data.features.items() if isinstance(feature, feature_type)
        ]
        candidates = (
            typed_columns
            if len(typed_columns) == 1
            else [name for name in default_names if name in data.features]
        )
        if len(candidates) != 1:
            role = default_names[0]
            advice = f"Pass {LABEL_COLUMN_OPTION}" if role == "label" else "Rename it to 'image'"
            raise DataError(
                f"Can't tell which of the columns {data.column_names} holds the {role}. {advice}."
            )
        return candidates[0]

    image_column = find_column(datasets.Image, ["image"])
    column = label_column or find_column(datasets.ClassLabel, ["label", "labels"])
    if column not in data.features:
        raise DataError(f"label_column must be one of {data.column_names}, got {column!r}.")
    data, names = data.with_format(None), getattr(data.features[column], "names", ())
    images = data.select_columns(image_column).cast_column(
        image_column, datasets.Image(decode=False)
    )

    def fetch_image(index: int) -> ImageSource:
        file = images[index][image_column] or {}
        content, path = file.get("bytes"), file.get("path") or ""
        if not content and "://" in path:  # Such as zip://a.jpg::b.zip
            try:
                with datasets.utils.file_utils.xopen(path, "rb") as stream:
                    return bytes(stream.read())
            except OSError, KeyError, BadZipFile:
                return Path(path)  # The decoder reports it as missing.
        return content or (Path(path) if path else b"")

    def make_entry(index: int, value: Any) -> Entry:
        return partial(fetch_image, index), None if value == -1 else _parse_label(value, names)

    return (partial(make_entry, *row) for row in enumerate(data.select_columns(column)[:][column]))
