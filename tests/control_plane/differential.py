"""Ask the real kube-scheduler and gpuledger on which nodes each pod of a random cluster fits.

The scheduler is given an extender, which it tells every node that passed its filters. The extender refuses them all,
so nothing is ever bound and every pod meets the same cluster.

    python -m tests.control_plane.differential [FIRST_SEED] LAST_SEED_PLUS_ONE
"""

import json
import sys
import tempfile
from collections import Counter
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import gpuledger
from gpuledger.cluster.meta import Ref
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.pod_request import PodRequest
from tests import builders as b
from tests.control_plane.admin import wait_for
from tests.control_plane.faults import KnownFaults
from tests.control_plane.install import programs
from tests.control_plane.processes import ControlPlane
from tests.control_plane.relay import serving
from tests.oracle import Oracle
from tests.random_clusters import Generator

NODES, PODS = 7, 40
AGREE = ("fits", "does not fit")


def schedulers_verdicts(plane, names):
    """By pod, the nodes where it fits, and the scheduler's message."""
    feasible = {}

    class Extender(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            feasible.setdefault(request["Pod"]["metadata"]["name"], set(request["NodeNames"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"NodeNames": []}')

    def messages():
        conditions = {each["metadata"]["name"]: each["status"].get("conditions") for each in plane.admin.list("Pod")}
        return all(conditions[name] for name in names) and {name: conditions[name][0]["message"] for name in names}

    with serving(Extender) as url:
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(plane.admin_kubeconfig), "qps": 1000, "burst": 1000},
            "extenders": [{"urlPrefix": url, "filterVerb": "filter", "nodeCacheCapable": True}],
            # Preemption, and the release of claims, would change the cluster.
            "profiles": [{"plugins": {"postFilter": {"disabled": [{"name": "*"}]}}}],
        }
        (path := plane.folder / "scheduler.json").write_text(json.dumps(config))
        plane.start_scheduler({"config": path})
        try:
            said = wait_for(messages, "a verdict for every pod", seconds=10)
        except TimeoutError as error:
            error.add_note(plane.log("scheduler").read_text()[-3000:])
            raise
        finally:
            plane.kill("scheduler")
    return {name: (feasible.get(name, set()), said[name]) for name in names}


def unsettled(admin, claims):
    """What the controllers have yet to do: generate the pods' claims, and bind the volumes."""
    generated = sum(len(each["status"].get("resourceClaimStatuses", [])) for each in admin.list("Pod"))
    volumes = [each for each in admin.list("PersistentVolume") if each["status"]["phase"] == "Pending"]
    bound = [each for each in admin.list("PersistentVolumeClaim") if each["spec"].get("volumeName")]
    unbound = [each for each in bound if each["status"]["phase"] != "Bound"]
    return [f"{generated} of {claims} claims"] * (generated != claims) + volumes + unbound


def set_up(plane, objects, claims, tries=4):
    """In a few runs of a hundred, a pod's status never names all its claims, so the cluster is made again."""
    admin = plane.admin
    # A controller that still knew the last cluster's objects of the same names might never settle these.
    plane.kill("controllers")
    admin.wipe()
    admin.namespace("ml", {"resource.kubernetes.io/admin-access": "true"})
    admin.namespace("other", {"tier": "gold"})
    admin.create(*objects)
    plane.start_controller_manager()
    try:
        wait_for(lambda: not unsettled(admin, claims), "the controllers", seconds=15 if tries > 1 else 60)
    except TimeoutError:
        print(f"the controllers left {unsettled(admin, claims)}", file=sys.stderr)
        if tries == 1:
            raise
        set_up(plane, objects, claims, tries - 1)


def compare(plane, seed):
    """Yields (outcome, detail) for each pod and node. The plane's own scheduler must be stopped."""
    generator, admin = Generator(seed), plane.admin
    objects = generator.cluster(NODES, PODS)
    set_up(plane, objects, sum(map(len, generator.claim_specs.values())))
    ledger = gpuledger.load_live(kubeconfig=plane.admin_kubeconfig)
    cluster, oracle = ClusterState(ledger._books.snapshot, ledger._books.catalog), Oracle(objects)
    faults = KnownFaults([*objects, *admin.list("Namespace")])
    for name, (theirs, message) in schedulers_verdicts(plane, list(generator.claim_specs)).items():
        ours, request = ledger.why(f"ml/{name}"), PodRequest(cluster, cluster.snapshot.pods[Ref("ml", name)])
        assert sorted(ours.nodes + [node for reason in ours.reasons for node in reason.nodes]) == generator.names
        for node in generator.names:
            specs = generator.claim_specs[name] + extended_claims(request, node)
            detail = f"seed {seed}, {name} on {node}: {[r.message for r in ours.reasons if node in r.nodes]}; {message}"
            if node in ours.nodes and not oracle.is_valid(node, specs, allocation(request, node)):
                yield "INVALID ALLOCATION", detail
            elif (node in ours.nodes) == (node in theirs):
                yield AGREE[node not in theirs], detail
            else:
                yield faults.explain(name, node, node in theirs) or "DISAGREEMENT", detail


def extended_claims(request, node):
    on_node = request.cluster.snapshot.nodes[node]
    served = [name for name in request.classes if not on_node.units(name).healthy]
    return [b.claim_spec(b.ask(request.requests[name], request.classes[name])) for name in served]


def allocation(request, node):
    placement = request.try_node(request.cluster.snapshot.nodes[node])
    return [
        [("r0" if grant.link.extended else each.request, tuple(each.device_id)) for each in grant.results]
        for grant in placement.grants
    ]


if __name__ == "__main__":
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as folder, ControlPlane(programs(), Path(folder)) as running:
        running.kill("scheduler")
        for number in range(*map(int, sys.argv[1:])):
            print(f"seed {number}", file=sys.stderr, flush=True)
            for outcome, what in compare(running, number):
                outcomes[outcome] += 1
                if outcome.isupper():
                    print(outcome, what, flush=True)
    print(
        *(f"{count:7} {outcome}" for outcome, count in outcomes.most_common()),
        f"{outcomes.total():7} verdicts",
        sep="\n",
    )
    sys.exit(any(outcome.isupper() for outcome in outcomes))
