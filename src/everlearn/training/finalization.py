"""After training: the class statistics, the final head and its temperature, and the summary."""

import dataclasses
from itertools import islice

import torch
from torch import Tensor

from everlearn.inference.calibration import fit_temperature
from everlearn.inference.class_statistics import ClassStatistics
from everlearn.inference.discriminant import TaskStatistics
from everlearn.methods.base import Needs
from everlearn.model_state import ModelState
from everlearn.network.multi_head import MultiHeadNetwork, compute_logits
from everlearn.results import Added, Extension, LookAlike, OldTask
from everlearn.storage.manifest import Task
from everlearn.training.drift import get_logit_change_level, measure_drift
from everlearn.training.old_tasks import OldTaskData
from everlearn.training.trainer import TaskTrainer, TrainingResult
from everlearn.training.validation import Score

MIN_OVERLAP_FRACTION, MIN_OVERLAP_IMAGES = 0.05, 2
MIN_LOOK_ALIKE_FRACTION = 0.1
# What a task's earlier images count for in its temperature, as precision of the logarithm.
PRIOR_PRECISION, PRECISION_PER_IMAGE, MAX_PRECISION = 4, 0.025, 50


@torch.no_grad()
def finalize_task(
    trainer: TaskTrainer, old_tasks: OldTaskData, result: TrainingResult, replace: bool = False
) -> tuple[ModelState, Added]:
    """Return the model's state with the task added or extended, and the summary of that.

    With `replace`, the classes that were given images forget their earlier ones.
    """
    state, data, method = trainer.state, trainer.data, result.method
    manifest, network = state.manifest, result.network
    head_index = [*manifest.task_names, trainer.name].index(trainer.name)
    previous = manifest.tasks[head_index] if trainer.is_extension else None
    classes = list(dict.fromkeys([*(previous.classes if previous else []), *data.classes]))
    class_indices = {name: index for index, name in enumerate(classes)}
    labels = torch.tensor([class_indices[name] for name in data.classes])[trainer.labels]
    descriptors, embedding_dim = result.descriptors.cpu(), network.backbone.embedding_dim

    logit_changes = [0.0] * len(manifest.tasks)
    if result.changed_backbone and manifest.tasks:
        state, logit_changes = measure_drift(trainer, result)
    old_statistics, earlier = state.statistics, state.get_task_statistics(head_index)
    earlier_image_count = (previous and previous.images) or 0
    if replace and earlier:
        new_labels = torch.arange(len(classes)).index_fill(0, labels, -1)
        earlier_image_count -= int(earlier.counts[new_labels[earlier.labels] < 0].sum())
        old_statistics = old_statistics.relabel(head_index, new_labels)
        earlier = earlier.relabel(new_labels)

    def summarize_images(indices: Tensor) -> TaskStatistics:
        added = TaskStatistics.from_images(descriptors[indices], labels[indices])
        return earlier.combine(added) if earlier and len(earlier.labels) else added

    indices = trainer.fit_indices
    images = descriptors[indices, :embedding_dim], labels[indices], trainer.split.groups[indices]
    statistics = old_statistics.add_images(head_index, *images)
    overlapping_heads = _find_overlapping_heads(old_statistics, statistics, head_index, *images)
    task_statistics = summarize_images(indices).compress()
    if has_discriminant := bool(previous) or method.uses_discriminant:
        head = task_statistics.build_head(len(classes), embedding_dim)
        network = MultiHeadNetwork(network.backbone, network.heads[:-1]).with_head(head_index, head)

    validation, temperature, extension = result.validation, 1.0, None
    if previous:
        val = trainer.split.val
        logits = torch.zeros(0, len(classes))
        if len(val):
            head = summarize_images(trainer.split.train).build_head(len(classes), embedding_dim)
            logits = compute_logits(head, descriptors[val])
        validation = Score(logits, labels[val])
        temperature = _update_temperature(previous, validation)
        extension = _describe_extension(statistics, head_index, previous, classes, data.classes)
    elif len(validation) or method.uses_discriminant:
        score = validation if len(validation) else trainer.get_probe(method).cross_validation
        temperature = fit_temperature(score.logits, score.labels)
    # One class alone says nothing about how well the classes of a new task are separated.
    accuracy = validation.accuracy if validation.class_count > (0 if previous else 1) else None

    task = Task(
        name=trainer.name,
        classes=classes,
        intensity_ranges=trainer.data.intensity_ranges,
        normalisation=trainer.loader.normalisation,
        head="statistics" if has_discriminant else "trained",
        temperature=temperature,
        fingerprints=[*(previous.fingerprints if previous else []), data.fingerprint],
        method=method.name,
        options=dataclasses.asdict(method),
        recipe=result.config.model_dump() | {"rate": result.learning_rate},
        images=len(labels) + max(0, earlier_image_count),
        # An extension has no validation image of the task's other classes.
        validation_accuracy=None if previous else accuracy,
        validation_images=None if previous else len(validation),
    )
    remembered = dict(manifest.remembered)
    if method.needs in (Needs.IMAGES_ONCE, Needs.TO_WATCH):
        covered = [manifest.task_names[sample.head] for sample in old_tasks.samples]
        covered += [] if previous else [task.name]
        remembered[method.name] = remembered.get(method.name, []) + covered
    updated = ModelState(
        manifest.with_task(task).model_copy(update={"remembered": remembered}),
        network,
        {**state.states, method.name: result.method_state},
    ).with_statistics(statistics, {head_index: task_statistics})
    return updated, Added(
        task=task.name,
        method=method.name,
        classes=list(classes),
        images=len(labels),
        skipped=data.skipped,
        duplicates=trainer.duplicates,
        validation_images=len(validation),
        validation_accuracy=accuracy,
        changed_backbone=result.changed_backbone,
        options=task.options,
        rate=result.learning_rate,
        history=result.history,
        resembles=[manifest.task_names[index] for index in overlapping_heads],
        old_tasks=[
            OldTask(name, None, None)
            if name == task.name
            else OldTask(name, get_logit_change_level(x), x)
            for name, x in zip(manifest.task_names, logit_changes, strict=True)
        ],
        extension=extension,
    )


def _update_temperature(previous: Task, validation: Score) -> float:
    """Refit an extended task's temperature, with the earlier one as the prior."""
    if previous.head != "statistics":
        return fit_temperature(validation.logits, validation.labels)
    precision = min(MAX_PRECISION, PRIOR_PRECISION + PRECISION_PER_IMAGE * (previous.images or 0))
    return fit_temperature(
        validation.logits, validation.labels, previous.temperature, precision**-0.5
    )


def _find_overlapping_heads(
    old: ClassStatistics,
    new: ClassStatistics,
    head_index: int,
    embeddings: Tensor,
    labels: Tensor,
    groups: Tensor,
) -> list[int]:
    """Return the other heads whose images task inference confuses with this head's."""
    overlapping = set()
    for other in set(old.heads.tolist()) - {head_index}:
        (rows,) = (old.heads == other).nonzero().T
        is_misrouted = (predicted_rows := new.simulate_predictions(rows)) >= len(old.heads)
        if is_misrouted.count_nonzero() >= MIN_OVERLAP_FRACTION * predicted_rows.numel():
            overlapping.add(other)
    for fold, held_out in islice(old.iter_folds(head_index, embeddings, labels, groups), 1):
        predicted = fold.heads[fold.compute_similarity(embeddings[held_out]).argmax(dim=1)]
        min_count = max(MIN_OVERLAP_IMAGES, MIN_OVERLAP_FRACTION * len(held_out))
        overlapping |= set((predicted.bincount() >= min_count).nonzero()[:, 0].tolist())
    return sorted(overlapping - {head_index})


def _describe_extension(
    statistics: ClassStatistics,
    head_index: int,
    previous: Task,
    classes: list[str],
    added_classes: list[str],
) -> Extension:
    """Estimate what the old classes lose, on embeddings drawn from their stored statistics."""
    is_old = torch.arange(len(statistics.heads)) < len(statistics.heads) - len(added_classes)
    is_in_task = statistics.heads == head_index
    (rows,) = (is_in_task & is_old).nonzero().T
    known = set(previous.classes)
    new_classes = classes[len(known) :]
    known_classes = [name for name in added_classes if name in known]
    if not len(rows):  # Every class was replaced.
        return Extension(new_classes, known_classes, 0.0, [])
    before, after = (
        statistics.labels[statistics.simulate_predictions(rows, candidates)]
        for candidates in (is_in_task & is_old, is_in_task)
    )
    targets = statistics.labels[rows, None].expand_as(after)
    is_lost = (before == targets) & (after != targets)
    pairs, counts = torch.stack([targets[is_lost], after[is_lost]]).unique(
        dim=1, return_counts=True
    )
    fractions = counts / targets.flatten().bincount()[pairs[0]]
    look_alikes = [
        LookAlike(classes[old], classes[new], fraction)
        for old, new, fraction in zip(*pairs.tolist(), fractions.tolist(), strict=True)
        if fraction >= MIN_LOOK_ALIKE_FRACTION
    ]
    return Extension(
        new_classes=new_classes,
        known_classes=known_classes,
        estimated_drop=is_lost.float().mean().item(),
        look_alikes=sorted(look_alikes, key=lambda pair: -pair.fraction),
    )
