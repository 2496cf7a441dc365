"""The plot of a class-incremental comparison."""

from itertools import accumulate
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from everlearn.experiments.records import IncrementalComparison
from everlearn.plotting import FIGURE_WIDTH, apply_theme


def draw_increments(comparison: IncrementalComparison, file: Path) -> None:
    """Draw each method's accuracy against the number of classes, averaged over seeds."""
    class_counts = list(accumulate(map(len, comparison.setup.increments)))
    methods = list(dict.fromkeys(run.method for run in comparison.runs))
    with apply_theme("".join([comparison.setup.task.name, *methods])):
        figure = Figure((FIGURE_WIDTH * 2 / 3, 4))
        axes = figure.subplots()
        for method in methods:
            accuracies = [run.accuracy for run in comparison.runs if run.method == method]
            axes.plot(class_counts, np.mean(accuracies, axis=0), marker="o", label=method)
        axes.set(title=comparison.setup.task.name, xlabel="classes learned", ylabel="test accuracy")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="y")
        axes.legend()
        figure.savefig(file)
