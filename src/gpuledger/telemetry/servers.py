"""What model servers report of their load, and routers of the requests that they hold or turn away."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from gpuledger.cluster.meta import EMPTY, Ref
from gpuledger.telemetry.engines import ENGINES, MODEL_LABEL, Engine
from gpuledger.telemetry.scanner import Sample
from gpuledger.telemetry.series import NO_ENDPOINT, NO_ENDPOINT_LABELS

# One server's values, by measure.
Figures: TypeAlias = Mapping[str, float]

# The measures whose highest recent value counts, and the counters whose recent increase does.
PEAKS = ("kv_usage", "waiting")
TOKENS = ("prompt_sum", "output_sum")
TOTALS = (*TOKENS, "prompt_count", "output_count", "prefix_hits", "prefix_queries")
# The time between two tokens of an answer.
GAPS = ("gap_sum", "gap_count")
RATES = (*TOKENS, *GAPS)
COUNTERS = (*TOTALS, *GAPS)
# Together, the requests that came to llm-d's router or to ours. Of the errors, only those count that had no room.
SENT, FAILED = "llm_d_epp_request_total", "llm_d_epp_request_error_total"
_NO_ROOM = ("ResourceExhausted", "ServiceUnavailable")
QUEUES = {
    f"{prefix}_flow_control_queue_{unit}": unit
    for prefix in ("inference_extension", "llm_d_epp")
    for unit in ("size", "bytes")
}
# The time of a server's newest sample, where its page gives times; and its count of engines.
SCRAPED_AT, _ENGINES = "scraped_at", "engines"
# They tell apart two scrapes of one series.
_SCRAPE_LABELS = ("job", "service", "endpoint", "container", "prometheus", "prometheus_replica", "replica", "__name__")


class Meaning(NamedTuple):
    measure: str
    # Of two spellings on one page, the lower rank counts.
    rank: int
    engine: Engine


def _meanings() -> dict[str, Meaning]:
    found: dict[str, Meaning] = {}
    for engine in ENGINES.values():
        plain = (*PEAKS, "running", "cache_info", "kv_tokens", "block_size", "block_count", "requests", *TOTALS[4:])
        names = {measure: getattr(engine, measure) for measure in plain}
        for part in ("sum", "count"):
            names[f"prompt_{part}"] = [f"{name}_{part}" for name in engine.prompt_tokens]
            names[f"output_{part}"] = [f"{name}_{part}" for name in engine.output_tokens]
            names[f"gap_{part}"] = [f"{name}_{part}" for name in engine.token_gaps]
        found |= {name: Meaning(key, rank, engine) for key, each in names.items() for rank, name in enumerate(each)}
    return found


MEANINGS = _meanings()
WANTED = frozenset((*MEANINGS, *QUEUES, NO_ENDPOINT, SENT, FAILED))


class Server(NamedTuple):
    """None is a figure that was not reported."""

    kv_usage: float | None = None
    waiting: float | None = None
    running: float | None = None
    kv_tokens: float | None = None
    # Means for one request.
    prompt_tokens: float | None = None
    output_tokens: float | None = None
    hit_rate: float | None = None
    # Finished since it started.
    requests: float | None = None
    # Over the window of the peaks: the shortest queue, and the tokens of the requests that ended.
    least_waiting: float | None = None
    tokens_per_second: float | None = None
    # And the mean time between two tokens of an answer.
    token_seconds: float | None = None
    # `waiting` is the window's peak.
    waiting_now: float | None = None
    # Of a data-parallel server. Each has a cache and a batch of its own.
    engines: float = 1


class Recent(NamedTuple):
    """One server's figures over windows of time. A single page has none."""

    peak: Figures = EMPTY
    trough: Figures = EMPTY
    rate: Figures = EMPTY
    # Over the longer window.
    increase: Figures = EMPTY


class Backlog(NamedTuple):
    """At the routers, for one model."""

    size: float = 0
    bytes: float = 0
    # Above 0 if a request has lately found no endpoint.
    refused: float = 0
    # The requests that come in a second, whatever becomes of them, between the last two scrapes.
    # None where no router tells, as just after a restart.
    offered: float | None = None

    def merged(self, other: "Backlog", combine: Callable[[Iterable[float]], float]) -> "Backlog":
        rates = [each for each in (self.offered, other.offered) if each is not None]
        size, size_bytes, refused = map(combine, zip(self[:3], other[:3], strict=True))
        return Backlog(size, size_bytes, refused, combine(rates) if rates else None)


class Readings(NamedTuple):
    # By pod or, with no namespace, by IP address.
    servers: Mapping[Ref, Server] = EMPTY  # type: ignore[assignment]
    # By namespace, which is empty where the series names none, and model.
    backlogs: Mapping[Ref, Backlog] = EMPTY  # type: ignore[assignment]
    # Whether no source failed that could have shown a model's load to be higher.
    complete: bool = True
    warnings: tuple[str, ...] = ()
    at: float = 0


def is_usable(sample: Sample, now: float, max_age_seconds: float) -> bool:
    return 0 <= sample.value < 2**63 and (sample.at is None or abs(now - sample.at) <= max_age_seconds)


def figures_of(samples: Iterable[Sample], origin: Ref | None = None) -> dict[Ref, Figures]:
    """`origin` is the server whose own page this is. Over a server's engines, counters add up and gauges do not."""
    found: dict[Ref, dict[str, tuple[int, float]]] = defaultdict(dict)
    engines: dict[Ref, set[str | None]] = defaultdict(set)
    for name, labels, value, at in samples:
        if (meaning := MEANINGS.get(name)) is None or (server := origin or _server(labels)) is None:
            continue
        (measure, rank, engine), known = meaning, found[server]
        if at is not None:
            known[SCRAPED_AT] = max((0, at), known.get(SCRAPED_AT, (0, at)))
        if measure == "running":
            engines[server].add(labels.get("engine") or labels.get("dp_rank"))
            known[_ENGINES] = 0, len(engines[server])
        if measure == "cache_info":
            value = _whole(labels.get(engine.block_size_label)) * _whole(labels.get(engine.block_count_label))
        best, earlier = known.get(measure, (rank + 1, 0.0))
        if rank == best:
            value = value + earlier if measure in COUNTERS or measure == "requests" else max(value, earlier)
        if rank <= best:
            known[measure] = rank, value
    return {server: {measure: value for measure, (_, value) in each.items()} for server, each in found.items()}


def server_from(latest: Figures, recent: Recent) -> Server:
    """Means are over the recent requests or, where there were none, over all."""
    peak, trough, rate, increase = recent

    def mean(part: str, whole: str) -> float | None:
        return next((each[part] / each[whole] for each in (increase, latest) if part in each and each.get(whole)), None)

    usage, waiting = (max(latest[key], peak.get(key, 0)) if key in latest else None for key in PEAKS)
    blocks = latest.get("block_size", 0) * latest.get("block_count", 0)
    hits = mean("prefix_hits", "prefix_queries")
    return Server(
        usage and min(1, usage),
        waiting,
        latest.get("running"),
        latest.get("kv_tokens") or latest.get("cache_info") or blocks or None,
        mean("prompt_sum", "prompt_count"),
        mean("output_sum", "output_count"),
        hits and min(1, hits),
        latest.get("requests"),
        trough.get("waiting"),
        sum(rate[name] for name in TOKENS) if all(name in rate for name in TOKENS) else None,
        rate["gap_sum"] / rate["gap_count"] if rate.get("gap_sum") and rate.get("gap_count") else None,
        latest.get("waiting"),
        latest.get(_ENGINES, 1),
    )


def backlogs_of(pages: Iterable[Iterable[Sample]], refusals: Iterable[Sample]) -> dict[Ref, Backlog]:
    """On `pages`, a router's counts of requests are rates. `refusals` are its counters that have lately risen."""
    distinct: dict[tuple[Ref, str, int, frozenset[tuple[str, str]]], float] = {}
    for number, samples in enumerate(pages):
        for name, labels, value, _ in samples:
            is_offered = name == SENT or (name == FAILED and labels.get("error_code") in _NO_ROOM)
            if unit := "offered" if is_offered else QUEUES.get(name):
                model = Ref(_namespace(labels), labels.get("target_model_name") or labels.get(MODEL_LABEL, ""))
                key = model, unit, number, frozenset(each for each in labels.items() if each[0] not in _SCRAPE_LABELS)
                distinct[key] = max(value, distinct.get(key, 0))
    sums: dict[Ref, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for (model, unit, _, _), value in distinct.items():
        sums[model][unit] += value
    for name, labels, value, _ in refusals:
        if name == NO_ENDPOINT:
            sums[Ref(labels.get(NO_ENDPOINT_LABELS[0], ""), labels.get(MODEL_LABEL, ""))]["refused"] += value
    return {model: Backlog(**each) for model, each in sums.items()}


def _server(labels: Mapping[str, str]) -> Ref | None:
    pod = labels.get("exported_pod") or labels.get("pod") or labels.get("pod_name") or labels.get("kubernetes_pod_name")
    if pod and (namespace := _namespace(labels)):
        return Ref(namespace, pod)
    host = labels.get("instance", "").rpartition(":")[0].strip("[]")
    return Ref("", host) if host else None


def _namespace(labels: Mapping[str, str]) -> str:
    """Prometheus renames a label that the page has too, and the page is the one that knows."""
    return labels.get("exported_namespace") or labels.get("namespace") or labels.get("kubernetes_namespace", "")


def _whole(text: str | None) -> int:
    return int(text) if text and text.isdecimal() and len(text) < 10 else 0
