"""The story's cluster as the soak has it: with two routers, fractions, nodes to fragment and a model that may sleep."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from bench.measure import ROOT
from tests import builders as b
from tests.control_plane.envoy import Envoy
from tests.control_plane.processes import ControlPlane
from tests.needs import fetched
from tests.router.builders import config, plugin
from tests.scheduler.builders import gpu_node, queue
from tests.story.models import HOSTS
from tests.story.site import PORTS, QUEUE, Site

GAUDI = "habana.ai/gaudi"
ROUTERS = ("route", "route/1")
PROCESSES = (*PORTS, ROUTERS[1])
GPUS_AT_REST = 14
# A machine that fails may take four replicas with it.
_PICKER = plugin("max-score-picker", maxNumOfEndpoints=5)


def router_config(*, has_flow_control: bool) -> str:
    """The default scorers, or the example of flow control. Both name fallbacks, as docs/route.md advises."""
    if not has_flow_control:
        return config("queue-scorer", "kv-cache-utilization-scorer", "prefix-cache-scorer", _PICKER)
    example = yaml.safe_load((ROOT / "examples/route/flow-control.yaml").read_text())
    return json.dumps(example | {"plugins": [*example["plugins"], _PICKER]})


def service(name: str, *, cards: int = 0, fraction: float = 0, replicas: int = 1) -> dict[str, Any]:
    """A Deployment whose pods each take Gaudi cards, or a part of an NVIDIA card."""
    labels = {"app": name, QUEUE: "notebooks"}
    template = b.pod_template({GAUDI: cards} if cards else None, labels=labels, schedulerName="gpuledger")
    template["metadata"]["annotations"] = {"gpu-fraction": str(fraction)} if fraction else {}
    spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
    return b.resource("apps/v1", "Deployment", name, "ml", spec=spec)


def _change(values: dict[str, Any]) -> None:
    values["schedule"]["gpuSharing"] = {"enabled": True, "runtimeClassName": ""}
    values["scaleReplicas"]["args"] += ["--scale-to-zero", "--quiet-period=6s"]
    values["route"]["config"] = json.loads(router_config(has_flow_control=False))


@contextmanager
def soak_site() -> Iterator[tuple[Site, Envoy]]:
    with (
        tempfile.TemporaryDirectory() as plane_folder,
        tempfile.TemporaryDirectory() as site_folder,
        ControlPlane(fetched(), Path(plane_folder)) as plane,
        Site(plane, Path(site_folder), change_values=_change, processes=PROCESSES) as site,
    ):
        nodes = gpu_node("plugin", 2), b.node("left", {GAUDI: 2}), b.node("right", {GAUDI: 2})
        site.admin.create(*nodes, queue("notebooks", quota=6), *_fraction_webhook(site))
        first, second = (site.release.port("route", 9002, replica) for replica in range(len(ROUTERS)))
        servers = [f"{host}:{site.models.port}" for host in HOSTS]
        with Envoy(first, tls=True, servers=servers, more_pickers=[second]) as envoy:
            yield site, envoy


def _fraction_webhook(site: Site) -> list[dict[str, Any]]:
    """The chart's, with a Service that leads to loopback."""
    (hooks,) = site.release.of_kind("MutatingWebhookConfiguration")
    for hook in hooks["webhooks"]:
        hook["clientConfig"]["service"]["port"] = site.release.port("schedule", 9443)
    (found,) = (each for each in site.release.of_kind("Service") if each["metadata"]["name"] == "gpuledger-schedule")
    return [found | {"spec": {"type": "ExternalName", "externalName": "localhost"}}, hooks]
