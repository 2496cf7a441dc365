"""Finding wrong labels and near-duplicates in a task's images, before any training."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from everlearn.config import DEFAULT_BACKBONE, PathLike, Precision, TrainingConfig
from everlearn.data.reading import read_task
from everlearn.data.sources import Data, open_source
from everlearn.data.splits import assign_folds
from everlearn.data.types import LayoutOptions
from everlearn.inference.calibration import fit_temperature
from everlearn.inference.evaluation import compute_fraction
from everlearn.methods import LDA
from everlearn.model import create
from everlearn.network.multi_head import compute_logits
from everlearn.progress import SILENT, Progress
from everlearn.reports.audit import write_audit_report
from everlearn.results import Audit, SuspectedLabel
from everlearn.storage.atomic_io import validate_output_path
from everlearn.training.probe import Probe
from everlearn.training.trainer import TaskTrainer
from everlearn.training.validation import FOLD_COUNT
from everlearn.utils.memory import translate_out_of_memory

# The prior: this fraction of the labels is wrong, and names one of a few plausible classes.
WRONG_LABEL_PRIOR, MAX_PLAUSIBLE_CLASSES = 0.05, 10
ROUND_COUNT = 2


@translate_out_of_memory()
def audit(
    data: Data,
    *,
    report: PathLike | None = None,
    backbone: str = DEFAULT_BACKBONE,
    image_size: int | None = None,
    image_directory: PathLike | None = None,
    label_column: str | None = None,
    leaf_classes: bool = False,
    device: str | torch.device | None = None,
    precision: Precision = "auto",
    progress: Progress = SILENT,
) -> Audit:
    """Find likely wrong labels and near-duplicates among the training and validation images.

    Args:
        data: Labeled images, as for `Model.add`. The other options are as there and for `create`.
        report: An HTML file to write, with the images.

    Returns:
        The suspected labels and the groups of copies.

    Raises:
        DataError: If `data` can't be read as two or more classes.
        SettingsError: If an option is invalid.
    """
    report_file = None if report is None else validate_output_path(report, ".html")
    source = open_source(data, LayoutOptions(image_directory, label_column, leaf_classes))
    state = create(
        backbone, image_size=image_size, pretrained_task=False, device=device, precision=precision
    ).state
    task = read_task(source, state.manifest.preprocessing, progress)
    config = TrainingConfig(validation=0)
    trainer = TaskTrainer(state, source.name, task, config, progress, cache_features=False)
    images, labels = trainer.loader.images, trainer.labels
    probabilities, is_scored, is_suspect = find_suspects(trainer.get_probe(LDA()))
    confidence, predictions = probabilities.max(dim=1)
    suspects = [
        SuspectedLabel(
            path=images.paths[index],
            label=task.classes[labels[index]],
            suggested_label=task.classes[predictions[index]],
            probability=confidence[index].item(),
            label_probability=probabilities[index, labels[index]].item(),
        )
        for index in is_suspect.nonzero()[:, 0].tolist()
    ]
    copies = defaultdict(list)
    for path, group in zip(images.paths, trainer.split.groups.tolist(), strict=True):
        copies[group].append(path)
    result = Audit(
        images=len(images),
        classes=task.classes,
        accuracy=compute_fraction((predictions == labels)[is_scored]) if is_scored.any() else None,
        suspected_label_errors=sorted(suspects, key=lambda suspect: suspect.label_probability),
        duplicates=[paths for paths in copies.values() if len(paths) > 1],
        skipped=task.skipped,
    )
    if report_file:
        write_audit_report(result, source, report_file)
    return result


def find_suspects(probe: Probe) -> tuple[Tensor, Tensor, Tensor]:
    """Return cross-validated probabilities, and masks of the scored and of the suspect images.

    An image is suspect where a wrong label explains it better than a hard image does. The second
    round leaves out the first one's suspects, which would blur their classes.
    """
    labels, groups, class_count = probe.labels, probe.split.groups, probe.class_count
    folds, is_suspect = assign_folds(labels, groups, FOLD_COUNT), torch.zeros(len(labels)).bool()
    max_ratio = WRONG_LABEL_PRIOR / min(class_count - 1, MAX_PLAUSIBLE_CLASSES)
    for _ in range(ROUND_COUNT):
        logits, is_scored = torch.zeros(len(labels), class_count), torch.zeros_like(is_suspect)
        for fold in range(FOLD_COUNT):
            is_train = (folds != fold) & ~is_suspect
            # An image is judged only if its class has others to be compared with.
            is_held_out = (folds == fold) & torch.isin(labels, labels[is_train])
            if is_held_out.any() and len(labels[is_train].unique()) > 1:
                head = probe.fit(is_train.nonzero()[:, 0], probe.config)
                logits[is_held_out] = compute_logits(head, probe.descriptors[is_held_out]).cpu()
                is_scored |= is_held_out
        temperature = fit_temperature(logits[is_scored], labels[is_scored], noise=WRONG_LABEL_PRIOR)
        log_probabilities = (logits / temperature).log_softmax(dim=1)
        log_ratios = log_probabilities.gather(1, labels[:, None])[:, 0] - log_probabilities.amax(1)
        is_suspect = log_ratios < math.log(max_ratio)
    return log_probabilities.exp(), is_scored, is_suspect
