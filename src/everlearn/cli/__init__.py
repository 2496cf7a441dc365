"""The `everlearn` command: a thin layer over the library.

Commands import torch only when they run, so that `--help` and `info` start quickly.
"""

import gc
import io
import os
import sys
from collections.abc import Callable, Sequence

from cyclopts import App

from everlearn.cli.add import add
from everlearn.cli.classes import classes
from everlearn.cli.conversion import export, import_
from everlearn.cli.diagnosis import audit, evaluate
from everlearn.cli.experiments import compare, demo, methods, reproduce
from everlearn.cli.inference import embed, predict
from everlearn.cli.management import calibrate, copy, info, redo, remove, rename, undo
from everlearn.cli.output import print_error
from everlearn.cli.serve import serve
from everlearn.data.image_formats import configure_pillow
from everlearn.errors import EverlearnError
from everlearn.utils.memory import configure_allocator, translate_out_of_memory

app = App(
    name="everlearn",
    help="Continual learning for image classifiers: add tasks and classes without the old images.",
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
COMMANDS: tuple[Callable[..., int | None] | App, ...] = (
    add,
    predict,
    evaluate,
    audit,
    info,
    serve,
    embed,
    export,
    copy,
    import_,
    classes,
    rename,
    remove,
    undo,
    redo,
    calibrate,
    methods,
    compare,
    reproduce,
    demo,
)
for order, command in enumerate(COMMANDS):
    if isinstance(command, App):
        command.sort_key = order
        app.command(command)
    else:
        app.command(command, sort_key=order)


def _configure_process() -> None:
    """Set the process-wide state that a library call must leave to its host."""
    configure_allocator()
    configure_pillow()
    # Importing torch creates many objects and little garbage, so frequent collections slow it.
    gc.set_threshold(1_000_000)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments`, by default `sys.argv`, and return its exit code."""
    _configure_process()
    try:
        with translate_out_of_memory():
            return app(arguments) or 0
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (EverlearnError, OSError) as error:
        print_error(str(error))
        return 1
    except KeyboardInterrupt:
        print_error(
            "Interrupted. An add or a comparison continues if you run the same command again."
        )
        return 130
