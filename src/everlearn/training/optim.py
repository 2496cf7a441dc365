"""The default learning rate and its schedules."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from everlearn.config import TrainingConfig

SGD_LEARNING_RATE = 3e-3
# Adam's steps ignore the weights' scale, which differs tenfold between backbones of one shape.
ADAM_LEARNING_RATE_PER_WEIGHT_RMS = 0.005

WARMUP_FRACTION = 0.1
PLATEAU_EPOCHS = 5
MAX_REDUCED_RATE_EPOCHS = 20


def get_peak_learning_rate(config: TrainingConfig, weights: Iterable[Tensor]) -> float:
    """Return `config.rate` or, if it is None, the default for the optimizer and `weights`."""
    if config.rate is not None:
        return config.rate
    if config.optimizer == "sgd":
        return SGD_LEARNING_RATE
    rms = torch.stack([weight.square().mean().sqrt() for weight in weights if weight.ndim > 1])
    return float(f"{ADAM_LEARNING_RATE_PER_WEIGHT_RMS * rms.median().item():.2g}")


def make_scheduler(
    config: TrainingConfig, optimizer: Optimizer, steps_per_epoch: int
) -> LRScheduler:
    """Create the scheduler that `config.schedule` names.

    Args:
        config: The training configuration.
        optimizer: Its current learning rates are the peak rates.
        steps_per_epoch: The number of optimizer steps in one epoch.

    Returns:
        Linear warm-up and cosine decay, to step after each batch, or the paper's tenfold
        reduction on a plateau (section 5.4), to step after each epoch.
    """
    if config.schedule == "plateau":
        return ReduceLROnPlateau(optimizer, patience=PLATEAU_EPOCHS - 1, threshold=0, eps=0)
    warmup_steps = math.ceil(WARMUP_FRACTION * (config.epoch_count * steps_per_epoch))
    decay_steps = config.epoch_count * steps_per_epoch - warmup_steps

    def get_factor(step: int) -> float:
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        return (1 + math.cos(math.pi * (step - warmup_steps + 1) / (decay_steps + 1))) / 2

    return LambdaLR(optimizer, get_factor)


def count_reduced_rate_epochs(config: TrainingConfig) -> int:
    """Return the number of epochs after the plateau schedule's reduction, or 0 for cosine."""
    return min(MAX_REDUCED_RATE_EPOCHS, config.epoch_count) if config.schedule == "plateau" else 0
