"""`Classifier`: the calls that a `Model` and an exported ONNX file share. It imports no torch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator

from everlearn.data.examples import ImageInput, describe_skipped, iter_examples
from everlearn.data.types import Example, SkippedFile
from everlearn.errors import DataError, SettingsError
from everlearn.inference.base_predictor import BasePredictor
from everlearn.progress import SILENT, Progress
from everlearn.results import Prediction
from everlearn.storage.manifest import Manifest
from everlearn.utils.memory import translate_out_of_memory

type UnreadableHandler = Callable[[SkippedFile], object] | None


def to_name_list(names: str | Iterable[str]) -> list[str]:
    """Return `names` as a list, where a string is one name."""
    return [names] if isinstance(names, str) else list(names)


def check_prediction_options(top: int, ood_threshold: float) -> None:
    """Raise SettingsError if `top` or `ood_threshold` is invalid."""
    if top < 1:
        raise SettingsError(f"top must be at least 1, got {top}.")
    if not math.isfinite(ood_threshold):
        raise SettingsError(f"ood_threshold must be a finite number, got {ood_threshold}.")


def report_unreadable(skipped: list[SkippedFile], on_unreadable: UnreadableHandler) -> None:
    """Pass each of `skipped` to `on_unreadable` and empty the list, or else raise DataError."""
    for file in skipped:
        if on_unreadable is None:
            raise DataError(describe_skipped(skipped).strip())
        on_unreadable(file)
    skipped.clear()


class Classifier(ABC):
    """Predicts the tasks of one model."""

    @property
    @abstractmethod
    def predictor(self) -> BasePredictor:
        """The runtime for the current state."""

    @property
    def manifest(self) -> Manifest:
        """Everything about the model but its tensors."""
        return self.predictor.manifest

    @property
    def tasks(self) -> dict[str, list[str]]:
        """Each task's class names, in the order of learning."""
        return {task.name: list(task.classes) for task in self.manifest.tasks}

    def predict(
        self,
        images: ImageInput | Iterable[ImageInput],
        task: str | Iterable[str] | None = None,
        *,
        top: int = 1,
        ood_threshold: float = 0.0,
        on_unreadable: UnreadableHandler = None,
        progress: Progress = SILENT,
    ) -> list[Prediction]:
        """Classify images, with one backbone pass for all tasks.

        Args:
            images: Files, directories, encoded bytes, PIL images, or RGB arrays or tensors.
            task: One or several task names. With None, each image's task is inferred.
            top: The number of most probable labels in each prediction's `top`.
            ood_threshold: An image is `unfamiliar` if its `ood_score` is above this.
            on_unreadable: Called with each unreadable file, instead of raising.
            progress: Receives progress.

        Returns:
            A prediction for each image and task.

        Raises:
            DataError: If an image is missing or unreadable.
            SettingsError: If `task` is unknown, or is None and can't be inferred.
        """
        examples = list(iter_examples(images))
        return list(
            self.predict_examples(examples, task, top, ood_threshold, on_unreadable, progress)
        )

    def iter_predictions(
        self,
        images: ImageInput | Iterable[ImageInput],
        task: str | Iterable[str] | None = None,
        *,
        top: int = 1,
        ood_threshold: float = 0.0,
        on_unreadable: UnreadableHandler = None,
    ) -> Iterator[Prediction]:
        """Yield what `predict` returns, reading `images` lazily and so in bounded memory."""
        examples = iter_examples(images)
        return self.predict_examples(examples, task, top, ood_threshold, on_unreadable, SILENT)

    def predict_examples(
        self,
        examples: Iterable[Example],
        task: str | Iterable[str] | None,
        top: int,
        ood_threshold: float,
        on_unreadable: UnreadableHandler,
        progress: Progress,
    ) -> Iterator[Prediction]:
        """Yield the predictions of listed `examples`. The arguments are as for `predict`."""
        check_prediction_options(top, ood_threshold)
        predictor, skipped = self.predictor, list[SkippedFile]()
        heads = predictor.select_heads(None if task is None else to_name_list(task))
        with translate_out_of_memory():
            for batch, images in predictor.iter_batches(examples, skipped, progress):
                report_unreadable(skipped, on_unreadable)
                scores = predictor.run_on_crops(predictor.score_crops, images, heads)
                yield from predictor.iter_predictions(
                    [example.path for example in batch],
                    [(index, scores[index]) for index in heads],
                    task is None,
                    top,
                    ood_threshold,
                )
        report_unreadable(skipped, on_unreadable)
