"""Carry out a plan's bindings.

A binding cannot be undone, so everything that can fail comes first, for all of a gang's pods. Nothing needs to be
remembered between passes: a pod that is reserved or nominated but not bound is first in the next plan.
"""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from gpuledger.cluster.links import claims_of
from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.storage import SELECTED_NODE_ANNOTATION, PersistentVolume, PersistentVolumeClaim
from gpuledger.connect.client import StatusError
from gpuledger.errors import GpuledgerError
from gpuledger.ledger.dra import holders_of
from gpuledger.policy.queues import Hold, HoldCode
from gpuledger.scheduler.allocations import clashes, unmet_condition
from gpuledger.scheduler.fractions import FractionBinder
from gpuledger.scheduler.plan import SharingSettings, Unit, Wait
from gpuledger.scheduler.readiness import lists
from gpuledger.scheduler.reserving import Reserver
from gpuledger.scheduler.writes import ChangedError, PreparationError, Writes, is_definite
from gpuledger.simulation.recheck import Recheck
from gpuledger.simulation.requests import Binding

PREPARING = "Preparing"


class FailedUnit(NamedTuple):
    unit: Unit
    node: str
    error: GpuledgerError


class Outcome(NamedTuple):
    bound: list[Binding]
    # Pods whose devices or volumes are being made ready.
    preparing: list[Wait]
    failures: list[FailedUnit]


class Binder:
    def __init__(self, writes: Writes, timeout_seconds: float, sharing: SharingSettings | None) -> None:
        self._writes = writes
        self._snapshot = writes.snapshot
        self._timeout_seconds = timeout_seconds
        self._reserver = Reserver(writes)
        self._fractions = FractionBinder(writes, sharing) if sharing else None
        # The resourceVersion at which each fraction was seen to be in its groups.
        self._versions: dict[Ref, str] = {}
        # By the pod's UID.
        self._preparing_since: dict[str, float] = {}
        self._errors: dict[Ref, GpuledgerError] = {}

    def release(self, pods: Sequence[Pod]) -> None:
        """Take back all that was reserved for pods that are not bound."""
        self._reserver.release(pods)
        if self._fractions:
            self._fractions.release(pods)

    def clean_up(self) -> None:
        if self._fractions:
            self._fractions.clean_up()

    def bind(self, units: Sequence[Unit]) -> Outcome:
        self._errors, self._versions = {}, {}
        # Admission may refuse one pod of a gang, which must be known before any other is bound.
        gangs = [binding for unit in units if len(unit.bindings) > 1 for binding in unit.bindings]
        self._note(self._writes.each(lambda binding: self._post(binding, dry_run=True), gangs))
        self._errors |= self._reserver.reserve(self._sound(units))
        if self._fractions:
            groups = {ref: each for unit in units for ref, each in unit.groups.items()}
            self._errors |= self._fractions.reserve(self._sound(units), groups)
        self._claim_volumes(self._sound(units))
        if not self._reserver.sees_earlier_writes():
            return Outcome([], [], self._fail(units, set()))
        self._writes.overlay()
        waits = self._look_again(self._sound(units))
        bound: list[Binding] = []
        # A gang's elastic pods follow only once its minimum is bound.
        for is_minimum in (True, False):
            blocked = {unit.gang for unit in units if unit.is_minimum and _any_in(unit, waits)}
            ready = [each for each in units if not (_any_in(each, waits) or each.gang in blocked)]
            bindings = self._sound(ready, only=is_minimum, among=units)
            for binding, error in self._note(self._writes.each(self._post, bindings)):
                if error:
                    self._writes.doubt(binding.pod, error)
                else:
                    self._writes.expect(self._snapshot.pods[binding.pod.ref], node=binding.node)
                    bound.append(binding)
        self._writes.overlay()
        done = {binding.pod.ref for binding in bound}
        held = [binding for binding in self._sound(units) if binding.pod.ref not in done]
        now, since = self._writes.loop.clock(), self._preparing_since
        self._preparing_since = {binding.pod.metadata.uid: since.get(binding.pod.metadata.uid, now) for binding in held}
        preparing = [
            Wait(
                s.pod,
                Hold(HoldCode.PREPARING, f"On {s.node} it waits for {waits.get(s.pod.ref, 'the rest of its gang')}."),
                s.node,
            )
            for s in held
        ]
        return Outcome(bound, preparing, self._fail(units, done))

    def _sound(self, units: Sequence[Unit], *, only: bool | None = None, among: Sequence[Unit] = ()) -> list[Binding]:
        """The bindings of the units in which nothing has gone wrong, nor in the minimum of their gang."""
        broken = {unit.gang for unit in among or units if unit.is_minimum and _any_in(unit, self._errors)}
        sound = (unit for unit in units if not (unit.gang in broken or _any_in(unit, self._errors)))
        return [binding for unit in sound if only in (None, unit.is_minimum) for binding in unit.bindings]

    def _note(
        self, outcomes: list[tuple[Binding, GpuledgerError | None]]
    ) -> list[tuple[Binding, GpuledgerError | None]]:
        self._errors |= {binding.pod.ref: error for binding, error in outcomes if error}
        return outcomes

    def _fail(self, units: Sequence[Unit], bound: set[Ref]) -> list[FailedUnit]:
        """Roll back, except where a gang is partly bound or may be: the next plan finishes that."""
        sound = {binding.pod.ref for binding in self._sound(units)}
        failures, to_release = [], []
        for unit in (each for each in units if each.bindings[0].pod.ref not in sound):
            errors = [
                (binding.node, error) for binding in unit.bindings if (error := self._errors.get(binding.pod.ref))
            ]
            failures += [FailedUnit(unit, *each) for each in errors[:1]]
            if not _any_in(unit, bound) and all(is_definite(error) for _, error in errors):
                to_release += [binding.pod for binding in unit.bindings]
        self.release(to_release)
        return failures

    def _post(self, binding: Binding, *, dry_run: bool = False) -> None:
        metadata = binding.pod.metadata
        # A binding that arrives late must not land once the pod has been given another card.
        guard = {"resourceVersion": self._versions[binding.pod.ref]} if binding.pod.ref in self._versions else {}
        body = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": metadata.name, "namespace": metadata.namespace, "uid": metadata.uid, **guard},
            "target": {"kind": "Node", "name": binding.node},
        }
        try:
            self._writes.writer.post(binding.pod, "binding", body, dry_run=dry_run)
        except StatusError as error:
            if error.status in (404, 409):
                raise ChangedError(f"{binding.pod.ref} has gone, or has been bound by someone else") from error
            raise

    def _claim_volumes(self, bindings: Sequence[Binding]) -> None:
        """Tell the volume controller which volume a claim is to have, or a provisioner where to make one."""
        changes: dict[tuple[str, Ref], tuple[Object, dict[str, object], list[Binding]]] = {}
        claims = self._snapshot.table(PersistentVolumeClaim)
        for binding, planned in ((each, obj) for each in bindings for obj in each.storage):
            real = self._snapshot.stored(planned)
            change: dict[str, object] = {}
            notes = {}
            if isinstance(real, PersistentVolume) and isinstance(planned, PersistentVolume):
                if (named := planned.spec.claim_ref) and real.spec.claim_ref is None:
                    uid = claims[Ref(named.namespace, named.name)].metadata.uid
                    reference = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "uid": uid}
                    change["spec"] = {"claimRef": reference | {"namespace": named.namespace, "name": named.name}}
                    notes = {"pv.kubernetes.io/bound-by-controller": "yes"}
            elif isinstance(planned, PersistentVolumeClaim) and real and not planned.spec.volume_name:
                if SELECTED_NODE_ANNOTATION not in real.metadata.annotations:
                    notes = {SELECTED_NODE_ANNOTATION: binding.node}
                if notes and binding.pod.metadata.uid in self._preparing_since:
                    # This is how a provisioner says that it cannot make the volume there.
                    self._errors[binding.pod.ref] = PreparationError(
                        f"no volume could be made for {real.ref} on {binding.node}"
                    )
                    continue
            if real and notes:
                change["metadata"] = {"resourceVersion": real.metadata.resource_version, "annotations": notes}
                changes.setdefault((real.kind, real.ref), (real, change, []))[2].append(binding)
        writer = self._writes.writer
        for (_, _, users), outcome in self._writes.each(
            lambda each: writer.patch(each[0], each[1]).typed(type(each[0])), changes.values()
        ):
            if isinstance(outcome, GpuledgerError):
                self._errors |= {binding.pod.ref: outcome for binding in users}

    def _look_again(self, bindings: Sequence[Binding]) -> dict[Ref, str]:
        """On the freshest view there is. Returns what each pod that is not ready waits for."""
        recheck, waits = Recheck(self._writes.loop.books), {}
        unnamed, errors = self._fractions.tell(bindings) if self._fractions else ({}, {})
        self._errors |= errors
        for binding in (each for each in bindings if each.pod.ref not in errors):
            ref, pod = binding.pod.ref, self._snapshot.pods.get(binding.pod.ref)
            try:
                if not pod or pod.metadata.uid != binding.pod.metadata.uid or pod.metadata.deletion_timestamp:
                    raise ChangedError(f"{ref} has been deleted")
                if change := recheck.what_changed(pod, binding):
                    raise ChangedError(change)
                if pod.asks_for_fraction:
                    self._versions[ref] = pod.metadata.resource_version
                if causes := [*self._unready(pod), *filter(None, [unnamed.get(ref)])]:
                    now = self._writes.loop.clock()
                    if now > self._preparing_since.get(pod.metadata.uid, now) + self._timeout_seconds:
                        raise PreparationError(f"it waited too long for {causes[0]}")
                    waits[ref] = causes[0]
            except ChangedError as error:
                self._errors[ref] = error
        return waits

    def _unready(self, pod: Pod) -> Iterator[str]:
        snapshot = self._snapshot
        for link in claims_of(snapshot, pod):
            claim = link.claim
            if claim is None or not lists(claim, pod):
                raise ChangedError(f"its claim {link.name} is no longer reserved for it")
            # To join a claim that is in use gives out nothing new.
            if holders_of(snapshot, claim) == [claim] and (clash := next(clashes(snapshot, claim), "")):
                raise ClashError(clash)
            condition, has_failed = unmet_condition(claim)
            if has_failed:
                raise PreparationError(condition)
            yield from filter(None, [condition])
        for volume in pod.spec.volumes:
            source = volume.persistent_volume_claim
            ref = Ref(pod.metadata.namespace, source.claim_name if source else f"{pod.metadata.name}-{volume.name}")
            found = snapshot.table(PersistentVolumeClaim).get(ref)
            if (source or volume.ephemeral) and not (found and found.status.phase == "Bound"):
                yield f"the volume claim {ref} to be bound"


class ClashError(ChangedError):
    """Someone else gave out the same device."""


def needs_pause(error: GpuledgerError) -> bool:
    """Whether trying again at once would most likely fail in the same way."""
    if isinstance(error, StatusError):
        return error.status not in (404, 409)
    return isinstance(error, PreparationError | ClashError)


def _any_in(unit: Unit, refs: Container[Ref]) -> bool:
    return any(binding.pod.ref in refs for binding in unit.bindings)
