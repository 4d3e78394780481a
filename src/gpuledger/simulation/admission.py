"""From a workload to the pods that reach the scheduler: through its queue, the API server's rules and the quotas."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.cluster.claims import ResourceClaim
from gpuledger.cluster.controllers import JobSet, StatefulSet
from gpuledger.cluster.kueue import PREFIX, ClusterQueue, KueueWorkload
from gpuledger.cluster.links import claims_of
from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.owners import Workload, identity_of, owner_identities, pods_of
from gpuledger.cluster.pods import Pod, PodSpec
from gpuledger.cluster.storage import ClaimSource, PersistentVolumeClaim, Volume
from gpuledger.ledger.wording import listing, plural
from gpuledger.placement.reasons import Reason
from gpuledger.policy.kueue import GROUP, REQUIRED, SLICES, Kueue, PodSetRequest
from gpuledger.policy.kueue_quotas import QuotaUse, reserved_by
from gpuledger.policy.pod_admission import PodAdmission
from gpuledger.policy.resource_quotas import Charge, ResourceQuotas
from gpuledger.policy.volcano import VolcanoQueues
from gpuledger.simulation.requests import GangRequest, Placed
from gpuledger.simulation.simulation import Simulation
from gpuledger.workloads.gangs import NewPod
from gpuledger.workloads.shapes import WorkloadShape


class Admitted(NamedTuple):
    pods: list[NewPod]
    # Those of them that Kueue keeps inside one domain each.
    topologies: list[GangRequest]
    # The flavors in which Kueue looks for nodes itself, and so moves on from if it finds none.
    checked_flavors: set[str]
    # Clauses on what may stop the pods all the same.
    doubts: list[str]
    # The pods of the Workloads that Kueue has preempted for them.
    victims: list[Pod]
    is_in_kueue: bool


class Admission:
    """All that it charges is undone with the simulation."""

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        self._snapshot = snapshot = simulation.snapshot
        self.kueue = Kueue(snapshot)
        self.volcano = VolcanoQueues(snapshot)
        self._of_pods = PodAdmission(snapshot)
        self._quotas = ResourceQuotas(snapshot)
        self._withdrawn: set[Ref] = set()

    def prepare(self, shape: WorkloadShape) -> WorkloadShape | Reason:
        """With its pods as the API server would store them."""
        roles = []
        for role in shape.roles:
            if isinstance(pod := self._of_pods.admit(role.pod), Reason):
                return pod
            roles.append(role._replace(pod=pod))
        return shape._replace(roles=tuple(roles))

    def admit(
        self, shape: WorkloadShape, *, avoid_flavors: Collection[str] = (), preempts: bool = False
    ) -> Admitted | Reason:
        """For a prepared shape. After a refusal the caller must undo what was charged."""
        pods = [self._with_its_volumes(each) for each in shape.new_pods(shape.replicas)]
        local = self.local_queue_of(shape) if pods else None
        admitted = Admitted(
            pods, [], set(), [*self._unread(shape), *self._steps_in_doubt(shape)], [], is_in_kueue=local is not None
        )
        if denial := self.volcano.rejection(shape.source):
            return denial
        if local:
            if denial := self.kueue.obstacle(shape.source, [role.pod for role in shape.roles]):
                return denial
            queue = self.kueue.cluster_queue_of(local)
            denial = (
                queue if isinstance(queue, Reason) else self._enqueue(shape, queue, admitted, avoid_flavors, preempts)
            )
            if denial:
                return denial
        asked = self.volcano.asked_by((role.pod, role.pods * shape.replicas) for role in shape.roles)
        if denial := self.volcano.refusal(asked):
            return denial
        self.volcano.charge(asked)
        self.simulation.on_undo(partial(self.volcano.charge, asked, -1))
        return self.create([each.pod for each in pods]) or admitted

    def local_queue_of(self, shape: WorkloadShape) -> Ref | None:
        return self.kueue.local_queue_of(shape.source, [role.pod for role in shape.roles])

    def create(self, pods: Sequence[Pod], *, which: str = "") -> Reason | None:
        """Charge the ResourceQuotas for new pods, unless they have too little left."""
        covered = [pod for pod in pods if self._quotas.covers(pod.metadata.namespace)]
        alike, counts = {id(pod.spec): pod for pod in covered}, Counter(id(pod.spec) for pod in covered)
        charges = [(charge, counts[key]) for key, pod in alike.items() for charge in self._quotas.of_new_pod(pod)]
        return self._charge(charges, f"its {which}pod" if len(pods) == 1 else f"its {len(pods)} {which}pods")

    def refusal_of_waiting(self, pods: Sequence[Pod]) -> Reason | None:
        """For pods that exist: Volcano's queue, and the quota for the claims that are still to be made for them."""
        snapshot, charges = self._snapshot, []
        for pod in (pod for pod in pods if pod.spec.resource_claims and self._quotas.covers(pod.metadata.namespace)):
            unmade = (link.template for link in claims_of(snapshot, pod) if link.template and not link.claim)
            charges += [(charge, 1) for charge in self._quotas.of_templates(pod.metadata.namespace, unmade)]
        asked = self.volcano.asked_by((pod, 1) for pod in pods)
        return self.volcano.refusal(asked) or self._quotas.refusal(charges, "its claims")

    def store(self, objects: Iterable[Object]) -> Reason | None:
        """The same for new objects that are no pods."""
        return self._charge([(self._quotas.of(each), 1) for each in objects if each.NAMESPACED], "the file's objects")

    def room_in_quotas(self, shape: WorkloadShape) -> float:
        """How many replicas the ResourceQuotas would let in. Volumes that exist are not charged again."""
        pods = [(role.pod, role.pods) for role in shape.roles if self._quotas.covers(shape.ref.namespace)]
        return self._quotas.room_for((charge, count) for pod, count in pods for charge in self._quotas.of_new_pod(pod))

    def delete(self, pods: Sequence[Pod]) -> None:
        """Take pods away, with the claims that they own, and give back what they were charged."""
        simulation, snapshot = self.simulation, self._snapshot
        covered = [pod for pod in pods if self._quotas.covers(pod.metadata.namespace)]
        claims: list[ResourceClaim] = [claim for pod in covered for claim in snapshot.claims_by_owner[pod.ref]]
        self._apply([(self._quotas.of(each), -1) for each in (*covered, *claims)])
        asked = self.volcano.asked_by((pod, 1) for pod in pods if pod.spec.node_name)
        self.volcano.charge(asked, -1)
        simulation.on_undo(partial(self.volcano.charge, asked))
        for pod in pods:
            simulation.evict(pod) if pod.spec.node_name else simulation.cluster.remove(pod)

    def remove(self, workload: Workload) -> None:
        """Delete a workload's pods, and withdraw it from Kueue."""
        snapshot = self._snapshot
        for each in snapshot.table(KueueWorkload).values():
            is_near = each.ref.namespace == workload.ref.namespace
            if is_near and workload in (identity_of(each), *owner_identities(snapshot, each)):
                self.withdraw(each)
        self.delete(pods_of(snapshot, workload))

    def withdraw(self, workload: KueueWorkload) -> None:
        """Take it out of its queue's line, and give back any quota that it has."""
        if workload.ref not in self._withdrawn:
            self._withdrawn.add(workload.ref)
            self.simulation.on_undo(partial(self._withdrawn.discard, workload.ref))
            if admission := workload.status.admission:
                self._charge_kueue(admission.cluster_queue, reserved_by(workload), -1)

    def _enqueue(
        self, shape: WorkloadShape, queue: ClusterQueue, admitted: Admitted, avoid: Collection[str], preempts: bool
    ) -> Reason | None:
        """Kueue makes a Workload of each pod of a Deployment, each group of a LeaderWorkerSet, and all of any other."""
        kueue, source = self.kueue, shape.source
        priority = kueue.priority_of(source, [role.pod for role in shape.roles])
        if denial := kueue.ahead_of(queue, priority, source, self._withdrawn):
            return denial
        together = shape.replicas if isinstance(source, JobSet | StatefulSet) else 1
        requests = [kueue.request_of(source, role.name, role.pod, role.pods * together) for role in shape.roles]
        specs: dict[object, PodSpec] = {}
        used: set[str] = set()
        for first in range(0, shape.replicas, together):
            found = kueue.assign(queue, requests, avoid)
            if isinstance(found, Reason) and preempts and self._preempt(queue, requests, priority, admitted):
                found = kueue.assign(queue, requests, avoid)
            if isinstance(found, Reason):
                return (
                    replace(found, message=f"{found.message} It would admit {plural(first, 'replica')}.")
                    if first
                    else found
                )
            self._charge_kueue(queue.ref.name, found.use)
            domains: dict[tuple[str, str], list[Pod]] = defaultdict(list)
            start = 0
            for role, flavors in zip(shape.roles, found.flavors, strict=True):
                used.update(names := tuple(each.ref.name for each in flavors))
                admitted.checked_flavors.update(each.ref.name for each in flavors if each.spec.topology_name)
                for at in range(start + first * role.pods, start + (first + together) * role.pods):
                    new = admitted.pods[at]
                    spec = specs.get(key := (id(new.pod.spec), names)) or kueue.in_flavors(new.pod.spec, flavors)
                    # The old spec is kept too, so that its id is not used again.
                    specs[key], specs[key, None] = spec, new.pod.spec
                    admitted.pods[at] = new = new._replace(pod=replace(new.pod, spec=spec))
                    if label := (notes := new.pod.metadata.annotations).get(REQUIRED):
                        domains[notes.get(GROUP) or f"role {role.name}", label].append(new.pod)
                start += shape.replicas * role.pods
            admitted.topologies.extend(GangRequest(pods, required=label) for (_, label), pods in domains.items())
        if checks := kueue.checks_on(queue, used):
            admitted.doubts.append(f"ClusterQueue {queue.ref} waits for the admission check {listing(checks)}")
        is_charged = isinstance(source, KueueWorkload) and source.status.resource_requests
        for pod in (role.pod for role in shape.roles):
            if pod.spec.resource_claims and not is_charged:
                admitted.doubts.append("what Kueue charges for a claim is set in its configuration, which is not read")
            if any(key.startswith(SLICES) for key in pod.metadata.annotations):
                admitted.doubts.append(f"gpuledger does not implement {SLICES.removeprefix(PREFIX)}")
        return None

    def _preempt(
        self, queue: ClusterQueue, requests: Sequence[PodSetRequest], priority: int, admitted: Admitted
    ) -> bool:
        victims = self.kueue.victims_for(queue, requests, priority, self._withdrawn)
        for workload in victims:
            self.withdraw(workload)
            for owner in workload.metadata.owner_references:
                alone = replace(workload, metadata=replace(workload.metadata, owner_references=(owner,)))
                self.delete(pods := pods_of(self._snapshot, next(owner_identities(self._snapshot, alone))))
                admitted.victims.extend(pods)
        return bool(victims)

    def _steps_in_doubt(self, shape: WorkloadShape) -> Iterator[str]:
        """Their turn comes at another time, so having no node now is no certain no."""
        for role in shape.other_steps:
            with self.simulation.trial():
                step = self.prepare(shape._replace(roles=(role,)))
                pods = [] if isinstance(step, Reason) else [each.pod for each in step.new_pods(1)]
                has_node = pods and isinstance(self.simulation.place(GangRequest(pods)), Placed)
            if not has_node:
                yield f"the step {role.name} of {shape.kind} {shape.ref} could not start now"

    def _unread(self, shape: WorkloadShape) -> list[str]:
        namespace = shape.ref.namespace
        unread = [kind for kind in ("ResourceQuota", "LimitRange") if self._snapshot.lacks(kind, namespace=namespace)]
        return [f"not every {kind} of {namespace} could be read" for kind in unread]

    def _with_its_volumes(self, new: NewPod) -> NewPod:
        """A StatefulSet's pod gets the claims that an earlier one of its name had, wherever their volumes are."""
        workload, claims = new.workload, self._snapshot.table(PersistentVolumeClaim)
        templates = workload.spec.volume_claim_templates if isinstance(workload, StatefulSet) else ()
        names = {each.metadata.name: f"{each.metadata.name}-{workload.ref.name}-{new.replica}" for each in templates}
        kept = {
            volume: Volume(volume, ClaimSource(name))
            for volume, name in names.items()
            if Ref(workload.ref.namespace, name) in claims
        }
        if not kept:
            return new
        volumes = tuple(kept.get(each.name, each) for each in new.pod.spec.volumes)
        return new._replace(pod=replace(new.pod, spec=replace(new.pod.spec, volumes=volumes)))

    def _charge(self, charges: list[tuple[Charge, int]], who: str) -> Reason | None:
        if (denial := self._quotas.refusal(charges, who)) is None:
            self._apply(charges)
        return denial

    def _apply(self, charges: list[tuple[Charge, int]]) -> None:
        self._quotas.charge(charges)
        self.simulation.on_undo(partial(self._quotas.charge, charges, -1))

    def _charge_kueue(self, queue: str, use: QuotaUse, sign: int = 1) -> None:
        if node := self.kueue.tree.get(queue):
            node.charge(use, sign)
            self.simulation.on_undo(partial(node.charge, use, -sign))
