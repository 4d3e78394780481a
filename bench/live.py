"""`report` on a real API server, beside `kubectl get` of the same kinds."""

import io
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from bench.make_cluster import Cluster
from bench.measure import GPULEDGER, run, side_by_side, target
from tests.control_plane.install import programs
from tests.control_plane.processes import ControlPlane

NODES = 200
ROUNDS = 5
KINDS = "nodes,pods,resourceslices,resourceclaims,resourceclaimtemplates,deviceclasses,devicetaintrules"


def creatable(item: dict[str, Any]) -> dict[str, Any]:
    metadata = {key: value for key, value in item["metadata"].items() if key not in ("uid", "resourceVersion")}
    # The server gives out new UIDs, so the old references would name other objects.
    if item["kind"] != "Pod":
        metadata.pop("ownerReferences", None)
    return item | {"metadata": metadata}


def main() -> bool:
    cluster, text = Cluster(seed=0), io.StringIO()
    for index in range(NODES):
        cluster.add_node(index)
    cluster.write(text)
    truth = cluster.totals()
    with tempfile.TemporaryDirectory() as folder, ControlPlane(programs(), Path(folder)) as plane:
        # They would tidy up pods whose owners do not exist, and take CPU from what is measured.
        plane.kill("controllers")
        plane.kill("scheduler")
        plane.admin.create(*map(creatable, json.loads(text.getvalue())["items"]), parallel=True)
        commands = {
            "gpuledger": [GPULEDGER, "report", "-o", "json", "--kubeconfig", plane.admin_kubeconfig],
            "kubectl": plane.kubectl("get", KINDS, "-A", "-o", "json"),
        }
        run(commands["kubectl"])  # Fills its discovery cache.
        runs = side_by_side(commands, ROUNDS)
    totals = json.loads(runs["gpuledger"].output)["totals"]
    if (totals["gpus"], totals["allocated"]) != (truth["gpus"], truth["allocated_gpus"]):
        sys.exit(f"wrong totals: wanted {truth}, got {totals}")
    print(f"A real API server with {truth['objects']}; the totals are true")
    for name, each in runs.items():
        print(f"  {name:<12} {each.wall_seconds:6.2f} s wall {each.cpu_seconds:6.2f} s CPU")
    return target(
        "our wall time over kubectl's", runs["gpuledger"].wall_seconds / runs["kubectl"].wall_seconds, at_most=1
    )
