import base64
import io
import itertools
import logging
import subprocess
import sys
import warnings
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest
from matplotlib.text import Text
from PIL import Image

from everlearn import plotting
from everlearn.config import TrainingConfig
from everlearn.experiments.metrics import summarize_comparison
from everlearn.experiments.records import AttentionSample, Comparison, Run, Setup, Stage, TaskRecord
from everlearn.experiments.report import accuracy, style, training, write_report
from everlearn.experiments.report.page import PLOTS, render_page
from everlearn.experiments.report.recommendation import recommend_method
from everlearn.experiments.report.trade_off import plot_trade_off

SPECIAL_TASK_NAMES = ["<b>", "$x^2$", "F/A-18", "鳥類"]
SPECIAL_METHOD_NAMES = ["_hidden", "=1+1", "$\\oops$", "पक्षी"]


def make_run(method, seed, tasks, initial_accuracy, drop, pretrained):
    """Each task starts at `initial_accuracy` + seed / 100, and loses `drop` per later task."""
    terms = {"task": 1.0} | ({"visual_discriminator_accuracy": 0.6} if method == "afa" else {})
    stages = [
        Stage(
            task=task,
            accuracy=({"imagenet": 0.7 - drop * (stage_index + 1)} if pretrained else {})
            | {
                tasks[old_index]: initial_accuracy + seed / 100 - drop * (stage_index - old_index)
                for old_index in range(stage_index + 1)
            },
            seconds=10,
            options={"strength": 1.0 + stage_index},
            rate=0.001,
            history=[] if method == "features" else [terms, terms],
        )
        for stage_index, task in enumerate(tasks)
    ]
    return Run(
        method=method,
        seed=seed,
        pretrained_accuracy=0.7 if pretrained else None,
        stages=stages,
        unprotected=["imagenet"] if method == "si" else [],
        peak_bytes=10**9,
        stored_bytes=10**7,
        attention=[[[0, 1], [2, 3]]],
        environment={"torch": "2.14.1"},
    )


def make_comparison(
    methods, tasks=("ants", "bees"), seeds=1, pretrained=False, image_count=10_000, scored_on="test"
):
    """`methods` maps each name to its new-task accuracy and its drop per later task."""

    def make_task_record(name):
        sizes = {"classes": 3, "training_images": 90, "scored_images": image_count}
        return TaskRecord(name=name, description=name, fingerprint="0", **sizes)

    jpeg = io.BytesIO()
    Image.new("RGB", (32, 32), "teal").save(jpeg, "JPEG")
    encoded = base64.b64encode(jpeg.getvalue()).decode()
    return Comparison(
        setup=Setup(
            backbone="resnet18",
            image_size=32,
            precision="float32",
            recipe=TrainingConfig(),
            tune=False,
            finetune_first=False,
            scored_on=scored_on,
            pretrained_task=pretrained,
            pretrained=make_task_record("imagenet") if pretrained else None,
            tasks=[make_task_record(task) for task in tasks],
        ),
        photos=[
            AttentionSample(task=tasks[0], label="<i>$a$", jpeg=encoded, attention=[[0, 0], [0, 0]])
        ],
        runs=[
            make_run(method, seed, tasks, initial_accuracy, drop, pretrained)
            for method, (initial_accuracy, drop) in methods.items()
            for seed in range(seeds)
        ],
    )


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text = " ".join([self.text, *data.split()])


def get_recommendation_text(methods, **options):
    comparison = make_comparison(methods, **options)
    recommendation = recommend_method(comparison.setup, summarize_comparison(comparison))
    return recommendation.headline, " ".join(recommendation.reasons + recommendation.caveats)


def plot_with_theme(plot, comparison):
    with plotting.apply_theme(""):
        return plot(comparison)


def list_plot_names(output_directory):
    return {file.stem for file in (output_directory / "plots").iterdir()}


@pytest.mark.slow
def test_report_is_self_contained_and_escapes_special_names(tmp_path, caplog):
    names = ["afa", "finetune", "joint", "features", "si", *SPECIAL_METHOD_NAMES]
    methods = {name: (0.8 - rank / 100, rank / 100) for rank, name in enumerate(names)}
    comparison = make_comparison(methods, SPECIAL_TASK_NAMES, seeds=2, pretrained=True)
    with (
        matplotlib.rc_context({"text.usetex": True}),
        warnings.catch_warnings(action="error"),
        caplog.at_level(logging.WARNING),
    ):
        report = write_report(comparison, tmp_path / "new")
        assert matplotlib.rcParams["text.usetex"]
        assert matplotlib.rcParams["text.parse_math"]
    assert not caplog.records

    page = ParsedPage(report.read_text(encoding="utf-8"))
    assert report == tmp_path / "new" / "report.html"
    assert list_plot_names(report.parent) == set(PLOTS)
    assert len(page.links) == len(PLOTS)
    for link in page.links:
        prefix, content = link.split(";base64,")
        image = Image.open(io.BytesIO(base64.b64decode(content)))
        assert prefix == f"data:{image.get_format_mimetype()}"
    assert not page.tags & {"b", "i", "script", "link"}
    for expected in [
        *SPECIAL_TASK_NAMES,
        *SPECIAL_METHOD_NAMES,
        "si could not protect imagenet.",
        "2.14.1",
    ]:
        assert expected in page.text


def test_report_removes_only_stale_plots(tmp_path):
    (tmp_path / "plots").mkdir()
    for name in [*PLOTS, "mine"]:
        (tmp_path / "plots" / f"{name}.png").touch()
    comparison = make_comparison({"features": (0.7, 0)}, ["ants"]).model_copy(update={"photos": []})
    report = write_report(comparison, tmp_path)
    assert list_plot_names(tmp_path) == {"final-accuracy", "mine"}
    assert len(ParsedPage(report.read_text(encoding="utf-8")).links) == 1


def test_theme_uses_fallback_font_for_missing_glyph(caplog):
    name = "\N{HIRAGANA LETTER NO}"  # Among Matplotlib's own fonts, only STIX has it.
    with plotting.apply_theme(name), warnings.catch_warnings(action="error"):
        accuracy.plot_final_accuracy(make_comparison({name: (0.8, 0)})).draw_without_rendering()
    assert not caplog.records


def test_report_imports_neither_torch_nor_pyplot():
    code = "import sys, everlearn.experiments.report; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).split()
    assert not {"torch", "matplotlib.pyplot"} & set(modules)


def test_page_shows_accuracies_options_and_scored_split():
    def render_text(scored_on):
        comparison = make_comparison(
            {"lwf": (0.8, 0.05)}, seeds=3, pretrained=True, scored_on=scored_on
        )
        return ParsedPage(render_page(comparison, {})).text

    assert "imagenet 70.0 65.0 60.0 ants 81.0 76.0 bees 81.0" in render_text("test")
    assert "strength 1, 2 rate 0.001" in render_text("test")
    assert "on validation images" in render_text("validation")
    assert "on validation images" not in render_text("test")


def test_recommendation_excludes_references():
    methods = {"joint": (0.9, 0), "duplicate": (0.9, 0), "afa": (0.8, 0.02), "features": (0.7, 0)}
    headline, text = get_recommendation_text(methods, seeds=3)
    assert headline == "Use afa."
    assert "by 9.0 points, which is more than the standard deviation over seeds (1.0)" in text
    assert "joint reaches 91.0%" in text
    assert "one seed" not in text
    assert "To choose, compare features" in get_recommendation_text({"joint": (0.9, 0)})[0]


@pytest.mark.parametrize(
    ("afa", "options", "reason"),
    [
        (0.708, {"seeds": 3}, "within the standard deviation over seeds (1.0)."),
        # Each mean's variance is about 0.21 / 100 / 2, and the gap's is twice that.
        (0.71, {"image_count": 100}, "within the scored images' standard error (4.6)"),
        (0.65, {}, "afa, trails by 5.0 points"),
    ],
)
def test_recommendation_prefers_baseline_unless_margin_exceeds_noise(afa, options, reason):
    headline, text = get_recommendation_text({"afa": (afa, 0), "features": (0.7, 0)}, **options)
    assert headline.startswith("Use features")
    assert reason in text


def test_recommendation_reports_ties_single_seed_and_pretrained_drop():
    methods = {
        "finetune": (0.9, 0.25),
        "afa": (0.8, 0.018),
        "lwf": (0.8, 0.02),
        "features": (0.7, 0),
    }
    headline, text = get_recommendation_text(methods, tasks=["ants"], pretrained=True)
    assert headline == "Use afa, though its lead is narrow."
    assert "can't tell it apart from lwf (74.0%)" in text
    assert "afa loses 1.8 points" in text
    assert "one seed only" in text


def test_trade_off_labels_do_not_overlap_in_dense_cluster():
    cluster = np.random.default_rng(0).normal((0.78, 0.02), 0.002, (12, 2))
    methods = {f"afa:semantic=adversarial{n}": tuple(pair) for n, pair in enumerate(cluster)}
    methods |= {"features": (0.65, 0), "twin": (0.65, 0), "finetune": (0.79, 0.12)}
    (axes,) = plot_with_theme(plot_trade_off, make_comparison(methods)).axes
    boxes = [text.get_window_extent() for text in axes.texts]
    points = axes.transData.transform([(100 * drop, 100 * new) for new, drop in methods.values()])
    assert {text.get_text() for text in axes.texts} == set(methods)
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert not any(box.count_contains(points) for box in boxes)
    assert all(axes.bbox.count_contains(box.corners()) == 4 for box in boxes)


def test_trade_off_uses_pretrained_drop_for_single_task():
    comparison = make_comparison({"lwf": (0.8, 0.03)}, ["ants"], pretrained=True)
    (axes,) = plot_with_theme(plot_trade_off, comparison).axes
    (marker,) = (line for line in axes.lines if line.get_marker() == "o")
    assert marker.get_xydata()[0] == pytest.approx([3, 80])
    assert "pretrained" in axes.get_xlabel()


def test_sequence_plot_shows_drop_and_gain_in_method_color():
    comparison = make_comparison({"_mine": (0.83, 0.02), "finetune": (0.8, 0.1)}, list("abc"))
    figure = plot_with_theme(accuracy.plot_sequence_metrics, comparison)
    color = style.assign_method_styles(comparison)["_mine"].color
    drop, gain = (line for axes in figure.axes for line in axes.lines if line.get_color() == color)
    assert drop.get_xydata() == pytest.approx(np.array([[2, 2], [3, 3]]))
    assert gain.get_ydata() == pytest.approx([3, 3, 3])
    assert [text.get_text() for text in figure.legends[0].texts] == ["_mine", "finetune"]


@pytest.mark.parametrize(
    ("other", "title", "value"),
    [
        ("joint", "Old tasks, against joint", "−7.0"),
        ("ewc", "Old tasks, against initial accuracy", "−2.0"),
    ],
)
def test_old_task_gain_uses_joint_or_else_initial_accuracy(other, title, value):
    figure = plot_with_theme(
        accuracy.plot_old_and_new_gains, make_comparison({"lwf": (0.8, 0.02), other: (0.85, 0)})
    )
    assert {title, value} <= {text.get_text() for text in figure.findobj(Text)}


def test_discriminator_accuracy_is_plotted_separately_from_losses():
    comparison = make_comparison({"afa": (0.8, 0.02), "features": (0.7, 0)})
    for plot, value in [(training.plot_losses, 1.0), (training.plot_discriminator_accuracy, 0.6)]:
        figure = plot_with_theme(plot, comparison)
        (axes,) = figure.axes
        assert np.nanmax(axes.lines[0].get_ydata()) == value
        assert [text.get_text() for text in figure.legends[0].texts] == ["afa"]
