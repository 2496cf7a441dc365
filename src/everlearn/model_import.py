"""Importing the user's own trained classifier as a new model's first task."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from everlearn.config import PathLike, Precision, validate_settings
from everlearn.data.class_names import ClassNames, parse_class_names
from everlearn.data.preprocessing import Interpolation, Preprocessing
from everlearn.errors import ModelError, SettingsError
from everlearn.model import Model, build_initial_model, to_name_list
from everlearn.network.factory import Architecture, find_architectures
from everlearn.network.splitting import (
    SplitClassifier,
    copy_module,
    count_input_channels,
    find_split_points,
    split_and_verify,
    split_at_points,
    translate_model_errors,
)
from everlearn.network.state_dict import Weights, find_state_dicts, load_weights, read_checkpoint
from everlearn.storage.manifest import CUSTOM_MODULE_PREFIX, Task, validate_task_name
from everlearn.utils.memory import translate_out_of_memory

SPLITTING_ADVICE = (
    " Name its `stages` and `head` or, failing that, put its parts in a torch.nn.Sequential that "
    "ends with the head."
)


@translate_out_of_memory()
def from_checkpoint(
    checkpoint: PathLike | Mapping[str, Any],
    backbone: str,
    classes: ClassNames,
    *,
    task: str,
    key: str | None = None,
    image_size: int | None = None,
    short_side: int | None = None,
    squash: bool = False,
    interpolation: Interpolation | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    device: str | torch.device | None = None,
    precision: Precision = "auto",
) -> Model:
    """Create a model from the weights of a timm or torchvision classifier.

    The preprocessing is that of `backbone`'s published weights, except where it is given.

    Args:
        checkpoint: A file of weights, or the result of `torch.load` on one.
        backbone: The architecture's name.
        classes: Names in the order of the outputs, a file of them, or the directory of classes.
        task: The name of the imported task.
        key: Which state_dict to take, where the checkpoint holds several.
        image_size: The side of the network's square input.
        short_side: The length to which an image's short side is resized, before the center crop.
        squash: Resize both sides to `short_side`, which is then `image_size` unless given.
        interpolation: The resampling filter.
        mean: The mean of each RGB channel, or one for all, for pixel values in [0, 1].
        std: The standard deviation, in the same form as `mean`.
        device: As for `create`.
        precision: As for `create`.

    Returns:
        A model whose one task gives the classifier's predictions.

    Raises:
        DataError: If `classes` is invalid.
        ModelError: If the checkpoint is unreadable, or doesn't match `backbone`.
        SettingsError: If the preprocessing is invalid, or several state_dicts match.
    """
    name, names = validate_task_name(task), parse_class_names(classes)
    architectures = find_architectures(backbone)
    saved: object = checkpoint
    if isinstance(checkpoint, str | os.PathLike):
        saved = read_checkpoint(Path(checkpoint).expanduser())
    state_dicts = find_state_dicts(saved, key)
    architecture, module, size, channels = _find_matching_architecture(
        architectures, state_dicts, len(names), image_size
    )

    if architecture.config["crop_mode"] == "border" and not (squash or short_side):
        raise SettingsError(
            f"{backbone}'s published preprocessing pads images, which everlearn can't reproduce. "
            "Give --squash or --short-side (squash= or short_side= in Python)."
        )
    published = architecture.get_preprocessing(size)
    default_mean, default_std = published.normalisation.mean, published.normalisation.std
    if channels == 1:
        default_mean, default_std = ((round(fmean(v), 4),) * 3 for v in (default_mean, default_std))
    preprocessing = _create_preprocessing(
        size,
        short_side or (size if squash else published.short_side),
        squash or (not short_side and published.resize == "squash"),
        interpolation or published.interpolation,
        default_mean if mean is None else mean,
        default_std if std is None else std,
        channels,
    )
    classifier = _expand_binary_head(architecture.split_classifier(module, size, channels))
    first_task = _create_imported_task(name, names, preprocessing)
    return build_initial_model(
        architecture.name, preprocessing, classifier, first_task, device, precision
    )


@translate_out_of_memory()
def from_module(
    module: nn.Module,
    classes: ClassNames,
    *,
    task: str,
    image_size: int,
    mean: Sequence[float],
    std: Sequence[float],
    short_side: int | None = None,
    squash: bool = False,
    interpolation: Interpolation = "bilinear",
    stages: Sequence[str] | None = None,
    head: str | None = None,
    device: str | torch.device | None = None,
    precision: Precision = "auto",
) -> Model:
    """Create a model from a copy of any classifier. `load` then needs such a `module` too.

    The other arguments, the result and the exceptions are as for `from_checkpoint`.

    Args:
        module: The trained classifier, which is never changed.
        stages: The submodule that ends each stage. By default, one for each resolution.
        head: The linear layer that gives the logits. By default, the last one to run.
        short_side: By default, `image_size`.
    """
    name, names = validate_task_name(task), parse_class_names(classes)
    options = (image_size, short_side or image_size, squash, interpolation, mean, std)
    _create_preprocessing(*options)  # Validate the options before running the module.
    with translate_model_errors(
        f"The module {type(module).__name__}", image_size, SPLITTING_ADVICE
    ):
        module = copy_module(module)
        channels = count_input_channels(module, image_size)
        parts = find_split_points(
            module, image_size, head, stages and to_name_list(stages), channels
        )
        split_module = partial(
            split_at_points,
            module,
            image_size,
            parts,
            every_stage=bool(stages),
            input_channels=channels,
        )
        classifier = _expand_binary_head(
            split_and_verify(module, image_size, split_module, channels)
        )
    preprocessing = _create_preprocessing(*options, channels)
    if classifier.head and classifier.head.out_features != len(names):
        raise ModelError(
            f"The head has {classifier.head.out_features} outputs, for {len(names)} class names."
        )
    first_task = _create_imported_task(name, names, preprocessing)
    backbone = CUSTOM_MODULE_PREFIX + type(module).__name__
    return build_initial_model(backbone, preprocessing, classifier, first_task, device, precision)


def _expand_binary_head(classifier: SplitClassifier) -> SplitClassifier:
    """Turn a single logit z into (0, z), whose softmax is (1 - sigmoid(z), sigmoid(z))."""
    if classifier.head is None or classifier.head.out_features != 1:
        return classifier
    head = nn.utils.skip_init(nn.Linear, classifier.head.in_features, 2)
    weight, bias = F.pad(classifier.head.weight, (0, 0, 1, 0)), F.pad(classifier.head.bias, (1, 0))
    head.load_state_dict({"weight": weight, "bias": bias})
    return replace(classifier, head=head)


def _find_matching_architecture(
    architectures: list[Architecture],
    state_dicts: dict[str, Weights],
    class_count: int,
    image_size: int | None,
) -> tuple[Architecture, nn.Module, int, int]:
    """Return the architecture that the weights fit, its module, image size and input channels.

    timm and torchvision share some names, such as vgg16, and the weights determine which is meant.
    """
    tensors = [tensor for weights in state_dicts.values() for tensor in weights.values()]
    # Variants are built only if some tensor has their shape.
    has_gray_stem = any(tensor.ndim == 4 and tensor.shape[1] == 1 for tensor in tensors)
    has_one_logit = class_count == 2 and any(t.ndim > 1 and len(t) == 1 for t in tensors)
    variants = product(
        [3, 1] if has_gray_stem else [3], [2, 1] if has_one_logit else [class_count], architectures
    )
    errors = []
    for channels, logit_count, architecture in variants:
        size = architecture.native_size if image_size is None else image_size
        architecture.get_preprocessing(size)  # Validate the size before building.
        module = architecture.build(size, input_channels=channels, num_classes=logit_count)
        mismatches = {key: load_weights(module, weights) for key, weights in state_dicts.items()}
        matching_keys = [key for key, error in mismatches.items() if not error]
        if len(matching_keys) > 1:
            raise SettingsError(
                f"The checkpoint holds several state_dicts: {', '.join(map(repr, matching_keys))}. "
                "Choose one with --key (key= in Python)."
            )
        if matching_keys:
            load_weights(module, state_dicts[matching_keys[0]])
            return architecture, module, size, channels
        if (channels, logit_count) == (3, class_count):
            error = mismatches[max(state_dicts, key=lambda key: len(state_dicts[key]))]
            errors.append(
                f"{architecture.name} with {class_count} classes at {size} pixels: {error}"
            )
    raise ModelError(
        f"The checkpoint doesn't fit {'; or '.join(errors)}. Check the backbone's name, the number "
        "of class names and the image size. A changed architecture needs everlearn.from_module."
    )


def _create_preprocessing(
    size: int,
    short_side: int,
    squash: bool,
    interpolation: Interpolation,
    mean: Sequence[float],
    std: Sequence[float],
    input_channels: int = 3,
) -> Preprocessing:
    mean, std = (np.repeat(v, 3).tolist() if np.size(v) == 1 else v for v in (mean, std))
    preprocessing = validate_settings(
        Preprocessing,
        {
            "image_size": size,
            "short_side": short_side,
            "resize": "squash" if squash else "exact",
            "interpolation": interpolation,
            "normalisation": {"mean": mean, "std": std},
        },
    )
    if max(*preprocessing.normalisation.mean, *preprocessing.normalisation.std) > 1:
        raise SettingsError(f"mean and std must be at most 1, got {mean} and {std}. Divide by 255.")
    normalization = preprocessing.normalisation
    if input_channels == 1 and max(len({*normalization.mean}), len({*normalization.std})) > 1:
        raise SettingsError(
            f"The classifier has one input channel, so mean and std take one value each, "
            f"got {normalization.mean} and {normalization.std}."
        )
    return preprocessing


def _create_imported_task(name: str, classes: list[str], preprocessing: Preprocessing) -> Task:
    normalization = preprocessing.normalisation
    return Task(name=name, classes=classes, normalisation=normalization, method="imported")
