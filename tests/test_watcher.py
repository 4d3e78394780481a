"""How long a watcher waits before it tries again."""

import queue
from contextlib import contextmanager
from types import SimpleNamespace

from gpuledger.connect.discovery import Resource
from gpuledger.connect.listing import EVERYWHERE
from gpuledger.connect.watcher import Watcher
from gpuledger.errors import ClusterError


def test_a_watch_that_worked_is_tried_again_as_soon_after_the_tenth_outage_as_after_the_first(monkeypatch):
    @contextmanager
    def stream(*_, **__):
        yield [b'{"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "2"}}}']
        raise ClusterError("the server has gone")

    pauses = []
    stopped = SimpleNamespace(wait=lambda seconds: pauses.append(seconds) or len(pauses) > 20, is_set=bool)
    lister = SimpleNamespace(client=SimpleNamespace(stream=stream))
    monkeypatch.setattr(Watcher, "_list", lambda _: "1")
    watcher = Watcher("Pod", Resource("Pod", "v1", "pods", True), lister, queue.SimpleQueue(), stopped, 15, "")
    watcher.run({EVERYWHERE: "1"}, 0)
    assert 0 < max(pauses) <= 0.25
