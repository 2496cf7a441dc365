import csv
import json
import shutil
from dataclasses import dataclass

import pytest
from helpers import write_task_images

import everlearn
from everlearn import SettingsError, TrainingError
from everlearn.data import examples
from everlearn.experiments import runner
from everlearn.experiments.metrics import list_footnotes, summarize_comparison
from everlearn.experiments.reproduction import RECIPES
from everlearn.methods import LwF
from everlearn.methods.registry import BUILT_IN_METHODS

TINY_OPTIONS = {"backbone": "test_resnet", "image_size": 32, "epochs": 1, "precision": "float32"}
TINY_FLAGS = ["--backbone", "test_resnet", "--image-size", "48", "--epochs", "1"]


@pytest.fixture
def skip_report(monkeypatch):
    """Skip the report, which takes longer to render than these comparisons take to run."""
    monkeypatch.setattr("everlearn.experiments.comparison.write_report", lambda *_: None)


@pytest.fixture
def run_compare(data_root, tmp_path, skip_report):
    def run_compare(*methods, data=(data_root / "first", data_root / "second"), **options):
        return everlearn.compare(data, methods, tmp_path / "out", **TINY_OPTIONS | options)

    return run_compare


def record_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda *args, **kwargs: calls.append(args) or original(*args, **kwargs)
    )
    return calls


@pytest.mark.parametrize("method", [pytest.param("afa", marks=pytest.mark.slow), "afa-plus"])
def test_run_matches_equivalent_add_calls(run_compare, model, data_root, tmp_path, method):
    data_root = shutil.copytree(data_root, tmp_path / "data")
    # A linear probe cannot separate duplicated classes, so afa-plus trains the backbone.
    shutil.copytree(data_root / "first/train/ant", data_root / "first/train/duplicate")
    shutil.copytree(data_root / "second/train/dog", data_root / "second/train/duplicate")
    settings, data = (
        {"epochs": 1, "seed": 3, "validation": 0.5},
        [data_root / "first", data_root / "second"],
    )
    (run,) = run_compare(
        method, data=data, imagenet=data_root / "imagenet", **settings
    ).group_runs_by_method()[method]
    assert run.pretrained_accuracy == model.evaluate(data_root / "imagenet").accuracy
    for stage in run.stages:
        added = model.add(stage.task, data_root / stage.task, method=method, force=True, **settings)
        assert stage.history
        assert stage.history == added.history
        assert stage.accuracy == {t: model.evaluate(data_root / t).accuracy for t in model.tasks}
    for task, task_agnostic in run.without_task.items():
        result = model.evaluate(data_root / task)
        assert task_agnostic.accuracy == result.accuracy_without_task
        assert run.calibration_error[task] == pytest.approx(result.calibration_error)


def test_setup_records_frozen_stage_by_name(run_compare):
    assert run_compare().setup.recipe.freeze == "layer2"
    assert len(run_compare(freeze="layer2", seeds=2).runs) == 2


def test_unchanged_backbone_gets_footnote(run_compare):
    (footnote,) = list_footnotes(summarize_comparison(run_compare("afa-plus")))
    assert footnote.startswith("afa-plus kept the old backbone")


def test_runs_share_decoded_images_and_first_trainer(run_compare, data_root, monkeypatch):
    decoded = record_calls(monkeypatch, examples, "decode_variants")
    trainers = record_calls(monkeypatch, runner.TaskTrainer, "__init__")
    run_compare("lwf", "finetune", data=[data_root / "first"], seeds=2)
    assert len(decoded) == 42
    assert len(trainers) == 2


def test_resumed_or_extended_comparison_repeats_no_run(run_compare, monkeypatch):
    run = runner.ComparisonRunner.run_method

    def run_until_lwf(self, label, *rest):
        if label == "lwf":
            raise KeyboardInterrupt
        return run(self, label, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner.ComparisonRunner, "run_method", run_until_lwf)
        run_compare("finetune", "lwf")
    run_calls = record_calls(monkeypatch, runner.ComparisonRunner, "run_method")
    run_compare("finetune", "lwf")
    comparison = run_compare("lwf:strength=1", "lwf:strength=2")
    assert [call[1] for call in run_calls] == ["lwf", "lwf:strength=2"]
    assert list(comparison.group_runs_by_method()) == [
        "features",
        "finetune",
        "lwf",
        "lwf:strength=2",
    ]


def test_compare_rejects_changed_settings_or_images(run_compare, data_root, tmp_path):
    data = shutil.copytree(data_root / "first", tmp_path / "first")
    run_compare(data=[data])
    with pytest.raises(SettingsError, match=r"differs in epochs \(stored 1, got 2\)"):
        run_compare(data=[data], epochs=2)
    shutil.copy(data / "train" / "ant" / "0.png", data / "train" / "ant" / "1.png")
    with pytest.raises(SettingsError, match="differs in tasks"):
        run_compare(data=[data])


def test_run_label_stays_correct_when_default_changes(run_compare, monkeypatch):
    @dataclass
    class StrongerLwF(LwF):
        strength: float = 5.0

    run_compare("lwf:strength=2")
    run_compare(LwF(strength=1))
    monkeypatch.setitem(BUILT_IN_METHODS, "lwf", StrongerLwF)
    assert list(run_compare("lwf").group_runs_by_method()) == [
        "features",
        "lwf",
        "lwf:strength=1",
        "lwf:strength=2",
    ]


def test_failed_method_does_not_stop_other_runs(run_compare, tmp_path):
    with pytest.raises(TrainingError, match=r"afa-adv failed on seed 0.* At this image size"):
        run_compare("afa-adv", "lwf")
    assert "lwf" in (tmp_path / "out" / "summary.csv").read_text()


def test_setup_can_change_until_first_run_finishes(run_compare, tmp_path):
    with pytest.raises(TrainingError, match="needs validation images"):
        run_compare(score_on="validation", validation=0)
    assert (tmp_path / "out" / "setup.json").exists()
    assert len(run_compare().runs) == 1


def test_imagenet_sample_and_test_images_are_disjoint(run_compare, data_root):
    pretrained = run_compare(imagenet=data_root / "imagenet" / "test").setup.pretrained
    assert pretrained.training_images == 0
    assert pretrained.scored_images == 12


def test_compare_rejects_unrelated_output_directory(run_compare, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "results.json").write_text("mine")
    with pytest.raises(SettingsError, match="not empty"):
        run_compare("afa")
    assert (tmp_path / "out" / "results.json").read_text() == "mine"


@pytest.mark.slow
def test_reference_methods_and_unprotected_tasks_are_recorded(run_compare, data_root):
    runs = run_compare("duplicate", "joint", "si", "mas", imagenet=data_root / "imagenet").runs
    by_name = {run.method: run for run in runs}
    assert [run.method for run in runs if run.unprotected] == ["si"]
    assert "old_tasks" in by_name["joint"].stages[1].history[0]
    duplicate = by_name["duplicate"]
    assert duplicate.stages[0].accuracy.items() <= duplicate.stages[1].accuracy.items()
    # Three networks, but each task's statistics only once.
    assert 2.8 < duplicate.stored_bytes / by_name["features"].stored_bytes < 3


def test_score_on_validation_skips_test_images(run_compare, data_root, monkeypatch):
    scored = record_calls(monkeypatch, runner.ComparisonRunner, "_compute_accuracy")
    run_compare(data=[data_root / "first"], score_on="validation", validation=0.2)
    assert [len(batches) for _, _, batches in scored] == [6]


def test_compare_holds_out_images_without_test_split(run_compare, data_root):
    (task,) = run_compare(data=[data_root / "first" / "train"]).setup.tasks
    assert task.training_images == 24
    assert task.scored_images == 6


@pytest.mark.slow
def test_compare_command_writes_all_outputs(data_root, tmp_path, run_cli):
    data = write_task_images(tmp_path / "=1+1", ["a", "b"])
    out = tmp_path / "out"
    arguments = [data, data_root / "first", "--methods", "afa,ewc", "--seeds", 2, "--out", out]
    code, output, errors = run_cli("compare", *arguments, *TINY_FLAGS)
    assert code == 0, errors
    assert "features" in output
    assert "ewc could not protect imagenet" in output
    assert len(json.loads((out / "results.json").read_text())["runs"]) == 6
    with (out / "accuracy.csv").open(encoding="utf-8-sig") as file:
        assert {row["task"] for row in csv.DictReader(file)} == {"'=1+1", "first"}
    assert len((out / "summary.csv").read_text().splitlines()) == 4
    assert "afa" in (out / "report.html").read_text()
    assert (out / "plots" / "trade-off.png").exists()


@pytest.fixture(scope="module")
def paper_data_root(tmp_path_factory, data_root):
    root = tmp_path_factory.mktemp("paper")
    for seed, name in enumerate(["scenes", "birds", "flowers", "aircraft", "cars"]):
        write_task_images(root / name, ["a", "b"], train=5, test=2, seed=seed)
    shutil.copytree(data_root / "imagenet", root / "imagenet")
    return root


@pytest.mark.usefixtures("skip_report")
@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_reproduce_command_prints_published_accuracies(recipe, paper_data_root, tmp_path, run_cli):
    paths = ["--data", paper_data_root, "--out", tmp_path]
    code, output, errors = run_cli("reproduce", recipe, *paths, *TINY_FLAGS)
    assert code == 0, errors
    for experiment in RECIPES[recipe]:
        results = json.loads((tmp_path / recipe / experiment.name / "results.json").read_text())
        assert {run["method"] for run in results["runs"]} == {"features", *experiment.methods}
        assert results["setup"]["recipe"]["schedule"] == "plateau"
        if experiment.published:
            assert f"{experiment.published['afa'][0]:.2f}" in output
        assert ("old vs joint" in output) != bool(experiment.published)


@pytest.mark.usefixtures("skip_report")
@pytest.mark.slow
def test_reproduce_uses_alexnet_and_finetunes_first_task(paper_data_root, tmp_path):
    options = {"methods": ["afa"], "new_task": "scenes", "image_size": 64, "epochs": 1}
    (result,) = everlearn.reproduce("table2", paper_data_root, tmp_path, **options)
    (run,) = result.comparison.group_runs_by_method()["afa"]
    assert result.comparison.setup.backbone == "alexnet"
    assert [stage.options["strength"] for stage in run.stages] == [0, 1]


def test_reproduce_reports_expected_layout_of_missing_dataset(tmp_path, run_cli):
    code, _, errors = run_cli("reproduce", "table2", "--data", tmp_path, "--out", tmp_path)
    assert code == 1
    assert "imagelabels.mat" in errors


@pytest.mark.usefixtures("skip_report")
def test_reproduce_table_has_gaps_beside_published_gaps(paper_data_root, tmp_path):
    options = {"methods": ["lwf", "finetune"], "new_task": "birds", **TINY_OPTIONS}
    (result,) = everlearn.reproduce("table2", paper_data_root, tmp_path, **options)
    header, rows = result.build_table()
    assert header[1::2] == ["flowers", "vs joint", "birds", "vs finetune"]
    cells = {row[0]: row for row in rows}
    assert cells["lwf"][2::2] == ["79.35", "-3.69", "55.89", "-0.31"]  # As Table 2 prints them.
    assert cells["features"][2::2] == ["-"] * 4
    birds = {run.method: run.stages[-1].accuracy["birds"] for run in result.comparison.runs}
    expected = 100 * (birds["features"] - birds["finetune"])
    assert result.compute_gaps()["features"] == [None, pytest.approx(expected)]
    assert cells["features"][3::4] == ["-", f"{expected:+z.1f}"]


def test_reproduce_rejects_new_task_of_another_recipe(tmp_path):
    with pytest.raises(everlearn.SettingsError, match="one of scenes, birds for table2"):
        everlearn.reproduce("table2", tmp_path, tmp_path, new_task="flowers")


def test_run_without_a_current_option_is_not_pooled(run_compare, tmp_path):
    run_compare("lwf")
    for file in (tmp_path / "out/runs").iterdir():
        stored = json.loads(file.read_text())
        stored["options"].pop("temperature", None)
        file.write_text(json.dumps(stored))
    with pytest.raises(everlearn.SettingsError, match="runs of lwf from another version"):
        run_compare("lwf")
