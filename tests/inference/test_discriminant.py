"""A task's statistics and the head that they determine, against plain references."""

import functools

import pytest
import torch
from torch.nn import functional as F

from everlearn.config import TrainingConfig
from everlearn.inference import discriminant
from everlearn.inference.calibration import compute_calibration_error
from everlearn.inference.discriminant import TaskStatistics, fit_discriminant
from everlearn.storage.serialization import serialize_tensors
from everlearn.training.linear_probe import fit_head
from everlearn.training.validation import Score


@pytest.fixture(autouse=True)
def seeded_rng():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def sample_gaussians(means, counts):
    labels = torch.arange(len(means)).repeat_interleave(torch.as_tensor(counts))
    return means[labels] + torch.randn(len(labels), means.shape[1]), labels


def build_head(*image_sets, embedding_dim=None):
    """Return the head after each of `image_sets` is added and stored in turn."""
    statistics = functools.reduce(
        lambda earlier, added: earlier.combine(added).compress(),
        (TaskStatistics.from_images(*images) for images in image_sets),
    )
    class_count = int(statistics.labels.max()) + 1
    return statistics.build_head(class_count, embedding_dim or statistics.means.shape[1])


def compute_scatter(statistics):
    """Return the scatter around the origin, which no regrouping of the images changes."""
    root, means = statistics.get_root(), statistics.means
    return root.T @ root + means.T @ (statistics.counts[:, None] * means)


@pytest.mark.parametrize("image_count", [4, 30])  # Fewer and more residuals than features.
def test_directions_are_ridge_whitened_centered_means(image_count):
    statistics = TaskStatistics.from_images(*sample_gaussians(torch.randn(3, 20), image_count))
    means, root = statistics.means, statistics.root
    weight, bias = fit_discriminant(means, 1 / statistics.counts, root, 3 * image_count - 3)
    scatter = root.T @ root
    ridge = discriminant.SHRINKAGE * scatter.trace() / 20 * torch.eye(20)
    expected = (means - means.mean(dim=0)) @ torch.linalg.inv(scatter + ridge)
    torch.testing.assert_close(F.normalize(weight), F.normalize(expected), atol=1e-4, rtol=0)
    torch.testing.assert_close(bias, -weight @ means.mean(dim=0), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("width", "image_count"), [(16, 100), (400, 20)])
def test_scores_of_new_images_have_unit_variance(width, image_count):
    means = torch.randn(10, width)
    statistics = TaskStatistics.from_images(*sample_gaussians(means, image_count))
    arguments = statistics.means, 1 / statistics.counts, statistics.root, 10 * image_count - 10
    assert fit_discriminant(*arguments)[0].norm(dim=1).mean() == pytest.approx(1, rel=0.15)


def test_order_of_increments_does_not_change_head():
    means = torch.randn(12, 48)
    images, labels = sample_gaussians(means, 15)
    increments = [(images[labels == c], labels[labels == c]) for c in torch.randperm(12)]
    actual = build_head(*increments, embedding_dim=16)(means)
    expected = build_head((images, labels), embedding_dim=16)(means)
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_compress_keeps_the_moments_and_bounds_the_size():
    sets = [sample_gaussians(torch.randn(2, 8), 5) for _ in range(7)]
    statistics = functools.reduce(
        TaskStatistics.combine, (TaskStatistics.from_images(*images) for images in sets)
    )
    compressed, images = statistics.compress(), torch.cat([images for images, _ in sets])
    assert compressed.labels.bincount().tolist() == [discriminant.MAX_ROWS_PER_CLASS] * 2
    assert compressed.root.equal(compressed.root.triu()[:8])
    assert compressed.degrees_of_freedom == 70 - len(compressed.means)
    torch.testing.assert_close(compute_scatter(compressed), images.T @ images, atol=1, rtol=0)


@pytest.mark.slow
def test_statistics_of_200_classes_on_the_default_backbone_are_below_25_mb():
    row_count = 200 * discriminant.MAX_ROWS_PER_CLASS
    images, rows = sample_gaussians(torch.randn(row_count, 7 * 384), 6)
    statistics = TaskStatistics.from_images(images, rows).relabel(torch.arange(row_count) % 200)
    assert len(serialize_tensors(statistics.compress().state_dict())) < 22e6


@pytest.mark.parametrize("counts", [[300, 10], [150, 150, 150, 5, 5, 5]])
def test_head_matches_linear_probe_on_imbalanced_classes(counts):
    means = 0.35 * torch.randn(len(counts), 64)
    train, (images, labels) = sample_gaussians(means, counts), sample_gaussians(means, 1000)
    expected = Score(fit_head(*train, len(counts), TrainingConfig())(images), labels)
    assert Score(build_head(train)(images), labels).accuracy > expected.accuracy - 0.01


def test_head_matches_linear_probe_on_class_with_several_modes():
    means = 0.6 * torch.randn(12, 64)
    (train, train_labels), (images, labels) = (sample_gaussians(means, n) for n in (30, 300))
    train_labels, labels = train_labels.clamp_max(6), labels.clamp_max(6)
    actual = Score(build_head((train, train_labels))(images), labels)
    expected = Score(fit_head(train, train_labels, 7, TrainingConfig())(images), labels)
    assert actual.balanced_accuracy > expected.balanced_accuracy - 0.01


def test_head_ignores_domain_shift_in_some_classes():
    means, domain_shift = 1.5 * torch.randn(4, 16), 3 * torch.randn(16)
    head = build_head(sample_gaussians(means, 50), sample_gaussians(means[:2] + domain_shift, 500))
    for domain_means in (means, means + domain_shift):
        images, labels = sample_gaussians(domain_means, 200)
        assert Score(head(images), labels).accuracy > 0.9


def test_few_more_images_from_the_same_source_count_by_their_number():
    means = 0.4 * torch.randn(10, 64)
    first, second = sample_gaussians(means, 200), sample_gaussians(means, 10)
    actual = build_head(first, second)(means)
    expected = build_head(tuple(map(torch.cat, zip(first, second, strict=True))))(means)
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_scatter_survives_many_small_increments():
    sets = [(1e5 * torch.randn(10, 32), torch.full((10,), label)) for label in range(300)]
    statistics = functools.reduce(
        lambda earlier, added: earlier.combine(added).compress(),
        (TaskStatistics.from_images(*images) for images in sets),
    )
    variance = statistics.get_root().square().sum() / 32 / statistics.degrees_of_freedom
    assert variance == pytest.approx(1e10, rel=0.02)


def test_head_is_roughly_calibrated_with_no_temperature():
    means = 0.4 * torch.randn(8, 32) + 1
    head = build_head(sample_gaussians(means, 60))
    images, labels = sample_gaussians(means, 300)
    confidence, predictions = head(images).softmax(dim=1).max(dim=1)
    assert compute_calibration_error(confidence, predictions == labels) < 0.08


@pytest.mark.parametrize("scale", [1e-8, 1, 1e6])
def test_one_image_a_class_gives_finite_correct_logits(scale):
    images = scale * torch.randn(3, 16)
    logits = build_head((images[:2], torch.arange(2)), (images[2:], torch.tensor([1])))(images)
    assert logits.argmax(dim=1).tolist() == [0, 1, 1]
    assert build_head((images, torch.arange(3)))(images).argmax(dim=1).tolist() == [0, 1, 2]


def test_identical_images_give_finite_logits():
    images = torch.ones(6, 16)
    assert build_head((images, torch.arange(6) % 2), embedding_dim=8)(images).isfinite().all()


def test_one_image_near_a_large_class_does_not_take_that_class():
    images = torch.randn(200, 64)
    head = build_head((images, torch.zeros(200).long()), (0.5 * images[:1], torch.tensor([1])))
    assert (head(images).argmax(dim=1) == 0).float().mean() > 0.6


def test_class_of_many_looks_keeps_its_recall():
    means = torch.randn(30, 64)
    (train, train_labels), (images, labels) = (sample_gaussians(means, n) for n in (30, 50))
    predictions = build_head((train, train_labels.clamp_max(15)))(images).argmax(dim=1)
    assert (predictions[labels >= 15] == 15).float().mean() > 0.9
    assert (predictions == labels)[labels < 15].float().mean() > 0.95


def test_pooling_merged_classes_equals_merged_labels():
    images, labels = sample_gaussians(torch.randn(8, 16), list(range(10, 50, 5)))
    merged = TaskStatistics.from_images(images, labels).relabel(torch.arange(8).clamp_max(2))
    actual = merged.pool_class(2).compress().build_head(3, 16)(images)
    expected = build_head((images, labels.clamp_max(2)))(images)
    assert (actual - expected).norm() < 0.01 * expected.norm()
