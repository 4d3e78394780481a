"""`snapshot`: the cluster as a List that `-f` reads and that is safe to hand on.

The allow-list of fields is the narrow types of `cluster` themselves: what no decision reads was never decoded. Only
annotations, ConfigMaps, the commands of pod templates and TrainJobs, which are free-form, need lists of their own.
"""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from gpuledger.catalog.catalog import SHARING_ANNOTATIONS, Catalog
from gpuledger.cluster import inference, machines, scheduling, trainjobs, variants
from gpuledger.cluster.claims import ENTRY_ANNOTATIONS, EXTENDED_CLAIM_ANNOTATION
from gpuledger.cluster.decode import CONTROLLER_KINDS, GANG_KINDS, KINDS, WORKLOAD_KINDS
from gpuledger.cluster.gaps import GAP_API_VERSION, SNAPSHOT_VERSION, Gap
from gpuledger.cluster.meta import EMPTY, Metadata, Object, Other, api_kind_of
from gpuledger.cluster.owners import Workload, owner_chain
from gpuledger.cluster.pods import Container, Pod, PodTemplate, TemplateContainer
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.storage import DEFAULT_CLASS_ANNOTATION, SELECTED_NODE_ANNOTATION
from gpuledger.views.anonymize import Anonymizer
from gpuledger.views.identifiers import Identifiers
from gpuledger.views.redaction import redacted
from gpuledger.workloads.engine_flags import only_engine_flags
from gpuledger.workloads.pod_groups import group_key

_CONTROLLERS = (scheduling, machines, variants, inference, trainjobs)
CONFIG_MAPS = tuple(name for each in _CONTROLLERS for name in each.CONFIG_MAPS)
DECISION_KINDS: tuple[type[Object], ...] = (*WORKLOAD_KINDS, *CONTROLLER_KINDS)
_GANG_NAMES = {kind.__name__ for kind in GANG_KINDS}


def export(
    snapshot: Snapshot, catalog: Catalog, *, anonymize: bool = False, controllers: bool = False
) -> dict[str, Any]:
    has_gangs = any(_may_be_in_gang(snapshot, pod) for pod in snapshot.pods.values())
    with_gangs = controllers or (has_gangs and not anonymize)
    allowed = {
        EXTENDED_CLAIM_ANNOTATION,
        *ENTRY_ANNOTATIONS,
        SELECTED_NODE_ANNOTATION,
        DEFAULT_CLASS_ANNOTATION,
        *SHARING_ANNOTATIONS,
        *(scheduling.ANNOTATIONS if with_gangs else scheduling.GROUP_ANNOTATIONS),
        *(key for each in _CONTROLLERS if controllers for key in each.ANNOTATIONS),
    }
    prefixes = tuple(key for key in allowed if key.endswith(("/", "-")))

    def is_allowed(key: str) -> bool:
        return key in allowed or key.startswith(prefixes)

    objects = [_cleaned(obj, is_allowed) for obj in _objects(snapshot, controllers, with_gangs)]
    gaps = [gap for gap in snapshot.gaps if controllers or gap.kind not in _GANG_NAMES or has_gangs]
    if anonymize:
        # Queues and gangs hold names in free-form text, so they are left out, and answers on them are in doubt.
        gaps += [Gap("", kind.__name__) for kind in GANG_KINDS if snapshot.table(kind) and has_gangs]
        anonymizer = Anonymizer(objects, catalog)
        objects, gaps = [anonymizer.object(obj) for obj in objects], [anonymizer.gap(gap) for gap in gaps]
    items = [_plain(obj) for obj in objects]
    if not anonymize:
        items = Identifiers(items).replaced(items)
    items += [{"apiVersion": GAP_API_VERSION, "kind": "Gap", "spec": msgspec.to_builtins(gap)} for gap in gaps]
    return {"apiVersion": "v1", "kind": "List", "schemaVersion": SNAPSHOT_VERSION, "items": items}


def _may_be_in_gang(snapshot: Snapshot, pod: Pod) -> bool:
    return pod.names_another_scheduler or group_key(snapshot, pod) is not None


def _objects(snapshot: Snapshot, controllers: bool, with_gangs: bool) -> Iterator[Object]:
    """Of the kinds that are not kept whole, only the metadata of those that own something, and a gang's size."""
    whole = [kind for kind in KINDS.values() if kind not in (*WORKLOAD_KINDS, *CONTROLLER_KINDS)]
    whole += DECISION_KINDS if controllers else scheduling.KINDS if with_gangs else ()
    owners: dict[Workload, Object] = {}
    of_gangs: set[Workload] = set()
    for kind in whole:
        for _, obj in sorted(snapshot.table(kind).items()):
            if (
                isinstance(obj, Pod)
                and obj.finished
                and not (obj.status.phase == "Succeeded" and group_key(snapshot, obj))
            ):
                continue
            if kind is ConfigMap and obj.ref.name not in CONFIG_MAPS:
                continue
            yield obj
            chain = {key: each for key, each in owner_chain(snapshot, obj) if each and type(each) not in whole}
            owners |= chain
            of_gangs.update(chain if with_gangs and isinstance(obj, Pod) and _may_be_in_gang(snapshot, obj) else ())
    for key, owner in owners.items():
        if key in of_gangs and type(owner) in GANG_KINDS:
            yield _without_templates(owner)
        else:
            metadata = (
                owner.metadata
                if controllers or key in of_gangs
                else replace(owner.metadata, labels=EMPTY, annotations=EMPTY)
            )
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


def _cleaned(part: Any, is_allowed: Callable[[str], bool]) -> Any:
    """Pod templates lie at any depth of a workload."""
    if isinstance(part, Metadata):
        return replace(part, annotations={k: v for k, v in part.annotations.items() if is_allowed(k)} or EMPTY)
    if isinstance(part, TemplateContainer):
        return only_engine_flags(part)
    if isinstance(part, tuple):
        return tuple(_cleaned(each, is_allowed) for each in part)
    if isinstance(part, dict):
        return {key: _cleaned(each, is_allowed) for key, each in part.items()}
    if isinstance(part, trainjobs.TrainJob | trainjobs.Runtime):
        return replace(part, metadata=_cleaned(part.metadata, is_allowed), spec=redacted(part.spec, is_allowed))
    if isinstance(part, Pod):
        # Nearly every container has mounts, of which only rare options are read.
        part = replace(part, spec=_cleaned(part.spec, is_allowed))
    if type(part) is Container:
        return replace(part, volume_mounts=tuple(each for each in part.volume_mounts if each.bind_mount_options))
    if isinstance(part, Object) and type(part) not in DECISION_KINDS:
        return replace(part, metadata=_cleaned(part.metadata, is_allowed))
    if isinstance(part, msgspec.Struct):
        cleaned = {name: _cleaned(getattr(part, name), is_allowed) for name in part.__struct_fields__}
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
