"""Queues, groups and pods for the scheduler, valid for a real API server too, and a way to plan for them."""

import json
import tempfile
from pathlib import Path

import yaml

from gpuledger.api import load_catalog
from gpuledger.connect.files import read_snapshot
from gpuledger.ledger.books import Books
from gpuledger.scheduler.decide import decide
from gpuledger.scheduler.plan import SchedulerMemory, SchedulerSettings
from gpuledger.simulation.profiles import SchedulerProfile
from tests import builders as b

# 2026-09-01T12:00:00Z
NOW = 1788264000
FENCE = b.taint("gpuledger/only")


def crds():
    folder = Path(__file__).parents[2] / "chart/files/crds"
    names = "queues.scheduling.run.ai", "podgroups.scheduling.run.ai", "schedulingshards.kai.scheduler"
    return [yaml.safe_load((folder / f"{name}.yaml").read_text()) for name in names]


def queue(name, quota=0, limit=-1, weight=1, *, parent=None, notes=None, labels=None, cpu=None, memory=None, **spec):
    unbounded = {"quota": -1, "limit": -1, "overQuotaWeight": 1}
    spec["resources"] = {
        "gpu": {"quota": quota, "limit": limit, "overQuotaWeight": weight},
        "cpu": unbounded | (cpu or {}),
        "memory": unbounded | (memory or {}),
    }
    spec |= {"parentQueue": parent} if parent else {}
    return b.resource(
        "scheduling.run.ai/v2", "Queue", name, metadata={"annotations": notes or {}, "labels": labels or {}}, spec=spec
    )


def pod_group(name, minimum=None, *, metadata=None, **spec):
    spec |= {} if minimum is None else {"minMember": minimum}
    return b.resource("scheduling.run.ai/v2alpha2", "PodGroup", name, "ml", metadata, spec=spec)


def shard(name="default", **spec):
    return b.resource("kai.scheduler/v1", "SchedulingShard", name, spec=spec)


def priority_class(name, value, **fields):
    return b.resource("scheduling.k8s.io/v1", "PriorityClass", name, value=value, **fields)


def gpu_node(name, cards, model=b.H100, labels=None, *, cpu=64, **spec):
    """With a device plugin."""
    labels = b.nvidia_labels(model.replace(" ", "-"), count=cards) | (labels or {})
    return b.node(name, {b.GPU: cards, "cpu": cpu}, labels, **spec)


def dra_node(name, cards, model=b.H100, labels=None, **spec):
    return b.node(name, labels=labels, **spec), b.resource_slice(name, b.gpus(cards, model))


def pod(name, gpus=0, on=None, *, queue=None, group=None, priority=None, labels=None, notes=None, **options):
    """A pod of this scheduler's. `priority` is a class's name or, for files alone, a number."""
    metadata = {
        "labels": (labels or {}) | ({"kai.scheduler/queue": queue} if queue else {}),
        "annotations": (notes or {}) | ({"pod-group-name": group} if group else {}),
        **options.pop("metadata", {}),
    }
    if priority is not None:
        options |= {"priorityClassName": str(priority)} | ({"priority": priority} if isinstance(priority, int) else {})
    limits = options.pop("limits", {}) | ({b.GPU: gpus} if gpus else {})
    return b.pod(name, on, limits, metadata=metadata, **{"schedulerName": "gpuledger"} | options)


def pods(prefix, count, *arguments, **options):
    return [pod(f"{prefix}-{number}", *arguments, **options) for number in range(count)]


def gang(name, size, gpus=0, on=None, *, minimum=None, spec=None, **options):
    """A PodGroup and its pods."""
    group = pod_group(name, size if minimum is None else minimum, **(spec or {}))
    return [group, *pods(name, size, gpus, on, group=name, **options)]


def books_of(*objects):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "cluster.json")).write_text(json.dumps(b.as_list(*objects)))
        return Books(read_snapshot([path]), load_catalog(None))


class Planned:
    """A plan, by the names of pods."""

    def __init__(self, books, memory=None, now=NOW, **settings):
        profile = SchedulerProfile(**{key: settings.pop(key) for key in SchedulerProfile._fields if key in settings})
        self.decision = decide(books, SchedulerSettings(profile, **settings), memory or SchedulerMemory(), now)
        self.memory, plan = self.decision.memory, self.decision.plan
        self.bound = {_name(each): each.node for each in plan.bindings}
        self.devices = {_name(each): [d.rpartition("/")[2] for d in each.devices] for each in plan.bindings}
        self.evicted = sorted(map(_name, plan.evictions))
        self.waiting = {_name(each): each.reason for each in plan.waiting}
        self.codes = {_name(each): each.code for each in plan.waiting}
        self.nominated = {_name(each): each.nominated_node for each in plan.waiting if each.nominated_node}
        self.shares = {each.name: each.fair_share for each in plan.queues}
        self.allocated = {each.name: each.allocated for each in plan.queues}


def plan(*objects, **options):
    return Planned(books_of(*objects), **options)


def _name(row):
    return row.pod.partition("/")[2]
