"""Predicting from an exported file, in float32 and in int8."""

import copy
import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import draw_polygons
from methods.harness import get_base_model

import everlearn
from everlearn import ModelError, SettingsError, onnx_int8

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["test_resnet", "test_vit"])
def model(request, data_root):
    model = copy.copy(get_base_model(request.param))
    if request.param == "test_resnet":
        model = everlearn.create(
            "test_resnet", image_size=48, center_crop=True, precision="float32", device="cpu"
        )
    for task in ("first", "second"):
        model.add(task, data_root / task, method="lda")
    return model


@pytest.fixture(scope="module")
def onnx_file(model, tmp_path_factory):
    model.export(file := tmp_path_factory.mktemp("onnx") / "model.onnx")
    return file


@pytest.mark.parametrize("task", [None, "first", ["imagenet", "second"]])
def test_predictions_match_the_model_at_any_size(model, onnx_file, data_root, tmp_path, task):
    rng = np.random.default_rng(0)
    for size in [(9, 9), (640, 480), (31, 900), (1500, 200)]:
        draw_polygons(rng).resize(size).save(tmp_path / f"{size}.jpg")
    images = [
        tmp_path,
        data_root / "first/test",
        rng.integers(4000, size=(20, 30), dtype=np.uint16),
    ]
    exported = everlearn.load_onnx(onnx_file)
    assert (exported.tasks, exported.manifest.version) == (model.tasks, model.manifest.version)
    for actual, expected in zip(
        exported.predict(images, task), model.predict(images, task), strict=True
    ):
        assert (actual.path, actual.task, actual.label) == (
            expected.path,
            expected.task,
            expected.label,
        )
        assert actual.probability == pytest.approx(expected.probability, abs=1e-3)
        assert actual.ood_score == pytest.approx(expected.ood_score, abs=1e-2)


def test_command_imports_no_torch(onnx_file, data_root):
    program = (
        "import sys; sys.modules['torch'] = None; from everlearn.cli import main; sys.exit(main())"
    )
    arguments = [
        "predict",
        onnx_file,
        data_root / "second/test/eel/0.png",
        "--task",
        "second",
        "--json",
    ]
    output = subprocess.check_output([sys.executable, "-c", program, *arguments])
    assert json.loads(output)[0]["label"] == "eel"


def test_damaged_and_foreign_files_are_rejected(onnx_file, tmp_path):
    content = onnx_file.read_bytes()
    for changed, message in [
        (content[:1000], "is damaged"),
        (content.replace(b"has_statistics", b"had_statistics"), "Export the model again"),
    ]:
        (tmp_path / "model.onnx").write_bytes(changed)
        with pytest.raises(ModelError, match=message):
            everlearn.load_onnx(tmp_path / "model.onnx")
    with pytest.raises(ModelError, match="Can't read"):
        everlearn.load_onnx(tmp_path / "missing.onnx")


def test_int8_is_checked_and_independent_of_the_batch(model, onnx_file, data_root, tmp_path):
    result = model.export(
        tmp_path / "int8.onnx", int8=True, check=data_root / "first", max_drop=0.2
    )
    assert result.bytes < onnx_file.stat().st_size
    exported = everlearn.load_onnx(tmp_path / "int8.onnx")
    predictions = exported.predict(data_root / "first/test", "first")
    is_correct = [each.label == each.path.split("/")[-2] for each in predictions]
    assert (result.int8.images, result.int8.accuracy) == (12, np.mean(is_correct))
    (alone,) = exported.predict(predictions[0].path, "first")
    assert alone.ood_score == pytest.approx(predictions[0].ood_score, abs=1e-4)


def test_int8_that_loses_accuracy_is_not_written(
    model, onnx_file, data_root, tmp_path, monkeypatch
):
    with pytest.raises(SettingsError, match="go together"):
        model.export(tmp_path / "int8.onnx", int8=True)
    bias = model.network.heads[1].bias.numpy()
    damaged = onnx_file.read_bytes().replace(bias.tobytes(), np.float32([1e4, 0, 0]).tobytes())
    monkeypatch.setattr(onnx_int8, "_quantize_graph", lambda *_: damaged)
    with pytest.raises(ModelError, match=r"to 33\.3% on 12 images"):
        model.export(tmp_path / "int8.onnx", int8=True, check=data_root / "first")
    assert list(tmp_path.iterdir()) == []
