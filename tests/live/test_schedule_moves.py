"""Consolidation on the real control plane, with real Deployments, while writes fail."""

import random
from contextlib import ExitStack

import pytest

from tests import builders as b
from tests.control_plane.admin import wait_for
from tests.control_plane.chart import as_installed
from tests.control_plane.meddler import LOSE_REPLY, DeviceAudit, meddling
from tests.scheduler.builders import dra_node, pod
from tests.serving import serving


def service(name, cards):
    labels = {"app": name}
    template = b.pod_template(labels=labels, templates=[f"x{cards}"], schedulerName="gpuledger")
    return b.resource(
        "apps/v1", "Deployment", name, "ml", spec={"selector": {"matchLabels": labels}, "template": template}
    )


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.opt_in) for seed in range(2, 8))])
def test_whatever_writes_fail_no_pod_is_moved_for_nothing(plane, admin, seed):
    rng, is_stormy, seen = random.Random(seed), [], set()
    admin.create(b.nvidia_class(), *(b.template(f"x{count}", b.ask(count)) for count in (1, 3, 4)))

    def running(count):
        found = admin.list("Pod")
        seen.update(each["metadata"]["uid"] for each in found)
        return len(found) == sum(each["status"]["phase"] == "Running" for each in found) == count

    with ExitStack() as stack:
        audit = stack.enter_context(DeviceAudit(plane))
        meddle = lambda path: rng.choice([LOSE_REPLY, 409, *[None] * 6]) if is_stormy else None  # noqa: E731
        kubeconfig = stack.enter_context(meddling(plane, as_installed(plane, "schedule"), meddle))
        words = "--kubeconfig", kubeconfig, "--apply", "--allow-shared-nodes", "--no-leader-elect"
        server = stack.enter_context(serving(*words, command="schedule"))
        stack.callback(lambda: print(server.log))
        # Each node is left with one pod, so that four cards are free and no node has them all.
        admin.create(*dra_node("a", 4), service("large", 3))
        wait_for(lambda: running(1), "the first service")
        admin.create(filler := pod("filler", templates=["x1"]))
        wait_for(lambda: running(2), "the filler")
        admin.create(*dra_node("b", 4), service("small", 1))
        wait_for(lambda: running(3), "the second service")
        admin.delete(filler)
        is_stormy.append(True)
        admin.create(pod("big", templates=["x4"]))
        wait_for(lambda: admin.get(pod("big"))["spec"].get("nodeName") and running(3), "all three to run", 120)
        assert len(seen) == 5 and audit.held_twice == []
