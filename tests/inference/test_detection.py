"""The out-of-distribution score, its threshold, and evaluation on unknown classes."""

import json
import shutil

import pytest
import torch
from helpers import write_task_images

from everlearn import DataError, SettingsError
from everlearn.inference.base_predictor import compute_ood_score
from everlearn.inference.detection import compute_auroc, score_detection


@pytest.fixture
def data(model, tmp_path):
    """Return a task of five classes, of which `model` has learned three."""
    data = write_task_images(tmp_path / "all", list("abcde"), seed=5)
    shutil.copytree(data, tmp_path / "known", ignore=shutil.ignore_patterns("d", "e"))
    model.add("task", tmp_path / "known")
    return data


def test_auroc_is_the_fraction_of_ordered_pairs():
    known, unknown = torch.randint(9, (2, 50), generator=torch.Generator().manual_seed(0)).float()
    expected = (unknown[:, None] - known).sign().add(1).mean() / 2
    assert compute_auroc(known, unknown) == pytest.approx(expected.item())


def test_alternative_thresholds_reject_the_stated_fractions():
    result = score_detection(["x"], torch.arange(100.0), torch.arange(90.0, 110), 49.5)
    assert (result.rejection.known, result.rejection.unknown) == (0.5, 1)
    assert [rates.known for rates in result.alternatives] == [0, 0.04, 0.09, 0.19]


def test_low_confidence_raises_the_score_but_keeps_its_sign():
    scores = compute_ood_score(torch.tensor([-0.5, -0.5, 0.2]), torch.tensor([1, 0.5, 0.5]))
    assert scores.tolist() == pytest.approx([-0.5, -0.5 / 16, 0.2])


def test_threshold_sets_the_flag(model, data):
    scores = sorted(prediction.ood_score for prediction in model.predict(data / "test"))
    flagged = [p.unfamiliar for p in model.predict(data / "test", ood_threshold=scores[4])]
    assert sum(flagged) == len(scores) - 5
    assert model.predict(data / "test", "imagenet")[0].ood_score is None
    with pytest.raises(SettingsError, match="finite"):
        model.predict(data / "test", ood_threshold=float("nan"))


def test_evaluate_scores_unknown_classes_apart(run_cli, model, data, tmp_path):
    result, known = model.evaluate(data), model.evaluate(tmp_path / "known")
    assert (result.images, result.accuracy, result.classes) == (12, known.accuracy, known.classes)
    assert (result.unknown.classes, result.unknown.images, known.unknown) == (["d", "e"], 8, None)
    assert result.unknown.auroc > 0.9
    flags = [p.unfamiliar for p in model.predict([data / "test/d", data / "test/e"])]
    assert result.unknown.rejection.unknown == sum(flags) / 8

    model.save(tmp_path / "model")
    assert "doesn't have: d, e." in run_cli("evaluate", tmp_path / "model", data)[1]
    output = run_cli("evaluate", tmp_path / "model", data, "--ood-threshold", "-9", "--json")[1]
    assert json.loads(output)["unknown"]["rejection"] == {"threshold": -9, "known": 1, "unknown": 1}


def test_check_rejects_unknown_classes(model, data, data_root):
    with pytest.raises(DataError, match="no class 'd'"):
        model.add("second", data_root / "second", check={"task": data})


def test_evaluate_rejects_as_predict_does_beside_a_similar_task(model, data, tmp_path):
    shutil.copytree(data, tmp_path / "others", ignore=shutil.ignore_patterns("a", "b", "c"))
    model.add("others", tmp_path / "others")
    flags = [p.unfamiliar for p in model.predict([data / "test/d", data / "test/e"], "task")]
    assert model.evaluate(data, "task").unknown.rejection.unknown == sum(flags) / 8 > 0.5


def test_misspelled_class_is_not_taken_for_unknown(model, data_root, tmp_path):
    model.add("first", data_root / "first")
    shutil.copytree(data_root / "first/test", tmp_path / "test")
    (tmp_path / "test/bee").rename(tmp_path / "test/BEE")
    with pytest.raises(DataError, match="differ only in spelling"):
        model.evaluate(tmp_path / "test", "first")
    with pytest.raises(SettingsError, match="differs only in spelling"):
        model.rename_class("first", "ant", "Bee")
    model.rename_class("first", "bee", "BEE")
    assert model.evaluate(tmp_path / "test", "first").unknown is None
