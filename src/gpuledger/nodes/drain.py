"""Carry out the steps of removals."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.connect.client import StatusError
from gpuledger.connect.listing import EVERYWHERE, Lister
from gpuledger.nodes.blockers import occupants
from gpuledger.nodes.memory import Record
from gpuledger.nodes.plan import RemovalStep
from gpuledger.nodes.provider import Provider, RefusedError, TryAgainError, api_server_refusals
from gpuledger.nodes.reporter import ScalingReporter
from gpuledger.nodes.resizer import Resizer
from gpuledger.nodes.settings import NodeSettings
from gpuledger.nodes.situation import Mark, mark_of, tainted_at
from gpuledger.policy.node_groups import NodeGroup
from gpuledger.policy.node_templates import DRAIN_TAINT
from gpuledger.runtime.control import Loop


class Drainer:
    def __init__(
        self, loop: Loop, provider: Provider, resizer: Resizer, reporter: ScalingReporter, settings: NodeSettings
    ) -> None:
        self._loop, self._provider, self._resizer = loop, provider, resizer
        self._reporter, self._settings = reporter, settings

    def take(self, steps: Sequence[RemovalStep], record: Record) -> None:
        lowering: dict[NodeGroup, list[RemovalStep]] = defaultdict(list)
        for step in steps:
            if step.action == "lower" and step.group:
                lowering[step.group].append(step)
            else:
                self._attempt(partial(self._take, step, record), [step], record)
        # A pass lies between marking and lowering, so that Cluster API has seen the marks when the size changes.
        call_off = partial(self._call_off, record=record)
        for group, own in lowering.items():
            self._attempt(partial(self._resizer.delete, group, own, record, self._is_empty, call_off), own, record)

    def release(self, step: RemovalStep) -> None:
        """The mark goes first: a Machine that may yet be deleted must not get new pods."""
        if step.instance and mark_of(step.instance):
            self._provider.unmark(step.group, step.instance)
        if step.node and tainted_at(step.node) is not None:
            self._set_taint(step.node, None)
        self._reporter.kept(step)

    def _attempt(self, write: Callable[[], None], steps: Sequence[RemovalStep], record: Record) -> None:
        try:
            with api_server_refusals():
                write()
        except TryAgainError as error:
            self._reporter.put_off(steps[0].group, error)
        except RefusedError as error:
            if steps[0].action == "release":
                raise
            for step in steps:
                if not (step.instance and step.instance.key in record.deleted):
                    self._call_off(step, error, record)

    def _call_off(self, step: RemovalStep, error: RefusedError, record: Record) -> None:
        """A step that will go on being refused must not hold its node until the time is up."""
        if step.node:
            record.failed_at = self._loop.clock()
        elif step.group:
            # That may go on for good, and must not keep other groups from shrinking.
            record.refused_at[step.group.name] = self._loop.clock()
        self.release(step._replace(reason=str(error), failed=True))

    def _take(self, step: RemovalStep, record: Record) -> None:
        now = self._loop.clock()
        if step.action == "taint" and step.node:
            self._set_taint(step.node, str(int(now)))
            self._reporter.draining(step)
        elif step.action == "evict":
            self._evict(step)
        elif step.action == "mark" and step.group and step.instance and self._is_empty(step):
            self._provider.mark(step.instance, Mark(int(now), step.group.size))
        elif step.action == "cancel":
            self._resizer.cancel(step, record)
        elif step.action == "release":
            self.release(step)
            if step.failed:
                record.failed_at = now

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
            self._reporter.evicted(pod)

    def _is_empty(self, step: RemovalStep) -> bool:
        """Asks the server, since a pod that tolerates the taint may have come after the watch last spoke."""
        node, pods = step.node, self._loop.informer.serves(Pod)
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
            raise TryAgainError(f"the node {node.metadata.name} has gone")
        taints = [each for each in current["spec"].get("taints") or () if each["key"] != DRAIN_TAINT]
        taints += [{"key": DRAIN_TAINT, "value": value, "effect": "NoSchedule"}] if value else []
        changes = {"metadata": {"resourceVersion": current["metadata"]["resourceVersion"]}, "spec": {"taints": taints}}
        loop.informer.take(loop.writer.patch(node, changes).typed(Node))
