"""Method colors and markers, task ticks and the legend, shared by the report's plots."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from everlearn.experiments.records import Comparison
from everlearn.experiments.report.recommendation import get_reference_reason
from everlearn.plotting import shorten_name

# Common methods have the same color in every report.
METHOD_COLORS = {
    "afa-plus": "#23914f",
    "afa": "#d1342f",
    "lwf": "#1f6fc2",
    "finetune": "#dd8210",
    "features": "#75808c",
    "joint": "#1f2933",
}
# All are dark enough to be read as text on white.
FALLBACK_COLORS = (
    *("#8549ba", "#0d9aa8", "#d6559b", "#8c5a2b", "#8f9410"),
    *("#27348b", "#8a1744", "#0b5a4c", "#7d83e6", "#e0705a", "#58a0d8"),
)
MARKERS = "osD^vPX"


@dataclass(frozen=True)
class MethodStyle:
    """The color and marker of one method."""

    color: str
    marker: str
    is_reference: bool

    @property
    def line_options(self) -> dict[str, Any]:
        """Keywords for `Axes.plot`. References are dashed and hollow."""
        return {
            "color": self.color,
            "marker": self.marker,
            "markerfacecolor": "white" if self.is_reference else self.color,
            "linestyle": "--" if self.is_reference else "-",
        }


def assign_method_styles(comparison: Comparison) -> dict[str, MethodStyle]:
    """Return a style for each method in `comparison`."""
    fallback_colors = cycle(FALLBACK_COLORS)
    return {
        method: MethodStyle(
            METHOD_COLORS.get(method) or next(fallback_colors),
            marker,
            bool(get_reference_reason(method)),
        )
        for method, marker in zip(comparison.group_runs_by_method(), cycle(MARKERS))
    }


def set_task_ticks(axes: Axes, comparison: Comparison, max_characters: int) -> None:
    """Number the tasks at x = 1, 2, ..., and add their names if they fit in `max_characters`."""
    tasks = comparison.setup.tasks
    max_length = max_characters // len(tasks)
    labels = {
        index: f"{index}\n{shorten_name(task.name, max_length)}" if max_length >= 8 else str(index)
        for index, task in enumerate(tasks, start=1)
    }
    shown = list(labels)[:: 1 + 2 // max(1, max_length)]
    axes.set_xticks(shown, [labels[index] for index in shown])
    axes.set_xlim(0.5, len(tasks) + 0.5)


def add_legend(figure: Figure, methods: Sequence[str], styles: dict[str, MethodStyle]) -> None:
    """Add a legend of `methods` below `figure`, and increase the figure's height to fit it."""
    names = [shorten_name(method) for method in methods]
    column_count = min(len(names), 130 // (max(map(len, names)) + 8))
    handles = [Line2D([], [], **styles[method].line_options) for method in methods]
    legend = figure.legend(
        handles, ["-"] * len(names), loc="outside lower center", ncols=column_count
    )
    # Set the labels afterwards, because a legend drops the labels that start with an underscore.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)
    figure.set_figheight(figure.get_figheight() + 0.2 * -(-len(names) // column_count))
