"""The cluster as a plan changes it, with the queues' charges kept in step. Every change can be undone."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import TypeAlias, TypeVar

from msgspec.structs import replace

from gpuledger.cluster.claims import FINALIZER, ClaimStatus, ResourceClaim
from gpuledger.cluster.links import claims_of
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import ExtendedClaimStatus, Pod
from gpuledger.cluster.pools import is_node
from gpuledger.ledger.books import Books
from gpuledger.ledger.charges import cards_by_pod, sites_of
from gpuledger.ledger.demand import Demand
from gpuledger.ledger.site import Account, SiteCounter
from gpuledger.ledger.whole_cards import whole_cards_held
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.pod_request import PodRequest
from gpuledger.placement.verdicts import Code, Placement, Refusal
from gpuledger.policy.node_templates import Template
from gpuledger.policy.queues import Amounts, Hold, HoldCode
from gpuledger.policy.quota import QueueAccounts, QueuedGang
from gpuledger.simulation.headroom import Headroom
from gpuledger.simulation.profiles import SchedulerProfile, profile_named
from gpuledger.simulation.requests import Binding
from gpuledger.workloads.gang import Gang

K = TypeVar("K")
V = TypeVar("V")
Mark: TypeAlias = tuple[int, int]

_OF_CARDS = ("Node", "Pod", "ResourceSlice", "ResourceClaim", "DeviceClass")


class SimulationState:
    """It changes the snapshot in place, so the books must not be read until all is undone."""

    def __init__(
        self, books: Books, profiles: Sequence[SchedulerProfile], *, queues_of: Iterable[str] = (), lazy: bool = False
    ) -> None:
        """`queues_of` names the schedulers whose queues are charged.

        A `lazy` one counts a node only once a pod fits there, which is quicker for a single question.
        """
        self.snapshot = snapshot = books.snapshot
        self.is_lazy = lazy
        self._profiles = profiles
        self._counted = {} if lazy else books.accounts
        self.cluster = ClusterState(snapshot, books.catalog, None if lazy else books.inventory)
        self.demand = Demand(self.cluster.inventory) if lazy else books.demand
        self.accounts = {name: QueueAccounts(books, name) for name in set(queues_of) if self.profile(name).has_queues}
        # Whether all that a pod could get on a node is among the node's own cards.
        self.counts_bound = not (lazy or any(map(snapshot.lacks, _OF_CARDS))) and all(map(is_node, self._counted))
        # Each job's pods that are bound, or placed by the plan, and not on their way out.
        jobs = [job for each in self.accounts.values() for job in each.jobs]
        self.active = {job: {pod.ref: pod for pod in job.gang.bound} for job in jobs}
        self.placed: dict[Ref, tuple[PodRequest, Placement]] = {}
        # By node, the gang that its devices are being kept for.
        self.reserved: dict[str, str] = {}
        # No two states of any nodes have the same version. A node has its old one again after an undo.
        self._numbers = count()
        self.versions: dict[str, int] = defaultdict(self._numbers.__next__)
        # Every site that has changed, in order, undoing included; and those of the changes that were no binding.
        self.changed: list[str] = []
        self.opened: list[str] = []
        # The nodes that the plan added, each with a number that grows.
        self.added: dict[str, int] = {}
        # Those of them on which it does not matter which devices a pod gets.
        self.with_equal_devices: dict[str, bool] = {}
        self.node_changes = 0
        self._headroom: dict[str, Headroom] = {}
        self._first_headroom: dict[str, Headroom] = {}
        self._has_other_cards: dict[str, bool] = {}
        self._is_opened: dict[str, bool] = {}
        self._uncharged: dict[str, bool] = {}
        self._undoing: list[Callable[[], object]] = []

    def profile(self, scheduler_name: str) -> SchedulerProfile:
        return profile_named(scheduler_name, self._profiles)

    def job_of(self, pod: Pod) -> QueuedGang | None:
        accounts = self.accounts.get(pod.spec.scheduler_name)
        return accounts.job_of.get(pod.ref) if accounts else None

    def is_without_queue(self, pod: Pod) -> bool:
        """Whether its scheduler has queues, and none of them can take it."""
        accounts = self.accounts.get(pod.spec.scheduler_name)
        return accounts is not None and pod.ref in accounts.hold_of

    def has_changed(self, site: str) -> bool:
        """Whether the plan has changed its cards or their holders."""
        return site in self._has_other_cards

    def count(self, site: str) -> Account:
        account = None if site in self._has_other_cards else self._counted.get(site)
        return account or SiteCounter(self.cluster.inventory, site).count()

    def headroom(self, site: str) -> Headroom:
        if site not in self._headroom:
            self._headroom[site] = Headroom.of(self.cluster.inventory, site, self.count(site))
        return self._headroom[site]

    def first_headroom(self, site: str) -> Headroom:
        """As it was before the plan, or when first asked for. It costs no new count after each binding."""
        if site not in self._first_headroom:
            account = self._counted.get(site) or self.count(site)
            self._first_headroom[site] = Headroom.of(self.cluster.inventory, site, account)
        return self._first_headroom[site]

    def most_cards(self, site: str) -> float:
        """A bound that holds whatever has been bound there since."""
        is_known = self.counts_bound and site not in self._is_opened
        return self.first_headroom(site).most_cards if is_known else math.inf

    def mark(self) -> Mark:
        return self.cluster.mark(), len(self._undoing)

    def undo(self, mark: Mark) -> None:
        self.cluster.undo(mark[0])
        while len(self._undoing) > mark[1]:
            self._undoing.pop()()

    def on_undo(self, step: Callable[[], object]) -> None:
        self._undoing.append(step)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Whatever is changed in the block is undone at its end, and no observer of the snapshot hears of it."""
        mark = self.mark()
        with self.snapshot.unobserved():
            try:
                yield
            finally:
                self.undo(mark)

    def submit(self, gang: Gang) -> None:
        """Put a gang of new pods in its queue."""
        if accounts := self.accounts.get(gang.pods[0].spec.scheduler_name):
            self.on_undo(partial(accounts.withdraw, gang))
            if job := accounts.submit(gang, self.demand):
                self._set(self.active, job, {})

    def unbound(self, pod: Pod) -> Pod:
        """The pod that will stand for one that has been evicted."""
        pod = replace(pod, spec=replace(pod.spec, node_name=""))
        if job := self.job_of(pod):
            job.accounts.estimate([pod], self.demand)
        return pod

    def bind(self, request: PodRequest, placement: Placement) -> Refusal | None:
        """Place a pod, unless what it turns out to cost is more than its queue may have."""
        pod, ref, mark = request.pod, request.pod.ref, self.mark()
        if job := self.job_of(pod):
            self.charge_queues()
        before = dict(job.queue.used) if job else {}
        # An earlier attempt may have left the name of a claim that is gone.
        if pod.status.extended_resource_claim_status.resource_claim_name:
            pod = replace(pod, status=replace(pod.status, extended_resource_claim_status=ExtendedClaimStatus()))
        self.cluster.place(pod, placement)
        bound = self.snapshot.pods[ref]
        self._set(self.placed, ref, (request, placement))
        self._note_holder(bound, self._whole_cards(bound), sites_of(self.snapshot, bound))
        if job is None:
            return None
        self._set(self.active[job], ref, bound)
        self.charge(job, job.accounts.sizes[ref])
        self.charge_queues()
        cost = {resource: amount - before.get(resource, 0) for resource, amount in job.queue.used.items()}
        if hold := job.refusal(cost, charged=True):
            self.undo(mark)
        return queue_refusal(hold) if hold else None

    def nodes_of(self, pods: Iterable[Pod]) -> dict[Ref, str]:
        """Of pods that the plan has placed."""
        return {pod.ref: self.placed[pod.ref][1].node for pod in pods}

    def binding(self, ref: Ref) -> Binding:
        """Of a pod that the plan has placed."""
        request, placement = self.placed[ref]
        links = [
            link for link in claims_of(self.snapshot, self.snapshot.pods[ref]) if link.claim and link.claim.allocated
        ]
        claims = tuple(link.claim for link in links if link.claim and not link.extended)
        extended = next((link.claim for link in links if link.extended), None)
        classes = {name: request.classes[name] for name in request.served_by_dra(self.snapshot.nodes[placement.node])}
        return Binding(request.pod, placement.node, claims, extended, classes, placement.storage)

    def put_on(self, pod: Pod, node: str) -> None:
        """Let a pod take its resources there, whether or not it fits. It gets no devices, and no queue pays."""
        self.cluster.put(pod := replace(pod, spec=replace(pod.spec, node_name=node)))
        self._note(pod, [node])

    def evict(self, pod: Pod) -> None:
        """Its cards stay charged until `charge_queues`, or until a pod of a queue is placed."""
        snapshot, ref = self.snapshot, pod.ref
        sites = sites_of(snapshot, pod)
        lasting = [link.claim for link in claims_of(snapshot, pod) if link.claim and self._outlasts(link.claim, pod)]
        cards = None if lasting else self._whole_cards(pod)
        self.cluster.remove(pod)
        for claim in lasting:
            others = tuple(each for each in claim.status.reserved_for if each.name != ref.name)
            self.cluster.put(replace(claim, status=replace(claim.status, reserved_for=others)))
        self._set(self.placed, ref, None)
        if job := self.job_of(pod):
            self._set(self.active[job], ref, None)
            self.charge(job, job.accounts.sizes[ref], -1)
        self._note_holder(pod, cards and -cards, sites, opens=True)

    def release(self, claim: ResourceClaim) -> None:
        self.cluster.put(replace(claim, status=ClaimStatus()))
        offers = (self.snapshot.offer(result.device_id) for result in claim.results)
        self._note(None, {offer.site for offer in offers if offer}, opens=True)

    def add_node(self, template: Template, name: str) -> None:
        """With its slices and DaemonSet pods. A node of that name becomes what it will be once it is up."""
        is_new = name not in self.snapshot.slices_by_site and not self.cluster.has_roaming_devices
        self._note_node(name)
        template.add_to(self.cluster, name)
        self._set(self.with_equal_devices, name, (is_new and template.has_only_whole_cards) or None)
        self._set(self.added, name, next(self._numbers))

    def update_node(self, node: Node) -> None:
        self._note_node(node.metadata.name)
        self.cluster.put(node)

    def remove_node(self, name: str) -> None:
        """Its pods go with it."""
        for pod in list(self.snapshot.pods_by_node[name]):
            self.evict(pod)
        self._note_node(name)
        self.cluster.delete(self.snapshot.nodes[name])
        self._set(self.added, name, None)

    def charge(self, job: QueuedGang, amounts: Amounts, sign: int = 1) -> None:
        job.charge(amounts, sign)
        self.on_undo(partial(job.charge, amounts, -sign))

    def charge_queues(self) -> None:
        """Count again the sites whose cards have changed hands."""
        for site in list(self._uncharged):
            account = self.count(site)
            held = cards_by_pod(account)
            for accounts in self.accounts.values():
                self.on_undo(partial(accounts.recharge, site, accounts.cards.get(site, {})))
                accounts.recharge(site, held)
            self._headroom[site] = Headroom.of(self.cluster.inventory, site, account)
            self._set(self._uncharged, site, None)

    def _outlasts(self, claim: ResourceClaim, pod: Pod) -> bool:
        """Whether a claim keeps its devices even if this is the last of its bound pods."""
        metadata = claim.metadata
        for user in claim.status.reserved_for:
            ref = Ref(metadata.namespace, user.name)
            if user.resource != "pods" or (ref != pod.ref and (it := self.snapshot.pods.get(ref)) and not it.finished):
                return True
        return pod.ref not in self.placed and is_held_by_hand(claim)

    def _note_node(self, name: str) -> None:
        if not self.node_changes:
            # The books outlive the plan, and must learn nothing of its nodes.
            self.demand.warm_up()
        self.node_changes += 1
        self.on_undo(partial(self._forget_node, name))
        self._first_headroom.pop(name, None)
        self._note(None, [name], opens=True)

    def _forget_node(self, name: str) -> None:
        self.node_changes += 1
        self._first_headroom.pop(name, None)

    def _whole_cards(self, pod: Pod) -> int | None:
        """What a bound pod holds, where its coming or going changes nothing else in its node's count."""
        room = self._headroom.get(site := pod.spec.node_name)
        is_plain = room and room.sole_kind and self.counts_bound and site not in self._uncharged
        return whole_cards_held(self.cluster.inventory, pod) if is_plain and not pod.asks_for_fraction else None

    def _note_holder(self, pod: Pod, taken: int | None, sites: Iterable[str], *, opens: bool = False) -> None:
        """With the number of whole cards that it has `taken`, its node is not counted again."""
        room = self._headroom.get(site := pod.spec.node_name)
        self._note(pod, sites, opens=opens)
        if taken and room and room.sole_kind and 0 <= room.free - taken <= room.cards:
            self._set(self._headroom, site, room.after(taken))
            self._set(self._uncharged, site, None)
            for accounts in self.accounts.values():
                before = accounts.cards.get(site, {})
                others = dict(before)
                others.pop(pod.ref, None)
                self.on_undo(partial(accounts.recharge, site, before))
                accounts.recharge(site, others | ({pod.ref: {room.sole_kind[0]: taken}} if taken > 0 else {}))

    def _note(self, pod: Pod | None, sites: Iterable[str], *, opens: bool = False) -> None:
        moves_cards = pod is None or pod.may_use_devices()
        for site in sites:
            self._set(self.versions, site, next(self._numbers))
            for log in (self.changed, self.opened) if opens else (self.changed,):
                log.append(site)
                self.on_undo(partial(log.append, site))
            if moves_cards:
                self._set(self._headroom, site, None)
                self._set(self._has_other_cards, site, True)
            if moves_cards and opens:
                self._set(self._is_opened, site, True)
            if moves_cards and self.accounts:
                self._set(self._uncharged, site, True)

    def _set(self, table: dict[K, V], key: K, value: V | None) -> None:
        self.on_undo(partial(_assign, table, key, table.get(key)))
        _assign(table, key, value)


def queue_refusal(hold: Hold) -> Refusal:
    return Refusal(Code.QUEUE_LIMIT if hold.code == HoldCode.OVER_LIMIT else Code.QUEUE_QUOTA, detail=hold)


def is_held_by_hand(claim: ResourceClaim) -> bool:
    """Whether its allocation stays when its pods have gone. Only a claim from a real server shows its finalizers."""
    metadata = claim.metadata
    return bool(metadata.resource_version and FINALIZER not in metadata.finalizers and not metadata.owner)


def _assign(table: dict[K, V], key: K, value: V | None) -> None:
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value
