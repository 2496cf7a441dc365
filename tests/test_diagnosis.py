"""Per-class metrics, baselines, heatmaps, audits and their reports."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
from helpers import write_task_images
from PIL import Image
from scipy.stats import binomtest

import everlearn
from everlearn import DataError
from everlearn.auditing import find_suspects
from everlearn.config import TrainingConfig
from everlearn.data.transforms import normalize_batch
from everlearn.inference.evidence import compute_evidence
from everlearn.inference.significance import compute_mcnemar_p_value
from everlearn.training.probe import Probe
from everlearn.training.validation import Split

MARKUP = '<img src=x onerror="throw 1">'


@pytest.fixture
def data(model, tmp_path):
    """A task that `model` has learned, with two test images of "b" filed under MARKUP."""
    data = write_task_images(tmp_path / "task", [MARKUP, "b", "c"], seed=1)
    model.add("task", data, method="lda")
    for index in range(2):
        (data / f"test/b/{index}.png").rename(data / "test" / MARKUP / f"wrong{index}.png")
    return data


def test_class_metrics_match_manual_values(model, data):
    result = model.evaluate(data)
    actual = [(score.precision, score.recall, score.f1) for score in result.classes]
    np.testing.assert_allclose(actual, [(1, 4 / 6, 0.8), (0.5, 1, 4 / 6), (1, 1, 1)])
    assert result.balanced_accuracy == pytest.approx((4 / 6 + 2) / 3)
    expected = binomtest(10, 12).proportion_ci(method="wilson")
    assert result.accuracy_interval == pytest.approx(tuple(expected), abs=1e-4)
    assert {(image.path, image.label, image.predicted_label) for image in result.wrong_images} == {
        (str(path), MARKUP, "b") for path in data.glob("test/*/wrong*")
    }


@pytest.mark.parametrize(("fixed_count", "broken_count"), [(1, 0), (9, 1), (4, 4), (3000, 3150)])
def test_p_value_is_that_of_a_binomial_test(fixed_count, broken_count):
    expected = binomtest(fixed_count, fixed_count + broken_count).pvalue
    assert compute_mcnemar_p_value(fixed_count, broken_count) == pytest.approx(expected)


def test_baseline_is_a_kept_version_or_another_model(run_cli, model, data, tmp_path):
    model.save(tmp_path / "model")
    model.save(tmp_path / "other")
    first_version = model.manifest.version
    for old, new in [("b", "x"), (MARKUP, "b"), ("x", MARKUP)]:  # Swap two classes.
        model.rename_class("task", old, new)
    model.save(tmp_path / "model")
    for baseline in ["previous", first_version, tmp_path / "other"]:
        output = run_cli("evaluate", tmp_path / "model", data, "--baseline", baseline, "--json")[1]
        result = json.loads(output)["baseline"]
        assert (len(result["fixed"]), len(result["broken"]), result["images"]) == (2, 6, 12)
        assert (result["version"], result["exceeds_noise"]) == (first_version, False)
    assert (
        "has no version"
        in run_cli("evaluate", tmp_path / "other", data, "--baseline", "previous")[2]
    )


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_evidence_peaks_at_a_planted_mark(backbone):
    rng = np.random.default_rng(0)
    pixels, corners = rng.integers(100, 156, (80, 96, 96, 3), np.uint8), rng.integers(0, 3, (80, 2))
    for image, (row, column) in zip(pixels[1::2], 32 * corners[1::2], strict=True):
        image[row : row + 32, column : column + 32] = 255, 0, 0
    model = everlearn.create(
        backbone, image_size=96, pretrained_task=False, precision="float32", device="cpu"
    )
    model.add(
        "task",
        [(Image.fromarray(x), index % 2) for index, x in enumerate(pixels[:60])],
        method="lda",
    )

    images = normalize_batch(
        torch.from_numpy(pixels[61::2]), model.manifest.tasks[0].normalisation, model.network.device
    )
    evidence = compute_evidence(
        model.network, images, 0, torch.ones(10).long(), torch.zeros(10).long()
    )
    peaks = torch.nn.functional.adaptive_avg_pool2d(evidence, 3).flatten(1).argmax(dim=1)
    assert (peaks.numpy() == corners[61::2] @ [3, 1]).sum() >= 9


def test_suspects_are_the_relabeled_images():
    generator = torch.Generator().manual_seed(0)
    labels, means = torch.arange(600) % 20, 0.8 * torch.randn(20, 48, generator=generator)
    descriptors = means[labels] + torch.randn(600, 48, generator=generator)
    is_wrong = torch.arange(600) % 19 == 0
    labels, config = (labels + 7 * is_wrong) % 20, TrainingConfig()
    probe = Probe(
        descriptors,
        labels,
        Split.create(labels, torch.arange(600), 600, config),
        config,
        48,
        20,
        True,
    )
    is_suspect = find_suspects(probe)[2]
    assert (is_suspect & is_wrong).sum() >= 0.9 * max(is_wrong.sum(), is_suspect.sum())


def test_audit_finds_a_wrong_label_and_a_copy(run_cli, data):
    (data / "train/b/0.png").rename(data / "train/c/wrong.png")
    shutil.copy(data / "train/b/1.png", data / "train/b/copy.png")
    exit_code, output, errors = run_cli(
        "audit", data, "--backbone", "test_resnet", "--image-size", 32, "--json"
    )
    assert exit_code == 0, errors
    result = json.loads(output)
    assert [
        (s["path"], s["label"], s["suggested_label"]) for s in result["suspected_label_errors"]
    ] == [(str(data / "train/c/wrong.png"), "c", "b")]
    assert [str(data / "train/b/1.png"), str(data / "train/b/copy.png")] in result["duplicates"]


def test_audit_of_one_image_a_class_suspects_nothing(tmp_path):
    data = write_task_images(tmp_path, ["a", "b"], train=1, test=0)
    result = everlearn.audit(data, backbone="test_resnet", image_size=32)
    assert (result.accuracy, result.suspected_label_errors) == (None, [])


@pytest.mark.slow
def test_reports_are_self_contained_and_show_names_as_text(run_cli, model, data, tmp_path, page):
    model.save(tmp_path / "model")
    model.rename_class("task", "c", "d")
    model.save(tmp_path / "model")
    (data / "train/b/0.png").rename(data / "train" / MARKUP / "wrong.png")
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    for name, arguments in [
        ("evaluate", [tmp_path / "model", data, "--baseline", "previous"]),
        ("audit", [data, "--backbone", "test_resnet", "--image-size", 32]),
    ]:
        exit_code, _, errors = run_cli(name, *arguments, "--report", tmp_path / f"{name}.html")
        assert exit_code == 0, errors
        page.goto((tmp_path / f"{name}.html").as_uri())
        assert page.locator("figcaption bdi").first.text_content() == MARKUP
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    assert all(url.startswith(("file:", "data:")) for url in urls)


def test_baseline_is_compared_on_the_classes_that_it_has(model, data):
    baseline = copy.copy(model)
    baseline.remove_classes("task", "c")
    assert model.evaluate(data, baseline=baseline).baseline.images == 8
    with pytest.raises(DataError, match="The baseline's task 'task' has no class"):
        model.evaluate(dict.fromkeys(data.glob("test/c/*"), "c"), "task", baseline=baseline)


def test_report_rejects_other_data(model, data, data_root, tmp_path):
    with pytest.raises(DataError, match="the same data"):
        everlearn.write_evaluation_report(
            model, model.evaluate(data), data_root / "first", tmp_path / "a.html"
        )


def test_audit_tells_the_splits_of_in_memory_data_apart(data):
    (data / "test" / MARKUP / "wrong1.png").unlink()
    train, val = (
        [(Image.open(path), path.parent.name) for path in sorted(data.glob(f"{split}/*/*"))]
        for split in ("train", "test")
    )
    result = everlearn.audit({"train": train, "val": val}, backbone="test_resnet", image_size=32)
    assert [suspect.path for suspect in result.suspected_label_errors] == ["val item 4"]
