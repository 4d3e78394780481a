"""The scheduler's own series."""

import collections

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from gpuledger.scheduler.plan import SchedulePlan

_NAME = "gpuledger_scheduler"
_QUEUE_FIGURES = {
    "quota": "GPUs that a queue is guaranteed.",
    "limit": "The most GPUs that a queue may hold.",
    "fair_share": "A queue's fair share of GPUs.",
    "allocated": "GPUs that a queue's pods hold.",
    "pending": "GPUs that a queue's waiting pods ask for.",
}


class SchedulerMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.bound = Counter(f"{_NAME}_bindings", "Pods that were bound.", registry=registry)
        self.evicted = Counter(f"{_NAME}_evictions", "Pods that were evicted.", registry=registry)
        self.failed = Counter(f"{_NAME}_failed_bindings", "Attempts to bind that failed.", registry=registry)
        self.clashes = Counter(f"{_NAME}_clashes", "Devices that someone else gave out too.", registry=registry)
        self.wait_seconds = Histogram(
            f"{_NAME}_wait_seconds",
            "From a pod's creation to its binding.",
            buckets=(2, 10, 60, 600, 3600, 21600, 86400),
            registry=registry,
        )
        self._waiting = Gauge(f"{_NAME}_waiting_pods", "Pods that wait, by reason.", ["code"], registry=registry)
        self._queues = {
            figure: Gauge(f"{_NAME}_queue_{figure}_gpus", text, ["queue"], registry=registry)
            for figure, text in _QUEUE_FIGURES.items()
        }
        self._shown: set[tuple[Gauge, str]] = set()

    def show(self, plan: SchedulePlan) -> None:
        codes = collections.Counter(each.code for each in plan.waiting)
        values = {(self._waiting, code): float(count) for code, count in codes.items()}
        for figure, gauge in self._queues.items():
            values |= {(gauge, q.name): float(value) for q in plan.queues if (value := getattr(q, figure)) is not None}
        for (gauge, label), value in values.items():
            gauge.labels(label).set(value)
        for gauge, label in self._shown - values.keys():
            gauge.remove(label)
        self._shown = set(values)
