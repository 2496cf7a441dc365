"""Runs one method with one seed on a task that is cut into increments of classes."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from everlearn.config import TrainingConfig
from everlearn.data.dataset import ImageDataset, TaskData
from everlearn.data.loader import Batches
from everlearn.errors import SettingsError
from everlearn.experiments.analytic_heads import AnalyticHead
from everlearn.experiments.records import IncrementalRun
from everlearn.experiments.runner import FEATURE_CACHE_BYTES, count_stored_bytes
from everlearn.experiments.sequence import BenchmarkTask
from everlearn.inference.evaluation import LabeledBatch, compute_evaluation, compute_fraction
from everlearn.methods import LDA, AFAPlus, Method
from everlearn.model_state import ModelState
from everlearn.progress import Progress
from everlearn.training.feature_cache import CachedFeatureExtractor
from everlearn.training.finalization import finalize_task
from everlearn.training.old_tasks import collect_old_task_data
from everlearn.training.trainer import TaskTrainer

PERMUTATION_SEED = 1993  # As in the PILOT toolbox, whose class order most papers use.


@dataclass(frozen=True)
class Increment:
    """The images of some of a task's classes."""

    data: TaskData
    test: ImageDataset
    """Labeled as `data` is, from 0."""
    first_label: int
    """The number of classes in earlier increments."""


def split_into_increments(task: BenchmarkTask, increment_count: int) -> list[Increment]:
    """Permute the sorted classes and cut them evenly. The first increment has two at least."""
    classes = task.images.classes
    if not 1 <= increment_count <= len(classes):
        raise SettingsError(
            f"increments must be from 1 to the number of classes, {len(classes)}, "
            f"got {increment_count}."
        )
    by_name = sorted(range(len(classes)), key=classes.__getitem__)
    parts = np.array_split(
        np.random.RandomState(PERMUTATION_SEED).permutation(by_name), increment_count
    )
    if len(parts[0]) == 1:
        parts[:2] = [np.concatenate(parts[:2])]
    increments, first_label = [], 0
    for part in map(sorted, parts):
        new_labels = torch.full((len(classes),), -1)
        new_labels[part] = torch.arange(len(part))
        train, val, test = (
            images and _select_classes(images, new_labels)
            for images in (task.images.train, task.images.val, task.test)
        )
        assert train is not None and test is not None
        data = replace(
            task.images, classes=[classes[i] for i in part], train=train, val=val or None
        )
        increments.append(Increment(data, test, first_label))
        first_label += len(part)
    if not increments[0].test:
        raise SettingsError(f"The first increment of {task.name!r} has no test image.")
    return increments


def _select_classes(images: ImageDataset, new_labels: Tensor) -> ImageDataset:
    relabeled = replace(images, labels=new_labels[images.labels])
    return relabeled.select((relabeled.labels >= 0).nonzero()[:, 0])


class IncrementRunner:
    """Executes runs, which share the images and the cache of the test images' frozen features."""

    def __init__(
        self,
        base_state: ModelState,
        name: str,
        increments: list[Increment],
        config: TrainingConfig,
        progress: Progress,
    ) -> None:
        self.base_state, self.name, self.increments = base_state, name, increments
        self.config, self.progress = config, progress
        frozen_stage_count = base_state.network.backbone.count_frozen_stages(config.freeze)
        self.extractor = CachedFeatureExtractor(
            base_state.network, frozen_stage_count, FEATURE_CACHE_BYTES
        )
        self.adapted_states: dict[int, tuple[ModelState, float]] = {}

    def run_method(self, label: str, method: Method, seed: int) -> IncrementalRun:
        """Add the first increment and extend by the others, as `Model.add` does."""
        accuracies, total_seconds = [], 0.0
        batches: list[LabeledBatch] = []
        for count, (state, changed, seconds) in enumerate(self._iter_states(method, seed), start=1):
            batches = [] if changed else batches
            for increment in self.increments[len(batches) : count]:
                labels = increment.test.labels + increment.first_label
                embeddings = {0: self._compute_descriptors(state, increment.test)}
                batches.append((embeddings, labels, increment.test.paths))
            evaluation = compute_evaluation(state.predictor, 0, batches, [])
            accuracies.append(evaluation.accuracy)
            total_seconds += seconds
        return IncrementalRun(
            method=label,
            seed=seed,
            accuracy=accuracies,
            calibration_error=evaluation.calibration_error,
            seconds=total_seconds,
            stored_bytes=count_stored_bytes(state),
        )

    def run_analytic_head(self, head_type: type[AnalyticHead], seed: int) -> IncrementalRun:
        """Run a baseline on the backbone that the default method trains on the first increment."""
        if seed not in self.adapted_states:
            next(self._iter_states(AFAPlus(), seed))
        state, seconds = self.adapted_states[seed]
        backbone = state.network.backbone
        head, width = head_type(backbone.embedding_dim, seed), backbone.embedding_dim
        accuracies, test_embeddings, test_labels = [], [], []
        for increment in self.progress.track(self.increments, head.name, len(self.increments)):
            start_time, train = time.perf_counter(), increment.data.train
            embeddings = self._compute_descriptors(state, train)[:, :width].cpu()
            head.update(embeddings, train.labels + increment.first_label)
            seconds += time.perf_counter() - start_time
            test_embeddings.append(
                self._compute_descriptors(state, increment.test)[:, :width].cpu()
            )
            test_labels.append(increment.test.labels + increment.first_label)
            predictions = head.predict(torch.cat(test_embeddings)).argmax(dim=1)
            accuracies.append(compute_fraction(predictions == torch.cat(test_labels)))
        return IncrementalRun(
            method=head.name,
            seed=seed,
            accuracy=accuracies,
            calibration_error=None,
            seconds=seconds,
            stored_bytes=head.nbytes + sum(each.nbytes for each in backbone.state_dict().values()),
        )

    def _iter_states(self, method: Method, seed: int) -> Iterator[tuple[ModelState, bool, float]]:
        """Yield each increment's state, whether its backbone changed, and its duration."""
        state, samples = self.base_state, dict[str, ImageDataset]()
        config = self.config.model_copy(update={"seed": seed})
        for increment in self.increments:
            start_time, data = time.perf_counter(), increment.data
            current = method if len(data.classes) > 1 else LDA()
            old_tasks = collect_old_task_data(state, current, samples, [], self.progress)
            trainer = TaskTrainer(state, self.name, data, config, self.progress)
            state, added = finalize_task(trainer, old_tasks, trainer.fit(current, old_tasks))
            seconds = time.perf_counter() - start_time
            if method == AFAPlus() and not samples:
                self.adapted_states[seed] = state, seconds
            seen = replace(data.train, labels=data.train.labels + increment.first_label)
            samples = {self.name: samples[self.name] + seen if samples else seen}
            yield state, added.changed_backbone, seconds

    def _compute_descriptors(self, state: ModelState, images: ImageDataset) -> Tensor:
        size, normalization = (
            state.manifest.preprocessing.image_size,
            state.manifest.tasks[0].normalisation,
        )
        loader = Batches(0, images, size, normalization, state.network.device, self.progress)
        return self.extractor.compute_descriptors(state.network, loader, "Embedding images")
