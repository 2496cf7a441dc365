"""Detection of splits, classes and wrappers in a directory of images."""

import os
import tempfile
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from everlearn.data.directory_tree import MAX_DEPTH
from everlearn.data.image_folder import EXPECTED_LAYOUT, find_images
from everlearn.data.sources import open_source
from everlearn.errors import DataError

PETS = ["cat/1.jpg", "dog/2.jpg"]
EXPECTED_EXAMPLES = [("cat", "1.jpg"), ("dog", "2.jpg")]


def write_files(root, *names):
    """Make empty files, and directories for the names that end in a slash."""
    for name in names:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.mkdir(exist_ok=True) if name.endswith("/") else path.touch()
    return root


def prefix_paths(directory, names=PETS):
    return [f"{directory}/{name}" for name in names]


def list_examples(root, split="train"):
    split_index = open_source(root).list_split(split)
    return split_index and [
        (example.label, example.source.name) for example in split_index.examples
    ]


def list_skipped(root):
    entries = open_source(root).list_split("train").skipped
    return {Path(entry.path).relative_to(root).as_posix(): entry.reason for entry in entries}


def test_class_directories_are_the_training_split(tmp_path):
    write_files(tmp_path, *PETS)
    assert list_examples(tmp_path) == EXPECTED_EXAMPLES
    assert list_examples(tmp_path, "val") is None
    assert list_examples(tmp_path, "test") is None
    assert open_source(tmp_path).description == "folder"


def test_open_source_returns_open_source_unchanged(tmp_path):
    source = open_source(tmp_path)
    assert open_source(source) is source


@pytest.mark.parametrize("path_text", [".", "./", "../pets/", "cat/.."])
def test_source_name_is_directory_name_for_relative_path(tmp_path, monkeypatch, path_text):
    monkeypatch.chdir(write_files(tmp_path / "pets", *PETS))
    assert open_source(path_text).name == "pets"
    assert list_examples(path_text) == EXPECTED_EXAMPLES


def test_system_files_are_ignored(tmp_path):
    ignored_names = [".DS_Store", "Thumbs.db", "._x.jpg", "README", "README.md"]
    ignored_names += ["__MACOSX/cat/1.jpg", ".ipynb_checkpoints/1.jpg", "@eaDir/1.jpg"]
    write_files(tmp_path, *PETS, *ignored_names, *prefix_paths("cat", ignored_names))
    (tmp_path / "cat/notes.txt").write_text("BMW, as a bitmap begins, and other words")
    assert list_examples(tmp_path) == EXPECTED_EXAMPLES
    assert list_skipped(tmp_path) == {}


def test_images_are_detected_by_suffix_or_content(tmp_path):
    names = ["a.JPG", "b.jfif", "c.webp", "d.HEIC", "e.nef"]
    write_files(tmp_path, *prefix_paths("cat", names))
    Image.new("RGB", (2, 2)).save(tmp_path / "cat/f", format="PNG")
    assert [name for _, name in list_examples(tmp_path)] == [*names, "f"]


def test_skipped_paths_are_reported(tmp_path):
    write_files(tmp_path, *PETS, "fox/", "owl/.DS_Store", "loose.jpg")
    (tmp_path / "yak").symlink_to("detached")
    assert list_examples(tmp_path) == EXPECTED_EXAMPLES
    assert list_skipped(tmp_path) == {
        "fox": "class directory without images",
        "owl": "class directory without images",
        "loose.jpg": "not in a class directory",
        "yak": "broken link",
    }


@pytest.mark.parametrize("wrapper", [".", "pets", "pets/pets"])
@pytest.mark.parametrize(
    "names",
    [("train", "val", "test"), ("Train", "valid", "TEST"), ("training", "validation", "Testing")],
)
def test_split_aliases_are_found_inside_wrappers(tmp_path, wrapper, names):
    for name in names:
        write_files(tmp_path / wrapper, f"{name}/cat/{name}.jpg")
    for split, name in zip(("train", "val", "test"), names, strict=True):
        assert list_examples(tmp_path, split) == [("cat", f"{name}.jpg")]


@pytest.mark.parametrize("wrapper", ["pets", "pets/pets", "train", "train/train"])
def test_wrapper_around_classes_is_skipped(tmp_path, wrapper):
    write_files(
        tmp_path, *prefix_paths(wrapper), "__MACOSX/pets/", "README.txt", f"{wrapper}/cover.jpg"
    )
    assert list_examples(tmp_path) == EXPECTED_EXAMPLES
    assert list(list_skipped(tmp_path)) == [f"{wrapper}/cover.jpg"]


def test_split_nested_in_same_name_is_unwrapped(tmp_path):
    write_files(tmp_path, *prefix_paths("train/train"), *prefix_paths("test/test"))
    assert list_examples(tmp_path) == list_examples(tmp_path, "test") == EXPECTED_EXAMPLES


@pytest.mark.parametrize(
    "files",
    [["cat/1.jpg"], ["cat/1.jpg", "cat/more/2.jpg"], ["train/cat/a/1.jpg", "train/cat/b/2.jpg"]],
)
def test_single_class_is_not_a_wrapper(tmp_path, files):
    assert {label for label, _ in list_examples(write_files(tmp_path, *files))} == {"cat"}


@pytest.mark.parametrize(
    "files",
    [
        ["car/1.jpg", "plane/2.jpg", "train/3.jpg"],
        ["car/1.jpg", "train/3.jpg"],
        ["invalid/1.jpg", "valid/2.jpg"],
        ["car/1.jpg", "test/2.jpg", "train/3.jpg"],
        ["car/1.jpg", "plane/2.jpg", "train/diesel/3.jpg", "train/steam/4.jpg"],
    ],
)
def test_class_may_be_named_like_a_split(tmp_path, files):
    write_files(tmp_path, *files)
    assert list_examples(tmp_path) == [(Path(file).parts[0], Path(file).name) for file in files]
    assert list_examples(tmp_path, "test") is None


@pytest.mark.parametrize("wrapper", [".", "pets"])
def test_directory_may_have_only_a_test_split(tmp_path, wrapper):
    write_files(tmp_path / wrapper, *prefix_paths("test"))
    assert list_examples(tmp_path) is None
    assert list_examples(tmp_path, "test") == EXPECTED_EXAMPLES


def test_images_outside_splits_are_reported(tmp_path):
    write_files(
        tmp_path,
        *prefix_paths("train"),
        *prefix_paths("test"),
        "samples/3.jpg",
        "docs/a.txt",
        "cover.jpg",
    )
    assert list_examples(tmp_path) == EXPECTED_EXAMPLES
    assert set(list_skipped(tmp_path)) == {"samples", "cover.jpg"}


def test_list_split_rejects_ambiguous_split_or_class(tmp_path):
    write_files(tmp_path, *prefix_paths("train"), *prefix_paths("holdout"))
    with pytest.raises(DataError, match="split or a class beside holdout"):
        list_examples(tmp_path)


def test_list_split_rejects_duplicate_split_directories(tmp_path):
    write_files(tmp_path, *prefix_paths("train"), *prefix_paths("val"), *prefix_paths("validation"))
    with pytest.raises(DataError, match="val/ and validation/"):
        list_examples(tmp_path, "val")


@pytest.mark.parametrize("others", [[], ["train/cat/1.jpg"], ["train/cat/1.jpg", "more/2.jpg"]])
def test_training_never_scans_test_directory(tmp_path, monkeypatch, others):
    write_files(tmp_path / "pets", *prefix_paths("test"), *others)
    scanned_paths, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scanned_paths.append(path) or scandir(path))
    list_examples(tmp_path, "train")
    list_examples(tmp_path, "val")
    assert scanned_paths
    assert not any("test" in path.relative_to(tmp_path).parts for path in scanned_paths)


def test_symlinked_classes_keep_the_name_of_the_link(tmp_path):
    write_files(tmp_path, "store/a/1.jpg", "store/b/2.jpg", "pets/")
    (tmp_path / "pets/cat").symlink_to("../store/a")
    (tmp_path / "pets/dog").symlink_to("../store/b")
    assert list_examples(tmp_path / "pets") == EXPECTED_EXAMPLES


@pytest.mark.parametrize(
    "links",
    [
        {"cat/up": "."},
        {"cat/up": ".."},
        {"cat/up": "../.."},
        {"up": "."},
        {"self": "self"},
        {"cat/other": "../dog", "dog/other": "../cat"},
    ],
)
def test_symlink_loops_are_ignored(tmp_path, links):
    root = write_files(tmp_path / "pets", *PETS)
    for link, target in links.items():
        (root / link).symlink_to(target)
    assert list_examples(root) == EXPECTED_EXAMPLES
    assert list_skipped(root) == {}
    assert find_images([root]) == [root / name for name in PETS]


def test_subdirectories_belong_to_their_class(tmp_path):
    write_files(tmp_path, "cat/2024/may/1.jpg", "dog/test/2.jpg")
    assert list_examples(tmp_path) == EXPECTED_EXAMPLES


def test_labels_are_nfc_directory_names(tmp_path):
    names = ["0", "1", "10", "2", "<b>", "=1+1", "[red]", "a.b", "café"]
    write_files(tmp_path, *(unicodedata.normalize("NFD", f"{name}/1.jpg") for name in names))
    assert [label for label, _ in list_examples(tmp_path)] == names


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "no images"),
        (["cat/", "dog/notes.txt"], "no images"),
        (["1.jpg", "2.jpg"], "no class directories"),
        (["train/1.jpg", "test/2.jpg"], "no class directories"),
    ],
)
def test_layout_error_shows_expected_layout(tmp_path, files, message):
    with pytest.raises(DataError, match=message) as error_info:
        list_examples(write_files(tmp_path, *files))
    assert EXPECTED_LAYOUT in str(error_info.value)


@pytest.mark.parametrize(
    ("name", "message"), [("gone", "doesn't exist"), ("a.tar", "not a directory")]
)
def test_open_source_rejects_non_directory(tmp_path, name, message):
    with pytest.raises(DataError, match=message):
        open_source(write_files(tmp_path, "a.tar") / name)


def test_list_split_rejects_depth_above_max_depth(tmp_path):
    write_files(tmp_path, "dog/2.jpg", "cat/" + "a/" * (MAX_DEPTH - 1) + "1.jpg")
    assert list_examples(tmp_path) == EXPECTED_EXAMPLES
    write_files(tmp_path, "cat/" + "a/" * MAX_DEPTH)
    with pytest.raises(DataError, match=f"more than {MAX_DEPTH} directories deep"):
        list_examples(tmp_path)


def test_find_images_accepts_files_and_walks_directories(tmp_path):
    write_files(tmp_path, "scan.dat", *prefix_paths("pets", [*PETS, "._1.jpg", "notes.txt"]))
    actual = find_images(tmp_path / name for name in ("scan.dat", "pets"))
    assert actual == [tmp_path / name for name in ("scan.dat", *prefix_paths("pets"))]


@pytest.mark.parametrize(("name", "message"), [("gone", "doesn't exist"), ("empty", "No images")])
def test_find_images_rejects_missing_or_empty_path(tmp_path, name, message):
    with pytest.raises(DataError, match=message):
        find_images([write_files(tmp_path, "empty/") / name])


@pytest.mark.slow
@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    classes=st.dictionaries(
        st.text("ab01é _-", min_size=1, max_size=3),
        st.sets(
            st.sampled_from(["1.jpg", "2.PNG", "x/3.jpg", "x/y/4.jpg", "test/5.jpg"]), min_size=1
        ),
        min_size=2,
        max_size=4,
    ),
    wrapper=st.sampled_from([".", "zip", "zip/zip"]),
    split=st.sampled_from([".", "train", "Training"]),
    ignored_names=st.sets(st.sampled_from([".DS_Store", "._1.jpg", "__MACOSX/1.jpg", "README"])),
    random=st.randoms(use_true_random=False),
)
def test_every_image_is_listed_once_under_its_class(classes, wrapper, split, ignored_names, random):
    files = [(label, name) for label, names in classes.items() for name in sorted(names)]
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory, wrapper, split)
        for label, name in random.sample(files, len(files)):
            write_files(root / label, name, *ignored_names)
        write_files(Path(directory), *ignored_names)
        split_index = open_source(directory).list_split("train")
        assert find_images([Path(directory)]) == [
            example.source for example in split_index.examples
        ]

    expected_files = sorted(files, key=lambda file: (file[0], "/" in file[1], file[1]))
    assert [(example.label, example.source) for example in split_index.examples] == [
        (label, root / label / name) for label, name in expected_files
    ]
    assert split_index.skipped == []
