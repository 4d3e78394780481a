"""The running autoscaler: a thread gathers readings, the worker decides, and the leader publishes and scales."""

import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.cluster.machines import TEMPLATES_CONFIG_MAP
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.variants import SATURATION_CONFIG, ZERO_CONFIG
from gpuledger.connect.client import StatusError
from gpuledger.errors import InputError
from gpuledger.replicas.decide import ReplicaDecision, decide
from gpuledger.replicas.exports import Exports
from gpuledger.replicas.gathering import ConfigMaps, Gatherer
from gpuledger.replicas.memory import ReplicaMemory
from gpuledger.replicas.pages import ScrapeTarget
from gpuledger.replicas.plan import VariantPlan
from gpuledger.replicas.roster import VariantReplicas, rosters_of
from gpuledger.replicas.settings import Tuning
from gpuledger.replicas.state import SavedCapacities
from gpuledger.replicas.variants import Variant, find_variants
from gpuledger.runtime.control import Controller, Loop
from gpuledger.runtime.lease import NotLeaderError
from gpuledger.runtime.logs import log
from gpuledger.telemetry.servers import Readings

_UPSTREAM_LABEL = "app.kubernetes.io/name", "workload-variant-autoscaler"


class Pace(NamedTuple):
    """In seconds: between two readings, and between two looks at the routers while a model is at zero."""

    interval: float
    wake_interval: float


class _ScaleOrder(NamedTuple):
    """What the worker asks the gathering thread for."""

    endpoints: list[ScrapeTarget]
    config_maps: list[Ref]
    # The names under which routers know the models that have no replica.
    asleep: set[Ref]


class Autoscaler(Controller[ReplicaDecision]):
    def __init__(self, loop: Loop, gatherer: Gatherer, tuning: Tuning, pace: Pace, lease_namespace: str) -> None:
        self._loop, self._gatherer, self._tuning, self._pace = loop, gatherer, tuning, pace
        self._lease_namespace = lease_namespace
        self._memory, self._config_maps = ReplicaMemory(), ConfigMaps(loop.writer)
        self._store = SavedCapacities(loop.writer, lease_namespace, tuning.scope)
        self._exports = Exports(tuning.scope.instance, self._is_leading)
        loop.metrics.register(self._exports)
        self._order = _ScaleOrder([], [], set())
        self._gathered: tuple[Mapping[Ref, ConfigMap], Readings] | Exception | None = None
        self._troubles: set[str] = set()
        self._said: set[str] = set()

    def check(self) -> None:
        loop = self._loop
        if loop.applies:
            # Its quotas must not be overlooked for want of a permission.
            loop.writer.read(ConfigMap, Ref(self._tuning.config_namespace, SATURATION_CONFIG))
            key, value = _UPSTREAM_LABEL
            for pod in loop.books.snapshot.pods.values() if not self._tuning.scope.instance else ():
                if pod.metadata.labels.get(key) == value and not (pod.finished or pod.metadata.deletion_timestamp):
                    raise InputError(
                        f"llm-d's autoscaler runs as the pod {pod.ref}; stop it, leave out --apply, "
                        "or give gpuledger variants of its own with --controller-instance"
                    )
        self._load()

    def take_over(self) -> None:
        self._exports.published = None
        self._memory.start_waiting_again()
        self._load()

    def decide(self) -> ReplicaDecision:
        loop = self._loop
        if self._gathered is None:
            self._order = self._order_for(
                rosters_of(loop.books.snapshot, find_variants(loop.books, self._tuning.scope, []))
            )
            self._gathered = self._gather()
            if not self._gatherer.is_only_look:
                threading.Thread(target=self._keep_gathering, name="readings", daemon=True).start()
        if isinstance(gathered := self._gathered, Exception):
            raise gathered
        config_maps, readings = gathered
        decision = decide(loop.books, readings, config_maps, self._memory, self._tuning, loop.clock())
        self._order, self._exports.planned = self._order_for(decision.rosters), decision.plan
        if loop.applies:
            for warning in (each for each in decision.plan.warnings if each not in self._said):
                log.warning(warning)
            self._said = set(decision.plan.warnings)
        return decision

    def apply(self, plan: ReplicaDecision) -> None:
        published = self._exports.published
        earlier = {row.name: row for row in published.variants} if published else {}
        pairs = list(zip(plan.plan.variants, plan.rosters, strict=True))
        scalings = [each for row, roster in pairs if (each := self._announce(row, earlier.get(row.name), roster))]
        self._exports.publish(plan.plan, scalings, self._loop.books)
        troubles = {self._scale(roster.variant, row) for row, roster in pairs} | {self._save()}
        for trouble in sorted(troubles - self._troubles - {""}):
            log.error(trouble)
        self._troubles = troubles

    def _is_leading(self) -> bool:
        try:
            return bool(self._loop.permit())
        except NotLeaderError:
            return False

    def _load(self) -> None:
        try:
            warning = self._store.load(self._memory)
        except StatusError as error:
            if self._loop.applies:
                raise
            warning = f"what was learned of capacities could not be read: {error}"
        if warning:
            log.warning(warning)

    def _save(self) -> str:
        try:
            self._store.save(self._memory)
        except StatusError as error:
            return f"what was learned of capacities will not outlast a restart: {error}"
        return ""

    def _scale(self, variant: Variant, row: VariantPlan) -> str:
        """Returns what went wrong, or "". An HPA leaves a workload at zero alone, so that step is always ours."""
        replicas = row.desired if variant.actor == "gpuledger" else row.current or min(1, row.desired)
        if replicas == row.current:
            return ""
        loop, target = self._loop, variant.target
        changes = {"metadata": {"resourceVersion": target.metadata.resource_version}, "spec": {"replicas": replicas}}
        try:
            version = loop.writer.patch(target, changes, "scale").data()["metadata"]["resourceVersion"]
        except StatusError as error:
            # After a conflict, the next pass decides on the newer object.
            return "" if error.status in (404, 409) else f"{row.workload} of {row.name} could not be scaled: {error}"
        metadata, spec = replace(target.metadata, resource_version=version), replace(target.spec, replicas=replicas)
        loop.informer.take(replace(target, metadata=metadata, spec=spec))
        return ""

    def _announce(
        self, row: VariantPlan, earlier: VariantPlan | None, roster: VariantReplicas
    ) -> tuple[str, str, str] | None:
        """Log and record what is new. Returns the labels under which a decision to scale is counted."""
        events, source = self._loop.events, roster.variant.source
        if row.limited and not (earlier and earlier.limited):
            log.warning(f"{row.name} is limited: {row.reason}")
            events.record(source, "ResourceConstrained", row.reason, warning=True)
        if earlier and row.ready and row.utilization is None and earlier.utilization is not None:
            events.record(
                source, "MetricsUnavailable", "It has no fresh metrics, so none of it is removed.", warning=True
            )
        if row.desired == row.current or (earlier and (earlier.current, earlier.desired) == (row.current, row.desired)):
            return None
        reason = "ScaledUp" if row.desired > row.current else "ScaledDown" if row.desired else "ScaledToZero"
        log.info(f"{row.name}: {row.current} -> {row.desired} replicas. {row.reason}")
        events.record(source, reason, f"From {row.current} to {row.desired} replicas. {row.reason}")
        return row.name, "up" if row.desired > row.current else "down", reason

    def _order_for(self, rosters: list[VariantReplicas]) -> _ScaleOrder:
        tuning, variants = self._tuning, [roster.variant for roster in rosters]
        namespaces = sorted({tuning.config_namespace, *(variant.ref.namespace for variant in variants)})
        refs = [Ref(namespace, name) for namespace in namespaces for name in (SATURATION_CONFIG, ZERO_CONFIG)]
        refs += [Ref(self._lease_namespace, TEMPLATES_CONFIG_MAP)] if tuning.count_on_node_groups else []
        awake = {(variant.model, variant.role == "prefill") for variant in variants if variant.current}
        asleep = {
            name for each in variants if (each.model, each.role == "prefill") not in awake for name in each.router_names
        }
        return _ScaleOrder(self._gatherer.endpoints(self._loop.books.snapshot, rosters), refs, asleep)

    def _gather(self) -> tuple[Mapping[Ref, ConfigMap], Readings]:
        order = self._order
        return self._config_maps.read(order.config_maps, self._gatherer.read(order.endpoints))

    def _keep_gathering(self) -> None:
        """A slow Prometheus must not keep the worker from following the cluster."""
        due_at = time.monotonic()
        try:
            while True:
                self._wait_until(due_at + self._pace.interval)
                due_at = time.monotonic()
                self._gathered = self._gather()
                self._loop.wake()
        except Exception as error:
            self._gathered = error

    def _wait_until(self, due_at: float) -> None:
        """Or until there is a request for a model at zero that the last pass did not know of."""
        known = _wanted(self._gathered[1]) if isinstance(self._gathered, tuple) else set()
        while (left := due_at - time.monotonic()) > self._pace.wake_interval:
            time.sleep(self._pace.wake_interval)
            endpoints, _, asleep = self._order
            if asleep and asleep & _wanted(self._gatherer.read(endpoints, routers_only=True)) - known:
                return
        time.sleep(max(0, left))


def _wanted(readings: Readings) -> set[Ref]:
    return {model for model, backlog in readings.backlogs.items() if backlog.size or backlog.refused}
