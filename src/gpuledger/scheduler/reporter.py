"""Tell waiting pods why they wait, and where room is kept for them."""

from collections.abc import Sequence
from typing import Any

from gpuledger.cluster.meta import Ref, condition
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.times import timestamp
from gpuledger.connect.api_objects import STRATEGIC_PATCH
from gpuledger.connect.client import StatusError
from gpuledger.errors import GpuledgerError
from gpuledger.ledger.wording import plural
from gpuledger.policy.queues import HoldCode
from gpuledger.runtime.logs import log
from gpuledger.scheduler.plan import Wait
from gpuledger.scheduler.writes import Writes

# Messages name whoever holds the GPUs, so in a busy cluster they would change all the time.
_REWORD_SECONDS = 60
# So that a long queue does not hold up the next bindings.
_MOST_PER_PASS = 200
_MAX_MESSAGE_CHARACTERS = 1000


class Reporter:
    def __init__(self, writes: Writes) -> None:
        self._writes = writes
        # By the pod's UID: the message, and when it was written.
        self._written: dict[str, tuple[str, float]] = {}
        self.is_behind = False

    def report(self, waits: Sequence[Wait]) -> set[Ref]:
        """Returns the pods that could not be told."""
        writes, now = self._writes, self._writes.loop.clock()
        uids = {wait.pod.metadata.uid for wait in waits}
        self._written = {uid: each for uid, each in self._written.items() if uid in uids}
        changes = [(wait, status) for wait in waits if (status := self._change(wait, now))]
        others = [each for each in changes if "nominatedNodeName" not in each[1]]
        self.is_behind = len(others) > _MOST_PER_PASS
        due = [each for each in changes if "nominatedNodeName" in each[1]] + others[:_MOST_PER_PASS]

        def write(change: tuple[Wait, dict[str, Any]]) -> Pod:
            pod, status = change[0].pod, change[1]
            # The guard keeps a pod that was bound a moment ago from being called unscheduled.
            patch = {"metadata": {"resourceVersion": pod.metadata.resource_version}, "status": status}
            return writes.writer.patch(pod, patch, "status", patch_type=STRATEGIC_PATCH).typed(Pod)

        failed, problem = set(), None
        for (wait, status), outcome in writes.each(write, due):
            if isinstance(outcome, GpuledgerError):
                failed.add(wait.pod.ref)
                is_race = isinstance(outcome, StatusError) and outcome.status in (404, 409)
                self.is_behind |= is_race
                problem = problem if is_race else outcome
            elif "conditions" in status:
                self._written[wait.pod.metadata.uid] = wait.hold.message, now
                writes.loop.events.record(wait.pod, "FailedScheduling", wait.hold.message, warning=True)
        if problem:
            self.is_behind = False
            log.warning(f"the status of {plural(len(failed), 'pod')} could not be written: {problem}")
        return failed

    def _change(self, wait: Wait, now: float) -> dict[str, Any]:
        pod, (code, message) = wait.pod, wait.hold
        status: dict[str, Any] = {}
        if code in (HoldCode.GATED, HoldCode.NOT_YET):
            return status
        if wait.nominated != pod.status.nominated_node_name:
            status["nominatedNodeName"] = wait.nominated or None
        old = condition(pod.status.conditions, "PodScheduled")
        said, said_at = self._written.setdefault(pod.metadata.uid, ("", now))
        is_reworded = said != message and (status or now >= said_at + _REWORD_SECONDS)
        if wait.is_marked and (old is None or old.reason != code or is_reworded):
            new = {"type": "PodScheduled", "status": "False", "reason": code}
            since = {} if old else {"lastTransitionTime": timestamp(now)}
            status["conditions"] = [new | since | {"message": message[:_MAX_MESSAGE_CHARACTERS]}]
        return status
