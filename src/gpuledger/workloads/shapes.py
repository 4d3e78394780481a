"""A workload as a number of replicas, each made of some pods."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.cluster.affinity import Affinity, AffinityTerm, Spread
from gpuledger.cluster.controllers import CronJob, Deployment, Job, JobSet, JobSpec, LeaderWorkerSet, Replicated
from gpuledger.cluster.meta import Metadata, Object, Ref
from gpuledger.cluster.owners import JOBSET_LABEL, LWS_LABEL
from gpuledger.cluster.pods import Pod, PodTemplate
from gpuledger.cluster.storage import Ephemeral, Volume
from gpuledger.errors import InputError

KINDS = ("Pod", "Deployment", "ReplicaSet", "StatefulSet", "Job", "CronJob", "JobSet", "LeaderWorkerSet")
_WORKER_INDEX = "leaderworkerset.sigs.k8s.io/worker-index"
# Labels, without their domain, to which a controller gives a value of its own for each pod or group.
_VARYING = {
    "StatefulSet": ("pod-name", "pod-index"),
    "Job": ("job-completion-index",),
    "CronJob": ("job-completion-index",),
    "JobSet": ("job-completion-index", "job-name", "controller-uid", "job-index", "job-global-index", "job-key"),
    "LeaderWorkerSet": (
        *("group-index", "group-key", "subgroup-index", "subgroup-key", "worker-index"),
        *("pod-name", "pod-index", "controller-revision-hash"),
    ),
}


class Role(NamedTuple):
    """Equal pods of one replica."""

    name: str
    pod: Pod
    pods: int


class Shape(NamedTuple):
    kind: str
    ref: Ref
    replicas: int
    roles: tuple[Role, ...]
    # Words for a constraint on the pods that we do not work out. The roles are without it, so a no still holds.
    hidden_constraint: str = ""

    @property
    def pods_per_replica(self) -> int:
        return sum(role.pods for role in self.roles)


def shape_of(obj: Object) -> Shape | None:
    """None for an object that makes no pods."""
    replicas = 1
    match obj:
        case Pod():
            roles = [Role("", obj, 1)]
        case Replicated(spec=spec):
            replicas, roles = spec.replicas, [_role(obj, "", spec.template, 1)]
        case Job():
            roles = [_job(obj, "", obj.spec)]
        case CronJob():
            roles = [_job(obj, "", obj.spec.job_template.spec)]
        case JobSet(spec=spec) if len(spec.replicated_jobs) == 1:
            (job,) = spec.replicated_jobs
            replicas, roles = job.replicas, [_job(obj, job.name, job.template.spec)]
        case JobSet(spec=spec):
            # Jobs of different shapes have no replica in common, so the whole set is one.
            roles = [_job(obj, job.name, job.template.spec, job.replicas) for job in spec.replicated_jobs]
        case LeaderWorkerSet(spec=spec):
            group = spec.leader_worker_template
            leader = _role(obj, "leader", group.leader_template or group.worker_template, 1)
            replicas, roles = spec.replicas, [leader, _role(obj, "worker", group.worker_template, group.size - 1)]
        case _:
            return None
    hidden = next((f"the annotation {k}" for k in obj.metadata.annotations if k.endswith("exclusive-topology")), "")
    read = [
        key for role in roles for key in _labels_read(role.pod) if key.rpartition("/")[2] in _VARYING.get(obj.kind, ())
    ]
    if read:
        hidden = f"a rule on the label {read[0]}, whose value differs between its pods"
        roles = [role._replace(pod=_without_rules(role.pod)) for role in roles]
    return Shape(obj.kind, obj.ref, replicas, tuple(role for role in roles if role.pods), hidden)


def _labels_read(pod: Pod) -> Iterator[str]:
    terms = (*pod.spec.affinity.pod_affinity.required, *pod.spec.affinity.pod_anti_affinity.required)
    spreads = [each for each in pod.spec.topology_spread_constraints if each.when_unsatisfiable == "DoNotSchedule"]
    rules: list[AffinityTerm | Spread] = [*terms, *spreads]
    for rule in rules:
        yield from rule.match_label_keys
        for each in rule.label_selector.requirements if rule.label_selector else ():
            # To select the leaders, or all but them, takes no worker's index.
            if (each.key, each.values) != (_WORKER_INDEX, ("0",)):
                yield each.key
    yield from (key for term in terms for key in term.mismatch_label_keys)


def _without_rules(pod: Pod) -> Pod:
    affinity = Affinity(node_affinity=pod.spec.affinity.node_affinity)
    return replace(pod, spec=replace(pod.spec, affinity=affinity, topology_spread_constraints=()))


def _job(obj: Object, name: str, spec: JobSpec, jobs: int = 1) -> Role:
    return _role(obj, name, spec.template, jobs * spec.parallelism)


def _role(obj: Object, name: str, template: PodTemplate | None, pods: int) -> Role:
    if template is None:
        raise InputError(f"{obj.kind} {obj.ref} has no pod template")
    metadata = Metadata(
        name=f"{obj.metadata.name}-{name}" if name else obj.metadata.name,
        namespace=obj.metadata.namespace,
        # Keeps the claims of an existing pod of the same name from being taken for this one's.
        uid="(not created)",
        labels={**template.metadata.labels, **_controller_labels(obj, name)},
        annotations=template.metadata.annotations,
    )
    # Each pod of a StatefulSet gets claims of its own, as if it had ephemeral volumes.
    templates = obj.spec.volume_claim_templates if isinstance(obj, Replicated) else ()
    volumes = template.spec.volumes + tuple(Volume(each.metadata.name, ephemeral=Ephemeral(each)) for each in templates)
    return Role(name, Pod(api_version="v1", metadata=metadata, spec=replace(template.spec, volumes=volumes)), pods)


def _controller_labels(obj: Object, role: str) -> dict[str, str]:
    """The labels that a controller adds to all its pods, and that their affinity terms may select."""
    name = obj.metadata.name
    match obj:
        case Deployment():
            return {"pod-template-hash": "(new)"}
        case Job() | CronJob():
            job = {"job-name": name if isinstance(obj, Job) else f"{name} (new)", "controller-uid": f"{name} (new)"}
            return job | {f"batch.kubernetes.io/{key}": value for key, value in job.items()}
        case Replicated() if obj.kind == "StatefulSet":
            return {"controller-revision-hash": f"{name} (new)"}
        case JobSet():
            return {JOBSET_LABEL: name, "jobset.sigs.k8s.io/replicatedjob-name": role}
        case LeaderWorkerSet():
            return {LWS_LABEL: name} | ({_WORKER_INDEX: "0"} if role == "leader" else {})
    return {}
