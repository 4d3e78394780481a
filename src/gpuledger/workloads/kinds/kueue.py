"""Kueue's Workloads, which stand for the pods of a job of any kind."""

from msgspec.structs import replace

from gpuledger.cluster.kueue import PREFIX, KueueWorkload
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.workloads.kinds.base import Role, UnknownPodsError, WorkloadKind, role


class KueueWorkloads(WorkloadKind):
    types = (KueueWorkload,)

    def roles(self, obj: KueueWorkload, snapshot: Snapshot) -> tuple[int, list[Role]]:
        if not obj.spec.pod_sets:
            raise UnknownPodsError("it has no podSets")
        done, roles = {each.name: each.count for each in obj.status.reclaimable_pods}, []
        for pod_set in obj.spec.pod_sets:
            pod, wish = role(obj, pod_set.name, pod_set.template, 1).pod, pod_set.topology_request
            # These are the annotations that the request was read from.
            stated = {
                "required-topology": wish.required,
                "preferred-topology": wish.preferred,
                "unconstrained-topology": "true" if wish.unconstrained else "",
                "group-name": wish.pod_set_group_name,
                "slice-required-topology": wish.pod_set_slice_required_topology,
            }
            notes = {**pod.metadata.annotations, **{f"{PREFIX}podset-{k}": v for k, v in stated.items() if v}}
            gates = tuple(each for each in pod.spec.scheduling_gates if not each.name.startswith(PREFIX))
            pod = replace(
                pod, metadata=replace(pod.metadata, annotations=notes), spec=replace(pod.spec, scheduling_gates=gates)
            )
            roles.append(Role(pod_set.name, pod, max(0, pod_set.count - done.get(pod_set.name, 0))))
        return 1, roles

    def is_suspended(self, obj: KueueWorkload) -> bool:
        return obj.is_waiting

    def is_finished(self, obj: KueueWorkload) -> bool:
        return obj.finished
