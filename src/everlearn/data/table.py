"""Parsing a label file into rows, and finding its path, label and split columns."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median_low

from everlearn.data.image_formats import IMAGE_SUFFIXES
from everlearn.data.image_locator import ImageLocator
from everlearn.data.split_names import SPLIT_NAMES
from everlearn.data.types import IMAGE_DIRECTORY_OPTION, LABEL_COLUMN_OPTION
from everlearn.errors import DataError

MAX_BYTES = 500_000_000
MAX_ROWS = 2_000_000
MAX_JSON_KEYS = 1000
DELIMITERS = "\t,;|"
SAMPLE_ROW_COUNT = 1000
PATH_END = re.compile(
    rf"(?:{'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})(?=\s)", re.IGNORECASE
)
PATH_HEADINGS = {"path", "filepath", "imagepath", "file", "filename", "image", "photo"}
ID_HEADINGS = {"id", "imageid", "imgid", "imagename", "idcode", "name", "img"}
LABEL_HEADINGS = {"label", "labels", "class", "classname", "category", "choice"}
SPLIT_HEADINGS = {"split", "subset", "partition"}
# Row numbers and the metadata columns of annotation tools.
IGNORED_HEADING = re.compile(r"id|index|unnamed\d*|annotat(or|ionid)|(cre|upd)atedat|leadtime")
SPLIT_FLAG_HEADING = re.compile(rf"is({'|'.join(SPLIT_NAMES)})(?:set|image)?")
MIN_ONE_HOT_FRACTION = 0.8
BOOLEANS = {
    **dict.fromkeys(["1", "1.0", "1,0", "true", "yes", "t", "y"], True),
    **dict.fromkeys(["0", "0.0", "0,0", "false", "no", "f", "n", ""], False),
}


class NoLabelsError(DataError):
    """The file has no rows of image and label."""


@dataclass(frozen=True, slots=True)
class Row:
    """The cells of one record, and the line number at which it starts."""

    line: int
    cells: list[str]
    """The stripped cells, without trailing empty ones."""

    def __getitem__(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""


def read_rows(locator: ImageLocator) -> list[Row]:
    """Parse the non-empty rows, with the delimiter that yields the most image references."""
    file = locator.file
    text = read_text(file)
    if max(map(text.count, "\r\n")) > MAX_ROWS:
        raise DataError(f"{file} exceeds the limit of {MAX_ROWS:,} lines for a label file.")
    parsers = [partial(_parse_delimited, file, text, delimiter) for delimiter in DELIMITERS]
    parsers.append(partial(_parse_space_separated, text))
    if file.suffix.lower() == ".jsonl":
        rows = _parse_json_lines(file, text)
        parsers = [partial(lambda strict: iter(rows))]
    for matches_ids in (False, True):  # Ids cost a search of the directory tree.
        locator.matches_ids = matches_ids
        scores = [_count_image_rows(locator, parse(strict=False)) for parse in parsers]
        # Spaces also occur inside the cells of a delimited file, so they are the last resort.
        if any(best_score := max(scores[: len(DELIMITERS)])) or any(best_score := scores[-1]):
            return list(parsers[scores.index(best_score)](strict=True))
    raise NoLabelsError(
        f"{file} has no row with an image's path and a label, such as: cats/001.jpg,cat\n"
        f"If its rows hold ids of images outside {locator.directory}, or in a test split, pass "
        f"{IMAGE_DIRECTORY_OPTION}."
    )


def read_text(file: Path) -> str:
    """Decode `file` as UTF-8, -16 or -32. Raise DataError if that fails or it is too large."""
    if file.stat().st_size > MAX_BYTES:
        raise DataError(f"{file} exceeds the limit of {MAX_BYTES // 10**6} MB for a label file.")
    content = file.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = len(content[: error.end].splitlines())
        raise DataError(
            f"{file}, line {line}: the text is not Unicode, and a guess at its code page could "
            'change the labels. Save the file as "CSV UTF-8".'
        ) from None


def _parse_delimited(file: Path, text: str, delimiter: str, strict: bool = True) -> Iterator[Row]:
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for record in reader:
            cells = [cell.strip().strip("\ufeff\u200b\x1a\x00") for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise DataError(f"{file}, line {line}: {error}. Check its quotation marks.") from None


def _parse_space_separated(text: str, strict: bool) -> Iterator[Row]:
    """Parse `path label` lines. A path ends at its image suffix, so both may contain spaces."""
    for line_number, line in enumerate(map(str.strip, text.splitlines()), start=1):
        if match := PATH_END.search(line):
            path, label = line[: match.end()], line[match.end() :].strip()
            fields = label.split()
            yield Row(line_number, [path, *(fields if fields[0].isdigit() else [label])])
        elif line and not line.startswith("#"):
            is_path_last = Path(line).suffix.lower() in IMAGE_SUFFIXES
            yield Row(line_number, line.split(maxsplit=1 if is_path_last else -1))


def _parse_json_lines(file: Path, text: str) -> list[Row]:
    """Return a header of the objects' keys, and a row for each object."""
    column_indices: dict[str, int] = {}
    rows = []
    for line_number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError, RecursionError:
            record = None
        if not isinstance(record, dict):
            raise DataError(f"{file}, line {line_number}: expected one JSON object.")
        for key in record:
            column_indices.setdefault(key, len(column_indices))
        if len(column_indices) > MAX_JSON_KEYS:
            raise DataError(f"{file} exceeds the limit of {MAX_JSON_KEYS:,} distinct keys.")
        rows.append(
            Row(line_number, [_format_json_value(record.get(key)) for key in column_indices])
        )
    return [Row(0, list(column_indices)), *rows]


def _format_json_value(value: object) -> str:
    if isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    if isinstance(value, list | dict):
        return json.dumps(value)
    return "" if value is None else str(value).strip()


def _count_image_rows(locator: ImageLocator, rows: Iterator[Row]) -> tuple[int, int]:
    """Count the sampled rows with an existing image, and those with any image reference."""
    sample = [row.cells for row in itertools.islice(rows, SAMPLE_ROW_COUNT) if len(row.cells) > 1]
    references = {
        cell for cell in set(itertools.chain(*sample)) if locator.is_image_reference(cell)
    }
    existing = set(filter(locator.has_image, references))
    return sum(not existing.isdisjoint(cells) for cells in sample), sum(
        not references.isdisjoint(cells) for cells in sample
    )


@dataclass(frozen=True)
class Columns:
    """The columns of a label file that contain the path, the label and the split."""

    path_index: int
    label: int | dict[int, str]
    """The label column's index, or the class name for the index of each one-hot column."""
    split_index: int | None
    column_count: int
    is_label_certain: bool
    """False where the label column was chosen only because no other is left."""
    flagged_split: str | None
    """The split that a true value selects, where the split column is boolean like `is_valid`."""

    def get_labels(self, row: Row) -> list[str]:
        """Return the labels of `row`, of which one-hot columns can give several."""
        if isinstance(self.label, int):
            return [row[self.label]] if row[self.label] else []
        return [name for index, name in self.label.items() if BOOLEANS[row[index].lower()]]

    def get_split_name(self, row: Row) -> str:
        """Return the unvalidated split name of `row`, or "train" without a split column."""
        value = "train" if self.split_index is None else row[self.split_index]
        if self.flagged_split is None or value.lower() not in BOOLEANS:
            return value
        if BOOLEANS[value.lower()]:
            return self.flagged_split
        return "test" if self.flagged_split == "train" else "train"


def split_header(locator: ImageLocator, rows: list[Row]) -> tuple[list[str], list[Row]]:
    """Return the header's cells, empty if there is no header, and the data rows."""
    first_data_index = next(
        index for index, row in enumerate(rows) if any(map(locator.is_image_reference, row.cells))
    )
    if (PATH_HEADINGS | ID_HEADINGS) & set(
        _normalize_headings(rows[first_data_index].cells)
    ) and locator.matches_ids:
        first_data_index += 1  # A header such as `id,0,1`, whose class names are also ids.
    # A title or Excel's "sep=;" has one cell, and a header has several.
    candidates = [
        index for index in range(first_data_index) if sum(map(bool, rows[index].cells)) > 1
    ]
    recognized = [
        index
        for index in candidates
        if (PATH_HEADINGS | LABEL_HEADINGS) & set(_normalize_headings(rows[index].cells))
    ]
    if not candidates:
        return [], rows[first_data_index:]
    header_index = (recognized or candidates)[-1]
    header = rows[header_index].cells
    lowercase_header = [cell.lower() for cell in header]
    return header, [
        row
        for row in rows[header_index + 1 :]
        if list(map(str.lower, row.cells)) != lowercase_header
    ]


def find_columns(
    locator: ImageLocator, header: list[str], rows: list[Row], label_column: str | None
) -> Columns:
    """Identify the columns by heading, or else by content. Raise DataError if ambiguous."""
    file, headings = locator.file, _normalize_headings(header)
    if not rows:
        raise NoLabelsError(f"{file} has no row with an image's path and a label.")
    column_count = max(len(headings), median_low(len(row.cells) for row in rows), 2)
    cells_by_column = {
        index: values
        for index in range(column_count)
        if (values := [row[index] for row in rows if row[index]])
    }

    def find_headings(expected: set[str]) -> list[int]:
        return [index for index, heading in enumerate(headings) if heading in expected]

    names = header or [str(index) for index in range(1, column_count + 1)]
    label_advice = (
        f"Pass {LABEL_COLUMN_OPTION}, with one of: {', '.join(filter(None, names[:20]))}."
    )

    def select_column(role: str, *candidates: list[int]) -> int:
        choices = next(filter(None, [find_headings({role}), *candidates]), [])
        if len(choices) != 1:
            advice = label_advice if role == "label" else f"Give that column the heading {role}."
            raise (DataError if choices else NoLabelsError)(
                f"Can't tell which column of {file} holds the {role}. {advice}"
            )
        return choices[0]

    label_indices = find_headings(LABEL_HEADINGS)
    if label_column is not None:
        label_indices = [index for index, name in enumerate(names) if name == label_column]
        label_indices = label_indices or find_headings(set(_normalize_headings([label_column])))
        if len(label_indices) != 1:
            raise DataError(
                f"{file} has {len(label_indices)} columns {label_column!r}. {label_advice}"
            )

    path_indices = [
        index
        for index in cells_by_column
        if index not in label_indices and _is_path_column(locator, cells_by_column[index])
    ]
    if locator.matches_ids:  # Class indices can be ids too, but they repeat.
        distinct_counts = {index: len(set(cells_by_column[index])) for index in path_indices}
        path_indices = [
            index
            for index in path_indices
            if distinct_counts[index] == max(distinct_counts.values())
        ]
    by_heading = (
        [index for index in path_indices if index in find_headings(expected)]
        for expected in (PATH_HEADINGS, ID_HEADINGS)
    )
    path_index = select_column("path", *by_heading, path_indices)
    ignored_indices = find_headings({name for name in headings if IGNORED_HEADING.fullmatch(name)})
    if headings[:1] == [""]:
        ignored_indices.append(0)
    other_indices = [
        index
        for index in cells_by_column
        if index not in (path_index, *label_indices, *ignored_indices)
    ]

    split_indices, flagged_splits = (
        [index for index in find_headings(SPLIT_HEADINGS) if index not in label_indices],
        {},
    )
    if not split_indices and (label_indices or len(other_indices) > 1):
        matches = {index: SPLIT_FLAG_HEADING.fullmatch(name) for index, name in enumerate(headings)}
        flagged_splits = {
            index: SPLIT_NAMES[match[1]]
            for index, match in matches.items()
            if match and index in other_indices
        }
        split_indices = list(flagged_splits) or [
            index
            for index in other_indices
            if _is_split_column(cells_by_column[index], len(rows), is_required=not label_indices)
        ]
    split_index = select_column("split", split_indices) if split_indices else None
    other_indices = [index for index in other_indices if index != split_index]

    one_hot = {} if label_indices else _find_one_hot_columns(header, rows, other_indices)
    label = (
        label_indices[0]
        if label_column is not None
        else one_hot or select_column("label", label_indices, other_indices)
    )
    return Columns(
        path_index,
        label,
        split_index if split_index in cells_by_column else None,
        column_count,
        is_label_certain=bool(label_indices or one_hot),
        flagged_split=None if split_index is None else flagged_splits.get(split_index),
    )


def _find_one_hot_columns(header: list[str], rows: list[Row], indices: list[int]) -> dict[int, str]:
    """Return the boolean columns' headings, if exactly one is true in most rows."""
    columns = {
        index: header[index]
        for index in indices
        if index < len(header) and all(row[index].lower() in BOOLEANS for row in rows)
    }
    single_count = sum(sum(BOOLEANS[row[index].lower()] for index in columns) == 1 for row in rows)
    return columns if len(columns) > 1 and single_count >= MIN_ONE_HOT_FRACTION * len(rows) else {}


def _normalize_headings(cells: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]


def _is_path_column(locator: ImageLocator, cells: Sequence[str]) -> bool:
    sample = set(cells[:SAMPLE_ROW_COUNT])
    return 2 * sum(map(locator.is_image_reference, sample)) >= len(sample)


def _is_split_column(cells: Sequence[str], row_count: int, is_required: bool) -> bool:
    """Return whether most cells are split names, and not all "valid" unless `is_required`."""
    splits = [SPLIT_NAMES[value] for value in map(str.lower, cells) if value in SPLIT_NAMES]
    return 2 * len(splits) >= row_count and (is_required or set(splits) != {"val"})
