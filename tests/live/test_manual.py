"""Every shell command of the tutorial and the how-tos, run in order against a real control plane and Prometheus.

Helm checks each release against the API server and installs nothing. The systems that are moved from are only
Deployments and webhook configurations with their names.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests import builders as b
from tests.builders import GPU
from tests.control_plane import machines
from tests.control_plane.admin import wait_for
from tests.control_plane.job_sets import JOB_SET_CRD, open_crd
from tests.control_plane.prometheus import prometheus
from tests.needs import fetched
from tests.nodes import builders as n
from tests.router.builders import pool
from tests.serving import serving
from tests.terminal import BIN
from tests.training.builders import runtime, train_job

ROOT = Path(__file__).parents[2]
HOW_TOS = ["tutorial", "find-waste", "explain-a-pending-job", "plan-a-drain", "bill-teams"]
HOW_TOS += sorted(page.stem for page in ROOT.glob("docs/move-from-*.md"))
# These exit 1 where the answer is no.
ANSWERS_NO = re.compile(r"gpuledger (why|fit|defrag|what-if|route)\b")
WEBHOOKS = [
    b.resource("admissionregistration.k8s.io/v1", f"{kind}WebhookConfiguration", f"{name}.trainer.kubeflow.org")
    for kind, name in (("Validating", "validator"), ("Mutating", "defaulter"))
]


@pytest.fixture(scope="module")
def store(plane, tmp_path_factory):
    crds = [yaml.safe_load(path.read_text()) for path in ROOT.glob("chart/files/crds/*.yaml")]
    crds += [JOB_SET_CRD, open_crd("monitoring.coreos.com/v1", "ServiceMonitor"), *machines.crds()]
    plane.admin.install(*crds)
    with prometheus(fetched("prometheus"), tmp_path_factory.mktemp("manual") / "prometheus") as server:
        yield server
    plane.admin.wipe()
    plane.admin.uninstall(*crds)
    for each in WEBHOOKS:
        plane.admin.delete(each)


def deployment(namespace, name, replicas=0, limits=None):
    made = b.deployment(replicas, limits, name=name, labels={"app": name})
    made["metadata"]["namespace"], made["spec"]["selector"] = namespace, {"matchLabels": {"app": name}}
    return made


def set_up(admin, page, script):
    """What the page's examples name."""
    job = b.job(1, {GPU: 8}, restartPolicy="Never") | {"metadata": {"name": "pretrain", "namespace": "research"}}
    admin.create(b.node("gpu-1", {GPU: 8}), deployment("serving", "chat", 1, {GPU: 2}))
    wait_for(lambda: [each for each in admin.list("Pod") if each["status"]["phase"] == "Running"], "chat to run")
    admin.create(b.node("gpu-2", {GPU: 4}), job)
    named = re.findall(r"kubectl -n (\S+) scale deployment (.*?) --replicas", script)
    admin.create(*(deployment(*each) for each in {(at, name) for at, names in named for name in names.split()}))
    picker = {"default-plugins.yaml": (ROOT / "examples/route/gpu.yaml").read_text()}
    status = b.resource("v1", "ConfigMap", "cluster-autoscaler-status", "kube-system", data={"status": ""})
    more = {
        "move-from-trainer": [runtime(), train_job(), *WEBHOOKS],
        "move-from-cluster-autoscaler": [status, n.node_group("a")],
        "move-from-llm-d-router": [pool(), b.resource("v1", "ConfigMap", "llama-epp", "ml", data=picker)],
    }
    admin.create(*more.get(page, ()))


@pytest.mark.parametrize("page", HOW_TOS)
def test_each_command_runs(page, plane, store, admin, tmp_path):
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S))
    set_up(admin, page, script)
    for name in ("chart", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    path = os.pathsep.join(map(str, (BIN, fetched(), fetched("helm"), os.environ["PATH"])))
    env = {"PATH": path, "HOME": str(tmp_path), "KUBECONFIG": str(plane.admin_kubeconfig)}
    commands = script.replace("\\\n", " ").replace("http://localhost:9090", store.url).splitlines()
    assert commands
    for command in commands:
        if command == "gpuledger serve":
            with serving("--kubeconfig", plane.admin_kubeconfig) as server:
                assert server.api("fleet")["totals"]["gpus"] == 12
            continue
        command += " --dry-run=server --take-ownership" if command.startswith("helm ") else ""
        done = subprocess.run(["bash", "-c", command], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode in ((0, 1) if ANSWERS_NO.match(command) else (0,)), f"{command}\n{done.stderr}"
        assert "Traceback" not in done.stderr
        assert done.stdout or not command.startswith("gpuledger") or " > " in command, command
