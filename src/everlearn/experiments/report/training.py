"""Plots of the per-epoch training history of each method's first seed."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from everlearn.experiments.records import Comparison, Run
from everlearn.experiments.report.style import (
    MethodStyle,
    add_legend,
    assign_method_styles,
    set_task_ticks,
)
from everlearn.plotting import FIGURE_WIDTH, MUTED_COLOR, shorten_name

CROSS_ENTROPY_KEY = "task"
DISCRIMINATOR_SUFFIX = "_discriminator_accuracy"
TASK_WIDTH = 0.86
"""The fraction of each task's unit interval on the x axis that its curve spans."""


def plot_losses(comparison: Comparison) -> Figure | None:
    """Plot each loss term by epoch, or return None if no method trained."""
    titles = {
        name: "Cross-entropy on the new task" if name == CROSS_ENTROPY_KEY else f"Term: {name}"
        for name in _list_logged_keys(comparison)
        if not name.endswith(DISCRIMINATOR_SUFFIX)
    }
    if not titles:
        return None
    figure = _plot_curves(comparison, titles)
    for axes in figure.axes:
        lowest, highest = axes.dataLim.intervaly
        # Methods may weight a term of the same name very differently.
        if lowest > 0 and highest > 1000 * lowest:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
    return figure


def plot_discriminator_accuracy(comparison: Comparison) -> Figure | None:
    """Plot each discriminator's accuracy by epoch, or return None if there is none."""
    titles = {
        name: f"Accuracy of the {name.removesuffix(DISCRIMINATOR_SUFFIX)} discriminator"
        for name in _list_logged_keys(comparison)
        if name.endswith(DISCRIMINATOR_SUFFIX)
    }
    if not titles:
        return None
    figure = _plot_curves(comparison, titles)
    for axes in figure.axes:
        axes.axhline(0.5, color=MUTED_COLOR, linewidth=0.8, linestyle=":")
        axes.set_ylim(min(0.4, axes.get_ylim()[0]), 1.02)
        axes.yaxis.set_major_formatter("{x:.0%}")
    return figure


def _get_first_runs(comparison: Comparison) -> list[Run]:
    """Return each method's first run. Epoch counts vary by seed, so curves are not averaged."""
    return [runs[0] for runs in comparison.group_runs_by_method().values()]


def _list_history_keys(run: Run) -> list[str]:
    return [name for stage in run.stages for epoch in stage.history for name in epoch]


def _list_logged_keys(comparison: Comparison) -> list[str]:
    return list(
        dict.fromkeys(
            name for run in _get_first_runs(comparison) for name in _list_history_keys(run)
        )
    )


def _plot_curves(comparison: Comparison, titles: dict[str, str]) -> Figure:
    """Plot one panel for each key of `titles`. If their count is odd, the first spans a row."""
    names = list(titles)
    cells = names[: len(names) % 2] + names
    rows = [cells[start : start + 2] for start in range(0, len(cells), 2)]
    figure = Figure((FIGURE_WIDTH, 0.3 + 2.3 * len(rows)))
    styles, runs = assign_method_styles(comparison), _get_first_runs(comparison)
    max_epoch_count = max(len(stage.history) for run in runs for stage in run.stages)
    offsets = TASK_WIDTH * ((np.arange(max_epoch_count) + 0.5) / max_epoch_count - 0.5)
    for name, axes in figure.subplot_mosaic(rows).items():  # type: ignore[arg-type]
        for run in runs:
            _draw_curve(axes, run, name, offsets, styles[run.method])
        if len(comparison.setup.tasks) > 1:
            set_task_ticks(axes, comparison, max_characters=55 * cells.count(name))
        else:
            epochs = range(0, max_epoch_count, math.ceil(max_epoch_count / 10))
            axes.set_xticks(1 + offsets[epochs], [str(epoch + 1) for epoch in epochs])
            axes.set_xlabel("epoch")
        axes.set_title(shorten_name(titles[name], 55))
        axes.tick_params(axis="x", length=0)
        axes.grid(axis="y")
    plotted_methods = [run.method for run in runs if titles.keys() & _list_history_keys(run)]
    add_legend(figure, plotted_methods, styles)
    return figure


def _draw_curve(axes: Axes, run: Run, name: str, offsets: np.ndarray, style: MethodStyle) -> None:
    """Draw the history of `name`, with each epoch at x = task number + its offset."""
    path: list[tuple[float, float]] = []
    end_indices = []
    for index, stage in enumerate(run.stages, start=1):
        logged = zip(index + offsets, stage.history, strict=False)
        if segment := [(x, epoch[name]) for x, epoch in logged if name in epoch]:
            path += [*segment, (math.nan, math.nan)]  # The gap breaks the line between tasks.
            end_indices.append(len(path) - 2)
    if path:
        axes.plot(
            *np.transpose(path),
            **style.line_options,
            linewidth=1.1,
            markersize=3,
            markevery=end_indices,
        )
