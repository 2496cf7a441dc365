"""Removing, renaming, merging and replacing classes."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import serialize_state, write_task_images

import everlearn
from everlearn import DataError, SettingsError

CLASSES = ["a", "b", "c", "d", "e"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_task_images(tmp_path_factory.mktemp("classes") / "task", CLASSES, seed=5)


@pytest.fixture
def trained(model, data):
    model = copy.copy(model)
    model.add("task", data)
    return model


def label_images(directory, new_labels):
    """Map each image's path to its new label, for the classes in `new_labels`."""
    return {
        path: label
        for name, label in new_labels.items()
        for path in sorted(directory.glob(f"{name}/*"))
    }


def predict_labels(model, directory, task="task"):
    return [prediction.label for prediction in model.predict(directory, task)]


def test_remove_keeps_other_logits_and_forgets_the_class(trained, data):
    images = torch.randn(2, 3, 32, 32)
    expected = trained.network(images)
    trained.remove_classes("task", ["b", "d"])
    assert trained.tasks["task"] == ["a", "c", "e"]
    assert trained.manifest.tasks[1].images == 30
    torch.testing.assert_close(trained.network(images), [expected[0], expected[1][:, [0, 2, 4]]])
    assert all(prediction.unfamiliar for prediction in trained.predict(data / "test/b"))

    trained.add("task", label_images(data / "train", {"b": "b"}), extend=True)
    assert (
        trained.evaluate(label_images(data / "test", {n: n for n in "abce"}), "task").accuracy == 1
    )


def test_removed_class_can_be_added_again_from_the_same_images(trained, data):
    images = label_images(data / "train", {"e": "e"})
    for _ in range(2):
        trained.remove_classes("task", "e")
        trained.add("task", images, extend=True)
    assert trained.evaluate(data).accuracy == 1
    with pytest.raises(DataError, match="exactly these images"):
        trained.add("task", images, extend=True)


def test_rename_changes_only_the_name(trained, data):
    before = serialize_state(trained)
    trained.rename_class("task", "a", "z")
    assert set(predict_labels(trained, data / "test/a")) == {"z"}
    assert serialize_state(trained) == before


@pytest.mark.parametrize(("names", "into"), [(["b", "d"], "new"), (["d"], "b")])
def test_merge_equals_learning_merged_labels(model, trained, data, names, into):
    trained.merge_classes("task", names, into)
    assert trained.tasks["task"] == ["a", into, "c", "e"]
    model.add("task", label_images(data / "train", {n: into if n in "bd" else n for n in CLASSES}))
    assert predict_labels(trained, data / "test") == predict_labels(model, data / "test")


def test_replace_corrects_swapped_labels(model, data):
    swapped = {name: name for name in CLASSES} | {"a": "b", "b": "a"}
    model.add("task", label_images(data / "train", swapped))
    assert model.evaluate(data).accuracy == 0.6
    corrected = label_images(data / "train", {"a": "a", "b": "b"})
    with pytest.raises(SettingsError, match="needs --extend"):
        model.add("task", corrected, replace=True)
    model.add("task", corrected, extend=True, replace=True)
    assert model.evaluate(data).accuracy == 1
    assert model.manifest.tasks[1].images == 50


def test_replacing_every_class_equals_a_first_add(trained, data):
    expected = trained.network.heads[1].weight
    trained.add("task", data, extend=True, replace=True)
    assert trained.network.heads[1].weight.equal(expected)


def test_commands_are_versions_that_undo_names(run_cli, trained, data, tmp_path):
    trained.save(tmp_path / "model")
    shutil.copytree(data / "test/a", tmp_path / "task/a")
    for command, arguments, edit in [
        (["classes", "remove"], ["task", "b", "c"], "removed b, c from task"),
        (["classes", "rename"], ["task", "a", "[b]z"], "renamed a to [b]z in task"),
        (["classes", "merge"], ["task", "a", "b", "--into", "z"], "merged a, b into z in task"),
        (["add"], [tmp_path / "task", "--extend", "--replace"], "replaced the images of a in task"),
    ]:
        exit_code, output, errors = run_cli(*command, tmp_path / "model", *arguments, "--json")
        assert exit_code == 0, errors
        assert json.loads(output)["classes"] == everlearn.load(tmp_path / "model").tasks["task"]
        assert everlearn.history(tmp_path / "model")[-1].edits == [edit]
        assert f"Undone: {edit}." in run_cli("undo", tmp_path / "model")[1]
        assert serialize_state(everlearn.load(tmp_path / "model")) == serialize_state(trained)


@pytest.mark.parametrize(
    ("call", "arguments", "message"),
    [
        ("remove_classes", ("task", ["a", "x"]), "no class 'x'"),
        ("remove_classes", ("task", []), "at least one class"),
        ("remove_classes", ("task", CLASSES[1:]), "two classes or more"),
        ("remove_classes", ("tsk", "a"), "no task 'tsk'"),
        ("rename_class", ("task", "a", "b"), "already has a class 'b'"),
        ("rename_class", ("task", "a", " "), "not blank"),
        ("merge_classes", ("task", ["a"], "z"), "two classes or more, got 1"),
        ("merge_classes", ("task", CLASSES, "z"), "would leave 'task' with 1"),
        ("merge_classes", ("imagenet", ["tench", "goldfish"], "fish"), "is the pretrained task"),
    ],
)
def test_invalid_edit_leaves_model_unchanged(trained, call, arguments, message):
    state = trained.state
    with pytest.raises(SettingsError, match=message):
        getattr(trained, call)(*arguments)
    assert trained.state is state


def test_pretrained_classes_are_removed_and_renamed_with_their_aliases(model, tmp_path):
    model.remove_classes("imagenet", "n01440764")
    model.rename_class("imagenet", "goldfish", "Wanda")
    model.save(tmp_path)
    (task,) = everlearn.load(tmp_path).manifest.tasks
    assert (task.classes[0], task.aliases[0], len(task.classes)) == ("Wanda", "n01443537", 999)


@pytest.mark.parametrize("format_version", ["1", "2", "3", "4"])
def test_earlier_formats_can_be_edited_and_extended(data_root, tmp_path, format_version):
    model = everlearn.load(Path(__file__).parent / "formats" / format_version)
    if format_version == "1":
        with pytest.raises(SettingsError, match="everlearn calibrate"):
            model.merge_classes("first", ["ant", "bee"], "insect")
        model.calibrate(data_root / "first")
    model.merge_classes("first", ["ant", "bee"], "insect", force=True)
    model.add(
        "first", label_images(data_root / "second/train", {"dog": "dog"}), extend=True, force=True
    )
    model.rename_class("first", "cat", "lynx")
    model.remove_classes("first", "dog")
    model.save(tmp_path)
    labels = predict_labels(everlearn.load(tmp_path), data_root / "first/test", "first")
    assert labels == 8 * ["insect"] + 4 * ["lynx"]


@pytest.mark.slow
def test_edits_reach_the_export(trained, data, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    trained.remove_classes("task", "e")
    trained.merge_classes("task", ["a", "b"], "z")
    trained.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["everlearn"])
    assert metadata["tasks"][1]["classes"] == ["z", "c", "d"]
    assert {output.name: output.shape for output in session.get_outputs()}["probabilities_1"][
        1
    ] == 3
