"""Adversarial Feature Alignment (Yao, Huang, Wu, Zhang and Sun, 2019): Eq. 16 and its ablations."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from everlearn.errors import SettingsError
from everlearn.losses import (
    attention_map,
    discriminator_loss,
    generator_loss,
    mmd,
    squared_distance,
)
from everlearn.methods.base import Count, Lesson, Positive, State, StateDict, Step, Weight
from everlearn.methods.lwf import LwF
from everlearn.methods.optimizers import get_optimizer_state, load_optimizer_state


class DiscriminatorTrainer:
    """A two-layer discriminator and its optimizer. New for each task, and not in the model."""

    def __init__(
        self, input_dim: int, hidden_dim: int, learning_rate: float, device: torch.device
    ) -> None:
        self.input_dim = input_dim
        layers = nn.Linear(input_dim, hidden_dim), nn.ReLU(), nn.Linear(hidden_dim, 1)
        self.discriminator = nn.Sequential(*layers).to(device)
        self.optimizer = torch.optim.Adam(
            self.discriminator.parameters(), learning_rate, fused=True
        )

    def train_step(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Take one step on Eq. 10, and return the accuracy before it."""
        self.discriminator.requires_grad_(True)
        teacher_scores, student_scores = self.discriminator(
            torch.stack([teacher, student]).detach()
        )
        discriminator_loss(teacher_scores, student_scores).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return torch.cat([teacher_scores > 0, student_scores <= 0]).float().mean()

    def compute_generator_loss(self, student: Tensor) -> Tensor:
        """Return Eq. 11, whose gradient reaches only `student`."""
        self.discriminator.requires_grad_(False)
        return generator_loss(self.discriminator(student))

    def state_dict(self) -> StateDict:
        """Return `input_dim`, the discriminator's weights and the optimizer's state."""
        state = get_optimizer_state(self.optimizer, self.discriminator)
        return state | {"input_dim": self.input_dim}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`."""
        load_optimizer_state(self.optimizer, self.discriminator, state)


@dataclass
class AFA(LwF):
    """LwF, with attention maps aligned by a discriminator and embeddings aligned by MMD."""

    name = "afa"

    logits: Literal["kd", "l2"] = "kd"
    logits_weight: Weight = 1.0  # λ1
    visual: Literal["adversarial", "l2"] = "adversarial"
    visual_weight: Weight | None = None  # λ2: 1 for two tasks and 0.1 for more, unless given.
    semantic: Literal["mmd", "l2", "adversarial"] = "mmd"
    semantic_weight: Weight = 1.0  # λ3
    discriminator_width: Count = 500
    discriminator_rate: Positive = 2e-4

    def prepare(self, lesson: Lesson, state: State) -> None:
        """Store the student network, and reset the discriminators."""
        super().prepare(lesson, state)
        self.network = lesson.network
        self.discriminators: dict[str, DiscriminatorTrainer] = {}

    def losses(self, step: Step) -> dict[str, Tensor]:
        """Return the logit, visual and semantic terms of Eq. 16 whose weights are not 0."""
        terms = super().losses(step) if self.logits_weight else {}
        visual_weight = self.visual_weight
        if visual_weight is None:
            visual_weight = 1.0 if len(self.old_heads) <= 1 else 0.1
        if weight := self.strength * visual_weight:
            terms["visual"] = weight * self.align_features(step)
        if weight := self.strength * self.semantic_weight:
            terms["semantic"] = weight * self.align_embeddings(step)
        return terms

    def state_dict(self) -> StateDict:
        """Return the checkpoint state, including each discriminator's."""
        discriminators = {
            name: discriminator.state_dict() for name, discriminator in self.discriminators.items()
        }
        return super().state_dict() | {"discriminators": discriminators}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`, creating the discriminators that it contains."""
        super().load_state_dict(state)
        for name, saved in state["discriminators"].items():
            self._get_discriminator(name, saved["input_dim"]).load_state_dict(saved)

    def compare_logits(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        """Return the weighted distillation or L2 loss on one old head's logits."""
        compare = squared_distance if self.logits == "l2" else super().compare_logits
        return self.logits_weight * compare(logits, teacher_logits)

    def align_features(self, step: Step) -> Tensor:
        """Return the visual feature alignment loss of section 4.1."""
        student = self.network.backbone.to_feature_grid(step.student.features)
        teacher = self.network.backbone.to_feature_grid(step.teacher.features)
        if self.visual == "l2":
            return squared_distance(student, teacher)
        if student[0, 0].numel() == 1 and not self.semantic_weight:
            raise SettingsError(
                "At this image size the attention map is a single value, so the discriminator "
                "would align nothing. Use a larger size, or a method with MMD."
            )
        return self.compute_adversarial_loss(
            "visual", attention_map(student), attention_map(teacher), step
        )

    def align_embeddings(self, step: Step) -> Tensor:
        """Return the semantic feature alignment loss of section 4.2."""
        student, teacher = self.embed_without_dropout(step), step.teacher.embedding
        if self.semantic == "adversarial":
            return self.compute_adversarial_loss("semantic", student, teacher, step)
        return (mmd if self.semantic == "mmd" else squared_distance)(student, teacher)

    def embed_without_dropout(self, step: Step) -> Tensor:
        """Return the student's embedding without dropout, which would inflate the distance."""
        with self.network.set_dropout(False) as was_active:
            if was_active:
                return self.network.backbone.forward_embedding(step.student.features)
        return step.student.embedding

    def compute_adversarial_loss(
        self, name: str, student: Tensor, teacher: Tensor, step: Step
    ) -> Tensor:
        """Update the discriminator `name`, then return the student's generator loss."""
        discriminator = self._get_discriminator(name, student.shape[1])
        step.metrics[f"{name}_discriminator_accuracy"] = discriminator.train_step(student, teacher)
        return discriminator.compute_generator_loss(student)

    def _get_discriminator(self, name: str, input_dim: int) -> DiscriminatorTrainer:
        if name not in self.discriminators:
            device = self.network.device
            self.discriminators[name] = DiscriminatorTrainer(
                input_dim, self.discriminator_width, self.discriminator_rate, device
            )
        return self.discriminators[name]


@dataclass
class AFAAdv(AFA):
    """AFA without MMD (section 5.8.1)."""

    name = "afa-adv"

    semantic_weight: Weight = 0.0


@dataclass
class AFAMmd(AFA):
    """AFA without the discriminator (section 5.8.1)."""

    name = "afa-mmd"

    visual_weight: Weight | None = 0.0
