"""An interrupted add resumes, with a result bit-identical to an uninterrupted one."""

import copy
import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import mark_slow_except, read_files, serialize_state
from methods.harness import add_task, get_base_model, get_trained_model

import everlearn
from everlearn.cli.output import TerminalProgress
from everlearn.data.loader import AugmentedSampler
from everlearn.methods import LwF
from everlearn.methods.registry import BUILT_IN_METHODS
from everlearn.storage import model_directory
from everlearn.training import checkpointing, loop


@pytest.fixture(autouse=True)
def save_at_every_step(monkeypatch):
    monkeypatch.setattr(checkpointing, "MIN_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpointing, "WORK_TO_SAVE_TIME_RATIO", 0)


class StepCounter:
    """Counts training steps, and raises KeyboardInterrupt at `interrupt_step`."""

    def __init__(self, monkeypatch):
        self.count, self.interrupt_step, forward = 0, None, loop.forward_step

        def count_step(*arguments):
            self.count += 1
            if self.count == self.interrupt_step:
                raise KeyboardInterrupt
            return forward(*arguments)

        monkeypatch.setattr(loop, "forward_step", count_step)

    def reset(self, interrupt_step=None):
        self.count, self.interrupt_step = 0, interrupt_step


@pytest.fixture
def step_counter(monkeypatch):
    return StepCounter(monkeypatch)


def assert_resume_matches(
    base, data_root, directory, step_counter, interrupt_step, method, **options
):
    """Assert equal results, and return the resumed and the uninterrupted run's step counts."""
    uninterrupted, resumed = copy.copy(base), copy.copy(base)
    step_counter.reset()
    expected, total_step_count = (
        add_task(uninterrupted, data_root, "third", method, **options),
        step_counter.count,
    )
    step_counter.reset(interrupt_step)
    with pytest.raises(KeyboardInterrupt):
        add_task(resumed, data_root, "third", method, resume=directory, **options)
    step_counter.reset()
    assert add_task(resumed, data_root, "third", method, resume=directory, **options) == expected
    assert serialize_state(resumed) == serialize_state(uninterrupted)
    return step_counter.count, total_step_count


def test_training_on_cached_tokens_resumes(data_root, tmp_path, step_counter):
    base, method = get_base_model("test_vit"), "afa-plus:tokens=0.4"
    step_counts = assert_resume_matches(
        base, data_root, tmp_path, step_counter, 3, method, flip=None
    )
    assert step_counts == (2, 4)


@pytest.mark.parametrize("interrupt_step", mark_slow_except([3, 4], 3))
@pytest.mark.parametrize(
    "method",
    mark_slow_except(
        sorted(BUILT_IN_METHODS.keys() - {"features", "lda"}), "afa", "afa-plus", "si"
    ),
)
def test_resume_is_bit_identical_for_every_method(
    data_root, tmp_path, step_counter, method, interrupt_step
):
    base = get_trained_model(data_root, method, "first")
    resumed_step_count, total_step_count = assert_resume_matches(
        base, data_root, tmp_path, step_counter, interrupt_step, method
    )
    assert resumed_step_count == total_step_count - interrupt_step + 1


@pytest.mark.parametrize(
    "interrupt_step", [6, 10]
)  # Before and after the learning rate is reduced.
def test_resume_restores_plateau_schedule_and_momentum(
    data_root, tmp_path, step_counter, interrupt_step
):
    options = {"preset": "paper", "epochs": 3}
    resumed_step_count, total_step_count = assert_resume_matches(
        get_base_model(), data_root, tmp_path, step_counter, interrupt_step, "afa", **options
    )
    assert resumed_step_count == total_step_count - interrupt_step + 1


@pytest.mark.slow
def test_resumed_tuning_skips_completed_runs(data_root, tmp_path, step_counter, monkeypatch):
    monkeypatch.setattr("everlearn.training.tuning.MIN_VALIDATION_IMAGES", 1)
    resumed_step_count, total_step_count = assert_resume_matches(
        get_base_model(), data_root, tmp_path, step_counter, 11, "lwf", tune=True
    )
    assert resumed_step_count == total_step_count - 10


def test_method_without_running_state_restarts_training(data_root, tmp_path, step_counter):
    class DecayingStrengthLwF(LwF):
        def losses(self, step):
            self.strength /= 2
            return super().losses(step)

    resumed_step_count, total_step_count = assert_resume_matches(
        get_base_model(), data_root, tmp_path, step_counter, 3, DecayingStrengthLwF()
    )
    assert resumed_step_count == total_step_count


@pytest.mark.parametrize(
    ("method", "precision"),
    [
        ("afa:semantic=adversarial", "float32"),
        pytest.param("afa-plus", "bfloat16", marks=pytest.mark.slow),
    ],
)
def test_resume_restores_two_discriminators_and_bfloat16_state(
    data_root, tmp_path, step_counter, method, precision
):
    base = get_base_model(precision=precision)
    resumed_step_count, total_step_count = assert_resume_matches(
        base, data_root, tmp_path, step_counter, 3, method
    )
    assert resumed_step_count == total_step_count - 2


def test_resume_restores_global_rng(data_root, tmp_path, step_counter):
    class RandomInputLwF(LwF):
        def extra_images(self, images):
            return torch.randn_like(images[:2])

        def running_state(self):
            return ()

    resumed_step_count, total_step_count = assert_resume_matches(
        get_base_model(), data_root, tmp_path, step_counter, 3, RandomInputLwF()
    )
    assert resumed_step_count == total_step_count - 2


def test_resume_samples_no_earlier_batch(run_cli, interrupted_arguments, step_counter, monkeypatch):
    step_counts, get_batch = [], AugmentedSampler.__next__

    def record_batch(sampler):
        step_counts.append(step_counter.count)
        return get_batch(sampler)

    monkeypatch.setattr(AugmentedSampler, "__next__", record_batch)
    assert run_cli(*interrupted_arguments)[0] == 0
    assert step_counts[:2] == [0, 1]


@pytest.mark.parametrize(
    ("attributes", "skipped_step_count"),
    [({"scale": torch.ones(())}, 2), ({"scale": torch.ones(0)}, 0), ({"scale": None}, 0), ({}, 0)],
)
def test_custom_method_resumes_only_if_running_state_matches_after_prepare(
    data_root, tmp_path, step_counter, attributes, skipped_step_count
):
    class DecayingScaleLwF(LwF):
        def prepare(self, lesson, state):
            super().prepare(lesson, state)
            vars(self).update(copy.deepcopy(attributes))

        def losses(self, step):
            if getattr(self, "scale", None) is None or not self.scale.numel():
                self.scale = torch.ones(())
            self.scale /= 2
            return {name: self.scale * loss for name, loss in super().losses(step).items()}

        def running_state(self):
            return [self.scale]

    resumed_step_count, total_step_count = assert_resume_matches(
        get_base_model(), data_root, tmp_path, step_counter, 3, DecayingScaleLwF()
    )
    assert resumed_step_count == total_step_count - skipped_step_count


@pytest.fixture
def interrupted_arguments(run_cli, model, data_root, tmp_path, step_counter):
    """Return the CLI arguments of an add that was interrupted before step 5 of 6."""
    model.save(tmp_path / "model")
    data = shutil.copytree(data_root / "first", tmp_path / "first")
    arguments = ["add", tmp_path / "model", data, "--method", "lwf"]
    step_counter.reset(interrupt_step=5)
    exit_code, output, errors = run_cli(*arguments)
    assert exit_code == 130, errors
    assert output == ""
    assert "Interrupted" in errors
    assert list(everlearn.load(tmp_path / "model").tasks) == ["imagenet"]
    step_counter.reset()
    return arguments


def test_cli_resumes_and_removes_checkpoints(run_cli, interrupted_arguments, step_counter):
    assert "has not finished" in run_cli("info", interrupted_arguments[1])[1]
    exit_code, _, errors = run_cli(*interrupted_arguments)
    assert exit_code == 0, errors
    assert "Resuming" in errors
    assert step_counter.count == 2
    assert model_directory.list_checkpoints(interrupted_arguments[1]) == []


def test_changed_options_restart_training(run_cli, interrupted_arguments, step_counter):
    exit_code, _, errors = run_cli(*interrupted_arguments, "--seed", "1")
    assert exit_code == 0, errors
    assert "Restarting" in errors
    assert step_counter.count == 6


def test_changed_image_restarts_training(run_cli, interrupted_arguments, step_counter):
    image = interrupted_arguments[2] / "train" / "ant" / "0.png"
    original_stat = image.stat()
    shutil.copy(image.with_name("1.png"), image)
    os.utime(image, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    exit_code, _, errors = run_cli(*interrupted_arguments)
    assert exit_code == 0, errors
    assert "Restarting" in errors
    assert step_counter.count == 6


def test_corrupt_checkpoints_are_ignored(run_cli, interrupted_arguments, step_counter):
    for path in model_directory.list_checkpoints(interrupted_arguments[1]):
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert run_cli(*interrupted_arguments)[0] == 0
    assert step_counter.count == 6


def test_first_add_resumes(run_cli, data_root, tmp_path, step_counter):
    arguments = ["add", tmp_path / "model", data_root / "first", "--method", "lwf"]
    arguments += ["--backbone", "test_resnet", "--image-size", "32"]
    step_counter.reset(interrupt_step=5)
    assert run_cli(*arguments)[0] == 130
    assert "first add has not finished" in run_cli("info", tmp_path / "model")[2]
    step_counter.reset()
    assert run_cli(*arguments)[0] == 0
    assert step_counter.count == 2


def test_two_adds_before_one_save_both_resume(model, data_root, tmp_path, step_counter):
    def add_two_tasks():
        updated = copy.copy(model)
        for task in ["first", "third"]:
            updated.add(task, data_root / task, method="lwf", resume=tmp_path)

    step_counter.reset(interrupt_step=11)
    with pytest.raises(KeyboardInterrupt):
        add_two_tasks()
    step_counter.reset()
    add_two_tasks()
    assert step_counter.count == 2


def test_full_disk_disables_checkpoints_and_add_succeeds(
    model, data_root, tmp_path, monkeypatch, capsys
):
    def raise_no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "replace", raise_no_space)
    model.add("first", data_root / "first", resume=tmp_path, progress=TerminalProgress())
    assert "could not be resumed" in capsys.readouterr().err
    assert "first" in model.tasks
    assert read_files(tmp_path) == {}


@pytest.mark.skipif(os.name != "posix", reason="needs fork and SIGKILL")
@pytest.mark.slow
def test_sigkill_never_corrupts_model():
    script = Path(__file__).parents[2] / "benchmarks" / "kills.py"
    process = subprocess.run(
        [sys.executable, script, "--kills", "4"], capture_output=True, text=True, timeout=600
    )
    assert "4 kills, no model damaged" in process.stdout, process.stderr
