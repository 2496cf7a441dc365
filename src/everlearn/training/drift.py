"""How far training moved the old tasks, estimated with no old image."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from everlearn.methods.proxy_images import scramble_images
from everlearn.model_state import ModelState
from everlearn.network.multi_head import compute_logits
from everlearn.results import Level
from everlearn.training.trainer import TaskTrainer, TrainingResult
from everlearn.utils.device import fork_seeded_rng

PROXY_IMAGE_COUNT = 32
MAX_DRIFT_IMAGES = 1024
DRIFT_RIDGE = 5.0
# The upper end of each level. docs/results.md has the forgetting measured at each.
LOGIT_CHANGE_LEVELS: dict[Level, float] = {
    "none": 0.0,
    "little": 0.25,
    "some": 0.6,
    "much": math.inf,
}


def get_logit_change_level(logit_change: float) -> Level:
    """Return the level that `add` reports for a relative change of an old head's logits."""
    return next(
        (level for level, limit in LOGIT_CHANGE_LEVELS.items() if logit_change <= limit), "much"
    )


def compute_logit_change(before: Tensor, after: Tensor) -> float:
    """Return the relative change of logits, without the per-image shift that softmax ignores."""
    before, after = (logits - logits.mean(dim=1, keepdim=True) for logits in (before, after))
    return ((after - before).norm() / before.norm().clamp_min(1e-12)).item()


def compensate_drift(means: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """Move `means` by a ridge regression from descriptors `before` to `after` training."""
    before, after = before[:, : means.shape[1]], after[:, : means.shape[1]]
    gram = before @ before.T
    gram.diagonal().add_(DRIFT_RIDGE * gram.trace() / before.shape[1] + 1e-12)
    return means + torch.linalg.solve(gram, before @ means.T).T @ (after - before)


def measure_drift(trainer: TaskTrainer, result: TrainingResult) -> tuple[ModelState, list[float]]:
    """Return the old state with its means under the new backbone, and each head's logit change.

    Logits are compared on scrambled images. The task's own would mislead: some methods hold the
    old predictions on just those, and others make all their changes there.
    """
    state, stage_count = trainer.state, trainer.extractor.stage_count
    with fork_seeded_rng(trainer.config.seed, result.network.device):
        batches = trainer.train_loader.make_sampler(trainer.config, PROXY_IMAGE_COUNT)
        proxies = scramble_images(next(batches)[0], PROXY_IMAGE_COUNT)
    features = state.network.backbone.forward_features(proxies, stop=stage_count)
    before, after = (
        each.compute_descriptors(features, stage_count) for each in (state.network, result.network)
    )
    logit_changes = [
        compute_logit_change(compute_logits(old_head, before), compute_logits(new_head, after))
        for old_head, new_head in zip(state.network.heads, result.network.heads[:-1], strict=True)
    ]
    stride = math.ceil(len(result.descriptors) / MAX_DRIFT_IMAGES)
    before = torch.cat([trainer.descriptors[::stride], before]).cpu()
    after = torch.cat([result.descriptors[::stride], after]).cpu()
    statistics = replace(
        state.statistics, means=compensate_drift(state.statistics.means, before, after)
    )
    by_task = {
        head_index: replace(each, means=compensate_drift(each.means, before, after))
        for head_index, each in state.task_statistics.items()
    }
    return state.with_statistics(statistics, by_task), logit_changes
