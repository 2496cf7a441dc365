"""Proxies for the old tasks' images, synthesized from the current batch."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

ZOOM, STRETCH, SHIFT, ELASTIC_SCALE = 0.5, 0.4, 0.2, 0.25
ELASTIC_GRID_SIZE = 5


def scramble_images(images: Tensor, image_count: int) -> Tensor:
    """Return `image_count` blends of two warped `images`, with natural local statistics only."""
    sources = images[torch.randint(len(images), (2 * image_count,), device=images.device)]
    first, second = _shuffle_channels(_warp_images(sources)).chunk(2)
    # A blend on the unit circle keeps the contrast, and half of the time negates the second image.
    angle = math.pi / 2 * _sample_uniform(images, image_count, 1, 1, 1)
    blend = angle.cos() * first + angle.sin() * second
    return blend.contiguous(memory_format=torch.channels_last)


def _warp_images(images: Tensor) -> Tensor:
    """Apply a random affine and elastic transform to each image."""
    image_count = len(images)
    angle = math.pi * _sample_uniform(images, image_count)
    rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(
        image_count, 2, 2
    )
    scale = (
        ZOOM * _sample_uniform(images, image_count, 1, 1)
        + STRETCH * _sample_uniform(images, image_count, 2, 1)
    ).exp()
    affine = torch.cat(
        [rotation * scale, SHIFT * _sample_uniform(images, image_count, 2, 1)], dim=2
    )
    grid = F.affine_grid(affine, list(images.shape), align_corners=False)

    displacements = torch.randn(
        image_count, 2, ELASTIC_GRID_SIZE, ELASTIC_GRID_SIZE, device=images.device
    )
    displacements *= ELASTIC_SCALE * _sample_uniform(images, image_count, 1, 1, 1)
    grid += F.interpolate(displacements, images.shape[2:], mode="bicubic").permute(0, 2, 3, 1)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def _shuffle_channels(images: Tensor) -> Tensor:
    orders = _sample_uniform(images, *images.shape[:2]).argsort(dim=1)
    return images[torch.arange(len(images), device=images.device)[:, None], orders]


def _sample_uniform(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape).uniform_(-1, 1)
