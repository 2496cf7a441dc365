"""Learning without Forgetting (Li and Hoiem, 2016): Eq. 6 of the AFA paper."""

from dataclasses import dataclass

import torch
from torch import Tensor

from everlearn.losses import distillation
from everlearn.methods.base import Lesson, Positive, Regulariser, State, Step


@dataclass
class LwF(Regulariser):
    """Distill the old heads' predictions on the new task's images."""

    name = "lwf"
    uses_teacher = True

    temperature: Positive = 2.0

    def prepare(self, lesson: Lesson, state: State) -> None:
        """Store the indices of the heads to distill."""
        self.old_heads = lesson.old_heads

    def losses(self, step: Step) -> dict[str, Tensor]:
        """Return the distillation loss, summed over the protected old heads."""
        if not (self.strength and self.old_heads):
            return {}
        terms = [
            self.compare_logits(step.student.logits[index], step.teacher.logits[index])
            for index in self.old_heads
        ]
        return {"distillation": self.strength * torch.stack(terms).sum()}

    def compare_logits(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        """Return the loss between one old head's student and teacher logits."""
        return distillation(logits, teacher_logits, self.temperature)
