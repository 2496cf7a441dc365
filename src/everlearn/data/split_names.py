"""Recognizing the names of the train, val and test splits."""

import re
from typing import NamedTuple

from everlearn.data.types import Split

SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "trn": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "tst": "test",
}
# Words that describe any collection of images, and so name no class.
GENERIC_WORD = r"(?:data|set|split|image|img|photo|pic|picture|file|folder|dir|jpe?g|png)s?"
SPLIT_TOKEN = re.compile(rf"({'|'.join(SPLIT_NAMES)})(?:val)?(?:{GENERIC_WORD})*")
GENERIC_TOKEN = re.compile(rf"(?:{GENERIC_WORD})+")


class SplitName(NamedTuple):
    """The split that a file or directory name refers to, and the rest of that name."""

    split: Split
    qualifier: tuple[str, ...]
    """The tokens that are neither the split nor generic: ("seg",) for `seg_train_images`."""


def tokenize_name(name: str) -> list[str]:
    """Return the lowercase words of `name`, split at punctuation, digits and camel case."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def parse_split_name(name: str) -> SplitName | None:
    """Return None unless `name` names exactly one split. `train_val` is training data."""
    splits, qualifier = set(), []
    for token in tokenize_name(name):
        if match := SPLIT_TOKEN.fullmatch(token):
            splits.add(SPLIT_NAMES[match[1]])
        elif not GENERIC_TOKEN.fullmatch(token):
            qualifier.append(token)
    if "train" in splits:
        splits.discard("val")
    return SplitName(splits.pop(), tuple(qualifier)) if len(splits) == 1 else None


def get_named_split(name: str) -> Split | None:
    """Return the split that `name` refers to, or None."""
    parsed = parse_split_name(name)
    return parsed.split if parsed else None


def is_generic_name(name: str) -> bool:
    """Return whether `name` has only generic and split words, like `images` or `test_set`."""
    tokens = tokenize_name(name)
    return bool(tokens) and all(
        GENERIC_TOKEN.fullmatch(token) or SPLIT_TOKEN.fullmatch(token) for token in tokens
    )
