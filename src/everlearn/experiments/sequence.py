"""The images of a comparison, decoded once for all methods and seeds."""

import base64
import io
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from PIL import Image

from everlearn.config import TrainingConfig
from everlearn.data.dataset import ImageDataset, TaskData, compute_fingerprint
from everlearn.data.preprocessing import Preprocessing
from everlearn.data.reading import limit_sample_size, read_labeled_images, read_task
from everlearn.data.transforms import crop_centers, normalize_batch
from everlearn.data.types import DataSource, SkippedFile, SplitIndex
from everlearn.errors import DataError, SettingsError
from everlearn.experiments.records import AttentionSample, Grid, TaskRecord
from everlearn.losses import attention_map
from everlearn.network.multi_head import MultiHeadNetwork
from everlearn.progress import Progress
from everlearn.storage.manifest import Manifest

TEST_FRACTION = 0.2
ATTENTION_IMAGE_COUNT = 6


@dataclass(frozen=True)
class BenchmarkTask:
    """One task's decoded training, validation and test images."""

    name: str
    description: str
    images: TaskData
    test: ImageDataset

    def get_validation_images(self, config: TrainingConfig) -> ImageDataset:
        """Return the validation split, or the training images that `config` holds out."""
        return self.images.val or self.images.train.split_holdout(config.validation, config.seed)[1]

    def to_record(self, eval_images: ImageDataset) -> TaskRecord:
        """Return the stored description of this task, scored on `eval_images`."""
        parts = [part for part in (self.images.train, self.images.val, self.test) if part]
        return TaskRecord(
            name=self.name,
            description=self.description,
            classes=len(self.images.classes),
            training_images=len(self.images.train) + len(self.images.val or ()),
            scored_images=len(eval_images),
            fingerprint=compute_fingerprint(self.images.classes, parts),
        )


def read_sequence(
    sources: Sequence[DataSource], manifest: Manifest, progress: Progress
) -> list[BenchmarkTask]:
    """Decode each source, holding out test images if it has no test split."""
    names = [*manifest.task_names, *(source.name for source in sources)]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise SettingsError(
            f"Task names must be unique, got {duplicates[0]!r} twice. Rename one directory."
        )
    return [_read_benchmark_task(source, manifest.preprocessing, progress) for source in sources]


def _read_benchmark_task(
    source: DataSource, preprocessing: Preprocessing, progress: Progress
) -> BenchmarkTask:
    images = read_task(source, preprocessing, progress)
    if split_index := source.list_split("test"):
        ranges = images.intensity_ranges
        test = read_labeled_images(
            split_index, images.classes, preprocessing, images.skipped, progress, ranges
        )
    else:
        # One split for all seeds, so that their variance comes from training alone.
        train, test = images.train.split_holdout(TEST_FRACTION, seed=0)
        images = replace(images, train=train)
        progress.note(f"{source.name} has no test split, so {len(test)} images are held out.")
    if not test:
        raise DataError(
            f"Task {source.name!r} has no test images. Add test/, or at least 5 images per class."
        )
    return BenchmarkTask(source.name, source.description, images, test)


def read_pretrained(
    source: DataSource, manifest: Manifest, score_on: str, progress: Progress
) -> BenchmarkTask:
    """Decode the pretrained task's evaluation images, and a sample of any training images."""
    if not manifest.tasks:
        raise SettingsError(
            "ImageNet images were given, but the model has no pretrained task. Choose a backbone "
            "with an ImageNet head, such as resnet18.tv_in1k, and keep its task."
        )
    task = manifest.tasks[0]
    skipped: list[SkippedFile] = []

    def read_split(split_index: SplitIndex) -> ImageDataset:
        preprocessing, ranges = manifest.preprocessing, task.intensity_ranges
        return read_labeled_images(
            split_index, task.classes, preprocessing, skipped, progress, ranges, task.aliases
        )

    empty_index = SplitIndex([], [])
    train = source.list_split("train") or empty_index
    held_out = (source.list_split("test") if score_on == "test" else None) or source.list_split(
        "val"
    )
    if held_out:
        sample, eval_images = read_split(limit_sample_size(train)), read_split(held_out)
    elif score_on == "test":  # A single split cannot be both the sample and the test set.
        sample, eval_images = read_split(empty_index), read_split(train)
    else:  # Biased toward methods that use the sample, but test images stay unused.
        sample = eval_images = read_split(limit_sample_size(train))
        progress.note(f"{source.name} has no val split, so its sample is scored.")
    if not eval_images:
        raise DataError(f"{source.name!r} has no images to score.")
    images = TaskData(task.classes, sample, None, skipped)
    return BenchmarkTask(task.name, source.description, images, eval_images)


class AttentionSampler:
    """Selects a few test images and computes attention maps on them."""

    def __init__(self, tasks: Sequence[BenchmarkTask], preprocessing: Preprocessing) -> None:
        # Round-robin over the tasks, at evenly spaced indices so that the classes vary.
        sampled_tasks = itertools.islice(itertools.cycle(tasks), ATTENTION_IMAGE_COUNT)
        self.selected = [
            (task, slot_index * len(task.test) // ATTENTION_IMAGE_COUNT)
            for slot_index, task in enumerate(sampled_tasks)
        ]
        pixels = [task.test.readers[index]() for task, index in self.selected]
        self.crops = crop_centers(pixels, preprocessing.image_size)
        self.normalization = preprocessing.normalisation

    def compute_attention(self, network: MultiHeadNetwork) -> list[Grid]:
        """Return the attention map of `network` for each selected image."""
        backbone = network.backbone
        grid = backbone.to_feature_grid(
            backbone.forward_features(
                normalize_batch(self.crops, self.normalization, network.device)
            )
        )
        return (
            attention_map(grid).view(-1, *grid.shape[2:]).cpu().double().round(decimals=3).tolist()
        )

    def build_samples(self, network: MultiHeadNetwork) -> list[AttentionSample]:
        """Return the selected images as records, with the attention maps of `network`."""
        samples = []
        for (task, index), crop, grid in zip(
            self.selected, self.crops, self.compute_attention(network), strict=True
        ):
            jpeg = io.BytesIO()
            Image.fromarray(crop.numpy()).save(jpeg, "JPEG", quality=90)
            label = task.images.classes[task.test.labels[index]]
            encoded = base64.b64encode(jpeg.getvalue()).decode()
            samples.append(
                AttentionSample(task=task.name, label=label, jpeg=encoded, attention=grid)
            )
        return samples
