"""Encoder-Based Lifelong Learning (Rannen, Aljundi, Blaschko and Tuytelaars, 2017)."""

import itertools
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from everlearn.data.loader import Batches
from everlearn.errors import TrainingError
from everlearn.methods.base import Count, Lesson, Needs, State, Step, Weight
from everlearn.methods.lwf import LwF
from everlearn.network.multi_head import compute_logits

RECONSTRUCTION_WEIGHT = 0.1
MAX_ENCODER_IMAGES = 5000
# The sigmoid's slope is at most 0.25. Near 0 the codes pass no gradient, and EBLL would be LwF.
MIN_MEAN_SLOPE = 0.01


@dataclass
class EBLL(LwF):
    """LwF, with a penalty on changes to the codes of each old task's autoencoder."""

    name = "ebll"
    needs = Needs.IMAGES_ONCE

    code_weight: Weight = 3.0  # α
    code_size: Count | None = None  # 100, or 300 for a task of ImageNet's size, unless given.
    encoder_epochs: Count = 10

    def prepare(self, lesson: Lesson, state: State) -> None:
        """Load each protected task's encoder from `state`."""
        super().prepare(lesson, state)
        self.encoders = [
            (state[f"{head}.weight"], state[f"{head}.bias"]) for head in lesson.old_heads
        ]
        # Distillation needs no images, so it also protects a task without a sample.
        self.old_heads = list(range(len(lesson.teacher.heads)))

    def losses(self, step: Step) -> dict[str, Tensor]:
        """Return LwF's distillation term and the drift of each encoder's codes."""
        terms = super().losses(step)
        if self.encoders and (weight := self.strength * self.code_weight):
            features = (
                torch.stack([step.student.features, step.teacher.features]).flatten(2).float()
            )
            drifts = [
                F.mse_loss(*F.linear(features, *encoder).sigmoid()) for encoder in self.encoders
            ]
            terms["codes"] = weight * torch.stack(drifts).sum()
        return terms

    def consolidate(self, lesson: Lesson, task: Batches, state: State) -> State:
        """Train an autoencoder on the features of `task`, and add its encoder to `state`."""
        backbone, head = lesson.network.backbone, lesson.network.heads[task.head]
        # Whole feature maps are large, and stay in memory.
        image_count = min(len(task), MAX_ENCODER_IMAGES)
        subset = replace(task, images=task.images.select(torch.randperm(len(task))[:image_count]))
        outputs = [backbone.forward_pooled(images) for images, _ in subset.plain("Encoding")]
        features, pooled = map(torch.cat, zip(*outputs, strict=True))
        del outputs
        labels = subset.labels
        code_size = self.code_size or (300 if head.get_parameter("bias").numel() >= 1000 else 100)
        autoencoder = Autoencoder(features, code_size)
        optimizer = torch.optim.Adadelta(autoencoder.parameters())

        epochs = (torch.randperm(image_count) for _ in range(self.encoder_epochs))
        for batch in itertools.chain.from_iterable(
            e.split(lesson.config.batch_size) for e in epochs
        ):
            reconstruction, reconstruction_error = autoencoder(features[batch])
            descriptors = torch.cat([backbone.forward_embedding(reconstruction), pooled[batch]], 1)
            task_loss = F.cross_entropy(compute_logits(head, descriptors), labels[batch])
            optimizer.zero_grad()
            (task_loss + RECONSTRUCTION_WEIGHT * reconstruction_error).backward()
            optimizer.step()

        weight, bias = autoencoder.get_encoder_parameters()
        codes = F.linear(features[:256].flatten(1).float(), weight, bias).sigmoid()
        if not (codes * (1 - codes)).mean() > MIN_MEAN_SLOPE:
            raise TrainingError(
                "EBLL's encoder saturated and would protect nothing. Lower encoder_epochs."
            )
        return {**state, f"{task.head}.weight": weight, f"{task.head}.bias": bias}


class Autoencoder(nn.Module):
    """Computes code = sigmoid(W1·f + b1) and r = W2·code + b2, on standardized features."""

    def __init__(self, features: Tensor, code_size: int) -> None:
        super().__init__()
        std, self.mean = torch.std_mean(features.flatten(1).float(), dim=0, correction=0)
        # A unit that is constant on this task may vary on the next, and must not be amplified.
        self.std = std.clamp_min(0.5 * std.mean().clamp_min(1e-6))
        self.encoder = nn.Linear(len(std), code_size, device=std.device)
        self.decoder = nn.Linear(code_size, len(std), device=std.device)
        # AdaDelta moves every weight by about the same amount. Over thousands of inputs that
        # saturates the sigmoid within a few steps, unless the weights are held at unit scale.
        nn.init.normal_(self.encoder.weight)
        self.gain = len(std) ** -0.5

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the reconstructed `features`, and their standardized mean squared error."""
        standardized = (features.flatten(1) - self.mean) / self.std
        reconstruction = self.decoder(self.encoder(self.gain * standardized).sigmoid())
        return (reconstruction * self.std + self.mean).view(features.shape), F.mse_loss(
            reconstruction, standardized
        )

    @torch.no_grad()
    def get_encoder_parameters(self) -> tuple[Tensor, Tensor]:
        """Return W1 and b1 with the standardization folded in."""
        weight = self.encoder.weight * self.gain / self.std
        return weight, self.encoder.bias - weight @ self.mean
