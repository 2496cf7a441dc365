"""Options that several commands share."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from everlearn.config import Precision, Preset, TrainingConfig
from everlearn.data.types import LayoutOptions

Flag = Annotated[bool, Parameter(negative="", show_default=False)]
JsonFlag = Annotated[Flag, Parameter(name="--json", help="Print the result as one JSON document.")]


def collect_set_options(*groups: Any) -> dict[str, Any]:
    """Return the options in `groups` that are not None, so that the library's defaults apply."""
    options = (option for group in groups for option in asdict(group).items())
    return {name: value for name, value in options if value is not None}


def _describe_field(name: str) -> Parameter:
    """Return a parameter whose help is that of the `TrainingConfig` field `name`."""
    field = TrainingConfig.model_fields[name]
    default = "" if field.default is None else f" By default, {field.default}."
    return Parameter(help=f"{field.description}{default}", negative_none="")


@Parameter(name="*", group="Hardware")
@dataclass(frozen=True, kw_only=True)
class HardwareOptions:
    """The flags that select the device and the precision."""

    device: str | None = None
    """Such as cpu, cuda:1 or mps. By default the accelerator, if there is one."""
    precision: Precision = "auto"
    """auto is bfloat16 where the device has it, and float32 elsewhere."""


@Parameter(name="*", group="A new model")
@dataclass(frozen=True, kw_only=True)
class CreationOptions:
    """The flags that apply only when a model is created."""

    backbone: str | None = None
    """A timm or torchvision model's name. By default, vit_small_patch14_dinov2.lvd142m."""
    image_size: int | None = None
    """The side of the network's square input. By default, the backbone's own, up to 224."""
    pretrained_task: Annotated[bool | None, Parameter(negative_none="")] = None
    """Keep the backbone's ImageNet head, if it has one, as the task "imagenet". On by default."""


@Parameter(name="*", group="Training")
@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The flags that override fields of `TrainingConfig`."""

    preset: Preset | None = None
    """The config that the other options override. paper is the AFA paper's, for --method afa."""
    epochs: Annotated[int | None, _describe_field("epochs")] = None
    seed: Annotated[int | None, _describe_field("seed")] = None
    freeze: Annotated[str | None, _describe_field("freeze")] = None
    batch_size: Annotated[int | None, _describe_field("batch_size")] = None
    rate: Annotated[float | None, _describe_field("rate")] = None
    optimizer: Annotated[Literal["adamw", "sgd"] | None, _describe_field("optimizer")] = None
    validation: Annotated[float | None, _describe_field("validation")] = None
    flip: Annotated[bool | None, _describe_field("flip")] = None
    tune: Flag = False
    """Choose the learning rate and strength on validation images. Takes 4 to 9 times as long."""


@Parameter(name="*", group="Data layout")
@dataclass(frozen=True, kw_only=True)
class DataOptions(LayoutOptions):
    """The flags that override the detection of images and labels."""

    image_directory: Path | None = None
    """The directory of the images, where DATA leaves it ambiguous. Relative to DATA's directory,
    or to the working directory."""
    label_column: str | None = None
    """The label file's column of labels: its heading, or its number from 1 if it has no header."""
    leaf_classes: Flag = False
    """Make each leaf directory a class, instead of merging it into its top-level directory."""


DEFAULT_HARDWARE = HardwareOptions()
DEFAULT_CREATION = CreationOptions()
DEFAULT_TRAINING = TrainingOptions()
DEFAULT_DATA_OPTIONS = DataOptions()
