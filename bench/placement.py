"""`why` and `fit` on a loaded snapshot, with every cache cold."""

import gc
import json
import multiprocessing
import statistics
import time
from pathlib import Path

import gpuledger
from bench.fleet import SHAPES, apart, fleet
from bench.measure import CACHE, target
from tests import builders as b

ROUNDS = 3
PODS = ("claims-1", "claims-8", "claims-9", "plugin-8", "no-gpu")


def _time_one(dump: Path, command: str, options: dict[str, object]) -> float:
    # As the command line does.
    gc.set_threshold(200_000, 100, 100)
    question = getattr(gpuledger.load(dump), command)
    start = time.perf_counter()
    question(**options)
    return time.perf_counter() - start


def cold_seconds(dump: Path, command: str, **options: object) -> float:
    """The median wall time of the first question after loading, each time in a new process."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return statistics.median(pool.apply(_time_one, (dump, command, options)) for _ in range(ROUNDS))


def at_scale(nodes: int) -> dict[str, float]:
    job = b.job(64, {"cpu": 32}, templates=["x8"], labels={"app": "app-0"}, affinity=apart("app-0"))
    job["metadata"]["namespace"] = "team-0"
    dump = fleet(nodes)
    (manifest := CACHE / "job.json").write_text(json.dumps(job))
    seconds = {f"why {pod}": cold_seconds(dump, "why", pod=f"team-0/{pod}") for pod in PODS}
    seconds["fit 64 x 8"] = cold_seconds(dump, "fit", manifest=manifest)
    ledger = gpuledger.load(dump)
    totals, fit = ledger.report().totals, ledger.fit(manifest)
    print(f"{nodes} nodes of {len(SHAPES)} shapes, {totals.allocated / totals.gpus:.0%} full; the job fits: {fit.fits}")
    for name, each in seconds.items():
        print(f"  {name:<13} {each:6.3f} s", flush=True)
    return seconds


def impossible(ask: dict[str, object], constraints: list[dict[str, str]]) -> float:
    cluster = (b.node(), b.nvidia_class(), b.resource_slice("n1", b.gpus(8)))
    waiting = (b.template("t", ask, constraints=constraints), b.pod("p", None, templates=["t"]))
    (dump := CACHE / "one-node.json").write_text(json.dumps(b.as_list(*cluster, *waiting)))
    assert gpuledger.load(dump).why("ml/p").schedulable is False
    return 1000 * cold_seconds(dump, "why", pod="ml/p")


def main() -> bool:
    small, large = at_scale(500), at_scale(5000)
    failures = {
        "9 of 8 devices": impossible(b.ask(9), []),
        "8 with one UUID": impossible(b.ask(8), [{"matchAttribute": f"{b.NVIDIA}/uuid"}]),
        "8 of different models": impossible(b.ask(8), [{"distinctAttribute": f"{b.NVIDIA}/productName"}]),
    }
    return all(
        [
            *(target(f"seconds for {name}", large[name], at_most=0.5 if "why" in name else 1) for name in large),
            target("time for 10 times the nodes", sum(large.values()) / sum(small.values()), at_most=10),
            *(target(f"milliseconds to refuse {name}", each, at_most=10) for name, each in failures.items()),
        ]
    )
