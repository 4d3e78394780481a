"""Seeded faults in the middle of binding gangs, on the real control plane.

Whatever happens: no device is ever held twice, no claim leaks, and no gang stays half bound.
"""

import random
import threading
from collections import Counter
from contextlib import ExitStack, suppress

import pytest
from urllib3.exceptions import HTTPError

from tests import builders as b
from tests.control_plane.admin import ApiError, wait_for
from tests.control_plane.chart import as_installed
from tests.control_plane.meddler import LOSE_REPLY, DeviceAudit, meddling
from tests.scheduler.builders import crds, dra_node, gang, pods
from tests.serving import serving

NODES, CARDS = 5, 4
FLAGS = "--apply", "--allow-shared-nodes", "--leader-elect-lease-duration=3s", "--staleness-grace-period=2s"


class Run:
    def __init__(self, plane, stack, seed):
        self.plane, self.admin, self.random = plane, plane.admin, random.Random(seed)
        self._stack = stack
        self._lock = threading.Lock()
        self._trap = None
        self.on_write = lambda _: None
        self.sprung = threading.Event()
        self.kubeconfig = stack.enter_context(meddling(plane, as_installed(plane, "schedule"), self._intercept))
        self.leader = self.start(self.kubeconfig)

    def start(self, kubeconfig):
        running = self._stack.enter_context(serving("--kubeconfig", kubeconfig, *FLAGS, command="schedule"))
        self._stack.callback(lambda: print(running.log))
        return running

    def at(self, ending, action):
        """Act when one of a gang's pods or claims has had such a write, and the next is on its way."""
        self.sprung.clear()
        self._trap = [ending, self.random.randint(2, 3), action]

    def _intercept(self, path):
        if "/leases" in path:
            return self.on_write(path)
        with self._lock:
            trap = self._trap
            if trap and "/gang-" in path and path.endswith(trap[0]) and ("claims" in path) == (trap[0] == "/status"):
                trap[1] -= 1
                if not trap[1]:
                    self._trap = None
                    trap[2](path)
                    self.sprung.set()
        return self.on_write(path)

    def moment(self):
        return self.random.choice(["/status", "/binding"])

    def submit(self, number):
        """It asks for no more than the cluster has with a node less."""
        objects = pods(f"lone-{number}", 3, templates=["one"])
        for name in "ab":
            objects += gang(f"gang-{number}{name}", self.random.randint(3, 5), templates=["one"])
        shared = f"gang-{number}-shared"
        objects += [b.unallocated(shared), *gang(shared, 3, claims=[shared])]
        # The scheduler's writes are held up meanwhile, so that a fault does not hit the test's own requests.
        with self._lock:
            self.admin.create(*objects, parallel=True)
        return objects

    def is_settled(self):
        with suppress(ApiError, HTTPError):
            all_pods, claims = self.admin.list("Pod"), self.admin.list("ResourceClaim")
            groups = self.admin.list("PodGroup", api_version="scheduling.run.ai/v2alpha2")
            running = [each for each in all_pods if each["status"]["phase"] == "Running"]
            bound = [each for each in all_pods if each["spec"].get("nodeName")]
            members, started = (Counter(map(_group, each)) for each in (all_pods, running))
            uids = {each["metadata"]["uid"] for each in running}
            users = [{each["uid"] for each in claim["status"].get("reservedFor", [])} for claim in claims]
            sizes = {each["metadata"]["name"]: each["spec"]["minMember"] for each in groups} | {None: members[None]}
            return (
                len(bound) == len(running)
                and all(started[name] == (size if members[name] == size else 0) for name, size in sizes.items())
                and all(each and each <= uids for each, c in zip(users, claims, strict=True) if c["status"])
            )
        return False


def _group(pod):
    return pod["metadata"].get("annotations", {}).get("pod-group-name")


def kill_9(run):
    def kill(_):
        run.on_write = lambda _: 503
        run.leader.process.kill()

    run.at("/binding", kill)
    yield
    run.leader.process.wait()
    half = [each for each in run.admin.list("Pod") if _group(each) and each["spec"].get("nodeName")]
    claims = {
        user["name"] for each in run.admin.list("ResourceClaim") for user in each["status"].get("reservedFor", [])
    }
    # All of a gang's claims were reserved before its first pod was bound.
    assert {each["metadata"]["name"] for each in run.admin.list("Pod") if _group(each) in map(_group, half)} <= claims
    run.on_write = lambda _: None
    run.leader = run.start(run.kubeconfig)


def lost_lease(run):
    standby = run.start(as_installed(run.plane, "schedule"))

    def is_leading(process):
        return process.metrics()["gpuledger_controller_leading"][0].value

    def stall(path):
        """The Lease cannot be renewed, and the other writes hang until another process leads."""
        if "/leases/" not in path:
            wait_for(lambda: is_leading(standby), "the standby to lead")
        return 503

    run.at(run.moment(), lambda _: setattr(run, "on_write", stall))
    yield
    wait_for(lambda: is_leading(standby) and run.is_settled(), "the standby to finish")
    run.on_write = lambda _: None
    standby.process.terminate()
    wait_for(lambda: is_leading(run.leader), "the first to lead again")


def conflicts(run):
    def meddle(path):
        luck = run.random.random()
        if "/resourceclaims/" in path and luck < 0.3:
            name = path.partition("/resourceclaims/")[2].partition("/")[0]
            with suppress(ApiError):
                run.admin.patch(b.unallocated(name), {"metadata": {"labels": {"touched": str(luck)}}})
        return LOSE_REPLY if luck > 0.85 and "/leases/" not in path else None

    run.on_write = meddle
    run.sprung.set()
    yield
    wait_for(run.is_settled, "the gangs to get through")
    run.on_write = lambda _: None


def pod_deleted(run):
    def delete(_):
        run.admin.delete(run.random.choice([each for each in run.admin.list("Pod") if _group(each)]))

    run.at(run.moment(), delete)
    yield


def node_deleted(run):
    gone = []

    def delete(_):
        allocations = [each["status"]["allocation"] for each in run.admin.list("ResourceClaim") if each["status"]]
        name = run.random.choice(allocations)["devices"]["results"][0]["pool"] if allocations else "n0"
        gone.extend(dra_node(name, CARDS))
        for obj in gone:
            run.admin.delete(obj)

    run.at(run.moment(), delete)
    yield
    wait_for(run.is_settled, "the bindings")
    # Kubernetes does this itself, but only after a minute.
    for pod in run.admin.list("Pod"):
        if pod["spec"].get("nodeName") == gone[0]["metadata"]["name"]:
            run.admin.delete(pod)
    wait_for(run.is_settled, "what is left of the gangs to be evicted")
    run.admin.create(*gone)


def api_server_restart(run):
    run.at(run.moment(), lambda _: run.plane.kill("api"))
    yield
    run.plane.kill("controllers")
    run.plane.start_api_server()
    # A new one does not back off for up to a minute, as the old one's watches would.
    run.plane.start_controller_manager()


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.opt_in) for seed in range(2, 8))])
def test_faults_leave_no_device_held_twice_no_claim_leaked_and_no_gang_half_bound(plane, admin, seed):
    with ExitStack() as stack:
        admin.install(*crds())
        stack.callback(admin.uninstall, *crds())
        admin.create(b.nvidia_class(), b.template("one"), *(o for n in range(NODES) for o in dra_node(f"n{n}", CARDS)))
        audit, run = stack.enter_context(DeviceAudit(plane)), Run(plane, stack, seed)
        faults = [kill_9, lost_lease, conflicts, pod_deleted, node_deleted, api_server_restart]
        for number, fault in enumerate(run.random.sample(faults, len(faults))):
            steps = fault(run)
            next(steps)
            objects = run.submit(number)
            assert run.sprung.wait(60), fault
            next(steps, None)
            wait_for(run.is_settled, f"the cluster to settle after {fault.__name__}")
            assert audit.held_twice == []
            for obj in sorted(objects, key=lambda each: each["kind"] != "Pod"):
                admin.delete(obj)
            wait_for(lambda: not any(each["status"] for each in admin.list("ResourceClaim")), "the claims' release")
        assert audit.held_twice == []
        assert audit.allocations_seen >= 6 * len(faults)
