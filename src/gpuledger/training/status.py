"""A job's conditions and counts.

There is no condition for running: the Python SDK calls a job Running only while it has no conditions at all.
"""

import msgspec
from msgspec.structs import replace

from gpuledger.cluster.controllers import DetailedCondition, JobCounts, JobSet
from gpuledger.cluster.meta import condition
from gpuledger.cluster.times import moment_of, timestamp
from gpuledger.cluster.trainjobs import TrainJob, TrainJobStatus
from gpuledger.workloads.json_types import Json

SUSPENDED, COMPLETE, FAILED, BUILD_FAILED = "Suspended", "Complete", "Failed", "BuildFailed"
DEADLINE_EXCEEDED = "DeadlineExceeded"
_MAX_MESSAGE_CHARACTERS = 4096


def is_finished(status: TrainJobStatus) -> bool:
    return status.holds(COMPLETE) or status.holds(FAILED)


def with_condition(
    status: TrainJobStatus, type_: str, reason: str, message: str, now: float, *, holds: bool = True
) -> TrainJobStatus:
    """One that changes goes last, since kubectl shows the last as the job's state."""
    new = DetailedCondition(type_, str(holds), reason, message[:_MAX_MESSAGE_CHARACTERS], timestamp(now))
    old = next((each for each in status.conditions if each.type == type_), None)
    if old is None or old.is_true != holds:
        return replace(status, conditions=(*without_condition(status, type_).conditions, new))
    new = replace(new, last_transition_time=old.last_transition_time)
    return replace(status, conditions=tuple(new if each is old else each for each in status.conditions))


def without_condition(status: TrainJobStatus, type_: str) -> TrainJobStatus:
    return replace(status, conditions=tuple(each for each in status.conditions if each.type != type_))


def with_suspension(status: TrainJobStatus, suspended: bool, now: float) -> TrainJobStatus:
    if suspended:
        return with_condition(status, SUSPENDED, SUSPENDED, "The job is suspended.", now)
    if status.holds(SUSPENDED):
        return with_condition(status, SUSPENDED, "Resumed", "The job was resumed.", now, holds=False)
    return status


def with_outcome(status: TrainJobStatus, job_set: JobSet, now: float) -> TrainJobStatus:
    """With the JobSet's counts, and its verdict if it has one."""
    known = {each.name: each for each in job_set.status.replicated_jobs_status}
    counts = tuple(known.get(job.name, JobCounts(job.name)) for job in job_set.spec.replicated_jobs)
    status = replace(status, jobs_status=counts)
    for each in job_set.status.conditions:
        if each.is_true and (type_ := {"Completed": COMPLETE, "Failed": FAILED}.get(each.type)):
            return with_condition(status, type_, each.reason or type_, each.message, now)
    return status


def is_overdue(job: TrainJob, status: TrainJobStatus, deadline_seconds: int | None, now: float) -> bool:
    """The clock starts with the job, is off while it is suspended, and starts again when it is resumed."""
    if deadline_seconds is None or status.holds(SUSPENDED):
        return False
    resumed = [each.last_transition_time for each in status.conditions if each.type == SUSPENDED]
    start = moment_of(resumed[0] if resumed else job.metadata.creation_timestamp)
    return start is not None and now >= start + deadline_seconds


def ran_out_of_time(status: TrainJobStatus) -> bool:
    failure = condition(status.conditions, FAILED)
    return failure is not None and failure.is_true and failure.reason == DEADLINE_EXCEEDED


def as_patch(status: TrainJobStatus) -> Json:
    """Zeros and empty messages are written out, because upstream's CRD requires them."""
    lists: Json = {"conditions": status.conditions, "jobsStatus": status.jobs_status}
    patch: Json = {key: [_in_full(each) for each in parts] or None for key, parts in lists.items()}
    return patch | {"waiting": status.waiting or None, "allocations": msgspec.to_builtins(status.allocations) or None}


def _in_full(part: msgspec.Struct) -> Json:
    return dict(zip(part.__struct_encode_fields__, msgspec.structs.astuple(part), strict=True))
