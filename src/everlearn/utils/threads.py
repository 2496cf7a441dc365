"""This process's share of the cores, and a thread pool on them. Nothing here imports torch."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor


def get_local_world_size() -> int:
    """Return the number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def get_thread_count() -> int:
    """Return the number of cores for this rank. torchrun sets torch's own count to 1."""
    if get_local_world_size() == 1 and (torch := sys.modules.get("torch")):
        return torch.get_num_threads()
    return max(1, (os.process_cpu_count() or 1) // get_local_world_size())


def parallel_map[T, U](function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """Return `function` of each of `items`, computed in this rank's threads."""
    # No prefetching: decoding concurrently with the network would stall the network's threads.
    with ThreadPoolExecutor(get_thread_count()) as pool:
        return list(pool.map(function, items))
