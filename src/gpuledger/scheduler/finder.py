"""The best node for one pod. Placement decides whether it fits there; this decides where to ask first."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.ledger.wording import listing, plural
from gpuledger.placement.applicant import Applicant, Survey, shape_key
from gpuledger.placement.funnel import STEPS
from gpuledger.placement.reasons import reasons
from gpuledger.placement.verdicts import Placement, Refusal
from gpuledger.policy.queues import CPU, GPU, Hold
from gpuledger.policy.quota import Job
from gpuledger.scheduler.board import Board
from gpuledger.scheduler.plan import NO_ROOM, Settings
from gpuledger.scheduler.ranking import Ranking, Score

# Some of the board's nodes, or None for all.
Area: TypeAlias = frozenset[str] | None
_Refusals: TypeAlias = dict[str, tuple[int, Refusal]]

# Refusals that hold until the node itself changes.
_OF_DEVICES = frozenset({*STEPS, "no-device-of-class", "too-few-devices", "requests-compete"})
_OF_NODES = frozenset(
    {"node-selector", "node-affinity", "node-taint", "cordoned", "host-port"}
    | {"resource-in-use", "resource-too-small", "resource-not-offered"}
)
# Refusals that a pod's leaving that node can lift.
_CURABLE = frozenset(
    {"resource-in-use", "host-port", "disk-in-use", "volume-limit", "pod-anti-affinity", "repelled", "topology-spread"}
    | {"devices-in-use", "capacity-in-use", "partition-conflict", "requests-compete", "constraint"}
)
_MOST_REASONS = 2


@dataclass(eq=False)
class Shape:
    """What is known about all pods that fit in the same places."""

    first: Applicant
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
                    Applicant(self._board.world, pod), self._board.roster.asks[ref][GPU] > 0, shared
                )
            self._shape_of[ref] = self._shapes[key]
        return self._shape_of[ref]

    def applicant(self, pod: Pod) -> Applicant:
        return self.shape(pod).first.again(pod)

    def is_closed(self, shape: Shape, node: str) -> bool:
        """To this kind of pod, however much room it has."""
        board = self._board
        is_others = node in board.dual or board.world.inventory.shared_pool(node) is not None
        return (is_others and shape.wants_gpus) or (node in board.kept and shape.first.pod.may_use_devices())

    def put(self, job: Job, pod: Pod, area: Area, skip: Collection[str] = ()) -> Hold | bool:
        """Place the pod on the best node. False if there is no room, and a Hold if its queue cannot pay for any."""
        board, shape, applicant = self._board, self.shape(pod), self.applicant(pod)
        if applicant.refusal:
            return False
        if area not in shape.rankings:
            shape.rankings[area] = Ranking(board, board.nodes if area is None else area, partial(self._score, shape))
        ranking = shape.rankings[area]
        too_dear: dict[Hashable, Hold] = {}
        for name in ranking:
            if name in skip or board.rooms[name].kind in too_dear or self.is_closed(shape, name):
                ranking.put_back(name)
                continue
            verdict = self.verdict(shape, applicant, name)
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
            elif hold := self.pay(job, applicant, verdict):
                too_dear[board.rooms[name].kind] = hold
            else:
                return True
        return next(iter(too_dear.values()), False)

    def pay(self, job: Job, applicant: Applicant, placement: Placement) -> Hold | None:
        """Place a pod, unless what it turns out to cost is more than its queue may have."""
        board, mark, before = self._board, self._board.mark(), dict(job.queue.used)
        board.place(job, applicant, placement)
        cost = {resource: amount - before.get(resource, 0) for resource, amount in job.queue.used.items()}
        if hold := job.refusal(cost, charged=True):
            board.undo(mark)
        return hold

    def verdict(self, shape: Shape, applicant: Applicant, name: str) -> Placement | Refusal:
        board, node = self._board, self._board.nodes[name]
        verdict = self._known(shape, name) or applicant.neighbours.check(node) or applicant.try_node(node)
        if isinstance(verdict, Refusal) and not verdict.fatal:
            if verdict.code in _OF_NODES:
                is_for_devices = verdict.code.startswith("resource-") and "/" in str(verdict.subject)
                (shape.short_of_devices if is_for_devices else shape.refused)[name] = board.versions[name], verdict
            elif verdict.code in _OF_DEVICES and self._known(shape, name) is None and not board.world.reaches_far(name):
                shape.short_of_devices[name] = board.versions[name], verdict
        return verdict

    def could_be_cleared(self, pod: Pod, name: str) -> bool:
        verdict = self.verdict(self.shape(pod), self.applicant(pod), name)
        return not isinstance(verdict, Refusal) or verdict.code in _CURABLE

    def explain(self, pod: Pod, area: Area, occasion: Hashable) -> Hold:
        """In the words of `why`. They are worked out once for each shape and occasion."""
        board, shape = self._board, self.shape(pod)
        if occasion not in shape.explained:
            applicant, refused, fitting = self.applicant(pod), {}, []
            for name in sorted(board.nodes if area is None else area):
                verdict = applicant.refusal or self.verdict(shape, applicant, name)
                if isinstance(verdict, Refusal):
                    refused[name] = verdict
                else:
                    fitting.append(name)
            lines = []
            if kept := [name for name in fitting if name in board.kept]:
                lines.append(f"The room on {listing(kept)} is kept for {board.kept[kept[0]]}.")
            if dual := [name for name in fitting if name in board.dual]:
                lines.append(f"No GPU is given out on {listing(dual)}, where a plugin and DRA both offer the cards.")
            if shared := [name for name in fitting if board.world.inventory.shared_pool(name)]:
                lines.append(f"No GPU is given out on {listing(shared)}, where another scheduler shares out the cards.")
            if refused or applicant.refusal:
                found = reasons(applicant, Survey({}, refused))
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
        free_cpu = board.world.free_milli(node, CPU)
        if shape.wants_gpus:
            fill = (-float(room.free / (room.cards or 1)) if self._settings.spread_gpus else float(room.free)), free_cpu
        else:
            cpus = node.allocatable[CPU].milli if CPU in node.allocatable else 0
            # A pod that wants no GPU leaves the CPUs of GPU nodes to those that do, if it can.
            fill = room.cards > 0, -free_cpu * 10**6 // (cpus or 1) if self._settings.spread_cpus else free_cpu
        return shape.ranks.get((name, board.versions[name]), 0), unwelcome, -liking, *fill
