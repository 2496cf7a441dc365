"""What library calls cost the host program, and what they leave unchanged in it."""

import platform
import subprocess
import sys

import pytest
import torch

from everlearn.utils.device import fork_seeded_rng

requires_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

HOST_PROGRAM = """
import ctypes, gc, sys

def raise_state_changed(*arguments):
    raise AssertionError("process-wide state was changed")

ctypes.CDLL.mallopt = raise_state_changed
expected = gc.isenabled(), gc.get_threshold()
import everlearn

model = everlearn.create("test_resnet", image_size=32, pretrained=False, device="cpu")
model.add("first", sys.argv[1], method="features", force=True)
model.predict(sys.argv[1])
assert (gc.isenabled(), gc.get_threshold()) == expected
"""

CALIBRATION_PROGRAM = """
import pathlib, re, torch
from everlearn.inference.calibration import fit_temperature

def get_peak_kilobytes():
    return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

logits, labels = torch.randn(2000, 1000), torch.randint(1000, (2000,))
baseline = get_peak_kilobytes()
fit_temperature(logits, labels)
print(get_peak_kilobytes() - baseline)
"""


def run_python(program, *arguments):
    """Use a new process, since other tests run the command, which configures this one."""
    command = [sys.executable, "-c", program, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_library_keeps_allocator_and_garbage_collector_settings(data_root):
    run_python(HOST_PROGRAM, data_root / "first")


@pytest.mark.slow
@requires_glibc
def test_fit_temperature_needs_under_100_megabytes_at_1000_classes():
    assert int(run_python(CALIBRATION_PROGRAM)) < 100_000


def test_fork_seeded_rng_seeds_the_block_and_restores_the_generator():
    expected_state = torch.get_rng_state()
    with fork_seeded_rng(7, torch.device("cpu")):
        actual = torch.rand(4)
    assert actual.equal(torch.rand(4, generator=torch.Generator().manual_seed(7)))
    assert torch.get_rng_state().equal(expected_state)
