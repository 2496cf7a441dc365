"""Renaming, removing and calibrating a task: each maps a `ModelState` to the next."""

import re
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from everlearn.data.duplicates import group_duplicates, make_thumbnails
from everlearn.data.reading import limit_sample_size
from everlearn.data.sources import list_training_split
from everlearn.data.types import DataSource, SkippedFile
from everlearn.inference.calibration import fit_temperature
from everlearn.inference.class_statistics import STATISTICS_STATE_NAME
from everlearn.inference.discriminant import TaskStatistics
from everlearn.inference.evaluation import select_head
from everlearn.model_state import ModelState
from everlearn.network.multi_head import MultiHeadNetwork, compute_logits
from everlearn.progress import Progress
from everlearn.results import Calibrated
from everlearn.training.feature_cache import CachedFeatureExtractor
from everlearn.training.old_tasks import load_task_images

HEAD_TENSOR_NAME = re.compile(r"(\d+)(\..*)")


def rename_task(state: ModelState, name: str, new_name: str) -> ModelState:
    """Return `state` with the task `name` called `new_name`."""
    manifest = state.manifest
    old = manifest.tasks[manifest.get_head_index(name)]
    new = old.model_copy(update={"name": manifest.validate_new_name(new_name)})
    tasks = [new if task is old else task for task in manifest.tasks]
    remembered = {
        method: [new.name if each == old.name else each for each in names]
        for method, names in manifest.remembered.items()
    }
    return replace(state, manifest=manifest.create_revision(tasks, remembered))


def remove_task(state: ModelState, name: str) -> ModelState:
    """Return `state` without the task `name`. The other heads and the backbone are unchanged."""
    manifest, head_index = state.manifest, state.manifest.get_head_index(name)
    tasks, heads = list(manifest.tasks), list(state.network.heads)
    removed, _ = tasks.pop(head_index), heads.pop(head_index)
    remembered = {
        method: [each for each in names if each != removed.name]
        for method, names in manifest.remembered.items()
    }
    states = {key: _remove_head_tensors(value, head_index) for key, value in state.states.items()}
    if STATISTICS_STATE_NAME in states:
        states[STATISTICS_STATE_NAME] = state.statistics.remove_head(head_index).state_dict()
    network = MultiHeadNetwork(state.network.backbone, heads)
    return ModelState(manifest.create_revision(tasks, remembered), network, states)


def _remove_head_tensors(tensors: Mapping[str, Tensor], head_index: int) -> dict[str, Tensor]:
    """Drop the tensors of `head_index`, such as "2.weight" for 2, and renumber later heads'."""
    kept = {}
    for name, tensor in tensors.items():
        match = HEAD_TENSOR_NAME.fullmatch(name)
        if not match or int(match[1]) < head_index:
            kept[name] = tensor
        elif int(match[1]) > head_index:
            kept[f"{int(match[1]) - 1}{match[2]}"] = tensor
    return kept


@torch.no_grad()
def calibrate_task(
    state: ModelState, source: DataSource, name: str | None, progress: Progress
) -> tuple[ModelState, Calibrated]:
    """Return `state` with class statistics from `source` for the task `name`, and a summary."""
    train_index = limit_sample_size(list_training_split(source))
    head_index = select_head(state.manifest, name, source.name, train_index)
    task, network = state.manifest.tasks[head_index], state.network.eval()
    extractor = CachedFeatureExtractor(network, frozen_stage_count=0, max_bytes=0)
    skipped: list[SkippedFile] = []

    train = load_task_images(state, head_index, train_index, skipped, progress)
    descriptors, labels = (
        extractor.compute_descriptors(network, train, "Embedding").cpu(),
        train.images.labels,
    )
    embeddings = descriptors[:, : network.backbone.embedding_dim]
    thumbnails = make_thumbnails(train.images.iter_pixels(), len(train))
    groups = group_duplicates(thumbnails, labels, embeddings)
    statistics = state.statistics.add_images(head_index, embeddings, labels, groups)
    if not statistics.is_repeat_of(state.statistics):  # The same images must not count twice.
        added = TaskStatistics.from_images(descriptors, labels)
        if earlier := state.get_task_statistics(head_index):
            added = earlier.combine(added)
        state = state.with_statistics(statistics, {head_index: added.compress()})
    if val_index := source.list_split("val"):  # The head may have been fitted to the others.
        val = load_task_images(state, head_index, val_index, skipped, progress)
        descriptors = extractor.compute_descriptors(network, val, "Embedding")
        logits = compute_logits(network.heads[head_index], descriptors)
        task = task.model_copy(update={"temperature": fit_temperature(logits, val.labels)})

    missing = set(range(len(task.classes))) - statistics.get_class_indices(head_index)
    return replace(state, manifest=state.manifest.with_task(task)), Calibrated(
        task=task.name,
        images=len(train),
        classes_without_images=[task.classes[index] for index in sorted(missing)],
        temperature=task.temperature,
        skipped=skipped,
    )
