"""The report's HTML page and its plot files."""

import base64
import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image

from everlearn.experiments.metrics import (
    MeanStd,
    build_summary_table,
    get_final_accuracies,
    get_initial_accuracies,
    list_footnotes,
    select_columns,
    summarize_comparison,
)
from everlearn.experiments.records import Comparison, Run, Setup
from everlearn.experiments.report.accuracy import (
    plot_final_accuracy,
    plot_old_and_new_gains,
    plot_sequence_metrics,
)
from everlearn.experiments.report.attention import plot_attention_maps
from everlearn.experiments.report.recommendation import recommend_method
from everlearn.experiments.report.style import assign_method_styles
from everlearn.experiments.report.trade_off import plot_trade_off
from everlearn.experiments.report.training import plot_discriminator_accuracy, plot_losses
from everlearn.plotting import FIGURE_WIDTH, apply_theme
from everlearn.reports.page import create_environment

PLOTS: dict[str, Callable[[Comparison], Figure | None]] = {
    "trade-off": plot_trade_off,
    "final-accuracy": plot_final_accuracy,
    "along-the-sequence": plot_sequence_metrics,
    "old-and-new": plot_old_and_new_gains,
    "losses": plot_losses,
    "discriminators": plot_discriminator_accuracy,
    "attention": plot_attention_maps,
}
"""Plot functions by file stem. Each returns None if it does not apply."""
JPEG_PLOTS = {"attention"}
"""These are embedded as JPEG, which is several times smaller."""


@dataclass(frozen=True)
class EmbeddedPlot:
    """A plot's image data, and its width as a fraction of the page width."""

    data_uri: str
    width_fraction: float


def save_plots(comparison: Comparison, directory: Path) -> dict[str, EmbeddedPlot]:
    """Write each applicable plot to `directory` as a PNG, and return them by file stem."""
    directory.mkdir(parents=True, exist_ok=True)
    plots = {}
    with apply_theme(comparison.model_dump_json()):
        for name, plot in PLOTS.items():
            file = directory / f"{name}.png"
            if (figure := plot(comparison)) is None:
                file.unlink(missing_ok=True)  # An earlier report may have left it.
                continue
            figure.savefig(file)
            data_uri = _encode_data_uri(file, as_jpeg=name in JPEG_PLOTS)
            plots[name] = EmbeddedPlot(data_uri, figure.get_figwidth() / FIGURE_WIDTH)
    return plots


def _encode_data_uri(png: Path, as_jpeg: bool) -> str:
    content = png.read_bytes()
    if as_jpeg:
        jpeg = io.BytesIO()
        Image.open(io.BytesIO(content)).convert("RGB").save(jpeg, "JPEG", quality=88)
        content = jpeg.getvalue()
    return f"data:image/{'jpeg' if as_jpeg else 'png'};base64,{base64.b64encode(content).decode()}"


def render_page(comparison: Comparison, plots: dict[str, EmbeddedPlot]) -> str:
    """Return the HTML of the report, with `plots` embedded."""
    setup, ranked, runs = (
        comparison.setup,
        summarize_comparison(comparison),
        comparison.group_runs_by_method(),
    )
    header, rows = build_summary_table(ranked)
    return (
        create_environment()
        .get_template("comparison.html")
        .render(
            setup=setup,
            methods=[summary.method for summary in ranked],
            styles=assign_method_styles(comparison),
            recommendation=recommend_method(setup, ranked),
            header=header,
            rows=rows,
            columns=select_columns(ranked),
            footnotes=list_footnotes(ranked),
            plots=plots,
            accuracies={method: _build_accuracy_matrix(runs[method]) for method in runs},
            options={method: _format_options(runs[method]) for method in runs},
            seeds={method: _join_distinct(run.seed for run in runs[method]) for method in runs},
            settings=_format_settings(setup),
            # A comparison may have been resumed on another machine.
            environment=_merge_records(run.environment for run in comparison.runs),
        )
    )


def _build_accuracy_matrix(runs: list[Run]) -> dict[str, list[MeanStd | None]]:
    """Return each task's accuracy at the start and after each stage, or None until trained."""
    stages = list(zip(*(run.stages for run in runs), strict=True))
    pretrained = MeanStd.from_values(run.pretrained_accuracy for run in runs)
    return {
        task: [
            None if task in get_initial_accuracies(runs[0]) else pretrained,
            *(
                MeanStd.from_values(stage.accuracy.get(task) for stage in per_seed)
                for per_seed in stages
            ),
        ]
        for task in get_final_accuracies(runs[0])
    }


def _format_options(runs: list[Run]) -> dict[str, str]:
    """Return every value of each option, because tuning is done for each task and seed."""
    return _merge_records(
        stage.options | ({"rate": stage.rate} if stage.history else {})
        for run in runs
        for stage in run.stages
    )


def _format_settings(setup: Setup) -> dict[str, str]:
    shared = setup.model_dump(exclude={"recipe", "pretrained", "tasks"})
    return _merge_records([shared | setup.recipe.model_dump(exclude={"seed"})])


def _merge_records(records: Iterable[dict[str, Any]]) -> dict[str, str]:
    values: dict[str, list[Any]] = {}
    for record in records:
        for name, value in record.items():
            values.setdefault(name, []).append(value)
    return {name: _join_distinct(entries) for name, entries in values.items()}


def _join_distinct(values: Iterable[Any]) -> str:
    return ", ".join(dict.fromkeys(map(_format_value, values)))


def _format_value(value: Any) -> str:
    match value:
        case None:
            return "auto"
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:g}"
    return str(value)
