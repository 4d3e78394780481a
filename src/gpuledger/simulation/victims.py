"""Find the fewest and cheapest evictions after which a claimant fits.

Nothing is evicted on a guess: the simulation is changed, and placement and the ledger say what that has freed.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from functools import cached_property, lru_cache, partial
from itertools import compress
from typing import NamedTuple, Protocol

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact, to_milli
from gpuledger.cluster.times import moment_of, timestamp
from gpuledger.ledger.charges import Cards
from gpuledger.placement.node_filters import check_selection
from gpuledger.placement.verdicts import Code, Refusal
from gpuledger.policy.budgets import Budgets
from gpuledger.policy.queues import CPU, GPU, MEMORY, Amounts, HoldCode, MinimumRuntime, QueueState
from gpuledger.policy.quota import QueueAccounts, QueuedGang
from gpuledger.simulation.finder import NO_ROOM, NodeFinder, is_of_devices
from gpuledger.simulation.greedy import GangPlacer
from gpuledger.simulation.ranking import Ranking, Score
from gpuledger.simulation.requests import Area
from gpuledger.simulation.simulation import Simulation
from gpuledger.simulation.state import Mark
from gpuledger.simulation.turns import Turn
from gpuledger.workloads.gang import GangKey

# Refusals that a pod's leaving that node can lift.
CURABLE = frozenset(
    {Code.RESOURCE_IN_USE, Code.HOST_PORT, Code.DISK_IN_USE, Code.VOLUME_LIMIT, Code.POD_ANTI_AFFINITY, Code.REPELLED}
    | {Code.TOPOLOGY_SPREAD, Code.DEVICES_IN_USE, Code.CAPACITY_IN_USE, Code.PARTITION_CONFLICT}
    | {Code.REQUESTS_COMPETE, Code.CONSTRAINT, Code.SHARES_IN_USE}
)
# Removals and placements spent on looking for needless victims across nodes, for one claimant.
_MOST_REVIEW_STEPS = 4000
_moment = lru_cache(maxsize=4096)(moment_of)


class EvictionPolicy(Protocol):
    """Whom a claimant may evict."""

    # Equal for claimants that may take the same victims.
    key: Hashable

    def is_open(self, queues: Iterable[QueueState]) -> bool:
        """A quick test before any victim is looked for."""

    def rank(self, victim: QueuedGang, held: Amounts) -> int | None:
        """None if the job may not lose pods that hold this much. Lower goes first."""

    def minimum_runtime(self, victim: QueuedGang) -> MinimumRuntime | None: ...

    def holds_after(self, victims: Iterable[QueuedGang]) -> bool:
        """With the victims gone and the claimant placed."""

    def reason(self) -> str: ...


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


class _Held(NamedTuple):
    """What a pod holds."""

    cards: Cards | None
    amounts: Amounts
    # Those that it holds any of.
    resources: tuple[str, ...]
    gpus: float
    age_seconds: float


class Victims:
    def __init__(self, simulation: Simulation, accounts: QueueAccounts, untouchable: set[Ref], now: float) -> None:
        self.simulation = simulation
        self.accounts = accounts
        self.untouchable = untouchable
        self.now = now
        self.budgets = Budgets(simulation.snapshot)
        # What a disruption budget or a minimum runtime last had against a search.
        self.obstacle = ""
        self._holdings: dict[Ref, _Held] = {}
        self.rankings: dict[Hashable, Ranking] = {}
        self.estimates: dict[Hashable, dict[str, tuple[int, Score | None]]] = defaultdict(dict)
        # By a policy's key, words for a minimum runtime that kept some victim from it.
        self.shields: dict[Hashable, str] = {}
        self.cleared: set[tuple[Hashable, str]] = set()
        self._starts: dict[QueuedGang, float] = {}
        self._most_room: dict[int, tuple[float, Exact, Exact]] = {}
        self.hopeless: dict[Hashable, set[int]] = defaultdict(set)

    def make_room(self, turn: Turn, policy: EvictionPolicy) -> list[Pod] | None:
        """On success the victims are evicted, and the claimant is placed."""
        if not policy.is_open(self.accounts.queues.by_name.values()):
            return None
        mark = self.simulation.mark()
        with self.simulation.question():
            victims = _Search(self, turn, policy).run()
        if victims is None:
            self.simulation.undo(mark)
            self.obstacle = self.obstacle or self.shields.get(policy.key, "")
        else:
            self.budgets.spend(victims)
        return victims

    @cached_property
    def _stages(self) -> dict[GangKey, list[QueuedGang]]:
        found = defaultdict(list)
        for job in self.accounts.jobs:
            found[job.gang.key._replace(stage="")].append(job)
        return found

    def falling_with(self, job: QueuedGang, pod: Pod) -> list[Pod]:
        """An elastic pod goes alone. With one of the minimum goes the whole workload, since the rest is of no use."""
        root, active = job.gang.root, self.simulation.active[job]
        # One that has room kept for it may not start for a long time, so it cannot stand in for this one.
        present = active.keys() - (active.keys() & self.untouchable & self.simulation.placed.keys())
        broken = (
            root.broken_without(pod.ref, present) if root.children else root if len(present) <= root.min_pods else None
        )
        if broken is root or job.gang.is_indivisible:
            stages = self._stages[job.gang.key._replace(stage="")]
            return [each for stage in stages for each in self.simulation.active[stage].values()]
        return [active[each.ref] for each in broken.members() if each.ref in active] if broken else [pod]

    def most_room(self, name: str) -> tuple[float, Exact, Exact]:
        """Bounds on the cards, and the thousandths of CPU and memory, that a node has without its preemptible pods."""
        simulation, version = self.simulation, self.simulation.versions[name]
        if version not in self._most_room:
            node, pods = simulation.snapshot.nodes[name], simulation.snapshot.pods_by_node[name]
            refs = [(pod.ref, pod) for pod in pods]
            kept = {
                ref: pod for ref, pod in refs if not ((job := self.accounts.job_of.get(ref)) and job.terms.preemptible)
            }
            simulation.charge_queues()
            room, held = simulation.headroom(name), self.accounts.cards.get(name, {})
            freed = sum([sum(cards.values()) for ref, cards in held.items() if ref not in kept])
            # Where cards are shared or divided, what is held in part proves nothing.
            cards = room.most_cards + math.ceil(freed) if room.has_only_whole_cards else math.inf
            cpu, memory = (
                (node.allocatable[each].milli if each in node.allocatable else 0)
                - sum([to_milli(pod.spec.effective_requests().get(each, 0)) for pod in kept.values()])
                for each in (CPU, MEMORY)
            )
            self._most_room[version] = cards, cpu, memory
        return self._most_room[version]

    def started(self, job: QueuedGang) -> float:
        """When it last had its minimum of pods running."""
        if job not in self._starts:
            # A pod has no start time until the kubelet has seen it, and it may have been created long before.
            starts = sorted(
                self.now if pod.status.phase == "Pending" and not pod.status.start_time else _started(pod)
                for pod in job.gang.bound
            ) or [self.now]
            self._starts[job] = starts[min(job.gang.minimum, len(starts)) - 1]
        return self._starts[job]

    def holding(self, ref: Ref, pod: Pod) -> _Held:
        accounts, known = self.accounts, self._holdings.get(ref)
        cards = on_node.get(ref) if (on_node := accounts.cards.get(pod.spec.node_name)) else None
        if known is None or known.cards != cards:
            amounts = {**accounts.sizes[ref], **accounts.queues.of_cards(cards or {})}
            resources = tuple(compress(amounts, amounts.values()))
            known = _Held(cards, amounts, resources, float(amounts[GPU]), self.now - _started(pod))
            self._holdings[ref] = known
        return known


class _Search:
    def __init__(self, shared: Victims, turn: Turn, policy: EvictionPolicy) -> None:
        self._shared = shared
        self._simulation = shared.simulation
        self._finder = shared.simulation.finder
        self._accounts = shared.accounts
        self._request = turn.request(shared.simulation)
        self._turn = turn
        self._policy = policy
        self._taken: list[_Loss] = []
        # Those of the victims that a disruption budget may cover.
        self._covered: list[Pod] = []
        self._last: tuple[str, int, list[_Loss]] = "", 0, []

    def run(self) -> list[Pod] | None:
        simulation, turn, start = self._simulation, self._turn, self._simulation.mark()
        if not self._get_under_limits():
            return None
        for_limits = len(self._taken)
        if not GangPlacer(self._finder, self._request, making_room=self._place).place():
            return None
        if (for_limits or (len(turn.pods) > 1 and len(self._taken) > 1)) and not self._review(start):
            return None
        simulation.charge_queues()
        victims = [pod for loss in self._taken for pod in loss.pods]
        return victims if self._policy.holds_after({self._accounts.job_of[pod.ref] for pod in victims}) else None

    def _get_under_limits(self) -> bool:
        """A limit can be in the way although nodes have room."""
        job, holding, candidates = self._turn.job, self._shared.holding, None
        while breach := job.queue.breach(self._turn.asked, preemptible=job.terms.preemptible):
            if breach.code != HoldCode.OVER_LIMIT or breach.amount > breach.bound:
                return False
            if candidates is None:
                below = [each for each in self._accounts.jobs if breach.queue in each.queue.path]
                candidates = self._losses([pod for each in below for pod in self._simulation.active[each].values()])
            helps = (
                each for each in candidates if any(breach.resource in holding(p.ref, p).resources for p in each.pods)
            )
            if not any(self._take(each.ref) for each in helps):
                return False
        return True

    def _place(self, pod: Pod, area: Area, avoid: Collection[str]) -> Refusal | None:
        simulation, shared, finder, shape = self._simulation, self._shared, self._finder, self._finder.shape(pod)
        refusal = finder.place(pod, area, avoid)
        if refusal is None or refusal.code not in (Code.SHORTFALL, Code.QUEUE_LIMIT, Code.QUEUE_QUOTA):
            return refusal
        gpus, key = float(self._accounts.asks[pod.ref][GPU]), self._policy.key
        estimate, versions, tried = partial(self._estimate, gpus), simulation.versions, set(avoid)
        # The versions of nodes that would lack the devices even with no victim left, and of those that lack anything.
        short, hopeless = (
            shared.hopeless[shape.devices, key],
            shared.hopeless[shape, key, self._turn.job.terms.preemptible],
        )
        if (ranked := (gpus, shape.devices, key)) not in shared.rankings:
            shared.rankings[ranked] = Ranking(
                simulation.snapshot.nodes,
                lambda name: None if versions[name] in short else estimate(name),
                simulation.changed,
            )
        ranking, at = shared.rankings[ranked], 0
        while at < len(scores := ranking.within(area)):
            name = (score := scores[at])[-1]
            if name in tried or versions[name] in hopeless or finder.closed(shape, name):
                at += 1
            elif score != estimate(name, again=True):
                ranking.rescore(name)
                at = 0
            elif (refusal := self._beyond_help(pod, name) or self._clear(pod, name)) is None:
                shared.cleared.add((shape.filter_key, name))
                return None
            elif self._is_underway():
                # What this search has taken so far may be why, and that may yet be undone.
                tried.add(name)
            elif is_of_devices(refusal):
                short.add(versions[name])
                ranking.rescore(name)
            else:
                hopeless.add(versions[name])
        return NO_ROOM

    def _beyond_help(self, pod: Pod, name: str) -> Refusal | None:
        """Whether adding up shows that a node would be too small even without all the pods that could be evicted."""
        simulation, shape, shared = self._simulation, self._finder.shape(pod), self._shared
        cards, cpu, memory = shared.most_room(name)
        if cards < shape.least_cards:
            return Refusal(Code.DEVICES_IN_USE)
        if (shape.size.cpu and cpu < shape.size.cpu) or (shape.size.memory and memory < shape.size.memory):
            return NO_ROOM
        if is_excluded := check_selection(pod.spec, simulation.snapshot.nodes[name]):
            return is_excluded
        # A node that has been cleared for such a pod before has the right devices.
        return None if (shape.filter_key, name) in shared.cleared else lasting_refusal(self._finder, pod, name)

    def _is_underway(self) -> bool:
        return bool(self._taken) or any(pod.ref in self._simulation.placed for pod in self._turn.pods)

    def _estimate(self, gpus: float, name: str, *, again: bool = False) -> Score | None:
        """What clearing a node seems to cost. It only orders the nodes, and may be out of date unless made `again`."""
        simulation, known = self._simulation, self._shared.estimates[gpus, self._policy.key]
        if again or name not in known or known[name][0] != simulation.versions[name]:
            free = float(simulation.headroom(name).free)
            losses: list[_Loss] = []
            candidates = self._losses_on(name)
            for loss in [each for each in candidates if each.gpus] if gpus > free else candidates[:1]:
                if free < gpus or not losses:
                    free += self._shared.holding(loss.ref, simulation.snapshot.pods[loss.ref]).gpus
                    losses.append(loss)
            # The pods of one gang are lost once, however many of them are here.
            lost = sum({each.pods[0].ref: each.gpus for each in losses}.values())
            score = (free < gpus, *max(losses)[:3], lost, len(losses), losses[0].age_seconds, name) if losses else None
            known[name] = simulation.versions[name], score
        return known[name][1]

    def _clear(self, pod: Pod, name: str) -> Refusal | None:
        """Take the cheapest victims until the pod fits, then spare each that it can do without."""
        simulation, start, first = self._simulation, self._simulation.mark(), len(self._taken)
        refusal: Refusal | None = NO_ROOM

        def fits() -> bool:
            nonlocal refusal
            refusal = self._finder.place_on(pod, name)
            return refusal is None

        if not any(self._take(loss.ref) and fits() for loss in self._losses_on(name)):
            simulation.undo(start)
            return refusal
        needed = [loss.ref for loss in self._taken[first:]]
        is_placed = True
        for ref in needed[-2::-1]:
            simulation.undo(start)
            others = [each for each in needed if each != ref]
            if is_placed := all(map(self._take, others)) and fits():
                needed = others
        if not is_placed:
            simulation.undo(start)
            is_placed = all(map(self._take, needed)) and fits()
        return None if is_placed else NO_ROOM

    def _review(self, start: Mark) -> bool:
        """A later victim, such as a gang on many nodes, may have made an earlier one needless."""
        simulation, pods = self._simulation, self._turn.pods
        needed = [loss.ref for loss in self._taken]
        nodes = simulation.nodes_of(pods)
        steps = len(pods) + sum(len(loss.pods) for loss in self._taken)
        # Each lone victim was needed on its own node. Where only a few could be reviewed, gangs are what is worth it.
        if steps == len(pods) + len(needed) and 10 * steps > _MOST_REVIEW_STEPS:
            return True
        for ref in needed[: _MOST_REVIEW_STEPS // steps]:
            simulation.undo(start)
            others = [each for each in needed if each != ref]
            if all(map(self._take, others)) and GangPlacer(self._finder, self._request).place():
                needed, nodes = others, simulation.nodes_of(pods)
        simulation.undo(start)
        return all(map(self._take, needed)) and simulation.place_at(pods, nodes)

    def _losses_on(self, name: str) -> list[_Loss]:
        """A node is estimated just before it is cleared, with nothing changed in between."""
        if self._last[:2] != (key := (name, len(self._simulation.changed))):
            self._last = *key, self._losses(self._simulation.snapshot.pods_by_node[name])
        return self._last[2]

    def _losses(self, pods: Collection[Pod]) -> list[_Loss]:
        ranks: dict[Hashable, int | None] = {}
        return sorted([loss for pod in pods if (loss := self._loss(pod, ranks))])

    def _loss(self, pod: Pod, ranks: dict[Hashable, int | None]) -> _Loss | None:
        """`ranks` keeps the policy's answers, for as long as nothing changes."""
        simulation, shared, ref = self._simulation, self._shared, pod.ref
        job = None if ref in shared.untouchable else self._accounts.job_of.get(ref)
        if job is None or not job.terms.preemptible or job.gang.problem or ref not in simulation.active[job]:
            return None
        holding = shared.holding(ref, pod)
        if (key := (job.queue, job.terms.priority, holding.resources)) not in ranks:
            ranks[key] = self._policy.rank(job, holding.amounts)
        if (rank := ranks[key]) is None:
            return None
        pods = [pod] if job.gang.key.kind == "Pod" else shared.falling_with(job, pod)
        is_running, gpus = ref not in simulation.placed, holding.gpus
        for each in pods:
            if each is not pod and (its_ref := each.ref) != ref:
                if its_ref in shared.untouchable or not self._accounts.job_of[its_ref].terms.preemptible:
                    return None
                is_running |= its_ref not in simulation.placed
                gpus += shared.holding(its_ref, each).gpus
        if is_running and (job.queue.preempt_after or job.queue.reclaim_after) and self._is_shielded(job, len(pods)):
            return None
        return _Loss(rank, is_running, job.terms.priority, len(pods) > 1, gpus, holding.age_seconds, ref, pods)

    def _is_shielded(self, job: QueuedGang, falling: int) -> bool:
        """A minimum runtime shields a job's minimum, and not its elastic pods."""
        shared, rule = self._shared, self._policy.minimum_runtime(job)
        if rule is None or falling < len(self._simulation.active[job]) or not rule.seconds:
            return False
        if is_young := shared.now < (until := shared.started(job) + rule.seconds):
            words = f"{rule.source} shields {job.gang.key} until {timestamp(until)}"
            shared.shields.setdefault(self._policy.key, words)
        return is_young

    def _take(self, ref: Ref) -> bool:
        """The policy is asked before each removal."""
        simulation, pod = self._simulation, self._simulation.snapshot.pods.get(ref)
        simulation.charge_queues()
        loss = self._loss(pod, {}) if pod else None
        if loss is None:
            return False
        budgets, count = self._shared.budgets, len(self._covered)
        covered = [each for each in loss.pods if budgets.covering(each)]
        if refusal := budgets.refusal(loss.pods) or (covered and budgets.refusal([*self._covered, *covered])):
            self._shared.obstacle = refusal
            return False
        for each in loss.pods:
            simulation.evict(each)
        # Counting is most of the cost, and placing the claimant counts the node anyway. Only its own queues' figures,
        # and those of other nodes, are needed before that.
        if len(loss.pods) > 1 or self._accounts.job_of[ref].queue.path[-1] is self._turn.job.queue.path[-1]:
            simulation.charge_queues()
        self._taken.append(loss)
        self._covered += covered
        simulation.on_undo(self._taken.pop)
        simulation.on_undo(partial(self._covered.__delitem__, slice(count, None)))
        return True


def lasting_refusal(finder: NodeFinder, pod: Pod, name: str) -> Refusal | None:
    """Why the node would refuse the pod whichever pods left it."""
    verdict = finder.verdict(shape := finder.shape(pod), shape.request(pod), name)
    return verdict if isinstance(verdict, Refusal) and verdict.code not in CURABLE else None


def _started(pod: Pod) -> float:
    return _moment(pod.status.start_time or pod.metadata.creation_timestamp) or 0
