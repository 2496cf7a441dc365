"""One `add`, from its options to the updated model state. The state that goes in never changes."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import torch

from everlearn.config import TrainingConfig
from everlearn.data.dataset import TaskData, compute_fingerprint
from everlearn.data.examples import describe_skipped
from everlearn.data.reading import read_task
from everlearn.data.sources import Data, open_source
from everlearn.data.spelling import check_spellings
from everlearn.data.types import DataSource, normalize_name
from everlearn.errors import DataError, SettingsError, TrainingError
from everlearn.inference.evaluation import evaluate_source
from everlearn.methods.base import Method, Regulariser
from everlearn.methods.baselines import LDA
from everlearn.model_state import ModelState
from everlearn.network.multi_head import compute_logits
from everlearn.progress import Progress
from everlearn.results import Added, Evaluation, format_count, format_names
from everlearn.storage.manifest import Task
from everlearn.training.checkpointing import CheckpointStore, open_checkpoint_store
from everlearn.training.finalization import finalize_task
from everlearn.training.old_tasks import OldTaskData, collect_old_task_data
from everlearn.training.trainer import TaskTrainer, TrainingResult
from everlearn.training.tuning import fit_with_tuning
from everlearn.training.validation import (
    Score,
    check_above_chance,
    check_labels_agree,
    check_not_diverged,
    is_above_chance,
)
from everlearn.utils.distributed import check_same_on_all_ranks, get_world_size, run_on_main_process

MIN_CALIBRATION_IMAGES_PER_CLASS = 20
MAX_LISTED_CLASSES = 50


@dataclass(frozen=True, kw_only=True)
class AddTaskOptions:
    """The validated arguments of `Model.add`."""

    task: str
    source: DataSource
    extend: bool
    replace: bool
    method: Method
    config: TrainingConfig
    samples: Mapping[str, Data]
    unprotected: list[str]
    tune: bool
    force: bool
    check: Mapping[str, Data]
    max_drop: float
    resume: Path | None


def add_task(
    state: ModelState, options: AddTaskOptions, progress: Progress
) -> tuple[ModelState, Added]:
    """Learn or extend a task, and return the updated state with the summary of the change."""
    name, method, previous = normalize_name(options.task), options.method, None
    if options.replace and not options.extend:
        raise SettingsError("--replace needs --extend (replace=True needs extend=True in Python).")
    if options.extend:
        previous = get_task_with_statistics(state, name, "extended", options.force)
    else:
        advice = (
            "Give the new one another name, or add classes or images to it with --extend "
            "(extend=True in Python)."
        )
        state.manifest.validate_new_name(name, advice)
    # Reject a misspelled stage name early.
    state.network.backbone.count_frozen_stages(options.config.freeze)
    setup = _describe_setup(state, options) if options.resume or get_world_size() > 1 else {}
    check_same_on_all_ranks(**setup, force=options.force, resume=options.resume is not None)

    old_tasks = collect_old_task_data(state, method, options.samples, options.unprotected, progress)
    before = _evaluate_checks(state, options.check, progress)
    known_classes = previous.classes if previous else []
    stored_ranges = previous.intensity_ranges if previous else None
    data = read_task(
        options.source,
        state.manifest.preprocessing,
        progress,
        known_classes,
        stored_ranges,
        options.force,
    )
    progress.note(_describe_classes(data))
    if data.skipped:
        progress.note(f"Continuing without some files.{describe_skipped(data.skipped)}")
    is_repeat = previous and data.fingerprint in previous.fingerprints and not options.replace
    if is_repeat and not set(known_classes).isdisjoint(data.classes):
        raise DataError(
            f"{name!r} has already learned from exactly these images. With --replace "
            "(replace=True in Python), their classes forget every earlier image."
        )
    if not options.force:
        check_spellings(known_classes, data.classes, "or keep both with --force (force= in Python)")
    if len(data.classes) == 1:
        progress.note("The data has one class, so the backbone isn't trained.")
        method, old_tasks = LDA(), replace(old_tasks, state={}, samples=[])

    with _open_checkpoints(state, options, setup, data, old_tasks, progress) as checkpoints:
        trainer = TaskTrainer(
            state,
            name,
            data,
            options.config,
            progress,
            checkpoints,
            cache_features=method.trains != "head",
        )
        fit = fit_with_tuning if options.tune else TaskTrainer.fit
        result = fit(trainer, method, old_tasks)
        if not (options.force or is_above_chance(result.validation)):
            _check_learned(trainer, result)
        if result.rejection_reason:
            progress.note(f"The backbone is unchanged, as {result.rejection_reason}.")
        updated, added = finalize_task(trainer, old_tasks, result, options.replace)
    if options.replace:
        change = f"replaced the images of {format_names(data.classes)} in {name}"
        updated = replace(updated, manifest=updated.manifest.describe_revision(change))
    # A rejection here keeps the checkpoints, for a retry with a higher max_drop.
    after = _evaluate_checks(updated, options.check, progress)
    _check_drops(before, after, options, added)
    checked = [
        replace(old, before=before.get(old.task), after=after.get(old.task))
        for old in added.old_tasks
    ]
    return updated, replace(added, old_tasks=checked)


def get_task_with_statistics(state: ModelState, name: str, action: str, force: bool) -> Task:
    """Return the task `name`, or raise SettingsError if no head can be built from its statistics.

    `action` is "extended" or "merged". `force` accepts statistics of few images.
    """
    head_index, statistics = state.manifest.get_head_index(name), state.statistics
    task = state.manifest.tasks[head_index]
    if task.method == "pretrained":
        raise SettingsError(
            f"{task.name!r} is the pretrained task. Its classes can be removed and renamed, but "
            f"not {action}, as it has no class statistics to build a head from. Add a task of "
            "your own."
        )
    image_count = int(statistics.counts[statistics.heads == head_index].sum())
    min_image_count = MIN_CALIBRATION_IMAGES_PER_CLASS * len(task.classes)
    if task.images:
        min_image_count = min(min_image_count, task.images // 2)
    has_every_class = len(statistics.get_class_indices(head_index)) == len(task.classes)
    if task.fingerprints or (has_every_class and (force or image_count >= min_image_count)):
        return task
    raise SettingsError(
        f"{task.name!r} was imported, or saved in format 1, and so has no class statistics. "
        f"Before its classes are {action}, run `everlearn calibrate` on {min_image_count} images "
        f"or more, with some of every class; it has had {image_count}. Its new head can be only "
        "as good as those images. --force (force=True in Python) accepts fewer."
    )


def _check_learned(trainer: TaskTrainer, result: TrainingResult) -> None:
    """Raise TrainingError if the labels can't be learned, or training has undone the probe."""
    labels, score = trainer.labels, trainer.get_probe(result.method).cross_validation
    if not score.is_decisive:
        check_labels_agree(labels, trainer.split.groups)
    # An extension's head is built from class statistics, which need no more than one image.
    if score.is_decisive or not trainer.is_extension:
        check_above_chance(score)
    if result.changed_backbone:
        logits = compute_logits(result.network.heads[-1], result.descriptors)
        check_not_diverged(Score(logits.cpu(), labels))


def _describe_classes(data: TaskData) -> str:
    """List the classes and their sizes: of many, the smallest and the largest."""
    sizes = sorted(zip(data.train.labels.bincount().tolist(), data.classes, strict=True))
    entries = [f"{name} ({size})" for size, name in sizes]
    if (omitted_count := len(entries) - MAX_LISTED_CLASSES) > 0:
        entries[MAX_LISTED_CLASSES // 2 : -MAX_LISTED_CLASSES // 2] = [f"{omitted_count} more"]
    return (
        f"{format_count(len(sizes), 'class', 'classes')}, "
        f"{format_count(len(data.train), 'training image')}: {', '.join(entries)}."
    )


def _describe_setup(state: ModelState, options: AddTaskOptions) -> dict[str, object]:
    """Return everything but the images that determines the result, by name."""
    network, digest = state.network, hashlib.sha256()
    for tensors in (network.state_dict(), *(state.states[name] for name in sorted(state.states))):
        for name in sorted(tensors):
            digest.update(tensors[name].cpu().flatten().view(torch.uint8).numpy().data)
    return options.config.model_dump() | {
        "version": version("everlearn"),
        "device": network.device.type,
        "mixed_precision": network.backbone.mixed_precision,
        "weights": digest.hexdigest(),
        "tasks": repr(state.manifest.tasks),
        "method": repr(options.method),
        "extend": options.extend,
        "replace": options.replace,
        "tune": options.tune,
        "unprotected": sorted(options.unprotected),
    }


@contextmanager
def _open_checkpoints(
    state: ModelState,
    options: AddTaskOptions,
    setup: dict[str, object],
    data: TaskData,
    old_tasks: OldTaskData,
    progress: Progress,
) -> Iterator[CheckpointStore]:
    if options.resume is None:
        yield CheckpointStore()
        return
    samples = [
        (sample.head, compute_fingerprint([], [sample.images])) for sample in old_tasks.samples
    ]
    job = repr((setup, state.manifest.preprocessing, data.fingerprint, samples))
    digest, revision_count = hashlib.sha256(job.encode()).hexdigest(), len(state.manifest.revisions)
    with open_checkpoint_store(options.resume, revision_count, digest[:16], progress) as store:
        yield store


def _evaluate_checks(
    state: ModelState, check: Mapping[str, Data], progress: Progress
) -> dict[str, Evaluation]:
    def evaluate_all() -> dict[str, Evaluation]:
        results = [
            evaluate_source(state.predictor, open_source(data), task, progress)
            for task, data in check.items()
        ]
        for result in results:
            if result.skipped:
                progress.note(f"In the check of {result.task!r}:{describe_skipped(result.skipped)}")
        return {result.task: result for result in results}

    return run_on_main_process(evaluate_all)


def _check_drops(
    before: dict[str, Evaluation],
    after: dict[str, Evaluation],
    options: AddTaskOptions,
    added: Added,
) -> None:
    drops = [
        f"{task!r} would fall from {before[task].accuracy:.1%} to {after[task].accuracy:.1%} "
        f"on {after[task].images} images"
        for task in before
        if round(before[task].accuracy - after[task].accuracy, 9) > options.max_drop
    ]
    if not drops:
        return
    remedies = []
    if added.changed_backbone:
        remedies += (
            ["raise --strength (strength= in Python)"]
            if isinstance(options.method, Regulariser)
            else []
        )
        remedies += ["use --method features (method= in Python)"]
    if added.extension:
        remedies += ["check the new images' labels"]
    remedies += ["allow more with --max-drop (max_drop= in Python)"]
    raise TrainingError(
        f"{', and '.join(drops)}, above the limit of {100 * options.max_drop:g} points. The model "
        f"is unchanged. You can {', or '.join(remedies)}."
    )
