"""Joint training (Eq. 1 of the AFA paper): the reference that uses the old tasks' images."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import Optimizer

from everlearn.methods.base import Count, Lesson, Method, Needs, State, StateDict, Step
from everlearn.methods.optimizers import make_default_optimizer


@dataclass
class Joint(Method):
    """Train on every task's images, weighting the tasks equally. It needs the old images."""

    name = "joint"
    needs = Needs.IMAGES_ALWAYS

    max_old_batches: Count = 4  # More old tasks share that many, to bound memory.

    def prepare(self, lesson: Lesson, state: State) -> None:
        """Create a sampler for each old task."""
        fraction = self.max_old_batches / max(self.max_old_batches, len(lesson.old_tasks))
        batch_size = math.ceil(fraction * lesson.config.batch_size)
        self.samplers = {
            task.head: task.make_sampler(lesson.config, batch_size) for task in lesson.old_tasks
        }
        self.labels: dict[int, Tensor] = {}

    def make_optimizer(self, lesson: Lesson, state: State) -> Optimizer:
        """Return the config's optimizer, at a rate that gives each task its usual step on θ.

        SGD's step on a sum of n tasks' losses is the sum of their steps. Adam divides by the
        gradient's magnitude, which is √n times one task's.
        """
        task_count = 1 + len(lesson.old_tasks)
        factor = math.sqrt(task_count) if lesson.config.optimizer == "adamw" else 1
        return make_default_optimizer(lesson, factor * lesson.rate)

    def extra_images(self, images: Tensor) -> Tensor | None:
        """Return the next batch of every old task, concatenated."""
        batches = {head_index: next(sampler) for head_index, sampler in self.samplers.items()}
        self.labels = {head_index: labels for head_index, (_, labels) in batches.items()}
        return torch.cat([old_images for old_images, _ in batches.values()]) if batches else None

    def losses(self, step: Step) -> dict[str, Tensor]:
        """Return the sum of the old tasks' cross-entropy losses."""
        terms = []
        start = len(step.labels)
        for head_index, labels in self.labels.items():
            terms.append(
                F.cross_entropy(
                    step.student.logits[head_index][start : start + len(labels)], labels
                )
            )
            start += len(labels)
        return {"old_tasks": torch.stack(terms).sum()} if terms else {}

    def state_dict(self) -> StateDict:
        """Return the checkpoint state, including each sampler's."""
        samplers = [sampler.state_dict() for sampler in self.samplers.values()]
        return super().state_dict() | {"samplers": samplers}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`."""
        super().load_state_dict(state)
        for sampler, saved in zip(self.samplers.values(), state["samplers"], strict=True):
            sampler.load_state_dict(saved)
