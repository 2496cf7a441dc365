"""Time the training step, predict and evaluate against a bare PyTorch loop on in-memory tensors.

    python benchmarks/steps.py DATA/full_size/first

The bare loop has the same precision, layout, fused optimizer and allocator, and reads no file.
The benchmarks are interleaved, so that drift in machine speed affects them equally.
"""

import argparse
import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median

import timm
import torch
from clocks import StepTimer, measure_seconds
from torch import nn
from torch.nn import functional as F

import everlearn
from everlearn.config import make_training_config
from everlearn.data.reading import read_task
from everlearn.data.sources import open_source
from everlearn.methods.registry import make_method
from everlearn.network.multi_head import MultiHeadNetwork
from everlearn.progress import SILENT
from everlearn.training.old_tasks import OldTaskData
from everlearn.training.trainer import TaskTrainer
from everlearn.utils.memory import configure_allocator

BATCH_SIZE, CLASS_COUNT, ROUND_COUNT = 32, 10, 3


class BaselineLoop:
    """A plain PyTorch distillation loop on one random batch."""

    def __init__(self, model, steps, compiled=False):
        self.device, self.steps = model.network.device, steps
        self.autocast = partial(
            torch.autocast, self.device.type, torch.bfloat16, model.network.backbone.mixed_precision
        )
        size, name = model.manifest.preprocessing.image_size, model.manifest.backbone
        size_options = {"img_size": size} if timm.get_pretrained_cfg(name).fixed_input_size else {}
        self.student = timm.create_model(name, num_classes=2 * CLASS_COUNT, **size_options).eval()
        self.student.to(self.device, memory_format=torch.channels_last)
        self.teacher = copy.deepcopy(self.student)
        self.optimizer = torch.optim.AdamW(self.student.parameters(), 1e-4, fused=True)
        if compiled:
            self.student, self.teacher = map(torch.compile, [self.student, self.teacher])
        self.images = torch.randn(BATCH_SIZE, size, size, 3, device=self.device).permute(0, 3, 1, 2)
        self.labels = torch.randint(CLASS_COUNT, (BATCH_SIZE,), device=self.device)

    def step(self):
        """Run one training step."""
        with self.autocast():
            old, new = self.student(self.images).float().chunk(2, dim=1)
        teacher = self.forward()[:, :CLASS_COUNT].float()
        distillation = F.cross_entropy(old / 2, (teacher / 2).softmax(dim=1))
        (F.cross_entropy(new, self.labels) + distillation).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def forward(self):
        """Return the teacher's logits."""
        with self.autocast():
            return self.teacher(self.images)

    def time_call(self, function):
        """Return the mean seconds per call of `function`, including device synchronization."""

        def repeat_calls():
            for _ in range(self.steps):
                function()
            self.labels[0].item()

        return measure_seconds(repeat_calls) / self.steps


def make_step_benchmark(model, images, method, old_task_count, freeze):
    """Return a function that trains for one epoch and returns the mean seconds per step."""
    backbone = model.network.backbone
    heads = [nn.Linear(backbone.embedding_dim, CLASS_COUNT) for _ in range(old_task_count)]
    network = MultiHeadNetwork(backbone, heads).to(model.network.device)
    config = make_training_config(epochs=1, freeze=freeze, flip=True, validation=0)
    trainer = TaskTrainer(replace(model.state, network=network), "task", images, config)

    def run_epoch():
        timer = trainer.progress = StepTimer()
        trainer.fit(make_method(method), OldTaskData(list(range(old_task_count)), {}, []))
        return fmean(timer.seconds[1:])  # The first step sets the optimizer up.

    return run_epoch


def compare_throughput(benchmarks):
    """Run `benchmarks` in interleaved rounds, and print the median throughput of each."""
    rounds = [
        {name: function() for name, function in benchmarks.items()} for _ in range(ROUND_COUNT)
    ]
    seconds = {name: median(times[name] for times in rounds) for name in benchmarks}
    first = previous = next(iter(seconds))
    for name, duration in seconds.items():
        throughput = (
            f"{BATCH_SIZE / duration:.1f} images/s, {seconds[first] / duration:.0%} of {first}"
        )
        print(f"{name}: {throughput}, {duration / seconds[previous]:.2f}x the time of {previous}")
        previous = name


def main():
    """Parse the arguments, run the benchmark and print its results."""
    configure_allocator()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A task directory with train/.")
    parser.add_argument("--backbone", default="resnet18.tv_in1k")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--freeze", default="none", help="The bare loop trains every layer.")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--steps", type=int, default=3, help="Per round. A GPU needs hundreds.")
    parser.add_argument("--compile", action="store_true", help="Only try torch.compile.")
    args = parser.parse_args()
    model = everlearn.create(args.backbone, image_size=args.image_size, precision=args.precision)
    baseline = BaselineLoop(model, args.steps)
    baseline_step = {"the bare loop": partial(baseline.time_call, baseline.step)}
    if args.compile:
        compiled = BaselineLoop(model, args.steps, compiled=True)
        print(f"Compiling, with one step: {measure_seconds(compiled.step):.0f} s")
        compare_throughput(baseline_step | {"compiled": partial(compiled.time_call, compiled.step)})
        return

    images = read_task(open_source(args.data), model.manifest.preprocessing, SILENT)
    subset = images.train.select(
        torch.arange(BATCH_SIZE * (1 + args.steps)) * 7 % len(images.train)
    )
    make_benchmark = partial(
        make_step_benchmark, model, replace(images, train=subset), freeze=args.freeze
    )
    compare_throughput(
        baseline_step
        | {
            "lwf": make_benchmark("lwf", 1),
            "afa": make_benchmark("afa", 1),
            "afa, 20th task": make_benchmark("afa", 19),
        }
    )

    directory = args.data / "train"
    image_count = model.add("task", directory, method="features").images
    compare_throughput(
        {
            "the bare forward pass": partial(baseline.time_call, baseline.forward),
            "predict": lambda: (
                measure_seconds(lambda: model.predict(directory)) * BATCH_SIZE / image_count
            ),
            "evaluate": lambda: (
                measure_seconds(lambda: model.evaluate(directory, "task"))
                * BATCH_SIZE
                / image_count
            ),
        }
    )


if __name__ == "__main__":
    main()
