"""Reading and writing a model directory, which is consistent at every moment.

A save writes the tensors under a new name and then renames the manifest into place. That one
rename is the commit: before it readers find the old model, and after it the new one.
"""

import hashlib
import itertools
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from everlearn.errors import ModelError
from everlearn.progress import SILENT, Progress
from everlearn.storage.atomic_io import (
    PARTIAL_FILE_NAME,
    PENDING_MANIFEST_NAME,
    fsync_directory,
    read_file,
    write_file,
)
from everlearn.storage.manifest import Manifest, Versions, parse_versions

MANIFEST_NAME = "model.json"
LOCK_NAME = ".lock"
LOCK_POLL_SECONDS = 0.05
TENSOR_FILE_PATTERN = f"tensors-{'[0-9a-f]' * 16}.safetensors"
CHECKPOINT_PREFIX = ".unfinished-add-"
DIGEST_BYTES = 32
IGNORED_NAMES = {LOCK_NAME, ".DS_Store", "Thumbs.db", "desktop.ini"}


def contains_model(directory: Path) -> bool:
    """Return whether `directory` has a manifest."""
    return (directory / MANIFEST_NAME).exists()


def read_versions(directory: Path) -> Versions:
    """Return the versions in `directory`, or raise ModelError if it has no valid manifest."""
    if not contains_model(directory):
        cause = f"it has no {MANIFEST_NAME}" if directory.exists() else "it does not exist"
        if directory.is_file():
            cause = "it is a file, and this needs a model directory"
        elif list_checkpoints(directory):
            cause = "its first add has not finished. If that was stopped, run it again"
        raise ModelError(f"There is no model at {directory}: {cause}.")
    return parse_versions(read_file(directory, MANIFEST_NAME), directory / MANIFEST_NAME)


def read_manifest(directory: Path) -> Manifest:
    """Return the current manifest in `directory`, or raise ModelError."""
    return read_versions(directory).current


def read_model(directory: Path) -> tuple[Manifest, bytes]:
    """Return the current manifest and safetensors bytes in `directory`, or raise ModelError.

    It takes no lock, so it works during an `add`.
    """
    manifest = read_manifest(directory)
    try:
        return manifest, read_tensors(directory, manifest)
    except ModelError as error:
        versions = read_versions(directory)
        if versions.current != manifest:  # A save committed between the two reads.
            return read_model(directory)
        advice = " `everlearn undo` restores an earlier version." if versions.earlier else ""
        raise ModelError(f"{error}{advice}") from None


def read_tensors(directory: Path, manifest: Manifest) -> bytes:
    """Return the safetensors bytes of `manifest`, or raise ModelError on a checksum mismatch."""
    tensors = read_file(directory, manifest.tensor_file)
    if hashlib.sha256(tensors).hexdigest() != manifest.checksum:
        raise ModelError(f"{directory / manifest.tensor_file} is damaged: its checksum is wrong.")
    return tensors


def write_model(
    directory: Path, manifest: Manifest, tensors: bytes, *, overwrite: bool = False
) -> None:
    """Save `manifest` and the safetensors bytes `tensors` as a new version in `directory`.

    Raise ModelError if the write fails, or if the saved model is not an ancestor of `manifest` and
    `overwrite` is False.
    """
    save_fields = {"checksum": hashlib.sha256(tensors).hexdigest(), "saved": datetime.now(UTC)}
    manifest = manifest.model_copy(update=save_fields)
    with lock_directory(directory):
        saved_versions = read_versions(directory) if contains_model(directory) else None
        if (
            saved_versions
            and saved_versions.current.revisions[-1] not in manifest.revisions
            and not overwrite
        ):
            raise ModelError(
                f"{directory} holds another model, or a later state of this one, which saving "
                "would replace. Save to a new directory, or pass overwrite=True."
            )
        versions = saved_versions.append_version(manifest) if saved_versions else Versions(manifest)
        commit_versions(directory, versions, tensors)
        if versions is not saved_versions:
            delete_checkpoints(directory)


def commit_versions(directory: Path, versions: Versions, tensors: bytes | None = None) -> None:
    """Write `versions` atomically, with the current version's `tensors` if they are new.

    The caller must hold the lock on `directory`.
    """
    _remove_stale_files(directory)
    try:
        write_file(directory / PENDING_MANIFEST_NAME, versions.to_json())
        if tensors is not None:
            write_file(directory / versions.current.tensor_file, tensors)
        (directory / PENDING_MANIFEST_NAME).replace(directory / MANIFEST_NAME)
        fsync_directory(directory)
    except OSError as error:
        raise ModelError(f"Can't write to {directory}: {error.strerror}.") from None
    finally:
        _remove_stale_files(directory)


@contextmanager
def lock_directory(directory: Path, progress: Progress = SILENT) -> Iterator[None]:
    """Hold the exclusive write lock on `directory`, which is created if it is missing.

    Waiting is reported to `progress`. Raise ModelError if `directory` is read-only, or is neither a
    model nor empty.
    """
    _check_model_or_empty(directory)
    is_new = not directory.exists()
    if not (is_new or os.access(directory, os.W_OK)):  # Fail before training starts.
        raise ModelError(f"Can't write to {directory}: it is read-only.")
    lock = FileLock(directory.resolve() / LOCK_NAME, is_singleton=True)
    for attempt_index in itertools.count():
        try:
            lock.acquire(timeout=0)
            break
        except Timeout:
            if not attempt_index:
                progress.note(f"Waiting for another process that is changing {directory}.")
        except OSError as error:
            # A first add that fails removes the directory, which the next attempt creates again.
            if not (attempt_index and isinstance(error, FileNotFoundError)):
                raise ModelError(f"Can't write to {directory}: {error.strerror}.") from None
        time.sleep(LOCK_POLL_SECONDS)
        is_new |= not directory.exists()
    try:
        yield
    finally:
        if is_new and not contains_model(directory):
            with suppress(OSError):
                (directory / LOCK_NAME).unlink()
                directory.rmdir()
        lock.release()


def _check_model_or_empty(directory: Path) -> None:
    if contains_model(directory):
        read_manifest(directory)
    elif directory.is_file():
        raise ModelError(f"{directory} is a file. Expected a model directory.")
    elif directory.exists():
        names = {path.name for path in directory.iterdir()} - IGNORED_NAMES
        temporary_names = {
            name for name in names if name.startswith((PENDING_MANIFEST_NAME, CHECKPOINT_PREFIX))
        }
        if PENDING_MANIFEST_NAME in names:  # A first save was interrupted.
            temporary_names |= {path.name for path in directory.glob(TENSOR_FILE_PATTERN)}
        if any(directory.glob(TENSOR_FILE_PATTERN)) and names - temporary_names:
            raise ModelError(
                f"{directory} is not an everlearn model, or has lost its {MANIFEST_NAME}."
            )
        if names - temporary_names:
            raise ModelError(
                f"{directory} is not an everlearn model and is not empty. "
                "Specify a new or empty directory."
            )


def _remove_stale_files(directory: Path) -> None:
    """Delete only files recorded as stale: a damaged manifest may omit one that is needed."""
    stale_names: set[str] = set()
    with suppress(ModelError):  # A save that never committed.
        stale_names |= parse_versions(
            read_file(directory, PENDING_MANIFEST_NAME), directory / PENDING_MANIFEST_NAME
        ).tensor_files
    if contains_model(directory):
        versions = read_versions(directory)
        stale_names = (stale_names | set(versions.dropped)) - versions.tensor_files
    tensors = [path for path in directory.glob(TENSOR_FILE_PATTERN) if path.name in stale_names]
    # The pending manifest is deleted last, since it identifies the orphaned tensor files.
    for path in [*tensors, *directory.glob(f"{PENDING_MANIFEST_NAME}*")]:
        with suppress(OSError):
            path.unlink()


def get_job_name(revision_count: int, digest: str = "") -> str:
    """Return the id of an add, from its initial `revision_count` and its inputs' `digest`."""
    return f"{revision_count}-{digest}"


def list_checkpoints(directory: Path, job: str = "") -> list[Path]:
    """Return the checkpoint files in `directory` of each job whose name starts with `job`."""
    return list(directory.glob(f"{CHECKPOINT_PREFIX}{job}*"))


def write_checkpoint(directory: Path, job: str, name: str, content: bytes) -> None:
    """Write `content` and its checksum as the checkpoint `name` of `job` in `directory`."""
    digest = hashlib.sha256(content).digest()
    write_file(directory / f"{CHECKPOINT_PREFIX}{job}-{name}", digest, content, durable=False)


def read_checkpoint_bytes(directory: Path, job: str, name: str) -> bytes | None:
    """Return the content of the checkpoint `name` of `job`, or None if missing or corrupt."""
    with suppress(ModelError):
        stored = read_file(directory, f"{CHECKPOINT_PREFIX}{job}-{name}")
        digest, content = stored[:DIGEST_BYTES], stored[DIGEST_BYTES:]
        if hashlib.sha256(content).digest() == digest:
            return content
    return None


def delete_checkpoints(directory: Path, job: str = "") -> None:
    """Delete the checkpoint files in `directory` of each job whose name starts with `job`."""
    for path in [*list_checkpoints(directory, job), directory / PARTIAL_FILE_NAME]:
        with suppress(OSError):
            path.unlink()
