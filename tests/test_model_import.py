"""An imported classifier gives the same predictions as its source module."""

import json
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from datetime import UTC, datetime
from http import HTTPMethod
from pathlib import Path, PureWindowsPath
from zipfile import ZipFile

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from helpers import mark_slow_except
from methods.harness import find_changed_tensors, train_copy
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import update_bn
from torchvision import transforms

import everlearn
from everlearn import DataError, ModelError, SettingsError
from everlearn.data.class_names import parse_class_names
from everlearn.network import factory

CLASS_NAMES = ["cat", "ant", "bee"]
NORMALIZATION = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.25)}
CPU_OPTIONS = {"device": "cpu", "precision": "float32"}
IMPORT_OPTIONS = {"task": "pets", "image_size": 32, **NORMALIZATION, **CPU_OPTIONS}


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    """Noise images, sensitive to a 1-pixel shift and large enough for JPEG draft decoding."""
    root, rng = tmp_path_factory.mktemp("noise"), np.random.default_rng(0)
    for index, shape in enumerate([(333, 500), (500, 377), (90, 411), (30, 31)]):
        coarse = Image.fromarray(rng.integers(256, size=(20, 20, 3), dtype=np.uint8))
        coarse.resize(shape).save(root / f"{index}.jpg")
    return sorted(root.iterdir())


def calibrate_random_weights(module, size, channel_count=3):
    """Fit batch norm statistics and scale the head, so that predictions depend on the input."""
    images = F.interpolate(torch.randn(8, channel_count, 20, 20), size, mode="bicubic")
    update_bn([images], module)
    head = [layer for layer in module.modules() if isinstance(layer, nn.Linear)][-1]
    head.weight.data /= module.eval()(images).std().item()
    return module.eval()


def make_transform(*steps):
    return transforms.Compose(
        [*steps, transforms.ToTensor(), transforms.Normalize(**NORMALIZATION)]
    )


@torch.no_grad()
def assert_same_predictions(model, module, transform, image_paths):
    expected = module(torch.stack([transform(Image.open(path)) for path in image_paths])).softmax(
        dim=1
    )
    predictions = [
        {g.label: g.probability for g in a.top} for a in model.predict(image_paths, top=3)
    ]
    assert expected.std(dim=0).max() > 0.02
    actual = torch.tensor(
        [[prediction[name] for name in CLASS_NAMES] for prediction in predictions]
    )
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


@pytest.fixture
def source_module(tmp_path):
    torch.manual_seed(0)
    module = calibrate_random_weights(timm.create_model("test_resnet", num_classes=3), 160)
    torch.save(module.state_dict(), tmp_path / "pets.pth")
    (tmp_path / "names.txt").write_text("\n".join(CLASS_NAMES))
    return module


def make_import_arguments(tmp_path, *extra_arguments, backbone="test_resnet"):
    options = ["--backbone", backbone, "--classes", tmp_path / "names.txt"]
    return ["import", tmp_path / "model", tmp_path / "pets.pth", *options, *extra_arguments]


def test_timm_checkpoint_matches_timm_predictions(run_cli, source_module, image_paths, tmp_path):
    exit_code, output, _ = run_cli(*make_import_arguments(tmp_path, "--json"))
    assert exit_code == 0
    assert json.loads(output)["task"] == "pets"
    assert json.loads(output)["classes"] == CLASS_NAMES
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(source_module))
    assert_same_predictions(
        everlearn.load(tmp_path / "model", **CPU_OPTIONS), source_module, transform, image_paths
    )


@pytest.mark.parametrize(
    "name", mark_slow_except(["mobilenet_v3_small", "efficientnet_b0"], "mobilenet_v3_small")
)
def test_torchvision_checkpoint_matches_torchvision_predictions(
    run_cli, source_module, image_paths, tmp_path, name
):
    module = calibrate_random_weights(torchvision.models.get_model(name, num_classes=3), 224)
    torch.save(module.state_dict(), tmp_path / "pets.pth")
    assert run_cli(*make_import_arguments(tmp_path, backbone=name))[0] == 0
    transform = torchvision.models.get_model_weights(name).IMAGENET1K_V1.transforms()
    assert_same_predictions(
        everlearn.load(tmp_path / "model", **CPU_OPTIONS), module, transform, image_paths
    )


def test_import_keeps_custom_preprocessing(run_cli, source_module, image_paths, tmp_path):
    preprocessing_flags = ["--image-size", 48, "--squash", "--interpolation", "bilinear"]
    _, output, _ = run_cli(
        *make_import_arguments(
            tmp_path,
            *preprocessing_flags,
            "--mean",
            *NORMALIZATION["mean"],
            "--std",
            *NORMALIZATION["std"],
        )
    )
    assert "Resize((48, 48), bilinear)" in output
    model = everlearn.load(tmp_path / "model", **CPU_OPTIONS)
    assert_same_predictions(
        model, source_module, make_transform(transforms.Resize((48, 48))), image_paths
    )


def add_prefix(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda w: {"state_dict": add_prefix("module.", w), "args": Namespace(lr=0.1), "epoch": 3},
        lambda w: {"model_state_dict": add_prefix("_orig_mod.", w), "optimizer_state_dict": {}},
        lambda w: {"state_dict": add_prefix("net.", w) | {"criterion.weight": torch.ones(3)}},
        lambda w: {"model": {name: value.double() for name, value in w.items()}},
        lambda w: {"model": "resnet", "net": w, "best": np.float64(0.9), "out": Path("runs")},
        lambda w: {"ema": add_prefix("module.", w) | {"n_averaged": torch.tensor(2)}},
        None,
    ],
)
def test_import_accepts_common_checkpoint_layouts(source_module, tmp_path, wrap):
    path = tmp_path / ("saved.ckpt" if wrap else "saved.safetensors")
    weights = source_module.state_dict()
    torch.save(wrap(weights), path) if wrap else safetensors.torch.save_file(weights, path)
    model = everlearn.from_checkpoint(path, "test_resnet", CLASS_NAMES, task="pets", **CPU_OPTIONS)
    images = torch.randn(2, 3, 160, 160)
    torch.testing.assert_close(model.network(images)[0], source_module(images), atol=1e-4, rtol=0)


class AttributeDict(dict):
    pass


def test_checkpoint_metadata_is_ignored(source_module, tmp_path):
    scalars = [np.dtype(exit_code).type(1) for exit_code in "?bBhHiIlLefdgFDSU"]
    metadata = {
        "paths": {Path("runs"): PureWindowsPath("C:/runs")},
        "scalars": dict.fromkeys(scalars) | {"values": scalars, "array": np.array(["a", None])},
        "history": defaultdict(list, loss=[0.5], recent=deque([1, 2], maxlen=5)),
        "config": AttributeDict(nested=OrderedDict(a=range(3)), method=HTTPMethod.GET),
        "versions": (torch.__version__, datetime.now(UTC), np.random.default_rng(0)),
        "loss": nn.CrossEntropyLoss(torch.ones(3)),
    }
    torch.save(defaultdict(dict, metadata, model=source_module.state_dict()), tmp_path / "pets.pth")
    model = everlearn.from_checkpoint(
        tmp_path / "pets.pth", "test_resnet", CLASS_NAMES, **IMPORT_OPTIONS
    )
    assert torch.equal(model.network.heads[0].weight, source_module.fc.weight)


def test_checkpoint_runs_no_code(source_module, tmp_path):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    torch.save({"model": source_module.state_dict(), "log": FileCreator()}, tmp_path / "pets.pth")
    assert everlearn.from_checkpoint(
        tmp_path / "pets.pth", "test_resnet", CLASS_NAMES, **IMPORT_OPTIONS
    ).tasks
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("name", "head"), [("test_resnet", "fc"), ("torchvision/mobilenet_v2", "classifier.1")]
)
def test_import_dropout_linear_head(name, head):
    module = factory.find_architectures(name)[0].build(32, num_classes=3)
    linear = module.get_submodule(head)
    module.set_submodule(head, nn.Sequential(nn.Dropout(), linear))
    images = torch.randn(2, 3, 32, 32)
    expected = calibrate_random_weights(module, 32)(images)
    model = everlearn.from_checkpoint(module.state_dict(), name, CLASS_NAMES, **IMPORT_OPTIONS)
    torch.testing.assert_close(model.network(images)[0], expected, atol=1e-3, rtol=1e-3)


def test_import_rejects_head_with_hidden_layer(source_module):
    embedding_dim = source_module.fc.in_features
    source_module.fc = nn.Sequential(
        nn.Linear(embedding_dim, embedding_dim), nn.ReLU(), source_module.fc
    )
    with pytest.raises(ModelError, match=r"lacks fc\.weight"):
        everlearn.from_checkpoint(
            source_module.state_dict(), "test_resnet", CLASS_NAMES, **IMPORT_OPTIONS
        )


@pytest.mark.parametrize("source", ["checkpoint", "module"])
def test_import_one_logit_head(source, tmp_path):
    module = calibrate_random_weights(timm.create_model("test_resnet", num_classes=1), 32)
    names, images, options = ["ok", "defect"], torch.randn(4, 3, 32, 32), {}
    if source == "module":
        options["module"] = nn.Sequential(module, nn.Sigmoid(), nn.Flatten(0))
        model = everlearn.from_module(classes=names, **options, **IMPORT_OPTIONS)
    else:
        model = everlearn.from_checkpoint(
            module.state_dict(), "test_resnet", names, **IMPORT_OPTIONS
        )
    model.save(tmp_path / "model")
    (logits,) = everlearn.load(tmp_path / "model", **options, **CPU_OPTIONS).network(images)
    expected = module(images).sigmoid()
    torch.testing.assert_close(logits.softmax(1)[:, 1:], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["test_resnet", "test_nfnet", "torchvision/mobilenet_v3_small"])
def test_import_one_input_channel(run_cli, source_module, image_paths, tmp_path, name):
    torch.manual_seed(0)
    module = factory.find_architectures(name)[0].build(32, input_channels=1, num_classes=3)
    torch.save(
        calibrate_random_weights(module, 32, channel_count=1).state_dict(), tmp_path / "pets.pth"
    )
    options = ["--image-size", 32, "--squash", "--interpolation", "bilinear", "--std", 0.25]
    _, _, errors = run_cli(
        *make_import_arguments(tmp_path, *options, "--mean", 0.4, 0.5, 0.6, backbone=name)
    )
    assert "one input channel" in errors
    _, output, _ = run_cli(*make_import_arguments(tmp_path, *options, "--mean", 0.4, backbone=name))
    assert "Grayscale()" in output
    luma = torch.tensor([[0.299, 0.587, 0.114]])  # Pillow's, without its rounding to 8 bits.
    steps = [transforms.Resize((32, 32)), transforms.ToTensor()]
    transform = transforms.Compose([*steps, lambda x: (torch.tensordot(luma, x, 1) - 0.4) / 0.25])
    assert_same_predictions(
        everlearn.load(tmp_path / "model", **CPU_OPTIONS), module, transform, image_paths
    )


def test_import_reads_numpy_1_checkpoint(source_module, tmp_path):
    saved = {"model": source_module.state_dict(), "best": np.float64(0.9), "seen": np.zeros(2)}
    torch.save(saved, tmp_path / "new.pth")
    path = tmp_path / "old.pth"
    with ZipFile(tmp_path / "new.pth") as new, ZipFile(path, "w") as old:
        assert b"numpy._core." in new.read("new/data.pkl")
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core.", b"numpy.core."))
    model = everlearn.from_checkpoint(path, "test_resnet", CLASS_NAMES, **IMPORT_OPTIONS)
    assert torch.equal(model.network.heads[0].weight.cpu(), source_module.fc.weight)


@pytest.mark.parametrize(("name", "value"), [("temperature", [1.5]), ("mean", [124, 116, 104])])
def test_import_rejects_unknown_wrapper_weights(source_module, name, value):
    weights = add_prefix("model.", source_module.state_dict()) | {name: torch.tensor(value)}
    with pytest.raises(ModelError, match=f"unknown {name}"):
        everlearn.from_checkpoint(weights, "test_resnet", CLASS_NAMES, **IMPORT_OPTIONS)


def test_invalid_import_is_rejected_and_writes_nothing(run_cli, source_module, tmp_path):
    assert (
        "doesn't fit test_vit" in run_cli(*make_import_arguments(tmp_path, backbone="test_vit"))[2]
    )
    assert (
        "short_side can't be less"
        in run_cli(*make_import_arguments(tmp_path, "--short-side", 20))[2]
    )
    assert (
        "greater than or equal to 0.0001"
        in run_cli(*make_import_arguments(tmp_path, "--std", 1, 0, 1))[2]
    )
    assert "by 255" in run_cli(*make_import_arguments(tmp_path, "--mean", 124, 116, 104))[2]
    (tmp_path / "names.txt").write_text("cat\nant")
    assert "with 2 classes" in run_cli(*make_import_arguments(tmp_path))[2]
    torch.save(nn.Linear(2, 2), tmp_path / "pets.pth")
    assert "could run code" in run_cli(*make_import_arguments(tmp_path))[2]
    assert not (tmp_path / "model").exists()


def test_import_requires_key_for_multiple_state_dicts(run_cli, source_module, tmp_path):
    other = timm.create_model("test_resnet", num_classes=3).state_dict()
    torch.save({"best": source_module.state_dict(), "last": other}, tmp_path / "pets.pth")
    assert "'best', 'last'. Choose one with --key" in run_cli(*make_import_arguments(tmp_path))[2]
    assert run_cli(*make_import_arguments(tmp_path, "--key", "best"))[0] == 0
    assert torch.equal(
        everlearn.load(tmp_path / "model", **CPU_OPTIONS).network.heads[0].weight,
        source_module.fc.weight,
    )


def test_import_does_not_overwrite_model(run_cli, source_module, tmp_path):
    assert [run_cli(*make_import_arguments(tmp_path))[0] for _ in range(2)] == [0, 1]


def test_uncalibrated_imported_task_is_reported(source_module, data_root):
    model = everlearn.from_checkpoint(
        source_module.state_dict(), "test_resnet", CLASS_NAMES, **IMPORT_OPTIONS
    )
    model = train_copy(model, data_root, "second", "lwf", samples={})
    with pytest.raises(SettingsError, match="calibrate"):
        model.predict(data_root / "first")
    with pytest.raises(SettingsError, match="60 images or more"):
        model.add("pets", data_root / "third", extend=True)
    model.calibrate(data_root / "first", "pets")
    assert model.evaluate(data_root / "first", "pets").sent_to_own_task > 0.65  # Random weights.


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffb, c \r\n\r\né\r\n007\r\n".encode()),
        ("a.txt", "b, c\ne\u0301\n007".encode("utf-16")),
        ("a.csv", '"b, c",,\né,,\n007,,\n'.encode()),
        ("a.csv", '1,é\n0,"b, c"\n2,007\n'.encode()),
        ("a.csv", '"0";"b,\xa0c"\n"1";"é"\n"2";"007"\n'.encode()),
        ("a.txt", "0 b, c\n2 007\n1 é".encode()),
        ("a.txt", "é 1\nb, c 0\n007 2".encode()),
        ("a.txt", "é\t1\nb, c\t0\n007\t2".encode()),
        ("a.json", '["b, c", "é", "007"]'.encode()),
        ("a.json", '{"007": 2, "b, c": 0, "é": 1}'.encode()),
        ("a.json", '{"2": "007", "0": "b, c", "1": "é"}'.encode()),
    ],
)
def test_parse_class_names_accepts_common_formats(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert parse_class_names(tmp_path / name) == ["b, c", "é", "007"]


def test_parse_class_names_rejects_ambiguous_input(data_root, tmp_path):
    assert parse_class_names(data_root / "first") == ["ant", "bee", "cat"]
    (tmp_path / "notes.txt").write_text("20 euros\n5 euros")
    assert parse_class_names(tmp_path / "notes.txt") == ["20 euros", "5 euros"]
    (tmp_path / "notes.txt").write_text("grade 1\ngrade 0")
    assert parse_class_names(tmp_path / "notes.txt") == ["grade 1", "grade 0"]
    assert parse_class_names({"b": np.int64(1), "a": np.int64(0)}) == ["a", "b"]
    with pytest.raises(DataError, match="Either side"):
        parse_class_names({2: 0, 0: 1, 1: 2})
    with pytest.raises(DataError, match="in the order"):
        parse_class_names({"a", "b"})
    for name in ["c2", "c10"]:
        (tmp_path / name).mkdir()
    for names, message in [(tmp_path, "differently"), (["a", "a"], "twice"), ({"a": 1}, "from 0")]:
        with pytest.raises(DataError, match=message):
            parse_class_names(names)


class CustomNet(nn.Module):
    """Has reused modules, in-place and functional activations, and a log-softmax output."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.pool, self.act = nn.MaxPool2d(2), nn.SiLU(inplace=True)
        self.hidden, self.out = nn.Linear(8 * 8 * 8, 16), nn.Linear(16, 3, bias=False)

    def forward(self, x, raw=False):
        batch_size = x.size(0)
        x = self.pool(self.act(self.conv2(self.pool(self.act(self.conv1(x))))))
        logits = self.out(F.relu(self.hidden(x.view(batch_size, -1))))
        return logits if raw else F.log_softmax(logits, dim=1)


@pytest.mark.parametrize("split_options", [{}, {"stages": ["conv1", "conv2"], "head": "out"}])
def test_custom_module_imports_trains_and_reloads(image_paths, data_root, tmp_path, split_options):
    torch.manual_seed(0)
    module = calibrate_random_weights(CustomNet(), 32).train()
    model = everlearn.from_module(
        module, CLASS_NAMES, short_side=36, **split_options, **IMPORT_OPTIONS
    )
    assert module.training
    assert isinstance(module.out, nn.Linear)
    transform = make_transform(transforms.Resize(36), transforms.CenterCrop(32))
    assert_same_predictions(model, module, transform, image_paths)

    updated = train_copy(model, data_root, "second", "afa-plus", samples={})
    assert find_changed_tensors(model.network.backbone, updated.network.backbone)
    updated.save(tmp_path / "model")
    with pytest.raises(ModelError, match=r"module=CustomNet"):
        everlearn.load(tmp_path / "model")
    different_module = CustomNet()
    different_module.act = nn.Tanh()
    with pytest.raises(ModelError, match="output differs"):
        everlearn.load(tmp_path / "model", module=different_module)
    loaded = everlearn.load(tmp_path / "model", module=CustomNet(), **CPU_OPTIONS)
    assert loaded.predict(image_paths, loaded.tasks) == updated.predict(image_paths, updated.tasks)


def test_one_channel_module_trains_and_loads(data_root, image_paths, tmp_path):
    module, gray = CustomNet(), torch.randn(2, 1, 32, 32)
    module.conv1 = nn.Conv2d(1, 8, 3, padding=1)
    model = everlearn.from_module(
        module, CLASS_NAMES, **IMPORT_OPTIONS | {"mean": [0.5], "std": [0.2]}
    )
    (logits,) = model.network(gray.expand(-1, 3, -1, -1))
    torch.testing.assert_close(logits, module(gray, raw=True))
    model = train_copy(model, data_root, "second", "afa-plus", samples={})
    model.save(tmp_path / "model")
    loaded = everlearn.load(tmp_path / "model", module=module, **CPU_OPTIONS)
    assert loaded.predict(image_paths, "pets") == model.predict(image_paths, "pets")


def test_imported_module_compiles_to_one_graph():
    network = everlearn.from_module(CustomNet(), CLASS_NAMES, **IMPORT_OPTIONS).network
    images = torch.randn(2, 3, 32, 32)
    compiled = torch.compile(network, fullgraph=True, backend="eager")
    assert torch.equal(compiled(images)[0], network(images)[0])


def test_stage_does_not_modify_its_input():
    backbone = everlearn.from_module(CustomNet(), CLASS_NAMES, **IMPORT_OPTIONS).network.backbone
    shared = backbone.forward_features(torch.randn(2, 3, 32, 32), stop=1)
    assert torch.equal(backbone.forward_features(shared, 1), backbone.forward_features(shared, 1))


class SqueezingNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, 2), nn.AdaptiveAvgPool2d(1)
        )
        self.fc = nn.Linear(8, 3)

    def forward(self, x):
        self.features = self.body(x)
        return self.fc(self.features.squeeze()), self.features


def test_module_may_squeeze_store_and_return_features(image_paths, data_root):
    module = SqueezingNet()
    module(torch.randn(2, 3, 32, 32))
    model = train_copy(
        everlearn.from_module(module, CLASS_NAMES, **IMPORT_OPTIONS),
        data_root,
        "second",
        "lwf",
        samples={},
    )
    unbatched, batched = (
        model.predict(image_paths[0], "pets")[0],
        model.predict(image_paths, "pets")[0],
    )
    assert unbatched.probability == pytest.approx(batched.probability, abs=1e-5)


@pytest.mark.slow
def test_squeezing_module_exports_for_single_image(tmp_path):
    everlearn.from_module(SqueezingNet(), CLASS_NAMES, **IMPORT_OPTIONS).export(tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    (prediction,) = session.run(["probabilities_0"], {"images": np.zeros((1, 32, 32, 3), np.uint8)})
    assert prediction.shape == (1, 3)


class CenteringNet(SqueezingNet):
    def __init__(self):
        super().__init__()
        self.center = torch.full((3, 1, 1), 0.5)

    def forward(self, x):
        return super().forward(x - self.center)


def test_unregistered_tensor_moves_with_network():
    network = everlearn.from_module(CenteringNet(), CLASS_NAMES, **IMPORT_OPTIONS).network.to(
        "meta"
    )
    assert network.backbone.model.center.is_meta


class ScaledNet(CustomNet):
    def forward(self, x):
        return 3 * super().forward(x, raw=True)


class BranchingNet(CustomNet):
    def forward(self, x):
        return super().forward(x if x.ndim == 4 else x[None])


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (ScaledNet, {}, "its head's logits"),
        (BranchingNet, {}, "Sequential"),
        (CustomNet, {"stages": ["conv9"]}, "no submodule 'conv9'"),
        (CustomNet, {"stages": ["pool"]}, "'pool' doesn't run exactly once"),
        (CustomNet, {"head": "conv2"}, "must be one torch.nn.Linear"),
        (CustomNet, {"classes": ["a", "b"]}, "3 outputs, for 2 class names"),
    ],
)
def test_from_module_rejects_unsupported_module(module, options, message):
    with pytest.raises(ModelError, match=message):
        everlearn.from_module(module(), **{"classes": CLASS_NAMES} | options | IMPORT_OPTIONS)


def test_parameterless_last_stage_unfreezes_previous_stage(data_root):
    module = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))
    model = everlearn.from_module(module, CLASS_NAMES, stages=["0", "1"], **IMPORT_OPTIONS)
    updated = train_copy(model, data_root, "second", "lwf", samples={})
    assert find_changed_tensors(model.network.backbone, updated.network.backbone)


def test_calibrate_counts_each_image_once(source_module, data_root):
    model = everlearn.from_checkpoint(
        source_module.state_dict(), "test_resnet", CLASS_NAMES, **IMPORT_OPTIONS
    )
    for split in ["train", "test", "train"]:
        model.calibrate(data_root / "first" / split)
    assert model.state.statistics.counts.sum() == 30 + 12
