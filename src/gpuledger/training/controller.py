"""The TrainJob controller: the loop's side of deciding, writing and reporting."""

import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from aiohttp import web
from prometheus_client import Gauge

from gpuledger.cluster.claims import ResourceClaimTemplate
from gpuledger.cluster.controllers import JobSet
from gpuledger.cluster.devices import DeviceClass, ResourceSlice
from gpuledger.cluster.meta import Object
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.times import backoff_seconds
from gpuledger.cluster.trainjobs import NodeAllocation, Runtime, TrainJob, TrainJobStatus
from gpuledger.connect.api_objects import Reader
from gpuledger.connect.client import StatusError
from gpuledger.errors import ClusterError, InputError
from gpuledger.policy.node_groups import KINDS as GROUP_KINDS
from gpuledger.runtime.control import Controller, Loop
from gpuledger.runtime.lease import NotLeaderError
from gpuledger.runtime.listener import Listener
from gpuledger.runtime.logs import log
from gpuledger.simulation.profiles import SchedulerProfile
from gpuledger.training.admission import Admission
from gpuledger.training.decide import Decider
from gpuledger.training.feasibility import QUEUE_KINDS, Feasibility
from gpuledger.training.frozen import copy_ref
from gpuledger.training.neighbours import start_up_warnings, upstream_controller
from gpuledger.training.plan import STATES, JobKey, Setback, Step, TrainMemory, TrainPlan
from gpuledger.training.status import BUILD_FAILED, FAILED, as_patch, is_finished
from gpuledger.training.webhook import Webhook
from gpuledger.training.writes import CONFLICT, OutdatedError, carry_out

_URGENT_KINDS = (TrainJob, Runtime, JobSet, ResourceClaimTemplate, DeviceClass, ResourceSlice)
_LOOK_FOR_UPSTREAM_SECONDS = 15
_MAX_RETRY_SECONDS = 60
# After this, a pass leaves its other writes to the next, which sees the cluster anew.
_WRITE_SECONDS = 2
# Work that is only advice is followed by a rest this many times as long as it took.
_REST = 4
_DONE = {"create": "created", "suspend": "suspended", "resume": "resumed", "replace": "deleted", "delete": "deleted"}


class TrainSettings(NamedTuple):
    allows_dra: bool
    webhook: Listener | None
    own_namespace: str
    profiles: Sequence[SchedulerProfile]


class TrainController(Controller[TrainPlan]):
    def __init__(self, loop: Loop, settings: TrainSettings) -> None:
        self._loop = loop
        self._settings = settings
        self._snapshot = loop.books.snapshot
        self._reader = Reader(loop.client)
        self._memory = TrainMemory()
        self._feasibility = Feasibility(loop.books, loop.clock(), settings.profiles)
        # The books make a new Demand whenever nodes, devices or classes change.
        self._checked_with: object = None
        self._refresh_at = self._explain_at = self._look_at = 0.0
        self._is_first_pass = True
        self._rival = ""
        self._jobs = Gauge("gpuledger_train_jobs", "TrainJobs by state.", ["state"], registry=loop.metrics)
        self._is_woken = False
        self._snapshot.observers.append(self._changed)

    def _changed(self, old: Object | None, new: Object | None) -> None:
        """Pods come and go all the time, so what they change waits for the interval."""
        if not self._is_woken and isinstance(new or old, _URGENT_KINDS):
            self._is_woken = True
            self._loop.wake()

    def check(self) -> None:
        for warning in start_up_warnings(self._loop):
            log.warning(warning)
        if self._loop.applies:
            self._refuse_beside_upstream()

    def extend(self, app: web.Application) -> None:
        if listener := self._settings.webhook:
            # An admission changes threads several times, and during a pass it waits this long each time.
            sys.setswitchinterval(0.0005)
            admission = Admission(self._snapshot, self._reader, allows_dra=self._settings.allows_dra)
            webhook = Webhook(admission, lambda: self._feasibility, self._settings.own_namespace, self._loop.metrics)
            app.cleanup_ctx.append(lambda _: webhook.serve(listener))

    def take_over(self) -> None:
        self._memory = TrainMemory()

    def decide(self) -> TrainPlan:
        books, jobs, self._is_woken = self._loop.books, self._snapshot.table(TrainJob).values(), False
        # What an empty cluster could take changes with its hardware, its queues and its node groups.
        basis = (
            books.demand,
            *(obj for kind in (*QUEUE_KINDS, *GROUP_KINDS) for obj in self._snapshot.table(kind).values()),
        )
        if basis != self._checked_with and (start := time.monotonic()) >= self._refresh_at:
            self._feasibility = Feasibility(books, self._loop.clock(), self._settings.profiles)
            self._checked_with = basis
            self._refresh_at = _after_rest(start)
        self._memory.keep_only(set(map(JobKey.of, jobs)))
        for job in jobs:
            self._fetch_copy(job)
        start = time.monotonic()
        most = None if self._is_first_pass and not self._loop.applies else 3 if start >= self._explain_at else 0
        decider = Decider(
            books, self._feasibility, self._memory, self._loop.clock(), allows_dra=self._settings.allows_dra
        )
        plan, self._is_first_pass = decider.plan(most), False
        if most:
            self._explain_at = _after_rest(start)
        counts = Counter(step.state for step in plan.steps)
        for state in STATES:
            self._jobs.labels(state).set(counts[state])
        return plan

    def apply(self, plan: TrainPlan) -> None:
        self._refuse_beside_upstream()
        until, refusals = time.monotonic() + _WRITE_SECONDS, []
        # Whatever frees GPUs comes first.
        for step in sorted(plan.steps, key=lambda step: step.action not in ("suspend", "delete")):
            if time.monotonic() > until:
                self._loop.wake()
                break
            try:
                if not self._act(step) and step.status != step.job.status:
                    self._report(step)
            except StatusError as error:
                refusals += [] if error.status in (404, CONFLICT) else [error]
        if refusals:
            raise refusals[0]

    def _refuse_beside_upstream(self) -> None:
        if time.monotonic() >= self._look_at:
            self._rival = upstream_controller(self._loop)
            self._look_at = time.monotonic() + _LOOK_FOR_UPSTREAM_SECONDS
        if self._rival:
            raise InputError(
                f"Kubeflow Trainer's own controller runs here ({self._rival}), so --apply is refused; "
                "without it, gpuledger checks and advises"
            )

    def _fetch_copy(self, job: TrainJob) -> None:
        """Only a job that is about to be rendered needs its copy."""
        key, job_set = JobKey.of(job), self._snapshot.table(JobSet).get(job.ref)
        if is_finished(job.status) or (job_set and (job.spec.get("suspend") or not job_set.spec.suspend)):
            self._memory.copies.pop(key, None)
        elif key not in self._memory.copies:
            try:
                self._memory.copies[key] = self._reader.read(ConfigMap, copy_ref(job))
            except StatusError as error:
                # Advice can do without. A write that does finds the copy in its way.
                if error.status != 403:
                    raise
                self._memory.copies[key] = None

    def _act(self, step: Step) -> bool:
        """Whether it was tried. The next pass then reports what came of it."""
        job, key, loop = step.job, JobKey.of(step.job), self._loop
        earlier = self._memory.setbacks.get(key)
        earlier = earlier if earlier and earlier.generation == job.metadata.generation else None
        if not step.action or (earlier and time.monotonic() < earlier.retry_at):
            return False
        self._memory.copies.pop(key, None)
        try:
            if reply := carry_out(loop.writer, step):
                loop.informer.take(reply.typed(JobSet))
        except NotLeaderError:
            raise
        except ClusterError as error:
            if isinstance(error, OutdatedError) or (isinstance(error, StatusError) and error.status == CONFLICT):
                return True
            tries = earlier.tries + 1 if earlier else 1
            retry_at = time.monotonic() + backoff_seconds(tries, first=0.5, most=_MAX_RETRY_SECONDS)
            message = _for_users(error, loop.client.server)
            self._memory.setbacks[key] = Setback(message, job.metadata.generation, tries, retry_at)
            if not earlier or earlier.message != message:
                log.warning(f"TrainJob {job.ref}: {error}")
        else:
            self._memory.setbacks.pop(key, None)
            done = _DONE[step.action]
            log.info(f"TrainJob {job.ref}: its JobSet was {done}")
            loop.events.record(job, f"JobSet{done.title()}", f"Its JobSet was {done}.")
            for warning in step.warnings:
                loop.events.record(job, "Checked", warning, warning=True)
        loop.wake()
        return True

    def _report(self, step: Step) -> None:
        job, status = step.job, step.status
        changes = {"metadata": {"resourceVersion": job.metadata.resource_version}, "status": as_patch(status)}
        written = self._loop.writer.patch(job, changes, "status").typed(TrainJob)
        self._loop.informer.take(written)
        self._memory.pruned.pop(JobKey.of(job), None)
        if (written.status.waiting, written.status.allocations) != (status.waiting, status.allocations):
            self._memory.pruned[JobKey.of(job)] = status
        self._announce(job, status, is_placed=step.state == "running")

    def _announce(self, job: TrainJob, status: TrainJobStatus, *, is_placed: bool) -> None:
        record = self._loop.events.record
        for each in status.conditions:
            if each not in job.status.conditions:
                reason = "TrainJobResourcesCreationFailed" if each.type == BUILD_FAILED else each.reason
                record(job, reason, each.message, warning=each.type in (BUILD_FAILED, FAILED))
        if status.waiting and status.waiting != job.status.waiting:
            record(job, "Waiting", status.waiting, warning=True)
        if is_placed and status.allocations != job.status.allocations:
            record(job, "DevicesAllocated", "; ".join(map(_in_words, status.allocations)))


def _after_rest(start: float) -> float:
    now = time.monotonic()
    return now + _REST * (now - start)


def _for_users(error: ClusterError, server: str) -> str:
    return str(error).replace(server, "the API server")


def _in_words(entry: NodeAllocation) -> str:
    devices = ",".join(device.rpartition("/")[2] for device in entry.devices)
    return f"{entry.name} on {entry.node}: {devices or f'{entry.gpus} GPUs'}"
