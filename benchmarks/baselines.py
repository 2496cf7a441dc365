"""Test accuracy and time of everlearn's default, linear probes and a LoRA, on each task alone.

    pip install peft scikit-learn
    python benchmarks/baselines.py CARS-49 CUB-200 --lora-rates 3e-4 1e-3 3e-3

All use one backbone and see the same pixels. The probe's regularization and the LoRA's
learning rate are chosen on a tenth of the training images, and no test image informs a choice.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import timm
import torch
from torch.nn import functional as F

import everlearn
from everlearn.config import DEFAULT_BACKBONE, TrainingConfig
from everlearn.data.loader import Batches
from everlearn.data.sources import open_source
from everlearn.experiments.sequence import read_sequence
from everlearn.progress import SILENT
from everlearn.training.linear_probe import fit_head
from everlearn.utils.memory import configure_allocator

PROBE_PENALTIES = (100, 10, 1, 0.1)
LORA_RANK, LORA_BATCH_SIZE = 16, 16
LORA_TARGETS = r"blocks\.\d+\.(attn\.(qkv|proj)|mlp\.fc[12])"


def load_splits(model, directory):
    """Return the training, validation and test images of `directory` as `Batches`."""
    (task,) = read_sequence([open_source(directory)], model.manifest, SILENT)
    preprocessing = model.manifest.preprocessing
    loader = Batches(
        0, task.test, preprocessing.image_size, preprocessing.normalisation, model.network.device
    )
    train, val = task.images.train.split_holdout(0.1, seed=0)
    return replace(loader, images=train, flip=True), replace(loader, images=val), loader


@torch.no_grad()
def apply_to_images(function, loader):
    """Return the concatenated outputs of `function` on all of `loader`'s images."""
    return torch.cat([function(images) for images, _ in loader.plain()])


def run_everlearn(model, directory, args):
    """Return the test accuracy of the default method."""
    model.add("task", directory)
    return model.evaluate(directory, "task").accuracy


def run_probe(model, directory, args):
    """Return the test accuracy of scikit-learn's logistic regression on frozen embeddings."""
    from sklearn.linear_model import LogisticRegression

    train, val, test = (
        (apply_to_images(model.network.backbone, loader).cpu(), loader.images.labels)
        for loader in load_splits(model, directory)
    )
    probes = (LogisticRegression(alpha=each, max_iter=300).fit(*train) for each in PROBE_PENALTIES)
    best = max(probes, key=lambda probe: probe.score(*val))
    return best.fit(*map(torch.cat, zip(train, val, strict=True))).score(*test)


def run_whitened_probe(model, directory, args):
    """Return the test accuracy of logistic regression on whitened embeddings, with every image."""
    model.add("task", directory, method="features", validation=0)
    return model.evaluate(directory, "task").accuracy


def run_lora(model, directory, args):
    """Return the test accuracy of the LoRA with the lowest validation loss."""
    train, val, test = load_splits(model, directory)
    embeddings = apply_to_images(model.network.backbone, train)
    head = fit_head(embeddings, train.labels, int(train.labels.max()) + 1, TrainingConfig())
    trials = []
    for learning_rate in args.lora_rates:
        classifier = train_lora(args, head, train, learning_rate)
        logits = apply_to_images(classifier, val)
        trials.append((F.cross_entropy(logits, val.labels).item(), classifier))
        print(f"  rate {learning_rate:g}: validation loss {trials[-1][0]:.3f}", flush=True)
    logits = apply_to_images(min(trials, key=lambda trial: trial[0])[1], test)
    return (logits.argmax(dim=1) == test.labels).float().mean().item()


def train_lora(args, head, train, learning_rate):
    """Return a classifier with a LoRA on every block, whose head starts as the linear probe."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    classifier = timm.create_model(
        args.backbone, pretrained=True, img_size=train.size, num_classes=head.out_features
    )
    classifier.head.load_state_dict(head.state_dict())
    config = LoraConfig(
        r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=LORA_TARGETS, modules_to_save=["head"]
    )
    classifier = get_peft_model(classifier, config).to(train.device)
    weights = [weight for weight in classifier.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, learning_rate)
    step_count = args.lora_epochs * train.count_steps_per_epoch(LORA_BATCH_SIZE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, step_count, pct_start=0.15
    )
    sampler = train.make_sampler(TrainingConfig(), LORA_BATCH_SIZE)
    for _ in range(step_count):
        images, labels = next(sampler)
        F.cross_entropy(classifier(images), labels).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return classifier.eval()


def main():
    """Parse the arguments, run the benchmark and print its results."""
    runners = {
        "everlearn": run_everlearn,
        "probe": run_probe,
        "whitened": run_whitened_probe,
        "lora": run_lora,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+", help="Directories with train/ and test/.")
    parser.add_argument("--only", nargs="+", choices=runners, default=list(runners))
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--lora-rates", type=float, nargs="+", default=[3e-4, 1e-3, 3e-3])
    parser.add_argument("--lora-epochs", type=int, default=10)
    args = parser.parse_args()
    configure_allocator()
    for directory in args.data:
        for name in args.only:
            model = everlearn.create(
                args.backbone, image_size=args.image_size, pretrained_task=False
            )
            start_time = time.perf_counter()
            accuracy = runners[name](model, directory, args)
            seconds = time.perf_counter() - start_time
            print(f"{directory.name}, {name}: {accuracy:.1%} in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
