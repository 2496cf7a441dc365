"""Splitting a classifier into a backbone of stages and a linear head."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from everlearn.errors import ModelError
from everlearn.network.backbone import Backbone, convert_to_grayscale
from everlearn.storage.manifest import SplitPoints
from everlearn.utils.memory import translate_out_of_memory

NON_LINEAR_HEAD_MESSAGE = "its head must be one torch.nn.Linear"

type Call = tuple[str, torch.Size | None]
"""A submodule's name and the shape of its output, where that is one tensor."""


def find_split_points(
    model: nn.Module,
    image_size: int,
    head: str | None = None,
    stages: Sequence[str] | None = None,
    input_channels: int = 3,
) -> SplitPoints:
    """Return the split points of `model`, or raise ValueError if it has no linear head.

    `head` defaults to the last linear layer to run. `stages` defaults to those that a timm model
    declares, or else to those found by a forward pass at `image_size`.
    """
    calls = _record_calls(model, image_size, input_channels)
    called_names = [name for name, _ in calls]
    for name in [*(stages or ()), *filter(None, [head])]:
        if name not in called_names:
            children = ", ".join(name for name, _ in model.named_children())
            raise ValueError(f"it runs no submodule {name!r}. Its children are: {children}")
    linear_names = [
        name for name in called_names if isinstance(model.get_submodule(name), nn.Linear)
    ]
    if not linear_names or (head and head not in linear_names):
        raise ValueError(NON_LINEAR_HEAD_MESSAGE)
    head = head or linear_names[-1]
    ends = (
        stages
        or get_timm_stages(model)
        or _find_stage_ends(model, calls[: called_names.index(head)])
    )
    return SplitPoints(stages={end: end for end in ends}, head=head)


def find_first_convolution(model: nn.Module) -> nn.Conv2d | None:
    """Return the first `nn.Conv2d` in `model`, or None."""
    return next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)


def count_input_channels(model: nn.Module, image_size: int) -> int:
    """Return 1 or 3. A model with a one-channel convolution may convert RGB itself."""
    if (convolution := find_first_convolution(model)) and convolution.in_channels == 1:
        try:
            _record_calls(model, image_size, 3)
        except RuntimeError:
            return 1
    return 3


def get_timm_stages(model: nn.Module) -> list[str]:
    """Return the stage names in the `feature_info` of a timm `model`, if it has one."""
    return [stage["module"] for stage in getattr(model, "feature_info", ())]


@torch.no_grad()
def _record_calls(model: nn.Module, image_size: int, input_channels: int) -> list[Call]:
    calls: list[Call] = []

    def record_call(name: str, module: nn.Module, inputs: object, output: object) -> None:
        calls.append((name, output.shape if isinstance(output, Tensor) else None))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(record_call, name)))
        model.eval()(torch.zeros(2, input_channels, image_size, image_size))
    return calls


def _find_stage_ends(model: nn.Module, calls: list[Call]) -> list[str]:
    """Return each stage's last submodule. A stage is one resolution or transformer block."""
    call_counts = Counter(name for name, _ in calls)
    block_names = set(_iter_blocks(model, _count_layers(model), call_counts))
    ends: list[str] = []
    resolution = None
    for name, shape in calls:
        if name not in block_names or call_counts[name] > 1 or shape is None:
            continue
        has_layers = _count_layers(model.get_submodule(name)) > 0
        if len(shape) < 3 or (shape[2] == 1 and not has_layers):  # Global pooling starts C.
            break
        if has_layers and (len(shape) == 3 or shape[2] != resolution):
            ends.append(name)
            resolution = shape[2]
        elif ends:
            ends[-1] = name
    return ends


def _iter_blocks(
    module: nn.Module, total_layer_count: int, call_counts: Counter[str], prefix: str = ""
) -> Iterator[str]:
    """Yield the children's names, recursing into containers and any with most of the layers."""
    for name, child in module.named_children():
        is_container = _count_layers(child) >= max(2, total_layer_count / 2)
        if is_container or not call_counts[prefix + name]:
            yield from _iter_blocks(child, total_layer_count, call_counts, f"{prefix}{name}.")
        else:
            yield prefix + name


def _count_layers(module: nn.Module) -> int:
    return sum(weight.ndim > 1 for weight in module.parameters())


@dataclass(frozen=True)
class SplitClassifier:
    """A classifier split into a backbone and a linear head."""

    backbone: Backbone
    head: nn.Linear | None
    """None where a timm model's classifier was discarded."""
    parts: SplitPoints | None
    """None for a timm model, which names its own."""
    output_layers: Sequence[str] = ()
    """As in `Manifest`."""


def find_output_layers(model: Any) -> list[str]:
    """Return the names of the layers that compute the logits in a timm `model`'s classifier."""
    classifier = model.get_classifier()
    members = set(
        nn.ModuleList(classifier if isinstance(classifier, tuple) else [classifier]).modules()
    )
    return [
        name
        for name, layer in model.named_modules()
        if layer in members
        and isinstance(layer, nn.Linear | nn.Conv2d)
        and len(layer.weight) == model.num_classes
    ]


def split_timm_model(
    model: Any, image_size: int, output_layers: Sequence[str], input_channels: int
) -> SplitClassifier:
    """Split a timm `model` in place, removing `output_layers` or else its whole classifier."""
    head = _detach_head(model, output_layers) if output_layers else None
    if head is None:
        model.reset_classifier(0)
    stage_ends = {end: end for end in get_timm_stages(model)}
    backbone = Backbone(model, stage_ends, image_size, input_channels=input_channels)
    return SplitClassifier(backbone, head, None, output_layers)


def split_at_points(
    model: nn.Module,
    image_size: int,
    parts: SplitPoints,
    *,
    every_stage: bool = True,
    input_channels: int = 3,
) -> SplitClassifier:
    """Split `model` in place at `parts`, tracing it at `image_size`.

    A stage that other values bypass raises ValueError if `every_stage` is set, and is otherwise
    merged with the next.
    """
    head = _detach_head(model, [parts.head])
    backbone = Backbone(model, parts.stages, image_size, parts.head, every_stage, input_channels)
    stage_ends = {stage: parts.stages[stage] for stage in backbone.stages}
    return SplitClassifier(backbone, head, SplitPoints(stages=stage_ends, head=parts.head))


def _detach_head(model: nn.Module, names: Sequence[str]) -> nn.Linear:
    """Replace the output layers `names` so that `model` returns their inputs, and merge them.

    A distilled model averages two layers. Each input is zero-padded into its own slice of the
    embedding, so that this average concatenates them.
    """
    layers: list[Any] = [dict(model.named_modules()).get(name) for name in names]
    if not all(isinstance(layer, nn.Linear | nn.Conv2d) for layer in layers):
        raise ValueError(NON_LINEAR_HEAD_MESSAGE)
    head, start = _merge_layers(layers), 0
    for name, layer in zip(names, layers, strict=True):
        stop = start + layer.weight[0].numel()
        padding = (start, head.in_features - stop)
        model.set_submodule(name, nn.ZeroPad1d(padding) if any(padding) else nn.Identity())
        start = stop
    return head


@torch.no_grad()
def split_and_verify(
    module: nn.Module,
    size: int,
    split_module: Callable[[], SplitClassifier],
    input_channels: int = 3,
) -> SplitClassifier:
    """Return `split_module()`, or raise ValueError unless it reproduces the output of `module`.

    The outputs are compared on random images of `size` pixels.
    """
    images = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    expected = module(convert_to_grayscale(images) if input_channels == 1 else images.clone())
    if isinstance(expected, Mapping | tuple):
        expected = expected["logits"] if isinstance(expected, Mapping) else expected[0]
    classifier = split_module()
    if classifier.head is None or classifier.head.in_features != classifier.backbone.embedding_dim:
        raise ValueError("its logits are not a linear function of one embedding")
    logits = classifier.head(classifier.backbone(images))
    candidates = [logits, logits.softmax(1), logits.log_softmax(1)]
    if classifier.head.out_features == 1:
        candidates = [logits, logits.sigmoid(), logits[:, 0], logits[:, 0].sigmoid()]
    if not any(_is_close(candidate, expected) for candidate in candidates):
        raise ValueError("in eval mode, its output isn't its head's logits, softmax or sigmoid")
    return classifier


def _is_close(actual: Tensor, expected: object) -> bool:
    if not (isinstance(expected, Tensor) and expected.shape == actual.shape):
        return False
    return bool((actual - expected).norm() <= 1e-3 * expected.norm())


def copy_module(module: nn.Module) -> nn.Module:
    """Return an unwrapped float32 CPU copy of `module` in eval mode, leaving it unchanged."""
    module = getattr(module, "_orig_mod", module)  # Inside torch.compile's wrapper.
    module = module.module if isinstance(module, nn.DataParallel) else module
    # `deepcopy` rejects the non-leaf tensors that `forward` may have stored as attributes.
    attributes = (value for part in module.modules() for value in vars(part).values())
    detached = {id(v): v.detach().to("cpu", copy=True) for v in attributes if isinstance(v, Tensor)}
    return copy.deepcopy(module, detached).to("cpu", torch.float32).eval()


@contextmanager
def translate_model_errors(subject: str, image_size: int, advice: str = "") -> Iterator[None]:
    """Raise ModelError where torch, torch.fx or timm rejects a model or an input shape.

    The message names `subject` and `image_size`, and ends with `advice`.
    """
    try:
        with translate_out_of_memory():
            yield
    except (ValueError, RuntimeError, AssertionError) as error:
        cause = str(error).rstrip(".") or "it may support only its native image size"
        raise ModelError(
            f"{subject} can't be used at image size {image_size}: {cause}.{advice}"
        ) from error


def _merge_layers(layers: Sequence[nn.Linear | nn.Conv2d]) -> nn.Linear:
    """Return a plain `nn.Linear` with the concatenated weights and the mean bias of `layers`."""
    weight = torch.cat([layer.weight.flatten(1) for layer in layers], dim=1)
    biases = [layer.bias for layer in layers if layer.bias is not None]
    bias = sum(biases, weight.new_zeros(len(weight))) / len(layers)
    head = nn.utils.skip_init(nn.Linear, weight.shape[1], len(weight))
    head.load_state_dict({"weight": weight, "bias": bias})
    return head
