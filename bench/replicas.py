"""`scale-replicas`: the real `decide` in a closed-loop simulation, and its time for 500 variants on 5,000 nodes."""

import gc
import operator
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from bench.fleet import SHAPES, apart, fleet
from bench.measure import target
from bench.replicas_hpa import PLAIN, TUNINGS, Hpa
from bench.replicas_loads import (
    HARDWARE,
    LOADS,
    MAX_REPLICAS,
    PASS_SECONDS,
    Arrivals,
    Fleet,
    Policy,
    Scrape,
    Server,
    generated,
    replayed,
    simulate,
)
from gpuledger.api import load_catalog
from gpuledger.cluster.controllers import Deployment
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.connect.files import read_snapshot
from gpuledger.ledger.books import Books
from gpuledger.replicas.decide import decide
from gpuledger.replicas.memory import ReplicaMemory
from gpuledger.replicas.queries import Windows
from gpuledger.replicas.settings import Tuning
from gpuledger.telemetry import servers
from tests import builders as b
from tests.replicas import builders as r

# The policy was tuned with the seed 0.
SEED = 1
VARIANTS, NODES, ROUNDS = 500, 5000, 3


class Autoscaler:
    """Shows the fleet to `decide` as a cluster and its readings, with the default settings."""

    def __init__(self, analyzer: str = "tokens", *, reads_router: bool = True) -> None:
        self._reads_router = reads_router
        nodes = [b.node(each.name, {b.GPU: 2 * MAX_REPLICAS}) for each in HARDWARE]
        variants = [
            r.variant(each.name, 1, cost=each.cost, least=1, most=MAX_REPLICAS, on=each.name) for each in HARDWARE
        ]
        self._books = Books(Snapshot(r.typed(*nodes, *variants)), load_catalog(None), follow=True)
        self._memory, self._tuning = ReplicaMemory(), Tuning(analyzer, max_metric_age=120)

    def __call__(self, fleet: Fleet, now: int, offered: float) -> dict[str, int]:
        snapshot, readings = self._books.snapshot, {}
        pods = {Ref("ml", each.name): (name, each) for name, members in fleet.items() for each in members}
        for pod in [pod for ref, pod in snapshot.pods.items() if ref not in pods]:
            snapshot.remove(pod)
        for ref, (name, server) in pods.items():
            if ref not in snapshot.pods or snapshot.pods[ref].ready != bool(server.scrapes):
                snapshot.put(*r.typed(r.replica(name, ref.name, name, ready=bool(server.scrapes))))
            readings |= {ref: _reading(server)} if server.scrapes else {}
        for ref, deployment in list(snapshot.table(Deployment).items()):
            snapshot.put(replace(deployment, spec=replace(deployment.spec, replicas=len(fleet[ref.name]))))
        backlogs = {Ref("ml", r.MODEL): servers.Backlog(offered=offered)} if self._reads_router else {}
        plan = decide(
            self._books, servers.Readings(readings, backlogs, at=now), {}, self._memory, self._tuning, now
        ).plan
        return {row.name.removeprefix("ml/"): row.desired for row in plan.variants}


def _reading(server: Server) -> servers.Server:
    recent = list(server.scrapes)[-int(Windows().peak // PASS_SECONDS) :]
    # Over the long window, and over the short one.
    long, short = (Scrape(*map(operator.sub, recent[-1], first)) for first in (server.scrapes[0], recent[0]))
    means = (long.prompt_tokens / long.finished, long.output_tokens / long.finished) if long.finished else ()
    usage, waiting = max(each.kv_usage for each in recent), max(each.waiting for each in recent)
    reading = servers.Server(usage, waiting, len(server.running), server.hardware.kv_tokens, *means)
    if len(recent) == 1:
        return reading
    return reading._replace(
        least_waiting=min(each.waiting for each in recent),
        tokens_per_second=(short.prompt_tokens + short.output_tokens) / (len(recent) - 1) / PASS_SECONDS,
        token_seconds=short.gap_seconds / short.gaps if short.gaps else None,
        waiting_now=recent[-1].waiting,
    )


def _compared(name: str, arrivals: Arrivals) -> bool:
    """Met if every tuning of the HPA that uses no more GPU-hours is late more often."""
    policies: dict[str, Callable[[], Policy]] = {
        "tokens": Autoscaler,
        "tokens, with no router's metrics": lambda: Autoscaler(reads_router=False),
        "percent": lambda: Autoscaler("percent"),
    }
    rows = {policy: simulate(arrivals, make()) for policy, make in policies.items()}
    ours, tuned = rows["tokens"], {tuning: simulate(arrivals, Hpa(tuning)) for tuning in TUNINGS}
    as_cheap = sorted((t for t in tuned if tuned[t].gpu_hours <= ours.gpu_hours), key=lambda t: tuned[t].late_share)
    best, floorless = as_cheap[0], next(each for each in as_cheap if each.min_replicas == 1)
    rows |= {f"plain HPA: {PLAIN}": tuned[PLAIN], f"best HPA at no more GPU-hours: {best}": tuned[best]}
    if floorless != best:
        rows[f"the same with a minimum of 1: {floorless}"] = tuned[floorless]
    if as_punctual := [each for each in tuned if tuned[each].late_share <= ours.late_share]:
        cheapest = min(as_punctual, key=tuned.__getitem__)
        rows[f"cheapest HPA that is as punctual: {cheapest}"] = tuned[cheapest]
    print(f"{name:<68}{'GPU-hours':>10}{'cost':>6}{'late':>9}{'changes':>9}")
    for policy, (gpu_hours, cost, late, changes) in rows.items():
        print(f"  {policy:<66}{gpu_hours:10.1f}{cost:6.0f}{late:9.3%}{changes:9.0f}")
    is_met = ours.late_share < tuned[best].late_share
    print(f"{'met ' if is_met else 'MISS'}  {name}: late less often than the best HPA at no more GPU-hours", flush=True)
    return is_met


def simulation(names: Sequence[str]) -> bool:
    """Each name is one of our loads, or the path of a trace."""
    print(f"SIMULATION, against {len(TUNINGS)} tunings of the HPA. Our own loads have the seed {SEED}.")
    gc.set_threshold(200_000, 100, 100)
    runs = ((name, generated(LOADS[name], SEED) if name in LOADS else replayed(Path(name))) for name in names)
    met = [_compared(Path(name).name, arrivals) for name, arrivals in runs]
    return all(met)


def add_variants(snapshot: Snapshot) -> list[list[Ref]]:
    """Two variants to a model, of every size, GPU and mechanism. Returns each model's pods."""
    rng, models = random.Random(0), []
    objects = [b.template(f"g{n}", b.ask(n), namespace=f"team-{at}") for at in range(40) for n in (1, 2, 4, 8)]
    for model in range(VARIANTS // 2):
        namespace, pods = f"team-{model % 40}", []
        for name in (f"model-{model}-a", f"model-{model}-b"):
            shape, cards = rng.choice(SHAPES), rng.choice((1, 1, 1, 2, 2, 4, 8))
            spec = {"templates": [f"g{cards}"], "gpus": 0} if shape.through_dra else {"gpus": cards}
            spec |= {"nodeSelector": b.nvidia_labels(shape.model.replace(" ", "-")), "cpu": rng.randrange(2, 9)}
            spec |= {"affinity": apart(name)} if rng.random() < 0.2 else {}
            cost = rng.randrange(2, 6) * cards
            objects.append(r.variant(name, 4, model=f"m{model}", cost=cost, most=20, namespace=namespace, **spec))
            # They hold no cards of their own, so that the fleet stays as full as it is.
            for at in range(4):
                objects.append(
                    r.replica(name, f"{name}-{at}", f"node-{rng.randrange(NODES):04}", 0, namespace=namespace)
                )
                pods.append(Ref(namespace, f"{name}-{at}"))
        models.append(pods)
    for obj in r.typed(*objects):
        snapshot.put(obj)
    return models


def speed() -> bool:
    # As the command line does.
    gc.set_threshold(200_000, 100, 100)
    snapshot = read_snapshot([fleet(NODES)])
    models, books, results = add_variants(snapshot), Books(snapshot, load_catalog(None), follow=True), []
    gc.freeze()
    for name, busy in (("a tenth", 10), ("all", 1)):
        loads = {
            pod: servers.Server(*((0.4, 0) if at % busy else (0.9, 4)), 9, 100_000, 1000, 200)
            for at, pods in enumerate(models)
            for pod in pods
        }
        times = []
        for _ in range(ROUNDS + 1):
            start = time.perf_counter()
            plan = decide(books, servers.Readings(loads), {}, ReplicaMemory(), Tuning(), 0).plan
            times.append(time.perf_counter() - start)
        figures = Counter()
        for row in plan.variants:
            figures.update(granted=max(0, row.target - row.current), limited=row.limited)
        print(f"{name} of the models overloaded: {figures['granted']} replicas granted, {figures['limited']} limited")
        if not results:
            print(f"  the first pass, which also counts the books from scratch, took {times[0]:.2f} s")
        what = f"seconds to decide {len(plan.variants)} variants with {name} overloaded"
        results.append(target(what, statistics.median(times[1:]), at_most=2))
    return all(results)


def main() -> bool:
    return all([simulation(list(LOADS)), speed()])


if __name__ == "__main__":
    sys.exit(not simulation(sys.argv[1:] or list(LOADS)))
