"""What `why` says. Whether its verdicts are right is mostly for the comparisons with kube-scheduler and brute force."""

import json

import pytest

import gpuledger
from tests import builders as b
from tests.builders import GPU, NVIDIA, ask, gpu, gpus, node, pod, resource_slice, user
from tests.random_clusters import HOST, REQUIRED, ZONE, Generator

ATTRIBUTES = f"device.attributes['{NVIDIA}']"
CLASSES = (b.nvidia_class(), b.nvidia_class("mig", "mig"))
TWO = (node(), resource_slice("n1", gpus(2)))
DYNAMIC = resource_slice("n1", b.dynamic_mig()[0], counters=b.dynamic_mig()[1])
SHARED = resource_slice("n1", [gpu(0, shared=True)])
TERM = {"topologyKey": HOST, "labelSelector": {"matchLabels": {"app": "x"}}}
X = {"metadata": {"labels": {"app": "x"}}}


def waiting(*asks, constraints=(), **spec):
    return b.template("t", *asks, constraints=constraints), pod("p", None, templates=["t"], **spec)


def why(*objects):
    return b.ledger(*CLASSES, *objects).why("ml/p")


def with_volume(*objects):
    return *objects, pod("p", None, volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}])


# code: (objects, part of the message, part of the advice)
REFUSALS = {
    "no-device-matches": ((*TWO, *waiting(ask(where=f"{ATTRIBUTES}.productName == 'H100'"))), f"the nearest is '{b.H100}'", "Select"),
    "too-few-devices": ((*TWO, *waiting(ask(3))), "more than 2", "at most 2"),
    "device-too-small": ((*TWO, *waiting(ask(capacity={"requests": {"memory": "90Gi"}}))), "90Gi memory", "80Gi"),
    "devices-in-use": (
        (*TWO, node("n2"), resource_slice("n2", gpus(2)), *user("a", "gpu-0"), *user("b", "gpu-0", on="n2"), *waiting(ask(2))),
        "2 are free, but at most 1 on one node",
        "Free 1 on n1, from ml/a, or ask for 1",
    ),
    "capacity-in-use": (
        (node(), SHARED, *user("a", b.share("gpu-0", memory="60Gi")), *waiting(ask(capacity={"requests": {"memory": "30Gi"}}))),
        "at most 20Gi left",
        "Free 10Gi on gpu.nvidia.com/n1/gpu-0, from ml/a",
    ),
    "partition-conflict": ((node(), DYNAMIC, *user("a", "gpu-0-mig-1g5gb-3"), *waiting()), "gpu-0-mig-1g5gb-3 took", "ml/a"),
    "device-taint": ((node(), resource_slice("n1", [gpu(0, taints=[b.taint("xid")])]), *waiting()), "xid:NoSchedule", "tolerate"),
    "incomplete-pool": ((node(), resource_slice("n1", gpus(1), of=2), *waiting()), "pool gpu.nvidia.com/n1", "driver"),
    "constraint": ((*TWO, *waiting(ask(2), constraints=[{"matchAttribute": f"{NVIDIA}/uuid"}])), "the same", "drop"),
    "requests-compete": ((*TWO, *waiting(ask(2), ask(1))), "they need 3 of the same 2", "1 fewer"),
    "selector-error": ((*TWO, *waiting(ask(where=f"{ATTRIBUTES}.model == 'x'"))), 'no such key: "model"', "productName"),
    "allocation-error": ((*TWO, *waiting(ask(33))), "Kubernetes allows 32", ""),
    "no-device-of-class": ((node(units={GPU: 1}), *waiting()), "device plugin only", f"Ask for {GPU}"),
    "resource-not-offered": ((*TWO, pod("p", None, {GPU: 1})), "through DRA only", "extendedResourceName"),
    "resource-too-small": ((node(), pod("p", None, {"memory": "1Ti"})), "has 512Gi", "at most 512Gi"),
    "resource-in-use": ((node(), pod("a", "n1", {"cpu": "63500m"}), pod("p", None, {"cpu": 1})), "0.5 is free", "ml/a"),
    "missing-class": ((*TWO, *waiting(ask(of="gpu.nvidia.org"))), f"the nearest is {NVIDIA}", ""),
    "missing-template": ((*TWO, waiting()[1]), "ResourceClaimTemplate ml/t was not found", ""),
    "missing-claim": ((*TWO, pod("p", None, claims=["c"])), "ResourceClaim ml/c", ""),
    "claim-unusable": (
        (node(), resource_slice("n1", [gpu(0, taints=[b.taint(effect="NoExecute")])]), b.claim("c", "gpu-0"), pod("p", None, claims=["c"])),
        "NoExecute",
        "",
    ),
    "allocated-elsewhere": ((*TWO, b.claim("c", "gpu-0", on="n9"), pod("p", None, claims=["c"])), "for n9", ""),
    "scheduling-gate": ((node(), pod("p", None, schedulingGates=[{"name": "kueue"}])), "kueue", ""),
    "cordoned": ((node(unschedulable=True), pod("p", None)), "cordoned", "kubectl uncordon n1"),
    "node-taint": ((node(ready="False"), pod("p", None)), "not-ready", "toleration"),
    "node-selector": ((node(labels={ZONE: "eu-1a"}), pod("p", None, nodeSelector={ZONE: "eu-1"})), "nearest value is eu-1a", ""),
    "node-affinity": ((node(), pod("p", None, affinity={"nodeAffinity": {REQUIRED: b.only_node("n9")}})), "metadata.name=n9", ""),
    "host-port": (
        (node(), *(pod(n, on, hostNetwork=True, containers=[b.container(ports=[{"containerPort": 80}])]) for n, on in (("a", "n1"), ("p", None)))),
        "80/TCP is taken, on n1 by ml/a",
        "",
    ),
    "pod-affinity": ((node(), pod("p", None, affinity={"podAffinity": {REQUIRED: [TERM]}})), "app=x", ""),
    "pod-anti-affinity": ((node(), pod("a", **X), pod("p", None, affinity={"podAntiAffinity": {REQUIRED: [TERM]}})), "app=x", ""),
    "repelled": ((node(), pod("a", affinity={"podAntiAffinity": {REQUIRED: [TERM]}}), pod("p", None, **X)), "app=x", ""),
    "topology-spread": ((node(), pod("a", **X), pod("p", None, topologySpreadConstraints=[TERM | {"minDomains": 2}], **X)), "skew of 2", "to 2"),
    "missing-volume": (with_volume(node()), "ml/data was not found", "add pvc,pv"),
    "volume-unusable": (with_volume(node(), b.volume_claim("data")), "is not bound", ""),
    "volume-binding": (with_volume(node(), b.storage_class("c", "kubernetes.io/no-provisioner"), b.volume_claim("data", of="c")), "neither", ""),
    "volume-node-affinity": (with_volume(node(), b.volume("v", reach=b.only_node("n9")), b.volume_claim("data", volume="v")), "n9", ""),
    "disk-in-use": ((node(), *(pod(n, on, volumes=[{"name": "d", "iscsi": {"iqn": "i"}}]) for n, on in (("a", "n1"), ("p", None)))), "ml/a", ""),
    "no-nodes": ((pod("p", None),), "no nodes", ""),
}  # fmt: skip


@pytest.mark.parametrize("code", REFUSALS)
def test_a_reason_names_the_step_the_shortfall_and_what_would_help(code):
    objects, message, advice = REFUSALS[code]
    result = why(*objects)
    (reason,) = result.reasons
    assert (result.schedulable, result.nodes, reason.code) == (False, [], code)
    assert message in reason.message
    assert advice in reason.advice


def test_a_pod_is_not_refused_for_what_it_does_not_ask_for():
    overfull = (node(units={GPU: 1}), pod("a", limits={GPU: 3, "memory": "9Ti"}))
    assert why(*overfull, pod("p", None, {"cpu": 1, GPU: 0})).nodes == ["n1"]


def test_a_selector_error_on_one_candidate_rules_out_every_node():
    cluster = (*TWO, node("n2"), resource_slice("n2", [gpu(0, attributes={"new": True})]))
    request = ask(where=f"{ATTRIBUTES}.new")
    assert [(each.code, each.nodes) for each in why(*cluster, *waiting(request)).reasons] == [
        ("selector-error", ["n1", "n2"])
    ]
    assert why(*cluster, *waiting(request, nodeSelector={HOST: "n2"})).nodes == ["n2"]


def test_an_init_container_reuses_the_devices_of_an_extended_resource():
    serving = b.nvidia_class(extendedResourceName=GPU)
    fits = [
        why(*TWO, serving, pod("p", None, {GPU: 1}, initContainers=[b.container({GPU: n})])).schedulable for n in (2, 3)
    ]
    assert fits == [True, False]


def test_list_attributes_match_on_a_common_value():
    def fits(*lists):
        devices = [gpu(at, attributes={"links": {"ints": values}}) for at, values in enumerate(lists)]
        return why(
            node(), resource_slice("n1", devices), *waiting(ask(3), constraints=[{"matchAttribute": f"{NVIDIA}/links"}])
        ).schedulable

    assert (fits([1, 2], [2, 3], [2]), fits([1, 2], [2, 3], [1, 3])) == (True, False)


@pytest.mark.parametrize(
    "objects, cause",
    [
        ((*TWO, *waiting(ask(derivedAttributes=["x"]))), "requests[0].exactly.derivedAttributes"),
        (
            (node(), resource_slice("n1", [gpu(0, compatibilityGroups=["x"])]), *waiting()),
            "devices[0].compatibilityGroups",
        ),
        ((*TWO, *waiting(ask(allocationMode="Most"))), "allocationMode Most"),
        ((*TWO, *waiting(ask(where="type(ip('::1')) == net.IP"))), "cannot run the selector"),
        ((*TWO, pod("a", claims=["lost"]), *waiting()), "names a claim that was not found"),
        ((*TWO, pod("a", containers=1), *waiting()), "not every Pod could be read"),
    ],
)
def test_cannot_tell(objects, cause, run, save):
    result = run("why", "ml/p", "-f", save([*CLASSES, *objects]), "-o", "json")
    data = json.loads(result.stdout)
    assert (result.exit_code, data["schedulable"]) == (4, None)
    assert cause in data["reasons"][0]["message"]


def test_a_search_that_would_not_end_runs_out_of_budget():
    """Eleven pairs of devices on a common link, from two odd groups that have no link between them."""
    groups = (range(11), range(11, 22))
    links = {at: [min(at, to) * 99 + max(at, to) for to in group if to != at] for group in groups for at in group}
    devices = [gpu(at, attributes={"links": {"ints": values}}) for at, values in links.items()]
    constraints = [{"matchAttribute": f"{NVIDIA}/links", "requests": [f"r{at}"]} for at in range(11)]
    result = why(node(), resource_slice("n1", devices), *waiting(*[ask(2)] * 11, constraints=constraints))
    assert (result.schedulable, "ran out of steps" in result.reasons[0].message) == (None, True)


def test_with_no_pod_named_every_waiting_gpu_pod_is_summed_up(run, save):
    pods = [pod(f"p{at}", None, templates=["t"]) for at in range(3)] + [
        pod("cpu", None),
        pod("one", None, templates=["u"]),
    ]
    path = save([*CLASSES, *TWO, b.template("t", ask(3)), b.template("u"), *pods])
    result = run("why", "-f", path)
    assert (result.exit_code, "too-few-devices: ml/p0, ml/p1 and ml/p2" in result.stdout) == (1, True)
    rows = json.loads(run("why", "-f", path, "-o", "json").stdout)["pods"]
    assert [(row["name"], row["schedulable"]) for row in rows] == [
        ("ml/one", True),
        *((f"ml/p{at}", False) for at in range(3)),
    ]


def test_pods_that_are_not_waiting(run, save):
    path = save([node(), pod("running"), pod("waiting", None)])
    assert "is bound to n1" in run("why", "running", "-n", "ml", "-f", path).stdout
    result = run("why", "ml/wating", "-f", path)
    assert (result.exit_code, "did you mean ml/waiting?" in result.stderr) == (2, True)


@pytest.mark.parametrize("seed", range(6))
def test_a_snapshot_gives_the_same_verdicts_even_anonymized(seed, run, save):
    generator = Generator(seed)
    path = save(generator.cluster(nodes=6, pods=30))

    def verdicts(file):
        return sorted(
            str((each.schedulable, each.fitting_nodes, each.code)) for each in gpuledger.load(file).pending().pods
        )

    assert verdicts(save(run("snapshot", "--anonymize", "-f", path).stdout, "saved.json")) == verdicts(path)


class TestUnservable:
    def findings(self, *objects):
        found = b.ledger(*CLASSES, *objects).check().findings
        return [(each.kind, each.object) for each in found if each.code == "unservable-request"]

    def test_a_plugin_request_on_a_dra_cluster_is_reported_once_for_its_workload(self):
        pods = [pod(name, None, {GPU: 1}, metadata=b.owned_by("Job", "old")) for name in "ab"]
        assert self.findings(*TWO, *pods) == [("Job", "ml/old")]
        assert self.findings(*TWO, *pods, b.nvidia_class(extendedResourceName=GPU)) == []

    def test_a_manifest_that_claims_on_a_plugin_cluster(self):
        assert self.findings(node(units={GPU: 1}), b.template("t"), b.deployment(1, templates=["t"])) == [
            ("Deployment", "ml/app")
        ]

    def test_a_full_or_cordoned_cluster_is_no_such_case(self):
        assert self.findings(node(units={GPU: 1}, unschedulable=True), pod("p", None, {GPU: 9})) == []


def test_the_summary_tells_a_claim_that_is_being_deleted_from_its_twin(run, save):
    going = b.unallocated("c1", ask(), metadata={"deletionTimestamp": "2026-01-01T00:00:00Z"})
    pods = [pod(f"p{at}", None, claims=[f"c{at}"]) for at in (1, 2)]
    path = save([*CLASSES, *TWO, going, b.unallocated("c2", ask()), *pods])
    rows = json.loads(run("why", "-f", path, "-o", "json").stdout)["pods"]
    assert {row["name"]: row["schedulable"] for row in rows} == {"ml/p1": False, "ml/p2": True}


def test_one_side_of_an_or_is_not_blamed():
    either = f"({ATTRIBUTES}.productName == 'B200' || {ATTRIBUTES}.productName == '{b.H100}')"
    (reason,) = why(*TWO, *waiting(ask(where=f"{either} && {ATTRIBUTES}.type == 'mig'"))).reasons
    assert "type is gpu" in reason.message
    assert "nearest" not in reason.message
