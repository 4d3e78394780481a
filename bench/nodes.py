"""One pass of the node autoscaler on a large cluster, and how close its purchases come to the fewest possible."""

import gc
import json
import random
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from bench.fleet import Json, apart, fleet
from bench.measure import CACHE, target
from gpuledger.catalog.catalog import Catalog
from gpuledger.connect.files import read_snapshot
from gpuledger.ledger.books import Books
from gpuledger.nodes.decide import decide
from gpuledger.nodes.memory import NodeMemory, Order, pod_id
from gpuledger.nodes.plan import NodeDecision
from gpuledger.nodes.settings import NodeSettings
from gpuledger.nodes.situation import OutsideSources
from tests import builders as b
from tests.nodes import builders as n
from tests.nodes.fewest import bought_and_fewest, random_case

PENDING, WORKLOADS, ROUNDS, CASES = 1000, 40, 3, 1000


def _groups(objects: list[Json]) -> Iterator[Json]:
    """One for each of the fleet's 24 shapes of node."""
    by_shape = defaultdict(list)
    for node in (obj for obj in objects if obj["kind"] == "Node"):
        amounts, labels = node["status"]["capacity"], node["metadata"]["labels"]
        by_shape[labels["nvidia.com/gpu.product"], labels["nvidia.com/gpu.count"], amounts["cpu"]].append(node)
    for number, nodes in enumerate(by_shape.values()):
        yield (group := n.node_group(f"group-{number}", replicas=len(nodes), most=len(nodes) + 300))
        yield (owner := n.machine_set(group))
        for node in nodes:
            node["spec"]["providerID"] = f"cloud:///{node['metadata']['name']}"
            yield n.machine(node["metadata"]["name"], owner)


def _pending() -> Iterator[Json]:
    """Workloads in namespaces of their own: claims with selectors, plugin units, anti-affinity, and gangs."""
    rng = random.Random(0)
    for number in range(WORKLOADS):
        namespace, cards, name = f"team-{number}", rng.choice([1, 1, 2, 4, 8]), f"new-{number}"
        limits: Json = {"cpu": rng.choice([4, 8, 11]) * cards, "memory": f"{rng.choice([16, 32, 60]) * cards}Gi"}
        fields: Json = {"namespace": namespace, "labels": {"app": name}}
        if number % 3:
            model = f"device.attributes['{b.NVIDIA}'].productName == '{rng.choice([b.H100, 'NVIDIA H200'])}'"
            yield b.template(name, b.ask(cards, where=model if number % 2 else None), namespace=namespace)
            fields["templates"] = [name]
        else:
            limits[b.GPU] = cards
        if number % 10 == 4:
            fields["affinity"] = apart(name)
        if number % 10 == 5:
            size = {"minMember": PENDING // WORKLOADS}
            yield b.resource("scheduling.run.ai/v2alpha2", "PodGroup", name, namespace, spec=size)
            fields["annotations"] = {"pod-group-name": name}
        yield from n.many(PENDING // WORKLOADS, limits, f"{name}-", **fields)


def cluster(nodes: int) -> Path:
    path = CACHE / f"node-groups-{nodes}.json"
    if not path.exists():
        objects = [
            obj
            for obj in json.loads(fleet(nodes).read_text())["items"]
            if obj["kind"] != "Pod" or obj["spec"].get("nodeName")
        ]
        # With owners, no pod keeps its node, so every little-used node has to be simulated.
        for pod in (obj for obj in objects if obj["kind"] == "Pod"):
            pod["metadata"] |= b.owned_by("ReplicaSet", "web")
        owners = [n.replica_set(namespace=f"team-{number}") for number in range(40)]
        path.write_text(json.dumps(b.as_list(*objects, *_groups(objects), *owners, *_pending())))
    return path


def _timed(books: Books, memory: NodeMemory, name: str) -> tuple[float, NodeDecision]:
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        decision = decide(books if name != "first" else Books(books.snapshot, books.catalog), *_inputs(memory))
        decision.to_data()
        times.append(time.perf_counter() - start)
    plan = decision.plan
    outcomes = dict(Counter(pod.outcome for pod in plan.pods))
    bought, median = sum(each.nodes for each in decision.purchases), statistics.median(times)
    print(f"  {name:<9} {median:5.2f} s  buys {bought}, {len(plan.unneeded)} unneeded, pods: {outcomes}", flush=True)
    return median, decision


def _inputs(memory: NodeMemory) -> tuple[OutsideSources, NodeSettings, NodeMemory, float]:
    return OutsideSources(), NodeSettings(), memory, n.NOW


def at_scale(nodes: int) -> dict[str, float]:
    """The first pass counts the cluster from scratch. Later ones find books that have followed it."""
    snapshot = read_snapshot([cluster(nodes)], None)
    # As the running controller does.
    gc.freeze()
    books, memory, seconds = Books(snapshot, Catalog(), follow=True), NodeMemory(), {}
    print(f"{nodes} nodes in 24 groups, {len(snapshot.pods) - PENDING} running pods, {PENDING} Pending")
    seconds["first"], _ = _timed(books, memory, "first")
    seconds["buying"], decision = _timed(books, memory, "buying")
    for group, count, pods, *_ in decision.purchases:
        snapshot.put(replace(group.object, spec=replace(group.object.spec, replicas=group.size + count)))
        memory.record.orders[group.name] = Order(tuple(map(pod_id, pods)))
    seconds["waiting"], decision = _timed(books, memory, "waiting")
    assert not decision.purchases
    for pod in list(snapshot.pods_by_node[""]):
        snapshot.remove(pod)
    seconds["shrinking"], _ = _timed(books, memory, "shrinking")
    gc.unfreeze()
    return seconds


def all_different(*, through_dra: bool) -> dict[str, float]:
    """1,000 pods of one GPU, for three empty groups. Each asks for its own amount of CPU, or all for the same."""
    hardware = [
        n.dra(count=cards, cpu=12 * cards) if through_dra else n.plugin(units=cards, cpu=12 * cards)
        for cards in (2, 4, 8)
    ]
    groups = [obj for name, each in zip("abc", hardware, strict=True) for obj in n.fleet(name, each, most=1000)]
    claims, seconds = [b.nvidia_class(), b.template("one", b.ask(1))], {}
    asks: Json = {"templates": ["one"]} if through_dra else {}
    print(f"{PENDING} Pending pods, through {'DRA' if through_dra else 'a plugin'}")
    for name, step in (("alike", 0), ("different", 10)):
        limits = ({"cpu": f"{4000 + step * at}m"} | ({} if through_dra else {b.GPU: 1}) for at in range(PENDING))
        books = n.books_of([*groups, *claims, *(n.pending(f"p{at}", each, **asks) for at, each in enumerate(limits))])
        seconds[name], _ = _timed(books, NodeMemory(), name)
    return seconds


def optimality() -> None:
    rng = random.Random(0)
    extra = Counter(bought - fewest for bought, fewest in (bought_and_fewest(*random_case(rng)) for _ in range(CASES)))
    print(f"the fewest nodes in {extra[0]} of {CASES} random cases; by nodes too many: {dict(sorted(extra.items()))}")


def main() -> bool:
    optimality()
    small, large = at_scale(1000), at_scale(5000)
    different = max(all_different(through_dra=each)["different"] for each in (False, True))
    return all(
        [
            target("seconds for the slowest pass with 1,000 nodes", max(small.values()), at_most=0.5),
            target("seconds for 1,000 Pending pods that all differ", different, at_most=1),
            target("seconds for the slowest pass with 5,000 nodes", max(large.values()), at_most=10),
        ]
    )
