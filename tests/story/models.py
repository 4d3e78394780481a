"""A kubelet that runs a stand-in model server for each pod of the model, and shares a load among them."""

import json
from itertools import count

from tests.control_plane.kubelet import Kubelet
from tests.control_plane.model_server import ModelServer
from tests.control_plane.processes import free_port

LABELS = {"model": "llama"}


class ModelKubelet(Kubelet):
    def __init__(self, admin, targets_file):
        """`targets_file` is kept current for Prometheus' file_sd."""
        super().__init__(admin)
        self.port = free_port()
        # In KV caches: 2.5 would fill two and a half replicas.
        self.load = 0.3
        self.servers = {}
        self._targets_file, self._targets = targets_file, None
        self._numbers = count(1)

    def __exit__(self, *_):
        super().__exit__()
        for server in self.servers.values():
            server.stop()

    def sync(self):
        super().sync()
        present = {pod["metadata"]["name"] for pod in self._admin.list("Pod", "ml")}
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
            return {}
        if name not in self.servers:
            high, low = divmod(next(self._numbers), 250)
            self.servers[name] = ModelServer(f"127.1.{high}.{low + 1}", self.port).start()
        return {"podIP": self.servers[name].host}
