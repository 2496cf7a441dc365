"""afa-plus: input moments, gradient preconditioning, proxy images and model selection."""

import copy
import shutil

import pytest
import torch
from methods.harness import (
    add_task,
    find_changed_tensors,
    get_base_model,
    get_trained_model,
    make_lesson,
    make_score,
    train_copy,
)
from torch import nn
from torch.optim.swa_utils import update_bn

from everlearn.methods import AFAPlus, preconditioning
from everlearn.methods.preconditioning import InputMoments, PreconditionedSGD
from everlearn.methods.proxy_images import scramble_images
from everlearn.network.backbone import Backbone
from everlearn.progress import Progress
from everlearn.training.loop import forward_step
from everlearn.training.probe import Probe
from everlearn.utils.device import fork_seeded_rng


def make_random_moment(*shape):
    root = torch.randn(*shape, shape[-1])
    return preconditioning.normalize_moment(root @ root.mT)


def normalize_trace(moment):
    return moment / (moment.trace() / len(moment))


def test_moments_match_sums_of_outer_products():
    with fork_seeded_rng(0, torch.device("cpu")):
        layers = [nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 3, padding=1, groups=2), nn.Flatten()]
        model, images = nn.Sequential(*layers), torch.randn(2, 3, 5, 5)
        measured = preconditioning.measure_moments(
            Backbone(model, {"one": "0", "two": "1"}, 5), 1, [images]
        )
    assert measured.keys() == {"model.1"}

    inputs = model[0](images).detach()
    grid = [(y, x) for y in range(5) for x in range(5)]
    pixel_vectors = [image[:, y, x] for image in inputs for y, x in grid]
    full = sum(torch.outer(vector, vector) for vector in pixel_vectors)
    by_group = torch.stack([full[:2, :2], full[2:, 2:]]) / (full.trace() / 4)
    torch.testing.assert_close(measured["model.1"].channels[:, 0], by_group)

    planes = nn.functional.pad(inputs, (1, 1, 1, 1)).flatten(0, 1)
    patches = [p[y : y + 3, x : x + 3].flatten() for p in planes for y, x in grid]
    taps = normalize_trace(sum(torch.outer(patch, patch) for patch in patches))
    torch.testing.assert_close(measured["model.1"].taps, taps)


def test_compress_moments_keeps_largest_eigenvalues_within_max_bytes():
    moment = torch.diag(torch.tensor([1.0, 16.0, 4.0, 0.25])).view(1, 1, 4, 4)
    roots = preconditioning.compress_moments({"layer": moment}, max_bytes=16)
    assert roots["layer"].nbytes == 16
    assert preconditioning.compress_moments({"layer": moment}, max_bytes=0)["layer"].shape[-1] == 1
    expected = torch.diag(torch.tensor([0.0, 16.0, 4.0, 0.0]))
    torch.testing.assert_close(preconditioning.expand_moments(roots)["layer"][0, 0], expected)


@pytest.mark.parametrize(("group_count", "block_count"), [(1, 1), (2, 1), (1, 3)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_preconditioned_sgd_matches_per_filter_solve(group_count, block_count, layout):
    with fork_seeded_rng(0, torch.device("cpu")):
        initial_weight, *gradients = (
            torch.randn(4, 6, 3, 3).to(memory_format=layout) for _ in range(3)
        )
        channels, taps = (
            make_random_moment(group_count, block_count, 6 // block_count),
            make_random_moment(9),
        )
    weight, expected = initial_weight.clone(), initial_weight.clone()
    optimizer = PreconditionedSGD({weight: InputMoments(channels, taps)}, 0.01, 0.5, torch.float32)

    def solve(velocity, group):
        by_channel = torch.eye(6) + torch.block_diag(*channels[group]) / 0.5
        preconditioner = torch.kron(by_channel, torch.eye(9) + taps)
        return torch.linalg.solve(preconditioner, velocity.flatten()).view(6, 3, 3)

    velocity = torch.zeros_like(initial_weight)
    for gradient in gradients:
        weight.grad = gradient
        optimizer.step()
        velocity = 0.9 * velocity + gradient
        direction = torch.stack([solve(v, n * group_count // 4) for n, v in enumerate(velocity)])
        expected -= 0.01 * initial_weight.norm() * direction / direction.norm()
    torch.testing.assert_close(weight, expected)


def test_scramble_images_preserves_contrast_and_copies_no_image():
    with fork_seeded_rng(0, torch.device("cpu")):
        images = nn.functional.interpolate(torch.randn(16, 3, 4, 4), 32, mode="bicubic")
        scrambled = scramble_images(images, 64)
    assert scrambled.shape == (64, 3, 32, 32)
    assert scrambled.std().item() == pytest.approx(images.std().item(), rel=0.15)
    similarity = nn.functional.cosine_similarity(
        scrambled.flatten(1)[:, None], images.flatten(1), -1
    )
    assert similarity.max() < 0.9


def test_loss_is_relative_embedding_drift(data_root):
    lesson, method = make_lesson(get_base_model(), data_root), AFAPlus(strength=2)
    method.prepare(lesson, {})
    with fork_seeded_rng(0, torch.device("cpu")):
        for weight in lesson.weights.values():
            weight.mul_(1 + 0.3 * torch.randn(weight.shape))
    images, labels = next(lesson.task.plain(batch_size=8))
    current, before = (
        each.compute_activations(images) for each in (lesson.network, lesson.teacher)
    )
    drift = (current.embedding - before.embedding).square().sum() / before.embedding.square().sum()
    pooled_drift = (current.pooled - before.pooled).square().sum() / before.pooled.square().sum()
    terms = method.losses(forward_step(lesson, method, images, labels))
    torch.testing.assert_close(terms, {"semantic": 2 * 3 * drift, "pooled": 2 * 6 * pooled_drift})


def test_batch_norm_statistics_improve_pretrained_moment_estimate(data_root):
    lesson = make_lesson(copy.deepcopy(get_base_model()), data_root)
    backbone = lesson.teacher.backbone
    with fork_seeded_rng(0, torch.device("cpu")):
        pretraining_batches = [
            3 + nn.functional.interpolate(torch.randn(32, 3, 16, 16), 32) for _ in range(4)
        ]
        update_bn(pretraining_batches, backbone)
        targets = preconditioning.measure_moments(
            backbone, lesson.frozen_stage_count, pretraining_batches
        )
    weights = copy.deepcopy(backbone.state_dict())

    def compute_error(method):
        with fork_seeded_rng(0, torch.device("cpu")):
            candidate = method.estimate_pretrained_moments(lesson)
        return sum((candidate[name].channels - targets[name].channels).norm() for name in targets)

    assert compute_error(AFAPlus()) < compute_error(AFAPlus(renormalise=False)) / 2
    torch.testing.assert_close(backbone.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("backbone", "freeze"),
    [
        ("test_resnet", "auto"),
        pytest.param("test_vit", "none", marks=pytest.mark.slow),
        pytest.param("test_efficientnet", "none", marks=pytest.mark.slow),
    ],
)
def test_state_size_is_constant_and_below_quarter_of_backbone(data_root, backbone, freeze):
    model, sizes = copy.copy(get_base_model(backbone)), []
    for task in ("first", "second", "third"):
        assert add_task(
            model, data_root, task, "afa-plus", freeze=freeze, epochs=1
        ).changed_backbone
        sizes.append(sum(tensor.nbytes for tensor in model.state.states["afa-plus"].values()))
    assert sizes[0] == sizes[-1]
    assert 0 < sizes[0] < sum(w.nbytes for w in model.network.backbone.parameters()) / 4


@pytest.mark.parametrize(
    "option",
    ["steer=false", "remember=false", "scramble=false", "renormalise=false", "head_scale=1"],
)
def test_each_ablation_changes_network(data_root, option):
    before, full = (
        get_trained_model(data_root, "afa-plus", "first"),
        get_trained_model(data_root, "afa-plus", "first", "second"),
    )
    assert find_changed_tensors(
        full.network, train_copy(before, data_root, "second", f"afa-plus:{option}").network
    )


@pytest.mark.slow
def test_dropout_does_not_count_as_drift(data_root):
    lesson, method = make_lesson(get_base_model("alexnet"), data_root), AFAPlus()
    method.prepare(lesson, {})
    with lesson.network.set_dropout(True):
        step = forward_step(lesson, method, *next(lesson.task.plain(batch_size=4)))
        assert method.losses(step) == {"semantic": 0, "pooled": 0}


def test_feature_cache_does_not_change_network(data_root, monkeypatch):
    expected = get_trained_model(data_root, "afa-plus", "first")
    monkeypatch.setattr("everlearn.training.trainer.FEATURE_CACHE_BYTES", 0)
    assert not find_changed_tensors(
        expected.network, train_copy(get_base_model(), data_root, "first", "afa-plus").network
    )


def test_old_heads_are_unchanged(data_root):
    before, updated = (
        get_trained_model(data_root, "afa-plus", *t) for t in (["first"], ["first", "second"])
    )
    assert not find_changed_tensors(before.network.heads, updated.network.heads)


class NoteRecorder(Progress):
    text = ""

    def note(self, message):
        self.text += message


def add_with_validation(data_root, method="afa-plus", **options):
    model, notes = copy.copy(get_base_model()), NoteRecorder()
    result = add_task(model, data_root, "first", method, validation=0.4, progress=notes, **options)
    assert (
        bool(find_changed_tensors(get_base_model().network, model.network))
        == result.changed_backbone
    )
    return result, notes.text


def test_backbone_training_is_skipped_if_head_alone_is_perfect(data_root):
    result, notes = add_with_validation(data_root)
    assert not result.changed_backbone
    assert result.history == []
    assert result.validation_accuracy == 1
    assert "backbone is unchanged" in notes


def test_backbone_training_is_skipped_without_validation_images(data_root, tmp_path):
    shutil.copytree(
        data_root / "first", tmp_path / "first", ignore=shutil.ignore_patterns("[2-9].png")
    )
    result, notes = add_with_validation(tmp_path, samples={})
    assert not result.changed_backbone
    assert "every class has fewer than 5 images" in notes


def test_classes_without_validation_images_are_reported(data_root, tmp_path):
    shutil.copytree(data_root / "first", tmp_path / "first")
    assert "no validation image" not in add_with_validation(tmp_path, samples={})[1]
    for path in (tmp_path / "first/train/ant").glob("[2-9].png"):
        path.unlink()
    assert (
        "1 of the 3 classes have no validation image"
        in add_with_validation(tmp_path, samples={})[1]
    )


@pytest.mark.parametrize(
    ("accuracy", "loss", "is_kept"),
    [(0.6, 2.0, True), (0.5, 0.9, True), (0.5, 1.0, False), (0.4, 1.1, False)],
)
def test_trained_backbone_is_kept_only_if_it_beats_frozen_one(
    data_root, monkeypatch, accuracy, loss, is_kept
):
    scores = iter([make_score(0.5), make_score(accuracy, loss)])
    monkeypatch.setattr(Probe, "score", lambda *_: next(scores))
    result, notes = add_with_validation(
        data_root, "afa-plus:steer=false:logits_weight=1"
    )  # Trains old heads.
    assert result.history
    assert result.changed_backbone == is_kept
    assert ("backbone is unchanged" not in notes) == is_kept
    assert result.validation_accuracy == (accuracy if is_kept else 0.5)


@pytest.mark.slow
def test_tuning_continues_after_rejected_backbone(data_root, monkeypatch):
    accuracies = iter(
        [*4 * [0.5], 0.5, 0.4, 0.6]
    )  # A probe and 3 learning rates, a probe and 2 strengths.
    monkeypatch.setattr(Probe, "score", lambda *_: make_score(next(accuracies)))
    result, notes = add_with_validation(data_root, tune=True)
    assert result.changed_backbone
    assert result.options["strength"] == 4
    assert "backbone is unchanged" not in notes


def test_explicit_validation_split_is_not_used_to_fit_head(data_root, tmp_path):
    shutil.copytree(data_root / "first/train", tmp_path / "first/train")
    shutil.copytree(data_root / "first/test", tmp_path / "first/val")
    heads = [
        train_copy(get_base_model(), tmp_path, "first", method, samples={}).network.heads
        for method in ("afa-plus", "lda")
    ]
    assert not find_changed_tensors(*heads)
