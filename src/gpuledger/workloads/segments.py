"""KAI Scheduler's segments: runs of a gang's pods, by their index, that each keep to one topology domain."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from gpuledger.cluster.pods import Pod
from gpuledger.cluster.scheduling import TopologyConstraint
from gpuledger.workloads.gang import Gang, Subgroup, count_in

SIZE, REQUIRED, _PREFERRED = (
    f"kai.scheduler/segment-{name}" for name in ("size", "topology-required-placement", "topology-preferred-placement")
)


def segment_size(gang: Gang, notes: Mapping[str, str], stated: int | None = None) -> int:
    """0 where `notes` ask for no segments. A size that the workload has `stated` itself wins."""
    if not (notes.get(REQUIRED) or notes.get(_PREFERRED)):
        return 0
    if not (size := stated or count_in(notes.get(SIZE, ""))):
        gang.problem = f"its {gang.key} has a topology for segments, so {SIZE} must be a whole number above 0"
    return size


def divide(gang: Gang, pods: Iterable[Pod], notes: Mapping[str, str], segment_of: Callable[[Pod], int | None]) -> None:
    """The gang's minimum stays as it is. A pod for which `segment_of` gives None is in no segment."""
    name = notes.get("kai.scheduler/topology", "")
    topology = TopologyConstraint(name, notes.get(REQUIRED, ""), notes.get(_PREFERRED, ""))
    found: dict[int | None, list[Pod]] = defaultdict(list)
    for pod in pods:
        found[segment_of(pod)].append(pod)
    gang.root.pods = found.pop(None, [])
    gang.root.children = [Subgroup(pods=found[at], topology=topology) for at in sorted(found, key=lambda at: at or 0)]
