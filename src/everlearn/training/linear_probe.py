"""Fitting a new head on embeddings that the backbone computed once."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from everlearn.config import TrainingConfig
from everlearn.inference.class_statistics import compute_whitener
from everlearn.inference.discriminant import compute_class_means
from everlearn.utils.distributed import broadcast_tensors

SHRINKAGE = 0.5
RIDGE = 0.2  # For whitened embeddings of mean squared norm 1.
MARGIN = 4.0
MAX_LBFGS_ITERATIONS = 100
LOGIT_CHUNK_SIZE = 2**24

PAPER_EPOCHS = 70
PAPER_LEARNING_RATE = 1e-3
PAPER_GAIN = 0.25


def fit_head(
    embeddings: Tensor, labels: Tensor, class_count: int, config: TrainingConfig
) -> nn.Linear:
    """Fit a linear head by `config.warm_up`. The result is identical on every rank."""
    head = nn.Linear(embeddings.shape[1], class_count, device=embeddings.device)
    nn.init.zeros_(head.bias)
    if config.warm_up == "lbfgs":
        _fit_with_lbfgs(head, embeddings, labels)
    else:
        _fit_with_sgd(head, embeddings, labels, config)
    head.zero_grad()
    broadcast_tensors(head.parameters())
    return head.requires_grad_(False)


def _fit_with_lbfgs(head: nn.Linear, embeddings: Tensor, labels: Tensor) -> None:
    """Fit class-balanced ridge logistic regression on whitened embeddings.

    Whitening and scaling let one ridge suit every backbone. Equal class weights don't balance
    separable data, so each class must also win by a margin of MARGIN / sqrt(image_count).
    """
    means, counts = compute_class_means(embeddings, labels, head.out_features)
    center, residuals = means[counts > 0].mean(dim=0), embeddings - means[labels]
    whitener = compute_whitener((residuals.T @ residuals).cpu(), SHRINKAGE).to(center.device)
    inputs = (embeddings - center) @ whitener
    scale = inputs.square().sum(dim=1).mean().sqrt().clamp_min(1e-12)
    inputs /= scale
    margins = MARGIN * counts.clamp_min(1).rsqrt()
    class_weights = 1 / (counts.clamp_min(1) * counts.count_nonzero())
    row_count = LOGIT_CHUNK_SIZE // head.out_features
    nn.init.zeros_(head.weight)
    optimizer = torch.optim.LBFGS(
        head.parameters(),
        max_iter=MAX_LBFGS_ITERATIONS,
        history_size=10,
        line_search_fn="strong_wolfe",
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        total = _backpropagate(RIDGE / 2 * head.weight.square().sum() / len(labels))
        for x, y in zip(inputs.split(row_count), labels.split(row_count), strict=True):
            loss = F.cross_entropy(head(x) - margins, y, class_weights, reduction="sum")
            total += _backpropagate(loss)
        return total

    optimizer.step(compute_loss)
    with torch.no_grad():
        head.weight.copy_(head.weight @ whitener.T / scale)
        head.bias.sub_(head.weight @ center)


def _backpropagate(loss: Tensor) -> Tensor:
    loss.backward()
    return loss.detach()


def _fit_with_sgd(
    head: nn.Linear, embeddings: Tensor, labels: Tensor, config: TrainingConfig
) -> None:
    """Follow section 5.4 of the AFA paper."""
    nn.init.xavier_uniform_(head.weight, gain=PAPER_GAIN)
    optimizer = torch.optim.SGD(
        head.parameters(), PAPER_LEARNING_RATE, 0.9, weight_decay=config.weight_decay
    )
    for _ in range(PAPER_EPOCHS):
        for batch in torch.randperm(len(labels)).split(config.batch_size):
            optimizer.zero_grad()
            F.cross_entropy(head(embeddings[batch]), labels[batch]).backward()
            optimizer.step()
