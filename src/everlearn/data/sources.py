"""Opening a path or Python data as a source of labeled images."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from everlearn.config import PathLike
from everlearn.data.archive import ZipSource
from everlearn.data.image_folder import EXPECTED_LAYOUT, ImageFolderSource
from everlearn.data.label_file import LABEL_FILE_SUFFIXES, WORKBOOK_SUFFIXES, LabelFileSource
from everlearn.data.official import detect_official
from everlearn.data.split_names import SPLIT_NAMES
from everlearn.data.types import DEFAULT_LAYOUT, DataSource, LayoutOptions, Split, SplitIndex
from everlearn.errors import DataError

DEFAULT_SOURCE_NAME = "the data set"  # `compare` stores it as the name of an unnamed task.


class MapStyleDataset(Protocol):
    """An object that is indexed by integers, such as a torch `Dataset`."""

    def __getitem__(self, index: int, /) -> Any: ...


type Data = PathLike | DataSource | MapStyleDataset | Iterable[Any]


def open_source(data: Data, layout: LayoutOptions = DEFAULT_LAYOUT) -> DataSource:
    """Return a source for `data`: a path, Python data, or a source, which is returned as is.

    Raise DataError if `data` is missing or malformed, or if an option of `layout` doesn't apply.
    """
    if isinstance(data, DataSource):
        layout.check_unset("an open source", "image_directory", "label_column", "leaf_classes")
        return data
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        if path.suffix.lower() in LABEL_FILE_SUFFIXES | WORKBOOK_SUFFIXES and path.is_file():
            return LabelFileSource(path, layout)
        if path.suffix.lower() == ".zip" and path.is_file():
            return ZipSource(path, partial(open_source, layout=layout))
        official = detect_official(path) if not any(vars(layout).values()) else None
        return official or ImageFolderSource(path, layout)
    if isinstance(data, Mapping) and any(str(key).lower() in SPLIT_NAMES for key in data):
        return SplitMappingSource(data, DEFAULT_SOURCE_NAME, layout)
    from everlearn.data.in_memory import InMemorySource  # Deferred, as it imports torch.

    layout.check_unset("data in memory", "image_directory", "leaf_classes")
    return InMemorySource(data, DEFAULT_SOURCE_NAME, layout.label_column)


class RenamedSource:
    """A view of `source` with another `name`."""

    def __init__(self, source: DataSource, name: str) -> None:
        self.name, self.description, self.source = name, source.description, source

    def list_split(self, split: Split) -> SplitIndex | None:
        """List `split` of the wrapped source."""
        return self.source.list_split(split)


class SplitMappingSource:
    """A mapping from split names to data, such as a Hugging Face `DatasetDict`."""

    description = "Python data"

    def __init__(self, data_by_split: Mapping[Any, Data], name: str, layout: LayoutOptions) -> None:
        self.data_by_split, self.name, self.layout = dict(data_by_split), name, layout
        self._sources: dict[Split, DataSource] = {}
        unknown_keys = [key for key in data_by_split if str(key).lower() not in SPLIT_NAMES]
        splits = {SPLIT_NAMES.get(str(key).lower()) for key in data_by_split}
        if unknown_keys and not splits >= {"train", "test"}:  # It may be the missing split.
            raise DataError(
                f"{unknown_keys[0]!r} is not a split. "
                "Rename it to train, val or test, or remove it."
            )

    def list_split(self, split: Split) -> SplitIndex | None:
        """List the data under the key for `split`, which is opened on first use."""
        keys = [key for key in self.data_by_split if SPLIT_NAMES.get(str(key).lower()) == split]
        if len(keys) > 1:
            raise DataError(f"{keys[0]!r} and {keys[1]!r} name the same split. Keep one.")
        if not keys:
            return None
        if split not in self._sources:
            self._sources[split] = open_source(self.data_by_split[keys[0]], self.layout)
        source = self._sources[split]
        split_index = source.list_split(split) or list_training_split(source)
        if split == "train":
            return split_index
        examples = [replace(each, item_name=f"{split} item") for each in split_index.examples]
        return replace(split_index, examples=examples)


def make_reusable(data: Data) -> Data:
    """Open Python `data` so that an iterator can be listed twice, and return a path as is.

    A path stays unopened, since only the rank that reads it needs access to it.
    """
    return data if isinstance(data, str | os.PathLike) else open_source(data)


def list_training_split(source: DataSource) -> SplitIndex:
    """List the training split of `source`, or raise DataError if it has none."""
    split_index = source.list_split("train")
    if split_index is None:
        raise DataError(f"{source.name!r} has no training images.\n{EXPECTED_LAYOUT}")
    return split_index


def list_evaluation_split(source: DataSource) -> SplitIndex:
    """List the first split that `source` has of test, val and train, or raise DataError."""
    test_index = source.list_split("test")
    if test_index is None:
        return source.list_split("val") or list_training_split(source)
    # An unlabeled test split falls back to the validation split, never to the training split.
    if not test_index.examples and (val_index := source.list_split("val")):
        return replace(val_index, skipped=test_index.skipped + val_index.skipped)
    return test_index
