"""Reading a request's images in bounded memory and time."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from everlearn.config import INFERENCE_BATCH_SIZE

MAX_IMAGES_PER_REQUEST = INFERENCE_BATCH_SIZE
MAX_PENDING_REQUESTS = 64
PENDING_BODY_COUNT = 8
"""All pending requests together hold at most this many bodies of the maximum size."""
BODY_TIMEOUT_SECONDS = 60

type Upload = tuple[str | None, bytes]
"""An image's file name, if it has one, and its content."""


class UploadReader:
    """Admits a request only while the pending ones are within their limits."""

    def __init__(self, max_body_bytes: int) -> None:
        self.max_body_bytes = max_body_bytes
        self.pending_count = self.pending_bytes = 0

    @asynccontextmanager
    async def read_uploads(self, request: Request) -> AsyncIterator[list[Upload]]:
        """Yield the images of `request`, which is pending until the context ends."""
        self._check_body_size(int(request.headers.get("content-length", 0)))
        self._check_capacity(self.pending_count < MAX_PENDING_REQUESTS)
        body_bytes = 0

        async def stream_body() -> AsyncGenerator[bytes]:
            nonlocal body_bytes
            async for chunk in request.stream():
                body_bytes += len(chunk)
                self.pending_bytes += len(chunk)
                self._check_body_size(body_bytes)
                self._check_capacity(self.pending_bytes <= PENDING_BODY_COUNT * self.max_body_bytes)
                yield chunk

        self.pending_count += 1
        try:
            yield await _parse_body(request, stream_body())
        finally:
            self.pending_count -= 1
            self.pending_bytes -= body_bytes

    def _check_body_size(self, byte_count: int) -> None:
        if byte_count > self.max_body_bytes:
            message = f"The body is above the limit of {self.max_body_bytes:,} bytes."
            raise HTTPException(HTTPStatus.CONTENT_TOO_LARGE, message)

    def _check_capacity(self, has_capacity: bool) -> None:
        if not has_capacity:
            message, headers = "The queue is full. Try again.", {"Retry-After": "1"}
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, message, headers)


async def _parse_body(request: Request, stream: AsyncGenerator[bytes]) -> list[Upload]:
    is_form = request.headers.get("content-type", "").lower().startswith("multipart/form-data")
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            if not is_form:
                return [(None, b"".join([chunk async for chunk in stream]))]
            parser = MultiPartParser(request.headers, stream, max_files=MAX_IMAGES_PER_REQUEST)
            form = await parser.parse()
    except TimeoutError, ClientDisconnect:
        message = f"The body didn't arrive within {BODY_TIMEOUT_SECONDS} seconds."
        raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, message) from None
    except (MultiPartException, ValueError) as error:
        raise HTTPException(HTTPStatus.BAD_REQUEST, f"The form is invalid: {error}") from None
    try:
        files = [part for _, part in form.multi_items() if isinstance(part, UploadFile)]
        if not files or len(files) < len(form.multi_items()):
            message = "The form must hold image files only. Give task and top in the query string."
            raise HTTPException(HTTPStatus.BAD_REQUEST, message)
        return [(file.filename or None, await file.read()) for file in files]
    finally:
        await form.close()
