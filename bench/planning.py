"""`why` on a long backlog, `what-if` and `defrag`, on a loaded snapshot with every cache cold."""

import json
import random
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from bench.fleet import Json, apart, fleet
from bench.measure import CACHE, target
from bench.placement import cold_seconds
from tests import builders as b
from tests import queues as q

NODES = WORKLOADS = 5000
TEAMS = 40


def _waiting(name: str, rng: random.Random) -> Iterator[Json]:
    """A Deployment, a Job with claims, a gang, or a Job that Kueue holds back. Few ask for the same as another."""
    gpus, count, sort = rng.choice([1, 1, 2, 4, 8]), rng.choice([1, 1, 2, 4]), rng.random()
    if sort > 0.75:
        queue = f"queue-{rng.randrange(20)}"
        yield from (q.kueue_job(name, count, gpus, queue), q.kueue_workload(name, count, gpus, queue))
        return
    limits: Json = {"cpu": f"{rng.randrange(1000, 64_000, 100)}m", "memory": f"{rng.randint(1, 200)}Gi"}
    metadata = b.owned_by("ReplicaSet" if sort < 0.3 else "Job", name) | {"labels": {"app": name}}
    fields: Json = {"metadata": metadata, "namespace": f"team-{rng.randrange(TEAMS)}"}
    if sort < 0.3:
        limits[b.GPU] = gpus
        fields |= {"affinity": apart(name)} if sort < 0.05 else {}
    else:
        fields["templates"] = [f"gpus-{gpus}"]
    if sort > 0.6:
        metadata["labels"]["scheduling.x-k8s.io/pod-group"] = name
        yield b.resource(
            "scheduling.x-k8s.io/v1alpha1", "PodGroup", name, fields["namespace"], spec={"minMember": count}
        )
    yield from (b.pod(f"{name}-{at}", None, containers=[b.container(limits, name)], **fields) for at in range(count))


def fragmented(*, with_backlog: bool) -> Path:
    """The usual fleet, where every pod has a controller and no node is empty, so a pod of 8 GPUs needs moves."""
    path = CACHE / f"{'backlog' if with_backlog else 'fragmented'}-{NODES}.json"
    if not path.exists():
        objects, rng = json.loads(fleet(NODES).read_text())["items"], random.Random(0)
        pods = [each for each in objects if each["kind"] == "Pod" and "nodeName" in each["spec"]]
        for each in pods:
            each["metadata"] |= b.owned_by("ReplicaSet", each["metadata"]["labels"]["app"])
        held = {each["spec"]["nodeName"] for each in pods if b.GPU in str(each) or "resourceClaims" in each["spec"]}
        for each in objects:
            if each["kind"] == "Node" and each["metadata"]["name"] not in held:
                each["spec"]["unschedulable"] = True
        if with_backlog:
            sizes = product(range(TEAMS), (1, 2, 4, 8))
            objects += [q.flavor(), *(b.template(f"gpus-{n}", b.ask(n), namespace=f"team-{at}") for at, n in sizes)]
            objects += [each for at in range(20) for each in q.kueue_queue(f"queue-{at}", any=8 * at)]
            objects += [each for at in range(WORKLOADS) for each in _waiting(f"work-{at}", rng)]
        path.write_text(json.dumps(b.as_list(*objects)))
    return path


def main() -> bool:
    small, large = fragmented(with_backlog=False), fragmented(with_backlog=True)
    drain = [f"node-{at:04}" for at in range(10)]
    questions = {
        "why, for 5,000 workloads": (large, "pending", {}),
        "what-if, draining 10 nodes": (small, "what_if", {"drain": drain}),
        "what-if, adding 4 nodes before 5,000 workloads": (large, "what_if", {"add_nodes": {drain[0]: 4}}),
        "defrag, for 8 GPUs of a plugin": (small, "defrag", {"name": "team-0/plugin-8"}),
        "defrag, for a claim of 8": (small, "defrag", {"name": "team-0/claims-8"}),
    }
    seconds = {what: cold_seconds(dump, command, **options) for what, (dump, command, options) in questions.items()}
    met = [target(f"seconds for {what}", each, at_most=5) for what, each in seconds.items()]
    return all(met)
