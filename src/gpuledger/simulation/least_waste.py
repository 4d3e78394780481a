"""Nodes in order of how little a pod there would take from what the usual requests could still use.

Only a few nodes from each end of each bucket are scored at a time, so the cost of a pod grows neither with the cluster
nor with the number of shapes. Every node that could take the pod comes up in the end.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from itertools import islice

from gpuledger.cluster.pods import Pod, PodSpec
from gpuledger.placement.node_filters import check_selection, check_taints
from gpuledger.placement.pod_request import PodRequest
from gpuledger.simulation.headroom import CARD
from gpuledger.simulation.node_index import Bucket, IndexedNode, NodeIndex, Seniority, TierBuckets, Vacancy
from gpuledger.simulation.preferences import dislike
from gpuledger.simulation.profiles import SchedulerProfile
from gpuledger.simulation.request_mix import PodSize, RequestMix
from gpuledger.simulation.requests import Area
from gpuledger.simulation.shapes import PodShape
from gpuledger.simulation.state import SimulationState

# Buckets of cards in use that are looked at in one round.
_PARTIAL_BUCKETS = 8
_MOST_INDEXES = 200
# An empty node is taken only if that saves this much over one of its size that is in use, in thousandths of a card.
# Else a cluster with room to spare would have a few pods on every node, and no node could be removed.
_COST_OF_OPENING = 90


class LeastWaste:
    """For the pods of one scheduler."""

    def __init__(self, state: SimulationState, profile: SchedulerProfile, successors: Iterable[Pod]) -> None:
        self._state, self._profile = state, profile
        self._mix = RequestMix(state, profile.name, successors)
        self._by_version: dict[int, IndexedNode] = {}
        self._indexes: dict[Hashable, NodeIndex] = {}
        # Pods that many nodes refuse get an index without those, once passing over them has cost as much as making one.
        self._narrowed: dict[Hashable, NodeIndex] = {}
        self._passed_over: Counter[Hashable] = Counter()
        self._has_soft_taints = any(
            taint.effect == "PreferNoSchedule" for node in state.snapshot.nodes.values() for taint in node.spec.taints
        )

    def nodes(
        self, shape: PodShape, request: PodRequest, area: Area, is_short: Callable[[str], bool], among: Iterable[str]
    ) -> Iterator[str]:
        """`is_short` tells the nodes that are known to lack the devices. `among` has all that are worth asking now."""
        state, spec, rules = self._state, request.pod.spec, request.neighbours
        has_taste = spec.affinity.node_affinity.preferred or self._has_soft_taints or state.added
        taste = (spec.affinity.node_affinity.preferred, spec.tolerations) if has_taste else None
        key = taste, area, shape if state.is_lazy else None
        if key not in self._indexes:
            if len(self._indexes) > _MOST_INDEXES:
                self._indexes.clear()
            read = partial(self._read_for, spec) if taste else self._read
            self._indexes[key] = NodeIndex(state, read, among, area)
        refusers = key, shape.filter_key, rules.repelling_terms()
        index = self._narrowed.get(refusers) or self._indexes[key]
        index.update()
        is_narrowed = refusers in self._narrowed
        if not is_narrowed and self._passed_over[refusers] > 2 * len(index.nodes):
            if len(self._narrowed) > _MOST_INDEXES:
                self._narrowed, self._passed_over = {}, Counter()
            index = self._narrowed[refusers] = index.copy()
            is_narrowed = True
        nodes, has_rules = state.snapshot.nodes, any(refusers[2])
        is_picky = spec.node_name or spec.node_selector or spec.affinity.node_affinity.required
        asked: dict[str, bool] = {}

        def takes(name: str) -> bool:
            """Until it has been handed out."""
            if name not in asked:
                node, label = nodes[name], ""
                is_out = (
                    (is_picky and check_selection(spec, node))
                    or is_short(name)
                    or (node.spec.taints and check_taints(spec, node))
                    or (has_rules and (label := rules.repelling_key(node)))
                )
                asked[name] = not is_out
                if is_out and is_narrowed:
                    index.drop(name, label)
                elif is_out:
                    self._passed_over[refusers] += 1
            return asked[name]

        size = shape.size
        for _, tier in sorted(index.tiers.items()):
            seem_large = [each for (whole, *_), each in tier.whole.items() if each and whole * CARD >= size.gpu]
            # What is free proves nothing: a pod may tolerate a tainted card, or use cards that are not the node's.
            others = (each for (whole, *_), each in tier.whole.items() if each and whole * CARD < size.gpu)
            for whole, partly_used in ((seem_large, self._partly_used(tier, size.gpu)), (others, iter(()))):
                for name in self._best_first(whole, partly_used, size, takes):
                    if asked[name]:
                        asked[name] = False
                        yield name

    def room_on_best_card(self, name: str, size: PodSize) -> int | None:
        """For a share of one card, what is free of the card that it should go on."""
        node = self._read(name) if 0 < size.gpu < CARD else None
        return self._loss(node.vacancy, size)[1] if node else None

    def _best_first(
        self, whole: Iterable[Bucket], partly_used: Iterator[Bucket], size: PodSize, takes: Callable[[str], bool]
    ) -> Iterator[str]:
        # A pod that needs little CPU wastes least where little is left, and one that needs much where there is most.
        ends = [each.with_room(size, takes, tightest_first=end) for each in whole for end in (True, False)]
        with_room = (each for each in partly_used if next(each.with_room(size, takes, tightest_first=False), None))
        while True:
            for each in islice(with_room, _PARTIAL_BUCKETS):
                ends += [each.with_room(size, takes, tightest_first=end) for end in (True, False)]
            drawn = [(found, end) for end in ends if (found := next(end, None))]
            if not drawn:
                return
            ends, shortlist = [end for _, end in drawn], {found for found, _ in drawn}
            yield from self._ranked(shortlist, size)

    def _partly_used(self, tier: TierBuckets, gpu: int) -> Iterator[Bucket]:
        if not 0 < gpu < CARD:
            return iter(())
        if gpu not in tier.orders or tier.orders[gpu][0] != len(tier.partial):
            keys = [key for key in tier.partial if key[0] >= gpu]
            keys.sort(key=lambda key: (self._mix.loss_on_card(key[1], key[0], gpu), key))
            tier.orders[gpu] = len(tier.partial), keys
        return filter(None, map(tier.partial.__getitem__, tier.orders[gpu][1]))

    def _ranked(self, shortlist: Iterable[tuple[Vacancy, Seniority]], size: PodSize) -> list[str]:
        """Among equals the fullest node wins. A pod that wants no GPU keeps off GPU nodes if it can."""
        losses = [(self._loss(vacancy, size)[0], vacancy, node) for vacancy, node in shortlist]
        least_in_use: dict[int, float] = {}
        for loss, vacancy, _ in losses:
            if not _is_empty(vacancy.cards, vacancy.size) and loss < least_in_use.get(vacancy.size, math.inf):
                least_in_use[vacancy.size] = loss
        scores = []
        for loss, (cpu, _, cards, _, count, _), node in losses:
            if _is_empty(cards, count) and least_in_use.get(count, math.inf) <= loss + _COST_OF_OPENING:
                loss += _COST_OF_OPENING
            scores.append((round(loss, 3), count > 0 and not size.gpu, sum(cards), cpu, node))
        return [name for *_, (_, _, name) in sorted(scores)]

    def _loss(self, vacancy: Vacancy, size: PodSize) -> tuple[float, int | None]:
        """The worth that the node would lose, and for a share, what is free of the card on which that is least."""
        cpu, memory, cards, suitability, _, before = vacancy
        gpu, cpu_left, memory_left, worth = size.gpu, cpu - size.cpu, memory - size.memory, self._mix.worth
        if not 0 < gpu < CARD or not cards or cards[-1] < gpu:
            left = cards[: max(0, len(cards) - gpu // CARD)]
            return before - worth(suitability, left, cpu_left, memory_left), None
        best = None
        for at in range(bisect_left(cards, gpu), len(cards)):
            if not at or cards[at] != cards[at - 1]:
                rest = (cards[at] - gpu,) if cards[at] > gpu else ()
                left = tuple(sorted(cards[:at] + rest + cards[at + 1 :]))
                loss = before - worth(suitability, left, cpu_left, memory_left)
                if best is None or loss < best[0] - 1e-6:
                    best = loss, cards[at]
        return best or (0, None)

    def _read(self, name: str) -> IndexedNode | None:
        state = self._state
        if (node := state.snapshot.nodes.get(name)) is None:
            return None
        if (found := self._by_version.get(version := state.versions[name])) is None:
            if self._profile.excludes(node):
                return None
            room, suitability, is_new = state.headroom(name), self._mix.suitability(name), name in state.added
            cpu, memory = (state.cluster.free_milli(node, each) for each in ("cpu", "memory"))
            cards, size = room.free_cards, round(room.cards)
            worth = self._mix.worth(suitability, cards, cpu, memory)
            vacancy = Vacancy(cpu, memory, cards, suitability, size, worth)
            seniority = is_new, "" if is_new else node.metadata.creation_timestamp, name
            found = self._by_version[version] = IndexedNode((0, 0), vacancy, seniority)
        return found

    def _read_for(self, spec: PodSpec, name: str) -> IndexedNode | None:
        found = self._read(name)
        return found and found._replace(tier=dislike(spec, self._state.snapshot.nodes[name]))


def _is_empty(cards: tuple[int, ...], size: int) -> bool:
    return len(cards) == size > 0 and cards[0] == CARD
