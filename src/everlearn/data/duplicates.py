"""Near-duplicate detection: embeddings propose pairs of images, and their pixels confirm them.

Embeddings alone are not enough: a rotated copy is as far from its original as another photo of the
same class is.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2.functional import rgb_to_grayscale

from everlearn.data.registration import correlate_registered

THUMBNAIL_SIZE = 32
NEIGHBOR_COUNT, PIXEL_NEIGHBOR_COUNT = 6, 4
TREE_COUNT, MAX_LEAF_SIZE = 4, 2048
PAIR_CHUNK_SIZE = 1024

# A resized or recompressed copy is within both limits: pixel RMS, and embedding distance as a
# fraction of the median distance within a class.
MAX_PIXEL_RMS, MAX_RELATIVE_DISTANCE = 4.0, 0.5
# An augmented copy reaches this correlation after affine registration.
MIN_REGISTERED_CORRELATION = 0.8
# Copies under two labels are reported to the user, so they need stronger evidence.
MIN_CROSS_CLASS_CORRELATION = 0.9
# Images that all register onto each other show one product or scene, and are not copies.
# Once a group of MIN_EVIDENCE_COUNT reaches the first fraction, the second is enough for others.
LOOK_ALIKE_FRACTIONS, MIN_LOOK_ALIKE_COUNT, MIN_EVIDENCE_COUNT = (2 / 3, 1 / 3), 3, 5


def make_thumbnails(images: Iterable[Tensor], image_count: int) -> Tensor:
    """Resize uint8 (height, width, 3) images to one uint8 tensor (image_count, 3, size, size)."""
    thumbnails = torch.empty(image_count, 3, THUMBNAIL_SIZE, THUMBNAIL_SIZE, dtype=torch.uint8)
    for thumbnail, image in zip(thumbnails, images, strict=True):
        planes = image[None].permute(0, 3, 1, 2)
        thumbnail[:] = F.interpolate(planes, THUMBNAIL_SIZE, mode="bilinear", antialias=True)[0]
    return thumbnails


def group_duplicates(
    thumbnails: Tensor, labels: Tensor, embeddings: Tensor | None = None
) -> Tensor:
    """Group the copies of each photo, in O(n log n) time and O(n) memory.

    Args:
        thumbnails: The result of `make_thumbnails`.
        labels: The class index of each image.
        embeddings: One vector for each image. Without them, coarse pixels alone propose pairs.

    Returns:
        For each image, the lowest index in its group.
    """
    descriptors = torch.cat(
        list(map(_compute_pixel_descriptors, thumbnails.split(PAIR_CHUNK_SIZE)))
    )
    pairs = _find_neighbor_pairs(descriptors, PIXEL_NEIGHBOR_COUNT)
    if embeddings is None:
        embeddings = descriptors
    else:
        embeddings = F.normalize(embeddings)
        pairs = torch.cat([pairs, _find_neighbor_pairs(embeddings, NEIGHBOR_COUNT)]).unique(dim=0)
    max_distance = MAX_RELATIVE_DISTANCE * _compute_class_distance(embeddings, labels) + 1e-3
    is_exact, is_augmented = torch.zeros(2, len(pairs), dtype=torch.bool)
    for chunk in torch.arange(len(pairs)).split(PAIR_CHUNK_SIZE):
        first, second = thumbnails[pairs[chunk].T].float()
        is_near = F.pairwise_distance(*embeddings[pairs[chunk].T]) <= max_distance
        pixel_rms = (first - second).square().mean(dim=(1, 2, 3)).sqrt()
        is_exact[chunk] = is_near & (pixel_rms <= MAX_PIXEL_RMS)
        correlations = correlate_registered(rgb_to_grayscale(first), rgb_to_grayscale(second))
        is_same_class = torch.eq(*labels[pairs[chunk].T])
        limits = torch.where(is_same_class, MIN_REGISTERED_CORRELATION, MIN_CROSS_CLASS_CORRELATION)
        is_augmented[chunk] = correlations >= limits

    exact_groups = _find_components(pairs[is_exact], len(labels))
    groups = _find_components(pairs[is_exact | is_augmented], len(labels))
    is_distinct = exact_groups == torch.arange(len(labels))
    group_sizes = groups[is_distinct].bincount(minlength=len(labels))[groups]
    class_sizes = labels[is_distinct].bincount(minlength=len(labels.bincount()))[labels]
    fractions = (group_sizes >= MIN_LOOK_ALIKE_COUNT) * group_sizes / class_sizes.clamp_min(1)
    first_limit, other_limit = LOOK_ALIKE_FRACTIONS
    is_evident = (fractions > first_limit) & (group_sizes >= MIN_EVIDENCE_COUNT)
    limit = other_limit if is_evident.any() else first_limit
    is_look_alike = torch.isin(labels, labels[fractions > limit])
    is_augmented &= ~is_look_alike[pairs].any(dim=1)
    return _find_components(pairs[is_exact | is_augmented], len(labels))


def mark_conflicts(groups: Tensor, keys: Tensor) -> Tensor:
    """Return a mask of the images that have a copy with another value in `keys`."""
    return torch.isin(groups, groups[keys != keys[groups]])


def list_groups(groups: Tensor, keys: Tensor, paths: Sequence[str]) -> list[list[str]]:
    """Return the paths in each group whose images differ in `keys`, such as labels or splits."""
    members = defaultdict(list)
    for index in mark_conflicts(groups, keys).nonzero()[:, 0].tolist():
        members[int(groups[index])].append(paths[index])
    return list(members.values())


def _compute_pixel_descriptors(thumbnails: Tensor) -> Tensor:
    """Return a unit vector that a horizontal flip doesn't change."""
    coarse = F.adaptive_avg_pool2d(thumbnails.float(), 8)
    coarse -= coarse.mean(dim=(1, 2, 3), keepdim=True)
    left, right = coarse[..., :4], coarse[..., 4:].flip(3)
    return F.normalize(torch.cat([left + right, (left - right).abs()], dim=3).flatten(1))


def _compute_class_distance(embeddings: Tensor, labels: Tensor) -> float:
    """Return the median distance between two random images of one class."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    order = order[labels[order].argsort(stable=True)]
    distances = F.pairwise_distance(embeddings[order[1:]], embeddings[order[:-1]])
    return distances[labels[order].diff() == 0].median().nan_to_num(1.0).item()


def _find_neighbor_pairs(embeddings: Tensor, neighbor_count: int) -> Tensor:
    """Return (pair_count, 2) indices of each image and its approximate nearest neighbors."""
    generator = torch.Generator().manual_seed(0)

    def iter_leaves(indices: Tensor) -> Iterator[Tensor]:
        """Split at the median of a random projection, which rarely separates near neighbors."""
        if len(indices) <= MAX_LEAF_SIZE:
            yield indices
            return
        points = embeddings[indices]
        first, second = points[torch.randint(len(points), (2,), generator=generator)]
        for half in indices[(points @ (first - second)).argsort(stable=True)].chunk(2):
            yield from iter_leaves(half)

    image_count, neighbor_count = len(embeddings), min(neighbor_count, len(embeddings) - 1)
    tree_count = TREE_COUNT if image_count > MAX_LEAF_SIZE else 1
    similarities = torch.empty(image_count, tree_count, neighbor_count)
    neighbors = torch.empty_like(similarities, dtype=torch.long)
    for tree in range(tree_count):
        for leaf in iter_leaves(torch.arange(image_count)):
            cosines = (embeddings[leaf] @ embeddings[leaf].T).fill_diagonal_(-2)
            similarities[leaf, tree], nearest = cosines.topk(neighbors.shape[2])
            neighbors[leaf, tree] = leaf[nearest]
    # Keep each image's best neighbors over all trees, counting each of them once.
    neighbors, order = neighbors.flatten(1).sort()
    similarities = similarities.flatten(1).gather(1, order)
    similarities[:, 1:].masked_fill_(neighbors.diff() == 0, -2)
    neighbors = neighbors.gather(1, similarities.topk(neighbor_count).indices)
    rows = torch.arange(image_count)[:, None]
    keys = (neighbors.minimum(rows) * image_count + neighbors.maximum(rows)).unique()
    return torch.stack([keys // image_count, keys % image_count], dim=1)


def _find_components(pairs: Tensor, image_count: int) -> Tensor:
    """Return the lowest index in each node's connected component."""
    roots = torch.arange(image_count)
    while not (ends := roots[pairs])[:, 0].equal(ends[:, 1]):
        roots.scatter_reduce_(0, ends.amax(dim=1), ends.amin(dim=1), "amin")
        while not roots.equal(roots[roots]):
            roots = roots[roots]
    return roots
