"""EWC's and MAS's importances against a reference that backpropagates one image at a time."""

import copy
import functools
from dataclasses import replace

import pytest
import torch
from helpers import mark_slow_except
from methods.harness import assert_close, find_changed_tensors, get_base_model, make_lesson
from torch import nn

import everlearn
from everlearn.data.loader import Batches
from everlearn.methods.registry import make_method
from everlearn.utils.device import fork_seeded_rng

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BACKBONES = mark_slow_except(["test_resnet", "test_vit", "test_convnext"], "test_resnet")
METHOD_SPECS = ["ewc:fisher=sampled", "ewc:fisher=empirical", "ewc:fisher=exact", "mas"]


def select_images(lesson, indices):
    images = lesson.task.images.select(torch.tensor(indices))
    return replace(lesson, task=replace(lesson.task, images=images))


@functools.cache
def get_small_lesson(data_root, backbone="test_resnet", freeze="none", precision="float32"):
    """Return a 5-image lesson with small logits, so sampled labels often differ from targets."""
    lesson = make_lesson(get_base_model(backbone, precision), data_root, freeze=freeze)
    for weight in lesson.network.heads[-1].parameters():
        weight.mul_(0.1)
    return select_images(lesson, [0, 1, 10, 11, 20])


def compute_importances(method_spec, lesson):
    with fork_seeded_rng(0, torch.device("cpu")):
        state = make_method(method_spec).consolidate(lesson, lesson.task, {})
    return {name: state[f"importance.{name}"] for name in lesson.weights}


def compute_reference_importances(method_spec, lesson):
    network = copy.deepcopy(lesson.network).requires_grad_()
    weights = network.backbone.get_trainable_weights(lesson.frozen_stage_count)
    means = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    with fork_seeded_rng(0, torch.device("cpu")):
        uniform_samples = torch.rand(len(lesson.task))
    for (image, label), uniform_sample in zip(
        lesson.task.plain(batch_size=1), uniform_samples, strict=True
    ):
        logits = network(image)[lesson.task.head][0]
        log_p, p = logits.log_softmax(dim=0), logits.detach().softmax(dim=0)
        weighted_objectives = {
            "ewc:fisher=sampled": [(1, log_p[torch.searchsorted(p.cumsum(dim=0), uniform_sample)])],
            "ewc:fisher=empirical": [(1, log_p[label.item()])],
            "ewc:fisher=exact": zip(p, log_p, strict=True),
            "mas": [(1, logits.square().sum())],
        }[method_spec]
        for coefficient, objective in weighted_objectives:
            for name, gradient in torch.autograd.grad(
                objective, weights, retain_graph=True
            ).items():
                means[name] += (
                    coefficient
                    * (gradient.abs() if method_spec == "mas" else gradient.square())
                    / len(uniform_samples)
                )
    return means


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("freeze", ["none", "auto"])
@pytest.mark.parametrize("method_spec", METHOD_SPECS)
def test_importances_match_reference(data_root, method_spec, freeze, backbone):
    lesson = get_small_lesson(data_root, backbone, freeze)
    importances = compute_importances(method_spec, lesson)
    assert_close(importances, compute_reference_importances(method_spec, lesson))
    assert all(importance.any() for importance in importances.values())


@pytest.mark.slow
def test_alexnet_linear_importances_match_reference(data_root):
    lesson = select_images(
        make_lesson(get_base_model("alexnet"), data_root, freeze="conv5"), [0, 20]
    )
    assert_close(compute_importances("mas", lesson), compute_reference_importances("mas", lesson))


def test_weights_include_class_token_and_position_embedding(data_root):
    weights = get_small_lesson(data_root, "test_vit", "none").weights
    assert {"model.cls_token", "model.pos_embed"} <= weights.keys()


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("method_spec", METHOD_SPECS)
def test_importances_are_independent_of_batch_size(data_root, monkeypatch, method_spec, batch_size):
    lesson = get_small_lesson(data_root)
    expected = compute_importances(method_spec, lesson)
    plain = functools.partialmethod(Batches.plain, batch_size=batch_size)
    monkeypatch.setattr(Batches, "plain", plain)
    assert_close(compute_importances(method_spec, lesson), expected)


def test_sampled_fisher_converges_to_exact_fisher(data_root):
    lesson = get_small_lesson(data_root, freeze="auto")
    repeated = select_images(lesson, 100 * [0, 1, 2, 3, 4])
    assert_close(
        compute_importances("ewc:fisher=sampled", repeated),
        compute_importances("ewc:fisher=exact", lesson),
        0.2,
    )


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("method_spec", ["ewc:fisher=empirical", "mas"])
def test_bfloat16_importances_are_float32_and_match_reference(data_root, method_spec, backbone):
    lesson = get_small_lesson(data_root, backbone, "none", "bfloat16")
    importances = compute_importances(method_spec, lesson)
    assert {importance.dtype for importance in importances.values()} == {torch.float32}
    assert_close(importances, compute_reference_importances(method_spec, lesson), 0.1)


@pytest.mark.parametrize("method_spec", ["ewc", "mas", "ebll"])
def test_consolidate_does_not_modify_network(data_root, method_spec):
    lesson = get_small_lesson(data_root)
    network, before = lesson.network, copy.deepcopy(lesson.network)
    make_method(method_spec).consolidate(lesson, lesson.task, {})
    assert not find_changed_tensors(before, network)
    assert not any(module.training or module._forward_hooks for module in network.modules())
    assert not any(w.requires_grad or w.grad is not None for w in network.parameters())


class WindowedConvolution(nn.Module):
    """Convolves each half of an image alone, with the halves folded into the batch."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 4, 3)

    def forward(self, images):
        windows = images.unflatten(2, (2, -1)).transpose(1, 2).flatten(0, 1)
        outputs = self.convolution(windows).tanh()
        return outputs.unflatten(0, (-1, 2)).transpose(1, 2).flatten(2, 3)


@pytest.mark.parametrize("method_spec", ["ewc:fisher=empirical", "mas"])
def test_windows_of_one_image_count_as_one_sample(data_root, method_spec):
    layers = WindowedConvolution(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
    options = {"stages": ["0"], "image_size": 16, "mean": (0.5,) * 3, "std": (0.5,) * 3}
    model = everlearn.from_module(
        nn.Sequential(*layers), ["a", "b"], task="old", precision="float32", device="cpu", **options
    )
    lesson = select_images(make_lesson(model, data_root, freeze="none"), [0, 10, 20])
    expected = compute_reference_importances(method_spec, lesson)
    assert_close(compute_importances(method_spec, lesson), expected, 1e-3)
