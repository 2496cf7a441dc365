"""The terminal: results on standard output, and everything else on standard error."""

import io
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

import rich.progress
from rich import box
from rich.console import Console
from rich.table import Table

from everlearn.data.types import SkippedFile
from everlearn.progress import Progress
from everlearn.results import format_count
from everlearn.utils.safe_csv import write_csv

MAX_LISTED_DUPLICATES = 10
CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def make_console(*, stderr: bool = False) -> Console:
    """Return a console that interprets no markup, since names come from users."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def escape_control_characters(text: str) -> str:
    """Escape the control characters in `text`, which a terminal would interpret."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def print_message(text: str, *, stderr: bool = False, style: str | None = None) -> None:
    """Print `text` in `style`, with control characters escaped."""
    make_console(stderr=stderr).print(escape_control_characters(text), style=style, soft_wrap=True)


def print_error(message: str) -> None:
    """Print `message` as an error on standard error."""
    print_message(f"Error: {message}", stderr=True, style="red")


def warn_skipped(skipped: Iterable[SkippedFile]) -> None:
    """Print each skipped file and its reason on standard error."""
    for file in skipped:
        print_message(f"Skipped {file.path}: {file.reason}", stderr=True, style="yellow")


def warn_duplicates(groups: Sequence[Sequence[str]], description: str) -> None:
    """Print the first `groups` of copies, with their `description`, on standard error."""
    if groups:
        subject = format_count(len(groups), "image has", "images have")
        lines = [f"{subject} copies {description}. --json lists them all."]
        lines += ["  " + " = ".join(paths[:5]) for paths in groups[:MAX_LISTED_DUPLICATES]]
        print_message("\n".join(lines), stderr=True, style="yellow")


def print_json(document: Any) -> None:
    """Print `document` as JSON."""
    print(json.dumps(document, indent=1, default=datetime.isoformat))


def print_json_lines(documents: Iterable[Any]) -> None:
    """Print each of `documents` as one line of JSON, as soon as it is available."""
    for document in documents:
        print(json.dumps(document), flush=True)


def print_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Stream `rows` as UTF-8 CSV, with control characters escaped on a terminal."""
    write_csv(_CsvOutput(), columns, rows)


class _CsvOutput(io.TextIOBase):
    def write(self, text: str) -> int:
        if sys.stdout.isatty():
            print(escape_control_characters(text.replace("\r\n", "\n")), end="")
        else:
            sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
        sys.stdout.flush()
        return len(text)


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], text_column_count: int = 1
) -> None:
    """Print `rows` under `header`. The first `text_column_count` columns are left-aligned."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(
            escape_control_characters(title),
            justify="left" if index < text_column_count else "right",
            overflow="fold",
        )
    for row in rows:
        table.add_row(*map(escape_control_characters, row))
    console = make_console()
    if not console.is_terminal:
        console.width = 10_000  # A file or a pipe gets whole lines.
    console.print(table)


class TerminalProgress(Progress):
    """Shows progress bars on a terminal, and prints an occasional line to a log file."""

    def __init__(self) -> None:
        self.console = make_console(stderr=True)
        self.bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeRemainingColumn(compact=True),
            console=self.console,
            transient=True,
            refresh_per_second=4,
            disable=not self.console.is_terminal,
        )

    def __enter__(self) -> TerminalProgress:
        self.bars.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self.console.is_terminal:
            self.bars.stop()

    def track[T](self, steps: Iterable[T], description: str, total: int) -> Iterator[T]:
        """Yield `steps`, and show their progress out of `total` under `description`."""
        bar = self.bars.add_task(escape_control_characters(description), total=total)
        task = self.bars.tasks[-1]
        next_log_time = 10.0
        try:
            for step in steps:
                yield step
                self.bars.advance(bar)
                if self.bars.disable and (elapsed := task.elapsed or 0) > next_log_time:
                    next_log_time *= 1.5
                    # Rich's own estimate needs two steps within half a minute.
                    remaining = elapsed * max(total / task.completed - 1, 0)
                    self.note(f"{description}: {task.percentage:.0f}%, {remaining:.0f} s left")
        finally:
            self.bars.remove_task(bar)

    def note(self, message: str) -> None:
        """Print `message` on standard error."""
        self.console.print(escape_control_characters(message), soft_wrap=True)
