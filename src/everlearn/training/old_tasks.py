"""The data with which a method protects the old tasks, and the check that it is sufficient."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from everlearn.config import DEFAULT_METHOD
from everlearn.data.dataset import ImageDataset
from everlearn.data.examples import describe_skipped
from everlearn.data.loader import Batches
from everlearn.data.reading import limit_sample_size, read_labeled_images
from everlearn.data.sources import Data, list_training_split, open_source
from everlearn.data.types import SkippedFile, SplitIndex
from everlearn.errors import DataError, SettingsError
from everlearn.methods.base import Method, Needs, State
from everlearn.model_state import ModelState
from everlearn.progress import Progress


@dataclass(frozen=True)
class OldTaskData:
    """What one method is given to protect the old tasks with."""

    protected_heads: list[int]
    state: State
    samples: list[Batches]
    """Old tasks' images, where the method needs them."""


def collect_old_task_data(
    state: ModelState,
    method: Method,
    samples: Mapping[str, Data | ImageDataset],
    unprotected: Collection[str],
    progress: Progress,
) -> OldTaskData:
    """Return `method`'s state, and those of `samples` that it needs.

    Raises:
        SettingsError: If `method` can't protect a task that is not in `unprotected`.
        DataError: If a sample has no readable image.
    """
    manifest, names = state.manifest, state.manifest.task_names
    by_head = {manifest.get_head_index(name): sample for name, sample in samples.items()}
    protected = sorted(set(range(len(names))) - set(map(manifest.get_head_index, unprotected)))
    covered = manifest.remembered.get(method.name, [])
    uncovered = [index for index in protected if names[index] not in covered]
    required = {Needs.NOTHING: [], Needs.IMAGES_ALWAYS: protected}.get(method.needs, uncovered)
    for index in required:
        if method.needs is Needs.TO_WATCH or index not in by_head:
            raise SettingsError(_describe_missing_data(method, names[index]))

    loaders = []
    for index, sample in sorted(by_head.items()):
        if isinstance(sample, ImageDataset):
            loaders += [_make_loader(state, index, sample, progress)] if index in required else []
        elif index in required:
            skipped: list[SkippedFile] = []
            split_index = limit_sample_size(list_training_split(open_source(sample)))
            loaders.append(load_task_images(state, index, split_index, skipped, progress))
            if skipped:
                progress.note(f"In the sample of {names[index]!r}:{describe_skipped(skipped)}")
        else:
            progress.note(f"{method.name} does not use the sample of {names[index]!r}.")
    tensors = state.states.get(method.name, {})
    return OldTaskData(
        protected, {n: t.to(state.network.device) for n, t in tensors.items()}, loaders
    )


def load_task_images(
    state: ModelState,
    head_index: int,
    split_index: SplitIndex,
    skipped: list[SkippedFile],
    progress: Progress,
) -> Batches:
    """Decode `split_index` as the task `head_index` sees it, adding failures to `skipped`.

    Raises:
        DataError: If no image is readable, or a label is not a class of the task.
    """
    task, preprocessing = state.manifest.tasks[head_index], state.manifest.preprocessing
    ranges = task.intensity_ranges
    images = read_labeled_images(
        split_index, task.classes, preprocessing, skipped, progress, ranges, task.aliases
    )
    if not images:
        raise DataError(
            f"The data for {task.name!r} has no readable image.{describe_skipped(skipped)}"
        )
    return _make_loader(state, head_index, images, progress)


def _make_loader(
    state: ModelState, head_index: int, images: ImageDataset, progress: Progress
) -> Batches:
    task, size = state.manifest.tasks[head_index], state.manifest.preprocessing.image_size
    # None means that the task never trained on images, so no check showed that flips are safe.
    flip, device = bool(task.recipe.get("flip", True)), state.network.device
    return Batches(head_index, images, size, task.normalisation, device, progress, flip)


def _describe_missing_data(method: Method, task: str) -> str:
    if method.needs is Needs.TO_WATCH:
        cause = "it must have been running while that task was learned. Choose another method"
    else:
        cause = (
            f"it needs some of that task's training images. Give them with --sample {task}=DATA "
            f"(samples= in Python), choose a method that needs none, such as {DEFAULT_METHOD}"
        )
    return (
        f"{method.name} can't protect the task {task!r}: {cause}, "
        f"or accept the risk with --unprotected {task} (unprotected= in Python)."
    )
