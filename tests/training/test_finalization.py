"""Forgetting of old tasks: estimated without images, or measured on the `check` data."""

import json

import pytest
import torch
from helpers import read_files, serialize_state

import everlearn
from everlearn import DataError, SettingsError, TrainingError
from everlearn.training.drift import compute_logit_change, get_logit_change_level

FORGETTING_OPTIONS = {"method": "finetune", "rate": 0.1, "freeze": "none", "force": True}


@pytest.fixture
def model(model, data_root):
    model.add("first", data_root / "first", method="features")
    return model


def test_logit_change_is_relative_and_shift_invariant():
    logits = torch.tensor([[2.0, 0.0, -2.0]])
    assert compute_logit_change(logits + 7, logits - 1) == 0
    assert compute_logit_change(logits, 1.5 * logits) == pytest.approx(0.5)
    assert [get_logit_change_level(change) for change in (0, 0.01, 0.5, 3)] == [
        "none",
        "little",
        "some",
        "much",
    ]


@pytest.mark.parametrize(
    ("options", "expected_level"),
    [
        ({"method": "features"}, "none"),
        ({"method": "lwf", "rate": 1e-6}, "little"),
        (FORGETTING_OPTIONS, "much"),
    ],
)
def test_drift_level_increases_with_forgetting(model, data_root, options, expected_level):
    result = model.add("second", data_root / "second", **options)
    assert [(old_task.task, old_task.moved) for old_task in result.old_tasks] == [
        ("imagenet", expected_level),
        ("first", expected_level),
    ]


def test_checked_task_is_evaluated_before_and_after(run_cli, model, data_root, tmp_path):
    model.save(tmp_path)
    check = ["--check", f"first={data_root / 'first'}", "--max-drop", "0.9", "--json"]
    _, first = json.loads(run_cli("add", tmp_path, data_root / "second", *check)[1])["old_tasks"]
    assert first["before"]["accuracy"] == model.evaluate(data_root / "first").accuracy
    assert (
        first["after"]["accuracy"]
        == everlearn.load(tmp_path).evaluate(data_root / "first").accuracy
    )


def test_add_rejects_drop_above_max_drop(run_cli, model, data_root, tmp_path):
    before = serialize_state(model)
    with pytest.raises(TrainingError, match=r"'first' would fall from 100\.0%"):
        model.add(
            "second",
            data_root / "second",
            check={"first": data_root / "first"},
            **FORGETTING_OPTIONS,
        )
    assert serialize_state(model) == before
    assert list(model.tasks) == ["imagenet", "first"]

    model.save(tmp_path)
    files = read_files(tmp_path)
    forgetting_flags = ["--method", "finetune", "--rate", "0.1", "--freeze", "none", "--force"]
    arguments = ["add", tmp_path, data_root / "second", *forgetting_flags]
    exit_code, _, errors = run_cli(*arguments, "--check", f"first={data_root / 'first'}")
    assert exit_code == 1, errors
    assert "above the limit of 2 points" in errors
    assert read_files(tmp_path).items() >= files.items()
    assert "first much" in run_cli(*arguments)[1]


@pytest.mark.parametrize(
    ("task", "data", "max_drop", "error"),
    [
        ("fist", "first", 0, SettingsError),
        ("first", "third", 0, DataError),
        ("first", "first", 2, SettingsError),
    ],
)
def test_invalid_check_is_rejected_before_training(
    model, data_root, monkeypatch, task, data, max_drop, error
):
    monkeypatch.setattr("everlearn.training.add_task.TaskTrainer", None)
    with pytest.raises(error):
        model.add("second", data_root / "second", check={task: data_root / data}, max_drop=max_drop)
