"""A comparison as one self-contained HTML page, with each plot also saved as a file."""

from pathlib import Path

from everlearn.experiments.records import Comparison
from everlearn.experiments.report.page import render_page, save_plots

__all__ = ["write_report"]


def write_report(comparison: Comparison, output_directory: Path) -> Path:
    """Write report.html and plots/*.png to `output_directory`, and return the report's path."""
    plots = save_plots(comparison, output_directory / "plots")
    report = output_directory / "report.html"
    report.write_text(render_page(comparison, plots), encoding="utf-8")
    return report
