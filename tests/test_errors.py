"""System failures and oversized inputs give a clear error, and leave the model unchanged."""

import errno
import io
import os
import subprocess
import sys

import pytest
import timm
import torch
from helpers import read_files, serialize_state
from PIL import Image

import everlearn
from everlearn.cli import main
from everlearn.data import table
from everlearn.data.directory_tree import MAX_DEPTH
from everlearn.data.reading import MAX_CLASSES
from everlearn.utils.memory import translate_out_of_memory

ONE_EPOCH = ["--method", "lwf", "--epochs", "1"]


@pytest.fixture
def model_directory(model, tmp_path):
    """Yield a saved model's directory, and assert on teardown that its files are unchanged."""
    model.save(tmp_path / "model")
    before = read_files(tmp_path / "model")
    yield tmp_path / "model"
    after = read_files(tmp_path / "model")
    assert {name: after[name] for name in after if not name.startswith(".unfinished")} == before


def make_failing_function(error_number):
    def raise_os_error(*_, **__):
        raise OSError(error_number, os.strerror(error_number))

    return raise_os_error


def test_full_disk_is_reported(run_cli, model_directory, data_root, monkeypatch):
    monkeypatch.setattr(os, "fsync", make_failing_function(errno.ENOSPC))
    exit_code, output, errors = run_cli("add", model_directory, data_root / "first", *ONE_EPOCH)
    assert exit_code == 1, errors
    assert output == ""
    assert "No space left" in errors


def test_read_only_directory_rejects_add_and_allows_predict(
    run_cli, model_directory, data_root, monkeypatch
):
    monkeypatch.setattr(os, "access", lambda *_, **__: False)  # Root may write anywhere.
    monkeypatch.setattr("everlearn.training.add_task.read_task", None)
    exit_code, _, errors = run_cli("add", model_directory, data_root / "first")
    assert exit_code == 1, errors
    assert "read-only" in errors
    with pytest.raises(everlearn.ModelError, match="read-only"):
        everlearn.load(model_directory).save(model_directory)
    assert run_cli("predict", model_directory, data_root / "first" / "test")[0] == 0


def test_failed_download_is_reported(run_cli, data_root, tmp_path, monkeypatch):
    monkeypatch.setattr(timm, "create_model", make_failing_function(errno.ENETUNREACH))
    exit_code, _, errors = run_cli("add", tmp_path / "new", data_root / "first")
    assert exit_code == 1, errors
    assert "Can't get the backbone" in errors
    assert "unreachable" in errors
    with pytest.raises(everlearn.ModelError, match="unreachable"):
        everlearn.create()
    assert not (tmp_path / "new").exists()


def test_out_of_memory_is_reported_and_model_is_unchanged(
    run_cli, model, model_directory, data_root, monkeypatch
):
    monkeypatch.setattr("everlearn.training.loop.forward_step", lambda *_: torch.empty(2**60))
    exit_code, _, errors = run_cli("add", model_directory, data_root / "first", *ONE_EPOCH)
    assert exit_code == 1, errors
    assert "Out of memory" in errors
    before = serialize_state(model)
    with pytest.raises(everlearn.OutOfMemory):
        model.add("first", data_root / "first", method="lwf")
    assert serialize_state(model) == before


def test_other_runtime_error_is_not_out_of_memory():
    with pytest.raises(RuntimeError, match="new thread"), translate_out_of_memory():
        raise RuntimeError("can't start new thread")
    with pytest.raises(everlearn.OutOfMemory, match="2 GiB"), translate_out_of_memory():
        raise torch.OutOfMemoryError("Tried to allocate 2 GiB")


def test_cpu_add_never_queries_cuda(run_cli, data_root, model, tmp_path, monkeypatch):
    model.save(tmp_path / "model")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # As NVML says with an old driver.
    monkeypatch.setattr(torch.cuda, "_lazy_init", make_failing_function(errno.ENODEV))
    exit_code, _, errors = run_cli(
        "add", tmp_path / "model", data_root / "first", "--device", "cpu", *ONE_EPOCH
    )
    assert exit_code == 0, errors


def test_redirected_output_is_utf_8_in_legacy_code_page(model, data_root, tmp_path, monkeypatch):
    model.rename("imagenet", "猫")
    model.save(tmp_path / "model")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(["predict", str(tmp_path / "model"), str(data_root / "first/test/ant/0.png")]) == 0
    assert "猫" in sys.stdout.buffer.getvalue().decode()


RESOURCE_LIMITED_SCRIPT = """
import resource, sys, psutil, everlearn.model
from everlearn.cli import main
used = psutil.Process().memory_info().vms
resource.setrlimit(resource.RLIMIT_AS, (used + 700 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
model_directory, *inputs = sys.argv[1:]
print([main(["add", model_directory, data, "--device", "cpu"]) for data in inputs])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
@pytest.mark.slow
def test_oversized_inputs_are_rejected_within_memory_and_cpu_limits(model_directory, tmp_path):
    for label in "ab":
        (tmp_path / "pixels" / label).mkdir(parents=True)
        Image.new("1", (16_000, 16_000)).save(tmp_path / "pixels" / label / "huge.png")
    (tmp_path / "nesting" / "b").mkdir(parents=True)
    tmp_path.joinpath("nesting", *"a" * 2 * MAX_DEPTH).mkdir(parents=True)
    (tmp_path / "0.jpg").touch()
    rows = (f"{index}.jpg,{index}\n" for index in range(MAX_CLASSES + 1))
    (tmp_path / "classes.csv").write_text("".join(rows))
    (tmp_path / "rows.csv").write_text("1.jpg,a\n" * (table.MAX_ROWS + 1))
    with (tmp_path / "bytes.csv").open("w") as file:
        file.truncate(table.MAX_BYTES + 1)

    inputs = [
        tmp_path / name for name in ["pixels", "nesting", "classes.csv", "bytes.csv", "rows.csv"]
    ]
    process = subprocess.run(
        [sys.executable, "-c", RESOURCE_LIMITED_SCRIPT, model_directory, *inputs],
        capture_output=True,
        text=True,
        timeout=300,
        env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
    )
    assert process.stdout == "[1, 1, 1, 1, 1]\n", process.stderr
    expected_messages = [
        "huge.png: 16000 x 16000 pixels is above the limit of 250 mega",
        "64 directories deep",
        "25,001 classes",
        "500 MB",
        "000 lines",
    ]
    assert [message for message in expected_messages if message not in process.stderr] == []
