"""Walking a directory tree in a deterministic order, without ignored names or symlink loops."""

import errno
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from everlearn.data.image_formats import is_image_file
from everlearn.data.types import normalize_name
from everlearn.errors import DataError

MAX_DEPTH = 64
# Metadata of operating systems and tools, ignored along with names that begin with a dot.
IGNORED_NAMES = {
    "$recycle.bin",
    "@eadir",
    "__macosx",
    "__pycache__",
    "lost+found",
    "system volume information",
}


@dataclass(frozen=True)
class Directory:
    """A directory whose entries are read on first access."""

    path: Path
    ancestors: tuple[Path, ...] = ()
    """The resolved paths of the directories through which it was reached."""

    @property
    def name(self) -> str:
        """The normalized last component of `path`."""
        return normalize_name(self.path.name)

    @cached_property
    def resolved_path(self) -> Path:
        """The absolute path, with all symlinks resolved."""
        return self.path.resolve()

    @cached_property
    def subdirectories(self) -> list[Directory]:
        """The direct subdirectories, without symlinks to an ancestor."""
        ancestors = (*self.ancestors, self.resolved_path)
        directories = [
            Directory(Path(entry), ancestors) for entry in self._entries if _is_directory(entry)
        ]
        return [
            directory
            for directory in directories
            if not any(ancestor.is_relative_to(directory.resolved_path) for ancestor in ancestors)
        ]

    @cached_property
    def files(self) -> list[Path]:
        """The files directly inside."""
        return [Path(entry) for entry in self._entries if not _is_directory(entry)]

    @cached_property
    def images(self) -> list[Path]:
        """The images directly inside."""
        return [file for file in self.files if is_image_file(file)]

    @property
    def broken_links(self) -> list[Path]:
        """The symlinks directly inside whose target is missing, as on an unmounted drive."""
        return [Path(entry) for entry in self._entries if _is_broken_link(entry)]

    @property
    def contains_images(self) -> bool:
        """Whether there is an image at any depth."""
        return any(directory.images for directory in self.walk())

    @property
    def contains_classes(self) -> bool:
        """Whether subdirectories with images outnumber the images directly inside."""
        return sum(child.contains_images for child in self.subdirectories) > len(self.images)

    def walk(
        self,
        excluded_targets: Collection[Path] = (),
        exclude: Callable[[Directory], bool] = lambda _: False,
    ) -> Iterator[Directory]:
        """Yield this directory and each descendant once, depth first.

        Symlinks into `excluded_targets` and subtrees for which `exclude` is true are skipped.
        """
        visited = set()
        pending = [self]
        while pending:
            directory = pending.pop()
            if directory.resolved_path not in visited:
                visited.add(directory.resolved_path)
                yield directory
                pending += [
                    child
                    for child in reversed(directory.subdirectories)
                    if not (child._is_link_into(excluded_targets) or exclude(child))
                ]

    def _is_link_into(self, targets: Collection[Path]) -> bool:
        return self.path.is_symlink() and any(map(self.resolved_path.is_relative_to, targets))

    @cached_property
    def _entries(self) -> list[os.DirEntry[str]]:
        if len(self.ancestors) > MAX_DEPTH:
            raise DataError(f"{self.path} is nested more than {MAX_DEPTH} directories deep.")
        try:
            with os.scandir(self.path) as entries:
                visible_entries = [entry for entry in entries if not _is_ignored(entry.name)]
        except OSError as error:
            raise DataError(f"Can't read the directory {self.path}: {error.strerror}.") from error
        return sorted(visible_entries, key=lambda entry: (normalize_name(entry.name), entry.name))


def get_directory_name(path: Path) -> str:
    """Return the normalized name of `path`, also where it is `.` or ends in `..`."""
    # Not `resolve`: a task is named after a symlink, not after its target.
    return normalize_name(Path(os.path.normpath(path.absolute())).name)


def _is_ignored(name: str) -> bool:
    return name.startswith(".") or name.lower() in IGNORED_NAMES


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A symlink loop.
        return False


def _is_broken_link(entry: os.DirEntry[str]) -> bool:
    try:
        if entry.is_symlink():
            entry.stat()
    except OSError as error:
        return error.errno != errno.ELOOP
    return False
