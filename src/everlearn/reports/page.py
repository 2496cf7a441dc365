"""What the reports share: thumbnails as data URIs, and writing a page."""

import base64
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from everlearn.data.examples import decode_examples
from everlearn.data.preprocessing import Preprocessing
from everlearn.data.types import Example
from everlearn.results import format_count, format_interval, format_percent
from everlearn.storage.atomic_io import write_output_file

THUMBNAIL_SIZE = 192
THUMBNAIL_PREPROCESSING = Preprocessing.model_validate(
    {
        "image_size": THUMBNAIL_SIZE,
        "short_side": THUMBNAIL_SIZE,
        "interpolation": "bicubic",
        "normalisation": {"mean": (0, 0, 0), "std": (1, 1, 1)},
    }
)


def to_data_uri(image: Image.Image, image_format: str = "jpeg") -> str:
    """Return `image` encoded in `image_format`, as a data URI."""
    image.save(content := io.BytesIO(), image_format)
    return f"data:image/{image_format};base64,{base64.b64encode(content.getvalue()).decode()}"


def make_thumbnail_uris(examples: Iterable[Example]) -> dict[str, str]:
    """Return a thumbnail of each readable example, by its location."""
    return {
        example.location: to_data_uri(Image.fromarray(image.variants[0]))
        for example, image in decode_examples(examples, THUMBNAIL_PREPROCESSING, [], [{}])
    }


def create_environment() -> Environment:
    """Return the environment of all reports' templates, which escapes every value."""
    environment = Environment(
        loader=PackageLoader("everlearn.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = format_percent
    environment.globals |= {"format_interval": format_interval, "format_count": format_count}
    return environment


def write_page(file: Path, template: str, **values: Any) -> None:
    """Render `template` with `values`, and write it to `file` atomically."""
    content = (
        create_environment().get_template(template).render(values).encode(errors="backslashreplace")
    )
    write_output_file(file, content)
