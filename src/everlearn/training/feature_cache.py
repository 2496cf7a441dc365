"""The frozen stages' output, computed once for each image and reused for embedding and training."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from everlearn.config import INFERENCE_BATCH_SIZE, TrainingConfig
from everlearn.data.dataset import ImageCache
from everlearn.data.loader import AugmentedSampler, Batch, Batches
from everlearn.data.transforms import to_device
from everlearn.network.multi_head import MultiHeadNetwork
from everlearn.network.subsampling import draw_noise, select_positions
from everlearn.utils.distributed import all_gather_rows, get_shard_slice, get_world_size

ACCELERATOR_RESERVE_FRACTION = 0.5


class CachedFeatureExtractor:
    """Caches the output of `network`'s first `frozen_stage_count` stages, which never train.

    The cache takes up to `max_bytes` of memory, or fills an accelerator's memory to half, and then
    spills to a bounded temporary file. What doesn't fit there either is computed again. Setting
    `is_enabled` to False stops new entries.
    """

    def __init__(self, network: MultiHeadNetwork, frozen_stage_count: int, max_bytes: int) -> None:
        self.backbone = network.backbone
        self.stage_count = self.backbone.count_shared_stages(frozen_stage_count)
        self.readers: dict[Hashable, dict[int, Callable[[], Tensor]]] = {}
        self.free_bytes, self.memory_format = max_bytes, torch.contiguous_format
        # With no frozen stage, the image cache holds the same data in less space.
        self.is_enabled = self.stage_count > 0

    @cached_property
    def disk_cache(self) -> ImageCache:
        """The temporary file for features that exceed the memory budget."""
        return ImageCache()

    @torch.no_grad()
    def compute_descriptors(
        self, network: MultiHeadNetwork, task: Batches, description: str
    ) -> Tensor:
        """Return `network`'s descriptors of all of `task`'s images, on every rank."""
        # One allocation, since small ones between each batch's large ones would fragment the heap.
        descriptors = torch.empty(len(task), network.backbone.descriptor_dim, device=task.device)
        batch_size = INFERENCE_BATCH_SIZE * get_world_size()
        batches = torch.arange(len(task)).split(batch_size) if len(task) else ()
        with network.set_dropout(False):
            for indices in task.progress.track(batches, description, len(batches)):
                features = self.get_features(task, indices[get_shard_slice(len(indices))])
                shard = network.compute_descriptors(features, self.stage_count)
                descriptors[indices] = all_gather_rows(shard, len(indices))
        return descriptors

    @torch.no_grad()
    def get_features(self, task: Batches, indices: Tensor) -> Tensor:
        """Return the frozen stages' output for the unaugmented images of `task` at `indices`."""
        readers = self.readers.setdefault((task.images, task.normalisation), {})
        computed = {}
        if missing := [index for index in indices.tolist() if index not in readers]:
            subset = replace(task, images=task.images.select(torch.tensor(missing)))
            features = self.backbone.forward_features(subset.load()[0], stop=self.stage_count)
            if features.is_contiguous(memory_format=torch.channels_last):
                self.memory_format = torch.channels_last
            if features.is_cuda:  # Measured for each batch, since several caches share the device.
                free_bytes, total_bytes = torch.cuda.mem_get_info(features.device)
                self.free_bytes = free_bytes - int(ACCELERATOR_RESERVE_FRACTION * total_bytes)
            computed = dict(zip(missing, features, strict=True))
            readers |= {i: reader for i, row in computed.items() if (reader := self._store(row))}
            if len(missing) == len(indices):
                return features
        rows = [computed[i] if i in computed else readers[i]() for i in indices.tolist()]
        stacked = torch.stack([to_device(row, task.device) for row in rows])
        return stacked.contiguous(memory_format=self.memory_format)

    def _store(self, features: Tensor) -> Callable[[], Tensor] | None:
        if not self.is_enabled:
            return None
        if features.nbytes > self.free_bytes:
            return self.disk_cache.store_image(features)
        self.free_bytes -= features.nbytes
        return lambda: features


class FeatureSampler(AugmentedSampler):
    """Yields shuffled batches of cached features, epoch after epoch.

    A random subset of each image's positions is the only augmentation.

    Args:
        extractor: The cache, which is keyed by `source`.
        source: All of the task's images.
        indices: Those of `source` to train on.
        config: Sets the seed.
        token_fraction: The fraction of a ViT's patch tokens to keep.
        batch_size: The number of images in a batch.
    """

    def __init__(
        self,
        extractor: CachedFeatureExtractor,
        source: Batches,
        indices: Tensor,
        config: TrainingConfig,
        token_fraction: float,
        batch_size: int,
    ) -> None:
        task = replace(source, images=source.images.select(indices))
        super().__init__(task, config, batch_size)
        self.extractor, self.source, self.indices = extractor, source, indices
        self.token_fraction = token_fraction

    def load_batch(self, indices: Tensor) -> Batch:
        """Return sampled features of the images at `indices`, and their labels."""
        shard = get_shard_slice(len(indices))
        features = self.extractor.get_features(self.source, self.indices[indices[shard]])
        noise = draw_noise(features, len(indices), self.generator)[shard]
        sampled = select_positions(self.extractor.backbone, features, noise, self.token_fraction)
        labels = to_device(self.task.images.labels[indices], self.task.device)
        return all_gather_rows(sampled, len(indices)), labels
