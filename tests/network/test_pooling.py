"""Pooled features, against plain references."""

import pytest
import torch
from timm.models.vision_transformer import Block

import everlearn
from everlearn.network.pooling import ClassTokenBlock, pool_bands


def test_pool_bands_averages_rows_of_equal_height():
    grid = torch.randn(2, 3, 8, 5)
    expected = torch.cat([band.mean(dim=(2, 3)) for band in grid.split(2, dim=2)], dim=1)
    torch.testing.assert_close(pool_bands(grid), expected)
    assert pool_bands(torch.randn(2, 1024, 14, 14)).shape == (2, 2048)
    assert pool_bands(torch.randn(2, 3, 1, 1)).shape == (2, 3)


@pytest.mark.parametrize(("head_count", "qkv_bias"), [(3, True), (12, False)])
def test_forward_class_token_matches_full_attention(head_count, qkv_bias):
    block, tokens = Block(24, head_count, qkv_bias=qkv_bias, init_values=0.5), torch.randn(2, 7, 24)
    expected_token, normalized = block(tokens)[:, :1], block.norm1(tokens)
    query, key, _ = block.attn.qkv(normalized).view(2, 7, 3, head_count, -1).permute(2, 0, 3, 1, 4)
    attention = (block.attn.scale * query @ key.mT).softmax(dim=3)[:, :, 0]
    expected_pooled = (attention @ normalized).view(2, min(head_count, 6), -1, 24).mean(dim=2)

    block.__class__ = ClassTokenBlock
    torch.testing.assert_close(
        block.forward_class_token(tokens), (expected_token, expected_pooled.flatten(1))
    )


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_descriptor_is_embedding_then_pooled_features(name):
    network = everlearn.create(name, image_size=64, precision="float32", device="cpu").network
    images = torch.randn(2, 3, 64, 64)
    activations, descriptors = (
        network.compute_activations(images),
        network.compute_descriptors(images),
    )
    assert descriptors.shape[1] == network.backbone.descriptor_dim > network.backbone.embedding_dim
    expected = torch.cat([network.backbone(images), activations.pooled], dim=1)
    torch.testing.assert_close(descriptors, expected)
