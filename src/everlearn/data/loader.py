"""A task's images as normalized batches on the device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from everlearn.config import INFERENCE_BATCH_SIZE, TrainingConfig
from everlearn.data.dataset import ImageDataset
from everlearn.data.preprocessing import Normalization
from everlearn.data.transforms import (
    DRAWS_PER_IMAGE,
    crop_centers,
    crop_randomly,
    normalize_batch,
    to_device,
    warp_randomly,
)
from everlearn.progress import SILENT, Progress
from everlearn.utils.distributed import all_gather_rows, get_shard_slice

type Batch = tuple[Tensor, Tensor]
"""Images and their labels."""


@dataclass(frozen=True)
class Batches:
    """A task's images, with everything needed to batch them for the network."""

    head: int
    """The index of the head that classifies these images."""
    images: ImageDataset
    size: int
    normalisation: Normalization
    device: torch.device
    progress: Progress = SILENT
    flip: bool = False
    """Whether training may flip these images."""

    def __len__(self) -> int:
        return len(self.images)

    @property
    def labels(self) -> Tensor:
        """Every image's class index, on the device."""
        return self.images.labels.to(self.device)

    def plain(
        self, description: str = "Measuring", batch_size: int = INFERENCE_BATCH_SIZE
    ) -> Iterator[Batch]:
        """Yield every image once, in order and without augmentation, as `predict` sees it."""
        starts = range(0, len(self), batch_size)
        for start in self.progress.track(starts, description, len(starts)):
            yield replace(self, images=self.images[start : start + batch_size]).load()

    def load(self) -> Batch:
        """Return all the images as one batch, without augmentation."""
        crops = crop_centers(self.images.iter_pixels(), self.size)
        return self._to_device(crops, self.images.labels)

    def make_sampler(self, config: TrainingConfig, batch_size: int) -> AugmentedSampler:
        """Return an infinite, resumable iterator of shuffled and augmented batches."""
        return AugmentedSampler(self, config, batch_size)

    def count_steps_per_epoch(self, batch_size: int) -> int:
        """Return the number of batches in one pass over the images."""
        return math.ceil(len(self) / batch_size)

    def _to_device(self, crops: Tensor, labels: Tensor) -> Batch:
        return normalize_batch(crops, self.normalisation, self.device), to_device(
            labels, self.device
        )


class AugmentedSampler(Iterator[Batch]):
    """Yields shuffled and augmented batches, epoch after epoch.

    Args:
        task: The images to sample.
        config: Sets the seed and the augmentation.
        batch_size: The maximum size. Batches are of near-equal size, to avoid a tiny last one.
    """

    def __init__(self, task: Batches, config: TrainingConfig, batch_size: int) -> None:
        self.task, self.min_crop, self.batch_size = task, config.min_crop, batch_size
        self.generator = torch.Generator().manual_seed(config.seed + task.head)
        self.remaining_indices = torch.empty(0, dtype=torch.long)

    def __next__(self) -> Batch:
        task, remaining = self.task, self.remaining_indices
        if not len(remaining):
            remaining = torch.randperm(len(task), generator=self.generator)
        # As in `tensor_split`, the first batches of an epoch take one extra image each.
        size, larger_count = divmod(len(task), task.count_steps_per_epoch(self.batch_size))
        size += len(task) - len(remaining) < larger_count * (size + 1)
        self.remaining_indices = remaining[size:]
        return self.load_batch(remaining[:size])

    def load_batch(self, indices: Tensor) -> Batch:
        """Return the augmented images at `indices`, and their labels."""
        task, size, images = self.task, len(indices), self.task.images.select(indices)
        shard = get_shard_slice(size)
        draws = torch.rand(DRAWS_PER_IMAGE, size, generator=self.generator)[:, shard]
        pixels = list(images[shard].iter_pixels())
        if self.min_crop is None:
            crops = warp_randomly(to_device(torch.stack(pixels), task.device), draws, task.flip)
        else:
            crops = crop_randomly(pixels, draws, task.size, self.min_crop, task.flip, task.device)
        return task._to_device(all_gather_rows(crops, size), images.labels)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the generator's state and the indices that remain in this epoch."""
        return {"generator": self.generator.get_state(), "indices": self.remaining_indices}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Continue from the result of `state_dict`."""
        self.generator.set_state(state["generator"])
        self.remaining_indices = state["indices"]
