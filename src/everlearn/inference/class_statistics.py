"""Statistics for task inference: a mean embedding for each class, and one covariance for all.

An image's similarity to a class is the cosine between its embedding and the class mean, both
whitened by that covariance. It infers an image's task, and whether it is out of distribution.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from everlearn.data.splits import assign_folds, mark_independent
from everlearn.inference.discriminant import TaskStatistics, compute_class_means

STATISTICS_STATE_NAME = "class statistics"
SHRINKAGE = 0.5
FOLD_COUNT, MAX_HELD_OUT_IMAGES = 3, 1024
# 1% to 4% of a task's own images are this far below the mean log similarity.
THRESHOLD_STD_COUNT = 3
MIN_SIMILARITY = 0.05
MAX_DEVIATIONS = 6  # In median absolute deviations.
MIN_THRESHOLD_IMAGES = 30
SAMPLES_PER_ROW = 200


@dataclass(frozen=True)
class ClassStatistics:
    """CPU tensors with one row for each class and each time that it was given images."""

    means: Tensor
    heads: Tensor
    labels: Tensor
    counts: Tensor
    limits: Tensor
    """The out-of-distribution threshold on similarity."""
    scatter: Tensor
    """The within-class scatter matrix of all images."""

    @classmethod
    def create_empty(cls, embedding_dim: int) -> ClassStatistics:
        """Return statistics with no rows."""
        no_indices = torch.zeros(0, dtype=torch.long)
        means, scatter = torch.zeros(0, embedding_dim), torch.zeros(embedding_dim, embedding_dim)
        return cls(means, no_indices, no_indices, no_indices, torch.zeros(0), scatter)

    @classmethod
    def from_state_dict(cls, tensors: Mapping[str, Tensor]) -> ClassStatistics:
        """Invert `state_dict`. Formats 2 to 4 have one more tensor, which nothing reads."""
        return cls(*(tensors[field.name] for field in fields(cls)))

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tensors under their stored names."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def get_class_indices(self, head_index: int) -> set[int]:
        """Return the classes of a head that have a row."""
        return set(self.labels[self.heads == head_index].tolist())

    def compute_similarity(self, embeddings: Tensor) -> Tensor:
        """Return whitened cosine similarities of shape (image_count, row_count).

        Any pooled features that follow the `embeddings` are ignored.
        """
        whitener, directions = self._whitened
        return F.normalize(embeddings[:, : len(whitener)] @ whitener) @ directions.T

    def score_head(self, head_index: int, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Return the highest similarity to a head's rows, and the least log(limit / similarity).

        That distance is positive for an image that is out of the task's distribution.
        """
        is_in_task, similarity = self.heads == head_index, self.compute_similarity(embeddings.cpu())
        distances = (self.limits / similarity.clamp_min(MIN_SIMILARITY**2)).log()
        return similarity.where(is_in_task, -2).amax(1), distances.where(is_in_task, 1e9).amin(1)

    def infer_task(self, embeddings: Mapping[int, Tensor]) -> tuple[Tensor, Tensor]:
        """Return each image's most similar head, and its least distance from any.

        `embeddings` maps each candidate head's index to the embeddings under its preprocessing.
        """
        scores = (self.score_head(*each) for each in embeddings.items())
        similarities, distances = map(torch.stack, zip(*scores, strict=True))
        return torch.tensor(list(embeddings))[similarities.argmax(dim=0)], distances.amin(dim=0)

    def is_repeat_of(self, earlier: ClassStatistics) -> bool:
        """Return whether each row added since `earlier` equals a row of `earlier`."""
        new = slice(len(earlier.means), None)
        is_same_class = (self.heads[new, None] == earlier.heads) & (
            self.labels[new, None] == earlier.labels
        )
        rows, earlier_rows = is_same_class.nonzero().T
        means = self.means[new][rows]
        is_same = (means - earlier.means[earlier_rows]).norm(dim=1) <= 1e-4 * means.norm(dim=1)
        return len(rows[is_same].unique()) == len(is_same_class)

    def remove_head(self, head_index: int) -> ClassStatistics:
        """Drop a head's rows and renumber later heads."""
        remaining = self._select_rows(self.heads != head_index)
        return replace(remaining, heads=remaining.heads - (remaining.heads > head_index).long())

    def relabel(self, head_index: int, new_labels: Tensor) -> ClassStatistics:
        """Map a head's labels through `new_labels`, where -1 drops a class."""
        labels, is_in_task = self.labels.clone(), self.heads == head_index
        labels[is_in_task] = new_labels[labels[is_in_task]]
        return replace(self, labels=labels)._select_rows(labels >= 0)

    def _select_rows(self, keep: Tensor) -> ClassStatistics:
        """Return the rows in the mask `keep`. The covariance estimate is unchanged."""
        if not keep.any():
            return self.create_empty(len(self.scatter))
        rows = {name: row[keep] for name, row in self.state_dict().items() if name != "scatter"}
        remaining = replace(self, **rows)
        fraction = remaining.degrees_of_freedom / self.degrees_of_freedom
        return replace(remaining, scatter=fraction * self.scatter)

    def to_task_statistics(self, head_index: int) -> TaskStatistics:
        """Return a head's rows with the shared scatter, for a task that stored none of its own."""
        is_in_task = self.heads == head_index
        values, vectors = torch.linalg.eigh(self.scatter)
        return TaskStatistics(
            means=self.means[is_in_task],
            labels=self.labels[is_in_task],
            counts=self.counts[is_in_task],
            root=(vectors * values.clamp_min(0).sqrt()).T,
            degrees_of_freedom=torch.tensor(self.degrees_of_freedom),
        )

    @property
    def degrees_of_freedom(self) -> int:
        """The divisor that turns `scatter` into a covariance."""
        return max(1, int(self.counts.sum()) - len(self.counts))

    def add_images(
        self, head_index: int, embeddings: Tensor, labels: Tensor, groups: Tensor | None = None
    ) -> ClassStatistics:
        """Add a row for each class, with a cross-validated threshold.

        Images with the same value in `groups` are copies, and share a fold.
        """
        nearest = [torch.zeros(0)]
        for fold, held_out in self.iter_folds(head_index, embeddings, labels, groups):
            is_in_task = fold.heads == head_index
            known = held_out[torch.isin(labels[held_out], fold.labels[is_in_task])]
            nearest.append(fold.compute_similarity(embeddings[known])[:, is_in_task].amax(dim=1))
        threshold = self._estimate_threshold(head_index, torch.cat(nearest))
        return self.add_rows(head_index, embeddings, labels, threshold)

    def _estimate_threshold(self, head_index: int, similarities: Tensor) -> float:
        """Return the out-of-distribution threshold, from held-out images' best similarities.

        One low threshold would mark every image in distribution, so outliers are clipped, and a
        few images never set one that is lower than the model's.
        """
        threshold = 1.0
        if len(similarities) > 1:
            logs = similarities.clamp_min(MIN_SIMILARITY).log()
            deviation = (logs - logs.median()).abs().median()
            std, mean = torch.std_mean(logs.clamp_min(logs.median() - MAX_DEVIATIONS * deviation))
            threshold = math.exp(mean - THRESHOLD_STD_COUNT * std)
        # A threshold of 1 stands for one that had too few images to be measured.
        is_measured = self.limits < 1
        if len(similarities) >= MIN_THRESHOLD_IMAGES or not is_measured.any():
            return threshold
        if (is_in_task := is_measured & (self.heads == head_index)).any():
            return _average_geometrically(self.limits[is_in_task], self.counts[is_in_task])
        inherited = _average_geometrically(self.limits[is_measured], self.counts[is_measured])
        return max(threshold, inherited)

    def iter_folds(
        self, head_index: int, embeddings: Tensor, labels: Tensor, groups: Tensor | None = None
    ) -> Iterator[tuple[ClassStatistics, Tensor]]:
        """Yield these statistics with each fold's training images, and its held-out indices."""
        groups = torch.arange(len(labels)) if groups is None else groups
        folds = assign_folds(labels, groups, FOLD_COUNT)
        is_independent = mark_independent(labels, groups)
        for fold in range(FOLD_COUNT if len(groups.unique()) >= FOLD_COUNT else 0):
            is_train, (held_out,) = folds != fold, ((folds == fold) & is_independent).nonzero().T
            held_out = held_out[:: math.ceil(len(held_out) / MAX_HELD_OUT_IMAGES)]
            yield self.add_rows(head_index, embeddings[is_train], labels[is_train]), held_out

    def simulate_predictions(self, rows: Tensor, is_candidate: Tensor | None = None) -> Tensor:
        """Draw embeddings from each of `rows`' Gaussians, and return their most similar rows.

        The samples replace the old images. The result has shape (len(rows), SAMPLES_PER_ROW).
        """
        whitener, directions = self._whitened
        # The whitener is that of the scatter, so a whitened image has this variance on each axis.
        variance, generator = 1 / self.degrees_of_freedom, torch.Generator().manual_seed(0)
        noise = torch.randn(SAMPLES_PER_ROW, len(whitener), generator=generator)
        noise = math.sqrt(variance) * noise @ directions.T
        if is_candidate is not None:
            noise.masked_fill_(~is_candidate, -math.inf)
        predicted_rows = []
        for row in rows.tolist():
            mean = self.means[row] @ whitener
            scores = directions @ mean
            # A mean of few images is closer to its own sampling error than a new image is.
            scores[row] -= variance * len(mean) / self.counts[row] / mean.norm().clamp_min(1e-12)
            predicted_rows.append((scores + noise).argmax(dim=1))
        return torch.stack(predicted_rows)

    def add_rows(
        self, head_index: int, embeddings: Tensor, labels: Tensor, threshold: float = 1.0
    ) -> ClassStatistics:
        """Add a row for each class in `labels`, with the given `threshold`."""
        classes, rows = labels.unique(return_inverse=True)
        means, counts = compute_class_means(embeddings, rows, len(classes))
        residuals = embeddings - means[rows]
        return ClassStatistics(
            means=torch.cat([self.means, means]),
            heads=torch.cat([self.heads, torch.full_like(classes, head_index)]),
            labels=torch.cat([self.labels, classes]),
            counts=torch.cat([self.counts, counts]),
            limits=torch.cat([self.limits, torch.full(classes.shape, threshold)]),
            scatter=self.scatter.addmm(residuals.T, residuals),
        )

    @cached_property
    def _whitened(self) -> tuple[Tensor, Tensor]:
        whitener = compute_whitener(self.scatter, SHRINKAGE)
        return whitener, F.normalize(self.means @ whitener)


def compute_whitener(covariance: Tensor, shrinkage: float) -> Tensor:
    """Return W with W Wᵀ equal to the inverse of the shrunk `covariance`."""
    identity = torch.eye(len(covariance))
    shrunk = covariance.lerp(covariance.diagonal().mean().clamp_min(1e-12) * identity, shrinkage)
    root = torch.linalg.cholesky(shrunk, upper=True)
    return torch.linalg.solve_triangular(root, identity, upper=True)


def _average_geometrically(values: Tensor, weights: Tensor) -> float:
    return math.exp((weights * values.log()).sum() / weights.sum())
