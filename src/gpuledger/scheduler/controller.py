"""The scheduler on a live cluster."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from aiohttp import web
from msgspec.structs import replace as changed

from gpuledger.cluster.disruption import PodDisruptionBudget
from gpuledger.cluster.kueue import KueueWorkload
from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.scheduling import SchedulingShard
from gpuledger.cluster.snapshot import UNBOUND
from gpuledger.cluster.times import backoff_seconds, moment_of
from gpuledger.connect.client import StatusError
from gpuledger.connect.listing import Lister
from gpuledger.connect.live import read_succeeded
from gpuledger.errors import GpuledgerError, InputError
from gpuledger.ledger.wording import listing
from gpuledger.runtime.control import Controller, Loop
from gpuledger.runtime.listener import Listener
from gpuledger.runtime.logs import log
from gpuledger.scheduler.binder import Binder, ClashError, Outcome, needs_pause
from gpuledger.scheduler.consolidation import pending_move
from gpuledger.scheduler.decide import decide
from gpuledger.scheduler.evictor import evict, rehearse
from gpuledger.scheduler.metrics import SchedulerMetrics
from gpuledger.scheduler.plan import BindFailure, Clearance, Decision, SchedulerMemory, SchedulerSettings
from gpuledger.scheduler.reporter import Reporter
from gpuledger.scheduler.status_writer import StatusWriter
from gpuledger.scheduler.usage_store import UsageStore
from gpuledger.scheduler.webhook import FractionWebhook
from gpuledger.scheduler.writes import Writes, is_definite
from gpuledger.simulation.profiles import is_fenced
from gpuledger.workloads.gangs import key_of

KINDS: tuple[type[Object], ...] = (PodDisruptionBudget, SchedulingShard, KueueWorkload)
_MOST_BINDINGS = 512
_LONGEST_PAUSE_SECONDS = 60
# A large gang takes many writes, so on a server that drops answers it fails often and still gets further each time.
_WEIGHT_OF_DOUBT = 1 / 8
_SPARE_SECONDS = 30
_FINISHED_PODS_SECONDS = 10
# When nothing has changed, or no pod waits, planning takes at most a tenth of the time.
_IDLE_FACTOR = 10
# With no pod waiting and no gang short, there is no timer either.
_QUIET_SECONDS = 30


class Scheduler(Controller[Decision]):
    follows_changes = True

    def __init__(
        self,
        loop: Loop,
        settings: SchedulerSettings,
        bind_timeout_seconds: float,
        usage_ref: Ref,
        webhook: Listener | None,
    ) -> None:
        """`usage_ref` names the ConfigMap for the history of usage."""
        self._webhook = webhook
        self._usage = UsageStore(loop.writer, usage_ref)
        self._loop = loop
        self._snapshot = loop.books.snapshot
        self._settings = replace(settings, applies=True, most_bindings=_MOST_BINDINGS) if loop.applies else settings
        self._memory = SchedulerMemory()
        self._metrics = SchedulerMetrics(loop.metrics)
        self._writes = Writes(loop)
        self._binder = Binder(self._writes, bind_timeout_seconds, settings.sharing)
        self._statuses = StatusWriter(self._writes)
        self._warnings: list[str] = []
        self._reporter = Reporter(self._writes)
        self._decision: Decision | None = None
        self._applied: Decision | None = None
        self._has_changed = True
        self._gaps = list(self._snapshot.gaps)
        self._good_until = self._rested_at = self._fetched_at = 0.0
        self._snapshot.observers.append(self._changed)

    def check(self) -> None:
        settings = self._settings.profile
        ours = [node for node in self._snapshot.nodes.values() if settings.node_selector.matches(node.metadata.labels)]
        if settings.only_fenced_nodes and (shared := [node.metadata.name for node in ours if not is_fenced(node)]):
            raise InputError(
                f"no taint keeps other schedulers off {listing(sorted(shared))}, and two schedulers can give out the "
                "same GPU; taint those nodes, leave them out with --node-selector, or pass --allow-shared-nodes"
            )

    def take_over(self) -> None:
        # Another leader may have mended in the meantime what we saw as broken.
        self._memory.short_since.clear()
        self._usage.forget()
        self._statuses.forget()
        self._decision = None

    def finish(self) -> None:
        if self._loop.leading:
            self._usage.save(self._memory, self._loop.clock(), at_once=True)

    def extend(self, app: web.Application) -> None:
        if (listener := self._webhook) and (sharing := self._settings.sharing):
            webhook = FractionWebhook(self._settings.profile.name, sharing.runtime_class)
            app.cleanup_ctx.append(lambda _: webhook.serve(listener))

    def decide(self) -> Decision:
        self._writes.overlay()
        begun = time.monotonic()
        self._has_changed |= self._gaps != self._snapshot.gaps
        self._gaps = list(self._snapshot.gaps)
        is_urgent = self._has_changed and (begun >= self._rested_at or self._has_waiting_pods())
        if self._decision is None or is_urgent or begun >= self._good_until:
            self._decision = self._decide()
            if self._decision.short_namespaces and begun >= self._fetched_at + _FINISHED_PODS_SECONDS:
                known = self._memory.succeeded
                with suppress(GpuledgerError):
                    self._fetch_succeeded(self._decision.short_namespaces)
                if any(pods != known.get(name, []) for name, pods in self._memory.succeeded.items()):
                    self._decision = self._decide()
            self._has_changed = False
            has_timers = self._decision.units or self._decision.waits or self._decision.short_namespaces
            rest = max(0.9 if has_timers else _QUIET_SECONDS, _IDLE_FACTOR * (time.monotonic() - begun))
            self._good_until, self._rested_at = begun + rest, begun + _IDLE_FACTOR * (time.monotonic() - begun)
            self._metrics.show(self._decision.plan)
        return self._decision

    def apply(self, plan: Decision) -> None:
        if self._writes.doubts:
            self._writes.settle_doubts()
            self._again()
            return
        if plan is not self._applied:
            self._applied = plan
            self._carry_out(plan)
        self._binder.clean_up()
        self._statuses.write(plan.statuses)
        self._usage.save(self._memory, self._loop.clock())

    def _carry_out(self, plan: Decision) -> None:
        paused = {key for key, setback in self._memory.setbacks.items() if self._loop.clock() < setback.until}
        self._binder.release(plan.releases)
        outcome = self._binder.bind([unit for unit in plan.units if unit.gang not in paused])
        self._note(outcome)
        clearances = self._rehearsed(plan.clearances) if plan.clearances and not outcome.failures else []
        # Room is promised only where it is really being made.
        is_as_planned = len(clearances) == len(plan.clearances)
        served = {pod.ref for each in clearances for pod in each.claimants}
        waits = [
            wait
            if is_as_planned or wait.pod.ref in served
            else wait._replace(nominated=wait.nominated and wait.pod.status.nominated_node_name)
            for wait in plan.waits
        ]
        untold = self._reporter.report(waits + outcome.preparing)
        if untold.isdisjoint(served):
            destinations = {ref: node for each in clearances for ref, node in each.destinations.items()}
            for pod in evict(self._writes, clearances):
                if pod.ref in destinations:
                    self._memory.moves.append(
                        pending_move(self._snapshot, pod, destinations[pod.ref], self._loop.clock())
                    )
                self._memory.evicted_at[key_of(self._snapshot, pod)] = self._loop.clock()
                self._metrics.evicted.inc()
        if outcome.bound or self._reporter.is_behind or (clearances and not untold):
            self._again()

    def _decide(self) -> Decision:
        if any(each.spec.usage for each in self._snapshot.table(SchedulingShard).values()):
            self._usage.load(self._memory, self._loop.clock())
        decision = decide(self._loop.books, self._settings, self._memory, self._loop.clock())
        self._memory = decision.memory
        if self._loop.applies:
            known = {gap.message for gap in self._gaps}.union(self._warnings)
            for warning in (each for each in decision.plan.warnings if each not in known):
                log.warning(warning)
            self._warnings = decision.plan.warnings
        return decision

    def _has_waiting_pods(self) -> bool:
        name = self._settings.profile.name
        return any(pod.spec.scheduler_name == name for pod in self._snapshot.pods_by_node[UNBOUND])

    def _again(self) -> None:
        self._has_changed = True
        self._loop.wake()

    def _note(self, outcome: Outcome) -> None:
        now, setbacks, metrics = self._loop.clock(), self._memory.setbacks, self._metrics
        for binding in outcome.bound:
            metrics.bound.inc()
            metrics.wait_seconds.observe(max(0, now - (moment_of(binding.pod.metadata.creation_timestamp) or now)))
            self._loop.events.record(
                binding.pod, "Scheduled", f"Successfully assigned {binding.pod.ref} to {binding.node}"
            )
        for unit, node, error in outcome.failures:
            metrics.failed.inc()
            metrics.clashes.inc(isinstance(error, ClashError))
            log.warning(f"{unit.gang} was not bound: {error}")
            if needs_pause(error):
                last = setbacks.get(unit.gang, BindFailure("", 0, 0, frozenset()))
                pause, is_doubtful = (
                    backoff_seconds(last.times, first=1, most=_LONGEST_PAUSE_SECONDS),
                    not is_definite(error),
                )
                times = last.times + (_WEIGHT_OF_DOUBT if is_doubtful else 1)
                setbacks[unit.gang] = BindFailure(str(error), now + pause, times, last.nodes | {node}, is_doubtful)
                self._again()

    def _rehearsed(self, clearances: list[Clearance]) -> list[Clearance]:
        if stale := [each.victims[0] for each in clearances if not each.claimants]:
            # A gang is also short of pods once the first of them has succeeded, and that may have been a moment ago.
            self._fetch_succeeded({pod.metadata.namespace for pod in stale} | self._memory.succeeded.keys())
            done = {key_of(self._snapshot, pod) for pods in self._memory.succeeded.values() for pod in pods}
            clearances = [e for e in clearances if e.claimants or key_of(self._snapshot, e.victims[0]) not in done]
        allowed, refused = rehearse(self._writes, clearances)
        for ref, error in refused.items():
            if isinstance(error, StatusError) and error.status != 409:
                log.warning(f"{ref} may not be evicted: {error}")
                self._memory.spared[ref] = self._loop.clock() + _SPARE_SECONDS
                self._has_changed = True
        return allowed

    def _fetch_succeeded(self, namespaces: Iterable[str]) -> None:
        self._fetched_at = time.monotonic()
        lister, scheduler = Lister(self._loop.client), self._settings.profile.name
        self._memory.succeeded = {name: read_succeeded(lister, [(name, scheduler)]) for name in namespaces}

    def _changed(self, old: Object | None, new: Object | None) -> None:
        self._has_changed = self._has_changed or old is None or new is None or _essence(old) != _essence(new)


def _essence(obj: Object) -> Object:
    """Without what changes often and changes no plan."""
    obj = changed(obj, metadata=changed(obj.metadata, resource_version=""))
    if isinstance(obj, Pod):
        status = changed(obj.status, conditions=(), pod_ip="", host_ip="", start_time="", phase=str(obj.finished))
        return changed(obj, status=status)
    return obj
