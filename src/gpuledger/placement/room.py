"""Room for many replicas of many workloads, handed out one after another.

`Gang` surveys every node for each kind of pod, which is too slow for hundreds of kinds. Here a pod takes the first node
that fits, fullest first, and a node that has refused some devices is not asked for the same ones again. So a yes is a
real arrangement, and a no means that none was found.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, count
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.cluster.meta import NEW
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.pools import is_node
from gpuledger.cluster.quantity import Exact
from gpuledger.ledger.books import Books
from gpuledger.ledger.wording import number
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.funnel import STEPS
from gpuledger.placement.node_filters import check_selection
from gpuledger.placement.pending_claims import DeviceRequest
from gpuledger.placement.pod_request import PodRequest, Survey, shape_key
from gpuledger.placement.reasons import reasons
from gpuledger.placement.verdicts import Code, Placement, Refusal
from gpuledger.selection.matching import Failure

# Places for the first pod of a replica whose other pods must follow it.
_MAX_STARTS = 64
_DEVICE_CODES = (*STEPS, Code.NO_DEVICE_OF_CLASS, Code.TOO_FEW_DEVICES, Code.REQUESTS_COMPETE, Code.ALLOCATED_ELSEWHERE)
_DRA_KINDS = ("ResourceSlice", "ResourceClaim", "DeviceClass")


class Wanted(NamedTuple):
    """A pod that is waiting, or one to make a copy of."""

    pod: Pod
    # The cards that it needs for itself, or 0 if that is not known.
    gpus: Exact
    exists: bool = False


class Reserve(NamedTuple):
    """Nodes that can still be had."""

    name: str
    room: int
    add_node: Callable[[ClusterState, int], Node]
    add_coming: Callable[[ClusterState], list[Node]]


class Booking(NamedTuple):
    # As they are bound.
    pods: list[Pod]
    # The reserves whose nodes it counts on.
    reserves: list[str]


@contextmanager
def room_in(books: Books, reserves: Sequence[Reserve] = ()) -> Iterator["Room"]:
    """The books must not be read inside the block. They are not told of its changes, which are all undone."""
    snapshot, cluster = books.snapshot, ClusterState(books.snapshot, books.catalog, books.inventory)
    room = Room(books, cluster, reserves)
    with snapshot.unobserved(), cluster.trial():
        room.add_coming()
        yield room


class Room:
    def __init__(self, books: Books, cluster: ClusterState, reserves: Sequence[Reserve]) -> None:
        self._cluster, self._snapshot, self._reserves = cluster, cluster.snapshot, reserves
        # Of the nodes that may have a card to give: how many are free. Tolerations can open up unavailable ones.
        self._free: dict[str, Exact] = {}
        self._has_far_cards = False
        self._risky: set[str] = set()
        for site, account in books.accounts.items():
            counts = account.counts
            self._has_far_cards |= bool(counts.gpus) and not is_node(site)
            if account.has_two_allocators:
                self._risky.add(site)
            elif counts.allocated < counts.gpus or (counts.gpus and self._has_shared_devices(site)):
                self._free[site] = counts.free
        # Nodes that do not exist yet, with the reserve of each and whether it still has to be asked for.
        self._added: list[tuple[str, str, bool]] = []
        self._selected: dict[Hashable, list[str]] = {}
        self._refused: dict[Hashable, dict[str, Refusal]] = defaultdict(dict)
        self._errors: dict[Hashable, Refusal | None] = {}
        self._failing: dict[Hashable, bool] = {}
        self._applicants: dict[Hashable, PodRequest] = {}
        self._hopeless: dict[Hashable, str] = {}
        self._numbers = count()

    def add_coming(self) -> None:
        for reserve in self._reserves:
            self._added += [(node.ref.name, reserve.name, False) for node in reserve.add_coming(self._cluster)]

    def take(self, wanted: Sequence[Wanted]) -> Booking | str:
        """Place all of these pods, or say why not."""
        hardest_first = sorted(wanted, key=lambda each: -each.gpus)
        keys = {id(each.pod): shape_key(self._snapshot, each.pod) for each in wanted}
        together = tuple(keys[id(each.pod)] for each in hardest_first)
        if together not in self._hopeless:
            causes = []
            for order in [hardest_first, hardest_first[::-1]][: len(set(together))]:
                if isinstance(found := self._in_order([(each, keys[id(each.pod)]) for each in order]), Booking):
                    return found
                causes.append(found)
            self._hopeless[together] = causes[0]
        return self._hopeless[together]

    def release(self, booking: Booking) -> None:
        for pod in booking.pods:
            self._cluster.remove(pod)
        self._forget_refusals(booking.pods)
        self._hopeless.clear()

    def _in_order(self, wanted: list[tuple[Wanted, Hashable]]) -> Booking | str:
        cluster, tried, cause = self._cluster, set[tuple[str, str | None]](), ""
        for _ in range(_MAX_STARTS):
            mark, added, placed = cluster.mark(), len(self._added), list[Pod]()
            for each, key in wanted:
                if isinstance(found := self._seat(each, key, set() if placed else tried), str):
                    cause = cause or found + f", after {len(placed)} of its {len(wanted)} pods" * bool(placed)
                    break
                placed.append(found)
            else:
                nodes = {pod.spec.node_name for pod in placed}
                return Booking(placed, sorted({reserve for name, reserve, _ in self._added if name in nodes}))
            ties = [key for each, _ in wanted for key in _ties(each.pod)]
            first = self._snapshot.nodes[placed[0].spec.node_name] if placed else None
            cluster.undo(mark)
            self._forget_refusals(placed)
            if len(self._added) > added:
                del self._added[added:]
                self._applicants.clear()
            if not (first and ties) or (domain := (ties[0], _domain(first, ties[0]))) in tried:
                break
            tried.add(domain)
        return cause

    def _seat(self, wanted: Wanted, key: Hashable, avoided: set[tuple[str, str | None]]) -> Pod | str:
        pod, nodes = wanted.pod, self._snapshot.nodes
        if not wanted.exists:
            pod = replace(pod, metadata=replace(pod.metadata, name=f"{next(self._numbers)}{NEW}"))
        pod_request = self._applicants[key] = PodRequest(self._cluster, pod, self._applicants.get(key))
        selection, names = self._nodes_for(wanted)
        devices = _devices_key(pod_request)
        if refusal := pod_request.refusal or self._selector_error(pod_request, selection, devices, names):
            return _in_words(pod_request, {"": refusal})
        refused, others = self._refused[devices], dict[str, Refusal]()
        enough = bisect_left(names, wanted.gpus, key=lambda name: self._free.get(name, 0))
        for name in chain(names[enough:], names[:enough], (name for name, _, _ in self._added)):
            if name in refused or (avoided and any(_domain(nodes[name], k) == value for k, value in avoided)):
                continue
            if isinstance(verdict := self._try(pod_request, nodes[name], refused), Placement):
                return self._place(pod, verdict)
            if name not in refused:
                others[name] = verdict
        if placement := self._on_new_node(pod, self._refused[selection, devices]):
            return self._place(pod, placement)
        if others:
            return _in_words(pod_request, others)
        if pod_request.pending_claims or pod_request.classes:
            for kind in filter(self._snapshot.lacks, _DRA_KINDS):
                return f"cannot tell where it fits: not every {kind} could be read"
        if not wanted.gpus:
            return _in_words(pod_request, {name: refused[name] for name in names if name in refused})
        return f"no node has {number(wanted.gpus)} suitable GPU{'s' * (wanted.gpus != 1)} free"

    def _try(self, pod_request: PodRequest, node: Node, refused: dict[str, Refusal]) -> Placement | Refusal:
        """What holds for every pod that asks for the same devices is noted in `refused`."""
        name = node.metadata.name
        if refusal := pod_request.neighbours.near and pod_request.neighbours.check(node):
            return refusal
        verdict = pod_request.try_node(node)
        if isinstance(verdict, Refusal) and not verdict.unsure:
            is_of_resource = verdict.code.startswith("resource-") and "/" in str(verdict.subject)
            if is_of_resource or verdict.code in _DEVICE_CODES:
                refused[name] = verdict
        return verdict

    def _on_new_node(self, pod: Pod, refused: dict[str, Refusal]) -> Placement | None:
        used = Counter(reserve for _, reserve, is_new in self._added if is_new)
        for reserve in self._reserves:
            if used[reserve.name] < reserve.room and reserve.name not in refused:
                mark = self._cluster.mark()
                node, noted = reserve.add_node(self._cluster, used[reserve.name]), dict[str, Refusal]()
                verdict = check_selection(pod.spec, node) or self._try(PodRequest(self._cluster, pod), node, noted)
                if isinstance(verdict, Placement):
                    self._added.append((node.metadata.name, reserve.name, True))
                    # Rules on spread know only the nodes that there were.
                    self._applicants = {key: a for key, a in self._applicants.items() if not a.neighbours.spreads}
                    return verdict
                self._cluster.undo(mark)
                if noted or check_selection(pod.spec, node):
                    refused[reserve.name] = verdict
        return None

    def _place(self, pod: Pod, placement: Placement) -> Pod:
        self._cluster.place(pod, placement)
        return self._snapshot.pods[pod.ref]

    def _nodes_for(self, wanted: Wanted) -> tuple[Hashable, list[str]]:
        """The nodes that it selects and that may have what it needs, by their free cards."""
        spec, nodes = wanted.pod.spec, self._snapshot.nodes
        needs_own = bool(wanted.gpus) and not self._has_far_cards
        key = spec.node_name, *spec.node_selector.items(), spec.affinity.node_affinity.required, needs_own
        if key not in self._selected:
            names: Iterable[str] = self._free if needs_own else nodes.keys() - self._risky
            selected = (name for name in names if name in nodes and not check_selection(spec, nodes[name]))
            self._selected[key] = sorted(selected, key=lambda name: (self._free.get(name, 0), name))
        return key, self._selected[key]

    def _selector_error(
        self, pod_request: PodRequest, selection: Hashable, devices: str, names: list[str]
    ) -> Refusal | None:
        """A selector that fails on one node keeps the pod off all of them, so the first that fits is not enough."""
        if (key := (selection, devices)) not in self._errors:
            options = [
                option
                for pending_claim in pod_request.pending_claims
                for request in pending_claim.requests
                for option in request
            ]
            may_fail = any(self._may_fail(option, selection, names) for option in options)
            refusals = pod_request.survey().refused.values() if may_fail else ()
            self._errors[key] = next((each for each in refusals if each.fatal), None)
        return self._errors[key]

    def _may_fail(self, option: DeviceRequest, selection: Hashable, names: list[str]) -> bool:
        if (key := (selection, option.of_class, option.own)) not in self._failing:
            offers = (each for name in names for pool in self._snapshot.pools_at(name) for each in pool.offers.values())
            self._failing[key] = any(isinstance(option.selects(offer), Failure) for offer in offers)
        return self._failing[key]

    def _forget_refusals(self, pods: list[Pod]) -> None:
        for refused in self._refused.values() if pods else ():
            if self._has_far_cards:
                refused.clear()
            for pod in pods:
                refused.pop(pod.spec.node_name, None)

    def _has_shared_devices(self, site: str) -> bool:
        """Such a device may count as held, and still take another pod."""
        slices = self._snapshot.slices_by_site[site]
        return any(device.allow_multiple_allocations for each in slices for device in each.spec.devices)


def _devices_key(pod_request: PodRequest) -> str:
    options = [
        [[(o.ask, o.constraints) for o in request] for request in pending_claim.requests]
        for pending_claim in pod_request.pending_claims
    ]
    extended = {name: need for name, need in pod_request.needs_milli.items() if "/" in name}
    return repr((options, extended, [claim.ref for claim in pod_request.allocated]))


def _ties(pod: Pod) -> list[str]:
    """The topology keys by which the first pod's place decides for the others; "" for the node itself."""
    shares_a_claim = any(each.resource_claim_name for each in pod.spec.resource_claims)
    return [term.topology_key for term in pod.spec.affinity.pod_affinity.required] + [""] * shares_a_claim


def _domain(node: Node, key: str) -> str | None:
    return node.metadata.labels.get(key) if key else node.metadata.name


def _in_words(pod_request: PodRequest, refusals: dict[str, Refusal]) -> str:
    if not refusals:
        return "it selects no node"
    # Doubt comes first, because only a permission or a fix to the input can lift it.
    doubts = {name: each for name, each in refusals.items() if each.unsure}
    message = reasons(pod_request, Survey({}, doubts or refusals))[0].message.removesuffix(".")
    return message[0].lower() + message[1:]
