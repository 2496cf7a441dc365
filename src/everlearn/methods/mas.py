"""Memory Aware Synapses (Aljundi, Babiloni, Elhoseiny, Rohrbach and Tuytelaars, 2018)."""

from dataclasses import dataclass

from everlearn.data.loader import Batches
from everlearn.methods.base import Lesson, Needs, State, Weight
from everlearn.methods.per_sample_gradients import sum_per_sample_gradients
from everlearn.methods.quadratic_penalty import QuadraticPenalty


@dataclass
class MAS(QuadraticPenalty):
    """Penalize each weight's change by the outputs' sensitivity to it: Ω += mean |∂‖z‖² / ∂θ|."""

    name = "mas"
    needs = Needs.IMAGES_ONCE

    strength: Weight = 0.2

    def consolidate(self, lesson: Lesson, task: Batches, state: State) -> State:
        """Return `state` with the importances measured on `task` added."""
        sums = sum_per_sample_gradients(
            lesson.network,
            lesson.frozen_stage_count,
            task.head,
            task.plain("Measuring importances"),
            lambda logits, _: logits.square().sum(),
            squared=False,
        )
        return self.add_importances(
            lesson, state, {name: s / len(task) for name, s in sums.items()}
        )
