"""ONNX Runtime's predictions match `Model.predict`."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import draw_polygons, mark_slow_except
from methods.harness import get_base_model, get_trained_model, train_copy

import everlearn
from everlearn.data.decoding import decode_image
from everlearn.data.transforms import crop_centers


def run_onnx(onnx_path, paths):
    session = onnxruntime.InferenceSession(onnx_path)
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["everlearn"])
    pixels = (
        decode_image(path, metadata["short_side"], metadata["interpolation"], 0, metadata["resize"])
        for path in paths
    )
    crops = crop_centers(map(torch.from_numpy, pixels), metadata["image_size"]).numpy()
    names = [output.name for output in session.get_outputs()]
    return metadata, dict(zip(names, session.run(None, {"images": crops}), strict=True))


def assert_probabilities_match(model, metadata, outputs, paths):
    assert {task["name"]: task["classes"] for task in metadata["tasks"]} == model.tasks
    for head_index, (task, classes) in enumerate(model.tasks.items()):
        predictions = model.predict(paths, task, top=len(classes))
        by_label = [
            {candidate.label: candidate.probability for candidate in a.top} for a in predictions
        ]
        expected = [[row[label] for label in classes] for row in by_label]
        np.testing.assert_allclose(outputs[f"probabilities_{head_index}"], expected, atol=1e-4)


@pytest.mark.parametrize("backbone", mark_slow_except(["test_resnet", "test_vit"], "test_resnet"))
def test_onnx_task_inference_and_predictions_match_predict(run_cli, data_root, tmp_path, backbone):
    model = train_copy(get_base_model(backbone), data_root, "first", "lwf")
    model = train_copy(
        model, data_root, "second", "features", own_normalisation=backbone == "test_vit"
    )
    model.save(tmp_path / "model")
    exit_code, output, errors = run_cli(
        "export", tmp_path / "model", tmp_path / "zoo.onnx", "--json"
    )
    assert exit_code == 0, errors
    assert json.loads(output)["tasks"] == ["imagenet", "first", "second"]
    assert errors == ""
    assert b"everlearn/network" not in (tmp_path / "zoo.onnx").read_bytes()

    all_paths = sorted(data_root.glob("*/test/*/0.png"))
    for paths in (all_paths[:1], all_paths):
        metadata, outputs = run_onnx(tmp_path / "zoo.onnx", paths)
        assert_probabilities_match(model, metadata, outputs, paths)
        for row, actual in enumerate(model.predict(paths)):
            task = metadata["tasks"][outputs["task"][row]]
            expected = (
                task["name"],
                task["classes"][outputs["label"][row]],
                outputs["unfamiliar"][row],
            )
            assert expected == (actual.task, actual.label, actual.unfamiliar)
            assert outputs["probability"][row] == pytest.approx(actual.probability, abs=1e-4)
    assert set(outputs["task"]) == {1, 2}
    assert set(outputs["unfamiliar"]) == {False, True}


@pytest.mark.slow
def test_export_omits_task_outputs_if_task_inference_is_unavailable(data_root, tmp_path):
    module = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 8, 8), torch.nn.Flatten(), torch.nn.Linear(64, 2)
    )
    normalization = {"mean": [0.5] * 3, "std": [0.5] * 3}
    model = everlearn.from_module(module, ["a", "b"], task="own", image_size=32, **normalization)
    assert model.export(tmp_path / "a.onnx").outputs[:3] == ["task", "label", "probability"]
    model.add("second", data_root / "second", method="features")
    assert model.export(tmp_path / "a.onnx").outputs == [
        "probabilities_0",
        "probabilities_1",
        "similarities",
        "distances",
    ]


def test_export_rejects_invalid_output_path(run_cli, data_root, tmp_path):
    get_trained_model(data_root, "features", "first").save(tmp_path / "model")
    for name in ["model/model.json", "missing/zoo.onnx"]:
        exit_code, _, errors = run_cli("export", tmp_path / "model", tmp_path / name)
        assert exit_code == 1, errors
        assert "ends in .onnx" in errors


@pytest.mark.parametrize("resize", mark_slow_except(["stretch", "quick", "exact"], "stretch"))
def test_documented_example_matches_predict(model, tmp_path, monkeypatch, capsys, resize):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    update = {"resize": resize, "short_side": 32 if resize == "stretch" else 36}
    preprocessing = model.manifest.preprocessing.model_copy(update=update)
    manifest = model.manifest.model_copy(update={"preprocessing": preprocessing})
    model = everlearn.Model(replace(model.state, manifest=manifest))
    model.export("zoo.onnx")
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"

    page = (Path(everlearn.__file__).parents[2] / "docs/export.md").read_text("utf-8")
    (example,) = re.findall("```python\n(.*?)```", page, re.DOTALL)
    for size in [(40, 40), (1601, 900), (75, 333), (2000, 151)]:
        draw_polygons(np.random.default_rng(0)).resize(size).save("gull.jpg")
        exec(example, {})
        (expected,) = model.predict("gull.jpg")
        output, _, probability = capsys.readouterr().out.rpartition(" ")
        assert output == f"imagenet {expected.label}"
        assert float(probability) == pytest.approx(expected.probability, rel=1e-4)
