"""Gather telemetry from files, URLs, the cluster's exporters and Prometheus. This is where I/O meets its tables."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.connect.files import display_name, read_text
from gpuledger.connect.prometheus import Prometheus
from gpuledger.connect.scraping import fetch_all, page_at, page_of_pod
from gpuledger.connect.transport import without_password
from gpuledger.errors import GpuledgerError, InputError
from gpuledger.telemetry.join import Telemetry
from gpuledger.telemetry.metrics import UTILIZATION, exporter_port, metric_called
from gpuledger.telemetry.readings import FRESH_SECONDS, Gauge, gauges_from
from gpuledger.telemetry.scanner import Sample, scan

if TYPE_CHECKING:
    from gpuledger.connect.client import Client

_HISTORY_STEPS = 6
_SCHEMES = ("http://", "https://")


class Exporter(NamedTuple):
    pod: Ref
    port: int
    node: str


def exporters_in(snapshot: Snapshot) -> list[Exporter]:
    pods = snapshot.pods.values()
    return [Exporter(pod.ref, port, pod.spec.node_name) for pod in pods if (port := exporter_port(pod))]


class Sources(NamedTuple):
    pages: Sequence[str]
    prometheus: Prometheus | None
    # Set where exporters are to be found in the cluster.
    client: "Client | None"
    idle_below: float
    window_seconds: float

    def read_for(self, snapshot: Snapshot, clock: Callable[[], float]) -> Telemetry:
        return self.read(exporters_in(snapshot) if self.client else [], clock)

    def read_files(self, clock: Callable[[], float]) -> Telemetry:
        """The part that waits for no network."""
        files = [each for each in self.pages if not each.startswith(_SCHEMES)]
        return self._replace(pages=files, prometheus=None, client=None).read([], clock)

    def read(self, exporters: Sequence[Exporter], clock: Callable[[], float]) -> Telemetry:
        warnings: list[str] = []
        urls = [each for each in self.pages if each.startswith(_SCHEMES)]
        pages = [("", _file_samples(each, warnings)) for each in self.pages if each not in urls]
        getters = {without_password(url): partial(page_at, url) for url in urls}
        nodes = {f"exporter {each.pod}": each.node for each in exporters}
        if client := self.client:
            getters |= {f"exporter {e.pod}": partial(page_of_pod, client, e.pod, e.port) for e in exporters}
            warnings += [] if exporters else ["no GPU exporter was found in the cluster"]
        for name, page in fetch_all(getters):
            try:
                if isinstance(page, GpuledgerError):
                    raise page
                pages.append((nodes.get(name, ""), _samples(name, page.decode(errors="replace"), warnings)))
            except (GpuledgerError, ValueError) as error:
                warnings.append(f"{name} gave no readings: {error}")

        now, steps = clock(), []
        if self.prometheus:
            self.prometheus.warnings.clear()
            pages.append(("", samples := current_samples(self.prometheus, now)))
            steps = self._history(self.prometheus, {each.name for each in samples}, now) if samples else []
            warnings += [
                *self.prometheus.warnings,
                *([] if samples else [f"{self.prometheus.name} has no GPU metrics"]),
            ]
        gauges = gauges_from(pages, now)
        if not gauges and any(samples for _, samples in pages):
            warnings.append(f"no sample names a GPU and is from within {FRESH_SECONDS // 60} minutes of now; see --now")
        return Telemetry(gauges, warnings, self.idle_below, steps, self.window_seconds, now)

    def _history(self, prometheus: Prometheus, names: set[str], now: float) -> list[list[Gauge]]:
        """The window in steps, so that a hole in the data shows. A step is long enough to hold a scrape."""
        count = max(1, min(_HISTORY_STEPS, int(self.window_seconds // 120)))
        step = math.ceil(self.window_seconds / count)
        start, steps = now - (count - 1) * step, [list[Sample]() for _ in range(count)]
        for name in sorted(name for name in names if (metric := metric_called(name)) and metric.measure == UTILIZATION):
            for labels, points in prometheus.query_range(f"max_over_time({name}[{step}s])", start, step, count):
                for at, value in points:
                    steps[min(count - 1, max(0, round((at - start) / step)))].append(Sample(name, labels, value))
        return [gauges_from([("", samples)], now) for samples in steps]


def _file_samples(path: str, warnings: list[str]) -> list[Sample]:
    try:
        return _samples(display_name(path), read_text(path), warnings)
    except ValueError as error:
        raise InputError(f"{display_name(path)}: {error}") from error


def _samples(name: str, text: str, warnings: list[str]) -> list[Sample]:
    if text.lstrip()[:1] in ("", "{", "<", "["):
        raise ValueError("it is not a page of Prometheus text")
    samples = list(scan(text, metric_called))
    warnings += [] if samples else [f"{name} has no GPU metric that gpuledger knows"]
    return samples


def current_samples(
    prometheus: Prometheus, now: float, is_wanted: Callable[[str], object] = metric_called
) -> list[Sample]:
    """An instant query leaves out series that have ended, but does not say how old its values are."""
    samples = []
    for name in filter(is_wanted, prometheus.names(now - FRESH_SECONDS, now)):
        series = prometheus.query(name, now)
        stamps = prometheus.query(f"timestamp({name})", now) if series else []
        times = {_without_name(labels): points[0][1] for labels, points in stamps}
        for labels, points in series:
            if (at := times.get(key := _without_name(labels))) is not None:
                samples.append(Sample(name, dict(key), points[0][1], at))
    return samples


def _without_name(labels: dict[str, str]) -> frozenset[tuple[str, str]]:
    return frozenset(item for item in labels.items() if item[0] != "__name__")
