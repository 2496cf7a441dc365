"""Pooled features: summaries of the last stage's input, which keep detail that it discards."""

from typing import Any

import torch
from timm.layers import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F

# Stored heads depend on these three, so they are part of the model format.
MAX_ATTENTION_GROUPS = 6
MAX_BAND_COUNT = 4
MAX_BAND_FEATURES = 2304


def pool_bands(grid: Tensor) -> Tensor:
    """Average an (image_count, channels, height, width) `grid` over each horizontal band."""
    _, channel_count, height, _ = grid.shape
    band_count = max(1, min(MAX_BAND_COUNT, height, MAX_BAND_FEATURES // channel_count))
    row_means = grid.float().mean(dim=3)
    return torch.cat([band.mean(dim=2) for band in _split_evenly(row_means, band_count, 2)], dim=1)


def _split_evenly(values: Tensor, part_count: int, dim: int) -> list[Tensor]:
    bounds = [index * values.shape[dim] // part_count for index in range(part_count + 1)]
    return [values.narrow(dim, bounds[i], bounds[i + 1] - bounds[i]) for i in range(part_count)]


class ClassTokenBlock(Block):
    """A ViT's last block, which skips work on the patch tokens, since only the class token is read.

    Its weights and its class token's output are those of `Block`.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Return the block's output, with no MLP applied to the patch tokens."""
        x = x + self.ls1(self.attn(self.norm1(x), *args, **kwargs))
        return torch.cat([self._add_mlp(x[:, :1]), x[:, 1:]], dim=1)

    @property
    def has_plain_attention(self) -> bool:
        """Whether keys and values are linear in the tokens, as `forward_class_token` needs."""
        attention = self.attn
        return (
            type(attention) is Attention
            and type(attention.qkv) is nn.Linear
            and getattr(attention, "gate", None) is None
            and isinstance(attention.k_norm, nn.Identity)
        )

    def forward_class_token(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class token's output, and each attention head's weighted mean of the tokens.

        With one query, the key and value projections commute with the sum over tokens, so no
        patch token is projected. The key's bias shifts all scores alike, and drops out.
        """
        attention: Any = self.attn
        tokens, head_count = self.norm1(x), attention.num_heads
        weights = attention.qkv.weight.view(3, head_count, -1, x.shape[2])
        biases = attention.qkv.bias
        biases = weights.new_zeros(3, 1, 1) if biases is None else biases.view(3, head_count, -1)
        query = attention.q_norm(torch.einsum("bd,hkd->bhk", tokens[:, 0], weights[0]) + biases[0])
        scores = torch.einsum("bhk,hkd->bhd", attention.scale * query, weights[1]) @ tokens.mT
        pooled = F.softmax(scores, dim=2) @ tokens
        values = (torch.einsum("bhd,hkd->bhk", pooled, weights[2]) + biases[2]).flatten(1)
        token = x[:, :1] + self.ls1(attention.proj(attention.norm(values[:, None])))
        groups = _split_evenly(pooled.float(), min(head_count, MAX_ATTENTION_GROUPS), 1)
        return self._add_mlp(token), torch.cat([group.mean(dim=1) for group in groups], dim=1)

    def _add_mlp(self, token: Tensor) -> Tensor:
        return token + self.ls2(self.mlp(self.norm2(token)))


def skip_final_patch_mlp(model: Any) -> None:
    """Make a ViT's last block a ClassTokenBlock. The embedding and state dict are unchanged."""
    pools_class_token = type(model) is VisionTransformer and model.global_pool == "token"
    if pools_class_token and type(model.blocks[-1]) is Block:
        model.blocks[-1].__class__ = ClassTokenBlock
