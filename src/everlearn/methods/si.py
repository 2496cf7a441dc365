"""Synaptic Intelligence (Zenke, Poole and Ganguli, 2017)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from everlearn.data.loader import Batches
from everlearn.methods.base import Lesson, Needs, Positive, State, Weight
from everlearn.methods.quadratic_penalty import QuadraticPenalty, iter_blocks


@dataclass
class SI(QuadraticPenalty):
    """Penalize each weight's change by its contribution to the loss's decrease during training.

    That is w = −Σ_k g_k (θ_k+1 − θ_k), for the task loss's gradient g and the optimizer's
    real steps. With the drift d_k = θ_k − θ_start, summation by parts gives
    w = Σ_k (g_k − g_k−1) d_k − g_last d_end. The penalty needs d_k too, so one pass over the
    weights computes both.
    """

    name = "si"
    needs = Needs.TO_WATCH

    strength: Weight = 3000.0
    damping: Positive = 1e-3  # ξ

    def prepare(self, lesson: Lesson, state: State) -> None:
        """Initialize the penalty, and set the path integrals to zero."""
        super().prepare(lesson, state)
        self.path_integrals = [
            (torch.zeros_like(w), torch.zeros_like(w)) for w in self.weights.values()
        ]

    def adjust_gradients(self) -> None:
        """Update the path integrals, then add the penalty's gradient."""
        for parameter, term, integral in zip(
            self.weights.values(), self.penalty_terms, self.path_integrals, strict=True
        ):
            if parameter.grad is None:
                continue
            for gradient, weight, start, curvature, path, last_gradient in iter_blocks(
                parameter.grad, *term, *integral
            ):
                drift = weight - start
                path.addcmul_(last_gradient.sub_(gradient), drift, value=-1)
                last_gradient.copy_(gradient)
                gradient.addcmul_(curvature, drift)

    def running_state(self) -> list[Tensor]:
        """Return each weight's path integral and last gradient."""
        return [tensor for integral in self.path_integrals for tensor in integral]

    def consolidate(self, lesson: Lesson, task: Batches, state: State) -> State:
        """Return `state` with the importances from the path integrals added."""
        importances = {}
        for name, (weight, start, _), (path, last_gradient) in zip(
            self.weights, self.penalty_terms, self.path_integrals, strict=True
        ):
            drift = weight - start
            importances[name] = (path - last_gradient * drift) / (drift.square() + self.damping)
        return {
            key: total.clamp_min(0)
            for key, total in self.add_importances(lesson, state, importances).items()
        }
