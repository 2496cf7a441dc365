"""Choosing the learning rate and the strength from the new task's validation images alone.

After De Lange and others (arXiv 1909.08383): fine-tuning sets the learning rate and shows what can
be learned. The strength is then the highest that loses little of that accuracy.
"""

from everlearn.errors import SettingsError, TrainingError
from everlearn.methods.base import Method, Regulariser
from everlearn.methods.baselines import Finetune
from everlearn.methods.registry import make_method
from everlearn.training.old_tasks import OldTaskData
from everlearn.training.trainer import TaskTrainer, TrainingResult
from everlearn.training.validation import MIN_VALIDATION_IMAGES

LEARNING_RATE_FACTORS = (1 / 3, 1, 3)
# The last is a floor, so that some protection always remains.
STRENGTH_FACTORS = (8, 4, 2, 1, 1 / 2, 1 / 4)
TOLERANCE = 0.03


def fit_with_tuning(trainer: TaskTrainer, method: Method, old_tasks: OldTaskData) -> TrainingResult:
    """Call `trainer.fit` with the best learning rate and strength on the validation images."""
    if method.trains == "head" or (method.on_trial and trainer.is_extension):
        return trainer.fit(method, old_tasks)
    if not (image_count := len(trainer.split.val)):
        raise SettingsError("Tuning needs validation images: a val split, or 5 images in a class.")
    if image_count < MIN_VALIDATION_IMAGES:
        trainer.progress.note(
            f"Tuning is skipped: it needs {MIN_VALIDATION_IMAGES} validation images, got "
            f"{image_count}. Raise --validation, or add a val split."
        )
        return trainer.fit(method, old_tasks)
    learning_rate, best_accuracy = _search_learning_rate(trainer, old_tasks)
    if not isinstance(method, Regulariser):
        return trainer.fit(method, old_tasks, learning_rate)
    for factor in STRENGTH_FACTORS:
        strength = method.strength * factor
        result = trainer.fit(make_method(method, strength=strength), old_tasks, learning_rate)
        trainer.progress.note(f"Strength {strength:g}: validation accuracy {result.validation}.")
        was_rejected = result.history and result.rejection_reason  # A lower strength may pass.
        if (
            not was_rejected
            and result.validation.balanced_accuracy >= (1 - TOLERANCE) * best_accuracy
        ):
            break
    return result


def _search_learning_rate(trainer: TaskTrainer, old_tasks: OldTaskData) -> tuple[float, float]:
    """Return fine-tuning's best learning rate, and its balanced validation accuracy."""
    trials = []
    for factor in LEARNING_RATE_FACTORS:
        learning_rate = factor * (trainer.config.rate or trainer.default_learning_rate)
        try:
            score = trainer.fit(Finetune(), old_tasks, learning_rate).validation
        except TrainingError:
            if factor == LEARNING_RATE_FACTORS[0]:
                raise
            break
        trainer.progress.note(
            f"Fine-tuning at rate {learning_rate:.2g}: validation accuracy {score}."
        )
        trials.append((score.balanced_accuracy, -score.loss, learning_rate))
    accuracy, _, learning_rate = max(trials)
    return learning_rate, accuracy
