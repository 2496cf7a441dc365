"""Measure each afa-plus ablation's accuracy on a new task, and its KL divergence on old tasks.

    python benchmarks/ablation.py OLD NEW IMAGENET --seeds 3

ResNet-18 learns OLD once, and each variant then learns NEW with a third of it held out. Predictions
are compared on the train/ directories of OLD and IMAGENET. No test image is read.
"""

import argparse
import copy
from pathlib import Path

import torch
from torch.nn import functional as F

import everlearn

VARIANTS = [
    {"method": "afa-plus"},
    {"method": "lda"},
    {"method": "afa-plus:steer=false"},
    {"method": "afa-plus:renormalise=false"},
    {"method": "afa-plus:scramble=false"},
    {"method": "afa-plus:remember=false"},
    {"method": "afa-plus:head_scale=1"},
    {"method": "afa-plus:semantic_weight=0"},
    {"method": "afa-plus:pooled_weight=0"},
    {"strength": 0.3},
    {"strength": 3},
]
VALIDATION_FRACTION = 0.33


def collect_log_probabilities(model, task, directory):
    """Return log-probabilities of shape (image_count, class_count)."""
    predictions = model.predict(directory / "train", task, top=len(model.tasks[task]))
    by_label = [
        sorted(prediction.top, key=lambda candidate: candidate.label) for prediction in predictions
    ]
    rows = [[candidate.probability for candidate in candidates] for candidates in by_label]
    return torch.tensor(rows).clamp_min(1e-30).log()


def main():
    """Parse the arguments, run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["old", "new", "imagenet"]:
        parser.add_argument(name, type=Path)
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    old_tasks = {"old": args.old, "imagenet": args.imagenet}

    for seed in range(args.seeds):
        base_model = everlearn.create("resnet18.tv_in1k", image_size=96)
        base_model.add("old", args.old, seed=seed, validation=VALIDATION_FRACTION)
        before = {
            task: collect_log_probabilities(base_model, task, directory)
            for task, directory in old_tasks.items()
        }
        for variant in VARIANTS:
            model = copy.copy(base_model)
            added = model.add("new", args.new, seed=seed, validation=VALIDATION_FRACTION, **variant)
            row = [f"seed {seed}", str(variant), f"validation {added.validation_accuracy:.1%}"]
            row.append("trained" if added.changed_backbone else "backbone kept")
            for task, directory in old_tasks.items():
                after = collect_log_probabilities(model, task, directory)
                divergence = F.kl_div(after, before[task], reduction="batchmean", log_target=True)
                row.append(f"KL on {task} {divergence:.3f}")
            print(*row, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
