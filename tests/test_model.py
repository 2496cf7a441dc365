"""The library, from `create` to `evaluate`."""

import copy
import shutil

import pytest
import torch
from helpers import mark_slow_except, serialize_state, write_task_images
from PIL import Image, ImageDraw

import everlearn
from everlearn import DataError, ModelError, SettingsError, TrainingError
from everlearn.data import examples

# afa always trains the backbone. The default method would skip it on these easy tasks.
FAST_OPTIONS = {"method": "afa", "epochs": 1, "batch_size": 16}


def test_sequential_tasks_are_predicted_without_training_images(model, tmp_path):
    for seed, name in enumerate(["early", "late"]):
        data = write_task_images(tmp_path / name, ["b", "a", "c"], seed=seed)
        result = model.add(name, data, **FAST_OPTIONS)
        shutil.rmtree(data / "train")
        model.save(tmp_path / "model")
        model = everlearn.load(tmp_path / "model")

    assert result.classes == ["a", "b", "c"]
    assert result.images == 30
    assert result.validation_images == 3
    assert list(model.tasks) == ["imagenet", "early", "late"]
    for name in ["early", "late"]:
        evaluation = model.evaluate(tmp_path / name)
        assert evaluation.task == name
        assert evaluation.images == 12
        assert evaluation.accuracy > 0.8


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "backbone", mark_slow_except(["test_resnet", "test_vit", "test_convnext"], "test_resnet")
)
def test_loaded_model_gives_identical_predictions(backbone, precision, data_root, tmp_path):
    model = everlearn.create(backbone, image_size=32, precision=precision)
    model.add("first", data_root / "first", **FAST_OPTIONS)
    model.save(tmp_path / "model")
    loaded = everlearn.load(tmp_path / "model", precision=precision)
    image_directory = data_root / "first" / "test"
    assert loaded.predict(image_directory, loaded.tasks, top=3) == model.predict(
        image_directory, model.tasks, top=3
    )


def test_imagenet_classes_have_readable_names_and_match_wnids(model, data_root):
    classes = model.tasks["imagenet"]
    assert classes[:2] == ["tench", "goldfish"]
    assert len(set(classes)) == 1000
    assert model.evaluate(data_root / "imagenet").images == 12


def test_create_can_omit_pretrained_task():
    assert everlearn.create("test_resnet", pretrained_task=False).tasks == {}
    assert everlearn.create("test_resnet", pretrained=False).tasks == {}


def test_predict_accepts_file_directory_and_pil_image(model, data_root):
    model.add("first", data_root / "first", method="features")
    path = data_root / "first" / "test" / "bee" / "0.png"
    (by_file,) = model.predict(str(path), "first", top=9)
    (in_memory,) = model.predict(Image.open(path), "first", top=9)

    assert by_file.path == str(path)
    assert by_file.label == "bee"
    assert in_memory.path is None
    assert by_file.top == in_memory.top
    assert sum(candidate.probability for candidate in by_file.top) == pytest.approx(1)
    assert len(model.predict(path.parent, "first")) == 4


def test_all_tasks_share_one_forward_pass(model, data_root):
    model.add("first", data_root / "first", method="features")
    forward_calls = []
    model.network.backbone.model.layer1.register_forward_hook(lambda *_: forward_calls.append(1))
    predictions = model.predict(data_root / "first" / "test", model.tasks)
    assert [prediction.task for prediction in predictions] == ["imagenet", "first"] * 12
    assert len(forward_calls) == 1


def test_add_decodes_training_images_once_and_no_test_image(model, data_root, monkeypatch):
    decoded = []
    decode = examples.decode_variants
    monkeypatch.setattr(
        examples, "decode_variants", lambda path, *a: decoded.append(path) or decode(path, *a)
    )
    model.add("first", data_root / "first", epochs=3, validation=0)
    assert sorted(decoded) == sorted((data_root / "first" / "train").rglob("*.png"))


def test_frozen_stages_run_once_per_step_for_student_and_teacher(model, data_root):
    sizes = []
    stem = model.network.backbone.model.layer1
    stem.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    model.add(
        "first", data_root / "first", method="afa", epochs=2, validation=0, flip=True, force=True
    )
    assert sizes == [30] * 3 + [32]  # The warm-up, one step per epoch, and the proxy images.


def test_unreadable_files_are_reported_and_skipped(model, tmp_path):
    data = write_task_images(tmp_path / "task", ["a", "b"], test=0)
    (data / "train" / "c").mkdir()
    unreadable_paths = [data / "train" / "a" / "page.jpg", data / "train" / "c" / "empty.jpg"]
    unreadable_paths[0].write_text("<html>")
    unreadable_paths[1].touch()

    result = model.add("task", data, method="features")
    assert result.classes == ["a", "b"]
    assert result.images == 20
    assert [skipped.path for skipped in result.skipped] == list(map(str, unreadable_paths))
    with pytest.raises(DataError, match=r"page\.jpg"):
        model.predict(data, "task")
    reported_files = []
    assert len(model.predict(data, "task", on_unreadable=reported_files.append)) == 20
    assert reported_files == result.skipped


def test_evaluate_matches_labels_by_name(model, tmp_path):
    data = write_task_images(tmp_path / "task", ["0", "1", "2", "10", "caf\u00e9"])
    model.add("task", data, method="features")
    shutil.rmtree(data / "test" / "0")
    (data / "test" / "caf\u00e9").rename(data / "test" / "cafe\u0301")
    assert model.evaluate(data).accuracy > 0.8

    (data / "test" / "1").rename(data / "test" / "eleven")
    assert model.evaluate(data).unknown.classes == ["eleven"]


def test_val_directory_replaces_validation_split(model, tmp_path):
    data = write_task_images(tmp_path / "task", ["a", "b"])
    (data / "test").rename(data / "val")
    result = model.add("task", data, method="features")
    assert result.images == 28
    assert result.validation_images == 8


@pytest.mark.parametrize("sizes", [(1, 1), (1, 9), (33, 32), (60, 2)])
def test_add_accepts_edge_case_class_sizes(model, tmp_path, sizes):
    data = write_task_images(tmp_path / "task", ["a", "b"], train=max(sizes), test=0)
    for name, size in zip("ab", sizes, strict=True):
        for path in sorted((data / "train" / name).iterdir())[size:]:
            path.unlink()
    assert model.add("task", data, epochs=1, batch_size=64, validation=0).images == sum(sizes)


def test_add_rejects_single_class_and_describes_layout(model, tmp_path):
    with pytest.raises(DataError, match=r"(?s)only the class 'a'.*one directory for each class"):
        model.add("task", write_task_images(tmp_path / "task", ["a"]))


def test_flip_is_disabled_for_mirrored_classes(model, data_root, tmp_path):
    for name, left in [("left", 0), ("right", 20)]:
        (tmp_path / name).mkdir()
        for index in range(10):
            image = Image.new("RGB", (40, 40))
            ImageDraw.Draw(image).rectangle([left, 0, left + 19, 39], (255, 200 + index, 0))
            image.save(tmp_path / name / f"{index}.png")
    model.add("sides", tmp_path, method="finetune", epochs=1, force=True)
    model.add("first", data_root / "first", method="finetune", epochs=1, force=True)
    assert [task.recipe["flip"] for task in model.manifest.tasks[1:]] == [False, True]


def test_failed_add_leaves_model_unchanged(model, data_root, tmp_path):
    duplicate_classes = write_task_images(tmp_path / "same", ["a"], test=0) / "train"
    shutil.copytree(duplicate_classes / "a", duplicate_classes / "b")
    before = copy.deepcopy(model.network.state_dict())

    with pytest.raises(TrainingError, match="no better than chance"):
        model.add("same", duplicate_classes, **FAST_OPTIONS)
    with pytest.raises(TrainingError, match="not finite"):
        model.add(
            "first", data_root / "first", optimizer="sgd", rate=1e30, **FAST_OPTIONS | {"epochs": 3}
        )
    assert list(model.tasks) == ["imagenet"]
    torch.testing.assert_close(model.network.state_dict(), before, rtol=0, atol=0)
    assert model.add("same", duplicate_classes, force=True, **FAST_OPTIONS).task == "same"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "imagenet"}, "already has a task"),
        ({"task": " "}, "needs a name"),
        ({"method": "afb"}, "no method 'afb'"),
        ({"method": "afa:heat=2"}, "no option 'heat'"),
        ({"strength": -1}, "strength"),
        ({"method": "finetune", "strength": 2}, "has no options"),
        ({"epochs": 0}, "epochs"),
        ({"epoch": 3}, "epoch"),
        ({"freeze": "layer9"}, "none, act1, layer1"),
    ],
)
def test_add_rejects_invalid_options(model, data_root, options, message):
    with pytest.raises(SettingsError, match=message):
        model.add(**{"task": "first", "data": data_root / "first"} | options)


@pytest.mark.parametrize(
    ("backbone", "size", "message"),
    [
        ("resnet18.tv_in1", 32, "Did you mean resnet18.tv_in1k"),
        ("local-dir:elsewhere", 32, "no backbone"),
        ("alexnet", 16, "can't be used at image size 16"),
    ],
)
def test_create_rejects_invalid_backbone(backbone, size, message):
    with pytest.raises(ModelError, match=message):
        everlearn.create(backbone, image_size=size, pretrained=False)


def test_add_prints_nothing_and_preserves_global_rng(model, data_root, capfd):
    state = torch.get_rng_state()
    model.add("first", data_root / "first", **FAST_OPTIONS)
    assert torch.equal(torch.get_rng_state(), state)
    assert capfd.readouterr() == ("", "")


def test_predict_ignores_training_mode(model, data_root):
    predictions, tensors = model.predict(data_root / "first"), serialize_state(model)
    model.network.train()
    assert model.predict(data_root / "first") == predictions
    assert serialize_state(model) == tensors
