"""The environment and peak memory usage of a run."""

import platform
import threading
from importlib.metadata import version

import psutil
import torch

from everlearn.utils.memory import release_freed_memory

SAMPLING_INTERVAL_SECONDS = 0.05


def describe_environment(device: torch.device) -> dict[str, str]:
    """Return the package versions and the hardware of a run on `device`."""
    return {
        **{package: version(package) for package in ("everlearn", "torch", "torchvision", "timm")},
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "processor": str(torch.cpu.get_capabilities().get("cpu_name") or platform.processor()),
        "threads": str(torch.get_num_threads()),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
    }


class PeakMemoryMonitor:
    """A context manager that measures peak CUDA memory, or peak RSS on other devices."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.peak_bytes = 0
        self._stop_event = threading.Event()
        self._sampler = threading.Thread(target=self._sample_rss, daemon=True)

    def __enter__(self) -> PeakMemoryMonitor:
        release_freed_memory()  # Exclude memory that the previous run freed.
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
        self._sampler.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stop_event.set()
        self._sampler.join()
        if self.device.type == "cuda":
            self.peak_bytes = torch.cuda.max_memory_allocated(self.device)

    def _sample_rss(self) -> None:
        process = psutil.Process()
        self.peak_bytes = process.memory_info().rss
        while not self._stop_event.wait(SAMPLING_INTERVAL_SECONDS):
            self.peak_bytes = max(self.peak_bytes, process.memory_info().rss)
