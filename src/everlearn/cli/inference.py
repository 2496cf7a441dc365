"""The `predict` and `embed` commands."""

import io
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import everlearn
from everlearn.cli.options import (
    DEFAULT_HARDWARE,
    Flag,
    HardwareOptions,
    JsonFlag,
    collect_set_options,
)
from everlearn.cli.output import (
    TerminalProgress,
    escape_control_characters,
    print_csv,
    print_json,
    print_json_lines,
    print_message,
    warn_skipped,
)
from everlearn.config import INFERENCE_BATCH_SIZE
from everlearn.data.examples import iter_examples
from everlearn.data.types import Example, SkippedFile
from everlearn.errors import DataError, SettingsError
from everlearn.progress import SILENT
from everlearn.results import Prediction, format_count, format_percent
from everlearn.serving.loading import open_classifier
from everlearn.storage.atomic_io import validate_output_path, write_output_file

CSV_COLUMNS = ("path", "task", "label", "probability", "unfamiliar")
MAX_PATH_LENGTH = 4096

type Result = tuple[list[Prediction], list[SkippedFile]]
PathList = Annotated[Path | None, Parameter(allow_leading_hyphen=True)]


def predict(
    model: Path,
    /,
    *paths: Path,
    paths_from: PathList = None,
    task: str | None = None,
    all_tasks: Flag = False,
    top: int = 1,
    ood_threshold: float = 0.0,
    uncertain_first: Flag = False,
    csv: Flag = False,
    jsonl: Flag = False,
    json: JsonFlag = False,
    hardware: HardwareOptions = DEFAULT_HARDWARE,
) -> int:
    """Classify images. Exits with 1 if some could not be read.

    Args:
        model: The model directory, or an exported ONNX file.
        paths: Image files, or directories of them.
        paths_from: A UTF-8 file with an image's path on each line, or - for standard input.
        task: The task to predict. By default, each image's task is inferred.
        all_tasks: Predict every task, in one backbone pass.
        top: The number of labels to give for each image.
        ood_threshold: Flag an image as out of distribution if its score is above this. Lower
            flags more. `evaluate` helps to choose it.
        uncertain_first: Order by rising probability, so that the images to label next come first.
        csv: Stream CSV, with a row for each image and task.
        jsonl: Stream JSON Lines, likewise.
    """
    if not (paths or paths_from):
        raise SettingsError("Name at least one image or directory after MODEL, or --paths-from.")
    if all_tasks and task is not None:
        raise SettingsError("Give either --task or --all-tasks.")
    if csv + json + jsonl > 1:
        raise SettingsError("Give either --csv or --json or --jsonl.")
    classifier = open_classifier(model, **collect_set_options(hardware))
    tasks = classifier.tasks if all_tasks else task

    def predict_chunk(examples: Sequence[Example]) -> Result:
        skipped: list[SkippedFile] = []
        options = tasks, top, ood_threshold, skipped.append, SILENT
        return list(classifier.predict_examples(examples, *options)), skipped

    if paths_from and str(paths_from) != "-" and not paths_from.exists():
        raise DataError(f"{paths_from} doesn't exist.")
    predict_chunk([])  # Reject invalid options before any output.
    examples, skipped_count = list(iter_examples(paths)), 0
    is_sharded = "TORCHELASTIC_RUN_ID" in os.environ
    is_main = not is_sharded or os.environ["RANK"] == "0"

    def iter_predictions() -> Iterator[Prediction]:
        nonlocal skipped_count
        listed = _read_path_list(paths_from) if paths_from else ()
        chunks = itertools.batched(
            itertools.chain(examples, listed), INFERENCE_BATCH_SIZE, strict=False
        )
        results = _map_sharded(predict_chunk, chunks) if is_sharded else map(predict_chunk, chunks)
        for predictions, skipped in results:
            skipped_count += len(skipped)
            warn_skipped(skipped if is_main else [])
            yield from predictions

    predictions: Iterable[Prediction] = iter_predictions()
    if not is_main:
        for _ in predictions:  # Rank 0 prints what every rank computes.
            pass
        return 0
    # A progress bar would capture the rows that stream to standard output.
    if uncertain_first or not (csv or jsonl):
        total = len(examples) * (len(classifier.tasks) if all_tasks else 1)
        with TerminalProgress() as progress:
            predictions = list(
                predictions if paths_from else progress.track(predictions, "Classifying", total)
            )
        if uncertain_first:
            predictions.sort(key=lambda prediction: prediction.probability)
    if json:
        print_json([asdict(prediction) for prediction in predictions])
    elif jsonl:
        print_json_lines(map(asdict, predictions))
    elif csv:
        classes = (names for name, names in classifier.tasks.items() if task in (None, name))
        print_csv(
            _list_csv_columns(min(top, max(map(len, classes), default=top))),
            map(_make_csv_row, predictions),
        )
    else:
        _print_predictions(list(predictions))
    return 1 if skipped_count else 0


def _read_path_list(file: Path) -> Iterator[Example]:
    """Yield an example for each line of `file`. One that is missing is reported as unreadable."""
    with ExitStack() as stack:
        stream = sys.stdin.buffer if str(file) == "-" else stack.enter_context(file.open("rb"))
        while line := stream.readline(MAX_PATH_LENGTH):
            if b"\0" in line or len(line) == MAX_PATH_LENGTH:
                raise DataError(f"{file} must be UTF-8 text with one path on each line.")
            if text := line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n"):
                try:
                    yield from iter_examples(text)
                except DataError, OSError:  # The decoder reports the cause, and the job goes on.
                    yield Example(Path(text), label="")


def _map_sharded(
    function: Callable[[Sequence[Example]], Result], chunks: Iterator[Sequence[Example]]
) -> Iterator[Result]:
    """Give each rank one of rank 0's `chunks` at a time, and yield all results in order."""
    import torch

    from everlearn.utils import distributed

    with distributed.join_process_group(torch.device("cpu")):
        size = distributed.get_world_size()
        while group := distributed.run_on_main_process(
            lambda: list(itertools.islice(chunks, size))
        ):
            yield from distributed.map_across_ranks(lambda own: list(map(function, own)), group)


def _print_predictions(predictions: list[Prediction]) -> None:
    width = max((len(str(prediction.path)) for prediction in predictions), default=0)
    for prediction in predictions:
        candidates = ", ".join(
            f"{candidate.label} ({format_percent(candidate.probability)})"
            for candidate in prediction.top
        )
        line = f"{prediction.path:<{width}}  {prediction.task}: {candidates}"
        line += "  [out of distribution]" if prediction.unfamiliar else ""
        print(escape_control_characters(line).replace("\n", r"\n"))


def _list_csv_columns(label_count: int) -> list[str]:
    ranks = range(2, label_count + 1)
    others = [f"{name}_{rank}" for rank in ranks for name in ("label", "probability")]
    return [*CSV_COLUMNS, *others, "ood_score"]


def _make_csv_row(prediction: Prediction) -> dict[str, object]:
    row = {name: getattr(prediction, name) for name in (*CSV_COLUMNS, "ood_score")}
    for rank, candidate in enumerate(prediction.top[1:], start=2):
        row |= {f"label_{rank}": candidate.label, f"probability_{rank}": candidate.probability}
    return row


def embed(
    model: Path,
    /,
    *paths: Path,
    out: Path,
    pooled: Flag = False,
    json: JsonFlag = False,
    hardware: HardwareOptions = DEFAULT_HARDWARE,
) -> int:
    """Write each image's embedding with its path. Exits with 1 if some could not be read.

    Args:
        model: The model directory.
        paths: Image files, or directories of them.
        out: The .npz file to write, with the arrays paths and embeddings.
        pooled: Write the wider descriptors that the default heads read.
    """
    import numpy as np

    if not paths:
        raise SettingsError("Name at least one image or directory after MODEL.")
    out, skipped = validate_output_path(out, ".npz"), list[SkippedFile]()
    with TerminalProgress() as progress:
        result = everlearn.load(model, **collect_set_options(hardware)).embed(
            paths, pooled=pooled, on_unreadable=skipped.append, progress=progress
        )
    warn_skipped(skipped)
    content = io.BytesIO()
    np.savez(content, paths=np.array(result.paths, str), embeddings=result.embeddings)
    write_output_file(out, content.getvalue())
    image_count, width = result.embeddings.shape
    if json:
        summary = {"file": str(out), "images": image_count, "width": width}
        print_json(summary | {"skipped": list(map(asdict, skipped))})
    else:
        print_message(f"Wrote {format_count(image_count, 'embedding')} of width {width} to {out}.")
    return 1 if skipped else 0
