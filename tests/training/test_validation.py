"""Default settings on hard data: aspect ratios, duplicates, class imbalance and extensions."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import (
    draw_polygons,
    mark_slow_except,
    save_image,
    write_class_images,
    write_task_images,
)
from PIL import Image, ImageDraw
from torch.nn import functional as F

import everlearn
from everlearn import DataError, TrainingError
from everlearn.config import TrainingConfig
from everlearn.results import format_accuracy
from everlearn.training.linear_probe import fit_head
from everlearn.training.probe import Probe
from everlearn.training.validation import Score, Split, check_above_chance, is_at_chance


@pytest.mark.parametrize("size", mark_slow_except([(170, 96), (96, 170), (384, 64)], (384, 64)))
@pytest.mark.parametrize("options", [{}, {"method": "finetune"}])
def test_feature_at_image_edge_is_learned(model, tmp_path, size, options):
    rng, (width, height) = np.random.default_rng(0), size
    for index in range(60):
        image = Image.new("RGB", size, tuple(rng.integers(200, 230, 3)))
        if index % 2:
            box = (0, 0, width // 6, height) if width > height else (0, 0, width, height // 6)
            ImageDraw.Draw(image).rectangle(box, (220, 30, 30))
        split, label = "train" if index < 40 else "test", ["clear", "marked"][index % 2]
        save_image(image, tmp_path / split / label / f"{index}.png")
    model.add("marks", tmp_path, **options)
    assert model.evaluate(tmp_path, "marks").accuracy == 1


@pytest.mark.parametrize("max_angle", [0, 6])
@pytest.mark.slow
def test_near_duplicates_do_not_inflate_validation_accuracy(model, tmp_path, max_angle):
    rng = np.random.default_rng(0)
    for index in range(45):
        image = draw_polygons(rng)
        for copy_index in range(3):
            rotated = image.rotate(rng.uniform(-max_angle, max_angle), Image.Resampling.BILINEAR)
            save_image(rotated, tmp_path / "abc"[index % 3] / f"{copy_index}-{index}.jpg")
    with pytest.raises(TrainingError, match=r"no better than chance.* 45 distinct images"):
        model.add("random", tmp_path, epochs=1)
    assert model.add("random", tmp_path, method="features", force=True).validation_accuracy < 0.6


def test_burst_shots_train_backbone(model, tmp_path):
    rng = np.random.default_rng(0)
    for burst in range(8):
        scene = draw_polygons(rng)
        for shot in range(6):
            image = scene.rotate(0, translate=tuple(rng.integers(-2, 3, 2)))
            save_image(image, tmp_path / "ab"[burst % 2] / f"{burst}-{shot}.png")
    assert model.add("bursts", tmp_path, epochs=1).changed_backbone


def test_duplicates_across_splits_and_labels_are_reported(run_cli, model, tmp_path):
    data = write_task_images(tmp_path / "task", ["a", "b"])
    shutil.copytree(data / "test", data / "val")
    copies = [("train/a/0.png", "val/a/9.png"), ("train/a/1.png", "train/b/x.png")]
    for original, copy in [*copies, ("train/b/2.png", "test/b/9.png")]:
        shutil.copy(data / original, data / copy)
    model.save(tmp_path / "model")

    _, output, errors = run_cli("add", tmp_path / "model", data, "--method", "lwf", "--json")
    result = json.loads(output)
    assert result["duplicates"] == [[str(data / path) for path in pair] for pair in copies]
    assert result["validation_images"] == 8
    assert "2 images have copies under two labels, or in both train and val" in errors
    assert "2 classes, 21 training images: a (10), b (11)." in errors

    _, output, errors = run_cli("evaluate", tmp_path / "model", data, "--json")
    expected = [str(data / "test/b/9.png"), str(data / "train/b/2.png")]
    assert json.loads(output)["duplicates"] == [expected]
    assert "inflates the accuracy" in errors


@pytest.mark.parametrize("class_sizes", [(90, 10), (60, 4), (10, 10, 10)])
def test_add_rejects_random_labels(model, tmp_path, class_sizes):
    rng = np.random.default_rng(0)
    for label, size in enumerate(class_sizes):
        write_class_images(tmp_path / str(label), size, np.array([120, 120, 120]), rng)
    with pytest.raises(TrainingError, match="no better than chance"):
        model.add("meaningless", tmp_path, epochs=1)


@pytest.mark.parametrize("uses_statistics", [False, True])
def test_random_labels_rarely_pass_chance_check(uses_statistics):
    generator, accepted_count = torch.Generator().manual_seed(0), 0
    for _ in range(20):
        labels = (torch.arange(100) % 10 == 0).long()
        embeddings = torch.randn(100, 16, generator=generator)
        try:
            split = Split.create(labels, torch.arange(100), 100, TrainingConfig())
            probe = Probe(embeddings, labels, split, TrainingConfig(), 16, 2, uses_statistics)
            check_above_chance(probe.cross_validation)
            accepted_count += 1
        except TrainingError:
            pass
    assert accepted_count <= 2


@pytest.mark.parametrize(
    ("predictions", "expected"), [([0, 1, 0, 1], True), ([0, 0, 0, 1], False), ([1, 1], False)]
)
def test_few_images_are_at_chance_only_without_any_gain(predictions, expected):
    logits = F.one_hot(torch.tensor(predictions)).float()
    labels = torch.arange(2).repeat_interleave(len(predictions) // 2)
    assert is_at_chance(Score(logits, labels)) == expected


def test_unscored_classes_do_not_lower_accuracy_to_chance():
    logits = torch.tensor([[2.0, 0, 1], [1, 0, 2], [0, 2, 1], [0, 1, 2]])
    assert not is_at_chance(Score(logits, torch.tensor([0, 0, 1, 1])))


def test_add_rejects_same_images_under_two_labels(model, tmp_path):
    for label in "ab":
        rng = np.random.default_rng(0)
        for index in range(4):
            save_image(draw_polygons(rng), tmp_path / label / f"{index}.png")
    with pytest.raises(TrainingError, match="8 of the 8 images have a copy under another label"):
        model.add("same", tmp_path, epochs=1)


def test_add_rejects_diverged_training(model, data_root):
    with pytest.raises(TrainingError, match="Training diverged"):
        model.add("first", data_root / "first", method="finetune", epochs=2, rate=30)


def test_one_scored_class_gives_no_validation_accuracy(model, tmp_path):
    rng = np.random.default_rng(0)
    for index in range(41):
        save_image(draw_polygons(rng), tmp_path / ("common" if index else "rare") / f"{index}.png")
    added = model.add("rare", tmp_path, epochs=1)
    assert added.validation_accuracy is None
    assert added.changed_backbone


def test_small_validation_set_uses_cross_validation(run_cli, model, data_root, tmp_path):
    model.save(tmp_path)
    assert (
        "100.0% (95% CI 89-100%) on 30 images" in run_cli("add", tmp_path, data_root / "first")[1]
    )
    assert "100.0% (95% CI 89-100%)" in run_cli("info", tmp_path)[1]
    assert "100.0% (95% CI 76-100%) on 12" in run_cli("evaluate", tmp_path, data_root / "first")[1]


def test_format_accuracy_gives_wilson_interval():
    assert format_accuracy(0.9, 30) == "90.0% (95% CI 74-97%)"
    assert format_accuracy(0, 10) == "0.0% (95% CI 0-28%)"


def test_score_weights_classes_equally():
    logits, labels = torch.tensor([[1.0, 0.0]] * 4), torch.tensor([0, 0, 0, 1])
    score = Score(logits, labels)
    assert score.accuracy == 0.75
    assert score.balanced_accuracy == 0.5
    assert score.loss == pytest.approx(F.cross_entropy(logits[2:], labels[2:]).item())


@pytest.mark.parametrize(
    "class_sizes", mark_slow_except([(5, 64), (5, 150, 150, 150), (50, 1000)], (5, 64))
)
def test_head_is_not_biased_to_large_classes(class_sizes):
    generator, recalls = torch.Generator().manual_seed(0), []
    for _ in range(5):
        means = 3 * F.normalize(torch.randn(len(class_sizes), 64, generator=generator))
        labels = torch.arange(len(class_sizes)).repeat_interleave(torch.tensor(class_sizes))
        embeddings = means[labels] + torch.randn(len(labels), 64, generator=generator)
        head = fit_head(embeddings, labels, len(class_sizes), TrainingConfig())
        predictions = head(means + torch.randn(300, *means.shape, generator=generator)).argmax(2)
        recalls.append((predictions == torch.arange(len(class_sizes))).float().mean(dim=0))
    assert torch.stack(recalls).mean(dim=0).min() > 0.65


@pytest.fixture
def write_extension(model, tmp_path):
    """Add the task "colors" to `model`, and return a function that writes extension images."""
    rng = np.random.default_rng(0)

    def write_images(name, classes, image_count=12):
        for label, color in classes.items():
            write_class_images(tmp_path / name / label, image_count, np.array(color), rng)
        return tmp_path / name

    classes = {"dark red": (200, 50, 50), "green": (50, 200, 50), "blue": (50, 50, 200)}
    model.add("colors", write_images("colors", classes), method="features")
    return write_images


def test_default_extension_equals_frozen_backbone_extension(model, write_extension, tmp_path):
    data = write_extension(
        "more", {"a": (120, 120, 120), "b": (124, 124, 124), "c": (220, 220, 40)}
    )
    model.save(tmp_path / "model")
    frozen_model = everlearn.load(tmp_path / "model", precision="float32")
    assert not model.add("colors", data, extend=True).changed_backbone
    frozen_model.add("colors", data, extend=True, method="features")
    assert model.predict(data, top=6) == frozen_model.predict(data, top=6)


def test_extension_reports_old_class_accuracy_drop(run_cli, model, write_extension, tmp_path):
    model.save(tmp_path / "model")
    arguments = ["add", tmp_path / "model", "--task", "colors", "--extend"]
    output = run_cli(*arguments, write_extension("distinct", {"white": (230, 230, 230)}))[1]
    assert "lose 0 points" in output
    assert "looks like" not in output

    data = write_extension("similar", {"lime": (50, 200, 50), "blue": (50, 50, 200)}, 30)
    output = run_cli(*arguments, data)[1]
    assert "Validation accuracy on the new images only" in output
    assert "New classes: lime.\nKnown classes with more images: blue." in output
    assert "green looks like lime" in output
    assert "%" not in run_cli("info", tmp_path / "model")[1]
    info = json.loads(run_cli("info", tmp_path / "model", "--json")[1])
    assert info["tasks"][1]["validation_accuracy"] is None


@pytest.mark.parametrize("name", ["Dark Red", "dark_red", "darkred", "dark-réd", "dark red "])
def test_respelled_class_is_rejected_unless_forced(model, write_extension, name):
    data = write_extension("more", {name: (200, 50, 50)})
    with pytest.raises(DataError, match=f"{name!r} and 'dark red' differ only in spelling"):
        model.add("colors", data, extend=True)
    assert name in model.add("colors", data, extend=True, force=True).classes


def test_large_task_overlapping_small_task_is_reported(model, tmp_path):
    rng = np.random.default_rng(0)
    for task, image_count in [("small", 2), ("large", 60)]:
        for label, color in [("a", (200, 50, 50)), ("b", (50, 200, 50))]:
            write_class_images(tmp_path / task / label, image_count, np.array(color), rng)
        result = model.add(task, tmp_path / task, method="features")
    assert result.resembles == ["small"]


def test_failed_check_gives_applicable_advice(model, write_extension, tmp_path):
    data, check = (
        write_extension("more", {"lime": (50, 200, 50)}, 30),
        {"colors": tmp_path / "colors"},
    )
    with pytest.raises(TrainingError, match=r"You can check the new images' labels, or allow more"):
        model.add("colors", data, extend=True, method="features", check=check)
