"""Elastic Weight Consolidation (Kirkpatrick and others, 2017)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from everlearn.data.loader import Batches
from everlearn.methods.base import Lesson, Needs, State, Weight
from everlearn.methods.per_sample_gradients import sum_per_sample_gradients
from everlearn.methods.quadratic_penalty import QuadraticPenalty


@dataclass
class EWC(QuadraticPenalty):
    """Penalize each weight's change by its Fisher information: (λ/2) Σ_t Σ_i F_ti (θ_i − θ_ti)²."""

    name = "ewc"
    needs = Needs.IMAGES_ONCE
    factor = 0.5

    strength: Weight = 3000.0
    fisher: Literal["sampled", "empirical", "exact"] = "sampled"

    def consolidate(self, lesson: Lesson, task: Batches, state: State) -> State:
        """Merge the tasks' terms into one quadratic: weights Σ F_t, center Σ F_t θ_t / Σ F_t."""
        fisher = self.compute_fisher_diagonal(lesson, task)
        merged = self.add_importances(lesson, state, fisher)
        for name, weight in lesson.weights.items():
            total = merged[f"importance.{name}"]
            fraction = torch.where(total > 0, fisher[name] / total, 1)
            merged[f"centre.{name}"] = (
                state.get(f"centre.{name}", weight).lerp(weight, fraction).detach()
            )
        return merged

    def compute_fisher_diagonal(self, lesson: Lesson, task: Batches) -> dict[str, Tensor]:
        """Return each weight's mean squared per-image gradient of the log-likelihood on `task`."""
        batches = self.iter_batches_with_targets(
            task, len(lesson.network.heads[task.head].get_parameter("bias"))
        )
        sums = sum_per_sample_gradients(
            lesson.network,
            lesson.frozen_stage_count,
            task.head,
            batches,
            self.compute_log_likelihood,
            squared=True,
        )
        return {name: total / len(task) for name, total in sums.items()}

    def iter_batches_with_targets(
        self, task: Batches, class_count: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield images with labels or, for the sampled Fisher, with uniform random numbers."""
        # Drawn for all images at once, so that an image's label doesn't depend on its batch.
        draws = torch.rand(len(task)).to(task.device)
        for images, labels in task.plain("Measuring importances"):
            if self.fisher == "sampled":
                yield images, draws[: len(images)]
                draws = draws[len(images) :]
            elif self.fisher == "empirical":
                yield images, labels
            else:
                yield from (
                    (images, torch.full_like(labels, label)) for label in range(class_count)
                )

    def compute_log_likelihood(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the scalar whose squared gradient is one image's Fisher information."""
        log_probabilities = logits.log_softmax(dim=0)
        probabilities = log_probabilities.detach().exp()
        if self.fisher == "sampled":
            target = (probabilities.cumsum(dim=0)[:-1] < target).sum()
        elif self.fisher == "exact":  # Squaring turns this root into the weight p(label).
            log_probabilities = probabilities.sqrt() * log_probabilities
        return log_probabilities.gather(0, target[None])[0]
