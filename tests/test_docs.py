"""The manual's examples run, and its reference is complete.

Blocks marked `sh` or `python` are run, in order. Those marked `bash` or `py` need a network,
real photos or a launcher.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from helpers import mark_slow_except, write_task_images
from PIL import Image

import everlearn
from everlearn.cli import app
from everlearn.network import factory

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
PAGES_REQUIRING_MODEL = {"classes", "diagnosis", "export", "methods", "safety", "serving"}
# This needs a package: see methods/test_custom_methods.py.
PAGES_TESTED_ELSEWHERE = {"extending"}


def read_code_blocks(page, languages="sh|python"):
    return re.findall(f"```({languages})\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL)


@pytest.fixture(scope="module", autouse=True)
def small_backbones():
    create_model = timm.create_model

    def create_small_model(name, **options):
        if "dino" in name:  # Its layer scales start near 0, so all embeddings are nearly equal.
            options |= {"depth": 3, "embed_dim": 48, "init_values": 1.0}
        return create_model(name, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timm, "create_model", create_small_model)
        patch.setattr(factory, "DEFAULT_IMAGE_SIZE", 28)
        yield


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    root = tmp_path_factory.mktemp("examples")
    tasks = {"birds": "gull tern", "cars": "van cab", "owls": "barn snowy", "pets": "cat dog"}
    for seed, (task, classes) in enumerate(tasks.items()):
        write_task_images(root / "photos" / task, classes.split(), train=6, test=2, seed=seed)
    Image.open(root / "photos/birds/test/gull/0.png").save(root / "gull.jpg")
    torch.save(timm.create_model("resnet18", num_classes=2).state_dict(), root / "pets.pth")
    (root / "pets.txt").write_text("cat\ndog\n")
    return root


@pytest.fixture
def working_directory(example_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_files, tmp_path / "cwd"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(
    "page",
    mark_slow_except(
        sorted({page for page in PAGES if read_code_blocks(page)} - PAGES_TESTED_ELSEWHERE),
        "README",
    ),
)
def test_examples_run(page, working_directory, run_cli):
    if page in PAGES_REQUIRING_MODEL:
        assert run_cli("add", "zoo", "photos/birds")[0] == 0
    namespace = {}
    for language, text in read_code_blocks(page):
        if language == "python":
            exec(text, namespace)
            continue
        if text.startswith("everlearn serve"):
            assert_server_answers(*text.splitlines())
            continue
        for line in text.replace("\\\n", "").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            exit_code, _, errors = run_cli(*arguments)
            assert program == "everlearn", f"{line}\n{errors}"
            assert exit_code == 0, f"{line}\n{errors}"
    if page == "library":
        assert b"visual_discriminator" in next(Path("runs/birds").iterdir()).read_bytes()
    if page == "export":
        assert_runs_without_torch(text)


def assert_server_answers(serve_line, curl_line):
    """Run both lines, with a free port in place of the default one."""
    command = [sys.executable, "-m", *shlex.split(serve_line.partition("&")[0]), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stderr.readline().split()[-1]
            request = shlex.split(curl_line.replace("http://127.0.0.1:8000", url))
            output = subprocess.check_output([*request, "--noproxy", "*"], timeout=120)
        finally:
            server.terminate()
    assert json.loads(output)[0]["label"] == everlearn.load("zoo").predict("gull.jpg")[0].label


def assert_runs_without_torch(program):
    block_imports = "import sys; sys.modules['torch'] = sys.modules['everlearn'] = None\n"
    output = subprocess.check_output(
        [sys.executable, "-c", block_imports + program], text=True, timeout=120
    )
    task, label, probability = output.split()
    (actual,) = everlearn.load("zoo", precision="float32").predict("gull.jpg")
    assert task == actual.task
    assert label == actual.label
    assert float(probability) == pytest.approx(actual.probability, abs=1e-4)


def test_command_reference_lists_every_command_and_option():
    text = PAGES["commands"].read_text("utf-8")
    commands = [name for name in app if not name.startswith("-")]
    assert [name for name in commands if f"`{name}" not in text] == []
    leaves = [app[name] for name in commands if name != "classes"]
    leaves += [app["classes"][name] for name in ("remove", "rename", "merge")]
    arguments = (argument for leaf in leaves for argument in leaf.assemble_argument_collection())
    options = {name for argument in arguments if argument.show for name in argument.names}
    assert {name for name in options if name.startswith("--") and name not in text} == set()


def test_library_reference_lists_every_public_name():
    text = PAGES["library"].read_text("utf-8")
    methods = [name for name in vars(everlearn.Model) if not name.startswith("_")]
    assert [name for name in [*everlearn.__all__, *methods] if f"`{name}" not in text] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_exist(page):
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8"))
    for path, anchor in links:
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
