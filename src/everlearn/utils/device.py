"""Choosing the device, and seeding its random number generator."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from everlearn.errors import SettingsError


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators of the CPU and of `device`, and restore the caller's afterwards."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


def select_device(device: str | torch.device | None) -> torch.device:
    """Parse `device`, or choose a usable accelerator. Under torchrun, each rank gets its own."""
    try:
        selected = torch.device(device or torch.accelerator.current_accelerator(True) or "cpu")
    except RuntimeError as error:
        raise SettingsError(f"Can't use the device {device!r}: {error}") from None
    if (
        selected.type not in ("cpu", "mps")
        and selected.index is None
        and "LOCAL_RANK" in os.environ
    ):
        return torch.device(selected.type, int(os.environ["LOCAL_RANK"]))
    return selected


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
