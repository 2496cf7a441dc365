"""The commands that inspect or edit a saved model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import everlearn
from everlearn.cli.options import (
    DEFAULT_DATA_OPTIONS,
    DEFAULT_HARDWARE,
    DataOptions,
    HardwareOptions,
    JsonFlag,
    collect_set_options,
)
from everlearn.cli.output import (
    TerminalProgress,
    print_json,
    print_message,
    print_table,
    warn_skipped,
)
from everlearn.data.sources import open_source
from everlearn.progress import Progress
from everlearn.results import format_accuracy
from everlearn.storage.atomic_io import resolve_model_file
from everlearn.storage.history import Version, get_disk_usage, history
from everlearn.storage.manifest import Task
from everlearn.storage.model_directory import (
    MANIFEST_NAME,
    get_job_name,
    list_checkpoints,
    lock_directory,
    read_manifest,
)

if TYPE_CHECKING:
    from everlearn.model import Model


@contextmanager
def edit_model(path: Path, **hardware: Any) -> Iterator[tuple[Model, Progress]]:
    """Hold the lock from loading to saving, so that no other command's work is lost."""
    read_manifest(path)  # Locking would create a missing directory.
    with TerminalProgress() as progress, lock_directory(path, progress):
        model = everlearn.load(path, **hardware)
        yield model, progress
        model.save(path)


def info(model: Path, /, *, json: JsonFlag = False) -> None:
    """Show a model's backbone, tasks and history, and its disk usage.

    Args:
        model: The model directory.
    """
    manifest, versions, disk_bytes = read_manifest(model), history(model), get_disk_usage(model)
    size = sum(
        resolve_model_file(model, n).stat().st_size for n in (MANIFEST_NAME, manifest.tensor_file)
    )
    image_size = manifest.preprocessing.image_size
    is_unfinished = bool(list_checkpoints(model, get_job_name(len(manifest.revisions))))
    if json:
        fields = {"format_version", "backbone", "preprocessing", "tasks"}
        print_json(
            manifest.model_dump(include=fields)
            | {"version": manifest.version}
            | {"image_size": image_size, "bytes": size, "disk_bytes": disk_bytes}
            | {"history": list(map(asdict, versions)), "unfinished_add": is_unfinished}
        )
        return
    print_message(f"{manifest.backbone} at {image_size} pixels, {size / 1e6:.1f} MB\n")
    print_table(
        ["task", "method", "classes", "images", "validation when learned"],
        (
            [
                task.name,
                task.method,
                str(len(task.classes)),
                str(task.images or "-"),
                _format_validation(task),
            ]
            for task in manifest.tasks
        ),
        text_column_count=2,
    )
    print_message("")
    print_table(
        ["version", "status", "saved", "changed", "tasks", "MB"],
        map(_format_version_row, versions),
        text_column_count=4,
    )
    print_message(f"\nThe directory takes {disk_bytes / 1e6:.1f} MB.")
    if is_unfinished:
        print_message("An add has not finished. If it was stopped, the same command continues it.")


def _format_validation(task: Task) -> str:
    """Formats 1 to 3 lack the image count, without which an accuracy has no interval."""
    accuracy, image_count = task.validation_accuracy, task.validation_images
    return format_accuracy(accuracy, image_count) if accuracy is not None and image_count else "-"


def _format_version_row(version: Version) -> list[str]:
    return [
        version.id,
        version.status,
        f"{version.saved.astimezone():%Y-%m-%d %H:%M}" if version.saved else "-",
        "; ".join(version.edits) or ", ".join(version.changed) or "-",
        str(len(version.tasks)),
        f"{version.bytes / 1e6:.1f}",
    ]


def copy(model: Path, destination: Path, /, *, json: JsonFlag = False) -> None:
    """Copy a model's current version, without its history, for sharing.

    Args:
        model: The model directory.
        destination: The new model directory.
    """
    everlearn.copy_model(model, destination)
    _print_tasks(f"Copied {model}.", destination, read_manifest(destination).task_names, json)


def rename(model: Path, task: str, new_name: str, /, *, json: JsonFlag = False) -> None:
    """Give a task another name.

    Args:
        model: The model directory.
        task: The task's current name.
        new_name: The task's new name.
    """
    with edit_model(model, device="cpu") as (loaded, _):
        loaded.rename(task, new_name)
    _print_tasks(f"Renamed {task} to {new_name}.", model, list(loaded.tasks), json)


def remove(model: Path, task: str, /, *, json: JsonFlag = False) -> None:
    """Remove a task. The other tasks' logits are unchanged.

    Args:
        model: The model directory.
        task: The task to remove.
    """
    with edit_model(model, device="cpu") as (loaded, _):
        loaded.remove(task)
    _print_tasks(f"Removed {task}; `everlearn undo` restores it.", model, list(loaded.tasks), json)


def _print_tasks(change: str, model: Path, tasks: list[str], json: bool) -> None:
    if json:
        print_json({"tasks": tasks})
    else:
        print_message(f"{change} {model} has the tasks: {', '.join(tasks) or 'none'}.")


def undo(model: Path, /, *, json: JsonFlag = False) -> None:
    """Restore the model from before its last change. redo reverses that, until the next save.

    Args:
        model: The model directory.
    """
    with TerminalProgress() as progress:
        _print_restored_version(model, everlearn.undo(model, progress=progress), json, 1)


def redo(model: Path, /, *, json: JsonFlag = False) -> None:
    """Restore the version that the last undo reverted.

    Args:
        model: The model directory.
    """
    with TerminalProgress() as progress:
        _print_restored_version(model, everlearn.redo(model, progress=progress), json, 0)


def _print_restored_version(model: Path, versions: list[Version], json: bool, offset: int) -> None:
    """`offset` is 1 after an undo and 0 after a redo: that version holds the edits concerned."""
    index = [version.status for version in versions].index("current")
    current = versions[index]
    if json:
        print_json({"tasks": current.tasks, "history": [asdict(version) for version in versions]})
    else:
        for edit in versions[index + offset].edits:
            print_message(f"{'Undone' if offset else 'Redone'}: {edit}.")
        print_message(f"Restored {model}, with the tasks: {', '.join(current.tasks) or 'none'}.")
        if versions[-1].status == "undone":
            print_message("`everlearn redo` reverses this, until the next change.")


def calibrate(
    model: Path,
    data: Path,
    /,
    *,
    task: str | None = None,
    json: JsonFlag = False,
    layout: DataOptions = DEFAULT_DATA_OPTIONS,
    hardware: HardwareOptions = DEFAULT_HARDWARE,
) -> None:
    """Compute class statistics, so that predict can infer an imported task or imagenet.

    Args:
        model: The model directory.
        data: A few labeled images of each class. A val/ among them also sets the temperature.
        task: The task. By default the one named like DATA, or the one with its classes.
    """
    source = open_source(data, layout)
    with edit_model(model, **collect_set_options(hardware)) as (loaded, progress):
        result = loaded.calibrate(source, task, progress=progress)
    warn_skipped(result.skipped)
    if json:
        print_json(asdict(result))
        return
    print_message(f"Calibrated {result.task} on {result.images} images. Saved to {model}.")
    if missing := result.classes_without_images:
        print_message(
            f"{len(missing)} of its classes have no calibration image, such as {missing[0]}."
        )
