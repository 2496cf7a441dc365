"""`model.json`: everything about a model but its tensors, for each kept version."""

import json
import uuid
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    OnErrorOmit,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from everlearn.config import StoredRecord, format_first_error
from everlearn.data.preprocessing import IntensityRanges, Normalization, Preprocessing
from everlearn.data.types import normalize_name
from everlearn.errors import ModelError, SettingsError

FORMAT_VERSION = 5
MAX_EARLIER_VERSIONS = 3
VERSION_LENGTH = 8
CUSTOM_MODULE_PREFIX = "module:"
"""The prefix of `Manifest.backbone` for a module that the user's code builds."""


def validate_task_name(name: str) -> str:
    """Return the normalized task `name`, or raise SettingsError if it is blank."""
    if not name.strip():
        raise SettingsError(f"A task needs a name that is not blank, got {name!r}.")
    return normalize_name(name)


class SplitPoints(StoredRecord):
    """The names of the submodules at which a classifier is split."""

    stages: dict[str, str]
    """Each stage's last submodule, by the stage's name."""
    head: str


class Task(StoredRecord):
    """The stored metadata of one task."""

    name: str = Field(min_length=1)
    classes: list[str] = Field(min_length=2)
    aliases: list[str] = Field(default_factory=list)
    """A second name for each class, such as ImageNet's wnids."""
    normalisation: Normalization
    intensity_ranges: IntensityRanges = Field(default_factory=dict)
    """How its images with more than 8 bits per sample are converted to 8."""
    head: Literal["trained", "statistics"] = "trained"
    """Whether the head was trained or imported, or else built from the class statistics."""
    temperature: float = Field(default=1.0, ge=1e-6, le=1e6)
    """The logits are divided by it before the softmax."""
    fingerprints: list[str] = Field(default_factory=list)
    """A hash of each set of images that it was trained on, so that none is counted twice."""

    # The last training run. Predictions don't depend on `options` or `recipe`.
    method: str
    options: dict[str, Any] = Field(default_factory=dict)
    recipe: dict[str, Any] = Field(default_factory=dict)
    images: int | None = None
    validation_accuracy: float | None = None
    validation_images: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_partial_accuracy(cls, fields: Any) -> Any:
        """Formats 2 and 3 stored the accuracy on an extension's images as the whole task's."""
        fingerprints = fields.get("fingerprints") if isinstance(fields, dict) else None
        is_extended = isinstance(fingerprints, list) and len(fingerprints) > 1
        return fields | {"validation_accuracy": None} if is_extended else fields

    @model_validator(mode="after")
    def _check_class_names(self) -> Self:
        if any(len(set(names)) < len(names) for names in (self.classes, self.aliases)):
            raise ValueError("two classes have the same name")
        if self.aliases and len(self.aliases) != len(self.classes):
            raise ValueError(f"expected {len(self.classes)} aliases, got {len(self.aliases)}")
        return self

    @field_validator("intensity_ranges")
    @classmethod
    def _check_ranges(cls, ranges: IntensityRanges) -> IntensityRanges:
        if ranges != "legacy" and any(black >= white for black, white in ranges.values()):
            raise ValueError(f"each range must be increasing, got {ranges}")
        return ranges

    @property
    def accepted_labels(self) -> set[str]:
        """The names of the classes, and their aliases."""
        return {*self.classes, *self.aliases}


class Manifest(StoredRecord):
    """The stored metadata of one version of a model."""

    format: Literal["everlearn"] = "everlearn"
    format_version: int = Field(default=FORMAT_VERSION, ge=1)
    backbone: str
    parts: SplitPoints | None = None
    """None for a timm model, which names its own."""
    output_layers: list[str] = Field(default_factory=list)
    """The layers removed from a timm model. If empty, its whole classifier is removed."""
    input_channels: int = Field(default=3, ge=1, le=3)
    """With 1, the backbone converts its RGB input to grayscale."""
    preprocessing: Preprocessing
    tasks: list[Task]
    """Task i uses head i."""
    remembered: dict[str, list[str]] = Field(default_factory=dict)
    """For each method that keeps a state, the tasks which that state covers."""
    revisions: list[Annotated[str, Field(pattern=r"^[0-9A-Za-z]+$")]] = Field(min_length=1)
    """A random id for each change, so that a save can detect a conflicting write."""
    edits: dict[str, str] = Field(default_factory=dict)
    """A description of each revision that edited classes, by the revision's id."""
    checksum: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] = "0" * 64
    """The SHA-256 of the tensor file, which also names that file."""
    saved: datetime | None = None

    @model_validator(mode="before")
    @classmethod
    def _mark_legacy_tasks(cls, document: Any) -> Any:
        match document:
            case {"format_version": 1 | 2 | 3, "tasks": list(tasks)}:
                legacy = {"intensity_ranges": "legacy"}
                tasks = [legacy | task if isinstance(task, dict) else task for task in tasks]
                return document | {"tasks": tasks}
        return document

    @field_validator("format_version")
    @classmethod
    def _upgrade_format_version(cls, version: int) -> int:
        """Each format has only added fields, each with a default."""
        return FORMAT_VERSION

    @model_validator(mode="after")
    def _check_task_names(self) -> Self:
        if len(set(self.task_names)) < len(self.tasks):
            raise ValueError("two tasks have the same name")
        return self

    @property
    def version(self) -> str:
        """The id of this version: the start of its latest revision's."""
        return self.revisions[-1][:VERSION_LENGTH]

    @property
    def task_names(self) -> list[str]:
        """The names of the tasks, in head order."""
        return [task.name for task in self.tasks]

    def get_head_index(self, task: str) -> int:
        """Return the index of the head of `task`, or raise SettingsError if it is unknown."""
        if normalize_name(task) not in self.task_names:
            raise SettingsError(f"The model has no task {task!r}. {self.describe_tasks()}")
        return self.task_names.index(normalize_name(task))

    def with_task(self, task: Task) -> Self:
        """Return the next revision, in which `task` replaces the task of its name or is last."""
        tasks = {old.name: old for old in self.tasks} | {task.name: task}
        return self.create_revision(list(tasks.values()), self.remembered)

    def create_revision(self, tasks: list[Task], remembered: dict[str, list[str]]) -> Self:
        """Return a copy with `tasks`, `remembered` and a new revision id."""
        revisions = [*self.revisions, uuid.uuid4().hex]
        return self.model_copy(
            update={"tasks": tasks, "remembered": remembered, "revisions": revisions}
        )

    def describe_revision(self, description: str) -> Self:
        """Return a copy with `description` as the edit of the latest revision."""
        return self.model_copy(update={"edits": self.edits | {self.revisions[-1]: description}})

    def validate_new_name(self, name: str, advice: str = "Choose another name.") -> str:
        """Return the normalized `name`, or raise SettingsError with `advice` if it is in use."""
        if validate_task_name(name) in self.task_names:
            raise SettingsError(f"The model already has a task {name!r}. {advice}")
        return validate_task_name(name)

    def describe_tasks(self) -> str:
        """Return a sentence that lists the tasks, for error messages."""
        names = ", ".join(map(repr, self.task_names))
        return f"Its tasks are {names}." if names else "It has no tasks yet."

    @property
    def tensor_file(self) -> str:
        """The name of this version's safetensors file."""
        return f"tensors-{self.checksum[:16]}.safetensors"


@dataclass(frozen=True)
class Versions:
    """The content of `model.json`: the current manifest and its undo history."""

    current: Manifest
    earlier: list[Manifest] = field(default_factory=list)
    undone: list[Manifest] = field(default_factory=list)
    """Both lists are ordered oldest first."""
    dropped: list[str] = field(default_factory=list)
    """The tensor files of the versions that the last save dropped. No others are ever deleted."""

    @property
    def all(self) -> list[Manifest]:
        """Every manifest, oldest first."""
        return [*self.earlier, self.current, *self.undone]

    @property
    def tensor_files(self) -> set[str]:
        """The names of the tensor files of all versions."""
        return {manifest.tensor_file for manifest in self.all}

    def append_version(self, manifest: Manifest) -> Versions:
        """Return the versions after saving `manifest`, or `self` if it is already current."""
        if manifest.model_copy(update={"saved": self.current.saved}) == self.current:
            return self
        updated = Versions(manifest, [*self.earlier, self.current][-MAX_EARLIER_VERSIONS:])
        return replace(updated, dropped=sorted(self.tensor_files - updated.tensor_files))

    def shift_current(self, offset: int) -> Versions:
        """Return the versions with the current index shifted by `offset`."""
        index = len(self.earlier) + offset
        return Versions(self.all[index], self.all[:index], self.all[index + 1 :])

    def to_json(self) -> bytes:
        """Serialize the versions, with the current manifest's fields at the top level."""
        document = TypeAdapter(Versions).dump_python(self, mode="json")
        return json.dumps(document.pop("current") | document, indent=1).encode()


class _History(StoredRecord):
    earlier: list[OnErrorOmit[Manifest]]
    undone: list[OnErrorOmit[Manifest]]
    dropped: list[str]


def parse_versions(content: bytes, file: Path) -> Versions:
    """Parse the `content` of a manifest `file`, or raise ModelError if it is invalid."""
    error_prefix = f"{file} is damaged."
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{error_prefix} It is not JSON: {error}.") from None
    if not isinstance(document, dict) or document.get("format") != "everlearn":
        raise ModelError(
            f"{file.parent} is not an everlearn model: its {file.name} has another format."
        )
    version = document.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ModelError(
            f"{file.parent} has format version {version}, which is newer than this everlearn "
            f"reads ({FORMAT_VERSION}). Upgrade everlearn."
        )
    history_fields = {key: document.pop(key, []) for key in ("earlier", "undone", "dropped")}
    try:  # A damaged entry of the history is omitted, so that the model still loads.
        history = _History.model_validate(history_fields)
        return Versions(Manifest.model_validate(document), **dict(history))
    except ValidationError as error:
        raise ModelError(f"{error_prefix} {format_first_error(error)}") from None
