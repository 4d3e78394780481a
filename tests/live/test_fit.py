"""`fit` against what the real admission plugins, controllers and kube-scheduler do with the same Deployment."""

import random
import time

import pytest

from tests import builders as b
from tests import queues as q
from tests.builders import GPU
from tests.control_plane.admin import wait_for

SANDBOXED = {"runtime": "sandbox"}
OF_CLASS = f"{b.NVIDIA}.deviceclass.resource.k8s.io/devices"


def random_case(rng):
    """The cluster, its rules, and a Deployment."""

    def some(choices):
        return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.4}

    through_dra, cluster = rng.random() < 0.3, [b.nvidia_class(), b.template("one")]
    for name in ("n1", "n2"):
        cards, units = rng.randint(1, 4), {"cpu": rng.choice([4, 8, 16])}
        marks = {"labels": SANDBOXED, "taints": [b.taint("sandbox")]} if rng.random() < 0.3 else {}
        cluster.append(b.node(name, units | ({} if through_dra else {GPU: cards}), **marks))
        cluster += [b.resource_slice(name, b.gpus(cards))] if through_dra else []
    cluster += [b.pod("old", "n1", {"cpu": 1, "memory": "1Gi"})] * rng.randrange(2)
    hard = {
        OF_CLASS if through_dra else f"requests.{GPU}": (1, 2, 3, 6),
        "requests.cpu": (2, "4500m", 8, 20),
        "limits.cpu": (4, 9, 30),
        "limits.memory": ("3Gi", "8Gi", "40Gi"),
        "pods": (2, 4, 9),
    }
    rules = [q.quota(limits, name=name) for name in ("one", "two") if (limits := some(hard)) and rng.random() < 0.7]
    if rng.random() < 0.2:
        rules.append(q.quota({"pods": 2}, name="scoped", scopes=[rng.choice(["Terminating", "NotBestEffort"])]))
    if rng.random() < 0.7:
        rules.append(q.limit_range(default={"cpu": 2, "memory": "2Gi"}, defaultRequest={"cpu": rng.choice([1, 2])}))
    if rng.random() < 0.2:
        rules.append(q.limit_range("Pod", "per-pod", max={"cpu": rng.choice([2, 4])}))
    spec = {"templates": ["one"]} if through_dra else {}
    if rng.random() < 0.5:
        place = {"tolerations": [{"key": "sandbox", "operator": "Exists"}]}
        place |= {"nodeSelector": SANDBOXED} if rng.random() < 0.3 else {}
        rules.append(q.runtime_class(overhead=some({"cpu": ("250m", 1), "memory": ("1Gi",)}), **place))
        spec["runtimeClassName"] = "sandbox" if rng.random() < 0.9 else "missing"
    limits = some({"cpu": (1, 3), "memory": ("1Gi", "4Gi")}) | ({} if through_dra else {GPU: rng.choice([1, 1, 2])})
    deployment = b.deployment(rng.randint(1, 6), limits, labels={"app": "a"}, **spec)
    deployment["spec"]["selector"] = {"matchLabels": {"app": "a"}}
    return cluster, rules, deployment


@pytest.fixture(autouse=True)
def _no_runtime_class_is_left(admin):
    yield
    admin.delete(q.runtime_class())


def settled(admin, wanted):
    """Once no more will be created or bound: for each pod that was let in, whether it is bound. Until then None."""
    refused = any(each.get("status", {}).get("conditions") for each in admin.list("ReplicaSet"))
    pods = [each for each in admin.list("Pod") if each["metadata"]["name"] != "old"]
    is_created = refused or len(pods) == wanted
    # A quota on devices stops the claims, and the pods that wait for those never reach the scheduler.
    quotas = [each["status"] for each in admin.list("ResourceQuota")]
    if any(OF_CLASS in each["hard"] and each["hard"][OF_CLASS] == each["used"][OF_CLASS] for each in quotas):
        pods = [each for each in pods if each["status"].get("resourceClaimStatuses")]
    is_judged = all(each["spec"].get("nodeName") or each["status"].get("conditions") for each in pods)
    return [bool(each["spec"].get("nodeName")) for each in pods] if is_created and is_judged else None


# Seed 49 runs out of a quota on devices.
SEEDS = [pytest.param(each, marks=[] if each < 7 or each == 49 else pytest.mark.opt_in) for each in range(200)]


@pytest.mark.parametrize("seed", SEEDS)
def test_fit_predicts_how_many_pods_are_created_and_bound(admin, live, save, seed):
    cluster, rules, deployment = random_case(random.Random(seed))
    admin.create(*cluster, *rules)
    wait_for(lambda: all(each["status"].get("used") for each in admin.list("ResourceQuota")), "the quotas' status")
    answer, wanted = live("fit", save([deployment]), status=(0, 1)), deployment["spec"]["replicas"]
    (row,) = answer["workloads"]
    bound = min(wanted, row["maxReplicas"])
    assert answer["fits"] is (bound == wanted)

    admin.create(deployment)

    def agrees():
        found = settled(admin, wanted)
        return found is not None and (len(found), sum(found)) == (row["admittedReplicas"], bound)

    wait_for(agrees, f"{row['admittedReplicas']} pods, of which {bound} are bound")
    # A pod that waits for its claim is refused at first.
    time.sleep(0.3)
    wait_for(agrees, "the same a moment later")
