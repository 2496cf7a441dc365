"""The one training loop. Every method runs through it."""

import hashlib
import math
from collections.abc import Callable
from itertools import takewhile

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim.lr_scheduler import ReduceLROnPlateau

from everlearn.errors import TrainingError
from everlearn.methods.base import Lesson, Method, State, Step
from everlearn.methods.optimizers import make_default_optimizer
from everlearn.network.multi_head import Activations, MultiHeadNetwork
from everlearn.progress import Progress
from everlearn.training.checkpointing import CheckpointStore, History, TrainerState
from everlearn.training.optim import count_reduced_rate_epochs, make_scheduler
from everlearn.utils.distributed import (
    all_gather_rows,
    all_reduce_mean,
    broadcast_tensors,
    get_shard_slice,
)


def run_training_loop(
    lesson: Lesson,
    method: Method,
    state: State,
    *,
    checkpoints: CheckpointStore,
    compute_validation_loss: Callable[[], float],
    progress: Progress,
) -> History:
    """Train `lesson.network` in place, from the last checkpoint if there is one.

    Args:
        lesson: The networks, the data and the training configuration.
        method: The continual learning method.
        state: The method's state from earlier tasks.
        checkpoints: The store to resume from and to save to.
        compute_validation_loss: Returns the loss that the plateau schedule monitors.
        progress: Receives each step, and each epoch's metrics.

    Returns:
        The mean of each loss term and metric, for each epoch.

    Raises:
        TrainingError: A loss term or a weight is not finite.
    """
    network, config = lesson.network, lesson.config
    method.prepare(lesson, state)
    optimizer = method.make_optimizer(lesson, state) or make_default_optimizer(lesson, lesson.rate)
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for weight in weights:
        weight.requires_grad_(True)
    steps_per_epoch = lesson.task.count_steps_per_epoch(config.batch_size)
    scheduler = make_scheduler(config, optimizer, steps_per_epoch)
    peak_learning_rates = scheduler.get_last_lr()
    sampler = lesson.make_sampler(config.batch_size)
    reduced_rate_epochs = count_reduced_rate_epochs(config)
    trainer_state = TrainerState(
        network, method, optimizer, scheduler, sampler, config.epoch_count + reduced_rate_epochs
    )

    checkpoints = checkpoints if method.resumes else CheckpointStore()
    # Tuning trains several times with one store.
    checkpoint_name = hashlib.sha256(repr((method, lesson.rate)).encode()).hexdigest()[:8]
    if checkpoint := checkpoints.load(checkpoint_name, network.device):
        trainer_state.load_state_dict(checkpoint)
    del checkpoint  # It holds a copy of the weights.

    def end_epoch() -> None:
        trainer_state.end_epoch()
        broadcast_tensors(weights)
        _check_finite(trainer_state.history, weights)
        progress.epoch(epoch := len(trainer_state.history), dict(trainer_state.history[-1]))
        is_at_peak = scheduler.get_last_lr() == peak_learning_rates
        if isinstance(scheduler, ReduceLROnPlateau) and is_at_peak and epoch <= config.epoch_count:
            if epoch == config.epoch_count:
                scheduler.patience = -1  # Reduce the learning rate even without a plateau.
            scheduler.step(compute_validation_loss())
            if scheduler.get_last_lr() != peak_learning_rates:
                trainer_state.epoch_count = epoch + reduced_rate_epochs

    # One range over all epochs, so that progress has a single bar and time estimate.
    indices = range(trainer_state.step_count, trainer_state.epoch_count * steps_per_epoch)
    steps = takewhile(lambda _: len(trainer_state.history) < trainer_state.epoch_count, indices)
    with network.set_dropout(config.dropout):
        for _ in progress.track(steps, f"Training with {method.name}", len(indices)):
            _train_step(lesson, trainer_state, weights)
            if trainer_state.step_count % steps_per_epoch == 0:
                end_epoch()
            if checkpoints.is_due:
                checkpoints.save(checkpoint_name, trainer_state.state_dict())
    network.requires_grad_(False)
    return trainer_state.history


def _train_step(lesson: Lesson, trainer_state: TrainerState, weights: list[Tensor]) -> None:
    step = forward_step(lesson, trainer_state.method, *next(trainer_state.sampler))
    new_logits = step.student.logits[lesson.task.head][: len(step.labels)]
    terms = {"task": F.cross_entropy(new_logits, step.labels), **trainer_state.method.losses(step)}
    torch.stack(list(terms.values())).sum().backward()
    all_reduce_mean(weight.grad for weight in weights if weight.grad is not None)
    with torch.no_grad():
        trainer_state.method.adjust_gradients()
    torch.nn.utils.clip_grad_norm_(weights, lesson.config.clip)
    trainer_state.optimizer.step()
    trainer_state.optimizer.zero_grad()
    if not isinstance(trainer_state.scheduler, ReduceLROnPlateau):
        trainer_state.scheduler.step()
    trainer_state.step_count += 1
    for name, value in (terms | step.metrics).items():
        trainer_state.epoch_metrics[name].append(value.detach())


def forward_step(lesson: Lesson, method: Method, images: Tensor, labels: Tensor) -> Step:
    """Run the student and the teacher on one batch of images, or of cached features."""
    with torch.no_grad():
        if (extra := method.extra_images(images)) is not None:
            images = torch.cat([images, extra])
        start = lesson.teacher.backbone.count_shared_stages(lesson.frozen_stage_count)
        shard = images[get_shard_slice(len(images))]
        shared = lesson.teacher.backbone.forward_features(shard, lesson.input_stage, start)

    def forward_and_gather(network: MultiHeadNetwork) -> Activations:
        outputs = network.backbone.forward_pooled(
            shared, start, keep_patches=not lesson.input_stage
        )
        return network.classify(*(all_gather_rows(output, len(images)) for output in outputs))

    step = Step(labels, forward_and_gather(lesson.network))
    if method.uses_teacher:
        step.teacher = forward_and_gather(lesson.teacher)
    return step


def _check_finite(history: History, weights: list[Tensor]) -> None:
    non_finite = [
        f"the term {name!r}" for name, value in history[-1].items() if not math.isfinite(value)
    ]
    if not torch.nn.utils.get_total_norm(weights).isfinite():
        non_finite.append("a weight")
    if non_finite:
        raise TrainingError(
            f"Training diverged: {non_finite[0]} was not finite in epoch {len(history)}. "
            "The task was not added. Lower --rate (rate= in Python)."
        )
