"""Search the settings of AFA and LwF on validation images, and measure each term's gradient.

    python benchmarks/alignment.py NEW IMAGENET OUT

ResNet-18 learns half of NEW's training images, and is scored on the other half and on
IMAGENET/val. OUT is a comparison's directory, so a run can be continued.
"""

import argparse
import re
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from statistics import fmean

import torch
from torch.nn import functional as F

import everlearn
from everlearn.losses import attention_map
from everlearn.methods import AFA
from everlearn.utils.memory import configure_allocator

MEASURING_INTERVAL = 25
VARIANTS = [
    "finetune",
    "lwf",
    "lwf:strength=3",
    "lwf:strength=4:temperature=4",
    "lwf:strength=0.5:temperature=1",
    "afa",
    "afa:semantic_weight=5",
    "afa:visual_weight=30:discriminator_rate=2e-3",
    "afa:visual_weight=10:discriminator_rate=2e-3:stage=layer3",
]


@dataclass
class MeasuredAFA(AFA):
    """AFA that logs each term's share of the gradient, and can align an earlier stage."""

    stage: str = "layer4"

    def prepare(self, lesson, state):
        super().prepare(lesson, state)
        self.lesson, self.step_indices = lesson, count()

    def extra_images(self, images):
        self.images = images

    def align_features(self, step):
        student, teacher = self.lesson.network.backbone, self.lesson.teacher.backbone
        start, stop = self.lesson.frozen_stage_count, student.stages.index(self.stage) + 1
        if stop == len(student.stages):
            return super().align_features(step)
        shared = teacher.forward_features(self.images, stop=start)
        maps = [attention_map(b.forward_features(shared, start, stop)) for b in (student, teacher)]
        return self.compute_adversarial_loss("visual", *maps, step)

    def losses(self, step):
        terms = super().losses(step)
        if next(self.step_indices) % MEASURING_INTERVAL == MEASURING_INTERVAL - 1:
            task_loss = F.cross_entropy(step.student.logits[-1], step.labels)
            norms = {
                n: self.compute_gradient_norm(t) for n, t in (terms | {"task": task_loss}).items()
            }
            step.metrics |= {f"{n}_share": norm / sum(norms.values()) for n, norm in norms.items()}
        return terms

    def compute_gradient_norm(self, term):
        weights = list(self.lesson.weights.values())
        gradients = torch.autograd.grad(term, weights, retain_graph=True, materialize_grads=True)
        return torch.nn.utils.get_total_norm(gradients)


def main():
    """Parse the arguments, run the search and print its results."""
    configure_allocator()
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["new", "imagenet", "out"]:
        parser.add_argument(name, type=Path)
    parser.add_argument("--methods", nargs="+", default=VARIANTS)
    parser.add_argument("--rate", type=float)
    args = parser.parse_args()
    comparison = everlearn.compare(
        args.new,
        [re.sub("^afa(?=:|$)", f"{__name__}.MeasuredAFA", method) for method in args.methods],
        args.out,
        imagenet=args.imagenet,
        score_on="validation",
        backbone="resnet18.tv_in1k",
        image_size=128,
        center_crop=True,
        validation=0.5,
        epochs=2,
        rate=args.rate,
    )
    for run in comparison.runs:
        (stage,) = run.stages
        last_epoch = stage.history[-1] if stage.history else {}
        metrics = {n: x for n, x in last_epoch.items() if n.endswith(("_share", "_accuracy"))}
        values = stage.accuracy | {"mean": fmean(stage.accuracy.values())} | metrics
        print(run.method, *(f"{name} {value:.1%}" for name, value in values.items()), sep=" | ")


if __name__ == "__main__":
    main()
