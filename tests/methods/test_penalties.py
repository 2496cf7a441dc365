"""The quadratic penalty, and how EWC, SI and MAS accumulate it across tasks."""

import itertools

import pytest
import torch
from methods.harness import (
    PENALTIES,
    assert_close,
    find_changed_tensors,
    get_base_model,
    get_trained_model,
    make_lesson,
    make_recording_method,
    train_copy,
)

from everlearn import SettingsError
from everlearn.methods import EWC, MAS, quadratic_penalty
from everlearn.methods.registry import make_method


def perturb_weights(lesson, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for weight in lesson.weights.values():
        weight.add_(0.01 * torch.randn(weight.shape, generator=generator))


def clone_weights(lesson):
    return {name: weight.clone() for name, weight in lesson.weights.items()}


def select_by_prefix(state, prefix):
    return {
        key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)
    }


def compute_penalty_gradients(method, lesson, state):
    """Perturb the weights, and return the gradients that the penalty adds to zero."""
    method.prepare(lesson, state)
    perturb_weights(lesson, seed=99)
    for weight in lesson.weights.values():
        weight.grad = torch.zeros_like(weight)
    method.adjust_gradients()
    return {name: weight.grad for name, weight in lesson.weights.items()}


def compute_reference_gradients(lesson, factor, terms):
    """Return the gradient of `factor · Σ Ω (θ − center)²`, summed over (Ω, center) `terms`."""
    theta = {name: weight.requires_grad_() for name, weight in clone_weights(lesson).items()}
    loss = factor * sum(
        (importances[name] * (theta[name] - centers[name]).square()).sum()
        for importances, centers in terms
        for name in theta
    )
    return torch.autograd.grad(loss, theta)


@pytest.mark.parametrize("block_size", [quadratic_penalty.BLOCK_SIZE, 100])
@pytest.mark.parametrize(("name", "factor"), [("ewc", 0.5), ("si", 1), ("mas", 1)])
def test_closed_form_gradient_matches_autograd(data_root, monkeypatch, name, factor, block_size):
    monkeypatch.setattr(quadratic_penalty, "BLOCK_SIZE", block_size)
    model = get_trained_model(data_root, name, "first")
    state = model.state.states[name]
    lesson = make_lesson(model, data_root, "second", rate=1e-12)  # Avoids the importance cap.
    term = (
        select_by_prefix(state, "importance."),
        select_by_prefix(state, "centre.") or clone_weights(lesson),
    )
    gradients = compute_penalty_gradients(make_method(name, strength=3), lesson, state)
    assert_close(gradients, compute_reference_gradients(lesson, 3 * factor, [term]))


def test_ewc_merged_penalty_equals_sum_of_task_penalties(data_root):
    lesson = make_lesson(get_base_model(), data_root, rate=1e-12)
    method, state, terms = EWC(strength=3, fisher="empirical"), {}, []
    for seed in range(3):
        perturb_weights(lesson, seed)
        terms.append((method.compute_fisher_diagonal(lesson, lesson.task), clone_weights(lesson)))
        state = method.consolidate(lesson, lesson.task, state)
    gradients = compute_penalty_gradients(method, lesson, state)
    assert_close(gradients, compute_reference_gradients(lesson, 3 / 2, terms))


def test_mas_accumulates_importances(data_root):
    lesson = make_lesson(get_base_model(), data_root)
    once = MAS().consolidate(lesson, lesson.task, {})
    twice = MAS().consolidate(lesson, lesson.task, once)
    assert_close(twice, {key: 2 * importance for key, importance in once.items()})


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_si_importances_match_reference_path_integral(data_root, optimizer):
    before = get_trained_model(data_root, "si", "first")
    method, steps = make_recording_method("si:strength=100:damping=0.001")
    options = {"optimizer": optimizer, "epochs": 4, "weight_decay": 0.01, "clip": 0.01}
    model = train_copy(before, data_root, "second", method, **options)
    trajectory = [
        *(step["weights"] for step in steps),
        model.network.backbone.get_trainable_weights(),
    ]

    expected = {}
    for name, previous in select_by_prefix(before.state.states["si"], "importance.").items():
        path_integral = torch.zeros_like(previous)
        for step, (current, next_step) in zip(steps, itertools.pairwise(trajectory), strict=True):
            path_integral -= step["gradients"][name] * (next_step[name] - current[name])
        increment = path_integral / ((trajectory[-1][name] - trajectory[0][name]).square() + 0.001)
        expected[name] = (previous + increment).clamp_min(0)
        assert not torch.allclose(expected[name], previous, rtol=1e-3, atol=0)
    assert_close(select_by_prefix(model.state.states["si"], "importance."), expected, 1e-5)


@pytest.mark.parametrize("name", PENALTIES)
def test_state_size_is_independent_of_task_count(data_root, name):
    one_task, two_tasks = (
        get_trained_model(data_root, name, "first"),
        get_trained_model(data_root, name, "first", "second"),
    )
    shapes = [
        {key: tensor.shape for key, tensor in model.state.states[name].items()}
        for model in (one_task, two_tasks)
    ]
    assert shapes[0] == shapes[1] != {}


@pytest.mark.parametrize("name", PENALTIES)
def test_heads_are_not_penalized(data_root, name):
    one_task, two_tasks = (
        get_trained_model(data_root, name, "first"),
        get_trained_model(data_root, name, "first", "second"),
    )
    assert (
        select_by_prefix(two_tasks.state.states[name], "importance.").keys()
        <= two_tasks.network.backbone.get_trainable_weights().keys()
    )
    assert not find_changed_tensors(one_task.network.heads, two_tasks.network.heads)


@pytest.mark.parametrize("name", PENALTIES)
def test_unclipped_sgd_converges_to_center_at_large_strength(data_root, name):
    model = get_trained_model(data_root, name, "first")
    lesson = make_lesson(model, data_root, "second", rate=0.1)
    state = {
        key: tensor + 1
        for key, tensor in model.state.states[name].items()
        if key.startswith("importance.")
    }
    method, center = make_method(name, strength=1e30), clone_weights(lesson)
    compute_penalty_gradients(method, lesson, state)
    optimizer = torch.optim.SGD(lesson.weights.values(), lesson.rate, momentum=0.9)
    for _ in range(200):
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        method.adjust_gradients()
    torch.testing.assert_close(clone_weights(lesson), center)


@pytest.mark.parametrize("freeze", ["none", "layer3"])
@pytest.mark.parametrize("name", PENALTIES)
def test_add_rejects_changed_freeze_and_names_valid_value(data_root, name, freeze):
    before = get_trained_model(data_root, name, "first")
    with pytest.raises(SettingsError, match=r"Use freeze=layer2\."):
        train_copy(before, data_root, "second", name, freeze=freeze)
    model = train_copy(before, data_root, "second", name, freeze="layer2")
    assert not find_changed_tensors(
        get_trained_model(data_root, name, "first", "second").network, model.network
    )
