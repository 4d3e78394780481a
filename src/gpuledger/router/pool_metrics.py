"""llm-d's metrics of a pool and its queues, under its names and labels, so that its dashboards and triggers work."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuledger.router.decide import candidate_of, trouble_of
from gpuledger.router.flow_control import FlowController
from gpuledger.router.kv_index import PreciseIndex
from gpuledger.router.plugins import DEFAULT_FLOW
from gpuledger.router.protocol import Messages
from gpuledger.router.request_metrics import PREFIX, RequestLabels

_FIGURES = {"kv_cache_utilization": "kv_usage", "queue_size": "waiting", "running_requests": "running"}
_INDEX_COUNTERS = {
    "admissions": "admissions",
    "evictions": "evictions",
    "lookup_requests": "lookups",
    "lookup_hits": "hit_blocks",
}


class PoolCollector(Collector):
    def __init__(self, wire: Messages) -> None:
        self._wire = wire

    def collect(self) -> Iterator[Metric]:
        router, pool, now = self._wire.router, self._wire.pool_name, time.time()
        ready = [candidate_of(each, now) for each in router.endpoints if not trouble_of(each, now)]
        yield _family("ready_endpoints", "Endpoints that take requests.", ["name"], {(pool,): len(ready)})
        for name, figure in _FIGURES.items():
            # With no reading there is no series, since 0 would say that the pool is idle.
            if values := [value for each in ready if (value := getattr(each.load, figure)) is not None]:
                yield _family(f"average_{name}", "Over the endpoints.", ["name"], {(pool,): fmean(values)})
                yield _family(f"std_dev_{name}", "Over the endpoints.", ["name"], {(pool,): pstdev(values)})
        queues = {(pool, c.endpoint.member.name): c.load.waiting for c in ready if c.load.waiting is not None}
        yield _family("per_endpoint_queue_size", "Waiting at the server.", ["name", "model_server_endpoint"], queues)
        yield _family(
            "scheduler_attempts_total",
            "Times that it was the first choice.",
            ["status", "endpoint_name", "namespace", "port"],
            {("success", e.member.name, e.member.pod.namespace, str(e.member.port)): e.picks for e in router.endpoints},
        )

        indexes = {name: index for name, index in router.context.indexes.items() if name}
        sizes = {(name,): index.blocks for name, index in indexes.items()}
        yield _family("prefix_indexer_size", "Entries in the index.", ["plugin_name"], sizes)
        if precise := [each for each in indexes.values() if isinstance(each, PreciseIndex)]:
            for name, figure in _INDEX_COUNTERS.items():
                total = sum(getattr(each, figure) for each in precise)
                yield _family(f"kv_cache_index_{name}_total", "Of the precise index.", [], {(): total})
        if self._wire.flow_control:
            yield from self._queues(self._wire.flow_control, now)

    def _queues(self, flow_control: FlowController, now: float) -> Iterator[Metric]:
        router, pool = self._wire.router, self._wire.pool_name
        # A trigger needs a 0 where nothing waits.
        idle = [RequestLabels(model, model, DEFAULT_FLOW, "0") for model in router.unserved.trusted or [""]]
        sizes, lengths = Counter(dict.fromkeys(idle, 0)), Counter(dict.fromkeys(idle, 0))
        for ticket in flow_control.tickets():
            labels = self._wire.meter.series(ticket.request).labels
            lengths[labels] += 1
            sizes[labels] += ticket.size
        for name, counts in (("size", lengths), ("bytes", sizes)):
            rows = {(*labels, pool): count for labels, count in counts.items()}
            yield _family(f"flow_control_queue_{name}", "What waits.", [*RequestLabels._fields, "inference_pool"], rows)
        stages = router.saturation(now)
        fullness = {(pool, stage): value for stage, value in stages.items()}
        fullness[pool, "effective"] = max(stages.values(), default=1)
        about = "From 1 up, requests wait."
        yield _family("flow_control_pool_saturation", about, ["inference_pool", "stage"], fullness)


def _family(name: str, about: str, labels: Sequence[str], rows: Mapping[Any, float]) -> Metric:
    family = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
        PREFIX + name, about, labels=labels
    )
    for key, value in rows.items():
        family.add_metric(key, value)
    return family
