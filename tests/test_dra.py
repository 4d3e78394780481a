"""Rules 2, 4, 5, 7 and 9 for devices that DRA drivers offer."""

from fractions import Fraction as F

import pytest

from tests import builders as b
from tests.builders import (
    GPU,
    NVIDIA,
    books,
    claim,
    codes,
    gpu,
    gpus,
    held,
    ledger,
    mig,
    node,
    pod,
    resource_slice,
    user,
)

TWO = (node(), resource_slice("n1", gpus(2)))


def test_a_shared_claim_is_held_once_and_split_among_its_bound_unfinished_pods():
    pods = [pod(name, claims=["c"]) for name in "abc"]
    pods += [pod("done", claims=["c"], phase="Succeeded"), pod("waiting", None, claims=["c"])]
    cluster = (*TWO, claim("c", "gpu-0"), *pods)
    assert books(*cluster) == (2, 1, 1, 0, 0)
    assert held(*cluster) == {"ml/a": F(1, 3), "ml/b": F(1, 3), "ml/c": F(1, 3)}
    assert ledger(*cluster).report().totals.pending == 0


def test_a_claim_with_no_pod_holds_its_devices_itself():
    cluster = (*TWO, claim("left", "gpu-0", namespace="old"), pod("same-name-elsewhere", claims=[]))
    assert held(*cluster, by="namespace") == {"old": 1}
    assert [(h.kind, h.name) for h in ledger(*cluster).who("n1").holders] == [("ResourceClaim", "old/left")]
    assert codes(*cluster) == ["unused-claim"]


def test_admin_access_holds_nothing():
    cluster = (*TWO, *user("watch", {"device": "gpu-0", "adminAccess": True}), *user("work", "gpu-0"))
    who = ledger(*cluster).who("n1")
    assert books(*cluster) == (2, 1, 1, 0, 0)
    assert [(each.name, each.allocated) for each in who.observers] == [("ml/watch", 0)]
    assert codes(*cluster) == []


@pytest.mark.parametrize(
    "status, metadata",
    [
        (b.generated("made"), {}),
        ({}, b.owned_by("Pod", "p", "u1") | {"annotations": {"resource.kubernetes.io/pod-claim-name": "t0"}}),
    ],
    ids=["through the status", "before the status is written"],
)
def test_a_generated_claim_is_found(status, metadata):
    user_pod = pod("p", templates=["t"], status=status, metadata={"uid": "u1"})
    assert held(*TWO, user_pod, claim("made", "gpu-0", metadata=metadata)) == {"ml/p": 1}


def test_a_claim_made_for_an_earlier_pod_of_the_same_name_is_not_this_pods():
    user_pod = pod("p", templates=["t"], status=b.generated("made"), metadata={"uid": "new"})
    cluster = (*TWO, user_pod, claim("made", "gpu-0", metadata=b.owned_by("Pod", "p", "old")))
    assert held(*cluster) == {"ml/made": 1}
    assert codes(*cluster) == ["missing-claim", "unused-claim"]


def test_a_status_with_no_claim_name_means_that_none_is_needed():
    result = ledger(*TWO, pod("p", templates=["t"], status={"resourceClaimStatuses": [{"name": "t0"}]})).report()
    assert (result.complete, result.totals.free) == (True, 2)


def test_a_pod_group_shares_one_claim_even_from_a_template():
    entry = {"name": "t0", "resourceClaimTemplateName": "t"}
    group = b.resource("scheduling.k8s.io/v1beta1", "PodGroup", "g", "ml", spec={"resourceClaims": [entry]})
    members = lambda on: [pod(name, on, templates=["t"], schedulingGroup={"podGroupName": "g"}) for name in "ab"]  # noqa: E731
    made = claim("g-t0", "gpu-0", metadata=b.owned_by("PodGroup", "g"))
    assert held(*TWO, group | {"status": b.generated("g-t0")}, made, *members("n1")) == {"ml/a": 0.5, "ml/b": 0.5}
    assert ledger(*TWO, b.nvidia_class(), b.template("t"), group, *members(None)).report().totals.pending == 1


@pytest.mark.parametrize("has_status", [True, False])
def test_an_extended_resource_served_by_dra_is_held_once(has_status):
    status = {"extendedResourceClaimStatus": {"resourceClaimName": "x", "requestMappings": [{"resourceName": GPU}]}}
    metadata = b.owned_by("Pod", "p") | {"annotations": {"resource.kubernetes.io/extended-resource-claim": "true"}}
    user_pod = pod("p", limits={GPU: 1, "amd.com/gpu": 1}, status=status if has_status else {})
    cluster = (node(units={"amd.com/gpu": 1}), TWO[1], user_pod, claim("x", "gpu-0", metadata=metadata))
    assert books(*cluster) == (3, 2, 1, 0, 0)
    assert codes(*cluster) == []


def test_a_nic_beside_a_gpu_does_not_count():
    nics = resource_slice("n1", [b.device("gpu-nic")], driver="dra.net")
    cluster = (*TWO, nics, *user("p", "gpu-0", {"driver": "dra.net", "device": "gpu-nic"}))
    assert books(*cluster) == (2, 1, 1, 0, 0)
    assert ledger(*cluster).who("n1").holders[0].devices == [f"{NVIDIA}/n1/gpu-0"]
    assert codes(*cluster) == []


def test_an_unknown_driver_is_reported_once_and_not_counted():
    slices = [resource_slice(name, [b.device("gpu-0")], driver="gpu.acme.example") for name in ("n1", "n2")]
    assert books(*slices) == (0, 0, 0, 0, 0)
    assert codes(*slices) == ["unknown-driver"]


def test_only_the_newest_generation_is_inventory():
    cluster = (resource_slice("n1", gpus(4), generation=9), resource_slice("n1", gpus(2), generation=10))
    cluster += (*user("kept", "gpu-0"), *user("lost", "gpu-3"))
    assert books(*cluster) == (2, 1, 1, 0, 0)
    assert codes(*cluster) == ["missing-device"]


def test_two_claims_on_one_exclusive_device_split_it():
    cluster = (*TWO, *user("a", "gpu-0"), *user("b", "gpu-0"))
    assert held(*cluster) == {"ml/a": 0.5, "ml/b": 0.5}
    assert codes(*cluster) == ["double-allocated"]


def taint_rule(selector, effect="NoSchedule", version="v1"):
    spec = {"taint": b.taint(effect=effect), "deviceSelector": selector}
    return b.resource(f"resource.k8s.io/{version}", "DeviceTaintRule", "rule", spec=spec)


@pytest.mark.parametrize(
    "objects, unavailable, found",
    [
        ([resource_slice("n1", [gpu(0), gpu(1, taints=[b.taint()])])], 1, []),
        ([resource_slice("n1", [gpu(0), gpu(1, taints=[b.taint(effect="NoExecute")])])], 1, []),
        ([resource_slice("n1", [gpu(0), gpu(1, taints=[b.taint(f"{NVIDIA}/xid", "None")])])], 0, []),
        ([resource_slice("n1", [gpu(0), gpu(1, taints=[b.taint(f"{NVIDIA}/xid")])])], 1, ["unhealthy-device"]),
        ([resource_slice("n1", gpus(2), of=2)], 2, ["incomplete-pool"]),
        ([resource_slice("n1", [gpu(0)], name="a"), resource_slice("n1", [gpu(1)], name="b")], 2, ["incomplete-pool"]),
        ([resource_slice("n1", [gpu(0), gpu(1), gpu(1)])], 2, ["incomplete-pool"]),
        ([TWO[1], node(unschedulable=True)], 2, []),
        ([TWO[1], node(ready="Unknown")], 2, []),
        ([TWO[1], node(taints=[b.taint()])], 0, []),
        ([*TWO, taint_rule({"device": "gpu-1"})], 1, []),
        ([*TWO, taint_rule({})], 2, []),
        ([*TWO, taint_rule(None)], 0, []),
        ([*TWO, taint_rule({"driver": "other"})], 0, []),
        ([*TWO, taint_rule({}, "None")], 0, []),
        ([*TWO, b.nvidia_class(), taint_rule({"deviceClassName": NVIDIA}, version="v1alpha3")], 2, []),
        ([*TWO, taint_rule({"selectors": b.selectors(f"device.attributes['{NVIDIA}'].uuid == 'GPU-0'")})], 1, []),
    ],
)
def test_what_cannot_be_handed_out_is_unavailable(objects, unavailable, found):
    assert books(*objects) == (2, 0, 2 - unavailable, unavailable, 0)
    assert codes(*objects) == found


def test_a_held_card_stays_allocated_whatever_is_wrong_with_it():
    cluster = (node(unschedulable=True), resource_slice("n1", [gpu(0, taints=[b.taint()])], of=2), *user("p", "gpu-0"))
    assert books(*cluster) == (1, 1, 0, 0, 0)


def test_a_missing_claim_puts_only_its_own_nodes_dra_cards_in_doubt():
    nodes = (node(units={"amd.com/gpu": 2}), TWO[1], resource_slice("n2", gpus(2)))
    cluster = (*nodes, claim("found", "gpu-0"), pod("p", limits={"amd.com/gpu": 1}, claims=["found", "lost"]))
    assert books(*cluster) == (6, 2, 3, 0, 1)
    assert not ledger(*cluster).report().complete
    assert codes(*cluster) == ["missing-claim"]


def test_a_class_resource_with_no_claim_is_a_missing_claim():
    assert books(*TWO, pod("p", limits={f"deviceclass.resource.kubernetes.io/{NVIDIA}": 1})) == (2, 0, 0, 0, 2)


class TestPartitions:
    def test_static_mig_leaves_the_rest_of_the_card_unavailable(self):
        cluster = (resource_slice("n1", [mig(0, "3g.20gb"), mig(0, "2g.10gb")]), *user("p", "gpu-0-mig-3g20gb-0"))
        assert books(*cluster) == (1, F(3, 7), F(2, 7), F(2, 7), 0)

    @pytest.mark.parametrize("model", ["NVIDIA A30", "NVIDIA RTX PRO 6000 Blackwell Server Edition"])
    def test_four_slice_cards(self, model):
        assert books(resource_slice("n1", [mig(0, "1g.24gb", at, model) for at in range(3)]))[2] == F(3, 4)

    def test_a_whole_card_listed_beside_its_instances_is_one_card(self):
        devices = [gpu(0, b.A100), mig(0, "3g.20gb"), mig(0, "4g.20gb")]
        assert books(resource_slice("n1", devices)) == (1, 0, 1, 0, 0)
        assert books(resource_slice("n1", devices), *user("p", "gpu-0")) == (1, 1, 0, 0, 0)
        assert books(resource_slice("n1", devices), *user("p", "gpu-0-mig-3g20gb-0")) == (1, F(3, 7), F(4, 7), 0, 0)

    @pytest.mark.parametrize("counters_apart", [False, True])
    @pytest.mark.parametrize(
        "taken, allocated, free",
        [
            ([], 0, 7),
            (["gpu-0"], 7, 0),
            (["gpu-0-mig-3g20gb-4"], 3, 4),
            # The last memory slice has no one-slice placement, so a 3g at the front strands a seventh.
            (["gpu-0-mig-3g20gb-0"], 3, 3),
            (["gpu-0-mig-3g20gb-0", "gpu-0-mig-3g20gb-4"], 6, 0),
            (["gpu-0-mig-1g5gb-1"], 1, 6),
        ],
    )
    def test_dynamic_mig_is_free_as_far_as_counters_allow(self, taken, allocated, free, counters_apart):
        devices, counters = b.dynamic_mig()
        slices = [resource_slice("n1", devices, counters=counters)]
        if counters_apart:
            slices = [resource_slice("n1", devices, of=2), resource_slice("n1", name="sets", counters=counters, of=2)]
        cluster = (*slices, *(user("p", *taken) if taken else ()))
        assert books(*cluster) == (1, F(allocated, 7), F(free, 7), F(7 - allocated - free, 7), 0)
        assert codes(*cluster) == []

    def test_counter_sets_of_one_name_in_different_slices_are_different_cards(self):
        devices = [[b.device(f"gpu-{n}", counters={"set": {"memory": 1}})] for n in range(2)]
        slices = [
            resource_slice("n1", each, name=each[0]["name"], counters={"set": {"memory": 1}}, of=2) for each in devices
        ]
        assert books(*slices, *user("p", "gpu-0")) == (2, 1, 1, 0, 0)

    def test_cards_that_share_a_budget_are_not_all_free(self):
        devices = [gpu(n, counters={"power": {"watts": 400}}) for n in range(3)]
        assert books(resource_slice("n1", devices, counters={"power": {"watts": 900}})) == (3, 0, 2, 1, 0)

    def test_overlapping_placements_in_use_are_overcommitted(self):
        devices, counters = b.dynamic_mig()
        users = (*user("a", "gpu-0-mig-1g5gb-0"), *user("b", "gpu-0-mig-2g10gb-0"))
        assert codes(resource_slice("n1", devices, counters=counters), *users) == ["overcommitted"]

    def test_a_passthrough_twin_is_the_same_card(self):
        twin = b.device("gpu-vfio-0", {"type": "vfio", "uuid": "made-up", b.PCI: "0000:10:00.0"})
        slice_ = resource_slice("n1", [gpu(0), twin])
        assert books(slice_) == (1, 0, 1, 0, 0)
        assert books(slice_, *user("vm", "gpu-vfio-0")) == (1, 1, 0, 0, 0)
        assert books(resource_slice("n1", [gpu(0, taints=[b.taint(f"{NVIDIA}/gpu-lost")]), twin])) == (1, 0, 0, 1, 0)
        both = (slice_, *user("vm", "gpu-vfio-0"), *user("p", "gpu-0"))
        assert held(*both) == {"ml/vm": 0.5, "ml/p": 0.5}
        assert codes(*both) == ["overcommitted"]


class TestConsumable:
    @pytest.mark.parametrize(
        "shares, parts, found",
        [
            ([{"memory": 10}, {"memory": 20}], [F(1, 4), F(1, 2)], []),
            # Together they take 3/4 of the cores, which is divided as 1/2 to 5/8.
            ([{"memory": 20, "cores": 10}, {"memory": 4, "cores": 50}], [F(1, 3), F(5, 12)], []),
            ([{"memory": 30, "cores": 1}, {"memory": 1, "cores": 60}], [F(31, 80), F(31, 80)], []),
            ([{"memory": 10}, {"memory": 0}], [F(1, 2), F(1, 2)], []),
            ([{"memory": 40}, {"memory": 20}], [F(2, 3), F(1, 3)], ["overcommitted"]),
            ([{f"{NVIDIA}/memory": 10}], [F(1, 4)], []),
        ],
    )
    def test_shares(self, shares, parts, found):
        cluster = [resource_slice("n1", [gpu(0, capacity={"memory": 40, "cores": 80}, shared=True)])]
        for at, taken in enumerate(shares):
            cluster += user(f"p{at}", b.share("gpu-0", str(at), **taken))
        assert list(held(*cluster).values()) == parts
        assert books(*cluster) == (1, sum(parts), 1 - sum(parts), 0, 0)
        assert codes(*cluster) == found

    def test_a_remainder_too_small_for_any_share_is_unavailable(self):
        memory = {"value": "40", "requestPolicy": {"default": "16", "validValues": ["16", "32"]}}
        slice_ = resource_slice("n1", [gpu(0, capacity={"memory": memory}, shared=True)])
        assert books(slice_, *user("p", b.share("gpu-0", memory=32))) == (1, F(4, 5), 0, F(1, 5), 0)


class TestDevicesThatSeveralNodesReach:
    POOL = resource_slice(None, gpus(2), pool="rack", allNodes=True)

    def test_they_count_once_and_show_on_their_holders_node(self):
        cluster = (
            node("n1"),
            node("n2"),
            self.POOL,
            pod("p", "n2", claims=["c"]),
            claim("c", "gpu-0", on=None, pool="rack"),
        )
        assert books(*cluster) == (2, 1, 1, 0, 0)
        assert [len(ledger(*cluster).who(name).holders) for name in ("n1", "n2")] == [0, 1]

    def test_they_are_unavailable_only_if_every_such_node_is(self):
        assert books(node("n1", unschedulable=True), node("n2"), self.POOL)[2] == 2
        assert books(node("n1", unschedulable=True), self.POOL)[3] == 2

    def test_a_missing_claim_within_reach_puts_them_in_doubt(self):
        assert books(node(), self.POOL, pod("p", claims=["lost"])) == (2, 0, 0, 0, 2)

    def test_each_device_may_name_its_own_node(self):
        devices = [gpu(0, nodeName="n1"), gpu(1, nodeSelector=b.only_node("n2"))]
        rows = ledger(resource_slice(None, devices, pool="rack", perDeviceNodeSelection=True)).report(by="node").rows
        assert [(row.name, row.gpus) for row in rows] == [("n1", 1), ("n2", 1)]


@pytest.mark.parametrize("version", ["v1beta1", "v1beta2"])
def test_older_api_versions_give_the_same_result(version):
    cluster = [b.nvidia_class(), *TWO, *user("p", "gpu-0"), b.template("t", b.ask(2), [b.ask(1), b.ask(3)])]
    cluster += [pod("waiting", None, templates=["t"]), b.unallocated("u", b.ask(4)), pod("too", None, claims=["u"])]
    expected = ledger(*cluster).report(by="pod")
    older = []
    for each in cluster:
        each = each | {"apiVersion": each["apiVersion"].replace("k8s.io/v1", f"k8s.io/{version}")}
        spec = each["spec"].get("spec", each["spec"])
        if version == "v1beta1" and each["kind"] == "ResourceSlice":
            each["spec"] = spec | {"devices": [{"name": d["name"], "basic": d} for d in spec["devices"]]}
        elif version == "v1beta1" and each["kind"].startswith("ResourceClaim"):
            spec["devices"]["requests"] = [r.pop("exactly", {}) | r for r in spec["devices"]["requests"]]
        older.append(each)
    assert expected.totals.pending == 9
    assert ledger(*older).report(by="pod") == expected
