"""A zip file gives what the extracted directory would."""

import gc
import json
import shutil
import tempfile
import zipfile

import datasets
import pytest

from everlearn import DataError
from everlearn.data import archive
from everlearn.data.sources import open_source


@pytest.fixture(autouse=True)
def temporary_root(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return tmp_path / "temporary"


def write_zip(directory, members):
    with zipfile.ZipFile(directory / "pets.zip", "w") as file:
        for name, content in members.items():
            file.writestr(name, content)
    return directory / "pets.zip"


def test_training_reads_no_test_member(tmp_path, monkeypatch):
    names = ["a/train/cat/1.jpg", "a/train/test_tube/2.jpg", "a/test/cat/3.jpg"]
    file = write_zip(tmp_path, {name: name for name in names})
    opened, open_member = [], zipfile.ZipFile.open
    monkeypatch.setattr(
        zipfile.ZipFile,
        "open",
        lambda self, info: opened.append(info.filename) or open_member(self, info),
    )
    source = open_source(file)
    examples = source.list_split("train").examples
    assert [example.source.read_text() for example in examples] == names[:2]
    assert source.list_split("val") is None
    assert opened == names[:2]
    assert source.list_split("test").examples[0].source.read_text() == names[2]


def test_extracted_files_live_as_long_as_their_examples(tmp_path, temporary_root):
    examples = open_source(write_zip(tmp_path, {"cat\\1.jpg": "x"})).list_split("train").examples
    gc.collect()
    assert examples[0].label == "cat"
    assert examples[0].source.read_text() == "x"
    del examples
    gc.collect()
    assert list(temporary_root.iterdir()) == []


def test_zip_reads_label_file(tmp_path):
    members = {"train.csv": "id,breed\n7,cat", "train_images/7.jpg": "x", "test_images/7.jpg": "y"}
    (example,) = open_source(write_zip(tmp_path, members)).list_split("train").examples
    assert example.label == "cat"
    assert example.source.read_text() == "x"


def test_damaged_member_is_skipped(tmp_path):
    file = write_zip(tmp_path, {"cat/1.jpg": "intact", "dog/2.jpg": "content"})
    file.write_bytes(file.read_bytes().replace(b"content", b"changed"))
    split_index = open_source(file).list_split("train")
    assert [example.label for example in split_index.examples] == ["cat"]
    assert [entry.path for entry in split_index.skipped] == [str(file / "dog/2.jpg")]


@pytest.mark.parametrize(
    "name", ["../../outside.jpg", "a\\..\\..\\..\\outside.jpg", "{}/outside.jpg"]
)
def test_zip_rejects_entry_outside_root(tmp_path, temporary_root, name):
    with pytest.raises(DataError, match="outside the archive's root"):
        open_source(write_zip(tmp_path, {name.format(tmp_path): "x"}))
    assert set(tmp_path.rglob("*")) == {temporary_root, tmp_path / "pets.zip"}


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"MAX_ENTRIES": 1}, "2 entries"),
        ({"MAX_UNPACKED_BYTES": 5}, "6 unpacked bytes"),
        ({"MAX_COMPRESSION_RATIO": 0, "MIN_BYTES_FOR_RATIO_LIMIT": 5}, "6 unpacked bytes"),
    ],
)
def test_zip_rejects_size_above_limit(tmp_path, monkeypatch, limits, message):
    for name, value in limits.items():
        monkeypatch.setattr(archive, name, value)
    with pytest.raises(DataError, match=f"{message}, above the limit"):
        open_source(write_zip(tmp_path, {"a/1.jpg": "abc", "b/2.jpg": "abc"}))


def test_errors_name_the_archive(tmp_path):
    file = write_zip(tmp_path, {"1.jpg": "x"})
    with pytest.raises(DataError, match=r"pets\.zip has images but no class"):
        open_source(file).list_split("train")
    file.write_text("<html>")
    with pytest.raises(DataError, match=r"pets\.zip: File is not a zip"):
        open_source(file)


def test_commands_read_a_zip(tmp_path, data_root, run_cli, model):
    file = shutil.make_archive(str(tmp_path / "first"), "zip", data_root, "first")
    with zipfile.ZipFile(file, "a") as opened:
        opened.writestr("first/train/ant/bad.jpg", "<html>")
    model.save(tmp_path / "model")
    result = json.loads(
        run_cli("add", tmp_path / "model", file, "--method", "features", "--json")[1]
    )
    assert result["task"] == "first"
    assert result["classes"] == ["ant", "bee", "cat"]
    assert [entry["path"] for entry in result["skipped"]] == [f"{file}/first/train/ant/bad.jpg"]
    assert json.loads(run_cli("evaluate", tmp_path / "model", file, "--json")[1])["images"] == 12


def test_add_reads_hugging_face_zip_paths(tmp_path, data_root, model):
    file = shutil.make_archive(str(tmp_path / "first"), "zip", data_root / "first/train")
    names = [f"{label}/{index}.png" for label in ("ant", "bee") for index in range(10)]
    names.append("bee/gone.png")
    columns = {
        "image": [f"zip://{name}::{file}" for name in names],
        "kind": [name[:3] for name in names],
    }
    data = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    result = model.add("insects", data, method="features", label_column="kind")
    assert result.classes == ["ant", "bee"]
    assert result.images == 20
    assert len(result.skipped) == 1
