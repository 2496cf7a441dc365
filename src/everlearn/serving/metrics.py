"""The server's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector


class Metrics:
    """One server's collectors. No label takes its value from a request."""

    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "everlearn_requests", "Requests to /predict.", ["status"], registry=registry
        )
        self.latency = Histogram(
            "everlearn_request_seconds", "The duration of requests to /predict.", registry=registry
        )
        self.batch_size = Histogram(
            "everlearn_batch_images",
            "The images in one pass of the network.",
            buckets=[1, 2, 4, 8, 16, 32],
            registry=registry,
        )
        self.predictions = Counter(
            "everlearn_predictions", "Predictions.", ["task", "unfamiliar"], registry=registry
        )
        self.pending = Gauge(
            "everlearn_pending_requests", "Requests that are admitted.", registry=registry
        )
        self.stale = Gauge(
            "everlearn_model_stale", "1 if a newer version failed to load.", registry=registry
        )
        self.model = Info("everlearn_model", "The model in service.", registry=registry)
