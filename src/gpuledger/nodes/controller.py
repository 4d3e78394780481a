"""The autoscaler on a live cluster."""

import threading
from contextlib import suppress
from typing import Any

import msgspec

from gpuledger.cluster import machines, provisioning
from gpuledger.cluster.controllers import DaemonSet, DetailedCondition, ReplicaSet, StatefulSet
from gpuledger.cluster.disruption import PodDisruptionBudget
from gpuledger.cluster.draft import supposing
from gpuledger.cluster.machines import PRIORITIES_CONFIG_MAP
from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.provisioning import ProvisioningRequest
from gpuledger.cluster.times import backoff_seconds
from gpuledger.connect.api_objects import Writer
from gpuledger.connect.client import StatusError
from gpuledger.connect.listing import Lister
from gpuledger.connect.live import read_kinds, read_succeeded
from gpuledger.connect.watching import Informer
from gpuledger.errors import GpuledgerError, InputError
from gpuledger.nodes.autoscaler_status import AutoscalerStatus
from gpuledger.nodes.decide import decide
from gpuledger.nodes.drain import Drainer
from gpuledger.nodes.memory import NodeMemory
from gpuledger.nodes.plan import NodeDecision, RemovalStep
from gpuledger.nodes.provider import Provider
from gpuledger.nodes.providers.cluster_api import ClusterApi
from gpuledger.nodes.reporter import ScalingReporter
from gpuledger.nodes.resizer import Resizer
from gpuledger.nodes.settings import NodeSettings
from gpuledger.nodes.situation import OutsideSources, mark_of
from gpuledger.nodes.state import SavedState, read_optional
from gpuledger.runtime.control import Controller, Loop
from gpuledger.runtime.logs import log
from gpuledger.workloads.gangs import too_few_to_start

_WORKLOAD_KINDS: tuple[type[Object], ...] = (DaemonSet, ReplicaSet, StatefulSet, PodDisruptionBudget)
_STEP_SECONDS, _LONGEST_STEP_SECONDS = 1, 60


def kinds_to_follow(settings: NodeSettings, *, with_cluster_api: bool) -> tuple[type[Object], ...]:
    requests = provisioning.KINDS if settings.enable_provisioning_requests else ()
    return (*_WORKLOAD_KINDS, *requests, *(machines.SERVED_KINDS if with_cluster_api else ()))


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
        self._status = AutoscalerStatus(loop, settings, namespace)
        self._reporter = ScalingReporter(loop, lambda: self._status.config_map or self._state.status.stored)
        self._resizer = Resizer(provider, self._state, self._reporter, settings, loop.clock)
        self._drainer = Drainer(loop, provider, self._resizer, self._reporter, settings)
        self._memory = NodeMemory()
        self._steps: list[RemovalStep] = []
        self._passes_put_off = 0
        self._timer = threading.Timer(0, loop.wake)

    def check(self) -> None:
        if self._loop.applies:
            self._status.refuse_rival()
        self._provider.read(self._loop.books.snapshot.nodes)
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
        management, cloud = self._provider.read(loop.books.snapshot.nodes)
        sources = OutsideSources(management, cloud, self._state.templates.stored, priorities)
        earlier = self._memory.record.backoffs
        with supposing(
            snapshot := loop.books.snapshot, read_succeeded(Lister(loop.client), too_few_to_start(snapshot))
        ):
            decision = decide(loop.books, sources, self._settings, self._memory, loop.clock())
        self._memory, self._reporter.metrics.plan = decision.memory, decision.plan
        if loop.leading:
            for name, backoff in decision.memory.record.backoffs.items():
                if backoff != earlier.get(name) and backoff.until > loop.clock():
                    self._reporter.backs_off(name, decision.memory.record)
        return decision

    def apply(self, plan: NodeDecision) -> None:
        self._steps, record = plan.steps, plan.memory.record
        put_off = self._reporter.writes_put_off
        self._drainer.take([step for step in plan.steps if step.action == "release"], record)
        try:
            self._status.refuse_rival()
        except InputError:
            self.finish()
            raise
        self._reporter.planned(plan)
        # A group's last node is remembered before it goes.
        self._state.save_templates(plan)
        # A group that was refused backs off, and the next is tried at once.
        is_bought = self._resizer.buy(plan.purchases, record)
        self._drainer.take([step for step in plan.steps if step.action != "release"], record)
        self._passes_put_off = self._passes_put_off + 1 if self._reporter.writes_put_off > put_off else 0
        if plan.steps or not is_bought:
            self._hurry()
        self._state.save_status(plan)
        for request, condition in plan.conditions:
            self._answer(request, condition)
        self._status.save(plan)

    def finish(self) -> None:
        """Call off what can be called off, so that no node stays tainted while nobody is there to finish."""
        if not (self._loop.leading and self._steps):
            return
        self._provider.catch_up()
        for step in self.decide().steps:
            mark = mark_of(step.instance)
            is_lowered = mark and step.group and step.group.size < mark.size and step.action == "wait"
            if (mark or step.node) and step.action != "taint" and not is_lowered:
                with suppress(GpuledgerError):
                    self._drainer.release(step._replace(reason="the autoscaler is stopping", failed=False))

    def _answer(self, request: ProvisioningRequest, condition: DetailedCondition) -> None:
        """A patch replaces all conditions, so it is built from the server's, which has fields that we do not read."""
        loop = self._loop
        reply = loop.writer.get(request)
        current: dict[str, Any] = reply.data() if reply else {"metadata": {}}
        if current["metadata"].get("resourceVersion") != request.metadata.resource_version:
            return  # The next pass sees what has changed.
        conditions = {each["type"]: each for each in (current.get("status") or {}).get("conditions") or ()}
        new = {"observedGeneration": request.metadata.generation, "message": "", **msgspec.to_builtins(condition)}
        accepted = {"type": "Accepted", "status": "True", "reason": "Accepted", "message": "gpuledger has taken it up."}
        conditions = {"Accepted": new | accepted} | conditions | {condition.type: new}
        unchanged = {"resourceVersion": request.metadata.resource_version}
        try:
            changes = {"metadata": unchanged, "status": {"conditions": list(conditions.values())}}
            loop.informer.take(loop.writer.patch(request, changes, "status").typed(ProvisioningRequest))
        except StatusError as error:
            if error.status not in (404, 409):
                raise
        else:
            log.info(f"ProvisioningRequest {request.ref}: {condition.type}={condition.status}, {condition.reason}")

    def _hurry(self) -> None:
        """Less and less while writes are put off, since each pass reads the cloud again and adds to its throttling."""
        pause = backoff_seconds(max(0, self._passes_put_off - 1), first=_STEP_SECONDS, most=_LONGEST_STEP_SECONDS)
        self._timer.cancel()
        self._timer = threading.Timer(pause, self._loop.wake)
        self._timer.daemon = True
        self._timer.start()
