"""A cluster that the real kube-scheduler has filled, read in every way that there is."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

import gpuledger
from tests import builders as b
from tests.builders import GPU, NVIDIA, ask, pod
from tests.control_plane.admin import wait_for
from tests.control_plane.kubelet import Kubelet
from tests.needs import fetched

GROUPINGS = ("model", "node", "device", "namespace", "workload", "pod", "label=team")
KINDS = "nodes,pods,resourceslices,resourceclaims,resourceclaimtemplates,deviceclasses,devicetaintrules"
SECRET = "hunter2"
# dra: 2 x 2 + 1 of 8 with one tainted; mig: 4/7; amd: 2 of 4; plugin: 3 of 4; sliced: 1/4. A pod waits for 9.
TOTALS = {"gpus": 18, "allocated": 10.8214, "free": 6.1786, "unavailable": 1, "unknown": 0, "pending": 9, "queued": 0}


def on(node):
    return {"on": None, "nodeSelector": {"kubernetes.io/hostname": node}}


@pytest.fixture(scope="module", autouse=True)
def _filled(plane):
    admin = plane.admin
    admin.wipe()
    devices, counters = b.dynamic_mig()
    del devices[1:8]  # Kubernetes 1.34 allows only so many counters in a slice.
    web = b.deployment(2, name="web", templates=["two"], labels={"team": "web"}, nodeSelector=on("dra")["nodeSelector"])
    web["spec"]["selector"] = {"matchLabels": {"team": "web"}}
    secretive = b.container({GPU: 3}, env=[{"name": "PASSWORD", "value": SECRET}], command=[SECRET], args=[SECRET])
    notes = {"annotations": {"kubectl.kubernetes.io/last-applied-configuration": SECRET, "note": SECRET}}
    shared = b.unallocated("shared", namespace="serving")
    shared["spec"]["devices"]["config"] = [{"opaque": {"driver": NVIDIA, "parameters": {"key": SECRET}}}]
    rule = {"deviceSelector": {"pool": "dra", "device": "gpu-7"}, "taint": b.taint()}
    admin.create(
        *(b.node(name) for name in ("dra", "mig", "amd")),
        b.node("plugin", {GPU: 4}, b.nvidia_labels(count=4)),
        b.node("sliced", {GPU: 4}, b.nvidia_labels("Tesla-T4-SHARED", count=1, replicas=4)),
        b.nvidia_class(),
        b.nvidia_class("mig", "mig"),
        b.device_class("amd", "device.driver == 'gpu.amd.com'", extendedResourceName="amd.com/gpu"),
        b.resource("resource.k8s.io/v1alpha3", "DeviceTaintRule", "repair", spec=rule),
        b.resource_slice("dra", b.gpus(8)),
        b.resource_slice("mig", devices, counters=counters),
        b.resource_slice("amd", [b.device(f"gpu-{n}", {"type": "amdgpu"}) for n in range(4)], driver="gpu.amd.com"),
        b.template("two", ask(2)),
        b.template("nine", ask(9)),
        b.template("4g", ask(1, "mig", f"device.attributes['{NVIDIA}'].profile == '4g.20gb'")),
        shared,
        web,
        *(pod(name, namespace="serving", claims=["shared"], **on("dra")) for name in ("chat", "embed")),
        pod("small", templates=["4g"], **on("mig")),
        pod("rocm", limits={"amd.com/gpu": 2}, **on("amd")),
        pod("legacy", containers=[secretive], metadata=notes, **on("plugin")),
        pod("notebook", namespace="serving", limits={GPU: 1}, **on("sliced")),
        pod("too-big", None, templates=["nine"]),
    )
    with Kubelet(admin):
        wait_for(lambda: [each["status"]["phase"] for each in admin.list("Pod")].count("Running") == 8, "8 pods to run")


def test_the_figures_are_those_known_by_construction(live):
    result = live("report")
    assert (result["totals"], result["complete"], result["findings"]) == (TOTALS, True, [])


def test_no_flags_show_the_cluster_that_kubectl_would(plane, run, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(plane.admin_kubeconfig))
    assert json.loads(run("report", "-o", "json").stdout)["totals"] == TOTALS
    assert gpuledger.load_live().report().to_data()["totals"] == TOTALS


@pytest.mark.parametrize("form", ["json", "yaml"])
def test_live_equals_kubectls_dump_equals_the_snapshot(form, plane, live, run, save):
    dump = save(subprocess.run(plane.kubectl("get", KINDS, "-A", "-o", form), capture_output=True, check=True).stdout)
    snapshot = save(run("snapshot", "--kubeconfig", plane.admin_kubeconfig, "-o", form).stdout, "snapshot")
    for words in [*(["report", "--by", by] for by in GROUPINGS), ["check"], ["who", "dra"]]:
        expected = live(*words)
        assert [json.loads(run(*words, "-f", file, "-o", "json").stdout) for file in (dump, snapshot)] == [expected] * 2


def test_a_snapshot_has_no_secrets(plane, live):
    assert SECRET in json.dumps(plane.admin.list("Pod") + plane.admin.list("ResourceClaim"))
    text = json.dumps(live("snapshot"))
    assert not [word for word in (SECRET, "last-applied", "managedFields", "image") if word in text]


def test_size_takes_templates_and_classes_from_the_cluster(live, save):
    assert live("size", save([b.deployment(7, templates=["4g"])]))["workloads"][0]["totalGpus"] == 4


def test_a_role_that_forbids_claims(plane, live, run, save):
    kubeconfig = plane.kubeconfig(plane.user_who_may(everywhere=KINDS.replace("resourceclaims,", "").split(",")))
    result = live("report", "--by", "node", kubeconfig=kubeconfig)
    rows = {row["name"]: (row["allocated"], row["free"], row["unknown"]) for row in result["rows"]}
    assert rows == {
        "amd": (0, 0, 4),
        "dra": (0, 0, 7),
        "mig": (0, 0, 1),
        "plugin": (3, 1, 0),
        "sliced": (0.25, 0.75, 0),
    }
    assert not result["complete"]
    assert "no permission to list resourceclaims.resource.k8s.io" in result["warnings"][0]
    assert [finding["code"] for finding in result["findings"]] == ["incomplete-input"]

    saved = save(json.dumps(live("snapshot", kubeconfig=kubeconfig)))
    assert json.loads(run("report", "--by", "node", "-f", saved, "-o", "json").stdout) == result


def test_a_role_for_one_namespace(plane, live):
    user = plane.user_who_may(everywhere=["nodes", "resourceslices"], within={"serving": ["pods", "resourceclaims"]})
    for result in (
        live("report", "--by", "pod", kubeconfig=plane.kubeconfig(user, namespace="serving")),
        live("report", "--by", "pod", "-n", "serving", kubeconfig=plane.kubeconfig(user)),
    ):
        assert [row["allocated"] for row in result["rows"]] == [0.5, 0.5, 0.25]
        assert (result["totals"]["free"], result["totals"]["unknown"]) == (0, 16.75)
        assert "no permission to list pods in all namespaces; read only in serving" in result["warnings"]
        assert {finding["code"] for finding in result["findings"]} == {"incomplete-input"}


def test_a_role_for_pods_and_claims_alone(plane, live):
    result = live("report", kubeconfig=plane.kubeconfig(plane.user_who_may(everywhere=["pods", "resourceclaims"])))
    assert (result["totals"]["allocated"], result["totals"]["free"]) == (round(11 + 4 / 7, 4), 0)
    assert not any(row["exact"] for row in result["rows"])
    assert {finding["code"] for finding in result["findings"]} == {"incomplete-input"}


def test_a_role_for_nothing(plane, run):
    result = run("report", "--kubeconfig", plane.kubeconfig(plane.user_who_may()))
    assert (result.exit_code, result.stdout) == (3, "")
    assert "list none of pods, resourceclaims.resource.k8s.io" in result.stderr


def test_a_server_with_dra_switched_off_reports_its_plugin_gpus(plane, live):
    with plane.another_api_server(gates="DRAExtendedResource=true", apis="resource.k8s.io/v1=false") as kubeconfig:
        rows = live("report", "--by", "node", kubeconfig=kubeconfig)["rows"]
    assert [(row["name"], row["gpus"], row["allocated"]) for row in rows] == [("plugin", 4, 3), ("sliced", 1, 0.25)]


@pytest.mark.parametrize("version", ["v1beta1", "v1beta2"])
def test_a_server_with_only_an_older_dra_version(version, plane, live):
    apis = f"resource.k8s.io/v1=false,resource.k8s.io/{version}=true,resource.k8s.io/v1alpha3=true"
    with plane.another_api_server(apis=apis) as kubeconfig:
        assert live("report", "--by", "device", kubeconfig=kubeconfig) == live("report", "--by", "device")


def test_the_manuals_dump_command_misses_nothing(plane, admin, live, run, save):
    rule = {"deviceSelector": {"device": "gpu-0"}, "taint": b.taint()}
    rule = b.resource("resource.k8s.io/v1alpha3", "DeviceTaintRule", "broken", spec=rule)
    admin.create(b.node(), b.resource_slice("n1", b.gpus(2)), rule)
    script = re.search(r"^kinds=.*?-o json", (Path(__file__).parents[2] / "docs/input.md").read_text(), re.S | re.M)[0]
    env = {
        "PATH": f"{fetched()}:{os.environ['PATH']}",
        "KUBECONFIG": str(plane.kubeconfig()),
        "HOME": str(save("", "x").parent),
    }
    dump = subprocess.run(["sh", "-c", script], env=env, capture_output=True, check=True).stdout
    totals = json.loads(run("report", "-f", save(dump), "-o", "json").stdout)["totals"]
    assert (totals["unavailable"], totals) == (1, live("report")["totals"])
