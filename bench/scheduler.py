"""The scheduler beside kube-scheduler on a real control plane, and the time to plan a large reclaim."""

import os
import random
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import urllib3

from bench import shapes
from bench.measure import target
from tests import builders as b
from tests.control_plane.admin import path_of, wait_for
from tests.control_plane.processes import ControlPlane
from tests.needs import fetched
from tests.scheduler.builders import dra_node, gpu_node, pod, queue
from tests.serving import serving

OURS, THEIRS = "gpuledger", "default-scheduler"
ROUNDS = 3


class Drain(NamedTuple):
    pods_per_second: float
    cpu_ms_per_pod: float


def _cpu_seconds(process: subprocess.Popen[bytes]) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _cpu_seconds_once_idle(process: subprocess.Popen[bytes]) -> float:
    while True:
        before = _cpu_seconds(process)
        time.sleep(1)
        if _cpu_seconds(process) - before < 0.025:
            return before


def _wait_for_bindings(plane: ControlPlane, count: int) -> None:
    accept = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
    headers = {"Authorization": f"Bearer {plane.tokens['admin']}", "Accept": accept}
    url = f"{plane.url}{path_of('Pod')}?watch=1&resourceVersion=0&fieldSelector=spec.nodeName!%3D"
    pools = urllib3.PoolManager(ca_certs=str(plane.ca_file), timeout=120)
    # The server ends a watch that falls behind. A new one begins with every pod that is bound by then.
    while True:
        left = count
        for line in pools.request("GET", url, headers=headers, preload_content=False):
            if not (left := left - line.startswith(b'{"type":"ADDED"')):
                return


def drain(name: str, through_dra: bool, nodes: int = 200, count: int = 1000) -> Drain:
    """The scheduler has started and waits for its Lease. The clock runs from when it gets that to the last binding.

    The pods are of 200 shapes.

    Its CPU is counted until it is idle again, so that the events which it sends afterwards are included.
    """
    with ExitStack() as stack:
        plane = stack.enter_context(ControlPlane(fetched(), Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        plane.kill("scheduler")
        admin, names = plane.admin, [f"n{number}" for number in range(nodes)]
        hardware = [o for each in names for o in (dra_node(each, 8) if through_dra else [gpu_node(each, 8)])]
        admin.create(b.nvidia_class(), b.template("one"), *hardware, parallel=True)
        asks = {"templates": ["one"]} if through_dra else {"gpus": 1}
        sizes = ({"cpu": f"{500 + 250 * (at % 20)}m", "memory": f"{4 + at // 20 % 10}Gi"} for at in range(count))
        admin.create(
            *(pod(f"p{at}", schedulerName=name, limits=each, **asks) for at, each in enumerate(sizes)), parallel=True
        )
        while through_dra and not all("resourceClaimStatuses" in each["status"] for each in admin.list("Pod")):
            time.sleep(1)
        lease = b.resource("coordination.k8s.io/v1", "Lease", "bench", "kube-system")
        admin.create(lease | {"spec": {"holderIdentity": "bench", "leaseDurationSeconds": 3600}})
        if name == OURS:
            words = "--kubeconfig", plane.admin_kubeconfig, "--apply", "--allow-shared-nodes"
            process = stack.enter_context(
                serving(*words, "--leader-elect-resource-name=bench", command="schedule")
            ).process
        else:
            plane.start_scheduler({"leader-elect": "true", "leader-elect-resource-name": "bench"})
            process = plane.process("scheduler")
            wait_for(lambda: "leader lease" in plane.log("scheduler").read_text(), "kube-scheduler to start")
        time.sleep(2)
        admin.delete(lease)
        spent = _cpu_seconds(process)
        while not admin.get(lease):
            spent = _cpu_seconds(process)
            time.sleep(0.02)
        start = time.perf_counter()
        _wait_for_bindings(plane, count)
        seconds = time.perf_counter() - start
        return Drain(count / seconds, (_cpu_seconds_once_idle(process) - spent) * 1000 / count)


def reclaim(through_dra: bool, nodes: int = 500) -> float:
    """Five queues fill the cluster with one-GPU jobs, and five with the same quota ask for as many again."""
    rng, objects = random.Random(0), [b.nvidia_class(), b.template("one")]
    objects += [queue(f"q{number}", nodes * 8 // 10) for number in range(10)]
    for node in (f"n{number}" for number in range(nodes)):
        objects += dra_node(node, 8) if through_dra else [gpu_node(node, 8)]
        for card in range(8):
            name, limits = f"{node}-{card}", {"cpu": rng.randint(1, 4), "memory": "16Gi"}
            holds = {"claims": [name]} if through_dra else {"gpus": 1}
            asks = {"templates": ["one"]} if through_dra else {"gpus": 1}
            objects += [b.claim(name, f"gpu-{card}", on=node)] * through_dra
            objects.append(pod(name, on=node, queue=f"q{rng.randrange(5)}", limits=limits, **holds))
            objects.append(pod(f"new-{name}", queue=f"q{rng.randrange(5, 10)}", limits=limits, **asks))
    return shapes.seconds_to_plan(objects, lambda plan: len(plan.evicted) == len(plan.nominated) == nodes * 4)


def main() -> bool:
    met = []
    for through_dra, kind in ((True, "DRA"), (False, "device plugin")):
        what = f"seconds to plan a reclaim with 500 nodes, 4,000 running and 4,000 pending jobs ({kind})"
        met.append(target(what, reclaim(through_dra), at_most=1.5))
        # They take turns, so that a slow spell of the machine hits both.
        rounds = [[drain(name, through_dra) for name in (THEIRS, OURS)] for _ in range(ROUNDS)]
        theirs, ours = (Drain(*map(statistics.median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True))
        for who, found in (("kube-scheduler", theirs), ("gpuledger", ours)):
            print(
                f"      {who}, {kind}: {found.pods_per_second:.0f} pods/s, {found.cpu_ms_per_pod:.1f} ms of CPU a pod"
            )
        speed, cpu = ours.pods_per_second / theirs.pods_per_second, ours.cpu_ms_per_pod / theirs.cpu_ms_per_pod
        met.append(target(f"pods a second, over kube-scheduler's ({kind})", speed, at_least=1))
        met.append(target(f"CPU a pod, over kube-scheduler's ({kind})", cpu, at_most=0.5))
    return all(met)
