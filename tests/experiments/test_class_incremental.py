"""The class-incremental protocol of `compare`, and its baselines."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import write_task_images
from torch.nn import functional as F

import everlearn
from everlearn import SettingsError
from everlearn.experiments import analytic_heads
from everlearn.experiments.analytic_heads import AnaCP, RanPAC, RidgeRegression

CLASSES = list("abcdef")
OPTIONS = {"backbone": "test_resnet", "image_size": 32, "precision": "float32", "device": "cpu"}
FLAGS = ["--backbone", "test_resnet", "--image-size", "32", "--precision", "float32"]


@pytest.fixture(autouse=True)
def narrow_projection(monkeypatch):
    monkeypatch.setattr(analytic_heads, "PROJECTION_WIDTH", 200)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_task_images(tmp_path_factory.mktemp("increments") / "task", CLASSES, seed=5)


def test_ridge_regression_in_increments_matches_one_solve():
    generator = torch.Generator().manual_seed(0)
    x, labels = torch.randn(60, 8, generator=generator), torch.arange(60) // 20
    regression = RidgeRegression(8, generator, gelu=False)
    regression.update(x[:40], labels[:40], 2)
    regression.update(x[40:], labels[40:], 3)
    features = (x @ regression.projection).relu().double()
    inverse = torch.linalg.inv(features.T @ features + 100 * torch.eye(200))
    expected = inverse @ features.T @ F.one_hot(labels).double()
    torch.testing.assert_close(regression.solve(100), expected.float(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("head_type", [AnaCP, RanPAC])
def test_baseline_keeps_earlier_classes(head_type):
    generator = torch.Generator().manual_seed(0)
    means, labels = torch.randn(6, 32, generator=generator), torch.arange(240) // 40
    train, test = means[labels] + torch.randn(2, 240, 32, generator=generator)
    head = head_type(32, seed=0)
    for x, y in zip(train.split(80), labels.split(80), strict=True):
        head.update(x, y)
    assert (head.predict(test).argmax(dim=1) == labels).float().mean() > 0.9


def test_run_equals_the_same_adds(model, data, tmp_path):
    comparison = everlearn.compare_increments(data, "afa-plus", tmp_path, increments=3, **OPTIONS)
    parts = np.array_split(np.random.RandomState(1993).permutation(CLASSES), 3)
    assert comparison.setup.increments == [sorted(part) for part in parts]
    for index, names in enumerate(comparison.setup.increments):
        images = {path: name for name in names for path in sorted(data.glob(f"train/{name}/*"))}
        model.add("task", images, extend=index > 0)
    (run,), expected = comparison.runs, model.evaluate(data)
    assert run.accuracy[-1] == expected.accuracy
    assert run.calibration_error == pytest.approx(expected.calibration_error, abs=1e-4)


def test_command_runs_baselines_and_resumes(run_cli, data, tmp_path):
    arguments = ["compare", data, "--increments", 6, "--out", tmp_path, *FLAGS, "--methods"]
    result = json.loads(run_cli(*arguments, "lda,ranpac", "--json")[1])
    assert list(map(len, result["setup"]["increments"])) == [2, 1, 1, 1, 1]
    assert [len(run["accuracy"]) for run in result["runs"]] == [5, 5]
    for row in result["summary"]:
        (run,) = (run for run in result["runs"] if run["method"] == row["method"])
        assert row["average_accuracy"] == pytest.approx(np.mean(run["accuracy"]))

    exit_code, output, errors = run_cli(*arguments, "lda,anacp")
    assert exit_code == 0, errors
    assert "lda, seed" not in errors
    assert all(name in output for name in ("lda", "ranpac", "anacp"))
    assert {"summary.csv", "accuracy.png"} < {path.name for path in tmp_path.iterdir()}
    assert "differs in recipe" in run_cli(*arguments, "lda", "--epochs", 1)[2]
    assert "takes one DATA" in run_cli(*arguments, "lda", "--tune")[2]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lwf", "ewc", "joint"])
def test_methods_that_train_in_every_increment_run(data, tmp_path, method):
    options = OPTIONS | {"increments": 2, "epochs": 1}
    (run,) = everlearn.compare_increments(data, method, tmp_path, **options).runs
    assert run.accuracy[-1] > 0.8


@pytest.mark.parametrize("increments", [0, 7])
def test_invalid_increment_count_is_rejected(data, tmp_path, increments):
    with pytest.raises(SettingsError, match="from 1 to the number of classes, 6"):
        everlearn.compare_increments(data, "lda", tmp_path, increments=increments, **OPTIONS)


def test_increment_without_test_images_is_learned(data, tmp_path):
    last = np.random.RandomState(1993).permutation(CLASSES)[-1]
    shutil.rmtree(shutil.copytree(data, tmp_path / "task") / "test" / last)
    options = OPTIONS | {"increments": 6}
    comparison = everlearn.compare_increments(
        tmp_path / "task", ["lda", "ranpac"], tmp_path / "out", **options
    )
    assert [len(run.accuracy) for run in comparison.runs] == [5, 5]
