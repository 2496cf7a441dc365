"""Avalanche's side of speed.py, which runs it with the Python of another environment.

It is written as Avalanche's own examples are: a multi-head model, ImageFolder and a strategy.
The backbone, its precision and layout, the whole frames, the optimizer, the batch size and the
fixed BatchNorm statistics are everlearn's.
"""

import argparse
import json
from pathlib import Path

import timm
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import _make_taskaware_classification_dataset as make_task_dataset
from avalanche.models import MultiHeadClassifier, MultiTaskModule
from avalanche.training import EWC, MAS, LwF, Naive
from avalanche.training.plugins import EvaluationPlugin
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn
from torchvision import transforms
from torchvision.datasets import ImageFolder

BATCH_SIZE = 32
VALIDATION_STRIDE = 4
HEAD_LEARNING_RATE = 3e-3  # The heads start at random, and so need a higher rate.
STRATEGIES = {
    "lwf": lambda strength, **options: LwF(alpha=strength, temperature=2.0, **options),
    "finetune": lambda strength, **options: Naive(**options),
    "ewc": lambda strength, **options: EWC(ewc_lambda=strength, **options),
    "mas": lambda strength, **options: MAS(lambda_reg=strength, **options),
}


class Network(MultiTaskModule):
    """A timm backbone, frozen up to `last_frozen_stage`, with one head for each task."""

    def __init__(self, backbone, last_frozen_stage, precision):
        super().__init__()
        self.uses_autocast = precision == "bfloat16"
        self.backbone = timm.create_model(backbone, pretrained=True, num_classes=0)
        self.backbone.to(memory_format=torch.channels_last)
        self.heads = MultiHeadClassifier(self.backbone.num_features)
        names = [name for name, _ in self.backbone.named_children()]
        for name in (
            names[: names.index(last_frozen_stage) + 1] if last_frozen_stage != "none" else []
        ):
            self.backbone.get_submodule(name).requires_grad_(False)

    def train(self, mode=True):
        """Set the training `mode`, but keep the backbone in eval mode."""
        super().train(mode)
        self.backbone.eval()
        return self

    def embed_images(self, x):
        """Return the backbone's output in float32."""
        with torch.autocast(x.device.type, torch.bfloat16, self.uses_autocast):
            return self.backbone(x.contiguous(memory_format=torch.channels_last)).float()

    def forward_single_task(self, x, task_label):
        """Return the logits of the head `task_label`."""
        return self.heads.forward_single_task(self.embed_images(x), task_label)

    def forward_all_tasks(self, x):  # By default the backbone would run once for each head.
        """Return every head's logits, from one backbone pass."""
        return self.heads.forward_all_tasks(self.embed_images(x))


def make_transforms(size):
    """Return the train and test transforms for images of `size` pixels."""
    to_normalized_tensor = [
        transforms.ToTensor(),
        transforms.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD),
    ]
    resize = transforms.Resize((size, size))
    shift = transforms.RandomCrop(size, padding=size // 16, padding_mode="reflect")
    return {
        "train": transforms.Compose(
            [resize, shift, transforms.RandomHorizontalFlip(), *to_normalized_tensor]
        ),
        "test": transforms.Compose([resize, *to_normalized_tensor]),
    }


def open_task(directory, size, use_validation_split):
    """Return the training and test images, both from train/ with `use_validation_split`."""
    split_transforms = make_transforms(size)
    train = ImageFolder(directory / "train", split_transforms["train"])
    test = ImageFolder(
        directory / ("train" if use_validation_split else "test"), split_transforms["test"]
    )
    if use_validation_split:
        test.samples = test.samples[::VALIDATION_STRIDE]
        del train.samples[::VALIDATION_STRIDE], train.targets[::VALIDATION_STRIDE]
    return train, test


@torch.no_grad()
def compute_accuracy(network, head_index, images, worker_count):
    """Return the accuracy of the head `head_index` on `images`."""
    network.eval()
    device = next(network.parameters()).device
    batches = torch.utils.data.DataLoader(images, BATCH_SIZE, num_workers=worker_count)
    correct_count = sum(
        (network(x.to(device), head_index).argmax(1).cpu() == y).sum() for x, y in batches
    )
    return int(correct_count) / len(images)


def main():
    """Parse the arguments, train on each task and print the accuracies as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=STRATEGIES)
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("--epochs", nargs="+", type=int, required=True, help="One for each task.")
    parser.add_argument("--backbone", required=True)
    parser.add_argument("--image-size", type=int, required=True)
    parser.add_argument("--freeze", default="none")
    parser.add_argument("--precision", choices=["bfloat16", "float32"], required=True)
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--strength", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--validation", action="store_true", help="Score a quarter of train/.")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--score", action="store_true", help="Test every task after each.")
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    network = Network(args.backbone, args.freeze, args.precision)
    groups = [
        {"params": network.backbone.parameters()},
        {"params": network.heads.parameters(), "lr": HEAD_LEARNING_RATE},
    ]
    strategy = STRATEGIES[args.method](
        args.strength,
        model=network,
        optimizer=torch.optim.AdamW(groups, args.rate, weight_decay=0, fused=True),
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=BATCH_SIZE,
        device="cuda" if torch.cuda.is_available() else "cpu",
        evaluator=EvaluationPlugin(loggers=[]),
    )
    splits = [open_task(task, args.image_size, args.validation) for task in args.tasks]
    datasets = [
        make_task_dataset(train, task_labels=index) for index, (train, _) in enumerate(splits)
    ]
    accuracies = []
    for head_index, experience in enumerate(benchmark_from_datasets(train=datasets).train_stream):
        experience.classes_in_this_experience = sorted(set(experience.dataset.targets))
        experience.task_labels, experience.task_label = [head_index], head_index
        strategy.train_epochs = args.epochs[head_index]
        strategy.train(experience, num_workers=args.workers, persistent_workers=args.workers > 0)
        if args.score:
            accuracies = [
                compute_accuracy(network, index, test, args.workers)
                for index, (_, test) in enumerate(splits[: head_index + 1])
            ]
    print(json.dumps(accuracies))


if __name__ == "__main__":
    main()
