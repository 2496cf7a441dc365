"""From images to predictions, for any runtime. Nothing here imports torch."""

import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from everlearn.config import INFERENCE_BATCH_SIZE
from everlearn.data.decoding import DecodedImage, crop_center
from everlearn.data.examples import decode_examples
from everlearn.data.preprocessing import IntensityRanges
from everlearn.data.types import Example, SkippedFile
from everlearn.errors import SettingsError
from everlearn.progress import Progress
from everlearn.results import LabelProbability, Prediction
from everlearn.storage.manifest import Manifest

CONFIDENCE_EXPONENT = 4

type Crops = NDArray[np.uint8]
"""Of shape (image_count, size, size, 3)."""


def compute_ood_score(distance: Any, confidence: Any) -> Any:
    """Return the out-of-distribution score of arrays or tensors. It has the sign of `distance`.

    An unknown class of a known kind is near the known ones, but splits the head's probability.
    So a low `confidence` moves a negative distance towards 0.
    """
    return distance.clip(min=0) + distance.clip(max=0) * confidence**CONFIDENCE_EXPONENT


@dataclass(frozen=True)
class HeadScores:
    """One head's outputs, with a row for each image."""

    probabilities: NDArray[np.float32]
    similarity: NDArray[np.float32] | None = None
    distance: NDArray[np.float32] | None = None
    """Both are as `ClassStatistics.score_head` returns them, and None with no statistics."""

    def __getitem__(self, rows: slice) -> HeadScores:
        if self.similarity is None or self.distance is None:
            return HeadScores(self.probabilities[rows])
        return HeadScores(self.probabilities[rows], self.similarity[rows], self.distance[rows])


class BasePredictor(ABC):
    """Runs inference for one state of a model. `heads` arguments are lists of head indices."""

    manifest: Manifest
    heads_with_statistics: list[int]
    """The heads that take part in task inference."""

    @abstractmethod
    def score_crops(self, crops: Crops, heads: Sequence[int]) -> Mapping[int, HeadScores]:
        """Run the network on `crops`, and return the outputs of `heads`."""

    @cached_property
    def tasks_without_statistics(self) -> list[str]:
        """The user's tasks whose images task inference would send to other tasks."""
        return [
            task.name
            for index, task in enumerate(self.manifest.tasks)
            if index not in self.heads_with_statistics and task.method != "pretrained"
        ]

    @property
    def candidate_heads(self) -> list[int]:
        """The heads that may classify an image whose task isn't named, or none if not inferable."""
        if len(self.manifest.tasks) == 1:
            return [0]
        return [] if self.tasks_without_statistics else self.heads_with_statistics

    def get_competing_heads(self, head_index: int) -> list[int]:
        """Return the heads that compete for a head's images, or none if it can't be inferred."""
        is_inferable = (
            head_index in self.heads_with_statistics and not self.tasks_without_statistics
        )
        return self.heads_with_statistics if is_inferable else []

    def select_heads(self, task_names: Iterable[str] | None) -> list[int]:
        """Return the named tasks' heads or, for None, the candidates. May raise SettingsError."""
        if task_names is not None:
            return list(map(self.manifest.get_head_index, task_names))
        if self.candidate_heads:
            return self.candidate_heads
        advice = "".join(
            f"{name!r} can be inferred only once `everlearn calibrate` has seen its images. "
            for name in self.tasks_without_statistics[:1]
        )
        raise SettingsError(
            f"Name the task with --task (task= in Python). {advice}{self.manifest.describe_tasks()}"
        )

    @cached_property
    def task_ranges(self) -> list[IntensityRanges]:
        """The tasks' distinct intensity ranges, in the order of a decoded image's variants."""
        ranges = {
            repr(task.intensity_ranges): task.intensity_ranges for task in self.manifest.tasks
        }
        return list(ranges.values()) or [{}]

    def iter_batches(
        self, examples: Iterable[Example], skipped: list[SkippedFile], progress: Progress
    ) -> Iterator[tuple[Sequence[Example], Sequence[DecodedImage]]]:
        """Yield batches of readable examples with their pixels. Others go to `skipped`."""
        decoded: Iterable[tuple[Example, DecodedImage]] = decode_examples(
            examples, self.manifest.preprocessing, skipped, self.task_ranges
        )
        if isinstance(examples, Sequence):
            decoded = progress.track(decoded, "Classifying", len(examples))
        for batch in itertools.batched(decoded, INFERENCE_BATCH_SIZE, strict=False):
            yield [example for example, _ in batch], [image for _, image in batch]

    def run_on_crops[T](
        self,
        function: Callable[[Crops, Sequence[int]], Mapping[int, T]],
        images: Sequence[DecodedImage],
        heads: Sequence[int],
    ) -> dict[int, T]:
        """Call `function` once, or once for each intensity range if an image exceeds 8 bits."""
        has_variants, by_variant = any(image.bounds for image in images), defaultdict(list)
        for index in heads:
            variant = self.task_ranges.index(self.manifest.tasks[index].intensity_ranges)
            by_variant[variant if has_variants else 0].append(index)
        results: dict[int, T] = {}
        for variant, group in by_variant.items():
            results |= function(self.crop_images(images, variant), group)
        return results

    def crop_images(self, images: Sequence[DecodedImage], variant: int = 0) -> Crops:
        """Return the center crops of `images`, under the intensity ranges of index `variant`."""
        pixels = (image.variants[variant if image.bounds else 0] for image in images)
        return np.stack(
            [crop_center(each, self.manifest.preprocessing.image_size) for each in pixels]
        )

    def iter_predictions(
        self,
        paths: Sequence[str | None],
        scores: Sequence[tuple[int, HeadScores]],
        infers_task: bool,
        top: int,
        ood_threshold: float,
    ) -> Iterator[Prediction]:
        """Yield a prediction for each image and head in `scores`, or for its most similar head."""
        similarities = [each.similarity for _, each in scores if each.similarity is not None]
        distances = [each.distance for _, each in scores if each.distance is not None]
        for row, path in enumerate(paths):
            selected = scores
            if infers_task and similarities:
                selected = [scores[int(np.argmax([each[row] for each in similarities]))]]
            for head_index, head_scores in selected:
                task, probabilities = (
                    self.manifest.tasks[head_index],
                    head_scores.probabilities[row],
                )
                ranking = [
                    LabelProbability(task.classes[index], float(probabilities[index]))
                    for index in np.argsort(-probabilities, stable=True)[:top]
                ]
                score = None
                if head_scores.distance is not None:
                    distance = np.min([each[row] for each in distances])
                    score = float(compute_ood_score(distance, ranking[0].probability))
                yield Prediction(
                    path=path,
                    task=task.name,
                    label=ranking[0].label,
                    probability=ranking[0].probability,
                    top=ranking,
                    unfamiliar=None if score is None else score > ood_threshold,
                    ood_score=score,
                )
