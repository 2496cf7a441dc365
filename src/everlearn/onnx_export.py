"""Exporting a model as one ONNX file, which runs with neither torch nor everlearn."""

import copy
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from everlearn.config import PathLike
from everlearn.errors import ModelError, SettingsError
from everlearn.inference.base_predictor import compute_ood_score
from everlearn.inference.predictor import Predictor
from everlearn.model_state import ModelState
from everlearn.onnx_int8 import Int8Check, quantize_checked
from everlearn.onnx_model import METADATA_KEY, OnnxModel, build_metadata, import_onnxruntime
from everlearn.progress import Progress
from everlearn.results import Exported
from everlearn.storage.atomic_io import validate_output_path, write_output_file

OPSET = 18
MAX_FILE_BYTES = 2 * 10**9  # Protobuf's limit for one file.
TOLERANCE = 0.01  # Bounds rounding error on noise images, which some networks amplify.


class OnnxExportModule(nn.Module):
    """Maps uint8 crops to predictions, through the same `Predictor` as `Model.predict`."""

    def __init__(self, state: ModelState) -> None:
        super().__init__()
        self.network = copy.deepcopy(state.network).cpu()
        self.network.backbone.mixed_precision = False
        self.predictor = Predictor(self.network, state.manifest, state.statistics)
        self.heads = range(len(state.manifest.tasks))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Return the ONNX graph's outputs by name."""
        predictor = self.predictor
        embeddings = predictor.embed_crops(images, self.heads)
        probabilities = [predictor.compute_probabilities(index, embeddings) for index in self.heads]
        outputs = {f"probabilities_{index}": values for index, values in enumerate(probabilities)}
        scores = [
            predictor.statistics.score_head(index, embeddings[index])
            for index in predictor.heads_with_statistics
        ]
        by_task = {
            name: torch.stack(values, dim=1)
            for name, values in zip(
                ["similarities", "distances"], zip(*scores, strict=True), strict=False
            )
        }
        if not predictor.candidate_heads:
            return outputs | by_task
        maxima, labels = zip(*(values.max(dim=1) for values in probabilities), strict=True)
        task = torch.zeros_like(labels[0])
        if scores:
            task = torch.tensor(predictor.heads_with_statistics)[by_task["similarities"].argmax(1)]
        label, probability = (torch.stack(v, 1).gather(1, task[:, None]) for v in (labels, maxima))
        prediction = {"task": task, "label": label[:, 0], "probability": probability[:, 0]}
        if not scores:
            return prediction | outputs
        score = compute_ood_score(by_task["distances"].amin(dim=1), probability[:, 0])
        # Newer outputs come last, so that earlier ones keep their positions.
        return prediction | {"unfamiliar": score > 0} | outputs | {"ood_score": score} | by_task


@torch.no_grad()
def export_onnx(
    state: ModelState, file: PathLike, int8_check: Int8Check | None, progress: Progress
) -> Exported:
    """Export `state` to `file` and verify it, as `Model.export` documents."""
    file = validate_output_path(file, ".onnx")
    _check_exportable(state)
    import_onnxruntime()  # Before the exporter imports it, with telemetry on.
    examples = int8_check and int8_check.list_examples(state.manifest)
    module, size = OnnxExportModule(state).eval(), state.manifest.preprocessing.image_size
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (6, size, size, 3), generator=generator, dtype=torch.uint8)
    example_batch, *test_batches = images.split([2, 3, 1])
    expected_outputs = [(batch, module(batch)) for batch in test_batches]
    outputs = list(expected_outputs[0][1])
    with _suppress_exporter_output():
        try:
            content = _convert_to_onnx(
                module, example_batch, outputs, build_metadata(state.predictor)
            )
            _check_outputs(content, expected_outputs)
        except Exception as error:  # The exporter and the runtime raise unrelated types.
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ModelError(f"Can't export {state.manifest.backbone}: {cause}") from error
    comparison = None
    if int8_check and examples:
        with _suppress_exporter_output():
            content, comparison = quantize_checked(
                content, *examples, int8_check.max_drop, progress
            )
    write_output_file(file, content)
    return Exported(
        str(file), list(state.tasks), outputs, len(content), state.manifest.version, comparison
    )


def _check_exportable(state: ModelState) -> None:
    if not state.tasks:
        raise SettingsError("The model has no task to export.")
    if sum(tensor.nbytes for tensor in state.network.state_dict().values()) > MAX_FILE_BYTES:
        raise ModelError("The network exceeds the limit of 2 GB for one ONNX file.")
    if not all(map(find_spec, ("onnxruntime", "onnxscript"))):
        raise SettingsError("Export needs an extra, on Python 3.14: pip install 'everlearn[onnx]'")


def _convert_to_onnx(
    module: OnnxExportModule, images: Tensor, outputs: list[str], metadata: dict[str, Any]
) -> bytes:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    program = torch.onnx.export(
        module,
        (images,),
        input_names=["images"],
        output_names=outputs,
        dynamic_shapes=[{0: "batch"}],
        opset_version=OPSET,
        verbose=False,
    )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # Each node names the files that made it.
    program.model.metadata_props[METADATA_KEY] = json.dumps(metadata)
    program.model.producer_name, program.model.producer_version = "everlearn", version("everlearn")
    return program.model_proto.SerializeToString()


def _check_outputs(
    content: bytes, expected_outputs: list[tuple[Tensor, dict[str, Tensor]]]
) -> None:
    session = OnnxModel(content).predictor.session
    for images, expected in expected_outputs:
        names = [name for name in expected if name.startswith("probabilities")]
        for name, values in zip(names, session.run(names, {"images": images.numpy()}), strict=True):
            if not torch.allclose(torch.from_numpy(values), expected[name], atol=TOLERANCE):
                raise ValueError("ONNX Runtime's probabilities differ from the model's.")


@contextmanager
def _suppress_exporter_output() -> Iterator[None]:
    """Silence the exporter's logs and warnings about its own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
