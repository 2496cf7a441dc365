"""Quantizing an exported graph to 8 bits, and comparing it with float32 on the user's images."""

import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from everlearn.data.examples import describe_skipped
from everlearn.data.reading import get_class_indices
from everlearn.data.sources import list_evaluation_split
from everlearn.data.types import DataSource, Example, SkippedFile
from everlearn.errors import DataError, ModelError, SettingsError
from everlearn.inference.base_predictor import Crops
from everlearn.inference.evaluation import select_head
from everlearn.onnx_model import INT8_METADATA_KEY, OnnxModel
from everlearn.progress import SILENT, Progress
from everlearn.results import Int8Comparison
from everlearn.storage.manifest import Manifest

MAX_CHECKED_IMAGES = 2000
CALIBRATION_IMAGE_COUNT = 64
EXACT_PRODUCT_COUNT = 4  # Those of the first block, whose outliers cause half of the error.


@dataclass(frozen=True)
class Int8Check:
    """The labeled images, their task and the limit with which an int8 file is checked."""

    source: DataSource
    task: str | None
    max_drop: float

    def list_examples(self, manifest: Manifest) -> tuple[int, list[Example], dict[str, int]]:
        """Return the task's head, an even sample of the examples, and each label's class index."""
        if not 0 <= self.max_drop <= 1:
            raise SettingsError(f"max_drop must be in [0, 1], got {self.max_drop}.")
        split_index = list_evaluation_split(self.source)
        head_index = select_head(manifest, self.task, self.source.name, split_index)
        task = manifest.tasks[head_index]
        class_indices = get_class_indices(split_index, task.classes, task.aliases)
        return head_index, _sample_evenly(split_index.examples, MAX_CHECKED_IMAGES), class_indices


def _sample_evenly(examples: list[Example], max_count: int) -> list[Example]:
    return examples[:: max(1, math.ceil(len(examples) / max_count))]


def quantize_checked(
    content: bytes,
    head_index: int,
    examples: list[Example],
    class_indices: dict[str, int],
    max_drop: float,
    progress: Progress,
) -> tuple[bytes, Int8Comparison]:
    """Return the int8 form of the graph `content`, or raise ModelError if it exceeds `max_drop`."""
    reference, skipped = OnnxModel(content).predictor, list[SkippedFile]()
    calibration = reference.iter_batches(
        _sample_evenly(examples, CALIBRATION_IMAGE_COUNT), skipped, SILENT
    )
    if not (crops := [reference.crop_images(images) for _, images in calibration]):
        raise DataError(f"The check has no readable image.{describe_skipped(skipped)}")
    quantized = _quantize_graph(content, crops)
    predictors, seconds, rows = [reference, OnnxModel(quantized).predictor], np.zeros(2), []
    for batch, images in reference.iter_batches(examples, [], progress):
        columns = [np.array([class_indices[example.label] for example in batch])]
        for index, predictor in enumerate(predictors):
            start_time = time.perf_counter()
            scores = predictor.run_on_crops(predictor.score_crops, images, [head_index])
            seconds[index] += time.perf_counter() - start_time
            columns.append(scores[head_index].probabilities.argmax(axis=1))
        rows.append(np.stack(columns))
    targets, expected, actual = np.concatenate(rows, axis=1)
    comparison = Int8Comparison(
        task=reference.manifest.tasks[head_index].name,
        images=len(targets),
        accuracy=float(np.mean(actual == targets)),
        float32_accuracy=float(np.mean(expected == targets)),
        agreement=float(np.mean(actual == expected)),
        speedup=float(seconds[0] / seconds[1]),
    )
    if round(comparison.float32_accuracy - comparison.accuracy, 9) > max_drop:
        raise ModelError(
            f"int8 lowers the accuracy from {comparison.float32_accuracy:.1%} to "
            f"{comparison.accuracy:.1%} on {comparison.images} images, above the limit of "
            f"{100 * max_drop:g} points. No file was written. Export without --int8, or allow "
            "more with --max-drop (max_drop= in Python)."
        )
    return quantized, comparison


def _quantize_graph(content: bytes, calibration_crops: Sequence[Crops]) -> bytes:
    """Quantize a transformer's matrix products dynamically, or else calibrate the convolutions."""
    import onnx
    from onnxruntime import quantization

    model = onnx.load_from_string(content)
    model.metadata_props.add(key=INT8_METADATA_KEY, value="true")
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    # Heads and statistics take one vector per image, so they stay in float32 at no cost.
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in model.graph.value_info}
    head_nodes = [node.name for node in model.graph.node if ranks.get(node.output[0], 0) <= 2]
    products, convolutions = (
        {
            node.name: sizes[node.input[1]]
            for node in model.graph.node
            if node.op_type == operator and node.input[1] in sizes and node.name not in head_nodes
        }
        for operator in ("MatMul", "Conv")
    )

    class CalibrationReader(quantization.CalibrationDataReader):
        inputs = ({"images": crop[None]} for crops in calibration_crops for crop in crops)

        def get_next(self) -> dict[str, Any] | None:
            return next(self.inputs, None)

    # Without VNNI, sums of 8-bit products would saturate unless the range is reduced.
    options: dict[str, Any] = {"per_channel": True, "reduce_range": True}
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "model.onnx")
        if sum(products.values()) > sum(convolutions.values()):
            exact_nodes = head_nodes + list(products)[:EXACT_PRODUCT_COUNT]
            quantization.quantize_dynamic(
                model, file, ["MatMul"], nodes_to_exclude=exact_nodes, **options
            )
        else:
            quantization.quantize_static(
                model,
                file,
                CalibrationReader(),
                op_types_to_quantize=["Conv", "Add", "Relu", "MaxPool"],
                nodes_to_exclude=head_nodes,
                activation_type=quantization.QuantType.QUInt8,
                **options,
            )
        return file.read_bytes()
