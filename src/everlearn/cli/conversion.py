"""The `export` and `import` commands."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import everlearn
from everlearn.cli.options import (
    DEFAULT_DATA_OPTIONS,
    DataOptions,
    Flag,
    JsonFlag,
    collect_set_options,
)
from everlearn.cli.output import TerminalProgress, print_json, print_message
from everlearn.config import DEFAULT_MAX_INT8_DROP
from everlearn.data.preprocessing import Interpolation, Preprocessing
from everlearn.data.sources import open_source
from everlearn.data.types import normalize_name
from everlearn.errors import SettingsError
from everlearn.storage.model_directory import contains_model

MIN_INT8_SPEEDUP = 1.5


def export(
    model: Path,
    file: Path,
    /,
    *,
    int8: Flag = False,
    check: Path | None = None,
    task: str | None = None,
    max_drop: float = DEFAULT_MAX_INT8_DROP,
    json: JsonFlag = False,
    layout: DataOptions = DEFAULT_DATA_OPTIONS,
) -> None:
    """Write one ONNX file with every task, for serving without torch.

    Args:
        model: The model directory.
        file: The .onnx file to write.
        int8: Quantize the backbone to 8 bits, which needs --check.
        check: Labeled images on which the int8 file is compared with float32.
        task: The task of those images. By default as for evaluate.
        max_drop: Write no int8 file if its accuracy is lower by more. 0.005 is half a point.
    """
    source = check and open_source(check, layout)
    with TerminalProgress() as progress:
        exported = everlearn.load(model, device="cpu").export(
            file, int8=int8, check=source, task=task, max_drop=max_drop, progress=progress
        )
    if (result := exported.int8) and result.speedup < MIN_INT8_SPEEDUP:
        print_message(
            f"On this CPU, int8 gives this backbone {result.speedup:.2f} times the throughput of "
            f"float32, short of {MIN_INT8_SPEEDUP}. Measure it on the CPU that will serve.",
            stderr=True,
            style="yellow",
        )
    if "task" not in exported.outputs:
        print_message(
            "The file can't infer an image's task, as a task has no statistics. "
            "`everlearn calibrate` computes them.",
            stderr=True,
            style="yellow",
        )
    if json:
        print_json(asdict(exported))
        return
    print_message(
        f"Wrote {file}, {exported.bytes / 1e6:.1f} MB, with the tasks: {', '.join(exported.tasks)}."
    )
    print_message(f"Its outputs are {', '.join(exported.outputs)}.")
    if result:
        print_message(
            f"On {result.images} images of {result.task}, int8 is {result.speedup:.2f} times as "
            f"fast as float32, with an accuracy of {result.accuracy:.1%} against "
            f"{result.float32_accuracy:.1%}. They agree on {result.agreement:.1%} of the labels."
        )


ChannelValues = Annotated[list[float] | None, Parameter(consume_multiple=True, negative="")]


@Parameter(name="*", group="The classifier's preprocessing, where it isn't the backbone's own")
@dataclass(frozen=True, kw_only=True)
class PreprocessingOptions:
    """The flags of `import` that override the published preprocessing."""

    image_size: int | None = None
    """The side of the network's square input."""
    short_side: int | None = None
    """The length in pixels to which the short side is resized, before the center crop."""
    squash: Flag = False
    """Resize both sides to --short-side, as Resize((n, n)) does."""
    interpolation: Interpolation | None = None
    """The filter for resizing."""
    mean: ChannelValues = None
    """Per-channel RGB mean, or one value for all channels, for pixel values in [0, 1]."""
    std: ChannelValues = None
    """Per-channel RGB standard deviation, or one value for all channels."""


DEFAULT_PREPROCESSING = PreprocessingOptions()


def import_(
    model: Path,
    checkpoint: Path,
    /,
    *,
    backbone: str,
    classes: Path,
    task: str | None = None,
    key: str | None = None,
    json: JsonFlag = False,
    preprocessing: PreprocessingOptions = DEFAULT_PREPROCESSING,
) -> None:
    """Start a model from your own trained classifier, which becomes its first task.

    Args:
        model: The new model directory.
        checkpoint: A timm or torchvision state_dict, from torch.save or safetensors.
        backbone: Its architecture, such as resnet50. The prefix torchvision/ selects that library.
        classes: The class names in the order of the outputs: a file with one on each line, a JSON
            file, or the directory of class directories that it was trained on.
        task: The task's name. By default, that of CHECKPOINT.
        key: Which state_dict to take, where CHECKPOINT holds several, such as state_dict_ema.
    """
    if contains_model(model):
        raise SettingsError(f"{model} is a model already. A classifier can only start a new one.")
    name = normalize_name(checkpoint.stem) if task is None else task
    imported = everlearn.from_checkpoint(
        checkpoint,
        backbone,
        classes,
        task=name,
        key=key,
        device="cpu",
        **collect_set_options(preprocessing),
    )
    imported.save(model)
    manifest = imported.manifest
    (imported_task,) = manifest.tasks
    if json:
        fields = manifest.model_dump(include={"backbone", "preprocessing"})
        print_json(
            {
                "task": imported_task.name,
                "classes": imported_task.classes,
                **fields,
                "model": str(model),
            }
        )
        return
    names = imported_task.classes
    description = f"{len(names)} classes, from {names[0]} to {names[-1]}"
    print_message(
        f"Imported {imported_task.name} on {manifest.backbone}: {description}.", style="bold"
    )
    print_message("It gives your classifier's predictions with this preprocessing:")
    print_message(_describe_preprocessing(manifest.preprocessing, manifest.input_channels))
    print_message(
        f"Saved to {model}. `everlearn calibrate` lets predict infer this task among later ones."
    )


def _describe_preprocessing(preprocessing: Preprocessing, input_channels: int) -> str:
    side, normalization = preprocessing.short_side, preprocessing.normalisation
    size = (side, side) if preprocessing.resize == "squash" else side
    return (
        f"  Resize({size}, {preprocessing.interpolation}), CenterCrop({preprocessing.image_size}), "
        f"{'Grayscale(), ' if input_channels == 1 else ''}"
        f"Normalize({normalization.mean[:input_channels]}, {normalization.std[:input_channels]})"
    )
