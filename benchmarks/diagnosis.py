"""How well `audit` finds randomized labels, and how well heatmaps find a planted mark.

python benchmarks/diagnosis.py DATA/five/birds/train
"""

import argparse
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

import everlearn
from everlearn.config import DEFAULT_BACKBONE
from everlearn.data.transforms import normalize_batch
from everlearn.inference.evidence import compute_evidence

WRONG_FRACTION, SEED_COUNT = 0.05, 3
SIZE, MARK_SIZE, TRAIN_COUNT, TEST_COUNT = 224, 40, 80, 30


def measure_audit(paths, backbone):
    """Print the recall and precision with which relabeled images are found."""
    classes = sorted({path.parent.name for path in paths})
    for seed in range(SEED_COUNT):
        rng, labels = random.Random(seed), {path: path.parent.name for path in paths}
        wrong = rng.sample(paths, round(WRONG_FRACTION * len(paths)))
        labels |= {path: rng.choice([c for c in classes if c != labels[path]]) for path in wrong}
        suspects = everlearn.audit(labels, backbone=backbone).suspected_label_errors
        count = len({suspect.path for suspect in suspects} & set(map(str, wrong)))
        print(f"audit: found {count} of {len(wrong)}, among {len(suspects)} suspects", flush=True)


def measure_heatmaps(paths, backbone):
    """Learn which photos have a ring, and print how often the heatmap's peak is on it."""
    rng, images, corners = random.Random(0), [], []
    for index, path in enumerate(rng.sample(paths, TRAIN_COUNT + TEST_COUNT)):
        images.append(Image.open(path).convert("RGB").resize((SIZE, SIZE)))
        corners.append([rng.randrange(SIZE - MARK_SIZE) for _ in range(2)])
        if index % 2 or index >= TRAIN_COUNT:
            box = [*corners[-1], *(start + MARK_SIZE for start in corners[-1])]
            ImageDraw.Draw(images[-1]).ellipse(box, "white", "magenta", width=8)
    model = everlearn.create(backbone, image_size=SIZE, pretrained_task=False)
    labeled = [(image, index % 2) for index, image in enumerate(images[:TRAIN_COUNT])]
    model.add("marks", labeled, method="lda")
    pixels = torch.from_numpy(np.stack(images[TRAIN_COUNT:]))
    inputs = normalize_batch(pixels, model.manifest.tasks[0].normalisation, model.network.device)
    marked = torch.ones(TEST_COUNT, dtype=torch.long)
    evidence = compute_evidence(model.network, inputs, 0, marked, 1 - marked)
    side = evidence.shape[2]
    rows, columns = torch.unravel_index(evidence.flatten(1).argmax(dim=1), (side, side))
    offsets = (torch.stack([columns, rows], 1) + 0.5) * SIZE / side - torch.tensor(
        corners[TRAIN_COUNT:]
    )
    count = ((offsets >= 0) & (offsets <= MARK_SIZE)).all(dim=1).sum()
    print(f"heatmaps: the peak is on the mark in {count} of {TEST_COUNT} photos")


def main():
    """Parse the arguments, run the benchmark and print its results."""
    measures = {"audit": measure_audit, "heatmaps": measure_heatmaps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="A directory of class directories.")
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    args = parser.parse_args()
    for name in args.only:
        measures[name](sorted(args.images.glob("*/*")), args.backbone)


if __name__ == "__main__":
    main()
