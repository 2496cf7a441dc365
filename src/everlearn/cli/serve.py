"""The `serve` command."""

import gc
import logging
import socket
from importlib.util import find_spec
from pathlib import Path

from everlearn.cli.options import DEFAULT_HARDWARE, HardwareOptions, collect_set_options
from everlearn.cli.output import print_message
from everlearn.config import DEFAULT_MAX_BODY_MB
from everlearn.errors import SettingsError

REQUIRED_MODULES = ("fastapi", "prometheus_client", "python_multipart", "uvicorn")
GC_THRESHOLD = 2000
MAX_CONNECTIONS = 1024
SHUTDOWN_TIMEOUT_SECONDS = 10


def serve(
    model: Path,
    /,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    max_body_mb: float = DEFAULT_MAX_BODY_MB,
    ood_threshold: float = 0.0,
    hardware: HardwareOptions = DEFAULT_HARDWARE,
) -> None:
    """Answer POST /predict over HTTP, with a page to drop photos on. New versions are picked up.

    Args:
        model: The model directory, or an exported ONNX file.
        host: The address to listen on. Any but loopback opens the server, which has no
            authentication, to the network.
        port: The port to listen on. 0 takes a free one.
        max_body_mb: The largest request body, in megabytes.
        ood_threshold: As for predict.
    """
    if not all(map(find_spec, REQUIRED_MODULES)):
        raise SettingsError("Serving needs an extra: pip install 'everlearn[serve]'")
    import uvicorn

    from everlearn.serving.app import create_app, is_loopback

    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise SettingsError(f"Can't listen on {host!r}, port {port}: {error}") from None
    with listener:
        # Connections inherit it. asyncio sets it only on sockets whose protocol is named.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        app = create_app(
            model,
            max_body_mb=max_body_mb,
            ood_threshold=ood_threshold,
            loopback_only=is_loopback(host),
            **collect_set_options(hardware),
        )
        gc.set_threshold(GC_THRESHOLD)  # The command's own suits start-up, not a long run.
        logging.basicConfig(format="%(asctime)s %(message)s")
        logging.getLogger("everlearn").setLevel(logging.INFO)
        address = f"[{host}]" if family == socket.AF_INET6 else host
        print_message(
            f"Serving {model} at http://{address}:{listener.getsockname()[1]}", stderr=True
        )
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        try:
            uvicorn.Server(config).run([listener])
        except KeyboardInterrupt:  # uvicorn raises it again, once the last request is answered.
            print_message("Stopped.", stderr=True)
