"""The tiled convolution against torch's direct one."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from everlearn.network import winograd
from everlearn.network.backbone import Backbone


@pytest.fixture
def tiled_calls(monkeypatch):
    """The input shape of each call of `convolve_tiles`."""
    shapes, convolve_tiles = [], winograd.convolve_tiles

    def record_call(x, *parameters):
        shapes.append(x.shape)
        return convolve_tiles(x, *parameters)

    monkeypatch.setattr(winograd, "convolve_tiles", record_call)
    torch.manual_seed(0)
    return shapes


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("size", [(3, 3), (4, 4), (6, 6), (7, 7), (5, 14), (9, 4)])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_output_and_gradients_match_direct_convolution(size, layout):
    torch.manual_seed(0)
    x, weight = (
        torch.randn(shape).contiguous(memory_format=layout)
        for shape in [(3, 5, *size), (7, 5, 3, 3)]
    )
    inputs = [tensor.requires_grad_() for tensor in (x, weight, torch.randn(7))]
    outputs = winograd.convolve_tiles(*inputs), F.conv2d(*[t.double() for t in inputs], padding=1)
    output_gradient = torch.randn(3, 7, *size)
    actual, expected = ([y, *torch.autograd.grad(y, inputs, output_gradient)] for y in outputs)
    assert max(map(compute_relative_error, actual, expected, strict=True)) < 1e-5
    assert outputs[0].is_contiguous(memory_format=torch.channels_last)


def test_per_sample_gradients_match_direct_convolution():
    torch.manual_seed(0)
    windows, weight = torch.randn(2, 3, 5, 4, 4), torch.randn(7, 5, 3, 3)

    def compute_gradients(convolve):
        compute_gradient = torch.func.grad(lambda w, x: convolve(x, w).square().sum())
        return torch.vmap(compute_gradient, in_dims=(None, 0))(weight, windows)

    expected = compute_gradients(lambda x, w: F.conv2d(x, w, padding=1))
    assert compute_relative_error(compute_gradients(winograd.convolve_tiles), expected) < 1e-5


@pytest.mark.parametrize(
    ("options", "is_tiled"),
    [
        ({}, True),
        ({"padding": 0}, False),
        ({"padding": "same"}, False),
        ({"padding_mode": "reflect"}, False),
        ({"stride": 2}, False),
        ({"dilation": 2}, False),
        ({"groups": 2}, False),
        ({"kernel_size": (3, 1)}, False),
    ],
)
def test_mode_replaces_only_plain_convolutions(tiled_calls, options, is_tiled):
    layer = nn.Conv2d(256, 128, **{"kernel_size": 3, "padding": 1} | options)
    x = torch.randn(4, 256, 8, 8)
    with winograd.WinogradMode():
        actual = layer(x)
    assert bool(tiled_calls) == is_tiled
    assert compute_relative_error(actual, layer(x)) < 1e-5


def test_mode_supports_gradient_checkpointing():
    layer, x = nn.Conv2d(128, 128, 3, padding=1), torch.randn(4, 128, 8, 8)
    with winograd.WinogradMode():
        output = checkpoint(layer, x, use_reentrant=False)
    actual, expected = (torch.autograd.grad(y.sum(), layer.weight) for y in (output, layer(x)))
    torch.testing.assert_close(actual, expected)


def test_backbone_tiles_float32_batches_but_not_bfloat16_or_exports(tiled_calls):
    convolutions = nn.Conv2d(3, 128, 1), nn.Conv2d(128, 128, 3, padding=1)
    model = nn.Sequential(*convolutions, nn.ReLU(True), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    backbone, images = Backbone(model, {"first": "0", "last": "2"}, 8), torch.randn(4, 3, 8, 8)
    assert compute_relative_error(backbone(images), model(images)) < 1e-5
    assert tiled_calls == [(4, 128, 8, 8)]

    torch.export.export(backbone, (images,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    backbone.mixed_precision = True
    backbone(images)
    assert len(tiled_calls) == 1
