"""Cropping, augmenting and normalizing batches of decoded images."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from everlearn.data.decoding import crop_center
from everlearn.data.preprocessing import Normalization

MAX_CROP_ASPECT_RATIO = 4 / 3
DRAWS_PER_IMAGE = 5
MAX_WARP = 0.2  # Below 0.25, so that the warp is monotonic.


def crop_centers(pixels: Iterable[Tensor], size: int) -> Tensor:
    """Return the center crops of `pixels` as uint8 of shape (image_count, size, size, 3)."""
    return torch.stack([crop_center(image, size) for image in pixels])


def crop_randomly(
    pixels: Sequence[Tensor],
    draws: Tensor,
    size: int,
    min_area: float,
    flip: bool,
    device: torch.device,
) -> Tensor:
    """Return random resized crops of `pixels` as uint8 of shape (image_count, size, size, 3).

    `draws` holds uniform samples in [0, 1) of shape (DRAWS_PER_IMAGE, image_count). A crop covers
    at least the fraction `min_area` of its image, and `flip` enables random horizontal flips.
    Resizing runs on `device`.
    """
    area_draws, aspect_draws, top_draws, left_draws, flip_draws = draws
    image_sizes = torch.tensor([image.shape[:2] for image in pixels])
    crop_side = (image_sizes.prod(dim=1) * (min_area + (1 - min_area) * area_draws)).sqrt()
    stretch = math.sqrt(MAX_CROP_ASPECT_RATIO) ** (2 * aspect_draws - 1)
    crop_sizes = torch.stack([crop_side / stretch, crop_side * stretch], dim=1)
    # Shrink a crop that doesn't fit, rather than distort it further.
    crop_sizes = (
        (crop_sizes * (image_sizes / crop_sizes).amin(1, keepdim=True).clamp_max(1))
        .long()
        .clamp_min(1)
    )
    offsets = ((image_sizes - crop_sizes + 1) * torch.stack([top_draws, left_draws], dim=1)).long()

    crops = [
        image[top : top + height, left : left + width]
        for image, (top, left), (height, width) in zip(
            pixels, offsets.tolist(), crop_sizes.tolist(), strict=True
        )
    ]
    flip_flags = [flip and draw < 0.5 for draw in flip_draws.tolist()]
    if device.type == "cpu":  # Only the CPU resizes uint8, several times faster than float32.
        return _resize_crops(crops, size, flip_flags)
    return (
        _resize_crops(to_device_as_floats(crops, device), size, flip_flags).round_().to(torch.uint8)
    )


def warp_randomly(frames: Tensor, draws: Tensor, flip: bool) -> Tensor:
    """Stretch parts of each frame and compress others, so that no pixel leaves the image.

    `frames` and the result are uint8 (image_count, size, size, 3), and `draws` is as for
    `crop_randomly`. Each axis maps u in [-1, 1] to u + (1 - u²)(shift + zoom · u).
    """
    draws = to_device(draws, frames.device)
    shift, zoom = (MAX_WARP * (2 * draws[:4] - 1)).view(2, 2, -1, 1)
    u = torch.linspace(-1, 1, frames.shape[1], device=frames.device)
    x, y = u + (1 - u.square()) * (shift + zoom * u)
    if flip:
        x = x.where(draws[4, :, None] >= 0.5, -x)
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=3)
    warped = F.grid_sample(frames.permute(0, 3, 1, 2).float(), grid, align_corners=True)
    return (
        warped.round_().permute(0, 2, 3, 1).to(torch.uint8, memory_format=torch.contiguous_format)
    )


def _resize_crops(crops: Sequence[Tensor], size: int, flip_flags: Sequence[bool]) -> Tensor:
    resized = []
    for crop, is_flipped in zip(crops, flip_flags, strict=True):
        channels_first = crop[None].contiguous().permute(0, 3, 1, 2)
        square = F.interpolate(channels_first, size, mode="bilinear", antialias=True).permute(
            0, 2, 3, 1
        )
        resized.append(square.flip(2) if is_flipped else square)
    return torch.cat(resized)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. A copy to CUDA uses pinned memory, and is non-blocking."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_device_as_floats(crops: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Return `crops` of any shapes as float32 on `device`, copied in one transfer."""
    flat = to_device(torch.cat([crop.flatten() for crop in crops]), device).float()
    parts = flat.split([crop.numel() for crop in crops])
    return [part.view(crop.shape) for part, crop in zip(parts, crops, strict=True)]


def normalize_batch(batch: Tensor, normalization: Normalization, device: torch.device) -> Tensor:
    """Apply `normalization` to a uint8 `batch` of shape (image_count, size, size, 3).

    The result is channels-last float32 of shape (image_count, 3, size, size), on `device`.
    """
    # Whole rows broadcast far faster than runs of three values.
    rows = to_device(batch, device).flatten(2).float()
    statistics = 255 * torch.tensor([normalization.mean, normalization.std])
    mean, std = to_device(statistics, device).tile(batch.shape[2])
    return rows.sub_(mean).div_(std).view(batch.shape).permute(0, 3, 1, 2)


def compute_normalization(pixels: Iterable[Tensor]) -> Normalization:
    """Return the per-channel mean and standard deviation of `pixels`, weighting images equally."""
    color_values = (image.reshape(-1, 3) / 255 for image in pixels)
    moments = torch.stack(
        [torch.stack([c.mean(dim=0), c.square().mean(dim=0)]) for c in color_values]
    )
    mean, mean_square = moments.mean(dim=0)
    std = (mean_square - mean.square()).clamp_min(1e-4).sqrt()
    return Normalization.model_validate({"mean": mean.tolist(), "std": std.tolist()})
