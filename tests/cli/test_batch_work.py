"""Path lists, streamed output, embeddings and copies."""

import csv
import io
import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import serialize_state

import everlearn


@pytest.fixture
def model_directory(model, data_root, tmp_path):
    model.add("first", data_root / "first", method="lda")
    model.save(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def paths(data_root):
    return sorted(map(str, data_root.glob("*/train/*/*.png")))[:70]


def test_path_list_streams_json_lines_and_skips_missing_files(
    run_cli, model_directory, paths, tmp_path
):
    lines = [paths[0], "", str(tmp_path / "missing.png"), str(tmp_path / "model"), *paths[1:]]
    (tmp_path / "list.txt").write_text("\r\n".join(lines), "utf-8-sig")
    exit_code, output, errors = run_cli(
        "predict", model_directory, "--paths-from", tmp_path / "list.txt", "--jsonl"
    )
    assert (exit_code, "missing.png" in errors) == (1, True)
    expected = json.loads(run_cli("predict", model_directory, *paths, "--json")[1])
    actual = list(map(json.loads, output.splitlines()))
    assert [(row["path"], row["label"]) for row in actual] == [
        (row["path"], row["label"]) for row in expected
    ]

    (tmp_path / "list.txt").write_text(paths[0], "utf-16")
    assert (
        "must be UTF-8"
        in run_cli("predict", model_directory, "--paths-from", tmp_path / "list.txt")[2]
    )


def test_standard_input_is_ordered_by_uncertainty(run_cli, model_directory, paths, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(paths).encode())))
    output = run_cli("predict", model_directory, "--paths-from", "-", "--csv", "--uncertain-first")[
        1
    ]
    probabilities = [float(row["probability"]) for row in csv.DictReader(io.StringIO(output))]
    assert len(probabilities) == len(paths)
    assert probabilities == sorted(probabilities)


def test_iter_predictions_reads_an_endless_iterator_lazily(model, paths):
    predictions = model.iter_predictions(itertools.cycle(paths))
    assert [each.path for each in itertools.islice(predictions, 3)] == paths[:3]


@pytest.mark.slow
def test_torchrun_prints_every_image_once_in_order(run_cli, model_directory, paths):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node",
        "2",
    ]
    arguments = ["predict", model_directory, "--paths-from", "-", "--jsonl", "--device", "cpu"]
    output = subprocess.check_output(
        [*command, "-m", "everlearn", *arguments], input="\n".join(paths), text=True
    )
    assert [json.loads(line)["path"] for line in output.splitlines()] == paths


def test_embed_writes_the_heads_input_with_paths(run_cli, model, model_directory, paths, tmp_path):
    (tmp_path / "broken.png").write_text("text")
    arguments = [
        tmp_path / "broken.png",
        *paths,
        "--out",
        tmp_path / "out.npz",
        "--precision",
        "float32",
    ]
    assert run_cli("embed", model_directory, *arguments)[0] == 1
    arrays = np.load(tmp_path / "out.npz")
    assert arrays["paths"].tolist() == paths
    confidence = model.network.heads[0](torch.from_numpy(arrays["embeddings"])).softmax(1).amax(1)
    assert confidence.tolist() == pytest.approx(
        [each.probability for each in model.predict(paths, "imagenet")], rel=1e-3
    )
    assert model.embed(paths[0], pooled=True).embeddings.shape == (
        1,
        model.network.heads[1].in_features,
    )


def test_copy_has_the_current_version_only(run_cli, model, model_directory, tmp_path):
    model.remove_classes("first", "ant")
    model.save(model_directory)
    assert run_cli("copy", model_directory, tmp_path / "copy")[0] == 0
    (version,) = everlearn.history(tmp_path / "copy")
    assert version.id == model.manifest.version
    assert serialize_state(everlearn.load(tmp_path / "copy")) == serialize_state(model)
    assert "removed" not in (tmp_path / "copy/model.json").read_text()
    assert "is a model already" in run_cli("copy", model_directory, model_directory)[2]
