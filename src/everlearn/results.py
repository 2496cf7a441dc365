"""The results of a model's methods. The command's JSON has the same fields."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from everlearn.data.types import SkippedFile

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Level = Literal["none", "little", "some", "much"]
type Interval = tuple[float, float]

Z_95 = 1.96
MAX_LISTED_NAMES = 5


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Format `count` with its noun, as in "1 image". `plural` defaults to `singular` + "s"."""
    return f"{count} {singular if count == 1 else plural or singular + 's'}"


def format_names(names: Iterable[str]) -> str:
    """List `names`, or the first of many, as in "a, b, c and 7 more"."""
    names = list(names)
    omitted = f" and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
    return ", ".join(names[:MAX_LISTED_NAMES]) + omitted


def compute_interval(fraction: float, count: float) -> Interval:
    """Return the 95% Wilson interval of a `fraction` of `count` trials."""
    prior = Z_95**2 / count
    center = (fraction + prior / 2) / (1 + prior)
    radius = math.sqrt(prior * fraction * (1 - fraction) + prior**2 / 4) / (1 + prior)
    return max(0.0, center - radius), min(1.0, center + radius)


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage, or None as a dash."""
    return "-" if fraction is None else f"{fraction:.1%}"


def format_interval(fraction: float, interval: Interval) -> str:
    """Format `fraction` with its `interval`, as in "90.0% (95% CI 74-97%)"."""
    return f"{fraction:.1%} (95% CI {100 * interval[0]:.0f}-{interval[1]:.0%})"


def format_accuracy(accuracy: float, image_count: int) -> str:
    """Format `accuracy` with its 95% Wilson interval."""
    return format_interval(accuracy, compute_interval(accuracy, image_count))


@dataclass(frozen=True)
class OldTask:
    """The effect of an `add` on an existing task."""

    task: str
    moved: Level | None
    """An estimate, made with no old image. None for a task that was extended."""
    logit_change: float | None
    """The relative logit change that determines `moved`. It is not an accuracy drop."""
    before: Evaluation | None = None
    after: Evaluation | None = None
    """Measured, where the task's test images were given."""


@dataclass(frozen=True)
class LookAlike:
    """An old class, of whose images an estimated `fraction` is predicted as `mistaken_for`."""

    label: str
    mistaken_for: str
    fraction: float


@dataclass(frozen=True)
class Extension:
    """The effect of `add` with `extend` on the task's classes."""

    new_classes: list[str]
    known_classes: list[str]
    """The existing classes that were given more images."""
    estimated_drop: float
    """The old classes' loss of accuracy, estimated from their statistics with no old image."""
    look_alikes: list[LookAlike]


@dataclass(frozen=True)
class Added:
    """The result of `Model.add`."""

    task: str
    method: str
    classes: list[str]
    images: int
    """Training and validation images together."""
    skipped: list[SkippedFile]
    duplicates: list[list[str]]
    """The paths of each photo's copies that have two labels, or are in two of the user's splits."""
    validation_images: int
    validation_accuracy: float | None
    """For an extension, on its own images only. None where no image could be held out."""
    changed_backbone: bool
    """Where it is false, the other tasks' logits are bit-identical to before."""
    options: dict[str, Any]
    rate: float
    history: list[dict[str, float]]
    """The mean of each loss term and metric, for each epoch."""
    old_tasks: list[OldTask]
    resembles: list[str]
    """Other tasks whose images are so similar that `predict` needs the task's name."""
    extension: Extension | None


@dataclass(frozen=True)
class LabelProbability:
    """One class of a task, and its calibrated probability."""

    label: str
    probability: float


@dataclass(frozen=True)
class Prediction:
    """One task's most probable label for one image."""

    path: str | None
    """None for an image that was given in memory."""
    task: str
    label: str
    probability: float
    top: list[LabelProbability]
    unfamiliar: bool | None = None
    """Whether `ood_score` is above the threshold. Both are None where `task` has no statistics."""
    ood_score: float | None = None
    """The out-of-distribution score: higher is less like the known classes."""


@dataclass(frozen=True)
class ClassScore:
    """One class's part of an `Evaluation`. Its `accuracy` is the class's recall."""

    label: str
    images: int
    accuracy: float
    mistaken_for: dict[str, int]
    """How many of its images got each wrong label, most frequent first."""
    precision: float | None
    """None if no image was given this label."""
    recall: float
    f1: float
    precision_interval: Interval | None
    recall_interval: Interval


@dataclass(frozen=True)
class WrongImage:
    """An image of the class `label` that was given `predicted_label`, with that `probability`."""

    path: str
    """Or "item <index>" for an image in memory."""
    label: str
    predicted_label: str
    probability: float


@dataclass(frozen=True)
class BaselineComparison:
    """A model against a baseline, on the images of the classes that both have."""

    version: str
    """The baseline's version."""
    images: int
    accuracy: float
    baseline_accuracy: float
    fixed: list[WrongImage]
    """The baseline's errors on images that the model gets right."""
    broken: list[WrongImage]
    """The model's errors on images that the baseline gets right."""
    p_value: float
    """Of McNemar's exact two-sided test."""
    exceeds_noise: bool
    """Whether `p_value` is below 0.05."""


@dataclass(frozen=True)
class RejectionRates:
    """The fractions of known and of unknown classes' images that score above `threshold`."""

    threshold: float
    known: float
    unknown: float


@dataclass(frozen=True)
class UnknownClasses:
    """How well the out-of-distribution score detects the classes that a task doesn't have."""

    classes: list[str]
    images: int
    auroc: float
    rejection: RejectionRates
    """At the threshold that was given."""
    alternatives: list[RejectionRates]
    """At thresholds that reject 1%, 5%, 10% and 20% of the known classes' images."""


@dataclass(frozen=True)
class Evaluation:
    """The result of `Model.evaluate`."""

    task: str
    images: int
    accuracy: float
    """Task-aware accuracy: with the task named."""
    skipped: list[SkippedFile]
    accuracy_without_task: float | None
    """Task-agnostic accuracy: the fraction with the correct inferred task and label."""
    sent_to_own_task: float | None
    """Both are None for a task that `predict` can't infer."""
    calibration_error: float
    classes: list[ClassScore]
    """The classes that had images, in the task's order."""
    version: str
    """The model's version."""
    accuracy_interval: Interval
    balanced_accuracy: float
    """The mean recall of `classes`."""
    balanced_accuracy_interval: Interval
    wrong_images: list[WrongImage] = field(default_factory=list)
    """From the most confident error down."""
    baseline: BaselineComparison | None = None
    duplicates: list[list[str]] = field(default_factory=list)
    """The paths of each photo's copies among both the scored and the training images."""
    unknown: UnknownClasses | None = None
    """Set if some images are of classes that the task lacks. No other field counts those."""


@dataclass(frozen=True)
class Calibrated:
    """The result of `Model.calibrate`."""

    task: str
    images: int
    classes_without_images: list[str]
    temperature: float
    skipped: list[SkippedFile]


@dataclass(frozen=True)
class Embedded:
    """The result of `Model.embed`."""

    paths: list[str | None]
    """None for an image that was given in memory."""
    embeddings: NDArray[np.float32]
    """Of shape (image_count, width)."""


@dataclass(frozen=True)
class SuspectedLabel:
    """An image whose `label` is probably wrong."""

    path: str
    label: str
    suggested_label: str
    probability: float
    """Of `suggested_label`, by a head that was built without this image."""
    label_probability: float


@dataclass(frozen=True)
class Audit:
    """The result of `audit`."""

    images: int
    classes: list[str]
    accuracy: float | None
    """Cross-validated, against the given labels. None if no class has two distinct images."""
    suspected_label_errors: list[SuspectedLabel]
    """From the least probable label up."""
    duplicates: list[list[str]]
    """The paths of each photo's copies."""
    skipped: list[SkippedFile]


@dataclass(frozen=True)
class Int8Comparison:
    """An int8 export against float32, on the same images."""

    task: str
    images: int
    accuracy: float
    float32_accuracy: float
    agreement: float
    """The fraction of images that both give the same label."""
    speedup: float


@dataclass(frozen=True)
class Exported:
    """The result of `Model.export`."""

    file: str
    tasks: list[str]
    outputs: list[str]
    """The names of the graph's outputs. They lack "task" where the model can't infer one."""
    bytes: int
    version: str
    """The model's version, which the file records."""
    int8: Int8Comparison | None
