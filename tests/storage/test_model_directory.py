"""The model directory survives crashes, full disks and concurrent writers."""

import copy
import errno
import itertools
import json
import os
import re
import shutil
import threading
from pathlib import Path

import pytest
import timm

import everlearn
from everlearn import ModelError
from everlearn.storage.model_directory import (
    LOCK_NAME,
    contains_model,
    lock_directory,
    read_manifest,
)


@pytest.fixture
def model_directory(model, tmp_path):
    model.save(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def updated_model(model, data_root):
    updated_model = copy.copy(model)
    updated_model.add("first", data_root / "first", method="features")
    return updated_model


def list_suffixes(path):
    return sorted(file.suffix for file in path.iterdir() if file.name != LOCK_NAME)


def raise_disk_full(descriptor):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def edit_manifest(path, **changes):
    manifest = path / "model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))


def test_directory_has_one_manifest_and_one_tensor_file_per_version(model_directory, updated_model):
    updated_model.save(model_directory)
    assert list_suffixes(model_directory) == [".json", ".safetensors", ".safetensors"]
    assert json.loads((model_directory / "model.json").read_text())["format_version"] == 5


def test_load_does_not_download_weights(model_directory, monkeypatch):
    create_model, pretrained_flags = timm.create_model, []

    def record_create_model(name, pretrained, **options):
        pretrained_flags.append(pretrained)
        return create_model(name, **options)

    monkeypatch.setattr(timm, "create_model", record_create_model)
    assert list(everlearn.load(model_directory).tasks) == ["imagenet"]
    assert pretrained_flags == [False]


@pytest.mark.parametrize("is_first_save", [False, True])
def test_directory_is_consistent_at_every_fsync(
    model_directory, updated_model, tmp_path, monkeypatch, is_first_save
):
    target = tmp_path / "new" if is_first_save else model_directory
    snapshots, fsync = [], os.fsync

    def snapshot_and_fsync(descriptor):  # The state that a SIGKILL here would leave.
        snapshots.append(shutil.copytree(target, tmp_path / f"snapshot{len(snapshots)}"))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", snapshot_and_fsync)
        updated_model.save(target)

    task_counts = [
        len(everlearn.load(path).tasks) if contains_model(path) else 0 for path in snapshots
    ]
    assert [count for count, _ in itertools.groupby(task_counts)] == [0 if is_first_save else 1, 2]
    for snapshot in snapshots:
        updated_model.save(snapshot)
        assert list_suffixes(snapshot) == [".json", *[".safetensors"] * (1 if is_first_save else 2)]


def test_full_disk_leaves_model_unchanged(model_directory, updated_model, monkeypatch):
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(ModelError, match="No space left"):
        updated_model.save(model_directory)
    assert list(everlearn.load(model_directory).tasks) == ["imagenet"]
    assert list_suffixes(model_directory) == [".json", ".safetensors"]


def test_save_requires_overwrite_to_drop_task(model_directory, model, updated_model):
    updated_model.save(model_directory)
    for other in [model, everlearn.create("test_resnet")]:
        with pytest.raises(ModelError, match="overwrite=True"):
            other.save(model_directory)
    assert "first" in everlearn.load(model_directory).tasks
    model.save(model_directory, overwrite=True)
    assert "first" not in everlearn.load(model_directory).tasks


def test_lock_blocks_writers_but_not_readers(model_directory, updated_model):
    writer = threading.Thread(target=updated_model.save, args=[model_directory])
    with lock_directory(model_directory):
        writer.start()
        writer.join(0.3)
        assert list(everlearn.load(model_directory).tasks) == ["imagenet"]
    writer.join(timeout=30)
    assert "first" in everlearn.load(model_directory).tasks


def test_waiting_writer_continues_after_first_add_fails(model, tmp_path):
    writer = threading.Thread(target=model.save, args=[tmp_path / "new"])
    with lock_directory(tmp_path / "new"):
        writer.start()
        writer.join(timeout=0.5)
    writer.join(timeout=30)
    assert everlearn.load(tmp_path / "new").tasks == model.tasks


def test_undo_on_full_disk_reports_required_space(model_directory, updated_model, monkeypatch):
    updated_model.save(model_directory)
    kilobytes = round((model_directory / "model.json").stat().st_size / 1000)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(ModelError, match=f"Free at least ({kilobytes}|{kilobytes + 1}) kB"):
        everlearn.undo(model_directory)
    assert everlearn.load(model_directory).tasks == updated_model.tasks


@pytest.mark.parametrize(
    "fields",
    [
        {"classes": ["a"] * 1000},
        {"aliases": ["a"]},
        {"temperature": 1e-300},
        {"normalisation": {"mean": [0, 0, 0], "std": [1, 1, 1e-300]}},
        {"normalisation": {"mean": [0, 0, 1e300], "std": [1, 1, 1]}},
    ],
)
def test_load_rejects_invalid_task_fields(model_directory, fields):
    document = json.loads((model_directory / "model.json").read_text())
    document["tasks"][0] |= fields
    (model_directory / "model.json").write_text(json.dumps(document))
    with pytest.raises(ModelError, match="is damaged"):
        everlearn.load(model_directory)


def test_load_retries_after_concurrent_save(model_directory, model, updated_model, monkeypatch):
    dropped = read_manifest(model_directory).model_copy(update={"checksum": "f" * 64})
    stale = iter([dropped])
    updated_model.save(model_directory)
    monkeypatch.setattr(
        "everlearn.storage.model_directory.read_manifest",
        lambda p: next(stale, None) or read_manifest(p),
    )
    assert "first" in everlearn.load(model_directory).tasks


@pytest.mark.parametrize("name", ["notes.txt", "model.json", f"tensors-{'a' * 16}.safetensors"])
def test_save_rejects_non_model_directory(model, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(ModelError, match="not an everlearn model"):
        model.save(tmp_path, overwrite=True)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "{}")]


def find_tensor_file(path):
    return next(path.glob("*.safetensors"))


def corrupt_tensor_file(path):
    file = find_tensor_file(path)
    file.write_bytes(file.read_bytes()[:-1] + b"?")


def symlink_tensor_file_outside(path):
    file = find_tensor_file(path)
    file.symlink_to(file.rename(path.parent / "outside"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (corrupt_tensor_file, "checksum"),
        (lambda path: find_tensor_file(path).unlink(), "safetensors is missing"),
        (lambda path: (path / "model.json").write_text('{"form'), "not JSON"),
        (lambda path: edit_manifest(path, format_version=99, unknown_field=1), "newer"),
        (lambda path: edit_manifest(path, tasks=[]), "don't fit"),
        (lambda path: edit_manifest(path, checksum="../outside"), "damaged. checksum"),
        (lambda path: edit_manifest(path, backbone=f"local-dir:{Path.cwd()}"), "no backbone"),
        (symlink_tensor_file_outside, "outside the model directory"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_load_and_predict_report_damage(run_cli, model_directory, data_root, damage, message):
    damage(model_directory)
    with pytest.raises(ModelError, match=message):
        everlearn.load(model_directory)
    exit_code, _, errors = run_cli("predict", model_directory, data_root / "first")
    assert re.search(message, errors)
    assert exit_code == 1
