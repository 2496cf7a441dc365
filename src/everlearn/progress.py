"""Progress reporting. The library is silent unless it is given a listener."""

from collections.abc import Iterable, Mapping


class Progress:
    """A listener that ignores everything. Subclass it to show progress."""

    def track[T](self, steps: Iterable[T], description: str, total: int) -> Iterable[T]:
        """Yield `steps`, of which there are at most `total`."""
        return steps

    def note(self, message: str) -> None:
        """Receive a `message` about a decision that the user may want to know of."""

    def epoch(self, number: int, metrics: Mapping[str, float]) -> None:
        """Receive the mean of each loss term and metric, after the epoch `number`, from 1."""


SILENT = Progress()
