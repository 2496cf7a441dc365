"""The published layouts of the paper's datasets."""

import os
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from scipy.io import loadmat, savemat

from everlearn.data.official import OFFICIAL_DATASETS, open_official
from everlearn.data.sources import open_source
from everlearn.errors import DataError, SettingsError

DEVKIT = "ILSVRC2012_devkit_t12"


def write_files(directory, files):
    """Write text, MATLAB variables for a dict, or a directory for None."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.mkdir()
        elif isinstance(content, dict):
            savemat(path, content)
        else:
            path.write_text(content)
    return directory


def make_struct_array(fields, *rows):
    return np.array(list(rows), dtype=[(field, object) for field in fields])


def make_car_annotations(*labels):
    rows = [(f"{index:05}.jpg", label) for index, label in enumerate(labels, start=1)]
    return {"annotations": make_struct_array(["fname", "class"], *rows)}


DATASET_FILES = {
    "scenes": {
        "Images/bar/unlisted.jpg": "",
        "TrainImages.txt": "bar/a b.jpg\r\ngym/c.jpg\r\n",
        "TestImages.txt": "gym/d.jpg\n\n",
    },
    "birds": {
        "images": None,
        "images.txt": "1 gull/a.jpg\n2 tern/b.jpg\n3 tern/c.jpg\n",
        "classes.txt": "2 002.Tern\n1 001.Gull\n",
        "image_class_labels.txt": "3 2\n1 1\n2 2\n",
        "train_test_split.txt": "2 0\n3 1\n1 1\n",
    },
    "flowers": {
        "jpg": None,
        "imagelabels.mat": {"labels": [1, 2, 1, 2, 2, 1]},
        "setid.mat": {"trnid": [1, 2], "valid": [3, 4], "tstid": [5, 6]},
    },
    "aircraft": {
        "images": None,
        "variants.txt": "F/A-18\nCessna 172\n",
        "manufacturers.txt": "Boeing\nCessna\n",
        "images_variant_train.txt": "01 F/A-18\n",
        "images_variant_val.txt": "02 Cessna 172\n",
        "images_variant_test.txt": "03 F/A-18\n",
        "images_manufacturer_train.txt": "01 Boeing\n",
        "images_manufacturer_val.txt": "02 Cessna\n",
    },
    "cars": {
        "cars_train": None,
        "cars_test": None,
        "devkit/cars_meta.mat": {"class_names": np.array(["Audi", "Ram C/V"], dtype=object)},
        "devkit/cars_train_annos.mat": make_car_annotations(1, 2),
        "cars_test_annos_withlabels.mat": make_car_annotations(2, 1),
    },
    "imagenet": {
        "val": None,
        "train/n01/a.JPEG": "",
        f"{DEVKIT}/data/meta.mat": {
            "synsets": make_struct_array(["ILSVRC2012_ID", "WNID"], (1, "n02"), (2, "n01"))
        },
        f"{DEVKIT}/data/ILSVRC2012_validation_ground_truth.txt": "2\n1\n",
    },
}
EXPECTED_TRAIN = {
    "scenes": {"Images/bar/a b.jpg": "bar", "Images/gym/c.jpg": "gym"},
    "birds": {"images/gull/a.jpg": "001.Gull", "images/tern/c.jpg": "002.Tern"},
    "flowers": {
        "jpg/image_00001.jpg": "pink primrose",
        "jpg/image_00002.jpg": "hard-leaved pocket orchid",
        "jpg/image_00003.jpg": "pink primrose",
        "jpg/image_00004.jpg": "hard-leaved pocket orchid",
    },
    "aircraft": {"images/01.jpg": "F/A-18", "images/02.jpg": "Cessna 172"},
    "cars": {"cars_train/00001.jpg": "Audi", "cars_train/00002.jpg": "Ram C/V"},
    "imagenet": {"train/n01/a.JPEG": "n01"},
}
EXPECTED_TEST = {
    "scenes": {"Images/gym/d.jpg": "gym"},
    "birds": {"images/tern/b.jpg": "002.Tern"},
    "flowers": {
        "jpg/image_00005.jpg": "hard-leaved pocket orchid",
        "jpg/image_00006.jpg": "pink primrose",
    },
    "aircraft": {"images/03.jpg": "F/A-18"},
    "cars": {"cars_test/00001.jpg": "Ram C/V", "cars_test/00002.jpg": "Audi"},
    "imagenet": {
        "val/ILSVRC2012_val_00000001.JPEG": "n01",
        "val/ILSVRC2012_val_00000002.JPEG": "n02",
    },
}


@pytest.fixture
def write_dataset(tmp_path, monkeypatch):
    """Write a minimal mock of a dataset, by default under its official directory name."""
    monkeypatch.setattr("torchvision.datasets.flowers102.check_integrity", lambda *_: True)

    def write_dataset(name, directory=None):
        return write_files(
            tmp_path / (directory or OFFICIAL_DATASETS[name].official_directory),
            DATASET_FILES[name],
        )

    return write_dataset


@pytest.fixture
def copy_index_files(tmp_path):
    """Copy a dataset's real index files, and add the given ones."""
    official = Path(os.environ.get("EVERLEARN_DATA", ""), "official")
    if "EVERLEARN_DATA" not in os.environ or not official.is_dir():
        pytest.skip("EVERLEARN_DATA doesn't name a directory with the official index files")

    def copy_index_files(name, files):
        for file in (official / name).rglob("*.*"):
            copy = tmp_path / file.relative_to(official)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        return write_files(tmp_path / name, files)

    return copy_index_files


def get_labels(source, split, directory):
    examples = source.list_split(split).examples
    return {example.source.relative_to(directory).as_posix(): example.label for example in examples}


@pytest.mark.parametrize("name", OFFICIAL_DATASETS)
@pytest.mark.parametrize("is_renamed", [False, True])
def test_dataset_is_read_without_writing(write_dataset, tmp_path, name, is_renamed):
    directory = write_dataset(name, name if is_renamed else None)
    files = sorted(tmp_path.rglob("*"))
    sources = [open_source(directory), open_official(name, tmp_path)]
    if not is_renamed:
        sources += [open_source(tmp_path), open_source(directory.parent)]
    for source in sources:
        assert source.name == name
        assert get_labels(source, "train", directory) == EXPECTED_TRAIN[name]
        assert get_labels(source, "test", directory) == EXPECTED_TEST[name]
        assert source.list_split("val") is None
    assert sorted(tmp_path.rglob("*")) == files


@pytest.mark.parametrize("name", OFFICIAL_DATASETS)
def test_dataset_may_be_working_directory(write_dataset, monkeypatch, name):
    monkeypatch.chdir(write_dataset(name))
    assert get_labels(open_source("."), "test", Path()) == EXPECTED_TEST[name]


def test_open_source_rejects_root_with_several_datasets(write_dataset, tmp_path):
    write_dataset("birds")
    write_dataset("cars")
    assert open_official("cars", tmp_path).name == "cars"
    with pytest.raises(DataError, match=r"several datasets.*CUB_200_2011.*stanford_cars"):
        open_source(tmp_path)


def test_class_directories_take_precedence_over_index_files(tmp_path):
    write_files(tmp_path, {"TrainImages.txt": "", "train/bar/a.jpg": ""})
    assert open_source(tmp_path).description == "folder"


def test_aircraft_labels_are_chosen_and_recorded(write_dataset, tmp_path):
    write_dataset("aircraft")
    assert open_source(tmp_path).description == "FGVC-Aircraft, variant labels"
    source = open_official("aircraft", tmp_path, aircraft_labels="manufacturer")
    assert source.description == "FGVC-Aircraft, manufacturer labels"
    examples = source.list_split("train").examples
    assert [(example.label, example.banner_height) for example in examples] == [
        ("Boeing", 20),
        ("Cessna", 20),
    ]


def test_unknown_name_error_lists_choices(write_dataset, tmp_path):
    write_dataset("aircraft")
    with pytest.raises(SettingsError, match="scenes, birds"):
        open_official("pets", tmp_path)
    with pytest.raises(SettingsError, match="variant, family"):
        open_official("aircraft", tmp_path, aircraft_labels="color")


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("scenes", "TestImages.txt"),
        ("aircraft", "images_variant_test.txt"),
        ("cars", "cars_test_annos_withlabels.mat"),
        ("imagenet", f"{DEVKIT}/data/meta.mat"),
    ],
)
def test_missing_test_index_fails_only_test_split(write_dataset, name, file):
    directory = write_dataset(name)
    (directory / file).unlink()
    assert get_labels(open_source(directory), "train", directory) == EXPECTED_TRAIN[name]
    with pytest.raises(DataError, match=f"{file} is missing"):
        open_source(directory).list_split("test")


@pytest.mark.parametrize(("name", "file"), [("birds", "images.txt"), ("flowers", "setid.mat")])
def test_damaged_index_is_a_data_error(write_dataset, name, file):
    with pytest.raises(DataError, match="index file can't be read"):
        open_source(write_files(write_dataset(name), {file: "<html>"})).list_split("train")


@pytest.mark.parametrize("name", ["flowers", "cars", "imagenet"])
def test_missing_scipy_names_the_extra(write_dataset, monkeypatch, name):
    source = open_source(write_dataset(name))
    monkeypatch.setitem(sys.modules, "scipy", None)
    with pytest.raises(DataError, match=r"everlearn\[datasets\]"):
        source.list_split("test")


def test_imagenet_accepts_devkit_archive_without_train(write_dataset):
    directory = write_dataset("imagenet")
    with tarfile.open(directory / f"{DEVKIT}.tar.gz", "w:gz") as archive:
        archive.add(directory / DEVKIT, DEVKIT)
    shutil.rmtree(directory / DEVKIT)
    shutil.rmtree(directory / "train")
    assert get_labels(open_source(directory), "test", directory) == EXPECTED_TEST["imagenet"]
    assert open_source(directory).list_split("train") is None


def test_sorted_imagenet_is_detected_but_subset_is_not(tmp_path):
    write_files(tmp_path, {"val/n01440764/a.JPEG": ""})
    assert open_source(tmp_path).description == "folder"
    write_files(tmp_path, {"val/n15075141/b.JPEG": ""})
    assert [*get_labels(open_source(tmp_path), "test", tmp_path).values()] == [
        "n01440764",
        "n15075141",
    ]


@pytest.mark.parametrize("name", OFFICIAL_DATASETS)
def test_missing_dataset_error_shows_layout(tmp_path, name):
    with pytest.raises(
        DataError, match=f"{OFFICIAL_DATASETS[name].official_directory} should contain"
    ):
        open_official(name, tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "loader"), [("flowers", "Flowers102"), ("aircraft", "FGVCAircraft")]
)
def test_download_happens_once(write_dataset, tmp_path, monkeypatch, name, loader):
    calls = []

    def download(root, download):
        calls.append((root, download))
        write_dataset(name)

    monkeypatch.setattr(f"torchvision.datasets.{loader}", download)
    for _ in range(2):
        assert open_official(name, tmp_path, download=True).name == name
    assert calls == [(tmp_path, True)]


def test_failed_download_error_shows_layout(tmp_path, monkeypatch):
    def download(root, download):
        raise OSError("no network")

    monkeypatch.setattr("torchvision.datasets.Flowers102", download)
    with pytest.raises(DataError, match=r"(?s)no network.*102flowers\.tgz"):
        open_official("flowers", tmp_path, download=True)


@pytest.mark.parametrize("name", ["scenes", "birds", "cars", "imagenet"])
def test_open_official_rejects_unsupported_download(tmp_path, name):
    with pytest.raises(DataError, match="can't be downloaded"):
        open_official(name, tmp_path, download=True)


@pytest.mark.parametrize(
    ("name", "image_directory", "sizes", "class_count"),
    [
        ("indoor67", "Images", {"train": 5360, "test": 1340}, 67),
        ("cub200", "images", {"train": 5994, "test": 5794}, 200),
        ("flowers102", "jpg", {"train": 2040, "test": 6149}, 102),
        ("aircraft", "images", {"train": 6667}, 100),
        ("cars196", "cars_train", {"train": 8144}, 196),
        ("imagenet", "val", {"test": 50_000}, 1000),
    ],
)
def test_real_splits_have_the_sizes_of_the_paper(
    copy_index_files, name, image_directory, sizes, class_count
):
    source = open_source(copy_index_files(name, {image_directory: None}))
    files = set()
    for split, size in sizes.items():
        examples = source.list_split(split).examples
        assert len(examples) == size
        assert len({example.label for example in examples}) == class_count
        files |= {example.source for example in examples}
    assert len(files) == sum(sizes.values())


def test_real_cars_test_files_are_listed_with_synthetic_labels(copy_index_files):
    directory = copy_index_files("cars196", {"cars_test": None})
    names = loadmat(directory / "devkit/cars_test_annos.mat", squeeze_me=True)["annotations"][
        "fname"
    ]
    annotations = make_struct_array(["fname", "class"], *((name, 1) for name in names))
    write_files(directory, {"cars_test_annos_withlabels.mat": {"annotations": annotations}})
    assert len(get_labels(open_source(directory), "test", directory / "cars_test")) == 8041


def test_real_imagenet_ids_become_wnids(copy_index_files):
    examples = open_source(copy_index_files("imagenet", {"val": None})).list_split("test").examples
    assert [example.label for example in examples[:3]] == ["n01751748", "n09193705", "n02105855"]
