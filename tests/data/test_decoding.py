import io
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from everlearn.data.decoding import UnreadableImageError, decode_image
from everlearn.errors import DataError

SHORT_SIDE = 24


@pytest.fixture
def gradient():
    """A smooth gradient with no rotational or mirror symmetry."""
    rows, columns = np.mgrid[:48, :64]
    return Image.fromarray(np.dstack([rows * 5, columns * 4, 200 - rows - columns]).astype("u1"))


@pytest.fixture
def save_image(tmp_path):
    def save_image(image, name, **options):
        image.save(tmp_path / name, **options)
        return tmp_path / name

    return save_image


def assert_decodes_equal(source, reference, tolerance=0):
    pixels, expected = decode_image(source, SHORT_SIDE), decode_image(reference, SHORT_SIDE)
    assert pixels.shape == expected.shape
    assert np.abs(pixels.astype(int) - expected).mean() <= tolerance


def make_orientation_exif(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)


@pytest.mark.parametrize(
    ("size", "shape"),
    [
        ((64, 48), (24, 32, 3)),
        ((48, 64), (32, 24, 3)),
        ((1, 1), (24, 24, 3)),
        ((20_000, 30), (24, 48, 3)),
        ((1, 5000), (48, 24, 3)),
    ],
)
@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_short_side_is_exact_and_long_side_is_bounded(save_image, size, shape, name):
    pixels = decode_image(save_image(Image.new("RGB", size), name), SHORT_SIDE)
    assert pixels.shape == shape
    assert pixels.dtype == np.uint8
    assert pixels.flags.writeable
    assert pixels.flags.c_contiguous


def test_panorama_is_center_cropped():
    panorama = Image.new("RGB", (1001, SHORT_SIDE), "red")
    panorama.paste("blue", (476, 0, 524, SHORT_SIDE))
    assert (decode_image(panorama, SHORT_SIDE) == (0, 0, 255)).all()


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos", "nearest"])
def test_resizing_matches_pillow(interpolation):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 120, 3), dtype="u1"))
    expected = noise.resize((32, 24), Image.Resampling[interpolation.upper()])
    assert np.array_equal(decode_image(noise, SHORT_SIDE, interpolation), expected)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp", "a.avif"])
@pytest.mark.parametrize(
    ("value", "stored_as"),
    {
        2: "FLIP_LEFT_RIGHT",
        3: "ROTATE_180",
        4: "FLIP_TOP_BOTTOM",
        5: "TRANSPOSE",
        6: "ROTATE_90",
        7: "TRANSVERSE",
        8: "ROTATE_270",
    }.items(),
)
def test_exif_orientation_is_applied(gradient, save_image, name, value, stored_as):
    stored = gradient.transpose(Image.Transpose[stored_as])
    assert_decodes_equal(
        save_image(stored, name, exif=make_orientation_exif(value)), gradient, tolerance=3
    )


@pytest.mark.parametrize(
    ("name", "dtype", "scale"),
    [
        ("a.png", "<u2", 257),
        ("a.tif", "<u2", 257),
        ("a.tif", ">u2", 257),
        ("a.pgm", "<u2", 257),
        ("a.tif", "i4", 257),
        ("a.tif", "f4", 1 / 255),
        ("a.tif", "f4", 1),
    ],
)
def test_high_depth_image_matches_8_bit_equivalent(gradient, save_image, name, dtype, scale):
    gray = gradient.convert("L")
    high_depth = Image.fromarray((np.array(gray, dtype=float) * scale).astype(dtype))
    assert_decodes_equal(save_image(high_depth, name), gray)


@pytest.mark.parametrize(
    ("mode", "name", "tolerance"),
    [("L", "a.png", 0), ("P", "a.gif", 0), ("1", "a.png", 0), ("CMYK", "a.jpg", 3)],
)
def test_color_mode_matches_rgb_equivalent(gradient, save_image, mode, name, tolerance):
    image = gradient.convert(mode)
    assert_decodes_equal(save_image(image, name), image.convert("RGB"), tolerance)


@pytest.mark.parametrize(
    ("mode", "color", "options"),
    [
        ("RGBA", (255, 0, 0, 0), {}),
        ("LA", (9, 0), {}),
        ("P", 0, {"transparency": 0}),
        ("L", 9, {"transparency": 9}),
        ("I;16", 9, {"transparency": 9}),
        ("RGB", (1, 2, 3), {"transparency": (1, 2, 3)}),
    ],
)
def test_transparent_pixels_are_white(save_image, mode, color, options):
    assert (
        decode_image(save_image(Image.new(mode, (8, 8), color), "a.png", **options), SHORT_SIDE)
        == 255
    ).all()


def test_half_transparent_pixels_blend_with_white():
    assert (decode_image(Image.new("RGBA", (8, 8), (0, 0, 0, 128)), SHORT_SIDE) == 127).all()


@pytest.mark.parametrize(
    "file_format", ["PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000"]
)
def test_format_is_read_from_content(gradient, save_image, file_format):
    assert_decodes_equal(save_image(gradient, "a.jpg", format=file_format), gradient, tolerance=3)


def test_heic_is_read(gradient, tmp_path):
    pillow_heif.from_pillow(gradient).save(tmp_path / "a.jpg", quality=90)
    assert_decodes_equal(tmp_path / "a.jpg", gradient, tolerance=3)


def test_heic_orientation_is_applied_once(gradient, tmp_path):
    stored = gradient.transpose(Image.Transpose.ROTATE_90)
    heic = pillow_heif.from_bytes("RGB", stored.size, stored.tobytes())
    heic.save(tmp_path / "a.heic", quality=90, exif=make_orientation_exif(6).tobytes())
    assert_decodes_equal(tmp_path / "a.heic", gradient, tolerance=3)


def test_heic_without_pillow_heif_names_extra(gradient, tmp_path, monkeypatch):
    pillow_heif.from_pillow(gradient).save(tmp_path / "a.heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnreadableImageError, match=r"everlearn\[heic\]"):
        decode_image(tmp_path / "a.heic", SHORT_SIDE)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.gif", "a.bmp", "a.webp", "a.avif"])
def test_truncated_file_is_rejected(gradient, save_image, name):
    path = save_image(gradient.resize((640, 480)), name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(UnreadableImageError):
        decode_image(path, SHORT_SIDE)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.jpg", b"", "empty"),
        ("a.jpg", b"<!doctype html><title>404</title>", "not an image"),
        ("a.jpg", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "not an image"),
        ("a.jpg", b"\xff\xd8\xff", "damaged"),
        ("a.nef", b"II*\0", "camera raw"),
        ("a.jpg", None, "no such file"),
    ],
)
def test_error_gives_reason_without_path(tmp_path, name, content, reason):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=reason) as exception_info:
        decode_image(tmp_path / name, SHORT_SIDE)
    assert name not in str(exception_info.value)


def test_opened_eps_image_is_rejected(gradient, save_image):
    with (
        Image.open(save_image(gradient, "a.eps")) as image,
        pytest.raises(UnreadableImageError, match="raster"),
    ):
        decode_image(image, SHORT_SIDE)


def test_oversized_image_is_rejected_from_header(save_image):
    path = save_image(Image.new("L", (1, 1)), "a.png")
    png = bytearray(path.read_bytes())
    png[16:24] = struct.pack(">II", 20_000, 20_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    path.write_bytes(png)
    with pytest.raises(UnreadableImageError, match="above the limit of 250 megapixels"):
        decode_image(path, SHORT_SIDE)


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_200_megapixel_jpeg_decodes_in_bounded_memory_without_warnings(save_image):
    path = save_image(Image.new("L", (16_320, 12_240), 90), "a.jpg")
    result = run_python(
        "import sys, pathlib; from everlearn.data.decoding import decode_image\n"
        "from everlearn.data.image_formats import configure_pillow; configure_pillow()\n"
        "assert (decode_image(pathlib.Path(sys.argv[1]), 224) == 90).all()\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])",
        path,
    )
    assert int(result.stdout) < 120_000  # kB; the full image alone takes 200 MB
    assert result.stderr == ""


def test_library_leaves_pillow_settings_unchanged(gradient, save_image):
    code = (
        "import sys, warnings, numpy; from PIL import Image\n"
        "before = Image.MAX_IMAGE_PIXELS, list(warnings.filters)\n"
        "from everlearn.data.decoding import decode_image; decode_image(sys.argv[1], 8)\n"
        "print(before == (Image.MAX_IMAGE_PIXELS, warnings.filters))"
    )
    assert run_python(code, save_image(gradient, "a.jpg")).stdout == "True\n"


@pytest.mark.parametrize(("name", "setting"), [("a.jpg", 500), ("a.png", 500), ("a.avif", 2000)])
def test_lower_pixel_limit_of_host_program_applies(
    gradient, save_image, monkeypatch, name, setting
):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", setting)
    with pytest.raises(UnreadableImageError, match=r"limit of 0\.001 megapixels set by PIL"):
        decode_image(save_image(gradient, name), SHORT_SIDE)


def test_cli_suppresses_corrupt_metadata_warnings(gradient, save_image):
    path = save_image(gradient, "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x01")
    code = (
        "import sys; from everlearn.cli import main; main(['--version'])\n"
        "from everlearn.data.decoding import decode_image; decode_image(sys.argv[1], 8)"
    )
    assert run_python(code, path).stderr == ""


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_banner_is_cropped_before_resizing(save_image, name):
    image = Image.new("L", (600, 420), 0)
    image.paste(255, (0, 400, 600, 420))
    pixels = decode_image(save_image(image, name), SHORT_SIDE, banner_height=20)
    assert pixels.shape == (24, 36, 3)
    assert pixels.max() <= 2


def test_image_no_taller_than_banner_is_rejected():
    with pytest.raises(UnreadableImageError, match="banner"):
        decode_image(Image.new("RGB", (30, 20)), SHORT_SIDE, banner_height=20)


def test_input_image_is_not_modified(gradient):
    file = io.BytesIO()
    gradient.resize((640, 480)).save(file, "JPEG", exif=make_orientation_exif(6))
    image = Image.open(file)
    decode_image(image, SHORT_SIDE, banner_height=2)[:] = 0
    assert image.size == (640, 480)
    assert image.getexif()[0x0112] == 6
    assert image.tobytes() == Image.open(file).tobytes()


def test_parallel_decoding_matches_sequential(gradient, save_image):
    paths = [save_image(gradient.rotate(angle), f"{angle}.jpg") for angle in range(32)]
    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(lambda path: decode_image(path, SHORT_SIDE), paths))
    assert np.array_equal(threaded, [decode_image(path, SHORT_SIDE) for path in paths])


def test_reading_inputs_does_not_import_torch():
    modules = "everlearn.data.decoding, everlearn.data.sources"
    assert run_python(f"import sys, {modules}; print('torch' in sys.modules)").stdout == "False\n"
