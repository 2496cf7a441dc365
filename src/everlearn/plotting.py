"""The style that all plots share, and the confusion matrix."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font

from everlearn.config import PLOT_SUFFIXES, PathLike
from everlearn.results import Evaluation
from everlearn.storage.atomic_io import validate_output_path

FIGURE_WIDTH = 9.6
"""The width of a full-width figure, in inches."""
DPI = 150
TEXT_COLOR, MUTED_COLOR, AXIS_COLOR, GRID_COLOR = "#1f2933", "#616e7c", "#b8c1ca", "#edf0f3"
DEFAULT_FONT = "DejaVu Sans"
MAX_SHOWN_CLASSES = 60
CELL_INCHES = 0.26

THEME: dict[Any, Any] = {
    "text.parse_math": False,  # A name such as "$x^2$" is not a formula.
    "font.size": 9,
    "text.color": TEXT_COLOR,
    "figure.dpi": DPI,
    "figure.constrained_layout.use": True,
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.08,
    "axes.axisbelow": True,
    "axes.edgecolor": AXIS_COLOR,
    "axes.labelcolor": MUTED_COLOR,
    "axes.labelpad": 7,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlepad": 9,
    "axes.titlesize": 10,
    "grid.color": GRID_COLOR,
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "lines.markersize": 4.5,
    "xtick.color": AXIS_COLOR,
    "xtick.labelcolor": MUTED_COLOR,
    "ytick.color": AXIS_COLOR,
    "ytick.labelcolor": MUTED_COLOR,
}


@contextmanager
def apply_theme(text: str) -> Iterator[None]:
    """Override the user's Matplotlib settings with `THEME` and fonts that can render `text`."""
    fonts = {"font.family": _select_fonts(text)}
    with matplotlib.style.context(["default", THEME | fonts]), warnings.catch_warnings():
        # Where no installed font has a character, its task's number still identifies a name.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        warnings.filterwarnings("ignore", "Matplotlib currently does not support")
        yield


def _select_fonts(text: str) -> list[str]:
    families = [DEFAULT_FONT]
    missing = set(filter(str.isprintable, text))
    missing -= _get_covered_characters(missing, font_manager.findfont(DEFAULT_FONT))
    for font in font_manager.fontManager.ttflist:
        # The "Last Resort" font claims every character, and draws each as a box.
        is_regular = (font.style, font.weight) == ("normal", 400) and "Last Resort" not in font.name
        if missing and is_regular and (covered := _get_covered_characters(missing, font.fname)):
            families.append(font.name)
            missing -= covered
    return families


def _get_covered_characters(characters: set[str], font_file: str) -> set[str]:
    try:
        font = FT2Font(font_file)
    except OSError, RuntimeError:  # Matplotlib's font cache may list an uninstalled font.
        return set()
    return {character for character in characters if font.get_char_index(ord(character))}


def shorten_name(name: str, max_length: int = 40) -> str:
    """Return `name` on one line of at most `max_length` characters, with the middle elided."""
    name = " ".join(name.split())
    if len(name) <= max_length:
        return name
    return f"{name[: max_length // 2]}…{name[-((max_length - 1) // 2) :]}"


def set_row_labels(axes: Axes, names: Iterable[str]) -> None:
    """Label the rows of `axes` at y = 0, 1, ... with `names`, from top to bottom."""
    labels = [shorten_name(name) for name in names]
    axes.set_yticks(range(len(labels)), labels)
    axes.tick_params(axis="y", length=0, pad=8, labelcolor=TEXT_COLOR)
    axes.set_ylim(len(labels) - 0.5, -0.5)


def draw_confusion(evaluation: Evaluation, file: PathLike) -> None:
    """Write the confusion matrix of `evaluation` to `file`, a PNG, SVG or PDF.

    At most `MAX_SHOWN_CLASSES` classes are shown: those with the most errors.
    """
    save_confusion(evaluation, validate_output_path(file, *PLOT_SUFFIXES))


def save_confusion(evaluation: Evaluation, file: Path | IO[bytes]) -> None:
    """Write the confusion matrix to `file`, in the format of its suffix or else as PNG."""
    with apply_theme("".join([evaluation.task, *_select_shown_classes(evaluation)])):
        plot_confusion_matrix(evaluation).savefig(file, bbox_inches="tight")


def plot_confusion_matrix(evaluation: Evaluation) -> Figure:
    """Return the confusion matrix of `evaluation`, with cells shaded by row fraction."""
    shown_labels = _select_shown_classes(evaluation)
    rows = [score for score in evaluation.classes if score.label in shown_labels]
    predictions = [s.mistaken_for | {s.label: round(s.accuracy * s.images)} for s in rows]
    counts = np.array(
        [[by_label.get(label, 0) for label in shown_labels] for by_label in predictions]
    )
    fractions = counts / [[score.images] for score in rows]

    size_inches = max(3, CELL_INCHES * len(shown_labels) * max(1, len(str(counts.max())) / 3))
    figure = Figure((size_inches, size_inches))
    figure.set_layout_engine("none")  # bbox_inches="tight" extends the file to fit the labels.
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    for row_index, column_index in np.argwhere(counts).tolist():
        color = "white" if fractions[row_index, column_index] > 0.55 else TEXT_COLOR
        count = str(counts[row_index, column_index])
        axes.text(column_index, row_index, count, ha="center", va="center", size=7, color=color)
    set_row_labels(axes, (score.label for score in rows))
    axes.set_xticks(range(len(shown_labels)), list(map(shorten_name, shown_labels)), rotation=90)
    axes.tick_params(axis="x", length=0, labelcolor=TEXT_COLOR)
    title = (
        f"{shorten_name(evaluation.task)}: {evaluation.accuracy:.1%} of {evaluation.images} images"
    )
    if len(rows) < len(evaluation.classes):
        title += f". The {len(shown_labels)} classes that are confused most"
    axes.set(xlabel="predicted class", ylabel="true class", title=title)
    return figure


def _select_shown_classes(evaluation: Evaluation) -> list[str]:
    """Return the labels to show: classes with images first, then those only predicted."""
    error_counts = Counter({score.label: 0 for score in evaluation.classes})
    for score in evaluation.classes:
        error_counts.update(score.mistaken_for)
        error_counts[score.label] += sum(score.mistaken_for.values())
    with_images = {score.label for score in evaluation.classes}
    ranked = sorted(
        error_counts, key=lambda label: (label not in with_images, -error_counts[label])
    )
    selected = set(ranked[:MAX_SHOWN_CLASSES])
    return [label for label in error_counts if label in selected]
