"""`snapshot`: the cluster as a List that `-f` reads and that is safe to hand on.

The allow-list of fields is the narrow types of `cluster` themselves: what no decision reads was never decoded. Only
annotations, which are a free-form map, need a list of their own.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from gpuledger.catalog.catalog import Catalog
from gpuledger.cluster.claims import ENTRY_ANNOTATIONS, EXTENDED_CLAIM_ANNOTATION
from gpuledger.cluster.decode import CONTROLLER_KINDS, KINDS, WORKLOAD_KINDS
from gpuledger.cluster.gaps import GAP_API_VERSION, SNAPSHOT_VERSION
from gpuledger.cluster.meta import EMPTY, Object, Other
from gpuledger.cluster.owners import owner_chain
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.storage import DEFAULT_CLASS_ANNOTATION, SELECTED_NODE_ANNOTATION
from gpuledger.views.anonymize import Anonymizer


def export(snapshot: Snapshot, catalog: Catalog, *, anonymize: bool = False) -> dict[str, Any]:
    allowed = {
        EXTENDED_CLAIM_ANNOTATION,
        *ENTRY_ANNOTATIONS,
        SELECTED_NODE_ANNOTATION,
        DEFAULT_CLASS_ANNOTATION,
        *catalog.annotations,
    }
    objects = [_with_annotations(obj, allowed) for obj in _objects(snapshot)]
    gaps = snapshot.gaps
    if anonymize:
        anonymizer = Anonymizer(objects, catalog)
        objects, gaps = [anonymizer.object(obj) for obj in objects], [anonymizer.gap(gap) for gap in gaps]
    items = [_plain(obj) for obj in objects]
    items += [{"apiVersion": GAP_API_VERSION, "kind": "Gap", "spec": msgspec.to_builtins(gap)} for gap in gaps]
    return {"apiVersion": "v1", "kind": "List", "schemaVersion": SNAPSHOT_VERSION, "items": items}


def _objects(snapshot: Snapshot) -> Iterator[Object]:
    """Of workloads and unknown kinds, only the names of those that own a pod or a claim."""
    named_only = (*WORKLOAD_KINDS, *CONTROLLER_KINDS)
    owners: dict[tuple[str, object], Object] = {}
    for kind in KINDS.values():
        if kind not in named_only:
            for _, obj in sorted(snapshot.table(kind).items()):
                if not (isinstance(obj, Pod) and obj.finished):
                    yield obj
                    for workload, owner in owner_chain(snapshot, obj):
                        if owner and (type(owner) in named_only or isinstance(owner, Other)):
                            owners[workload] = owner
    for owner in owners.values():
        metadata = replace(owner.metadata, labels=EMPTY, annotations=EMPTY)
        yield Other(api_version=owner.api_version, metadata=metadata, real_kind=owner.kind)


def _with_annotations(obj: Object, allowed: set[str]) -> Object:
    kept = {key: value for key, value in obj.metadata.annotations.items() if key in allowed}
    return replace(obj, metadata=replace(obj.metadata, annotations=kept or EMPTY))


def _plain(obj: Object) -> dict[str, Any]:
    data: dict[str, Any] = msgspec.to_builtins(obj, enc_hook=_text)
    data.pop("realKind", None)
    # Older shapes were evened out when they were read.
    head = {"apiVersion": obj.api_version if isinstance(obj, Other) else obj.VERSIONS[0], "kind": obj.kind}
    return head | data | head


def _text(value: object) -> str:
    if not isinstance(value, Quantity):
        raise NotImplementedError(type(value))
    return value.text
