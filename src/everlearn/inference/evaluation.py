"""Scoring a task on labeled images."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from statistics import fmean, harmonic_mean

import torch
from torch import Tensor

from everlearn.data.duplicates import THUMBNAIL_SIZE, group_duplicates, list_groups
from everlearn.data.examples import decode_examples, describe_skipped
from everlearn.data.preprocessing import IntensityRanges
from everlearn.data.reading import get_class_indices
from everlearn.data.sources import list_evaluation_split
from everlearn.data.spelling import check_spellings
from everlearn.data.types import DataSource, Example, SkippedFile, SplitIndex
from everlearn.errors import DataError, SettingsError
from everlearn.inference.base_predictor import compute_ood_score
from everlearn.inference.calibration import compute_calibration_error
from everlearn.inference.detection import score_detection
from everlearn.inference.predictor import Embeddings, Predictor
from everlearn.progress import Progress
from everlearn.results import ClassScore, Evaluation, WrongImage, compute_interval
from everlearn.storage.manifest import Manifest

MIN_COMPARED_IMAGES = 20_000

type LabeledBatch = tuple[Embeddings, Tensor, Sequence[str]]
"""The embeddings of some images, with their labels and their paths."""


def evaluate_source(
    predictor: Predictor,
    source: DataSource,
    task_name: str | None,
    progress: Progress,
    ood_threshold: float | None = None,
) -> Evaluation:
    """Evaluate a task on `source`, as `Model.evaluate` documents.

    Classes that the task lacks are accepted only with an `ood_threshold`.
    """
    split_index = list_evaluation_split(source)
    head_index = select_head(predictor.manifest, task_name, source.name, split_index)
    result = _evaluate_split(
        predictor, head_index, split_index, source.name, progress, ood_threshold
    )
    ranges = predictor.manifest.tasks[head_index].intensity_ranges
    duplicates = _find_training_copies(
        source, split_index.examples, predictor.manifest, ranges, progress
    )
    return replace(result, duplicates=duplicates)


def evaluate_baseline(
    baseline: Predictor, source: DataSource, task_name: str, progress: Progress
) -> Evaluation:
    """Evaluate `baseline` on the classes of `source` that it has, by `task_name` if it has that."""
    manifest, split_index = baseline.manifest, list_evaluation_split(source)
    name = task_name if task_name in manifest.task_names else None
    try:
        head_index = select_head(manifest, name, source.name, split_index)
    except SettingsError:
        raise SettingsError(
            f"The baseline has no task that matches {task_name!r}. {manifest.describe_tasks()}"
        ) from None
    task = manifest.tasks[head_index]
    known = task.accepted_labels
    if not (examples := [each for each in split_index.examples if each.label in known]):
        raise DataError(f"The baseline's task {task.name!r} has no class of {source.name!r}.")
    return _evaluate_split(baseline, head_index, SplitIndex(examples, []), source.name, progress)


def _evaluate_split(
    predictor: Predictor,
    head_index: int,
    split_index: SplitIndex,
    source_name: str,
    progress: Progress,
    ood_threshold: float | None = None,
) -> Evaluation:
    task, skipped = predictor.manifest.tasks[head_index], list(split_index.skipped)
    labels = {example.label for example in split_index.examples}
    unknown = labels - task.accepted_labels
    if (
        ood_threshold is None
        or unknown == labels
        or head_index not in predictor.heads_with_statistics
    ):
        unknown = set()
    for label in unknown:
        check_spellings(task.classes, [str(label)], "or else give it a distinct name")
    known_index = SplitIndex(
        [each for each in split_index.examples if each.label not in unknown], []
    )
    class_indices = get_class_indices(known_index, task.classes, task.aliases)
    heads = [head_index, *predictor.get_competing_heads(head_index)]
    scores: dict[bool, list[float]] = {False: [], True: []}  # By whether the class is known.

    def iter_batches() -> Iterator[LabeledBatch]:
        has_known_image = False
        for examples, images in predictor.iter_batches(split_index.examples, skipped, progress):
            embeddings = predictor.run_on_crops(predictor.embed_crops, images, heads)
            targets = torch.tensor([class_indices.get(example.label, -1) for example in examples])
            has_known_image |= bool((targets >= 0).any())
            if unknown:
                # As `predict` scores a named task: by that task's classes alone.
                distances = predictor.infer_task({head_index: embeddings[head_index]})[1]
                confidence = predictor.compute_probabilities(head_index, embeddings).amax(dim=1)
                batch_scores = compute_ood_score(distances, confidence)
                for is_known, values in scores.items():
                    values += batch_scores[(targets >= 0) == is_known].tolist()
            yield embeddings, targets, [example.location for example in examples]
        if not has_known_image:
            raise DataError(f"{source_name!r} has no readable image.{describe_skipped(skipped)}")

    result = compute_evaluation(predictor, head_index, iter_batches(), skipped)
    if scores[False] and ood_threshold is not None:
        arguments = torch.tensor(scores[True]), torch.tensor(scores[False]), ood_threshold
        result = replace(result, unknown=score_detection(sorted(map(str, unknown)), *arguments))
    return result


def compute_evaluation(
    predictor: Predictor,
    head_index: int,
    batches: Iterable[LabeledBatch],
    skipped: list[SkippedFile],
) -> Evaluation:
    """Score `batches` for a head and its competitors, except for images with a negative label."""
    task, rows = predictor.manifest.tasks[head_index], []
    is_inferable = bool(predictor.get_competing_heads(head_index))
    pairs: list[tuple[int, int]] = []
    paths: list[str] = []
    for embeddings, labels, batch_paths in batches:
        confidence, predictions = predictor.compute_probabilities(head_index, embeddings).max(dim=1)
        is_routed = torch.ones_like(labels)
        if is_inferable:
            is_routed = predictor.infer_task(embeddings)[0] == head_index
        is_known = labels >= 0
        paths.extend(compress(batch_paths, is_known.tolist()))
        rows += torch.stack([confidence, predictions == labels, is_routed], 1)[is_known].tolist()
        pairs.extend(zip(labels[is_known].tolist(), predictions[is_known].tolist(), strict=True))
    confidence, is_correct, is_routed = torch.tensor(rows).T
    classes, accuracy = _score_classes(Counter(pairs), task.classes), compute_fraction(is_correct)
    balanced_accuracy = fmean(score.recall for score in classes)
    # The count at which one proportion varies as the mean of the recalls does, if those are equal.
    effective_count = len(classes) * harmonic_mean([score.images for score in classes])
    wrong_images = [
        WrongImage(path, task.classes[label], task.classes[prediction], row[0])
        for path, (label, prediction), row in zip(paths, pairs, rows, strict=True)
        if label != prediction
    ]
    return Evaluation(
        task=task.name,
        images=len(rows),
        accuracy=accuracy,
        skipped=skipped,
        accuracy_without_task=compute_fraction(is_correct * is_routed) if is_inferable else None,
        sent_to_own_task=compute_fraction(is_routed) if is_inferable else None,
        calibration_error=compute_calibration_error(confidence, is_correct),
        classes=classes,
        version=predictor.manifest.version,
        accuracy_interval=compute_interval(accuracy, len(rows)),
        balanced_accuracy=balanced_accuracy,
        balanced_accuracy_interval=compute_interval(balanced_accuracy, effective_count),
        wrong_images=sorted(wrong_images, key=lambda image: -image.probability),
    )


def compute_fraction(mask: Tensor) -> float:
    """Return the fraction of `mask` that is nonzero, without float32's rounding."""
    return int(mask.count_nonzero()) / len(mask)


def select_head(
    manifest: Manifest, task: str | None, source_name: str, split_index: SplitIndex
) -> int:
    """Return the head of `task`, or else of `source_name`, or of the only task with these labels.

    Where no task has all of the labels, it is the only task with some of them.

    Raises:
        SettingsError: If `task` is unknown, or is None and no single task matches.
    """
    if task is not None:
        return manifest.get_head_index(task)
    if source_name in manifest.task_names:
        return manifest.task_names.index(source_name)
    labels = {example.label for example in split_index.examples}
    shared = [labels & each.accepted_labels for each in manifest.tasks]
    matches = [index for index, each in enumerate(shared) if each == labels or len(shared) == 1]
    matches = matches or [index for index, each in enumerate(shared) if each]
    if len(matches) != 1:
        raise SettingsError(
            f"Name the task with --task (task= in Python). {manifest.describe_tasks()}"
        )
    return matches[0]


def _score_classes(confusion: Counter[tuple[int, int]], names: Sequence[str]) -> list[ClassScore]:
    """Return each class's score from `confusion`, the image count by (label, prediction)."""
    predictions: dict[int, dict[str, int]] = defaultdict(dict)
    predicted_counts: Counter[int] = Counter()
    for (label, prediction), count in confusion.most_common():
        predictions[label][names[prediction]] = count
        predicted_counts[prediction] += count
    scores = []
    for label, counts in sorted(predictions.items()):
        image_count, correct_count = sum(counts.values()), counts.pop(names[label], 0)
        recall, predicted_count = correct_count / image_count, predicted_counts[label]
        precision = correct_count / predicted_count if predicted_count else None
        scores.append(
            ClassScore(
                label=names[label],
                images=image_count,
                accuracy=recall,
                mistaken_for=counts,
                precision=precision,
                recall=recall,
                f1=2 * correct_count / (image_count + predicted_count),
                precision_interval=None
                if precision is None
                else compute_interval(precision, predicted_count),
                recall_interval=compute_interval(recall, image_count),
            )
        )
    return scores


def _find_training_copies(
    source: DataSource,
    scored: list[Example],
    manifest: Manifest,
    ranges: IntensityRanges,
    progress: Progress,
) -> list[list[str]]:
    """Return the paths of each photo that is in both `scored` and `source`'s training split."""
    try:
        train = source.list_split("train")
    except DataError:  # Evaluation doesn't need a usable training split.
        return []
    if not (train and train.examples) or train.examples == scored:
        return []
    stride = math.ceil(len(train.examples) / max(MIN_COMPARED_IMAGES, 2 * len(scored)))
    preprocessing = manifest.preprocessing.model_copy(update={"image_size": THUMBNAIL_SIZE})

    def decode_thumbnails(examples: list[Example]) -> list[tuple[Example, Tensor]]:
        decoded = decode_examples(examples, preprocessing.with_whole_frame(), [], [ranges])
        tracked = progress.track(decoded, "Finding copies", len(examples))
        return [(example, torch.from_numpy(image.variants[0])) for example, image in tracked]

    scored_rows = decode_thumbnails(scored)
    examples, pixels = zip(*scored_rows, *decode_thumbnails(train.examples[::stride]), strict=True)
    indices = {label: index for index, label in enumerate({each.label: 0 for each in examples})}
    labels = torch.tensor([indices[example.label] for example in examples])
    groups = group_duplicates(torch.stack(pixels).permute(0, 3, 1, 2), labels)
    is_scored = torch.arange(len(labels)) < len(scored_rows)
    return list_groups(groups, is_scored, [example.location for example in examples])
