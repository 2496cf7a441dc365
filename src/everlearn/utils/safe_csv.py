"""CSV output that spreadsheets don't evaluate as formulas."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from io import Writer
from typing import Any

NEGATIVE_NUMBER = re.compile(r"-[1-9][0-9]*")


def write_csv(
    stream: Writer[str], columns: Sequence[str], rows: Iterable[Mapping[str, Any]]
) -> None:
    """Write a header of `columns` and then `rows` to `stream`, escaping formulas."""
    writer = csv.DictWriter(stream, columns)
    writer.writeheader()
    writer.writerows({name: _escape_formula(value) for name, value in row.items()} for row in rows)


def _escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula and not NEGATIVE_NUMBER.fullmatch(value) else value
