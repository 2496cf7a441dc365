"""The public `Model`, and the functions that create and load one."""

import dataclasses
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from everlearn import class_operations
from everlearn.classifier import (
    Classifier,
    UnreadableHandler,
    check_prediction_options,
    report_unreadable,
    to_name_list,
)
from everlearn.config import (
    DEFAULT_BACKBONE,
    DEFAULT_MAX_DROP,
    DEFAULT_MAX_INT8_DROP,
    DEFAULT_METHOD,
    PathLike,
    Precision,
    Preset,
    make_training_config,
)
from everlearn.data.examples import iter_examples
from everlearn.data.image_inputs import ImageInput
from everlearn.data.preprocessing import Preprocessing
from everlearn.data.sources import Data, make_reusable, open_source
from everlearn.data.types import LayoutOptions, SkippedFile
from everlearn.errors import SettingsError
from everlearn.inference.evaluation import evaluate_baseline, evaluate_source
from everlearn.inference.predictor import Predictor
from everlearn.inference.significance import compare_evaluations
from everlearn.methods.base import Method
from everlearn.methods.registry import make_method
from everlearn.model_state import ModelState
from everlearn.network.factory import find_architectures
from everlearn.network.multi_head import MultiHeadNetwork, move_to_device
from everlearn.network.splitting import SplitClassifier
from everlearn.onnx_export import export_onnx
from everlearn.onnx_int8 import Int8Check
from everlearn.progress import SILENT, Progress
from everlearn.results import Added, Calibrated, Embedded, Evaluation, Exported
from everlearn.storage.history import read_version
from everlearn.storage.manifest import Manifest, Task
from everlearn.storage.model_directory import read_model, write_model
from everlearn.storage.serialization import add_module_signature, deserialize_model, serialize_model
from everlearn.task_operations import calibrate_task, remove_task, rename_task
from everlearn.training.add_task import AddTaskOptions, add_task
from everlearn.utils.distributed import join_process_group
from everlearn.utils.memory import translate_out_of_memory


@translate_out_of_memory()
def create(
    backbone: str = DEFAULT_BACKBONE,
    *,
    image_size: int | None = None,
    pretrained: bool = True,
    pretrained_task: bool = True,
    center_crop: bool = False,
    device: str | torch.device | None = None,
    precision: Precision = "auto",
) -> Model:
    """Create a model from a timm or torchvision backbone.

    Args:
        backbone: The architecture's name. The prefix "torchvision/" selects that library.
        image_size: The side of the network's square input, by default one that suits `backbone`.
        pretrained: Download the published weights. Otherwise they are random.
        pretrained_task: Keep the backbone's ImageNet head, if it has one, as the task "imagenet".
        center_crop: Use the backbone's published crop instead of each image's whole frame.
        device: By default the accelerator, if there is one.
        precision: "auto" is bfloat16 where the hardware has it, and float32 elsewhere.

    Returns:
        A model with no task other than "imagenet".

    Raises:
        ModelError: If the backbone is unknown, can't be downloaded or can't be split into stages.
        SettingsError: If `image_size`, `device` or `precision` is invalid.
    """
    architecture = find_architectures(backbone)[0]
    with_head = pretrained and pretrained_task
    classifier, size = architecture.create_backbone(image_size, pretrained, with_head)
    preprocessing = architecture.get_preprocessing(size)
    if not center_crop:
        preprocessing = preprocessing.with_whole_frame()
    task = architecture.create_imagenet_task(preprocessing) if with_head else None
    return build_initial_model(backbone, preprocessing, classifier, task, device, precision)


def build_initial_model(
    backbone: str,
    preprocessing: Preprocessing,
    classifier: SplitClassifier,
    task: Task | None,
    device: str | torch.device | None,
    precision: Precision,
) -> Model:
    """Return a model's first revision, in which `classifier`'s head, if any, predicts `task`."""
    tasks, heads = ([task], [classifier.head]) if task and classifier.head else ([], [])
    manifest = Manifest(
        backbone=backbone,
        parts=classifier.parts,
        output_layers=list(classifier.output_layers),
        input_channels=classifier.backbone.input_channels,
        preprocessing=preprocessing,
        tasks=tasks,
        revisions=[uuid.uuid4().hex],
    )
    network = move_to_device(MultiHeadNetwork(classifier.backbone, heads), device, precision)
    return Model(ModelState(manifest, network, {}))


@translate_out_of_memory()
def load(
    path: PathLike,
    *,
    version: str | None = None,
    module: nn.Module | None = None,
    device: str | torch.device | None = None,
    precision: Precision = "auto",
) -> Model:
    """Load a saved model. This runs no code from its directory and downloads nothing.

    Args:
        path: The model directory.
        version: The id of a kept version, as `history` lists it, or "previous". By default the
            current one.
        module: For a model made by `from_module`, a module of the same architecture.
        device: By default the accelerator, if there is one.
        precision: "auto" is bfloat16 where the hardware has it, and float32 elsewhere.

    Returns:
        That version of the model.

    Raises:
        ModelError: If the model is missing, damaged or of a newer format, or `module` differs.
        SettingsError: If `device` or `precision` is invalid.
    """
    directory = Path(path).expanduser()
    manifest, content = (
        read_model(directory) if version is None else read_version(directory, version)
    )
    return load_from_bytes(manifest, content, module=module, device=device, precision=precision)


def load_from_bytes(
    manifest: Manifest,
    content: bytes,
    *,
    module: nn.Module | None = None,
    device: str | torch.device | None = None,
    precision: Precision = "auto",
) -> Model:
    """Return the model of `manifest` and its safetensors `content`. Options are as for `load`."""
    network, states = deserialize_model(manifest, content, module)
    return Model(ModelState(manifest, move_to_device(network, device, precision), states))


class Model(Classifier):
    """One backbone and a linear head for each task. Get one from `create` or `load`.

    Each operation replaces `state` and never changes it in place. So a call that raises leaves the
    model as it was, and `copy.copy` is a free snapshot. Calls that run the network raise
    `OutOfMemory` if an allocation fails.
    """

    def __init__(self, state: ModelState) -> None:
        self.state = state

    def __repr__(self) -> str:
        return f"Model(backbone={self.manifest.backbone!r}, tasks={list(self.tasks)})"

    @property
    def predictor(self) -> Predictor:
        """The runtime for the current state."""
        return self.state.predictor

    @property
    def network(self) -> MultiHeadNetwork:
        """The module that maps normalized images to each task's logits."""
        return self.state.network

    @property
    def manifest(self) -> Manifest:
        """Everything about the model but its tensors."""
        return self.state.manifest

    @translate_out_of_memory()
    def add(
        self,
        task: str,
        data: Data,
        *,
        extend: bool = False,
        replace: bool = False,
        image_directory: PathLike | None = None,
        label_column: str | None = None,
        leaf_classes: bool = False,
        method: str | Method = DEFAULT_METHOD,
        strength: float | None = None,
        preset: Preset = "default",
        samples: Mapping[str, Data] | None = None,
        unprotected: str | Iterable[str] = (),
        tune: bool = False,
        force: bool = False,
        check: Mapping[str, Data] | None = None,
        max_drop: float = DEFAULT_MAX_DROP,
        resume: PathLike | None = None,
        distributed: bool = False,
        progress: Progress = SILENT,
        **settings: Any,
    ) -> Added:
        """Learn a new task, or extend an existing one, from labeled images.

        Args:
            task: The task's name.
            data: A directory, zip file or label file; a torch or Hugging Face dataset; pairs of
                image and label; or a dict of those for "train" and "val".
            extend: `task` exists, and `data` holds new classes or more images of known ones.
            replace: In an extension, the classes in `data` forget their earlier images.
            image_directory: The directory of the images, where `data` leaves it ambiguous.
            label_column: The column of a label file or Hugging Face dataset to take labels from.
            leaf_classes: Make each leaf directory a class, instead of each top-level one.
            method: A name, a name with options such as "ewc:fisher=exact", or a `Method`.
            strength: The regularization strength: higher forgets less and learns less.
            preset: The training config that `settings` override.
            samples: Training images of old tasks, by task, for a method that needs them.
            unprotected: Old tasks that the method need not protect.
            tune: Choose the learning rate and the strength on the validation images.
            force: Accept a task at chance level, class names that differ only in spelling, or an
                extension that doesn't fit the task's statistics or intensity range.
            check: Test images of old tasks, by task, to evaluate before and after.
            max_drop: Reject the task if a checked accuracy, from 0 to 1, falls by more.
            resume: The directory that this model will be saved to. Checkpoints are kept there
                until then, from which the same call continues after an interruption.
            distributed: Share the work with the other ranks, which must make the same call.
            progress: Receives progress, notes and each epoch's metrics.
            settings: Fields of `everlearn.config.TrainingConfig`, such as `epochs` and `seed`.

        Returns:
            The classes, the validation accuracy and the effect on old tasks.

        Raises:
            DataError: If `data` can't be read as two or more classes, or one in an extension.
            SettingsError: If an option is invalid, or the method can't protect an old task.
            TrainingError: If training diverges, ends at chance level or exceeds `max_drop`.
        """
        if not 0 <= max_drop < 1:
            raise SettingsError(f"max_drop must be in [0, 1), got {max_drop}. 0.02 is 2 points.")
        options = AddTaskOptions(
            task=task,
            extend=extend,
            replace=replace,
            method=make_method(method, **({} if strength is None else {"strength": strength})),
            config=make_training_config(preset, **settings),
            source=open_source(data, LayoutOptions(image_directory, label_column, leaf_classes)),
            samples=samples or {},
            unprotected=to_name_list(unprotected),
            tune=tune,
            force=force,
            check={name: make_reusable(images) for name, images in (check or {}).items()},
            max_drop=max_drop,
            resume=None if resume is None else Path(resume).expanduser(),
        )
        self.network.eval()
        with join_process_group(self.network.device if distributed else None):
            self.state, added = add_task(self.state, options, progress)
        return added

    @translate_out_of_memory()
    def embed(
        self,
        images: ImageInput | Iterable[ImageInput],
        *,
        pooled: bool = False,
        on_unreadable: UnreadableHandler = None,
        progress: Progress = SILENT,
    ) -> Embedded:
        """Return each image's embedding, under the first task's preprocessing.

        With `pooled`, return the descriptors that the default heads read. The other arguments and
        the exceptions are as for `predict`.
        """
        examples, skipped = list(iter_examples(images)), list[SkippedFile]()
        predictor, backbone = self.predictor, self.network.backbone
        width = backbone.descriptor_dim if pooled else backbone.embedding_dim
        embeddings, paths = np.empty((len(examples), width), np.float32), list[str | None]()
        normalization = next(iter(self.manifest.tasks), self.manifest.preprocessing).normalisation
        for batch, decoded in predictor.iter_batches(examples, skipped, progress):
            report_unreadable(skipped, on_unreadable)
            descriptors = predictor.compute_descriptors(
                predictor.crop_images(decoded), normalization
            )
            embeddings[len(paths) :][: len(batch)] = descriptors[:, :width].cpu().numpy()
            paths += [example.path for example in batch]
        report_unreadable(skipped, on_unreadable)
        return Embedded(paths, embeddings[: len(paths)])

    @translate_out_of_memory()
    def evaluate(
        self,
        data: Data,
        task: str | None = None,
        *,
        baseline: Model | None = None,
        ood_threshold: float = 0.0,
        image_directory: PathLike | None = None,
        label_column: str | None = None,
        leaf_classes: bool = False,
        progress: Progress = SILENT,
    ) -> Evaluation:
        """Measure a task's accuracy on labeled images. The other options are as for `add`.

        Args:
            data: Its test split is used, or else its validation split, or else all of it.
            task: By default, the task that has `data`'s name or its classes.
            baseline: Another model or version, to compare with on the same images.
            ood_threshold: As for `predict`. Classes that the task lacks measure its rejections.

        Returns:
            Task-aware and task-agnostic accuracy, the calibration error and each class's recall.

        Raises:
            DataError: If `data` has no readable image of the task's classes.
            SettingsError: If `task` is unknown or ambiguous.
        """
        source = open_source(data, LayoutOptions(image_directory, label_column, leaf_classes))
        check_prediction_options(1, ood_threshold)
        result = evaluate_source(self.predictor, source, task, progress, ood_threshold)
        if baseline is None:
            return result
        earlier = evaluate_baseline(baseline.predictor, source, result.task, progress)
        return dataclasses.replace(result, baseline=compare_evaluations(result, earlier))

    @translate_out_of_memory()
    def calibrate(
        self,
        data: Data,
        task: str | None = None,
        *,
        image_directory: PathLike | None = None,
        label_column: str | None = None,
        leaf_classes: bool = False,
        progress: Progress = SILENT,
    ) -> Calibrated:
        """Give a task class statistics, so that `predict` can infer it and `add` can extend it.

        `data` needs a few images of each class, and its validation split sets the temperature.
        The other arguments and the exceptions are as for `evaluate`.

        Returns:
            The image count, the temperature and the classes that still have no image.
        """
        source = open_source(data, LayoutOptions(image_directory, label_column, leaf_classes))
        self.state, result = calibrate_task(self.state, source, task, progress)
        return result

    def rename(self, task: str, new_name: str) -> None:
        """Rename `task`. Raises SettingsError if it is unknown, or `new_name` is empty or taken."""
        self.state = rename_task(self.state, task, new_name)

    def remove(self, task: str) -> None:
        """Remove `task`'s head and class means. Raises SettingsError if it is unknown."""
        self.state = remove_task(self.state, task)

    def remove_classes(self, task: str, classes: str | Iterable[str]) -> None:
        """Remove `classes` from `task`. The other classes' logits are unchanged.

        Raises:
            SettingsError: If a name is unknown, or fewer than two classes would remain.
        """
        self.state = class_operations.remove_classes(self.state, task, to_name_list(classes))

    def rename_class(self, task: str, name: str, new_name: str) -> None:
        """Rename a class. Raises SettingsError if it is unknown, or `new_name` is invalid."""
        self.state = class_operations.rename_class(self.state, task, name, new_name)

    @translate_out_of_memory()
    def merge_classes(
        self, task: str, classes: str | Iterable[str], into: str, *, force: bool = False
    ) -> None:
        """Make `classes` one class, and build `task`'s head anew from its statistics.

        Args:
            task: The task's name.
            classes: The classes to merge.
            into: The merged class's name. If `task` has that class, it is merged too.
            force: Accept an imported task that was calibrated on few images.

        Raises:
            SettingsError: If a name is unknown, fewer than two classes would be merged or would
                remain, or `task` has no class statistics.
        """
        names = to_name_list(classes)
        self.state = class_operations.merge_classes(self.state, task, names, into, force)

    @translate_out_of_memory()
    def export(
        self,
        file: PathLike,
        *,
        int8: bool = False,
        check: Data | None = None,
        task: str | None = None,
        max_drop: float = DEFAULT_MAX_INT8_DROP,
        image_directory: PathLike | None = None,
        label_column: str | None = None,
        leaf_classes: bool = False,
        progress: Progress = SILENT,
    ) -> Exported:
        """Write every task to the ONNX `file`, and return its outputs and size.

        Args:
            file: The .onnx file to write.
            int8: Quantize the backbone to 8 bits, which needs `check`.
            check: Labeled images on which the int8 file is compared with float32. The layout
                options are as for `add`.
            task: The task of `check`, by default as for `evaluate`.
            max_drop: Write no int8 file if its accuracy, from 0 to 1, is lower by more.
            progress: Receives progress.

        Raises:
            ModelError: If the export fails, its outputs differ, or int8 exceeds `max_drop`.
            SettingsError: If an option is invalid, or the extra `everlearn[onnx]` is missing.
        """
        if int8 != (check is not None):
            raise SettingsError(
                "--int8 and --check DATA go together (int8=True and check= in Python): an int8 "
                "file is written only once it is compared with float32 on labeled images."
            )
        layout = LayoutOptions(image_directory, label_column, leaf_classes)
        int8_check = (
            None if check is None else Int8Check(open_source(check, layout), task, max_drop)
        )
        return export_onnx(self.state, file, int8_check, progress)

    @translate_out_of_memory()
    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model directory atomically, keeping the previous version for `undo`.

        Args:
            path: A new or empty directory, or one with an earlier state of this model.
            overwrite: Also replace another model, or a later state of this one.

        Raises:
            ModelError: If `path` holds something else, or can't be written.
        """
        states = add_module_signature(self.manifest, self.network, self.state.states)
        content = serialize_model(self.network, states)
        write_model(Path(path).expanduser(), self.manifest, content, overwrite=overwrite)
