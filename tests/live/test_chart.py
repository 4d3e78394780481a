"""`helm install` on the real API server. No kubelet runs its pods; Release runs their commands as processes."""

import re
import shlex

import pytest
import yaml

from tests.builders import GPU, node, pod, resource
from tests.control_plane.admin import wait_for
from tests.control_plane.chart import CHART, EVERYTHING, Release, helm, render


@pytest.fixture
def install(plane, admin):
    def run(*words, values=None):
        done = helm(*words, "--kubeconfig", plane.admin_kubeconfig, values=values, namespace="helm")
        assert done.returncode == 0, done.stderr
        return done.stdout

    admin.namespace("helm", {"pod-security.kubernetes.io/enforce": "restricted"})
    admin.uninstall(*crds())
    yield run
    run("uninstall", "gpuledger", "--ignore-not-found")
    admin.uninstall(*crds())


def crds():
    return [obj for obj in render(EVERYTHING) if obj["kind"] == "CustomResourceDefinition"]


def test_install_upgrade_and_uninstall(install, admin):
    def secrets():
        return {
            each["metadata"]["name"]: each["data"]
            for each in admin.list("Secret", "helm")
            if "helm" not in each["type"]
        }

    theirs, *ours = crds()
    admin.install(theirs | {"metadata": {"name": theirs["metadata"]["name"], "annotations": _approval(theirs)}})
    theirs = admin.get(theirs)

    assert "schedule applies its plans" in install("install", "gpuledger", CHART, values=EVERYTHING)
    wait_for(lambda: len(admin.list("Pod", "helm")) == 11, "pods that the restricted standard admits")
    assert len(admin.call("GET", "/apis/networking.k8s.io/v1/namespaces/helm/networkpolicies")["items"]) == 6
    before = secrets()
    assert len(before) == 2

    install("upgrade", "gpuledger", CHART, values=EVERYTHING | {"catalog": {"version": 1}})
    assert secrets() == before
    assert "CustomResourceDefinition" in install("get", "manifest", "gpuledger")

    install("uninstall", "gpuledger")
    assert all(map(admin.get, ours))
    assert admin.get(theirs)["metadata"] == theirs["metadata"]
    assert not admin.get(resource("rbac.authorization.k8s.io/v1", "ClusterRole", "helm:gpuledger-schedule"))


@pytest.mark.parametrize("page", ["kai", "cluster-autoscaler", "llm-d-autoscaler", "trainer"])
def test_moving_from_one_system_leaves_the_other_controllers_as_they_are(page, install):
    """Each page goes from advice to applying and back."""

    def applying():
        objects = filter(None, yaml.load_all(install("get", "manifest", "gpuledger"), yaml.CSafeLoader))
        pods = [each["spec"]["template"]["spec"] for each in objects if each["kind"] == "Deployment"]
        return {each["name"] for pod in pods for each in pod["containers"] if "--apply" in each["args"]}

    other = "train" if page == "kai" else "schedule"
    install("install", "gpuledger", CHART, values={other: EVERYTHING[other]})
    text, counts = (CHART.parent / f"docs/move-from-{page}.md").read_text().replace("\\\n", " "), []
    for line in re.findall(r"^helm (.*)", text, re.M):
        words = [CHART if word == "chart" else word for word in shlex.split(line)]
        install(*words, "--set=monitoring.serviceMonitor=false")
        found = applying()
        assert other in found, line
        counts.append(len(found))
    assert counts == [1, 2, 1]


def _approval(crd):
    """The API server asks for it in Kubernetes' own groups."""
    return {key: value for key, value in crd["metadata"]["annotations"].items() if key.startswith("api-approved")}


def test_serve_as_installed_sees_everything_and_asks_for_its_token(plane, admin, tmp_path):
    admin.create(node("n1", {GPU: 2, "example.com/npu": 4}), pod("p", "n1", {GPU: 1}))
    release = Release(
        plane, {"catalog": {"version": 1, "vendors": [{"name": "example", "resources": ["example.com/npu"]}]}}, tmp_path
    )
    with release.run("serve") as server:
        report = server.api("report")
        assert [server.ask(path, headers={"Accept": "*/*"}).status for path in ("/metrics", "/readyz")] == [401, 200]
    assert (report["complete"], report["warnings"]) == (True, [])
    assert (report["totals"]["gpus"], report["totals"]["allocated"]) == (6, 1)
