"""Near-duplicate groups, and the splits that keep them together."""

import io

import numpy as np
import pytest
import torch
from helpers import draw_polygons
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from everlearn.data import duplicates
from everlearn.data.duplicates import group_duplicates, list_groups, make_thumbnails
from everlearn.data.splits import assign_folds, mark_independent, split_stratified


def recompress_image(image):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=30)
    return Image.open(file)


def get_groups(images, labels=None):
    pixels = (torch.from_numpy(np.array(image)) for image in images)
    labels = torch.zeros(len(images), dtype=torch.long) if labels is None else labels
    return group_duplicates(make_thumbnails(pixels, len(images)), labels).tolist()


@pytest.mark.parametrize(
    "transform",
    [
        Image.Image.copy,
        recompress_image,
        ImageOps.mirror,
        lambda image: image.resize((60, 45)),
        lambda image: image.rotate(5, Image.Resampling.BILINEAR),
        lambda image: image.crop((5, 2, 92, 90)),
        lambda image: image.crop((16, 2, 93, 79)),
        lambda image: ImageEnhance.Brightness(image).enhance(0.7),
    ],
)
def test_copies_share_a_group_and_other_images_do_not(transform):
    rng = np.random.default_rng(0)
    originals = [draw_polygons(rng) for _ in range(20)]
    groups = get_groups(originals + list(map(transform, originals)))
    assert groups[:20] == list(range(20))
    assert all(group in (index, 20 + index) for index, group in enumerate(groups[20:]))
    assert len(set(groups)) <= 21  # An image with almost no luminance contrast may be missed.


def test_look_alike_products_are_not_copies_of_each_other():
    rng, images = np.random.default_rng(0), []
    for _ in range(30):
        images.append(Image.new("RGB", (96, 96), tuple(rng.integers(170, 255, 3))))
        left, top = rng.integers(20, 28, 2)
        ImageDraw.Draw(images[-1]).ellipse((left, top, left + 48, top + 48), (40, 40, 90))
    assert get_groups([*images, images[3]]) == [*range(30), 3]


def test_oversampled_rare_class_keeps_its_groups():
    rng = np.random.default_rng(0)
    originals = [draw_polygons(rng) for _ in range(12)]
    rotated = [
        image.rotate(angle, Image.Resampling.BILINEAR)
        for angle in (-6, -3, 3, 6)
        for image in originals[10:]
    ]
    groups = get_groups(originals + rotated, torch.tensor([0] * 10 + [1] * 10))
    assert groups == [*range(12), *4 * [10, 11]]


def test_tree_search_finds_the_groups_of_an_exhaustive_search(monkeypatch):
    rng = np.random.default_rng(0)
    originals = [draw_polygons(rng) for _ in range(60)]
    monkeypatch.setattr(duplicates, "MAX_LEAF_SIZE", 32)
    assert get_groups(originals + list(map(recompress_image, originals))) == 2 * list(range(60))


def test_single_image_is_its_own_group():
    assert get_groups([Image.new("RGB", (1, 1))]) == [0]


def test_list_groups_names_only_groups_with_several_keys():
    groups, keys = torch.tensor([0, 0, 2, 2, 2, 5]), torch.tensor([0, 0, 1, 1, 0, 1])
    assert list_groups(groups, keys, "abcdef") == [["c", "d", "e"]]


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.integers(0, 30), min_size=2, max_size=5).filter(any), st.integers(0, 9))
def test_splits_are_seeded_and_stratified_and_keep_groups_together(sizes, seed):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).repeat(3)
    groups = 100 + torch.arange(sum(sizes)).repeat(3)
    is_held_out = split_stratified(labels, groups, 0.2, seed)
    assert is_held_out.equal(split_stratified(labels, groups, 0.2, seed))
    for values in (is_held_out, assign_folds(labels, groups, 5)):
        assert values.equal(values[: sum(sizes)].repeat(3))
    counts = labels[is_held_out & mark_independent(labels, groups)].bincount(minlength=len(sizes))
    assert counts.tolist() == [round(size / 5) if size >= 5 else 0 for size in sizes]


def test_copy_under_two_labels_never_empties_class():
    labels, groups = torch.tensor([0, 0, 0, 0, 0, 1]), torch.tensor([0, 1, 2, 3, 4, 0])
    assert not any(split_stratified(labels, groups, 0.2, seed)[5] for seed in range(20))
