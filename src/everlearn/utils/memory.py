"""glibc's allocator settings, and out-of-memory errors."""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from everlearn.errors import OutOfMemory

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
# torch has an exception type for an accelerator's memory, but not for the CPU's.
CPU_ALLOCATOR_MESSAGES = ("DefaultCPUAllocator", "std::bad_alloc")

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def configure_allocator() -> None:
    """Keep freed memory in the process, so that each batch's tensors cause no page faults."""
    if _glibc:
        _glibc.mallopt(M_MMAP_MAX, 0)
        _glibc.mallopt(M_TRIM_THRESHOLD, 2**30)


def release_freed_memory() -> None:
    """Return the allocator's free pages to the operating system."""
    if _glibc:
        _glibc.malloc_trim(0)


@contextmanager
def translate_out_of_memory() -> Iterator[None]:
    """Raise `OutOfMemory`, with the original message and advice, for a failed allocation."""
    try:
        yield
    except OutOfMemory:
        raise
    except (MemoryError, RuntimeError) as error:
        torch_error = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
        is_cpu_error = any(message in str(error) for message in CPU_ALLOCATOR_MESSAGES)
        if not (is_cpu_error or isinstance(error, MemoryError | torch_error)):
            raise
        raise OutOfMemory(
            "Out of memory. Try a smaller --batch-size, a later --freeze or, for a new model, a "
            "smaller --image-size or --backbone (batch_size=, freeze=, image_size= or backbone= "
            f"in Python). {error}".rstrip()
        ) from error
