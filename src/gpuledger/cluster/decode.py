"""From JSON text or plain data to typed objects. An object that cannot be read becomes a Gap."""

import operator
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, reduce
from typing import Any, NamedTuple, TypeAlias

import msgspec

from gpuledger.cluster import (
    admission,
    argo,
    inference,
    kserve,
    kubeflow,
    kueue,
    machines,
    ray,
    scheduling,
    trainjobs,
    variants,
)
from gpuledger.cluster.app_wrappers import AppWrapper
from gpuledger.cluster.claims import ResourceClaim, ResourceClaimTemplate
from gpuledger.cluster.coerce import coerce, explain
from gpuledger.cluster.compute_domains import ComputeDomain
from gpuledger.cluster.controllers import (
    CronJob,
    DaemonSet,
    Deployment,
    Job,
    JobSet,
    LeaderWorkerSet,
    ReplicaSet,
    StatefulSet,
)
from gpuledger.cluster.devices import DeviceClass, DeviceTaintRule, PoolId, ResourceSlice
from gpuledger.cluster.disruption import PodDisruptionBudget
from gpuledger.cluster.gaps import GAP_API_VERSION, Gap
from gpuledger.cluster.meta import Metadata, Object, Other, Ref
from gpuledger.cluster.nodes import Namespace, Node
from gpuledger.cluster.pods import Pod, PodGroup
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.spark import SparkApplication
from gpuledger.cluster.storage import STORAGE_KINDS
from gpuledger.cluster.versions import even_out
from gpuledger.cluster.volcano import VolcanoJob, VolcanoQueue

Text: TypeAlias = bytes | bytearray | memoryview | msgspec.Raw

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
# Those that can wait with no pods, because they are suspended or not admitted.
BACKLOG_KINDS: tuple[type[Object], ...] = (
    Job,
    JobSet,
    *kubeflow.KINDS,
    *ray.KINDS,
    VolcanoJob,
    argo.Workflow,
    AppWrapper,
    SparkApplication,
    kueue.KueueWorkload,
)
WORKLOAD_KINDS: tuple[type[Object], ...] = (
    Deployment,
    ReplicaSet,
    StatefulSet,
    CronJob,
    LeaderWorkerSet,
    kubeflow.Notebook,
    kserve.InferenceService,
    kserve.LLMInferenceService,
    *BACKLOG_KINDS,
)
# What some workloads' pods are made from.
TEMPLATE_KINDS: tuple[type[Object], ...] = (
    *(kserve.ServingRuntime, kserve.ClusterServingRuntime, kserve.LLMInferenceServiceConfig),
    *(argo.WorkflowTemplate, argo.ClusterWorkflowTemplate),
)
# What says which pods start together, and in which queue.
GANG_KINDS: tuple[type[Object], ...] = (
    *scheduling.KINDS,
    Job,
    JobSet,
    LeaderWorkerSet,
    *kubeflow.KINDS,
    ray.RayCluster,
)
# The queues that stand in front of a scheduler, or belong to one that is not ours.
QUEUE_KINDS: tuple[type[Object], ...] = (*kueue.QUEUE_KINDS, VolcanoQueue)
# What decides whether a workload's pods are created.
ADMISSION_KINDS: tuple[type[Object], ...] = (*admission.KINDS, *QUEUE_KINDS)
# Only a controller reads these, so one that is malformed or refused changes no count.
CONTROLLER_KINDS: tuple[type[Object], ...] = (
    *(ConfigMap, DaemonSet, PodDisruptionBudget, scheduling.SchedulingShard),
    *(*scheduling.KINDS, *machines.KINDS, *variants.KINDS, *inference.KINDS, *trainjobs.KINDS),
)
_ALL_KINDS: tuple[type[Object], ...] = (
    *(Node, Namespace, Pod, PodGroup),
    *STORAGE_KINDS,
    *(ResourceSlice, ResourceClaim, ResourceClaimTemplate, DeviceClass, DeviceTaintRule, ComputeDomain),
    *WORKLOAD_KINDS,
    *CONTROLLER_KINDS,
    *ADMISSION_KINDS,
    *TEMPLATE_KINDS,
)
KINDS = {kind.__name__: kind for kind in _ALL_KINDS}


class Document(NamedTuple):
    """An object as it was written, with the kind that it or its list gave."""

    data: dict[str, Any]
    kind: str
    api_version: str
    place: str


def letters(kind: str) -> str:
    """What is left of a kind when slips of the keyboard are taken out. Such an object must not vanish unnoticed."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", kind)).lower()


@lru_cache(maxsize=256)
def type_of(kind: str, api_version: str) -> type[Object] | None:
    """Other projects have kinds called Node, Job and PodGroup. The group of a custom resource always has a dot."""
    named = [each for each in KINDS.values() if letters(kind) in (each.__name__.lower(), each.api_kind().lower())]
    group = _group(api_version)
    in_group = [each for each in named if group in map(_group, each.VERSIONS)]
    return next(iter(in_group or (() if "." in group else named)), None)


def _new_quantity(_: type, value: object) -> Quantity:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise TypeError("Expected a quantity")
    return Quantity(str(value))


# A cluster has few distinct quantities, so each is parsed and stored once.
_quantity: Callable[..., Quantity] = lru_cache(maxsize=8192, typed=True)(_new_quantity)


@cache
def _decoder(kind: str, *, many: bool) -> msgspec.json.Decoder[Any]:
    first_of_their_name = {each.api_kind(): each for each in reversed(KINDS.values())}.values()
    wanted: Any = KINDS[kind] if kind else reduce(operator.or_, first_of_their_name)
    return msgspec.json.Decoder(list[wanted] if many else wanted, dec_hook=_quantity)


def _is_sound(obj: Object) -> bool:
    metadata = obj.metadata
    return obj.api_version in obj.VERSIONS and bool(metadata.name) and bool(metadata.namespace) == obj.NAMESPACED


def decode_clean_array(text: Text) -> list[Object] | None:
    """The objects of a JSON array, or None if any of them needs `convert`. This is the fast path."""
    try:
        objects: list[Object] = _decoder("", many=True).decode(text)
    except msgspec.ValidationError:
        return None
    return objects if all(map(_is_sound, objects)) else None


def decode_clean(text: Text, *, kind: str = "", api_version: str = "") -> Object | None:
    """One JSON object, or None if it needs `convert`. The keywords stand in for what a typed list's items omit."""
    try:
        obj: Object = _decoder(kind if kind in KINDS else "", many=False).decode(text)
    except msgspec.ValidationError:
        return None
    if not obj.api_version:
        obj = msgspec.structs.replace(obj, api_version=api_version)
    return obj if _is_sound(obj) else None


def convert(data: dict[str, Any], *, kind: str, api_version: str, place: str) -> Object | Gap | None:
    """The object that `data` describes, however loosely it was written; None if it is of no use to us."""
    if (api_version, kind) == (GAP_API_VERSION, "Gap"):
        return _stored_gap(data, place)
    if as_type := machines.as_machine_type(data, kind, api_version):
        data, kind, api_version = as_type, "MachineType", machines.MachineType.VERSIONS[0]
    if (wanted := type_of(kind, api_version)) is None:
        return _other(data, kind, api_version)
    written, kind = kind, wanted.__name__
    try:
        if written not in (kind, wanted.api_kind()):
            raise ValueError(f"its kind is misspelt as {written!r}")
        if api_version and api_version not in wanted.VERSIONS:
            raise ValueError(f"{api_version} is not supported; use {' or '.join(wanted.VERSIONS)}")
        unread: list[str] = []
        obj = msgspec.convert(coerce(even_out(kind, data), wanted, unread), wanted, dec_hook=_quantity)
        ref = _ref(data, wanted)
        if not ref.name:
            raise ValueError("it has no metadata.name")
    except (msgspec.ValidationError, ValueError) as error:
        return gap_for(data, kind, place, explain(error))
    return msgspec.structs.replace(
        obj,
        api_version=api_version or wanted.VERSIONS[0],
        metadata=msgspec.structs.replace(obj.metadata, namespace=ref.namespace, name=ref.name),
        unread_fields=obj.unread_fields or tuple(unread),
    )


def gap_for(data: dict[str, Any], kind: str, place: str, cause: str) -> Gap:
    """Name a malformed object, and save from it whatever says where it could matter."""
    ref = _ref(data, KINDS.get(kind, Object))
    node = ref.name if kind == "Node" else _dig(data, "spec", "nodeName")
    unbound = kind == "Pod" and not node and isinstance(data.get("spec"), dict)
    name = f"{kind or 'object'} {ref if ref.name else 'with no name'}"
    return Gap(
        message=f"{place}: {name} was left out: {cause}",
        kind=kind or None,
        object=str(ref) if ref.name else place,
        nodes=(node,) if node and isinstance(node, str) else () if unbound else None,
        pools=_pools_held(data) if kind == "ResourceClaim" else None,
        namespaces=(ref.namespace,) if ref.name else None,
    )


def _stored_gap(data: dict[str, Any], place: str) -> Gap:
    try:
        return msgspec.convert(data.get("spec"), Gap)
    except msgspec.ValidationError:
        return Gap(f"{place}: the snapshot says that something was not read")


def _pools_held(claim: dict[str, Any]) -> tuple[PoolId, ...] | None:
    status = claim.get("status") or {}
    if isinstance(status, dict) and not status.get("allocation"):
        return ()
    results = _dig(status, "allocation", "devices", "results")
    if not isinstance(results, list):
        return None
    pools = [PoolId(_dig(result, "driver"), _dig(result, "pool")) for result in results]
    return tuple(pools) if all(isinstance(part, str) for pool in pools for part in pool) else None


def _other(data: dict[str, Any], kind: str, api_version: str) -> Other | None:
    names = ("name", "namespace", "uid", "ownerReferences")
    for wanted in ((*names, "creationTimestamp", "labels", "annotations"), names):
        fields = {name: _dig(data, "metadata", name) for name in wanted}
        if isinstance(notes := fields.get("annotations"), dict):
            # It is a copy of the whole object, which may be a Secret.
            fields["annotations"] = {key: value for key, value in notes.items() if key != _LAST_APPLIED}
        with suppress(msgspec.ValidationError):
            metadata = msgspec.convert(coerce(fields, Metadata, []), Metadata)
            return Other(api_version=api_version, metadata=metadata, real_kind=kind)
    return None


def _ref(data: dict[str, Any], wanted: type[Object]) -> Ref:
    """A manifest may leave its namespace to kubectl and its name to the API server."""
    name = _dig(data, "metadata", "name") or _dig(data, "metadata", "generateName") or ""
    namespace = (_dig(data, "metadata", "namespace") or "default") if wanted.NAMESPACED else ""
    return Ref(*(str(part) if isinstance(part, str | int) else "" for part in (namespace, name)))


def _group(api_version: str) -> str:
    return api_version.rpartition("/")[0]


def _dig(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value
