"""Affine registration of thumbnails, to compare an image with a cropped or rotated copy."""

import math
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

MIN_COARSE_CORRELATION = 0.6
# Registration also starts from these rotations, and from crops at nine positions.
ROTATION_ANGLE, CROP_SCALE = math.radians(15), 0.8


def correlate_registered(first: Tensor, second: Tensor) -> Tensor:
    """Correlate the detail of grayscale (pair_count, 1, size, size) images after registration.

    Pairs that differ at a coarse scale, under every initial warp, get 0 without being registered.
    """
    warps, points = _make_initial_warps(), _make_center_points(first.shape[-1] // 4)
    grid = (points.flatten(0, 1) @ warps.mT)[None]
    target = _standardize_images(F.avg_pool2d(first, 4)[..., 1:-1, 1:-1])
    # Every pair has the same grid, so the pairs are sampled as the channels of one image.
    source = F.avg_pool2d(second, 4, stride=1).transpose(0, 1)
    grid *= first.shape[-1] / source.shape[-1]
    samples = F.grid_sample(source, grid, padding_mode="border", align_corners=False)[0]
    candidates = _standardize_images(samples.flatten(0, 1)).view_as(samples)
    coarse_correlations, best = (candidates * target[:, None]).sum(dim=2).max(dim=1)
    (selected,) = (coarse_correlations >= MIN_COARSE_CORRELATION).nonzero().T
    correlations = torch.zeros(len(first))
    if len(selected):
        template, image, warp = first[selected], second[selected], warps[best[selected]]
        # The crop has to be the template, since all of it lies inside the other image.
        is_swapped = warp[..., :2].det().abs() > 1.1
        template[is_swapped], image[is_swapped] = image[is_swapped], template[is_swapped]
        inverse = warp[is_swapped, :, :2].inverse()
        warp[is_swapped] = torch.cat([inverse, -inverse @ warp[is_swapped, :, 2:]], dim=2)
        correlations[selected] = _register_affine(template, image, warp)
    return correlations


def _make_initial_warps() -> Tensor:
    """Return (warp_count, 2, 3) affine warps: orientations, crops of either image, rotations."""
    warps = []
    for x, y in product((1.0, -1.0), repeat=2):
        warps += [[[x, 0, 0], [0, y, 0]], [[0, x, 0], [y, 0, 0]]]
    for scale, flip in product((CROP_SCALE, 1, 1 / CROP_SCALE), (1, -1)):
        shift = abs(1 - scale) or 1 - CROP_SCALE
        for x, y in product((-shift, 0, shift), repeat=2):
            warps.append([[flip * scale, 0, x], [0, scale, y]])
    for angle, flip in product((-ROTATION_ANGLE, ROTATION_ANGLE), (1, -1)):
        cos, sin = math.cos(angle), math.sin(angle)
        warps.append([[flip * cos, -flip * sin, 0], [sin, cos, 0]])
    return torch.tensor(warps)


def _register_affine(template: Tensor, image: Tensor, warp: Tensor) -> Tensor:
    """Refine `warp` by coarse-to-fine Lucas-Kanade steps, and return the final correlation."""
    for stride, step_count in ((2, 6), (1, 3)):
        target, source = (_extract_detail(F.avg_pool2d(x, stride)) for x in (template, image))
        size = target.shape[-1]
        # Augmentation pads or crops the border, so only the center is compared.
        center = (..., slice(size // 8, -size // 8), slice(size // 8, -size // 8))
        points = _make_center_points(size)
        norm = target[center].flatten(1).norm(dim=1).clamp_min(1e-6)[:, None, None, None]
        gradients = torch.gradient(target / norm, spacing=2 / size, dim=(3, 2))
        jacobian = torch.cat([g[center][:, 0, ..., None] * points for g in gradients], dim=3)
        jacobian, target = jacobian.flatten(1, 2), _standardize_images(target[center])
        solver = torch.linalg.solve(jacobian.mT @ jacobian + 1e-2 * torch.eye(6), jacobian.mT)
        for _ in range(step_count + 1):
            grid = (points.flatten(0, 1) @ warp.mT)[:, None]
            warped = _standardize_images(F.grid_sample(source, grid, align_corners=False))
            step = 1.5 * (solver @ (target - warped)[..., None]).view(-1, 2, 3)
            warp = warp + warp[..., :2] @ step
    return (target * warped).sum(dim=1)


def _make_center_points(size: int) -> Tensor:
    """Return the homogeneous coordinates of the pixels in the central three quarters."""
    axis = ((2 * torch.arange(size) + 1) / size - 1)[size // 8 : -size // 8]
    x, y = torch.meshgrid(axis, axis, indexing="xy")
    return torch.stack([x, y, torch.ones_like(x)], dim=2)


def _extract_detail(images: Tensor) -> Tensor:
    """Apply a high-pass filter, and compress strong edges so that no single outline decides."""
    detail = images - F.avg_pool2d(images, 5, 1, 2, count_include_pad=False)
    return (detail / detail.abs().mean(dim=(2, 3), keepdim=True).clamp_min(1.0)).tanh()


def _standardize_images(images: Tensor) -> Tensor:
    rows = images.flatten(1)
    return F.normalize(rows - rows.mean(dim=1, keepdim=True), eps=1e-3)
