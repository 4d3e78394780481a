"""`fit` as `kubectl apply`: what is replaced, and what the API server lets in."""

import json

import pytest

from tests import builders as b
from tests import queues as q
from tests.builders import GPU, NVIDIA, deployment, node
from tests.scheduler.builders import priority_class

NODE = node("n1", {GPU: 8})
GPUS = f"requests.{GPU}"


def fit(*manifest, cluster=()):
    return b.ask_about("fit", manifest, *cluster)


def verdict(*manifest, cluster=()):
    result = fit(*manifest, cluster=[NODE, *cluster])
    return result.fits, result.reasons[0].code if result.reasons else None


def running(replicas, gpus=1, **spec):
    """The Deployment `app`, with its ReplicaSet and pods."""
    owned = b.resource("apps/v1", "ReplicaSet", "app-1", "ml", b.owned_by("Deployment", "app"))
    owned["spec"] = deployment(replicas, {GPU: gpus})["spec"]
    pods = [
        b.pod(f"app-1-{at}", "n1", {GPU: gpus}, metadata=b.owned_by("ReplicaSet", "app-1")) for at in range(replicas)
    ]
    return [deployment(replicas, {GPU: gpus}, **spec), owned, *pods]


def asking(**resources):
    return {"containers": [{"name": "main", "resources": {key: b.texts(each) for key, each in resources.items()}}]}


@pytest.mark.parametrize(
    "quota, most",
    [
        (q.quota({GPUS: 3}, {GPUS: 2}), 1),
        (q.quota({GPUS: 3}), 2),
        (q.quota({"pods": 5}), 4),
        (q.quota({"limits.cpu": "2500m"}, {"limits.cpu": 0}), 2),
        (q.quota({"pods": 0}, scopes=["Terminating"]), 7),
        (q.quota({"pods": 2}, scopes=["NotTerminating"]), 1),
    ],
)
def test_a_quota_bounds_the_replicas(quota, most):
    cluster = [NODE, quota, b.pod("old", "n1", {GPU: 1})]
    within, over = (fit(deployment(count, {GPU: 1, "cpu": 1}), cluster=cluster) for count in (most, most + 1))
    assert (within.fits, over.fits, over.max_replicas) == (True, False, most)
    assert over.reasons[0].code == ("resource-quota" if most < 7 else "shortfall")


def test_a_quota_on_a_device_class_counts_claims():
    quota = q.quota({f"{NVIDIA}.deviceclass.resource.k8s.io/devices": 5})
    cluster = [node(), b.resource_slice("n1", b.gpus(8)), b.nvidia_class(), quota, *b.user("old", "gpu-0")]
    result = fit(deployment(3, templates=["two"]), b.template("two", b.ask(2)), cluster=cluster)
    assert (result.fits, result.max_replicas, result.workloads[0].admitted_replicas) == (False, 2, 2)
    assert "has 4 left; its 3 pods would take 6" in result.reasons[0].message


def test_the_workloads_of_a_file_share_a_quota():
    first, second = (deployment(2, {GPU: 1}, name=name) for name in "ab")
    assert verdict(first, second, cluster=[q.quota({GPUS: 3})]) == (False, "resource-quota")
    assert verdict(first, second, q.quota({GPUS: 4}), cluster=[q.quota({GPUS: 3})]) == (True, None)


@pytest.mark.parametrize(
    "spec, cluster, code",
    [
        (asking(limits={GPU: "0.5"}), [], "invalid-pod"),
        (asking(requests={GPU: 1}), [], "invalid-pod"),
        (asking(requests={GPU: 1}, limits={GPU: 2}), [], "invalid-pod"),
        (asking(limits={GPU: 1}, requests={"cpu": 2}), [q.limit_range(default={"cpu": 1})], "invalid-pod"),
        (asking(limits={GPU: 4}), [q.limit_range(max={GPU: 2})], "limit-range"),
        (asking(limits={GPU: 1}), [q.limit_range("Pod", max={"cpu": 2})], "limit-range"),
        (asking(limits={GPU: 1}), [q.quota({"requests.cpu": 100})], "resource-quota"),
        (asking(limits={GPU: 1}), [q.quota({"requests.cpu": 100}), q.limit_range(default={"cpu": 1})], None),
        (asking(limits={GPU: 1}), [q.limit_range(defaultRequest={"cpu": 65})], "shortfall"),
        ({"runtimeClassName": "other"}, [q.runtime_class()], "missing-runtime-class"),
        ({"runtimeClassName": "sandbox"}, [q.runtime_class(overhead={"cpu": 65})], "shortfall"),
        ({"runtimeClassName": "sandbox"}, [q.runtime_class(nodeSelector={"kata": "true"})], "shortfall"),
        ({"runtimeClassName": "sandbox"}, [q.runtime_class()], None),
        ({"priorityClassName": "other"}, [priority_class("high", 9)], "missing-priority-class"),
    ],
)
def test_what_the_api_server_adds_and_rejects(spec, cluster, code):
    assert verdict(deployment(1, {GPU: 1}, **spec), cluster=cluster) == (code is None, code)


@pytest.mark.parametrize(
    "labels, fits",
    [({}, False), ({"cloud.google.com/gke-nodepool": "a"}, True), ({"eks.amazonaws.com/nodegroup": "a"}, True)],
)
def test_managed_clusters_tolerate_the_taint_of_a_resource_that_a_pod_asks_for(labels, fits):
    tainted = node("n1", {GPU: 8}, labels, taints=[b.taint(GPU, value="present")])
    assert fit(deployment(1, {GPU: 1}), cluster=[tainted]).fits is fits
    assert fit(deployment(1, {"cpu": 1}), cluster=[tainted]).fits is False


def test_a_workload_that_exists_is_replaced_unless_a_copy_is_asked_for(run, save):
    cluster, file = save([NODE, *running(6), q.quota({GPUS: 8})]), save([deployment(8, {GPU: 1})], "app.json")
    replaced, copied = (
        json.loads(run("fit", file, "-f", cluster, "-o", "json", *words).stdout) for words in ((), ("--as-new",))
    )
    assert (replaced["fits"], replaced["workloads"][0]["replacedPods"]) == (True, 6)
    assert (copied["fits"], copied["maxReplicas"]) == (False, 2)


@pytest.mark.parametrize(
    "replicas, update, surge_fits, stalls",
    [(6, {}, True, False), (8, {}, False, False), (8, {"maxSurge": 1, "maxUnavailable": 0}, False, True)],
)
def test_whether_a_rollout_has_room(replicas, update, surge_fits, stalls):
    new = deployment(replicas, {GPU: 1})
    new["spec"]["strategy"] = {"rollingUpdate": update}
    rollout = fit(new, cluster=[NODE, *running(replicas)]).workloads[0].rollout
    assert (rollout.surge_fits, rollout.stalls) == (surge_fits, stalls)


def test_the_scale_is_the_autoscalers_or_else_the_one_that_it_has():
    target = {"kind": "Deployment", "name": "app"}
    spec = {"scaleTargetRef": target, "minReplicas": 9, "maxReplicas": 20}
    hpa = b.resource("autoscaling/v2", "HorizontalPodAutoscaler", "app", "ml", spec=spec)
    result = fit(deployment(1, {GPU: 1}), hpa, cluster=[NODE])
    assert (result.fits, result.workloads[0].replicas) == (False, 9)
    unscaled = deployment(1, {GPU: 2})
    del unscaled["spec"]["replicas"]
    assert [fit(unscaled, cluster=[NODE, *running(count)]).fits for count in (4, 5)] == [True, False]


def test_the_namespace_decides_which_quota_counts(run, save):
    cluster, app = save([NODE, q.quota({GPUS: 0})]), deployment(1, {GPU: 1})
    bare = json.dumps(app | {"metadata": {"name": "app"}})
    assert [run("fit", "-", "-f", cluster, *words, input=bare).exit_code for words in ((), ("-n", "ml"))] == [0, 1]
    clash = run("fit", "-", "-f", cluster, "-n", "other", input=json.dumps(app))
    assert (clash.exit_code, "is in the namespace ml, and -n says other" in clash.stderr) == (2, True)


def test_helms_output_is_read_from_a_pipe(run, save):
    text = (
        f"---\n# Source: a/templates/none.yaml\n---\n# Source: a/app.yaml\n{json.dumps(deployment(2, {GPU: 4}))}\n---\n"
    )
    assert run("fit", "-", "-f", save([NODE]), input=text).exit_code == 0


@pytest.mark.parametrize("policy, victims", [("PreemptLowerPriority", ["ml/low", "ml/middle"]), ("Never", [])])
def test_where_it_fits_only_by_preemption_the_victims_are_named(policy, victims):
    sizes = {"low": (2, 0), "middle": (2, 5), "small": (1, 6), "high": (3, 50)}
    pods = [b.pod(name, "n1", {GPU: gpus}, priority=priority) for name, (gpus, priority) in sizes.items()]
    cluster = [NODE, *pods, priority_class("urgent", 10, preemptionPolicy=policy)]
    result = fit(deployment(1, {GPU: 4}, priorityClassName="urgent"), cluster=cluster)
    assert (result.fits, [each.pod for each in result.victims]) == (False, victims)
    assert (result.reasons[0].code == "needs-preemption") == bool(victims)


def test_a_stateful_set_stays_with_the_volumes_that_it_has():
    app = deployment(1, {GPU: 4}, kind="StatefulSet")
    app["spec"]["volumeClaimTemplates"] = [
        {"metadata": {"name": "data"}, "spec": b.volume_claim("", of="disk")["spec"]}
    ]
    cluster = [NODE, node("small", {GPU: 2}), b.storage_class("disk")]
    near = {
        "nodeSelectorTerms": [
            {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["small"]}]}
        ]
    }
    kept = b.volume_claim("data-app-0", volume="v", of="disk"), b.volume("v", claim="data-app-0", of="disk", reach=near)
    assert [fit(app, cluster=[*cluster, *each]).fits for each in ((), kept)] == [True, False]
