"""Measures of how well a score separates unknown classes' images from known ones."""

from torch import Tensor, searchsorted

from everlearn.results import RejectionRates, UnknownClasses

KNOWN_REJECTION_RATES = (0.01, 0.05, 0.1, 0.2)


def compute_auroc(known_scores: Tensor, unknown_scores: Tensor) -> float:
    """Return the probability that an unknown image outscores a known one, where a tie is half."""
    ordered = known_scores.sort().values
    ranks = sum(searchsorted(ordered, unknown_scores, right=right).sum() for right in (False, True))
    return int(ranks) / (2 * len(known_scores) * len(unknown_scores))


def score_detection(
    classes: list[str], known_scores: Tensor, unknown_scores: Tensor, threshold: float
) -> UnknownClasses:
    """Summarize the out-of-distribution scores of the known and of the unknown `classes`."""

    def compute_rates(threshold: float) -> RejectionRates:
        rates = ((scores > threshold).double().mean() for scores in (known_scores, unknown_scores))
        return RejectionRates(threshold, *map(float, rates))

    thresholds = (
        known_scores.quantile(1 - rate, interpolation="higher") for rate in KNOWN_REJECTION_RATES
    )
    return UnknownClasses(
        classes=classes,
        images=len(unknown_scores),
        auroc=compute_auroc(known_scores, unknown_scores),
        rejection=compute_rates(threshold),
        alternatives=[compute_rates(each.item()) for each in thresholds],
    )
