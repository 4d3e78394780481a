"""Which workloads serve which model, at what cost, within which bounds, and who sets their replicas."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple, TypeAlias

from msgspec.structs import replace

from gpuledger.catalog.catalog import Catalog
from gpuledger.cluster import variants as names
from gpuledger.cluster.controllers import Deployment, LeaderWorkerSet, StatefulSet
from gpuledger.cluster.meta import Metadata, Object, Ref
from gpuledger.cluster.nodes import Namespace, Node
from gpuledger.cluster.pods import Pod, PodTemplate
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.variants import HorizontalPodAutoscaler, ScaledObject, VariantAutoscaling
from gpuledger.errors import InputError
from gpuledger.ledger.books import Books
from gpuledger.ledger.sizing import Sizing, size_of
from gpuledger.workloads.engine_flags import EngineFlags, engine_flags
from gpuledger.workloads.shapes import WorkloadShape, shape_of

Target: TypeAlias = Deployment | StatefulSet | LeaderWorkerSet
Scaler: TypeAlias = HorizontalPodAutoscaler | ScaledObject
Actor: TypeAlias = Literal["gpuledger", "hpa", "keda", "unknown"]

TARGET_KINDS: tuple[type[Target], ...] = (Deployment, StatefulSet, LeaderWorkerSet)
DESIRED_METRIC = "wva_desired_replicas"
UNRESOLVED = "unresolved"
# For a variant that states no maximum.
MAX_REPLICAS = 1000
_ROLE_LABEL = "llm-d.ai/role"
_ACCELERATOR_LABEL = "inference.optimization/acceleratorName"
_INSTANCE_LABEL = "wva.llmd.ai/controller-instance"
_COST = re.compile(r"\+?(\d{1,15}(\.\d{0,20})?|\.\d{1,20})([eE][+-]?\d{1,2})?", re.A)


class Scope(NamedTuple):
    """Which variants are ours."""

    namespace: str = ""
    instance: str = ""


@dataclass(frozen=True, eq=False)
class Variant:
    source: Object
    ref: Ref
    target: Target
    # The namespace, and the model's ID.
    model: Ref
    role: str
    cost: Fraction
    least: int
    most: int
    actor: Actor
    # KEDA has been told to leave it, or it is being deleted.
    is_paused: bool
    accelerator: str
    flags: EngineFlags
    shape: WorkloadShape
    sizing: Sizing

    @property
    def current(self) -> int:
        return self.target.spec.replicas

    @property
    def gpus(self) -> Exact | None:
        return self.sizing.per_replica

    @property
    def router_names(self) -> set[Ref]:
        """A router's series may have no namespace, and clients may use any name that the server answers to."""
        served = self.model.name, *self.flags.served_names
        return {Ref(namespace, name) for name in served for namespace in ("", self.model.namespace)}

    @property
    def hardware(self) -> str:
        """The same for variants that are known to run on the same cards."""
        return str(self.ref) if self.accelerator == UNRESOLVED else f"{self.gpus} x {self.accelerator}"


def find_variants(books: Books, scope: Scope, warnings: list[str]) -> list[Variant]:
    """In the order of their names."""
    snapshot = books.snapshot
    scalers: dict[tuple[str, Ref], list[Scaler]] = defaultdict(list)
    for scaler in _scalers(snapshot):
        scalers[_target_key(scaler)].append(scaler)
    found: dict[Ref, Variant] = {}
    claimed: dict[tuple[str, Ref], Object] = {}
    for source in _sources(snapshot):
        key = _target_key(source)
        # Charts often put the same annotations on a workload as on its HPA.
        if key in claimed and isinstance(source, TARGET_KINDS):
            continue
        earlier = claimed.setdefault(key, source)
        if not _is_ours(snapshot, source, scope):
            continue
        try:
            if earlier is not source or source.ref in found:
                other = earlier if earlier is not source else found[source.ref].source
                raise ValueError(f"{other.kind} {other.ref} has the same {'target' if other is earlier else 'name'}")
            found[source.ref] = _variant(books, source, scalers.get(key, []), warnings)
        except (ValueError, InputError) as error:
            warnings.append(f"{source.kind} {source.ref} is left alone: {error}")
    return [found[ref] for ref in sorted(found)]


def _scalers(snapshot: Snapshot) -> Iterator[Scaler]:
    yield from (each for _, each in sorted(snapshot.table(ScaledObject).items()))
    for ref, hpa in sorted(snapshot.table(HorizontalPodAutoscaler).items()):
        owner = hpa.metadata.owner
        if not (
            owner and owner.kind == "ScaledObject" and Ref(ref.namespace, owner.name) in snapshot.table(ScaledObject)
        ):
            yield hpa


def _sources(snapshot: Snapshot) -> Iterator[Object]:
    yield from (each for _, each in sorted(snapshot.table(VariantAutoscaling).items()))
    targets = (each for kind in TARGET_KINDS for each in snapshot.table(kind).values())
    for obj in (*_scalers(snapshot), *targets):
        # KEDA and LeaderWorkerSets hand their annotations down to what they make.
        owner = obj.metadata.owner
        is_copy = owner and owner.kind in ("ScaledObject", "LeaderWorkerSet", "Pod")
        if _is_true(obj, names.MANAGED) and not is_copy:
            yield obj


def _target_key(source: Object) -> tuple[str, Ref]:
    if isinstance(source, VariantAutoscaling | HorizontalPodAutoscaler | ScaledObject):
        target = source.spec.scale_target_ref
        return target.kind or "Deployment", Ref(source.metadata.namespace, target.name)
    return source.kind, source.ref


def _is_true(obj: Object, annotation: str) -> bool:
    return obj.metadata.annotations.get(annotation, "").strip().lower() == "true"


def _is_ours(snapshot: Snapshot, source: Object, scope: Scope) -> bool:
    metadata = source.metadata
    namespace = snapshot.table(Namespace).get(metadata.namespace)
    return (
        scope.namespace in ("", metadata.namespace)
        and scope.instance == metadata.labels.get(_INSTANCE_LABEL, "")
        and not (namespace and not scope.namespace and _is_true(namespace, names.EXCLUDE))
    )


def _variant(books: Books, source: Object, scalers: list[Scaler], warnings: list[str]) -> Variant:
    snapshot, notes, target = books.snapshot, source.metadata.annotations, _target(books.snapshot, source)
    model, cost = notes.get(names.MODEL_ID, ""), notes.get(names.COST, "")
    bounds = [(each.spec.min_replicas, each.spec.max_replicas) for each in scalers]
    if isinstance(source, VariantAutoscaling):
        model, cost = source.spec.model_id, source.spec.variant_cost
        bounds.append((source.spec.min_replicas, source.spec.max_replicas))
    elif source is target and names.MAX_REPLICAS not in notes:
        raise ValueError(f"it needs the annotation {names.MAX_REPLICAS}")
    bounds.append((_count(source, names.MIN_REPLICAS) or 0, _count(source, names.MAX_REPLICAS)))
    least = max(least for least, _ in bounds)
    most = min((most for _, most in bounds if most is not None), default=max(MAX_REPLICAS, least, target.spec.replicas))
    if not model.strip():
        raise ValueError(
            "it names no model" if isinstance(source, VariantAutoscaling) else f"it lacks {names.MODEL_ID}"
        )
    if not _COST.fullmatch(cost := cost.strip() or "10"):
        raise ValueError(f"its cost {cost[:40]!r} is not a number such as 2.5")
    if least > most:
        raise ValueError(f"its minimum of {least} is above its maximum of {most}")
    shape = shape_of(target)
    assert shape is not None
    warnings += filter(None, map(_advice, scalers))
    pod, template = shape.roles[0].pod, _first_template(target)
    role = pod.metadata.labels.get(_ROLE_LABEL, "")
    is_paused = any(
        _is_true(each, names.KEDA_PAUSED) or names.KEDA_PAUSED_AT in each.metadata.annotations for each in scalers
    )
    return Variant(
        source=source,
        ref=source.ref,
        target=target,
        model=Ref(source.metadata.namespace, model.strip()),
        role=role if role in ("prefill", "decode") else "both",
        cost=Fraction(cost),
        least=least,
        most=most,
        actor=_actor(snapshot, target, scalers),
        is_paused=is_paused or any(each.metadata.deletion_timestamp for each in (source, target)),
        accelerator=_accelerator(books.catalog, shape.roles[-1].pod)
        or source.metadata.labels.get(_ACCELERATOR_LABEL)
        or UNRESOLVED,
        flags=engine_flags(template.spec.containers if template else ()),
        shape=shape,
        sizing=_sizing(books, source.ref, shape, warnings),
    )


def _target(snapshot: Snapshot, source: Object) -> Target:
    kind_name, ref = _target_key(source)
    kind = next((each for each in TARGET_KINDS if each.__name__ == kind_name), None)
    version = getattr(getattr(getattr(source, "spec", None), "scale_target_ref", None), "api_version", "")
    if kind is None or (version and version.partition("/")[0] != kind.VERSIONS[0].partition("/")[0]):
        named = f"{version} {kind_name}".strip()
        raise ValueError(f"its target is of the kind {named}, not a Deployment, StatefulSet or LeaderWorkerSet")
    target: Target | None = snapshot.table(kind).get(ref)
    if target is None:
        raise ValueError(f"its target, {kind_name} {ref}, was not found")
    return target


def _count(source: Object, annotation: str) -> int | None:
    text = source.metadata.annotations.get(annotation)
    if text is not None and not re.fullmatch(r"\s*\d{1,6}\s*", text, re.A):
        raise ValueError(f"{annotation}: {text[:40]!r} is not a whole number")
    return None if text is None else int(text)


def _first_template(target: Target) -> PodTemplate | None:
    if isinstance(target, LeaderWorkerSet):
        return target.spec.leader_worker_template.leader_template or target.spec.leader_worker_template.worker_template
    return target.spec.template


def _actor(snapshot: Snapshot, target: Target, scalers: list[Scaler]) -> Actor:
    if scalers:
        return "keda" if isinstance(scalers[0], ScaledObject) else "hpa"
    kinds = ("HorizontalPodAutoscaler", "ScaledObject")
    return "unknown" if any(snapshot.lacks(kind, namespace=target.ref.namespace) for kind in kinds) else "gpuledger"


def _advice(scaler: Scaler) -> str:
    if isinstance(scaler, ScaledObject):
        triggers = [each for each in scaler.spec.triggers if each.type == "prometheus"]
        if any(each.metadata.ignore_null_values.lower() != "false" for each in triggers):
            return f"ScaledObject {scaler.ref} reads a missing metric as 0 replicas; set ignoreNullValues to 'false'"
    elif not any(each.external.metric.name == DESIRED_METRIC for each in scaler.spec.metrics):
        return f"HorizontalPodAutoscaler {scaler.ref} does not read {DESIRED_METRIC}, so it may not follow the plan"
    return ""


def _accelerator(catalog: Catalog, pod: Pod) -> str:
    """The model that the pod selects by its nodes' labels, or ""."""
    required = pod.spec.affinity.node_affinity.required
    rules = [each for term in (required.node_selector_terms if required else ()) for each in term.match_expressions]
    labels = {each.key: each.values[0] for each in reversed(rules) if each.operator == "In" and each.values}
    node = Node(metadata=Metadata(labels=labels | dict(pod.spec.node_selector)))
    return short_model_name(next(filter(None, (vendor.labelled_model(node) for vendor in catalog.vendors)), ""))


def short_model_name(model: str) -> str:
    """H100 for NVIDIA H100 80GB HBM3."""
    return next(iter(re.findall(r"[A-Za-z]*\d\w*", model)), model)


def _sizing(books: Books, ref: Ref, shape: WorkloadShape, warnings: list[str]) -> Sizing:
    sizing = size_of(books.demand, shape)
    if sizing.per_replica is not None:
        return sizing
    bare = (
        role._replace(pod=replace(role.pod, spec=replace(role.pod.spec, resource_claims=()))) for role in shape.roles
    )
    plain = size_of(books.demand, shape._replace(roles=tuple(bare)))
    outcome = "only its plain requests are counted" if plain.per_replica else "its GPUs are not known"
    warnings.append(f"{ref}: {sizing.doubts[0]}, so {outcome}")
    return plain._replace(shared=None) if plain.per_replica else sizing
