"""Architectures by name: timm's, and torchvision's."""

import difflib
import sys
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from http.client import HTTPException
from pickle import UnpicklingError
from typing import Any

import timm
import torchvision
from huggingface_hub.errors import HTTPError
from safetensors import SafetensorError
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import nn
from torch.overrides import TorchFunctionMode

from everlearn.config import DEFAULT_IMAGE_SIZE, validate_settings
from everlearn.data.preprocessing import Normalization, Preprocessing
from everlearn.errors import ModelError
from everlearn.network.backbone import Backbone
from everlearn.network.pooling import skip_final_patch_mlp
from everlearn.network.splitting import (
    SplitClassifier,
    find_first_convolution,
    find_output_layers,
    find_split_points,
    split_and_verify,
    split_at_points,
    split_timm_model,
    translate_model_errors,
)
from everlearn.storage.manifest import Manifest, SplitPoints, Task
from everlearn.utils.memory import translate_out_of_memory

TORCHVISION_PREFIX = "torchvision/"
# The AFA paper gives each of AlexNet's convolutions a stage.
ALEXNET_SPLIT_POINTS = SplitPoints(
    stages={f"conv{n}": f"features.{end}" for n, end in enumerate((2, 5, 7, 9, 12), start=1)},
    head="classifier.6",
)
DOWNLOAD_ERRORS = (OSError, EOFError, HTTPError, HTTPException, SafetensorError, UnpicklingError)
# Raised by model builders for an unsupported image size, or weights trained at another size.
BUILD_ERRORS = (ValueError, RuntimeError, AssertionError)


class _ZeroInitMode(TorchFunctionMode):
    """Fills with zeros in place of random initialization, which takes half of a model's loading."""

    INITIALIZERS = frozenset({"kaiming_uniform_", "kaiming_normal_", "uniform_", "normal_"})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in self.INITIALIZERS:
            return (args[0] if args else kwargs["tensor"]).detach().zero_()
        return func(*args, **kwargs or {})


@dataclass(frozen=True)
class Architecture(ABC):
    """A named timm or torchvision architecture, which builds and splits its models."""

    name: str
    config: dict[str, Any]
    """The input specification of the pretrained weights, as timm's `PretrainedCfg` fields."""

    @property
    def native_size(self) -> int:
        """The image size of the pretrained weights."""
        return self.config["input_size"][-1]

    @property
    def default_size(self) -> int:
        """The image size to use if none is specified."""
        return min(self.native_size, DEFAULT_IMAGE_SIZE)

    def get_preprocessing(self, size: int) -> Preprocessing:
        """Return the published preprocessing at image `size`, or raise SettingsError."""
        return validate_settings(
            Preprocessing,
            {
                "image_size": size,
                "short_side": max(size, int(size / self.config["crop_pct"])),
                "resize": "quick" if self.config["crop_mode"] == "center" else "squash",
                "interpolation": self.config["interpolation"],
                "normalisation": {"mean": self.config["mean"], "std": self.config["std"]},
            },
        )

    def create_imagenet_task(self, preprocessing: Preprocessing) -> Task | None:
        """Return the pretrained head's task, or None if its classes are not ImageNet's."""
        subset = infer_imagenet_subset(self.config)
        return _create_imagenet_task(subset, preprocessing.normalisation) if subset else None

    def build(
        self, size: int, *, weights: bool = False, input_channels: int = 3, **options: Any
    ) -> nn.Module:
        """Return the unsplit classifier for image `size` in eval mode, or raise ModelError.

        Only `weights=True` downloads or reads pretrained weights. `options` go to the builder.
        """
        try:
            # Builders warn about their own implementation.
            with translate_out_of_memory(), warnings.catch_warnings(action="ignore"):
                return self._build(size, weights, input_channels, **options).eval()
        except DOWNLOAD_ERRORS + BUILD_ERRORS as error:
            raise ModelError(
                f"Can't get the backbone {self.name!r} at image size {size} "
                f"(it was published for {self.native_size}): {error}"
            ) from error

    def split_classifier(
        self, model: nn.Module, size: int, input_channels: int = 3
    ) -> SplitClassifier:
        """Split `model` into a backbone and a head that are verified to give its logits."""
        with translate_model_errors(f"The backbone {self.name!r}", size):
            output_layers = self._find_output_layers(model)
            return split_and_verify(
                model,
                size,
                lambda: self._split(model, size, None, output_layers, input_channels),
                input_channels,
            )

    def create_backbone(
        self, size: int | None, weights: bool, with_head: bool
    ) -> tuple[SplitClassifier, int]:
        """Return a new model's backbone and image size, with the published head if `with_head`.

        Without `size`, an architecture that doesn't work at `default_size` gets `native_size`.
        """
        image_size = self.default_size if size is None else size
        self.get_preprocessing(image_size)  # Validate the size before building.
        with_head = with_head and bool(infer_imagenet_subset(self.config))
        try:
            model = self.build(image_size, weights=weights)
            if with_head:
                return self.split_classifier(model, image_size), image_size
            with translate_model_errors(f"The backbone {self.name!r}", image_size):
                return self._split(model, image_size, None, (), 3), image_size
        except ModelError as error:
            if isinstance(error.__cause__, DOWNLOAD_ERRORS):
                raise
            if size is None and image_size != self.native_size:
                return self.create_backbone(self.native_size, weights, with_head)
            if not with_head:
                raise
            self.create_backbone(size, weights, False)  # Raises unless only the head is at fault.
            raise ModelError(
                f"The backbone {self.name!r} can't have the task 'imagenet', as no linear head on "
                "its embedding gives the published logits. Leave that task out with "
                "--no-pretrained-task (pretrained_task=False in Python)."
            ) from error

    def rebuild_backbone(self, manifest: Manifest) -> Backbone:
        """Return a saved model's backbone, with weights that remain to be loaded."""
        size, channels = manifest.preprocessing.image_size, manifest.input_channels
        options = {"num_classes": 2} if manifest.output_layers else {}  # Some default to no head.
        with _ZeroInitMode():
            model = self.build(size, weights=False, input_channels=channels, **options)
        with translate_model_errors(f"The backbone {self.name!r}", size):
            return self._split(
                model, size, manifest.parts, manifest.output_layers, channels
            ).backbone

    def _find_output_layers(self, model: nn.Module) -> list[str]:
        return []

    @abstractmethod
    def _build(self, size: int, weights: bool, channels: int, **options: Any) -> nn.Module: ...

    @abstractmethod
    def _split(
        self,
        model: nn.Module,
        size: int,
        parts: SplitPoints | None,
        output_layers: Sequence[str],
        channels: int,
    ) -> SplitClassifier: ...


class _TimmArchitecture(Architecture):
    def _build(self, size: int, weights: bool, channels: int, **options: Any) -> nn.Module:
        if self.config["fixed_input_size"]:
            options["img_size"] = size
        if timm.models.is_model_in_modules(self.name, ["eva"]):
            # DINOv3 and its relatives otherwise compute rotary embeddings that bypass every stage.
            options |= {"img_size": size, "dynamic_img_size": False}
        if channels != 3:
            options["in_chans"] = channels
        return timm.create_model(self.name, pretrained=weights, **options)

    def _find_output_layers(self, model: nn.Module) -> list[str]:
        return find_output_layers(model)

    def _split(
        self,
        model: nn.Module,
        size: int,
        parts: SplitPoints | None,
        output_layers: Sequence[str],
        channels: int,
    ) -> SplitClassifier:
        skip_final_patch_mlp(model)
        return split_timm_model(model, size, output_layers, channels)


class _TorchvisionArchitecture(Architecture):
    def _build(self, size: int, weights: bool, channels: int, **options: Any) -> nn.Module:
        weights_name = "IMAGENET1K_V1" if weights else None
        name = self.name.removeprefix(TORCHVISION_PREFIX)
        with redirect_stdout(sys.stderr):  # torchvision logs downloads to stdout.
            model = torchvision.models.get_model(
                name, weights=weights_name, progress=False, **options
            )
        if channels != 3 and (stem := find_first_convolution(model)):
            stem.in_channels = channels
            stem.weight = nn.Parameter(stem.weight[:, :channels].clone())
        return model

    def _split(
        self,
        model: nn.Module,
        size: int,
        parts: SplitPoints | None,
        output_layers: Sequence[str],
        channels: int,
    ) -> SplitClassifier:
        if hasattr(model, "transform_input"):
            raise ValueError("torchvision builds it differently with and without its weights")
        if isinstance(model, torchvision.models.AlexNet):
            parts = parts or ALEXNET_SPLIT_POINTS
        every_stage = parts is not None
        parts = parts or find_split_points(model, size, input_channels=channels)
        return split_at_points(model, size, parts, every_stage=every_stage, input_channels=channels)


def find_architectures(name: str) -> list[Architecture]:
    """Return the architectures called `name`, timm's first, or raise ModelError if none is."""
    if architectures := [
        match for match in (_find_in_timm(name), _find_in_torchvision(name)) if match
    ]:
        return architectures
    suggestions = difflib.get_close_matches(
        name, [*_list_torchvision_names(), *timm.list_pretrained()]
    )
    hint = f" Did you mean {' or '.join(suggestions)}?" if suggestions else ""
    raise ModelError(
        f"There is no backbone {name!r}. Give a timm or torchvision model's name.{hint}"
    )


def _find_in_timm(name: str) -> Architecture | None:
    # Registered names only: timm's "hf-hub:" and "local-dir:" would let a manifest point anywhere.
    try:
        config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # An unknown tag.
        return None
    return _TimmArchitecture(name, config.to_dict()) if config else None


def _find_in_torchvision(name: str) -> Architecture | None:
    model_name = name.removeprefix(TORCHVISION_PREFIX)
    if model_name not in _list_torchvision_names():
        return None
    transform = torchvision.models.get_model_weights(model_name).IMAGENET1K_V1.transforms()
    (size,), (short_side,) = transform.crop_size, transform.resize_size
    config = timm.models.PretrainedCfg(
        input_size=(3, size, size),
        crop_pct=size / short_side,
        interpolation=transform.interpolation.value,
        mean=transform.mean,
        std=transform.std,
    )
    return _TorchvisionArchitecture(TORCHVISION_PREFIX + model_name, config.to_dict())


def _list_torchvision_names() -> list[str]:
    models = torchvision.models
    names = models.list_models(models)
    return [name for name in names if hasattr(models.get_model_weights(name), "IMAGENET1K_V1")]


def _create_imagenet_task(subset: str, normalization: Normalization) -> Task:
    info = ImageNetInfo(subset)
    wnids = info.label_names()
    names = [info.label_name_to_description(wnid).split(",")[0] for wnid in wnids]
    name_counts = Counter(names)  # "crane" is both a bird and a machine.
    return Task(
        name="imagenet",
        classes=[
            name if name_counts[name] == 1 else f"{name} ({wnid})"
            for name, wnid in zip(names, wnids, strict=True)
        ],
        aliases=wnids,
        normalisation=normalization,
        method="pretrained",
    )
