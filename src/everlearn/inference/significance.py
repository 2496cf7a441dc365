"""Comparing two evaluations on the same images."""

import math

from everlearn.errors import DataError
from everlearn.results import BaselineComparison, Evaluation

SIGNIFICANCE_LEVEL = 0.05


def compute_mcnemar_p_value(fixed_count: int, broken_count: int) -> float:
    """Return the two-sided probability of so uneven a split, if either change is as likely."""
    count = fixed_count + broken_count
    log_total = math.lgamma(count + 1) - count * math.log(2)
    tail = sum(
        math.exp(log_total - math.lgamma(k + 1) - math.lgamma(count - k + 1))
        for k in range(min(fixed_count, broken_count) + 1)
    )
    return min(1.0, 2 * tail)


def compare_evaluations(result: Evaluation, baseline: Evaluation) -> BaselineComparison:
    """Return what `result` fixed and broke, or raise DataError if they share no class."""
    labels = {score.label for score in result.classes} & {score.label for score in baseline.classes}
    if not labels:
        raise DataError(f"The baseline's task {baseline.task!r} has none of the scored classes.")
    image_count = sum(score.images for score in result.classes if score.label in labels)
    errors, baseline_errors = (
        [image for image in each.wrong_images if image.label in labels]
        for each in (result, baseline)
    )
    shared = {(image.path, image.label) for image in errors} & {
        (image.path, image.label) for image in baseline_errors
    }
    fixed, broken = (
        [image for image in each if (image.path, image.label) not in shared]
        for each in (baseline_errors, errors)
    )
    p_value = compute_mcnemar_p_value(len(fixed), len(broken))
    return BaselineComparison(
        version=baseline.version,
        images=image_count,
        accuracy=1 - len(errors) / image_count,
        baseline_accuracy=1 - len(baseline_errors) / image_count,
        fixed=fixed,
        broken=broken,
        p_value=p_value,
        exceeds_noise=p_value < SIGNIFICANCE_LEVEL,
    )
