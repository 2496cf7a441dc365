"""The stored records of a comparison. Field names are JSON keys, and accuracies are in [0, 1]."""

from typing import Any, Literal

from pydantic import Field

from everlearn.config import StoredRecord, TrainingConfig

type Grid = list[list[float]]


class TaskRecord(StoredRecord):
    """The size and fingerprint of one task's data."""

    name: str
    description: str
    classes: int
    training_images: int
    """Includes validation images. For the pretrained task, the size of its sample."""
    scored_images: int
    fingerprint: str
    """A hash of the decoded images and their labels."""


class Setup(StoredRecord):
    """The settings that all runs of a comparison share. Different setups are never mixed."""

    backbone: str
    image_size: int
    precision: str
    recipe: TrainingConfig
    """Its seed is the first of the comparison's seeds."""
    tune: bool
    finetune_first: bool
    scored_on: Literal["test", "validation"]
    pretrained_task: bool
    pretrained: TaskRecord | None
    """The backbone's pretrained task, if its images were given."""
    tasks: list[TaskRecord]


class Stage(StoredRecord):
    """The state just after one task was learned."""

    task: str
    accuracy: dict[str, float]
    """By task: the pretrained one if it is scored, and every task learned so far."""
    seconds: float
    """Warm-up, training and consolidation. Reading images and scoring are not counted."""
    options: dict[str, Any]
    rate: float
    history: list[dict[str, float]]
    """For each epoch, the mean of "task" (the cross-entropy) and of the method's terms."""
    objection: str | None = None
    """The reason why model selection kept the old backbone, if it did."""
    logit_change: dict[str, float] = Field(default_factory=dict)
    """By old task: the logit change that `add` estimates."""


class TaskAgnosticScore(StoredRecord):
    """A task's final scores when the task of each image is inferred."""

    accuracy: float
    sent_to_own_task: float


class Run(StoredRecord):
    """The results of one method with one seed on the whole task sequence."""

    method: str
    """The method specification, such as "afa" or "ewc:strength=50"."""
    seed: int
    pretrained_accuracy: float | None
    """Before the first task."""
    stages: list[Stage]
    unprotected: list[str]
    """Old tasks that this method could not protect."""
    peak_bytes: int
    stored_bytes: int
    attention: list[Grid]
    """The final network's attention map for each image in `Comparison.photos`."""
    environment: dict[str, str]
    """Versions and hardware."""
    without_task: dict[str, TaskAgnosticScore] = Field(default_factory=dict)
    calibration_error: dict[str, float] = Field(default_factory=dict)
    """Both are by learned task, at the end. `duplicate` has neither."""


class AttentionSample(StoredRecord):
    """A test image on which the report shows attention maps."""

    task: str
    label: str
    jpeg: str
    """The network's input crop, in base64."""
    attention: Grid
    """From the network before the first task."""


class Comparison(StoredRecord):
    """The setup, attention samples and runs of a comparison."""

    setup: Setup
    photos: list[AttentionSample]
    runs: list[Run]

    def group_runs_by_method(self) -> dict[str, list[Run]]:
        """Return the runs, grouped by method specification."""
        grouped: dict[str, list[Run]] = {}
        for run in self.runs:
            grouped.setdefault(run.method, []).append(run)
        return grouped


class IncrementalSetup(StoredRecord):
    """The settings that all runs of a class-incremental comparison share."""

    backbone: str
    image_size: int
    precision: str
    recipe: TrainingConfig
    """Its seed is unused."""
    task: TaskRecord
    increments: list[list[str]]
    """Each increment's classes."""


class IncrementalRun(StoredRecord):
    """The results of one method with one seed on all increments."""

    method: str
    seed: int
    accuracy: list[float]
    """After each increment, on the test images of all classes so far."""
    calibration_error: float | None
    """After the last increment. None for a baseline that gives no probabilities."""
    seconds: float
    stored_bytes: int


class IncrementalComparison(StoredRecord):
    """The setup and runs of a class-incremental comparison."""

    setup: IncrementalSetup
    runs: list[IncrementalRun]
