"""`snapshot`: the cluster as a List that `-f` reads and that is safe to hand on.

The allow-list of fields is the narrow types of `cluster` themselves: what no decision reads was never decoded. Only
annotations, ConfigMaps, the commands of pod templates and TrainJobs, which are free-form, need lists of their own.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from gpuledger.catalog.catalog import SHARING_ANNOTATIONS, Catalog
from gpuledger.cluster import inference, kueue, machines, scheduling, trainjobs, variants
from gpuledger.cluster.app_wrappers import AppWrapper
from gpuledger.cluster.claims import ENTRY_ANNOTATIONS, EXTENDED_CLAIM_ANNOTATION
from gpuledger.cluster.controllers import DaemonSet, Deployment
from gpuledger.cluster.decode import (
    ADMISSION_KINDS,
    CONTROLLER_KINDS,
    GANG_KINDS,
    KINDS,
    TEMPLATE_KINDS,
    WORKLOAD_KINDS,
)
from gpuledger.cluster.disruption import PodDisruptionBudget
from gpuledger.cluster.gaps import GAP_API_VERSION, SNAPSHOT_VERSION, Gap
from gpuledger.cluster.meta import EMPTY, Metadata, Object, Other, api_kind_of
from gpuledger.cluster.owners import Workload, identity_of, owner_chain
from gpuledger.cluster.pods import Container, Pod, PodTemplate, TemplateContainer
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.storage import DEFAULT_CLASS_ANNOTATION, SELECTED_NODE_ANNOTATION
from gpuledger.cluster.variants import HorizontalPodAutoscaler, ScaledObject
from gpuledger.cluster.volcano import QUEUE_ANNOTATIONS
from gpuledger.ledger.queued import held_back
from gpuledger.policy.moving import KEEP_ANNOTATIONS
from gpuledger.views.anonymize import Anonymizer
from gpuledger.views.free_text import without_free_text
from gpuledger.views.identifiers import Identifiers
from gpuledger.views.redaction import redacted
from gpuledger.workloads.absent import absent_pods
from gpuledger.workloads.engine_flags import only_engine_flags
from gpuledger.workloads.pod_groups import group_key

_CONTROLLERS = (scheduling, machines, variants, inference, trainjobs)
CONFIG_MAPS = tuple(name for each in _CONTROLLERS for name in each.CONFIG_MAPS)
DECISION_KINDS: tuple[type[Object], ...] = (*WORKLOAD_KINDS, *CONTROLLER_KINDS)
# What `fit`, `why` and `what-if` read beside workloads. Their names and rules are free-form text.
_OF_QUESTIONS: tuple[type[Object], ...] = (
    *ADMISSION_KINDS,
    *TEMPLATE_KINDS,
    DaemonSet,
    PodDisruptionBudget,
    HorizontalPodAutoscaler,
    ScaledObject,
)
_OF_WORKLOADS = (
    *(f"{kueue.PREFIX}podset-", *QUEUE_ANNOTATIONS, *KEEP_ANNOTATIONS, "kubeflow-resource-stopped"),
    *("serving.kserve.io/stop", "serving.kserve.io/deploymentMode", "multinode/executor-backend"),
    "serving.kserve.io/gke-accelerator",
)


def export(
    snapshot: Snapshot, catalog: Catalog, *, anonymize: bool = False, controllers: bool = False, taken_at: str = ""
) -> dict[str, Any]:
    has_gangs = any(_may_be_in_gang(snapshot, pod) for pod in snapshot.pods.values())
    with_gangs = controllers or (has_gangs and not anonymize)
    allowed = {
        EXTENDED_CLAIM_ANNOTATION,
        *ENTRY_ANNOTATIONS,
        SELECTED_NODE_ANNOTATION,
        DEFAULT_CLASS_ANNOTATION,
        *SHARING_ANNOTATIONS,
        *(() if anonymize else _OF_WORKLOADS),
        *(scheduling.ANNOTATIONS if with_gangs else scheduling.GROUP_ANNOTATIONS),
        *(key for each in _CONTROLLERS if controllers for key in each.ANNOTATIONS),
    }
    prefixes = tuple(key for key in allowed if key.endswith(("/", "-")))

    def is_allowed(key: str) -> bool:
        return key in allowed or key.startswith(prefixes)

    waiting = [] if controllers else _waiting(snapshot)
    kept = _objects(snapshot, controllers, with_gangs, None if anonymize else waiting)
    objects = [_cleaned(obj, is_allowed, with_flags=controllers) for obj in kept]
    gaps = list(snapshot.gaps)
    # What an AppWrapper holds may be anything, a Secret too. Its Kueue Workload, if it has one, stands for it.
    wrappers = [obj for obj in held_back(snapshot) if isinstance(obj, AppWrapper)]
    gaps += [Gap(f"what AppWrapper {obj.ref} holds is not saved", "AppWrapper") for obj in wrappers]
    if anonymize:
        left_out = {*(obj.kind for obj in waiting), *(kind.__name__ for kind in _OF_QUESTIONS if snapshot.table(kind))}
        gaps += [Gap("", kind) for kind in sorted(left_out)]
        # Queues and gangs hold names in free-form text, so they are left out, and answers on them are in doubt.
        gaps += [Gap("", kind.__name__) for kind in GANG_KINDS if snapshot.table(kind) and has_gangs]
        anonymizer = Anonymizer(objects, catalog)
        objects, gaps = [anonymizer.object(obj) for obj in objects], [anonymizer.gap(gap) for gap in gaps]
    items = [_plain(obj) for obj in objects]
    if not anonymize:
        items = Identifiers(items).replaced(items)
    items += [{"apiVersion": GAP_API_VERSION, "kind": "Gap", "spec": msgspec.to_builtins(gap)} for gap in gaps]
    when = {"metadata": {"creationTimestamp": taken_at}} if taken_at else {}
    return {"apiVersion": "v1", "kind": "List", "schemaVersion": SNAPSHOT_VERSION, **when, "items": items}


def _waiting(snapshot: Snapshot) -> list[Object]:
    """The workloads whose pod templates matter, because their pods do not exist; and all that Kueue counts."""
    in_kueue = (each for each in snapshot.table(kueue.KueueWorkload).values() if not each.finished)
    found = (*held_back(snapshot), *in_kueue, *(shape.source for shape in absent_pods(snapshot)))
    return [obj for _, obj in sorted({identity_of(obj): obj for obj in found}.items())]


def _may_be_in_gang(snapshot: Snapshot, pod: Pod) -> bool:
    return pod.names_another_scheduler or group_key(snapshot, pod) is not None


def _objects(snapshot: Snapshot, controllers: bool, with_gangs: bool, waiting: list[Object] | None) -> Iterator[Object]:
    """Of a workload that is not kept whole, only what says its size. With no `waiting`, the ledger's kinds alone."""
    whole = [kind for kind in KINDS.values() if kind not in (*WORKLOAD_KINDS, *CONTROLLER_KINDS, *_OF_QUESTIONS)]
    whole += DECISION_KINDS if controllers else scheduling.KINDS if with_gangs else ()
    whole += [kind for kind in _OF_QUESTIONS if waiting is not None and kind not in whole]
    kept = {identity_of(obj) for obj in waiting or ()}
    owners: dict[Workload, Object] = {}
    for obj in (*(obj for kind in whole for _, obj in sorted(snapshot.table(kind).items())), *(waiting or ())):
        if isinstance(obj, Pod) and obj.finished and not (obj.status.phase == "Succeeded" and group_key(snapshot, obj)):
            continue
        if isinstance(obj, ConfigMap) and obj.ref.name not in CONFIG_MAPS:
            continue
        yield obj
        owners |= {
            identity_of(each): each for _, each in owner_chain(snapshot, obj) if each and type(each) not in whole
        }
    for owner in (owner for key, owner in owners.items() if key not in kept):
        if type(owner) in (*GANG_KINDS, Deployment) and waiting is not None:
            yield _without_templates(owner)
        else:
            metadata = replace(owner.metadata, annotations=EMPTY) if waiting is None else owner.metadata
            yield Other(api_version=owner.api_version, metadata=metadata, real_kind=api_kind_of(owner))


def _without_templates(part: Any) -> Any:
    if isinstance(part, tuple):
        return tuple(map(_without_templates, part))
    if isinstance(part, dict):
        return {key: _without_templates(each) for key, each in part.items()}
    if isinstance(part, PodTemplate):
        return None
    if isinstance(part, msgspec.Struct):
        return replace(part, **{name: _without_templates(getattr(part, name)) for name in part.__struct_fields__})
    return part


def _cleaned(part: Any, is_allowed: Callable[[str], bool], *, with_flags: bool) -> Any:
    """Pod templates lie at any depth of a workload. `with_flags` keeps those that size a model server."""
    clean = partial(_cleaned, is_allowed=is_allowed, with_flags=with_flags)
    if isinstance(part, Metadata):
        return replace(part, annotations={k: v for k, v in part.annotations.items() if is_allowed(k)} or EMPTY)
    if isinstance(part, TemplateContainer):
        return only_engine_flags(part if with_flags else replace(part, command=(), args=(), env=()))
    if isinstance(part, tuple):
        return tuple(clean(each) for each in part)
    if isinstance(part, dict):
        return {key: clean(each) for key, each in part.items()}
    if isinstance(part, trainjobs.TrainJob | trainjobs.Runtime):
        return replace(part, metadata=clean(part.metadata), spec=redacted(part.spec, is_allowed))
    if isinstance(part, Pod):
        # Nearly every container has mounts, of which only rare options are read.
        part = replace(part, spec=clean(part.spec))
    if type(part) is Container:
        return replace(part, volume_mounts=tuple(each for each in part.volume_mounts if each.bind_mount_options))
    if isinstance(part, Object) and type(part) not in (*DECISION_KINDS, *TEMPLATE_KINDS):
        return replace(part, metadata=clean(part.metadata))
    if isinstance(part, msgspec.Struct):
        cleaned = {name: clean(getattr(part, name)) for name in part.__struct_fields__}
        cleaned |= without_free_text(part, is_allowed)
        return replace(part, **{name: new for name, new in cleaned.items() if new != getattr(part, name)})
    return part


def _plain(obj: Object) -> dict[str, Any]:
    data: dict[str, Any] = msgspec.to_builtins(obj, enc_hook=_text)
    data.pop("realKind", None)
    # Older shapes were evened out when they were read.
    head = {"apiVersion": obj.api_version if isinstance(obj, Other) else obj.VERSIONS[0], "kind": api_kind_of(obj)}
    return head | data | head


def _text(value: object) -> str:
    if not isinstance(value, Quantity):
        raise NotImplementedError(type(value))
    return value.text
