"""`TaskTrainer`: from a task's decoded images to a trained network."""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from everlearn.config import DEFAULT_CACHED_EPOCHS, DEFAULT_EPOCHS, DEFAULT_MIN_CROP, TrainingConfig
from everlearn.data.dataset import TaskData
from everlearn.data.duplicates import group_duplicates, list_groups, make_thumbnails
from everlearn.data.loader import AugmentedSampler, Batches
from everlearn.data.splits import MIN_GROUPS_TO_SPLIT
from everlearn.data.transforms import compute_normalization
from everlearn.methods.base import Lesson, Method, Needs, State
from everlearn.methods.registry import make_method
from everlearn.model_state import ModelState
from everlearn.network.multi_head import MultiHeadNetwork, compute_logits
from everlearn.network.subsampling import accepts_subsets
from everlearn.progress import SILENT, Progress
from everlearn.training.checkpointing import CheckpointStore, History
from everlearn.training.feature_cache import CachedFeatureExtractor, FeatureSampler
from everlearn.training.loop import run_training_loop
from everlearn.training.old_tasks import OldTaskData
from everlearn.training.optim import get_peak_learning_rate
from everlearn.training.probe import Probe
from everlearn.training.validation import MIN_VALIDATION_IMAGES, Score, Split
from everlearn.utils.device import fork_seeded_rng
from everlearn.utils.distributed import broadcast_tensors

FEATURE_CACHE_BYTES = 2**28
SUFFICIENT_ACCURACY = 0.99
MIN_UNVALIDATED_IMAGES = 32
FLIPPED_IMAGES_PER_CLASS = 8


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    """The result of training one task. The last head of `network` is the new one."""

    network: MultiHeadNetwork
    changed_backbone: bool
    descriptors: Tensor
    """Of all the task's images, by `network`."""
    validation: Score
    rejection_reason: str | None
    """Why the old backbone was kept, for a method with `on_trial`."""
    history: History
    method: Method
    method_state: State
    config: TrainingConfig
    learning_rate: float


class TaskTrainer:
    """Trains one task. Every call of `fit` starts from the same split and descriptors.

    Args:
        state: The model before this task. It is never changed.
        name: The task's name. If `state` has that task, this is an extension.
        data: The task's decoded images.
        config: The training settings.
        progress: Receives progress and notes.
        checkpoints: Where an interrupted run is resumed from.
        refit: Whether held-out images join the last fit of the head, once they have been scored.
        cache_features: False if no method will train the backbone, so features are read only once.
    """

    def __init__(
        self,
        state: ModelState,
        name: str,
        data: TaskData,
        config: TrainingConfig,
        progress: Progress = SILENT,
        checkpoints: CheckpointStore | None = None,
        *,
        refit: bool = True,
        cache_features: bool = True,
    ) -> None:
        self.state, self.name, self.data, self.progress = state, name, data, progress
        self.checkpoints = checkpoints or CheckpointStore()
        self.is_extension = name in state.tasks
        network, preprocessing = state.network, state.manifest.preprocessing
        normalisation = preprocessing.normalisation
        if self.is_extension:
            normalisation = state.manifest.tasks[state.manifest.get_head_index(name)].normalisation
            config = config.model_copy(update={"own_normalisation": False})
        if config.own_normalisation:
            normalisation = compute_normalization(data.train.iter_pixels())
        self.requests_augmentation = bool(config.min_crop or config.flip)
        if config.min_crop is None and not preprocessing.keeps_whole_frame:
            config = config.model_copy(update={"min_crop": DEFAULT_MIN_CROP})
        self.config = config

        images, size = data.train + data.val if data.val else data.train, preprocessing.image_size
        self.labels = images.labels
        self.loader = Batches(
            len(network.heads), images, size, normalisation, network.device, progress
        )
        self.frozen_stage_count = network.backbone.count_frozen_stages(config.freeze)
        self.extractor = CachedFeatureExtractor(
            network, self.frozen_stage_count, FEATURE_CACHE_BYTES
        )
        self.extractor.is_enabled &= cache_features
        compute = partial(
            self.extractor.compute_descriptors, network, self.loader, "Embedding images"
        )
        self.descriptors = self.checkpoints.get_or_compute("warm-up", compute).to(network.device)
        self.split = self._split_images()
        # The head's last fit excludes the user's validation images, and any that `compare` scores.
        self.fit_indices = torch.arange(len(data.train)) if refit else self.split.train
        self.probes = {
            uses_discriminant: Probe(
                self.descriptors,
                self.labels,
                self.split,
                config,
                network.backbone.embedding_dim,
                len(data.classes),
                uses_discriminant,
            )
            for uses_discriminant in (False, True)
        }
        self.train_loader, self.val_loader = (
            replace(self.loader, images=images.select(indices))
            for indices in (self.split.train, self.split.val)
        )

    def get_probe(self, method: Method) -> Probe:
        """Return `method`'s kind of head on the unchanged backbone."""
        return self.probes[method.uses_discriminant]

    @cached_property
    def default_learning_rate(self) -> float:
        """The peak learning rate that suits the backbone and the optimizer."""
        backbone, config = (
            self.state.network.backbone,
            self.config.model_copy(update={"rate": None}),
        )
        frozen_stage_count = min(
            backbone.count_frozen_stages(config.freeze), backbone.count_stages_below_classifier()
        )
        return get_peak_learning_rate(
            config, backbone.get_trainable_weights(frozen_stage_count).values()
        )

    def fit(
        self, method: Method, old_tasks: OldTaskData, learning_rate: float | None = None
    ) -> TrainingResult:
        """Train a copy of the network with `method`.

        Args:
            method: The method, which is not modified.
            old_tasks: What `method` has to protect the old tasks with.
            learning_rate: A peak learning rate in place of the config's.

        Returns:
            The trained network, with its validation score and the method's next state.

        Raises:
            TrainingError: If training diverges.
        """
        method, state = make_method(method), old_tasks.state
        lesson, probe = self.make_lesson(method, old_tasks, learning_rate), self.get_probe(method)
        network, teacher = lesson.network, lesson.teacher
        if lesson.input_stage and not self.extractor.readers:
            # A resumed run fills the cache in the same batches, so that it stays bit-identical.
            self.extractor.compute_descriptors(teacher, self.loader, "Embedding images")
        if method.needs is Needs.IMAGES_ONCE:
            with fork_seeded_rng(self.config.seed, network.device):
                for sample in old_tasks.samples:
                    state = method.consolidate(lesson, sample, state)

        final, validation, history = probe, probe.validation, []
        trains, refits_head = method.trains != "head", method.on_trial or method.uses_discriminant
        reason = self._get_skip_reason(probe) if trains and method.on_trial else None
        with fork_seeded_rng(self.config.seed, network.device):
            if trains and not reason:
                history = self._train(lesson, method, state)
                descriptors = self.extractor.compute_descriptors(
                    network, self.loader, "Embedding images"
                )
                final = replace(probe, descriptors=descriptors)
                validation = final.score(final.head if refits_head else network.heads[-1])
                if method.on_trial and (
                    reason := _get_rejection_reason(probe.validation, validation)
                ):
                    final, validation = probe, probe.validation
            if refits_head:
                backbone = teacher.backbone if final is probe else network.backbone
                old_heads = teacher.heads if final is probe else network.heads[:-1]
                # `finalize_task` builds a discriminant again, from the stored statistics.
                head = (
                    final.head
                    if method.uses_discriminant
                    else final.fit(self.fit_indices, self.config)
                )
                network = MultiHeadNetwork(backbone, [*old_heads, head])
            state = method.consolidate(replace(lesson, network=network), lesson.task, state)

        if not (validation.is_decisive or self.data.val) and final is probe:
            validation = probe.cross_validation
        weights = network.state_dict()
        return TrainingResult(
            network=network,
            changed_backbone=not all(weights[n].equal(w) for n, w in teacher.state_dict().items()),
            descriptors=final.descriptors,
            validation=validation,
            rejection_reason=reason,
            history=history,
            method=make_method(method),
            method_state=state,
            config=lesson.config,
            learning_rate=lesson.rate,
        )

    def make_lesson(
        self, method: Method, old_tasks: OldTaskData, learning_rate: float | None = None
    ) -> Lesson:
        """Return the argument of `method`'s hooks, with a student that it may change."""
        teacher = self.state.network
        backbone, frozen_stage_count = teacher.backbone, self.frozen_stage_count
        if method.trains == "classifier":
            frozen_stage_count = max(frozen_stage_count, backbone.count_stages_below_classifier())
        # Student and teacher share the weights that no step changes.
        shared: dict[int, object] = {id(weight): weight for weight in backbone.parameters()}
        if method.trains != "head":
            for weight in backbone.get_trainable_weights(frozen_stage_count).values():
                shared.pop(id(weight))
        learning_rate = learning_rate or self.config.rate or self.default_learning_rate
        config, head, stage_count = (
            self.config,
            self.get_probe(method).head,
            self.extractor.stage_count,
        )
        uses_cache = (
            method.token_fraction > 0
            and not (method.adds_images or self.requests_augmentation)
            and frozen_stage_count == stage_count > 0
            and accepts_subsets(backbone, stage_count)
        )
        default_epochs = DEFAULT_CACHED_EPOCHS if uses_cache else DEFAULT_EPOCHS
        config = config.model_copy(update={"epochs": config.epochs or default_epochs})
        if config.flip is None and method.trains != "head" and not uses_cache:
            config = config.model_copy(update={"flip": self._is_flip_safe(head)})
        task = replace(self.train_loader, flip=bool(config.flip))
        make_sampler: Callable[[int], AugmentedSampler] = partial(task.make_sampler, config)
        if uses_cache:
            arguments = self.extractor, self.loader, self.split.train, config
            make_sampler = partial(FeatureSampler, *arguments, method.token_fraction)
        return Lesson(
            network=copy.deepcopy(MultiHeadNetwork(backbone, [*teacher.heads, head]), shared),
            teacher=teacher,
            frozen_stage_count=frozen_stage_count,
            task=task,
            old_heads=old_tasks.protected_heads,
            old_tasks=old_tasks.samples if method.needs is Needs.IMAGES_ALWAYS else [],
            config=config,
            rate=learning_rate,
            pace=learning_rate / self.default_learning_rate,
            make_sampler=make_sampler,
            input_stage=stage_count if uses_cache else 0,
        )

    def _split_images(self) -> Split:
        images, train_count = self.loader.images, len(self.data.train)
        thumbnails = make_thumbnails(images.iter_pixels(), len(images))
        embeddings = self.descriptors[:, : self.state.network.backbone.embedding_dim]
        groups = group_duplicates(thumbnails, self.labels, embeddings.cpu())
        broadcast_tensors([groups])
        is_val = torch.arange(len(images)) >= train_count
        self.duplicates = list_groups(groups, 2 * self.labels + is_val, images.paths)
        if copy_count := len(groups) - len(groups.unique()):
            self.progress.note(
                f"{copy_count} of the {len(groups)} images are near-duplicates of others. "
                "Validation uses no copy of a training image."
            )
        split = Split.create(self.labels, groups, train_count, self.config)
        class_count = len(self.data.classes)
        if len(split.val) and (count := class_count - len(self.labels[split.val].unique())):
            self.progress.note(f"{count} of the {class_count} classes have no validation image.")
        return split

    def _get_skip_reason(self, probe: Probe) -> str | None:
        if self.is_extension:
            return "training on an extension alone would make the task's old classes less accurate"
        if not (self.config.validation or self.data.val):
            return None
        if self.labels.bincount().max() < MIN_GROUPS_TO_SPLIT:
            return f"every class has fewer than {MIN_GROUPS_TO_SPLIT} images"
        score = probe.validation
        if not score.is_decisive and len(self.labels) < MIN_UNVALIDATED_IMAGES:
            return f"{len(self.labels)} images are too few to train on and to validate"
        if not score.is_decisive or score.balanced_accuracy >= SUFFICIENT_ACCURACY:
            score = probe.cross_validation
            if score.is_decisive and score.balanced_accuracy >= SUFFICIENT_ACCURACY:
                return f"the head alone already has a cross-validated accuracy of {score}"
        return None

    def _train(self, lesson: Lesson, method: Method, state: State) -> History:
        def compute_validation_loss() -> float:
            has_enough_images = len(self.val_loader) >= MIN_VALIDATION_IMAGES
            loader = self.val_loader if has_enough_images else self.train_loader
            descriptors = self.extractor.compute_descriptors(lesson.network, loader, "Validating")
            return Score(compute_logits(lesson.network.heads[-1], descriptors), loader.labels).loss

        return run_training_loop(
            lesson,
            method,
            state,
            checkpoints=self.checkpoints,
            compute_validation_loss=compute_validation_loss,
            progress=self.progress,
        )

    def _is_flip_safe(self, head: nn.Module) -> bool:
        """Return False if a horizontal flip swaps two classes, as it does b and d."""
        labels = self.labels[self.split.train]
        by_class = self.split.train[labels.argsort(stable=True)].split(labels.bincount().tolist())
        indices = torch.cat([members[:FLIPPED_IMAGES_PER_CLASS] for members in by_class])
        batches = replace(self.loader, images=self.loader.images.select(indices)).plain("Flipping")
        flipped = torch.cat(
            [self.state.network.compute_descriptors(images.flip(3)) for images, _ in batches]
        )
        before, after = (
            compute_logits(head, x).argmax(1).tolist() for x in (self.descriptors[indices], flipped)
        )

        rows = zip(self.labels[indices].tolist(), before, after, strict=True)
        swaps = Counter(frozenset((old, new)) for label, old, new in rows if label == old != new)
        sizes = self.labels[indices].bincount().tolist()
        if any(n >= 6 and n > 0.7 * sum(sizes[c] for c in pair) for pair, n in swaps.items()):
            self.progress.note("The classes depend on left and right, so images won't be flipped.")
            return False
        return True


def _get_rejection_reason(probe_score: Score, trained_score: Score) -> str | None:
    """Reject a backbone that improves neither score, since accuracy on few images is noisy."""
    if not trained_score.is_decisive:
        return None
    if (
        trained_score.balanced_accuracy > probe_score.balanced_accuracy
        or trained_score.loss < probe_score.loss
    ):
        return None
    return f"its validation accuracy was {trained_score} with training, and {probe_score} without"
