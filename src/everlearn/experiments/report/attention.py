"""Attention maps of the initial network and of each method's final network."""

import base64
import io

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image

from everlearn.experiments.metrics import summarize_comparison
from everlearn.experiments.records import Comparison, Grid
from everlearn.plotting import DPI, FIGURE_WIDTH, set_row_labels, shorten_name

TILE_SIZE, TILE_GAP = 160, 6
"""In pixels."""
TILE_STRIDE = TILE_SIZE + TILE_GAP
CAPTION_HEIGHT = 0.4
"""In inches."""
HEATMAP_OPACITY = 0.55


def plot_attention_maps(comparison: Comparison) -> Figure | None:
    """Plot the attention maps with a row for each network, or return None without samples."""
    if not comparison.photos:
        return None
    images = [_decode_jpeg(sample.jpeg) for sample in comparison.photos]
    runs = comparison.group_runs_by_method()
    networks = [("before the first task", [sample.attention for sample in comparison.photos])]
    networks += [(s.method, runs[s.method][0].attention) for s in summarize_comparison(comparison)]
    rows = [("image", images)]
    for name, grids in networks:
        if grids:
            rows.append((name, list(map(_overlay_heatmap, images, grids, strict=True))))

    mosaic = Image.new("RGB", (TILE_STRIDE * len(images), TILE_STRIDE * len(rows)), "white")
    for row_index, (_, tiles) in enumerate(rows):
        for column_index, tile in enumerate(tiles):
            mosaic.paste(
                tile,
                (
                    TILE_STRIDE * column_index + TILE_GAP // 2,
                    TILE_STRIDE * row_index + TILE_GAP // 2,
                ),
            )

    figure = Figure()
    figure.set_layout_engine("none")
    axes = figure.subplots()
    axes.imshow(np.asarray(mosaic), extent=(-0.5, len(images) - 0.5, len(rows) - 0.5, -0.5))
    set_row_labels(axes, (name for name, _ in rows))
    # The tiles must stay square, so the figure is sized around them and the row labels.
    max_label_width = max(name.get_window_extent().width for name in axes.get_yticklabels())
    margin = 0.2 + max_label_width / DPI
    tile_inches = min(TILE_STRIDE / DPI, (FIGURE_WIDTH - margin) / len(images))
    width, height = margin + tile_inches * len(images), CAPTION_HEIGHT + tile_inches * len(rows)
    figure.set_size_inches(width, height)
    axes.set_position((margin / width, 0, 1 - margin / width, 1 - CAPTION_HEIGHT / height))

    max_length = max(4, int(15 * tile_inches))
    captions = [
        f"{shorten_name(sample.task, max_length)}\n{shorten_name(sample.label, max_length)}"
        for sample in comparison.photos
    ]
    axes.set_xticks(range(len(images)), captions, size=7.5)
    axes.tick_params(axis="x", length=0, labeltop=True, labelbottom=False)
    axes.set_frame_on(False)
    return figure


def _decode_jpeg(jpeg: str) -> Image.Image:
    return (
        Image.open(io.BytesIO(base64.b64decode(jpeg))).convert("RGB").resize((TILE_SIZE, TILE_SIZE))
    )


def _overlay_heatmap(image: Image.Image, grid: Grid) -> Image.Image:
    """Blend `grid`, normalized to its maximum, with a grayscale copy of `image`."""
    values = np.asarray(grid, np.float32)
    upsampled = Image.fromarray(values / (values.max() or 1)).resize(image.size)
    heatmap = colormaps["inferno"](np.clip(np.asarray(upsampled), 0, 1), bytes=True)[..., :3]
    return Image.blend(image.convert("L").convert("RGB"), Image.fromarray(heatmap), HEATMAP_OPACITY)
