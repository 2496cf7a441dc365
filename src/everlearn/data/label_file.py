"""Labeled images from a table of path and label, with an optional split."""

import os
import re
import unicodedata
from contextlib import suppress
from pathlib import Path

from everlearn.data.directory_tree import Directory, get_directory_name
from everlearn.data.image_locator import ImageLocator
from everlearn.data.split_names import SPLIT_NAMES, get_named_split, is_generic_name
from everlearn.data.table import NoLabelsError, Row, find_columns, read_rows, split_header
from everlearn.data.types import (
    DEFAULT_LAYOUT,
    IMAGE_DIRECTORY_OPTION,
    LABEL_COLUMN_OPTION,
    LEAF_CLASSES_OPTION,
    Example,
    LayoutOptions,
    SkippedFile,
    Split,
    SplitIndex,
    normalize_name,
)
from everlearn.errors import DataError

LABEL_FILE_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".jsonl"}
WORKBOOK_SUFFIXES = {".xls", ".xlsx", ".xlsm", ".ods", ".numbers"}
# For these file names, the default task name is that of the parent directory.
GENERIC_STEMS = {"labels", "label", "data", "metadata", "annotations", "index", "_classes"}
# Such as #N/A, #NV, #NAME?, #WERT! and Err:502, in any spreadsheet locale.
FORMULA_ERROR = re.compile(r"#(N/[ABD]|NV|I/T|Н/Д|[^a-z\s]{3,}[!?])|Err:\d{3}")
JSON_CONTAINER = re.compile(r'\{".*\}|\[(["{]|\d+,).*\]')
METADATA_NAMES = {"metadata.csv", "metadata.tsv", "metadata.jsonl", "_classes.csv"}
SHARD_NAME = re.compile(r"(?:.*[\W_])?(?:shard|part|chunk|batch)[\W_]*\d+", re.IGNORECASE)


class LabelFileSource:
    """A CSV, TSV, text or JSON Lines file with one image and its label in each row."""

    description = "label file"

    def __init__(self, file: Path, layout: LayoutOptions = DEFAULT_LAYOUT) -> None:
        if file.suffix.lower() in WORKBOOK_SUFFIXES:
            raise DataError(f'{file} is a workbook. Save its sheet as "CSV UTF-8", and pass that.')
        layout.check_unset("a label file", "leaf_classes")
        self.file = file
        is_generic = file.stem.lower() in GENERIC_STEMS or file.stem.lower() in SPLIT_NAMES
        self.name = get_directory_name(file.parent) if is_generic else normalize_name(file.stem)
        self._split_indexes: dict[Split, SplitIndex] = {}
        self._first_uses: dict[str, tuple[str, Split, int]] = {}
        self._first_spellings: dict[str, tuple[str, int]] = {}

        self._unresolved_rows: dict[Split, list[tuple[Row, str]]] = {}
        self._locator = ImageLocator(file, layout.resolve_image_directory(file.parent))

        header, rows = split_header(self._locator, read_rows(self._locator))
        self.columns = find_columns(self._locator, header, rows, layout.label_column)
        for row in rows:
            self._add_row(row)
        # A search for the test images is deferred, so that training never enters their directory.
        for split in list(self._unresolved_rows):
            cells = (row[self.columns.path_index] for row, _ in self._unresolved_rows[split])
            if split != "test" or any(map(self._locator.is_existing_path, cells)):
                self._resolve_rows(split)

    def list_split(self, split: Split) -> SplitIndex | None:
        """List the rows of `split`, or return None if it has none."""
        if split in self._unresolved_rows:
            self._resolve_rows(split)
        return self._split_indexes.get(split)

    def list_all_examples(self) -> list[Example]:
        """Return the examples of every split whose image paths are already resolved."""
        return [
            example
            for split_index in self._split_indexes.values()
            for example in split_index.examples
        ]

    def _add_row(self, row: Row) -> None:
        if len(row.cells) > self.columns.column_count:
            raise self._make_row_error(
                row,
                f"expected at most {self.columns.column_count} cells, got {len(row.cells)}. "
                "Quote its label or path",
            )
        cell, labels = row[self.columns.path_index], self.columns.get_labels(row)
        label = normalize_name(labels[0]) if len(labels) == 1 else ""
        if JSON_CONTAINER.fullmatch(label):
            raise self._make_row_error(row, f"expected one class name, got {label:.60}")
        is_complete = cell and label and not FORMULA_ERROR.fullmatch(label)
        split_name = self.columns.get_split_name(row)
        if is_complete and split_name.lower() not in SPLIT_NAMES:
            raise self._make_row_error(row, f"split must be train, val or test, got {split_name!r}")
        split = SPLIT_NAMES.get(split_name.lower(), "train")
        split_index = self._split_indexes.setdefault(split, SplitIndex([], []))
        if not is_complete:
            problem = "several labels" if len(labels) > 1 else "no label"
            reason = f"{problem} for {cell}" if cell else "no path"
            split_index.skipped.append(SkippedFile(f"{self.file}, line {row.line}", reason))
            return
        self._check_spelling(row, label)
        self._unresolved_rows.setdefault(split, []).append((row, label))

    def _resolve_rows(self, split: Split) -> None:
        rows, examples = self._unresolved_rows[split], self._split_indexes[split].examples
        cells = [row[self.columns.path_index] for row, _ in rows]
        paths = self._locator.locate_images(cells, split)
        if not any(map(os.path.isfile, paths.values())):
            raise DataError(
                f"No {split} image of {self.file}, such as {cells[0]}, is in "
                f"{self._locator.directory}. Pass {IMAGE_DIRECTORY_OPTION}."
            )
        for cell, (row, label) in zip(cells, rows, strict=True):
            if self._register_image(row, paths[cell], label, split):
                examples.append(Example(paths[cell], label))
        examples.sort(key=_get_sort_key)  # The order of class directories, not of the rows.
        del self._unresolved_rows[split]

    def _check_spelling(self, row: Row, label: str) -> None:
        spelling, line = self._first_spellings.setdefault(
            _canonicalize_label(label), (label, row.line)
        )
        if spelling != label:
            problem = f"{label!r} is {spelling!r} on line {line}"
            raise self._make_row_error(
                row, f"{problem}. Use one spelling, or clearly distinct names"
            )

    def _register_image(self, row: Row, path: Path, label: str, split: Split) -> bool:
        """Return whether `row` is the first to list `path`, and reject a conflicting duplicate."""
        absolute_path = os.path.normpath(path.absolute())
        *first_use, line = self._first_uses.setdefault(absolute_path, (label, split, row.line))
        if first_use != [label, split]:
            raise self._make_row_error(row, f"its image has another label or split on line {line}")
        return line == row.line

    def _make_row_error(self, row: Row, problem: str) -> DataError:
        return DataError(f"{self.file}, line {row.line}: {problem}.")


def _canonicalize_label(label: str) -> str:
    """Remove differences of case, spacing and number format. `a` and `A` stay distinct."""
    label = unicodedata.normalize("NFKC", label).rstrip(".") or label
    label = re.sub(r"^(\d+)[.,]0+$", r"\1", " ".join(label.split()))
    return label.casefold() if len(label) > 1 else label


def _get_sort_key(example: Example) -> tuple[str, list[str], str]:
    *directories, name = normalize_name(str(example.source)).split(os.sep)  # noqa: PTH206
    return example.label, directories, name


def find_metadata_file(directory: Directory) -> Path | None:
    """Find the label file of Hugging Face's imagefolder layout, or of Roboflow's."""
    return next((file for file in directory.files if file.name.lower() in METADATA_NAMES), None)


def open_metadata(
    directory: Directory, layout: LayoutOptions, class_parent: Directory
) -> LabelFileSource | None:
    """Open the metadata file, or return None if it is absent or only annotates the classes."""
    file = find_metadata_file(directory)
    if file is None or layout.leaf_classes:
        return None
    if (
        layout.label_column
        or not class_parent.contains_classes
        or all(
            SHARD_NAME.fullmatch(child.name) or is_generic_name(child.name)
            for child in class_parent.subdirectories
        )
    ):
        return LabelFileSource(file, layout)
    advice = f"To take the labels from the directories instead, pass {LEAF_CLASSES_OPTION}."
    try:
        label_file = LabelFileSource(file, layout)
    except NoLabelsError:
        return None
    except DataError as error:
        raise DataError(f"{error} {advice}") from None
    examples = label_file.list_all_examples()
    labels = {example.label for example in examples}
    pairs = {(Path(example.location).parent.name, example.label) for example in examples}
    repeats_directories = len(pairs) == len(labels) == len({name for name, _ in pairs})
    if label_file.columns.is_label_certain:
        return None if repeats_directories and all(map(str.isdigit, labels)) else label_file
    if repeats_directories or 2 * len(labels) > len(examples):  # Captions rarely repeat.
        return None
    raise DataError(
        f"Can't tell whether {file} or the directories beside it give the labels. To take them "
        f"from the file, pass {LABEL_COLUMN_OPTION}. {advice}"
    )


def open_label_file_beside(
    directory: Directory, split: Split, layout: LayoutOptions
) -> LabelFileSource | None:
    """Open the label file for `split` in a directory that has no class directories."""
    label_files = []
    for file in directory.files:
        is_for_split = (get_named_split(file.stem) or "train") == split
        if (
            is_for_split
            and file.suffix.lower() in LABEL_FILE_SUFFIXES
            and "submission" not in file.stem.lower()
        ):
            with suppress(NoLabelsError):
                label_files.append(LabelFileSource(file, layout))
    if len(label_files) > 1:
        names = ", ".join(label_file.file.name for label_file in label_files)
        raise DataError(f"{directory.path} has several label files: {names}. Pass one as DATA.")
    return label_files[0] if label_files else None
