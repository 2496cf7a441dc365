"""Stratified splits and folds that keep the copies of one photo together.

`groups` holds an integer for each image, which the copies of one photo share.
"""

import torch
from torch import Tensor

MIN_GROUPS_TO_SPLIT = 5


def split_stratified(labels: Tensor, groups: Tensor, fraction: float, seed: int) -> Tensor:
    """Return a mask that holds out `fraction` of each class with `MIN_GROUPS_TO_SPLIT` groups."""
    groups = _get_first_indices(groups)
    roots = _shuffle_within_classes(labels, groups, seed)
    is_held_out = torch.zeros(len(labels), dtype=torch.bool)
    for members in roots.split(labels[roots].bincount().tolist()):
        if fraction and len(members) >= MIN_GROUPS_TO_SPLIT:
            is_held_out[members[: max(1, round(fraction * len(members)))]] = True
    # A group with two labels must not take the last training image of the second.
    is_missing = ~torch.isin(labels, labels[~is_held_out[groups]])
    is_held_out[groups[is_missing]] = False
    return is_held_out[groups]


def assign_folds(labels: Tensor, groups: Tensor, fold_count: int) -> Tensor:
    """Return each image's fold index."""
    groups = _get_first_indices(groups)
    roots = _shuffle_within_classes(labels, groups, seed=0)
    folds = torch.empty_like(labels)
    folds[roots] = torch.arange(len(roots)) % fold_count
    return folds[groups]


def mark_independent(labels: Tensor, groups: Tensor) -> Tensor:
    """Return a mask of one image for each group and label, so that a score counts no copy."""
    return _get_first_indices(groups * (labels.max() + 1) + labels) == torch.arange(len(labels))


def _get_first_indices(keys: Tensor) -> Tensor:
    """Return the index at which each element's value first occurs."""
    keys = keys.unique(return_inverse=True)[1]
    return keys.scatter_reduce(0, keys, torch.arange(len(keys)), "amin", include_self=False)[keys]


def _shuffle_within_classes(labels: Tensor, groups: Tensor, seed: int) -> Tensor:
    """Return the first image of each group, sorted by class."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    order = order[groups[order] == order]
    return order[labels[order].argsort(stable=True)]
