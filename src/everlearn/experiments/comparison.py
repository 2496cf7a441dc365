"""`compare`: several methods on one task sequence, with identical data and settings."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from everlearn.config import DEFAULT_BACKBONE, PathLike, Precision, Preset, make_training_config
from everlearn.data.examples import describe_skipped
from everlearn.data.sources import Data, RenamedSource, open_source
from everlearn.data.types import DataSource
from everlearn.errors import EverlearnError, SettingsError, TrainingError
from everlearn.experiments.metrics import compute_final_mean
from everlearn.experiments.records import Comparison, Setup
from everlearn.experiments.report import write_report
from everlearn.experiments.results_directory import ResultsDirectory
from everlearn.experiments.runner import ComparisonRunner, Duplicate
from everlearn.experiments.sequence import read_pretrained, read_sequence
from everlearn.methods.base import Method
from everlearn.methods.registry import describe_method, make_method
from everlearn.model import create
from everlearn.progress import SILENT, Progress
from everlearn.storage.manifest import validate_task_name


def compare(
    data: Sequence[Data] | Mapping[str, Data] | PathLike,
    methods: Iterable[str | Method] | str,
    out: PathLike,
    *,
    seeds: int = 1,
    imagenet: Data | None = None,
    score_on: Literal["test", "validation"] = "test",
    finetune_first: bool = False,
    tune: bool = False,
    backbone: str = DEFAULT_BACKBONE,
    image_size: int | None = None,
    pretrained_task: bool = True,
    center_crop: bool = False,
    device: str | None = None,
    precision: Precision = "auto",
    preset: Preset = "default",
    progress: Progress = SILENT,
    **settings: Any,
) -> Comparison:
    """Run `methods` and `features` on the tasks in `data`, and write tables and a report to `out`.

    Runs that `out` already contains are reused. Options not listed here are as for `create`
    and `Model.add`.

    Args:
        data: Each task's data, in training order. A mapping also gives the task names.
        methods: Method specifications, such as "ewc:strength=50", or `Method` instances.
        out: The output directory.
        seeds: The number of seeds, counting up from the `seed` setting.
        imagenet: Images of the pretrained task: test/ to score it, and train/ as its sample.
        score_on: "validation" leaves the test images unscored, for hyperparameter selection.
        finetune_first: Train the first task at strength 0, as the paper's later experiments do.
        settings: Fields of `everlearn.config.TrainingConfig`.

    Returns:
        The setup and every run in `out`.

    Raises:
        SettingsError: If an option is invalid, or `out` contains anything but this comparison.
        DataError: If a task has no usable training or test images.
        TrainingError: If a run fails. The other runs are completed and saved first.
    """
    data = [data] if isinstance(data, str | os.PathLike) else data
    if not data:
        raise SettingsError(f"data must contain at least one task, got {data!r}.")
    if seeds < 1:
        raise SettingsError(f"seeds must be at least 1, got {seeds}.")
    methods_by_label = _make_methods([methods] if isinstance(methods, str) else methods)
    config = make_training_config(preset, **settings)
    sources: Sequence[DataSource]
    if isinstance(data, Mapping):
        sources = [
            RenamedSource(open_source(item), validate_task_name(name))
            for name, item in data.items()
        ]
    else:
        sources = [open_source(item) for item in data]
    directory = ResultsDirectory(Path(out).expanduser())
    base_model = create(
        backbone,
        image_size=image_size,
        pretrained_task=pretrained_task,
        center_crop=center_crop,
        device=device,
        precision=precision,
    )

    # Store the stage name, because freeze="auto" may resolve differently in another release.
    last_frozen = base_model.network.backbone.get_last_frozen_stage(config.freeze)
    config = config.model_copy(update={"freeze": last_frozen})
    tasks = read_sequence(sources, base_model.manifest, progress)
    pretrained = None
    if imagenet is not None:
        pretrained = read_pretrained(open_source(imagenet), base_model.manifest, score_on, progress)
    for task in filter(None, [pretrained, *tasks]):
        if task.images.skipped:
            progress.note(f"In {task.name}:{describe_skipped(task.images.skipped)}")
    setup = Setup(
        backbone=backbone,
        image_size=base_model.manifest.preprocessing.image_size,
        precision="bfloat16" if base_model.network.backbone.mixed_precision else "float32",
        recipe=config,
        tune=tune,
        finetune_first=finetune_first,
        scored_on=score_on,
        pretrained_task=bool(base_model.tasks),
        pretrained=pretrained.to_record(pretrained.test) if pretrained else None,
        tasks=[
            task.to_record(task.test if score_on == "test" else task.get_validation_images(config))
            for task in tasks
        ],
    )
    runner = ComparisonRunner(base_model.state, setup, tasks, pretrained, progress)
    directory.initialize(setup)

    failures = _execute_missing_runs(
        runner, directory, methods_by_label, range(config.seed, config.seed + seeds)
    )
    comparison = Comparison(
        setup=setup,
        photos=runner.attention_sampler.build_samples(base_model.network),
        runs=directory.read_runs(),
    )
    if comparison.runs:
        directory.write_tables(comparison)
        write_report(comparison, directory.path)
    if failures:
        raise TrainingError("\n".join([*failures, f"The finished runs are in {directory.path}."]))
    return comparison


def _execute_missing_runs(
    runner: ComparisonRunner,
    directory: ResultsDirectory,
    methods_by_label: dict[str, Method],
    seeds: range,
) -> list[str]:
    """Execute the runs that `directory` lacks, and return one message for each failed run."""
    progress = runner.progress
    requested = [(label, seed) for seed in seeds for label in methods_by_label]
    missing = [
        (label, seed)
        for label, seed in requested
        if not directory.contains_run(methods_by_label[label], seed)
    ]
    if cached_count := len(requested) - len(missing):
        progress.note(f"{cached_count} of {len(requested)} runs are in {directory.path} already.")
    failures = []
    for label, seed in progress.track(missing, "Comparing", len(missing)):
        try:
            run = runner.run_method(label, methods_by_label[label], seed)
        except EverlearnError as error:
            failures.append(f"{label} failed on seed {seed}. {error}")
        else:
            directory.save_run(methods_by_label[label], run)
            progress.note(f"{label}, seed {seed}: mean accuracy {compute_final_mean(run):.1%}.")
    return failures


def _make_methods(methods: Iterable[str | Method]) -> dict[str, Method]:
    """Return the methods by label, always including the `features` baseline."""
    instances = [
        Duplicate() if m == Duplicate.name else make_method(m) for m in ["features", *methods]
    ]
    return {describe_method(method.name, asdict(method)): method for method in instances}
