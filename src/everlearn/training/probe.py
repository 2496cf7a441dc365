"""A new task's head on fixed descriptors, with its scores on held-out images."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn

from everlearn.config import TrainingConfig
from everlearn.inference.discriminant import TaskStatistics
from everlearn.network.multi_head import compute_logits
from everlearn.training.linear_probe import fit_head
from everlearn.training.validation import Score, Split, cross_validate
from everlearn.utils.device import fork_seeded_rng
from everlearn.utils.distributed import broadcast_tensors


@dataclass(frozen=True, eq=False)
class Probe:
    """Fits and scores heads on the `descriptors` of all of a task's images."""

    descriptors: Tensor
    labels: Tensor
    split: Split
    config: TrainingConfig
    embedding_dim: int
    class_count: int
    uses_discriminant: bool
    """Whether the head is the discriminant, or else logistic regression on the embedding."""

    @cached_property
    def head(self) -> nn.Linear:
        """The head of the training split."""
        return self.fit(self.split.train, self.config)

    @cached_property
    def validation(self) -> Score:
        """The score of `head` on the validation split."""
        return self.score(self.head)

    @cached_property
    def cross_validation(self) -> Score:
        """The score of all images, each by a head that was fitted without it."""
        return cross_validate(
            lambda indices: self.fit(indices, TrainingConfig(seed=self.config.seed)),
            self.descriptors,
            self.labels,
            self.split.groups,
        )

    def fit(self, indices: Tensor, config: TrainingConfig) -> nn.Linear:
        """Return the head of the images at `indices`, which is identical on every rank."""
        labels, device = self.labels[indices], self.descriptors.device
        if self.uses_discriminant:
            statistics = TaskStatistics.from_images(self.descriptors[indices], labels)
            head = statistics.build_head(self.class_count, self.embedding_dim).to(device)
            broadcast_tensors(head.parameters())
            return head
        with fork_seeded_rng(config.seed, device):
            embeddings = self.descriptors[indices, : self.embedding_dim]
            return fit_head(embeddings, labels.to(device), self.class_count, config)

    def score(self, head: nn.Module) -> Score:
        """Return the score of `head` on the validation split."""
        indices = self.split.val
        return Score(compute_logits(head, self.descriptors[indices]).cpu(), self.labels[indices])
