"""A directory tree with some of its entries hidden."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from everlearn.data.directory_tree import Directory


@dataclass(frozen=True)
class DirectoryView(Directory):
    """A directory without the files and subdirectories in `hidden_paths`, at any depth."""

    hidden_paths: frozenset[Path] = frozenset()

    @cached_property
    def subdirectories(self) -> list[Directory]:
        """The direct subdirectories that are not hidden."""
        return [
            DirectoryView(child.path, child.ancestors, self.hidden_paths)
            for child in super().subdirectories
            if child.path not in self.hidden_paths
        ]

    @cached_property
    def files(self) -> list[Path]:
        """The files directly inside that are not hidden."""
        return [file for file in super().files if file not in self.hidden_paths]


def hide_paths(directory: Directory, paths: list[Path]) -> Directory:
    """Return a view of `directory` that also hides `paths`."""
    if not paths:
        return directory
    inherited = directory.hidden_paths if isinstance(directory, DirectoryView) else frozenset()
    return DirectoryView(directory.path, directory.ancestors, inherited.union(paths))
