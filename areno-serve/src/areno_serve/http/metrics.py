"""The Prometheus metrics at /metrics."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from areno.internal import EngineService

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
_GAUGES = {
    "running": ("sequences_running", "Sequences being generated"),
    "waiting": ("sequences_waiting", "Sequences waiting for a free slot or for cache pages"),
    "pages_held": ("cache_pages_held", "Cache pages that running sequences hold"),
    "pages": ("cache_pages", "Cache pages in all"),
    "preemptions": ("preemptions", "Times that a sequence has given its pages up"),
}


class Metrics:
    def __init__(self, service: EngineService) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "areno_requests",
            "Requests; status 499 is a client that left",
            ["route", "status"],
            registry=registry,
        )
        self.tokens = Counter(
            "areno_tokens", "Prompt, cached and generated tokens", ["kind"], registry=registry
        )
        self.first_token = Histogram(
            "areno_first_token_seconds",
            "Time to the first token",
            buckets=_SECONDS,
            registry=registry,
        )
        self.duration = Histogram(
            "areno_request_seconds", "Time to the last token", buckets=_SECONDS, registry=registry
        )
        for field, (name, text) in _GAUGES.items():
            gauge = Gauge(f"areno_{name}", text, registry=registry)
            gauge.set_function(partial(lambda field: getattr(service.load(), field), field))
