"""Invariants of all methods. The most common bug is a method that silently has no effect."""

import copy
import math

import pytest
import torch
from helpers import mark_slow_except
from methods.harness import (
    REGULARIZERS,
    find_changed_tensors,
    get_base_model,
    get_trained_model,
    list_methods_needing,
    make_recording_method,
    train_copy,
)

import everlearn
from everlearn.methods import Needs
from everlearn.methods.registry import BUILT_IN_METHODS

METHODS_WITH_LOSS_TERMS = [*REGULARIZERS, *list_methods_needing(Needs.IMAGES_ALWAYS)]


def save_and_load(model, directory):
    model.save(directory / "model")
    return everlearn.load(directory / "model", device="cpu", precision="float32")


def assert_terms_have_gradients(model, data_root, task, name):
    method, steps = make_recording_method(name)
    train_copy(model, data_root, task, method)
    # Gradients are zero in the first step, where the student equals the teacher.
    term_gradients = steps[-1]["term_gradients"]
    assert term_gradients
    for term, gradients in term_gradients.items():
        assert 0 < torch.nn.utils.get_total_norm(gradients.values()) < math.inf, term


@pytest.mark.parametrize("name", [name for name in BUILT_IN_METHODS if name != "finetune"])
def test_method_differs_from_finetune(data_root, name):
    # finetune-fc differs from finetune only if earlier stages are unfrozen.
    freeze = "none" if BUILT_IN_METHODS[name].trains == "classifier" else "auto"
    options = {"freeze": freeze, "validation": 0}
    before = get_trained_model(data_root, name, "first")
    actual, finetuned = (
        train_copy(before, data_root, "second", m, **options) for m in (name, "finetune")
    )
    assert find_changed_tensors(finetuned.network.backbone, actual.network.backbone)


@pytest.mark.parametrize("name", REGULARIZERS)
def test_zero_strength_equals_finetune(data_root, name):
    before = get_trained_model(data_root, name, "first")
    actual = train_copy(before, data_root, "second", name, strength=0, weight_decay=0.1)
    finetuned = train_copy(before, data_root, "second", "finetune", weight_decay=0.1)
    assert not find_changed_tensors(finetuned.network, actual.network)


@pytest.mark.parametrize(
    "name", [n for n in METHODS_WITH_LOSS_TERMS if n not in list_methods_needing(Needs.TO_WATCH)]
)
def test_loss_terms_have_backbone_gradients_on_first_task(data_root, name):
    assert_terms_have_gradients(get_base_model(), data_root, "first", name)


@pytest.mark.parametrize("name", METHODS_WITH_LOSS_TERMS)
def test_loss_terms_have_backbone_gradients_after_reload(data_root, tmp_path, name):
    assert_terms_have_gradients(
        save_and_load(get_trained_model(data_root, name, "first"), tmp_path),
        data_root,
        "second",
        name,
    )


@pytest.mark.parametrize("name", BUILT_IN_METHODS)
def test_reload_between_tasks_is_bit_identical(data_root, tmp_path, name):
    uninterrupted = get_trained_model(data_root, name, "first", "second")
    resumed = train_copy(
        save_and_load(get_trained_model(data_root, name, "first"), tmp_path),
        data_root,
        "second",
        name,
    )
    assert not find_changed_tensors(uninterrupted.network, resumed.network)
    torch.testing.assert_close(
        resumed.state.states[name], uninterrupted.state.states[name], rtol=0, atol=0
    )
    assert resumed.manifest.tasks == uninterrupted.manifest.tasks
    assert resumed.manifest.remembered == uninterrupted.manifest.remembered


@pytest.mark.parametrize("name", BUILT_IN_METHODS)
def test_prediction_is_independent_of_batch(data_root, name):
    model = get_trained_model(data_root, name, "first", "second")
    paths = sorted(data_root.glob("first/test/*/0.png"))
    batched = model.predict(paths, model.tasks)
    unbatched = [prediction for path in paths for prediction in model.predict(path, model.tasks)]
    assert [a.label for a in unbatched] == [a.label for a in batched]
    assert [a.probability for a in unbatched] == pytest.approx(
        [a.probability for a in batched], abs=1e-4
    )


@pytest.mark.parametrize("name", BUILT_IN_METHODS)
def test_batch_norm_statistics_and_frozen_stages_are_unchanged(data_root, name):
    before, updated = (
        get_base_model().network.backbone,
        get_trained_model(data_root, name, "first", "second").network,
    )
    assert (
        find_changed_tensors(before, updated.backbone)
        <= before.get_trainable_weights(before.count_frozen_stages("auto")).keys()
    )
    assert not any(module.training for module in updated.modules())
    assert not any(w.requires_grad or w.grad is not None for w in updated.parameters())


@pytest.mark.parametrize("name", BUILT_IN_METHODS)
def test_add_preserves_previous_model_and_global_rng(data_root, name):
    before = get_trained_model(data_root, name, "first")
    network, states = copy.deepcopy((before.network, before.state.states))
    random_state = torch.get_rng_state()
    train_copy(before, data_root, "second", name)
    assert not find_changed_tensors(network, before.network)
    torch.testing.assert_close(before.state.states, states, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("optimizer", mark_slow_except(["sgd", "adamw"], "sgd"))
@pytest.mark.parametrize("strength", mark_slow_except([1e6, 1e30], 1e30))
@pytest.mark.parametrize("name", REGULARIZERS)
def test_large_strength_does_not_diverge(data_root, name, strength, optimizer):
    before = get_trained_model(data_root, name, "first")
    options = {"strength": strength, "optimizer": optimizer, "epochs": 4, "batch_size": 6}
    model = train_copy(before, data_root, "second", name, **options)
    initial, final = (m.network.backbone.get_trainable_weights() for m in (before, model))
    drift = torch.nn.utils.get_total_norm([final[key] - initial[key] for key in initial])
    assert drift < 0.1 * torch.nn.utils.get_total_norm(initial.values())
    assert all(tensor.isfinite().all() for tensor in model.state.states[name].values())


@pytest.mark.parametrize("backbone", mark_slow_except(["test_vit", "test_resnet"], "test_vit"))
@pytest.mark.parametrize("name", ["afa", "ebll", "ewc"])
def test_feature_methods_support_cnn_and_vit_in_bfloat16(data_root, name, backbone):
    assert_terms_have_gradients(get_base_model(backbone, "bfloat16"), data_root, "first", name)
