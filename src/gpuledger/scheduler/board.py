"""The cluster as a plan changes it, with the queues' charges kept in step. Everything can be undone."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from itertools import count
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from gpuledger.cluster.claims import FINALIZER, ClaimStatus, ResourceClaim
from gpuledger.cluster.links import claims_of
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Container, ExtendedClaimStatus, Pod, PodSpec, Resources
from gpuledger.cluster.pools import is_node
from gpuledger.cluster.quantity import Exact, Quantity
from gpuledger.ledger.books import Books
from gpuledger.ledger.charges import Cards, cards_by_pod, sites_of
from gpuledger.ledger.site import Account, SiteCounter
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.pod_request import PodRequest
from gpuledger.placement.verdicts import Placement
from gpuledger.policy.queues import CPU, GPU, MEMORY, Amounts, cpu_and_memory, total
from gpuledger.policy.quota import QueueAccounts, QueuedGang
from gpuledger.scheduler.plan import Binding, Settings, is_fenced

K = TypeVar("K")
V = TypeVar("V")


class Room(NamedTuple):
    free: Exact = 0
    cards: Exact = 0
    # Equal for two nodes on which a pod is likely to cost its queue the same.
    kind: Hashable = None

    @classmethod
    def of(cls, account: Account) -> "Room":
        counts = account.counts
        kind = frozenset([(line.model, line.counts.gpus) for line in account.lines if line.counts.free])
        return cls(counts.free, counts.allocated + counts.free, kind)


class Board:
    def __init__(self, books: Books, roster: QueueAccounts, settings: Settings) -> None:
        self.snapshot = snapshot = books.snapshot
        self.roster = roster
        self.cluster = ClusterState(snapshot, books.catalog, books.inventory)
        selected = {
            n: node for n, node in snapshot.nodes.items() if settings.node_selector.matches(node.metadata.labels)
        }
        self.nodes = {n: node for n, node in selected.items() if not settings.only_fenced_nodes or is_fenced(node)}
        self.unfenced = sorted(selected.keys() - self.nodes.keys())
        self.rooms = defaultdict(Room, {site: Room.of(account) for site, account in books.accounts.items()})
        self.dual = {site for site, account in books.accounts.items() if account.has_two_allocators}
        # By node, the gang that its devices are being kept for.
        self.kept: dict[str, str] = {}
        # Each job's pods that are bound, or placed by the plan, and not on their way out.
        self.active = {job: {pod.ref: pod for pod in job.gang.bound} for job in roster.jobs}
        self.seats: dict[Ref, Binding] = {}
        # A node has the same version again after an undo, so what was found out about it holds again.
        self.versions: dict[str, int] = defaultdict(int)
        # Every node that has changed, in order, undoing included.
        self.touched: list[str] = []
        self._uncounted: dict[str, bool] = {}
        self._stand_ins: list[Pod] = []
        self._kept_shares: list[tuple[QueuedGang, Amounts]] = []
        self._stamps = count(1)
        self._undoing: list[Callable[[], object]] = []

    def pool(self) -> Amounts:
        """What our sound nodes have, less what is held there by pods that are in no queue."""
        nodes = {name: node for name, node in self.nodes.items() if node.state == "Ready"}
        sites = [*nodes, *(site for site in self.rooms if not is_node(site))]
        jobs, pool = self.roster.job_of, total([])
        for site in sites:
            held = self.roster.cards.get(site, {})
            pool[GPU] += self.rooms[site].cards - sum([sum(held[ref].values()) for ref in held if ref not in jobs])
        for name, node in nodes.items():
            pool[CPU] += self.cluster.free_milli(node, CPU)
            pool[MEMORY] += self.cluster.free_milli(node, MEMORY) // 1000
            for pod in self.snapshot.pods_by_node[name]:
                for resource, amount in self.roster.sizes.get(pod.ref, {}).items():
                    pool[resource] += amount
        return pool

    def mark(self) -> tuple[int, int]:
        return self.cluster.mark(), len(self._undoing)

    def undo(self, mark: tuple[int, int]) -> None:
        self.cluster.undo(mark[0])
        while len(self._undoing) > mark[1]:
            self._undoing.pop()()

    def on_undo(self, step: Callable[[], object]) -> None:
        self._undoing.append(step)

    def cards_of(self, pod: Pod) -> Cards:
        """What a bound pod holds on its own node."""
        return self.roster.cards.get(pod.spec.node_name, {}).get(pod.ref, {})

    def place(self, job: QueuedGang, pod_request: PodRequest, placement: Placement) -> None:
        pod, ref, node = pod_request.pod, pod_request.pod.ref, self.nodes[placement.node]
        # An earlier attempt may have left the name of a claim that is gone.
        fresh = replace(pod, status=replace(pod.status, extended_resource_claim_status=ExtendedClaimStatus()))
        self.cluster.place(fresh, placement)
        bound = self.snapshot.pods[ref]
        links = [link for link in claims_of(self.snapshot, bound) if link.claim and link.claim.allocated]
        claims = tuple(link.claim for link in links if link.claim and not link.extended)
        extended = next((link.claim for link in links if link.extended), None)
        classes = {name: pod_request.classes[name] for name in pod_request.served_by_dra(node)}
        self._set(self.seats, ref, Binding(pod, placement.node, claims, extended, classes, placement.storage))
        self._set(self.active[job], ref, bound)
        self.charge(job, self.roster.sizes[ref])
        for site in sites_of(self.snapshot, bound):
            if pod.may_use_devices():
                self._recount(site)
            else:
                self._touch(site)

    def remove(self, pod: Pod) -> None:
        """Its cards stay charged until `settle`, or until a pod is placed there."""
        snapshot, ref = self.snapshot, pod.ref
        sites = sites_of(snapshot, pod)
        lasting = [link.claim for link in claims_of(snapshot, pod) if link.claim and self._outlasts(link.claim, pod)]
        self.cluster.remove(pod)
        for claim in lasting:
            others = tuple(each for each in claim.status.reserved_for if each.name != ref.name)
            self.cluster.put(replace(claim, status=replace(claim.status, reserved_for=others)))
        if job := self.roster.job_of.get(ref):
            self._set(self.active[job], ref, None)
            self._set(self.seats, ref, None)
            self.charge(job, self.roster.sizes[ref], -1)
        for site in sites:
            self._touch(site)
            if pod.may_use_devices():
                self._set(self._uncounted, site, True)

    def settle(self) -> None:
        for site in list(self._uncounted):
            self._recount(site)

    def release(self, claim: ResourceClaim) -> None:
        self.cluster.put(replace(claim, status=ClaimStatus()))
        for site in {offer.site for result in claim.results if (offer := self.snapshot.offer(result.device_id))}:
            self._recount(site)

    def keep(self, job: QueuedGang, seats: Mapping[Ref, Binding]) -> None:
        """Keep room that is not free yet: all of each node's devices, the pod's CPU and memory, and its queue's."""
        for ref, seat in seats.items():
            size = cpu_and_memory(seat.pod)
            requests = {CPU: Quantity(f"{size[CPU]}m"), MEMORY: Quantity.of(size[MEMORY])}
            spec = PodSpec(node_name=seat.node, containers=(Container(resources=Resources(requests=requests)),))
            metadata = replace(seat.pod.metadata, name=f"{ref.name} (to come)", labels={})
            self.cluster.put(stand_in := Pod(metadata=metadata, spec=spec))
            self._stand_ins.append(stand_in)
            if seat.pod.may_use_devices():
                self.kept[seat.node] = str(job.gang.key)
            self._touch(seat.node)
        self.keep_share(job, self.roster.asked_by(seat.pod for seat in seats.values()))

    def keep_share(self, job: QueuedGang, amounts: Amounts) -> None:
        """So that the jobs behind it do not use up its queue's limit. Like `keep`, it is not for undoing."""
        job.charge(amounts)
        self._kept_shares.append((job, amounts))

    def stop_keeping(self) -> None:
        for pod in self._stand_ins:
            self.cluster.delete(pod)
            self._touch(pod.spec.node_name)
        for job, amounts in self._kept_shares:
            job.charge(amounts, -1)
        self.kept, self._stand_ins, self._kept_shares = {}, [], []

    def charge(self, job: QueuedGang, amounts: Amounts, sign: int = 1) -> None:
        job.charge(amounts, sign)
        self.on_undo(partial(job.charge, amounts, -sign))

    def _outlasts(self, claim: ResourceClaim, pod: Pod) -> bool:
        """Whether a claim keeps its devices even if this is the last of its bound pods."""
        metadata = claim.metadata
        for user in claim.status.reserved_for:
            ref = Ref(metadata.namespace, user.name)
            if user.resource != "pods" or (ref != pod.ref and (it := self.snapshot.pods.get(ref)) and not it.finished):
                return True
        return pod.ref not in self.seats and is_held_by_hand(claim)

    def _recount(self, site: str) -> None:
        account = SiteCounter(self.cluster.inventory, site).count()
        before = self.roster.cards.get(site, {})
        self.roster.recharge(site, cards_by_pod(account))
        self.on_undo(partial(self.roster.recharge, site, before))
        self._set(self.rooms, site, Room.of(account))
        self._set(self._uncounted, site, None)
        self._touch(site)

    def _touch(self, node: str) -> None:
        self.on_undo(partial(self.touched.append, node))
        self._set(self.versions, node, next(self._stamps))
        self.touched.append(node)

    def _set(self, table: dict[K, V], key: K, value: V | None) -> None:
        self.on_undo(partial(_assign, table, key, table.get(key)))
        _assign(table, key, value)


def is_held_by_hand(claim: ResourceClaim) -> bool:
    """Whether its allocation stays when its pods have gone. Only a claim from a real server shows its finalizers."""
    metadata = claim.metadata
    return bool(metadata.resource_version and FINALIZER not in metadata.finalizers and not metadata.owner)


def _assign(table: dict[K, V], key: K, value: V | None) -> None:
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value
