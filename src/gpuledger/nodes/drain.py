"""Carry out one step of a removal."""

from typing import Any

from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.connect.client import StatusError
from gpuledger.connect.listing import EVERYWHERE, Lister
from gpuledger.nodes.blockers import occupants
from gpuledger.nodes.memory import Record
from gpuledger.nodes.metrics import NodeMetrics
from gpuledger.nodes.plan import RemovalStep
from gpuledger.nodes.provider import Provider
from gpuledger.nodes.settings import NodeSettings
from gpuledger.nodes.situation import Mark, mark_of, tainted_at
from gpuledger.policy.node_templates import DRAIN_TAINT
from gpuledger.runtime.control import Loop
from gpuledger.runtime.logs import log


class Drainer:
    def __init__(self, loop: Loop, provider: Provider, settings: NodeSettings, metrics: NodeMetrics) -> None:
        self._loop = loop
        self._provider = provider
        self._settings = settings
        self._metrics = metrics

    def take(self, step: RemovalStep, record: Record) -> None:
        group, machine, node, now = step.group, step.machine, step.node, self._loop.clock()
        if step.action == "taint" and node:
            self._set_taint(node, str(int(now)))
            self._tell(step, "ScaleDown", f"draining, because {step.reason}")
        elif step.action == "evict":
            self._evict(step)
        elif step.action == "mark" and group and machine and self._is_empty(node):
            self._provider.mark(machine, Mark(int(now), group.size))
        # A pass lies between these two, so that Cluster API's controllers have seen the mark when the size changes.
        elif step.action == "lower" and group and machine and self._is_empty(node):
            if self._provider.is_marked(machine):
                self._provider.resize(group, group.size - 1)
                record.deleted_at = now
                self._metrics.removed.labels(group.name).inc()
                self._tell(step, "ScaleDown", f"removed from {group.name}, because {step.reason}")
        elif step.action == "release":
            self.release(step)
            if step.failed:
                self.note_failure(record)

    def release(self, step: RemovalStep) -> None:
        """The mark goes first: a Machine that may yet be deleted must not get new pods."""
        if step.machine and mark_of(step.machine):
            self._provider.unmark(step.group, step.machine)
        if step.node and tainted_at(step.node) is not None:
            self._set_taint(step.node, None)
        self._tell(step, "ScaleDownFailed" if step.failed else "ScaleDownCancelled", f"kept, because {step.reason}")

    def note_failure(self, record: Record) -> None:
        record.failed_at = self._loop.clock()
        self._metrics.failures.labels("removal").inc()

    def _evict(self, step: RemovalStep) -> None:
        loop, node = self._loop, step.pods[0].spec.node_name
        for pod in step.pods:
            grace_seconds = min(pod.spec.termination_grace_period_seconds, self._settings.max_graceful_termination_sec)
            try:
                loop.writer.evict(pod, grace_seconds=grace_seconds)
            except StatusError as error:
                # A budget may allow it a moment later. The plan calls the drain off when its time is up.
                loop.events.record(pod, "ScaleDownFailed", f"It was not evicted from {node}: {error}", warning=True)
                return
            self._metrics.evicted.inc()
            loop.events.record(pod, "ScaleDown", f"Evicted, so that the node {node} can be removed.")

    def _is_empty(self, node: Node | None) -> bool:
        """Asks the server, since a pod that tolerates the taint may have come after the watch last spoke."""
        pods = self._loop.informer.serves(Pod)
        if node is None or pods is None:
            return node is None
        listing = Lister(self._loop.client).list_in(pods, EVERYWHERE, f"spec.nodeName={node.metadata.name}")
        found = [each for each in listing.objects if isinstance(each, Pod)]
        return not (listing.gaps or occupants(found, self._loop.clock()))

    def _set_taint(self, node: Node, value: str | None) -> None:
        """A patch replaces the whole list, so it is built from the server's, which has fields that we do not read."""
        loop = self._loop
        reply = loop.writer.get(node)
        current: dict[str, Any] = reply.data() if reply else {}
        if not current or current["metadata"]["uid"] != node.metadata.uid:
            raise StatusError(409, f"the node {node.metadata.name} has gone")
        taints = [each for each in current["spec"].get("taints") or () if each["key"] != DRAIN_TAINT]
        taints += [{"key": DRAIN_TAINT, "value": value, "effect": "NoSchedule"}] if value else []
        changes = {"metadata": {"resourceVersion": current["metadata"]["resourceVersion"]}, "spec": {"taints": taints}}
        loop.informer.take(loop.writer.patch(node, changes).typed(Node))

    def _tell(self, step: RemovalStep, reason: str, text: str) -> None:
        if subject := step.node or step.machine:
            log.info(f"{subject.kind} {subject.ref}: {text}")
        if step.node:
            self._loop.events.record(step.node, reason, f"{text[0].upper()}{text[1:]}.", warning=step.failed)
