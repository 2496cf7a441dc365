"""A classifier's class names, in the order of its outputs."""

import csv
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from timm.utils import natural_key

from everlearn.config import PathLike
from everlearn.data.directory_tree import Directory
from everlearn.data.image_folder import find_split_directories
from everlearn.data.split_names import SPLIT_NAMES
from everlearn.data.table import read_text
from everlearn.data.types import normalize_name
from everlearn.errors import DataError

type ClassNames = PathLike | Iterable[str] | Mapping[Any, Any]

INDEX_FIRST = re.compile(r'"?(?P<index>\d+)"? *(?P<delimiter>[,;:\t]?)\s*(?<=\W)(?P<name>.+)')
INDEX_LAST = re.compile(r'(?P<name>.+?) *(?P<delimiter>[,;:\t]?)\s*(?<=[\s,;:])"?(?P<index>\d+)"?')


def parse_class_names(classes: ClassNames) -> list[str]:
    """Return the names in `classes`, a list, mapping, file or directory, in output order.

    Raise DataError if the order is ambiguous, or there are not at least 2 distinct, non-empty
    names.
    """
    if isinstance(classes, str | os.PathLike):
        classes = _read_class_names(Path(classes).expanduser())
    if isinstance(classes, set | frozenset) or not isinstance(classes, Iterable):
        raise DataError(
            "classes must be a list in the order of the classifier's outputs, "
            f"got {type(classes).__name__}."
        )
    ordered = list(sort_names_by_index(classes) if isinstance(classes, Mapping) else classes)
    if nested := [
        name for name in ordered if isinstance(name, Iterable) and not isinstance(name, str)
    ]:
        raise DataError(f"A class name must be a string, got {nested[0]!r:.60}.")
    names = [normalize_name(str(name)) for name in ordered]
    if len(names) < 2 or not all(map(str.strip, names)):
        raise DataError(
            "classes must have at least 2 names, one on each line and none empty, "
            f"got {names!r:.60}."
        )
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"The class name {duplicates[0]!r} occurs twice. Rename one.")
    return names


def _read_class_names(path: Path) -> Any:
    if path.is_dir():
        return _list_class_directories(path)
    if not path.is_file():
        raise DataError(f"The class names file {path} doesn't exist.")
    text = read_text(path)
    if path.suffix.lower() == ".json":
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path} is not JSON: {error}.") from None
        return document if isinstance(document, list | dict) else []
    lines = list(filter(None, map(_unquote_line, text.splitlines())))
    for pattern in (INDEX_FIRST, INDEX_LAST):
        rows = [match for line in lines if (match := pattern.fullmatch(line))]
        names = {int(row["index"]): _unquote_line(row["name"]) for row in rows}
        # Without a delimiter, a number may be part of a name, as in "20 euros" or "grade 0".
        is_index = all(row["delimiter"] for row in rows) or (
            names.keys() == set(range(len(lines))) and len(set(names.values())) == len(lines)
        )
        if len(names) == len(lines) and is_index:
            return names
    return lines


def _unquote_line(line: str) -> str:
    """Remove the quotes and the empty padding cells that a spreadsheet adds to `line`."""
    line = line.replace("\xa0", " ").strip(" \t,;\ufeff\u200b\x1a\x00")
    if line.startswith('"') and len(cells := next(csv.reader([line]))) == 1:
        return cells[0].strip()
    return line


def sort_names_by_index(mapping: Mapping[Any, Any]) -> list[Any]:
    """Return the names of an index-to-name or name-to-index `mapping`, ordered by index."""
    if all(isinstance(value, Integral) for value in mapping.values()):
        inverse = {index: name for name, index in mapping.items()}
        if not any(isinstance(key, Integral) for key in mapping):
            mapping = inverse
        elif inverse.keys() == mapping.keys() and inverse != mapping:
            raise DataError("Either side of the class mapping could be the indices. Pass a list.")
    names = {str(index): name for index, name in mapping.items()}
    if missing := [index for index in range(len(names)) if str(index) not in names]:
        raise DataError(f"Class indices must run from 0, but index {missing[0]} has no name.")
    return [names[str(index)] for index in range(len(names))]


def _list_class_directories(path: Path) -> list[str]:
    root = Directory(path)
    directories = root.subdirectories
    directory_splits = {child: SPLIT_NAMES.get(child.name.lower()) for child in directories}
    if "train" not in directory_splits.values():
        directory_splits |= find_split_directories(root)
    for directory in directories:
        if directory_splits.get(directory) == "train" and len(directory.subdirectories) > 1:
            return _list_class_directories(directory.path)
    names = sorted(directory.path.name for directory in directories)
    if names != sorted(names, key=natural_key):
        raise DataError(
            f"timm and torchvision would number the classes in {path} differently. Pass a file "
            "with their names in the classifier's order."
        )
    return names
