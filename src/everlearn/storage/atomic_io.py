"""Atomic file writes, and reads that are confined to the model directory."""

import errno
import math
import os
import uuid
from contextlib import suppress
from pathlib import Path

from everlearn.config import PathLike
from everlearn.errors import ModelError, SettingsError

PENDING_MANIFEST_NAME = ".model.json.pending"
PARTIAL_FILE_NAME = f"{PENDING_MANIFEST_NAME}.part"


def resolve_model_file(directory: Path, name: str) -> Path:
    """Return `directory / name`, or raise ModelError if it is missing or links outside."""
    path = directory / name
    if Path(os.path.realpath(path)).parent != directory.resolve():
        raise ModelError(
            f"{path} is a symlink to a file outside the model directory. Replace it with a copy."
        )
    if not path.is_file():
        raise ModelError(f"{directory} is damaged: {name} is missing.")
    return path


def read_file(directory: Path, name: str) -> bytes:
    """Return the content of the file `name` in a model `directory`, or raise ModelError."""
    path = resolve_model_file(directory, name)
    try:
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"Can't read {path}: {error.strerror}.") from None


def validate_output_path(file: PathLike, *suffixes: str) -> Path:
    """Return `file` as a path, or raise SettingsError unless it is a valid output file.

    Its directory must exist. It must have one of `suffixes`, so that a typo can't overwrite a file
    of another type.
    """
    path = Path(file).expanduser()
    if path.suffix.lower() not in suffixes or path.is_dir() or not path.parent.is_dir():
        raise SettingsError(
            f"Expected an output file that ends in {' or '.join(suffixes)} in an existing "
            f"directory, got {path}."
        )
    return path


def write_file(
    path: Path, *chunks: bytes, durable: bool = True, temporary_name: str = PARTIAL_FILE_NAME
) -> None:
    """Write `chunks` to `path` atomically, or raise ModelError and leave `path` unchanged.

    `temporary_name` is the temporary file's name, which no concurrent writer may use.
    `durable=False` skips fsync, so the file may not survive a power failure.
    """
    temporary_path = path.with_name(temporary_name)
    try:
        temporary_path.unlink(missing_ok=True)
        with temporary_path.open("xb") as file:
            file.writelines(chunks)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
        if durable:
            fsync_directory(path.parent)
    except OSError as error:
        with suppress(OSError):
            temporary_path.unlink()
        kilobytes = math.ceil(sum(map(len, chunks)) / 1000)
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = f" Free at least {kilobytes:,} kB there." if is_disk_full else ""
        raise ModelError(
            f"Can't write to {path.parent}: {error.strerror}.{advice} Existing files are unchanged."
        ) from None


def write_output_file(path: Path, content: bytes) -> None:
    """Write a user's output file atomically, in a directory that other writers may share."""
    write_file(path, content, temporary_name=f".{uuid.uuid4().hex}.part")


def fsync_directory(directory: Path) -> None:
    """Make renames in `directory` durable. Windows has no such call, and needs none."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
