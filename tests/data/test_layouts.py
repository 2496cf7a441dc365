"""Layouts of published datasets: split names, metadata files, masks, nesting and tables of ids."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from helpers import write_task_images
from PIL import Image, ImageDraw

from everlearn import DataError
from everlearn.data.sources import list_evaluation_split, open_source
from everlearn.data.types import LayoutOptions

PETS = ["cat/1.jpg", "dog/2.jpg"]
EXPECTED = [("cat", "1.jpg"), ("dog", "2.jpg")]


def write_files(root, names, tables=None):
    for name, text in (dict.fromkeys(names, "") | (tables or {})).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")
    return root


def prefix_paths(*directories):
    return [f"{directory}/{name}" for directory in directories for name in PETS]


def get_split_index(data, split="train", **options):
    return open_source(data, LayoutOptions(**options)).list_split(split)


def list_examples(data, split="train", **options):
    split_index = get_split_index(data, split, **options)
    return split_index and [
        (example.label, example.source.name) for example in split_index.examples
    ]


def list_skipped(data):
    return {Path(entry.path).name: entry.reason for entry in get_split_index(data).skipped}


@pytest.fixture
def scanned_directories(monkeypatch):
    paths, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: paths.append(path) or scandir(path))
    return paths


@pytest.mark.parametrize("wrapper", [".", "archive", "my_training_data", "train_test_split"])
@pytest.mark.parametrize(
    ("train", "test", "others"),
    [
        ("seg_train/seg_train", "seg_test/seg_test", ["seg_pred/seg_pred/3.jpg"]),
        ("training_set", "test_set", ["single_prediction/3.jpg"]),
        ("Train Data", "Test Data", []),
        ("cats-train", "cats-test", []),
        ("trn", "tst", []),
        ("train2017", "test2017", []),
        ("TrainSet", "testset", []),
        ("fruit_train", "test", []),
        ("train/images", "test_public/images", ["train_masks/cat/1.png"]),
    ],
)
def test_split_word_is_detected_among_tokens(
    tmp_path, scanned_directories, wrapper, train, test, others
):
    write_files(
        tmp_path / wrapper,
        [*prefix_paths(train), f"{test}/cat/4.jpg", f"{test}/dog/5.jpg", *others],
    )
    assert list_examples(tmp_path) == EXPECTED
    assert list_examples(tmp_path, "val") is None
    assert tmp_path / wrapper / Path(test).parts[0] not in scanned_directories
    assert list_examples(tmp_path, "test") == [("cat", "4.jpg"), ("dog", "5.jpg")]
    assert set(list_skipped(tmp_path)) == {Path(other).parts[0] for other in others}


@pytest.mark.parametrize(
    "files",
    [
        ["freight_train/1.jpg", "test_tube/2.jpg"],
        ["test_tube/1.jpg"],
        ["test_tube/1.jpg", "train/2.jpg"],
        ["test_1/1.jpg", "test_2/2.jpg"],
        ["bus/1.jpg", "train_ticket/2.jpg", "valid_ticket/3.jpg"],
        ["freight_train/a/1.jpg", "freight_train/b/2.jpg", "test_tube/a/3.jpg"],
        ["car/a/1.jpg", "freight_train/a/2.jpg", "freight_train/b/3.jpg"],
    ],
)
def test_class_with_split_word_stays_a_class(tmp_path, files):
    expected = [(Path(file).parts[0], Path(file).name) for file in files]
    assert list_examples(write_files(tmp_path, files)) == expected


def test_image_directory_selects_among_directories(tmp_path):
    write_files(tmp_path, prefix_paths("training_set", "holdout"))
    with pytest.raises(DataError, match="--image-directory"):
        list_examples(tmp_path)
    assert list_examples(tmp_path, image_directory="training_set") == EXPECTED


@pytest.mark.parametrize("split_directory", [".", "train", "pets/train"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,label\n{0}/1.jpg,cat\n{1}/2.jpg,dog\n"),
        (
            "metadata.jsonl",
            '{{"file_name":"{0}/1.jpg","label":"cat"}}\n\n{{"label":["dog"],"file_name":"{1}/2.jpg"}}',
        ),
    ],
)
@pytest.mark.parametrize("shards", [("shard_0", "shard_1"), ("0a", "ff"), ("images", "images")])
def test_metadata_labels_sharded_images(tmp_path, split_directory, name, text, shards):
    images = [f"{shards[0]}/1.jpg", f"{shards[1]}/2.jpg", f"{shards[1]}/3.jpg"]
    write_files(tmp_path / split_directory, images, {name: text.format(*shards)})
    assert list_examples(tmp_path) == EXPECTED
    assert list_skipped(tmp_path) == {"3.jpg": f"no label in {name}"}
    assert list_examples(tmp_path, "test") is None


def test_metadata_in_root_labels_all_splits(tmp_path):
    text = "file_name,label\ntrain/1.jpg,cat\ntrain/2.jpg,dog\ntest/3.jpg,cat\n"
    write_files(tmp_path, ["train/1.jpg", "train/2.jpg", "test/3.jpg"], {"metadata.csv": text})
    assert list_examples(tmp_path) == EXPECTED
    assert list_examples(tmp_path, "test") == [("cat", "3.jpg")]


@pytest.mark.parametrize(
    "text",
    [
        "file_name,text\ncat/1.jpg,A cat asleep\ndog/2.jpg,A wet dog\n",
        "file_name,label\ncat/1.jpg,0\ndog/2.jpg,1\n",
        "author,year\nme,2020\n",
    ],
)
def test_metadata_without_class_names_leaves_directories_as_classes(tmp_path, text):
    assert list_examples(write_files(tmp_path, PETS, {"metadata.csv": text})) == EXPECTED


def test_metadata_that_contradicts_directories_is_ambiguous(tmp_path):
    text = "file_name,camera\ncat/1.jpg,north\ndog/2.jpg,north\n"
    write_files(tmp_path, PETS, {"metadata.csv": text})
    with pytest.raises(DataError, match=r"--label-column.*--leaf-classes"):
        list_examples(tmp_path)
    assert list_examples(tmp_path, leaf_classes=True) == EXPECTED
    assert list_examples(tmp_path, label_column="camera") == [
        ("north", "1.jpg"),
        ("north", "2.jpg"),
    ]


def test_roboflow_classes_file_labels_each_split(tmp_path):
    text = "filename, cat, dog\n1.jpg, 1, 0\n2.jpg, 0, 1\n"
    for name in ("train", "valid", "test"):
        write_files(tmp_path / name, ["1.jpg", "2.jpg"], {"_classes.csv": text})
    for split, name in [("train", "train"), ("val", "valid"), ("test", "test")]:
        assert list_examples(tmp_path, split) == EXPECTED
        assert get_split_index(tmp_path, split).examples[0].source.parent.name == name


def save_image(path, kind):
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "photo":
        image = Image.fromarray(
            np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype="u1")
        )
    else:
        image = Image.new("L", (64, 64), 255 * (kind == "drawing"))
        style = {"outline": 0, "width": 2} if kind == "drawing" else {"fill": 255}
        ImageDraw.Draw(image).ellipse((12, 12, 50, 50), **style)
    image.save(path)


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("1.jpg", "1.png"),
        ("1.png", "1_mask.png"),
        ("1.jpg", "1_m.png"),
        ("1.png", "m1.png"),
        ("1.png", "1_mask_1.png"),
        ("1.jpg", "1-Segmentation.jpg"),
        ("1.jpg", "1.mask.gif"),
        ("img_1.jpg", "mask_1.png"),
        ("1.jpg", "masks/1.png"),
        ("images/1.png", "ground_truth/other.png"),
    ],
)
@pytest.mark.parametrize("leaf_classes", [False, True])
def test_masks_are_skipped(tmp_path, photo, mask, leaf_classes):
    for label in ("cat", "dog"):
        save_image(tmp_path / label / photo, "photo")
        save_image(tmp_path / label / mask, "mask")
    split_index = get_split_index(tmp_path, leaf_classes=leaf_classes)
    assert [(example.label, example.source) for example in split_index.examples] == [
        (label, tmp_path / label / photo) for label in ("cat", "dog")
    ]
    assert [entry.path for entry in split_index.skipped] == [
        str(tmp_path / label / mask) for label in ("cat", "dog")
    ]
    assert split_index.notes == []


@pytest.mark.parametrize(
    "kinds",
    [
        {"a/1.png": "drawing", "a/2.png": "mask", "a/3.jpg": "photo"},
        {"a/1.png": "drawing", "a/1.jpg": "photo"},
        {"a/1_m.png": "drawing", "a/1.jpg": "photo"},
        {"mask/old/1.png": "photo", "hat/old/1.jpg": "photo"},
        {"mask/old/1.png": "drawing", "hat/old/1.jpg": "photo"},
        {"mask/old/1.png": "mask", "hat/old/1.png": "mask"},
        {"a/1.png": "mask", "a/1.bmp": "mask"},
        {"a/1.png": "photo", "a/1.jpg": "photo"},
        {"a/bob.jpg": "photo", "a/bob_mask.jpg": "photo", "a/masks/1.png": "photo"},
        {"masks/1.png": "mask", "photos/1.jpg": "photo"},
        {"a/1_mask.png": "mask", "a/2_mask.png": "mask"},
    ],
)
def test_real_images_are_not_masks(tmp_path, kinds):
    for name, kind in (kinds | {"z/1.jpg": "photo"}).items():
        save_image(tmp_path / name, kind)
    assert len(list_examples(tmp_path)) == len(kinds) + 1


@pytest.mark.parametrize("wrapper", [".", "pets", "train"])
@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("images/{}/1.jpg", "masks/{}/1.png"),
        ("images/{}/1.jpg", "masks/{}_1.png"),
        ("{}/1.jpg", "ground_truth/{}/1_mask.png"),
    ],
)
def test_parallel_mask_tree_is_skipped(tmp_path, wrapper, photo, mask):
    for label in ("cat", "dog"):
        save_image(tmp_path / wrapper / photo.format(label), "photo")
        save_image(tmp_path / wrapper / mask.format(label), "mask")
    assert list_examples(tmp_path) == [("cat", "1.jpg"), ("dog", "1.jpg")]
    assert list_skipped(tmp_path) == {Path(mask).parts[0]: "a directory of segmentation masks"}


@pytest.mark.parametrize("layout", ["{tree}/{split}/{label}", "{tree}/{label}/{split}"])
def test_parallel_mask_tree_may_contain_splits(tmp_path, scanned_directories, layout):
    for tree, kind in [("images", "photo"), ("masks", "mask")]:
        for label in ("cat", "dog"):
            for split in ("train", "test"):
                directory = tmp_path / layout.format(tree=tree, split=split, label=label)
                save_image(directory / f"{split}.png", kind)
    assert list_examples(tmp_path) == [("cat", "train.png"), ("dog", "train.png")]
    assert not any(Path(path).name == "test" for path in scanned_directories)
    assert list_examples(tmp_path, "test") == [("cat", "test.png"), ("dog", "test.png")]


@pytest.mark.parametrize("wrapper", [".", "pets"])
@pytest.mark.parametrize("leaf_classes", [False, True])
def test_splits_inside_classes_are_detected(tmp_path, scanned_directories, wrapper, leaf_classes):
    files = ["cat/train/1.jpg", "dog/train/2.jpg", "dog/0.jpg", "cat/val/3.jpg"]
    write_files(tmp_path / wrapper, [*files, "cat/test/4.jpg", "dog/Test/5.jpg"])
    options = {"leaf_classes": leaf_classes}
    assert sorted(list_examples(tmp_path, **options)) == sorted([*EXPECTED, ("dog", "0.jpg")])
    assert list_examples(tmp_path, "val", **options) == [("cat", "3.jpg")]
    assert list_skipped(tmp_path) == {}
    assert not any(Path(path).name.lower() == "test" for path in scanned_directories)
    assert list_examples(tmp_path, "test", **options) == [("cat", "4.jpg"), ("dog", "5.jpg")]


@pytest.mark.parametrize("names", [("fresh", "rotten"), ("car", "train")])
def test_identical_subdirectory_names_are_merged(tmp_path, names):
    write_files(tmp_path, [f"{label}/{name}/1.jpg" for label in "ab" for name in names])
    assert [label for label, _ in list_examples(tmp_path)] == list("aabb")
    assert "merged" in get_split_index(tmp_path).notes[0]


def test_nested_classes_are_reported_and_selectable(tmp_path):
    write_files(tmp_path, [*prefix_paths("pets"), "wild/fox/3.jpg"])
    (note,) = get_split_index(tmp_path).notes
    assert "pets, wild" in note
    assert "--leaf-classes" in note
    assert list_examples(tmp_path, leaf_classes=True) == [*EXPECTED, ("fox", "3.jpg")]


def test_repeated_leaf_names_are_qualified_in_every_split(tmp_path):
    write_files(tmp_path, [*prefix_paths("train/old", "train/young"), "test/old/cat/3.jpg"])
    labels = [label for label, _ in list_examples(tmp_path, leaf_classes=True)]
    assert labels == ["old/cat", "old/dog", "young/cat", "young/dog"]
    assert list_examples(tmp_path, "test", leaf_classes=True) == [("old/cat", "3.jpg")]


@pytest.mark.parametrize("image", ["3.jpg", "images/3.jpg", "unknown/3.jpg"])
def test_unlabeled_splits_are_skipped(tmp_path, image):
    without_val = write_files(tmp_path / "a", [*prefix_paths("train"), f"val/{image}"])
    assert list_examples(without_val, "val") is None
    assert list_skipped(without_val) == {"val": "its images have no labels"}

    without_test = write_files(tmp_path / "b", [*prefix_paths("train", "val"), f"test/{image}"])
    split_index = list_evaluation_split(open_source(without_test))
    assert [example.source.parts[-3] for example in split_index.examples] == ["val", "val"]
    assert [Path(entry.path).name for entry in split_index.skipped] == ["test"]


@pytest.mark.parametrize(
    ("images", "tables"),
    [(prefix_paths("train"), {}), (["train/1.jpg"], {"labels.csv": "id,breed\n1,cat"})],
)
def test_unlabeled_test_is_not_replaced_by_training_images(tmp_path, model, images, tables):
    write_files(tmp_path, [*images, "test/3.jpg"], tables)
    with pytest.raises(DataError, match="test: its images have no labels"):
        model.evaluate(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "id,breed\n1,cat\n2,dog\n",
        "1,cat\n2,dog\n",
        ",image_id,breed\n0,1,cat\n1,2,dog\n",
        "image,label\n1.jpg,cat\n2.jpg,dog\n",
        "image_id,cat,dog\n1,1.0,0.0\n2,0.0,1.0\n",
        "path,width,cat,dog\ntrain/1.jpg,640,TRUE,FALSE\ntrain/2.jpg,480,FALSE,TRUE\n",
        "train/1.jpg cat\ntrain/2.jpg   dog\n",
        "1 cat\n2 dog\n",
        "id,image,choice,annotator\n7,/data/upload/3/1.jpg,cat,1\n8,/data/upload/3/2.jpg,dog,1\n",
        "annotation_id,annotator,animal,created_at,id,image,lead_time\n"
        "1,1,cat,2024,1,/data/upload/3/0a1b2c3d-1.jpg,2.5\n2,1,dog,2024,2,/data/upload/3/ffffffff-2.jpg,3\n",
        "image,choice\n/data/local-files/?d=my%20pets/1.jpg,cat\ns3://bucket/2.jpg,dog\n",
    ],
)
@pytest.mark.parametrize("data", ["labels.csv", "."])
def test_table_formats_are_parsed(tmp_path, scanned_directories, text, data):
    write_files(tmp_path, ["train/1.jpg", "train/2.jpg", "test/1.jpg"], {"labels.csv": text})
    assert list_examples(tmp_path / data) == EXPECTED
    assert get_split_index(tmp_path / data).examples[0].source.parent.name == "train"
    assert tmp_path / "test" not in scanned_directories


@pytest.mark.parametrize(
    "text", ["a b/1.jpg 0\na b/0.jpg 1", "id,target\n1,0\n0,1", "id,0,1\n1,1,0\n0,0,1"]
)
def test_class_indices_stay_labels(tmp_path, text):
    write_files(tmp_path, ["a b/0.jpg", "a b/1.jpg"], {"train.txt": text})
    assert list_examples(tmp_path / "train.txt") == [("0", "1.jpg"), ("1", "0.jpg")]


def test_missing_image_does_not_match_same_name_in_other_directory(tmp_path):
    write_files(
        tmp_path, prefix_paths("images"), {"a.csv": "cat/1.jpg,cat\ncat/2.jpg,cat\ndog/2.jpg,dog"}
    )
    exists = [example.source.exists() for example in get_split_index(tmp_path / "a.csv").examples]
    assert sorted(exists) == [False, True, True]


@pytest.mark.parametrize(
    ("heading", "values"),
    [("is_valid", ["False", "True"]), ("Is Val", ["0", "1"]), ("isValidation", ["", "yes"])],
)
def test_boolean_column_is_the_split(tmp_path, heading, values):
    text = f"name,breed,{heading}\ncat/1.jpg,cat,{values[0]}\ndog/2.jpg,dog,{values[1]}\n"
    file = write_files(tmp_path, PETS, {"a.csv": text}) / "a.csv"
    assert list_examples(file) + list_examples(file, "val") == EXPECTED
    assert list_examples(file) == EXPECTED[:1]


def test_ambiguous_table_names_the_options(tmp_path):
    text = "id,breed,color\n1,cat,red\n2,dog,red\n"
    write_files(tmp_path, prefix_paths("large", "small"), {"a.csv": text})
    file = tmp_path / "a.csv"
    with pytest.raises(DataError, match=r"--label-column.*breed, color"):
        list_examples(file)
    with pytest.raises(DataError, match=r"large.*small.*--image-directory"):
        list_examples(file, label_column="breed")
    assert list_examples(file, label_column="Breed", image_directory="small") == EXPECTED


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("tables/a.csv", {}, "--image-directory"),
        ("tables/a.csv", {"image_directory": "gone"}, "gone is not a directory"),
        ("tables/a.csv", {"label_column": "kind"}, "0 columns 'kind'"),
        ("tables/a.csv", {"leaf_classes": True}, "--leaf-classes .* doesn't apply"),
        ("tables/a.jsonl", {}, "line 2: expected one JSON object"),
        ("tables/b.jsonl", {}, "line 1: expected one class name"),
        ("images", {"label_column": "kind"}, "--label-column .* doesn't apply"),
    ],
)
def test_list_split_rejects_invalid_input(tmp_path, data, options, message):
    tables = {
        "tables/a.csv": "path,label\ncat/1.jpg,cat",
        "tables/a.jsonl": "{}\n{",
        "tables/b.jsonl": json.dumps({"file_name": "1.jpg", "label": ["a", "b"]}),
    }
    with pytest.raises(DataError, match=message):
        list_examples(write_files(tmp_path, prefix_paths("images"), tables) / data, **options)


def test_layout_options_apply_to_commands_and_library(tmp_path, run_cli, model):
    data = write_task_images(tmp_path / "pets", ["cat", "dog"])
    rows = [
        f"{path.parent.name}/{path.stem},{path.parent.name},x" for path in data.glob("train/*/*")
    ]
    write_files(tmp_path, [], {"tables/pets.csv": "\n".join(["id,breed,note", *rows])})
    file, directory = tmp_path / "tables/pets.csv", tmp_path / "model"
    options = ["--image-directory", data / "train", "--label-column", "breed", "--json"]
    model.save(directory)
    for command in (["add", "--method", "features"], ["evaluate"], ["calibrate"]):
        exit_code, output, errors = run_cli(command[0], directory, file, *command[1:], *options)
        assert exit_code == 0, errors
        assert json.loads(output)["images"] == 20

    keywords = {"image_directory": data / "train", "label_column": "breed"}
    assert model.add("pets", file, method="features", **keywords).classes == ["cat", "dog"]
    assert model.evaluate(file, **keywords).images == model.calibrate(file, **keywords).images == 20


def test_add_reports_merged_subdirectories(tmp_path, run_cli, model):
    data = write_task_images(tmp_path / "data", ["pets/cat", "pets/dog", "wild/fox"], test=0)
    model.save(tmp_path / "model")
    command = ["add", tmp_path / "model", data, "--method", "features", "--json", "--task"]
    assert "--leaf-classes" in run_cli(*command, "merged")[2]
    assert json.loads(run_cli(*command, "leaves", "--leaf-classes")[1])["classes"] == [
        "cat",
        "dog",
        "fox",
    ]
