"""What a plan costs when pods all differ, beside what it costs when they are alike; and how anti-affinity scales."""

import gc
import time
from collections.abc import Callable

from bench.measure import target
from gpuledger.runtime.memory import collect_from_now_on
from tests import builders as b
from tests.scheduler.builders import Planned, books_of, dra_node, gang, gpu_node, pod, queue


def seconds_to_plan(objects: list[dict], check: Callable[[Planned], bool]) -> float:
    """Of CPU, with the books counted beforehand, as they are in the running scheduler. The least of three."""
    books, runs = books_of(*objects), []
    _ = books.accounts
    collect_from_now_on()
    for _ in range(3):
        start = time.process_time()
        result = Planned(books)
        runs.append(time.process_time() - start)
        assert check(result)
    gc.unfreeze()
    return min(runs)


def _nodes(count: int, through_dra: bool) -> list[dict]:
    names = [f"n{at}" for at in range(count)]
    found = [b.nvidia_class(), b.template("1"), b.template("8", b.ask(8))]
    return found + [each for name in names for each in (dra_node(name, 8) if through_dra else [gpu_node(name, 8)])]


def _asking(name: str, gpus: int, millicores: int, through_dra: bool, **options) -> dict:
    asks = {"templates": [str(gpus)]} if through_dra else {"gpus": gpus}
    return pod(name, limits={"cpu": f"{millicores}m"}, **asks, **options)


def _filling(count: int, through_dra: bool, *, kept: int) -> list[dict]:
    """Eight pods on each node, of which `kept` are not preemptible."""
    found = []
    for node, card in ((f"n{at}", card) for at in range(count) for card in range(8)):
        name = f"{node}-{card}"
        found += [b.claim(name, f"gpu-{card}", on=node)] if through_dra else []
        holds = {"claims": [name]} if through_dra else {"gpus": 1}
        found.append(pod(name, on=node, priority=125 if card < kept else 10, limits={"cpu": 2}, **holds))
    return found


def with_room(step: int, through_dra: bool) -> float:
    waiting = [_asking(f"p{at}", 1, 1000 + step * at, through_dra) for at in range(2000)]
    return seconds_to_plan(_nodes(500, through_dra) + waiting, lambda plan: len(plan.bound) == 2000)


def when_full(step: int, through_dra: bool, nodes: int = 250, count: int = 100) -> float:
    waiting = [_asking(f"p{at}", 8, 1000 + step * at, through_dra, priority=75) for at in range(count)]
    objects = _nodes(nodes, through_dra) + _filling(nodes, through_dra, kept=1) + waiting
    return seconds_to_plan(objects, lambda plan: len(plan.waiting) == count and not plan.evicted)


def apart(nodes: int, per_group: int) -> float:
    """Two pods for each node, in groups whose pods refuse to share one."""
    waiting = []
    for at in range(2 * nodes):
        labels = {"app": f"a{at // per_group}"}
        term = {"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"}
        rule = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
        waiting.append(_asking(f"p{at:06}", 1, 1000, False, labels=labels, affinity=rule))
    hosts = [gpu_node(f"n{at}", 8, labels={"kubernetes.io/hostname": f"n{at}"}) for at in range(nodes)]
    return seconds_to_plan(hosts + waiting, lambda plan: len(plan.bound) == 2 * nodes)


def gang_reclaim(nodes: int = 500, size: int = 1000) -> float:
    running = _filling(nodes, True, kept=0)
    for each in running:
        each["metadata"]["labels"] = {"kai.scheduler/queue": "borrower"}
    objects = [*_nodes(nodes, True), queue("borrower", 0), queue("owner", 8 * nodes), *running]
    objects += gang("big", size, spec={"queue": "owner"}, templates=["1"], limits={"cpu": 1})
    return seconds_to_plan(objects, lambda plan: len(plan.evicted) == len(plan.nominated) == size)


def main() -> bool:
    met = []
    for through_dra, kind in ((True, "DRA"), (False, "device plugin")):
        for measure, what in ((with_room, "2,000 pods on 500 nodes"), (when_full, "100 pods on 250 full nodes")):
            alike, different = measure(0, through_dra), measure(1, through_dra)
            print(f"      {what}, {kind}: {alike:.2f} s if alike, {different:.2f} s if all differ")
            met.append(target("all different, over alike", different / alike, at_most=3))
    for what, per_group in (("two groups", None), ("groups of ten", 10)):
        few, many = (apart(nodes, per_group or nodes) for nodes in (300, 3000))
        print(f"      anti-affinity in {what}: {few:.2f} s for 300 nodes, {many:.2f} s for 3,000")
        met.append(target("ten times the pods and nodes, over once", many / few, at_most=15))
    met.append(target("seconds to plan a reclaim for a gang of 1,000 DRA pods", gang_reclaim(), at_most=5))
    return all(met)
