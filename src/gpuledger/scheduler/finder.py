"""The best node for one pod. Placement decides whether it fits there; this decides where to ask first."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.ledger.wording import listing, plural
from gpuledger.placement.funnel import STEPS
from gpuledger.placement.pod_request import PodRequest, Survey, shape_key
from gpuledger.placement.reasons import reasons
from gpuledger.placement.verdicts import Code, Placement, Refusal
from gpuledger.policy.queues import CPU, GPU, Hold
from gpuledger.policy.quota import QueuedGang
from gpuledger.scheduler.board import Board
from gpuledger.scheduler.plan import NO_ROOM, Settings
from gpuledger.scheduler.ranking import Ranking, Score

# Some of the board's nodes, or None for all.
Area: TypeAlias = frozenset[str] | None
_Refusals: TypeAlias = dict[str, tuple[int, Refusal]]

# Refusals that hold until the node itself changes.
_OF_DEVICES = frozenset({*STEPS, Code.NO_DEVICE_OF_CLASS, Code.TOO_FEW_DEVICES, Code.REQUESTS_COMPETE})
_OF_NODES = frozenset(
    {Code.NODE_SELECTOR, Code.NODE_AFFINITY, Code.NODE_TAINT, Code.CORDONED, Code.HOST_PORT}
    | {Code.RESOURCE_IN_USE, Code.RESOURCE_TOO_SMALL, Code.RESOURCE_NOT_OFFERED}
)
# Refusals that a pod's leaving that node can lift.
_CURABLE = frozenset(
    {
        Code.RESOURCE_IN_USE,
        Code.HOST_PORT,
        Code.DISK_IN_USE,
        Code.VOLUME_LIMIT,
        Code.POD_ANTI_AFFINITY,
        Code.REPELLED,
        Code.TOPOLOGY_SPREAD,
    }
    | {Code.DEVICES_IN_USE, Code.CAPACITY_IN_USE, Code.PARTITION_CONFLICT, Code.REQUESTS_COMPETE, Code.CONSTRAINT}
)
_MOST_REASONS = 2


@dataclass(eq=False)
class Shape:
    """What is known about all pods that fit in the same places."""

    first: PodRequest
    wants_gpus: bool
    # Each with the version of the node. The first is shared with all shapes that want the same devices.
    short_of_devices: _Refusals
    refused: _Refusals = field(default_factory=dict)
    # How far down its lists of alternatives the pod would have to go on each node.
    ranks: dict[tuple[str, int], int] = field(default_factory=dict)
    rankings: dict[Area, Ranking] = field(default_factory=dict)
    explained: dict[Hashable, str] = field(default_factory=dict)


class Finder:
    def __init__(self, board: Board, settings: Settings) -> None:
        self._board = board
        self._settings = settings
        self._shapes: dict[Hashable, Shape] = {}
        self._shape_of: dict[Ref, Shape] = {}
        self._short_of_devices: dict[str, _Refusals] = {}

    def shape(self, pod: Pod) -> Shape:
        ref = pod.ref
        if ref not in self._shape_of:
            key = shape_key(self._board.snapshot, pod)
            if key not in self._shapes:
                shared = self._short_of_devices.setdefault(key[0], {})
                self._shapes[key] = Shape(
                    PodRequest(self._board.cluster, pod), self._board.roster.asks[ref][GPU] > 0, shared
                )
            self._shape_of[ref] = self._shapes[key]
        return self._shape_of[ref]

    def pod_request(self, pod: Pod) -> PodRequest:
        return self.shape(pod).first.again(pod)

    def is_closed(self, shape: Shape, node: str) -> bool:
        """To this kind of pod, however much room it has."""
        board = self._board
        is_others = node in board.dual or board.cluster.inventory.shared_pool(node) is not None
        return (is_others and shape.wants_gpus) or (node in board.kept and shape.first.pod.may_use_devices())

    def put(self, job: QueuedGang, pod: Pod, area: Area, skip: Collection[str] = ()) -> Hold | bool:
        """Place the pod on the best node. False if there is no room, and a Hold if its queue cannot pay for any."""
        board, shape, pod_request = self._board, self.shape(pod), self.pod_request(pod)
        if pod_request.refusal:
            return False
        if area not in shape.rankings:
            shape.rankings[area] = Ranking(board, board.nodes if area is None else area, partial(self._score, shape))
        ranking = shape.rankings[area]
        too_dear: dict[Hashable, Hold] = {}
        for name in ranking:
            if name in skip or board.rooms[name].kind in too_dear or self.is_closed(shape, name):
                ranking.put_back(name)
                continue
            verdict = self.verdict(shape, pod_request, name)
            if isinstance(verdict, Refusal):
                if self._known(shape, name) is None:
                    ranking.put_back(name)
                if verdict.fatal:
                    return False
                continue
            rank, state = sum(sum(grant.ranks) for grant in verdict.grants), (name, board.versions[name])
            if rank > shape.ranks.get(state, 0):
                shape.ranks[state] = rank
                ranking.rescore(name)
            elif hold := self.pay(job, pod_request, verdict):
                too_dear[board.rooms[name].kind] = hold
            else:
                return True
        return next(iter(too_dear.values()), False)

    def pay(self, job: QueuedGang, pod_request: PodRequest, placement: Placement) -> Hold | None:
        """Place a pod, unless what it turns out to cost is more than its queue may have."""
        board, mark, before = self._board, self._board.mark(), dict(job.queue.used)
        board.place(job, pod_request, placement)
        cost = {resource: amount - before.get(resource, 0) for resource, amount in job.queue.used.items()}
        if hold := job.refusal(cost, charged=True):
            board.undo(mark)
        return hold

    def verdict(self, shape: Shape, pod_request: PodRequest, name: str) -> Placement | Refusal:
        board, node = self._board, self._board.nodes[name]
        verdict = self._known(shape, name) or pod_request.neighbours.check(node) or pod_request.try_node(node)
        if isinstance(verdict, Refusal) and not verdict.fatal:
            if verdict.code in _OF_NODES:
                is_for_devices = verdict.code.startswith("resource-") and "/" in str(verdict.subject)
                (shape.short_of_devices if is_for_devices else shape.refused)[name] = board.versions[name], verdict
            elif (
                verdict.code in _OF_DEVICES and self._known(shape, name) is None and not board.cluster.reaches_far(name)
            ):
                shape.short_of_devices[name] = board.versions[name], verdict
        return verdict

    def could_be_cleared(self, pod: Pod, name: str) -> bool:
        verdict = self.verdict(self.shape(pod), self.pod_request(pod), name)
        return not isinstance(verdict, Refusal) or verdict.code in _CURABLE

    def explain(self, pod: Pod, area: Area, occasion: Hashable) -> Hold:
        """In the words of `why`. They are worked out once for each shape and occasion."""
        board, shape = self._board, self.shape(pod)
        if occasion not in shape.explained:
            pod_request, refused, fitting = self.pod_request(pod), {}, []
            for name in sorted(board.nodes if area is None else area):
                verdict = pod_request.refusal or self.verdict(shape, pod_request, name)
                if isinstance(verdict, Refusal):
                    refused[name] = verdict
                else:
                    fitting.append(name)
            lines = []
            if kept := [name for name in fitting if name in board.kept]:
                lines.append(f"The room on {listing(kept)} is kept for {board.kept[kept[0]]}.")
            if dual := [name for name in fitting if name in board.dual]:
                lines.append(f"No GPU is given out on {listing(dual)}, where a plugin and DRA both offer the cards.")
            if shared := [name for name in fitting if board.cluster.inventory.shared_pool(name)]:
                lines.append(f"No GPU is given out on {listing(shared)}, where another scheduler shares out the cards.")
            if refused or pod_request.refusal:
                found = reasons(pod_request, Survey({}, refused))
                lines += [reason.message for reason in found[:_MOST_REASONS]]
            if board.unfenced:
                lines.append(f"No taint fences off {listing(board.unfenced)}, so nothing is placed there.")
            if not board.nodes:
                lines.append(f"This scheduler has none of the cluster's {plural(len(board.snapshot.nodes), 'node')}.")
            shape.explained[occasion] = " ".join(lines)
        return Hold(NO_ROOM, shape.explained[occasion])

    def _known(self, shape: Shape, name: str) -> Refusal | None:
        version = self._board.versions[name]
        for known in (shape.refused.get(name), shape.short_of_devices.get(name)):
            if known and known[0] == version:
                return known[1]
        return None

    def _score(self, shape: Shape, name: str) -> Score | None:
        """Lower is better."""
        if self._known(shape, name):
            return None
        board, spec = self._board, shape.first.pod.spec
        node, room = board.nodes[name], board.rooms[name]
        unwelcome = sum(
            taint.effect == "PreferNoSchedule" and not any(each.tolerates(taint) for each in spec.tolerations)
            for taint in node.spec.taints
        )
        preferences = spec.affinity.node_affinity.preferred
        liking = sum(each.weight for each in preferences if each.preference.matches(name, node.metadata.labels))
        free_cpu = board.cluster.free_milli(node, CPU)
        if shape.wants_gpus:
            fill = (-float(room.free / (room.cards or 1)) if self._settings.spread_gpus else float(room.free)), free_cpu
        else:
            cpus = node.allocatable[CPU].milli if CPU in node.allocatable else 0
            # A pod that wants no GPU leaves the CPUs of GPU nodes to those that do, if it can.
            fill = room.cards > 0, -free_cpu * 10**6 // (cpus or 1) if self._settings.spread_cpus else free_cpu
        return shape.ranks.get((name, board.versions[name]), 0), unwelcome, -liking, *fill
