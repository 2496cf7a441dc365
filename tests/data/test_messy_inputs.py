"""End-to-end training and prediction on irregular directories and image files."""

import json

import numpy as np
import pytest
from helpers import serialize_state, write_task_images
from PIL import ExifTags, Image

import everlearn

CLASS_NAMES = ["<b>", "=1+1", "[red]", "a.b", "caf\u00e9"]


def save_with_exif_rotation(image, file):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(file, "PNG", exif=exif)


def save_with_transparent_rows(image, file):
    pixels = np.array(image.convert("RGBA"))
    pixels[:4] = (9, 200, 9, 0)
    Image.fromarray(pixels).save(file, "PNG")


def save_as_16_bit(image, file):
    Image.fromarray(np.array(image.convert("L")).astype(np.uint16) * 257).save(file, "TIFF")


@pytest.fixture
def clean_and_messy_roots(tmp_path):
    """Write a clean task, and the same pixels with irregular names, formats and extra files."""
    clean = write_task_images(tmp_path / "clean", CLASS_NAMES, train=6, test=0)
    writers = [save_with_exif_rotation, save_with_transparent_rows, save_as_16_bit]
    for file in sorted(clean.rglob("*.png")):
        image, save = Image.open(file), writers[int(file.stem) % 3]
        image.paste("white", (0, 0, image.width, 4))
        (image.convert("L") if save is save_as_16_bit else image).save(file)
        directory = (
            tmp_path / "messy" / "export" / "Train" / file.parent.name.replace("\u00e9", "e\u0301")
        )
        directory.mkdir(parents=True, exist_ok=True)
        save(image, directory / f"{file.stem}.JPG")
        (directory / f"._{file.stem}.JPG").write_bytes(b"resource fork")
    image.save(directory / "truncated.jpg", "JPEG")
    (directory / "truncated.jpg").write_bytes((directory / "truncated.jpg").read_bytes()[:-200])
    (directory.parent / "empty").mkdir()
    (tmp_path / "messy" / "__MACOSX").mkdir()
    return clean, tmp_path / "messy"


def test_messy_data_trains_same_model_as_clean_data(
    run_cli, model, clean_and_messy_roots, tmp_path
):
    (clean, messy), model_directory = clean_and_messy_roots, tmp_path / "model"
    model.save(model_directory)
    library_model = everlearn.load(model_directory, precision="float32")
    model.add("task", clean, method="lwf", epochs=1)
    skipped = library_model.add("task", messy, method="lwf", epochs=1).skipped
    options = ["--task", "task", "--precision", "float32", "--device", "cpu", "--json"]
    result = json.loads(
        run_cli("add", model_directory, messy, "--method", "lwf", "--epochs", "1", *options)[1]
    )

    assert (
        serialize_state(model)
        == serialize_state(library_model)
        == serialize_state(everlearn.load(model_directory))
    )
    assert result["classes"] == CLASS_NAMES
    assert len(result["skipped"]) == 2
    assert len(skipped) == 2
    exit_code, output, errors = run_cli("predict", model_directory, messy, *options)
    expected = [prediction.label for prediction in model.predict(clean, "task")]
    assert [prediction["label"] for prediction in json.loads(output)] == expected
    assert exit_code == 1, errors
    assert "truncated.jpg: the file is truncated" in errors
    table = run_cli("predict", model_directory, clean, "--top", "5")[1]
    assert [name for name in CLASS_NAMES if f" {name} (" not in table] == []
