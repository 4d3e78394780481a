"""Flux: each node pod runs a broker, and the first one starts the job's command on all of them with `flux run`.

Flux itself comes from a "view" image, whose Spack installation an init container copies into the pod.
"""

import json
import shlex
from collections.abc import Iterator

from gpuledger.workloads.json_types import Json
from gpuledger.workloads.train_patches import named
from gpuledger.workloads.train_specs import Problem
from gpuledger.workloads.trainjob import Merged, container_of, pod_spec

INSTALLER = "flux-installer"
# The names of volumes, with where the `node` container has them.
VIEW, SOFTWARE = ("flux-install", "/mnt/flux"), ("spack-install", "/opt/software")
SCRIPTS, CURVE = ("flux-entrypoint", "/etc/flux-config"), ("flux-curve", "/curve")
CERTIFICATE = "curve.cert"
ENTRYPOINT = ("/bin/bash", f"{SCRIPTS[1]}/entrypoint.sh")
_STATE = f"{VIEW[1]}/config"
_PORT = 8050
# Variables of the `node` container, with their defaults.
_SETTINGS = {
    "FLUX_VIEW_IMAGE": "ghcr.io/converged-computing/flux-view-ubuntu:tag-jammy",
    "FLUX_NETWORK_DEVICE": "eth0",
    "FLUX_QUEUE_POLICY": "fcfs",
}


def problems(merged: Merged) -> Iterator[Problem]:
    pod, by_job = pod_spec(merged.nodes[0]), [each.name for each in merged.spec.trainer.env]
    if named(pod["containers"] + pod.get("initContainers", []), INSTALLER):
        yield Problem("spec.runtimeRef", f"the runtime has a container {INSTALLER}, and that name is reserved for Flux")
    for each in container_of(merged.nodes[0]).get("env", []):
        if (name := each["name"]) in _SETTINGS and not each.get("value"):
            path = f"spec.trainer.env[{by_job.index(name)}].value" if name in by_job else "spec.runtimeRef"
            yield Problem(path, f"{name} needs a plain value, because it is read before the pods exist")


def installer(container: Json) -> Json:
    """The view's programs name their files by paths under /opt/software, which the installer's own image has there."""
    copy = f"mkdir -p {VIEW[1]}/view && cp -R /opt/view/. {VIEW[1]}/view && cp -R {SOFTWARE[1]}/. /mnt/software"
    return {
        "name": INSTALLER,
        "image": _setting(container, "FLUX_VIEW_IMAGE"),
        "command": ["/bin/sh", "-c", copy],
        "volumeMounts": [{"name": VIEW[0], "mountPath": VIEW[1]}, {"name": SOFTWARE[0], "mountPath": "/mnt/software"}],
    }


def files(container: Json, first_host: str, nodes: int, tasks: int, gpus: int) -> dict[str, str]:
    """For the volume SCRIPTS. `first_host` is the name of pod 0 with its subdomain, and the counts are each node's."""
    name, _, subdomain = first_host.partition(".")
    hosts = f"{name.removesuffix('0')}[{_ids(nodes)}]"
    resources = [f"--hosts={hosts}", f"--cores={_ids(tasks)}", *([f"--gpu={_ids(gpus)}"] if gpus else [])]
    # The view starts sched-simple, which refuses any job with `-g`. With affinity off, tasks see their pod's GPUs.
    size = ["-N", str(nodes), "-n", str(nodes * tasks), "-o", "gpu-affinity=off"]
    return {"broker.toml": _broker_config(container, hosts, subdomain), "entrypoint.sh": _entrypoint(resources, size)}


def _broker_config(container: Json, hosts: str, subdomain: str) -> str:
    return f"""\
[bootstrap]
hosts = [{{ host = "{hosts}" }}]
default_port = {_PORT}
default_bind = {json.dumps(f"tcp://{_setting(container, 'FLUX_NETWORK_DEVICE')}:%p")}
default_connect = {json.dumps(f"tcp://%h.{subdomain}:%p")}
curve_cert = "{_STATE}/{CERTIFICATE}"

[resource]
path = "{_STATE}/R"

[access]
allow-guest-user = true
allow-root-owner = true

[sched-fluxion-qmanager]
queue-policy = {json.dumps(_setting(container, "FLUX_QUEUE_POLICY"))}
"""


def _entrypoint(resources: list[str], size: list[str]) -> str:
    return f"""\
set -eu
view={VIEW[1]}/view state={_STATE}

# The image's own programs and modules come first. A shell in the pod can source the same file.
export PATH="$PATH:$view/bin" fluxsocket="local://$state/run/flux/local"
for modules in "$view"/lib/python3*/site-packages; do
    export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}$modules"
done
printf 'export %s=%q\\n' PATH "$PATH" PYTHONPATH "$PYTHONPATH" fluxsocket "$fluxsocket" > {VIEW[1]}/flux-view.sh

# Flux refuses a certificate that others can read.
mkdir -p "$state"
install -m 600 {CURVE[1]}/{CERTIFICATE} "$state/{CERTIFICATE}"
flux R encode {shlex.join(resources)} > "$state/R"

# Becomes the broker, with none of an earlier one's sockets in its way.
broker() {{
    rm -rf "$state/run"
    mkdir -p "$state/run/flux"
    exec flux broker --config-path {SCRIPTS[1]} -Stbon.fanout=256 -Srundir="$state/run/flux" \\
        -Slocal-uri="$fluxsocket" "$@"
}}

if [ "$JOB_COMPLETION_INDEX" != 0 ]; then
    until (broker); do sleep 5; done
elif [ $# = 0 ]; then
    broker sleep infinity
else
    broker flux run {shlex.join(size)} "$@"
fi
"""


def _setting(container: Json, name: str) -> str:
    variable = named(container.get("env", []), name)
    return str(variable["value"]) if variable else _SETTINGS[name]


def _ids(count: int) -> str:
    return f"0-{count - 1}" if count > 1 else "0"
