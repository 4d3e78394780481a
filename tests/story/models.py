"""A kubelet that runs a stand-in model server for each pod of the model, and shares a load among them."""

import json
from itertools import cycle

from tests.control_plane.device_plugin import PluginKubelet
from tests.control_plane.model_server import ModelServer
from tests.control_plane.processes import free_port

LABELS = {"model": "llama"}
HOSTS = [f"127.1.0.{number}" for number in range(1, 251)]


class ModelKubelet(PluginKubelet):
    def __init__(self, admin, targets_file):
        """`targets_file` is kept current for Prometheus' file_sd."""
        super().__init__(admin)
        self.port = free_port()
        # In KV caches: 2.5 would fill two and a half replicas.
        self.load = 0.3
        self.servers = {}
        # The names of its pods, from the moment that the API server has them as Ready.
        self.ready = set()
        self._targets_file, self._targets = targets_file, None
        self._hosts = cycle(HOSTS)

    def __exit__(self, *_):
        super().__exit__()
        for server in self.servers.values():
            server.stop()

    def sync(self):
        super().sync()
        present = {pod["metadata"]["name"] for pod in self._admin.list("Pod", "ml")}
        self.ready = self.ready & present
        # With no grace, so that the router may still pick a server that has gone.
        for name in self.servers.keys() - present:
            self.servers.pop(name).stop()
        for server in self.servers.values():
            server.kv_usage = min(1, self.load / len(self.servers))
        targets = [{"targets": [s.address], "labels": {"namespace": "ml", "pod": n}} for n, s in self.servers.items()]
        if targets != self._targets:
            self._targets, draft = targets, self._targets_file.with_suffix(".new")
            draft.write_text(json.dumps(targets))
            draft.replace(self._targets_file)

    def _start(self, pod):
        name = pod["metadata"]["name"]
        if not LABELS.items() <= pod["metadata"].get("labels", {}).items():
            return super()._start(pod)
        if name not in self.servers:
            used = {server.host for server in self.servers.values()}
            self.servers[name] = ModelServer(next(h for h in self._hosts if h not in used), self.port).start()
        status = {"podIP": self.servers[name].host, "conditions": [{"type": "Ready", "status": "True"}]}
        self._admin.patch(pod, {"status": status}, "/status")
        self.ready = self.ready | {name}
        return {}
