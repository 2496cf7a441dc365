"""Data from Python gives the same model, and the same predictions, as a directory."""

import copy
import io
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from helpers import serialize_state
from methods.harness import get_base_model
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import everlearn
from everlearn import DataError
from everlearn.data.sources import open_source


def train_model(data):
    model = copy.copy(get_base_model())
    model.add("task", data, method="features", flip=False)
    return model


@pytest.fixture(scope="module")
def model(data_root):
    return train_model(data_root / "first")


def list_pairs(directory):
    return [(path, path.parent.name) for path in sorted(directory.glob("*/*"))]


def make_hugging_face_dataset(directory):
    paths, labels = zip(*list_pairs(directory), strict=True)
    features = {"img": datasets.Image(), "kind": datasets.ClassLabel(names=["cat", "bee", "ant"])}
    columns = {"img": [{"bytes": path.read_bytes()} for path in paths], "kind": labels}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def concatenate_subsets(data):
    return ConcatDataset([Subset(data, range(12)), Subset(data, range(12, len(data)))])


DATA_FACTORIES = {
    "pairs": list_pairs,
    "generator": lambda directory: (
        (Image.open(path), label) for path, label in list_pairs(directory)
    ),
    "columns": lambda directory: tuple(map(list, zip(*list_pairs(directory), strict=True))),
    "dict": lambda directory: {str(path): label for path, label in list_pairs(directory)},
    "splits": lambda directory: {"train": directory, "test": "never opened"},
    "ImageFolder": ImageFolder,
    "tensors": lambda directory: ImageFolder(directory, transforms.ToTensor()),
    "subsets": lambda directory: concatenate_subsets(ImageFolder(directory, np.array)),
    "Hugging Face": make_hugging_face_dataset,
    "DatasetDict": lambda directory: datasets.DatasetDict(
        train=make_hugging_face_dataset(directory).with_format("torch")
    ),
}


@pytest.mark.parametrize("form", DATA_FACTORIES)
def test_python_data_trains_same_model_as_directory(model, data_root, form):
    actual = train_model(DATA_FACTORIES[form](data_root / "first" / "train"))
    assert actual.tasks["task"] == ["ant", "bee", "cat"]
    assert serialize_state(actual) == serialize_state(model)


def test_evaluate_and_compare_accept_python_data(model, data_root, tmp_path):
    data = {
        split: make_hugging_face_dataset(data_root / "first" / split) for split in ["train", "test"]
    }
    assert model.evaluate(data) == model.evaluate(data_root / "first")
    options = {"backbone": "test_resnet", "image_size": 32}
    comparison = everlearn.compare({"insects": data}, [], tmp_path, **options)
    assert [(task.name, task.scored_images) for task in comparison.setup.tasks] == [("insects", 12)]


def list_labels(data):
    return [example.label for example in open_source(data).list_split("train").examples]


def test_integer_labels_are_names_without_dataset_classes(data_root):
    images = torch.rand(3, 3, 8, 8)
    assert list_labels(TensorDataset(images, torch.tensor([10, 2, 2]))) == ["10", "2", "2"]
    data = (images.numpy(), np.array([1.0, np.nan, 0]))
    assert list_labels(data) == ["1", "0"]
    assert [entry.path for entry in open_source(data).list_split("train").skipped] == ["item 1"]
    relabeled = ImageFolder(data_root / "second" / "test", target_transform=lambda index: 1 - index)
    assert list_labels(relabeled) == [*"11110000"]


def test_custom_loader_and_class_mapping_are_used(data_root):
    data = ImageFolder(data_root / "second" / "test", loader=lambda _: Image.new("RGB", (1, 1)))
    data.classes = {"y": 1, "x": 0}
    example = open_source(data).list_split("train").examples[0]
    assert example.source().size == (1, 1)
    assert example.label == "x"


def test_class_to_idx_with_integer_keys_is_not_inverted():
    data = TensorDataset(torch.rand(3, 3, 8, 8), torch.arange(3))
    data.class_to_idx = {2: 0, 0: 1, 1: 2}
    assert list_labels(data) == ["2", "0", "1"]


def test_damaged_item_is_skipped_and_reported(data_root, tmp_path):
    (tmp_path / "empty.png").touch()
    data = ImageFolder(data_root / "first" / "train", np.array)
    data.samples.insert(3, (tmp_path / "empty.png", 0))
    result = copy.copy(get_base_model()).add("task", data, method="features")
    assert result.images == 30
    assert [file.path for file in result.skipped] == ["item 3"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TensorDataset(torch.linspace(-2, 2, 96).view(2, 3, 4, 4), torch.arange(2)), "Normalize"),
        (TensorDataset(torch.rand(2, 3, 8, 8), torch.eye(2)), "one integer"),
        (DataLoader([1, 2]), r"\.dataset"),
        ((["a.png", "b.png", "c.png"], ["x", "y"]), "3 images and 2 labels"),
        (["a.png", "b.png"], r"\(image, label\)"),
        (7, "of type int"),
        ({"train": [], "eval": []}, "'eval' is not a split"),
        ({"train": [], "val": [], "tset": []}, "'tset' is not a split"),
        ([], "no readable image"),
        (datasets.Dataset.from_dict({"text": ["a"], "label": [0]}), "holds the image"),
    ],
)
def test_add_rejects_invalid_python_data(data, message):
    with pytest.raises(DataError, match=message):
        train_model(data)


@pytest.mark.parametrize(
    "convert",
    [
        Path.read_bytes,
        lambda path: io.BytesIO(path.read_bytes()),
        Image.open,
        lambda path: np.array(Image.open(path)),
        lambda path: np.array(Image.open(path).convert("RGBA")) / 255,
        lambda path: np.array(Image.open(path)).transpose(2, 0, 1),
        lambda path: transforms.ToTensor()(Image.open(path)).requires_grad_(),
        lambda path: transforms.PILToTensor()(Image.open(path))[None],
        lambda path: np.array([str(path)]),
    ],
)
def test_predict_matches_file_for_in_memory_image(model, data_root, convert):
    path = data_root / "first" / "test" / "bee" / "0.png"
    (expected,) = model.predict(path, top=3)
    for images in (convert(path), [convert(path)]):
        assert [prediction.top for prediction in model.predict(images, top=3)] == [expected.top]


def test_predict_accepts_batches_and_rejects_invalid_images(model):
    assert len(model.predict([torch.rand(5, 1, 20, 30), np.zeros((9, 9), np.uint8)])) == 6
    for images, message in [
        (torch.rand(2, 9, 9), "shape"),
        (np.full((9, 9, 3), 200.0), "from 0 to 1"),
        ([torch.rand(3, 9, 9), b"<html>"], "item 1: not an image"),
        (None, "of type NoneType"),
    ]:
        with pytest.raises(DataError, match=message):
            model.predict(images)


def test_check_accepts_iterator(model, data_root):
    check_data = iter(list_pairs(data_root / "first" / "test"))
    result = copy.copy(model).add(
        "more", data_root / "second", method="features", check={"task": check_data}
    )
    assert result.old_tasks[-1].after.images == 12


def test_split_mapping_accepts_directory_of_splits(model, data_root):
    assert model.evaluate({"test": data_root / "first"}).images == 12


def test_class_names_are_read_once_per_dataset():
    class CountingList(list):
        read_count = 0

        @property
        def class_to_idx(self):
            self.read_count += 1
            return {"cat": 0, "dog": 1}

    data = CountingList([("1.jpg", 1), ("2.jpg", 0)] * 5)
    examples = open_source(Subset(data, range(10))).list_split("train").examples
    assert [example.label for example in examples] == ["dog", "cat"] * 5
    assert data.read_count == 1
