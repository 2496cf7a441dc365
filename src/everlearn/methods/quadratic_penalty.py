"""The quadratic penalty on θ that EWC, SI and MAS share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from everlearn.errors import SettingsError
from everlearn.methods.base import Lesson, Regulariser, State

BLOCK_SIZE = 2**18


@dataclass
class QuadraticPenalty(Regulariser):
    """Adds the gradient of `strength · factor · Σ Ω (θ − center)²`, which needs no autograd.

    The state holds Ω as "importance.<weight>" and, where it isn't the weights from before this
    task, the center as "centre.<weight>".
    """

    factor: ClassVar[float] = 1.0

    def prepare(self, lesson: Lesson, state: State) -> None:
        """Compute each trained weight's center and curvature from `state`."""
        self.penalty_terms: list[Sequence[Tensor]] = []
        self.weights = lesson.weights
        for name, importance in self.get_importances(lesson, state).items():
            weight = self.weights[name].detach()
            center = torch.empty_like(weight).copy_(state.get(f"centre.{name}", weight))
            # SGD with momentum diverges once rate × curvature passes 3.8. At 1 a weight is
            # already reset to its center in one step, so the cap loses no protection.
            curvature = importance * self.strength * (2 * self.factor)
            curvature = torch.empty_like(weight).copy_(curvature.clamp_max(1 / lesson.rate))
            self.penalty_terms.append((weight, center, curvature))

    def adjust_gradients(self) -> None:
        """Add the penalty's gradient to each trained weight's gradient."""
        for parameter, term in zip(self.weights.values(), self.penalty_terms, strict=True):
            if parameter.grad is not None:
                for gradient, weight, center, curvature in iter_blocks(parameter.grad, *term):
                    gradient.addcmul_(curvature, weight - center)

    def get_importances(self, lesson: Lesson, state: State) -> dict[str, Tensor]:
        """Return Ω for each trained weight, or raise SettingsError if `state` covers others."""
        weights = lesson.weights
        if not state:
            return {name: torch.zeros_like(weight) for name, weight in weights.items()}
        stored = {key for key in state if key.startswith("importance.")}
        backbone = lesson.network.backbone
        for frozen_stage_count, stage in enumerate(backbone.freeze_choices):
            if stored == {
                f"importance.{name}" for name in backbone.get_trainable_weights(frozen_stage_count)
            }:
                if backbone.get_trainable_weights(frozen_stage_count).keys() == weights.keys():
                    return {name: state[f"importance.{name}"] for name in weights}
                raise SettingsError(
                    f"{self.name} measured its importances with freeze={stage}, and can protect "
                    f"the old tasks only with the same weights in training. Use freeze={stage}."
                )
        raise SettingsError(f"The model's {self.name} state doesn't match its backbone.")

    def add_importances(
        self, lesson: Lesson, state: State, increments: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Return the state whose Ω is that of `state` plus `increments`."""
        before = self.get_importances(lesson, state)
        return {f"importance.{name}": before[name] + increments[name] for name in before}


def iter_blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield matching slices of `tensors` that fit the CPU cache, as do their temporaries."""
    block_count = math.ceil(tensors[0].numel() / BLOCK_SIZE) if tensors[0].is_cpu else 1
    return zip(*(torch.atleast_1d(tensor).chunk(block_count) for tensor in tensors), strict=True)
