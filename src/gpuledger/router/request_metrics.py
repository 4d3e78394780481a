"""llm-d's metrics of requests, under its names and labels. Clients choose some labels, so their series are bounded."""

import time
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from gpuledger.router.decide import Denial, Routing
from gpuledger.router.plugin_types import TYPES
from gpuledger.router.plugins import NO_MATCH, InferenceRequest, RoutingCycle
from gpuledger.router.responses import ResponseBody
from gpuledger.telemetry.series import OTHER_MODELS

PREFIX = "llm_d_epp_"
# Each takes about 150 lines of the page.
MAX_LABEL_SETS = 200
_MAX_LABEL_CHARACTERS = 256
_UNUSED_SECONDS = 3600
_SECONDS = (0.005, 0.025, 0.05, 0.1, 0.2, 0.4, 0.6, 1, 1.5, 2, 3, 5, 8, 15, 30, 60, 120, 300, 600, 1800)
_TOKEN_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 2)
_PLUGIN_SECONDS = (1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.01, 0.1)
_TYPE_NAMES = {kind: name for name, kind in reversed(TYPES.items())}
_BYTES = tuple(4**power for power in range(3, 14))
_TOKENS = tuple(2**power for power in range(3, 21))
_ERROR_CODES = {
    400: "BadRequest",
    412: "PreconditionFailed",
    413: "BadRequest",
    429: "ResourceExhausted",
    503: "ServiceUnavailable",
}
_WAIT_OUTCOMES = {
    Denial.FULL: "RejectedCapacity",
    Denial.EXPIRED: "EvictedTTL",
    Denial.NO_ENDPOINT: "EvictedNoEndpoints",
    Denial.SHUTTING_DOWN: "EvictedOther",
}


class RequestLabels(NamedTuple):
    model_name: str
    target_model_name: str
    fairness_id: str
    priority: str


class RequestMeter:
    def __init__(self, pool_name: str, is_trusted: Callable[[str], bool]) -> None:
        """`is_trusted` says whether a model's name comes from the operator or a server. Those always have a series."""
        self.pool_name, self._is_trusted = pool_name, is_trusted
        self.registry = registry = CollectorRegistry()
        self._series: dict[RequestLabels, RequestSeries] = {}
        labels = RequestLabels._fields

        def counter(name: str, about: str, *names: str) -> Counter:
            return Counter(PREFIX + name, about, names, registry=registry)

        def histogram(name: str, about: str, buckets: tuple[float, ...], *more: str) -> Histogram:
            return Histogram(PREFIX + name, about, (*labels, *more), registry=registry, buckets=buckets)

        self.total = counter("request_total", "Requests that were sent to a model server.", *labels)
        self.errors = counter("request_error_total", "Requests that were refused or failed.", *labels, "error_code")
        self.running = Gauge(f"{PREFIX}request_running", "Sent, and not yet ended.", labels, registry=registry)
        self.duration = histogram("request_duration_seconds", "From a request's start to its end.", _SECONDS)
        self.size = histogram("request_size_bytes", "Of a request's body.", _BYTES)
        self.response_size = histogram("response_size_bytes", "Of a response's body.", _BYTES)
        self.tokens = [
            histogram(f"request_{kind}_tokens", "As the response counts them.", _TOKENS)
            for kind in ("input", "output", "cached")
        ]
        self.first_token = histogram("request_ttft_seconds", "To a response's first chunk.", _SECONDS, "streaming")
        self.per_token = histogram("request_ntpot_seconds", "The whole time, for each token.", _TOKEN_SECONDS)
        self.per_later_token = histogram("request_streaming_tpot_seconds", "For each later token.", _TOKEN_SECONDS)
        about = "The wait in flow control."
        self.waits = histogram(
            "flow_control_request_queue_duration_seconds", about, _SECONDS, "outcome", "inference_pool"
        )
        about = "Requests that left flow control."
        self.waited = counter("flow_control_requests_total", about, "outcome", "priority", "inference_pool")
        self._stages = counter("disagg_decision_total", "Requests, by their stages.", "model_name", "decision_type")
        about = "Requests that an InferenceModelRewrite matched."
        self._rewrites = counter(
            "model_rewrite_decisions_total", about, "model_rewrite_name", "model_name", "target_model"
        )
        self._plugins = Histogram(
            f"{PREFIX}plugin_duration_seconds",
            "In a sample of the requests.",
            ("extension_point", "plugin_type", "plugin_name"),
            registry=registry,
            buckets=_PLUGIN_SECONDS,
        )
        self._hits = Histogram(
            f"{PREFIX}prefix_indexer_hit_ratio",
            "What the pick had of the prompt, in a sample of the requests.",
            ("plugin_name",),
            registry=registry,
            buckets=[tenths / 10 for tenths in range(11)],
        )

    def series(self, request: InferenceRequest) -> "RequestSeries":
        labels = RequestLabels(request.asked_model or request.model, request.model, request.flow, str(request.priority))
        if (found := self._series.get(labels)) is None:
            if len(self._series) >= MAX_LABEL_SETS or not all(map(_is_plain, labels)):
                asked, target = map(self._known, labels[:2])
                labels = RequestLabels(asked, target, OTHER_MODELS, labels.priority)
            found = self._series.get(labels) or self._series.setdefault(labels, RequestSeries(self, labels))
        found.used_at = time.monotonic()
        return found

    def note_plugins(self, cycle: RoutingCycle) -> None:
        """For a request that was timed."""
        plugins, readers = cycle.context.plugins, (cycle.prefill, cycle.destinations[0])
        for step, name, seconds in cycle.timings or ():
            self._plugins.labels(step, _TYPE_NAMES[type(plugins[name])], name).observe(seconds)
        for name in filter(None, cycle.context.indexes) if cycle.request.prompt else ():
            share = max(cycle.matches(name).get(each, NO_MATCH).share for each in readers if each)
            self._hits.labels(name).observe(share)

    def note_rewrite(self, source: str, asked_model: str, target: str) -> None:
        self._rewrites.labels(source, self._known(asked_model), target).inc()

    def note_stages(self, model: str, stages: str) -> None:
        self._stages.labels(self._known(model), stages).inc()

    def forget_unused(self) -> None:
        oldest = time.monotonic() - _UNUSED_SECONDS
        for labels in [key for key, each in self._series.items() if each.used_at < oldest and not each.running]:
            self._series.pop(labels).remove()

    def _known(self, model: str) -> str:
        return model if self._is_trusted(model) else OTHER_MODELS


class RequestSeries:
    """The series that have one set of labels. Each begins with its first value."""

    def __init__(self, meter: RequestMeter, labels: RequestLabels) -> None:
        self._meter, self.labels = meter, labels
        self._children: dict[tuple[Any, tuple[str, ...]], Any] = {}
        self.used_at, self.running = 0.0, 0

    def begin(self, routing: Routing, *, is_staged: bool) -> None:
        self._usual[0].inc()
        self.running += 1
        if (cycle := routing.cycle) and cycle.timings is not None:
            self._meter.note_plugins(cycle)
        if cycle and is_staged:
            stages = [*(["encode"] if cycle.encoders else []), *(["prefill"] if cycle.prefill else [])]
            name = "-".join((*stages, "decode")) if stages else "decode-only"
            self._meter.note_stages(self.labels.model_name, name)

    def finish(self, seconds: float, first_chunk: float, response: ResponseBody | None, is_streamed: bool) -> None:
        """`first_chunk` is in seconds from the request's start."""
        (_, duration), meter, labels = self._usual, self._meter, self.labels
        duration.observe(seconds)
        self.running -= 1
        if response is None:
            return
        usage = response.usage
        self._child(meter.response_size, *labels).observe(response.size)
        self._child(meter.first_token, *labels, str(is_streamed).lower()).observe(first_chunk)
        for metric, count in zip(meter.tokens, usage, strict=True):
            if count is not None:
                self._child(metric, *labels).observe(count)
        if usage.output:
            self._child(meter.per_token, *labels).observe(seconds / usage.output)
        if is_streamed and usage.output and usage.output > 1:
            self._child(meter.per_later_token, *labels).observe((seconds - first_chunk) / (usage.output - 1))

    def note_size(self, size: int) -> None:
        self._child(self._meter.size, *self.labels).observe(size)

    def note_error(self, code: str) -> None:
        self._child(self._meter.errors, *self.labels, code).inc()

    def note_refusal(self, refusal: Denial) -> None:
        self.note_error(_ERROR_CODES.get(refusal.value[0], "Internal"))

    def note_wait(self, seconds: float, routing: Routing | None) -> None:
        """With no routing, the client has left."""
        meter, outcome = self._meter, "Dispatched" if routing else "EvictedContextCancelled"
        outcome = _WAIT_OUTCOMES.get(routing.refusal, outcome) if routing and routing.refusal else outcome
        self._child(meter.waits, *self.labels, outcome, meter.pool_name).observe(seconds)
        meter.waited.labels(outcome, self.labels.priority, meter.pool_name).inc()

    def remove(self) -> None:
        for metric, values in self._children:
            metric.remove(*values)

    @cached_property
    def _usual(self) -> tuple[Counter, Histogram]:
        self._child(self._meter.running, *self.labels).set_function(lambda: self.running)
        return self._child(self._meter.total, *self.labels), self._child(self._meter.duration, *self.labels)

    def _child(self, metric: Any, *values: str) -> Any:
        if (child := self._children.get((metric, values))) is None:
            child = self._children[metric, values] = metric.labels(*values)
        return child


def _is_plain(label: str) -> bool:
    return len(label) <= _MAX_LABEL_CHARACTERS and label.isprintable()
