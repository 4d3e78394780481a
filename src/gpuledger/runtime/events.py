"""Kubernetes Events. They are a courtesy: sent in the background, not repeated, and dropped when too many wait."""

import itertools
import queue
import threading
import time
from contextlib import suppress
from typing import Any

from gpuledger.cluster.meta import Object
from gpuledger.cluster.times import timestamp
from gpuledger.connect.api_objects import Address, Writer
from gpuledger.connect.client import StatusError
from gpuledger.errors import GpuledgerError
from gpuledger.runtime.logs import log

# The API server forgets an event after an hour, so one that still holds is sent again before that.
_REPEAT_SECONDS = 1800
# Fifty a second, which is kube-scheduler's default for all its requests.
_BURST, _PAUSE_SECONDS = 25, 0.5
_MAX_WAITING = 1000
_MAX_REMEMBERED = 50_000
_MAX_MESSAGE_CHARACTERS = 1024


class Events:
    def __init__(self, writer: Writer, component: str) -> None:
        self._writer = writer
        self._component = component
        self._waiting: queue.Queue[dict[str, Any]] = queue.Queue(_MAX_WAITING)
        self._sent: dict[int, float] = {}
        threading.Thread(target=self._run, name="events", daemon=True).start()

    def record(self, about: Object, reason: str, message: str, *, warning: bool = False) -> None:
        """Call it from `apply`, on the worker."""
        address, uid, now = Address.of(about), about.metadata.uid, time.monotonic()
        key = hash((address, uid, reason, message))
        if now < self._sent.get(key, now):
            return
        stamp = timestamp(time.time())
        namespace, name = address.ref
        involved = {"apiVersion": address.api_version, "kind": address.kind, "namespace": namespace, "name": name}
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": f"{name[:50].rstrip('.-')}-", "namespace": namespace or "default"},
            "involvedObject": involved | {"uid": uid},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message[:_MAX_MESSAGE_CHARACTERS],
            "source": {"component": self._component},
            "firstTimestamp": stamp,
            "lastTimestamp": stamp,
            "count": 1,
        }
        with suppress(queue.Full):
            self._waiting.put_nowait(event)
            if len(self._sent) >= _MAX_REMEMBERED:
                self._sent.clear()
            self._sent[key] = now + _REPEAT_SECONDS

    def _run(self) -> None:
        is_refused = False
        for number in itertools.count(1):
            try:
                self._writer.create(self._waiting.get())
            except GpuledgerError as error:
                if isinstance(error, StatusError) and error.status == 403 and not is_refused:
                    is_refused = True
                    log.warning(f"an event was not recorded: {error}")
            if not number % _BURST:
                time.sleep(_PAUSE_SECONDS)
