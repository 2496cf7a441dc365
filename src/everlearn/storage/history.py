"""Listing, reading, copying, undoing and redoing the versions of a saved model."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal

from everlearn.config import PathLike
from everlearn.errors import ModelError
from everlearn.progress import SILENT, Progress
from everlearn.storage.manifest import MAX_EARLIER_VERSIONS, Manifest
from everlearn.storage.model_directory import (
    commit_versions,
    contains_model,
    lock_directory,
    read_model,
    read_tensors,
    read_versions,
    write_model,
)

PREVIOUS_VERSION = "previous"


@dataclass(frozen=True)
class Version:
    """One saved version of a model, as `history` lists it."""

    id: str
    status: Literal["earlier", "current", "undone"]
    saved: datetime | None
    """None for a model of format 1."""
    tasks: list[str]
    changed: list[str]
    """The tasks that it added, altered or removed, where the version before it is still kept."""
    edits: list[str]
    """A description of each edit of classes since that version."""
    bytes: int


def history(path: PathLike) -> list[Version]:
    """Return the versions in the model directory `path`, oldest first, or raise ModelError."""
    path = Path(path).expanduser()
    versions = read_versions(path)
    current_index = len(versions.earlier)
    return [
        Version(
            id=manifest.version,
            status="earlier"
            if index < current_index
            else "undone"
            if index > current_index
            else "current",
            saved=manifest.saved,
            tasks=manifest.task_names,
            changed=_list_changed_tasks(versions.all[index - 1], manifest) if index else [],
            edits=_list_edits(versions.all[index - 1], manifest) if index else [],
            bytes=_get_file_size(path / manifest.tensor_file),
        )
        for index, manifest in enumerate(versions.all)
    ]


def undo(path: PathLike, *, progress: Progress = SILENT) -> list[Version]:
    """Restore the version before the last save in `path`, and return the new history.

    `redo` reverses this until the next save. Raise ModelError if no earlier version is intact.
    """
    return _switch_version(Path(path).expanduser(), -1, progress)


def redo(path: PathLike, *, progress: Progress = SILENT) -> list[Version]:
    """Reverse the last `undo` in `path`, and return the new history.

    Raise ModelError if no undone version is intact.
    """
    return _switch_version(Path(path).expanduser(), +1, progress)


def read_version(path: Path, version: str) -> tuple[Manifest, bytes]:
    """Return the kept version with that id, or the "previous" one, or raise ModelError."""
    versions = read_versions(path)
    by_name = {manifest.version: manifest for manifest in versions.all}
    if versions.earlier:
        by_name[PREVIOUS_VERSION] = versions.earlier[-1]
    if version not in by_name:
        raise ModelError(f"{path} has no version {version!r}. It has: {', '.join(by_name)}.")
    return by_name[version], read_tensors(path, by_name[version])


def copy_model(path: PathLike, destination: PathLike) -> None:
    """Copy the current version in `path` to the new directory `destination`, with no history.

    Raise ModelError if that version is damaged, or `destination` is not new or empty.
    """
    manifest, tensors = read_model(Path(path).expanduser())
    with lock_directory(destination := Path(destination).expanduser()):
        if contains_model(destination):
            raise ModelError(f"{destination} is a model already. Name a new directory.")
        write_model(destination, manifest.model_copy(update={"edits": {}}), tensors)


def get_disk_usage(path: Path) -> int:
    """Return the total size in bytes of the files in the directory `path`."""
    return sum(map(_get_file_size, path.iterdir()))


def _switch_version(path: Path, direction: int, progress: Progress) -> list[Version]:
    read_versions(path)  # Locking would create a missing directory.
    with lock_directory(path, progress):
        versions = read_versions(path)
        if direction < 0 and not versions.earlier:
            raise ModelError(
                f"There is nothing to undo: {path} holds no earlier version. A model has none "
                f"after its first add, and keeps at most {MAX_EARLIER_VERSIONS}."
            )
        if direction > 0 and not versions.undone:
            raise ModelError(f"There is nothing to redo: {path} is at its newest version.")
        for distance in range(1, 1 + len(versions.earlier if direction < 0 else versions.undone)):
            target = versions.shift_current(direction * distance)
            try:
                read_tensors(path, target.current)
            except ModelError as error:
                progress.note(f"Skipping a damaged version. {error}")
            else:
                commit_versions(path, target)
                return history(path)
        status = "earlier" if direction < 0 else "undone"
        raise ModelError(f"Every {status} version in {path} is damaged. The model is unchanged.")


def _list_changed_tasks(before: Manifest, after: Manifest) -> list[str]:
    removed = [name for name in before.task_names if name not in after.task_names]
    return removed + [task.name for task in after.tasks if task not in before.tasks]


def _list_edits(before: Manifest, after: Manifest) -> list[str]:
    return [edit for revision, edit in after.edits.items() if revision not in before.edits]


def _get_file_size(file: Path) -> int:
    try:
        return file.lstat().st_size
    except FileNotFoundError:
        return 0
