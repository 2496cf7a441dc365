"""The default method: embedding distillation with preconditioned gradients."""

import copy
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.swa_utils import update_bn

from everlearn.data.loader import AugmentedSampler, Batches
from everlearn.losses import squared_distance
from everlearn.methods.afa import AFA
from everlearn.methods.base import Lesson, Positive, State, Step, Weight
from everlearn.methods.preconditioning import (
    InputMoments,
    PreconditionedSGD,
    compress_moments,
    expand_moments,
    measure_moments,
    normalize_moment,
)
from everlearn.methods.proxy_images import scramble_images
from everlearn.network.subsampling import draw_noise, select_positions

# A step's norm as a fraction of the weight's norm, summed over the layers.
RELATIVE_STEP_SIZE = 0.024
# Longer training takes shorter steps, so that their noise adds up to the same drift.
REFERENCE_STEP_COUNT = 120
DAMPING = 0.03
MOMENT_BATCH_COUNT, PROXY_BATCH_COUNT, MOMENT_BATCH_SIZE = 6, 2, 32
MAX_STATE_FRACTION = 0.24


@dataclass
class AFAPlus(AFA):
    """AFA with gradient preconditioning, kept only where it beats a frozen backbone."""

    name = "afa-plus"

    logits_weight: Weight = 0.0
    visual_weight: Weight | None = 0.0
    semantic: Literal["mmd", "l2", "adversarial"] = "l2"
    semantic_weight: Weight = 3.0
    head_scale: Positive = 0.2
    steer: bool = True
    scramble: bool = True
    renormalise: bool = True
    remember: bool = True
    tokens: Annotated[float, Field(ge=0, le=1)] = 0.2
    pooled_weight: Weight = 6.0

    @property
    def on_trial(self) -> bool:
        """Whether the trained backbone must beat the unchanged one: unless `strength` is 0."""
        return self.strength > 0

    @property
    def uses_discriminant(self) -> bool:
        """Whether the head is built from class statistics: unless this is plain fine-tuning."""
        return self.strength > 0

    @property
    def token_fraction(self) -> float:
        """`tokens`, unless attention maps need every position, or this is plain fine-tuning."""
        return self.tokens if self.strength and self.visual_weight == 0 else 0

    def prepare(self, lesson: Lesson, state: State) -> None:
        """Prepare as AFA does, and scale the new head's weights by `head_scale`."""
        super().prepare(lesson, state)
        if self.strength:
            # The head's loss on its training images is near 0, and so is its gradient.
            for weight in lesson.network.heads[lesson.task.head].parameters():
                weight.mul_(self.head_scale)

    def losses(self, step: Step) -> dict[str, Tensor]:
        """Return AFA's terms, and the drift of the pooled features."""
        terms = super().losses(step)
        if (weight := self.strength * self.pooled_weight) and step.teacher.pooled.numel():
            terms["pooled"] = weight * squared_distance(step.student.pooled, step.teacher.pooled)
        return terms

    def make_optimizer(self, lesson: Lesson, state: State) -> torch.optim.Optimizer | None:
        """Return a `PreconditionedSGD`, or None if preconditioning is off or has no layer."""
        if not (self.strength and self.steer):
            return None
        backbone, config = lesson.network.backbone, lesson.config
        stored = expand_moments(state) if self.remember else {}
        moments: dict[Tensor, InputMoments] = {
            backbone.get_parameter(f"{name}.weight"): InputMoments(
                (estimate.channels + normalize_moment(stored.get(name, estimate.channels))) / 2,
                estimate.taps,
            )
            for name, estimate in self.estimate_pretrained_moments(lesson).items()
        }
        if not moments:
            return None
        step_count = config.epoch_count * lesson.task.count_steps_per_epoch(config.batch_size)
        step_size = (
            RELATIVE_STEP_SIZE / len(moments) * math.sqrt(min(1, REFERENCE_STEP_COUNT / step_count))
        )
        dtype = torch.bfloat16 if backbone.mixed_precision else torch.float32
        return PreconditionedSGD(
            moments, step_size * lesson.pace * 2 / (1 + self.strength), DAMPING, dtype
        )

    def estimate_pretrained_moments(self, lesson: Lesson) -> dict[str, InputMoments]:
        """Estimate the input moments of the pretraining images, from scrambled new images."""
        sampler = lesson.task.make_sampler(lesson.config, MOMENT_BATCH_SIZE)
        start, backbone = lesson.input_stage, lesson.teacher.backbone
        # Cached features yield several subsets each, so fewer images pass the frozen stages.
        proxies = [
            scramble_images(images, MOMENT_BATCH_SIZE) if self.scramble else images
            for images in _iter_batches(sampler, PROXY_BATCH_COUNT if start else MOMENT_BATCH_COUNT)
        ]
        if self.renormalise and any(isinstance(m, _BatchNorm) for m in backbone.modules()):
            # With their own BatchNorm statistics, proxies match the pretraining activations.
            update_bn(proxies, backbone := copy.deepcopy(backbone))
        batches: Iterable[Tensor] = proxies
        if start:
            cached = [backbone.forward_features(images, stop=start) for images in proxies]
            batches = (
                select_positions(backbone, x, draw_noise(x, len(x), None), self.tokens)
                for x in islice(cycle(cached), MOMENT_BATCH_COUNT)
            )
        return measure_moments(backbone, lesson.frozen_stage_count, batches, start)

    def consolidate(self, lesson: Lesson, task: Batches, state: State) -> State:
        """Return `state` with the input moments of `task` added, compressed to a size limit."""
        if not self.remember:
            return state
        backbone, summed = lesson.network.backbone, expand_moments(state)
        batch_count = min(MOMENT_BATCH_COUNT, 2 * task.count_steps_per_epoch(MOMENT_BATCH_SIZE))
        batches = _iter_batches(lesson.make_sampler(MOMENT_BATCH_SIZE), batch_count)
        moments = measure_moments(backbone, lesson.frozen_stage_count, batches, lesson.input_stage)
        for name, measured in moments.items():
            summed[name] = summed.get(name, 0) + measured.channels
        backbone_bytes = sum(weight.nbytes for weight in backbone.parameters())
        return compress_moments(summed, MAX_STATE_FRACTION * backbone_bytes)


def _iter_batches(sampler: AugmentedSampler, count: int) -> Iterator[Tensor]:
    batches = sampler.task.progress.track(islice(sampler, count), "Measuring input moments", count)
    return (inputs for inputs, _ in batches)
