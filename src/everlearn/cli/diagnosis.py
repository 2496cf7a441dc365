"""The `evaluate` and `audit` commands, which show where a model or its labels are wrong."""

from dataclasses import asdict
from pathlib import Path

import everlearn
from everlearn.cli.options import (
    DEFAULT_DATA_OPTIONS,
    DEFAULT_HARDWARE,
    DataOptions,
    HardwareOptions,
    JsonFlag,
    collect_set_options,
)
from everlearn.cli.output import (
    TerminalProgress,
    print_json,
    print_message,
    print_table,
    warn_duplicates,
    warn_skipped,
)
from everlearn.config import DEFAULT_BACKBONE, PLOT_SUFFIXES
from everlearn.data.sources import open_source
from everlearn.results import (
    BaselineComparison,
    ClassScore,
    UnknownClasses,
    format_accuracy,
    format_count,
    format_interval,
    format_names,
    format_percent,
)
from everlearn.storage.atomic_io import validate_output_path
from everlearn.storage.history import PREVIOUS_VERSION, history

MAX_LISTED_IMAGES = 20


def evaluate(
    model: Path,
    data: Path,
    /,
    *,
    task: str | None = None,
    report: Path | None = None,
    baseline: str | None = None,
    confusion: Path | None = None,
    ood_threshold: float = 0.0,
    json: JsonFlag = False,
    layout: DataOptions = DEFAULT_DATA_OPTIONS,
    hardware: HardwareOptions = DEFAULT_HARDWARE,
) -> None:
    """Measure a task's accuracy on labeled images, and each class's precision and recall.

    Args:
        model: The model directory.
        data: A directory of class directories, or a label file. Its test split is used
            where it has one.
        task: The task. By default the one named like DATA, or the one with its classes.
        report: Write an HTML page with the confusion matrix, and wrong images under heatmaps.
        baseline: Compare with another model directory, or with a kept version: previous, or an id
            that info lists.
        confusion: Draw the confusion matrix in this PNG, SVG or PDF file.
        ood_threshold: As for predict. Classes that the task doesn't have measure its rejections.
    """
    source = open_source(data, layout)
    if confusion:
        validate_output_path(confusion, *PLOT_SUFFIXES)
    if report:
        validate_output_path(report, ".html")
    options, other = collect_set_options(hardware), None
    if baseline in (PREVIOUS_VERSION, *(version.id for version in history(model))):
        other = everlearn.load(model, version=baseline, **options)
    elif baseline is not None:
        other = everlearn.load(baseline, **options)
    loaded = everlearn.load(model, **options)
    with TerminalProgress() as progress:
        result = loaded.evaluate(
            source, task, baseline=other, ood_threshold=ood_threshold, progress=progress
        )
        if report:
            everlearn.write_evaluation_report(loaded, result, source, report, progress=progress)
    warn_skipped(result.skipped)
    warn_duplicates(result.duplicates, "in the training split too, which inflates the accuracy")
    if confusion:
        everlearn.draw_confusion(result, confusion)
    if json:
        print_json(asdict(result))
        return
    ranked = sorted(result.classes, key=lambda score: -score.accuracy)
    print_table(
        ["class", "most confused with", "images", "precision", "F1", "recall"],
        map(_format_class_row, ranked),
        text_column_count=2,
    )
    accuracy = format_accuracy(result.accuracy, result.images)
    print_message(f"\n{result.task}: accuracy {accuracy} on {result.images} images.")
    balanced = format_interval(result.balanced_accuracy, result.balanced_accuracy_interval)
    print_message(f"Balanced accuracy: {balanced}.")
    if result.accuracy_without_task is not None:
        print_message(
            "With the task inferred (task-agnostic): "
            f"{format_accuracy(result.accuracy_without_task, result.images)}, "
            f"as {format_percent(result.sent_to_own_task)} of the images are sent to it."
        )
    print_message(f"Expected calibration error: {result.calibration_error:.3f}.")
    if result.unknown:
        _print_unknown_classes(result.unknown)
    if result.baseline:
        _print_baseline(result.baseline)
    if report:
        print_message(f"Report: {report}")
    elif result.wrong_images:
        print_message("--report FILE.html shows the wrong images, and --json lists them.")


def _print_baseline(baseline: BaselineComparison) -> None:
    print_message(
        f"\nAgainst version {baseline.version}, on {format_count(baseline.images, 'image')}: "
        f"{baseline.baseline_accuracy:.1%} → {baseline.accuracy:.1%}, with {len(baseline.fixed)} "
        f"fixed and {len(baseline.broken)} broken. That "
        f"{'exceeds' if baseline.exceeds_noise else 'is within'} noise "
        f"(p = {baseline.p_value:.2g})."
    )
    for image in baseline.broken[:MAX_LISTED_IMAGES]:
        print_message(f"  Broken: {image.path}, {image.label} as {image.predicted_label}")


def _print_unknown_classes(unknown: UnknownClasses) -> None:
    print_message(
        f"\nThe accuracy leaves out {format_count(unknown.images, 'image')} of classes that the "
        f"task doesn't have: {format_names(unknown.classes)}.",
        style="yellow",
    )
    print_message(
        f"The out-of-distribution score detects them with an AUROC of {unknown.auroc:.3f}."
    )
    print_table(
        ["--ood-threshold", "known rejected", "unknown rejected"],
        (
            [f"{rates.threshold:.4g}", format_percent(rates.known), format_percent(rates.unknown)]
            for rates in [unknown.rejection, *unknown.alternatives]
        ),
        text_column_count=1,
    )


def _format_class_row(score: ClassScore) -> list[str]:
    mistakes = [f"{label} ({count})" for label, count in score.mistaken_for.items()]
    return [
        score.label,
        next(iter(mistakes), "-"),
        str(score.images),
        format_percent(score.precision),
        format_percent(score.f1),
        format_accuracy(score.accuracy, score.images),
    ]


def audit(
    data: Path,
    /,
    *,
    report: Path | None = None,
    backbone: str = DEFAULT_BACKBONE,
    image_size: int | None = None,
    json: JsonFlag = False,
    layout: DataOptions = DEFAULT_DATA_OPTIONS,
    hardware: HardwareOptions = DEFAULT_HARDWARE,
) -> None:
    """Find likely wrong labels and near-duplicates, before training.

    Args:
        data: As for add. Its test split isn't read.
        report: Write an HTML page with the images.
        backbone: The backbone that embeds the images.
        image_size: The side of its square input. By default as for add.
    """
    source = open_source(data, layout)
    with TerminalProgress() as progress:
        result = everlearn.audit(
            source,
            report=report,
            backbone=backbone,
            image_size=image_size,
            progress=progress,
            **collect_set_options(hardware),
        )
    warn_skipped(result.skipped)
    if json:
        print_json(asdict(result))
        return
    if suspects := result.suspected_label_errors:
        print_table(
            ["image", "label", "suggested label", "probability"],
            ([s.path, s.label, s.suggested_label, format_percent(s.probability)] for s in suspects),
            text_column_count=3,
        )
    for paths in result.duplicates[:MAX_LISTED_IMAGES]:
        print_message(f"Copies: {format_names(paths)}")
    print_message(
        f"\nIn {format_count(result.images, 'image')}: "
        f"{format_count(len(suspects), 'suspected label')} and "
        f"{format_count(len(result.duplicates), 'photo')} with copies. The cross-validated "
        f"accuracy is {format_percent(result.accuracy)}."
    )
    print_message(f"Report: {report}" if report else "--report FILE.html shows the images.")
