"""Removing, renaming and merging a task's classes: each maps a `ModelState` to the next."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import nn

from everlearn.data.spelling import find_other_spelling
from everlearn.data.types import normalize_name
from everlearn.errors import SettingsError
from everlearn.model_state import ModelState
from everlearn.results import format_names
from everlearn.storage.manifest import Task
from everlearn.training.add_task import get_task_with_statistics


def remove_classes(state: ModelState, task_name: str, names: Sequence[str]) -> ModelState:
    """Return `state` without the classes `names`. The other classes' logits are unchanged."""
    head_index = state.manifest.get_head_index(task_name)
    task = state.manifest.tasks[head_index]
    removed = _find_classes(task, names)
    new_names = [None if index in removed else name for index, name in enumerate(task.classes)]
    change = f"removed {format_names(task.classes[index] for index in removed)} from {task.name}"
    updated = _relabel(state, head_index, new_names, change)

    kept = [index for index, name in enumerate(new_names) if name is not None]
    rows = {name: row[kept] for name, row in state.network.heads[head_index].state_dict().items()}
    head = nn.utils.skip_init(nn.Linear, rows["weight"].shape[1], len(kept))
    head.load_state_dict(rows)
    return replace(updated, network=state.network.with_head(head_index, head))


def rename_class(state: ModelState, task_name: str, name: str, new_name: str) -> ModelState:
    """Return `state` with the class `name` called `new_name`."""
    head_index = state.manifest.get_head_index(task_name)
    task = state.manifest.tasks[head_index]
    (renamed,) = _find_classes(task, [name])
    if (new_name := _validate_class_name(new_name)) in task.classes or any(
        alias == new_name for index, alias in enumerate(task.aliases) if index != renamed
    ):
        raise SettingsError(
            f"{task.name!r} already has a class {new_name!r}. To make them one class, use "
            "`everlearn classes merge` (merge_classes in Python)."
        )
    _check_spelling(task, new_name, [renamed])
    classes = [new_name if index == renamed else each for index, each in enumerate(task.classes)]
    manifest = state.manifest.with_task(task.model_copy(update={"classes": classes}))
    change = f"renamed {task.classes[renamed]} to {new_name} in {task.name}"
    return replace(state, manifest=manifest.describe_revision(change))


def merge_classes(
    state: ModelState, task_name: str, names: Sequence[str], into: str, force: bool
) -> ModelState:
    """Return `state` with `names`, and `into` if it exists, as one class called `into`."""
    head_index, into = state.manifest.get_head_index(task_name), _validate_class_name(into)
    task = get_task_with_statistics(state, task_name, "merged", force)
    merged = _find_classes(task, [*names, *([into] if into in task.classes else [])])
    if len(merged) < 2:
        raise SettingsError(
            f"Merging needs two classes or more, got {len(merged)}. To give one another name, use "
            "`everlearn classes rename` (rename_class in Python)."
        )
    _check_spelling(task, into, merged)
    new_names = [into if index in merged else name for index, name in enumerate(task.classes)]
    change = f"merged {format_names(task.classes[i] for i in merged)} into {into} in {task.name}"
    updated = _relabel(state, head_index, new_names, change, rebuilds_head=True)

    statistics = updated.get_task_statistics(head_index)
    assert statistics is not None
    statistics = statistics.pool_class(merged[0]).compress()
    head = statistics.build_head(len(set(new_names)), state.network.backbone.embedding_dim)
    updated = updated.with_statistics(updated.statistics, {head_index: statistics})
    return replace(updated, network=state.network.with_head(head_index, head))


def _validate_class_name(name: str) -> str:
    if not name.strip():
        raise SettingsError(f"A class needs a name that is not blank, got {name!r}.")
    return normalize_name(name)


def _check_spelling(task: Task, new_name: str, replaced: Sequence[int]) -> None:
    others = [name for index, name in enumerate(task.classes) if index not in replaced]
    if similar := find_other_spelling(others, new_name):
        raise SettingsError(
            f"{new_name!r} differs only in spelling from the class {similar!r}. Merge the two, or "
            "choose a distinct name."
        )


def _find_classes(task: Task, names: Iterable[str]) -> list[int]:
    """Return the sorted indices of the classes with these `names` or aliases."""
    indices = {name: i for each in (task.aliases, task.classes) for i, name in enumerate(each)}
    if not (names := list(map(normalize_name, names))):
        raise SettingsError("Name at least one class.")
    if unknown := [name for name in names if name not in indices]:
        raise SettingsError(
            f"{task.name!r} has no class {unknown[0]!r}. It has {format_names(task.classes)}."
        )
    return sorted({indices[name] for name in names})


def _relabel(
    state: ModelState,
    head_index: int,
    new_names: Sequence[str | None],
    change: str,
    rebuilds_head: bool = False,
) -> ModelState:
    """Give each class its name in `new_names`, or drop it for None. The network is left as is."""
    task = state.manifest.tasks[head_index]
    classes = [name for name in dict.fromkeys(new_names) if name is not None]
    if len(classes) < 2:
        raise SettingsError(
            f"A task needs two classes or more, and this would leave {task.name!r} with "
            f"{len(classes)}. To remove the task, use `everlearn remove` (remove in Python)."
        )
    indices = {name: index for index, name in enumerate(classes)}
    new_labels = torch.tensor([-1 if name is None else indices[name] for name in new_names])
    labels, counts = state.statistics.labels, state.statistics.counts
    is_in_task = state.statistics.heads == head_index
    removed_count = int(counts[is_in_task][new_labels[labels[is_in_task]] < 0].sum())
    aliases = dict(zip(new_names, task.aliases, strict=False))
    update: dict[str, object] = {
        "classes": classes,
        "aliases": [aliases[name] for name in classes] if aliases else [],
        "images": task.images and max(0, task.images - removed_count),
        "validation_accuracy": None,
        "validation_images": None,
    }
    if rebuilds_head and task.head != "statistics":
        update |= {"head": "statistics", "temperature": 1.0}
    manifest = state.manifest.with_task(task.model_copy(update=update)).describe_revision(change)
    stored = state.task_statistics.get(head_index)
    return replace(state, manifest=manifest).with_statistics(
        state.statistics.relabel(head_index, new_labels),
        {head_index: stored.relabel(new_labels)} if stored else {},
    )
