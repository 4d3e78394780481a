"""The running ledger under churn: what `serve` does with the text of each watched object, without the network."""

import json
import multiprocessing
import random
import resource
import sys
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple, cast

from bench.fleet import fleet
from bench.measure import target
from gpuledger.api import load_catalog
from gpuledger.cluster.meta import Object
from gpuledger.cluster.snapshot import Event, Snapshot
from gpuledger.connect.consistency import settle
from gpuledger.connect.discovery import Resource
from gpuledger.connect.files import read_snapshot
from gpuledger.connect.listing import Lister, decode_item
from gpuledger.ledger.books import Books
from gpuledger.runtime.memory import collect_from_now_on
from gpuledger.server.metrics import families, metrics_page
from tests import builders as b

RESOURCES = {
    "Pod": Resource("Pod", "v1", "pods", namespaced=True),
    "ResourceClaim": Resource("ResourceClaim", b.DRA, "resourceclaims", namespaced=True),
}
BATCH = 100
TENTHS = 10


class Line(NamedTuple):
    resource: Resource
    text: bytes
    deleted: bool


class Figures(NamedTuple):
    events_per_second: float
    metrics_seconds: float
    # The peak after each tenth of the events.
    mib: list[float]
    # Python's live blocks at the same moments.
    blocks: list[int]


def churn(snapshot: Snapshot) -> Iterator[list[Line]]:
    """Again and again, a random holder of GPUs ends, and one with a name never seen before takes its cards."""
    rng, holders = random.Random(0), []
    for pod in snapshot.pods.values():
        claim, units = snapshot.claims.get(pod.ref), pod.spec.effective_requests().get(b.GPU, 0)
        if pod.spec.node_name and (claim or units):
            devices = [result.device for result in claim.results] if claim else []
            holders.append((pod.ref.name, pod.ref.namespace, pod.spec.node_name, devices, units))
    for number in count():
        at = rng.randrange(len(holders))
        old, namespace, node, devices, units = holders[at]
        holders[at] = (new := f"churn-{number}"), namespace, node, devices, units
        lines = []
        for name in (old, new):
            if devices:
                objects = [b.claim(name, *devices, on=node, namespace=namespace)]
                objects.append(b.pod(name, node, {"cpu": 8}, namespace=namespace, claims=[name]))
            else:
                objects = [b.pod(name, node, {"cpu": 8, b.GPU: units}, namespace=namespace)]
            in_order = objects if name is new else objects[::-1]
            lines += [Line(RESOURCES[each["kind"]], json.dumps(each).encode(), name is old) for each in in_order]
        yield lines


def _time_metrics(books: Books) -> float:
    start = time.perf_counter()
    metrics_page({"": families(books)})
    return time.perf_counter() - start


def _follow(dump: Path, events: int) -> Figures:
    books = Books(snapshot := read_snapshot([dump]), load_catalog(None), follow=True)
    # `serve` works these out before it listens.
    totals, _, _ = books.counts, books.findings, books.warnings
    collect_from_now_on()
    changes = churn(snapshot)
    done, seconds, mib, pages = 0, 0.0, list[float](), [_time_metrics(books)]
    blocks = []
    while done < events:
        batch: list[Line] = []
        while len(batch) <= BATCH - 4:
            batch += next(changes)
        start, touched = time.process_time(), list[Object]()
        for line in batch:
            found = cast(Object, decode_item(line.text, line.resource))
            touched += filter(None, (snapshot.apply(Event(found, line.deleted)), found))
        # Pods and claims agree at the end of each batch, so nothing is read again.
        settle(snapshot, cast(Lister, None), RESOURCES, near=touched)
        assert books.counts == totals
        done, seconds = done + len(batch), seconds + time.process_time() - start
        if done >= events * (len(mib) + 1) // TENTHS:
            pages.append(_time_metrics(books))
            blocks.append(sys.getallocatedblocks())
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            mib.append(peak / (2**20 if sys.platform == "darwin" else 2**10))
    return Figures(done / seconds, max(pages), mib, blocks)


def at_scale(nodes: int, events: int) -> Figures:
    # The dump is made elsewhere, since a new process starts with its parent's peak.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        figures = pool.apply(_follow, (pool.apply(fleet, (nodes,)), events))
    print(f"{nodes} nodes, {events:,} events: {figures.events_per_second:,.0f} a CPU second", end="; ")
    print(f"/metrics in {figures.metrics_seconds:.2f} s; MiB:", *(f"{each:.0f}" for each in figures.mib), flush=True)
    return figures


def main() -> bool:
    small, large = at_scale(500, 100_000), at_scale(5000, 1_000_000)
    return all(
        [
            target("events a CPU second", large.events_per_second, at_least=3000),
            target("cost of an event over that at 500 nodes", small[0] / large[0], at_most=1.5),
            target("peak MiB", large.mib[-1], at_most=1024),
            target("peak after all events over that after a fifth", large.mib[-1] / large.mib[1], at_most=1.02),
            target("the same for live blocks", large.blocks[-1] / large.blocks[1], at_most=1.02),
            target("seconds for the slowest /metrics", large.metrics_seconds, at_most=1),
        ]
    )
