"""An immutable snapshot of everything that a model has learned."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from everlearn.inference.class_statistics import STATISTICS_STATE_NAME, ClassStatistics
from everlearn.inference.discriminant import (
    TASK_STATISTICS_STATE_NAME,
    TaskStatistics,
    flatten_task_statistics,
    unflatten_task_statistics,
)
from everlearn.inference.predictor import Predictor
from everlearn.network.multi_head import MultiHeadNetwork
from everlearn.storage.manifest import Manifest
from everlearn.storage.serialization import States


@dataclass(frozen=True, eq=False)
class ModelState:
    """A snapshot of a model. Each operation returns a new one, which shares unchanged tensors."""

    manifest: Manifest
    network: MultiHeadNetwork
    states: States
    """Each method's tensors by the method's name, and the class statistics."""

    @property
    def tasks(self) -> dict[str, list[str]]:
        """Each task's class names, in the order of learning."""
        return {task.name: list(task.classes) for task in self.manifest.tasks}

    @cached_property
    def statistics(self) -> ClassStatistics:
        """The statistics for task inference, which are empty before the first task."""
        if tensors := self.states.get(STATISTICS_STATE_NAME):
            return ClassStatistics.from_state_dict(tensors)
        return ClassStatistics.create_empty(self.network.backbone.embedding_dim)

    @cached_property
    def task_statistics(self) -> dict[int, TaskStatistics]:
        """The stored statistics from which heads are built, by head index."""
        return unflatten_task_statistics(self.states.get(TASK_STATISTICS_STATE_NAME, {}))

    def get_task_statistics(self, head_index: int) -> TaskStatistics | None:
        """Return a task's statistics, or None. Those of formats 2 to 4 have no pooled features."""
        if head_index in self.task_statistics or not self.statistics.get_class_indices(head_index):
            return self.task_statistics.get(head_index)
        return self.statistics.to_task_statistics(head_index)

    def with_statistics(
        self, statistics: ClassStatistics, by_task: Mapping[int, TaskStatistics]
    ) -> ModelState:
        """Return a copy with `statistics`, and with the statistics of the heads in `by_task`."""
        states = {
            STATISTICS_STATE_NAME: statistics.state_dict(),
            TASK_STATISTICS_STATE_NAME: flatten_task_statistics(
                {**self.task_statistics, **by_task}
            ),
        }
        return replace(self, states={**self.states, **states})

    @property
    def predictor(self) -> Predictor:
        """A predictor on `network` in eval mode, so that inference never updates BatchNorm."""
        return Predictor(self.network.eval(), self.manifest, self.statistics)
