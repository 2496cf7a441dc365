"""The `methods`, `compare`, `reproduce` and `demo` commands."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import everlearn
from everlearn.cli.options import (
    DEFAULT_CREATION,
    DEFAULT_HARDWARE,
    DEFAULT_TRAINING,
    CreationOptions,
    Flag,
    HardwareOptions,
    JsonFlag,
    TrainingOptions,
    collect_set_options,
)
from everlearn.cli.output import (
    TerminalProgress,
    print_json,
    print_message,
    print_table,
)
from everlearn.errors import SettingsError
from everlearn.experiments.metrics import (
    build_summary_table,
    list_footnotes,
    summarize_comparison,
    summarize_increments,
)
from everlearn.experiments.records import Comparison
from everlearn.results import format_percent

DEMO_BACKBONE = "resnet18.a1_in1k"
DEMO_IMAGE_SIZE = 64


def methods(*, json: JsonFlag = False) -> None:
    """List the methods, with their options and defaults."""
    from everlearn.methods.registry import list_method_names, make_method

    instances = [make_method(name) for name in list_method_names()]
    if json:
        print_json([{"name": method.name, "options": asdict(method)} for method in instances])
        return
    for method in instances:
        print_message(method.name, style="bold")
        print_message(f"  {(method.__doc__ or '').strip().partition(chr(10))[0]}")
        if options := asdict(method):
            print_message(
                "  " + "  ".join(f"{name}={value}" for name, value in options.items()), style="dim"
            )


def compare(
    *data: Path,
    methods: str,
    out: Path,
    increments: int | None = None,
    seeds: int = 1,
    imagenet: Path | None = None,
    score_on: Literal["test", "validation"] = "test",
    finetune_first: Flag = False,
    json: JsonFlag = False,
    creation: CreationOptions = DEFAULT_CREATION,
    training: TrainingOptions = DEFAULT_TRAINING,
    hardware: HardwareOptions = DEFAULT_HARDWARE,
) -> None:
    """Compare methods on your data. Run it again to resume, or to add methods or seeds.

    Args:
        data: The tasks' directories, in training order.
        methods: Methods with any options, such as afa,lwf,ewc:strength=500,joint,duplicate.
            features always runs.
        out: The directory for the tables, the plots and report.html.
        increments: Cut one DATA into this many increments of classes, and learn them as one
            growing task. The methods may then include anacp and ranpac.
        seeds: The number of seeds.
        imagenet: Images of the pretrained task: test/ to score it, and train/ as its sample.
        score_on: validation leaves the test images unscored, for hyperparameter selection.
        finetune_first: Train the first task at strength 0, as the paper's sequences do.
    """
    from everlearn.experiments.results_directory import to_json_document

    options = collect_set_options(creation, training, hardware)
    if increments is not None:
        has_task_options = imagenet or finetune_first or score_on != "test" or options.pop("tune")
        if len(data) != 1 or has_task_options or options.pop("pretrained_task", False):
            raise SettingsError(
                "--increments takes one DATA, and none of --imagenet, --score-on, "
                "--finetune-first, --pretrained-task and --tune."
            )
        options |= {"increments": increments, "seeds": seeds}
        _compare_increments(data[0], _parse_methods(methods), out, json, options)
        return
    with TerminalProgress() as progress:
        comparison = everlearn.compare(
            data,
            _parse_methods(methods),
            out,
            seeds=seeds,
            imagenet=imagenet,
            score_on=score_on,
            finetune_first=finetune_first,
            progress=progress,
            **options,
        )
    if json:
        print_json(to_json_document(comparison))
    else:
        _print_comparison(comparison, out)


def _compare_increments(
    data: Path, methods: list[str], out: Path, json: bool, options: dict[str, Any]
) -> None:
    with TerminalProgress() as progress:
        comparison = everlearn.compare_increments(data, methods, out, progress=progress, **options)
    summary = summarize_increments(comparison)
    if json:
        print_json({"summary": summary, **comparison.model_dump()})
        return
    print_table(
        ["method", "seeds", "final", "average", "calibration error", "seconds", "stored MB"],
        (
            [
                row["method"],
                str(row["seeds"]),
                format_percent(row["final_accuracy"]),
                format_percent(row["average_accuracy"]),
                "-" if row["calibration_error"] is None else f"{row['calibration_error']:.3f}",
                f"{row['seconds']:.0f}",
                f"{row['stored_bytes'] / 1e6:.0f}",
            ]
            for row in summary
        ),
    )
    print_message("\nTest accuracy after the last increment, and its average over increments.")
    print_message(f"Plot: {out / 'accuracy.png'}")


def _print_comparison(comparison: Comparison, out: Path, with_gaps: bool = True) -> None:
    from everlearn.experiments.report.recommendation import recommend_method

    summaries = summarize_comparison(comparison)
    print_table(*build_summary_table(summaries, with_gaps))
    print_message(
        f"\nIn percent, on {comparison.setup.scored_on} images. "
        "± is the standard deviation over seeds."
    )
    for footnote in list_footnotes(summaries):
        print_message(footnote, style="yellow")
    print_message(recommend_method(comparison.setup, summaries).headline, style="bold")
    print_message(f"Report: {out / 'report.html'}")


def _parse_methods(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def reproduce(
    recipe: Literal["table1", "table2", "five-tasks", "ablations"],
    /,
    *,
    data: Annotated[list[Path], Parameter(negative="")],
    out: Path,
    backbone: str = "alexnet",
    image_size: int | None = None,
    methods: str | None = None,
    new_task: str | None = None,
    seeds: int = 1,
    download: Flag = False,
    aircraft_labels: Literal["variant", "family", "manufacturer"] = "variant",
    json: JsonFlag = False,
    training: TrainingOptions = DEFAULT_TRAINING,
    hardware: HardwareOptions = DEFAULT_HARDWARE,
) -> None:
    """Run an experiment of the AFA paper, and print its accuracies beside the published ones.

    The training options start from the preset paper, not from the defaults that they name.

    Args:
        recipe: The experiment to run.
        data: A directory with the datasets in their official layouts, or with task directories
            named scenes, birds, flowers, aircraft, cars and imagenet. Repeatable.
        out: The directory for each comparison's tables and report.
        backbone: The backbone. The paper uses alexnet.
        image_size: The input size in pixels. By default as for add: 224 for alexnet.
        methods: Methods to run instead of the recipe's.
        new_task: Run only the experiment that ends with this task, such as birds.
        seeds: The number of seeds.
        download: Download Flowers and Aircraft if they are missing.
        aircraft_labels: Label granularity. The paper names manufacturers; most work uses variants.
    """
    from everlearn.experiments.results_directory import to_json_document

    with TerminalProgress() as progress:
        results = everlearn.reproduce(
            recipe,
            data,
            out,
            methods=_parse_methods(methods) if methods else None,
            new_task=new_task,
            download=download,
            aircraft_labels=aircraft_labels,
            backbone=backbone,
            image_size=image_size,
            seeds=seeds,
            progress=progress,
            **collect_set_options(training, hardware),
        )
    if json:
        print_json(
            [
                {"experiment": r.experiment.name, "published": r.experiment.published}
                | {"gaps": r.compute_gaps()}
                | to_json_document(r.comparison)
                for r in results
            ]
        )
        return
    for result in results:
        print_message(result.experiment.name.replace("-", " → "), style="bold")
        print_table(*result.build_table())
        print_message("")
        directory = out / recipe / result.experiment.name
        _print_comparison(result.comparison, directory, with_gaps=not result.experiment.published)
        print_message("")
    print_message(
        "The paper's accuracies are for AlexNet on the full datasets. "
        "It gives the five tasks and the ablations only as plots."
    )


def demo(
    *, out: Path | None = None, json: JsonFlag = False, hardware: HardwareOptions = DEFAULT_HARDWARE
) -> None:
    """Show catastrophic forgetting, and afa-plus, on synthetic images. Takes a few minutes.

    Args:
        out: Keep the comparison and its report in this directory.
    """
    from everlearn.experiments.demo_data import DEMO_TASKS
    from everlearn.experiments.metrics import (
        compute_final_mean,
        compute_forgetting,
        get_final_accuracies,
        get_initial_accuracies,
    )
    from everlearn.experiments.results_directory import to_json_document

    names = [task.name for task in DEMO_TASKS]
    with TerminalProgress() as progress, tempfile.TemporaryDirectory() as temporary_directory:
        progress.note(f"Learning {', then '.join(names)}, each without the images of those before.")
        comparison = everlearn.compare(
            DEMO_TASKS,
            ["finetune", "afa-plus"],
            out or temporary_directory,
            backbone=DEMO_BACKBONE,
            image_size=DEMO_IMAGE_SIZE,
            pretrained_task=False,
            progress=progress,
            **collect_set_options(hardware),
        )
    if json:
        print_json(to_json_document(comparison))
        return

    rows = []
    for run in sorted(comparison.runs, key=compute_final_mean):
        initial, final = get_initial_accuracies(run), get_final_accuracies(run)
        changes = [
            f"{format_percent(initial[name])} → {format_percent(final[name])}" for name in names
        ]
        rows.append(
            [
                run.method,
                *changes,
                format_percent(compute_final_mean(run)),
                format_percent(compute_forgetting(run)),
            ]
        )
    print_message("\nTest accuracy just after each task was learned → at the end\n", style="bold")
    print_table(["method", *names, "mean", "forgetting"], rows)
    print_message(
        "\nfeatures never trains the backbone, and finetune trains it with no protection."
    )
    print_message("Next, your own images: everlearn add my-model path/to/images")
