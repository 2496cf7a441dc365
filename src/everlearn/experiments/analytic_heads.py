"""Published class-incremental classifiers on fixed embeddings, as baselines for `compare`."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from everlearn.inference.discriminant import compute_class_means

PROJECTION_WIDTH = 5000
CHUNK_SIZE = 2048


class RidgeRegression:
    """Ridge regression from random features of an embedding to a target for each class."""

    def __init__(self, embedding_dim: int, generator: torch.Generator, gelu: bool) -> None:
        self.projection = torch.randn(embedding_dim, PROJECTION_WIDTH, generator=generator)
        self.activation = F.gelu if gelu else F.relu
        self.gram = torch.zeros(PROJECTION_WIDTH, PROJECTION_WIDTH)
        self.class_sums = torch.zeros(0, PROJECTION_WIDTH)

    def expand(self, embeddings: Tensor) -> Tensor:
        """Return the random features of `embeddings`."""
        return self.activation(embeddings @ self.projection)

    def update(self, embeddings: Tensor, labels: Tensor, class_count: int) -> None:
        """Add labeled `embeddings` to the Gram matrix and to each class's sum."""
        self.class_sums = F.pad(self.class_sums, (0, 0, 0, class_count - len(self.class_sums)))
        for x, y in zip(embeddings.split(CHUNK_SIZE), labels.split(CHUNK_SIZE), strict=True):
            features = self.expand(x)
            self.gram.addmm_(features.T, features)
            self.class_sums.index_add_(0, y, features)

    def solve(self, ridge: float) -> Tensor:
        """Return the weights for one-hot targets, of shape (PROJECTION_WIDTH, class_count)."""
        regularized = self.gram.clone()
        regularized.diagonal().add_(ridge)
        return torch.linalg.solve(regularized, self.class_sums.T)

    def predict(self, embeddings: Tensor, weights: Tensor) -> Tensor:
        """Apply `weights` to the random features of `embeddings`."""
        return torch.cat([self.expand(x) @ weights for x in embeddings.split(CHUNK_SIZE)])

    @property
    def nbytes(self) -> int:
        """The size of what must be stored. The projection follows from its seed."""
        return self.gram.nbytes + self.class_sums.nbytes


class AnalyticHead(ABC):
    """A classifier that learns increments of new classes in closed form."""

    name: ClassVar[str]
    nbytes: int
    """The size of its stored statistics."""

    def __init__(self, embedding_dim: int, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    @abstractmethod
    def update(self, embeddings: Tensor, labels: Tensor) -> None:
        """Learn the classes in `labels`, whose indices follow those of the earlier classes."""

    @abstractmethod
    def predict(self, embeddings: Tensor) -> Tensor:
        """Return a score for each image and each class so far."""


class RanPAC(AnalyticHead):
    """Ridge regression on random ReLU features (McDonnell and others, 2023)."""

    name = "ranpac"
    RIDGES = (1e2, 1e3, 1e4, 1e5, 1e6, 1e7)
    HELD_OUT_FRACTION = 0.2

    def __init__(self, embedding_dim: int, seed: int) -> None:
        super().__init__(embedding_dim, seed)
        self.regression = RidgeRegression(embedding_dim, self.generator, gelu=False)

    def update(self, embeddings: Tensor, labels: Tensor) -> None:
        """Choose the ridge by the squared error on held-out images, and then learn those too."""
        regression, class_count = self.regression, int(labels.max()) + 1
        order = torch.randperm(len(labels), generator=self.generator)
        held_out, train = order.tensor_split([int(self.HELD_OUT_FRACTION * len(order))])
        regression.update(embeddings[train], labels[train], class_count)

        def compute_error(ridge: float) -> float:
            scores = regression.predict(embeddings[held_out], regression.solve(ridge))
            return (scores - F.one_hot(labels[held_out], class_count)).square().sum().item()

        ridge = min(self.RIDGES, key=compute_error)
        regression.update(embeddings[held_out], labels[held_out], class_count)
        self.weights, self.nbytes = regression.solve(ridge), regression.nbytes

    def predict(self, embeddings: Tensor) -> Tensor:
        """Return the regression's outputs."""
        return self.regression.predict(embeddings, self.weights)


class AnaCP(AnalyticHead):
    """Analytic contrastive projection, with a classifier fitted on Gaussian replay (2025)."""

    name = "anacp"
    RIDGE, HEAD_COUNT, SAMPLES_PER_CLASS = 100.0, 3, 100
    MIN_RELATIVE_VARIANCE = 0.01

    def __init__(self, embedding_dim: int, seed: int) -> None:
        super().__init__(embedding_dim, seed)
        self.heads = [
            RidgeRegression(embedding_dim, self.generator, gelu=True)
            for _ in range(self.HEAD_COUNT)
        ]
        self.means, self.image_count = torch.zeros(0, embedding_dim), 0
        self.scatter = torch.zeros(embedding_dim, embedding_dim)

    def update(self, embeddings: Tensor, labels: Tensor) -> None:
        """Update the statistics, and then refit the projection and the classifier."""
        x, class_count = F.normalize(embeddings), int(labels.max()) + 1
        means = compute_class_means(x, labels, class_count)[0]
        means[: len(self.means)] = self.means
        self.means, self.image_count = means, self.image_count + len(x)
        self.scatter.addmm_((x - means[labels]).T, x - means[labels])
        for head in self.heads:
            head.update(x, labels, class_count)

        variances, axes = torch.linalg.eigh(self.scatter / self.image_count)
        stds = variances.clamp_min(self.MIN_RELATIVE_VARIANCE * variances.mean() + 1e-12).sqrt()
        whitener, center = axes / stds @ axes.T, means.mean(dim=0)
        u, singular_values, vh = torch.linalg.svd((means - center) @ whitener, full_matrices=False)
        targets = F.normalize(u * (singular_values + 1) @ vh @ whitener + center)
        self.projections = [head.solve(self.RIDGE) @ targets for head in self.heads]

        sample_labels = torch.arange(class_count).repeat(self.SAMPLES_PER_CLASS)
        noise = torch.randn(len(sample_labels), len(axes), generator=self.generator)
        self.classifier = RidgeRegression(len(axes), self.generator, gelu=True)
        samples = means[sample_labels] + noise * stds @ axes.T
        self.classifier.update(self._project(samples), sample_labels, class_count)
        self.weights = self.classifier.solve(self.RIDGE)
        self.nbytes = sum(head.nbytes for head in self.heads) + means.nbytes + self.scatter.nbytes

    def predict(self, embeddings: Tensor) -> Tensor:
        """Return the classifier's outputs on the projected `embeddings`."""
        return self.classifier.predict(self._project(F.normalize(embeddings)), self.weights)

    def _project(self, x: Tensor) -> Tensor:
        outputs = [
            head.predict(x, each) for head, each in zip(self.heads, self.projections, strict=True)
        ]
        return F.normalize(torch.stack(outputs).mean(dim=0))


ANALYTIC_HEADS: dict[str, type[AnalyticHead]] = {AnaCP.name: AnaCP, RanPAC.name: RanPAC}
