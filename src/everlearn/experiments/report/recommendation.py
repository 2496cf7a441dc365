"""Recommends a method, and states how strongly the results support it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from everlearn.experiments.metrics import MeanStd, MethodSummary
from everlearn.experiments.records import Setup

FROZEN_BASELINE = "features"
REFERENCE_REASONS = {"joint": "needs the old images", "duplicate": "keeps a network for each task"}


@dataclass(frozen=True)
class Recommendation:
    """The recommended method as a headline, with its reasons and caveats."""

    headline: str
    reasons: list[str]
    caveats: list[str]


@dataclass(frozen=True)
class Margin:
    """The difference between two methods' mean accuracies, with two estimates of its noise."""

    size: float
    seed_std: float | None
    standard_error: float

    @property
    def exceeds_noise(self) -> bool:
        """Whether the margin is above both noise estimates."""
        return self.size > max(self.seed_std or 0, self.standard_error)

    def describe_significance(self) -> str:
        """Return a phrase that compares the margin with the noise estimates."""
        noise = {
            "the standard deviation over seeds": self.seed_std,
            "the scored images' standard error": self.standard_error,
        }
        cited = [
            f"{name} ({_format_points(size)})"
            for name, size in noise.items()
            if size is not None and (self.exceeds_noise or self.size <= size)
        ]
        relation = "more than" if self.exceeds_noise else "within"
        return f"{_format_points(self.size)} points, which is {relation} {' and '.join(cited)}"


def get_reference_reason(method: str) -> str | None:
    """Return why `method` is only a reference, or None if it is exemplar-free with one network."""
    return REFERENCE_REASONS.get(method.partition(":")[0])


def recommend_method(setup: Setup, summaries: list[MethodSummary]) -> Recommendation:
    """Return a recommendation from `summaries`, ranked on every task that `setup` scores."""
    ranked = sorted(summaries, key=lambda summary: -_get_overall_mean(summary).mean)
    candidates = [summary for summary in ranked if not get_reference_reason(summary.method)]
    if len(candidates) < 2 or all(summary.method != FROZEN_BASELINE for summary in candidates):
        return Recommendation(
            f"To choose, compare {FROZEN_BASELINE} with a method that you could use.", [], []
        )

    best, *others = candidates
    tied_methods = [
        other for other in others if not _compute_margin(setup, best, other).exceeds_noise
    ]
    headline, baseline_reason = _compare_with_baseline(
        setup, candidates, is_tied=bool(tied_methods)
    )
    qualifier = f" when {setup.pretrained.name} counts as a task" if setup.pretrained else ""
    reasons = [
        f"Of the methods that keep one network and no old images, {best.method} ends with "
        f"the highest mean accuracy{qualifier}, {_format_percent(best)}.",
        baseline_reason,
        *_describe_ties(best, tied_methods),
        *_describe_pretrained_drop(best),
        *_describe_references(ranked),
    ]
    return Recommendation(headline, reasons, list(_iter_caveats(setup, candidates)))


def _compare_with_baseline(
    setup: Setup, candidates: list[MethodSummary], is_tied: bool
) -> tuple[str, str]:
    """Return the headline and the sentence that supports it."""
    best = candidates[0]
    baseline = next(summary for summary in candidates if summary.method == FROZEN_BASELINE)
    if best is baseline:
        return (
            f"Use {FROZEN_BASELINE}: nothing beat the frozen backbone.",
            f"The runner-up, {candidates[1].method}, trails by "
            f"{_compute_margin(setup, baseline, candidates[1]).describe_significance()}.",
        )
    margin = _compute_margin(setup, best, baseline)
    reason = (
        f"It leads {FROZEN_BASELINE}, the frozen backbone, by {margin.describe_significance()}."
    )
    if margin.exceeds_noise:
        return f"Use {best.method}{', though its lead is narrow' if is_tied else ''}.", reason
    return f"Use {FROZEN_BASELINE}: nothing clearly beat the frozen backbone.", reason


def _describe_ties(best: MethodSummary, tied_methods: list[MethodSummary]) -> Iterator[str]:
    tied = [
        f"{other.method} ({_format_percent(other)})"
        for other in tied_methods
        if other.method != FROZEN_BASELINE
    ]
    if tied and best.method != FROZEN_BASELINE:
        yield f"These runs can't tell it apart from {', '.join(tied)}."


def _describe_pretrained_drop(best: MethodSummary) -> Iterator[str]:
    if (drop := best.metrics["pretrained_drop"]) and drop.mean > 0:
        yield f"{best.method} loses {_format_points(drop.mean)} points on the pretrained task."


def _describe_references(ranked: list[MethodSummary]) -> Iterator[str]:
    results = [
        f"{summary.method} reaches {_format_percent(summary)} but {reason}"
        for summary in ranked
        if (reason := get_reference_reason(summary.method))
    ]
    if results:
        yield f"For reference, {'; '.join(results)}."


def _iter_caveats(setup: Setup, candidates: list[MethodSummary]) -> Iterator[str]:
    if single_seed := [summary.method for summary in candidates if summary.seeds == 1]:
        scope = "" if len(single_seed) == len(candidates) else f" for {', '.join(single_seed)}"
        yield f"There is one seed only{scope}, so another seed may change the order."
    if setup.pretrained_task and setup.pretrained is None:
        yield "The pretrained task was not scored, so what it lost is unknown."


def _compute_margin(setup: Setup, first: MethodSummary, second: MethodSummary) -> Margin:
    first_mean, second_mean = _get_overall_mean(first), _get_overall_mean(second)
    return Margin(
        size=first_mean.mean - second_mean.mean,
        seed_std=max(
            (std for std in (first_mean.std, second_mean.std) if std is not None), default=None
        ),
        # Assumes independent errors, which is conservative because the images are shared.
        standard_error=math.hypot(
            _compute_standard_error(setup, first), _compute_standard_error(setup, second)
        ),
    )


def _compute_standard_error(setup: Setup, summary: MethodSummary) -> float:
    """Return the standard error of the mean, with each accuracy as a binomial proportion."""
    tasks = [*filter(None, [setup.pretrained]), *setup.tasks]
    variance = sum(
        final.mean * (1 - final.mean) / task.scored_images
        for task in tasks
        if (final := summary.final[task.name]) and task.scored_images
    )
    return math.sqrt(variance) / len(tasks)


def _get_overall_mean(summary: MethodSummary) -> MeanStd:
    mean_std = summary.metrics["overall_mean"]
    assert mean_std is not None
    return mean_std


def _format_percent(summary: MethodSummary) -> str:
    return f"{_get_overall_mean(summary).mean:.1%}"


def _format_points(fraction: float) -> str:
    return f"{100 * fraction:z.1f}"
