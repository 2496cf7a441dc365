"""Datasets that exceed the image cache."""

import copy
import errno
import os
import tempfile

import pytest
import torch
from helpers import write_task_images

from everlearn import DataError
from everlearn.data import dataset
from everlearn.data.reading import read_task
from everlearn.data.sources import open_source
from everlearn.progress import SILENT

TRAINING_OPTIONS = {"method": "afa", "epochs": 1, "batch_size": 16}


def raise_disk_full(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [(dataset, "MAX_CACHE_BYTES", 20_000), (tempfile, "TemporaryFile", raise_disk_full)],
)
def test_uncached_images_train_identically(model, data_root, monkeypatch, owner, name, value):
    cached = copy.copy(model).add("first", data_root / "first", **TRAINING_OPTIONS)
    monkeypatch.setattr(owner, name, value)
    assert model.add("first", data_root / "first", **TRAINING_OPTIONS) == cached


def test_cache_file_stays_within_max_cache_bytes(monkeypatch):
    monkeypatch.setattr(dataset, "MAX_CACHE_BYTES", 1000)
    images = [torch.full((10, 10, 3), value, dtype=torch.uint8) for value in range(5)]
    cache = dataset.ImageCache()
    readers = [cache.store_image(image) for image in images]
    assert os.fstat(cache.file.fileno()).st_size == 900
    assert [reader and reader().unique().item() for reader in readers] == [0, 1, 2, None, None]


def test_cache_stores_channels_last_feature_map_of_one_pixel():
    features = torch.arange(4.0).as_strided((4, 1, 1), (1, 4, 4))
    assert dataset.ImageCache().store_image(features)().equal(features)


def test_error_names_file_deleted_between_epochs(model, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "MAX_CACHE_BYTES", 0)
    data = write_task_images(tmp_path, ["a", "b"], train=2, test=0)
    images = read_task(open_source(data), model.manifest.preprocessing, SILENT)
    (data / "train" / "b" / "1.png").unlink()
    with pytest.raises(DataError, match=r"1\.png is no longer readable"):
        list(images.train.iter_pixels())
