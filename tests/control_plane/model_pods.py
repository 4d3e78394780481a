"""Stand-ins for what runs in a model's pods, for a router that turns requests away, and for a metrics adapter."""

import json
import math
import ssl
from contextlib import contextmanager
from itertools import count
from urllib.parse import parse_qs, urlsplit

import trustme

from gpuledger.telemetry.series import NO_ENDPOINT
from tests.builders import resource
from tests.control_plane.admin import wait_for
from tests.control_plane.looping import Looping
from tests.control_plane.model_server import ModelServer
from tests.control_plane.processes import free_port
from tests.control_plane.stand_in import StandIn, series


class ModelPods(Looping, StandIn):
    """Each running pod whose `app` label is a key of `demand` gets an address and a ModelServer on `pod_port`.

    A demand is in whole KV caches, and is spread over the app's pods. Its own page has the series of all of them.
    """

    def __init__(self, admin, **demand):
        super().__init__()
        self.demand, self.pod_port, self.servers = demand, free_port(), {}
        self._admin, self._numbers = admin, count(1)

    def __enter__(self):
        return super().__enter__().start()

    def __exit__(self, *_):
        super().__exit__()
        for server in (self, *self.servers.values()):
            server.stop()

    def page(self):
        lines = (line for server in list(self.servers.values()) for line in server.page().splitlines(keepends=True))
        return "".join(line for line in lines if not line.startswith("#"))

    def sync(self):
        apps = {}
        for pod in self._admin.list("Pod"):
            metadata = pod["metadata"]
            app, uid = metadata.get("labels", {}).get("app"), metadata["uid"]
            if app in self.demand and pod["status"]["phase"] == "Running" and not metadata.get("deletionTimestamp"):
                apps[uid] = app
                if uid not in self.servers:
                    address = "127.77.{}.{}".format(*divmod(next(self._numbers), 256))
                    labels = {"namespace": metadata["namespace"], "pod": metadata["name"]}
                    self._admin.patch(pod, {"status": {"podIP": address, "podIPs": [{"ip": address}]}}, "/status")
                    self.servers[uid] = ModelServer(address, self.pod_port, blocks=6250, labels=labels).start()
        for uid in self.servers.keys() - apps.keys():
            self.servers.pop(uid).stop()
        for uid, app in apps.items():
            server, share = self.servers[uid], self.demand[app] / list(apps.values()).count(app)
            excess_tokens = max(0, share - 1) * server.blocks * server.block_size
            server.kv_usage, server.running = min(1, share), int(share > 0)
            server.waiting = round(excess_tokens / (server.prompt_tokens + server.output_tokens))
            server.finish(math.ceil(10 * server.kv_usage))


class Refusals(StandIn):
    """The counter of a router that has no endpoint. As in the real one, it is born with the first request."""

    requests = 0

    def page(self):
        labels = {"pool_namespace": "ml", "pool": "pool", "model_name": "llama"}
        return series(NO_ENDPOINT, labels, self.requests) if self.requests else "# Nothing has been refused.\n"


class _Adapter(StandIn):
    def __init__(self, prometheus):
        super().__init__()
        self._prometheus = prometheus

    def get(self, exchange):
        url, version = urlsplit(exchange.path), "external.metrics.k8s.io/v1beta1"
        if url.path == f"/apis/{version}":
            body = {"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": version, "resources": []}
        elif "/namespaces/" in url.path:
            name, (selector,) = url.path.rpartition("/")[2], parse_qs(url.query)["labelSelector"]
            matchers = ",".join('{}="{}"'.format(*each.split("=")) for each in selector.split(","))
            values = [each["value"][1] for each in self._prometheus.query(f"{name}{{{matchers}}}")]
            items = [{"metricName": name, "timestamp": "2026-01-01T00:00:00Z", "value": each} for each in values]
            body = {"kind": "ExternalMetricValueList", "apiVersion": version, "metadata": {}, "items": items}
        else:
            exchange.answer(b"", 404)
            return
        exchange.answer(json.dumps(body).encode(), headers={"Content-Type": "application/json"})


@contextmanager
def external_metrics(admin, prometheus):
    """Serves a Prometheus' series to the cluster's real HPA controller."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("localhost").configure_cert(tls)
    adapter = _Adapter(prometheus).start(tls)
    service = resource(
        "v1", "Service", "adapter", "default", spec={"type": "ExternalName", "externalName": "localhost"}
    )
    spec = {"group": "external.metrics.k8s.io", "version": "v1beta1", "groupPriorityMinimum": 100, "versionPriority": 1}
    spec |= {
        "service": {"namespace": "default", "name": "adapter", "port": adapter.port},
        "insecureSkipTLSVerify": True,
    }
    api = resource("apiregistration.k8s.io/v1", "APIService", "v1beta1.external.metrics.k8s.io", spec=spec)
    try:
        admin.create(service, api)
        wait_for(lambda: "True" in str(admin.get(api)["status"]), "the adapter to be found")
        yield
    finally:
        admin.delete(api)
        admin.delete(service)
        adapter.stop()
