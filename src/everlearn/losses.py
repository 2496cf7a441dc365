"""Losses as pure functions of tensors. Each can be used alone."""

import torch
from torch import Tensor
from torch.nn import functional as F

BANDWIDTH_FACTORS = (0.25, 0.5, 1.0, 2.0, 4.0)
MIN_BANDWIDTH = 1e-8


def attention_map(grid: Tensor) -> Tensor:
    """Return Eq. 8 of the AFA paper for a (batch, channels, height, width) `grid`, flattened.

    Each map is scaled to norm 1, since raw sums saturate the discriminator.
    """
    return F.normalize(grid.float().square().sum(dim=1).flatten(1), dim=1)


def discriminator_loss(teacher_scores: Tensor, student_scores: Tensor) -> Tensor:
    """Return Eq. 10 on the discriminator's logits: the teacher is labeled 1 and the student 0."""
    return F.softplus(-teacher_scores).mean() + F.softplus(student_scores).mean()


def generator_loss(student_scores: Tensor) -> Tensor:
    """Return Eq. 11 on the discriminator's logits, which is low where it predicts the teacher."""
    return F.softplus(-student_scores).mean()


def distillation(logits: Tensor, teacher_logits: Tensor, temperature: float = 2.0) -> Tensor:
    """Return the batch mean of KL(softmax(z*/T) ‖ softmax(z/T)) for one head, with no T² factor."""
    student = F.log_softmax(logits / temperature, dim=1)
    teacher = F.log_softmax(teacher_logits / temperature, dim=1)
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def squared_distance(values: Tensor, teacher_values: Tensor) -> Tensor:
    """Return ‖v − v*‖² over the mean of ‖v*‖², so that one weight suits any activation scale."""
    values, teacher_values = values.float(), teacher_values.float()
    return F.mse_loss(values, teacher_values) / teacher_values.square().mean().clamp_min(1e-12)


def mmd(x: Tensor, y: Tensor) -> Tensor:
    """Return the maximum mean discrepancy of Eq. 13 between the rows of `x` and of `y`.

    This is the biased estimate. Student and teacher see the same images, and on such paired
    samples the unbiased one is negative where it should be zero.
    """
    pooled = torch.cat([x, y]).float()
    pooled = pooled - pooled.detach().mean(dim=0)  # Avoids cancellation in the Gram matrix.
    gram = pooled @ pooled.T
    squared_norms = gram.diagonal()
    distances = (squared_norms[:, None] + squared_norms - 2 * gram).clamp_min(0)

    pair_count = len(pooled) * (len(pooled) - 1)
    bandwidth = (distances.detach().sum() / pair_count).clamp_min(MIN_BANDWIDTH)
    kernel = torch.stack(
        [torch.exp(-distances / (bandwidth * factor)) for factor in BANDWIDTH_FACTORS]
    ).sum(0)

    n = len(x)
    return kernel[:n, :n].mean() + kernel[n:, n:].mean() - 2 * kernel[:n, n:].mean()
