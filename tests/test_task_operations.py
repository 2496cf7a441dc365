"""Renaming and removing tasks, CSV, per-class accuracy, and metrics."""

import copy
import csv
import io
import json
from collections import Counter

import pytest
import torch
from helpers import read_files
from methods.harness import find_changed_tensors, get_base_model, get_trained_model, train_copy
from PIL import Image

import everlearn
from everlearn.plotting import MAX_SHOWN_CLASSES, plot_confusion_matrix
from everlearn.results import ClassScore, Evaluation


@pytest.fixture
def model_directory(data_root, tmp_path):
    get_trained_model(data_root, "ebll", "first", "second").save(tmp_path / "model")
    return tmp_path / "model"


def test_renamed_task_keeps_predictions_and_protection(run_cli, model_directory, data_root):
    before = everlearn.load(model_directory).evaluate(data_root / "first")
    assert run_cli("rename", model_directory, "first", "F/A-18")[0] == 0
    model = everlearn.load(model_directory)
    assert list(model.tasks) == ["imagenet", "F/A-18", "second"]
    assert model.evaluate(data_root / "first", "F/A-18").classes == before.classes
    assert train_copy(model, data_root, "third", "ebll", samples={}).tasks["third"]


def test_remove_keeps_other_predictions_and_can_be_undone(run_cli, model_directory, data_root):
    before, images = everlearn.load(model_directory), data_root / "second" / "test"
    assert json.loads(run_cli("remove", model_directory, "first", "--json")[1]) == {
        "tasks": ["imagenet", "second"]
    }
    model = everlearn.load(model_directory)
    for task in ("imagenet", "second"):
        actual, expected = (
            [(a.task, a.top) for a in m.predict(images, task)] for m in (model, before)
        )
        assert actual == expected
    assert {prediction.task for prediction in model.predict(data_root / "first")} == {"second"}
    assert model.state.states["ebll"].keys() == {"0.weight", "0.bias", "1.weight", "1.bias"}
    assert torch.equal(
        model.state.states["ebll"]["1.weight"], before.state.states["ebll"]["2.weight"]
    )
    assert everlearn.history(model_directory)[-1].changed == ["first"]
    everlearn.undo(model_directory)
    assert not find_changed_tensors(before.network, everlearn.load(model_directory).network)


def test_removed_task_name_can_be_reused(data_root, tmp_path):
    model = copy.copy(get_trained_model(data_root, "ewc", "first"))
    model.remove("first")
    model.remove("imagenet")
    model.save(tmp_path / "model")
    model = train_copy(everlearn.load(tmp_path / "model"), data_root, "first", "features")
    assert model.manifest.remembered == {"ewc": []}
    assert model.state.statistics.counts.sum() == 30


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rename", "first", "second"], "already has a task"),
        (["rename", "first", " "], "needs a name"),
        (["remove", "third"], "no task 'third'"),
    ],
)
def test_invalid_rename_or_remove_changes_nothing(run_cli, model_directory, arguments, message):
    before = read_files(model_directory)
    exit_code, _, errors = run_cli(arguments[0], model_directory, *arguments[1:])
    assert exit_code == 1, errors
    assert message in errors
    assert read_files(model_directory) == before


def test_csv_matches_json_and_escapes_formulas(run_cli, model_directory, data_root):
    run_cli("rename", model_directory, "first", '=é,"1"')
    arguments = [
        "predict",
        model_directory,
        data_root / "first" / "test",
        "--top",
        2,
        "--task",
        '=é,"1"',
    ]
    rows = list(csv.DictReader(io.StringIO(run_cli(*arguments, "--csv")[1])))
    for row, prediction in zip(rows, json.loads(run_cli(*arguments, "--json")[1]), strict=True):
        assert row["path"] == prediction["path"]
        assert row["task"] == f"'{prediction['task']}"
        assert row["label"] == prediction["label"]
        assert float(row["probability"]) == prediction["probability"]
        assert row["label_2"] == prediction["top"][1]["label"]


def test_per_class_scores_match_predictions(run_cli, model_directory, data_root, tmp_path):
    paths = sorted(data_root.glob("first/test/*/*"))
    labels = ["ant"] * 6 + ["cat"] * 6  # Wrong for the bees.
    model = everlearn.load(model_directory)
    predictions = Counter(
        zip(labels, (a.label for a in model.predict(paths, "first")), strict=True)
    )
    scores = model.evaluate((paths, labels), "first").classes
    assert [(s.label, s.images, s.accuracy, s.mistaken_for) for s in scores] == [
        (label, 6, predictions[label, label] / 6, {"bee": predictions[label, "bee"]})
        for label in ["ant", "cat"]
    ]
    output = run_cli(
        "evaluate", model_directory, data_root / "first", "--confusion", tmp_path / "confusion.png"
    )[1]
    assert ["bee", "-", "4", "100.0%"] in [line.split()[:4] for line in output.splitlines()]
    assert Image.open(tmp_path / "confusion.png").format == "PNG"
    assert (
        "ends in .png"
        in run_cli("evaluate", model_directory, data_root / "first", "--confusion", "a.txt")[2]
    )


def test_confusion_matrix_shows_worst_classes():
    scores = [ClassScore(f"c{index}", 4, 1.0, {}, 1, 1, 1, None, (0, 1)) for index in range(500)]
    scores[400] = ClassScore("c400", 4, 0.25, {"c499": 3}, 1, 0.25, 0.4, None, (0, 1))
    evaluation = Evaluation("t", 2000, 0.9, [], None, None, 0, scores, "v", (0, 1), 0.9, (0, 1))
    (axes,) = plot_confusion_matrix(evaluation).axes
    tick_labels = [label.get_text() for label in axes.get_yticklabels()]
    assert len(tick_labels) == MAX_SHOWN_CLASSES
    assert tick_labels[-2:] == ["c400", "c499"]
    assert axes.images[0].get_array()[-2, -2:].tolist() == [0.25, 0.75]


def test_progress_receives_epoch_metrics(data_root):
    metrics_by_epoch = {}

    class MetricsRecorder(everlearn.Progress):
        def epoch(self, index, metrics):
            metrics_by_epoch[index] = metrics

    model = copy.copy(get_base_model())
    result = model.add(
        "first", data_root / "first", method="afa", epochs=2, progress=MetricsRecorder()
    )
    assert metrics_by_epoch == dict(enumerate(result.history, start=1))
    assert {"task", "distillation", "visual_discriminator_accuracy"} <= metrics_by_epoch[2].keys()
