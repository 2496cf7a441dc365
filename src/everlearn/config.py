"""Defaults, the training config and its presets."""

import os
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from everlearn.errors import SettingsError

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
DEFAULT_IMAGE_SIZE = 224  # Or a backbone's native size, if that is smaller.
DEFAULT_METHOD = "afa-plus"
DEFAULT_EPOCHS, DEFAULT_CACHED_EPOCHS = 6, 2
DEFAULT_MAX_DROP = 0.02
DEFAULT_MAX_INT8_DROP = 0.005
DEFAULT_MIN_CROP = 0.35
DEFAULT_MAX_BODY_MB = 64
INFERENCE_BATCH_SIZE = 32
PLOT_SUFFIXES = (".png", ".svg", ".pdf")

type PathLike = str | os.PathLike[str]
Preset = Literal["default", "paper"]
Precision = Literal["auto", "bfloat16", "float32"]


class StoredRecord(BaseModel):
    """The immutable, validated base class of everything that is stored as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class TrainingConfig(StoredRecord):
    """The training settings that no method owns. Field names are stored JSON keys."""

    seed: int = Field(
        default=0, ge=0, lt=2**63, description="Seeds the validation split and the batches."
    )
    validation: float = Field(
        default=0.1,
        ge=0,
        le=0.5,
        description="The fraction to hold out where DATA has no val split.",
    )
    freeze: str = Field(
        default="auto",
        description="The last frozen stage, or none. auto trains the last third, at most three.",
    )
    warm_up: Literal["lbfgs", "sgd"] = Field(
        default="lbfgs", description="How the new head is fitted."
    )
    epochs: int | None = Field(
        default=None,
        ge=1,
        description=f"The number of passes over the training images. By default {DEFAULT_EPOCHS}, "
        f"or {DEFAULT_CACHED_EPOCHS} where afa-plus trains on cached features.",
    )
    batch_size: int = Field(
        default=32, ge=2, description="The number of images in a step, over all ranks."
    )
    optimizer: Literal["adamw", "sgd"] = Field(
        default="adamw",
        description="The optimizer of methods other than afa-plus, which has its own.",
    )
    rate: float | None = Field(
        default=None,
        gt=0,
        description="The peak learning rate. By default it is scaled to the backbone's weights. "
        "afa-plus scales its own steps by the ratio to that.",
    )
    schedule: Literal["cosine", "plateau"] = "cosine"
    weight_decay: float = Field(default=0.0, ge=0)
    clip: float = Field(default=10.0, gt=0, description="The maximum gradient norm.")
    dropout: bool = False
    min_crop: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="The smallest random crop, as a fraction of the area. By default a model "
        f"that sees whole frames crops nothing, and a center-crop model uses {DEFAULT_MIN_CROP}.",
    )
    flip: bool | None = Field(
        default=None,
        description="Flip images horizontally. By default, where steps run on images and "
        "no two classes would be swapped.",
    )
    own_normalisation: bool = Field(
        default=False,
        description="Normalize by the task's own pixel statistics, not the backbone's.",
    )

    @property
    def epoch_count(self) -> int:
        """`epochs`, or its default for steps on images."""
        return self.epochs or DEFAULT_EPOCHS


PRESETS: dict[str, TrainingConfig] = {
    "default": TrainingConfig(),
    # Section 5.4 of the AFA paper. The learning rate and weight decay are LwF's.
    "paper": TrainingConfig(
        freeze="none",
        warm_up="sgd",
        epochs=100,
        optimizer="sgd",
        rate=6e-4,
        schedule="plateau",
        weight_decay=5e-4,
        dropout=True,
        min_crop=0.08,
        flip=True,
        own_normalisation=True,
    ),
}


def make_training_config(preset: str = "default", **overrides: Any) -> TrainingConfig:
    """Return `preset` with `overrides` applied. Raises SettingsError if either is invalid."""
    if preset not in PRESETS:
        raise SettingsError(f"preset must be one of {', '.join(PRESETS)}, got {preset!r}.")
    return validate_settings(TrainingConfig, PRESETS[preset].model_dump() | overrides)


def validate_settings[T](cls: type[T], values: Mapping[str, Any]) -> T:
    """Build the dataclass or pydantic model `cls` from `values`, or raise SettingsError."""
    try:
        return TypeAdapter(cls).validate_python(values)
    except ValidationError as error:
        raise SettingsError(f"Invalid setting. {format_first_error(error)}") from None


def format_first_error(error: ValidationError) -> str:
    """Return the field, the constraint and the actual value of `error`'s first entry."""
    detail = error.errors()[0]
    location = ".".join(map(str, detail["loc"]))
    actual = "" if isinstance(detail["input"], dict | list) else f", got {detail['input']!r:.60}"
    return f"{location}: {detail['msg']}{actual}." if location else f"{detail['msg']}."
