import json
import shutil
import subprocess
import sys

import pytest
from helpers import write_task_images

from everlearn.cli.output import TerminalProgress
from everlearn.config import DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE, TrainingConfig

TINY_MODEL_FLAGS = ["--backbone", "test_resnet", "--image-size", "32", "--epochs", "1"]


@pytest.fixture
def model_directory(run_cli, data_root, tmp_path):
    assert run_cli("add", tmp_path / "model", data_root / "first", *TINY_MODEL_FLAGS)[0] == 0
    return tmp_path / "model"


def test_every_command_prints_one_json_document(run_cli, model_directory, data_root):
    def run_json(*arguments):
        exit_code, output, errors = run_cli(*arguments, "--json")
        assert exit_code == 0, errors
        return json.loads(output)

    added = run_json(
        "add", model_directory, data_root / "second", "--task", "pets", "--method", "lwf"
    )
    expected = {"task": "pets", "method": "lwf", "classes": ["dog", "eel"], "images": 20}
    assert added.items() >= (expected | {"skipped": []}).items()

    image = data_root / "first" / "test" / "cat" / "0.png"
    (prediction,) = run_json("predict", model_directory, image, "--task", "first", "--top", "2")
    assert prediction["path"] == str(image)
    assert prediction["task"] == "first"
    assert prediction["label"] == "cat"
    assert (
        prediction["probability"]
        == prediction["top"][0]["probability"]
        > prediction["top"][1]["probability"]
    )
    assert len(run_json("predict", model_directory, image, "--all-tasks")) == 3

    result = run_json("evaluate", model_directory, data_root / "second")
    assert result["task"] == "pets"
    assert result["images"] == 8
    assert result["accuracy"] == 1.0

    info = run_json("info", model_directory)
    assert info["backbone"] == "test_resnet"
    assert [task["name"] for task in info["tasks"]] == ["imagenet", "first", "pets"]
    assert {"name": "lwf", "options": {"strength": 1.0, "temperature": 2.0}} in run_json("methods")


def test_add_summary_reports_accuracy_and_skipped_files(run_cli, tmp_path):
    data = write_task_images(tmp_path / "pets", ["a", "b"])
    (data / "train" / "a" / "empty.jpg").touch()
    _, output, errors = run_cli(
        "add", tmp_path / "model", data, *TINY_MODEL_FLAGS, "--no-pretrained-task"
    )
    assert "Validation accuracy: 100.0% (95% CI 84-100%) on 20 images" in output
    assert f"Saved to {tmp_path / 'model'}, with the tasks: pets." in output
    assert "Skipped: 1" in output
    assert "empty.jpg" in errors


def test_predict_continues_after_unreadable_file_and_exits_1(
    run_cli, model_directory, data_root, tmp_path
):
    (tmp_path / "page.jpg").write_text("<html>")
    readable_directory = data_root / "first" / "test" / "ant"
    exit_code, output, errors = run_cli(
        "predict", model_directory, tmp_path / "page.jpg", readable_directory, "--task", "first"
    )
    assert exit_code == 1, errors
    assert output.count("first: ant") == 4
    assert "page.jpg" in errors


def test_sample_option_is_passed_to_method(run_cli, model_directory, data_root):
    exit_code, _, errors = run_cli("add", model_directory, data_root / "second", "--method", "mas")
    assert exit_code == 1, errors
    assert "--sample imagenet=DATA" in errors
    sample_flags = ["--sample", f"first={data_root / 'first'}", "--unprotected", "imagenet"]
    exit_code, _, errors = run_cli(
        "add",
        model_directory,
        data_root / "second",
        "--method",
        "mas",
        "--epochs",
        "1",
        *sample_flags,
    )
    assert exit_code == 0, errors


@pytest.mark.parametrize("name", ["[red]x[/red]", "../x", "F/A-18", "=1+1", "<b>", ":smile:"])
def test_task_name_is_not_interpreted(run_cli, model_directory, data_root, name):
    _, output, _ = run_cli(
        "add", model_directory, data_root / "second", "--task", name, "--method", "features"
    )
    assert name in output
    assert name in run_cli("info", model_directory)[1]
    assert [path.name for path in model_directory.parent.iterdir()] == ["model"]


def test_control_characters_are_escaped(run_cli, model_directory, data_root):
    run_cli(
        "add", model_directory, data_root / "second", "--task", "a\x1b[2J", "--method", "features"
    )
    output = (
        run_cli("info", model_directory)[1]
        + run_cli("predict", model_directory, data_root / "second", "--all-tasks")[1]
    )
    assert "\x1b" not in output
    assert r"a\x1b[2J" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["add", "{model}", "{data}/first"], "already has a task 'first'"),
        (["add", "{model}", "{data}/second", "--image-size", "64"], "image-size 32"),
        (["add", "{model}", "{data}/nowhere"], "doesn't exist"),
        (["add", "{data}", "{data}/second"], "not an everlearn model"),
        (["add", "{model}", "{data}/second", "--sample", "x"], "TASK=DATA"),
        (["add", "{model}", "{data}/second", "--device", "abacus"], "device 'abacus'"),
        (["predict", "{model}", "{data}/first", "--task", "fist"], "no task 'fist'"),
        (["predict", "{model}"], "at least one image"),
        (["evaluate", "{model}", "{data}/second", "--task", "first"], "no class 'dog'"),
        (["info", "{data}"], "no model.json"),
    ],
)
def test_errors_name_cause(run_cli, model_directory, data_root, arguments, message):
    before = (model_directory / "model.json").read_bytes()
    exit_code, output, errors = run_cli(
        *(argument.format(model=model_directory, data=data_root) for argument in arguments)
    )
    assert exit_code == 1, errors
    assert output == ""
    assert message in errors
    assert (model_directory / "model.json").read_bytes() == before


def test_failed_first_add_creates_no_directory(run_cli, data_root, tmp_path):
    assert (
        run_cli(
            "add", tmp_path / "model", data_root / "first", *TINY_MODEL_FLAGS, "--method", "none"
        )[0]
        == 1
    )
    assert not (tmp_path / "model").exists()


@pytest.mark.slow
def test_concurrent_adds_keep_both_tasks(run_cli, model_directory, data_root):
    command = [
        shutil.which("everlearn", path=f"{sys.prefix}/bin"),
        "add",
        model_directory,
        "--validation",
        "0",
    ]
    processes = [subprocess.Popen([*command, data_root / name]) for name in ["second", "third"]]
    assert [process.wait(timeout=300) for process in processes] == [0, 0]
    tasks = json.loads(run_cli("info", model_directory, "--json")[1])["tasks"]
    assert {task["name"] for task in tasks} == {"imagenet", "first", "second", "third"}


@pytest.mark.slow
def test_add_process_prints_no_warnings(model_directory, data_root):
    command = [
        sys.executable,
        "-m",
        "everlearn",
        "add",
        model_directory,
        data_root / "second",
        "--epochs",
        "1",
    ]
    process = subprocess.run(
        [*command, "--validation", "0"], capture_output=True, text=True, timeout=300
    )
    messages = [line for line in process.stderr.splitlines() if not line.endswith(" left")]
    assert process.returncode == 0, process.stderr
    assert messages == ["2 classes, 20 training images: dog (10), eel (10)."]


def test_help_and_info_do_not_import_torch(model_directory):
    script = (
        "import sys; from everlearn.cli import main; "
        "main(['add', '--help']); main(['info', sys.argv[1]]); sys.exit('torch' in sys.modules)"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, model_directory], capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0
    assert "--freeze" in process.stdout
    assert "test_resnet" in process.stdout


def test_add_rejects_pretrained_task_without_imagenet_head(run_cli, data_root, tmp_path):
    exit_code, _, errors = run_cli(
        "add", tmp_path / "model", data_root / "first", "--pretrained-task"
    )
    assert exit_code == 1, errors
    assert "has no ImageNet head" in errors


def test_help_shows_actual_defaults(run_cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    output, config = run_cli("add", "--help")[1], TrainingConfig()
    defaults = [config.seed, config.batch_size, config.optimizer, config.validation]
    assert f"By default {config.epoch_count}, or" in output
    assert f"up to {DEFAULT_IMAGE_SIZE}." in output
    for default in [DEFAULT_BACKBONE, *defaults]:
        assert f"By default, {default}." in output


@pytest.mark.slow
def test_demo_prints_results_table(run_cli, monkeypatch):
    monkeypatch.setattr("everlearn.cli.experiments.DEMO_BACKBONE", "test_resnet")
    monkeypatch.setattr("everlearn.experiments.demo_data.IMAGES_PER_CLASS", {"train": 2, "test": 1})
    exit_code, output, errors = run_cli("demo")
    assert exit_code == 0, errors
    rows = [line.split()[0] for line in output.splitlines() if line.count("→") == 3]
    assert sorted(rows) == ["afa-plus", "features", "finetune"]


def test_log_progress_estimates_remaining_time_after_one_step(capsys):
    now, progress = [0.0], TerminalProgress()
    progress.bars.get_time = lambda: now[0]
    for _ in progress.track(range(3), "Comparing", 3):
        now[0] += 100
    assert "Comparing: 33%, 200 s left" in capsys.readouterr().err
