"""The `classes` commands, which edit the classes of a saved model's task."""

from pathlib import Path
from typing import TYPE_CHECKING

from cyclopts import App

from everlearn.cli.management import edit_model
from everlearn.cli.options import Flag, JsonFlag
from everlearn.cli.output import print_json, print_message

if TYPE_CHECKING:
    from everlearn.model import Model

classes = App(name="classes", help="Remove, rename or merge a task's classes, with no images.")


@classes.command(sort_key=0)
def remove(model: Path, task: str, /, *names: str, json: JsonFlag = False) -> None:
    """Remove classes from a task. The other classes' logits are unchanged.

    Args:
        model: The model directory.
        task: The task.
        names: The classes to remove.
    """
    with edit_model(model, device="cpu") as (loaded, _):
        loaded.remove_classes(task, names)
    _print_edit(loaded, task, json)


@classes.command(sort_key=1)
def rename(model: Path, task: str, old: str, new: str, /, *, json: JsonFlag = False) -> None:
    """Give a class another name.

    Args:
        model: The model directory.
        task: The task.
        old: The class's current name.
        new: The class's new name.
    """
    with edit_model(model, device="cpu") as (loaded, _):
        loaded.rename_class(task, old, new)
    _print_edit(loaded, task, json)


@classes.command(sort_key=2)
def merge(
    model: Path, task: str, /, *names: str, into: str, force: Flag = False, json: JsonFlag = False
) -> None:
    """Make several classes one.

    Args:
        model: The model directory.
        task: The task.
        names: The classes to merge.
        into: The merged class's name. If the task has that class, it is merged too.
        force: Accept an imported task that was calibrated on few images.
    """
    with edit_model(model, device="cpu") as (loaded, _):
        loaded.merge_classes(task, names, into, force=force)
    _print_edit(loaded, task, json)


def _print_edit(model: Model, task_name: str, json: bool) -> None:
    manifest = model.manifest
    task = manifest.tasks[manifest.get_head_index(task_name)]
    edit = manifest.edits[manifest.revisions[-1]]
    if json:
        print_json({"task": task.name, "classes": task.classes, "edit": edit})
    else:
        print_message(
            f"{edit[0].upper()}{edit[1:]}, which has {len(task.classes)} classes. "
            "`everlearn undo` reverts that."
        )
