"""Keep the status of Queues and PodGroups current, without holding up bindings."""

import time
from collections.abc import Sequence
from typing import Any

from gpuledger.connect.client import StatusError
from gpuledger.errors import GpuledgerError
from gpuledger.ledger.wording import plural
from gpuledger.runtime.logs import log
from gpuledger.scheduler.plan import ObjectStatus
from gpuledger.scheduler.writes import Writes

_MOST_AT_ONCE = 100
_REST_SECONDS, _REST_AFTER_FAILURE_SECONDS = 1, 60


class StatusWriter:
    def __init__(self, writes: Writes) -> None:
        self._writes = writes
        # By UID, the one that was written longest ago first.
        self._written: dict[str, dict[str, Any]] = {}
        self._due_at = 0.0

    def forget(self) -> None:
        self._written.clear()

    def write(self, statuses: Sequence[ObjectStatus]) -> None:
        if time.monotonic() < self._due_at:
            return
        by_uid, writer = {each.object.metadata.uid: each for each in statuses}, self._writes.writer
        self._written = {uid: status for uid, status in self._written.items() if uid in by_uid}
        due = [each for uid, each in by_uid.items() if uid not in self._written]
        due += [by_uid[uid] for uid, status in self._written.items() if by_uid[uid].status != status]
        problems = []
        for (obj, status), outcome in self._writes.each(
            lambda each: writer.patch(each.object, {"status": each.status}, "status"), due[:_MOST_AT_ONCE]
        ):
            self._written.pop(obj.metadata.uid, None)
            if isinstance(outcome, GpuledgerError) and not (isinstance(outcome, StatusError) and outcome.status == 404):
                problems.append(outcome)
            else:
                self._written[obj.metadata.uid] = status
        if problems:
            log.warning(f"the status of {plural(len(problems), 'object')} could not be written: {problems[0]}")
        self._due_at = time.monotonic() + (_REST_AFTER_FAILURE_SECONDS if problems else _REST_SECONDS)
