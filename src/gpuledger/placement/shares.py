"""Which of a node's shared cards a pod gets, under a scheme such as HAMi or as one of KAI Scheduler's fractions."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from gpuledger.catalog import kai
from gpuledger.catalog.scheme import CORES, WHOLE, Parts, SharedCard, SharedPool, ShareGrant, ShareRequest
from gpuledger.cluster.meta import NEW
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.ledger.fractions import Reservation, is_placeholder, reservations
from gpuledger.ledger.shares import CardUse, occupancy, simulated_record, summed
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.verdicts import Code, Refusal, Shares, cannot_tell

# Choices of cards for the containers of one pod. Real pods need a handful.
_MAX_CHOICES = 2000


class _Card(NamedTuple):
    card: SharedCard
    key: str
    taken: Parts
    is_empty: bool


def in_pool(cluster: ClusterState, pod: Pod, node: Node, pool: SharedPool) -> Shares | Refusal | None:
    """None for a pod that asks for none of the pool's cards."""
    scheme = pool.scheme
    if not (requests := scheme.requests(pod, pool.resource)):
        return None
    uses, unrecorded = occupancy(pool, cluster.snapshot.pods_by_node[node.metadata.name])
    usable = [use for use in _without_whole_holders(uses, unrecorded) if use.card.healthy]
    accepted = [use for use in usable if scheme.accepts(pod, use.card)]
    for use in accepted:
        if rule := scheme.unsupported(pod, use.card):
            return cannot_tell(f"{scheme.name} {rule}, which gpuledger does not implement")
        if not all(use.card.can_size(each.share) for each in requests):
            return cannot_tell("the node does not say how much memory its cards have")
    cards = [_Card(use.card, use.key, use.taken, not use.holders) for use in accepted]
    chooser = _Chooser(scheme.cores_exclude)
    grants = chooser.choose(requests, cards)
    if grants is None:
        if chooser.choices_left < 0:
            return cannot_tell("the search for cards ran out of steps")
        empty = [
            _Card(card, str(at), summed([]), True) for at, card in enumerate(pool.cards) if scheme.accepts(pod, card)
        ]
        need = max(requests, key=lambda each: each.cards)
        is_hopeless = _Chooser(scheme.cores_exclude).choose(requests, empty) is None
        have = sum(chooser.copies(need, card) > 0 for card in (empty if is_hopeless else cards))
        holders = [holder for use in uses for holder, _ in use.holders] + [holder for holder, _ in unrecorded]
        return Refusal(
            Code.SHARE_TOO_LARGE if is_hopeless else Code.SHARES_IN_USE, scheme.name, have, need.cards, holders
        )
    if any(each.share != WHOLE for _, asked in unrecorded for each in asked):
        return cannot_tell(f"a pod there has a share from {scheme.name}, and no record says on which card")
    return Shares(annotations=simulated_record(grants))


def _without_whole_holders(uses: list[CardUse], unrecorded: list[tuple[Pod, list[ShareRequest]]]) -> list[CardUse]:
    """A pod that holds whole cards and names none has some of those that look empty. The largest are assumed."""
    held = sum(each.cards for _, asked in unrecorded for each in asked if each.share == WHOLE)
    empty = sorted((use for use in uses if use.card.healthy and not use.holders), key=lambda use: -use.card.memory)
    gone = {use.key for use in empty[:held]}
    return [use for use in uses if use.key not in gone]


class _Chooser:
    def __init__(self, cores_exclude: bool) -> None:
        self._cores_exclude = cores_exclude
        self.choices_left = _MAX_CHOICES

    def choose(self, requests: Sequence[ShareRequest], cards: list[_Card]) -> list[ShareGrant] | None:
        """Init containers run one at a time, so each needs room only beside the other pods."""
        grants = self._side_by_side([each for each in requests if not each.transient], cards)
        for request in (each for each in requests if each.transient) if grants is not None else ():
            own = {grant.card for grant in grants or ()}
            fitting = sorted(
                (c for c in cards if self.copies(request, c)), key=lambda c: (c.key not in own, c.is_empty)
            )
            if grants is None or len(fitting) < request.cards:
                return None
            grants += [ShareGrant(card.key, request.share, transient=True) for card in fitting[: request.cards]]
        return grants

    def copies(self, request: ShareRequest, card: _Card) -> int:
        """How many such shares the card has room for."""
        parts = card.card.parts(request.share)
        wants_all_cores = self._cores_exclude and request.share.cores == 100
        if (wants_all_cores or request.share == WHOLE) and not card.is_empty:
            return 0
        if self._cores_exclude and card.taken[CORES] >= 1:
            return 0
        return int(max(0, min(((1 - card.taken[name]) // part for name, part in parts.items() if part), default=1)))

    def _side_by_side(self, requests: Sequence[ShareRequest], cards: list[_Card]) -> list[ShareGrant] | None:
        if not requests:
            return []
        request = requests[0]
        # One share goes on the fullest card. Several go on the emptiest, which leaves room for the most such pods.
        sign = 1 if request.cards == 1 else -1
        fitting = [card for card in cards if self.copies(request, card)]
        fitting.sort(key=lambda card: (sign * self.copies(request, card), card.is_empty))
        for picks in _choices(fitting, request.cards):
            self.choices_left -= 1
            if self.choices_left < 0:
                return None
            after = {c.key: _Card(c.card, c.key, summed([c.taken, c.card.parts(request.share)]), False) for c in picks}
            rest = self._side_by_side(requests[1:], [after.get(card.key, card) for card in cards])
            if rest is not None:
                return [*(ShareGrant(card.key, request.share) for card in picks), *rest]
        return None


def _choices(cards: list[_Card], need: int) -> Iterator[list[_Card]]:
    """Each combination once, where cards in the same state are the same."""
    if not need:
        yield []
        return
    tried = set()
    for at, card in enumerate(cards[: max(0, len(cards) - need + 1)]):
        if (
            state := (card.card.memory, card.card.cores, card.card.tasks, card.is_empty, *card.taken.values())
        ) not in tried:
            tried.add(state)
            yield from ([card, *others] for others in _choices(cards[at + 1 :], need - 1))


def as_fraction(
    cluster: ClusterState, pod: Pod, request: ShareRequest, node: Node, best_room: int | None
) -> Shares | Refusal:
    """Units that are already reserved fill up first. A further one needs a reservation pod."""
    name = node.metadata.name
    if not node.units(kai.RESOURCE).healthy or cluster.inventory.shared_pool(name) or kai.has_mig_units(node):
        return Refusal(Code.RESOURCE_NOT_OFFERED, kai.RESOURCE)
    portion = kai.portion(request.share, node)
    if portion is None:
        return cannot_tell(f"the node has no label {kai.MEMORY_LABEL} to say how much memory its cards have")
    if portion > 1 or request.cards > node.units(kai.RESOURCE).healthy:
        return Refusal(
            Code.SHARE_TOO_LARGE, kai.NAME, 0 if portion > 1 else node.units(kai.RESOURCE).healthy, request.cards
        )
    reserved = reservations(cluster.snapshot, name)
    # One with no sharer is about to be deleted, unless it was made for this pod.
    own = [] if pod.spec.node_name or NEW in pod.metadata.name else kai.groups(pod)
    room = [
        (room_in(each), each.group)
        for each in reserved
        if each.exists and (each.sharers or each.group in own) and not each.placeholder.metadata.deletion_timestamp
    ]
    fresh = (group for at in count() if (group := f"{at}{NEW}") not in {each.group for each in reserved})
    unreserved = [next(fresh) for _ in range(min(request.cards, free_units(cluster, node)))]
    room = sorted(each for each in room if each[0] >= portion) + [(1, group) for group in unreserved]
    if len(room) < request.cards:
        holders = [
            pod for pod in cluster.snapshot.pods_by_node[name] if pod.may_use_devices() and not is_placeholder(pod)
        ]
        return Refusal(Code.SHARES_IN_USE, kai.NAME, len(room), request.cards, holders)
    if request.cards == 1:
        room.sort(key=lambda each: (each[1] not in own, int(1000 * each[0]) != best_room))
    else:
        room.sort(key=lambda each: (each[1] not in own, -each[0]))
    groups = [group for _, group in room[: request.cards]]
    placeholders = tuple(kai.reservation(name, group) for group in groups if group in unreserved)
    return Shares(labels=kai.group_labels(groups), placeholders=placeholders)


def has_lost_reservation(snapshot: Snapshot, node: str) -> bool:
    """Whether pods share a card there that the kubelet takes for free."""
    reserved = reservations(snapshot, node) if node in snapshot.fractional_pods_by_node else ()
    return any(kai.groups(pod) for each in reserved if not each.exists for pod, _ in each.sharers)


def room_in(reservation: Reservation) -> Exact:
    """A sharer whose part cannot be known is taken to use all of the unit."""
    return 1 - sum(part or 1 for _, part in reservation.sharers)


def free_units(cluster: ClusterState, node: Node) -> int:
    """Without those that fractions still use although their reservation pod has gone."""
    lost = sum(not each.exists for each in reservations(cluster.snapshot, node.metadata.name))
    return max(0, cluster.free_milli(node, kai.RESOURCE) // 1000 - lost)
