"""Task-agnostic prediction, and class-incremental extension of a task."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import mark_slow_except, serialize_state, write_class_images, write_task_images
from methods.harness import add_task, get_base_model
from PIL import Image

import everlearn
from everlearn import DataError, SettingsError
from everlearn.methods.registry import BUILT_IN_METHODS

SUBSETS = {"early": ["m", "n", "o"], "late": ["a", "b"], "single": ["z"]}


@pytest.fixture(scope="module")
def subset_root(tmp_path_factory):
    """Write six classes as the task "whole", and the same images as the tasks in `SUBSETS`."""
    root = tmp_path_factory.mktemp("subsets")
    write_task_images(
        root / "whole", [name for names in SUBSETS.values() for name in names], seed=5
    )
    for subset, names in SUBSETS.items():
        for name in names:
            for split in ["train", "test"]:
                shutil.copytree(root / "whole" / split / name, root / subset / split / name)
    return root


@pytest.fixture
def early_model(model, subset_root):
    model.add("early", subset_root / "early", method="features")
    return model


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_task_inference_is_correct_after_backbone_update(
    early_model, subset_root, tmp_path, preset
):
    assert early_model.add(
        "late", subset_root / "late", method="lwf", preset=preset, epochs=2
    ).changed_backbone
    early_model.save(tmp_path)
    model = everlearn.load(tmp_path, precision="float32")
    for task in ["early", "late"]:
        assert model.predict(subset_root / task / "test") == model.predict(
            subset_root / task / "test", task
        )
        result = model.evaluate(subset_root / task)
        assert result.sent_to_own_task == 1
        assert result.accuracy_without_task == result.accuracy


def test_task_inference_uses_one_forward_pass(early_model, subset_root):
    early_model.add("late", subset_root / "late", method="features")
    forward_calls = []
    early_model.network.backbone.model.layer1.register_forward_hook(
        lambda *_: forward_calls.append(1)
    )
    predictions = early_model.predict(subset_root / "whole" / "test")
    assert {prediction.task for prediction in predictions} == {"early", "late"}
    assert len(forward_calls) == 1


def test_duplicate_task_lowers_task_agnostic_accuracy(run_cli, early_model, subset_root, tmp_path):
    shutil.copytree(subset_root / "early" / "test", tmp_path / "twin")
    assert early_model.add("late", subset_root / "late", method="features").resembles == []
    assert early_model.add("twin", tmp_path / "twin", method="features").resembles == ["early"]
    result = early_model.evaluate(subset_root / "early")
    assert result.accuracy_without_task == result.sent_to_own_task < result.accuracy == 1
    early_model.save(tmp_path / "model")
    output = run_cli(
        "evaluate", tmp_path / "model", subset_root / "early", "--precision", "float32"
    )[1]
    assert f"(task-agnostic): {result.accuracy_without_task:.1%}" in output


def test_task_inference_includes_imagenet_only_if_alone_or_calibrated(
    model, subset_root, data_root
):
    image = subset_root / "late" / "test" / "a" / "0.png"
    assert [(a.task, a.unfamiliar) for a in model.predict(image)] == [("imagenet", None)]
    model.add("early", subset_root / "early", method="features")
    assert model.predict(image)[0].task == "early"
    assert model.evaluate(data_root / "imagenet").accuracy_without_task is None

    sample = subset_root / "sample"
    shutil.copytree(subset_root / "late" / "train" / "a", sample / "n01440764")
    assert len(model.calibrate(sample, "imagenet").classes_without_images) == 999
    assert model.predict(image)[0].task == "imagenet"


def test_out_of_distribution_image_is_flagged(run_cli, early_model, subset_root, tmp_path):
    stripes = np.zeros((40, 40, 3), np.uint8)
    stripes[np.arange(40) % 8 < 4] = 255
    Image.fromarray(stripes).save(tmp_path / "stripes.png")
    early_model.save(tmp_path / "model")
    assert (
        "out of distribution" in run_cli("predict", tmp_path / "model", tmp_path / "stripes.png")[1]
    )
    assert (
        sum(
            prediction.unfamiliar
            for prediction in early_model.predict(subset_root / "early" / "test")
        )
        <= 2
    )


def test_temperature_scales_logits(early_model, subset_root):
    (_, task), image = early_model.manifest.tasks, subset_root / "early" / "test" / "m" / "0.png"
    calibrated = [candidate.probability for candidate in early_model.predict(image, top=3)[0].top]
    manifest = early_model.manifest.with_task(task.model_copy(update={"temperature": 2.0}))
    early_model.state = replace(early_model.state, manifest=manifest)
    probabilities_at_2 = torch.tensor(
        [candidate.probability for candidate in early_model.predict(image, top=3)[0].top]
    )
    expected = (probabilities_at_2.log() * 2 / task.temperature).softmax(dim=0)
    assert calibrated == pytest.approx(expected.tolist(), rel=1e-3)


@pytest.mark.parametrize("method", mark_slow_except(BUILT_IN_METHODS, "afa-plus"))
def test_every_method_extends_task_then_adds_another(subset_root, data_root, tmp_path, method):
    root = shutil.copytree(subset_root, tmp_path / "data")
    shutil.copytree(data_root / "imagenet", root / "imagenet")
    model = everlearn.Model(get_base_model().state)
    add_task(model, root, "early", method)
    options = {"samples": {name: root / name for name in model.tasks}, "epochs": 1}
    options |= {"unprotected": "imagenet"} if method == "si" else {}
    for subset in ["late", "single"]:
        result = model.add("early", root / subset, extend=True, method=method, **options)
    assert result.classes == ["m", "n", "o", "a", "b", "z"]
    assert list(model.tasks) == ["imagenet", "early"]
    assert len(model.network.heads) == 2
    assert model.evaluate(root / "whole", "early").accuracy > 0.8
    result = model.add("second", data_root / "second", method=method, force=True, **options)
    assert result.images == 20


def test_extension_of_known_classes_keeps_accuracy_on_both_domains(
    early_model, subset_root, tmp_path
):
    rng = np.random.default_rng(0)
    for split, image_count in [("train", 30), ("test", 4)]:
        write_class_images(tmp_path / split / "n", image_count, np.array([125, 125, 125]), rng)
    result = early_model.add("early", tmp_path, extend=True, check={"early": subset_root / "early"})
    assert result.classes == ["m", "n", "o"]
    assert result.images == 30
    assert (
        early_model.evaluate(tmp_path, "early").accuracy == result.old_tasks[1].after.accuracy == 1
    )


def test_cli_extends_task_and_undo_reverts_it(run_cli, early_model, subset_root, tmp_path):
    early_model.save(tmp_path)
    arguments = ["add", tmp_path, subset_root / "late", "--task", "early"]
    assert "--extend" in run_cli(*arguments)[2]
    assert json.loads(run_cli(*arguments, "--extend", "--json")[1])["classes"] == list("mnoab")
    assert "exactly these images" in run_cli(*arguments, "--extend")[2]
    assert everlearn.history(tmp_path)[-1].changed == ["early"]
    run_cli("undo", tmp_path)
    assert serialize_state(everlearn.load(tmp_path)) == serialize_state(early_model)


def test_extension_preserves_other_tasks_and_previous_model(early_model, subset_root):
    early_model.add("late", subset_root / "late", method="features")
    network, before = (
        early_model.network,
        early_model.predict(subset_root / "late" / "test", "late")[0].top,
    )
    early_model.add("early", subset_root / "single", extend=True)
    assert early_model.predict(subset_root / "late" / "test", "late")[0].top == before
    assert network.heads[1].out_features == 3


@pytest.mark.parametrize(
    ("task", "data", "error", "message"),
    [
        ("erly", "late", SettingsError, "no task 'erly'"),
        ("imagenet", "late", SettingsError, "is the pretrained task"),
        ("early", "early", DataError, "exactly these images"),
    ],
)
def test_invalid_extension_is_rejected(early_model, subset_root, task, data, error, message):
    with pytest.raises(error, match=message):
        early_model.add(task, subset_root / data, extend=True)
