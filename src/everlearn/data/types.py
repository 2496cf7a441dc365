"""The types that every source of labeled images shares."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable

from PIL import Image

from everlearn.config import PathLike
from everlearn.errors import DataError

if TYPE_CHECKING:
    from numpy.typing import NDArray

Split = Literal["train", "val", "test"]
type ImageSource = Path | bytes | Image.Image | NDArray

IMAGE_DIRECTORY_OPTION = "--image-directory DIR (image_directory= in Python)"
LABEL_COLUMN_OPTION = "--label-column NAME (label_column= in Python)"
LEAF_CLASSES_OPTION = "--leaf-classes (leaf_classes=True in Python)"


@dataclass(frozen=True)
class Example:
    """A labeled image. `banner_height` is the number of pixel rows to crop from its bottom."""

    source: ImageSource | Callable[[], ImageSource]
    label: str
    banner_height: int = 0
    index: int = 0
    """The index in the user's data, which identifies an in-memory image in messages."""
    format_path: Callable[[str], str] = field(default=str, compare=False, repr=False)
    """Maps an extracted file to its name in the archive, and keeps the extracted files alive."""
    item_name: str = "item"
    """What messages call an in-memory image, so that two splits' indices don't collide."""

    @property
    def path(self) -> str | None:
        """The path to show to the user, or None for an in-memory image."""
        return self.format_path(str(self.source)) if isinstance(self.source, Path) else None

    @property
    def location(self) -> str:
        """The path, or "item <index>" for an in-memory image."""
        return self.path or f"{self.item_name} {self.index}"


@dataclass(frozen=True)
class SkippedFile:
    """A file or directory that was skipped, and the reason."""

    path: str
    reason: str


@dataclass(frozen=True)
class SplitIndex:
    """The examples of one split, in an order that is the same on every machine."""

    examples: list[Example]
    skipped: list[SkippedFile]
    notes: list[str] = field(default_factory=list)
    """Messages about how the layout was interpreted."""


@runtime_checkable
class DataSource(Protocol):
    """Labeled images, listed one split at a time so that training never reads the test set."""

    @property
    def name(self) -> str:
        """The default name of a task that is trained on these images."""

    @property
    def description(self) -> str:
        """The kind of data, as stored in the results of a comparison."""

    def list_split(self, split: Split) -> SplitIndex | None:
        """List `split`, or return None if the data has no such split."""


def normalize_name(name: str) -> str:
    """Return `name` in Unicode form NFC, with bytes that aren't UTF-8 escaped."""
    text = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", text)


@dataclass(frozen=True)
class LayoutOptions:
    """The user's overrides for the detection of images and labels."""

    image_directory: PathLike | None = None
    label_column: str | None = None
    leaf_classes: bool = False

    def resolve_image_directory(self, base_directory: Path) -> Path:
        """Resolve `image_directory` against `base_directory`, then the working directory.

        Return `base_directory` if it is unset, and raise DataError if it doesn't exist.
        """
        if self.image_directory is None:
            return base_directory
        path = Path(self.image_directory).expanduser()
        for candidate in (base_directory / path, path):
            if candidate.is_dir():
                return candidate
        raise DataError(
            f"image_directory {path} is not a directory in {base_directory} or the working "
            "directory."
        )

    def check_unset(self, data_kind: str, *option_names: str) -> None:
        """Raise DataError if any of `option_names`, which `data_kind` doesn't support, is set."""
        for name in option_names:
            if getattr(self, name):
                raise DataError(
                    f"--{name.replace('_', '-')} ({name}= in Python) doesn't apply to {data_kind}."
                )


DEFAULT_LAYOUT = LayoutOptions()
