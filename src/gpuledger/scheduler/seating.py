"""Place several pods of a gang, all or none, inside the topology domains that it asks for."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from gpuledger.cluster.links import claims_of
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.scheduling import Topology, TopologyConstraint
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.policy.queues import CPU, GPU, Hold
from gpuledger.policy.quota import QueuedGang
from gpuledger.scheduler.board import Board
from gpuledger.scheduler.finder import Area, Finder
from gpuledger.scheduler.plan import NO_ROOM
from gpuledger.workloads.gang import Subgroup

# As `Finder.put`.
Put: TypeAlias = Callable[[QueuedGang, Pod, Area, Collection[str]], Hold | bool]


class Levels(NamedTuple):
    """Node labels."""

    required: str
    # Narrowest first.
    preferred: Sequence[str]


def levels_of(snapshot: Snapshot, constraint: TopologyConstraint) -> Levels:
    """A level that no Topology object lists is taken as a node label."""
    topology = snapshot.table(Topology).get(constraint.topology)
    levels = topology.spec.levels if topology else ()
    labels, aliases = (
        [each.node_label for each in levels],
        {each.alias: each.node_label for each in levels if each.alias},
    )
    required = aliases.get(constraint.required_topology_level, constraint.required_topology_level)
    preferred = aliases.get(constraint.preferred_topology_level, constraint.preferred_topology_level)
    if preferred not in labels:
        return Levels(required, [preferred] * bool(preferred))
    widest = labels.index(required) + 1 if required in labels else 0
    return Levels(required, labels[widest : labels.index(preferred) + 1][::-1])


class Seating:
    """One attempt. If it fails the board is as it was, and with `explains`, `hold` says why."""

    def __init__(
        self,
        board: Board,
        finder: Finder,
        job: QueuedGang,
        *,
        put: Put | None = None,
        avoid: frozenset[str] = frozenset(),
        explains: bool = False,
    ) -> None:
        self._board = board
        self._finder = finder
        self._job = job
        self._put = put or finder.put
        # A preference is no reason to evict anything.
        self._has_preferences = put is None
        self._avoid = avoid
        self._explains = explains
        self._wanted: dict[Ref, Pod] = {}
        self._most_placed = -1
        self._required = ""
        self.hold: Hold | None = None

    def seat(self, pods: Sequence[Pod]) -> bool:
        self._wanted = {pod.ref: pod for pod in pods}
        return self._seat_group(self._job.gang.root, self._job.gang.root.topology, None)

    def seat_at(self, pods: Sequence[Pod], nodes: Mapping[Ref, str]) -> bool:
        """Each on the node that was chosen for it earlier."""
        board, finder, mark = self._board, self._finder, self._board.mark()
        for pod in self._hardest_first(pods):
            name, pod_request = nodes.get(pod.ref, ""), finder.pod_request(pod)
            is_open = name in board.nodes and not (name in board.dual and finder.shape(pod).wants_gpus)
            verdict = pod_request.try_node(board.nodes[name]) if is_open and not pod_request.refusal else None
            if not isinstance(verdict, tuple) or finder.pay(self._job, pod_request, verdict):
                board.undo(mark)
                return False
        return True

    def _seat_group(self, group: Subgroup, constraint: TopologyConstraint, within: Area) -> bool:
        levels = levels_of(self._board.snapshot, constraint)
        apart = [child for child in group.children if _has_constraint(child)]
        theirs = {pod.ref for child in apart for pod in child.members()}
        is_root = group is self._job.gang.root
        pods = list(self._wanted.values()) if is_root else [p for p in group.members() if p.ref in self._wanted]
        if not pods:
            return True
        self._required = self._required or levels.required
        own = [pod for pod in pods if pod.ref not in theirs]
        for area in self._areas(group, pods, levels, within):
            mark = self._board.mark()
            if all(self._seat_group(each, each.topology, area) for each in apart) and self._seat_pods(own, area):
                return True
            self._board.undo(mark)
        if self.hold is None and self._explains:
            self.hold = Hold(NO_ROOM, f"No node that it could use has the label {self._required}, which it requires.")
        return False

    def _areas(self, group: Subgroup, pods: Sequence[Pod], levels: Levels, within: Area) -> Iterator[Area]:
        if not (levels.required or levels.preferred):
            yield within
            return
        board, active = self._board, self._board.active[self._job]
        there = {active[pod.ref].spec.node_name for pod in group.members() if pod.ref in active}
        need = board.roster.asked_by(pods)[GPU]
        for outer in self._domains(levels.required, within, there, need) if levels.required else [within]:
            for label in levels.preferred if self._has_preferences else ():
                yield from (each for each in self._domains(label, outer, there, need) if self._free(each) >= need)
            if levels.preferred and self._has_preferences and not there:
                # It must span several, so as few as it can.
                few: frozenset[str] = frozenset()
                for domain in sorted(self._domains(levels.preferred[0], outer, there, need), key=self._free)[::-1]:
                    few |= domain if self._free(few) < need else set()
                yield from [few] * bool(few)
            yield outer

    def _domains(self, label: str, within: Area, there: set[str], need: Exact) -> list[frozenset[str]]:
        """The tightest that seems large enough first, then the others from the roomiest down."""
        board, domains = self._board, []
        for _, nodes in sorted(board.snapshot.nodes_by_label(label).items()):
            names = {node.metadata.name for node in nodes}
            usable = frozenset(name for name in names if name in (board.nodes if within is None else within))
            if usable and (not there or there & names):
                domains.append((self._free(usable), usable))
        domains.sort(key=lambda each: (each[0] < need, abs(each[0] - need)))
        return [domain for _, domain in domains]

    def _free(self, area: Collection[str]) -> Exact:
        return sum([self._board.rooms[name].free for name in area])

    def _seat_pods(self, pods: Sequence[Pod], area: Area) -> bool:
        """Greedily. Then again with the pod that got stuck first, or with another start where that ties the rest."""
        board, order = self._board, self._hardest_first(pods)
        promoted = {self._finder.shape(pod) for pod in order[:1]}
        starts: set[str] = set(self._avoid)
        while True:
            mark = board.mark()
            stuck = next((pod for pod in order if not self._one(pod, area, starts if pod is order[0] else None)), None)
            if stuck is None:
                return True
            start = board.seats.get(order[0].ref)
            board.undo(mark)
            if start is None:
                return False
            shape = self._finder.shape(stuck)
            if self._ties_others(order[0]):
                starts.add(start.node)
            elif shape not in promoted:
                promoted.add(shape)
                order.sort(key=lambda pod: self._finder.shape(pod) is not shape)
            else:
                return False

    def _one(self, pod: Pod, area: Area, skip: Collection[str] | None) -> bool:
        outcome = self._put(self._job, pod, area, self._avoid if skip is None else skip)
        if outcome is not True and self._explains:
            placed = sum(ref in self._board.seats for ref in self._wanted)
            if placed > self._most_placed:
                self._most_placed, self.hold = placed, outcome or self._no_room(pod, area, placed)
        return outcome is True

    def _no_room(self, pod: Pod, area: Area, placed: int) -> Hold:
        gang, wanted = self._job.gang.key, len(self._wanted)
        where = f" under one value of {self._required}" if self._required else ""
        lead = f"It must be placed{where}. " if where else ""
        if wanted > 1:
            lead = f"{gang} needs {wanted} pods together{where}, and there is room for {placed}. "
        return Hold(NO_ROOM, lead + self._finder.explain(pod, area, (area, placed)).message)

    def _hardest_first(self, pods: Sequence[Pod]) -> list[Pod]:
        """Pods that want to be near others come after them."""
        asks = self._board.roster.asks
        return sorted(
            pods, key=lambda p: (bool(p.spec.affinity.pod_affinity.required), -asks[p.ref][GPU], -asks[p.ref][CPU])
        )

    def _ties_others(self, pod: Pod) -> bool:
        first = self._finder.shape(pod).first
        shares = any(
            link.shared and not (link.claim and link.claim.allocated) for link in claims_of(self._board.snapshot, pod)
        )
        return shares or bool(first.neighbours.near) or bool(first.volumes and first.volumes.has_unbound_shared_claim)


def _has_constraint(group: Subgroup) -> bool:
    topology = group.topology
    return bool(topology.required_topology_level or topology.preferred_topology_level) or any(
        map(_has_constraint, group.children)
    )
