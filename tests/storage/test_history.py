"""Undo, redo, and the formats that every later version must open."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import read_files, serialize_state
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import everlearn
from everlearn import ModelError, SettingsError
from everlearn.config import TrainingConfig, make_training_config
from everlearn.data.preprocessing import Normalization, Preprocessing
from everlearn.storage.manifest import (
    FORMAT_VERSION,
    MAX_EARLIER_VERSIONS,
    Manifest,
    Task,
    Versions,
    parse_versions,
)

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"


@pytest.fixture
def model_directory(model, tmp_path):
    model.save(tmp_path / "model")
    return tmp_path / "model"


def add_and_save(model_directory, data_root, name, method="features"):
    model = everlearn.load(model_directory)
    model.add(name, data_root / "first", method=method, epochs=1, force=True)
    model.save(model_directory)
    return model


def test_undo_and_redo_restore_bit_identical_tensors(run_cli, model, model_directory, data_root):
    updated_model = add_and_save(model_directory, data_root, "a", "lwf")
    assert "with the tasks: imagenet." in run_cli("undo", model_directory)[1]
    assert serialize_state(everlearn.load(model_directory)) == serialize_state(model)
    assert json.loads(run_cli("redo", model_directory, "--json")[1])["tasks"] == ["imagenet", "a"]
    assert serialize_state(everlearn.load(model_directory)) == serialize_state(updated_model)


def test_version_count_is_bounded(model_directory, data_root):
    for name in "abcde":
        add_and_save(model_directory, data_root, name)
    assert len(list(model_directory.glob("*.safetensors"))) == 1 + MAX_EARLIER_VERSIONS
    for _ in range(MAX_EARLIER_VERSIONS):
        everlearn.undo(model_directory)
    assert list(everlearn.load(model_directory).tasks) == ["imagenet", "a", "b"]
    with pytest.raises(ModelError, match="nothing to undo"):
        everlearn.undo(model_directory)


def test_add_after_undo_discards_undone_version(model_directory, data_root):
    add_and_save(model_directory, data_root, "a")
    everlearn.undo(model_directory)
    add_and_save(model_directory, data_root, "b", "lwf")
    assert [version.tasks[-1] for version in everlearn.history(model_directory)] == [
        "imagenet",
        "b",
    ]
    assert len(list(model_directory.glob("*.safetensors"))) == 2
    with pytest.raises(ModelError, match="nothing to redo"):
        everlearn.redo(model_directory)


def test_saving_unchanged_model_adds_no_version(model_directory, data_root):
    updated_model = add_and_save(model_directory, data_root, "a")
    before = read_files(model_directory)
    updated_model.save(model_directory)
    everlearn.load(model_directory).save(model_directory)
    assert read_files(model_directory) == before


def test_info_shows_history_and_disk_usage(run_cli, model_directory, data_root):
    add_and_save(model_directory, data_root, "a")
    add_and_save(model_directory, data_root, "b")
    everlearn.undo(model_directory)
    info = json.loads(run_cli("info", model_directory, "--json")[1])
    assert [(version["status"], version["changed"]) for version in info["history"]] == [
        ("earlier", []),
        ("current", ["a"]),
        ("undone", ["b"]),
    ]
    assert info["disk_bytes"] == sum(file.stat().st_size for file in model_directory.iterdir())
    assert f"takes {info['disk_bytes'] / 1e6:.1f} MB" in run_cli("info", model_directory)[1]


def test_undo_leaves_damaged_version_and_redo_rejects_it(model_directory, data_root):
    add_and_save(model_directory, data_root, "a")
    (model_directory / everlearn.load(model_directory).manifest.tensor_file).write_bytes(b"?")
    with pytest.raises(ModelError, match="everlearn undo"):
        everlearn.load(model_directory)
    everlearn.undo(model_directory)
    with pytest.raises(ModelError, match="damaged"):
        everlearn.redo(model_directory)
    assert list(everlearn.load(model_directory).tasks) == ["imagenet"]


def test_undo_skips_damaged_versions(model_directory, data_root):
    for name in "abc":
        add_and_save(model_directory, data_root, name)
    document = json.loads((model_directory / "model.json").read_text())
    del document["earlier"][2]["backbone"]
    (model_directory / "model.json").write_text(json.dumps(document))
    (model_directory / f"tensors-{document['earlier'][1]['checksum'][:16]}.safetensors").unlink()
    assert list(everlearn.load(model_directory).tasks) == ["imagenet", *"abc"]
    everlearn.undo(model_directory)
    assert list(everlearn.load(model_directory).tasks) == ["imagenet"]


def test_tensor_file_missing_from_damaged_manifest_is_kept(model_directory, data_root):
    add_and_save(model_directory, data_root, "a")
    manifest, file = everlearn.load(model_directory).manifest, model_directory / "model.json"
    file.write_text(file.read_text().replace(manifest.checksum, "f" * 64))
    everlearn.undo(model_directory)
    add_and_save(model_directory, data_root, "b")
    assert (model_directory / manifest.tensor_file).exists()


def test_undo_does_not_create_directory(run_cli, tmp_path):
    exit_code, _, errors = run_cli("undo", tmp_path / "model")
    assert "does not exist" in errors
    assert exit_code == 1
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_loads_with_same_predictions_and_trains(version, data_root, tmp_path):
    model_directory = shutil.copytree(FORMATS_DIRECTORY / str(version), tmp_path / "model")
    assert json.loads((model_directory / "model.json").read_text())["format_version"] == version
    model = everlearn.load(model_directory, device="cpu", precision="float32")
    expected = json.loads((FORMATS_DIRECTORY / f"{version}.json").read_text())
    images = [Image.new("RGB", (40, 40), color) for color in ["red", "teal", "gold"]]
    predictions = model.predict(images, model.tasks)
    assert [[prediction.task, prediction.label] for prediction in predictions] == [
        row[:2] for row in expected
    ]
    assert [prediction.probability for prediction in predictions] == pytest.approx(
        [row[2] for row in expected], abs=1e-3
    )
    assert model.state.states["afa-plus"]

    before = serialize_state(model)
    model.add("third", data_root / "third", epochs=1, validation=0, force=True)
    model.save(model_directory)
    assert list(everlearn.load(model_directory).tasks) == ["first", "second", "third"]
    everlearn.undo(model_directory)
    assert serialize_state(everlearn.load(model_directory)) == before


def test_format_1_tasks_support_task_inference_and_extend_after_calibration(
    run_cli, data_root, tmp_path
):
    model_directory = shutil.copytree(FORMATS_DIRECTORY / "1", tmp_path / "model")
    with pytest.raises(SettingsError, match="calibrate"):
        everlearn.load(model_directory).predict(data_root / "first" / "test")
    extend_arguments = ["add", model_directory, data_root / "third", "--task", "first", "--extend"]
    assert "calibrate" in run_cli(*extend_arguments)[2]
    assert (
        run_cli("calibrate", model_directory, data_root / "first" / "test", "--task", "first")[0]
        == 0
    )
    assert "15 images or more" in run_cli(*extend_arguments)[2]
    for task in ["first", "second"]:
        assert run_cli("calibrate", model_directory, data_root / task)[0] == 0
    assert everlearn.load(model_directory).evaluate(data_root / "first").sent_to_own_task > 0.8
    assert run_cli(*extend_arguments)[0] == 0


names = st.text(min_size=1, max_size=8)
positive_floats = st.floats(1e-4, 1e3)
training_configs = st.builds(
    TrainingConfig,
    seed=st.integers(0, 2**63 - 1),
    validation=st.floats(0, 0.5),
    freeze=names,
    rate=st.none() | positive_floats,
    flip=st.none() | st.booleans(),
    optimizer=st.sampled_from(["adamw", "sgd"]),
)
normalizations = st.builds(
    Normalization, mean=st.tuples(*[positive_floats] * 3), std=st.tuples(*[positive_floats] * 3)
)
tasks = st.builds(
    Task,
    name=names,
    classes=st.lists(names, min_size=2, max_size=4, unique=True),
    normalisation=normalizations,
    temperature=positive_floats,
    options=st.dictionaries(names, st.none() | st.booleans() | positive_floats | names, max_size=3),
    recipe=training_configs.map(TrainingConfig.model_dump),
)
manifests = st.builds(
    Manifest,
    preprocessing=st.builds(
        Preprocessing, image_size=st.just(32), short_side=st.just(36), normalisation=normalizations
    ),
    tasks=st.lists(tasks, max_size=2, unique_by=lambda task: task.name),
    revisions=st.lists(st.uuids().map(lambda value: value.hex), min_size=1, max_size=2),
)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=30)
@given(manifests, st.lists(manifests, max_size=1))
def test_versions_round_trip_through_json(current, earlier):
    versions = Versions(current, earlier)
    parsed = parse_versions(versions.to_json(), Path("model.json"))
    assert parsed == versions
    for task in parsed.current.tasks:
        assert make_training_config(**task.recipe).model_dump() == task.recipe
