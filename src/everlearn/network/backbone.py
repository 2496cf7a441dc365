"""A backbone split into F, a chain of named stages, and C, which turns F's output into a vector."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from everlearn.errors import SettingsError
from everlearn.network.pooling import ClassTokenBlock, pool_bands
from everlearn.network.tracing import (
    SharedList,
    ViewAsReshapeMode,
    build_stage_module,
    iter_graph_parameters,
    prepend_call,
    trace_stages,
)
from everlearn.network.winograd import WinogradMode, has_eligible_convolution

MAX_TRAINED_STAGES = 3


def convert_to_grayscale(images: Tensor) -> Tensor:
    """Return ITU-R 601 luma, as Pillow's mode "L" does. It commutes with a scalar normalization."""
    return 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


class Backbone(nn.Module):
    """A `model` split into stages, where `stage_ends` names each stage's last submodule.

    The embedding is the output of the submodule `output_name`, or else of the whole `model`. A
    stage whose output is not a batch is merged with the next. So is one that a skip connection
    bypasses, unless `every_stage` is set, which raises ValueError. The input is always RGB, and is
    converted to grayscale if `input_channels` is 1.
    """

    def __init__(
        self,
        model: nn.Module,
        stage_ends: Mapping[str, str],
        image_size: int,
        output_name: str | None = None,
        every_stage: bool = True,
        input_channels: int = 3,
    ) -> None:
        super().__init__()
        self.model = model
        self.input_channels = input_channels
        self.mixed_precision = False
        # timm's models support channels-last as they are.
        self._layout_context = ViewAsReshapeMode if output_name else nullcontext
        self._convolution_context = WinogradMode if has_eligible_convolution(model) else nullcontext
        self.eval()
        stage_by_end = {f"model.{end}": stage for stage, end in stage_ends.items()}
        while True:
            graphs, classifier_graph = trace_stages(
                self, stage_by_end, output_name and f"model.{output_name}"
            )
            if every_stage and (
                bypassed := [stage_by_end[end] for end in stage_by_end if end not in graphs]
            ):
                raise ValueError(
                    f"it can't be split after {bypassed[0]!r}, which other values bypass"
                )
            self._graphs = SharedList([*graphs.values(), classifier_graph])
            if input_channels == 1:
                prepend_call(self._graphs[0], convert_to_grayscale)
            valid_count, output = self._run_dummy_batch(image_size)
            if valid_count >= len(graphs):
                break
            del stage_by_end[list(graphs)[valid_count]]
        self.stages = [stage_by_end[end] for end in graphs]
        if not self.stages:
            raise ValueError(
                "it has no stage that returns one tensor with the batch dimension first"
            )
        if not isinstance(output, Tensor) or output.numel() != output.shape[-1]:
            raise ValueError("its head receives more than one vector per image")
        self.embedding_dim = output.shape[-1]
        # Not a ModuleList, so that they add no names to the module tree.
        self._stage_modules = SharedList(map(build_stage_module, self._graphs))
        self._class_token_block_name = self._find_class_token_block()
        with torch.no_grad():
            last_input = torch.zeros(self.stage_input_shapes[self.last_stage_index])
            self.descriptor_dim = self.embedding_dim + self.pool_features(last_input).shape[1]

    def _find_class_token_block(self) -> str | None:
        """Return the name of the last stage's only module, if it is a plain `ClassTokenBlock`."""
        calls = [node for node in self._graphs[-2].nodes if node.op.startswith("call")]
        if len(calls) != 1 or calls[0].op != "call_module":
            return None
        block = self.get_submodule(name := str(calls[0].target))
        return name if isinstance(block, ClassTokenBlock) and block.has_plain_attention else None

    @property
    def class_token_block(self) -> Any:
        """The last stage of a plain ViT, as a `ClassTokenBlock`. None for other backbones."""
        name = self._class_token_block_name
        return self.get_submodule(name) if name else None

    @property
    def last_stage_index(self) -> int:
        """The index of the stage whose input is pooled, and so the highest `start`."""
        return len(self.stages) - 1

    @torch.inference_mode(False)
    @torch.no_grad()
    def _run_dummy_batch(self, image_size: int) -> tuple[int, object]:
        """Return how many consecutive graphs output a batch of one image, and the last output."""
        x = torch.zeros(1, 3, image_size, image_size)
        self.stage_input_shapes = []
        for valid_count, graph in enumerate(self._graphs):
            stage_input, version = x, x._version
            self.stage_input_shapes.append(x.shape)
            x = self._run_stages([build_stage_module(graph)], stage_input)
            if stage_input._version != version:  # The student, the teacher and the caches share it.
                prepend_call(graph, torch.clone)
            if not (isinstance(x, Tensor) and len(x) == 1):
                return valid_count, x
        return len(self._graphs), x

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Also apply `fn` to tensor attributes that are not registered as buffers."""
        for attributes in map(vars, self.modules()):
            attributes |= {
                name: fn(value) for name, value in attributes.items() if isinstance(value, Tensor)
            }
        return super()._apply(fn, recurse)

    def forward_unsplit(self, images: Tensor) -> Tensor:
        """Run the original model on `images`. This is the method that torch.fx traces."""
        return self.model(images)

    def forward(self, x: Tensor, start: int = 0, *, pooled: bool = False) -> Tensor:
        """Return the embedding C(F(x)), where `x` is the input of stage `start`.

        With `pooled`, return the descriptor: the embedding, followed by the pooled features.
        """
        if not pooled:
            return self.forward_embedding(self.forward_features(x, start))
        features, pooled_features = self.forward_pooled(x, start, keep_patches=False)
        return torch.cat([self.forward_embedding(features), pooled_features], dim=1)

    def forward_pooled(
        self, x: Tensor, start: int = 0, *, keep_patches: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Return F(x) and the pooled features. Without `keep_patches`, a ViT drops its patches."""
        x = self.forward_features(x, start, self.last_stage_index)
        if self._class_token_block_name and not keep_patches:
            with self._autocast(x):
                return self.class_token_block.forward_class_token(x)
        return self.forward_features(x, self.last_stage_index), self.pool_features(x)

    def pool_features(self, x: Tensor) -> Tensor:
        """Summarize `x`, the last stage's input. There may be no feature for an architecture."""
        if self._class_token_block_name:
            with self._autocast(x):
                return self.class_token_block.forward_class_token(x)[1]
        if x.ndim == 4 and self.last_stage_index > 0:
            return pool_bands(self.to_feature_grid(x))
        return x.new_zeros(x.shape[0], 0, dtype=torch.float32)

    def forward_features(self, x: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        """Run the stages of F in the range [`start`, `stop`) on `x`."""
        return self._run_stages(self._stage_modules[:-1][start:stop], x)

    def forward_embedding(self, features: Tensor) -> Tensor:
        """Return the embedding C(`features`), in float32 at any precision."""
        embedding = self._run_stages(self._stage_modules[-1:], features)
        # A hand-written `squeeze()` drops the batch dimension if the batch size is 1.
        return embedding.reshape(-1, self.embedding_dim).float()

    def _run_stages(self, stage_modules: Sequence[fx.GraphModule], x: Tensor) -> Tensor:
        with self._autocast(x), self._layout_context(), self._convolution_context():
            for stage_module in stage_modules:
                x = stage_module.forward(self, x)  # `__call__` would print tracebacks.
        return x

    def _autocast(self, x: Tensor) -> torch.autocast:
        return torch.autocast(x.device.type, torch.bfloat16, self.mixed_precision)

    @torch.no_grad()
    def compute_signature(self, image_size: int) -> Tensor:
        """Return the float32 embedding of a fixed `image_size` pattern, to compare two builds."""
        reference = copy.deepcopy(self).cpu().eval()  # CUDA convolutions use TF32.
        reference.mixed_precision = False
        pattern = torch.arange(3.0 * image_size**2).sqrt().sin().view(1, 3, image_size, image_size)
        return reference(pattern)

    def to_feature_grid(self, features: Tensor) -> Tensor:
        """Reshape `features` to (image_count, channels, height, width), without prefix tokens."""
        if features.ndim == 3:
            token_count = features.shape[1]
            side = math.isqrt(token_count - getattr(self.model, "num_prefix_tokens", 0))
            if (side + 1) ** 2 == token_count > 9:  # The class token is prepended after F.
                side += 1
            return features[:, -side * side :].mT.unflatten(2, (side, side))
        if features.ndim == 2:
            return features[..., None, None]
        has_channels_last = features.shape[1] == features.shape[2] != features.shape[3]
        return features.permute(0, 3, 1, 2) if has_channels_last else features

    def get_trainable_weights(self, frozen_stage_count: int = 0) -> dict[str, nn.Parameter]:
        """Return θ by name: the parameters of C and of the stages after `frozen_stage_count`."""
        graphs = self._graphs[frozen_stage_count:]
        return {
            name: weight for graph in graphs for name, weight in iter_graph_parameters(self, graph)
        }

    @property
    def freeze_choices(self) -> list[str]:
        """The `freeze` setting for each number of frozen stages."""
        return ["none", *self.stages]

    def count_frozen_stages(self, freeze: str) -> int:
        """Return the number of stages that `freeze` freezes, or raise SettingsError."""
        if freeze == "auto":
            default_count = max(len(self.stages) * 2 // 3, len(self.stages) - MAX_TRAINED_STAGES)
            return min(default_count, self.count_stages_below_classifier())
        choices = self.freeze_choices
        if freeze not in choices:
            raise SettingsError(
                f"This backbone has no stage {freeze!r}. Freeze one of: {', '.join(choices)}."
            )
        return choices.index(freeze)

    def count_shared_stages(self, frozen_stage_count: int) -> int:
        """Return how many frozen stages can run ahead: never the last, whose input is pooled."""
        return min(frozen_stage_count, self.last_stage_index)

    def get_last_frozen_stage(self, freeze: str) -> str:
        """Return the name of the last stage that `freeze` freezes, or "none"."""
        return self.freeze_choices[self.count_frozen_stages(freeze)]

    def count_stages_below_classifier(self) -> int:
        """Return the largest frozen stage count that leaves a weight matrix trainable."""
        for count in range(len(self.stages), 0, -1):
            if any(weight.ndim > 1 for weight in self.get_trainable_weights(count).values()):
                return count
        return 0
