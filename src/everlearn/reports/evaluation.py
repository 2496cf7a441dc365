"""The report of an evaluation."""

import io
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image
from torch import Tensor

from everlearn.config import PathLike
from everlearn.data.decoding import crop_center
from everlearn.data.examples import decode_examples
from everlearn.data.sources import Data, list_evaluation_split, open_source
from everlearn.data.transforms import normalize_batch
from everlearn.data.types import Example, LayoutOptions
from everlearn.errors import DataError, SettingsError
from everlearn.inference.evidence import compute_evidence
from everlearn.model import Model
from everlearn.plotting import save_confusion
from everlearn.progress import SILENT, Progress
from everlearn.reports.page import THUMBNAIL_SIZE, make_thumbnail_uris, to_data_uri, write_page
from everlearn.results import Evaluation, WrongImage
from everlearn.storage.atomic_io import validate_output_path

MAX_WRONG_IMAGES, MAX_CHANGED_IMAGES, MAX_PAIRS = 48, 24, 10
MAX_HEATMAP_OPACITY = 0.8


def write_evaluation_report(
    model: Model,
    evaluation: Evaluation,
    data: Data,
    file: PathLike,
    *,
    image_directory: PathLike | None = None,
    label_column: str | None = None,
    leaf_classes: bool = False,
    progress: Progress = SILENT,
) -> None:
    """Write one self-contained HTML page about `evaluation`, which is of `model` on `data`.

    `data` and the layout options must be those that `Model.evaluate` was given.

    Raises:
        DataError: If a wrong image of `evaluation` is not in `data`.
        SettingsError: If `file` is invalid, or `evaluation` is of another version.
    """
    file = validate_output_path(file, ".html")
    if evaluation.version != model.manifest.version:
        raise SettingsError(
            f"evaluation is of version {evaluation.version}, and model is {model.manifest.version}."
        )
    source = open_source(data, LayoutOptions(image_directory, label_column, leaf_classes))
    examples = {each.location: each for each in list_evaluation_split(source).examples}
    wrong = evaluation.wrong_images[:MAX_WRONG_IMAGES]
    if missing := [image.path for image in wrong if image.path not in examples]:
        raise DataError(f"data has no {missing[0]}. Pass the same data as to evaluate.")
    changes = {}
    if baseline := evaluation.baseline:
        changes = {"Broken": baseline.broken, "Fixed": baseline.fixed}
    changed = [image.path for images in changes.values() for image in images[:MAX_CHANGED_IMAGES]]
    pairs = [
        (count, score, predicted_label)
        for score in evaluation.classes
        for predicted_label, count in score.mistaken_for.items()
    ]
    save_confusion(evaluation, matrix := io.BytesIO())
    gallery = _iter_gallery(model, evaluation.task, wrong, [examples[each.path] for each in wrong])
    write_page(
        file,
        "evaluation.html",
        title=evaluation.task,
        backbone=model.manifest.backbone,
        evaluation=evaluation,
        matrix=to_data_uri(Image.open(matrix), "png"),
        pairs=sorted(pairs, key=lambda pair: -pair[0])[:MAX_PAIRS],
        gallery=list(progress.track(gallery, "Drawing heatmaps", len(wrong))),
        changes={name: images[:MAX_CHANGED_IMAGES] for name, images in changes.items()},
        thumbnails=make_thumbnail_uris(examples[path] for path in changed if path in examples),
    )


def _iter_gallery(
    model: Model, task_name: str, wrong: Sequence[WrongImage], examples: Sequence[Example]
) -> Iterator[tuple[WrongImage, str, str]]:
    """Yield each readable image with the network's input, and that input under its heatmap."""
    head_index = model.manifest.get_head_index(task_name)
    task, preprocessing = model.manifest.tasks[head_index], model.manifest.preprocessing
    by_path = {image.path: image for image in wrong}
    for example, decoded in decode_examples(examples, preprocessing, [], [task.intensity_ranges]):
        image, crop = (
            by_path[example.location],
            crop_center(decoded.variants[0], preprocessing.image_size),
        )
        inputs = normalize_batch(
            torch.from_numpy(crop)[None], task.normalisation, model.network.device
        )
        favored, other = (
            torch.tensor([task.classes.index(label)])
            for label in (image.predicted_label, image.label)
        )
        (evidence,) = compute_evidence(model.network, inputs, head_index, favored, other)
        thumbnail = Image.fromarray(crop).resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
        yield image, to_data_uri(thumbnail), to_data_uri(_draw_heatmap(thumbnail, evidence))


def _draw_heatmap(thumbnail: Image.Image, evidence: Tensor) -> Image.Image:
    values = np.asarray(Image.fromarray(evidence.numpy()).resize(thumbnail.size)).clip(0, 1)
    colors = Image.fromarray(colormaps["autumn"](values, bytes=True)[..., :3])
    opacity = Image.fromarray((255 * MAX_HEATMAP_OPACITY * np.sqrt(values)).astype(np.uint8))
    return Image.composite(colors, thumbnail.convert("L").convert("RGB"), opacity)
