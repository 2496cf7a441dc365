"""Two CPU processes on loopback must match one process at the same global batch size.

Under torchrun this file is also the program that each rank runs.
"""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import everlearn
from everlearn.cli import main
from everlearn.methods import Method
from everlearn.utils import distributed


class WeightNormPenalty(Method):
    """A loss on the weights themselves, which must not be counted once for each rank."""

    name = "shrinking"

    def prepare(self, lesson, state):
        self.weights = lesson.weights.values()

    def losses(self, step):
        return {"size": sum(weight.square().sum() for weight in self.weights) / 100}


# 27 images make batches of 9, which two ranks can't split evenly. Adam would amplify rounding.
TRAINING_OPTIONS = {"epochs": 2, "batch_size": 10, "optimizer": "sgd", "rate": 0.003, "force": True}
CASES = {
    "afa": {"method": "afa"},
    "afa-plus": {"method": "afa-plus", "validation": 0},
    "ewc": {"method": "ewc"},
    "mas": {"method": "mas"},
    "si": {"method": "si", "unprotected": "imagenet"},
    "ebll": {"method": "ebll:encoder_epochs=1"},
    "joint": {"method": "joint"},
    "paper": {"method": "lwf", "preset": "paper", "warm_up": "lbfgs", "freeze": "layer2"},
    "custom": {"method": WeightNormPenalty()},
}


def train_case(base, data_root, case, **options):
    model, samples = copy.copy(base), {"imagenet": data_root / "imagenet"}
    result = model.add(
        "first", data_root / "first", samples=samples, **TRAINING_OPTIONS | CASES[case], **options
    )
    state = model.state.states[result.method]
    if case == "afa-plus":  # The roots' signs are arbitrary.
        state = {name: root.float() @ root.float().mT for name, root in state.items()}
    return {"weights": model.network.state_dict(), "state": dict(state), "history": result.history}


def run_torchrun(*arguments):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    process = subprocess.run(
        [*command, *arguments], capture_output=True, text=True, env=environment, timeout=300
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def run_worker(output_directory, data_root):
    base = everlearn.load(output_directory / "base", precision="float32")
    results = {case: train_case(base, data_root, case, distributed=True) for case in CASES}
    rank = torch.distributed.get_rank()
    for mismatch, data, seed in [("images", ["first", "second"][rank], 0), ("seed", "first", rank)]:
        with pytest.raises(everlearn.SettingsError) as exception_info:
            base.add("other", data_root / data, seed=seed, distributed=True)
        results[mismatch] = str(exception_info.value)
    with distributed.join_process_group(torch.device("cpu")):
        results["rows"] = [
            distributed.all_gather_rows(
                torch.arange(row_count)[distributed.get_shard_slice(row_count)], row_count
            )
            for row_count in range(6)
        ]
    torch.save(results, output_directory / f"{rank}.pt")


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, data_root):
    output_directory = tmp_path_factory.mktemp("ranks")
    base = everlearn.create("test_resnet", image_size=48, device="cpu", precision="float32")
    base.save(output_directory / "base")
    run_torchrun(__file__, output_directory, data_root)
    return base, torch.load(output_directory / "0.pt"), torch.load(output_directory / "1.pt")


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_match_single_process(two_ranks, data_root, case):
    base, rank_0, rank_1 = two_ranks
    torch.testing.assert_close(rank_0[case], rank_1[case], rtol=0, atol=0)

    single_process, before = train_case(base, data_root, case), base.network.state_dict()
    torch.testing.assert_close(
        rank_0[case]["history"], single_process["history"], rtol=0.02, atol=1e-5
    )
    for part in ["weights", "state"]:
        # The tolerance is relative to the weight change, so a missing gradient fails.
        for name, expected in single_process[part].items():
            change = (expected - before.get(name, 0)).float().norm()
            assert (rank_0[case][part][name] - expected).float().norm() <= 0.02 * change + 1e-6, (
                name
            )


@pytest.mark.slow
def test_all_gather_rows_concatenates_shards(two_ranks):
    assert [rows.tolist() for rows in two_ranks[2]["rows"]] == [
        list(range(row_count)) for row_count in range(6)
    ]


@pytest.mark.slow
def test_mismatched_ranks_are_rejected(two_ranks):
    for results in two_ranks[1:]:
        assert "labels differs between ranks" in results["images"]
        assert "seed differs between ranks: 0 on rank 0, 1 on rank 1" in results["seed"]


@pytest.mark.slow
def test_distributed_cli_saves_and_prints_once(model, data_root, tmp_path, capsys):
    for name in ["one", "two"]:
        model.save(tmp_path / name)
    options = [str(data_root / "first"), "--method", "afa", "--epochs", "1", "--json"]
    options += ["--optimizer", "sgd", "--precision", "float32", "--device", "cpu"]
    two_processes = json.loads(run_torchrun("-m", "everlearn", "add", tmp_path / "two", *options))
    main(["add", str(tmp_path / "one"), *options])
    single_process = json.loads(capsys.readouterr().out)
    torch.testing.assert_close(
        two_processes["history"], single_process["history"], rtol=0.01, atol=1e-5
    )
    assert list(everlearn.load(tmp_path / "two").tasks) == ["imagenet", "first"]


def test_distributed_add_requires_torchrun(model, data_root):
    with pytest.raises(everlearn.SettingsError, match="torchrun"):
        model.add("first", data_root / "first", distributed=True)


if __name__ == "__main__":
    run_worker(*map(Path, sys.argv[1:]))
