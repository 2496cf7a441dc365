"""Runs one method with one seed on the task sequence."""

import time
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from everlearn.data.dataset import ImageDataset
from everlearn.data.loader import Batches
from everlearn.data.reading import apply_ranges
from everlearn.errors import SettingsError
from everlearn.experiments.profiling import PeakMemoryMonitor, describe_environment
from everlearn.experiments.records import Run, Setup, Stage, TaskAgnosticScore
from everlearn.experiments.sequence import AttentionSampler, BenchmarkTask
from everlearn.inference.evaluation import compute_evaluation
from everlearn.methods.base import Method, Needs, Regulariser
from everlearn.methods.baselines import Finetune
from everlearn.methods.registry import make_method
from everlearn.model_state import ModelState
from everlearn.network.multi_head import MultiHeadNetwork, compute_logits
from everlearn.progress import Progress
from everlearn.results import Evaluation
from everlearn.training.feature_cache import CachedFeatureExtractor
from everlearn.training.finalization import finalize_task
from everlearn.training.old_tasks import collect_old_task_data
from everlearn.training.trainer import TaskTrainer
from everlearn.training.tuning import fit_with_tuning
from everlearn.training.validation import Score
from everlearn.utils.memory import translate_out_of_memory

FEATURE_CACHE_BYTES = 2**30


class Duplicate(Finetune):
    """Fine-tune a copy of the network for each task. Nothing is forgotten, and the size grows."""

    name = "duplicate"


@dataclass
class RunState:
    """The model and results of a run in progress."""

    model: ModelState
    samples: dict[str, ImageDataset]
    unprotected: list[str]
    eval_loaders: dict[str, Batches] = field(default_factory=dict)
    embeddings: dict[str, Tensor] = field(default_factory=dict)
    accuracy: dict[str, float] = field(default_factory=dict)
    stages: list[Stage] = field(default_factory=list)
    previous_copies_bytes: int = 0
    """The size of the earlier copies, for `duplicate`."""


class ComparisonRunner:
    """Executes runs, which share the images, the first task's trainer and a feature cache."""

    def __init__(
        self,
        base_state: ModelState,
        setup: Setup,
        tasks: list[BenchmarkTask],
        pretrained: BenchmarkTask | None,
        progress: Progress,
    ) -> None:
        self.base_state, self.setup, self.tasks, self.pretrained = (
            base_state,
            setup,
            tasks,
            pretrained,
        )
        self.progress = progress
        self.attention_sampler = AttentionSampler(tasks, base_state.manifest.preprocessing)
        self.extractor = CachedFeatureExtractor(
            base_state.network,
            base_state.network.backbone.count_frozen_stages(setup.recipe.freeze),
            FEATURE_CACHE_BYTES,
        )
        self.first_task_trainers: dict[int, tuple[TaskTrainer, float]] = {}
        self.validation_images: dict[tuple[str, int], ImageDataset] = {}

    def run_method(self, label: str, method: Method, seed: int) -> Run:
        """Train every task with `method` and `seed`, and return the results under `label`."""
        device = self.base_state.network.device
        run_state = self._create_run_state(method)
        pretrained_accuracy = next(iter(run_state.accuracy.values()), None)
        with PeakMemoryMonitor(device) as monitor, translate_out_of_memory():
            for task in self.tasks:
                self._train_task(run_state, task, method, seed)
        scored_tasks = [] if isinstance(method, Duplicate) else self.tasks
        evaluations = [self._evaluate_task(run_state, task.name) for task in scored_tasks]
        return Run(
            method=label,
            seed=seed,
            pretrained_accuracy=pretrained_accuracy,
            stages=run_state.stages,
            unprotected=run_state.unprotected,
            peak_bytes=monitor.peak_bytes,
            stored_bytes=run_state.previous_copies_bytes + count_stored_bytes(run_state.model),
            attention=self.attention_sampler.compute_attention(run_state.model.network),
            environment=describe_environment(device),
            without_task={
                evaluation.task: TaskAgnosticScore(
                    accuracy=evaluation.accuracy_without_task,
                    sent_to_own_task=evaluation.sent_to_own_task,
                )
                for evaluation in evaluations
                if evaluation.accuracy_without_task is not None
                and evaluation.sent_to_own_task is not None
            },
            calibration_error={
                evaluation.task: evaluation.calibration_error for evaluation in evaluations
            },
        )

    @cached_property
    def _pretrained_baseline(self) -> tuple[Batches, float]:
        """The pretrained task's evaluation loader, and its accuracy before the first task."""
        assert self.pretrained is not None
        preprocessing, network = self.base_state.manifest.preprocessing, self.base_state.network
        size, normalization = preprocessing.image_size, preprocessing.normalisation
        eval_loader = Batches(
            0, self.pretrained.test, size, normalization, network.device, self.progress
        )
        return eval_loader, self._compute_accuracy(network, eval_loader)[1]

    def _create_run_state(self, method: Method) -> RunState:
        run_state = RunState(self.base_state, samples={}, unprotected=[])
        if task := self.pretrained:
            run_state.eval_loaders[task.name], run_state.accuracy[task.name] = (
                self._pretrained_baseline
            )
            if task.images.train:
                run_state.samples[task.name] = task.images.train
        if method.needs is Needs.TO_WATCH or (
            method.needs is not Needs.NOTHING and not run_state.samples
        ):
            run_state.unprotected = list(self.base_state.tasks)
        return run_state

    def _train_task(
        self, run_state: RunState, task: BenchmarkTask, method: Method, seed: int
    ) -> None:
        is_first = task is self.tasks[0]
        if isinstance(method, Duplicate):
            # The previous network counts only if it has a task.
            run_state.previous_copies_bytes += (
                count_stored_bytes(run_state.model) if run_state.model.tasks else 0
            )
            run_state.model, run_state.samples = self.base_state, {}
        if is_first and self.setup.finetune_first and isinstance(method, Regulariser):
            method = make_method(method, strength=0)
        model = run_state.model

        if is_first and seed not in self.first_task_trainers:
            self.first_task_trainers[seed] = self._create_trainer(model, task, seed)
        trainer, seconds = (
            self.first_task_trainers[seed] if is_first else self._create_trainer(model, task, seed)
        )
        start_time = time.perf_counter()
        old_tasks = collect_old_task_data(
            model, method, run_state.samples, run_state.unprotected, self.progress
        )
        result = (fit_with_tuning if self.setup.tune else TaskTrainer.fit)(
            trainer, method, old_tasks
        )
        run_state.model, added = finalize_task(trainer, old_tasks, result)
        seconds += time.perf_counter() - start_time

        run_state.samples[task.name] = trainer.train_loader.images
        eval_images = task.test
        if self.setup.scored_on == "validation":  # The feature cache is keyed by dataset identity.
            eval_images = self.validation_images.setdefault(
                (task.name, seed), trainer.val_loader.images
            )
        run_state.eval_loaders[task.name] = replace(trainer.train_loader, images=eval_images)
        preserves_old_predictions = not added.changed_backbone or isinstance(method, Duplicate)
        for name in [task.name] if preserves_old_predictions else run_state.eval_loaders:
            scores = self._compute_accuracy(run_state.model.network, run_state.eval_loaders[name])
            run_state.embeddings[name], run_state.accuracy[name] = scores
        run_state.stages.append(
            Stage(
                task=task.name,
                accuracy=dict(run_state.accuracy),
                seconds=seconds,
                options=added.options,
                rate=added.rate,
                history=added.history,
                objection=result.rejection_reason,
                logit_change={old.task: old.logit_change or 0 for old in added.old_tasks},
            )
        )

    def _compute_accuracy(
        self, network: MultiHeadNetwork, eval_loader: Batches
    ) -> tuple[Tensor, float]:
        embeddings = self.extractor.compute_descriptors(network, eval_loader, "Scoring")
        return embeddings, Score(
            compute_logits(network.heads[eval_loader.head], embeddings), eval_loader.labels
        ).accuracy

    def _evaluate_task(self, run_state: RunState, task_name: str) -> Evaluation:
        """Evaluate a task as `Model.evaluate` does, reusing the embeddings of the last stage."""
        predictor, eval_loader = run_state.model.predictor, run_state.eval_loaders[task_name]
        manifest, embeddings = (
            predictor.manifest,
            {eval_loader.head: run_state.embeddings[task_name]},
        )
        own_ranges = manifest.tasks[eval_loader.head].intensity_ranges
        by_normalization = {eval_loader.normalisation: run_state.embeddings[task_name]}
        for head_index in predictor.get_competing_heads(eval_loader.head):
            competing_task, images = manifest.tasks[head_index], eval_loader.images
            if competing_task.intensity_ranges != own_ranges:
                ranges = competing_task.intensity_ranges
                images = apply_ranges(images, manifest.preprocessing, ranges, self.progress)
            competing_loader = replace(
                eval_loader, images=images, normalisation=competing_task.normalisation
            )
            if images is not eval_loader.images:  # These are used once, so they bypass the cache.
                uncached = CachedFeatureExtractor(predictor.network, 0, 0)
                embeddings[head_index] = uncached.compute_descriptors(
                    predictor.network, competing_loader, "Scoring"
                )
                continue
            if competing_task.normalisation not in by_normalization:
                by_normalization[competing_task.normalisation] = self.extractor.compute_descriptors(
                    predictor.network, competing_loader, "Scoring"
                )
            embeddings[head_index] = by_normalization[competing_task.normalisation]
        batch = embeddings, eval_loader.images.labels, eval_loader.images.paths
        return compute_evaluation(predictor, eval_loader.head, [batch], [])

    def _create_trainer(
        self, state: ModelState, task: BenchmarkTask, seed: int
    ) -> tuple[TaskTrainer, float]:
        start_time = time.perf_counter()
        config = self.setup.recipe.model_copy(update={"seed": seed})
        refit = self.setup.scored_on == "test"
        trainer = TaskTrainer(state, task.name, task.images, config, self.progress, refit=refit)
        if not (refit or trainer.val_loader):
            raise SettingsError(
                f"score_on='validation' needs validation images, but task {task.name!r} has none."
            )
        return trainer, time.perf_counter() - start_time


def count_stored_bytes(model: ModelState) -> int:
    """Return the size of all of `model`'s tensors."""
    groups = [model.network.state_dict(), *model.states.values()]
    return sum(tensor.nbytes for group in groups for tensor in group.values())
