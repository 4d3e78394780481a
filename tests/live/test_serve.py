"""`serve` following the real control plane."""

import json

from tests import builders as b
from tests.builders import GPU, pod
from tests.control_plane.admin import wait_for
from tests.serving import serving

CLUSTER = (b.node(), b.nvidia_class(), b.resource_slice("n1", b.gpus(2)), b.template("t"), b.node("n2", {GPU: 4}))
GROUPINGS = ("model", "node", "device", "workload", "pod")


def figures(server):
    totals = server.api("report")["totals"]
    return tuple(totals[name] for name in ("allocated", "free", "unavailable", "unknown", "pending"))


def reaches(server, live, *expected):
    """Wait for some figures, and then for every report to equal one made from scratch."""
    wait_for(lambda: figures(server) == expected and not server.api("report")["stale"], f"the figures {expected}")
    for by in GROUPINGS:
        wait_for(
            lambda by=by: server.api(f"report?by={by}") == live("report", "--by", by) | {"stale": False},
            f"the reports by {by} to be equal",
        )
    return server.ask("/readyz").status == 200


def test_it_equals_a_fresh_report_after_each_change(plane, admin, live):
    with serving("--kubeconfig", plane.admin_kubeconfig) as server:
        assert reaches(server, live, 0, 0, 0, 0, 0)
        admin.create(*CLUSTER)
        assert reaches(server, live, 0, 6, 0, 0, 0)
        admin.create(pod("dra", None, templates=["t"]), pod("plugin", "n2", {GPU: 3}), pod("big", None, {GPU: 8}))
        assert reaches(server, live, 4, 2, 0, 0, 8)
        assert server.api("why/ml/big")["schedulable"] is False
        admin.patch(b.node("n2"), {"spec": {"unschedulable": True}})
        admin.delete(pod("dra"))
        assert reaches(server, live, 3, 2, 1, 0, 8)
        admin.delete(pod("big"))
        admin.delete(b.resource_slice("n1"))
        assert reaches(server, live, 3, 0, 1, 0, 0)
        server.process.terminate()
        assert server.process.wait(timeout=30) == 0


def test_it_is_stale_while_the_api_server_is_down_and_then_catches_up(plane, admin, live):
    admin.create(*CLUSTER, pod("early", "n2", {GPU: 1}))
    with plane.another_api_server() as kubeconfig, serving("--kubeconfig", kubeconfig) as server:
        assert reaches(server, live, 1, 5, 0, 0, 0)
        port = int(json.loads(kubeconfig.read_text())["clusters"][0]["cluster"]["server"].rpartition(":")[2])
        plane.kill("another-api")

        wait_for(lambda: figures(server) == (1, 0, 0, 5, 0), "nothing to be free")
        report, metrics = server.api("report"), server.metrics()
        assert (report["stale"], report["complete"]) == (True, False)
        assert [metrics[f"gpuledger_{name}"][0].value for name in ("stale", "complete")] == [1, 0]
        assert (server.ask("/readyz").status, server.ask("/healthz").status) == (503, 200)
        assert server.api("page")["clusters"][0]["stale"]

        admin.delete(pod("early"))
        admin.create(pod("late", "n2", {GPU: 2}), pod("dra", None, templates=["t"]))
        plane.start_api_server("another-api", port)
        assert reaches(server, live, 3, 3, 0, 0, 0)
        assert "is stale" in server.log
        assert "the view is current again" in server.log


def test_owners_whose_crds_appear_later_name_the_workload(plane, admin, live):
    def crd(kind):
        version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": {"type": "object"}}}
        names = {"kind": kind, "plural": f"{kind.lower()}s"}
        spec = {"group": "late.example.com", "scope": "Namespaced", "names": names, "versions": [version]}
        name = f"{names['plural']}.late.example.com"
        return b.resource("apiextensions.k8s.io/v1", "CustomResourceDefinition", name, spec=spec)

    def is_served(kind):
        found = admin.call("GET", "/apis/late.example.com/v1", missing_ok=True)
        return isinstance(found, dict) and any(each["kind"] == kind for each in found.get("resources", ()))

    def owned_by(obj):
        fields = {key: obj[key] for key in ("apiVersion", "kind")} | {
            key: obj["metadata"][key] for key in ("name", "uid")
        }
        return {"ownerReferences": [fields | {"controller": True}]}

    admin.create(*CLUSTER, pod("early", "n2", {GPU: 1}))
    with serving("--kubeconfig", plane.admin_kubeconfig) as server:
        metadata = {}
        for kind in ("Sweep", "Trial"):
            admin.create(crd(kind))
            wait_for(lambda kind=kind: is_served(kind), "the CRD")
            owner = b.resource("late.example.com/v1", kind, kind.lower(), "ml", metadata)
            metadata = owned_by(*admin.create(owner))
        admin.create(pod("late", "n2", {GPU: 2}, metadata=metadata))
        assert reaches(server, live, 3, 3, 0, 0, 0)
        rows = server.api("report?by=workload")["rows"]
        assert {row["name"]: row["kind"] for row in rows} == {"ml/early": "Pod", "ml/sweep": "Sweep"}
