"""The router's `/metrics` page. Labels that a client chooses are bounded in `state.Unserved` and `RequestMeter`."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from prometheus_client import Histogram, ProcessCollector, generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuledger.cluster.meta import Ref
from gpuledger.router.decide import candidate_of, trouble_of
from gpuledger.router.endpoints import NO_GPU_LOAD, NO_LOAD, Endpoint
from gpuledger.router.gpu_load import FAILED_GPU
from gpuledger.router.polling import Poller
from gpuledger.router.pool_metrics import PoolCollector
from gpuledger.router.protocol import Messages
from gpuledger.router.request_metrics import PREFIX
from gpuledger.router.watch import Watch
from gpuledger.telemetry import series

_PREFIX = "gpuledger_router_"
_SCHEDULING = f"{PREFIX}scheduler_e2e_duration_seconds"
_PICK_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 1)
_POOL_LABELS = series.NO_ENDPOINT_LABELS[:2]

_Rows = Mapping[tuple[str, ...], float | None]


class RouterMetrics(Collector):
    def __init__(
        self,
        pool: Ref,
        wire: Messages,
        poller: Poller,
        watch: Watch,
        batches: Sequence[Counter[str]],
        renders: Mapping[bool, int],
    ) -> None:
        """`batches` are each subscriber's counts of KV-cache events, and `renders` the calls for tokens."""
        self._pool, self._router, self._poller, self._watch = pool, wire.router, poller, watch
        self._batches, self._renders, self._meter = batches, renders, wire.meter
        self._registry = wire.meter.registry
        self._registry.register(PoolCollector(wire))
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        about = "From a whole request to its destination: parsing, hashing, filters and scorers."
        picks = Histogram(f"{_PREFIX}pick_seconds", about, _POOL_LABELS, registry=self._registry, buckets=_PICK_BUCKETS)
        self._picks = picks.labels(*pool)
        self.observe_pick = self._picks.observe

    def page(self) -> bytes:
        self._meter.forget_unused()
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        router, family, now = self._router, self._family, time.time()
        outcomes: _Rows = {("routed",): router.routed, **{(r.name.lower(),): n for r, n in router.refusals.items()}}
        yield family("requests_total", "Requests, by what became of them.", ["outcome"], outcomes)
        unserved: _Rows = {(model,): count for model, count in router.unserved.counts.items()}
        yield family(series.NO_ENDPOINT, "Requests that found no endpoint.", series.NO_ENDPOINT_LABELS[2:], unserved)
        yield family("in_flight_requests", "Routed, and not yet ended.", [], {(): router.in_flight})
        yield family("has_pool", "1 while the router knows its pool.", [], {(): router.has_pool})
        yield family(
            "stale", "1 while its view of the cluster is out of date.", [], {(): bool(self._watch.worker.stale)}
        )
        scrapes: _Rows = {(kind, "ok" if ok else "error"): n for (kind, ok), n in self._poller.scrapes.items()}
        yield family("scrapes_total", "Pages asked for.", ["source", "outcome"], scrapes)
        # The same figures as `pick_seconds`, under llm-d's name.
        for picks in self._picks.collect():
            (renamed := Metric(_SCHEDULING, picks.documentation, picks.type)).samples = [
                each._replace(name=each.name.replace(picks.name, _SCHEDULING)) for each in picks.samples
            ]
            yield renamed
        renders: _Rows = {("ok" if ok else "error",): n for ok, n in self._renders.items()}
        yield family("renders_total", "Calls for a request's tokens.", ["outcome"], renders)
        batches: _Rows = {(key,): sum(each[key] for each in self._batches) for one in self._batches for key in one}
        yield family("kv_event_batches_total", "Of KV-cache events, by what became of them.", ["outcome"], batches)

        states = [_state(each, now, scraped=router.config.load_reader is not None) for each in router.endpoints]
        by_state: _Rows = {(state,): states.count(state) for state in ("ready", "stale", "failed_gpu", "unready")}
        yield family("endpoints", "Endpoints, by state. A stale one has no fresh reading.", ["state"], by_state)

        def of_each(name: str, about: str, value: Callable[[Endpoint], float | None]) -> Metric:
            rows: _Rows = {(each.member.pod.name, str(each.member.port)): value(each) for each in router.endpoints}
            return family(f"endpoint_{name}", about, ["target_pod", "target_port"], rows)

        yield of_each("picks_total", "Times that it was the first choice.", lambda e: e.picks)
        yield of_each("in_flight_requests", "Its requests from this router.", lambda e: e.in_flight)
        yield of_each(
            "gpu_utilization", "Of its busiest GPU, while fresh.", lambda e: candidate_of(e, now).gpu_utilization
        )
        yield of_each(
            "load_age_seconds",
            "The age of its model server's last reading.",
            lambda e: None if e.load is NO_LOAD else now - e.load.read_at,
        )
        yield of_each(
            "gpu_age_seconds",
            "The age of its GPUs' last reading.",
            lambda e: None if e.gpu is NO_GPU_LOAD else now - e.gpu.read_at,
        )

    def _family(self, name: str, about: str, labels: Iterable[str], rows: _Rows) -> Metric:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(_PREFIX + name.removeprefix(_PREFIX), about, labels=[*_POOL_LABELS, *labels])
        for key, value in rows.items():
            if value is not None:
                family.add_metric([*self._pool, *key], value)
        return family


def _state(endpoint: Endpoint, now: float, *, scraped: bool) -> str:
    if trouble := trouble_of(endpoint, now):
        return "failed_gpu" if trouble == FAILED_GPU else "unready"
    return "stale" if scraped and now > endpoint.load.good_until else "ready"
