"""`defrag`: the fewest moves that make room for a waiting pod or workload, or for a manifest."""

from collections.abc import Sequence
from functools import partial
from itertools import islice, product

from gpuledger.cluster.owners import pods_of
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import UNBOUND
from gpuledger.ledger.books import Books
from gpuledger.ledger.wording import listing
from gpuledger.placement.reasons import Reason, cannot_tell_reason
from gpuledger.placement.verdicts import Code
from gpuledger.policy.budgets import Budgets
from gpuledger.policy.denials import denied
from gpuledger.policy.moving import cost_of_moving
from gpuledger.simulation.admission import Admission
from gpuledger.simulation.applying import applied
from gpuledger.simulation.backlog import Waiter, waiter_of
from gpuledger.simulation.consolidation import Consolidation, Consolidator, Move
from gpuledger.simulation.judging import Judge
from gpuledger.simulation.profiles import DEFAULT_PROFILES, SchedulerProfile
from gpuledger.simulation.requests import GangRequest, Placed, Refused
from gpuledger.simulation.simulation import Simulation
from gpuledger.simulation.starting import admit_all, arrive, stopped_at
from gpuledger.views.fit import PodPlacement, placements_of
from gpuledger.views.gaps import gaps_of_placement
from gpuledger.views.result import Result
from gpuledger.views.what_if import PodMove
from gpuledger.workloads.gangs import gang_around
from gpuledger.workloads.manifest import Manifest
from gpuledger.workloads.shapes import WorkloadShape
from gpuledger.workloads.subjects import find_subject

# Pairs of a shape of waiting pod and a cleared node, in the look for a pod that would take the room.
_MOST_RIVALS_TRIED = 2000


class Defrag(Result, frozen=True, kw_only=True):
    # None where no plan was found and one may exist.
    possible: bool | None
    moves: list[PodMove]
    # False where a plan with fewer moves may exist.
    is_fewest: bool
    placements: list[PodPlacement]
    # Why no moves help.
    reasons: list[Reason]


def defrag(
    books: Books, name: str, *, namespace: str = "default", profiles: Sequence[SchedulerProfile] = DEFAULT_PROFILES
) -> Defrag:
    """For a pod with the rest of its gang, or for all that waits of a workload."""
    snapshot = books.snapshot
    subject = find_subject(snapshot, name, namespace)
    pod = subject.obj if isinstance(subject.obj, Pod) else None
    waiter = waiter_of(snapshot, subject, pods_of(snapshot, subject.identity))
    waiter = Waiter([] if pod.spec.node_name else [pod]) if pod else waiter
    planner = _Planner(books, profiles, waiter.samples)
    with planner.simulation.trial():
        judge = Judge(planner.simulation, waiter.pods, brief=False, sees_finished=not books.follows)
        judge.hold_nominated(waiter.samples)
        found = judge.claim(waiter, planner.admission, is_one_pod=pod is not None)
        if isinstance(found, Reason):
            return planner.refusal([found])
        return planner.plan(*found)


def defrag_for(books: Books, manifest: Manifest, *, profiles: Sequence[SchedulerProfile] = DEFAULT_PROFILES) -> Defrag:
    with applied(books, [manifest]) as file:
        planner = _Planner(file.books, profiles, file.samples, manifest)
        with planner.simulation.trial():
            if denial := file.make_way(planner.admission):
                return planner.refusal([denial])
            priority = min((pod.spec.priority or 0 for pod in file.samples), default=0)
            planner.simulation.hold_nominated(lambda other: (other.spec.priority or 0) >= priority)
            return planner.plan(GangRequest([]), file.shapes)


class _Planner:
    def __init__(
        self, books: Books, profiles: Sequence[SchedulerProfile], pods: list[Pod], manifest: Manifest | None = None
    ) -> None:
        # Any pod may be moved, and must then be let in again by its own scheduler's queue.
        of_each_scheduler = {pod.spec.scheduler_name: pod for pod in (*books.snapshot.pods.values(), *pods)}
        self.simulation = Simulation.for_pods(books, profiles, of_each_scheduler.values(), lazy=False)
        self.admission = Admission(self.simulation)
        self._unread = [gap.message for gap in manifest.gaps] if manifest else []
        self._gaps = gaps_of_placement(self.simulation, pods, with_admission=manifest is not None) + self._unread
        self._gaps += [gap.message for gap in books.snapshot.gaps if gap.kind == "PodDisruptionBudget"]
        self._warnings = self._gaps + (manifest.warnings if manifest else [])

    def plan(self, waiting: GangRequest, shapes: Sequence[WorkloadShape]) -> Defrag:
        simulation, admitted = self.simulation, admit_all(self.admission, shapes, set())
        if isinstance(admitted, Reason):
            return self.refusal([admitted])
        _, new, doubts = arrive(simulation, shapes, admitted)
        doubts += ["a DaemonSet's pods each have their node" for each in shapes if each.kind == "DaemonSet"]
        if doubts := doubts + (["part of the manifest could not be read"] if self._unread else []):
            return self.refusal([cannot_tell_reason(doubts[0])])
        request = GangRequest.all_of([each for each in (waiting, new) if each.pods] or [waiting])
        found = simulation.place(request)
        if isinstance(found, Placed):
            return self._success(placements_of(simulation, request.pods), Consolidation([], True, ""))
        reasons = stopped_at(simulation, found).reasons
        if not isinstance(found, Refused) or found.refusal.code != Code.SHORTFALL:
            return self.refusal(reasons)
        snapshot, mark = simulation.snapshot, simulation.mark()
        plan = Consolidator(simulation, partial(cost_of_moving, snapshot), Budgets(snapshot)).make_room(request)
        if plan.moves is not None:
            placements = placements_of(simulation, request.pods)
            simulation.undo(mark)
            moves = self._in_order(plan.moves)
            self._warn_of_rivals(
                request.pods, {each.node for each in placements} & {e.pod.spec.node_name for e in moves}
            )
            return self._success(placements, plan._replace(moves=moves))
        if not plan.is_proven:
            return self.refusal(
                [cannot_tell_reason("no plan was found, and not every set of moves was tried"), *reasons]
            )
        budget = [denied(Code.SHORTFALL, f"Some pods must stay, because {plan.obstacle}")] if plan.obstacle else []
        return self.refusal(budget + reasons)

    def refusal(self, reasons: list[Reason]) -> Defrag:
        return Defrag(
            complete=not self._gaps,
            warnings=self._warnings,
            possible=None if reasons[0].code == Code.CANNOT_TELL else False,
            moves=[],
            is_fewest=False,
            placements=[],
            reasons=reasons,
        )

    def _in_order(self, moves: list[Move]) -> list[Move]:
        """Each after those that make room for it. They are made in the simulation, which has none of them yet."""
        simulation, sources = self.simulation, {move.pod.spec.node_name for move in moves}
        done, left = list[Move](), moves
        while left:
            stuck = []
            for move in left:
                mark = simulation.mark()
                simulation.evict(move.pod)
                refusal = simulation.finder.place_on(simulation.unbound(move.pod), move.to)
                if refusal and move.to in sources:
                    simulation.undo(mark)
                    stuck.append(move)
                else:
                    done.append(move)
            if len(stuck) == len(left):
                names = listing(str(move.pod.ref) for move in stuck)
                self._warnings.append(f"{names} need the room that one another leave, so evict them together")
                for move in stuck:
                    simulation.evict(move.pod)
                for move in stuck:
                    simulation.finder.place_on(simulation.unbound(move.pod), move.to)
                break
            left = stuck
        return done + left

    def _warn_of_rivals(self, pods: Sequence[Pod], cleared: set[str]) -> None:
        """Nothing holds the room for `pods`: a scheduler gives it to the first in line, by priority and then by age."""

        def turn(pod: Pod) -> tuple[int, bool, str]:
            return -(pod.spec.priority or 0), not pod.metadata.creation_timestamp, pod.metadata.creation_timestamp

        simulation, snapshot = self.simulation, self.simulation.snapshot
        own, first = {pod.ref for pod in pods}, min(map(turn, pods))
        waiting = (pod for pod in snapshot.pods_by_node[UNBOUND] if not pod.metadata.deletion_timestamp)
        ahead = sorted((pod for pod in waiting if pod.ref not in own and turn(pod) < first), key=turn)
        shapes = {simulation.finder.key(pod): pod for pod in reversed(ahead[:_MOST_RIVALS_TRIED])}
        rivals = (pod for pod in sorted(shapes.values(), key=turn) if not gang_around(snapshot, pod))
        for pod, name in islice(product(rivals, sorted(cleared)), _MOST_RIVALS_TRIED):
            if simulation.finder.shape(pod).gpus and not simulation.finder.place_on(pod, name):
                self._warnings.append(f"{pod.ref} is ahead in line, and may take the room on {name} first")
                return

    def _success(self, placements: list[PodPlacement], plan: Consolidation) -> Defrag:
        return Defrag(
            complete=not self._gaps,
            warnings=self._warnings,
            possible=True,
            moves=[PodMove(pod=str(pod.ref), source=pod.spec.node_name, to=to) for pod, to in plan.moves or ()],
            is_fewest=plan.is_proven,
            placements=placements,
            reasons=[],
        )
