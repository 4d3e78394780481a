"""The autoscaler on a live cluster."""

import re
import threading
from contextlib import suppress
from datetime import datetime

from gpuledger.cluster import machines
from gpuledger.cluster.controllers import DaemonSet, ReplicaSet, StatefulSet
from gpuledger.cluster.disruption import PodDisruptionBudget
from gpuledger.cluster.draft import supposing
from gpuledger.cluster.machines import AUTOSCALER_PREFIX, PRIORITIES_CONFIG_MAP
from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.times import moment_of
from gpuledger.connect.api_objects import Writer
from gpuledger.connect.client import StatusError
from gpuledger.connect.listing import Lister
from gpuledger.connect.live import read_kinds, read_succeeded
from gpuledger.connect.watching import Informer
from gpuledger.errors import GpuledgerError, InputError
from gpuledger.nodes.cluster_api import ClusterApi
from gpuledger.nodes.decide import decide
from gpuledger.nodes.drain import Drainer
from gpuledger.nodes.memory import NodeMemory, Order, Record, pod_id
from gpuledger.nodes.metrics import NodeMetrics
from gpuledger.nodes.plan import NodeDecision, Purchase, RemovalStep
from gpuledger.nodes.provider import Provider
from gpuledger.nodes.settings import NodeSettings
from gpuledger.nodes.situation import OutsideSources, mark_of
from gpuledger.nodes.state import SavedState, read_optional
from gpuledger.runtime.control import Controller, Loop
from gpuledger.runtime.logs import log
from gpuledger.workloads.gangs import too_few_to_start

_WORKLOAD_KINDS: tuple[type[Object], ...] = (DaemonSet, ReplicaSet, StatefulSet, PodDisruptionBudget)
_RIVAL_STATUS = "cluster-autoscaler-status"
# It writes its status in every scan, which is every 10 s by default.
_RIVAL_FRESH_SECONDS = 300
_STEP_SECONDS = 1
# Eleven characters each, in a ConfigMap of 1 MiB.
_MAX_ORDERED_PODS = 50_000


def kinds_to_follow(*, has_management_cluster: bool) -> tuple[type[Object], ...]:
    return _WORKLOAD_KINDS if has_management_cluster else (*_WORKLOAD_KINDS, *machines.SERVED_KINDS)


def cluster_api(loop: Loop, management: Lister | None, namespace: str) -> Provider:
    """With a `namespace`, Cluster API's objects in a management cluster are read only there."""
    if management is None:
        return ClusterApi(loop.informer, loop.writer, loop.clock, is_separate=False)
    scopes = dict.fromkeys(machines.SERVED_KINDS, namespace) if namespace else {}
    informer = Informer(management, read_kinds(management, machines.SERVED_KINDS, scopes=scopes))
    return ClusterApi(informer, Writer(management.client, loop.permit), loop.clock, is_separate=True)


class NodeAutoscaler(Controller[NodeDecision]):
    def __init__(self, loop: Loop, provider: Provider, settings: NodeSettings, *, own_namespace: str, namespace: str):
        """Our ConfigMaps are in `own_namespace`, and Cluster Autoscaler's in `namespace`."""
        self._loop = loop
        self._provider = provider
        self._settings = settings
        self._namespace = namespace
        self._state = SavedState(loop.writer, own_namespace, loop.clock)
        self._metrics = NodeMetrics(loop.metrics)
        self._drainer = Drainer(loop, provider, settings, self._metrics)
        self._memory = NodeMemory()
        self._steps: list[RemovalStep] = []
        self._warnings: list[str] = []

    def check(self) -> None:
        if self._loop.applies:
            self._refuse_rival()
        try:
            self._memory = NodeMemory(self._state.load())
        except StatusError as error:
            if self._loop.applies or error.status != 403:
                raise
            log.warning(f"remembered nodes are not used: {error}")

    def take_over(self) -> None:
        self._provider.catch_up()
        self._memory = NodeMemory(self._state.load())

    def decide(self) -> NodeDecision:
        loop, priorities = self._loop, None
        if "priority" in self._settings.expanders:
            priorities = read_optional(loop.writer, Ref(self._namespace, PRIORITIES_CONFIG_MAP))
        sources = OutsideSources(self._provider.read(), self._state.templates.stored, priorities)
        earlier = self._memory.record.backoffs
        with supposing(
            snapshot := loop.books.snapshot, read_succeeded(Lister(loop.client), too_few_to_start(snapshot))
        ):
            decision = decide(loop.books, sources, self._settings, self._memory, loop.clock())
        self._memory, self._metrics.plan = decision.memory, decision.plan
        if loop.leading:
            for name, backoff in decision.memory.record.backoffs.items():
                if backoff != earlier.get(name) and backoff.until > loop.clock():
                    self._metrics.failures.labels("scale-up").inc()
                    log.warning(f"{name} backs off for {backoff.seconds:g} s, because {backoff.cause}")
        return decision

    def apply(self, plan: NodeDecision) -> None:
        for warning in plan.plan.warnings:
            if warning not in self._warnings:
                log.warning(warning)
        self._warnings, self._steps = plan.plan.warnings, plan.steps
        record = plan.memory.record
        if plan.steps:
            self._hurry()
        for step in plan.steps:
            if step.action == "release":
                self._take(step, record)
        try:
            self._refuse_rival()
        except InputError:
            self.finish()
            raise
        # A group's last node is remembered before it goes.
        self._state.save_templates(plan)
        self._buy(plan.purchases, record)
        for step in plan.steps:
            if step.action != "release":
                self._take(step, record)
        self._state.save_status(plan)
        self._report(plan)

    def finish(self) -> None:
        """Call off what can be called off, so that no node stays tainted while nobody is there to finish."""
        if not (self._loop.leading and self._steps):
            return
        for step in self.decide().steps:
            mark = mark_of(step.machine)
            is_lowered = mark and step.group and step.group.size < mark.size and step.action == "wait"
            if step.action != "taint" and not is_lowered:
                with suppress(GpuledgerError):
                    self._drainer.release(step._replace(reason="the autoscaler is stopping", failed=False))

    def _take(self, step: RemovalStep, record: Record) -> None:
        try:
            self._drainer.take(step, record)
        except StatusError as error:
            if error.status == 409:
                return  # The next pass sees what has changed.
            if not _is_refusal(error) or step.action == "release":
                raise
            # A step that will go on being refused must not hold the node until its time is up.
            self._drainer.note_failure(record)
            self._drainer.release(step._replace(reason=str(error), failed=True))

    def _buy(self, purchases: list[Purchase], record: Record) -> None:
        """The record is written first. So whoever leads next knows what was bought, wherever this process stops."""
        if not purchases:
            return
        loop, before = self._loop, record.copy()
        room = _MAX_ORDERED_PODS - sum(len(order.pods) for order in record.orders.values())
        for group, _, pods, _ in purchases:
            new = tuple(map(pod_id, pods[: max(0, room)]))
            record.orders[group.name] = Order(record.orders.get(group.name, Order(())).pods + new)
            room -= len(new)
        record.added_at = loop.clock()
        bought: set[str] = set()
        try:
            self._state.save_record(record)
            for group, nodes, pods, reason in purchases:
                # Should the answer be lost, the nodes may have been bought.
                bought.add(group.name)
                try:
                    self._provider.resize(group, group.size + nodes)
                except StatusError as error:
                    if not (error.status == 409 or _is_refusal(error)):
                        raise
                    bought.remove(group.name)
                    if error.status != 409:
                        record.back_off(group.name, str(error), loop.clock(), loop.clock(), self._settings)
                        self._metrics.failures.labels("scale-up").inc()
                        log.error(f"{group.name} could not be grown: {error}")
                    self._hurry()
                    break
                self._metrics.added.labels(group.name).inc(nodes)
                message = f"{group.name} grows from {group.size} to {group.size + nodes}: {reason}"
                log.info(message)
                for pod in pods:
                    loop.events.record(pod, "TriggeredScaleUp", f"{message}.")
        finally:
            kept = {name: order for name, order in record.orders.items() if name in bought}
            record.orders, record.added_at = before.orders | kept, record.added_at if bought else before.added_at

    def _report(self, decision: NodeDecision) -> None:
        events = self._loop.events
        for pod, why in decision.unhelped:
            events.record(pod, "NotTriggerScaleUp", f"No group can help. {why}")
        for group in decision.groups:
            for member in group.staying:
                if member.node and member.state == "unready" and member.node.ready:
                    message = f"It is past its time to start, and {member.lack}."
                    events.record(member.node, "ScaleUpTimedOut", message, warning=True)

    def _refuse_rival(self) -> None:
        if self._settings.rules.names:
            return
        ref = Ref(self._namespace, _RIVAL_STATUS)
        advice = "stop it, or list the groups that are gpuledger's with --node-group"
        try:
            status = self._loop.writer.read(ConfigMap, ref)
        except StatusError as error:
            if error.status != 403:
                raise
            raise InputError(f"cannot tell if Cluster Autoscaler runs: {error}; if it does, {advice}") from error
        if status and self._loop.clock() - _updated_at(status) < _RIVAL_FRESH_SECONDS:
            raise InputError(f"Cluster Autoscaler is running (see {ref}) and reads the same annotations; {advice}")

    def _hurry(self) -> None:
        timer = threading.Timer(_STEP_SECONDS, self._loop.wake)
        timer.daemon = True
        timer.start()


def _is_refusal(error: StatusError) -> bool:
    """Whether the write is certain not to have happened, and would be refused again."""
    return error.status in (400, 403, 404, 422)


def _updated_at(status: ConfigMap) -> float:
    """Its times are in Go's default form: `2026-01-15 08:30:00.123456789 +0000 UTC`."""
    text = status.metadata.annotations.get(f"{AUTOSCALER_PREFIX}last-updated", "")
    if match := re.match(r"(\S+ [\d:]+)(?:\.\d+)? ([+-]\d{4})", text):
        with suppress(ValueError):
            return datetime.strptime(" ".join(match.groups()), "%Y-%m-%d %H:%M:%S %z").timestamp()
    return moment_of(text) or 0
