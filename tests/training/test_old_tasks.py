"""A method raises an error if the old-task data that it requires is missing."""

import copy

import pytest
import torch
from methods.harness import (
    add_task,
    find_changed_tensors,
    get_base_model,
    get_trained_model,
    list_methods_needing,
    train_copy,
)

from everlearn import DataError, SettingsError
from everlearn.methods import Needs

METHODS_NEEDING_IMAGES = list_methods_needing(Needs.IMAGES_ONCE, Needs.IMAGES_ALWAYS)


@pytest.mark.parametrize("name", METHODS_NEEDING_IMAGES)
def test_pretrained_task_requires_sample(data_root, name):
    model = copy.copy(get_base_model())
    with pytest.raises(SettingsError, match=rf"{name} can't .* --sample imagenet=DATA"):
        add_task(model, data_root, "first", name, samples={})
    assert list(model.tasks) == ["imagenet"]


@pytest.mark.parametrize("name", list_methods_needing(Needs.TO_WATCH))
def test_sample_cannot_replace_training_trajectory(data_root, name):
    with pytest.raises(SettingsError, match=r"'imagenet': it must have been running.*unprotected"):
        train_copy(get_base_model(), data_root, "first", name, unprotected=[])
    with pytest.raises(SettingsError, match="'first': it must have been running"):
        train_copy(get_trained_model(data_root, "lwf", "first"), data_root, "second", name)


@pytest.mark.parametrize("name", METHODS_NEEDING_IMAGES)
def test_unprotected_task_requires_no_sample(data_root, name):
    model = train_copy(
        get_base_model(), data_root, "first", name, samples={}, unprotected=["imagenet"]
    )
    equivalent_method = "lwf" if name == "ebll" else "finetune"  # Distillation needs no images.
    assert not find_changed_tensors(
        get_trained_model(data_root, equivalent_method, "first").network, model.network
    )
    with pytest.raises(SettingsError, match="can't protect the task 'imagenet'"):
        train_copy(model, data_root, "second", name, samples={})


@pytest.mark.parametrize("name", list_methods_needing(Needs.IMAGES_ONCE))
def test_sample_is_required_once_and_not_counted_twice(data_root, name):
    without_samples = train_copy(
        get_trained_model(data_root, name, "first"), data_root, "second", name, samples={}
    )
    with_samples = get_trained_model(data_root, name, "first", "second")
    assert not find_changed_tensors(with_samples.network, without_samples.network)
    torch.testing.assert_close(
        without_samples.state.states, with_samples.state.states, rtol=0, atol=0
    )


@pytest.mark.parametrize("name", list_methods_needing(Needs.IMAGES_ALWAYS))
def test_replay_requires_samples_on_every_add(data_root, name):
    with pytest.raises(SettingsError, match="--sample first=DATA"):
        samples = {"imagenet": data_root / "imagenet"}
        train_copy(
            get_trained_model(data_root, name, "first"), data_root, "second", name, samples=samples
        )


@pytest.mark.parametrize("name", list_methods_needing(Needs.IMAGES_ONCE))
def test_method_change_requires_sample_only_for_missed_task(data_root, name):
    before = get_trained_model(data_root, name, "first")
    intermediate = train_copy(before, data_root, "second", "afa", samples={})
    torch.testing.assert_close(
        intermediate.state.states[name], before.state.states[name], rtol=0, atol=0
    )
    with pytest.raises(SettingsError, match="--sample second=DATA"):
        train_copy(intermediate, data_root, "third", name, samples={})
    model = train_copy(
        intermediate, data_root, "third", name, samples={"second": data_root / "second"}
    )
    assert model.manifest.remembered[name] == list(model.tasks)


def test_sample_of_wrong_task_is_rejected(data_root):
    with pytest.raises(DataError, match="no class 'dog'"):
        train_copy(
            get_base_model(), data_root, "first", "ewc", samples={"imagenet": data_root / "second"}
        )


@pytest.mark.parametrize("option", ["samples", "unprotected"])
def test_unknown_task_name_is_rejected(data_root, option):
    with pytest.raises(SettingsError, match="imagnet"):
        train_copy(
            get_base_model(),
            data_root,
            "first",
            "lwf",
            **{option: {"imagnet": data_root / "imagenet"}},
        )
