"""Whose turn it is: the queue that is furthest from its share, level by level, then the first of its jobs."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from itertools import count, islice
from typing import Any, NamedTuple

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.pools import is_node
from gpuledger.cluster.quantity import Exact
from gpuledger.policy.fair_share import divide
from gpuledger.policy.node_pools import pool_of
from gpuledger.policy.queues import CPU, GPU, MEMORY, RESOURCES, Amounts, QueueState, total
from gpuledger.policy.quota import QueuedGang
from gpuledger.simulation.requests import GangRequest, Placed
from gpuledger.simulation.simulation import Simulation


class Turn(NamedTuple):
    job: QueuedGang
    pods: list[Pod]
    asked: Amounts
    # Whether these are the pods that a real gang lacks for its minimum.
    is_minimum: bool

    def request(self, simulation: Simulation) -> GangRequest:
        return GangRequest.of(simulation.snapshot, self.job.gang, self.pods)


def share_out(simulation: Simulation, scheduler_name: str) -> dict[str, Amounts]:
    """Divide among its queues what each node pool has, and return that.

    It is what the pool's sound nodes have, less what is held there by pods that are in no queue.
    """
    snapshot, accounts = simulation.snapshot, simulation.accounts[scheduler_name]
    profile, queues = simulation.profile(scheduler_name), accounts.queues
    pools: dict[str, dict[str, Exact]] = defaultdict(lambda: total([]))
    simulation.charge_queues()
    nodes = {
        name: node for name, node in snapshot.nodes.items() if node.state == "Ready" and not profile.excludes(node)
    }
    for site in (*nodes, *(site for site in accounts.cards if not is_node(site))):
        # With no Queue there is nothing to keep apart.
        pool = pools[pool_of(nodes[site]) if site in nodes and queues.by_name else ""]
        held = accounts.cards.get(site, {})
        others = sum([sum(held[ref].values()) for ref in held if ref not in accounts.job_of])
        pool[GPU] += simulation.headroom(site).cards - others
        if node := nodes.get(site):
            pool[CPU] += simulation.cluster.free_milli(node, CPU)
            pool[MEMORY] += simulation.cluster.free_milli(node, MEMORY) // 1000
            for pod in snapshot.pods_by_node[site]:
                for resource, amount in accounts.sizes.get(pod.ref, {}).items():
                    pool[resource] += amount
    for name in {queue.pool for queue in queues.roots}:
        roots, window = [queue for queue in queues.roots if queue.pool == name], queues.settings(name).usage
        divide(roots, pools[name], window.k_value if window else 0)
    return dict(pools)


def place_in_turn(
    simulation: Simulation, pods: Iterable[Pod], avoid: Collection[str] = (), *, is_exact: bool = True
) -> None:
    """Place as many of our scheduler's pods as it would bind with no eviction, where it would bind them.

    Its choice of nodes depends on which nodes and pods there are, so to be exact takes a new look at all of them.
    """
    by_ref = {pod.ref: pod for pod in pods}
    if by_ref and is_exact:
        simulation.finder.read_mix_again(by_ref.values())
    waiting: dict[QueuedGang, dict[Ref, Pod]] = defaultdict(dict)
    for job in dict.fromkeys(map(simulation.job_of, by_ref.values())):
        if job and not job.gang.problem:
            waiting[job] = {pod.ref: by_ref[pod.ref] for pod in job.gang.pods if pod.ref in by_ref}
    # Queues do not ask yet for the successors of pods that the plan has evicted.
    known = simulation.snapshot.pods
    more = {job: job.accounts.asked_by(p for p in own.values() if p.ref not in known) for job, own in waiting.items()}
    for job, asked in more.items():
        job.ask(asked)
    for name in {pod.spec.scheduler_name for pod in by_ref.values()} if len(waiting) > 1 else ():
        share_out(simulation, name)

    def serve(turn: Turn) -> Turn | None:
        is_placed = isinstance(simulation.place(turn.request(simulation), avoid=avoid), Placed)
        for pod in turn.pods if is_placed or not turn.is_minimum else list(waiting[turn.job].values()):
            del waiting[turn.job][pod.ref]
        return next_turn(simulation, turn.job, waiting[turn.job])

    for job in sorted(waiting, key=lambda job: (-job.terms.priority, job.gang.key)):
        # A gang that is partly bound goes first.
        if simulation.active[job] and (turn := next_turn(simulation, job, waiting[job])) and turn.is_minimum:
            serve(turn)
    take_turns(simulation, filter(None, (next_turn(simulation, job, each) for job, each in waiting.items())), serve)
    for job, asked in more.items():
        job.ask(asked, -1)


def next_turn(simulation: Simulation, job: QueuedGang, available: dict[Ref, Pod]) -> Turn | None:
    """What the job lacks for its minimum, or else its next elastic pod. None where it has too few pods for that."""
    root, active = job.gang.root, simulation.active[job]
    if root.children:
        lacking = root.lacking(active, available)
        is_short, pods = lacking != [], lacking or ([] if lacking is None else root.growth(active, available))
    else:
        short = root.min_pods - len(active)
        is_short, pods = short > 0, list(islice(available.values(), max(1, short))) if len(available) >= short else []
    return Turn(job, pods, job.accounts.asked_by(pods), is_short and job.gang.is_real) if pods else None


class _Entry(NamedTuple):
    key: tuple[Any, ...]
    serial: int
    turn: Turn
    # The child queue that the turn comes from; None in a leaf.
    queue: QueueState | None


def take_turns(simulation: Simulation, first: Iterable[Turn], serve: Callable[[Turn], Turn | None]) -> None:
    """`serve` returns the job's next turn, if it has one."""
    serials = count()
    lines: dict[QueueState | None, list[_Entry]] = {None: []}

    def add(turn: Turn) -> None:
        job = turn.job
        above = len(simulation.active[job]) - job.gang.minimum
        key = -job.terms.priority, (above >= 0) + (above > 0), job.terms.created, job.gang.pods[0].metadata.uid
        heapq.heappush(lines.setdefault(job.queue, []), _Entry((*key, job.gang.key), next(serials), turn, None))

    def enter(queue: QueueState) -> None:
        if line := lines.get(queue):
            parent, turn = queue.path[1] if len(queue.path) > 1 else None, line[0].turn
            heapq.heappush(
                lines.setdefault(parent, []), _Entry(_standing(queue, turn.asked), next(serials), turn, queue)
            )

    for turn in first:
        add(turn)
    for queue in sorted({each for leaf in lines if leaf for each in leaf.path}, key=lambda each: -len(each.path)):
        enter(queue)
    while lines[None]:
        entry = heapq.heappop(lines[None])
        while entry.queue:
            entry = heapq.heappop(lines[entry.queue])
        if following := serve(entry.turn):
            add(following)
        for queue in entry.turn.job.queue.path:
            enter(queue)


def saturation(queue: QueueState, resource: str) -> float:
    used, share = queue.used[resource], queue.fair_share[resource]
    return float(used / share) if share else math.inf if used > 0 else 0


def _standing(queue: QueueState, asked: Amounts) -> tuple[Any, ...]:
    """Lower is served first."""
    used, share = queue.used, queue.fair_share
    wanted = [each for each in RESOURCES if asked.get(each)]
    # Where every queue gets all the CPU that it asks for, the part of that in use says nothing about fairness.
    scarce = [each for each in RESOURCES if share[each] < used[each] + queue.asked[each]] or RESOURCES
    return (
        any(used[each] > share[each] for each in RESOURCES),
        any(used[each] + asked[each] > queue.quota_of(each) for each in wanted),
        -queue.priority,
        any(not share[each] for each in wanted),
        max(saturation(queue, each) for each in scarce),
        # Shares are rounded to whole cards, so where jobs are large it is this that makes queues take turns.
        queue.past_usage.get(GPU, 0) / (queue.weight[GPU] or 1),
        share[GPU],
        queue.created,
        queue.name,
    )
