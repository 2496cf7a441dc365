"""A comparison's output directory, with one file for each finished run so that it can resume."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from everlearn.config import StoredRecord
from everlearn.errors import SettingsError
from everlearn.experiments.metrics import summarize_comparison
from everlearn.experiments.records import Comparison, Run, Setup
from everlearn.methods.base import Method
from everlearn.methods.registry import BUILT_IN_METHODS, describe_method
from everlearn.storage.atomic_io import write_file
from everlearn.storage.model_directory import IGNORED_NAMES
from everlearn.utils.safe_csv import write_csv

SETUP_FILE_NAME = "setup.json"
PARTIAL_FILE_NAME = ".partial"


class StoredRun(StoredRecord):
    """A run with all its method's options, so that its label stays correct if a default changes."""

    name: str
    options: dict[str, Any]
    run: Run

    @property
    def is_outdated(self) -> bool:
        """Whether a built-in method has gained an option since, and so has changed."""
        method_class = BUILT_IN_METHODS.get(self.name)
        return method_class is not None and bool(asdict(method_class()).keys() - self.options)

    def to_labeled_run(self) -> Run:
        """Return the run, labeled with the options that differ from the current defaults."""
        return self.run.model_copy(update={"method": describe_method(self.name, self.options)})


class ResultsDirectory:
    """Reads and writes the setup, runs and tables in an output directory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        check_output_directory(path, SETUP_FILE_NAME)

    def initialize(self, setup: Setup) -> None:
        """Write `setup`, or raise `SettingsError` if the existing runs have a different one."""
        if not self.read_runs():
            write_record(self.path / SETUP_FILE_NAME, setup)
        actual, expected = (
            _flatten_setup(setup),
            _flatten_setup(read_record(Setup, self.path / SETUP_FILE_NAME)),
        )
        if changed := [name for name in actual if actual[name] != expected[name]]:
            differences = ", ".join(
                name
                if name in ("tasks", "pretrained")  # These records are too long to print.
                else f"{name} (stored {expected[name]!r}, got {actual[name]!r})"
                for name in changed
            )
            raise SettingsError(
                f"{self.path} contains a comparison that differs in {differences}, so its "
                "runs are not comparable. Choose a new directory."
            )

    def contains_run(self, method: Method, seed: int) -> bool:
        """Return whether a run of `method` with `seed` is stored."""
        return self._get_run_path(method, seed).exists()

    def save_run(self, method: Method, run: Run) -> None:
        """Write `run` atomically, with the options of `method`."""
        stored = StoredRun(name=method.name, options=asdict(method), run=run)
        write_record(self._get_run_path(method, run.seed), stored)

    def read_runs(self) -> list[Run]:
        """Return the stored runs, sorted by method and seed."""
        stored = [read_record(StoredRun, file) for file in (self.path / "runs").glob("*.json")]
        if outdated := sorted({run.name for run in stored if run.is_outdated}):
            raise SettingsError(
                f"{self.path} contains runs of {', '.join(outdated)} from another version of "
                "everlearn, which are not comparable. Choose a new directory."
            )
        runs = [run.to_labeled_run() for run in stored]
        return sorted(runs, key=lambda run: (run.method, run.seed))

    def write_tables(self, comparison: Comparison) -> None:
        """Write results.json, summary.csv and accuracy.csv."""
        (self.path / "results.json").write_text(
            json.dumps(to_json_document(comparison), indent=1), "utf-8"
        )
        summaries = [
            {"method": summary.method, "seeds": summary.seeds}
            | {
                f"{name}{suffix}": getattr(mean_std, attribute, None)
                for name, mean_std in summary.metrics.items()
                for suffix, attribute in (("", "mean"), ("_std", "std"))
            }
            for summary in summarize_comparison(comparison)
        ]
        accuracies = [
            {
                "method": run.method,
                "seed": run.seed,
                "after": stage.task,
                "task": task,
                "accuracy": value,
            }
            for run in comparison.runs
            for stage in run.stages
            for task, value in stage.accuracy.items()
        ]
        write_table(self.path / "summary.csv", summaries)
        write_table(self.path / "accuracy.csv", accuracies)

    def _get_run_path(self, method: Method, seed: int) -> Path:
        digest = hashlib.sha256(repr((method.name, asdict(method))).encode()).hexdigest()
        return self.path / "runs" / f"{digest[:16]}-seed{seed}.json"


def check_output_directory(path: Path, marker_name: str) -> None:
    """Raise SettingsError unless `path` is new, is empty or has the file `marker_name`."""
    names = {file.name for file in path.glob("*")} - IGNORED_NAMES - {PARTIAL_FILE_NAME}
    if path.is_file() or (names and marker_name not in names):
        raise SettingsError(
            f"The output path {path} is not empty and has no {marker_name}. Choose a new directory."
        )


def write_record(file: Path, record: BaseModel) -> None:
    """Write `record` to `file` as JSON, atomically."""
    file.parent.mkdir(parents=True, exist_ok=True)
    write_file(file, record.model_dump_json(indent=1).encode(), temporary_name=PARTIAL_FILE_NAME)


def to_json_document(comparison: Comparison) -> dict[str, Any]:
    """Return the summary, setup and runs of `comparison` as JSON data, without attention maps."""
    records = comparison.model_dump(exclude={"photos": True, "runs": {"__all__": {"attention"}}})
    return {"summary": [asdict(summary) for summary in summarize_comparison(comparison)], **records}


def read_record[Record: BaseModel](record_type: type[Record], file: Path) -> Record:
    """Parse the JSON `file`, or raise SettingsError."""
    try:
        return record_type.model_validate_json(file.read_bytes())
    except ValidationError:
        raise SettingsError(f"{file} is corrupt or from another version. Delete it.") from None


def _flatten_setup(setup: Setup) -> dict[str, Any]:
    """Return the settings by name, without the seed, because seeds may be added later."""
    return setup.model_dump(exclude={"recipe"}) | setup.recipe.model_dump(exclude={"seed"})


def write_table(file: Path, rows: list[dict[str, Any]]) -> None:
    """Write `rows` to `file` as CSV, with the keys of the first as columns."""
    # Spreadsheets need the byte order mark to detect UTF-8.
    with file.open("w", newline="", encoding="utf-8-sig") as stream:
        write_csv(stream, list(rows[0]), rows)
