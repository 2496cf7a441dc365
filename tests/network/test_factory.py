"""Every backbone family trains with every method."""

from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import timm
import torch
import torchvision
from helpers import mark_slow_except
from methods.harness import find_changed_tensors, train_copy
from torch import nn

import everlearn
from everlearn import ModelError, OutOfMemory
from everlearn.methods.registry import BUILT_IN_METHODS
from everlearn.network import factory

# Each is the real architecture, made shallow or narrow where it has no small member.
FAMILIES = {
    "test_resnet": (64, {}),
    "test_convnext": (64, {}),
    "test_efficientnet": (64, {}),
    "mobilenetv3_small_050": (64, {}),
    "test_vit": (32, {}),
    "vit_small_patch14_reg4_dinov2": (28, {"depth": 3, "embed_dim": 48}),
    "swin_tiny_patch4_window7_224": (64, {"depths": (1, 1, 2, 1), "embed_dim": 12}),
    "alexnet": (96, {}),
    "torchvision/vgg11": (64, {}),
}


def reduce_channels(model):
    """Reduce a torchvision AlexNet or VGG to a sixteenth of the channels."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Conv2d):
            channels = max(3, layer.in_channels // 16), layer.out_channels // 16
            replacement = nn.Conv2d(*channels, layer.kernel_size, layer.stride, layer.padding)
        elif isinstance(layer, nn.Linear):
            replacement = nn.Linear(layer.in_features // 16 if layer.in_features > 4096 else 64, 64)
        else:
            continue
        nn.init.kaiming_normal_(replacement.weight)
        model.set_submodule(name, replacement)
    return model


@contextmanager
def patch_small_architecture(name):
    size, overrides = FAMILIES[name]
    create_model, get_model = timm.create_model, torchvision.models.get_model

    def create_timm_model(name, **options):
        model = create_model(name, **options | overrides)
        if name.startswith("mobilenet") and not next(model.parameters()).is_meta:
            # With default batch statistics its random features vanish, and one step diverges.
            torch.optim.swa_utils.update_bn([torch.randn(8, 3, size, size)], model)
        return model

    def create_torchvision_model(name, **options):
        with torch.device("meta"):
            model = get_model(name, **options)
        torch.manual_seed(0)
        return reduce_channels(model)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timm, "create_model", create_timm_model)
        patch.setattr(torchvision.models, "get_model", create_torchvision_model)
        yield


@pytest.fixture(scope="module", params=mark_slow_except(FAMILIES, "test_vit"))
def family_model(request, data_root):
    """A model trained on one task, from random weights."""
    size, _ = FAMILIES[request.param]
    with patch_small_architecture(request.param):
        model = everlearn.create(
            request.param, image_size=size, pretrained=False, device="cpu", precision="float32"
        )
    return train_copy(model, data_root, "second", "features")


@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_every_family_trains_with_every_method(family_model, data_root, method):
    unprotected = ["second"] if method == "si" else []
    model = train_copy(family_model, data_root, "first", method, epochs=1, unprotected=unprotected)
    changed_names = find_changed_tensors(family_model.network.backbone, model.network.backbone)
    assert bool(changed_names) == (method not in ("features", "lda"))
    assert model.evaluate(data_root / "first").accuracy > 0.5


def test_every_family_round_trips_through_save_and_load(family_model, data_root, tmp_path):
    family_model.save(tmp_path / "model")
    with patch_small_architecture(family_model.manifest.backbone):
        loaded = everlearn.load(tmp_path / "model", device="cpu", precision="float32")
    assert loaded.predict(data_root / "second") == family_model.predict(data_root / "second")


@pytest.mark.parametrize(
    ("name", "stage_count"),
    [
        pytest.param("torchvision/vgg11", 5, marks=pytest.mark.slow),
        ("torchvision/densenet121", 5),
        ("mobilenet_v3_small", 5),
        ("regnet_y_400mf", 5),
    ],
)
def test_torchvision_models_are_split_at_resolution_changes(name, stage_count):
    model = everlearn.create(name, image_size=64, pretrained=False, precision="float32")
    backbone, images = model.network.backbone.cpu(), torch.randn(2, 3, 64, 64)
    assert len(backbone.stages) == stage_count
    torch.testing.assert_close(backbone(images), backbone.model(images))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("pit_ti_224", "no stage that returns one tensor"),
        ("hrnet_w18_small", "(can't be split after|run exactly once)"),
        ("squeezenet1_1", "head must be one torch.nn.Linear"),
    ],
)
def test_create_rejects_unsupported_model(name, cause):
    with pytest.raises(ModelError, match=f"{name}.* can't be used.*{cause}"):
        everlearn.create(name, pretrained=False)


def patch_timm(monkeypatch, **overrides):
    """Make timm build smaller models, whose published weights differ from the untrained ones."""
    create_model = timm.create_model

    def create_small_model(name, pretrained=False, **options):
        model = create_model(name, **options | overrides)
        generator = torch.Generator().manual_seed(0)
        for weight in model.parameters() if pretrained else ():
            weight.data += 0.02 * torch.randn(weight.shape, generator=generator)
        return model.eval()

    monkeypatch.setattr(timm, "create_model", create_small_model)


SMALL_VIT = {"img_size": 32, "depth": 2, "embed_dim": 24}
NON_LINEAR_CLASSIFIERS = {
    "resnetv2_50": {"layers": (1, 1, 1, 1), "channels": (32, 32, 64, 64)},
    "caformer_s18": {},
    "efficientvit_m0": {"img_size": 32},
    "deit_tiny_distilled_patch16_224": SMALL_VIT,
    "levit_128s": {"img_size": 32, "depth": (1, 1, 1)},
    "repvit_m0_9": {"depth": (1, 1, 1, 1), "embed_dim": (16, 16, 32, 32)},
    "dla46_c": {},
    "dpn68": {"k_sec": (1, 1, 1, 1)},
}


@pytest.mark.parametrize(
    "name",
    mark_slow_except(NON_LINEAR_CLASSIFIERS, "resnetv2_50", "deit_tiny_distilled_patch16_224"),
)
def test_imagenet_task_has_published_logits(name, monkeypatch, tmp_path):
    patch_timm(monkeypatch, **NON_LINEAR_CLASSIFIERS[name])
    images = torch.randn(2, 3, 32, 32)
    expected = timm.create_model(name, pretrained=True)(images)
    everlearn.create(name, image_size=32).save(tmp_path / "model")
    model = everlearn.load(tmp_path / "model", device="cpu", precision="float32")
    assert list(model.tasks) == ["imagenet"]
    torch.testing.assert_close(model.network(images)[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "name",
    [pytest.param("caformer_s18", marks=pytest.mark.slow), "deit_tiny_distilled_patch16_224"],
)
def test_manifest_without_output_layers_keeps_timm_embedding(name, monkeypatch, tmp_path):
    patch_timm(monkeypatch, **NON_LINEAR_CLASSIFIERS[name])
    images, headless = torch.randn(2, 3, 32, 32), timm.create_model(name, pretrained=True)
    headless.reset_classifier(0)
    everlearn.create(name, image_size=32, pretrained_task=False).save(tmp_path / "model")
    model = everlearn.load(tmp_path / "model", device="cpu", precision="float32")
    assert model.manifest.output_layers == []
    torch.testing.assert_close(model.network.backbone(images), headless(images))


def test_create_explains_unavailable_imagenet_task():
    with pytest.raises(ModelError, match=r"no linear head.*pretrained_task=False"):
        everlearn.create("volo_d1_224", image_size=32)
    assert everlearn.create("volo_d1_224", image_size=32, pretrained_task=False).tasks == {}


def test_dinov3_embedding_matches_timm(monkeypatch, data_root):
    patch_timm(monkeypatch, depth=3, embed_dim=48)
    name, images = "vit_small_patch16_dinov3", torch.randn(2, 3, 48, 48)
    model = everlearn.create(name, image_size=48, device="cpu", precision="float32")
    expected = timm.create_model(name, pretrained=True)(images)
    torch.testing.assert_close(model.network.backbone(images), expected, atol=1e-4, rtol=1e-4)
    assert len(model.network.backbone.stages) == 3
    trained = train_copy(
        train_copy(model, data_root, "second", "features"), data_root, "first", "ewc", epochs=1
    )
    assert find_changed_tensors(model.network.backbone, trained.network.backbone)


@pytest.mark.parametrize(
    "name",
    mark_slow_except(["botnet26t_256", "halonet26t", "lambda_resnet26rpt_256"], "botnet26t_256"),
)
def test_default_size_falls_back_to_published_size(name, monkeypatch):
    create_model = timm.create_model
    published_weights = create_model(name).state_dict()

    def create_pretrained_model(name, **options):
        model = create_model(name, **options)
        model.load_state_dict(published_weights)
        return model

    monkeypatch.setattr(timm, "create_model", create_pretrained_model)
    model = everlearn.create(name)
    assert model.manifest.preprocessing.image_size == 256
    assert list(model.tasks) == ["imagenet"]


def test_published_preprocessing_follows_crop_mode():
    (architecture,) = factory.find_architectures("convnext_tiny.fb_in22k_ft_in1k_384")
    assert architecture.get_preprocessing(384).resize == "squash"


@pytest.mark.parametrize("target", ["timm.create_model", "timm.models.ResNet.get_classifier"])
@pytest.mark.parametrize(
    ("error", "expected_type"),
    [
        (NameError("typo"), NameError),
        (MemoryError(), OutOfMemory),
        (torch.OutOfMemoryError("CUDA out of memory"), OutOfMemory),
    ],
)
def test_bugs_and_out_of_memory_are_not_model_errors(monkeypatch, target, error, expected_type):
    monkeypatch.setattr(target, Mock(side_effect=error))
    with pytest.raises(expected_type):
        everlearn.create("test_resnet", image_size=32)


@pytest.mark.slow
def test_stage_with_multiple_outputs_merges_with_next(data_root):
    model = everlearn.create("selecsls42", image_size=64, pretrained=False)
    assert len(model.network.backbone.stages) < len(model.network.backbone.model.feature_info)
    assert train_copy(model, data_root, "second", "features").tasks == {"second": ["dog", "eel"]}
