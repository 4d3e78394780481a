"""What we do not know is never free."""

import json

import pytest

import gpuledger
from gpuledger.catalog.unknown import suggests_accelerator
from tests import builders as b
from tests.builders import GPU, ask_about, books, codes, node, pod, resource_slice, user

ODD = "example.com/vgpu-core"
ONE = [b.deployment(1, {GPU: 1})]


@pytest.mark.parametrize(
    "name",
    [ODD, "tencent.com/vcuda-core", "huawei.com/Ascend910", "cambricon.com/mlu", "hygon.com/dcunum", "nvidia.com/a100"],
)
def test_an_unknown_resource_that_is_held_makes_the_known_cards_unknown(name):
    hardware = node(units={GPU: 2, name: 200})
    assert (books(hardware), codes(hardware)) == ((2, 0, 2, 0, 0), ["unknown-resource"])
    cluster = hardware, pod("p", limits={name: 1})
    assert (books(*cluster), b.ledger(*cluster).report().complete) == ((2, 0, 0, 0, 2), False)
    assert ask_about("fit", ONE, *cluster).fits is None
    assert ask_about("size", [b.deployment(1, {name: 1})], *cluster).workloads[0].total_gpus is None
    ignoring = {"catalog": f"version: 1\nignore: {{resources: [{name}]}}"}
    assert (books(*cluster, **ignoring), codes(*cluster, **ignoring)) == ((2, 0, 2, 0, 0), [])


@pytest.mark.parametrize(
    "name",
    [
        *(
            "nvidia.com/hostdev",
            "rdma/gpu_rail0",
            "nvidia.com/sriov_rdma",
            "vpc.amazonaws.com/efa",
            "example.com/input",
        ),
        *("gpu.intel.com/i915_monitoring", "gpu.intel.com/millicores", "devices.kubevirt.io/kvm", "hugepages-1Gi"),
    ],
)
def test_other_resources_raise_no_doubt(name):
    assert not suggests_accelerator(name)


def test_cards_that_a_refused_list_of_taint_rules_could_have_tainted_are_unknown():
    gap = {"apiVersion": "gpuledger/v1", "kind": "Gap", "spec": {"message": "refused", "kind": "DeviceTaintRule"}}
    assert books(node(), resource_slice("n1", b.gpus(2)), node("n2", {GPU: 1}), gap) == (3, 0, 1, 0, 2)


def real(name="n1", units=None, uid=""):
    made = node(name, units)
    made["status"]["nodeInfo"], made["metadata"]["uid"] = {"kubeletVersion": "v1.34.1"}, uid
    return made


@pytest.mark.parametrize("namespaces, unknown", [([], 6), (["ml"], 6), (["kube-system"], 0), (["ml", "web"], 0)])
def test_a_dump_of_real_nodes_needs_the_pods_of_every_namespace(run, save, namespaces, unknown):
    pods = [pod("p", namespace=each) for each in namespaces]
    path = save([real(units={GPU: 4}), real("n2"), resource_slice("n2", b.gpus(2)), *pods])
    for each in (path, save(run("snapshot", "-f", path).stdout, "snapshot.json")):
        report = gpuledger.load(each).report()
        assert (report.totals.unknown, report.complete) == (unknown, not unknown)
        assert ("kubectl get pods,resourceclaims -A" in "".join(report.warnings)) == bool(unknown)


def test_a_snapshot_with_no_pods_is_whole(save):
    stored = b.as_list(real(units={GPU: 4})) | {"schemaVersion": 1}
    assert gpuledger.load(save(json.dumps(stored))).report().totals.free == 4


def dump(site, pod_uid, node_name=None):
    name = node_name or f"{site}-1"
    return [real(name, {GPU: 8}, site), pod("dns", name, namespace="kube-system", metadata={"uid": pod_uid})]


@pytest.mark.parametrize("shape", ["two files", "one node name", "a file for each kind", "one file"])
def test_two_clusters_are_refused(run, save, shape):
    east, west = (dump(site, site, "worker" if shape == "one node name" else None) for site in ("east", "west"))
    files = {"east.json": east, "west.json": west}
    if shape == "a file for each kind":
        files = {"a.json": east[:1], "b.json": west[:1], "east.json": east[1:], "west.json": west[1:]}
    elif shape == "one file":
        files = {"east.json-and-west.json": east + west}
    result = run("report", *(word for name, objects in files.items() for word in ("-f", save(objects, name))))
    assert result.exit_code == 2
    assert all(word in result.stderr for word in ("east.json", "west.json", "two clusters"))


def test_one_cluster_at_two_times_is_one(save):
    later = [*dump("east", "made again"), real("east-2", {GPU: 8}, "new")]
    assert gpuledger.load(save(dump("east", "a"), "a.json"), save(later, "b.json")).report().totals.gpus == 16
    assert gpuledger.load(save(dump("east", "a") + later)).report().totals.gpus == 16


@pytest.mark.parametrize("flag", ["--context", "--kubeconfig"])
def test_a_second_cluster_does_not_replace_the_first(run, flag):
    result = run("why", flag, "east", flag, "west")
    assert (result.exit_code, "read one cluster at a time" in result.stderr) == (2, True)


def test_a_held_partition_that_is_no_longer_listed_still_blocks_its_card():
    (first, counters), (second, more) = b.dynamic_mig(0), b.dynamic_mig(1)
    hardware = node(), b.nvidia_class(), resource_slice("n1", first + second, counters=counters | more), b.template("t")
    cluster = *hardware, *user("old", "gpu-0-mig-7g40gb-0")
    assert (books(*cluster), codes(*cluster)) == ((2, 0, 1, 1, 0), ["missing-device"])
    result = ask_about("fit", [b.deployment(2, templates=["t"])], *cluster)
    assert (result.fits, result.max_replicas) == (False, 1)

    cluster = *hardware, *user("old", "partition-9")
    assert books(*cluster) == (2, 0, 0, 0, 2)
    assert ask_about("fit", [b.deployment(1, templates=["t"])], *cluster).fits is None
