"""Kubeflow's Notebooks: one pod, or none while it is stopped."""

from gpuledger.cluster.kubeflow import Notebook
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.workloads.kinds.base import Role, WorkloadKind, role


class Notebooks(WorkloadKind):
    types = (Notebook,)
    gang_covers = "pod"

    def roles(self, obj: Notebook, snapshot: Snapshot) -> tuple[int, list[Role]]:
        name, is_stopped = obj.metadata.name, "kubeflow-resource-stopped" in obj.metadata.annotations
        labels = {**obj.metadata.labels, "notebook-name": name, "statefulset": name}
        return 0 if is_stopped else 1, [role(obj, "", obj.spec.template, 1, labels)]
