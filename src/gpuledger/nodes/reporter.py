"""Tell of what the autoscaler does: in its log, its metrics, and events with Cluster Autoscaler's reasons."""

from collections.abc import Callable, Iterable

from gpuledger.cluster.meta import NEW, Object
from gpuledger.cluster.pods import Pod
from gpuledger.ledger.wording import plural
from gpuledger.nodes.memory import Record
from gpuledger.nodes.metrics import NodeMetrics
from gpuledger.nodes.plan import NodeDecision, RemovalStep
from gpuledger.policy.node_groups import NodeGroup
from gpuledger.runtime.control import Loop
from gpuledger.runtime.logs import log


class ScalingReporter:
    def __init__(self, loop: Loop, status: Callable[[], Object]) -> None:
        """Events about groups and the cluster are put on the ConfigMap that `status` gives."""
        self._events, self._status = loop.events, status
        self.metrics = NodeMetrics(loop.metrics)
        self._warnings: list[str] = []
        self._last_put_off = ""
        self.writes_put_off = 0

    def planned(self, decision: NodeDecision) -> None:
        plan, record = decision.plan, self._events.record
        for warning in plan.warnings:
            if warning not in self._warnings:
                log.warning(warning)
        self._warnings = plan.warnings
        for pod, why in decision.unhelped:
            record(pod, "NotTriggerScaleUp", f"No group can help. {why}")
        for member in (member for group in decision.groups for member in group.staying):
            if member.node and member.state == "unready" and member.node.ready:
                record(
                    member.node, "ScaleUpTimedOut", f"It is past its time to start, and {member.lack}.", warning=True
                )
        if decision.unhealthy:
            self._on_status("ClusterUnhealthy", f"Nothing is scaled while {decision.unhealthy}", warning=True)
        if any("--max-nodes-total" in group.reason for group in plan.groups):
            self._on_status("MaxNodesTotalReached", "Pods wait, and --max-nodes-total allows no more", warning=True)

    def grown(self, group: NodeGroup, nodes: int, pods: Iterable[Pod], reason: str) -> None:
        self.metrics.added.labels(group.name).inc(nodes)
        log.info(message := f"{group.name} grows from {group.size} to {group.size + nodes}: {reason}")
        self._on_status("ScaledUpGroup", message)
        for pod in pods:
            if NEW not in pod.metadata.name:
                self._events.record(pod, "TriggeredScaleUp", f"{message}.")

    def backs_off(self, group: str, record: Record) -> None:
        backoff = record.backoffs[group]
        self.metrics.failures.labels("scale-up").inc()
        log.warning(message := f"{group} backs off for {backoff.seconds:g} s, because {backoff.cause}")
        self._on_status("ScaleUpTimedOut" if backoff.timed_out else "FailedToScaleUpGroup", message, warning=True)

    def put_off(self, group: NodeGroup | None, error: Exception) -> None:
        if (message := f"a change to {group.name if group else 'a node'} is put off: {error}") != self._last_put_off:
            log.info(message)
        self._last_put_off = message
        self.writes_put_off += 1

    def cancelled(self, step: RemovalStep) -> None:
        assert step.group is not None
        message = f"{step.group.name} no longer asks for {plural(step.replicas, 'node')}, because {step.reason}"
        log.info(message)
        self._on_status("DeleteUnregistered", message)

    def draining(self, step: RemovalStep) -> None:
        self._tell(step, "ScaleDown", f"draining, because {step.reason}")

    def evicted(self, pod: Pod) -> None:
        self.metrics.evicted.inc()
        self._events.record(pod, "ScaleDown", f"Evicted, so that the node {pod.spec.node_name} can be removed.")

    def removed(self, step: RemovalStep) -> None:
        assert step.group is not None
        self.metrics.removed.labels(step.group.name).inc()
        message = self._tell(step, "ScaleDown", f"removed from {step.group.name}, because {step.reason}")
        self._on_status("ScaleDownEmpty" if step.node else "DeleteUnregistered", message)

    def kept(self, step: RemovalStep) -> None:
        if step.failed:
            self.metrics.failures.labels("removal").inc()
        self._tell(step, "ScaleDownFailed" if step.failed else "ScaleDownCancelled", f"kept, because {step.reason}")

    def _tell(self, step: RemovalStep, reason: str, text: str) -> str:
        if step.node:
            subject = f"Node {step.node.ref}"
            self._events.record(step.node, reason, f"{text[0].upper()}{text[1:]}.", warning=step.failed)
        elif step.instance:
            subject = f"Machine {step.instance.full_name}"
        else:
            subject = f"{plural(step.replicas, 'replica')} of {step.group and step.group.name}"
        log.info(message := f"{subject}: {text}")
        return message

    def _on_status(self, reason: str, message: str, *, warning: bool = False) -> None:
        self._events.record(self._status(), reason, f"{message.removesuffix('.')}.", warning=warning)
