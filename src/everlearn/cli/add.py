"""The `add` command."""

import os
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

import everlearn
from everlearn.cli.options import (
    DEFAULT_CREATION,
    DEFAULT_DATA_OPTIONS,
    DEFAULT_HARDWARE,
    DEFAULT_TRAINING,
    CreationOptions,
    DataOptions,
    Flag,
    HardwareOptions,
    JsonFlag,
    TrainingOptions,
    collect_set_options,
)
from everlearn.cli.output import (
    TerminalProgress,
    print_json,
    print_message,
    warn_duplicates,
    warn_skipped,
)
from everlearn.config import DEFAULT_MAX_DROP, DEFAULT_METHOD
from everlearn.data.sources import open_source
from everlearn.errors import SettingsError
from everlearn.progress import SILENT
from everlearn.results import Added, Extension, format_accuracy, format_count
from everlearn.storage.manifest import Manifest
from everlearn.storage.model_directory import contains_model, lock_directory, read_manifest

if TYPE_CHECKING:
    from everlearn.model import Model

MAX_LOOK_ALIKES = 10

RepeatableOption = Annotated[tuple[str, ...], Parameter(negative="", show_default=False)]


def add(
    model: Path,
    data: Path,
    /,
    *,
    task: str | None = None,
    extend: Flag = False,
    replace: Flag = False,
    method: str = DEFAULT_METHOD,
    strength: float | None = None,
    sample: RepeatableOption = (),
    unprotected: RepeatableOption = (),
    check: RepeatableOption = (),
    max_drop: float = DEFAULT_MAX_DROP,
    force: Flag = False,
    json: JsonFlag = False,
    layout: DataOptions = DEFAULT_DATA_OPTIONS,
    creation: CreationOptions = DEFAULT_CREATION,
    training: TrainingOptions = DEFAULT_TRAINING,
    hardware: HardwareOptions = DEFAULT_HARDWARE,
) -> None:
    """Learn a new task from a directory of images, and keep the old tasks working.

    If it is interrupted, the same command continues it.

    Args:
        model: The model directory. It is created if it is missing.
        data: A directory of class directories, or of train/ and optionally val/; a zip file of
            one; or a CSV, TSV or JSON Lines file of path and label.
        task: The new task's name. By default, the name of DATA.
        extend: Give an existing task new classes, or more images of its own.
        replace: With --extend, the classes in DATA forget their earlier images. That corrects
            wrong labels.
        method: A method, with any options: lwf, or ewc:fisher=exact. See `everlearn methods`.
        strength: The regularization strength: higher forgets less of the old tasks, and learns
            less of the new one. 1 is afa-plus's default, and 0 is fine-tuning.
        sample: TASK=DATA: training images of an old task, for ewc, mas and ebll. Repeatable.
        unprotected: An old task that the method need not protect. Repeatable.
        check: TASK=DATA: test images of an old task, to measure before and after. Repeatable.
        max_drop: Leave the model unchanged if a checked task loses more. 0.02 is 2 points.
        force: Accept a task at chance level, or class names that differ only in spelling.
    """
    source = open_source(data, layout)
    from everlearn.utils.device import select_device
    from everlearn.utils.distributed import is_main_process, join_process_group, run_on_main_process

    distributed = "TORCHELASTIC_RUN_ID" in os.environ
    with (
        join_process_group(select_device(hardware.device) if distributed else None),
        ExitStack() as stack,
    ):
        progress = stack.enter_context(TerminalProgress()) if is_main_process() else SILENT
        run_on_main_process(lambda: stack.enter_context(lock_directory(model, progress)))
        loaded = _open_on_every_rank(model, creation, hardware)
        added = loaded.add(
            source.name if task is None else task,
            source,
            extend=extend,
            replace=replace,
            method=method,
            strength=strength,
            samples=_parse_task_paths("--sample", sample, list(loaded.tasks)),
            unprotected=unprotected,
            force=force,
            check=_parse_task_paths("--check", check, list(loaded.tasks)),
            max_drop=max_drop,
            resume=model,
            distributed=distributed,
            progress=progress,
            **collect_set_options(training),
        )
        run_on_main_process(lambda: loaded.save(model))
        if not is_main_process():
            return
    warn_skipped(added.skipped)
    warn_duplicates(added.duplicates, "under two labels, or in both train and val")
    if json:
        print_json(asdict(added) | {"model": str(model)})
    else:
        _print_summary(added, model, list(loaded.tasks))


def _open_on_every_rank(path: Path, creation: CreationOptions, hardware: HardwareOptions) -> Model:
    """Return the model on every rank. Only rank 0 reads `path` or downloads a backbone."""
    from everlearn.model import load_from_bytes
    from everlearn.storage.serialization import serialize_model
    from everlearn.utils.distributed import get_world_size, run_on_main_process

    def serialize_opened_model() -> tuple[Manifest, bytes]:
        model = _open_or_create(path, creation, hardware)
        return model.manifest, serialize_model(model.network, model.state.states)

    if get_world_size() == 1:
        return _open_or_create(path, creation, hardware)
    return load_from_bytes(
        *run_on_main_process(serialize_opened_model), **collect_set_options(hardware)
    )


def _open_or_create(path: Path, creation: CreationOptions, hardware: HardwareOptions) -> Model:
    if not contains_model(path):
        model = everlearn.create(**collect_set_options(creation, hardware))
        if creation.pretrained_task and not model.tasks:
            raise SettingsError(
                f"{model.manifest.backbone} has no ImageNet head to keep. Leave --pretrained-task "
                "out, or choose a backbone such as resnet18.tv_in1k."
            )
        return model
    manifest = read_manifest(path)
    actual = {
        "backbone": manifest.backbone,
        "image_size": manifest.preprocessing.image_size,
        "pretrained_task": any(task.method == "pretrained" for task in manifest.tasks),
    }
    for name, value in collect_set_options(creation).items():
        if value != actual[name]:
            raise SettingsError(
                f"{path} was created with {name.replace('_', '-')} {actual[name]}, which can't "
                "change. Leave the option out, or name a new model directory."
            )
    return everlearn.load(path, **collect_set_options(hardware))


def _parse_task_paths(option: str, pairs: tuple[str, ...], tasks: list[str]) -> dict[str, Path]:
    directories = {}
    for text in pairs:
        # A task's name and a path may both hold "=", so the known names decide where to split.
        task = max((task for task in tasks if text.startswith(f"{task}=")), key=len, default=None)
        if task is None or task in directories:
            raise SettingsError(
                f"{option} takes TASK=DATA, at most once for each of the tasks {tasks}, "
                f"got {text!r}."
            )
        directories[task] = Path(text[len(task) + 1 :])
    return directories


def _print_summary(added: Added, model: Path, tasks: list[str]) -> None:
    print_message(
        f"{'Extended' if added.extension else 'Learned'} {added.task} with {added.method}: "
        f"{format_count(len(added.classes), 'class', 'classes')}, "
        f"{format_count(added.images, 'image')}.",
        style="bold",
    )
    if added.validation_accuracy is None:
        print_message(
            "Validation accuracy: not measured, as too few images or classes were held out."
        )
    else:
        print_message(
            f"Validation accuracy{' on the new images only' if added.extension else ''}: "
            f"{format_accuracy(added.validation_accuracy, added.validation_images)} "
            f"on {format_count(added.validation_images, 'image')}."
        )
    if added.extension:
        _print_extension(added.extension)
    _print_old_tasks(added, can_undo=len(everlearn.history(model)) > 1)
    print_message(
        f"Skipped: {len(added.skipped)}, named above." if added.skipped else "Skipped: nothing."
    )
    print_message(f"Saved to {model}, with the tasks: {', '.join(tasks)}.")


def _print_extension(extension: Extension) -> None:
    print_message(f"New classes: {', '.join(extension.new_classes) or 'none'}.")
    print_message(
        f"Known classes with more images: {', '.join(extension.known_classes) or 'none'}."
    )
    print_message(
        "Estimated from their statistics, the old classes lose "
        f"{format_count(round(100 * extension.estimated_drop), 'point')} of accuracy. "
        "--check measures that."
    )
    for pair in extension.look_alikes[:MAX_LOOK_ALIKES]:
        print_message(
            f"{pair.label} looks like {pair.mistaken_for}, which may take about "
            f"{pair.fraction:.0%} of its images.",
            style="yellow",
        )


def _print_old_tasks(added: Added, can_undo: bool) -> None:
    estimates = [f"{old.task} {old.moved}" for old in added.old_tasks if old.moved]
    if not added.changed_backbone:
        print_message("The backbone is unchanged, so the other tasks' logits are bit-identical.")
    elif estimates:
        print_message(f"Estimated change in the old tasks' predictions: {', '.join(estimates)}.")
    if any(old.moved in ("some", "much") for old in added.old_tasks):
        undo_advice = " `everlearn undo` reverts it." if can_undo else ""
        print_message(f"That may mean forgetting.{undo_advice}", style="yellow")
    if added.resembles:
        print_message(
            f"Its images resemble those of {', '.join(added.resembles)}, so task inference will "
            "confuse these tasks. Give predict --task or --all-tasks.",
            style="yellow",
        )
    for old in added.old_tasks:
        if old.before and old.after:
            results = [old.before, old.after]
            aware = " → ".join(format_accuracy(each.accuracy, each.images) for each in results)
            agnostic = " → ".join(
                format_accuracy(each.accuracy_without_task, each.images)
                for each in results
                if each.accuracy_without_task is not None
            )
            suffix = f", task-agnostic {agnostic}" if agnostic else ""
            print_message(f"Checked {old.task}: task-aware accuracy {aware}{suffix}.")
