"""Keep every endpoint's readings fresh. Each page has a task of its own, so a slow one holds up no other."""

import asyncio
import math
import os
import random
import ssl
import time
from collections import Counter, defaultdict
from functools import partial
from typing import NamedTuple

from gpuledger.errors import InputError
from gpuledger.router.endpoints import NO_LOAD, Endpoint
from gpuledger.router.fetching import Fetcher
from gpuledger.router.pages import GpuSource, Location, MetricsSource, Source, Timing
from gpuledger.router.state import Router
from gpuledger.router.watch import Watch
from gpuledger.runtime.logs import log
from gpuledger.telemetry.scanner import find

_QUIET_SECONDS = 30
# An exporter repeats one page for many seconds. It is joined to the ledger again after this long at the most.
_REJOIN_SECONDS = 1


class _Key(NamedTuple):
    source: MetricsSource | GpuSource
    location: Location


class _Target:
    """One page, and all the endpoints that it tells about."""

    def __init__(self, key: _Key, tls: ssl.SSLContext | None) -> None:
        self.source, self.location, self.fetcher = key.source, key.location, Fetcher(key.location, tls)
        self.endpoints: list[Endpoint] = []
        self.was_tried = asyncio.Event()
        self.trouble = self.logged_trouble = ""
        self.logged_at = self.joined_at = -math.inf
        self.joined_page = b""


class Poller:
    def __init__(self, router: Router, watch: Watch, timing: Timing) -> None:
        self._router, self._watch, self._timing = router, watch, timing
        config = router.config
        self._sources: list[MetricsSource | GpuSource] = [config.metrics_source] if config.metrics_source else []
        self._sources += config.gpu_sources
        self._tls = {source: _tls_for(source) for source in self._sources}
        self._targets: dict[_Key, tuple[_Target, asyncio.Task[None]]] = {}
        # By kind of source, and whether it worked.
        self.scrapes: Counter[tuple[str, bool]] = Counter()

    @property
    def troubles(self) -> list[str]:
        return [f"{each.location}: {each.trouble}" for each, _ in self._targets.values() if each.trouble]

    def follow(self) -> None:
        """Call it whenever the router's endpoints have changed."""
        wanted: dict[_Key, list[Endpoint]] = defaultdict(list)
        for source in self._sources:
            for endpoint in self._router.endpoints:
                if not endpoint.member.trouble and (location := source.location_of(endpoint.member)).ip:
                    wanted[_Key(source, location)].append(endpoint)
        for key in self._targets.keys() - wanted.keys():
            self._targets.pop(key)[1].cancel()
        for key, endpoints in wanted.items():
            if key not in self._targets:
                target = _Target(key, self._tls[key.source])
                self._targets[key] = target, asyncio.create_task(self._poll(target))
            target = self._targets[key][0]
            if target.endpoints != endpoints:
                target.endpoints, target.joined_at = endpoints, -math.inf

    async def first_round(self) -> None:
        for target, _ in list(self._targets.values()):
            await target.was_tried.wait()

    async def close(self) -> None:
        tasks = [task for _, task in self._targets.values()]
        self._sources = []
        self.follow()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _poll(self, target: _Target) -> None:
        period = self._timing.period_seconds(target.source)
        # The first is read at once. After it, pages are spread over the period, so that no pick waits behind them all.
        due = time.monotonic() - period * random.random()
        try:
            while True:
                await self._scrape(target)
                target.was_tried.set()
                due = max(due + period, now := time.monotonic())
                await asyncio.sleep(due - now)
        finally:
            target.fetcher.close()
            target.was_tried.set()

    async def _scrape(self, target: _Target) -> None:
        is_gpu, refuses, trouble = isinstance(target.source, GpuSource), False, ""
        try:
            page = await target.fetcher.page()
            if isinstance(target.source, GpuSource):
                await self._read_gpus(target, target.source, page)
            else:
                self._read_load(target, page)
        except OSError as error:
            refuses = isinstance(error, ConnectionRefusedError)
            code = None if isinstance(error, ssl.SSLError) else error.errno
            trouble = os.strerror(code) if code else str(error) or "the connection failed"
        except Exception as error:
            # Whatever a page holds, its task must live to try again.
            trouble = str(error)[:200] or type(error).__name__
        for endpoint in () if is_gpu else target.endpoints:
            endpoint.refuses = refuses and target.location.port == endpoint.member.port
            endpoint.is_silent = bool(trouble)
            if endpoint.refuses:
                endpoint.load = NO_LOAD
                self._router.note_outage(endpoint)
        self.scrapes["gpu" if is_gpu else "model_server", not trouble] += 1
        target.trouble = trouble
        if bool(trouble) != bool(target.logged_trouble):
            _report(target)

    def _read_load(self, target: _Target, page: bytes) -> None:
        if reader := self._router.config.load_reader:
            lifetime = self._timing.lifetime_seconds(target.source)
            for endpoint in target.endpoints:
                load = reader.read(partial(find, page), endpoint.member.labels, time.time(), lifetime)
                if load.models != endpoint.load.models:
                    self._router.unserved.trust(load.models)
                endpoint.load, endpoint.given = load, 0

    async def _read_gpus(self, target: _Target, source: GpuSource, page: bytes) -> None:
        now, endpoints = time.time(), target.endpoints
        if page == target.joined_page and 0 <= now - target.joined_at < min(
            _REJOIN_SECONDS, self._timing.stale_seconds / 2
        ):
            return
        members, lifetime = [each.member for each in endpoints], self._timing.lifetime_seconds(source)
        text, is_sidecar = page.decode(errors="replace"), all(map(source.is_sidecar_of, members))
        loads = await self._watch.ask(lambda gpus: gpus.on_page(text, members, now, lifetime, is_sidecar=is_sidecar))
        if not any(loads):
            raise ValueError(f"no sample is known to be of a GPU of {members[0].pod}")
        for endpoint, load in zip(endpoints, loads, strict=True):
            endpoint.gpu = load or endpoint.gpu
        if endpoints is target.endpoints:
            target.joined_page, target.joined_at = page, now


def _report(target: _Target) -> None:
    """A page that keeps coming and going is reported only now and then."""
    if target.trouble and time.monotonic() < target.logged_at + _QUIET_SECONDS:
        return
    target.logged_trouble, target.logged_at = target.trouble, time.monotonic()
    if target.trouble:
        log.warning(f"{target.location} gives no readings: {target.trouble}")
    else:
        log.info(f"{target.location} gives readings again")


def _tls_for(source: Source) -> ssl.SSLContext | None:
    if source.scheme == "http":
        return None
    try:
        context = ssl.create_default_context(cafile=source.ca_cert_path or None)
        if source.client_cert_path or source.client_key_path:
            context.load_cert_chain(source.client_cert_path, source.client_key_path or None, password="")
    except OSError as error:
        paths = ", ".join(filter(None, (source.ca_cert_path, source.client_cert_path, source.client_key_path)))
        raise InputError(f"a data source's certificates are not readable PEM files: {paths}") from error
    if source.insecure_skip_verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
