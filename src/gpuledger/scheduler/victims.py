"""Find the fewest and cheapest evictions after which a claimant fits.

Nothing is evicted on a guess: the board is changed, and placement and the ledger say what that has freed.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.times import moment_of
from gpuledger.ledger.charges import Cards
from gpuledger.placement.verdicts import Placement
from gpuledger.policy.budgets import Budgets
from gpuledger.policy.queues import GPU, OVER_LIMIT, Amounts, Hold
from gpuledger.policy.quota import QueuedGang
from gpuledger.scheduler.board import Board
from gpuledger.scheduler.finder import Area, Finder
from gpuledger.scheduler.grounds import Grounds
from gpuledger.scheduler.ranking import Ranking, Score
from gpuledger.scheduler.seating import Seating
from gpuledger.scheduler.turns import Turn
from gpuledger.workloads.gang import GangKey

# Removals and placements spent on looking for needless victims across nodes, for one claimant.
_MOST_REVIEW_STEPS = 4000


class _Loss(NamedTuple):
    """What evicting one pod means. Lower is cheaper."""

    rank: int
    is_running: bool
    priority: int
    is_whole_gang: bool
    gpus: float
    # Less work is lost with a young pod.
    age_seconds: float
    ref: Ref
    pods: list[Pod]


class Victims:
    def __init__(self, board: Board, finder: Finder, untouchable: set[Ref], now: float) -> None:
        self.board = board
        self.finder = finder
        self.untouchable = untouchable
        self.now = now
        self.budgets = Budgets(board.snapshot)
        # What a disruption budget last had against a search.
        self.obstacle = ""
        self._held: dict[Ref, tuple[Cards, Amounts]] = {}
        self.rankings: dict[Hashable, Ranking] = {}
        self.estimates: dict[Hashable, dict[str, tuple[int, Score | None]]] = defaultdict(dict)
        self.hopeless: dict[Hashable, dict[str, int]] = defaultdict(dict)

    def make_room(self, turn: Turn, grounds: Grounds) -> list[Pod] | None:
        """On success the victims are off the board, and the claimant is on it."""
        if not grounds.is_open(self.board.roster.queues.by_name.values()):
            return None
        mark = self.board.mark()
        victims = _Search(self, turn, grounds).run()
        if victims is None:
            self.board.undo(mark)
        else:
            self.budgets.spend(victims)
        return victims

    @cached_property
    def _stages(self) -> dict[GangKey, list[QueuedGang]]:
        found = defaultdict(list)
        for job in self.board.roster.jobs:
            found[job.gang.key._replace(stage="")].append(job)
        return found

    def falling_with(self, job: QueuedGang, pod: Pod) -> list[Pod]:
        """An elastic pod goes alone. With one of the minimum goes the whole workload, since the rest is of no use."""
        root, active = job.gang.root, self.board.active[job]
        if job.gang.key.kind == "Pod":
            return [pod]
        # One that has room kept for it may not start for a long time, so it cannot stand in for this one.
        present = active.keys() - (active.keys() & self.untouchable & self.board.seats.keys())
        broken = (
            root.broken_without(pod.ref, present) if root.children else root if len(present) <= root.min_pods else None
        )
        if broken is root:
            stages = self._stages[job.gang.key._replace(stage="")]
            return [each for stage in stages for each in self.board.active[stage].values()]
        return [active[each.ref] for each in broken.members() if each.ref in active] if broken else [pod]

    def held_by(self, pod: Pod) -> Amounts:
        ref, cards, roster = pod.ref, self.board.cards_of(pod), self.board.roster
        known = self._held.get(ref)
        if known is None or known[0] != cards:
            known = self._held[ref] = cards, roster.sizes[ref] | roster.queues.of_cards(cards)
        return known[1]


class _Search:
    def __init__(self, shared: Victims, turn: Turn, grounds: Grounds) -> None:
        self._shared = shared
        self._board = shared.board
        self._finder = shared.finder
        self._turn = turn
        self._grounds = grounds
        self._taken: list[_Loss] = []

    def run(self) -> list[Pod] | None:
        board, turn, start = self._board, self._turn, self._board.mark()
        if not self._get_under_limits():
            return None
        for_limits = len(self._taken)
        if not Seating(board, self._finder, turn.job, put=self._put).seat(turn.pods):
            return None
        if (for_limits or (len(turn.pods) > 1 and len(self._taken) > 1)) and not self._review(start):
            return None
        board.settle()
        victims = [pod for loss in self._taken for pod in loss.pods]
        return victims if self._grounds.holds_after({board.roster.job_of[pod.ref] for pod in victims}) else None

    def _get_under_limits(self) -> bool:
        """A limit can be in the way although nodes have room."""
        job, held_by, candidates = self._turn.job, self._shared.held_by, None
        while breach := job.queue.breach(self._turn.asked, preemptible=job.terms.preemptible):
            if breach.code != OVER_LIMIT or breach.amount > breach.bound:
                return False
            if candidates is None:
                below = [each for each in self._board.roster.jobs if breach.queue in each.queue.path]
                candidates = self._losses([pod for each in below for pod in self._board.active[each].values()])
            helps = (each for each in candidates if any(held_by(pod).get(breach.resource) for pod in each.pods))
            if not any(self._take(each.ref) for each in helps):
                return False
        return True

    def _put(self, job: QueuedGang, pod: Pod, area: Area, skip: Collection[str]) -> Hold | bool:
        board, shared, shape = self._board, self._shared, self._finder.shape(pod)
        if self._finder.put(job, pod, area, skip) is True:
            return True
        if shape.first.refusal:
            return False
        estimate = partial(self._estimate, float(board.roster.asks[pod.ref][GPU]))
        key = shape, self._grounds.key, area, job.terms.preemptible
        if key not in shared.rankings:
            shared.rankings[key] = Ranking(board, board.nodes if area is None else area, estimate)
        ranking, hopeless = shared.rankings[key], shared.hopeless[key]
        for name in ranking:
            if hopeless.get(name) == board.versions[name]:
                continue
            if name in skip or self._finder.is_closed(shape, name):
                ranking.put_back(name)
            elif estimate(name) != estimate(name, again=True):
                ranking.rescore(name)
            elif self._finder.could_be_cleared(pod, name) and self._clear(job, pod, name):
                return True
            elif self._is_underway():
                # What this search has taken so far may be why, and that may yet be undone.
                ranking.put_back(name)
            else:
                hopeless[name] = board.versions[name]
        return False

    def _is_underway(self) -> bool:
        return bool(self._taken) or any(pod.ref in self._board.seats for pod in self._turn.pods)

    def _estimate(self, gpus: float, name: str, *, again: bool = False) -> Score | None:
        """What clearing a node seems to cost. It only orders the nodes, and may be out of date unless made `again`."""
        board, known = self._board, self._shared.estimates[gpus, self._grounds.key]
        if again or name not in known or known[name][0] != board.versions[name]:
            free = float(board.rooms[name].free)
            losses: list[_Loss] = []
            candidates = self._losses(board.snapshot.pods_by_node[name])
            for loss in [each for each in candidates if each.gpus] if gpus > free else candidates[:1]:
                if free < gpus or not losses:
                    free += self._shared.held_by(board.snapshot.pods[loss.ref])[GPU]
                    losses.append(loss)
            # The pods of one gang are lost once, however many of them are here.
            lost = sum({each.pods[0].ref: each.gpus for each in losses}.values())
            score = (free < gpus, *max(losses)[:3], lost, len(losses), losses[0].age_seconds) if losses else None
            known[name] = board.versions[name], score
        return known[name][1]

    def _clear(self, job: QueuedGang, pod: Pod, name: str) -> bool:
        """Take the cheapest victims until the pod fits, then spare each that it can do without."""
        board, start, first = self._board, self._board.mark(), len(self._taken)

        def fits() -> bool:
            pod_request = self._finder.pod_request(pod)
            verdict = pod_request.refusal or pod_request.try_node(board.nodes[name])
            return isinstance(verdict, Placement) and self._finder.pay(job, pod_request, verdict) is None

        if not any(self._take(loss.ref) and fits() for loss in self._losses(board.snapshot.pods_by_node[name])):
            board.undo(start)
            return False
        needed = [loss.ref for loss in self._taken[first:]]
        is_placed = True
        for ref in needed[-2::-1]:
            board.undo(start)
            others = [each for each in needed if each != ref]
            if is_placed := all(map(self._take, others)) and fits():
                needed = others
        if not is_placed:
            board.undo(start)
            is_placed = all(map(self._take, needed)) and fits()
        return is_placed

    def _review(self, start: tuple[int, int]) -> bool:
        """A later victim, such as a gang on many nodes, may have made an earlier one needless."""
        board, pods = self._board, self._turn.pods
        needed = [loss.ref for loss in self._taken]
        nodes = {pod.ref: board.seats[pod.ref].node for pod in pods}
        steps = len(pods) + sum(len(loss.pods) for loss in self._taken)
        for ref in needed[: _MOST_REVIEW_STEPS // steps]:
            board.undo(start)
            others = [each for each in needed if each != ref]
            if all(map(self._take, others)) and Seating(board, self._finder, self._turn.job).seat(pods):
                needed, nodes = others, {pod.ref: board.seats[pod.ref].node for pod in pods}
        board.undo(start)
        return all(map(self._take, needed)) and Seating(board, self._finder, self._turn.job).seat_at(pods, nodes)

    def _losses(self, pods: Collection[Pod]) -> list[_Loss]:
        return sorted(filter(None, map(self._loss, pods)))

    def _loss(self, pod: Pod) -> _Loss | None:
        board, shared, ref = self._board, self._shared, pod.ref
        job = None if ref in shared.untouchable else board.roster.job_of.get(ref)
        if job is None or not job.terms.preemptible or job.gang.problem or ref not in board.active[job]:
            return None
        rank = self._grounds.rank(job, shared.held_by(pod))
        if rank is None:
            return None
        pods = shared.falling_with(job, pod)
        is_running, gpus = False, 0.0
        for each in pods:
            its_ref = each.ref
            if its_ref in shared.untouchable or not board.roster.job_of[its_ref].terms.preemptible:
                return None
            is_running |= its_ref not in board.seats
            gpus += shared.held_by(each)[GPU]
        age = shared.now - _started(pod.status.start_time or pod.metadata.creation_timestamp)
        if is_running and age < self._grounds.shield_seconds(job) > 0:
            return None
        return _Loss(rank, is_running, job.terms.priority, len(pods) > 1, gpus, age, ref, pods)

    def _take(self, ref: Ref) -> bool:
        """The grounds are tested before each removal."""
        board, pod = self._board, self._board.snapshot.pods.get(ref)
        board.settle()
        loss = self._loss(pod) if pod else None
        if loss is None:
            return False
        if refusal := self._shared.budgets.refusal([each for taken in (*self._taken, loss) for each in taken.pods]):
            self._shared.obstacle = refusal
            return False
        for each in loss.pods:
            board.remove(each)
        # Counting is most of the cost, and placing the claimant counts the node anyway. Only its own queues' figures,
        # and those of other nodes, are needed before that.
        if len(loss.pods) > 1 or board.roster.job_of[ref].queue.path[-1] is self._turn.job.queue.path[-1]:
            board.settle()
        self._taken.append(loss)
        board.on_undo(self._taken.pop)
        return True


@lru_cache(maxsize=4096)
def _started(timestamp: str) -> float:
    return moment_of(timestamp) or 0
