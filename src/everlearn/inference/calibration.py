"""Temperature scaling, and the expected calibration error."""

import torch
from torch import Tensor
from torch.nn import functional as F

BIN_COUNT = 10
SEARCH_STD_COUNT, SEARCH_STEP_COUNT = 5, 201
MAX_LOGIT_COUNT = 2**21


def fit_temperature(
    logits: Tensor,
    labels: Tensor,
    prior_median: float = 1.0,
    prior_log_std: float = 0.5,
    noise: float = 0.0,
) -> float:
    """Return the maximum a posteriori divisor of held-out `logits`, under a log-normal prior.

    Without the prior, a few correct predictions would drive every probability to 1. `noise` is the
    fraction of `labels` that is taken to be random.
    """
    stride = 1 + logits.numel() // MAX_LOGIT_COUNT
    logits, labels = logits[::stride].detach().cpu(), labels[::stride].cpu()
    z_scores = torch.linspace(-SEARCH_STD_COUNT, SEARCH_STD_COUNT, SEARCH_STEP_COUNT)
    temperatures = prior_median * (prior_log_std * z_scores).exp()
    # Floats, since a small tensor kept from each step would pin that step's large ones in the heap.
    losses = [_sum_losses(logits / t, labels, noise) for t in temperatures]
    return temperatures[(torch.tensor(losses) + z_scores.square() / 2).argmin()].item()


def _sum_losses(logits: Tensor, labels: Tensor, noise: float) -> float:
    losses = F.cross_entropy(logits, labels, reduction="none")
    if noise:
        losses = -((1 - noise) * (-losses).exp() + noise / logits.shape[1]).log()
    return losses.sum().item()


def compute_calibration_error(confidence: Tensor, is_correct: Tensor) -> float:
    """Return the mean gap between `confidence` and accuracy, over bins of equal width."""
    bins = (confidence * BIN_COUNT).long().clamp(0, BIN_COUNT - 1)
    gaps = torch.zeros(BIN_COUNT).index_add_(0, bins, confidence - is_correct.float())
    return gaps.abs().sum().item() / len(confidence)
