"""Leader election by a Lease, on a thread of its own, so that a long pass never delays a renewal.

No clocks are compared between machines. A Lease is free once we have watched it stay unchanged for its duration, and
its holder stops writing a third of that duration earlier.
"""

import math
import secrets
import socket
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from gpuledger.cluster.meta import Ref
from gpuledger.connect.api_objects import Address, Writer
from gpuledger.connect.client import Client, StatusError
from gpuledger.errors import ClusterError, GpuledgerError
from gpuledger.runtime.logs import log

# Kubernetes' own controllers use 15, 10 and 2 seconds.
_WRITING_SHARE, _RETRY_SHARE = 10 / 15, 2 / 15


class NotLeaderError(ClusterError):
    """A write was not sent, because this process does not hold the Lease."""


class Lease:
    def __init__(self, client: Client, ref: Ref, duration_seconds: float) -> None:
        self._address = Address("coordination.k8s.io/v1", "Lease", ref)
        self._duration = duration_seconds
        self._writer = Writer(client, lambda: duration_seconds * (1 - _WRITING_SHARE))
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        # The last version that was seen, and when it first was.
        self._seen = "", 0.0
        self._good_until = 0.0
        self._trouble = ""
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="lease", daemon=True)
        # Grows each time that this process comes to lead. Another may have led in between.
        self.term = 0

    def seconds_left(self) -> float:
        """For how long this process may still write."""
        return max(0.0, self._good_until - time.monotonic())

    def start(self) -> None:
        """The first try is made at once, so that a missing permission or namespace ends the program."""
        self._try()
        self._thread.start()

    def release(self) -> None:
        """Spares the next leader the wait. Call it only when no write is under way."""
        self._stopped.set()
        self._thread.join(self._duration)
        self._good_until = 0.0
        with suppress(GpuledgerError):
            if (found := self._read()) and found["spec"].get("holderIdentity") == self._identity:
                self._write(found, {"holderIdentity": ""})

    def _run(self) -> None:
        while not self._stopped.wait(self._duration * _RETRY_SHARE):
            try:
                self._try()
            except GpuledgerError as error:
                self._say(f"cannot renew or take the Lease {self._address.ref}: {error}")

    def _try(self) -> None:
        found, begun_at = self._read(), time.monotonic()
        spec = found["spec"] if found else {}
        holder, now = spec.get("holderIdentity"), datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        if found and (version := found["metadata"]["resourceVersion"]) != self._seen[0]:
            self._seen = version, begun_at
        changes = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": math.ceil(self._duration),
            "renewTime": now,
        }
        if holder != self._identity:
            self._good_until = 0.0
            if holder and begun_at < self._seen[1] + spec.get("leaseDurationSeconds", self._duration):
                self._say(f"standing by: {holder} holds the Lease {self._address.ref}")
                return
            changes |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        try:
            self._write(found, changes)
        except StatusError as error:
            if error.status != 409:
                raise
            return
        if not self.seconds_left():
            self.term += 1
            log.info(f"leading as {self._identity}")
        self._good_until, self._trouble = begun_at + self._duration * _WRITING_SHARE, ""

    def _read(self) -> dict[str, Any] | None:
        reply = self._writer.get(self._address)
        return {"spec": {}} | reply.data() if reply else None

    def _write(self, found: dict[str, Any] | None, spec: dict[str, Any]) -> None:
        if found:
            version = {"resourceVersion": found["metadata"]["resourceVersion"]}
            self._writer.patch(self._address, {"metadata": version, "spec": spec})
        else:
            api_version, kind, ref = self._address
            self._writer.create({"apiVersion": api_version, "kind": kind, "metadata": ref._asdict(), "spec": spec})

    def _say(self, trouble: str) -> None:
        if trouble != self._trouble:
            log.warning(trouble)
        self._trouble = trouble
