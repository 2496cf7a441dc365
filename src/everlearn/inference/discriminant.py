"""One task's statistics, and the linear discriminant that is a function of them.

Descriptors are summarized by class means and a factor of the within-class scatter matrix. Both
add up over sets of images, so the order in which classes arrive doesn't change the head.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace

import torch
from torch import Tensor, nn

TASK_STATISTICS_STATE_NAME = "task statistics"
SHRINKAGE = 0.5
"""The ridge, as a multiple of the mean within-class variance."""
POOLED_SCALE = 1.5
"""The pooled features' total standard deviation, relative to the embedding's."""
EMBEDDING_HEAD_WEIGHT = 0.5
"""The weight of a second discriminant on the embedding alone, for tasks that need no detail."""
NORM_CORRECTION, MAX_CORRECTION = 0.5, 0.75
SHORT_MEAN_FRACTION, SHORT_MEAN_GAIN = 0.7, 0.8
LOGIT_SCALE = 1.3
# Rows of one class differ by more than sampling error above this multiple of its expected value.
HETEROGENEITY_THRESHOLD = 1.5
MAX_ROWS_PER_CLASS = 3
CHUNK_SIZE = 4096


@dataclass(frozen=True)
class TaskStatistics:
    """CPU tensors with a row for each class and each set of images that it was given."""

    means: Tensor
    labels: Tensor
    counts: Tensor
    root: Tensor
    """R over `root_scale`. RᵀR is the scatter matrix of all images around their rows' means."""
    degrees_of_freedom: Tensor
    root_scale: Tensor = field(default_factory=lambda: torch.ones(()))

    def get_root(self) -> Tensor:
        """Return R in float32."""
        return (
            self.root if self.root.dtype == torch.float32 else self.root_scale * self.root.float()
        )

    @classmethod
    def from_images(cls, descriptors: Tensor, labels: Tensor) -> TaskStatistics:
        """Return a row for each class in `labels`. Call `compress` before storing the result."""
        descriptors = descriptors.cpu()
        classes, rows = labels.cpu().unique(return_inverse=True)
        means, counts = compute_class_means(descriptors, rows, len(classes))
        residuals = means[rows].neg_().add_(descriptors)
        return cls(means, classes, counts, residuals, torch.tensor(len(rows) - len(classes)))

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tensors under their stored names."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def combine(self, other: TaskStatistics) -> TaskStatistics:
        """Return the statistics of both sets of images, on the features that both have."""
        width = min(self.means.shape[1], other.means.shape[1])
        return TaskStatistics(
            means=torch.cat([self.means[:, :width], other.means[:, :width]]),
            labels=torch.cat([self.labels, other.labels]),
            counts=torch.cat([self.counts, other.counts]),
            root=torch.cat([self.get_root()[:, :width], other.get_root()[:, :width]]),
            degrees_of_freedom=self.degrees_of_freedom + other.degrees_of_freedom,
        )

    def relabel(self, new_labels: Tensor) -> TaskStatistics:
        """Map each label through `new_labels`, where -1 drops it. The scatter stays an estimate."""
        labels = new_labels[self.labels]
        keep = labels >= 0
        return replace(self, means=self.means[keep], labels=labels[keep], counts=self.counts[keep])

    def compress(self) -> TaskStatistics:
        """Bound the size, and replace each image's residual by a triangular factor in float16."""
        statistics = self
        while (has_too_many := statistics.labels.bincount() > MAX_ROWS_PER_CLASS).any():
            statistics = statistics._pool_closest_rows(has_too_many.nonzero()[:, 0].tolist())
        root = statistics.root[:0].float()
        for chunk in statistics.get_root().split(CHUNK_SIZE):
            root = torch.linalg.qr(torch.cat([root, chunk]), mode="r").R
        # bfloat16 would round small increments away. A power of two adds no rounding of its own.
        scale = root.norm().clamp_min(1e-30).log2().ceil().exp2() / 2**15
        return replace(statistics, root=(root / scale).half(), root_scale=scale)

    def pool_class(self, label: int) -> TaskStatistics:
        """Make one row of a class's rows, as if all their images had come in one set."""
        statistics = self
        while (statistics.labels == label).sum() > 1:
            statistics = statistics._pool_closest_rows([label])
        return statistics

    def _pool_closest_rows(self, labels: list[int]) -> TaskStatistics:
        """Make one row of the two closest, in each of the classes `labels`."""
        means, counts, residuals = self.means.clone(), self.counts.clone(), []
        for label in labels:
            (rows,) = (self.labels == label).nonzero().T
            distances = torch.cdist(means[rows], means[rows]).fill_diagonal_(math.inf)
            first, second = rows[list(divmod(int(distances.argmin()), len(rows)))]
            fraction = counts[second] / (counts[first] + counts[second])
            residuals.append((counts[first] * fraction).sqrt() * (means[second] - means[first]))
            means[first] = means[first].lerp(means[second], fraction)
            counts[first] += counts[second]
            counts[second] = 0
        keep = counts > 0
        root = torch.cat([self.get_root(), torch.stack(residuals)])
        degrees_of_freedom = self.degrees_of_freedom + len(residuals)
        return TaskStatistics(
            means[keep], self.labels[keep], counts[keep], root, degrees_of_freedom
        )

    def build_head(self, class_count: int, embedding_dim: int) -> nn.Linear:
        """Return the discriminant. The first `embedding_dim` features are the embedding."""
        classes, rows = self.labels.unique(return_inverse=True)
        root = self.get_root()
        weights = self._weigh_rows(
            rows, root.norm().square() / self.degrees_of_freedom.clamp_min(1)
        )
        weights /= weights.new_zeros(len(classes)).index_add_(0, rows, weights)[rows]
        means = self.means.new_zeros(len(classes), self.means.shape[1])
        means.index_add_(0, rows, weights[:, None] * self.means)
        mean_variances = torch.zeros(len(classes)).index_add_(0, rows, weights**2 / self.counts)
        # Variation between one class's rows, such as a change of camera, is within-class variance.
        shifts = (self.means - means[rows]) * (weights / mean_variances[rows]).sqrt()[:, None]
        root = torch.cat([root, shifts[rows.bincount()[rows] > 1]])
        sample_count = max(1, int(self.degrees_of_freedom) + len(rows) - len(classes))

        scale = _balance_features(means, root, sample_count, embedding_dim)
        means, root = means * scale, root.mul_(scale)
        weight, bias = fit_discriminant(means, mean_variances, root, sample_count)
        if len(scale) > embedding_dim:
            embedding_weight, embedding_bias = fit_discriminant(
                means[:, :embedding_dim], mean_variances, root[:, :embedding_dim], sample_count
            )
            weight[:, :embedding_dim] += EMBEDDING_HEAD_WEIGHT * embedding_weight
            bias += EMBEDDING_HEAD_WEIGHT * embedding_bias
        gain = LOGIT_SCALE * (1 if len(scale) > embedding_dim else 1 + EMBEDDING_HEAD_WEIGHT)
        head = nn.utils.skip_init(nn.Linear, len(scale), class_count).requires_grad_(False)
        head.weight.zero_()[classes] = gain * weight * scale
        head.bias.fill_(-1e4)[classes] = gain * bias  # A class with no image is never predicted.
        return head

    def _weigh_rows(self, rows: Tensor, image_variance: Tensor) -> Tensor:
        """Return random-effects weights (DerSimonian and Laird), where `rows` holds class indices.

        Sets from one source weigh as their image counts. Sets that differ, as by their camera,
        weigh alike, so that a large one doesn't displace the others.
        """

        def sum_by_class(values: Tensor) -> Tensor:
            return values.new_zeros(values.shape).index_add_(0, rows, values)[rows]

        counts = self.counts.float()
        totals = sum_by_class(counts)
        deviations = self.means - sum_by_class(counts[:, None] * self.means) / totals[:, None]
        observed = sum_by_class(counts * deviations.square().sum(dim=1))
        expected = HETEROGENEITY_THRESHOLD * (sum_by_class(torch.ones_like(counts)) - 1)
        excess = (observed / image_variance.clamp_min(1e-30) - expected).clamp(0, 1e12)
        set_variance = excess / (totals - sum_by_class(counts**2) / totals).clamp_min(1)
        return 1 / (1 / counts + set_variance)


def _balance_features(means: Tensor, root: Tensor, sample_count: int, embedding_dim: int) -> Tensor:
    """Return each feature's factor, which fixes the total variance of embedding and pooled part."""
    variances = means.var(dim=0, correction=0) + root.norm(dim=0).square() / sample_count
    parts = variances.split([embedding_dim, len(variances) - embedding_dim])
    tiny = torch.finfo(variances.dtype).tiny
    return torch.cat(
        [
            (target * part.sum().rsqrt() if part.sum() > tiny else torch.ones(())).expand(len(part))
            for target, part in zip((1, POOLED_SCALE), parts, strict=True)
        ]
    )


def fit_discriminant(
    means: Tensor, mean_variances: Tensor, root: Tensor, sample_count: int
) -> tuple[Tensor, Tensor]:
    """Return the weight and bias that project onto each class's whitened, centered mean.

    Args:
        means: The class means, of features whose total variance is near 1.
        mean_variances: Each mean's sampling variance over an image's: 1 / n for n images.
        root: R, where RᵀR is the within-class scatter matrix.
        sample_count: The scatter's degrees of freedom.

    Returns:
        Scores whose standard deviation over a class's new images is near 1.
    """
    (class_count, width), center = means.shape, means.mean(dim=0)
    centered, total_scatter = means - center, root.norm().square()
    has_scatter = total_scatter > 1e-6 * sample_count
    ridge = SHRINKAGE * (total_scatter if has_scatter else 1) / width
    # The smaller Gram matrix has the same nonzero eigenvalues.
    gram = root @ root.T if len(root) < width else root.T @ root
    gram.diagonal().add_(ridge)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    if len(root) < width:
        directions = (centered - centered @ root.T @ inverse @ root) / ridge
    else:
        directions = centered @ inverse

    # Leave-one-out: a new image's whitened squared norm is leverage / (1 - leverage).
    leverage = ((len(gram) - ridge * inverse.trace()) / sample_count).clamp(0, 0.999)
    errors = mean_variances * leverage / (1 - leverage)
    squared_norms = (directions * centered).sum(dim=1).clamp_min(1e-12)
    # Sampling error lengthens a small class's mean, and pulls the center towards it.
    excess = errors * (1 - 2 / class_count) + errors.mean() / class_count
    norms = (
        (squared_norms - NORM_CORRECTION * excess)
        .maximum((1 - MAX_CORRECTION) * squared_norms)
        .sqrt()
    )
    weight = directions / norms[:, None]
    # No correction takes a mean's whole length, which would put the boundary beyond a class.
    fractions = (MAX_CORRECTION * squared_norms / excess.clamp_min(1e-12)).clamp_max(1)
    bias = fractions * (errors - errors.mean()) / class_count / norms - weight @ center
    # A class of several looks has its mean near the center, so its images score low for it.
    typical_score = ((squared_norms - excess) / norms).median()
    bias += SHORT_MEAN_GAIN * (SHORT_MEAN_FRACTION * typical_score - norms).relu()

    variance = (weight @ root.T).square().sum(dim=1).mean() / sample_count / (1 - leverage) ** 2
    # With few images the scatter says little, so an isotropic prior keeps the scores finite.
    prior = weight.square().sum(dim=1).mean() / width
    std = variance.lerp(prior, 1 / sample_count if has_scatter else 1.0).sqrt().clamp_min(1e-12)
    return weight / std, bias / std


def compute_class_means(
    embeddings: Tensor, labels: Tensor, class_count: int
) -> tuple[Tensor, Tensor]:
    """Return each class's mean embedding, or zeros if it has no image, and its image count."""
    counts = labels.bincount(minlength=class_count)
    sums = embeddings.new_zeros(class_count, embeddings.shape[1]).index_add_(0, labels, embeddings)
    return sums / counts.clamp_min(1)[:, None], counts


def flatten_task_statistics(statistics: Mapping[int, TaskStatistics]) -> dict[str, Tensor]:
    """Return the tensors of `statistics`, which is by head index, under names such as "2.root"."""
    return {
        f"{head_index}.{name}": tensor
        for head_index, each in statistics.items()
        for name, tensor in each.state_dict().items()
    }


def unflatten_task_statistics(tensors: Mapping[str, Tensor]) -> dict[int, TaskStatistics]:
    """Invert `flatten_task_statistics`."""
    names = [each.name for each in fields(TaskStatistics)]
    return {
        head_index: TaskStatistics(*(tensors[f"{head_index}.{name}"] for name in names))
        for head_index in {int(key.partition(".")[0]) for key in tensors}
    }
