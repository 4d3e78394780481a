"""The image, with each component's command line from the chart run in it by chroot, as its user and under its role.

A component finds its cluster as a pod does, from its ServiceAccount's files. Only the address 0.0.0.0 is changed, to
one on loopback. Every file of the image is made writable, so that a write outside the volumes would succeed and show.
"""

import base64
import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from tests import builders as b
from tests.control_plane import machines
from tests.control_plane.admin import wait_for
from tests.control_plane.aws import ENABLED, aws
from tests.control_plane.chart import EVERYTHING, NAMESPACE, grant, kubeconfig_of, render, values_for
from tests.control_plane.grpc_provider import grpc_provider
from tests.control_plane.image import ROOT, build
from tests.control_plane.job_sets import JOB_SET_CRD
from tests.needs import lacking, on_path
from tests.nodes import builders as nodes
from tests.replicas.builders import variant
from tests.router.builders import config, plugin, pool, server_pod
from tests.serving import serving
from tests.training.builders import runtime, train_job

pytestmark = pytest.mark.opt_in

ADDRESS = "127.0.9.1"
ACCOUNT = "run/secrets/kubernetes.io/serviceaccount"
PRICES = yaml.safe_load((ROOT / "examples/prices.yaml").read_text())


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    if os.geteuid():
        lacking("building and entering the image takes root")
    built = build(folder := tmp_path_factory.mktemp("image"))
    subprocess.run(["chmod", "-R", "a+w", built.root], check=True)
    yield built
    shutil.rmtree(folder)


@pytest.fixture(scope="module", autouse=True)
def _crds(plane):
    ours = [obj for obj in render(EVERYTHING) if obj["kind"] == "CustomResourceDefinition"]
    plane.admin.install(*(crds := [*ours, JOB_SET_CRD, *machines.crds()]))
    yield
    plane.admin.wipe()
    plane.admin.uninstall(*crds)


def inside(image, env):
    """The words that run the image's entry point."""
    variables = [f"{name}={value}" for name, value in (image.env | env).items()]
    return ["env", "-i", *variables, on_path("chroot"), f"--userspec={image.user}", image.root, *image.entrypoint]


def change_times(root):
    """A folder's time also shows a file that came and went."""
    listing = subprocess.run(["find", root, "-printf", r"/%P %C@\n"], capture_output=True, text=True, check=True)
    return set(listing.stdout.splitlines())


def fill(folder, files):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    for name, content in files.items():
        (folder / name).write_bytes(content)


@pytest.fixture
def start(image, plane, admin):
    @contextmanager
    def run(command, provided=None, **own):
        """`provided` has the files of further Secrets, by name."""
        sources = dict(provided or {})
        objects = render(
            values_for(command, secrets=list(sources), **own) | {"prices": PRICES, "catalog": {"version": 1}}
        )
        grant(plane, objects)
        for obj in (each for each in objects if "data" in each):
            decode = base64.b64decode if obj["kind"] == "Secret" else str.encode
            sources[obj["metadata"]["name"]] = {name: decode(text) for name, text in obj["data"].items()}
        (pod,) = [each["spec"]["template"]["spec"] for each in objects if each["kind"] == "Deployment"]
        (container,), volumes = pod["containers"], {each["name"]: each for each in pod["volumes"]}
        assert image.user == "{runAsUser}:{runAsGroup}".format(**pod["securityContext"])

        for mount in container["volumeMounts"]:
            volume = volumes[mount["name"]]
            name = volume.get("secret", {}).get("secretName") or volume.get("configMap", {}).get("name")
            fill(Path(f"{image.root}{mount['mountPath']}"), sources[name] if name else {})
        token = json.loads(kubeconfig_of(plane, command).read_text())["users"][0]["user"]["token"]
        account = {"token": token.encode(), "namespace": NAMESPACE.encode(), "ca.crt": plane.ca_file.read_bytes()}
        fill(image.root / ACCOUNT, account)
        env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": plane.port}
        env |= {each["name"]: each["value"] for each in container["env"]}
        name, *words = (word.replace("=0.0.0.0", f"={ADDRESS}") for word in container["args"])

        before, token = change_times(image.root), sources["gpuledger-token"]["token"].decode()
        with serving(*words, command=name, listen=None, token=token, program=inside(image, env)) as server:
            for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
                wait_for(lambda p=probe: server.ask(container[p]["httpGet"]["path"]).status == 200, probe)
            assert server.url == f"http://{ADDRESS}:{container['ports'][0]['containerPort']}"
            assert Path(f"/proc/{server.process.pid}").stat().st_uid == pod["securityContext"]["runAsUser"]
            yield server
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(pod["terminationGracePeriodSeconds"]) == 0, server.log
            assert not [word for word in ("forbidden", "traceback", "error") if word in server.log.lower()], server.log
        writable = tuple(each["mountPath"] for each in container["volumeMounts"] if not each.get("readOnly"))
        assert [each for each in change_times(image.root) - before if not each.startswith(writable)] == []

    return run


def test_a_write_outside_the_volumes_would_show(image):
    before = change_times(image.root)
    subprocess.run([*inside(image._replace(entrypoint=["sh"]), {}), "-c", "touch /opt/a && rm /opt/a"], check=True)
    assert [each.split()[0] for each in change_times(image.root) - before] == ["/opt"]


def test_serve(start, admin):
    admin.create(b.node("n1", {b.GPU: 2}, b.nvidia_labels(count=2)), b.pod("p", "n1", {b.GPU: 1}))
    with start("serve") as server:
        report, page = server.api("report"), server.ask("/")
        assert (report["complete"], report["warnings"], report["totals"]["allocated"]) == (True, [], 1)
        assert page.status == 200 and b"<script" in page.data


def test_schedule(start, admin):
    waiting = b.pod("p", None, {b.GPU: 1}, schedulerName="gpuledger")
    admin.create(b.node("n1", {b.GPU: 2}), waiting)
    with start("schedule", args=["--allow-shared-nodes"], gpuSharing={"enabled": True}):
        wait_for(lambda: admin.get(waiting)["spec"].get("nodeName") == "n1", "the binding")


QUICK = ["--scan-interval=500ms", "--gpu-pod-batch-time=1s", "--expander=price"]
HARDWARE = nodes.plugin()


def test_scale_nodes_on_cluster_api(start, admin):
    (group,) = admin.create(nodes.node_group("burst", HARDWARE))
    admin.create(b.pod("p", None, {b.GPU: 1}))
    with start("scale-nodes", args=QUICK):
        wait_for(lambda: admin.get(group)["spec"]["replicas"] == 1, "the group to grow")


def test_scale_nodes_on_aws(start, admin):
    with aws() as cloud:
        cloud.add_group("burst", HARDWARE)
        admin.create(b.pod("p", None, {b.GPU: 1}))
        env = [{"name": name, "value": value} for name, value in os.environ.items() if name.startswith("AWS_")]
        args = [*QUICK, f"--node-group-auto-discovery=asg:tag={ENABLED}"]
        with start("scale-nodes", cloudProvider="aws", args=args, env=env):
            wait_for(lambda: cloud.size("burst") == 1, "the group to grow")


def test_scale_nodes_through_externalgrpc(start, admin, tmp_path):
    with grpc_provider(tmp_path) as cloud:
        cloud.add_group("burst", HARDWARE)
        admin.create(b.pod("p", None, {b.GPU: 1}))
        files = {name: (tmp_path / name).read_bytes() for name in ("cacert", "cert", "key")}
        text = yaml.safe_dump(cloud.config | {name: f"/etc/gpuledger/secrets/provider/{name}" for name in files})
        own = {"cloudProvider": "externalgrpc", "cloudConfig": text, "args": QUICK}
        with start("scale-nodes", {"provider": files}, **own):
            wait_for(lambda: cloud.size("burst") == 1, "the group to grow")


def test_scale_replicas(start, admin):
    admin.create(b.node("n1", {b.GPU: 2}), variant("llama", 0))
    with start("scale-replicas", args=["--scrape=direct", "--interval=1s"]) as server:
        wait_for(lambda: server.ask("/api/v1/plan").status == 200 and server.api("plan")["leading"], "the Lease")
        assert [each["name"] for each in server.api("plan")["variants"]] == ["ml/llama"]


def test_route_with_the_precise_index(start, admin):
    admin.create(b.node("n1"), pool("pool"), server_pod("a", ready=False))
    events = plugin("precise-prefix-cache-producer", kvEventsConfig={"zmqEndpoint": f"tcp://{ADDRESS}:5557"})
    with start("route", config=json.loads(config(events, "prefix-cache-scorer"))) as server:
        assert f"ext_proc on {ADDRESS}:9002" in server.log
        assert "gpuledger_router_kv_event_batches" in server.metrics()


def test_train(start, admin):
    admin.create(runtime(policy={"flux": {}}), train_job())
    with start("train"):
        wait_for(lambda: admin.list("JobSet", "ml", "jobset.x-k8s.io/v1alpha2"), "the JobSet")


def test_a_reservation_pod_gets_as_far_as_asking_for_the_driver(image):
    command = [*inside(image, {"POD_NAME": "r", "POD_NAMESPACE": "kai-resource-reservation"}), "reserve-gpu"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "NVML Shared Library Not Found" in done.stderr) == (2, True)
