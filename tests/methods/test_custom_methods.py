"""The example in docs/extending.md, installed as a third-party package."""

import importlib
import json
import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from methods.harness import find_changed_tensors, get_base_model, get_trained_model, train_copy

import everlearn
from everlearn.cli import main
from everlearn.methods import Features, Finetune

DOC_PATH = Path(__file__).parents[2] / "docs" / "extending.md"


def read_code_block(language):
    return re.search(f"```{language}\n(.*?)```", DOC_PATH.read_text("utf-8"), re.DOTALL)[1]


@pytest.fixture
def installed_package(tmp_path, monkeypatch):
    site_directory = tmp_path / "site"
    dist_info = site_directory / "my_methods-1.0.dist-info"
    dist_info.mkdir(parents=True)
    (site_directory / "my_methods.py").write_text(read_code_block("python"), "utf-8")
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-methods\nVersion: 1.0\n")
    ((group, entries),) = tomllib.loads(read_code_block("toml"))["project"]["entry-points"].items()
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (dist_info / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(site_directory)
    yield
    sys.modules.pop("my_methods", None)


@pytest.mark.parametrize("method", ["my_methods.L2SP", "l2sp"])
def test_cli_runs_custom_method_and_stores_its_state(
    installed_package, data_root, tmp_path, capsys, method
):
    directory = tmp_path / "model"
    get_base_model().save(directory)
    for task in ("first", "second"):
        options = ["--method", f"{method}:strength=0.5", "--epochs", "2", "--force", "--json"]
        assert main(["add", str(directory), str(data_root / task), *options]) == 0
        result = json.loads(capsys.readouterr().out)
        assert result["method"] == "l2sp"
        assert result["options"] == {"strength": 0.5}
    # Nonzero drift in the second task's first epoch requires the stored initial weights.
    assert result["history"][0]["drift"] > 0
    backbone = get_base_model().network.backbone
    initial_weights = backbone.get_trainable_weights(backbone.count_frozen_stages("auto"))
    torch.testing.assert_close(
        everlearn.load(directory).state.states["l2sp"], initial_weights, rtol=0, atol=0
    )


def test_custom_method_instance_limits_backbone_drift(installed_package, data_root):
    method = importlib.import_module("my_methods").L2SP
    unregularized, regularized = (
        train_copy(get_base_model(), data_root, "first", method(s), epochs=4) for s in (0, 1000)
    )

    def compute_drift(model):
        current = model.network.backbone.get_trainable_weights()
        return sum(
            (current[name] - w).square().sum() for name, w in model.state.states["l2sp"].items()
        )

    assert compute_drift(regularized) < compute_drift(unregularized) / 2
    zero_strength = train_copy(get_base_model(), data_root, "first", method(strength=0))
    assert not find_changed_tensors(
        get_trained_model(data_root, "finetune", "first").network, zero_strength.network
    )


def test_methods_command_lists_entry_point(installed_package, capsys):
    assert main(["methods", "--json"]) == 0
    assert "l2sp" in [method["name"] for method in json.loads(capsys.readouterr().out)]


@pytest.mark.parametrize("attribute", ["on_trial", "uses_discriminant"])
def test_only_uses_discriminant_selects_the_head(data_root, attribute):
    method = type("Custom", (Finetune,), {attribute: True})()
    model = train_copy(get_base_model(), data_root, "first", method)
    expected = "statistics" if attribute == "uses_discriminant" else "trained"
    assert model.manifest.tasks[-1].head == expected
    assert model.evaluate(data_root / "first").accuracy > 0.5


def test_probe_on_trial_is_refitted_with_held_out_images(data_root):
    method = type("Custom", (Features,), {"on_trial": True})()
    actual, expected = (
        train_copy(get_base_model(), data_root, "first", each, validation=fraction).network.heads[
            -1
        ]
        for each, fraction in [(method, 0.3), ("features", 0)]
    )
    torch.testing.assert_close(actual.weight, expected.weight)
