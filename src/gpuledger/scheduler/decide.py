"""One pass of the scheduler, as a pure function: a list of actions on one simulation."""

from dataclasses import replace

from gpuledger.cluster.draft import supposing
from gpuledger.cluster.snapshot import UNBOUND, Snapshot
from gpuledger.ledger.books import Books
from gpuledger.policy.past_usage import PoolHistory
from gpuledger.scheduler.actions import (
    allocate,
    finish_moves,
    kueue_assignments,
    lost_reservations,
    make_room,
    resume,
    stale_gangs,
)
from gpuledger.scheduler.cycle import Cycle
from gpuledger.scheduler.plan import Decision, SchedulerMemory, SchedulerSettings
from gpuledger.scheduler.readiness import is_reserved
from gpuledger.scheduler.status import Holdings
from gpuledger.scheduler.summary import queue_rows, summarize
from gpuledger.simulation.profiles import KAI_SCHEDULER
from gpuledger.simulation.simulation import Simulation
from gpuledger.simulation.turns import share_out

ACTIONS = (
    lost_reservations.run,
    resume.run,
    finish_moves.run,
    kueue_assignments.run,
    allocate.run,
    make_room.run,
    stale_gangs.run,
)


def decide(books: Books, settings: SchedulerSettings, memory: SchedulerMemory, now: float) -> Decision:
    snapshot, name = books.snapshot, settings.profile.name
    complete, warnings = books.complete, [gap.message for gap in snapshot.gaps]
    with supposing(snapshot, (pod for pods in memory.succeeded.values() for pod in pods)):
        simulation = Simulation(books, [settings.profile], queues_of=[name])
    cycle = Cycle(simulation, settings, replace(memory, usage=_share_out(simulation, name, memory, now)), now)
    queues = queue_rows(cycle.accounts.queues)
    warnings += cycle.accounts.queues.warnings + _left_to_kai(snapshot, name)
    holdings = None
    if settings.applies:
        is_alone = name == KAI_SCHEDULER or all(p.spec.scheduler_name != KAI_SCHEDULER for p in snapshot.pods.values())
        holdings = Holdings.of(snapshot, cycle.accounts, owns_queues=is_alone and not snapshot.lacks("Pod"))
    with simulation.trial():
        for action in ACTIONS:
            action(cycle)
    units, waits = cycle.units(), cycle.waits()
    plan = summarize(units, cycle.clearances, waits, queues, complete, warnings)
    releases = [wait.pod for wait in waits if is_reserved(snapshot, wait.pod)]
    statuses = holdings.with_reasons(waits) if holdings else []
    return Decision(
        plan, cycle.remembered(), units, cycle.clearances, waits, releases, cycle.short_namespaces, statuses
    )


def _share_out(simulation: Simulation, name: str, memory: SchedulerMemory, now: float) -> dict[str, PoolHistory]:
    """Work out the fair shares, and return the history of usage with this moment in it."""
    queues = simulation.accounts[name].queues
    windows = {pool: each.usage for pool, each in queues.pools.items() if each.usage}
    for pool, window in windows.items():
        for queue, usage in memory.usage.get(pool, PoolHistory()).usage(window, now).items():
            if queue in queues.by_name and queues.by_name[queue].pool == pool:
                queues.by_name[queue].past_usage = usage
    capacities, history = share_out(simulation, name), dict(memory.usage)
    for pool, window in windows.items() if not simulation.snapshot.lacks("Pod") else ():
        held = {each.name: each.used for each in queues.by_name.values() if each.pool == pool}
        history[pool] = history.get(pool, PoolHistory()).after(window, now, capacities.get(pool, {}), held)
    return history


def _left_to_kai(snapshot: Snapshot, name: str) -> list[str]:
    waiting = [pod for pod in snapshot.pods_by_node[UNBOUND] if pod.spec.scheduler_name == KAI_SCHEDULER != name]
    advice = f"to take them in place of KAI Scheduler, pass --scheduler-name {KAI_SCHEDULER}"
    return [f"the pods that wait for {KAI_SCHEDULER} are left alone; {advice}"] if waiting else []
