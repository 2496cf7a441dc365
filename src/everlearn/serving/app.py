"""The ASGI application."""

import asyncio
import ipaddress
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from everlearn.classifier import check_prediction_options
from everlearn.config import DEFAULT_MAX_BODY_MB, PathLike
from everlearn.data.decoding import DecodedImage
from everlearn.data.examples import try_decoding
from everlearn.data.types import Example, SkippedFile
from everlearn.errors import OutOfMemory, SettingsError
from everlearn.inference.base_predictor import BasePredictor
from everlearn.results import Prediction
from everlearn.serving.batching import Batcher
from everlearn.serving.loading import ModelWatcher
from everlearn.serving.metrics import Metrics
from everlearn.serving.uploads import Upload, UploadReader
from everlearn.utils.threads import get_thread_count

RELOAD_INTERVAL_SECONDS = 1.0
VERSION_HEADER = "Everlearn-Model-Version"
PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src blob: data:; connect-src 'self'; frame-ancestors 'none'"
)
_BINARY = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"images": {"type": "array", "items": _BINARY}}}
PREDICT_SCHEMA = {
    "requestBody": {
        "required": True,
        "content": {"image/*": {"schema": _BINARY}, "multipart/form-data": {"schema": _FORM}},
    },
    "responses": {
        "400": {"description": "The form or an option is invalid."},
        "413": {"description": "The body is too large."},
        "503": {"description": "The queue is full."},
    },
}


@dataclass(frozen=True)
class TaskInfo:
    """A task's name and classes."""

    name: str
    classes: list[str]


@dataclass(frozen=True)
class ModelInfo:
    """The model in service."""

    backbone: str
    image_size: int
    version: str
    tasks: list[TaskInfo]
    infers_task: bool


@dataclass(frozen=True)
class Health:
    """`stale` is true if a newer version failed to load, so that `version` stays in service."""

    status: str
    version: str
    stale: bool


def is_loopback(host: str) -> bool:
    """Return whether the name or address `host` can only mean this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Service:
    """The state of one application, with a method for each route."""

    def __init__(self, watcher: ModelWatcher, max_body_bytes: int, ood_threshold: float) -> None:
        self.watcher, self.ood_threshold = watcher, ood_threshold
        self.metrics, self.reader = Metrics(), UploadReader(max_body_bytes)
        self.batcher = Batcher(self.metrics.batch_size.observe)
        self.decoders = ThreadPoolExecutor(get_thread_count(), "decoding")
        self.predictor = watcher.classifier.predictor

    @asynccontextmanager
    async def run_background_tasks(self, app: FastAPI) -> AsyncIterator[None]:
        """Batch requests and follow new versions, for the application's lifespan."""
        coroutines = self.batcher.run_forever(), self._reload_forever()
        tasks = list(map(asyncio.create_task, coroutines))
        yield
        for task in tasks:
            task.cancel()

    async def _reload_forever(self) -> None:
        while True:
            await asyncio.sleep(RELOAD_INTERVAL_SECONDS)
            await asyncio.to_thread(self.watcher.reload_if_changed)
            self.predictor = self.watcher.classifier.predictor

    async def predict(
        self,
        request: Request,
        response: Response,
        task: Annotated[list[str] | None, Query(description="By default it is inferred.")] = None,
        top: Annotated[int, Query(ge=1, description="The number of labels in `top`.")] = 1,
    ) -> list[Prediction]:
        """Classify the image in the body, or the images of a multipart form."""
        start_time, status = time.perf_counter(), HTTPStatus.INTERNAL_SERVER_ERROR.value
        try:
            predictions = await self._classify_uploads(request, response, task, top)
            status = HTTPStatus.OK.value
        except HTTPException as error:
            status = int(error.status_code)
            raise
        finally:
            self.metrics.requests.labels(status).inc()
            self.metrics.latency.observe(time.perf_counter() - start_time)
        for each in predictions:
            self.metrics.predictions.labels(each.task, str(bool(each.unfamiliar)).lower()).inc()
        return predictions

    async def _classify_uploads(
        self, request: Request, response: Response, tasks: list[str] | None, top: int
    ) -> list[Prediction]:
        async with self.reader.read_uploads(request) as uploads:
            predictor, loop = self.predictor, asyncio.get_running_loop()
            try:
                heads = predictor.select_heads(tasks and dict.fromkeys(tasks))
                images = await loop.run_in_executor(
                    self.decoders, _decode_uploads, predictor, uploads
                )
                scores = await self.batcher.score_images(predictor, images, heads)
            except SettingsError as error:
                raise HTTPException(HTTPStatus.BAD_REQUEST, str(error)) from None
            except OutOfMemory, MemoryError:
                raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, "Out of memory.") from None
        response.headers[VERSION_HEADER] = predictor.manifest.version
        names = [name for name, _ in uploads]
        return list(predictor.iter_predictions(names, scores, not tasks, top, self.ood_threshold))

    async def get_model(self) -> ModelInfo:
        """Describe the model in service."""
        manifest = self.predictor.manifest
        return ModelInfo(
            backbone=manifest.backbone,
            image_size=manifest.preprocessing.image_size,
            version=manifest.version,
            tasks=[TaskInfo(task.name, task.classes) for task in manifest.tasks],
            infers_task=bool(self.predictor.candidate_heads),
        )

    async def get_health(self) -> Health:
        """Report that a model is in service."""
        return Health("ok", self.predictor.manifest.version, self.watcher.is_stale)

    async def get_metrics(self) -> Response:
        """Return the metrics in Prometheus's text format."""
        manifest, metrics = self.predictor.manifest, self.metrics
        metrics.pending.set(self.reader.pending_count)
        metrics.stale.set(self.watcher.is_stale)
        metrics.model.info({"backbone": manifest.backbone, "version": manifest.version})
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _decode_uploads(predictor: BasePredictor, uploads: Sequence[Upload]) -> list[DecodedImage]:
    images = []
    for name, content in uploads:
        example = Example(content, label="")
        image = try_decoding(predictor.manifest.preprocessing, predictor.task_ranges, example)
        if isinstance(image, SkippedFile):
            message = f"Can't use {name or 'the body'}: {image.reason}."
            raise HTTPException(HTTPStatus.UNPROCESSABLE_CONTENT, message)
        images.append(image)
    return images


async def _get_page() -> HTMLResponse:
    page = files(__package__).joinpath("templates/index.html").read_text("utf-8")
    return HTMLResponse(page, headers={"Content-Security-Policy": PAGE_POLICY})


async def _require_loopback_host(request: Request) -> None:
    """Refuse a web page that reaches this machine through a DNS name of its own."""
    if not is_loopback(request.url.hostname or ""):
        message = "The Host header must name loopback. Use --host to serve other addresses."
        raise HTTPException(HTTPStatus.MISDIRECTED_REQUEST, message)


def create_app(
    model: PathLike,
    *,
    max_body_mb: float = DEFAULT_MAX_BODY_MB,
    ood_threshold: float = 0.0,
    loopback_only: bool = True,
    **hardware: Any,
) -> FastAPI:
    """Return the ASGI application that serves `model`, and follows its new versions.

    Args:
        model: A model directory, or an exported ONNX file.
        max_body_mb: The largest request body, in megabytes.
        ood_threshold: As for `Model.predict`.
        loopback_only: Refuse requests whose Host header doesn't name loopback.
        hardware: `device`, `precision` and `module`, as for `load`.

    Raises:
        ModelError: If `model` is missing or damaged.
        SettingsError: If an option is invalid, or `model` has no task.
    """
    check_prediction_options(1, ood_threshold)
    if not 0 < max_body_mb <= 1024:
        raise SettingsError(f"max_body_mb must be in (0, 1024], got {max_body_mb}.")
    watcher = ModelWatcher(Path(model).expanduser(), **hardware)
    service = Service(watcher, int(max_body_mb * 1e6), ood_threshold)
    app = FastAPI(
        title="everlearn",
        version=version("everlearn"),
        lifespan=service.run_background_tasks,
        dependencies=[Depends(_require_loopback_host)] if loopback_only else [],
        docs_url=None,  # Both pages load their scripts from other hosts.
        redoc_url=None,
    )
    app.post("/predict", openapi_extra=PREDICT_SCHEMA)(service.predict)
    app.get("/model")(service.get_model)
    app.get("/health")(service.get_health)
    app.get("/metrics", response_class=Response)(service.get_metrics)
    app.get("/", include_in_schema=False)(_get_page)
    return app
