"""The scatter plot of forgetting against new-task accuracy."""

from dataclasses import dataclass

import textalloc
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

from everlearn.experiments.metrics import summarize_comparison
from everlearn.experiments.records import Comparison
from everlearn.experiments.report.style import MethodStyle, assign_method_styles
from everlearn.plotting import AXIS_COLOR, FIGURE_WIDTH, MUTED_COLOR, shorten_name


@dataclass(frozen=True)
class Point:
    """One method's label, style, mean (x, y) and standard deviation over seeds."""

    text: str
    style: MethodStyle
    location: tuple[float, float]
    error: tuple[float, float]


def plot_trade_off(comparison: Comparison) -> Figure | None:
    """Plot each method's forgetting and new-task accuracy, or return None without old tasks."""
    setup, styles = comparison.setup, assign_method_styles(comparison)
    # With one task, only the pretrained task can be forgotten.
    metric, old_tasks = (
        ("forgetting", "earlier tasks")
        if len(setup.tasks) > 1
        else ("pretrained_drop", "the pretrained task")
    )
    points = [
        Point(
            text=shorten_name(summary.method),
            style=styles[summary.method],
            location=(100 * drop.mean, 100 * accuracy.mean),
            error=(100 * (drop.std or 0), 100 * (accuracy.std or 0)),
        )
        for summary in summarize_comparison(comparison)
        if (drop := summary.metrics[metric]) and (accuracy := summary.metrics["new_task_mean"])
    ]
    if not points:
        return None

    figure = Figure((FIGURE_WIDTH, 5.6 if len(points) > 4 else 4.2))
    axes = figure.subplots()
    axes.grid()
    axes.axvline(0, color=AXIS_COLOR, linewidth=0.8, zorder=1)
    for point in reversed(points):  # Where markers overlap, the better method is on top.
        (x, y), (x_error, y_error) = point.location, point.error
        axes.errorbar(x, y, y_error, x_error, ecolor=point.style.color, elinewidth=1, alpha=0.35)
        (marker,) = axes.plot(x, y, **point.style.line_options, markersize=7.5, markeredgewidth=1.5)
        marker.set(marker="o", path_effects=[withStroke(linewidth=3, foreground="white")])
    axes.margins(0.13)
    axes.set_xlabel(f"Forgetting: points lost on {old_tasks}", size=10)
    axes.set_ylabel(f"{setup.scored_on.capitalize()} accuracy on new tasks (%)", size=10)
    axes.set_title("↖ Learns more, forgets less", size=11)
    axes.set_title(_format_legend(points), loc="right", size=8.5, color=MUTED_COLOR)
    _label_points(figure, axes, points)
    return figure


def _label_points(figure: Figure, axes: Axes, points: list[Point]) -> None:
    """Add non-overlapping labels. This freezes the layout, on which their positions depend."""
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    axes.set_autoscale_on(False)
    x, y = map(list, zip(*(point.location for point in points), strict=True))
    colors = [point.style.color for point in points]
    textalloc.allocate(
        axes,
        x,
        y,
        [point.text for point in points],
        x_scatter=x,
        y_scatter=y,
        textsize=9,
        textcolor=colors,
        linecolor=colors,
        linewidth=0.6,
        margin=0.006,
        min_distance=0.015,
        max_distance=0.4,
        nbr_candidates=1000,
        # Leader lines pass behind labels: avoiding them leaves no free position in a cluster.
        bbox={"color": "white", "pad": 0.5},
        zorder=1.8,  # Above the grid and the leader lines, below the data.
        plot_kwargs={"zorder": 1.7},
    )


def _format_legend(points: list[Point]) -> str:
    notes = []
    if any(point.style.is_reference for point in points):
        notes.append("○ needs old images or more networks")
    if any(any(point.error) for point in points):
        notes.append("┼ standard deviation over seeds")
    return "     ".join(notes)
