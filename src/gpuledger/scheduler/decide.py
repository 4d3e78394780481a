"""One pass of the scheduler, as a pure function.

It finishes what was begun, hands out the room that is free now, and then plans for the room that is coming free or
that evictions could make.
"""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from gpuledger.cluster.draft import Draft
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.scheduling import TopologyConstraint
from gpuledger.cluster.times import moment_of
from gpuledger.ledger.books import Books
from gpuledger.ledger.wording import listing, plural
from gpuledger.policy.fair_share import divide
from gpuledger.policy.queues import GPU, Hold
from gpuledger.policy.quota import QueueAccounts, QueuedGang
from gpuledger.scheduler.board import Board
from gpuledger.scheduler.finder import Finder
from gpuledger.scheduler.grounds import Preemption, Reclaim
from gpuledger.scheduler.plan import NO_ROOM, NOT_YET, Binding, Clearance, Decision, Memory, Settings, Unit, Wait
from gpuledger.scheduler.readiness import clear_leavers, hold_of_gang, hold_of_pod, hold_of_the_rest, is_reserved
from gpuledger.scheduler.seating import Seating
from gpuledger.scheduler.starving import reserve
from gpuledger.scheduler.summary import queue_rows, summarize
from gpuledger.scheduler.turns import Turn, next_turn, take_turns
from gpuledger.scheduler.victims import Victims
from gpuledger.workloads.gang import GangKey

# Without all of one of these, who is owed what is in doubt.
_NEEDED_TO_EVICT = ("Pod", "Node", "ResourceClaim", "ResourceSlice", "Queue", "PriorityClass", None)
_MOST_RESERVATION_TRIES = 8
_REMEMBER_SECONDS = 600
_ANYWHERE = TopologyConstraint()
_IN_LINE = Hold(NOT_YET, "It is in line behind pods that are being bound.")


def decide(books: Books, settings: Settings, memory: Memory, now: float) -> Decision:
    snapshot = books.snapshot
    complete, warnings = books.complete, [gap.message for gap in snapshot.gaps]
    draft = Draft(snapshot)
    with snapshot.unobserved():
        with draft.trial():
            for pod in (pod for pods in memory.succeeded.values() for pod in pods if pod.ref not in snapshot.pods):
                draft.put(pod)
            roster = QueueAccounts(books, settings.scheduler_name)
        board = Board(books, roster, settings)
        divide(roster.queues.roots, board.pool())
        queues, cycle = queue_rows(roster.queues), _Cycle(board, settings, memory, now)
        with board.cluster.trial():
            cycle.run()
    units, waits = cycle.units(), cycle.waits()
    plan = summarize(units, cycle.clearances, waits, queues, complete, warnings + roster.queues.warnings)
    releases = [wait.pod for wait in waits if is_reserved(snapshot, wait.pod)]
    return Decision(plan, cycle.remembered(), units, cycle.clearances, waits, releases, cycle.short_namespaces)


class _Cycle:
    def __init__(self, board: Board, settings: Settings, memory: Memory, now: float) -> None:
        self._board = board
        self._settings = settings
        self._memory = memory
        self._now = now
        self._finder = Finder(board, settings)
        self._untouchable = {ref for ref, until in memory.spared.items() if until > now}
        self._victims = Victims(board, self._finder, self._untouchable, now)
        # The pending pods that could be placed, and have not had their turn in this round.
        self._available: dict[QueuedGang, dict[Ref, Pod]] = {}
        self._unplaced: list[Turn] = []
        self._holds: dict[Ref, Hold] = {}
        self._failures: dict[Hashable, Hold] = {}
        self._bound: list[tuple[Turn, list[Binding]]] = []
        self._bindings = 0
        self._nominated: dict[Ref, str] = {}
        self._displaced: set[Ref] = set()
        self._disturbed: set[QueuedGang] = set()
        self._reservation_tries = _MOST_RESERVATION_TRIES
        self._short_since: dict[GangKey, float] = {}
        self.clearances: list[Clearance] = []
        self.short_namespaces: set[str] = set()

    def run(self) -> None:
        board = self._board
        self._admit()
        promised = self._finish_what_was_begun()
        take_turns(board, self._first_turns(), self._allocate)
        if self._is_full():
            return
        may_evict = not any(gap.kind in _NEEDED_TO_EVICT and not gap.object for gap in board.snapshot.gaps)
        if self._unplaced:
            self._look_ahead(promised, may_evict)
        self._evict_stale_gangs(may_evict)

    def _admit(self) -> None:
        board, now = self._board, self._now
        for gang, hold in board.roster.without_queue:
            self._hold(gang.pending, hold)
        for job in board.roster.jobs:
            if not (gang := job.gang).pending:
                continue
            available = {}
            whole = hold_of_gang(gang, self._settings, self._memory, now)
            for pod in gang.pending:
                if found := hold_of_pod(board.snapshot, pod, self._settings, now) or whole:
                    self._holds[pod.ref] = found
                else:
                    available[pod.ref] = pod
            self._available[job] = available

    def _finish_what_was_begun(self) -> list[Turn]:
        """Gangs that are partly bound or reserved go first, then pods for which room was made.

        Returns those whose room is still on its way.
        """
        board, waiting = self._board, []

        def urgency(job: QueuedGang) -> int:
            pods = self._available[job].values()
            if any(is_reserved(board.snapshot, pod) for pod in pods) or (job.gang.bound and job.gang.lacking()):
                return 2
            return any(pod.status.nominated_node_name for pod in pods)

        begun = [(level, job) for job in self._available if (level := urgency(job))]
        for level, job in sorted(begun, key=lambda each: (-each[0], -each[1].terms.priority, each[1].gang.key)):
            available = self._available[job]
            marked = {
                r: p for r, p in available.items() if p.status.nominated_node_name or is_reserved(board.snapshot, p)
            }
            while turn := next_turn(board, job, marked) or (level == 2 and self._minimum(job)) or None:
                seating = Seating(board, self._finder, job)
                is_placed = seating.seat_at(turn.pods, _nominations(turn)) or (level == 2 and seating.seat(turn.pods))
                for pod in turn.pods:
                    marked.pop(pod.ref, None)
                if is_placed:
                    self._bind(turn)
                    self._untouchable.update(board.active[job] if turn.is_minimum else (pod.ref for pod in turn.pods))
                else:
                    waiting.append(turn)
                    if turn.is_minimum:
                        break
        if not waiting:
            return []
        mark = board.mark()
        clear_leavers(board, self._now)
        promised = [
            (turn, {pod.ref: board.seats[pod.ref] for pod in turn.pods})
            for turn in waiting
            if Seating(board, self._finder, turn.job).seat_at(turn.pods, _nominations(turn))
        ]
        board.undo(mark)
        theirs = frozenset(seat.node for _, seats in promised for seat in seats.values())
        still_waiting: list[Turn] = []
        for turn, seats in promised:
            # Room that has opened elsewhere in the meantime is as good, unless the gang is itself still to come.
            is_next = all(each.job is not turn.job for each in still_waiting)
            if is_next and Seating(board, self._finder, turn.job, avoid=theirs).seat(turn.pods):
                self._bind(turn)
                continue
            board.keep(turn.job, seats)
            self._nominate(turn, _nominations(turn), "the pods that are terminating")
            still_waiting.append(turn)
        return still_waiting

    def _minimum(self, job: QueuedGang) -> Turn | None:
        turn = next_turn(self._board, job, self._available[job])
        return turn if turn and turn.is_minimum else None

    def _first_turns(self) -> Iterator[Turn]:
        return filter(None, (next_turn(self._board, job, pods) for job, pods in self._available.items() if pods))

    def _is_full(self) -> bool:
        return self._bindings >= (self._settings.most_bindings or self._bindings + 1)

    def _allocate(self, turn: Turn) -> Turn | None:
        """Nothing is evicted here. A job that does not fit is passed over."""
        job = turn.job
        if self._is_full():
            self._hold(self._available[job].values(), _IN_LINE)
            return None
        kind = self._kind_of(turn)
        hold = self._failures.get(kind)
        if hold is None:
            setback = self._memory.setbacks.get(job.gang.key)
            seating = Seating(self._board, self._finder, job, explains=True)
            elsewhere = setback and Seating(self._board, self._finder, job, avoid=setback.nodes).seat(turn.pods)
            if elsewhere or seating.seat(turn.pods):
                self._bind(turn)
                return next_turn(self._board, job, self._available[job])
            hold = self._failures[kind] = seating.hold or Hold(NO_ROOM, "")
        # More nodes would not help a job that its queue cannot pay for.
        hold = job.refusal(turn.asked) or hold
        self._hold(self._available[job].values() if turn.is_minimum else turn.pods, hold)
        self._unplaced.append(turn)
        self._reserve_if_starving(turn)
        return self._pass_over(turn)

    def _look_ahead(self, promised: list[Turn], may_evict: bool) -> None:
        """From here on the board shows the cluster as it will be, and nothing more is bound."""
        board = self._board
        board.stop_keeping()
        clear_leavers(board, self._now)
        for turn in promised:
            Seating(board, self._finder, turn.job).seat_at(turn.pods, self._nominated)
        for turn in self._unplaced:
            self._available[turn.job] |= {pod.ref: pod for pod in turn.pods}
        self._failures.clear()
        self._reservation_tries = _MOST_RESERVATION_TRIES
        take_turns(board, self._first_turns(), lambda turn: self._claim(turn, may_evict))

    def _claim(self, turn: Turn, may_evict: bool) -> Turn | None:
        board, job, terms = self._board, turn.job, turn.job.terms
        if job in self._disturbed:
            return None
        since = max(moment_of(terms.created) or 0, self._memory.evicted_at.get(job.gang.key, 0))
        is_delayed = self._now < since + terms.preemption_delay_seconds and terms.preemption_delay_seconds > 0
        may_evict = may_evict and terms.may_evict and not is_delayed
        kind = self._kind_of(turn), terms.priority, may_evict
        if kind not in self._failures:
            self._victims.obstacle = ""
            victims: list[Pod] | None = [] if Seating(board, self._finder, job).seat(turn.pods) else None
            for grounds in (Reclaim(turn), Preemption(turn)) if may_evict and victims is None else ():
                if (victims := self._victims.make_room(turn, grounds)) is not None:
                    self._evict(victims, grounds.reason(), turn.pods)
                    break
            if victims is not None:
                leavers = listing((pod.ref for pod in victims if pod.ref not in self._displaced), most=2)
                self._nominate(turn, {pod.ref: board.seats[pod.ref].node for pod in turn.pods}, leavers)
                return next_turn(board, job, self._available[job])
            obstacle = self._victims.obstacle
            self._failures[kind] = Hold(NO_ROOM, f" Nothing is evicted for it, because {obstacle}." if obstacle else "")
        note = " Its preemption delay has not passed." if is_delayed else self._failures[kind].message
        for pod in turn.pods if note else ():
            hold = self._holds.get(pod.ref, _IN_LINE)
            self._holds[pod.ref] = hold._replace(message=hold.message + note)
        self._reserve_if_starving(turn)
        return self._pass_over(turn)

    def _evict(self, victims: list[Pod], reason: str, claimants: list[Pod]) -> None:
        """A victim that this plan has only just placed is simply not bound."""
        roster = self._board.roster
        self._disturbed.update(roster.job_of[pod.ref] for pod in victims)
        self._displaced.update(pod.ref for pod in victims if pod.ref in roster.asks)
        self._hold((pod for pod in victims if pod.ref in self._displaced), Hold(NOT_YET, reason))
        if running := [pod for pod in victims if pod.ref not in self._displaced]:
            self.clearances.append(Clearance(running, reason, claimants))

    def _evict_stale_gangs(self, may_evict: bool) -> None:
        """A gang that stays below its minimum holds GPUs and can do nothing with them."""
        board, budgets = self._board, self._victims.budgets
        for job in board.roster.jobs:
            gang, active = job.gang, board.active[job]
            if not gang.is_real or gang.problem or gang.root.lacking({pod.ref for pod in gang.bound}, ()) is not None:
                continue
            if gang.bound or gang.lacking() is None:
                self.short_namespaces.add(gang.key.ref.namespace)
            if not gang.bound or gang.succeeded or any(pod.ref in self._nominated for pod in gang.pending):
                continue
            since = self._short_since[gang.key] = self._memory.short_since.get(gang.key, self._now)
            grace = job.terms.staleness_grace_seconds
            grace = self._settings.staleness_grace_seconds if grace is None else grace
            pods = list(active.values())
            is_stale = may_evict and 0 <= grace <= self._now - since and gang.root.lacking(active, ()) is None
            if pods and is_stale and self._untouchable.isdisjoint(active) and not budgets.refusal(pods):
                budgets.spend(pods)
                reason = f"{gang.key} has had only {len(pods)} of the {plural(gang.minimum, 'pod')} that it needs."
                self.clearances.append(Clearance(pods, reason, []))

    def _reserve_if_starving(self, turn: Turn) -> None:
        """Small jobs would take every gap as it opens. One large job at a time has the gaps kept for it."""
        waited = self._now - self._memory.waiting_since.get(turn.job.gang.key, self._now)
        is_large = len(turn.pods) > 1 or turn.asked[GPU] > 1
        is_started = not turn.is_minimum and self._board.active[turn.job]
        if is_large and not is_started and self._reservation_tries and waited >= self._settings.reserve_after_seconds:
            self._reservation_tries -= 1
            if reserve(self._board, self._finder, turn):
                self._reservation_tries = 0

    def _kind_of(self, turn: Turn) -> Hashable:
        """Equal for turns that would fail alike."""
        job = turn.job
        is_alone = len(turn.pods) == 1 and job.gang.root.topology == _ANYWHERE and not job.gang.root.children
        return (self._finder.shape(turn.pods[0]), job.queue, job.terms.preemptible) if is_alone else turn.pods[0].ref

    def _bind(self, turn: Turn) -> None:
        self._bound.append((turn, [self._board.seats[pod.ref] for pod in turn.pods]))
        self._bindings += len(turn.pods)
        self._take_out(turn)

    def _nominate(self, turn: Turn, nodes: dict[Ref, str], leavers: str) -> None:
        until = f", and it waits for {leavers} to go" if leavers else ""
        for ref, node in nodes.items():
            self._holds[ref] = Hold(NO_ROOM, f"Room on {node} is kept for it{until}.")
        self._nominated |= nodes
        self._untouchable.update(nodes, self._board.active[turn.job] if turn.is_minimum else ())
        self._take_out(turn)

    def _take_out(self, turn: Turn) -> None:
        for pod in turn.pods:
            self._available[turn.job].pop(pod.ref, None)

    def _pass_over(self, turn: Turn) -> Turn | None:
        self._take_out(turn)
        return None if turn.is_minimum else next_turn(self._board, turn.job, self._available[turn.job])

    def _hold(self, pods: Iterable[Pod], hold: Hold) -> None:
        self._holds |= {pod.ref: hold for pod in pods}

    def units(self) -> list[Unit]:
        bound = ((turn, [seat for seat in seats if seat.pod.ref not in self._displaced]) for turn, seats in self._bound)
        return [Unit(turn.job.gang.key, seats, turn.is_minimum) for turn, seats in bound if seats]

    def waits(self) -> list[Wait]:
        roster = self._board.roster
        bound = {seat.pod.ref for _, seats in self._bound for seat in seats} - self._displaced
        gangs = [(gang, True) for gang, _ in roster.without_queue]
        gangs += [(job.gang, job.terms.marks_unschedulable) for job in self._available]
        found = []
        for gang, is_marked in gangs:
            unbound = [pod for pod in gang.pending if pod.ref not in bound]
            otherwise = hold_of_the_rest(gang, self._holds) if any(p.ref not in self._holds for p in unbound) else None
            for pod in unbound:
                hold = self._holds.get(pod.ref) or otherwise or _IN_LINE
                found.append(Wait(pod, hold, self._nominated.get(pod.ref, ""), is_marked))
        return found

    def remembered(self) -> Memory:
        old, now = self._memory, self._now
        keys = {job.gang.key for job in self._board.roster.jobs}
        waiting = {turn.job.gang.key for turn in self._unplaced} | (
            old.waiting_since.keys() & keys if self._is_full() else set()
        )
        return replace(
            old,
            waiting_since={key: old.waiting_since.get(key, now) for key in waiting},
            short_since=old.short_since if self._is_full() else self._short_since,
            evicted_at={key: at for key, at in old.evicted_at.items() if key in keys or now < at + _REMEMBER_SECONDS},
            setbacks={key: each for key, each in old.setbacks.items() if now < each.until + _REMEMBER_SECONDS},
            spared={ref: until for ref, until in old.spared.items() if until > now},
        )


def _nominations(turn: Turn) -> dict[Ref, str]:
    return {pod.ref: pod.status.nominated_node_name for pod in turn.pods}
