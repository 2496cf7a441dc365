"""Accuracy after each edit of classes, against a model whose labels were so from the start.

    python benchmarks/class_edits.py CARS-49
    python benchmarks/class_edits.py CUB-200 --only unknown

DATA has train/ and test/. The classes to edit are the first of a seeded permutation.
"""

import argparse
import copy
import random
from pathlib import Path

from clocks import measure_seconds

import everlearn
from everlearn.config import DEFAULT_METHOD

EDITED_CLASS_COUNT = 10
WRONG_LABEL_FRACTION = 0.4


def list_images(directory, new_labels):
    """Map each image's path to its label, for the classes in `new_labels`."""
    return {
        path: label
        for name, label in sorted(new_labels.items())
        for path in sorted((directory / name).iterdir())
    }


def main():
    """Parse the arguments, run the benchmark and print its results."""
    names = ["remove", "merge", "replace", "extend", "unknown"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--method", default=DEFAULT_METHOD)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    train, test, rng = args.data / "train", args.data / "test", random.Random(0)
    classes = sorted(directory.name for directory in train.iterdir())
    rng.shuffle(classes)
    edited, identity = classes[:EDITED_CLASS_COUNT], {name: name for name in classes}

    def learn(images):
        model = everlearn.create()
        model.add("task", images, method=args.method)
        return model

    def report(name, model, edit, reference, new_labels):
        seconds, images = measure_seconds(edit), list_images(test, new_labels)
        actual, expected = (each.evaluate(images, "task").accuracy for each in (model, reference))
        print(f"{name}: {actual:.1%} in {seconds:.1f} s; from the start {expected:.1%}", flush=True)

    if "unknown" in args.only:
        known = {name: name for name in classes[: len(classes) // 2]}
        print(learn(list_images(train, known)).evaluate(args.data, "task").unknown, flush=True)
    if args.only == ["unknown"]:
        return
    full = learn(list_images(train, identity))
    if "remove" in args.only:
        model, labels = copy.copy(full), {name: name for name in classes if name not in edited}
        reference = learn(list_images(train, labels))
        report("remove", model, lambda: model.remove_classes("task", edited), reference, labels)
    if "merge" in args.only:
        model, labels = copy.copy(full), identity | dict.fromkeys(edited, "other")
        reference = learn(list_images(train, labels))
        report(
            "merge", model, lambda: model.merge_classes("task", edited, "other"), reference, labels
        )
    if "replace" in args.only:
        correct = list_images(train, {name: name for name in edited})
        wrong = {
            path: rng.choice(edited) for path in correct if rng.random() < WRONG_LABEL_FRACTION
        }
        model = learn(list_images(train, identity) | wrong)
        report(
            "replace",
            model,
            lambda: model.add("task", correct, extend=True, replace=True),
            full,
            identity,
        )
    if "extend" in args.only:
        paths = sorted((test / classes[0]).iterdir())[:20]
        embedding_seconds = measure_seconds(lambda: full.predict(paths))
        seconds = measure_seconds(
            lambda: full.add("task", dict.fromkeys(paths, "new"), extend=True)
        )
        print(f"extend by {len(paths)} photos: {seconds:.1f} s; predict {embedding_seconds:.1f} s")


if __name__ == "__main__":
    main()
