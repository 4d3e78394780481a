"""Readings from text pages: files, URLs, and the pods' own. The windows that Prometheus would give are kept here."""

import ipaddress
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

from gpuledger.cluster.meta import Ref
from gpuledger.connect.client import Client
from gpuledger.connect.files import display_name, read_text
from gpuledger.connect.prometheus import read_token
from gpuledger.connect.scraping import MAX_POD_PAGE_BYTES, fetch_all, page_at, page_of_pod
from gpuledger.connect.transport import is_valid_url, without_password
from gpuledger.errors import ClusterError, GpuledgerError, InputError
from gpuledger.replicas.queries import Windows
from gpuledger.telemetry.scanner import Sample, scan
from gpuledger.telemetry.series import NO_ENDPOINT
from gpuledger.telemetry.servers import (
    COUNTERS,
    FAILED,
    MEANINGS,
    PEAKS,
    RATES,
    SCRAPED_AT,
    SENT,
    TOTALS,
    WANTED,
    Figures,
    Readings,
    Recent,
    Server,
    backlogs_of,
    figures_of,
    is_usable,
    server_from,
)

T = TypeVar("T")

_SCHEMES = ("http://", "https://")
# While a model is at zero, routers are read every second, which is too short a time for a rate.
_LEAST_RATE_SECONDS = 10
_KEPT_COUNT_SECONDS = 3600


class ScrapeTarget(NamedTuple):
    pod: Ref
    address: str
    port: int
    is_router: bool = False


class Pages:
    def __init__(
        self,
        given: Sequence[str],
        windows: Windows,
        *,
        is_only_look: bool,
        proxy: Client | None = None,
        router_token_file: str | None = None,
    ) -> None:
        """With `is_only_look` there is no earlier value, so any count of refused requests is taken to be recent."""
        self._files = [each for each in given if not each.startswith(_SCHEMES)]
        self._urls = {without_password(each): each for each in given if each.startswith(_SCHEMES)}
        self._windows, self._is_only_look = windows, is_only_look
        self._proxy, self._router_token_file = proxy, router_token_file
        self._history: dict[Ref, deque[tuple[float, Figures]]] = {}
        # By page and series: a counter's value, and when it last rose.
        self._counters: dict[str, dict[Hashable, tuple[float, float | None]]] = {}
        # By page: when it was last read and, by series, the router's last few counts of requests.
        self._counts: dict[str, tuple[float, dict[Hashable, deque[tuple[float, float]]]]] = {}

    def read(self, endpoints: Sequence[ScrapeTarget], clock: Callable[[], float]) -> Readings:
        pods = {f"pod {each.pod}": each for each in endpoints}
        getters = {name: partial(page_at, url) for name, url in self._urls.items()}
        getters |= {name: partial(self._page_of, each) for name, each in pods.items()}
        figures: dict[Ref, Figures] = {}
        pages, risen, warnings, is_complete = [], list[Sample](), [], True
        for name, found in self._scanned(getters):
            pod, now = pods.get(name), clock()
            if isinstance(found, str):
                warnings.append(f"{name} gave no readings: {found}")
                # A model server that is silent holds back only its own model.
                is_complete &= pod is not None and not pod.is_router
                continue
            samples = [each for each in found if is_usable(each, now, self._windows.max_age)]
            origin = {"namespace": pod.pod.namespace} if pod else _origin(name) if name in self._urls else {}
            samples = [each._replace(labels=origin | dict(each.labels)) for each in samples] if origin else samples
            figures |= (own := figures_of(samples, pod.pod if pod and not pod.is_router else None))
            if not pod or pod.is_router:
                pages.append(self._with_rates(name, samples, now))
                risen += self._risen(name, samples, now) if samples or not found else []
            if found and not samples:
                warnings.append(f"{name} has no sample from within {self._windows.max_age:g} s of now")
                is_complete &= pod is not None and not pod.is_router
            elif not found and self._is_only_look:
                warnings.append(f"{name} has no metric of a model server or router that gpuledger knows")
            elif not (pod or own) and any(each.name in MEANINGS for each in samples):
                warnings.append(f"{name} does not say whose figures it has: it needs namespace and pod labels")
        named = {*getters, *map(display_name, self._files)}
        self._counters = {name: each for name, each in self._counters.items() if name in named}
        self._counts = {name: each for name, each in self._counts.items() if name in named}
        now = clock()
        return Readings(self._servers(figures, now), backlogs_of(pages, risen), is_complete, tuple(warnings), now)

    def _scanned(self, getters: Mapping[str, Callable[[], bytes]]) -> Iterator[tuple[str, list[Sample] | str]]:
        """Each page's samples, or why it has none."""
        for path in self._files:
            try:
                yield display_name(path), _samples(read_text(path))
            except ValueError as error:
                if self._is_only_look:
                    raise InputError(f"{display_name(path)}: {error}") from error
                yield display_name(path), str(error)
            except InputError as error:
                if self._is_only_look:
                    raise
                yield display_name(path), str(error)
        for name, page in fetch_all(getters):
            try:
                yield name, str(page) if isinstance(page, GpuledgerError) else _samples(page.decode(errors="replace"))
            except ValueError as error:
                yield name, str(error)

    def _page_of(self, endpoint: ScrapeTarget) -> bytes:
        if self._proxy:
            return page_of_pod(self._proxy, endpoint.pod, endpoint.port)
        try:
            address = ipaddress.ip_address(endpoint.address)
        except ValueError:
            raise ClusterError("it has no IP address") from None
        host = f"[{address}]" if address.version == 6 else address
        token = read_token(self._router_token_file) if endpoint.is_router and self._router_token_file else ""
        return page_at(f"http://{host}:{endpoint.port}/metrics", token=token, max_bytes=MAX_POD_PAGE_BYTES)

    def _with_rates(self, page: str, samples: list[Sample], now: float) -> list[Sample]:
        """A router's counts of requests become rates, from its second reading on."""
        counts = {(s.name, frozenset(s.labels.items())): s for s in samples if s.name in (SENT, FAILED)}
        then, known = self._counts.get(page, (None, {}))
        # A federated page leaves a series out while its scrapes fail.
        known = {key: each for key, each in known.items() if abs(now - each[-1][0]) <= _KEPT_COUNT_SECONDS}
        self._counts[page] = now, known
        found = [each for each in samples if each.name not in (SENT, FAILED)]
        for key, sample in counts.items():
            # Only on a router's own page, which has no times, is a new series known to have begun at 0.
            history = known.setdefault(key, deque([(then, 0.0)] if then is not None and sample.at is None else []))
            _append(history, at := now if sample.at is None else sample.at, sample.value)
            while len(history) > 1 and at - history[1][0] >= _LEAST_RATE_SECONDS:
                history.popleft()
            since, old = history[0]
            if 0 < at - since <= self._windows.peak:
                # A count that has fallen is a new process's.
                found.append(sample._replace(value=(sample.value - (old if old <= sample.value else 0)) / (at - since)))
        return found

    def _risen(self, page: str, samples: list[Sample], now: float) -> list[Sample]:
        earlier, risen = self._counters.get(page, {} if self._is_only_look else None), []
        counters = self._counters[page] = {}
        for sample in (each for each in samples if each.name == NO_ENDPOINT):
            key = frozenset(sample.labels.items())
            value, rose_at = (sample.value, None) if earlier is None else earlier.get(key, (0, None))
            rose_at = rose_at if sample.value == value else now
            counters[key] = sample.value, rose_at
            risen += [sample] if rose_at is not None and now - rose_at <= self._windows.peak else []
        return risen

    def _servers(self, figures: Mapping[Ref, Figures], now: float) -> dict[Ref, Server]:
        windows, servers = self._windows, {}
        oldest = now - max(windows.peak, windows.rate)
        self._history = {ref: each for ref, each in self._history.items() if each[-1][0] >= oldest}
        for ref, latest in figures.items():
            history = self._history.setdefault(ref, deque())
            if history and any(latest.get(name, 0) < history[-1][1].get(name, 0) for name in COUNTERS):
                history.clear()  # It has been restarted.
            _append(history, latest.get(SCRAPED_AT, now), latest)
            while len(history) > 1 and history[0][0] < oldest:
                history.popleft()
            servers[ref] = server_from(latest, _recent(history, windows))
        return servers


def _append(history: deque[tuple[float, T]], at: float, value: T) -> None:
    """A federated page repeats a sample until the next scrape. Nothing from before a clock was set back compares."""
    if history and history[-1][0] > at:
        history.clear()
    elif history and history[-1][0] == at:
        history.pop()
    history.append((at, value))


def _recent(history: deque[tuple[float, Figures]], windows: Windows) -> Recent:
    now, latest = history[-1]
    short = [(at, each) for at, each in history if at >= now - windows.peak]
    span, first = now - short[0][0], next(each for at, each in history if at >= now - windows.rate)
    return Recent(
        {name: max(each.get(name, 0) for _, each in short) for name in PEAKS},
        {"waiting": min(each.get("waiting", 0) for _, each in short)} if span >= windows.peak / 2 else {},
        {
            name: (latest[name] - short[0][1][name]) / span
            for name in RATES
            if span and name in latest.keys() & short[0][1]
        },
        {name: latest[name] - first.get(name, 0) for name in TOTALS if name in latest},
    )


def _samples(text: str) -> list[Sample]:
    if text.lstrip()[:1] in ("{", "<", "["):
        raise ValueError("it is not a page of Prometheus text")
    return list(scan(text, WANTED.__contains__))


def _origin(url: str) -> dict[str, str]:
    """A server's own page has no pod label, and is known by its address."""
    return {"instance": f"{urlsplit(url).hostname}:"} if is_valid_url(url) else {}
