"""Accuracy plots by task and method, after Figures 4 to 8 of the AFA paper."""

import math
from collections.abc import Callable
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from everlearn.experiments.metrics import (
    NEW_TASK_REFERENCE,
    MeanStd,
    compute_forgetting,
    find_run,
    get_initial_accuracies,
    summarize_comparison,
)
from everlearn.experiments.records import Comparison, Run
from everlearn.experiments.report.style import add_legend, assign_method_styles, set_task_ticks
from everlearn.plotting import (
    AXIS_COLOR,
    FIGURE_WIDTH,
    GRID_COLOR,
    MUTED_COLOR,
    TEXT_COLOR,
    set_row_labels,
    shorten_name,
)

ROW_HEIGHT = 0.25
MAX_COLUMNS = 6
VALUE_LABEL_WIDTH = 0.052
"""The width of the value before each bar, as a fraction of the table's width."""


def plot_final_accuracy(comparison: Comparison) -> Figure:
    """Plot final accuracies as a table of bars, with a row for each method (Figure 4)."""
    setup, ranked = comparison.setup, summarize_comparison(comparison)
    styles = assign_method_styles(comparison)
    colors = [styles[summary.method].color for summary in ranked]
    titles = {setup.pretrained.name: setup.pretrained.name} if setup.pretrained else {}
    titles |= {task.name: f"{n}. {task.name}" for n, task in enumerate(setup.tasks, start=1)}
    band_count = math.ceil(len(titles) / MAX_COLUMNS)
    column_count = math.ceil(len(titles) / band_count)
    indent = VALUE_LABEL_WIDTH * column_count

    figure = Figure((FIGURE_WIDTH, band_count * (0.5 + ROW_HEIGHT * len(ranked))))
    for band_index, axes in enumerate(figure.subplots(band_count, squeeze=False).flat):
        for column_index, task in enumerate(
            list(titles)[band_index * column_count :][:column_count]
        ):
            mean_stds = [summary.final.get(task) for summary in ranked]
            _draw_bar_column(axes, column_index + indent, 1 - indent, mean_stds, colors)
            axes.text(
                column_index + indent,
                -0.8,
                shorten_name(titles[task], 90 // column_count),
                size=8.5,
            )
        set_row_labels(axes, (summary.method for summary in ranked))
        axes.set(xlim=(0, column_count), xticks=[], frame_on=False)
    return figure


def _draw_bar_column(
    axes: Axes, left: float, length: float, mean_stds: list[MeanStd | None], colors: list[str]
) -> None:
    """Draw bars that are `length` long at 100%, each preceded by its value."""
    means = {row_index: mean_std.mean for row_index, mean_std in enumerate(mean_stds) if mean_std}
    draw_bars = partial(axes.hlines, list(means), left, linewidth=9)
    draw_bars(left + length, colors=GRID_COLOR)
    draw_bars(
        [left + length * mean for mean in means.values()],
        colors=[colors[row_index] for row_index in means],
    )
    for row_index, mean in means.items():
        value = f"{100 * mean:.1f} "
        axes.text(left, row_index, value, ha="right", va="center_baseline", size=8, in_layout=False)


def plot_sequence_metrics(comparison: Comparison) -> Figure | None:
    """Plot forgetting and new-task gain after each task (Figure 5), if there are two or more."""
    if len(comparison.setup.tasks) < 2:
        return None

    def compute_gain(run: Run, stage_index: int) -> float | None:
        finetune = find_run(comparison, NEW_TASK_REFERENCE, run.seed)
        if finetune is None:
            return None
        task = run.stages[stage_index].task
        return get_initial_accuracies(run)[task] - get_initial_accuracies(finetune)[task]

    panels: dict[str, Callable[[Run, int], float | None]] = {
        "Mean drop on earlier tasks, after each task": compute_forgetting
    }
    if NEW_TASK_REFERENCE in comparison.group_runs_by_method():
        panels[f"Gain over {NEW_TASK_REFERENCE} on each new task"] = compute_gain

    figure = Figure((FIGURE_WIDTH, 3.8))
    all_axes = figure.subplots(1, len(panels), squeeze=False).flat
    for axes, (title, compute_metric) in zip(all_axes, panels.items(), strict=True):
        _draw_metric_lines(axes, comparison, compute_metric)
        set_task_ticks(axes, comparison, max_characters=110 // len(panels))
        axes.set(title=title, ylabel="points")
    methods = [summary.method for summary in summarize_comparison(comparison)]
    add_legend(figure, methods, assign_method_styles(comparison))
    return figure


def _draw_metric_lines(
    axes: Axes, comparison: Comparison, compute_metric: Callable[[Run, int], float | None]
) -> None:
    styles = assign_method_styles(comparison)
    axes.grid(axis="y")
    axes.axhline(0, color=AXIS_COLOR, linewidth=0.8)
    for method, runs in comparison.group_runs_by_method().items():
        means = {
            stage_index + 1: 100 * mean_std.mean
            for stage_index in range(len(comparison.setup.tasks))
            if (mean_std := MeanStd.from_values(compute_metric(run, stage_index) for run in runs))
        }
        axes.plot(list(means), list(means.values()), **styles[method].line_options)


def plot_old_and_new_gains(comparison: Comparison) -> Figure | None:
    """Plot each method's gain on old and new tasks (Figures 6 to 8), if any is defined."""
    ranked, styles = summarize_comparison(comparison), assign_method_styles(comparison)
    available = {
        name for summary in ranked for name, mean_std in summary.metrics.items() if mean_std
    }
    panels = [
        ("old_against_joint", 1, "Old tasks, against joint")
        if "old_against_joint" in available
        else ("backward_transfer", 1, "Old tasks, against initial accuracy"),
        ("pretrained_drop", -1, "Pretrained task, against initial accuracy"),
        ("new_against_finetune", 1, "New tasks, against finetune"),
    ]
    panels = [panel for panel in panels if panel[0] in available]
    if not panels:
        return None

    figure = Figure((FIGURE_WIDTH, 1.1 + ROW_HEIGHT * len(ranked)))
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False).flat
    for axes, (metric, sign, title) in zip(all_axes, panels, strict=True):
        for row_index, summary in enumerate(ranked):
            if mean_std := summary.metrics[metric]:
                _draw_signed_bar(
                    axes,
                    row_index,
                    sign * mean_std.mean,
                    mean_std.std,
                    styles[summary.method].color,
                )
        set_row_labels(axes, (summary.method for summary in ranked))
        axes.axvline(0, color=MUTED_COLOR, linewidth=0.8)
        axes.spines["left"].set_visible(False)
        axes.use_sticky_edges = False
        axes.margins(x=0.12 * len(panels))
        axes.set(title=title, xlabel="points")
    return figure


def _draw_signed_bar(
    axes: Axes, row_index: int, gain: float, std: float | None, color: str
) -> None:
    error_style = {"ecolor": TEXT_COLOR, "elinewidth": 0.8}
    bar = axes.barh(
        row_index, 100 * gain, 0.62, color=color, xerr=std and 100 * std, error_kw=error_style
    )
    axes.bar_label(bar, [f"{100 * gain:+z.1f}".replace("-", "−")], padding=3, size=8)
