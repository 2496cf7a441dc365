"""Timers that the benchmarks share."""

import time

from everlearn import Progress


class StepTimer(Progress):
    """Records the duration of each tracked step in `seconds`."""

    def __init__(self):
        self.seconds = []

    def track(self, steps, description, total):
        """Yield `steps`, and record the time that the caller spends on each."""
        for step in steps:
            start_time = time.perf_counter()
            yield step
            self.seconds.append(time.perf_counter() - start_time)


def measure_seconds(function):
    """Return the wall-clock duration of `function()` in seconds."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time
