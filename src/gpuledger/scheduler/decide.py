"""One pass of the scheduler, as a pure function: a list of actions on one simulation."""

from gpuledger.cluster.draft import supposing
from gpuledger.ledger.books import Books
from gpuledger.scheduler.actions import allocate, make_room, resume, stale_gangs
from gpuledger.scheduler.cycle import Cycle
from gpuledger.scheduler.plan import Decision, SchedulerMemory, SchedulerSettings
from gpuledger.scheduler.readiness import is_reserved
from gpuledger.scheduler.summary import queue_rows, summarize
from gpuledger.simulation.simulation import Simulation
from gpuledger.simulation.turns import share_out

ACTIONS = (resume.run, allocate.run, make_room.run, stale_gangs.run)


def decide(books: Books, settings: SchedulerSettings, memory: SchedulerMemory, now: float) -> Decision:
    snapshot, name = books.snapshot, settings.profile.name
    complete, warnings = books.complete, [gap.message for gap in snapshot.gaps]
    with supposing(snapshot, (pod for pods in memory.succeeded.values() for pod in pods)):
        simulation = Simulation(books, [settings.profile], queues_of=[name])
    share_out(simulation, name)
    cycle = Cycle(simulation, settings, memory, now)
    queues = queue_rows(cycle.accounts.queues)
    with simulation.trial():
        for action in ACTIONS:
            action(cycle)
    units, waits = cycle.units(), cycle.waits()
    plan = summarize(units, cycle.clearances, waits, queues, complete, warnings + cycle.accounts.queues.warnings)
    releases = [wait.pod for wait in waits if is_reserved(snapshot, wait.pod)]
    return Decision(plan, cycle.remembered(), units, cycle.clearances, waits, releases, cycle.short_namespaces)
