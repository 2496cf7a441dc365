"""The validation split, scores on held-out images, and the checks that use them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from everlearn.config import TrainingConfig
from everlearn.data.duplicates import mark_conflicts
from everlearn.data.splits import assign_folds, mark_independent, split_stratified
from everlearn.errors import TrainingError
from everlearn.inference.evaluation import compute_fraction
from everlearn.network.multi_head import compute_logits
from everlearn.results import format_accuracy

MIN_VALIDATION_IMAGES = 10
"""The minimum number of independent images for a decision between two scores."""
MIN_CHANCE_CHECK_IMAGES = 4
FOLD_COUNT = 5
MIN_STANDARD_ERRORS = 3
FORCE_HINT = "or keep the task with --force (force=True in Python). The model is unchanged."


@dataclass(frozen=True)
class Split:
    """Indices into a task's training images, followed by any validation images of the user's."""

    train: Tensor
    val: Tensor
    """One image of each photo, of which `train` has no copy."""
    groups: Tensor
    """For each image, the lowest index among its copies."""

    @classmethod
    def create(
        cls, labels: Tensor, groups: Tensor, train_count: int, config: TrainingConfig
    ) -> Split:
        """Hold out `config.validation`, unless the user's images follow the first `train_count`."""
        indices = torch.arange(len(labels))
        if train_count < len(labels):
            is_train, is_val = indices < train_count, groups >= train_count
        else:
            is_val = split_stratified(labels, groups, config.validation, config.seed)
            is_train = ~is_val
        return cls(indices[is_train], indices[is_val & mark_independent(labels, groups)], groups)


@dataclass(frozen=True)
class Score:
    """Logits of images that the head wasn't fitted to, and their labels."""

    logits: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __str__(self) -> str:
        return format_accuracy(self.accuracy, len(self))

    @property
    def class_count(self) -> int:
        """The number of classes that have scored images."""
        return len(self.labels.unique())

    @property
    def is_decisive(self) -> bool:
        """Whether there are enough images, of two classes or more, to base a decision on."""
        return len(self) >= MIN_VALIDATION_IMAGES and self.class_count > 1

    @property
    def accuracy(self) -> float:
        """The fraction of images whose highest logit is that of their label."""
        return compute_fraction(self.logits.argmax(dim=1) == self.labels)

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have images."""
        return self._average_over_classes(self.logits.argmax(dim=1) == self.labels)

    @property
    def loss(self) -> float:
        """The cross-entropy, with each class weighted equally."""
        return self._average_over_classes(
            F.cross_entropy(self.logits, self.labels, reduction="none")
        )

    @property
    def chance(self) -> tuple[float, float]:
        """The mean and standard error of `balanced_accuracy` for a classifier that guesses."""
        counts = self.labels.unique(return_counts=True)[1]
        mean = 1 / len(counts)
        return mean, mean * math.sqrt(mean * (1 - mean) * (1 / counts).sum())

    @property
    def exceeds_chance_level(self) -> bool:
        """Whether `balanced_accuracy` is above that of a constant prediction, by any amount."""
        return self.balanced_accuracy > self.chance[0] + 1e-6

    def _average_over_classes(self, values: Tensor) -> float:
        counts = self.labels.bincount()
        return ((values / counts[self.labels]).sum() / counts.count_nonzero()).item()


def cross_validate(
    fit: Callable[[Tensor], nn.Module], descriptors: Tensor, labels: Tensor, groups: Tensor
) -> Score:
    """Score each photo whose class has an image in another fold, by the head `fit(indices)`."""
    folds = assign_folds(labels, groups, FOLD_COUNT)
    is_independent = mark_independent(labels, groups)
    logits, targets = [], []
    for fold in range(FOLD_COUNT):
        is_train = folds != fold
        is_scored = ~is_train & is_independent & torch.isin(labels, labels[is_train])
        if is_scored.any():
            logits.append(compute_logits(fit(is_train.nonzero()[:, 0]), descriptors[is_scored]))
            targets.append(labels[is_scored])
    if not logits:
        return Score(torch.zeros(0, int(labels.max()) + 1), labels[:0])
    return Score(torch.cat(logits).cpu(), torch.cat(targets))


def is_above_chance(score: Score) -> bool:
    """Return whether the balanced accuracy is significantly above guessing."""
    if not score.is_decisive:
        return False
    chance, standard_error = score.chance
    return score.balanced_accuracy > chance + MIN_STANDARD_ERRORS * standard_error


def is_at_chance(score: Score) -> bool:
    """Return whether the score is evidence that the labels weren't learned."""
    if len(score) < MIN_CHANCE_CHECK_IMAGES or score.class_count < 2:
        return False
    # `chance` counts the scored classes, so the others must not compete.
    classes, labels = score.labels.unique(return_inverse=True)
    score = Score(score.logits[:, classes], labels)
    if is_above_chance(score):
        return False
    if not score.is_decisive:
        return not score.exceeds_chance_level
    # A small class can keep any score from significance, so halfway to perfect also passes.
    return score.balanced_accuracy < (1 + score.chance[0]) / 2


def check_above_chance(score: Score) -> None:
    """Raise TrainingError if a cross-validation score shows that the labels weren't learned."""
    if is_at_chance(score):
        chance, standard_error = score.chance
        raise TrainingError(
            f"The new task is no better than chance: its cross-validated balanced accuracy on "
            f"{len(score)} distinct images is {score.balanced_accuracy:.1%}, where guessing gives "
            f"{chance:.1%} ± {MIN_STANDARD_ERRORS * standard_error:.1%}. Check that the classes "
            f"hold different things, {FORCE_HINT}"
        )


def check_labels_agree(labels: Tensor, groups: Tensor) -> None:
    """Raise TrainingError if most images have a copy under another label."""
    conflict_count = int(mark_conflicts(groups, labels).sum())
    if conflict_count > len(labels) / 2:
        raise TrainingError(
            f"{conflict_count} of the {len(labels)} images have a copy under another label. "
            f"Give each image one label, {FORCE_HINT}"
        )


def check_not_diverged(training_score: Score) -> None:
    """Raise TrainingError if the trained network is at chance on its own training images."""
    if training_score.is_decisive and not training_score.exceeds_chance_level:
        raise TrainingError(
            "Training diverged: the balanced accuracy on the training images is "
            f"{training_score.balanced_accuracy:.1%}, where guessing gives "
            f"{training_score.chance[0]:.1%}. Lower --rate, {FORCE_HINT}"
        )
