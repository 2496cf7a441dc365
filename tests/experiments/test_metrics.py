"""Each metric against hand-computed values."""

from types import SimpleNamespace

import pytest

from everlearn.experiments.metrics import build_summary_table, summarize_comparison
from everlearn.experiments.records import Comparison, Run, Stage, TaskAgnosticScore


def make_run(method, seed, *rows):
    """Each row is the accuracy on imagenet, a, b and c after one more task."""
    stages = [
        Stage(
            task="abc"[index],
            accuracy=dict(zip(["imagenet", *"abc"], row, strict=False)),
            seconds=2,
            options={},
            rate=1,
            history=[],
        )
        for index, row in enumerate(rows)
    ]
    sizes = {"peak_bytes": 10**9, "stored_bytes": 10**6}
    fields = {"unprotected": [], "attention": [], "environment": {}}
    fields["without_task"] = {
        t: TaskAgnosticScore(accuracy=0.6, sent_to_own_task=0.9) for t in "abc"
    }
    fields["calibration_error"] = {"a": 0.01, "b": 0.02, "c": 0.06}
    return Run(method=method, seed=seed, pretrained_accuracy=0.7, stages=stages, **sizes, **fields)


def summarize_runs(*runs, finetune_first=False):
    setup = SimpleNamespace(finetune_first=finetune_first)
    return summarize_comparison(Comparison.model_construct(setup=setup, photos=[], runs=list(runs)))


AFA = make_run("afa", 0, [0.68, 0.9], [0.66, 0.85, 0.8], [0.65, 0.8, 0.76, 0.6])
FINETUNE = make_run("finetune", 0, [0.6, 0.9], [0.5, 0.7, 0.82], [0.4, 0.5, 0.6, 0.7])
JOINT = make_run("joint", 0, [0.7, 0.9], [0.7, 0.9, 0.8], [0.69, 0.9, 0.8, 0.7])


def test_metrics_match_hand_computed_values():
    joint, afa, finetune = summarize_runs(AFA, FINETUNE, JOINT)
    assert [joint.method, afa.method, finetune.method] == ["joint", "afa", "finetune"]
    assert {name: mean_std.mean for name, mean_std in afa.metrics.items()} == pytest.approx(
        {
            "final_mean": 0.72,
            "mean_without_task": 0.6,
            "sent_to_own_task": 0.9,
            "calibration_error": 0.03,
            "overall_mean": 0.7025,
            "new_task_mean": 2.3 / 3,
            "forgetting": 0.07,
            "backward_transfer": -0.07,
            "pretrained_drop": 0.05,
            "old_against_joint": -0.06,
            "new_against_finetune": -0.04,
            "seconds": 6,
            "peak_bytes": 1e9,
            "stored_bytes": 1e6,
        }
    )


def test_gain_over_finetune_excludes_finetuned_first_task():
    afa, _ = summarize_runs(AFA, FINETUNE, finetune_first=True)
    assert afa.metrics["new_against_finetune"].mean == pytest.approx(-0.06)


def test_summary_reports_std_and_matches_references_by_seed():
    other = make_run("afa", 1, [0.7, 0.9], [0.7, 0.9, 0.8], [0.7, 0.86, 0.82, 0.66])
    summaries = summarize_runs(AFA, other, FINETUNE)
    header, (row, _) = build_summary_table(summaries)
    cells = dict(zip(header, row, strict=True))
    assert cells["seeds"] == "2"
    assert cells["mean"] == "75.0 ±4.2"
    assert cells["new vs finetune"] == "-4.0"
    assert "old vs joint" not in cells


def test_forgetting_is_undefined_for_single_task():
    (summary,) = summarize_runs(make_run("afa", 0, [0.6, 0.9]))
    assert summary.metrics["forgetting"] is None
    assert summary.metrics["pretrained_drop"].mean == pytest.approx(0.1)
