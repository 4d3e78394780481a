"""What `train` would do, as the user sees it and as the controller carries it out."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from gpuledger.cluster.controllers import JobSet
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.trainjobs import Runtime, TrainJob, TrainJobStatus
from gpuledger.training.pods import WaitNote
from gpuledger.training.render import Rendering
from gpuledger.views.result import Result, View
from gpuledger.workloads.json_types import Json
from gpuledger.workloads.train_specs import Problem

STATES = ("new", "rejected", "blocked", "suspended", "waiting", "running", "complete", "failed", "elsewhere", "unknown")
# On the job's JobSet.
Action: TypeAlias = Literal["create", "suspend", "resume", "replace", "delete"]


class Rejection(View, frozen=True, kw_only=True):
    name: str
    kind: str
    field: str
    message: str


class JobRow(View, frozen=True, kw_only=True):
    name: str
    state: str
    action: str | None
    # These are known for a job that has a JobSet or would get one, and is not over.
    pods: int | None
    gpus: Exact | None
    # Known where it is rendered.
    processes_per_node: str | None
    message: str
    warnings: list[str]


class Training(Result, frozen=True, kw_only=True):
    objects: list[Json]
    rejected: list[Rejection]
    jobs: list[JobRow]


@dataclass
class Step:
    job: TrainJob
    # What it should be, going by what is there before the action.
    status: TrainJobStatus
    job_set: JobSet | None
    state: str = "unknown"
    action: Action | None = None
    message: str = ""
    rendering: Rendering | None = None
    # Set where the job has no copy of it yet.
    to_freeze: Runtime | None = None
    pods: int | None = None
    gpus: Exact | None = None
    problems: tuple[Problem, ...] = ()
    warnings: list[str] = field(default_factory=list)


class TrainPlan(NamedTuple):
    view: Training
    steps: list[Step]

    def to_data(self) -> dict[str, Any]:
        return self.view.to_data()


class Setback(NamedTuple):
    """A write that the API server refused."""

    message: str
    generation: int
    tries: int
    retry_at: float


class JobKey(NamedTuple):
    ref: Ref
    uid: str

    @classmethod
    def of(cls, job: TrainJob) -> "JobKey":
        return cls(job.ref, job.metadata.uid)


@dataclass
class TrainMemory:
    """None of it needs to outlast a restart."""

    # The frozen runtimes that have been looked for. ConfigMaps are never listed.
    copies: dict[JobKey, ConfigMap | None] = field(default_factory=dict)
    setbacks: dict[JobKey, Setback] = field(default_factory=dict)
    waits: dict[JobKey, WaitNote] = field(default_factory=dict)
    # What we last wrote, where the CRD dropped our own fields from it.
    pruned: dict[JobKey, TrainJobStatus] = field(default_factory=dict)

    def keep_only(self, keys: set[JobKey]) -> None:
        for table in (self.copies, self.setbacks, self.waits, self.pruned):
            for key in table.keys() - keys:
                del table[key]
