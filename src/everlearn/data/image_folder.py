"""Labeled images in directories: detecting splits, classes and wrapper directories."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from everlearn.data.directory_tree import Directory, get_directory_name
from everlearn.data.directory_view import hide_paths
from everlearn.data.label_file import (
    LabelFileSource,
    find_metadata_file,
    open_label_file_beside,
    open_metadata,
)
from everlearn.data.masks import find_mask_trees, find_masks
from everlearn.data.split_names import (
    SPLIT_NAMES,
    SplitName,
    get_named_split,
    is_generic_name,
    parse_split_name,
    tokenize_name,
)
from everlearn.data.types import (
    DEFAULT_LAYOUT,
    IMAGE_DIRECTORY_OPTION,
    LEAF_CLASSES_OPTION,
    Example,
    LayoutOptions,
    SkippedFile,
    Split,
    SplitIndex,
    normalize_name,
)
from everlearn.errors import DataError

EXPECTED_LAYOUT = """\
Expected one directory for each class, or train/ with optional val/ and test/ laid out that way:

    photos/                   photos/
        cat/001.jpg               train/cat/001.jpg
        dog/002.jpg               train/dog/002.jpg
                                  test/cat/003.jpg

Or pass a CSV or TSV file with a path and a label column."""

UNLABELED_NAME = re.compile(r"unknown|unlabell?ed|unsorted|all", re.IGNORECASE)


class ImageFolderSource:
    """A directory of `<class>/<images>`, or of `train/`, `val/` and `test/` with that layout.

    Raises DataError if `path` is not a directory.
    """

    description = "folder"  # Stored in setup.json, which must match when a comparison resumes.

    def __init__(self, path: Path, layout: LayoutOptions = DEFAULT_LAYOUT) -> None:
        if not path.is_dir():
            problem = "is not a directory" if path.exists() else "doesn't exist"
            raise DataError(f"{path} {problem}. {EXPECTED_LAYOUT}")
        self.path, self.layout = path, layout
        self.name = get_directory_name(path)

    def list_split(self, split: Split) -> SplitIndex | None:
        """List `split` from a label file if there is one, or else from the class directories."""
        root, skipped = _skip_wrappers(Directory(self.path))
        layout = self.layout
        if layout.image_directory is not None:
            if label_file := open_label_file_beside(root, "train", layout):
                return label_file.list_split(split)
            root, skipped = _skip_wrappers(Directory(layout.resolve_image_directory(self.path)))
            layout = replace(layout, image_directory=None)
        splits = find_split_directories(root) or _find_class_splits(root)
        train_directory = _select_split(root, splits, "train", skipped) if splits else root
        if train_directory and (
            split_index := _list_label_file(root, splits, train_directory, split, layout)
        ):
            if split_index.examples or split_index.skipped:
                return split_index
            test_directory = _select_split(root, splits, split, []) if split == "test" else None
            return SplitIndex([], [_report_unlabeled(test_directory)]) if test_directory else None

        if split == "train":  # Reported once, not again for each split.
            if splits and not _are_inside_classes(splits, root):
                skipped += _report_outside_splits(root, splits)
            directory = train_directory
        else:
            directory = _select_split(root, splits, split, skipped := [])
        if directory is None:
            return None
        if split != "train" and train_directory and _is_unlabeled(directory, train_directory):
            return SplitIndex([], [_report_unlabeled(directory)]) if split == "test" else None
        if split == "train" and list(splits.values()).count("val") == 1:
            val_directory = _select_split(root, splits, "val", [])
            if val_directory and _is_unlabeled(val_directory, directory):
                skipped.append(_report_unlabeled(val_directory))

        if directory.path != root.path and (
            label_file := open_metadata(directory, layout, directory)
        ):
            split_index = (
                label_file.list_split(split) or label_file.list_split("train") or SplitIndex([], [])
            )
            return replace(
                split_index,
                skipped=skipped + split_index.skipped + _report_unlisted(directory, label_file),
            )
        layout.check_unset("class directories with no label file", "label_column")
        split_index = list_classes(directory, skipped)
        if layout.leaf_classes:
            return _label_by_leaf(split_index, directory, train_directory or directory)
        return replace(split_index, notes=_describe_merged_classes(split_index, directory))


def _list_label_file(
    root: Directory,
    splits: dict[Directory, Split],
    train_directory: Directory,
    split: Split,
    layout: LayoutOptions,
) -> SplitIndex | None:
    """List `split` from a label file in `root`. Return None if no such file gives the labels."""
    if train_directory.path != root.path and find_metadata_file(train_directory):
        return None
    label_file = open_metadata(root, layout, train_directory)
    if label_file is None and (layout.label_column or _lacks_classes(train_directory)):
        label_file = open_label_file_beside(root, "train", layout)
    if label_file is None:
        return None
    if label_file.columns.split_index is not None:
        return label_file.list_split(split) or SplitIndex([], [])
    if split != "train" and (split_file := open_label_file_beside(root, split, layout)):
        return split_file.list_split("train")
    split_by_path = {directory.path: name for directory, name in splits.items()}
    examples = [
        example
        for example in label_file.list_all_examples()
        if next(filter(None, map(split_by_path.get, Path(example.location).parents)), "train")
        == split
    ]
    train_index = label_file.list_split("train") if split == "train" else None
    return SplitIndex(
        examples,
        train_index.skipped + _report_unlisted(train_directory, label_file) if train_index else [],
    )


def _report_unlisted(directory: Directory, label_file: LabelFileSource) -> list[SkippedFile]:
    listed_images = {example.source for example in label_file.list_all_examples()}
    images = (image for child in directory.walk() for image in child.images)
    reason = f"no label in {label_file.file.name}"
    return [SkippedFile(str(image), reason) for image in images if image not in listed_images]


def _select_split(
    root: Directory, splits: dict[Directory, Split], split: Split, skipped: list[SkippedFile]
) -> Directory | None:
    matches = [directory for directory in splits if splits[directory] == split]
    if not matches:
        return None
    if _are_inside_classes(splits, root):
        return _select_class_split(root, splits, split)
    if len(matches) > 1:
        names = " and ".join(f"{directory.name}/" for directory in matches)
        raise DataError(f"{root.path} has {names}, which name the same split. Keep one.")
    directory = _hide_mask_trees(matches[0], skipped)
    if _is_wrapper(directory) and not find_metadata_file(directory):
        inner = directory.subdirectories[0]
        if inner.name == directory.name or is_generic_name(inner.name):  # train/train/<class>
            skipped += _report_unclassified_files(directory)
            return _hide_mask_trees(inner, skipped)
    return directory


def _find_class_splits(root: Directory) -> dict[Directory, Split]:
    """Return the splits of a `<class>/<split>/` layout, without reading any of them."""
    names_by_class = [_select_split_names(child) for child in root.subdirectories]
    # `vehicle/train/` is a subclass, unless it has a counterpart in another split.
    if not any(
        name.split == "train" and _is_paired(name, names)
        for names in names_by_class
        for name in names.values()
    ):
        return {}
    return {
        child: name.split
        for names in names_by_class
        for child, name in names.items()
        if not name.qualifier or _is_paired(name, names)
    }


def _are_inside_classes(splits: dict[Directory, Split], root: Directory) -> bool:
    return any(directory.path.parent != root.path for directory in splits)


def _select_class_split(root: Directory, splits: dict[Directory, Split], split: Split) -> Directory:
    """Return `root` with only `split` in each class. Images in no split are training images."""
    if split == "train":
        return hide_paths(root, [child.path for child in splits if splits[child] != "train"])
    paths = list(root.files)
    for class_directory in root.subdirectories:
        children = class_directory.subdirectories
        others = [child.path for child in children if splits.get(child) != split]
        has_split = len(others) < len(children)
        paths += others + class_directory.files if has_split else [class_directory.path]
    return hide_paths(root, paths)


def _hide_mask_trees(directory: Directory, skipped: list[SkippedFile]) -> Directory:
    paths = [tree.path for tree in find_mask_trees(directory)]
    skipped += [SkippedFile(str(path), "a directory of segmentation masks") for path in paths]
    return hide_paths(directory, paths)


def _lacks_classes(directory: Directory) -> bool:
    """Return whether the images are directly in `directory`, or in a child such as `images/`."""
    children = [child for child in directory.subdirectories if child.contains_images]
    if len(children) != 1:
        return not children and bool(directory.images)
    name = children[0].name
    return is_generic_name(name) or name == directory.name or bool(UNLABELED_NAME.fullmatch(name))


def _is_unlabeled(directory: Directory, train_directory: Directory) -> bool:
    class_names = {child.name for child in train_directory.subdirectories}
    has_class = any(child.name in class_names for child in directory.subdirectories)
    if find_metadata_file(directory):
        return False
    return _lacks_classes(directory) and (not has_class or _lacks_classes(train_directory))


def _report_unlabeled(directory: Directory) -> SkippedFile:
    return SkippedFile(str(directory.path), "its images have no labels")


def _get_leaf(path: Path, root: Directory) -> tuple[str, ...]:
    """Return the directory names from `root` to `path`, without generic ones like `images`."""
    class_name, *names = map(normalize_name, path.parts[len(root.path.parts) :])
    return class_name, *(name for name in names if not is_generic_name(name))


def _label_by_leaf(
    split_index: SplitIndex, root: Directory, train_directory: Directory
) -> SplitIndex:
    """Label by leaf directory: by its path, as `apple/fresh`, if leaf names are not unique."""
    leaves = [_get_leaf(Path(example.location).parent, root) for example in split_index.examples]
    train_index = split_index if root == train_directory else list_classes(train_directory)
    all_leaves = {
        *leaves,
        *(
            _get_leaf(Path(example.location).parent, train_directory)
            for example in train_index.examples
        ),
    }
    is_unique = len({leaf[-1] for leaf in all_leaves}) == len(all_leaves)
    examples = [
        replace(example, label=leaf[-1] if is_unique else "/".join(leaf))
        for example, leaf in zip(split_index.examples, leaves, strict=True)
    ]
    return replace(split_index, examples=sorted(examples, key=lambda example: example.label))


def _describe_merged_classes(split_index: SplitIndex, root: Directory) -> list[str]:
    leaves = {
        _get_leaf(path, root)
        for path in {Path(example.location).parent for example in split_index.examples}
    }
    leaf_counts = Counter(leaf[0] for leaf in leaves if len(leaf) > 1)
    if len(leaves) == len({leaf[0] for leaf in leaves}):
        return []
    names = ", ".join(sorted(leaf_counts)[:5]) + (
        f" and {len(leaf_counts) - 5} more" * (len(leaf_counts) > 5)
    )
    return [
        f"Subdirectories were merged into the classes {names}. To make each of the {len(leaves)} "
        f"leaf directories a class, pass {LEAF_CLASSES_OPTION}."
    ]


def find_images(paths: Iterable[Path]) -> list[Path]:
    """Return the files in `paths`, of any suffix, and the images below its directories.

    Raise DataError if a path doesn't exist, or if there is no image.
    """
    paths = list(paths)
    images: list[Path] = []
    for path in paths:
        if path.is_dir():
            root = Directory(path)
            images += [
                image for directory in root.walk([root.resolved_path]) for image in directory.images
            ]
        elif path.exists():
            images.append(path)
        else:
            raise DataError(f"{path} doesn't exist.")
    if not images:
        raise DataError(f"No images found in {', '.join(map(str, paths)) or 'an empty list'}.")
    return images


def _get_exact_split(directory: Directory) -> Split | None:
    return SPLIT_NAMES.get(directory.name.lower())


def _skip_wrappers(directory: Directory) -> tuple[Directory, list[SkippedFile]]:
    """Descend through single-child wrapper directories, such as unzipping creates."""
    skipped: list[SkippedFile] = []
    directory = _hide_mask_trees(directory, skipped)
    while _is_wrapper(directory) and not (
        _get_exact_split(directory.subdirectories[0]) or find_metadata_file(directory)
    ):
        skipped += _report_unclassified_files(directory)
        directory = _hide_mask_trees(directory.subdirectories[0], skipped)
    return directory, skipped


def _is_wrapper(directory: Directory) -> bool:
    """Return whether the only child of `directory` contains the classes, and is not one."""
    if len(directory.subdirectories) != 1:
        return False
    inner = directory.subdirectories[0]
    if _get_exact_split(inner) == "test" and get_named_split(directory.name) != "test":
        return False  # Decided without reading the test split.
    if any(map(_get_exact_split, inner.subdirectories)) or find_split_directories(inner):
        return True
    return bool(find_metadata_file(inner) or _find_class_splits(inner)) or inner.contains_classes


def _report_outside_splits(
    directory: Directory, splits: dict[Directory, Split]
) -> list[SkippedFile]:
    reason = "outside train/, val/ and test/"
    others = [
        SkippedFile(str(other.path), reason) for other in _list_other_directories(directory, splits)
    ]
    return _report_unclassified_files(directory) + others


def _report_unclassified_files(directory: Directory) -> list[SkippedFile]:
    skipped = [SkippedFile(str(image), "not in a class directory") for image in directory.images]
    return skipped + _report_broken_links(directory)


def _report_broken_links(directory: Directory) -> list[SkippedFile]:
    # A link with an image suffix counts as an image, and the decoder reports it.
    links = [link for link in directory.broken_links if link not in directory.images]
    return [SkippedFile(str(link), "broken link") for link in links]


def list_classes(root: Directory, already_skipped: Iterable[SkippedFile] = ()) -> SplitIndex:
    """Label each image with the subdirectory of `root` that contains it, at any depth."""
    examples: list[Example] = []
    skipped = [*already_skipped, *_report_unclassified_files(root)]
    # A link from inside one class into another must not give those images a second label.
    class_paths = [directory.resolved_path for directory in root.subdirectories]
    for class_directory in root.subdirectories:
        directories = list(class_directory.walk(excluded_targets=class_paths))
        label = class_directory.name
        images = [image for directory in directories for image in directory.images]
        masks = find_masks(images, class_directory.path)
        class_examples = [Example(image, label) for image in images if image not in masks]
        skipped += [
            SkippedFile(str(mask), "a segmentation mask") for mask in images if mask in masks
        ]
        examples += class_examples
        skipped += [link for directory in directories for link in _report_broken_links(directory)]
        if not class_examples:
            skipped.append(SkippedFile(str(class_directory.path), "class directory without images"))
    if not examples:
        problem = "has images but no class directories" if root.images else "has no images"
        raise DataError(f"{root.path} {problem}. {EXPECTED_LAYOUT}")
    return SplitIndex(examples, skipped)


def find_split_directories(parent: Directory) -> dict[Directory, Split]:
    """Return the subdirectories that are splits: none where they are classes or a wrapper."""
    names = _select_split_names(parent)
    splits = {directory: name.split for directory, name in names.items()}
    if not splits:
        return {}
    others = _list_other_directories(parent, splits)
    has_several_splits = len(set(splits.values())) > 1
    is_exact = all(map(_get_exact_split, splits))
    is_paired = has_several_splits and all(_is_paired(name, names) for name in names.values())
    if not others and (is_exact or is_paired):
        return splits
    if not any(
        find_metadata_file(directory) or directory.contains_classes
        for directory, split in splits.items()
        if split != "test"
    ):
        return {}
    if len(splits) == len(others) == 1:
        (directory, name), other = *names.items(), others[0]
        if set(name.qualifier) <= set(tokenize_name(other.name)):
            raise DataError(
                f"Can't tell whether {directory.path} is a split or a class beside {other.name}/. "
                f"If it is a split, select it with {IMAGE_DIRECTORY_OPTION}, or rename the other "
                "directory to train, val or test. If both are classes, move them into a new "
                "directory called train."
            )
    return splits if has_several_splits or len(splits) > len(others) + 1 else {}


def _list_other_directories(parent: Directory, splits: dict[Directory, Split]) -> list[Directory]:
    return [
        child for child in parent.subdirectories if child not in splits and child.contains_images
    ]


def _select_split_names(parent: Directory) -> dict[Directory, SplitName]:
    """Select the least qualified names of each split, if their qualifiers are consistent."""
    names = {
        child: name for child in parent.subdirectories if (name := parse_split_name(child.name))
    }
    priorities = {
        child: (bool(name.qualifier), child.name.lower() not in SPLIT_NAMES)
        for child, name in names.items()
    }
    best_priorities = {
        names[child].split: priorities[child]
        for child in sorted(priorities, key=priorities.__getitem__, reverse=True)
    }
    names = {
        child: name
        for child, name in names.items()
        if priorities[child] == best_priorities[name.split]
    }
    qualifiers = {name.qualifier for name in names.values()} - {()}
    if len(qualifiers) <= 1 or SplitName("train", ()) in names.values():
        return names
    # `freight_train` and `test_tube` have no counterpart in another split.
    return {
        child: name
        for child, name in names.items()
        if not name.qualifier or _is_paired(name, names)
    }


def _is_paired(name: SplitName, names: dict[Directory, SplitName]) -> bool:
    return any(
        other.qualifier == name.qualifier and other.split != name.split for other in names.values()
    )
