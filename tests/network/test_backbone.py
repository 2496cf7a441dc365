"""A backbone run in stages matches the unsplit model."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch

import everlearn
from everlearn.network.backbone import Backbone


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet"])
def test_stages_and_pretrained_head_match_unsplit_model(name):
    network = everlearn.create(name, precision="float32", device="cpu").network
    images = torch.randn(2, 3, 160, 160)
    expected = timm.create_model(name).eval()(images)
    for frozen_stage_count in range(len(network.backbone.stages)):
        features = network.backbone.forward_features(images, stop=frozen_stage_count)
        (logits,) = network.compute_activations(features, frozen_stage_count).logits
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    assert (
        network.backbone.get_trainable_weights().keys()
        == dict(network.backbone.named_parameters()).keys()
    )


@pytest.mark.parametrize("name", [pytest.param("test_resnet", marks=pytest.mark.slow), "test_vit"])
def test_network_compiles_to_one_graph(name):
    network = everlearn.create(name, image_size=32, precision="float32", device="cpu").network
    images = torch.randn(2, 3, 32, 32)
    compiled = torch.compile(network, fullgraph=True, backend="eager")
    assert torch.equal(compiled(images)[0], network(images)[0])
    assert torch.equal(network.backbone(images), network.backbone.model(images))


def test_backbone_forward_hook_fires(model):
    embeddings = []
    model.network.backbone.register_forward_hook(lambda *call: embeddings.append(call[-1]))
    (logits,) = model.network(torch.randn(2, 3, 32, 32))
    assert torch.equal(model.network.heads[0](*embeddings), logits)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_backbone_copy_uses_its_own_weights(clone):
    original = everlearn.create("test_vit", image_size=32, precision="float32", device="cpu")
    backbone, images = original.network.backbone, torch.randn(2, 3, 32, 32)
    expected, copied = backbone(images), clone(backbone)
    assert torch.equal(copied(images), expected)
    copied.model.cls_token = torch.nn.Parameter(torch.randn_like(copied.model.cls_token))
    assert not torch.equal(copied(images), expected)
    assert torch.equal(backbone(images), expected)
    assert list(copied.state_dict()) == [f"model.{name}" for name in backbone.model.state_dict()]


def test_vit_feature_grid_contains_patch_tokens():
    backbone = everlearn.create("test_vit", image_size=48, device="cpu").network.backbone
    tokens = backbone.forward_features(torch.randn(2, 3, 48, 48))
    assert tokens.shape == (2, 10, 64)
    assert torch.equal(backbone.to_feature_grid(tokens)[:, :, 1, 0], tokens[:, 4])


def test_alexnet_split_matches_paper():
    backbone = everlearn.create("alexnet", pretrained=False, device="cpu").network.backbone
    assert backbone.stages == ["conv1", "conv2", "conv3", "conv4", "conv5"]
    assert backbone.forward_features(torch.zeros(1, 3, 224, 224)).shape == (1, 256, 6, 6)
    shared_classifier = [weight.shape for weight in backbone.get_trainable_weights(5).values()]
    assert shared_classifier == [(4096, 9216), (4096,), (4096, 4096), (4096,)]


def test_default_backbone_matches_timm_without_final_patch_mlp():
    model = everlearn.create(precision="float32", device="cpu")
    size, backbone = model.manifest.preprocessing.image_size, model.network.backbone
    reference = timm.create_model(model.manifest.backbone, img_size=size).eval()
    for name, weight in backbone.model.named_parameters():
        if name.endswith("gamma"):  # Layer scales start near 0, which would hide the blocks.
            weight.fill_(1)
    reference.load_state_dict(backbone.model.state_dict())

    images, tokens = torch.randn(2, 3, size, size), []
    backbone.model.blocks[-1].mlp.register_forward_pre_hook(lambda _, x: tokens.append(x[0].shape))
    torch.testing.assert_close(
        model.network.backbone(images), reference(images), atol=1e-4, rtol=1e-4
    )
    assert size == 224
    assert tokens == [(2, 1, 384)]
    assert model.tasks == {}


@pytest.mark.parametrize(
    ("name", "expected_stages"),
    [("resnet18", ["layer3", "layer4"]), ("vit_tiny_patch16_224", ["9", "10", "11"])],
)
def test_auto_freeze_trains_last_third_up_to_three_stages(name, expected_stages):
    backbone = everlearn.create(name, image_size=32, device="cpu").network.backbone
    stages = backbone.stages[backbone.count_frozen_stages("auto") :]
    assert [stage.removeprefix("blocks.") for stage in stages] == expected_stages


def test_tracing_leaves_other_threads_running(model):
    images, actual = torch.randn(1, 3, 32, 32), []

    class Traced(torch.nn.Sequential):
        def forward(self, x):
            with ThreadPoolExecutor(1) as pool:
                actual.append(pool.submit(model.network, images).result())
            return super().forward(x)

    Backbone(Traced(torch.nn.Conv2d(3, 4, 8), torch.nn.Flatten()), {"a": "0"}, 8)
    torch.testing.assert_close(actual, [model.network(images)])
