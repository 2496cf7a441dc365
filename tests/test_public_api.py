"""The names that release 0.2.0 documents or stores. More may be added, and none may change."""

import dataclasses
import inspect
import json
import pkgutil
from operator import attrgetter

import pytest
import safetensors

import everlearn
from everlearn import methods, results
from everlearn.cli import app
from everlearn.methods.registry import make_method

FLAGS = {
    "add": "--backbone --batch-size --check --device --epochs --extend --flip --force --freeze "
    "--image-size --json --max-drop --method --no-flip --no-pretrained-task --optimizer "
    "--precision --preset --pretrained-task --rate --sample --seed --strength --task "
    "--tune --unprotected --validation",
    "predict": "--all-tasks --csv --device --json --precision --task --top",
    "evaluate": "--confusion --device --json --precision --task",
    "info": "--json",
    "export": "--json",
    "import": "--backbone --classes --image-size --interpolation --json --key --mean --short-side "
    "--squash --std --task",
    "rename": "--json",
    "remove": "--json",
    "undo": "--json",
    "redo": "--json",
    "calibrate": "--device --json --precision --task",
    "methods": "--json",
    "compare": "--backbone --batch-size --device --epochs --finetune-first --flip --freeze "
    "--image-size --imagenet --json --methods --no-flip --no-pretrained-task "
    "--optimizer --out --precision --preset --pretrained-task --rate --score-on --seed "
    "--seeds --tune --validation",
    "reproduce": "--aircraft-labels --backbone --batch-size --data --device --download --epochs "
    "--flip --freeze --image-size --json --methods --no-flip --optimizer --out "
    "--precision --preset --rate --seed --seeds --tune --validation",
    "demo": "--device --json --out --precision",
}
PARAMETERS = {
    "create": "backbone image_size pretrained pretrained_task device precision",
    "load": "path module device precision",
    "from_checkpoint": "checkpoint backbone classes task key image_size short_side squash "
    "interpolation mean std device precision",
    "from_module": "module classes task image_size mean std short_side squash interpolation "
    "stages head device precision",
    "history": "path",
    "undo": "path progress",
    "redo": "path progress",
    "draw_confusion": "evaluation file",
    "compare": "data methods out seeds imagenet score_on finetune_first tune backbone image_size "
    "pretrained_task device precision preset progress",
    "reproduce": "recipe data out methods download aircraft_labels",
    "Model.add": "task data extend method strength preset samples unprotected tune force check "
    "max_drop resume distributed progress",
    "Model.predict": "images task top on_unreadable progress",
    "Model.evaluate": "data task progress",
    "Model.calibrate": "data task progress",
    "Model.rename": "task new_name",
    "Model.remove": "task",
    "Model.save": "path overwrite",
    "Model.export": "file",
    "Progress.track": "steps description total",
    "Progress.note": "message",
    "Progress.epoch": "number metrics",
    "methods.Method.prepare": "lesson state",
    "methods.Method.make_optimizer": "lesson state",
    "methods.Method.extra_images": "images",
    "methods.Method.losses": "step",
    "methods.Method.adjust_gradients": "",
    "methods.Method.running_state": "",
    "methods.Method.consolidate": "lesson task state",
}
METHOD_OPTIONS = {
    "afa-plus": "strength temperature logits logits_weight visual visual_weight semantic "
    "semantic_weight discriminator_width head_scale steer scramble renormalise "
    "remember",
    "afa": "strength temperature logits logits_weight visual visual_weight semantic "
    "semantic_weight discriminator_width",
    "afa-adv": "strength temperature logits logits_weight visual visual_weight semantic "
    "semantic_weight discriminator_width",
    "afa-mmd": "strength temperature logits logits_weight visual visual_weight semantic "
    "semantic_weight discriminator_width",
    "lwf": "strength temperature",
    "ebll": "strength temperature code_weight code_size encoder_epochs",
    "ewc": "strength fisher",
    "si": "strength damping",
    "mas": "strength",
    "features": "",
    "finetune": "",
    "finetune-fc": "",
    "joint": "",
}
RESULT_FIELDS = {
    "Added": "task method classes images skipped validation_images validation_accuracy "
    "changed_backbone options rate history old_tasks resembles",
    "OldTask": "task moved logit_change before after",
    "Prediction": "path task label probability top unfamiliar",
    "LabelProbability": "label probability",
    "Evaluation": "task images accuracy skipped accuracy_without_task sent_to_own_task "
    "calibration_error classes",
    "ClassScore": "label images accuracy mistaken_for",
    "Calibrated": "task images classes_without_images temperature skipped",
    "Exported": "file tasks outputs bytes",
}
STORED_KEYS = {
    "storage.manifest:Manifest": "format format_version backbone parts preprocessing tasks "
    "remembered revisions checksum saved",
    "storage.manifest:Task": "name classes aliases normalisation temperature fingerprints method "
    "options recipe images validation_accuracy",
    "data.preprocessing:Preprocessing": "image_size short_side resize interpolation normalisation",
    "config:TrainingConfig": "seed validation freeze warm_up epochs batch_size optimizer rate "
    "schedule weight_decay clip dropout min_crop flip own_normalisation",
    "experiments.records:Setup": "backbone image_size precision recipe tune finetune_first "
    "scored_on pretrained_task pretrained tasks",
    "experiments.records:TaskRecord": "name description classes training_images scored_images "
    "fingerprint",
    "experiments.records:Stage": "task accuracy seconds options rate history objection "
    "logit_change",
    "experiments.records:Run": "method seed pretrained_accuracy stages unprotected peak_bytes "
    "stored_bytes attention environment without_task calibration_error",
    "experiments.records:Comparison": "setup photos runs",
}
JSON_KEYS = {
    "info": "backbone tasks preprocessing history bytes disk_bytes",
    "rename first second": "tasks",
    "undo": "tasks history",
    "redo": "tasks history",
    "remove second": "tasks",
}


@pytest.mark.parametrize("command", FLAGS)
def test_command_keeps_its_flags(command):
    arguments = app[command].assemble_argument_collection()
    assert set(FLAGS[command].split()) <= {name for each in arguments for name in each.names}


@pytest.mark.parametrize("name", PARAMETERS)
def test_callable_keeps_its_parameters(name):
    parameters = inspect.signature(attrgetter(name)(everlearn)).parameters
    expected = PARAMETERS[name].split()
    assert [each for each in parameters if each in expected] == expected


@pytest.mark.parametrize("name", METHOD_OPTIONS)
def test_method_keeps_its_options(name):
    assert set(METHOD_OPTIONS[name].split()) <= dataclasses.asdict(make_method(name)).keys()


@pytest.mark.parametrize("name", RESULT_FIELDS)
def test_result_keeps_its_fields(name):
    assert set(RESULT_FIELDS[name].split()) <= getattr(results, name).__dataclass_fields__.keys()


@pytest.mark.parametrize("name", STORED_KEYS)
def test_record_keeps_its_stored_keys(name):
    record = pkgutil.resolve_name(f"everlearn.{name}")
    assert set(STORED_KEYS[name].split()) <= record.model_fields.keys()


def test_package_lists_its_exports():
    expected = (
        "Added Calibrated Evaluation Exported Prediction Model Progress EverlearnError DataError "
        "ModelError OutOfMemory SettingsError TrainingError create load"
    )
    assert set(expected.split()) <= set(dir(everlearn))
    assert pkgutil.resolve_name("everlearn.data.official:open_official")


def test_hooks_keep_their_arguments_and_tensors_their_names(model, data_root, tmp_path):
    recorded = []

    class Recorder(methods.Regulariser):
        name, uses_teacher, trains, needs = "recorder", True, "backbone", methods.Needs.NOTHING

        def prepare(self, lesson, state):
            names = ["network", "teacher", "weights", "old_heads", "old_tasks", "rate", "pace"]
            recorded.append(attrgetter(*names)(lesson))

        def losses(self, step):
            names = ["student.features", "student.embedding", "teacher.logits", "labels", "metrics"]
            recorded.append(attrgetter(*names)(step))
            return {}

        def consolidate(self, lesson, task, state):
            return {f"{task.head}.labels": next(task.plain())[1]}

    model.add("first", data_root / "first", method=Recorder(), epochs=1)
    assert len(recorded) == 2
    assert {"IMAGES_ONCE", "TO_WATCH", "IMAGES_ALWAYS"} <= methods.Needs.__members__.keys()
    assert model.manifest.preprocessing.image_size == 32
    assert model.network.device.type == "cpu"

    model.save(tmp_path)
    with safetensors.safe_open(next(tmp_path.glob("tensors-*.safetensors")), "pt") as file:
        names = set(file.keys())
    statistics = ["means", "heads", "labels", "counts", "limits", "scatter"]
    assert {f"class statistics:{name}" for name in statistics} <= names
    assert {"backbone.model.conv1.0.weight", "heads.1.bias", "recorder:1.labels"} <= names


def test_commands_keep_their_json_keys(run_cli, model, data_root, tmp_path):
    def run_json(command, *arguments):
        return json.loads(run_cli(command, tmp_path, *arguments, "--json")[1])

    model.save(tmp_path)
    for command, name in [
        ("add", "Added"),
        ("evaluate", "Evaluation"),
        ("calibrate", "Calibrated"),
    ]:
        assert set(RESULT_FIELDS[name].split()) <= run_json(command, data_root / "first").keys()
    prediction = run_json("predict", data_root / "first/test")[0]
    assert set(RESULT_FIELDS["Prediction"].split()) <= prediction.keys()
    for arguments, keys in JSON_KEYS.items():
        assert set(keys.split()) <= run_json(*arguments.split()).keys()
