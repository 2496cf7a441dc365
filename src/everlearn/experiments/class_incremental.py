"""`compare_increments`: several methods on one dataset that is cut into increments of classes."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from everlearn.config import DEFAULT_BACKBONE, PathLike, Precision, Preset, make_training_config
from everlearn.data.examples import describe_skipped
from everlearn.data.sources import Data, open_source
from everlearn.errors import SettingsError
from everlearn.experiments.analytic_heads import ANALYTIC_HEADS
from everlearn.experiments.increment_runner import IncrementRunner, split_into_increments
from everlearn.experiments.metrics import summarize_increments
from everlearn.experiments.records import IncrementalComparison, IncrementalSetup
from everlearn.experiments.report.increments import draw_increments
from everlearn.experiments.results_directory import (
    check_output_directory,
    read_record,
    write_record,
    write_table,
)
from everlearn.experiments.sequence import read_sequence
from everlearn.methods.base import Method
from everlearn.methods.registry import describe_method, make_method
from everlearn.model import create
from everlearn.progress import SILENT, Progress

RESULTS_FILE_NAME = "increments.json"


def compare_increments(
    data: Data,
    methods: Iterable[str | Method] | str,
    out: PathLike,
    *,
    increments: int = 10,
    seeds: int = 1,
    backbone: str = DEFAULT_BACKBONE,
    image_size: int | None = None,
    device: str | None = None,
    precision: Precision = "auto",
    preset: Preset = "default",
    progress: Progress = SILENT,
    **settings: Any,
) -> IncrementalComparison:
    """Run the class-incremental protocol on `data`, and write tables and a plot to `out`.

    Runs that `out` already contains are reused. Options not listed here are as for `compare`.

    Args:
        data: One task's data, with a test split or enough images to hold one out.
        methods: Method specifications or instances, and the baselines "anacp" and "ranpac".
        out: The output directory.
        increments: The number of parts that the classes are cut into.

    Returns:
        The setup and every run in `out`.

    Raises:
        SettingsError: If an option is invalid, or `out` contains anything but this comparison.
        DataError: If `data` has no usable training or test images.
        TrainingError: If a run fails. Earlier runs are saved.
    """
    if seeds < 1:
        raise SettingsError(f"seeds must be at least 1, got {seeds}.")
    by_label = dict(map(_parse_method, [methods] if isinstance(methods, str) else methods))
    if not by_label:
        raise SettingsError("methods must name at least one method.")
    config, directory = make_training_config(preset, **settings), Path(out).expanduser()
    check_output_directory(directory, RESULTS_FILE_NAME)
    source = open_source(data)
    state = create(
        backbone, image_size=image_size, pretrained_task=False, device=device, precision=precision
    ).state
    (task,) = read_sequence([source], state.manifest, progress)
    if task.images.skipped:
        progress.note(f"In {task.name}:{describe_skipped(task.images.skipped)}")
    parts = split_into_increments(task, increments)
    setup = IncrementalSetup(
        backbone=backbone,
        image_size=state.manifest.preprocessing.image_size,
        precision="bfloat16" if state.network.backbone.mixed_precision else "float32",
        recipe=config.model_copy(update={"seed": 0}),
        task=task.to_record(task.test),
        increments=[part.data.classes for part in parts],
    )
    comparison, file = IncrementalComparison(setup=setup, runs=[]), directory / RESULTS_FILE_NAME
    if file.exists() and (comparison := read_record(IncrementalComparison, file)).setup != setup:
        changed = [name for name, value in setup if value != getattr(comparison.setup, name)]
        raise SettingsError(
            f"{directory} contains a comparison that differs in {', '.join(changed)}, so its runs "
            "are not comparable. Choose a new directory."
        )

    runner = IncrementRunner(state, task.name, parts, config, progress)
    for seed in range(config.seed, config.seed + seeds):
        for label, method in by_label.items():
            if any((run.method, run.seed) == (label, seed) for run in comparison.runs):
                continue
            if method is None:
                run = runner.run_analytic_head(ANALYTIC_HEADS[label], seed)
            else:
                run = runner.run_method(label, method, seed)
            comparison = comparison.model_copy(update={"runs": [*comparison.runs, run]})
            write_record(file, comparison)
            progress.note(f"{label}, seed {seed}: final accuracy {run.accuracy[-1]:.1%}.")
    write_table(directory / "summary.csv", summarize_increments(comparison))
    draw_increments(comparison, directory / "accuracy.png")
    return comparison


def _parse_method(method: str | Method) -> tuple[str, Method | None]:
    """Return the label and the method, which is None for an analytic head."""
    if isinstance(method, str) and method in ANALYTIC_HEADS:
        return method, None
    instance = make_method(method)
    return describe_method(instance.name, asdict(instance)), instance
