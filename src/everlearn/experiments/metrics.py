"""Continual learning metrics, computed from each task's accuracy after each training stage."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from everlearn.experiments.records import Comparison, IncrementalComparison, Run

OLD_TASK_REFERENCE = "joint"
NEW_TASK_REFERENCE = "finetune"
GAP_METRICS = "old_against_joint", "new_against_finetune"


@dataclass(frozen=True)
class MeanStd:
    """The mean and standard deviation of a metric over seeds."""

    mean: float
    std: float | None
    """The sample standard deviation over seeds, or None for one seed."""

    @classmethod
    def from_values(cls, values: Iterable[float | None]) -> MeanStd | None:
        """Aggregate the `values` that are not None, or return None if there are none."""
        present = [value for value in values if value is not None]
        return (
            cls(fmean(present), stdev(present) if len(present) > 1 else None) if present else None
        )


@dataclass(frozen=True)
class MethodSummary:
    """One method's metrics over its seeds. A metric is None if it is undefined for these runs."""

    method: str
    seeds: int
    metrics: dict[str, MeanStd | None]
    final: dict[str, MeanStd | None]
    """Each scored task's accuracy at the end."""
    unprotected: list[str]
    kept_backbone: list[str]
    """The tasks for which, on any seed, model selection kept the old backbone."""


def get_final_accuracies(run: Run) -> dict[str, float]:
    """Return each scored task's accuracy after the last stage of `run`."""
    return run.stages[-1].accuracy


def get_initial_accuracies(run: Run) -> dict[str, float]:
    """Return each task's accuracy immediately after `run` trained it."""
    return {stage.task: stage.accuracy[stage.task] for stage in run.stages}


def compute_final_mean(run: Run) -> float:
    """Return the mean final accuracy of the tasks that `run` trained."""
    return fmean(get_final_accuracies(run)[stage.task] for stage in run.stages)


def compute_overall_mean(run: Run) -> float:
    """Return the mean final accuracy, including the pretrained task if it is scored."""
    return fmean(get_final_accuracies(run).values())


def compute_new_task_mean(run: Run) -> float:
    """Return the mean accuracy of each task immediately after it was trained."""
    return fmean(get_initial_accuracies(run).values())


def compute_forgetting(run: Run, stage_index: int = -1) -> float | None:
    """Return the mean accuracy drop of earlier tasks at `stage_index`, or None without any."""
    initial, current = get_initial_accuracies(run), run.stages[stage_index].accuracy
    return _compute_mean_or_none(
        initial[stage.task] - current[stage.task] for stage in run.stages[:stage_index]
    )


def compute_backward_transfer(run: Run) -> float | None:
    """Return the negative of the final forgetting, or None for a single task."""
    drop = compute_forgetting(run)
    return None if drop is None else 0 - drop


def compute_pretrained_drop(run: Run) -> float | None:
    """Return the pretrained task's accuracy drop, or None if it is not scored."""
    if run.pretrained_accuracy is None:
        return None
    (task,) = get_final_accuracies(run).keys() - get_initial_accuracies(run).keys()
    return run.pretrained_accuracy - get_final_accuracies(run)[task]


def find_run(comparison: Comparison, method: str, seed: int) -> Run | None:
    """Return the run of `method` on `seed`, if any. Runs with one seed have the same splits."""
    return next((run for run in comparison.runs if (run.method, run.seed) == (method, seed)), None)


def compute_gain_over_joint(comparison: Comparison, run: Run) -> float | None:
    """Return the mean final accuracy gain over `joint` on every scored task but the last."""
    joint = find_run(comparison, OLD_TASK_REFERENCE, run.seed)
    if joint is None:
        return None
    actual, expected = get_final_accuracies(run), get_final_accuracies(joint)
    return _compute_mean_or_none(
        actual[task] - expected[task] for task in actual if task != run.stages[-1].task
    )


def compute_gain_over_finetune(comparison: Comparison, run: Run) -> float | None:
    """Return the mean initial accuracy gain over `finetune`, without a fine-tuned first task."""
    finetune = find_run(comparison, NEW_TASK_REFERENCE, run.seed)
    if finetune is None:
        return None
    actual, expected = get_initial_accuracies(run), get_initial_accuracies(finetune)
    return _compute_mean_or_none(
        actual[task] - expected[task] for task in list(actual)[comparison.setup.finetune_first :]
    )


def summarize_comparison(comparison: Comparison) -> list[MethodSummary]:
    """Return a summary of each method in `comparison`, by descending final mean accuracy."""
    metrics: dict[str, Callable[[Run], float | None]] = {
        "final_mean": compute_final_mean,
        "mean_without_task": lambda run: _compute_mean_or_none(
            t.accuracy for t in run.without_task.values()
        ),
        "sent_to_own_task": lambda run: _compute_mean_or_none(
            t.sent_to_own_task for t in run.without_task.values()
        ),
        "calibration_error": lambda run: _compute_mean_or_none(run.calibration_error.values()),
        "overall_mean": compute_overall_mean,
        "new_task_mean": compute_new_task_mean,
        "forgetting": compute_forgetting,
        "backward_transfer": compute_backward_transfer,
        "pretrained_drop": compute_pretrained_drop,
        "old_against_joint": lambda run: compute_gain_over_joint(comparison, run),
        "new_against_finetune": lambda run: compute_gain_over_finetune(comparison, run),
        "seconds": lambda run: sum(stage.seconds for stage in run.stages),
        "peak_bytes": lambda run: run.peak_bytes,
        "stored_bytes": lambda run: run.stored_bytes,
    }
    ranked = sorted(
        comparison.group_runs_by_method().items(),
        key=lambda pair: -fmean(map(compute_final_mean, pair[1])),
    )
    return [
        MethodSummary(
            method=method,
            seeds=len(runs),
            metrics={
                name: MeanStd.from_values(map(metric, runs)) for name, metric in metrics.items()
            },
            final={
                task: MeanStd.from_values(get_final_accuracies(run)[task] for run in runs)
                for task in get_final_accuracies(runs[0])
            },
            unprotected=runs[0].unprotected,
            kept_backbone=list(
                dict.fromkeys(s.task for run in runs for s in run.stages if s.objection)
            ),
        )
        for method, runs in ranked
    ]


def _compute_mean_or_none(values: Iterable[float]) -> float | None:
    items = list(values)
    return fmean(items) if items else None


@dataclass(frozen=True)
class Column:
    """A column of the summary table, with its metric and number format."""

    metric: str
    title: str
    description: str
    scale: float = 100
    format_spec: str = "z.1f"

    def format_value(self, mean_std: MeanStd | None) -> str:
        """Format `mean_std` as a table cell, such as "75.0 ±4.2"."""
        if mean_std is None:
            return "-"
        mean = format(mean_std.mean * self.scale, self.format_spec)
        if not mean_std.std:
            return mean
        return f"{mean} ±{mean_std.std * self.scale:{self.format_spec.removeprefix('+')}}"


ACCURACY_COLUMN = Column(
    "final_mean",
    "mean",
    "Mean accuracy of the learned tasks at the end, in percent (task-aware).",
)
COLUMNS = (
    ACCURACY_COLUMN,
    Column("mean_without_task", "no task name", "Task-agnostic accuracy: the task is inferred."),
    Column("new_task_mean", "when new", "Mean accuracy of each task just after it was learned."),
    Column(
        "forgetting",
        "forgetting",
        "Mean drop in points from then to the end, over all tasks but the last. "
        "Backward transfer is its negative.",
    ),
    Column("pretrained_drop", "imagenet drop", "Points that the pretrained task lost."),
    Column(
        "old_against_joint",
        "old vs joint",
        "Points above joint training at the end, over every scored task but the last.",
        format_spec="+z.1f",
    ),
    Column(
        "new_against_finetune",
        "new vs finetune",
        "Points above fine-tuning on each task when it was new.",
        format_spec="+z.1f",
    ),
    Column("seconds", "seconds", "Training time.", 1, ".0f"),
    Column("peak_bytes", "peak GB", "Peak memory usage.", 1e-9, ".1f"),
    Column("stored_bytes", "stored MB", "Size of the final model's tensors.", 1e-6, ".0f"),
)


def select_columns(summaries: Sequence[MethodSummary]) -> list[Column]:
    """Return the columns for which at least one of `summaries` has a value."""
    return [c for c in COLUMNS if any(summary.metrics[c.metric] for summary in summaries)]


def build_summary_table(
    summaries: Sequence[MethodSummary], with_gaps: bool = True
) -> tuple[list[str], list[list[str]]]:
    """Return the header and one row of formatted cells for each of `summaries`."""
    columns = [c for c in select_columns(summaries) if with_gaps or c.metric not in GAP_METRICS]
    rows = [
        [
            summary.method,
            str(summary.seeds),
            *(c.format_value(summary.metrics[c.metric]) for c in columns),
        ]
        for summary in summaries
    ]
    return ["method", "seeds", *(column.title for column in columns)], rows


def list_footnotes(summaries: Sequence[MethodSummary]) -> list[str]:
    """Return notes on the unprotected tasks and unchanged backbones in `summaries`."""
    return [
        f"{summary.method} {remark} {', '.join(tasks)}."
        for summary in summaries
        for remark, tasks in (
            ("could not protect", summary.unprotected),
            ("kept the old backbone, on at least one seed, for", summary.kept_backbone),
        )
        if tasks
    ]


def summarize_increments(comparison: IncrementalComparison) -> list[dict[str, Any]]:
    """Return each method's means over seeds, from the highest final accuracy down."""
    rows: list[dict[str, Any]] = []
    for method in dict.fromkeys(run.method for run in comparison.runs):
        runs = [run for run in comparison.runs if run.method == method]
        finals = [run.accuracy[-1] for run in runs]
        errors = [run.calibration_error for run in runs if run.calibration_error is not None]
        rows.append(
            {
                "method": method,
                "seeds": len(runs),
                "final_accuracy": fmean(finals),
                "final_accuracy_std": stdev(finals) if len(runs) > 1 else None,
                "average_accuracy": fmean(fmean(run.accuracy) for run in runs),
                "calibration_error": fmean(errors) if errors else None,
                "seconds": fmean(run.seconds for run in runs),
                "stored_bytes": fmean(run.stored_bytes for run in runs),
            }
        )
    return sorted(rows, key=lambda row: -row["final_accuracy"])
