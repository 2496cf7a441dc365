import os
import shutil

import pytest
import timm
import torch
import torchvision
from helpers import write_task_images

import everlearn
from everlearn.cli import main

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Tests import ONNX Runtime themselves.


@pytest.fixture(autouse=True, scope="session")
def offline_backbones():
    """Replace every download of pretrained weights with random weights."""
    create_model, get_model = timm.create_model, torchvision.models.get_model

    def create_seeded_model(name, pretrained=False, **options):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = create_model(name, pretrained=False, **options)
        for module in model.modules():
            # timm zero-initializes each residual branch, which blocks its gradients.
            if isinstance(module, torch.nn.BatchNorm2d):
                torch.nn.init.ones_(module.weight)
        return model

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timm, "create_model", create_seeded_model)
        patch.setattr(
            torchvision.models, "get_model", lambda n, **o: get_model(n, **o | {"weights": None})
        )
        yield


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    """Three small tasks with train/ and test/, and a sample of the pretrained task. Read only."""
    root = tmp_path_factory.mktemp("data")
    write_task_images(root / "first", ["ant", "bee", "cat"], seed=1)
    write_task_images(root / "second", ["dog", "eel"], seed=2)
    write_task_images(root / "third", ["fox", "gnu", "hen"], seed=3)
    write_task_images(root / "imagenet", ["n01440764", "n01443537", "n01484850"], seed=4)
    return root


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs the CLI in-process and returns (exit code, stdout, stderr)."""

    def run_command(*arguments):
        exit_code = main(list(map(str, arguments)))
        return exit_code, *capsys.readouterr()

    return run_command


@pytest.fixture
def model():
    """A tiny ResNet with a task "imagenet". float32 makes results machine-independent."""
    return everlearn.create("test_resnet", image_size=32, device="cpu", precision="float32")


@pytest.fixture
def page():
    """A page in the Chromium on PATH. The test fails if it raises a script error."""
    if not (executable := shutil.which("chromium")):
        pytest.skip("Chromium is not on PATH.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page, errors = playwright.chromium.launch(executable_path=executable).new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []
