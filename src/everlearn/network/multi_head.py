"""One backbone and a head for each task."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from everlearn.config import Precision
from everlearn.errors import SettingsError
from everlearn.network.backbone import Backbone
from everlearn.utils.device import has_bfloat16, select_device


@dataclass(frozen=True)
class Activations:
    """The intermediate and final outputs of one forward pass."""

    features: Tensor
    """A = F(x), in the backbone's own layout."""
    embedding: Tensor
    """h = C(A)."""
    pooled: Tensor
    """Pooled features of the last stage's input, which a discriminant head reads beside h."""
    logits: list[Tensor]
    """z = head(h), for each task in the order of learning."""


def compute_logits(head: nn.Module, descriptors: Tensor) -> Tensor:
    """Apply `head` to the features that it reads: the embedding, or all of `descriptors`."""
    return head(descriptors[:, : head.get_parameter("weight").shape[1]])


class MultiHeadNetwork(nn.Module):
    """A shared `backbone` with one of `heads` for each task.

    It is in eval mode with gradients disabled, except for what training temporarily enables.
    """

    def __init__(self, backbone: Backbone, heads: Iterable[nn.Module]) -> None:
        super().__init__()
        self.backbone = backbone
        self.heads = nn.ModuleList(heads)
        self.eval().requires_grad_(False)

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        return next(self.parameters()).device

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return each task's logits for normalized `images`, from one backbone pass."""
        descriptors = self.backbone(images, pooled=self.reads_pooled_features)
        return [compute_logits(head, descriptors) for head in self.heads]

    @property
    def reads_pooled_features(self) -> bool:
        """Whether any head needs more than the embedding."""
        return any(head.in_features != self.backbone.embedding_dim for head in self.heads)

    def compute_activations(self, x: Tensor, start: int = 0) -> Activations:
        """Return the activations for `x`, which is the input of stage `start`."""
        return self.classify(*self.backbone.forward_pooled(x, start))

    def classify(self, features: Tensor, pooled: Tensor) -> Activations:
        """Return the activations for the two results of `Backbone.forward_pooled`."""
        embedding = self.backbone.forward_embedding(features)
        descriptors = torch.cat([embedding, pooled], dim=1)
        logits = [compute_logits(head, descriptors) for head in self.heads]
        return Activations(features, embedding, pooled, logits)

    def compute_descriptors(self, x: Tensor, start: int = 0) -> Tensor:
        """Return the descriptors of `x`, which is the input of stage `start`."""
        return self.backbone(x, start, pooled=True)

    def with_head(self, head_index: int, head: nn.Module) -> MultiHeadNetwork:
        """Return a network that shares everything but the head at `head_index`."""
        heads = [*self.heads[:head_index], head.to(self.device), *self.heads[head_index + 1 :]]
        return MultiHeadNetwork(self.backbone, heads)

    @contextmanager
    def set_dropout(self, active: bool) -> Iterator[bool]:
        """Temporarily set dropout to `active`, and yield whether any layer changed mode.

        BatchNorm stays in eval mode, so its running statistics are fixed.
        """
        layers = [
            layer
            for layer in self.modules()
            if isinstance(layer, nn.Dropout) and layer.p > 0 and layer.training != active
        ]
        for layer in layers:
            layer.train(active)
        try:
            yield bool(layers)
        finally:
            for layer in layers:
                layer.train(not active)


def move_to_device(
    network: MultiHeadNetwork, device: str | torch.device | None, precision: Precision
) -> MultiHeadNetwork:
    """Move `network` to `device` in channels-last layout, set its `precision`, and return it.

    None selects the best available device. Raise SettingsError if either value is invalid.
    """
    selected_device = select_device(device)
    try:
        network.to(selected_device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    except (RuntimeError, AssertionError) as error:  # torch asserts on a missing backend.
        raise SettingsError(f"Can't use the device {device!r}: {error}") from None
    if precision not in ("auto", "bfloat16", "float32"):
        raise SettingsError(f"precision must be auto, bfloat16 or float32, got {precision!r}.")
    network.backbone.mixed_precision = (
        has_bfloat16(selected_device) if precision == "auto" else precision == "bfloat16"
    )
    return network
