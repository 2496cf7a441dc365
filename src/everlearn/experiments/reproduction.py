"""The experiments of the AFA paper, and their published accuracies."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from everlearn.config import PathLike
from everlearn.data.image_folder import ImageFolderSource
from everlearn.data.official import OFFICIAL_DATASETS, AircraftLabels, open_official
from everlearn.data.types import DataSource
from everlearn.errors import DataError, SettingsError
from everlearn.experiments.comparison import compare
from everlearn.experiments.metrics import (
    ACCURACY_COLUMN,
    NEW_TASK_REFERENCE,
    OLD_TASK_REFERENCE,
    summarize_comparison,
)
from everlearn.experiments.records import Comparison

type PublishedAccuracies = dict[str, tuple[float, float]]
"""The accuracy on the old and the new task in percent, by method."""
type ReferenceGaps = list[float | None]
"""Points above `REFERENCE_METHODS` on the old and the new task, or None where one didn't run."""

REFERENCE_METHODS = OLD_TASK_REFERENCE, NEW_TASK_REFERENCE

TABLE_1: dict[str, PublishedAccuracies] = {
    "scenes": {
        "joint": (55.11, 62.93),
        "finetune": (51.28, 62.79),
        "lwf": (53.62, 63.51),
        "ebll": (54.33, 63.29),
        "ewc": (54.25, 61.34),
        "mas": (53.98, 61.87),
        "afa": (54.71, 63.88),
    },
    "birds": {
        "joint": (54.93, 56.88),
        "finetune": (42.94, 57.17),
        "lwf": (53.41, 57.42),
        "ebll": (54.17, 56.78),
        "ewc": (52.16, 54.57),
        "mas": (53.06, 54.26),
        "afa": (54.43, 57.84),
    },
    "flowers": {
        "joint": (56.26, 85.09),
        "finetune": (44.46, 85.30),
        "lwf": (54.64, 85.15),
        "ebll": (55.37, 84.36),
        "ewc": (53.81, 84.58),
        "mas": (54.90, 83.66),
        "afa": (55.21, 86.03),
    },
}

TABLE_2: dict[str, PublishedAccuracies] = {
    "scenes": {
        "joint": (84.75, 61.05),
        "finetune": (71.67, 60.37),
        "lwf": (79.58, 62.39),
        "ebll": (80.19, 61.57),
        "ewc": (78.89, 58.96),
        "si": (78.78, 58.88),
        "mas": (78.89, 58.51),
        "afa": (80.96, 63.73),
    },
    "birds": {
        "joint": (83.04, 56.42),
        "finetune": (65.41, 56.20),
        "lwf": (79.35, 55.89),
        "ebll": (80.09, 55.26),
        "ewc": (76.57, 55.07),
        "si": (76.50, 55.13),
        "mas": (76.63, 55.06),
        "afa": (81.15, 57.60),
    },
}


FIVE_TASKS = ("scenes", "birds", "flowers", "aircraft", "cars")
PAPER_METHODS = ("joint", "finetune", "lwf", "ebll", "ewc", "si", "mas", "afa")
ABLATIONS = (
    *("joint", "finetune", "lwf", "afa"),
    *("afa-adv", "afa-mmd"),  # Figure 6
    "afa:logits=l2",  # Section 5.8.2
    "afa:visual=l2",  # Figure 7
    "afa:semantic=l2",  # Figure 8
    "afa:semantic=adversarial",  # Section 5.8.4
    *("afa:discriminator_width=100", "afa:discriminator_width=900"),  # Section 5.4
)


@dataclass(frozen=True)
class Experiment:
    """One task sequence of the paper, with its methods and published accuracies."""

    tasks: tuple[str, ...]
    methods: tuple[str, ...]
    published: PublishedAccuracies
    from_imagenet: bool
    """ImageNet is the old task. Otherwise its head is dropped, and the first task is fine-tuned."""

    @property
    def name(self) -> str:
        """The task names, joined by hyphens."""
        return "-".join(("imagenet", *self.tasks) if self.from_imagenet else self.tasks)


RECIPES: dict[str, list[Experiment]] = {
    "table1": [
        Experiment((new_task,), tuple(table), table, True) for new_task, table in TABLE_1.items()
    ],
    "table2": [
        Experiment(("flowers", new_task), tuple(table), table, False)
        for new_task, table in TABLE_2.items()
    ],
    "five-tasks": [Experiment(FIVE_TASKS, PAPER_METHODS, {}, False)],
    "ablations": [
        Experiment((new_task,), ABLATIONS, table, True) for new_task, table in TABLE_1.items()
    ],
}


@dataclass(frozen=True)
class Reproduced:
    """An experiment and the comparison that reproduces it."""

    experiment: Experiment
    comparison: Comparison

    def compute_gaps(self) -> dict[str, ReferenceGaps]:
        """Return each method's gaps, from means over seeds. Empty for five-tasks."""
        if not self.experiment.published:
            return {}
        return _compute_gaps(
            {
                summary.method: [100 * each.mean for each in summary.final.values() if each]
                for summary in summarize_comparison(self.comparison)
            }
        )

    def build_table(self) -> tuple[list[str], list[list[str]]]:
        """Return a header and rows of final accuracies and gaps, each beside any published one."""
        published, gaps = self.experiment.published, self.compute_gaps()
        published_gaps, summaries = _compute_gaps(published), summarize_comparison(self.comparison)
        header = ["method"]
        for index, task in enumerate(summaries[0].final):
            header += (
                [task, "paper", f"vs {REFERENCE_METHODS[index]}", "paper"] if published else [task]
            )
        rows = []
        for summary in summaries:
            row = [name := summary.method]
            for index, actual in enumerate(summary.final.values()):
                row.append(ACCURACY_COLUMN.format_value(actual))
                if published:
                    row += [
                        _format_cell(published.get(name), index, ".2f"),
                        _format_cell(gaps[name], index, "+z.1f"),
                        _format_cell(published_gaps.get(name), index, "+z.2f"),
                    ]
            rows.append(row)
        return header, rows


def _compute_gaps(accuracies: Mapping[str, Sequence[float]]) -> dict[str, ReferenceGaps]:
    return {
        method: [
            values[index] - accuracies[reference][index] if reference in accuracies else None
            for index, reference in enumerate(REFERENCE_METHODS)
        ]
        for method, values in accuracies.items()
    }


def _format_cell(values: Sequence[float | None] | None, index: int, format_spec: str) -> str:
    return "-" if values is None or values[index] is None else format(values[index], format_spec)


def reproduce(
    recipe: str,
    data: Sequence[PathLike] | PathLike,
    out: PathLike,
    *,
    methods: Iterable[str] | None = None,
    new_task: str | None = None,
    download: bool = False,
    aircraft_labels: AircraftLabels = "variant",
    **options: Any,
) -> list[Reproduced]:
    """Run one of `RECIPES`, with AlexNet and the paper's preset unless `options` override them.

    Args:
        recipe: "table1", "table2", "five-tasks" or "ablations".
        data: The directories to search for each dataset. A dataset may be in its official
            layout, or a task directory with its name, such as "birds".
        out: The output directory. Each experiment gets a subdirectory.
        methods: Methods to run instead of the recipe's.
        new_task: Run only the experiment that ends with this task, such as "birds".
        download: Whether to download Flowers and Aircraft if they are missing.
        aircraft_labels: The label granularity of the Aircraft dataset.
        options: As for `compare`.

    Returns:
        One result for each experiment of the recipe.

    Raises:
        SettingsError: If `recipe` or `new_task` is unknown, or an option is invalid.
        DataError: If a dataset is missing.
        TrainingError: If a run fails.
    """
    if recipe not in RECIPES:
        raise SettingsError(f"recipe must be one of {', '.join(RECIPES)}, got {recipe!r}.")
    roots = [
        Path(root).expanduser()
        for root in ([data] if isinstance(data, str | os.PathLike) else data)
    ]
    experiments = [each for each in RECIPES[recipe] if new_task in (None, each.tasks[-1])]
    if not experiments:
        choices = ", ".join(experiment.tasks[-1] for experiment in RECIPES[recipe])
        raise SettingsError(f"new_task must be one of {choices} for {recipe}, got {new_task!r}.")
    names = dict.fromkeys(name for experiment in experiments for name in experiment.name.split("-"))
    sources = {name: _find_dataset(name, roots, download, aircraft_labels) for name in names}
    if "imagenet" in sources and methods is None and not sources["imagenet"].list_split("train"):
        raise DataError(
            f"{recipe} needs some ImageNet training images, in train/<wnid>/, for joint, ewc, mas "
            "and ebll. Add them, or select other methods with methods= (--methods)."
        )
    options = {"backbone": "alexnet", "preset": "paper"} | options
    requested_methods = None if methods is None else list(methods)
    return [
        Reproduced(
            experiment,
            compare(
                [sources[name] for name in experiment.tasks],
                requested_methods or experiment.methods,
                Path(out) / recipe / experiment.name,
                imagenet=sources["imagenet"] if experiment.from_imagenet else None,
                pretrained_task=experiment.from_imagenet,
                center_crop=True,
                finetune_first=not experiment.from_imagenet,
                **options,
            ),
        )
        for experiment in experiments
    ]


def _find_dataset(
    name: str, roots: list[Path], download: bool, aircraft_labels: AircraftLabels
) -> DataSource:
    for root in roots:
        if OFFICIAL_DATASETS[name].find_directory(root) or OFFICIAL_DATASETS[name].find_directory(
            root / name
        ):
            return open_official(name, root, aircraft_labels=aircraft_labels)
        if (root / name).is_dir():
            return ImageFolderSource(root / name)
    return open_official(name, roots[0], download=download, aircraft_labels=aircraft_labels)
