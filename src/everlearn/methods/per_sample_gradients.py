"""Sums over images of |gradient| or gradient², with each image's gradient taken alone.

Squaring a batch's gradient instead lets the images cancel, and gives a value that shrinks with
the batch size. A loop over images is correct but slow. Here one vmapped pass serves a batch. It
yields small weights' gradients directly. For linear and convolution layers it yields the layer's
inputs `a` and output gradients `d`, from which an image's gradient is `dᵀa`.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from everlearn.network.multi_head import MultiHeadNetwork
from everlearn.utils.distributed import all_reduce_sum, iter_shard

type Objective = Callable[[Tensor, Tensor], Tensor]
"""From one image's logits and its target to the scalar whose gradient is measured."""
type Tensors = dict[str, Tensor]


def sum_per_sample_gradients(
    network: MultiHeadNetwork,
    frozen_stage_count: int,
    head_index: int,
    batches: Iterable[tuple[Tensor, Tensor]],
    objective: Objective,
    *,
    squared: bool,
) -> Tensors:
    """Sum each image's absolute or squared gradient, for each trained weight.

    Args:
        network: The network, in eval mode.
        frozen_stage_count: The number of stages whose weights are left out.
        head_index: The head whose logits `objective` receives.
        batches: Images and their targets. Each rank takes a shard of the batches.
        objective: Maps one image's logits and target to a scalar.
        squared: Sum squares instead of absolute values.

    Returns:
        The sums over all ranks, by weight name.
    """
    layers = _TrainedLayers(network, frozen_stage_count, head_index)
    weights = {
        name: weight.detach()
        for name, weight in network.backbone.get_trainable_weights(frozen_stage_count).items()
    }
    sums = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    magnitude = torch.square if squared else torch.abs
    probes: Tensors | None = None

    def compute_objective(
        direct_weights: Tensors, probes: Tensors, x: Tensor, target: Tensor
    ) -> tuple[Tensor, Tensors]:
        inputs: Tensors = {}

        def add_probe(name: str, layer_input: Tensor, output: Tensor) -> Tensor:
            inputs[name] = layer_input
            return output + probes[name]  # The gradient of this zero is the output's gradient.

        with _hook_outputs(layers.backbone, probes, add_probe):
            replaced = {f"backbone.{name}": weight for name, weight in direct_weights.items()}
            logits = functional_call(layers, replaced, x[None])
        return objective(logits[0], target), inputs

    per_image = vmap(
        grad(compute_objective, argnums=(0, 1), has_aux=True), in_dims=(None, None, 0, 0)
    )
    for images, targets in iter_shard(batches):
        x = network.backbone.forward_features(images, stop=layers.start)
        if probes is None:
            probes = _create_output_probes(layers, weights, x[:1])
        direct_weights = {name: weight for name, weight in weights.items() if name not in probes}
        with _enable_vmap():
            (gradients, output_gradients), inputs = per_image(direct_weights, probes, x, targets)
        for name, gradient in gradients.items():
            sums[name] += magnitude(gradient).sum(dim=0)
        for name in probes:
            d, a = _flatten_positions(
                _get_layer(layers.backbone, name), output_gradients[name], inputs[name]
            )
            _accumulate_gradients(sums[name], d, a, squared)
    all_reduce_sum(sums.values())
    return sums


class _TrainedLayers(nn.Module):
    """The trained stages, C and one head."""

    def __init__(self, network: MultiHeadNetwork, frozen_stage_count: int, head_index: int) -> None:
        super().__init__()
        self.backbone, self.head = network.backbone, network.heads[head_index]
        self.start = self.backbone.count_shared_stages(frozen_stage_count)

    def forward(self, x: Tensor) -> Tensor:
        is_pooled = self.head.in_features != self.backbone.embedding_dim
        return self.head(self.backbone(x, self.start, pooled=is_pooled))


class _VmapMode(TorchFunctionMode):
    """Replaces the functions whose rules for vmap are slow, or can't mix float32 with bfloat16."""

    FUNCTIONS = (F.batch_norm, F.group_norm, F.layer_norm, F.scaled_dot_product_attention)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm and not kwargs["training"]:
            return _apply_batch_norm(*args, **kwargs)
        if func not in self.FUNCTIONS:
            return func(*args, **kwargs)
        with torch.autocast(args[0].device.type, enabled=False):
            result = func(*map(_to_float32, args), **{k: _to_float32(v) for k, v in kwargs.items()})
        return result.to(args[0].dtype)


def _apply_batch_norm(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    eps: float,
    **_: object,
) -> Tensor:
    """Apply fixed statistics. The rule of vmap for `F.batch_norm` transposes `x` several times."""
    scale = (running_var + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - running_mean * scale
    shape = -1, *[1] * (x.ndim - 2)
    return (x * scale.view(shape)).add_(shift.view(shape)).to(x.dtype)


def _to_float32(value: object) -> object:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value


@contextmanager
def _enable_vmap() -> Iterator[None]:
    # The fused attention kernels have no rule for vmap.
    with sdpa_kernel(SDPBackend.MATH), _VmapMode(), warnings.catch_warnings():
        # vmap loops over the images where it lacks a rule, which is not actionable.
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield


def _get_layer(root: nn.Module, weight_name: str) -> nn.Module:
    return root.get_submodule(weight_name.rpartition(".")[0])


@contextmanager
def _hook_outputs(
    root: nn.Module, weight_names: Iterable[str], on_output: Callable[[str, Tensor, Tensor], Tensor]
) -> Iterator[None]:
    def forward_hook(
        name: str, layer: nn.Module, arguments: tuple[Tensor], output: Tensor
    ) -> Tensor:
        return on_output(name, arguments[0], output)

    with ExitStack() as hooks:
        for name in weight_names:
            hooks.enter_context(
                _get_layer(root, name).register_forward_hook(partial(forward_hook, name))
            )
        yield


def _create_output_probes(layers: _TrainedLayers, weights: Tensors, x: Tensor) -> Tensors:
    """Return zeros shaped like the output of each plain layer that runs once, by weight name."""
    zeros: Tensors = {}
    calls: Counter[str] = Counter()

    def record_output(name: str, layer_input: Tensor, output: Tensor) -> Tensor:
        zeros[name] = torch.zeros_like(output)
        calls[name] += 1
        return output

    names = [
        n
        for n in weights
        if n.endswith(".weight") and _has_outer_product_gradient(_get_layer(layers.backbone, n))
    ]
    with _hook_outputs(layers.backbone, names, record_output):
        layers(x)
    return {name: zero for name, zero in zeros.items() if calls[name] == 1}


def _has_outer_product_gradient(layer: nn.Module) -> bool:
    if type(layer) is nn.Conv2d:
        return (
            layer.groups == 1
            and layer.padding_mode == "zeros"
            and not isinstance(layer.padding, str)
        )
    return type(layer) is nn.Linear


def _flatten_positions(layer: nn.Module, d: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    """Return `d` as float32 of shape (image_count, position_count, value_count), and `a`.

    A convolution's `a` is a view of overlapping patches, which `_accumulate_gradients` copies
    for one image at a time, so that the copy stays in the CPU cache.
    """
    image_count = len(d)  # A layer's own batch may hold several windows of one image.
    if isinstance(layer, nn.Conv2d):
        d, a = d.flatten(0, 1).permute(0, 2, 3, 1), a.flatten(0, 1).permute(0, 2, 3, 1)
        padding_y, padding_x = map(int, layer.padding)
        a = F.pad(a, (0, 0, padding_x, padding_x, padding_y, padding_y)).contiguous()
        for axis, kernel, stride, dilation in zip(
            (1, 2), layer.kernel_size, layer.stride, layer.dilation, strict=True
        ):
            a = a.unfold(axis, dilation * (kernel - 1) + 1, stride)[..., ::dilation]
        a = a.permute(0, 1, 2, 4, 5, 3).unflatten(0, (image_count, -1))
    return d.reshape(image_count, -1, d.shape[-1]).float(), a


def _accumulate_gradients(total: Tensor, d: Tensor, a: Tensor, squared: bool) -> None:
    matrix = total.movedim(1, -1).view(len(total), -1)  # A view, as weights are channels-last.
    if d.shape[1] == 1:  # One position: an outer product's magnitude is that of its factors.
        magnitude = torch.square if squared else torch.abs
        matrix.addmm_(magnitude(d[:, 0]).T, magnitude(a.flatten(1).float()))
        return
    gradient = torch.empty_like(matrix)
    for image_d, image_a in zip(d, a, strict=True):
        torch.mm(image_d.T, image_a.reshape(len(image_d), -1).float(), out=gradient)
        if squared:
            matrix.addcmul_(gradient, gradient)
        else:
            matrix.add_(gradient.abs_())
