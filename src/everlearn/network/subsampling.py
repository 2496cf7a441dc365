"""Random subsets of a stage's positions, which augment cached features and shorten a step."""

import math

import torch
from torch import Tensor

from everlearn.network.backbone import Backbone

CROP_SIDE_FRACTION = 0.75
MIN_GRID_SIDE = 4


@torch.no_grad()
def accepts_subsets(backbone: Backbone, stage_index: int) -> bool:
    """Return whether the stages from `stage_index` on run on the output of `select_positions`."""
    shape = backbone.stage_input_shapes[stage_index]
    if len(shape) == 3:
        return backbone.class_token_block is not None
    if stage_index == 0 or len(shape) != 4 or not shape[2] == shape[3] >= MIN_GRID_SIDE:
        return False
    grid = next(backbone.parameters()).new_zeros(shape)
    try:
        crop = _crop_grids(grid, torch.zeros(1, 2))
        return backbone(crop, stage_index, pooled=True).shape[1] == backbone.descriptor_dim
    except RuntimeError, AssertionError, ValueError:  # A layer depends on the resolution.
        return False


def draw_noise(features: Tensor, image_count: int, generator: torch.Generator | None) -> Tensor:
    """Return the random numbers with which `select_positions` samples `image_count` images."""
    value_count = features.shape[1] if features.ndim == 3 else 2
    return torch.rand(image_count, value_count, generator=generator)


def select_positions(
    backbone: Backbone, features: Tensor, noise: Tensor, token_fraction: float
) -> Tensor:
    """Return a random crop of each feature map, or `token_fraction` of each image's patch tokens.

    Prefix tokens are always kept. The rows of `noise` are from `draw_noise`.
    """
    if features.ndim == 4:
        return _crop_grids(features, noise)
    prefix_count = getattr(backbone.model, "num_prefix_tokens", 0)
    token_count = prefix_count + math.ceil(token_fraction * (features.shape[1] - prefix_count))
    scores = noise.index_fill(1, torch.arange(prefix_count), math.inf)
    indices = scores.topk(token_count).indices.sort().values
    return features.take_along_dim(indices.to(features.device, non_blocking=True)[..., None], dim=1)


def _crop_grids(grids: Tensor, noise: Tensor) -> Tensor:
    side = math.ceil(CROP_SIDE_FRACTION * grids.shape[2])
    offsets = (noise * (grids.shape[2] - side + 1)).long()
    positions = (offsets.T[..., None] + torch.arange(side)).to(grids.device, non_blocking=True)
    images = torch.arange(len(grids), device=grids.device)[:, None, None]
    rows, columns = positions[0, :, :, None], positions[1, :, None, :]
    return grids.permute(0, 2, 3, 1)[images, rows, columns].permute(0, 3, 1, 2)
