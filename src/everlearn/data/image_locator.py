"""Resolving a label file's paths, bare ids and upload URLs to local image files."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from urllib.parse import unquote

from everlearn.data.directory_tree import Directory
from everlearn.data.image_formats import IMAGE_SUFFIXES
from everlearn.data.masks import find_masks
from everlearn.data.split_names import get_named_split, parse_split_name
from everlearn.data.types import IMAGE_DIRECTORY_OPTION, Split, normalize_name
from everlearn.errors import DataError

MAX_SEARCHED_FILES = 2_000_000
MAX_MATCHED_DEPTH = 4
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio adds it to each uploaded file's name.

type PathKey = tuple[str, ...]
type PathIndex = dict[PathKey, list[Path]]


class ImageLocator:
    """Resolves cells of `file` relative to `directory`, or by a search if no such path exists."""

    def __init__(self, file: Path, directory: Path) -> None:
        self.file, self.directory = file, directory
        self.matches_ids = False
        """Whether a cell with no image suffix is looked up among the stems of image files."""
        self._indexes: dict[bool, PathIndex] = {}

    def is_image_reference(self, cell: str) -> bool:
        """Return whether `cell` has an image suffix, or resolves to a file."""
        suffix = Path(_parse_cell(cell)[-1]).suffix.lower()
        return suffix in IMAGE_SUFFIXES or self.has_image(cell)

    def is_existing_path(self, cell: str) -> bool:
        """Return whether `cell` is the path of a file other than the label file."""
        path = self._join_path(cell)
        return path != self.file and os.path.isfile(path)  # noqa: PTH113, as a cell holds any text.

    def has_image(self, cell: str) -> bool:
        """Return whether `cell` is an existing path or, with `matches_ids`, an image's id."""
        if self.is_existing_path(cell):
            return True
        return self.matches_ids and _parse_cell(cell)[-1:] in self._get_index(self._is_test_file)

    def locate_images(self, cells: Collection[str], split: Split) -> dict[str, Path]:
        """Map each cell to its image, or to the path at which it is missing."""
        paths = {cell: self._join_path(cell) for cell in cells}
        if any(map(os.path.isfile, paths.values())):
            return paths
        if split == "train":
            split = get_named_split(self.file.stem) or split
        matches = _match_cells(cells, self._get_index(split == "test"))
        return paths | {cell: self._choose_image(cell, matches[cell], split) for cell in matches}

    @property
    def _is_test_file(self) -> bool:
        return get_named_split(self.file.stem) == "test"

    def _join_path(self, cell: str) -> Path:
        """Join `cell` to `directory`, accepting backslashes and both NFC and NFD."""
        posix_path = cell.replace("\\", "/")
        spellings = [
            cell,
            posix_path,
            *(unicodedata.normalize(form, posix_path) for form in ("NFC", "NFD")),
        ]
        paths = (self.directory / spelling for spelling in dict.fromkeys(spellings))
        return next(filter(os.path.isfile, paths), self.directory / posix_path)

    def _choose_image(self, cell: str, images: list[Path], split: Split) -> Path:
        if len(images) > 1:
            depth = len(self.directory.parts)
            images = [
                image for image in images if split in map(get_named_split, image.parts[depth:-1])
            ] or images
        if len(images) > 1:
            images = sorted(set(images) - find_masks(images, self.directory))
        if len(images) > 1:
            is_one_directory = images[0].parent == images[1].parent
            raise DataError(
                f"{cell!r} in {self.file} matches both {images[0]} and {images[1]}. "
                + ("Add the suffix." if is_one_directory else f"Pass {IMAGE_DIRECTORY_OPTION}.")
            )
        return images[0]

    def _get_index(self, includes_test: bool) -> PathIndex:
        """Index each image by the last components of its path, with and without the suffix."""
        if includes_test not in self._indexes:
            index: PathIndex = defaultdict(list)
            directories = Directory(self.directory).walk(
                exclude=lambda child: not includes_test and _is_test_split(child)
            )
            files = (file for directory in directories for file in directory.files)
            for file_count, file in enumerate(files):
                if file_count >= MAX_SEARCHED_FILES:
                    raise DataError(
                        f"{self.directory} exceeds the limit of {MAX_SEARCHED_FILES:,} files to "
                        f"search for the images of {self.file}. Pass {IMAGE_DIRECTORY_OPTION}."
                    )
                if file.suffix.lower() in IMAGE_SUFFIXES:
                    *parents, name = map(normalize_name, file.parts[len(self.directory.parts) :])
                    for parts in ((*parents, name), (*parents, name.rpartition(".")[0])):
                        for depth in range(1, min(len(parts), MAX_MATCHED_DEPTH) + 1):
                            index[parts[-depth:]].append(file)
            self._indexes[includes_test] = index
        return self._indexes[includes_test]


def _is_test_split(directory: Directory) -> bool:
    """Return true for `test/`, `test_images/`, and `seg_test/` beside `seg_train/`."""
    name = parse_split_name(directory.name)
    if name is None or name.split != "test":
        return False
    siblings = Directory(directory.path.parent).subdirectories if name.qualifier else []
    return not name.qualifier or any(
        parse_split_name(sibling.name) in {("train", name.qualifier), ("train", ())}
        for sibling in siblings
    )


def _parse_cell(cell: str) -> PathKey:
    if "://" in cell or cell.startswith("/data/"):
        cell = unquote(cell.rpartition("?d=")[2].partition("?")[0])
    return tuple(normalize_name(cell).replace("\\", "/").removeprefix("./").split("/"))


def _match_cells(cells: Collection[str], index: PathIndex) -> dict[str, list[Path]]:
    """Compare the same number of trailing components for all cells, as many as most allow.

    A missing `cat/1.jpg` therefore never matches `dog/1.jpg`.
    """
    keys = {cell: _parse_cell(cell) for cell in cells}

    def get_images(key: PathKey) -> list[Path] | None:
        return index.get(key) or index.get((*key[:-1], UPLOAD_PREFIX.sub("", key[-1])))

    matches_by_depth = [
        {cell: images for cell, key in keys.items() if (images := get_images(key[-depth:]))}
        for depth in range(MAX_MATCHED_DEPTH, 0, -1)
    ]
    return next(
        matches for matches in matches_by_depth if 2 * len(matches) >= len(matches_by_depth[-1])
    )
