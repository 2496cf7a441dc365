"""Correlate add's estimated logit change with the measured accuracy drop of old tasks.

    python benchmarks/movement.py RESULTS...

Each of RESULTS is a directory that `everlearn compare` wrote. Every old task after every add that
changed the backbone is one case.
"""

import argparse
import json
from pathlib import Path
from statistics import correlation, fmean

from everlearn.training.drift import LOGIT_CHANGE_LEVELS, get_logit_change_level


def iter_cases(run):
    """Yield (logit change, accuracy drop in points, method) for each old task in `run`."""
    before = {"imagenet": run["pretrained_accuracy"]}
    for stage in run["stages"]:
        for task, change in stage["logit_change"].items():
            if change and task in stage["accuracy"]:
                yield change, 100 * (before[task] - stage["accuracy"][task]), run["method"]
        before = stage["accuracy"]


def main():
    """Parse the arguments, run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    directories = parser.parse_args().results
    runs = [
        run
        for directory in directories
        for run in json.loads((directory / "results.json").read_text())["runs"]
    ]
    cases = [case for run in runs for case in iter_cases(run)]
    for method in [None, *sorted({method for *_, method in cases})]:
        changes, drops, _ = zip(*(case for case in cases if method in (None, case[2])), strict=True)
        print(f"{method or 'all'}: {len(changes)} cases, r = {correlation(changes, drops):.2f}")
    for name in LOGIT_CHANGE_LEVELS:
        if drops := [drop for change, drop, _ in cases if get_logit_change_level(change) == name]:
            drop_range = f"{min(drops):.1f} to {max(drops):.1f}"
            print(f"{name}: {len(drops)} cases lost {fmean(drops):.1f} points ({drop_range})")


if __name__ == "__main__":
    main()
