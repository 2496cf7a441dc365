"""Sharing one `add` among the processes that torchrun starts.

Every rank runs the same program on the same global batches. They split the computation and gather
its results, so a method sees whole batches and needs no code of its own for this. Outside
`join_process_group`, there is one rank and nothing here communicates.
"""

import atexit
import itertools
import math
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from everlearn.errors import EverlearnError, SettingsError

PROCESS_GROUP_TIMEOUT = timedelta(minutes=30)
# The other ranks wait while rank 0 downloads a backbone, or waits for the model's lock.
MAIN_PROCESS_TIMEOUT = timedelta(hours=6)

_rank_and_world_size = ContextVar("rank_and_world_size", default=(0, 1))


@contextmanager
def join_process_group(device: torch.device | None) -> Iterator[None]:
    """Use the default process group, started for `device` if needed. With None, run alone."""
    if device and not dist.is_initialized():
        _start_group(device)
    token = _rank_and_world_size.set((dist.get_rank(), dist.get_world_size()) if device else (0, 1))
    try:
        yield
    finally:
        _rank_and_world_size.reset(token)


def _start_group(device: torch.device) -> None:
    if "WORLD_SIZE" not in os.environ:
        raise SettingsError("A distributed add needs a process group. Start it with torchrun.")
    backend = "cpu:gloo"
    if device.type not in ("cpu", "mps"):
        torch.accelerator.set_device_index(device)
        backend += f",{device.type}:{dist.get_default_backend_for_device(device)}"
    dist.init_process_group(backend, timeout=PROCESS_GROUP_TIMEOUT)
    atexit.register(_stop_group)


def _stop_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def is_main_process() -> bool:
    """Return whether this is rank 0."""
    return _rank_and_world_size.get()[0] == 0


def get_world_size() -> int:
    """Return the number of ranks that share the current `add`."""
    return _rank_and_world_size.get()[1]


def get_shard_slice(row_count: int) -> slice:
    """Return this rank's rows of `row_count`. Shards are equally long, so the last may overlap."""
    rank, world_size = _rank_and_world_size.get()
    length = math.ceil(row_count / world_size)
    start = min(rank * length, row_count - length)
    return slice(start, start + length)


def all_gather_rows(shard: Tensor, row_count: int) -> Tensor:
    """Return all `row_count` rows from each rank's `shard`. Gradients flow to this rank's own."""
    rank, world_size = _rank_and_world_size.get()
    if world_size == 1:
        return shard
    shard = shard.contiguous()
    shards = [torch.empty_like(shard) for _ in range(world_size)]
    dist.all_gather(shards, shard.detach())
    if shard.requires_grad:  # Other gradients are whole on every rank, and all get averaged.
        shard.register_hook(lambda gradient: gradient * world_size)
    shards[rank] = shard
    overlaps = (max(0, (index + 1) * len(shard) - row_count) for index in range(world_size))
    return torch.cat([rows[overlap:] for rows, overlap in zip(shards, overlaps, strict=True)])


def map_across_ranks[T, U](
    function: Callable[[Sequence[T]], list[U]], items: Sequence[T]
) -> list[U]:
    """Return `function(items)`, for a function that gives one picklable result for each item."""
    rank, world_size = _rank_and_world_size.get()
    shards = _all_gather_object(function(items[rank::world_size]))
    return [shards[index % world_size][index // world_size] for index in range(len(items))]


def iter_shard[T](items: Iterable[T]) -> Iterator[T]:
    """Yield every world_size-th of `items`, starting at this rank."""
    rank, world_size = _rank_and_world_size.get()
    return itertools.islice(items, rank, None, world_size)


def all_reduce_sum(tensors: Iterable[Tensor]) -> None:
    """Replace each of `tensors` by its sum over all ranks."""
    _run_collective(tensors, dist.all_reduce)


def all_reduce_mean(tensors: Iterable[Tensor]) -> None:
    """Replace each of `tensors` by its mean over all ranks."""
    _run_collective(tensors, lambda flat: dist.all_reduce(flat.div_(get_world_size())))


def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    """Replace `tensors` by rank 0's, since different devices round differently."""
    _run_collective(tensors, lambda flat: dist.broadcast(flat, src=0))


def run_on_main_process[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0 only. Every rank returns its result or raises its error.

    Only this collective has `MAIN_PROCESS_TIMEOUT`.
    """
    if get_world_size() == 1:
        return function()
    group, result = _get_long_timeout_group(dist.group.WORLD), list[Any]([None])
    try:
        if is_main_process():
            with join_process_group(None):
                result = [function()]
    except (EverlearnError, OSError) as error:
        result = [error]
    dist.broadcast_object_list(result, src=0, group=group)
    if isinstance(result[0], Exception):
        raise result[0]
    return result[0]


@cache
def _get_long_timeout_group(default_group: dist.ProcessGroup | None) -> Any:
    """Create, once for each default group, a CPU group with the long timeout."""
    return dist.new_group(backend="gloo", timeout=MAIN_PROCESS_TIMEOUT)


def check_same_on_all_ranks(**values: object) -> None:
    """Raise SettingsError on every rank if any of the named `values` differs between ranks."""
    first, *others = _all_gather_object(values)
    for rank, other in enumerate(others, start=1):
        for name in first:
            if first[name] != other[name]:
                raise SettingsError(
                    f"{name} differs between ranks: {reprlib.repr(first[name])} on rank 0, "
                    f"{reprlib.repr(other[name])} on rank {rank}."
                )


def _all_gather_object[T](value: T) -> list[T]:
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values


@torch.no_grad()
def _run_collective(tensors: Iterable[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Run `collective` in place on all of `tensors`, as one message."""
    if get_world_size() > 1 and (tensors := list(tensors)):
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        collective(flat)
        for tensor, values in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(values.view(tensor.shape))
