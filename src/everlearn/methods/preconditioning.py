"""Gradient preconditioning by the second moments of each layer's input on the old tasks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from everlearn.methods.base import State
from everlearn.network.backbone import Backbone

Layer = nn.Conv2d | nn.Linear

# A wider input is split into blocks, since inverting a moment takes the cube of its width.
MAX_BLOCK_WIDTH = 2048
POSITIONS_PER_BATCH = 1024
TAP_IMAGE_COUNT = 2
MOMENTUM = 0.9
TAP_DAMPING = 1.0


@dataclass(frozen=True)
class InputMoments:
    """E[x xᵀ] of a layer's input, as two factors. Each is scaled to a mean eigenvalue of 1."""

    channels: Tensor
    """(groups, blocks, width, width), over the input channels."""
    taps: Tensor | None
    """Over the positions in a convolution's kernel, where it has several."""


def get_trained_layers(backbone: Backbone, frozen_stage_count: int) -> dict[str, Layer]:
    """Return the linear and convolution layers after the frozen stages, by name."""
    weights = backbone.get_trainable_weights(frozen_stage_count)
    return {
        name: layer
        for name, layer in backbone.named_modules()
        if isinstance(layer, Layer) and f"{name}.weight" in weights
    }


@torch.no_grad()
def measure_moments(
    backbone: Backbone, frozen_stage_count: int, batches: Iterable[Tensor], start: int = 0
) -> dict[str, InputMoments]:
    """Return the input moments of each trained layer on `batches` of stage `start`'s input."""
    channels: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
    taps: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))

    def accumulate_moments(name: str, layer: Layer, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0]
        # In bfloat16, rounding error would exceed the small eigenvalues, which matter most.
        with torch.autocast(x.device.type, enabled=False):
            channels[name] = channels[name] + _compute_gram(_sample_channel_vectors(layer, x))
            if isinstance(layer, nn.Conv2d) and math.prod(layer.kernel_size) > 1:
                taps[name] = taps[name] + _compute_gram(_extract_patches(layer, x))

    with ExitStack() as hooks:
        for name, layer in get_trained_layers(backbone, frozen_stage_count).items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(accumulate_moments, name)))
        for batch in batches:
            backbone(batch, start)
    return {
        name: InputMoments(
            normalize_moment(moment), normalize_moment(taps[name]) if name in taps else None
        )
        for name, moment in channels.items()
    }


def normalize_moment(moment: Tensor) -> Tensor:
    """Scale `moment` to a mean eigenvalue of 1."""
    return moment / moment.diagonal(dim1=-2, dim2=-1).mean().clamp_min(1e-30)


def compress_moments(moments: Mapping[str, Tensor], max_bytes: float) -> State:
    """Factor each S as R Rᵀ, with as many leading eigenvectors as fit in `max_bytes`."""
    total_count = sum(moment.numel() for moment in moments.values())
    # Every layer keeps one direction, since a depthwise layer has no more than that.
    min_count = sum(moment[..., 0].numel() for moment in moments.values())
    rank_fraction = max(0, max_bytes / torch.bfloat16.itemsize - min_count) / max(
        1, total_count - min_count
    )
    roots = {}
    for name, moment in moments.items():
        values, vectors = torch.linalg.eigh(moment.cpu())  # MPS has no eigh.
        root = (vectors * values.clamp_min(0).sqrt().unsqueeze(-2)).flip(-1)
        rank = 1 + int(rank_fraction * (root.shape[-1] - 1))
        roots[name] = root[..., :rank].bfloat16().contiguous()
    return roots


def expand_moments(roots: State) -> dict[str, Tensor]:
    """Return R Rᵀ for each factor that `compress_moments` returned."""
    return {name: _compute_gram(root.mT) for name, root in roots.items()}


def _compute_gram(rows: Tensor) -> Tensor:
    rows = rows.float()
    return rows.mT @ rows


def _sample_channel_vectors(layer: Layer, x: Tensor) -> Tensor:
    """Return the inputs at random positions, of shape (groups, blocks, positions, width)."""
    positions = (x.movedim(1, -1) if isinstance(layer, nn.Conv2d) else x).flatten(0, -2)
    positions = positions[torch.randperm(len(positions), device=x.device)[:POSITIONS_PER_BATCH]]
    inputs = layer.weight.shape[1]
    width = max(n for n in range(1, MAX_BLOCK_WIDTH + 1) if inputs % n == 0)
    return positions.unflatten(1, (-1, inputs // width, width)).movedim(0, 2)


def _extract_patches(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """Return the patches of all channels, of shape (patch_count, tap_count)."""
    planes = x[:TAP_IMAGE_COUNT].flatten(0, 1).unsqueeze(1)
    padding = [
        size // 2 * dilation
        for size, dilation in zip(layer.kernel_size, layer.dilation, strict=True)
    ]
    patches = F.unfold(planes, layer.kernel_size, layer.dilation, tuple(padding), layer.stride)
    return patches.mT.flatten(0, 1)


class PreconditionedSGD(torch.optim.Optimizer):
    """Momentum on G·(I + S/damping)⁻¹, with steps of `learning_rate` times a weight's first norm.

    A change ΔW moves a layer's old outputs by tr(ΔW S ΔWᵀ). For a small damping, this is the
    direction that lowers the loss most for a given amount of that.
    """

    def __init__(
        self,
        moments: Mapping[Tensor, InputMoments],
        learning_rate: float,
        damping: float,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(list(moments), {"lr": learning_rate})
        for weight, moment in moments.items():
            self.state[weight] = {
                "channels": _invert_damped(moment.channels, damping).to(dtype),
                "size": weight.detach().norm(),
                "velocity": torch.zeros_like(weight),
            }
            if moment.taps is not None:
                self.state[weight]["taps"] = _invert_damped(moment.taps, TAP_DAMPING).to(dtype)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update each weight along its preconditioned momentum."""
        for weight, state in self.state.items():
            if weight.grad is not None:
                velocity = state["velocity"].mul_(MOMENTUM).add_(weight.grad)
                direction = _precondition_gradient(
                    velocity, state["channels"], state.get("taps")
                ).float()
                length = state["size"] / direction.norm().clamp_min(1e-20)
                weight.addcmul_(direction, length, value=-self.param_groups[0]["lr"])


def _precondition_gradient(gradient: Tensor, channels: Tensor, taps: Tensor | None) -> Tensor:
    groups, blocks, width, _ = channels.shape
    channels_last = gradient.movedim(1, -1).to(channels.dtype)
    result = (
        channels_last.reshape(groups, -1, blocks, width).transpose(1, 2) @ channels
    ).transpose(1, 2)
    if taps is not None:
        result = taps @ result.reshape(len(gradient), len(taps), -1)
    return result.reshape(channels_last.shape).movedim(-1, 1)


def _invert_damped(moment: Tensor, damping: float) -> Tensor:
    identity = torch.eye(moment.shape[-1], device=moment.device)
    return torch.linalg.inv(identity + moment / damping)
