"""What the stand-ins for clouds share: their faults, and the nodes that their instances become."""

import itertools
import random
import threading
import time

from tests import builders as b
from tests.control_plane.looping import Looping
from tests.nodes import builders as n

ZONE = "topology.kubernetes.io/zone"


class Cloud(Looping):
    """Its nodes are named `GROUP-NUMBER`, and are Ready before their GPUs appear. With no `admin` none joins."""

    def __init__(self, admin=None):
        self._admin = admin
        self.hardware = {}
        self.gpu_delay = 0.2
        # By group: the most instances that it can have, and how many of the next ones never join.
        self.stock, self.duds = {}, {}
        # The part of all calls that is turned away unheard.
        self.throttled, self.rng = 0, random.Random(0)
        # The names of all instances in order, and of those that had pods when they went.
        self.created, self.deleted, self.deleted_in_use = [], [], []
        self._lock = threading.RLock()
        self._names, self._booting = {}, {}
        self._numbers = itertools.count()

    def name_of(self, group):
        """In plans."""
        return group

    def instances(self):
        """By provider id, the group of each."""
        raise NotImplementedError

    def sync(self):
        with self._lock:
            instances = self.instances()
        for provider_id in [each for each in instances if each not in self._names]:
            group = instances[provider_id]
            name = f"{group}-{next(self._numbers)}"
            if self.duds.get(group):
                self.duds[group] -= 1
            elif self._admin:
                node, *_ = n.host(name, self.hardware[group], up=False)
                node["spec"]["providerID"] = provider_id
                self._admin.create(node)
                self._booting[name] = self.hardware[group], time.monotonic()
            self._names[provider_id] = name
            self.created.append(name)
        for provider_id in [each for each in self._names if each not in instances]:
            self._booting.pop(name := self._names[provider_id], None)
            if self._admin and remove_node(self._admin, name):
                self.deleted_in_use.append(name)
            self.deleted.append(self._names.pop(provider_id))
        show_gpus(self._admin, self._booting, self.gpu_delay)

    def _is_throttled(self):
        return self.rng.random() < self.throttled


def show_gpus(admin, booting, delay):
    for name, (hardware, joined_at) in list(booting.items()):
        if time.monotonic() >= joined_at + delay:
            node, *slices = n.host(name, hardware)
            admin.patch(node, {"metadata": {"labels": node["metadata"]["labels"]}})
            admin.patch(node, {"status": node["status"]}, "/status")
            admin.create(*slices)
            del booting[name]


def remove_node(admin, name):
    """Returns whether it had pods."""
    admin.delete(b.node(name))
    found = [
        obj for kind in ("ResourceSlice", "Pod") for obj in admin.list(kind) if obj["spec"].get("nodeName") == name
    ]
    for obj in found:
        admin.delete(obj)
    return any(obj["kind"] == "Pod" and not obj["metadata"].get("deletionTimestamp") for obj in found)
