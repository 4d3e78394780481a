"""`gpuledger schedule` as a real process, on the real control plane, under the chart's role."""

import json
import time
from contextlib import contextmanager, nullcontext

import pytest

from tests import builders as b
from tests.control_plane.admin import Admin, wait_for
from tests.control_plane.chart import as_installed
from tests.control_plane.meddler import LOSE_REPLY, meddling
from tests.scheduler.builders import (
    FENCE,
    crds,
    dra_node,
    gang,
    gpu_node,
    pod,
    pod_group,
    pods,
    priority_class,
    queue,
    shard,
)
from tests.serving import serving


@pytest.fixture(scope="module", autouse=True)
def _our_crds(plane):
    plane.admin.install(*crds())
    yield
    plane.admin.uninstall(*crds())


@pytest.fixture
def scheduler(plane, admin):
    @contextmanager
    def start(*words, on_write=None, kubeconfig=None):
        kubeconfig = kubeconfig or as_installed(plane, "schedule")
        with meddling(plane, kubeconfig, on_write) if on_write else nullcontext(kubeconfig) as config:
            words = "--kubeconfig", config, "--apply", "--allow-shared-nodes", *words
            with serving(*words, command="schedule") as running:
                try:
                    yield running
                finally:
                    print(running.log)

    return start


def state(admin, name):
    return admin.get(pod(name))


def runs_on(admin, name):
    wait_for(lambda: state(admin, name)["status"]["phase"] == "Running", f"{name} to run")
    return state(admin, name)["spec"]["nodeName"]


def why(admin, name, reason):
    def message():
        conditions = state(admin, name)["status"].get("conditions", [])
        return next((c["message"] for c in conditions if (c["status"], c.get("reason")) == ("False", reason)), None)

    return wait_for(message, f"{name} to wait with the reason {reason}")


def claim_status(admin, name):
    return admin.get(b.unallocated(name))["status"]


def count(running, name):
    return running.metrics()[f"gpuledger_scheduler_{name}"][0].value


def one_gpu_two_pods(admin, scheduler, live):
    admin.create(b.nvidia_class(), *dra_node("n1", 1), queue("team", 1, 1), b.unallocated("shared"), b.template("one"))
    # It is changes that start its passes.
    with scheduler("--interval=1h") as running:
        admin.create(*pods("sharer", 2, queue="team", claims=["shared"]))
        assert [runs_on(admin, f"sharer-{n}") for n in range(2)] == ["n1", "n1"]
        admin.create(pod("plain", queue="team", limits={"cpu": 1}), pod("greedy", queue="team", templates=["one"]))
        assert runs_on(admin, "plain") == "n1"
        assert "limit of 1 GPU, with 1 GPU in use" in why(admin, "greedy", "OverLimit")
        (row,) = live("report", "--by", "node")["rows"]
        assert (row["allocated"], row["free"]) == (1, 0)
        (row,) = live("schedule", "--once")["queues"]
        assert (row["name"], row["allocated"], count(running, "queue_allocated_gpus")) == ("team", 1, 1)
        assert count(running, "bindings") == 3
    assert sorted(each["name"] for each in claim_status(admin, "shared")["reservedFor"]) == ["sharer-0", "sharer-1"]


def test_two_pods_on_one_claim_cost_one_gpu_and_leave_the_node_open(admin, scheduler, live):
    one_gpu_two_pods(admin, scheduler, live)
    for name in ("sharer-0", "sharer-1"):
        admin.delete(pod(name))
    wait_for(lambda: not claim_status(admin, "shared"), "the controller manager to release the claim")


@pytest.mark.shared
def test_the_same_with_kais_own_crds(admin, scheduler, live, upstream):
    admin.install(*upstream("crds/scheduling.run.ai_queues.yaml"), *upstream("crds/scheduling.run.ai_podgroups.yaml"))
    try:
        one_gpu_two_pods(admin, scheduler, live)
        admin.create(*gang("pair", 2, spec={"queue": "team"}))
        with scheduler("--no-leader-elect"):
            assert runs_on(admin, "pair-1") == "n1"
    finally:
        admin.install(*crds())


def test_it_refuses_nodes_that_other_schedulers_use(plane, admin, run):
    admin.create(gpu_node("open", 1), gpu_node("ours", 1, labels={"pool": "a"}, taints=[FENCE]))
    result = run("schedule", "--apply", "--kubeconfig", plane.admin_kubeconfig, "--listen", "127.0.0.1:0")
    assert result.exit_code == 2
    assert "off open, " in result.stderr
    words = "--kubeconfig", as_installed(plane, "schedule"), "--apply", "--node-selector", "pool=a"
    with serving(*words, command="schedule"):
        admin.create(gpu_node("late", 1, labels={"pool": "a"}))
        first, second = pods("p", 2, 1, tolerations=[{"operator": "Exists"}])
        admin.create(first)
        assert runs_on(admin, "p-0") == "ours"
        admin.create(second)
        assert "No taint fences off late" in why(admin, "p-1", "Unschedulable")


def test_advice_needs_no_right_to_write(plane, admin):
    admin.create(gpu_node("n1", 1), pod("p", 1))
    with serving("--kubeconfig", as_installed(plane, "schedule", apply=False), command="schedule") as advisor:
        wait_for(lambda: "BIND" in advisor.log, "the advice")
        assert advisor.api("plan")["bindings"] == [{"pod": "ml/p", "node": "n1", "devices": []}]
        assert advisor.api("plan")["warnings"] == []
    assert "nodeName" not in state(admin, "p")["spec"]


def test_allocations_are_those_that_kube_scheduler_writes(admin, scheduler):
    """Each scheduler has a node of its own with the same devices, and is given the same claims."""

    def opaque(text, **fields):
        return {"opaque": {"driver": b.NVIDIA, "parameters": {"say": text}}, **fields}

    tolerant = [{"key": "worn", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 600}]
    index = "device.attributes['gpu.nvidia.com'].uuid == 'GPU-{}'".format
    asks = {
        "alternatives": [[b.ask(5), b.ask(where=index(0))], b.ask(where=index(1), tolerations=tolerant)],
        "share": [b.ask(where=index(2), capacity={"requests": {"memory": "10Gi"}})],
        "watcher": [b.ask(where=index(0), adminAccess=True)],
    }
    configs = [opaque("all"), opaque("not taken", requests=["r0/a0"]), opaque("taken", requests=["r0/a1"])]
    devices = [b.gpu(0), b.gpu(1, taints=[b.taint("worn", "NoExecute")]), b.gpu(2, shared=True)]
    admin.namespace("ml", {"resource.kubernetes.io/admin-access": "true"})
    admin.create(b.nvidia_class(config=[opaque("class")]))
    for who in ("gpuledger", "default-scheduler"):
        admin.create(b.node(who), b.resource_slice(who, devices))
        for name, wanted in asks.items():
            claim = b.unallocated(f"{who}-{name}", *wanted)
            claim["spec"]["devices"]["config"] = configs if name == "alternatives" else []
            options = {"schedulerName": who, "nodeSelector": {"kubernetes.io/hostname": who}}
            admin.create(claim, pod(f"{who}-{name}", claims=[f"{who}-{name}"], **options))

    def written(who, name):
        runs_on(admin, f"{who}-{name}")
        claim = admin.get(b.unallocated(f"{who}-{name}"))
        allocation = json.loads(json.dumps(claim["status"]["allocation"]).replace(who, "NODE"))
        results = allocation["devices"]["results"]
        for result in results:
            result["shareID"] = len(result.get("shareID", ""))
            # The API asks for this copy, and kube-scheduler 1.34 leaves it out.
            assert result.pop("tolerations", []) == tolerant * ((who, result["request"]) == ("gpuledger", "r1"))
        # Releases differ in how they spell out which requests an entry is for.
        config = {
            result["request"]: [
                (each["source"], each["opaque"])
                for each in allocation["devices"].get("config", [])
                if result["request"] in each.get("requests", [result["request"]])
            ]
            for result in results
        }
        return results, config, allocation["nodeSelector"], claim["metadata"]["finalizers"]

    with scheduler():
        for name in asks:
            assert written("gpuledger", name) == written("default-scheduler", name)


def test_extended_resources_get_a_claim_where_dra_serves_them(admin, scheduler, live):
    admin.create(b.nvidia_class(extendedResourceName=b.GPU), *dra_node("dra", 3), gpu_node("plugin", 1))
    wide = pod("wide", 1, initContainers=[b.container({b.GPU: 2}, "init")])
    wide["spec"]["containers"].append(b.container({b.GPU: 2}, "second"))
    admin.create(wide, pod("narrow", 1))
    with scheduler():
        assert (runs_on(admin, "wide"), runs_on(admin, "narrow")) == ("dra", "plugin")
    (claim,), status = admin.list("ResourceClaim"), state(admin, "wide")["status"]["extendedResourceClaimStatus"]
    given = [result["request"] for result in claim["status"]["allocation"]["devices"]["results"]]
    assert status["resourceClaimName"] == claim["metadata"]["name"]
    counts = {each["containerName"]: given.count(each["requestName"]) for each in status["requestMappings"]}
    assert counts == {"init": 2, "main": 1, "second": 2}
    assert live("report")["totals"]["allocated"] == 4
    admin.delete(wide)
    wait_for(lambda: not admin.list("ResourceClaim"), "the claim to go with its pod")


def test_a_gang_waits_whole_for_its_volumes(admin, scheduler):
    local = b.volume("disk", of="local", reach=b.only_node("n2"))
    local["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"] = [
        {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["n2"]}]}
    ]
    admin.create(gpu_node("n1", 2), gpu_node("n2", 1), b.storage_class("made"), local)
    admin.create(b.storage_class("local", "kubernetes.io/no-provisioner"))
    group, first, second = gang("g", 2, 1)
    for member, name in ((first, "local"), (second, "made")):
        member["spec"]["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]
        admin.create(b.volume_claim(name, of=name))
    made = b.volume_claim("made")

    def selected():
        return admin.get(made)["metadata"].get("annotations", {}).get("volume.kubernetes.io/selected-node")

    with scheduler():
        admin.create(group, first, second)
        assert "waits for the volume claim ml/made" in why(admin, "g-1", "Preparing")
        admin.create(pod("late", 2))
        why(admin, "late", "Unschedulable")
        assert (selected(), "nodeName" in state(admin, "g-0")["spec"]) == ("n1", False)
        provisioned = b.volume("new", of="made", claim="made")
        provisioned["spec"]["claimRef"]["uid"] = admin.get(made)["metadata"]["uid"]
        admin.create(provisioned)
        assert (runs_on(admin, "g-0"), runs_on(admin, "g-1")) == ("n2", "n1")
    assert admin.get(b.volume_claim("local"))["spec"]["volumeName"] == "disk"


def test_binding_conditions_and_the_older_api(plane, admin, scheduler):
    """A second API server, with the gate for binding conditions, that serves DRA only as v1beta1."""
    gates = "DRADeviceBindingConditions=true,DRAResourceClaimDeviceStatus=true,DRAExtendedResource=true"
    apis = "resource.k8s.io/v1=false,resource.k8s.io/v1beta1=true"
    with plane.another_api_server(gates=gates, apis=apis) as kubeconfig:
        url = json.loads(kubeconfig.read_text())["clusters"][0]["cluster"]["server"]
        other = Admin(url, plane.ca_file, plane.tokens["admin"])
        old = {"apiVersion": "resource.k8s.io/v1beta1"}
        for name in ("n1", "n2"):
            device = b.gpu(0, bindingConditions=["Attached"], bindingFailureConditions=["Broken"], bindsToNode=True)
            admin.create(b.node(name))
            other.create(b.resource_slice(name, [{"name": device.pop("name"), "basic": device}]) | old)
        admin.create(b.nvidia_class(extendedResourceName=b.GPU), pod("p", 1))

        def allocated_on(node):
            claims = other.list("ResourceClaim", api_version=old["apiVersion"])
            return next((c for c in claims if f'"pool": "{node}"' in json.dumps(c["status"])), None)

        def report(node, kind):
            claim = wait_for(lambda: allocated_on(node), f"an allocation on {node}")
            assert "to report Attached" in why(admin, "p", "Preparing")
            assert claim["status"]["allocation"]["allocationTimestamp"]
            assert "nodeName" not in state(admin, "p")["spec"]
            condition = {"type": kind, "status": "True", "reason": kind, "message": ""}
            condition["lastTransitionTime"] = "2026-01-01T00:00:00Z"
            device = {"driver": b.NVIDIA, "pool": node, "device": "gpu-0", "conditions": [condition]}
            other.patch(claim, {"status": {"devices": [device]}}, "/status")

        with scheduler(kubeconfig=kubeconfig):
            report("n1", "Broken")
            report("n2", "Attached")
            assert runs_on(admin, "p") == "n2"
        assert allocated_on("n1") is None


def test_a_gang_reclaims_its_share_and_the_room_is_kept_for_it(admin, scheduler):
    admin.create(b.nvidia_class(), *dra_node("n1", 4), queue("a", 2), queue("b", 2), b.template("one"))
    with scheduler() as running:
        slow = {"metadata": {"finalizers": ["example.com/slow"]}}
        admin.create(*pods("a", 4, queue="a", templates=["one"], **slow))
        assert {runs_on(admin, f"a-{n}") for n in range(4)} == {"n1"}
        admin.create(*gang("b", 2, queue="b", templates=["one"]))
        wait_for(lambda: count(running, "evictions") == 2, "two evictions")
        first, second = [each for each in admin.list("Pod") if each["metadata"].get("deletionTimestamp")]
        assert state(admin, "b-0")["status"]["nominatedNodeName"] == "n1"
        admin.patch(first, {"metadata": {"finalizers": None}})
        wait_for(lambda: sum("allocation" in each["status"] for each in admin.list("ResourceClaim")) == 3, "a free GPU")
        admin.create(pod("a-again", queue="a", templates=["one"]))
        assert "kept for PodGroup ml/b" in why(admin, "a-again", "Unschedulable")
        admin.patch(second, {"metadata": {"finalizers": None}})
        assert (runs_on(admin, "b-0"), runs_on(admin, "b-1")) == ("n1", "n1")
        assert count(running, "evictions") == 2
        wanted = {"Preempted", "Scheduled", "FailedScheduling"}
        wait_for(lambda: wanted <= {event["reason"] for event in admin.list("Event")}, "the events")


def test_nothing_is_evicted_unless_every_victim_can_be(admin, scheduler):
    admin.create(gpu_node("n1", 2), priority_class("urgent", 90))
    budget = b.resource("policy/v1", "PodDisruptionBudget", "web", "ml", spec=b.budget(0)["spec"] | {"minAvailable": 1})
    admin.create(*pods("web", 2, 1, "n1", labels={"app": "web"}, phase="Pending"), budget)
    wait_for(lambda: admin.get(budget)["status"]["disruptionsAllowed"] == 1, "the budget")
    tried = []

    def refuse_one(path):
        if "/eviction" in path:
            tried.append(path)
            return 403 if "web-1" in path else None
        return None

    with scheduler(on_write=refuse_one) as running:
        admin.create(pod("big", 2, priority="urgent"))
        assert "ml/web allows only 1 more evictions" in why(admin, "big", "Unschedulable")
        assert tried == []
        admin.delete(budget)
        wait_for(lambda: "ml/web-1 may not be evicted" in running.log, "the refusal")
        wait_for(lambda: running.api("plan")["evictions"] == [], "a new plan")
    assert len(tried) == 2
    assert all("dryRun=All" in path for path in tried)
    assert "nominatedNodeName" not in state(admin, "big")["status"]


def test_it_backs_out_when_another_scheduler_gave_out_the_same_device(admin, scheduler):
    admin.create(b.nvidia_class(), *dra_node("n1", 2), b.unallocated("ours"), pod("p", claims=["ours"]))
    rival = [b.claim("theirs", "gpu-0")]

    def get_there_first(path):
        if path.endswith("/ours/status") and rival:
            admin.create(rival.pop())

    with scheduler(on_write=get_there_first) as running:
        runs_on(admin, "p")
        assert count(running, "clashes") == 1
    assert claim_status(admin, "ours")["allocation"]["devices"]["results"][0]["device"] == "gpu-1"


def test_a_gang_is_not_begun_if_one_of_its_bindings_would_be_refused(admin, scheduler):
    admin.create(b.nvidia_class(), *dra_node("n1", 2), b.template("one"), *gang("g", 2, templates=["one"]))
    with scheduler(on_write=lambda path: 403 if "g-1/binding" in path else None):
        assert "403" in why(admin, "g-0", "SchedulerError")
    assert not any(each["status"] for each in admin.list("ResourceClaim"))
    assert not any(each["spec"].get("nodeName") for each in admin.list("Pod"))


def test_a_failed_reservation_is_rolled_back_and_a_lost_reply_is_looked_up(admin, scheduler):
    group, *members = gang("g", 2)
    for number, member in enumerate(members):
        member["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimName": f"c{number}"}]
    # These parameters are stored with a space in them, so the server refuses every patch of the claim's metadata.
    (unpatchable := b.unallocated("c1"))["spec"]["devices"]["config"] = [
        {"opaque": {"driver": b.NVIDIA, "parameters": {"a": 1}}}
    ]
    admin.create(b.nvidia_class(), *dra_node("n1", 2), b.unallocated("c0"), unpatchable, group, *members)
    verdict = [403]
    with scheduler(on_write=lambda path: verdict[0] if path.endswith("c1/status") else None):
        why(admin, "g-0", "SchedulerError")
        wait_for(lambda: not claim_status(admin, "c0"), "the rollback")
        verdict[0] = LOSE_REPLY
        assert (runs_on(admin, "g-0"), runs_on(admin, "g-1")) == ("n1", "n1")
    devices = {claim_status(admin, name)["allocation"]["devices"]["results"][0]["device"] for name in ("c0", "c1")}
    assert devices == {"gpu-0", "gpu-1"}


def test_a_short_gang_is_evicted_after_its_grace_unless_a_pod_has_succeeded(admin, scheduler):
    admin.create(gpu_node("n1", 4), *gang("broken", 2, 1), *gang("ending", 2, 1))
    with scheduler("--staleness-grace-period=1s") as running:
        for name in ("broken-0", "broken-1", "ending-0", "ending-1"):
            runs_on(admin, name)
        admin.patch(pod("ending-0"), {"status": {"phase": "Succeeded"}}, "/status")
        admin.delete(pod("broken-0"))
        wait_for(lambda: state(admin, "broken-1") is None, "the eviction")
        time.sleep(1.5)
        assert count(running, "evictions") == 1


def test_a_job_is_a_gang_in_the_queue_that_it_names(admin, scheduler):
    admin.create(gpu_node("n1", 2), queue("team", 4))
    job = b.job(3, {b.GPU: 1}, restartPolicy="Never", schedulerName="gpuledger")
    job["metadata"] |= {
        "labels": {"kai.scheduler/queue": "team"},
        "annotations": {"kai.scheduler/batch-min-member": "3"},
    }
    with scheduler():
        admin.create(job)
        name = wait_for(lambda: admin.list("Pod"), "the pods")[0]["metadata"]["name"]
        assert "Job ml/train needs 3 pods together, and there is room for 2" in why(admin, name, "Unschedulable")
        admin.create(gpu_node("n2", 1))
        assert sorted(runs_on(admin, each["metadata"]["name"]) for each in admin.list("Pod")) == ["n1", "n1", "n2"]


def test_queues_and_pod_groups_have_a_status_and_past_usage_outlasts_a_restart(admin, scheduler):
    usage = {"usageParams": {"windowSize": "10m"}}
    admin.create(gpu_node("n1", 4), queue("top", 4), queue("team", 4, parent="top"), shard(usageDBConfig=usage))
    admin.create(
        *gang("runs", 2, 1, limits={"cpu": "250m"}, spec={"queue": "team", "preemptibility": "non-preemptible"})
    )
    admin.create(*gang("waits", 5, 1, spec={"queue": "team"}))

    def status(obj):
        return admin.get(obj).get("status", {})

    def past_usage(running):
        return running.api("plan")["queues"][1]["pastUsage"]

    with scheduler() as running:
        held = {b.GPU: "2", "cpu": "500m"}
        wanted = {"allocated": held, "allocatedNonPreemptible": held, "requested": held | {b.GPU: "7"}}
        wait_for(lambda: status(queue("top")) == wanted | {"childQueues": ["team"]}, "the queue's status")
        wait_for(lambda: status(pod_group("runs"))["resourcesStatus"]["allocated"] == held, "the group's status")
        (condition,) = status(pod_group("waits"))["schedulingConditions"]
        assert "needs 5 pods together" in condition["reasons"][0]["message"]
        before = wait_for(lambda: past_usage(running), "some usage")
        running.process.terminate()
        running.process.wait()
    for each in pods("runs", 2):
        admin.delete(each)
    for each in pods("waits", 5):
        admin.delete(each)
    with scheduler() as running:
        wait_for(lambda: status(queue("team"))["allocated"] == {}, "the queue to be empty")
        assert past_usage(running) >= before
