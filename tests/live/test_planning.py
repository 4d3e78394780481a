"""Plans of `what-if` and `defrag`, carried out with kubectl on the real control plane."""

import subprocess

import pytest

from tests import builders as b
from tests.builders import GPU
from tests.control_plane.admin import wait_for


def gpu_nodes(through_dra, **cards):
    if not through_dra:
        return [b.node(name, {GPU: count}) for name, count in cards.items()]
    return [each for name, count in cards.items() for each in (b.node(name), b.resource_slice(name, b.gpus(count)))]


@pytest.fixture(params=["plugin", "dra"])
def cluster(request, admin, plane):
    return Cluster(admin, plane, request.param == "dra")


class Cluster:
    def __init__(self, admin, plane, through_dra):
        self.admin, self._plane, self._through_dra = admin, plane, through_dra
        admin.create(b.nvidia_class(), *(b.template(f"x{count}", b.ask(count)) for count in (1, 2, 3, 4)))

    def asking(self, gpus):
        return {"templates": [f"x{gpus}"]} if self._through_dra else {"limits": {GPU: gpus}}

    def add_node(self, name, cards, **running):
        """With a Deployment of one pod for each of `running`, which the older nodes are kept from taking."""
        older = [each["metadata"]["name"] for each in self.admin.list("Node")]
        self.admin.create(*gpu_nodes(self._through_dra, **{name: cards}))
        for each in older:
            self.kubectl("cordon", each)
        for app, gpus in running.items():
            made = b.deployment(1, name=app, labels={"app": app}, **self.asking(gpus))
            made["spec"]["selector"] = {"matchLabels": {"app": app}}
            self.admin.create(made)
            wait_for(lambda app=app: self.places().get(app) == name, f"{app} to run")
        for each in older:
            self.kubectl("uncordon", each)

    def places(self):
        """By the name of each Deployment or bare pod: its node, or None while kube-scheduler finds none."""
        pods = [each for each in self.admin.list("Pod") if not each["metadata"].get("deletionTimestamp")]
        judged = (each for each in pods if each["spec"].get("nodeName") or each["status"].get("conditions"))
        return {app_of(each["metadata"]["name"]): each["spec"].get("nodeName") for each in judged}

    def kubectl(self, *words, check=True):
        return subprocess.run(self._plane.kubectl(*words), check=check, capture_output=True, text=True)


def app_of(pod):
    return pod.removeprefix("ml/").split("-")[0]


def test_a_drain_ends_as_what_if_said(cluster, live):
    cluster.add_node("n1", 8, big=4, mid=3, small=1)
    cluster.add_node("n2", 4, stays=1)
    cluster.add_node("n3", 1)
    # Kept from n2, so that the order in which the pods come back does not matter.
    cluster.admin.patch(b.node("n2"), {"spec": {"taints": [b.taint("team")]}})
    said = live("what-if", "--drain", "n1", status=(0, 1))
    expected = {app_of(each["pod"]): each["to"] for each in said["moves"]}
    expected |= {app_of(each["pod"]): None for each in said["stranded"]}
    assert expected == {"small": "n3", "mid": None, "big": None}

    cluster.kubectl("drain", "n1")
    wait_for(lambda: cluster.places() == expected | {"stays": "n2"}, "the predicted places")
    wait_for(lambda: live("report")["totals"] == said["after"], "the predicted totals")


def test_a_budget_that_what_if_names_does_block_the_drain(cluster, live):
    cluster.add_node("n1", 4, web=1)
    cluster.add_node("n2", 4)
    budget = b.budget(0, minAvailable=1)
    cluster.admin.create({key: value for key, value in budget.items() if key != "status"})
    wait_for(lambda: cluster.admin.get(budget)["status"]["currentHealthy"], "the budget's status")
    assert [app_of(each["pod"]) for each in live("what-if", "--drain", "n1", status=(0, 1))["blocked"]] == ["web"]
    drain = cluster.kubectl("drain", "n1", "--timeout", "1s", check=False)
    assert "disruption budget" in drain.stderr
    assert cluster.places() == {"web": "n1"}


def test_after_the_moves_of_defrag_the_waiting_pod_starts_where_it_said(cluster, live):
    cluster.add_node("n1", 4, one=1, two=1)
    cluster.add_node("n2", 4, three=1)
    cluster.add_node("n3", 4, four=3)
    cluster.admin.patch(b.node("n1"), {"spec": {"taints": [b.taint("team")]}})
    cluster.admin.create(b.pod("big", None, **cluster.asking(4)))
    wait_for(lambda: cluster.places().get("big", "") is None, "kube-scheduler to find no node")
    before, plan = cluster.places(), live("defrag", "ml/big")
    ((move,), (placement,)) = plan["moves"], plan["placements"]

    cluster.kubectl("cordon", move["from"])
    cluster.kubectl("delete", "pod", "-n", *move["pod"].split("/"))
    wait_for(lambda: cluster.places().get(app_of(move["pod"])) == move["to"], "the pod to come back")
    cluster.kubectl("uncordon", move["from"])
    expected = before | {app_of(move["pod"]): move["to"], "big": placement["node"]}
    wait_for(lambda: cluster.places() == expected, "the waiting pod to start")
