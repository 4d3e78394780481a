"""What the actions of one pass share: the simulation, the pods that still wait, and all that has been decided."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace

from gpuledger.catalog import kai
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.policy.queues import GPU, Amounts, Hold, HoldCode
from gpuledger.policy.quota import QueuedGang
from gpuledger.scheduler.plan import Clearance, PendingMove, SchedulerMemory, SchedulerSettings, Unit, Wait
from gpuledger.scheduler.readiness import hold_of_gang, hold_of_pod, hold_of_the_rest
from gpuledger.simulation.reservations import Reservations
from gpuledger.simulation.simulation import Simulation
from gpuledger.simulation.turns import Turn, next_turn
from gpuledger.simulation.victims import Victims
from gpuledger.workloads.gang import GangKey

_MOST_RESERVATION_TRIES = 8
_REMEMBER_SECONDS = 600
IN_LINE = Hold(HoldCode.NOT_YET, "It is in line behind pods that are being bound.")


class Cycle:
    def __init__(
        self, simulation: Simulation, settings: SchedulerSettings, memory: SchedulerMemory, now: float
    ) -> None:
        self.simulation, self.settings, self.memory, self.now = simulation, settings, memory, now
        self.accounts = simulation.accounts[settings.profile.name]
        self.untouchable = {ref for ref, until in memory.spared.items() if until > now}
        self.victims = Victims(simulation, self.accounts, self.untouchable, now)
        self.reservations = Reservations(simulation)
        # The pending pods that could be placed, and have not had their turn in this round.
        self.available: dict[QueuedGang, dict[Ref, Pod]] = {}
        self.holds: dict[Ref, Hold] = dict(self.accounts.hold_of)
        # Turns whose room is on its way from an earlier pass, and turns that found none.
        self.promised: list[Turn] = []
        self.unplaced: list[Turn] = []
        self.nominated: dict[Ref, str] = {}
        # Pods that were placed and then chosen as victims, and so are simply not bound.
        self.displaced: set[Ref] = set()
        self.clearances: list[Clearance] = []
        self.short_since: dict[GangKey, float] = {}
        self.not_consolidated = {key: until for key, until in memory.not_consolidated.items() if until > now}
        # The moves that are still under way, and the UIDs of the successors that have arrived.
        self.moves: list[PendingMove] = []
        self.arrived: set[str] = set()
        # For successors, the nodes and the parts of queues that can be kept only once terminating pods have gone.
        self.later_places: list[tuple[list[Pod], str]] = []
        self.later_charges: list[tuple[QueuedGang, Amounts]] = []
        self.short_namespaces: set[str] = set()
        self._units: list[Unit] = []
        self._bindings = 0
        self._reservation_tries = _MOST_RESERVATION_TRIES
        for job in (job for job in self.accounts.jobs if job.gang.pending):
            whole, self.available[job] = hold_of_gang(job.gang, settings, memory, now), {}
            for pod in job.gang.pending:
                if found := hold_of_pod(simulation.snapshot, pod, settings, now) or whole:
                    self.holds[pod.ref] = found
                else:
                    self.available[job][pod.ref] = pod

    @property
    def is_full(self) -> bool:
        return self._bindings >= (self.settings.most_bindings or self._bindings + 1)

    def allows(self, action: str, job: QueuedGang) -> bool:
        """Whether an action that evicts may run for the job."""
        return self.accounts.may_evict and action not in job.pool_settings.disabled

    def next_turn(self, job: QueuedGang) -> Turn | None:
        return next_turn(self.simulation, job, self.available[job])

    def first_turns(self) -> Iterator[Turn]:
        return filter(None, (self.next_turn(job) for job, pods in self.available.items() if pods))

    def likeness(self, turn: Turn) -> Hashable:
        """Equal for turns that would fail alike."""
        job = turn.job
        if len(turn.pods) > 1 or turn.request(self.simulation).has_topology:
            return turn.pods[0].ref
        return self.simulation.finder.key(turn.pods[0]), job.queue, job.terms.preemptible

    def bind(self, turn: Turn) -> None:
        """For a turn whose pods have been placed."""
        bindings, placed = [self.simulation.binding(pod.ref) for pod in turn.pods], self.simulation.snapshot.pods
        groups = {pod.ref: kai.groups(placed[pod.ref]) for pod in turn.pods if pod.asks_for_fraction}
        self._units.append(Unit(turn.job.gang.key, bindings, turn.is_minimum, groups))
        self._bindings += len(turn.pods)
        self._take_out(turn)

    def nominate(self, turn: Turn, nodes: Mapping[Ref, str], leavers: str) -> None:
        until = f", and it waits for {leavers} to go" if leavers else ""
        for ref, node in nodes.items():
            self.holds[ref] = Hold(HoldCode.NO_ROOM, f"Room on {node} is kept for it{until}.")
        self.nominated |= nodes
        self.untouchable.update(nodes, self.simulation.active[turn.job] if turn.is_minimum else ())
        self._take_out(turn)

    def hold(self, pods: Iterable[Pod], hold: Hold) -> None:
        self.holds |= {pod.ref: hold for pod in pods}

    def pass_over(self, turn: Turn) -> Turn | None:
        """Returns the job's next turn. One large job at a time that has waited long has room kept for it."""
        waited = self.now - self.memory.waiting_since.get(turn.job.gang.key, self.now)
        is_large = len(turn.pods) > 1 or turn.asked[GPU] > 1
        is_started = not turn.is_minimum and self.simulation.active[turn.job]
        if is_large and not is_started and self._reservation_tries and waited >= self.settings.reserve_after_seconds:
            self._reservation_tries = 0 if self.reservations.keep_as_others_end(turn) else self._reservation_tries - 1
        self._take_out(turn)
        return None if turn.is_minimum else self.next_turn(turn.job)

    def start_over(self) -> None:
        """Let go of all room that is kept, and give the turns that found none another round."""
        self.reservations.release()
        self._reservation_tries = _MOST_RESERVATION_TRIES
        for turn in self.unplaced:
            self.available[turn.job] |= {pod.ref: pod for pod in turn.pods}

    def _take_out(self, turn: Turn) -> None:
        for pod in turn.pods:
            self.available[turn.job].pop(pod.ref, None)

    def units(self) -> list[Unit]:
        kept = (
            u._replace(bindings=[each for each in u.bindings if each.pod.ref not in self.displaced])
            for u in self._units
        )
        return [unit for unit in kept if unit.bindings]

    def waits(self) -> list[Wait]:
        bound, found = {each.pod.ref for unit in self.units() for each in unit.bindings}, []
        for gang in self.accounts.gangs:
            unbound, job = (
                [pod for pod in gang.pending if pod.ref not in bound],
                self.accounts.job_of.get(gang.pods[0].ref),
            )
            otherwise = hold_of_the_rest(gang, self.holds) if any(p.ref not in self.holds for p in unbound) else IN_LINE
            for pod in unbound:
                hold, is_marked = self.holds.get(pod.ref, otherwise), job is None or job.terms.marks_unschedulable
                found.append(Wait(pod, hold, self.nominated.get(pod.ref, ""), is_marked))
        return found

    def remembered(self) -> SchedulerMemory:
        old, now = self.memory, self.now
        keys = {job.gang.key for job in self.accounts.jobs}
        waiting = {turn.job.gang.key for turn in self.unplaced} | (
            old.waiting_since.keys() & keys if self.is_full else set()
        )
        return replace(
            old,
            waiting_since={key: old.waiting_since.get(key, now) for key in waiting},
            short_since=old.short_since if self.is_full else self.short_since,
            evicted_at={key: at for key, at in old.evicted_at.items() if key in keys or now < at + _REMEMBER_SECONDS},
            setbacks={key: each for key, each in old.setbacks.items() if now < each.until + _REMEMBER_SECONDS},
            spared={ref: until for ref, until in old.spared.items() if until > now},
            moves=[each._replace(siblings=each.siblings | self.arrived) for each in self.moves],
            not_consolidated=self.not_consolidated,
        )
