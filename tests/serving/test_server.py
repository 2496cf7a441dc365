"""The HTTP server, on a loopback port of the test's own."""

import asyncio
import base64
import json
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict

import httpx2
import numpy as np
import pytest
import uvicorn
from helpers import read_files
from prometheus_client.parser import text_string_to_metric_families

import everlearn
from everlearn.data.decoding import DecodedImage
from everlearn.inference.predictor import Predictor
from everlearn.serving import app, uploads
from everlearn.serving.batching import Batcher
from everlearn.serving.loading import ModelWatcher

MARKUP = '<img src=x onerror="throw 1">\n"{x}'


@contextmanager
def run_server(path, **options):
    application = app.create_app(path, precision="float32", device="cpu", **options)
    server = uvicorn.Server(uvicorn.Config(application, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        base_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            with httpx2.Client(base_url=base_url, trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def read_metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@pytest.fixture
def model(model, data_root, tmp_path):
    model.add("first", data_root / "first", method="lda")
    model.add(MARKUP, data_root / "second", method="lda")
    model.rename_class(MARKUP, "dog", MARKUP)
    model.save(tmp_path / "model")
    return model


@pytest.fixture
def client(model, tmp_path, monkeypatch):
    monkeypatch.setattr(app, "RELOAD_INTERVAL_SECONDS", 0.02)
    with run_server(tmp_path / "model", max_body_mb=0.1) as client:
        yield client


@pytest.fixture
def paths(data_root):
    return [data_root / "first/test/ant/0.png", data_root / "second/test/dog/0.png"]


def test_predict_gives_the_json_of_the_library(client, model, paths, tmp_path):
    files = read_files(tmp_path / "model")
    response = client.post("/predict?top=2&task=first", content=paths[0].read_bytes())
    assert response.json() == [asdict(model.predict(paths[0].read_bytes(), "first", top=2)[0])]
    assert response.headers[app.VERSION_HEADER] == model.manifest.version

    form = [("images", (str(path), path.read_bytes())) for path in paths]
    assert client.post("/predict", files=form).json() == list(map(asdict, model.predict(paths)))
    assert read_files(tmp_path / "model") == files


def test_model_health_metrics_and_openapi(client, model, paths):
    client.post("/predict", content=paths[1].read_bytes())
    client.post("/predict", content=b"text")
    assert {
        task["name"]: task["classes"] for task in client.get("/model").json()["tasks"]
    } == model.tasks
    assert client.get("/health").json() == {
        "status": "ok",
        "version": model.manifest.version,
        "stale": False,
    }
    metrics = read_metrics(client)
    assert (
        metrics["everlearn_requests_total", "200"]
        == metrics["everlearn_requests_total", "422"]
        == 1
    )
    assert metrics["everlearn_predictions_total", MARKUP, "false"] == 1
    operation = client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    assert [parameter["name"] for parameter in operation["parameters"]] == ["task", "top"]


def test_bad_requests_get_their_status(client, paths):
    content, form_header = (
        paths[0].read_bytes(),
        {"content-type": "multipart/form-data; boundary=b"},
    )
    for query, options, expected in [
        ("", {"content": b""}, 422),
        ("", {"content": content[:100]}, 422),
        ("", {"content": str(paths[0]).encode()}, 422),  # A path is never opened.
        ("?top=0", {"content": content}, 422),
        ("?task=missing", {"content": content}, 400),
        ("", {"content": b"junk", "headers": form_header}, 400),
        ("", {"files": {"a": content}, "data": {"task": "first"}}, 400),
        ("", {"files": [("a", b"x")] * 33}, 400),
        ("", {"content": bytes(100_001)}, 413),
        ("", {"content": iter([bytes(60_000)] * 2)}, 413),
        ("", {"content": content, "headers": {"host": "photos.example"}}, 421),
    ]:
        response = client.post(f"/predict{query}", **options)
        assert (response.status_code, "detail" in response.json()) == (expected, True), options
    assert read_metrics(client)["everlearn_pending_requests",] == 0


def test_full_queue_gets_503_and_then_recovers(client, paths, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_PENDING_REQUESTS", 3)
    may_run, score_crops, content = threading.Event(), Predictor.score_crops, paths[0].read_bytes()
    monkeypatch.setattr(
        Predictor, "score_crops", lambda *args: may_run.wait(60) and score_crops(*args)
    )
    with ThreadPoolExecutor(3) as pool:
        pending = [pool.submit(client.post, "/predict", content=content) for _ in range(3)]
        wait_until(lambda: read_metrics(client)["everlearn_pending_requests",] == 3)
        rejected = client.post("/predict", content=content)
        may_run.set()
    assert (rejected.status_code, rejected.headers["retry-after"]) == (503, "1")
    assert [future.result().status_code for future in pending] == [200] * 3


def test_batcher_joins_jobs_and_returns_each_its_own_rows(model):
    images = [DecodedImage([np.full((32, 32, 3), 6 * index, np.uint8)]) for index in range(40)]
    predictor, batch_sizes = model.predictor, []

    async def score_concurrently():
        batcher = Batcher(batch_sizes.append)
        task = asyncio.create_task(batcher.run_forever())
        jobs = (batcher.score_images(predictor, [image], [i % 3]) for i, image in enumerate(images))
        results = await asyncio.gather(*jobs)
        task.cancel()
        return results

    expected = predictor.score_crops(predictor.crop_images(images), [0, 1, 2])
    for row, ((head_index, scores),) in enumerate(asyncio.run(score_concurrently())):
        np.testing.assert_allclose(
            scores.probabilities[0], expected[row % 3].probabilities[row], atol=1e-4
        )
        assert head_index == row % 3
    assert batch_sizes == [32, 8]


def test_new_version_is_served_and_a_damaged_one_is_not(client, model, paths, tmp_path):
    def predict_label():
        response = client.post("/predict", content=paths[0].read_bytes())
        assert response.status_code == 200
        return response.json()[0]["label"]

    model.rename_class("first", "ant", "emmet")
    model.save(tmp_path / "model")
    wait_until(lambda: predict_label() == "emmet")

    manifest = (tmp_path / "model/model.json").read_bytes()
    (tmp_path / "model/model.json").write_bytes(manifest[:100])
    wait_until(lambda: client.get("/health").json()["stale"])
    assert predict_label() == "emmet"

    (tmp_path / "model/model.json").write_bytes(manifest)
    everlearn.undo(tmp_path / "model")
    wait_until(lambda: predict_label() == "ant")
    assert not client.get("/health").json()["stale"]


def test_command_reports_a_port_in_use(run_cli, model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        exit_code, _, errors = run_cli(
            "serve", tmp_path / "model", "--port", taken.getsockname()[1]
        )
    assert exit_code == 1
    assert "Can't listen on '127.0.0.1'" in errors


@pytest.mark.slow
def test_command_serves_an_onnx_file_on_loopback_without_torch(model, paths, tmp_path):
    model.export(tmp_path / "model.onnx")
    program = (
        "import sys; sys.modules['torch'] = None; from everlearn.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", program, "serve", tmp_path / "model.onnx", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stderr.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            response = httpx2.post(
                f"{url}/predict", content=paths[0].read_bytes(), trust_env=False, timeout=60
            )
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert json.loads(response.content)[0]["label"] == "ant"
    assert process.returncode == 0


@pytest.mark.slow
def test_page_classifies_chosen_and_dropped_photos(client, paths, page):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(str(client.base_url))
    page.set_input_files("#files", [paths[1]])
    assert page.locator(".label bdi").first.text_content() == MARKUP

    transfer = page.evaluate_handle(
        """(content) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([Uint8Array.fromBase64(content)], "<b>.png"));
            transfer.items.add(new File(["text"], "notes.txt"));
            return transfer;
        }""",
        base64.b64encode(paths[0].read_bytes()).decode(),
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": transfer})
    assert (
        "not an image"
        in page.locator("figure", has_text="notes.txt").locator(".warning").text_content()
    )
    assert page.locator("figure", has_text="<b>.png").locator("bdi").first.text_content() == "ant"
    assert all(url.removeprefix("blob:").startswith(str(client.base_url)) for url in urls)


def test_replaced_version_is_freed(model, tmp_path):
    watcher = ModelWatcher(tmp_path / "model")
    old_network = weakref.ref(watcher.classifier.network.backbone)
    model.rename("first", "renamed")
    model.save(tmp_path / "model")
    for _ in range(2):
        watcher.reload_if_changed()
    assert "renamed" in watcher.classifier.tasks
    assert old_network() is None
