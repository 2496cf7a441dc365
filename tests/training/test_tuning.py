"""Tuning of the learning rate and strength, learning rate schedules, and the paper preset."""

import copy
from dataclasses import replace

import pytest
import torch
from methods.harness import (
    add_task,
    find_changed_tensors,
    get_base_model,
    make_lesson,
    make_score,
    train_copy,
)

from everlearn import SettingsError, TrainingError
from everlearn.methods import Finetune
from everlearn.progress import SILENT
from everlearn.training import tuning
from everlearn.training.checkpointing import CheckpointStore
from everlearn.training.loop import run_training_loop
from everlearn.training.optim import PLATEAU_EPOCHS
from everlearn.training.trainer import TaskTrainer


@pytest.fixture
def run_tuning(data_root, monkeypatch):
    """Return a function that tunes on scripted validation accuracies. None means divergence."""

    def tune_method(method, accuracies):
        remaining_accuracies, trials, fit = iter(accuracies), [], TaskTrainer.fit

        def fit_with_scripted_accuracy(trainer, method, old_tasks, learning_rate):
            trials.append((method.name, learning_rate, getattr(method, "strength", None)))
            if (accuracy := next(remaining_accuracies)) is None:
                raise TrainingError("Training diverged.")
            return replace(
                fit(trainer, method, old_tasks, learning_rate), validation=make_score(accuracy)
            )

        monkeypatch.setattr(TaskTrainer, "fit", fit_with_scripted_accuracy)
        result = add_task(
            copy.copy(get_base_model()),
            data_root,
            "first",
            method,
            tune=True,
            rate=3e-3,
            epochs=1,
            validation=0.4,
        )
        return result, trials

    return tune_method


def test_tuning_selects_best_learning_rate_and_highest_acceptable_strength(run_tuning):
    result, trials = run_tuning("lwf:strength=1", [0.9, 0.8, 0.7, 0.5, 0.8, 0.89, 0.95])
    assert [name for name, _, _ in trials] == 3 * ["finetune"] + 3 * ["lwf"]
    learning_rates, strengths = (
        [learning_rate for _, learning_rate, _ in trials[:3]],
        [s for _, _, s in trials[3:]],
    )
    assert learning_rates == sorted(set(learning_rates))
    assert strengths == [strengths[0], strengths[0] / 2, strengths[0] / 4]
    assert result.rate == learning_rates[0]
    assert result.options["strength"] == strengths[-1]


def test_tuning_never_selects_zero_strength(run_tuning):
    result, _ = run_tuning("lwf:strength=1", 3 * [1.0] + 20 * [0.4])
    assert result.options["strength"] == min(tuning.STRENGTH_FACTORS) > 0


def test_tuning_skips_diverging_learning_rate(run_tuning):
    result, trials = run_tuning("finetune-fc", [0.8, 0.9, None, 0.9])
    assert trials[-1] == ("finetune-fc", 3e-3, None)
    assert result.rate == 3e-3


@pytest.mark.slow
def test_reported_hyperparameters_reproduce_tuned_run(data_root):
    model = copy.copy(get_base_model())
    result = add_task(model, data_root, "first", "ewc", tune=True, validation=0.4)
    selected = {"validation": 0.4, "rate": result.rate, "strength": result.options["strength"]}
    assert not find_changed_tensors(
        model.network, train_copy(get_base_model(), data_root, "first", "ewc", **selected).network
    )


def test_tuning_keeps_defaults_with_few_validation_images(data_root):
    result = add_task(copy.copy(get_base_model()), data_root, "first", "lwf", tune=True, rate=3e-3)
    assert result.rate == 3e-3
    assert result.options["strength"] == 1


def test_tuning_requires_validation_images(data_root):
    with pytest.raises(SettingsError, match="needs validation images"):
        train_copy(get_base_model(), data_root, "first", "afa", tune=True, validation=0)


def record_learning_rates(data_root, losses, **options):
    """Return each step's learning rate for a peak of 1, at one step per epoch."""
    learning_rates, losses = [], iter(losses)

    class Recorder(Finetune):
        def make_optimizer(self, lesson, state):
            self.optimizer = torch.optim.SGD(lesson.network.heads.parameters(), 1.0)
            return self.optimizer

        def adjust_gradients(self):
            learning_rates.append(self.optimizer.param_groups[0]["lr"])

    run_training_loop(
        make_lesson(get_base_model(), data_root, batch_size=64, **options),
        Recorder(),
        {},
        checkpoints=CheckpointStore(),
        compute_validation_loss=lambda: next(losses),
        progress=SILENT,
    )
    return learning_rates


def test_plateau_schedule_trains_20_epochs_at_a_tenth_after_plateau(data_root):
    actual = record_learning_rates(data_root, [3, 2, *[1] * 100], schedule="plateau", epochs=30)
    assert actual == (3 + PLATEAU_EPOCHS) * [1.0] + 20 * [0.1]


def test_plateau_schedule_ends_if_loss_keeps_falling(data_root):
    actual = record_learning_rates(data_root, range(1000, 0, -1), schedule="plateau", epochs=30)
    assert actual == 30 * [1.0] + 20 * [0.1]


def test_cosine_schedule_decays_after_warmup(data_root):
    assert record_learning_rates(data_root, [], epochs=3) == pytest.approx([1, 0.75, 0.25])


def test_paper_preset_trains_all_weights_with_task_normalization(data_root):
    model, before = copy.copy(get_base_model()), get_base_model().network.backbone
    result = add_task(model, data_root, "first", "afa", preset="paper")
    imagenet, first = model.manifest.tasks
    assert len(result.history) == 4
    assert first.recipe["optimizer"] == "sgd"
    assert first.recipe["schedule"] == "plateau"
    assert first.normalisation != imagenet.normalisation
    assert (
        find_changed_tensors(before, model.network.backbone)
        == before.get_trainable_weights().keys()
    )
    image = data_root / "first/test/ant/0.png"
    expected = [prediction for task in model.tasks for prediction in model.predict(image, task)]
    assert model.predict(image, model.tasks) == expected
