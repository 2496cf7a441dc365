"""Helpers that train a tiny model and record its training steps."""

import copy
import dataclasses
import functools

import torch

import everlearn
from everlearn.config import make_training_config
from everlearn.data.reading import read_task
from everlearn.data.sources import open_source
from everlearn.methods import Finetune, Needs, Regulariser
from everlearn.methods.quadratic_penalty import QuadraticPenalty
from everlearn.methods.registry import BUILT_IN_METHODS, make_method
from everlearn.progress import SILENT
from everlearn.training.old_tasks import collect_old_task_data
from everlearn.training.trainer import TaskTrainer
from everlearn.training.validation import Score

REGULARIZERS = [
    name for name, method_class in BUILT_IN_METHODS.items() if issubclass(method_class, Regulariser)
]
PENALTIES = [
    name
    for name, method_class in BUILT_IN_METHODS.items()
    if issubclass(method_class, QuadraticPenalty)
]
FAST_OPTIONS = {"epochs": 2, "batch_size": 16, "flip": True}


def list_methods_needing(*needs):
    return [name for name, method_class in BUILT_IN_METHODS.items() if method_class.needs in needs]


@functools.cache
def get_base_model(backbone="test_resnet", precision="float32"):
    """Return a cached model with only the pretrained task. Callers must not modify it."""
    # At 32 pixels a ResNet's attention map has one element, so its loss is constant.
    options = {"image_size": 64, "pretrained": False} if backbone == "alexnet" else {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return everlearn.create(
            backbone, device="cpu", precision=precision, **{"image_size": 48} | options
        )


def add_task(model, data_root, task, method, **options):
    """Add `task` to `model`, with the old-task options that `method` requires."""
    if make_method(method).needs is Needs.TO_WATCH:
        options.setdefault("unprotected", {"imagenet"} & model.tasks.keys())
    if make_method(method).on_trial and options.get("strength") != 0:
        # A linear probe reaches 100% on these colors, so validation would skip backbone training.
        options.setdefault("validation", 0)
    options.setdefault("samples", {name: data_root / name for name in model.tasks})
    return model.add(task, data_root / task, method=method, force=True, **FAST_OPTIONS | options)


def train_copy(model, data_root, task, method, **options):
    """Return a copy of `model` with `task` added."""
    model = copy.copy(model)
    add_task(model, data_root, task, method, **options)
    return model


@functools.cache
def get_trained_model(data_root, method, *tasks):
    """Return a cached model trained on `tasks` in order. Callers must not modify it."""
    if not tasks:
        return get_base_model()
    return train_copy(
        get_trained_model(data_root, method, *tasks[:-1]), data_root, tasks[-1], method
    )


def make_lesson(model, data_root, task="first", method=None, **options):
    """Return the `Lesson` as it is before the first training step of `task`."""
    config = make_training_config(**FAST_OPTIONS | options)
    preprocessing = model.manifest.preprocessing
    images = read_task(open_source(data_root / task), preprocessing, SILENT)
    old_tasks = collect_old_task_data(model.state, Finetune(), {}, [], SILENT)
    return TaskTrainer(model.state, task, images, config).make_lesson(
        method or Finetune(), old_tasks
    )


def make_score(accuracy, loss=1.0):
    """Return a stub validation score for 100 images."""
    score = Score(torch.zeros(100, 2), torch.arange(100) % 2)
    values = {"accuracy": accuracy, "balanced_accuracy": accuracy, "loss": loss}
    return type("FixedScore", (Score,), values)(score.logits, score.labels)


def make_recording_method(method):
    """Return a subclass instance of `method`, and the list to which it appends each step."""
    method, steps = make_method(method), []

    class RecordingMethod(type(method)):
        def prepare(self, lesson, state):
            super().prepare(lesson, state)
            self.lesson = lesson

        def losses(self, step):
            self.trainable = {
                name: weight for name, weight in self.lesson.weights.items() if weight.requires_grad
            }
            terms = super().losses(step)
            term_gradients = {name: self.compute_gradients(term) for name, term in terms.items()}
            steps.append({"term_gradients": term_gradients})
            return terms

        def compute_gradients(self, term):
            gradients = torch.autograd.grad(
                term, self.trainable, retain_graph=True, materialize_grads=True
            )
            return dict(gradients)

        def adjust_gradients(self):
            before = {name: weight.grad.clone() for name, weight in self.trainable.items()}
            super().adjust_gradients()
            if isinstance(self, QuadraticPenalty):
                penalty_gradients = {
                    name: weight.grad - before[name] for name, weight in self.trainable.items()
                }
                steps[-1]["term_gradients"]["penalty"] = penalty_gradients
            steps[-1]["gradients"] = before
            steps[-1]["weights"] = {name: weight.clone() for name, weight in self.trainable.items()}

    return RecordingMethod(**dataclasses.asdict(method)), steps


def find_changed_tensors(before, after):
    """Return the names of the tensors of module `before` that are not bit-identical in `after`."""
    current = after.state_dict()
    return {
        name
        for name, old_value in before.state_dict().items()
        if not torch.equal(old_value, current[name])
    }


def assert_close(actual, expected, tolerance=1e-4):
    """Assert that each tensor's error is at most `tolerance` times its largest expected value."""
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        max_error = tolerance * tensor.abs().max().item()
        assert (actual[name] - tensor).abs().max().item() <= max_error, name
