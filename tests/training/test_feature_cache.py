"""The cache of the frozen stages' output, and training on subsets of its positions."""

import copy

import pytest
import torch
from helpers import serialize_state
from methods.harness import add_task, get_base_model, make_lesson, train_copy
from torch import nn

from everlearn.methods import AFAPlus
from everlearn.network.backbone import Backbone
from everlearn.network.subsampling import accepts_subsets, select_positions

METHOD = "afa-plus:tokens=0.4"


def test_select_positions_keeps_the_class_token_and_the_highest_scores():
    backbone = get_base_model("test_vit").network.backbone
    tokens, scores = torch.randn(2, 5, 3), torch.tensor([[0.0, 1, 9, 8, 2], [0, 7, 1, 2, 3]])
    expected = torch.stack([tokens[0, [0, 2, 3]], tokens[1, [0, 1, 4]]])
    assert select_positions(backbone, tokens, scores, 0.5).equal(expected)
    assert select_positions(backbone, tokens, scores, 1).equal(tokens)


def test_select_positions_crops_each_feature_map_at_its_own_offset():
    grids, noise = torch.randn(2, 3, 8, 8), torch.tensor([[0.0, 0.99], [0.5, 0.0]])
    expected = torch.stack([grids[0, :, :6, 2:], grids[1, :, 1:7, :6]])
    assert select_positions(get_base_model().network.backbone, grids, noise, 0.2).equal(expected)


def test_backbone_that_flattens_its_feature_map_accepts_no_subsets():
    layers = [nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1), nn.Flatten(), nn.Linear(4 * 8 * 8, 5)]
    assert not accepts_subsets(Backbone(nn.Sequential(*layers), {"a": "0", "b": "1"}, 8), 1)
    assert accepts_subsets(get_base_model().network.backbone, 3)


def test_sampled_tokens_are_the_frozen_output_of_the_labeled_image(data_root):
    model = get_base_model("test_vit")
    lesson = make_lesson(model, data_root, method=AFAPlus(tokens=0.4), flip=None)
    images, labels = lesson.task.load()
    features = model.network.backbone.forward_features(images, stop=lesson.frozen_stage_count)
    for tokens, label in zip(*next(lesson.make_sampler(32)), strict=True):
        index = (features[:, 0] - tokens[0]).norm(dim=1).argmin()
        assert labels[index] == label
        assert len(tokens.unique(dim=0)) == 5
        assert (tokens[:, None] - features[index]).norm(dim=2).amin(dim=1).max() < 1e-4


def test_frozen_stages_run_no_more_often_with_more_epochs(data_root):
    image_counts = []
    for epochs in (1, 4):
        model, sizes = copy.deepcopy(get_base_model("test_vit")), []
        block = model.network.backbone.model.blocks[0]
        block.register_forward_pre_hook(lambda _, inputs, sizes=sizes: sizes.append(len(inputs[0])))
        assert add_task(
            model, data_root, "first", METHOD, flip=None, epochs=epochs
        ).changed_backbone
        image_counts.append(sum(sizes))
    assert image_counts[0] == image_counts[1]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("backbone", ["test_vit", "test_resnet"])
def test_spilling_to_disk_is_bit_identical(data_root, monkeypatch, backbone, precision):
    base = get_base_model(backbone, precision)
    expected = train_copy(base, data_root, "first", METHOD, flip=None, epochs=1)
    monkeypatch.setattr("everlearn.training.trainer.FEATURE_CACHE_BYTES", 20_000)
    actual = train_copy(base, data_root, "first", METHOD, flip=None, epochs=1)
    assert serialize_state(actual) == serialize_state(expected)


def test_features_that_fit_no_cache_are_computed_again(data_root, monkeypatch):
    base = get_base_model("test_vit")
    expected = train_copy(base, data_root, "first", METHOD, flip=None)
    monkeypatch.setattr("everlearn.training.trainer.FEATURE_CACHE_BYTES", 20_000)
    monkeypatch.setattr("everlearn.data.dataset.MAX_CACHE_BYTES", 20_000)
    actual = train_copy(base, data_root, "first", METHOD, flip=None)
    torch.testing.assert_close(
        actual.network.backbone.state_dict(), expected.network.backbone.state_dict()
    )


@pytest.mark.parametrize(
    ("backbone", "method", "options"),
    [
        ("test_vit", AFAPlus(tokens=0), {}),
        ("test_vit", AFAPlus(visual_weight=1), {}),
        ("test_vit", AFAPlus(strength=0), {}),
        ("test_vit", AFAPlus(), {"flip": True}),
        ("test_vit", AFAPlus(), {"min_crop": 0.5}),
        ("test_vit", AFAPlus(), {"freeze": "none"}),
    ],
)
def test_steps_run_on_images_where_features_cannot_serve(data_root, backbone, method, options):
    lesson = make_lesson(
        get_base_model(backbone), data_root, "first", method, **{"flip": None} | options
    )
    assert lesson.input_stage == 0
