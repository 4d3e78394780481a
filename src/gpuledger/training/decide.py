"""One pass over all TrainJobs. A status says only what has been seen, so each write shows in it one pass later."""

import math
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from gpuledger.cluster.controllers import JobSet
from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.trainjobs import KINDS, RUNTIME_KINDS, Runtime, TrainJob
from gpuledger.errors import InputError
from gpuledger.ledger.books import Books
from gpuledger.ledger.sizing import size_of
from gpuledger.training import status as conditions
from gpuledger.training.feasibility import ClaimSources, Feasibility
from gpuledger.training.frozen import belongs_to, copy_ref, name_taken, thaw
from gpuledger.training.plan import JobKey, JobRow, Rejection, Step, Training, TrainMemory, TrainPlan
from gpuledger.training.pods import WaitNote, allocations, is_new, pods_by_job_set, why_waiting
from gpuledger.training.render import Digests, render
from gpuledger.training.rules import merge_checked, refuse_dra
from gpuledger.workloads.shapes import WorkloadShape, shape_of
from gpuledger.workloads.train_checks import read_job, read_runtime
from gpuledger.workloads.train_specs import MANAGER, InvalidError, Problem, Steering, UnsupportedError, steering_of
from gpuledger.workloads.trainjob import no_such_runtime, runtime_named, stored_runtime

_EXPLAIN_EVERY_SECONDS = 10


class Decider:
    """It notes in `memory` why jobs wait. That takes a search each, so a pass may be limited to a few of them."""

    def __init__(
        self, books: Books, feasibility: Feasibility, memory: TrainMemory, now: float, *, allows_dra: bool
    ) -> None:
        self._books = books
        self._snapshot = books.snapshot
        self._feasibility = feasibility
        self._memory = memory
        self._now = now
        self._allows_dra = allows_dra

    def plan(self, most_explained: int | None = None) -> TrainPlan:
        jobs = [job for _, job in sorted(self._snapshot.table(TrainJob).items()) if not job.metadata.deletion_timestamp]
        steps = [self._step(job) for job in jobs]
        self._look_at_pods([step for step in steps if step.state == "running"], most_explained)
        for step in steps:
            if step.state in ("complete", "failed", "suspended") and step.status != step.job.status:
                step.status = replace(step.status, waiting="")
        renderings = [step.rendering for step in steps if step.rendering and step.action in ("create", "replace", None)]
        gaps = self._snapshot.gaps
        view = Training(
            complete=not gaps,
            warnings=[gap.message for gap in gaps] + [f"{s.job.ref}: {each}" for s in steps for each in s.warnings],
            objects=[obj for each in renderings for obj in (each.job_set, *each.companions)],
            rejected=list(self._rejections(steps)),
            jobs=[_row(step) for step in steps],
        )
        return TrainPlan(view, steps)

    def _step(self, job: TrainJob) -> Step:
        if ours := self._memory.pruned.get(JobKey.of(job)):
            job = replace(job, status=replace(job.status, waiting=ours.waiting, allocations=ours.allocations))
        found = self._snapshot.table(JobSet).get(job.ref)
        step = Step(job, job.status, found if found and belongs_to(found, job) else None)
        try:
            self._advance(step, found)
        except InvalidError as error:
            step.state, step.problems, step.message = "rejected", error.problems, str(error)
            step.action = step.rendering = None
            if isinstance(error, UnsupportedError) and step.job_set is None:
                self._mark(step, conditions.FAILED, "TrainingRuntimeNotSupported", step.message)
            else:
                self._mark(step, conditions.BUILD_FAILED, "Invalid", step.message)
        return step

    def _advance(self, step: Step, found: JobSet | None) -> None:
        job, job_set = step.job, step.job_set
        if conditions.is_finished(job.status):
            return self._end(step)
        steering = steering_of(job)
        if steering.managed_by != MANAGER:
            read_job(job)
            step.state, step.message = "elsewhere", f"It is managed by {steering.managed_by}."
            return None
        if self._is_unread(JobSet, job.ref):
            step.message = "Its JobSet could not be read."
            return None
        self._observe(step, steering)
        if conditions.is_finished(step.status):
            return self._end(step)
        if job_set and not job_set.metadata.deletion_timestamp:
            self._steer(step, job_set, steering.suspend)
        elif found:
            step.state = "blocked"
            step.message = "Its JobSet is being deleted." if job_set else name_taken("JobSet", job.ref)
        else:
            self._create(step)
        return self._report_trouble(step, is_name_taken=found is not None and job_set is None)

    def _observe(self, step: Step, steering: Steering) -> None:
        status, job_set = step.status, step.job_set
        if job_set:
            status = conditions.with_outcome(status, job_set, self._now)
        if not conditions.is_finished(status):
            # The clock stays off until there is something to run, which takes a while if the JobSet is replaced.
            is_idle = job_set.spec.suspend if job_set else status.holds(conditions.SUSPENDED) and status.jobs_status
            status = conditions.with_suspension(status, steering.suspend or bool(is_idle), self._now)
        step.status = replace(status, allocations=()) if status.holds(conditions.SUSPENDED) else status
        seconds = steering.active_deadline_seconds
        if not conditions.is_finished(status) and conditions.is_overdue(step.job, status, seconds, self._now):
            self._mark(step, conditions.FAILED, conditions.DEADLINE_EXCEEDED, f"It did not end within {seconds} s.")

    def _end(self, step: Step) -> None:
        status, job_set = step.status, step.job_set
        step.state = "complete" if status.holds(conditions.COMPLETE) else "failed"
        step.message = next(each.message for each in status.conditions if each.type.lower() == step.state)
        if status != step.job.status:
            step.status = conditions.without_condition(status, conditions.BUILD_FAILED)
        # Only once the failure is on record, or a restart in between would find no JobSet and make another.
        elif job_set and conditions.ran_out_of_time(status) and not job_set.metadata.deletion_timestamp:
            has_failed_itself = any(each.type == "Failed" and each.is_true for each in job_set.status.conditions)
            step.action = None if has_failed_itself else "delete"

    def _steer(self, step: Step, job_set: JobSet, suspend: bool) -> None:
        step.state = "suspended" if suspend or job_set.spec.suspend else "running"
        with suppress(InputError):  # It has no pod template.
            self._size(step, shape_of(job_set))
        if suspend == job_set.spec.suspend:
            return
        step.action = "suspend" if suspend else "resume"
        if suspend or (made_from := Digests.on(job_set)) == (wanted := Digests.of(step.job)):
            return
        spec = self._render(step)
        if spec is not None and made_from and made_from.fixed != wanted.fixed:
            counts = job_set.status.replicated_jobs_status
            if spec.get("volumeClaimPolicies") or any(each.succeeded for each in counts):
                message = "the change needs a new JobSet, which would lose volumes or finished work; undo it"
                raise InvalidError(Problem("spec.runtimePatches", message))
            step.action = "replace"
            if any(each.active for each in counts):
                step.action = step.rendering = None

    def _create(self, step: Step) -> None:
        step.state, step.action = "new", "create"
        spec, was = self._render(step), step.job.status
        if spec is None or step.rendering is None:
            return
        if "ttlSecondsAfterFinished" in spec and was.jobs_status and not was.holds(conditions.SUSPENDED):
            step.action = step.rendering = None
            message = "Its JobSet has gone, perhaps by its own time to live, and how it ended was not seen."
            self._mark(step, conditions.FAILED, "JobSetDeleted", message)
            self._end(step)
        elif unknown := step.rendering.unknown:
            step.state, step.action = "waiting", None
            step.message = f"Its JobSet is made once its GPUs can be counted: {unknown}."

    def _render(self, step: Step) -> dict[str, object] | None:
        """The JobSet's spec. None where the job cannot be rendered just now."""
        job, snapshot = step.job, self._snapshot
        spec, _ = read_job(job)
        kind, ref = runtime_named(job, spec.runtime_ref)
        copy = self._memory.copies.get(JobKey.of(job)) or snapshot.table(ConfigMap).get(copy_ref(job))
        is_frozen = copy is not None and belongs_to(copy, job)
        if not (self._allows_dra or is_frozen or step.job_set):
            refuse_dra(spec)
        runtime = thaw(copy, kind, ref) if copy and is_frozen else stored_runtime(snapshot, kind, ref)
        if runtime is None and self._is_unread(kind, ref):
            step.state, step.action, step.message = "unknown", None, "Its runtime could not be read."
            return None
        if runtime is None:
            raise no_such_runtime(kind, ref)
        merged = merge_checked(job, runtime, snapshot.templates)
        self._size(step, shape := merged.shape())
        step.rendering, step.to_freeze = render(merged, self._books.demand), None if is_frozen else runtime
        infeasible = self._feasibility.warnings(shape, ClaimSources(snapshot.templates, snapshot.claims))
        step.warnings = list(dict.fromkeys(merged.warnings + infeasible))
        return dict(step.rendering.job_set["spec"])

    def _size(self, step: Step, shape: WorkloadShape | None) -> None:
        if shape:
            step.pods, step.gpus = shape.replicas * shape.pods_per_replica, size_of(self._books.demand, shape).total

    def _report_trouble(self, step: Step, *, is_name_taken: bool) -> None:
        setback = self._memory.setbacks.get(JobKey.of(step.job))
        if step.action and setback and setback.generation == step.job.metadata.generation:
            step.state, step.message = "blocked", setback.message
            self._mark(step, conditions.BUILD_FAILED, "Refused", setback.message)
        elif is_name_taken:
            self._mark(step, conditions.BUILD_FAILED, "NameTaken", step.message)
        else:
            step.status = conditions.without_condition(step.status, conditions.BUILD_FAILED)
        if step.state != "running":
            step.status = replace(step.status, waiting=step.message if step.state == "waiting" else "")

    def _look_at_pods(self, steps: list[Step], most_explained: int | None) -> None:
        pods = pods_by_job_set(self._snapshot, (step.job_set for step in steps if step.job_set))
        waiting = {ref: [pod for pod in found if not pod.spec.node_name] for ref, found in pods.items()}
        waits, never = self._memory.waits, WaitNote("", 0, -math.inf)
        due = []
        for step in steps:
            key, count = JobKey.of(step.job), len(waiting[step.job.ref])
            last = waits.get(key, never) if count else waits.pop(key, never)
            if count and (count != last.pods or self._now - last.at >= _EXPLAIN_EVERY_SECONDS):
                due.append((last.at, key))
        for _, key in sorted(due)[:most_explained]:
            waits[key] = WaitNote(
                why_waiting(self._books, self._feasibility.profiles, waiting[key.ref], self._now),
                len(waiting[key.ref]),
                self._now,
            )
        for step in steps:
            self._describe(step, pods[step.job.ref], bool(waiting[step.job.ref]))

    def _describe(self, step: Step, pods: list[Pod], has_waiting: bool) -> None:
        status, wait = step.status, self._memory.waits.get(JobKey.of(step.job))
        text = wait.text if wait else status.waiting if has_waiting else ""
        has_begun = pods or status.allocations or any(each.succeeded or each.failed for each in status.jobs_status)
        if not has_begun and step.job_set and step.pods and not self._snapshot.lacks("Pod"):
            since = max(
                [step.job_set.metadata.creation_timestamp, *(c.last_transition_time for c in status.conditions)]
            )
            if not is_new(since, self._now):
                text = (
                    "Its Jobs have no pods. Their events say why; a ResourceQuota or a policy may refuse them."
                    if step.job_set.status.replicated_jobs_status
                    else "JobSet's controller has made no Jobs for it. See if it runs, and the JobSet's events."
                )
        step.state, step.message = "running" if has_begun and not has_waiting else "waiting", text
        step.status = replace(status, waiting=text, allocations=allocations(self._books, pods, status.allocations))

    def _mark(self, step: Step, type_: str, reason: str, message: str) -> None:
        step.status = conditions.with_condition(step.status, type_, reason, message, self._now)

    def _is_unread(self, kind: type[Object], ref: Ref) -> bool:
        gaps = (gap for gap in self._snapshot.gaps if gap.kind and gap.object in ("", str(ref)))
        return any(gap.hides(kind.__name__, namespace=ref.namespace or None) for gap in gaps)

    def _rejections(self, steps: list[Step]) -> Iterator[Rejection]:
        found = [(step.job.kind, str(step.job.ref), each) for step in steps for each in step.problems]
        runtimes: list[Runtime] = [
            obj for kind in RUNTIME_KINDS for _, obj in sorted(self._snapshot.table(kind).items())
        ]
        for runtime in runtimes:
            try:
                read_runtime(runtime)
            except InvalidError as error:
                found += [(runtime.kind, str(runtime.ref), each) for each in error.problems]
        for gap in self._snapshot.gaps:
            if gap.object and gap.kind in [kind.__name__ for kind in KINDS]:
                found.append((str(gap.kind), gap.object, Problem("", gap.message)))
        return (Rejection(name=name, kind=kind, field=each.field, message=each.message) for kind, name, each in found)


def _row(step: Step) -> JobRow:
    return JobRow(
        name=str(step.job.ref),
        state=step.state,
        action=step.action,
        pods=step.pods,
        gpus=step.gpus,
        processes_per_node=step.rendering.processes or None if step.rendering else None,
        message=step.message,
        warnings=step.warnings,
    )
