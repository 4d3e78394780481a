"""A file of workloads that a user asks about, with the templates, claims and classes that come with them."""

from collections.abc import Sequence
from itertools import count

from msgspec.structs import replace

from gpuledger.cluster.app_wrappers import AppWrapper
from gpuledger.cluster.claims import ResourceClaim, ResourceClaimTemplate
from gpuledger.cluster.decode import Document, convert, type_of
from gpuledger.cluster.draft import Draft
from gpuledger.cluster.gaps import Gap
from gpuledger.cluster.meta import Object, Other, api_kind_of
from gpuledger.cluster.owners import Workload, identity_of, owner_identities
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.storage import PersistentVolumeClaim
from gpuledger.cluster.trainjobs import RUNTIME_KINDS, TrainJob
from gpuledger.errors import InputError
from gpuledger.workloads.kinds import KINDS, kind_of
from gpuledger.workloads.shapes import WorkloadShape, shape_of
from gpuledger.workloads.train_specs import InvalidError
from gpuledger.workloads.trainjob import Merged, runtime_of
from gpuledger.workloads.unknown_kinds import device_request_in, has_pod_template

KNOWN_KINDS = sorted({each.api_kind() for kind in KINDS for each in kind.types} | {"TrainJob"})
_NAMED_BY_PODS = (ResourceClaim, ResourceClaimTemplate, PersistentVolumeClaim)


class Manifest:
    def __init__(
        self,
        source: str,
        documents: Sequence[Document],
        gaps: Sequence[Gap],
        *,
        namespace: str | None = None,
        default_namespace: str = "default",
    ) -> None:
        """As with kubectl, `namespace` must agree with any that an object names, and the default need not."""
        self.source = source
        self.gaps = list(gaps)
        self.warnings: list[str] = []
        # Those that the API server will name, and so replace nothing; and those that leave their scale as it is.
        self.generated: set[Workload] = set()
        self.without_replicas: set[Workload] = set()
        self._objects: dict[Workload, Object] = {}
        # For each object of an unknown kind that asks for devices, words for its request.
        self._unknown: dict[Workload, str] = {}
        for document in sorted(documents, key=_is_generated):
            self._add(document, namespace, namespace or default_namespace)
        known = {key: obj for key, obj in self._objects.items() if kind_of(obj) or isinstance(obj, TrainJob)}
        # In a dump, a Deployment's ReplicaSets and pods are the Deployment over again.
        inner = Snapshot(self._objects.values())
        self.workloads = [
            obj
            for key, obj in self._objects.items()
            if (key in known or key in self._unknown) and known.keys().isdisjoint(owner_identities(inner, obj))
        ]
        if not self.workloads:
            problems = [gap.message for gap in self.gaps] + [each for each in self.warnings if "left out" in each]
            raise InputError(problems[0] if problems else f"{source}: it has no workload: no {', '.join(KNOWN_KINDS)}")

    def _add(self, document: Document, stated: str | None, namespace: str) -> None:
        data, kind, api_version, place = document
        if isinstance(metadata := data.get("metadata"), dict):
            known, own = type_of(kind, api_version), metadata.get("namespace")
            if stated and own and str(own) != stated and known and known.NAMESPACED:
                raise InputError(f"{place}: this {kind} is in the namespace {own}, and -n says {stated}")
            metadata = {**metadata, "namespace": own or namespace}
            if _is_generated(document):
                prefix, taken = metadata["generateName"], {key.ref.name for key in self._objects}
                names = (f"{prefix}{at if at > 1 else ''}" for at in count(1))
                metadata["name"] = next(name for name in names if name not in taken)
            data = {**data, "metadata": metadata}
        obj = convert(data, kind=kind, api_version=api_version, place=place)
        if not isinstance(obj, Object):
            self.gaps += [obj] if obj else []
            return
        key, about = identity_of(obj), f"{self.source}: {api_kind_of(obj)} {obj.ref}"
        if isinstance(obj, Other):
            key = key._replace(kind=f"{kind}.{api_version}")
            if request := device_request_in(data):
                self._unknown[key] = request
            elif has_pod_template(data.get("spec")):
                self.warnings.append(
                    f"{about} ({api_version}) names no GPU and is of an unknown kind, so it was left out"
                )
        self._objects[key] = obj
        for each in obj.spec.components if isinstance(obj, AppWrapper) else ():
            inner = Document(
                dict(each.template), str(each.template.get("kind")), str(each.template.get("apiVersion")), place
            )
            if type_of(inner.kind, inner.api_version) in _NAMED_BY_PODS:
                self._add(inner, None, obj.metadata.namespace)
        self.warnings += [f"{about} has the field {path}, which gpuledger does not know" for path in obj.unread_fields]
        self.generated.update([key] if _is_generated(document) else [])
        if isinstance(spec := data.get("spec"), dict) and spec.get("replicas") is None:
            self.without_replicas.add(key)

    @property
    def needs(self) -> tuple[type[Object], ...]:
        """The kinds that its workloads' pods are made from, which must be read from a live cluster."""
        needs = [each for obj in self.workloads if (kind := kind_of(obj)) for each in kind.needs]
        needs += RUNTIME_KINDS if any(isinstance(each, TrainJob) for each in self.workloads) else ()
        return tuple(dict.fromkeys(needs))

    @property
    def companions(self) -> list[Object]:
        """What comes with the workloads."""
        objects = self._objects.values()
        return [obj for obj in objects if not (kind_of(obj) or isinstance(obj, Other | TrainJob))]

    def shapes(self, snapshot: Snapshot) -> list[WorkloadShape]:
        """Call it after `apply_to`, since a runtime or a template may come with its workload or from the cluster."""
        try:
            return [self._shape(snapshot, each) for each in self.workloads]
        except InputError as error:
            raise InputError(f"{self.source}: {error}") from error

    def _shape(self, snapshot: Snapshot, obj: Object) -> WorkloadShape:
        if isinstance(obj, TrainJob):
            return self._of_job(snapshot, obj)
        if shape := shape_of(obj, snapshot):
            return shape
        request = self._unknown[Workload(f"{obj.kind}.{obj.api_version}", obj.ref)]
        doubt = f"it asks for {request}, and gpuledger does not know the kind {obj.kind} of {obj.api_version}"
        return WorkloadShape(obj.kind, obj.ref, 0, (), obj, doubt=doubt)

    def _of_job(self, snapshot: Snapshot, job: TrainJob) -> WorkloadShape:
        try:
            return Merged(job, runtime_of(snapshot, job), snapshot.templates).shape()
        except InvalidError as error:
            unread = [gap.message for gap in (*self.gaps, *snapshot.gaps) if (gap.kind or "").endswith("Runtime")]
            hint = f" ({unread[0]})" if unread else "; it may be given in the same file"
            cause = f"{error}{hint}" if error.problems[0].field == "spec.runtimeRef.name" else error
            raise InputError(f"TrainJob {job.ref}: {cause}") from error

    def apply_to(self, draft: Draft) -> list[Object]:
        """Add what comes with the workloads, and return those that are new. An object keeps the status that it has."""
        new = []
        for obj in self.companions:
            stored = draft.snapshot.stored(obj)
            if stored is None:
                new.append(obj)
            elif isinstance(obj, ResourceClaim | PersistentVolumeClaim):
                continue
            elif (status := getattr(stored, "status", None)) is not None:
                obj = replace(obj, status=status)
            draft.put(obj)
        return new


def _is_generated(document: Document) -> bool:
    metadata = document.data.get("metadata")
    return isinstance(metadata, dict) and bool(metadata.get("generateName")) and not metadata.get("name")
