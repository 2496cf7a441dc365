"""Predicting from an exported file with ONNX Runtime. Nothing here imports torch."""

import json
import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from everlearn.classifier import Classifier
from everlearn.config import PathLike
from everlearn.errors import ModelError, SettingsError
from everlearn.inference.base_predictor import BasePredictor, Crops, HeadScores
from everlearn.storage.manifest import Manifest
from everlearn.utils.threads import get_thread_count

METADATA_KEY, INT8_METADATA_KEY = "everlearn", "everlearn.int8"


def import_onnxruntime() -> Any:
    """Import ONNX Runtime with its telemetry off, or raise SettingsError if it is missing."""
    if not find_spec("onnxruntime"):
        raise SettingsError("ONNX needs an extra, on Python 3.14: pip install 'everlearn[onnx]'")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It reads this when it is imported.
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # For a program that imported it earlier.
    return onnxruntime


def build_metadata(predictor: BasePredictor) -> dict[str, Any]:
    """Return the JSON document that an exported file carries, with nothing about training."""
    manifest, resize = predictor.manifest, predictor.manifest.preprocessing.resize
    return manifest.preprocessing.model_dump(exclude={"normalisation"}) | {
        "resize": "squash" if resize == "stretch" else resize,
        "jpeg_draft": resize in ("quick", "stretch"),
        "backbone": manifest.backbone,
        "version": manifest.version,
        "tasks": [
            task.model_dump(include={"name", "classes", "intensity_ranges", "method"})
            | {"has_statistics": index in predictor.heads_with_statistics}
            for index, task in enumerate(manifest.tasks)
        ],
    }


def _parse_metadata(metadata: dict[str, Any]) -> tuple[Manifest, list[int]]:
    """Invert `build_metadata`, and return the manifest and the heads that have statistics."""
    identity = {"normalisation": {"mean": (0, 0, 0), "std": (1, 1, 1)}}  # The graph normalizes.
    preprocessing = {key: metadata[key] for key in ("image_size", "short_side", "interpolation")}
    is_stretched = metadata["resize"] == "squash" and metadata["jpeg_draft"]
    preprocessing["resize"] = "stretch" if is_stretched else metadata["resize"]
    heads = [index for index, task in enumerate(metadata["tasks"]) if task.pop("has_statistics")]
    document = {
        "backbone": metadata["backbone"],
        "preprocessing": preprocessing | identity,
        "tasks": [task | identity for task in metadata["tasks"]],
        "revisions": [metadata["version"]],
    }
    return Manifest.model_validate(document), heads


class OnnxPredictor(BasePredictor):
    """Runs the ONNX `content`, which `name` stands for in errors."""

    def __init__(self, content: bytes, name: str) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = get_thread_count(), 4
        # Spinning threads would take the cores from decoding.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_mem_pattern = False  # It would reserve a buffer for each batch size.
        try:
            self.session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        except Exception as error:  # The runtime's errors share no base class.
            raise ModelError(f"{name} is damaged, or is not an ONNX file.") from error
        try:
            entries = self.session.get_modelmeta().custom_metadata_map
            metadata, self.is_int8 = json.loads(entries[METADATA_KEY]), INT8_METADATA_KEY in entries
            self.manifest, self.heads_with_statistics = _parse_metadata(metadata)
        except LookupError, TypeError, AttributeError, ValueError, ValidationError:
            raise ModelError(
                f"{name} lacks the metadata that this release's `everlearn export` writes. "
                "Export the model again."
            ) from None

    def score_crops(self, crops: Crops, heads: Sequence[int]) -> dict[int, HeadScores]:
        """Run the graph on `crops`, and return the outputs of `heads`."""
        names = [f"probabilities_{index}" for index in heads]
        names += ["similarities", "distances"] if self.heads_with_statistics else []
        # Dynamic quantization takes its scale from the batch, so images would affect each other.
        batches = np.split(crops, len(crops) if self.is_int8 else 1)
        results = (self.session.run(names, {"images": batch}) for batch in batches)
        outputs, scores = list(map(np.concatenate, zip(*results, strict=True))), {}
        for index, probabilities in zip(heads, outputs, strict=False):
            scores[index] = HeadScores(probabilities)
            if index in self.heads_with_statistics:
                column = self.heads_with_statistics.index(index)
                scores[index] = HeadScores(probabilities, *(x[:, column] for x in outputs[-2:]))
        return scores


class OnnxModel(Classifier):
    """An exported model, which predicts as its `Model` does. Get one from `load_onnx`."""

    def __init__(self, content: bytes, name: str = "The export") -> None:
        self._predictor = OnnxPredictor(content, name)

    @property
    def predictor(self) -> OnnxPredictor:
        """The ONNX Runtime session."""
        return self._predictor


def load_onnx(file: PathLike) -> OnnxModel:
    """Open a file that `Model.export` wrote, without importing torch.

    Raises:
        ModelError: If `file` is missing or damaged, or is not an export of this release.
        SettingsError: If ONNX Runtime is not installed.
    """
    path = Path(file).expanduser()
    try:
        # From bytes, so that the graph can't name other files as its external data.
        return OnnxModel(path.read_bytes(), str(path))
    except OSError as error:
        raise ModelError(f"Can't read {path}: {error.strerror}.") from None
