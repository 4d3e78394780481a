"""All five controllers and `serve` in one cluster, from a quiet day through a busy one and back."""

import re
import time

import pytest
import yaml

from tests.control_plane.admin import ApiError, wait_for
from tests.control_plane.chart import CHART
from tests.nodes.builders import CAPI, node_group
from tests.story.census import Census
from tests.story.site import Site, training

SECONDS = 120


@pytest.fixture
def site(plane, tmp_path):
    with Site(plane, tmp_path) as running:
        yield running
        print(running.logs())


def until(site, what, *, replicas, **totals):
    """The books must come to what is known by construction."""
    wanted = dict(zip(("intel", "amd", "nvidia"), replicas, strict=True)), {"pending": 0, **totals}
    wait_for(lambda: (site.ready_replicas(), site.totals()) == wanted, what, SECONDS)
    assert not site.audit.breaches


def every_replica_answers(site):
    unheard = {server.address for server in site.models.servers.values()}
    wait_for(
        lambda: site.figure("route", "gpuledger_router_endpoints", state="ready") == len(unheard),
        "the router to follow",
    )

    def ask():
        response = site.envoy.complete(f"Question {time.time()}")
        assert response.status == 200, response.data
        unheard.discard(response.headers["x-served-by"])
        return not unheard

    wait_for(ask, "an answer from every replica", SECONDS)


def test_a_model_grows_a_gang_takes_its_share_back_and_everything_shrinks(site):
    admin, machines = site.admin, site.machines
    until(site, "the first replica", replicas=(1, 0, 0), gpus=8, allocated=1)
    every_replica_answers(site)

    site.models.load = 20
    until(site, "replicas on every vendor and on a new node", replicas=(2, 2, 6), gpus=12, allocated=10)
    every_replica_answers(site)
    assert machines.created == ["burst-0"]

    # With more nodes to be had, the replicas that are evicted next would rightly get one.
    admin.patch(
        node_group("burst"), {"metadata": {"annotations": {f"{CAPI}/cluster-api-autoscaler-node-group-max-size": "1"}}}
    )
    with pytest.raises(ApiError, match=r"spec\.runtimeRef"):
        admin.create(training("typo") | {"spec": {"runtimeRef": {"name": "no-such-runtime"}}})
    admin.create(training("tune"))
    # The load still needs the two evicted replicas, so their successors wait in their queue and evict nobody back.
    until(site, "the gang to take its queue's four GPUs", replicas=(2, 2, 4), gpus=12, allocated=12, pending=2)
    wait_for(lambda: [pod["status"]["phase"] for pod in site.job_sets.pods("tune")] == ["Running"] * 2, "the gang")
    queues = {each["name"]: each["allocated"] for each in site.running["schedule"].api("plan")["queues"]}
    assert queues == {"research": 4, "serving": 8}
    every_replica_answers(site)

    site.models.load = 0.3
    until(site, "the model to shrink", replicas=(1, 0, 0), gpus=site_gpus(site), allocated=5)
    site.job_sets.finish("tune")
    until(site, "the node to go", replicas=(1, 0, 0), gpus=8, allocated=1)
    conditions = wait_for(lambda: admin.get(training("tune"))["status"].get("conditions"), "the job's end")
    assert [each["type"] for each in conditions] == ["Complete"]
    assert not Census(admin).devices_held
    assert not [taint for node in admin.list("Node") for taint in node["spec"].get("taints", ())]

    # Nobody undid what another had done, and nobody lacked a permission.
    wait_for(lambda: machines.deleted, "the Machine to follow its node")
    assert (machines.created, machines.deleted) == (["burst-0"], ["burst-0"])
    assert [site.audit.turns(f"llama-{vendor}") for vendor in ("intel", "amd", "nvidia")] == [1, 1, 1]
    assert site.figure("schedule", "gpuledger_scheduler_evictions_total") == 2
    assert site.figure("scale-nodes", "gpuledger_scale_nodes_evicted_pods_total") == 0
    assert not re.findall(r".*(?:ERROR|403|no permission).*", site.logs())
    assert site.audit.agreements > 20

    the_dashboard_and_alerts_read_what_was_exported(site.prometheus)


def site_gpus(site):
    """The new node stays only if a member of the gang is on it."""
    return 12 if any(pod["spec"]["nodeName"] == "burst-0" for pod in site.job_sets.pods("tune")) else 8


def the_dashboard_and_alerts_read_what_was_exported(prometheus):
    panels = yaml.safe_load((CHART / "files/dashboard.yaml").read_text())["panels"]
    queries = [
        target["expr"].replace("$__rate_interval", "10s") for panel in panels for target in panel.get("targets", ())
    ]
    highest = {
        query: [float(each["value"][1]) for each in prometheus.query(f"max_over_time(({query})[10m:1s])")]
        for query in queries
    }
    assert [query for query, values in highest.items() if not values] == []
    assert highest[queries[0]] == [12]
    for name in set(re.findall(r"gpuledger_\w+", (CHART / "files/alerts.yaml").read_text())):
        assert prometheus.query(f"count_over_time({name}[10m])"), name
