"""The state of a training run, and the checkpoints from which an interrupted `add` resumes."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from everlearn.data.loader import AugmentedSampler
from everlearn.errors import ModelError, SettingsError, TrainingError
from everlearn.methods.base import Method, StateDict
from everlearn.methods.optimizers import get_optimizer_state, load_optimizer_state
from everlearn.network.multi_head import MultiHeadNetwork
from everlearn.progress import SILENT, Progress
from everlearn.storage.model_directory import (
    delete_checkpoints,
    get_job_name,
    list_checkpoints,
    lock_directory,
    read_checkpoint_bytes,
    write_checkpoint,
)
from everlearn.storage.serialization import serialize_tensors
from everlearn.utils.distributed import is_main_process, run_on_main_process

MIN_SAVE_INTERVAL_SECONDS = 5.0
WORK_TO_SAVE_TIME_RATIO = 100

type History = list[dict[str, float]]
"""The mean of each loss term and metric, for each epoch."""


@dataclass
class TrainerState:
    """Everything that changes from one training step to the next."""

    network: MultiHeadNetwork
    method: Method
    optimizer: Optimizer
    scheduler: LRScheduler
    sampler: AugmentedSampler
    epoch_count: int
    """The number of epochs to train for. A plateau lowers it."""
    step_count: int = 0
    history: History = field(default_factory=list)
    epoch_metrics: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    """Each step's values. They stay on the device, since reading one would synchronize it."""

    def end_epoch(self) -> None:
        """Move the means of `epoch_metrics` to `history`."""
        metrics = self.epoch_metrics.items()
        self.history.append({name: torch.stack(values).mean().item() for name, values in metrics})
        self.epoch_metrics.clear()

    def state_dict(self) -> StateDict:
        """Return the state by name, including the random number generators'."""
        device, rng = self.network.device, {"cpu": torch.get_rng_state()}
        if device.type != "cpu":
            rng[device.type] = torch.get_device_module(device).get_rng_state(device)
        return {
            "method": self.method.state_dict(),
            "optimizer": get_optimizer_state(self.optimizer, self.network),
            "scheduler": self.scheduler.state_dict(),
            "sampler": self.sampler.state_dict(),
            "rng": rng,
            "epoch_count": self.epoch_count,
            "step_count": self.step_count,
            "history": self.history,
            "epoch_metrics": {name: torch.stack(v) for name, v in self.epoch_metrics.items()},
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore `state`, or change nothing if it doesn't match the method's `running_state`."""
        if not self.method.can_load(state["method"]):
            return
        self.method.load_state_dict(state["method"])
        load_optimizer_state(self.optimizer, self.network, state["optimizer"])
        self.scheduler.load_state_dict(state["scheduler"])
        self.sampler.load_state_dict(state["sampler"])
        torch.set_rng_state(state["rng"]["cpu"])  # After the method, which may initialize modules.
        if (device := self.network.device).type != "cpu":
            torch.get_device_module(device).set_rng_state(state["rng"][device.type], device)
        self.epoch_count, self.step_count = state["epoch_count"], state["step_count"]
        self.history = state["history"]
        self.epoch_metrics |= {name: list(v) for name, v in state["epoch_metrics"].items()}


class CheckpointStore:
    """The named checkpoints of one `add`.

    Args:
        path: The model directory. With None, nothing is saved or loaded.
        job: Identifies every input that determines the result.
        progress: Receives a note if a checkpoint can't be written.
    """

    def __init__(
        self, path: Path | None = None, job: str = "", progress: Progress = SILENT
    ) -> None:
        self.path, self.job, self.progress = path, job, progress
        self.is_writable = path is not None and is_main_process()
        self.next_save_time = time.monotonic() + MIN_SAVE_INTERVAL_SECONDS

    @property
    def is_due(self) -> bool:
        """Whether this process saves checkpoints, and the save interval has elapsed."""
        return self.is_writable and time.monotonic() >= self.next_save_time

    def save(self, name: str, state: StateDict) -> None:
        """Write `state` as checkpoint `name`. A write error disables saving and isn't raised."""
        assert self.path is not None
        start_time = time.monotonic()
        try:
            write_checkpoint(self.path, self.job, name, _serialize_state(state))
        except ModelError as error:
            self.is_writable = False
            delete_checkpoints(self.path)  # The model itself may need the disk space.
            self.progress.note(f"{error} Continuing, but this add could not be resumed.")
        interval = WORK_TO_SAVE_TIME_RATIO * (time.monotonic() - start_time)
        self.next_save_time = time.monotonic() + max(MIN_SAVE_INTERVAL_SECONDS, interval)

    def load(self, name: str, device: torch.device | str = "cpu") -> StateDict | None:
        """Read checkpoint `name` on every rank.

        Args:
            name: The name that was given to `save`.
            device: The device for the tensors that were on an accelerator.

        Returns:
            The saved state, or None if the checkpoint is missing or corrupt.
        """
        path = self.path
        content = path and run_on_main_process(lambda: read_checkpoint_bytes(path, self.job, name))
        return _deserialize_state(content, device) if content else None

    def get_or_compute(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """Return the tensor saved as `name`, on the CPU, or else call `compute` and save that."""
        result: Tensor = state["result"] if (state := self.load(name)) else compute()
        if self.is_writable and not state:
            self.save(name, {"result": result})
        return result


@contextmanager
def open_checkpoint_store(
    path: Path, revision_count: int, digest: str, progress: Progress
) -> Iterator[CheckpointStore]:
    """Lock a model directory and open its checkpoints, which stay until a model is saved there.

    Args:
        path: The model directory.
        revision_count: The model's revision count before this `add`.
        digest: A hash of the inputs. Checkpoints of this revision with another hash are deleted.
        progress: Receives a note when checkpoints are found.

    Yields:
        The store. A `SettingsError` or `TrainingError` in the block deletes its checkpoints.
    """
    job, revision_prefix = get_job_name(revision_count, digest), get_job_name(revision_count)

    def acquire_directory() -> None:
        stack.enter_context(lock_directory(path, progress))
        if list_checkpoints(path, job):
            progress.note("Resuming the add that was interrupted.")
        elif list_checkpoints(path, revision_prefix):
            progress.note("Restarting: the interrupted add had other images or settings.")
            delete_checkpoints(path, revision_prefix)

    with ExitStack() as stack:
        run_on_main_process(acquire_directory)
        try:
            yield CheckpointStore(path, job, progress)
        except SettingsError, TrainingError:  # This add failed, so there is nothing to resume.
            if is_main_process():
                delete_checkpoints(path, job)
            raise


def _serialize_state(state: StateDict) -> bytes:
    """Store each tensor under its key path, and the rest of `state` as JSON."""
    tensors: dict[str, Tensor] = {}

    def extract_tensors(value: Any, path: str) -> Any:
        if isinstance(value, dict):
            return {key: extract_tensors(item, f"{path}/{key}") for key, item in value.items()}
        if isinstance(value, list):
            return [extract_tensors(item, f"{path}/{index}") for index, item in enumerate(value)]
        if not isinstance(value, Tensor):
            return value
        tensors[path] = value
        # safetensors drops the memory layout, which fused optimizers and matmul depend on.
        return {"$tensor": [path, torch.empty_like(value, device="meta").stride(), value.is_cpu]}

    structure = bytearray(json.dumps(extract_tensors(state, "")).encode())
    return serialize_tensors(
        tensors | {"structure": torch.frombuffer(structure, dtype=torch.uint8)}
    )


def _deserialize_state(content: bytes, device: torch.device | str) -> StateDict:
    tensors = safetensors.torch.load(content)

    def restore_tensor(node: StateDict) -> StateDict | Tensor:
        if "$tensor" not in node:
            return node
        path, stride, is_cpu = node["$tensor"]
        saved = tensors.pop(path)
        tensor = saved.new_empty_strided(saved.shape, stride, device="cpu" if is_cpu else device)
        return tensor.copy_(saved)

    return dict(json.loads(tensors["structure"].numpy().tobytes(), object_hook=restore_tensor))
