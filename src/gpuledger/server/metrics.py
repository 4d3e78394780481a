"""The `/metrics` page."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuledger.cluster.meta import Object
from gpuledger.cluster.nodes import Namespace
from gpuledger.cluster.owners import top_owner
from gpuledger.ledger.books import Books
from gpuledger.ledger.entries import Counts, add_up
from gpuledger.ledger.findings import SEVERITY_OF
from gpuledger.server.team_metrics import team_figures
from gpuledger.simulation.profiles import DEFAULT_PROFILES, SchedulerProfile
from gpuledger.telemetry import series
from gpuledger.telemetry.join import Telemetry
from gpuledger.telemetry.series import OTHER
from gpuledger.views.check import relevant_findings
from gpuledger.views.holdings import held_cards
from gpuledger.views.measured import measure

# Past these, the smallest are summed under OTHER, so totals stay right and Prometheus stays safe.
MAX_WORKLOAD_SERIES = 2000
MAX_NAMESPACE_SERIES = 1000
_Key = tuple[str, ...]


def metrics_page(by_cluster: Mapping[str, Iterable[Metric]]) -> bytes:
    """Where there are several clusters, every series gets the label `cluster`."""
    joined: dict[str, Metric] = {}
    for name, found in by_cluster.items():
        extra = {"cluster": name} if len(by_cluster) > 1 else {}
        for each in found:
            family = joined.setdefault(each.name, Metric(each.name, each.documentation, each.type))
            family.samples += [sample._replace(labels=sample.labels | extra) for sample in each.samples]

    class Families(Collector):
        def collect(self) -> Iterable[Metric]:
            return joined.values()

    registry = CollectorRegistry()
    registry.register(Families())
    return generate_latest(registry)


def state_families(*, complete: bool, stale: bool) -> Iterator[Metric]:
    yield _gauge(series.COMPLETE, "1 if nothing that the count needs is missing.", (), [((), complete)])
    yield _gauge(series.STALE, "1 while the API server is not being followed.", (), [((), stale)])


def families(
    books: Books,
    telemetry: Telemetry | None = None,
    profiles: Sequence[SchedulerProfile] = DEFAULT_PROFILES,
    *,
    stale: bool = False,
) -> Iterator[Metric]:
    measurements = measure(books, telemetry)
    models: dict[_Key, list[Counts]] = defaultdict(list)
    held, measured, idle, pending, queued = (defaultdict[_Key, float](float) for _ in range(5))
    for account in books.accounts.values():
        for line in account.lines:
            models[line.vendor, line.model].append(line.counts)
    cards = list(held_cards(books, telemetry, measurements))
    for holder, model, share, seen, unused in cards:
        key = (*_workload(books, holder), model)
        held[key] += float(share)
        if seen:
            measured[key] += float(seen)
            idle[key] += float(unused)
    for waiting in books.waiting:
        pending[(*_workload(books, waiting.pod), "")] += float(waiting.gpus)
    for each in books.queued:
        queued[(*_workload(books, each.shape.source), "")] += float(each.gpus)
    totals = {key: add_up(counts) for key, counts in models.items()}
    by_state = {(*key, state): float(getattr(each, state)) for key, each in totals.items() for state in series.STATES}
    yield _gauge(series.GPUS, "Physical cards, by state.", series.GPU_LABELS, by_state.items())
    names = _bounded(held)
    for name, about, values in (
        (series.ALLOCATED, "Cards that each workload holds.", held),
        (series.MEASURED, "Held cards that have a fresh utilization.", measured),
        (series.IDLE, "Measured cards that are idle.", idle),
    ):
        yield _gauge(name, about, series.HOLDER_LABELS, ((names[key], value) for key, value in values.items()))
    for name, about, values in (
        (series.PENDING, "Cards that waiting pods ask for.", pending),
        (series.QUEUED, "Cards that suspended and unadmitted workloads ask for.", queued),
    ):
        names = _bounded(values)
        yield _gauge(name, about, series.HOLDER_LABELS[:-1], ((names[key][:-1], n) for key, n in values.items()))
    by_queue, by_label = team_figures(books, cards, profiles)
    for metrics, labels, figures, whose in (
        (series.BY_QUEUE, series.QUEUE_LABELS, by_queue, "queue"),
        (series.BY_LABEL, series.LABEL_LABELS, by_label, "value of a label"),
    ):
        for at, (name, what) in enumerate(zip(metrics, ("Held", "Measured", "Idle"), strict=True)):
            shown = ((key, each[at]) for key, each in figures.items() if each[min(at, 1)])
            yield _gauge(name, f"{what} cards of each {whose}.", labels, shown)
    codes = Counter(each.code for each in relevant_findings(books, None, None, telemetry, measurements))
    counts = (((code, severity), codes[code]) for code, severity in SEVERITY_OF.items())
    yield _gauge(series.FINDINGS, "Findings of `gpuledger check`.", ("code", "severity"), counts)
    if system := books.snapshot.table(Namespace).get("kube-system"):
        about = "The UID of the namespace kube-system, which identifies the cluster."
        yield _gauge(series.CLUSTER, about, [series.CLUSTER_LABEL], [((system.metadata.uid,), 1)])
    yield from state_families(complete=books.complete, stale=stale)


def _workload(books: Books, holder: Object) -> _Key:
    top = top_owner(books.snapshot, holder)
    return top.ref.namespace, top.kind, top.ref.name


def _bounded(values: Mapping[_Key, float]) -> dict[_Key, _Key]:
    """The labels under which each workload is exported."""
    largest_first = sorted(values, key=lambda key: (-values[key], key))
    names = {key: key for key in largest_first[:MAX_WORKLOAD_SERIES]}
    folded: set[_Key] = set()
    for key in largest_first[MAX_WORKLOAD_SERIES:]:
        name = (key[0], OTHER, OTHER, key[-1])
        names[key] = name if name in folded or len(folded) < MAX_NAMESPACE_SERIES else (OTHER, *name[1:])
        folded.add(names[key])
    return names


def _gauge(name: str, about: str, labels: Sequence[str], values: Iterable[tuple[_Key, float]]) -> Metric:
    summed: dict[_Key, float] = defaultdict(float)
    for key, value in values:
        summed[key] += value
    family = GaugeMetricFamily(name, about, labels=labels)
    for key, value in sorted(summed.items()):
        family.add_metric(key, value)
    return family
