"""Class statistics and calibration, against reference implementations."""

import numpy as np
import pytest
import torch

from everlearn.inference.calibration import compute_calibration_error, fit_temperature
from everlearn.inference.class_statistics import SHRINKAGE, ClassStatistics
from everlearn.storage.serialization import serialize_tensors
from everlearn.training.drift import DRIFT_RIDGE, compensate_drift

EMBEDDING_DIM = 16


@pytest.fixture(autouse=True)
def seeded_rng():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def sample_gaussians(means, count_per_class, std=1.0):
    labels = torch.arange(len(means)).repeat(count_per_class)
    return means[labels] + std * torch.randn(len(labels), means.shape[1]), labels


def test_similarity_is_cosine_under_pooled_shrunk_covariance():
    tasks = [
        sample_gaussians(3 * torch.randn(class_count, EMBEDDING_DIM), 9) for class_count in (2, 3)
    ]
    statistics = (
        ClassStatistics.create_empty(EMBEDDING_DIM)
        .add_images(1, *tasks[0])
        .add_images(4, *tasks[1])
    )
    groups = [x[y == label].double().numpy() for x, y in tasks for label in y.unique()]
    means = np.stack([group.mean(axis=0) for group in groups])
    covariance = np.cov(np.concatenate([group - group.mean(axis=0) for group in groups]).T)
    isotropic_covariance = np.trace(covariance) / EMBEDDING_DIM * np.eye(EMBEDDING_DIM)
    precision = np.linalg.inv((1 - SHRINKAGE) * covariance + SHRINKAGE * isotropic_covariance)

    x = torch.randn(EMBEDDING_DIM).numpy()
    expected = [
        x @ precision @ m / np.sqrt((x @ precision @ x) * (m @ precision @ m)) for m in means
    ]
    assert statistics.compute_similarity(torch.tensor(x)[None])[0].tolist() == pytest.approx(
        expected, abs=1e-4
    )
    assert statistics.heads.tolist() == [1, 1, 4, 4, 4]


def test_compensate_drift_matches_ridge_regression():
    statistics = ClassStatistics.create_empty(EMBEDDING_DIM).add_images(
        0, *sample_gaussians(torch.randn(2, EMBEDDING_DIM), 5)
    )
    before, after = torch.randn(2, 40, EMBEDDING_DIM)
    ridge = DRIFT_RIDGE * before.square().sum() / EMBEDDING_DIM
    change = (
        torch.linalg.inv(before.T @ before + ridge * torch.eye(EMBEDDING_DIM))
        @ before.T
        @ (after - before)
    )
    expected = statistics.means + statistics.means @ change
    torch.testing.assert_close(compensate_drift(statistics.means, before, after), expected)


def test_infer_task_flags_only_out_of_distribution_images():
    means, other_means = 3 * torch.randn(2, 4, 64)
    statistics = ClassStatistics.create_empty(64).add_images(0, *sample_gaussians(means, 30))
    assert (
        statistics.infer_task({0: sample_gaussians(means, 200)[0]})[1].gt(0).float().mean() < 0.03
    )
    assert statistics.infer_task({0: sample_gaussians(other_means, 200)[0]})[1].gt(0).all()


@pytest.mark.slow
def test_statistics_of_1000_classes_are_below_10_mb():
    statistics = ClassStatistics.create_empty(512).add_images(
        0, *sample_gaussians(torch.randn(1000, 512), 2)
    )
    assert len(serialize_tensors(statistics.state_dict())) < 10**7


@pytest.mark.parametrize("temperature", [0.4, 1, 3])
def test_fit_temperature_recovers_true_temperature(temperature):
    logits = 3 * torch.randn(3000, 5)
    labels = torch.multinomial((logits / temperature).softmax(dim=1), 1)[:, 0]
    assert fit_temperature(logits, labels) == pytest.approx(temperature, rel=0.1)


def test_fit_temperature_is_regularized_on_few_samples():
    assert 0.6 < fit_temperature(2 * torch.eye(2), torch.arange(2)) < 1


def test_calibration_error_matches_manual_value():
    confidence, is_correct = (
        torch.tensor([0.95, 0.95, 0.55, 0.55, 1.0]),
        torch.tensor([1, 0, 1, 1, 1]),
    )
    expected = 3 / 5 * abs(2.9 / 3 - 2 / 3) + 2 / 5 * abs(0.55 - 1)
    assert compute_calibration_error(confidence, is_correct) == pytest.approx(expected)


def test_small_updates_with_outliers_keep_out_of_distribution_detection():
    means, out_of_distribution = torch.randn(4, 128), torch.randn(200, 128)
    statistics = ClassStatistics.create_empty(128).add_images(0, *sample_gaussians(means, 30))
    for index in range(30):
        embeddings = torch.cat(
            [sample_gaussians(means[index % 4, None], 3)[0], torch.randn(int(index % 5 == 0), 128)]
        )
        head_index = 0 if index < 25 else index  # Extensions, then small tasks.
        statistics = statistics.add_images(
            head_index, embeddings, torch.full((len(embeddings),), index % 4)
        )
    head_indices = statistics.heads.unique().tolist()
    assert statistics.infer_task(dict.fromkeys(head_indices, out_of_distribution))[1].gt(0).all()
    assert (
        statistics.infer_task(dict.fromkeys(head_indices, sample_gaussians(means, 100)[0]))[1]
        .gt(0)
        .float()
        .mean()
        < 0.05
    )


def test_unmeasured_threshold_is_not_inherited():
    means = torch.randn(4, 128)
    statistics = ClassStatistics.create_empty(128).add_images(0, *sample_gaussians(means, 30))
    measured = statistics.limits[0].item()
    statistics = statistics.add_rows(0, means[:1], torch.tensor([4]))
    assert statistics.limits[-1] == 1
    statistics = statistics.add_images(0, *sample_gaussians(means[:2], 2))
    assert statistics.limits[-1].item() == pytest.approx(measured)


def test_simulated_predictions_match_new_samples():
    means = 0.5 * torch.randn(8, 64)
    statistics = ClassStatistics.create_empty(64).add_images(0, *sample_gaussians(means, 4))
    statistics = statistics.add_images(1, *sample_gaussians(means + 0.3 * torch.randn(8, 64), 100))
    expected = (
        statistics.infer_task(dict.fromkeys([0, 1], sample_gaussians(means, 200)[0]))[0]
        .float()
        .mean()
    )
    actual = statistics.heads[statistics.simulate_predictions(torch.arange(8))].float().mean()
    assert actual.item() == pytest.approx(expected.item(), abs=0.2)
