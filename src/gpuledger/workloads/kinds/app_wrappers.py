"""AppWrappers: the pods of all that they wrap, as one replica."""

import re
from collections.abc import Callable
from typing import Any

from gpuledger.cluster.app_wrappers import AppWrapper, WrappedComponent
from gpuledger.cluster.decode import convert
from gpuledger.cluster.gaps import Gap
from gpuledger.cluster.meta import Object
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.errors import InputError
from gpuledger.workloads.kinds.base import Role, UnknownPodsError, WorkloadKind
from gpuledger.workloads.unknown_kinds import device_request_in


class AppWrappers(WorkloadKind):
    types = (AppWrapper,)

    def __init__(self, kind_of: Callable[[Object], WorkloadKind | None]) -> None:
        self._kind_of = kind_of

    def roles(self, obj: AppWrapper, snapshot: Snapshot) -> tuple[int, list[Role]]:
        parts = [
            part
            for at, component in enumerate(obj.spec.components)
            for part in self._parts(obj, f"{obj.metadata.name}-{at}", component, snapshot)
        ]
        return 1, [each._replace(pods=each.pods * copies) for copies, roles in parts for each in roles]

    def hidden_constraint(self, obj: AppWrapper, snapshot: Snapshot) -> str:
        for component in obj.spec.components:
            inner = _read(obj, obj.metadata.name, dict(component.template))
            if inner and (kind := self._kind_of(inner)):
                exclusive = [key for key in inner.metadata.annotations if key.endswith("exclusive-topology")]
                if hidden := f"the annotation {exclusive[0]}" if exclusive else kind.hidden_constraint(inner, snapshot):
                    return hidden
        return ""

    def is_suspended(self, obj: AppWrapper) -> bool:
        return obj.spec.suspend

    def is_finished(self, obj: AppWrapper) -> bool:
        return obj.status.phase in ("Succeeded", "Failed")

    def _parts(
        self, obj: AppWrapper, name: str, component: WrappedComponent, snapshot: Snapshot
    ) -> list[tuple[int, list[Role]]]:
        """A kind that we know speaks for itself. For any other, the wrapper says where the pod templates are."""
        data = dict(component.template)
        inner = _read(obj, name, data)
        if inner and not isinstance(inner, AppWrapper) and (kind := self._kind_of(inner)):
            return [kind.roles(inner, snapshot)]
        if data.get("kind") == "TrainJob" and not component.pod_sets:
            raise UnknownPodsError("it wraps a TrainJob, whose pods come from a runtime")
        if not component.pod_sets and (request := device_request_in(data)):
            raise UnknownPodsError(f"it wraps a {data.get('kind')} that asks for {request}, and declares no podSets")
        parts = []
        for at, pods in enumerate(component.pod_sets):
            template: Any = {"template": data}
            for step in re.findall(r"[^.\[\]]+", pods.path):
                template = dict(enumerate(template)) if isinstance(template, list) else template
                template = template.get(int(step) if step.isdecimal() else step) if isinstance(template, dict) else None
            stand_in = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "spec": {"template": template}}
            if (inner := _read(obj, f"{name}-{at}", stand_in)) and (kind := self._kind_of(inner)):
                parts.append((pods.replicas, kind.roles(inner, snapshot)[1]))
        return parts


def _read(obj: AppWrapper, name: str, data: dict[str, Any]) -> Object | None:
    own = data.get("metadata")
    data["metadata"] = {**(own if isinstance(own, dict) else {}), "name": name, "namespace": obj.metadata.namespace}
    kind, api_version = str(data.get("kind")), str(data.get("apiVersion"))
    found = convert(data, kind=kind, api_version=api_version, place=f"AppWrapper {obj.ref}")
    if isinstance(found, Gap):
        raise InputError(found.message)
    return found
