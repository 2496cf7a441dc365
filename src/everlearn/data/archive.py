"""A zip file as DATA, extracted into a temporary directory."""

import os
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from everlearn.data.directory_tree import MAX_DEPTH
from everlearn.data.image_formats import IMAGE_SUFFIXES
from everlearn.data.split_names import get_named_split
from everlearn.data.types import DataSource, SkippedFile, Split, SplitIndex, normalize_name
from everlearn.errors import DataError

MAX_ENTRIES = 1_000_000
MAX_UNPACKED_BYTES = 100 * 10**9
MAX_COMPRESSION_RATIO = 200
MIN_BYTES_FOR_RATIO_LIMIT = 10**9
ENCRYPTED_FLAG, UTF8_FLAG = 0x1, 0x800


class ZipSource:
    """A zip file, extracted to a directory that lasts while it or any example is referenced."""

    description = "zip file"

    def __init__(self, file: Path, open_directory: Callable[[Path], DataSource]) -> None:
        self.file, self.name = file, normalize_name(file.stem)
        self._root = Path(tempfile.mkdtemp(prefix="everlearn-"))
        remove_root = weakref.finalize(self, shutil.rmtree, self._root, ignore_errors=True)
        self._damaged: dict[Path, str] = {}
        try:
            with self._translate_errors():
                self._pending = self._create_placeholders()
                self._extract_members(
                    [path for path in self._pending if not self._is_test_image(path)]
                )
                self._source = open_directory(self._root)
        except BaseException:
            remove_root()
            raise

    def list_split(self, split: Split) -> SplitIndex | None:
        """List `split`, extracting its remaining images. Damaged members are skipped."""
        with self._translate_errors():
            if split == "test":
                self._extract_members(list(self._pending))
            split_index = self._source.list_split(split)
            # A class such as `test_tube` was deferred for its name, but is part of this split.
            if split_index and (
                paths := [
                    example.source
                    for example in split_index.examples
                    if example.source in self._pending
                ]
            ):
                self._extract_members([path for path in paths if isinstance(path, Path)])
                split_index = self._source.list_split(split)
        if split_index is None:
            return None
        examples, skipped = [], list(split_index.skipped)
        for example in split_index.examples:
            if reason := self._damaged.get(Path(example.location)):
                skipped.append(SkippedFile(example.location, reason))
            else:
                examples.append(replace(example, format_path=self._format_paths))
        return SplitIndex(
            examples,
            [
                SkippedFile(self._format_paths(entry.path), self._format_paths(entry.reason))
                for entry in skipped
            ],
            [self._format_paths(note) for note in split_index.notes],
        )

    def _format_paths(self, text: str) -> str:
        """Replace the temporary directory in `text` with the archive's path."""
        return text.replace(str(self._root), str(self.file))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            raise DataError(self._format_paths(str(error))) from None
        except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:
            reason = self._format_paths(str(error))
            raise DataError(f"Can't extract {self.file}: {reason}.") from None

    def _is_test_image(self, path: Path) -> bool:
        directories = path.relative_to(self._root).parts[:-1]
        return path.suffix.lower() in IMAGE_SUFFIXES and "test" in map(get_named_split, directories)

    def _create_placeholders(self) -> dict[Path, zipfile.ZipInfo]:
        """Create the tree with empty files, so that it can be listed without reading test/."""
        with zipfile.ZipFile(self.file) as archive:
            members = archive.infolist()
        self._check_limits(members)
        files = {}
        for member in members:
            name = _decode_name(member)
            path = Path(os.path.normpath(self._root / name))
            if not path.is_relative_to(self._root):
                raise DataError(f"{self.file} has the entry {name!r}, outside the archive's root.")
            if name.count("/") > MAX_DEPTH:
                raise DataError(f"{self.file} is nested more than {MAX_DEPTH} directories deep.")
            if member.flag_bits & ENCRYPTED_FLAG:
                raise DataError(f"{self.file} is encrypted. Extract it, and pass the directory.")
            if name.endswith("/"):
                path.mkdir(parents=True, exist_ok=True)
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(exist_ok=False)
                files[path] = member
        return files

    def _check_limits(self, members: list[zipfile.ZipInfo]) -> None:
        # zipfile never returns more than a member's declared size.
        byte_count = sum(member.file_size for member in members)
        ratio_limit = max(
            MIN_BYTES_FOR_RATIO_LIMIT, MAX_COMPRESSION_RATIO * self.file.stat().st_size
        )
        for value, unit, limit in (
            (len(members), "entries", MAX_ENTRIES),
            (byte_count, "unpacked bytes", min(MAX_UNPACKED_BYTES, ratio_limit)),
        ):
            if value > limit:
                raise DataError(
                    f"{self.file} has {value:,} {unit}, above the limit of {limit:,}. "
                    "Extract it, and pass the directory."
                )
        if byte_count > (free_bytes := shutil.disk_usage(self._root).free):
            raise DataError(
                f"{self.file} unpacks to {byte_count:,} bytes, and {self._root.parent} has "
                f"{free_bytes:,} free. Set TMPDIR to a directory with more space."
            )

    def _extract_members(self, paths: list[Path]) -> None:
        with zipfile.ZipFile(self.file) as archive:
            for path in paths:
                member = self._pending.pop(path)
                try:
                    with archive.open(member) as member_file, path.open("wb") as output_file:
                        shutil.copyfileobj(member_file, output_file)
                except OSError, NotImplementedError:
                    raise
                except Exception as error:  # Each decompressor has its own error type.
                    if path.suffix.lower() not in IMAGE_SUFFIXES:
                        raise DataError(f"{path} is damaged: {error}.") from None
                    self._damaged[path] = f"damaged in the archive: {error}"


def _decode_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & UTF8_FLAG:
        with suppress(UnicodeError):  # macOS writes UTF-8 without setting the flag.
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")
