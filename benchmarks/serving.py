"""Throughput, latency and memory of `everlearn serve` on loopback, beside `predict`.

    python benchmarks/serving.py MODEL_OR_ONNX_FILE PHOTOS --seconds 600

It starts its own server, on a free port, and needs Linux.
"""

import argparse
import http.client
import itertools
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil
from clocks import measure_seconds

from everlearn.data.examples import decode_examples, iter_examples
from everlearn.serving.loading import open_classifier
from everlearn.utils.memory import configure_allocator

CLIENT_COUNT, IMAGE_COUNT, LATENCY_RUN_COUNT, MEMORY_SAMPLE_COUNT = 16, 128, 40, 10


def post_image(connection, content):
    """Send one image, and fail unless it is classified."""
    connection.request("POST", "/predict", content)
    response = connection.getresponse()
    body = response.read()
    assert response.status == 200, body


def run_client(port, contents, deadline):
    """Send `contents` in a cycle until `deadline`, and return the number of requests."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    for count, content in enumerate(itertools.cycle(contents)):
        if time.perf_counter() > deadline:
            return count
        post_image(connection, content)
    return 0


def measure_latency(port, predictor, example):
    """Print the medians of one request and of one forward pass, measured in turn."""
    preprocessing, content = predictor.manifest.preprocessing, example.source.read_bytes()
    ((_, image),) = decode_examples([example], preprocessing, [], predictor.task_ranges)
    crops, heads = predictor.crop_images([image]), predictor.select_heads(None)
    connection = http.client.HTTPConnection("127.0.0.1", port)
    calls = [lambda: post_image(connection, content), lambda: predictor.score_crops(crops, heads)]
    runs = [list(map(measure_seconds, calls)) for _ in range(LATENCY_RUN_COUNT)]
    request, forward = (1000 * median(seconds) for seconds in zip(*runs, strict=True))
    print(f"one client: {request:.1f} ms a request, {forward:.1f} ms a forward pass", flush=True)


def main():
    """Parse the arguments, run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--seconds", type=float, default=30)
    args = parser.parse_args()
    configure_allocator()
    examples = list(itertools.islice(iter_examples(args.photos), IMAGE_COUNT))
    paths, classifier = [example.source for example in examples], open_classifier(args.model)
    command = [sys.executable, "-m", "everlearn", "serve", args.model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(server.stderr.readline().rpartition(":")[2])
            measure_latency(port, classifier.predictor, examples[0])
            expected = len(paths) / measure_seconds(lambda: classifier.predict(paths))

            contents, start_time = [path.read_bytes() for path in paths], time.perf_counter()
            with ThreadPoolExecutor(CLIENT_COUNT) as pool:
                arguments = port, contents, start_time + args.seconds
                clients = [pool.submit(run_client, *arguments) for _ in range(CLIENT_COUNT)]
                megabytes = []
                for _ in range(MEMORY_SAMPLE_COUNT):
                    time.sleep(args.seconds / MEMORY_SAMPLE_COUNT)
                    megabytes.append(psutil.Process(server.pid).memory_info().rss // 10**6)
            request_count = sum(client.result() for client in clients)
            actual = request_count / (time.perf_counter() - start_time)
        finally:
            server.terminate()
    print(f"{CLIENT_COUNT} clients: {request_count} requests, {actual:.1f} images/s")
    print(f"predict: {expected:.1f} images/s, of which the server has {actual / expected:.0%}")
    print("resident MB over time:", *megabytes)


if __name__ == "__main__":
    main()
