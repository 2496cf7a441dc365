import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import everlearn
from everlearn.data.decoding import decode_image, decode_variants
from everlearn.data.reading import read_task
from everlearn.data.sources import open_source
from everlearn.errors import DataError, ModelError
from everlearn.progress import SILENT

BRIGHTNESS = {"dark": 50, "bright": 255}


def draw_pixels(maximum, seed, channels=()):
    """Return 8-bit blocks of noise that span [0, maximum]."""
    blocks = np.random.default_rng(seed).integers(maximum + 1, size=(8, 8, *channels))
    blocks[1:3, 1:3], blocks[5:7, 5:7] = 0, maximum
    return blocks.repeat(4, axis=0).repeat(4, axis=1)


def encode_with_pillow(dtype, black, white, file_format="TIFF", corrupt=None):
    def encode(pixels, path):
        samples = black + pixels * ((white - black) / 255)
        if corrupt is not None:
            samples[3, 3] = samples[20:22, 9:11] = samples[:, 14][::3] = corrupt
        Image.fromarray(samples.astype(dtype)).save(path, file_format)

    return encode


def encode_pnm(white, maxval):
    def encode(pixels, path):
        header = f"P{5 if pixels.ndim == 2 else 6} 32 32 {maxval}\n".encode()
        path.write_bytes(header + (pixels * white // 255).astype(">u2").tobytes())

    return encode


def encode_png(white, has_alpha=False):
    def encode(pixels, path):
        samples = np.atleast_3d(pixels * white // 255)
        if has_alpha:
            samples = np.dstack([samples, np.full((32, 32), 65535)])
        color_type = {2: 4, 3: 2, 4: 6}[samples.shape[2]]
        rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
        header = struct.pack(">IIBBBBB", 32, 32, 16, color_type, 0, 0, 0)
        content = b"\x89PNG\r\n\x1a\n"
        for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"):
            content += struct.pack(">I", len(chunk) - 4) + chunk
            content += struct.pack(">I", zlib.crc32(chunk))
        path.write_bytes(content)

    return encode


def encode_tiff(white, byte_order, is_compressed=False, is_signed=False):
    def encode(pixels, path):
        samples = pixels * white // 255 - is_signed * (white + 1) // 2
        strip = samples.astype(f"{byte_order}{'i' if is_signed else 'u'}2").tobytes()
        strip = zlib.compress(strip) if is_compressed else strip
        is_color = pixels.ndim == 3
        tags = {256: 32, 257: 32, 258: 16, 259: 8 if is_compressed else 1, 262: 1 + is_color}
        tags |= {273: 8, 277: 1 + 2 * is_color, 279: len(strip), 339: 1 + is_signed}
        content = (b"II" if byte_order == "<" else b"MM") + struct.pack(
            f"{byte_order}HI", 42, 8 + len(strip)
        )
        content += strip + struct.pack(f"{byte_order}H", len(tags))
        for tag, value in tags.items():
            content += struct.pack(f"{byte_order}HHIHH", tag, 3, 1, value, 0)
        path.write_bytes(content + bytes(4))

    return encode


EIGHT_BIT = encode_with_pillow("u1", 0, 255, "PNG")
TEN_BIT = encode_with_pillow("u2", 0, 1023, "PNG")
TWELVE_BIT = encode_with_pillow("u2", 0, 4095, "PNG")
GRAY_ENCODINGS = {
    **{f"png-{n}": encode_with_pillow("u2", 0, 2**n - 1, "PNG") for n in (8, 10, 12, 14, 16)},
    **{f"pgm-{n}": encode_pnm(n, n) for n in (1000, 1023, 4095, 65535)},
    "pgm-10-in-12": encode_pnm(1023, 4095),
    "pgm-10-in-16": encode_pnm(1023, 65535),
    "png-alpha": encode_png(1023, has_alpha=True),
    "tiff-big-endian": encode_with_pillow(">u2", 0, 4095),
    "hot-pixels": encode_with_pillow("u2", 0, 1023, corrupt=65535),
    "thermal": encode_with_pillow("u2", 29_000, 31_000),
    "signed-16": encode_tiff(4095, "<", is_signed=True),
    "hounsfield": encode_with_pillow("i4", -1024, 3071),
    "signed-32": encode_with_pillow("i4", -(2**30), 2**30),
    "float-overshoot": encode_with_pillow("f4", 0, 1, corrupt=1.02),
    "float-nan": encode_with_pillow("f4", 0, 1, corrupt=np.nan),
    "float-no-data": encode_with_pillow("f4", 0, 255, corrupt=-3e38),
    "float-negative": encode_with_pillow("f4", -1, 1),
    "float-decibel": encode_with_pillow("f4", -30, -5),
    "float-tiny": encode_with_pillow("f4", 0, 1e-4),
}
COLOR_ENCODINGS = {
    "rgb-png": encode_png(1023),
    "rgba-png": encode_png(4095, has_alpha=True),
    "rgb-ppm": encode_pnm(1023, 65535),
    "rgb-tiff-little-endian": encode_tiff(4095, "<"),
    "rgb-tiff-big-endian": encode_tiff(1023, ">"),
    "rgb-tiff-compressed": encode_tiff(1023, ">", is_compressed=True),
}


def write_task(root, *encoders, classes=BRIGHTNESS, channels=(), image_count=10):
    for label, maximum in classes.items():
        (root / label).mkdir(parents=True)
        for index in range(image_count):
            pixels = draw_pixels(maximum, (index, maximum), channels)
            encoders[index % len(encoders)](pixels, root / label / f"{index}.png")
    return root


def read_pixels(model, data):
    images = read_task(open_source(data), model.manifest.preprocessing, SILENT).train
    return np.stack(list(images.iter_pixels())).astype(int)


def approximate_probabilities(predictions):
    return pytest.approx([prediction.probability for prediction in predictions], abs=1e-4)


@pytest.mark.parametrize("name", GRAY_ENCODINGS | COLOR_ENCODINGS)
def test_training_images_match_8_bit_equivalents(model, tmp_path, name):
    channels = (3,) if name in COLOR_ENCODINGS else ()
    encode = (GRAY_ENCODINGS | COLOR_ENCODINGS)[name]
    actual = read_pixels(model, write_task(tmp_path / "high-depth", encode, channels=channels))
    expected = read_pixels(model, write_task(tmp_path / "8-bit", EIGHT_BIT, channels=channels))

    assert (np.abs(actual - expected) <= 1).mean() > 0.98


def test_task_mixes_8_bit_integer_and_float_files(model, tmp_path):
    mixed = write_task(tmp_path / "mixed", EIGHT_BIT, TEN_BIT, GRAY_ENCODINGS["float-negative"])
    expected = read_pixels(model, write_task(tmp_path / "8-bit", EIGHT_BIT))
    assert np.abs(read_pixels(model, mixed) - expected).max() <= 1


def test_outlier_image_is_ignored_and_small_bright_class_is_not(model, tmp_path):
    root = write_task(tmp_path, TWELVE_BIT, classes={"dark": 50}, image_count=30)
    write_task(root, TWELVE_BIT, classes={"bright": 255}, image_count=2)
    GRAY_ENCODINGS["png-16"](draw_pixels(255, 0), root / "dark" / "outlier.png")
    data = read_task(open_source(root), model.manifest.preprocessing, SILENT)
    assert data.intensity_ranges == {"integer": (0, 4095)}


@pytest.mark.parametrize("channels", [(), (3,)])
@pytest.mark.parametrize("input_type", ["array", "pil"])
def test_in_memory_images_match_files(model, tmp_path, input_type, channels):
    root = write_task(tmp_path, encode_png(1023) if channels else TEN_BIT, channels=channels)
    pairs = []
    for path in sorted(root.glob("*/*.png")):
        label = path.parent.name
        pixels = draw_pixels(BRIGHTNESS[label], (int(path.stem), BRIGHTNESS[label]), channels)
        array = (pixels * 1023 // 255).astype(np.uint16)
        pairs.append((array if input_type == "array" else Image.open(path), label))
    assert np.abs(read_pixels(model, pairs) - read_pixels(model, root)).max() <= 1


def test_cli_stores_range_and_brightness_separates_classes(run_cli, model, tmp_path):
    root, directory = write_task(tmp_path / "scans", TWELVE_BIT), tmp_path / "model"
    model.save(directory)
    assert run_cli("add", directory, root, "--method", "features")[0] == 0
    task = json.loads((directory / "model.json").read_text())["tasks"][-1]
    assert task["intensity_ranges"] == {"integer": [0, 4095]}
    assert json.loads(run_cli("evaluate", directory, root, "--json")[1])["accuracy"] == 1
    predictions = json.loads(run_cli("predict", directory, root / "dark" / "0.png", "--json")[1])
    assert predictions[0]["label"] == "dark"


def test_each_task_applies_own_range_individually_and_batched(model, tmp_path):
    model.add("ten", write_task(tmp_path / "ten", TEN_BIT), method="features")
    model.add("twelve", write_task(tmp_path / "twelve", TWELVE_BIT), method="features")
    eight_bit_root = write_task(tmp_path / "8-bit", EIGHT_BIT)
    paths = [tmp_path / name / "dark" / "0.png" for name in ("ten", "8-bit", "twelve")]
    for tasks in (None, ["ten", "twelve"]):
        individual = [prediction for path in paths for prediction in model.predict(path, tasks)]
        assert [p.probability for p in model.predict(paths, tasks)] == approximate_probabilities(
            individual
        )
    batched = model.predict(paths, ["ten", "twelve"])
    for offset, task in enumerate(["ten", "twelve"]):
        expected = approximate_probabilities(model.predict(paths, task))
        assert [p.probability for p in batched[offset::2]] == expected
    assert [p.label for p in model.predict(paths[2], ["ten", "twelve"])] == ["bright", "dark"]

    batch_sizes = []
    stage = model.network.backbone.model.layer1
    stage.register_forward_hook(lambda _, inputs, __: batch_sizes.append(len(inputs[0])))
    model.predict(eight_bit_root)
    assert batch_sizes == [20]


def test_extend_keeps_range_or_rejects_images(model, tmp_path):
    model.add("scans", write_task(tmp_path / "first", TWELVE_BIT), method="features")
    for name, white, effect in [("wide", 65535, "clipped"), ("narrow", 200, "almost black")]:
        root = write_task(tmp_path / name, encode_with_pillow("u2", 0, white), classes={name: 255})
        with pytest.raises(DataError, match=f"{effect} in the task's intensity range of 0 to 4095"):
            model.add("scans", root, extend=True)
    model.add(
        "scans", write_task(tmp_path / "gray", TWELVE_BIT, classes={"gray": 120}), extend=True
    )
    assert model.manifest.tasks[-1].intensity_ranges == {"integer": (0, 4095)}


@pytest.mark.slow
def test_compare_accuracy_matches_evaluate(model, tmp_path, monkeypatch):
    roots = [tmp_path / "ten", tmp_path / "twelve"]
    for root, encode in zip(roots, (TEN_BIT, TWELVE_BIT), strict=True):
        write_task(root / "train", encode)
        write_task(root / "test", encode, classes={"dark": 49, "bright": 254})
    monkeypatch.setattr("everlearn.experiments.comparison.write_report", lambda *_: None)
    options = {"backbone": "test_resnet", "image_size": 32, "precision": "float32"}
    (result,) = everlearn.compare(roots, ["features"], tmp_path / "results", **options).runs
    for root in roots:
        model.add(root.name, root, method="features")
    for root in roots:
        expected = model.evaluate(root)
        assert result.stages[-1].accuracy[root.name] == expected.accuracy
        assert result.without_task[root.name].sent_to_own_task == expected.sent_to_own_task


@pytest.mark.parametrize("name", ["png-10", "png-12", "pgm-1023", "float-overshoot", "signed-16"])
def test_image_without_stored_range_matches_8_bit_equivalent(tmp_path, name):
    pixels = draw_pixels(255, 0)
    GRAY_ENCODINGS[name](pixels, tmp_path / "high-depth.png")
    assert (
        np.abs(decode_image(tmp_path / "high-depth.png", 32)[..., 0] - pixels) <= 1
    ).mean() > 0.98


@pytest.mark.parametrize(
    ("samples", "level"),
    [
        (np.full((1, 1), 600, "u2"), 150),
        (np.zeros((1, 9), "u2"), 0),
        (np.full((9, 9), 20 * 257, "u2"), 20),
        (np.full((9, 9), 1.02, "f4"), 255),
        (np.full((9, 9), np.nan, "f4"), 0),
    ],
)
def test_uniform_image_keeps_its_level(samples, level):
    assert (decode_image(Image.fromarray(samples), 16) == level).all()


def test_legacy_ranges_match_format_3_conversion(tmp_path):
    def decode_legacy(encode, pixels):
        encode(pixels, path := tmp_path / "high-depth.png")
        return decode_variants(path, 32, "bilinear", 0, "quick", ["legacy"]).variants[0]

    gray, color = draw_pixels(255, 0), draw_pixels(255, 0, (3,))
    assert np.array_equal(decode_legacy(TEN_BIT, gray)[..., 0], (gray * 1023 // 255 / 257).round())
    assert np.array_equal(decode_legacy(encode_png(4095), color), color * 4095 // 255 >> 8)


def test_format_3_tasks_stay_legacy_and_invalid_range_is_rejected(model, tmp_path):
    model.save(directory := tmp_path / "model")
    document = json.loads((directory / "model.json").read_text())
    del document["tasks"][0]["intensity_ranges"]
    (directory / "model.json").write_text(json.dumps(document | {"format_version": 3}))
    everlearn.load(directory).save(tmp_path / "copy")
    assert everlearn.load(tmp_path / "copy").manifest.tasks[0].intensity_ranges == "legacy"

    document["tasks"][0]["intensity_ranges"] = {"float": [1, 1]}
    (directory / "model.json").write_text(json.dumps(document))
    with pytest.raises(ModelError, match="increasing"):
        everlearn.load(directory)
