"""Prometheus metrics of predictions, with TF Serving's names and labels."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from grpc import StatusCode
from prometheus_client import CollectorRegistry, Gauge, Histogram, ProcessCollector

from e2e_keras.serving.catalogue import Catalogue
from e2e_keras.serving.status import RequestError

API_LABELS = {"GRPC": "Predict", "REST": "predict"}


class ServerMetrics:
    def __init__(self, catalogue: Catalogue) -> None:
        self.registry, self._catalogue = CollectorRegistry(), catalogue
        ProcessCollector(registry=self.registry)
        count = Gauge(  # a Counter would append "_total" to the name
            ":tensorflow:serving:request_count",
            "Predictions since the server started.",
            ["model_name", "status"],
            registry=self.registry,
        )
        latency = Histogram(
            ":tensorflow:serving:request_latency",
            "Microseconds taken by successful predictions.",
            ["model_name", "API", "entrypoint"],
            buckets=[10 * 1.8**power for power in range(26)],
            registry=self.registry,
        )
        self._get_count, self._get_latency = cache(count.labels), cache(latency.labels)

    @contextmanager
    def record_prediction(self, model_name: str, entrypoint: str) -> Iterator[None]:
        """Record the status of one prediction, and its latency if it succeeds."""
        # Unknown names share one label, so that clients cannot create unlimited metric series.
        label = model_name if model_name in self._catalogue.models else ""
        start, code = time.perf_counter(), StatusCode.INTERNAL
        try:
            yield
            code = StatusCode.OK
            microseconds = (time.perf_counter() - start) * 1e6
            self._get_latency(label, API_LABELS[entrypoint], entrypoint).observe(microseconds)
        except RequestError as error:
            code = error.code
            raise
        except asyncio.CancelledError:
            code = StatusCode.CANCELLED
            raise
        finally:
            self._get_count(label, code.name).inc()
