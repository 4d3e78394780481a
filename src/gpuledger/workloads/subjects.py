"""The pod or workload that a user names, in the ways that kubectl takes."""

from typing import NamedTuple

from gpuledger.cluster.decode import KINDS
from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.owners import Workload, pods_by_owner
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.errors import InputError, suggestion
from gpuledger.workloads.kinds import BY_NAME

_SHORT_NAMES = {
    "po": "Pod",
    "deploy": "Deployment",
    "rs": "ReplicaSet",
    "sts": "StatefulSet",
    "ds": "DaemonSet",
    "cj": "CronJob",
    "lws": "LeaderWorkerSet",
    "vcjob": "VolcanoJob",
    "vj": "VolcanoJob",
    "wl": "KueueWorkload",
    "isvc": "InferenceService",
    "llmisvc": "LLMInferenceService",
    "wf": "Workflow",
    "aw": "AppWrapper",
    "sparkapp": "SparkApplication",
}


class Subject(NamedTuple):
    identity: Workload
    # None for a workload that is known only from its pods.
    obj: Object | None

    @property
    def kind(self) -> str:
        return api_name(self.identity)

    def __str__(self) -> str:
        return str(self.identity.ref) if self.kind == "Pod" else f"{self.kind} {self.identity.ref}"


def api_name(identity: Workload) -> str:
    """Its kind as the cluster calls it."""
    return KINDS[identity.kind].api_kind() if identity.kind in KINDS else identity.kind.partition(".")[0]


def kinds_named(word: str) -> list[type[Object]]:
    """As `deploy`, `Deployment`, `deployments` or `jobs.batch.volcano.sh`. A bare `job` may be either of two."""
    name, _, group = word.lower().partition(".")
    if name in _SHORT_NAMES:
        return [KINDS[_SHORT_NAMES[name]]]
    kinds = [KINDS[each] for each in BY_NAME]
    named = [each for each in kinds if name in (spelt := each.api_kind().lower(), f"{spelt}s")]
    return [each for each in named if group in ("", each.VERSIONS[0].rpartition("/")[0])]


def namespace_in(text: str) -> str | None:
    """Where the text has one for certain, or else may."""
    parts = text.removeprefix("pod/").split("/")
    return parts[-2] if len(parts) > 1 else None


def find_subject(snapshot: Snapshot, text: str, namespace: str) -> Subject:
    """POD, NAMESPACE/POD, KIND/NAME or KIND/NAMESPACE/NAME. A pod wins where a namespace has a kind's name."""
    *first, name = text.split("/")
    if len(first) > 2 or not all((*first, name)):
        raise InputError(f"{text!r} is neither NAMESPACE/POD nor KIND/NAMESPACE/NAME")
    is_pod = not first or (len(first) == 1 and (Ref(first[0], name) in snapshot.pods or not kinds_named(first[0])))
    word, *where = ("pod", *first) if is_pod else first
    ref, kinds = Ref(where[0] if where else namespace, name), kinds_named(word)
    if [each.__name__ for each in kinds] == ["Pod"]:
        return _pod(snapshot, ref)
    owners = pods_by_owner(snapshot, [ref.namespace])
    for kind in kinds:
        if (obj := snapshot.table(kind).get(ref)) or Workload(kind.__name__, ref) in owners:
            return Subject(Workload(kind.__name__, ref), obj)
    of_kind = [each for each in owners if word.lower() in (spelt := api_name(each).lower(), f"{spelt}s")]
    if found := next((each for each in of_kind if each.ref == ref), None):
        return Subject(found, None)
    if not (kinds or of_kind):
        known = {KINDS[each].api_kind().lower() for each in BY_NAME} | {api_name(each).lower() for each in owners}
        raise InputError(f"{word} is no kind of workload that gpuledger knows{suggestion(word, known)}")
    names = {*(each for kind in kinds for each in snapshot.table(kind)), *(each.ref for each in of_kind)}
    raise InputError(f"there is no {kinds[0].api_kind() if kinds else word} {ref}{_near(ref, names)}")


def _pod(snapshot: Snapshot, ref: Ref) -> Subject:
    pod = snapshot.pods.get(ref)
    if pod is None or pod.finished:
        waiting = {each.ref for each in snapshot.pods_by_node[""]}
        hint = _near(ref, waiting) or _near(ref, {each.ref for each in snapshot.pods_by_namespace[ref.namespace]})
        raise InputError(f"there is no unfinished pod {ref}{hint}")
    return Subject(Workload("Pod", ref), pod)


def _near(ref: Ref, known: set[Ref]) -> str:
    """The same name in another namespace comes first."""
    elsewhere = sorted(str(each) for each in known if each.name == ref.name)
    return f"; did you mean {elsewhere[0]}?" if elsewhere else suggestion(str(ref), map(str, known))
