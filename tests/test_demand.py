"""Rule 10, and `size`."""

from fractions import Fraction as F

import pytest

from gpuledger import InputError
from tests import builders as b
from tests.builders import GPU, NVIDIA, ask, ledger, node, pod, resource_slice, template

ALL = {"allocationMode": "All"}
PROFILE = f"device.attributes['{NVIDIA}'].profile == '%s'"
MEMORY = {"value": "40Gi", "requestPolicy": {"default": "10Gi", "validRange": {"min": "5Gi", "step": "5Gi"}}}
CLASSES = (
    b.nvidia_class(),
    b.nvidia_class("mig", "mig"),
    b.device_class("gpu-fabric", "device.driver == 'dra.net'"),
    b.device_class("fast", 'device.driver == "gpu.amd.com"'),
    b.device_class("anything"),
    b.device_class("by-pattern", "device.driver.startsWith('tpu.')"),
    b.device_class("always", "true"),
)
CLUSTER = (
    *CLASSES,
    resource_slice("n1", [b.gpu(0), b.mig(1, "3g.20gb"), b.mig(1, "1g.5gb")]),
    resource_slice("n1", [b.device("nic")], driver="dra.net"),
)


def pending(*objects):
    return ledger(*objects).report().totals.pending


def size(*manifest, cluster=CLUSTER):
    (row,) = b.ask_about("size", manifest, *cluster).workloads
    return row


def numbers(row):
    return row.replicas, row.pods_per_replica, row.gpus_per_replica, row.shared_gpus, row.total_gpus


@pytest.mark.parametrize(
    "asks, gpus",
    [
        ([ask()], 1),
        ([ask(2), ask(3)], 5),
        ([ask(2, "mig")], F(6, 7)),
        ([ask(2, "mig", PROFILE % "1g.5gb")], F(2, 7)),
        ([ask(2, "mig", PROFILE % "none such")], 2),
        ([ask(2, where=f"device.attributes['{NVIDIA}'].typo == 1")], 2),
        ([[ask(1), ask(4, "mig"), ask(9, "gpu-fabric")]], F(12, 7)),
        ([ask(**ALL)], 1),
        ([ask(3, adminAccess=True)], 0),
        ([ask(1), ask(4, "gpu-fabric")], 1),
        ([ask(1), ask(4, "no-such-class")], 1),
        ([ask(2, "fast")], 2),
        ([ask(2, "by-pattern")], 2),
        ([ask(2, "always", "device.driver == 'absent.example'")], 0),
        ([ask(2, "anything", "device.driver == 'dra.net'")], 0),
        ([ask(2, "anything", "device.driver == 'gpu.intel.com'")], 2),
        ([ask(2, "anything", "device.driver == 'absent.example'")], 0),
    ],
)
def test_a_request_counts_as_the_largest_share_that_could_serve_it(asks, gpus):
    assert pending(*CLUSTER, template("t", *asks), pod("p", None, templates=["t"])) == gpus


@pytest.mark.parametrize("asked, gpus", [({}, F(1, 4)), ({"memory": "11Gi"}, F(3, 8)), ({"memory": "41Gi"}, 1)])
def test_a_request_for_part_of_a_device_is_rounded_up(asked, gpus):
    slice_ = resource_slice("n1", [b.gpu(0, capacity={"memory": MEMORY}, shared=True)])
    request = ask(capacity={"requests": asked})
    assert pending(*CLASSES, slice_, template("t", request), pod("p", None, templates=["t"])) == gpus


def test_an_unallocated_claim_is_pending_once():
    pods = [pod(name, None, claims=["c"]) for name in "ab"] + [pod("done", None, claims=["c"], phase="Failed")]
    rows = ledger(*CLUSTER, b.unallocated("c", ask(3)), b.unallocated("unused"), *pods).report(by="pod").rows
    assert [(row.name, row.pending) for row in rows] == [("ml/a", 1.5), ("ml/b", 1.5)]


def test_what_cannot_be_resolved_costs_only_its_own_part_and_a_warning():
    result = ledger(*CLUSTER, pod("p", None, {GPU: 2}, templates=["lost"], claims=["gone"])).report()
    assert (result.totals.pending, result.complete) == (2, True)
    assert [warning.split(" was")[0] for warning in result.warnings] == [
        "ResourceClaim ml/gone",
        "ResourceClaimTemplate ml/lost",
    ]


SLICED = node("t4", {GPU: 4}, b.nvidia_labels(count=1, replicas=4))


@pytest.mark.parametrize(
    "cluster, limits, gpus",
    [
        ([SLICED], {GPU: 2}, F(1, 2)),
        ([SLICED, node("whole", {GPU: 1})], {GPU: 2}, 2),
        ([SLICED, b.nvidia_class(extendedResourceName=GPU)], {GPU: 2}, F(1, 2)),
        ([SLICED, b.nvidia_class(extendedResourceName=GPU), CLUSTER[-2]], {GPU: 2}, 2),
        (
            [],
            {GPU: 2, "nvidia.com/mig-2g.10gb": 1, "amd.com/cpx_nps4": 4, "nvidia.com/gpumem": 9},
            2 + F(2, 7) + F(1, 2),
        ),
        (CLUSTER, {"deviceclass.resource.kubernetes.io/mig": 2}, F(6, 7)),
        (CLUSTER, {"deviceclass.resource.kubernetes.io/gpu-fabric": 2}, 0),
        ([b.nvidia_class(extendedResourceName="our.example/card")], {"our.example/card": 2}, 2),
    ],
)
def test_extended_resources(cluster, limits, gpus):
    assert pending(*cluster, pod("p", None, limits)) == gpus


@pytest.mark.parametrize(
    "workload, expected",
    [
        (pod("p", None, {GPU: 2}), (1, 1, 2, 0, 2)),
        (b.deployment(3, {GPU: 2}), (3, 1, 2, 0, 6)),
        (b.deployment(None, {GPU: 2}, kind="StatefulSet"), (1, 1, 2, 0, 2)),
        (b.deployment(0, {GPU: 2}), (0, 1, 2, 0, 0)),
        (b.deployment(3, templates=["two"], claims=["one", "one"]), (3, 1, 2, 1, 7)),
        (b.job(4, {GPU: 2}, completions=100), (1, 4, 8, 0, 8)),
        (
            b.resource("batch/v1", "CronJob", "c", spec={"jobTemplate": {"spec": b.job_spec(2, {GPU: 1})}}),
            (1, 2, 2, 0, 2),
        ),
        (b.job_set(workers=(3, b.job_spec(2, {GPU: 4}))), (3, 2, 8, 0, 24)),
        (b.job_set(driver=(1, b.job_spec(1)), workers=(3, b.job_spec(2, {GPU: 4}))), (1, 7, 24, 0, 24)),
        (b.leader_worker_set(2, 4, b.pod_template({GPU: 2})), (2, 4, 8, 0, 16)),
        (b.leader_worker_set(2, 3, b.pod_template(templates=["two"]), b.pod_template()), (2, 3, 4, 0, 8)),
        (b.leader_worker_set(2, 3, b.pod_template(claims=["one"]), b.pod_template(claims=["one"])), (2, 3, 0, 1, 1)),
        (b.leader_worker_set(2, 1, b.pod_template(templates=["lost"]), b.pod_template({GPU: 1})), (2, 1, 1, 0, 2)),
    ],
)
def test_size(workload, expected):
    assert numbers(size(workload, template("two", ask(2)), b.unallocated("one"))) == expected


@pytest.mark.parametrize(
    "spec, request_, expected, reason",
    [
        ({"templates": ["t"]}, ask(**ALL), (None, 0, None), "All"),
        ({"templates": ["t"]}, [ask(1), ask(**ALL)], (None, 0, None), "All"),
        ({"templates": ["t"]}, ask(of="lost"), (None, 0, None), "DeviceClass lost"),
        ({"templates": ["t"]}, ask(allocationMode="Some"), (None, 0, None), "Some"),
        ({"templates": ["t"]}, ask(where="1 +"), (None, 0, None), "cannot be read"),
        ({"templates": ["lost"]}, ask(), (None, 0, None), "ResourceClaimTemplate ml/lost"),
        ({"claims": ["lost"], "templates": ["t"]}, ask(), (1, None, None), "ResourceClaim ml/lost"),
        ({"limits": {GPU: "500m"}}, ask(), (None, 0, None), "whole number"),
    ],
)
def test_size_says_why_it_cannot_tell(spec, request_, expected, reason):
    row = size(b.deployment(2, **spec), template("t", request_))
    assert numbers(row)[2:] == expected
    assert reason in row.reason


def test_all_of_something_else_leaves_the_size_known():
    assert size(b.deployment(2, templates=["t"]), template("t", ask(), ask(of="gpu-fabric", **ALL))).total_gpus == 2


def test_the_manifests_template_stands_before_the_clusters():
    row = size(b.deployment(1, templates=["t"]), template("t", ask(4)), cluster=(*CLUSTER, template("t", ask(1))))
    assert row.total_gpus == 4


def test_an_allocated_claim_counts_as_what_it_was_given():
    cluster = (*CLUSTER, b.claim("c", "gpu-1-mig-1g5gb-0", asks=[ask(of="mig")]))
    assert size(b.deployment(2, claims=["c"]), cluster=cluster).shared_gpus == F(1, 7)


def test_a_workload_given_twice_is_sized_once():
    assert size(b.deployment(2, {GPU: 1}), b.deployment(2, {GPU: 1})).total_gpus == 2


def test_a_mistyped_field_of_a_request_is_named():
    result = b.ask_about("size", [b.deployment(2, templates=["t"]), template("t", ask(cuont=4))], *CLUSTER)
    assert "has the field spec.spec.devices.requests[0].exactly.cuont" in result.warnings[0]


def test_a_workloads_own_pods_are_not_sized_again():
    assert size(b.job(1, {GPU: 1}), pod("p", limits={GPU: 1}, metadata=b.owned_by("Job", "train"))).kind == "Job"


@pytest.mark.parametrize(
    "manifest, cause",
    [
        (template("t"), "has no workload"),
        (b.resource("acme.example/v1", "Bot", "d", spec=b.pod_spec()), "Bot default/d .* is of an unknown kind"),
        (b.resource("apps/v1", "Deployment", "d"), "Deployment default/d has no pod template"),
        (b.deployment(-1), "spec.replicas"),
    ],
)
def test_a_manifest_with_nothing_to_size_is_bad_input(manifest, cause):
    with pytest.raises(InputError, match=f"manifest.json: .*{cause}"):
        size(manifest)
