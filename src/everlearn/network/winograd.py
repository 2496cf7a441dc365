"""Winograd's minimal filtering for 3 x 3 convolutions in float32 on the CPU.

An output tile of size m is Aᵀ[(G·w) ⊙ (Bᵀ·x)] along each axis (Lavin and Gray, 2016). For m = 4
that takes a quarter of the multiplications of torch's direct convolution.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

TILE_SIZES = (3, 4)
INTERPOLATION_POINTS = (0, 1, -1, 2, -0.5)  # Near 1 in magnitude, which limits rounding errors.
PLAIN_ARGUMENTS = (1, 1), (1, 1), (1, 1), 1  # Stride, padding, dilation and groups.
# Below these sizes the transforms cost more than they save. The backward pass gains most.
MIN_TRAINING_CHANNELS, MIN_INFERENCE_CHANNELS = 128, 256
MIN_TRAINING_PIXELS, MIN_INFERENCE_PIXELS = 256, 512  # Over the whole batch.
# These bound memory: the tiles hold an input value about 2.25 times, and a weight 4 times.
MAX_INPUT_VALUES, MAX_CHANNELS = 2**23, 512


class WinogradMode(TorchFunctionMode):
    """Replaces `F.conv2d` with `convolve_tiles` where that is faster."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv2d and args[3:] == PLAIN_ARGUMENTS and _should_use_tiles(*args[:2]):
            return convolve_tiles(*args[:3])
        return func(*args, **kwargs or {})


def has_eligible_convolution(model: nn.Module) -> bool:
    """Return whether `WinogradMode` may replace any convolution of `model`."""
    return any(_is_eligible_kernel(weight, MIN_TRAINING_CHANNELS) for weight in model.parameters())


def _is_eligible_kernel(weight: Tensor, min_channels: int) -> bool:
    return weight.shape[2:] == (3, 3) and all(
        min_channels <= count <= MAX_CHANNELS for count in weight.shape[:2]
    )


def _should_use_tiles(x: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or not x.is_cpu:
        return False
    min_channels, min_pixels = MIN_INFERENCE_CHANNELS, MIN_INFERENCE_PIXELS
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        min_channels, min_pixels = MIN_TRAINING_CHANNELS, MIN_TRAINING_PIXELS
    return (
        _is_eligible_kernel(weight, min_channels)
        and x.dtype == torch.float32
        and x.ndim == 4
        and len(x) > 1  # vmap passes one image at a time.
        and min(x.shape[2:]) >= min(TILE_SIZES)
        and min_pixels * x.shape[1] <= x.numel() <= MAX_INPUT_VALUES
        # Gradient checkpointing recomputes outside this mode, and must save the same tensors.
        and not torch._C._autograd._top_saved_tensors_default_hooks(True)
    )


def convolve_tiles(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.conv2d(x, weight, bias, padding=1)` for a 3 x 3 `weight`, channels-last."""
    image_count, channel_count, height, width = x.shape
    tile_size = min(
        TILE_SIZES, key=lambda m: (m + 2) ** 2 * math.ceil(height / m) * math.ceil(width / m)
    )
    with x.device:
        input_transform, weight_transform, output_transform = _build_transforms(tile_size)
        input_indices, output_indices = _build_tile_indices(image_count, height, width, tile_size)
    point_count = len(input_transform)

    rows = F.pad(x.permute(0, 2, 3, 1).flatten(0, 2), (0, 0, 0, 1))  # The last row is the padding.
    tiles = input_transform @ rows.index_select(0, input_indices).view(point_count, -1)
    kernels = weight_transform.expand(len(weight), -1, -1) @ weight.flatten(2).mT
    products = _TransposedProduct.apply(
        tiles.view(point_count, -1, channel_count), kernels.transpose(0, 1)
    )
    output_rows = (output_transform @ products.flatten(1)).view(-1, len(weight))
    output = output_rows.index_select(0, output_indices).view(image_count, height, width, -1)
    return (output if bias is None else output + bias).permute(0, 3, 1, 2)


def _build_transforms(tile_size: int) -> list[Tensor]:
    """Return Bᵀ, G and Aᵀ, each as its Kronecker square, which acts on a flattened tile."""
    points = torch.tensor(INTERPOLATION_POINTS[: tile_size + 1], dtype=torch.float64)

    def build_vandermonde(term_count: int) -> Tensor:
        at_infinity = torch.eye(term_count, dtype=torch.float64)[-1:]
        return torch.cat([points[:, None] ** torch.arange(term_count), at_infinity])

    matrices = [
        build_vandermonde(tile_size + 2).inverse().T.contiguous(),
        build_vandermonde(3),
        build_vandermonde(tile_size).T.contiguous(),
    ]
    return [torch.kron(matrix, matrix).float() for matrix in matrices]


def _build_tile_indices(
    image_count: int, height: int, width: int, tile_size: int
) -> tuple[Tensor, Tensor]:
    """Return the pixel index of each input tile's position, and the inverse for output tiles."""
    pixel_count = image_count * height * width
    padding = 1, 1 + -width % tile_size, 1, 1 + -height % tile_size
    pixels = F.pad(torch.arange(pixel_count).view(-1, height, width), padding, value=pixel_count)
    tiles = pixels.unfold(1, tile_size + 2, tile_size).unfold(2, tile_size + 2, tile_size)
    tiles = tiles.permute(3, 4, 0, 1, 2)
    # A tile's outputs are its inner pixels, and the padding's index sorts last.
    return tiles.flatten(), tiles[1:-1, 1:-1].flatten().argsort()[:pixel_count]


class _TransposedProduct(torch.autograd.Function):
    """`a @ b.mT`. Autograd's own gradient for `b` is transposed, and reordering it is slow."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        return a @ b.mT

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (a, b), (gradient,) = ctx.saved_tensors, gradients
        needs_a, needs_b = ctx.needs_input_grad
        return gradient @ b if needs_a else None, gradient.mT @ a if needs_b else None
