"""A large, varied and nearly full cluster, for the benchmarks that start from a loaded snapshot."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from bench.measure import CACHE
from tests import builders as b

Json: TypeAlias = dict[str, Any]

PODS_PER_NODE = 30
HOST = "kubernetes.io/hostname"
_MODELS = (b.H100, "NVIDIA H200", "NVIDIA A100-SXM4-80GB", "NVIDIA L40S")
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class NodeShape(NamedTuple):
    model: str
    cards: int
    cpus: int
    through_dra: bool


# 24 shapes, two thirds of them through DRA.
SHAPES = [
    NodeShape(model, cards, cpus, through_dra)
    for model in _MODELS
    for cards in (8, 4)
    for cpus, through_dra in ((96, True), (192, True), (128, False))
]


def apart(app: str) -> Json:
    return {"podAntiAffinity": {_REQUIRED: [{"topologyKey": HOST, "labelSelector": {"matchLabels": {"app": app}}}]}}


def _gpu(index: int, model: str, rng: random.Random) -> Json:
    attributes = {
        "uuid": f"GPU-{rng.getrandbits(128):032x}",
        "architecture": "Hopper",
        "brand": "Nvidia",
        "cudaComputeCapability": {"version": "9.0.0"},
        "cudaDriverVersion": {"version": "12.8.0"},
        "driverVersion": {"version": "570.133.20"},
        "resource.kubernetes.io/pcieRoot": f"pci0000:{index // 2:02x}",
    }
    return b.gpu(index, model, attributes)


def _node(name: str, rng: random.Random) -> Iterator[Json]:
    shape = rng.choice(SHAPES)
    labels = b.nvidia_labels(shape.model.replace(" ", "-"), count=shape.cards)
    units = {"cpu": shape.cpus} | ({} if shape.through_dra else {b.GPU: shape.cards})
    yield b.node(name, units, labels | {"topology.kubernetes.io/zone": rng.choice("abc")})
    if shape.through_dra:
        yield b.resource_slice(name, [_gpu(index, shape.model, rng) for index in range(shape.cards)])
    # With some empty nodes and gaps in a third of the others, 90% of the cards are held.
    held = 0 if rng.random() < 0.05 else shape.cards - rng.choice([0] * 7 + [1, 1, 1])
    used = 0
    for number in range(PODS_PER_NODE):
        pod, app = f"{name}-{number}", f"app-{rng.randrange(500)}"
        fields: Json = {"metadata": {"labels": {"app": app}}, "namespace": f"team-{rng.randrange(40)}"}
        fields |= {"affinity": apart(app)} if rng.random() < 0.05 else {}
        count = rng.choice([each for each in (1, 1, 2, 4, 8) if each <= held - used] or [0])
        limits = {"cpu": 8 * count or "250m", "memory": f"{32 * count or 1}Gi"}
        if count and shape.through_dra:
            devices = [f"gpu-{index}" for index in range(used, used + count)]
            yield b.claim(pod, *devices, on=name, namespace=fields["namespace"])
            fields["claims"] = [pod]
        elif count:
            limits[b.GPU] = count
        used += count
        yield b.pod(pod, name, limits, **fields)


def fleet(nodes: int) -> Path:
    """A dump with a few waiting pods in namespace `team-0`."""
    path = CACHE / f"fleet-{nodes}.json"
    if not path.exists():
        rng = random.Random(0)
        objects = [each for index in range(nodes) for each in _node(f"node-{index:04}", rng)]
        selector = f"device.attributes['{b.NVIDIA}'].cudaComputeCapability.major() >= 9"
        ours: Json = {"namespace": "team-0", "metadata": {"labels": {"app": "app-0"}}, "affinity": apart("app-0")}
        objects += [
            b.nvidia_class(),
            *(b.template(f"x{count}", b.ask(count, where=selector), namespace="team-0") for count in (1, 8, 9)),
            *(b.pod(f"claims-{count}", None, {"cpu": 8}, templates=[f"x{count}"], **ours) for count in (1, 8, 9)),
            b.pod("plugin-8", None, {"cpu": 8, b.GPU: 8}, **ours),
            b.pod("no-gpu", None, {"cpu": 8}, **ours),
        ]
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(b.as_list(*objects)))
    return path
