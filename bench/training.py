"""The webhook's answers over TLS, from the real controller on a real API server, while it also starts jobs."""

import itertools
import json
import random
import re
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import urllib3

from bench.fleet import fleet
from bench.measure import target
from tests import builders as b
from tests.control_plane.admin import Admin
from tests.control_plane.install import programs
from tests.control_plane.job_sets import API_VERSION, JOB_SET_CRD
from tests.control_plane.processes import ControlPlane
from tests.serving import serving
from tests.training.builders import CRDS, patch, runtime, train_job

NODES = 500
REQUESTS = 2000
NAMESPACE = "team-0"
CHANGES_PER_SECOND = 2
# By name: how many of ten jobs are of this sort, what they ask for, and words that the right answer has.
SORTS: dict[str, tuple[int, dict[str, Any], str]] = {
    "fits, through DRA": (3, {"claims": {"gpu": "x8"}}, ""),
    "fits, through a plugin": (2, {"limits": {b.GPU: 8}}, ""),
    "too many GPUs for any node": (1, {"claims": {"gpu": "x9"}}, "no node could take"),
    "too many CPUs for any node": (1, {"claims": {"gpu": "x8"}, "limits": {"cpu": 200}}, "no node could take"),
    "its template is missing": (1, {"claims": {"gpu": "absent"}}, "was not found"),
    "refused": (2, {"patches": [patch("absent")]}, "has no job absent"),
}


def _job(number: int, limits: dict[str, Any] | None = None, **fields: Any) -> dict[str, Any]:
    """No two have the same pod, so no earlier answer can be given again."""
    resources = {"limits": {"memory": f"{65536 + number}Mi", **(limits or {})}}
    return train_job(f"job-{number}", 2, namespace=NAMESPACE, resourcesPerNode=resources, **fields)


def _keep_busy(admin: Admin, stopped: threading.Event) -> None:
    for number in itertools.count(REQUESTS):
        if stopped.wait(1 / CHANGES_PER_SECOND):
            return
        admin.create(_job(number, claims={"gpu": "x1"}))


def _measure(url: str, ca_file: Path) -> dict[str, list[float]]:
    pool, rng = urllib3.PoolManager(ca_certs=str(ca_file), retries=False), random.Random(0)
    times = defaultdict(list)
    for number in range(REQUESTS):
        (sort,) = rng.choices(list(SORTS), [share for share, _, _ in SORTS.values()])
        _, fields, words = SORTS[sort]
        request = {"uid": str(number), "operation": "CREATE", "namespace": NAMESPACE, "object": _job(number, **fields)}
        body, start = json.dumps({"request": request}), time.perf_counter()
        answer = pool.request("POST", url, body=body)
        times[sort].append(1000 * (time.perf_counter() - start))
        response = answer.json()["response"]
        if (
            words not in str(response)
            or response["allowed"] == (sort == "refused")
            or (not words and len(response) > 2)
        ):
            sys.exit(f"wrong answer for a job that is `{sort}`: {response}")
        time.sleep(0.005)
    return times


def main() -> bool:
    items = json.loads(fleet(NODES).read_text())["items"]
    # Pods with no GPUs take minutes to create, and no admission looks at them.
    items = [each for each in items if each["kind"] != "Pod" or "resourceClaims" in each["spec"] or b.GPU in str(each)]
    with tempfile.TemporaryDirectory() as folder, ControlPlane(programs(), Path(folder)) as plane:
        plane.kill("controllers")
        plane.kill("scheduler")
        plane.admin.install(*CRDS, JOB_SET_CRD)
        plane.admin.create(*items, runtime(), parallel=True)
        words = "--apply", "--kubeconfig", plane.admin_kubeconfig, "--webhook-listen=127.0.0.1:0"
        with serving(*words, "--webhook-cert", plane.folder / "server.pem", command="train") as server:
            port, stopped = re.findall(r"on port (\d+)", server.log)[0], threading.Event()
            (busy := threading.Thread(target=_keep_busy, args=(plane.admin, stopped))).start()
            try:
                times = _measure(f"https://127.0.0.1:{port}/validate", plane.ca_file)
            finally:
                stopped.set()
                busy.join()
            started = len(plane.admin.list("JobSet", api_version=API_VERSION))
    print(f"{REQUESTS} admissions on {NODES} nodes ({len(items)} objects), while {started} JobSets were written")
    for sort in SORTS:
        print(f"  {sort:<28} median {statistics.median(times[sort]):5.1f} ms, slowest {max(times[sort]):6.1f} ms")
    p99 = statistics.quantiles(itertools.chain(*times.values()), n=100)[-1]
    return target("admission at p99, in ms", p99, at_most=20)
