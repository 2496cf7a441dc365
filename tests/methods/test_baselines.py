"""The baseline methods: which weights they train, and on which images."""

import pytest
import torch
from methods.harness import (
    find_changed_tensors,
    get_base_model,
    get_trained_model,
    make_lesson,
    train_copy,
)
from torch.nn import functional as F

import everlearn
from everlearn.methods import Finetune, FinetuneFC, Joint
from everlearn.progress import SILENT
from everlearn.training.loop import forward_step
from everlearn.training.old_tasks import collect_old_task_data


def test_features_keeps_old_predictions_bit_identical(data_root):
    before, updated = (
        get_trained_model(data_root, "features", "first"),
        get_trained_model(data_root, "features", "first", "second"),
    )
    predictions = [
        model.predict(data_root / "first", before.tasks, top=3) for model in (before, updated)
    ]
    assert [prediction.top for prediction in predictions[0]] == [
        prediction.top for prediction in predictions[1]
    ]


def test_finetune_trains_unfrozen_weights_and_no_old_head(data_root):
    before = get_base_model().network
    updated = train_copy(
        get_base_model(), data_root, "first", "finetune", freeze="none", weight_decay=0.1
    ).network
    assert (
        find_changed_tensors(before.backbone, updated.backbone)
        == before.backbone.get_trainable_weights().keys()
    )
    assert not find_changed_tensors(before.heads, updated.heads)


def test_finetune_fc_trains_last_resnet_stage(data_root):
    backbone = get_base_model().network.backbone
    updated = train_copy(
        get_base_model(), data_root, "first", "finetune-fc", freeze="none"
    ).network.backbone
    assert find_changed_tensors(backbone, updated) == {
        n for n in backbone.get_trainable_weights() if ".layer4." in n
    }


@pytest.mark.slow
def test_finetune_fc_trains_alexnet_fc6_and_fc7(data_root):
    trainable_weights = make_lesson(
        get_base_model("alexnet"), data_root, "second", FinetuneFC()
    ).weights
    assert trainable_weights.keys() == {
        f"model.classifier.{n}.{p}" for n in (1, 4) for p in ("weight", "bias")
    }


def make_joint_lesson(data_root, **options):
    """Return a lesson with three old tasks."""
    model = get_trained_model(data_root, "joint", "first", "second")
    lesson = make_lesson(model, data_root, "third", batch_size=12, **options)
    samples = {task: data_root / task for task in model.tasks}
    lesson.old_tasks.extend(
        collect_old_task_data(model.state, Joint(), samples, [], SILENT).samples
    )
    return lesson


@pytest.mark.parametrize(("optimizer", "factor"), [("adamw", 2), ("sgd", 1)])
def test_joint_scales_only_adam_rate_by_root_of_task_count(data_root, optimizer, factor):
    lesson = make_joint_lesson(data_root, optimizer=optimizer, rate=0.001)
    assert Joint().make_optimizer(lesson, {}).defaults["lr"] == pytest.approx(0.001 * factor)


@pytest.mark.parametrize(("method", "batch_size"), [(Joint(), 12), (Joint(max_old_batches=1), 4)])
def test_joint_weights_tasks_equally_regardless_of_size(data_root, method, batch_size):
    lesson = make_joint_lesson(data_root)
    method.prepare(lesson, {})
    step = forward_step(lesson, method, *next(lesson.task.plain()))

    mean_losses = []
    for task in lesson.old_tasks:
        images, labels = next(task.make_sampler(lesson.config, batch_size))
        mean_losses.append(F.cross_entropy(lesson.network(images)[task.head], labels))
    assert len(mean_losses) == 3
    torch.testing.assert_close(method.losses(step), {"old_tasks": sum(mean_losses)})


@pytest.mark.parametrize("method", ["joint", "lwf", "ewc", "mas", "si", "ebll"])
def test_method_equals_finetune_without_old_tasks(data_root, method):
    empty_model = everlearn.create(
        "test_resnet", image_size=32, pretrained_task=False, device="cpu"
    )
    actual, expected = (
        train_copy(empty_model, data_root, "first", m) for m in (method, "finetune")
    )
    assert not find_changed_tensors(expected.network, actual.network)


def test_step_teacher_is_none_without_uses_teacher(data_root):
    lesson = make_lesson(get_base_model(), data_root)
    step = forward_step(lesson, Finetune(), *next(lesson.task.plain()))
    assert step.teacher is None
    assert "teacher=None" in repr(step)
