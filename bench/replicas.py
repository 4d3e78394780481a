"""`scale-replicas`: the real `decide` in a closed-loop simulation, and its time for 500 variants on 5,000 nodes."""

import gc
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from bench.fleet import SHAPES, apart, fleet
from bench.measure import target
from bench.replicas_loads import HARDWARE, LOADS, MAX_REPLICAS, PASS_SECONDS, Fleet, Policy, QueueHpa, Server, simulate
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

SEEDS = (0, 1, 2)
VARIANTS, NODES, ROUNDS = 500, 5000, 3


class Autoscaler:
    """Shows the fleet to `decide` as a cluster and its readings, with the default settings."""

    def __init__(self, analyzer: str) -> None:
        nodes = [b.node(each.name, {b.GPU: 2 * MAX_REPLICAS}) for each in HARDWARE]
        variants = [
            r.variant(each.name, 1, cost=each.cost, least=1, most=MAX_REPLICAS, on=each.name) for each in HARDWARE
        ]
        self._books = Books(Snapshot(r.typed(*nodes, *variants)), load_catalog(None), follow=True)
        self._memory, self._tuning = ReplicaMemory(), Tuning(analyzer, max_metric_age=120)

    def __call__(self, fleet: Fleet, now: int) -> dict[str, int]:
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
        plan = decide(self._books, servers.Readings(readings, at=now), {}, self._memory, self._tuning, now).plan
        return {row.name.removeprefix("ml/"): row.desired for row in plan.variants}


def _reading(server: Server) -> servers.Server:
    recent = list(server.scrapes)[-int(Windows().peak // PASS_SECONDS) :]
    usage, waiting, *_ = map(max, zip(*recent, strict=True))
    finished, prompts, outputs = (new - old for new, old in zip(recent[-1][2:], server.scrapes[0][2:], strict=True))
    means = (prompts / finished, outputs / finished) if finished else ()
    reading = servers.Server(usage, waiting, len(server.running), server.hardware.kv_tokens, *means)
    if len(recent) == 1:
        return reading
    rate = (sum(recent[-1][3:]) - sum(recent[0][3:])) / (len(recent) - 1) / PASS_SECONDS
    return reading._replace(least_waiting=min(each[1] for each in recent), tokens_per_second=rate)


def simulation() -> None:
    policies: dict[str, Callable[[], Policy]] = {
        "tokens": lambda: Autoscaler("tokens"),
        "percent": lambda: Autoscaler("percent"),
        "HPA on queue": QueueHpa,
        # With hindsight: one size that is enough for the peak of every load.
        "fixed 1 + 6": lambda: lambda *_: {"small": 1, "big": 6},
    }
    print(f"Simulated; the mean of {len(SEEDS)} seeds.\n{'load':<14}{'policy':<14}{'cost':>6}{'late':>8}{'changes':>9}")
    for name, load in LOADS.items():
        for policy, make in policies.items():
            cost, late, changes = map(statistics.fmean, zip(*(simulate(load, make(), s) for s in SEEDS), strict=True))
            print(f"{name:<14}{policy:<14}{cost:6.0f}{late:8.1%}{changes:9.0f}", flush=True)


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
    simulation()
    return speed()
