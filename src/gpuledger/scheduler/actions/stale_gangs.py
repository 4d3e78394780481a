"""Evict a gang that stays below its minimum. It holds GPUs and can do nothing with them."""

from gpuledger.ledger.wording import plural
from gpuledger.policy.node_pools import STALE_GANGS
from gpuledger.scheduler.cycle import Cycle
from gpuledger.scheduler.plan import Clearance


def run(cycle: Cycle) -> None:
    if cycle.is_full:
        return
    budgets = cycle.victims.budgets
    for job in cycle.accounts.jobs:
        gang, active = job.gang, cycle.simulation.active[job]
        if not gang.is_short:
            continue
        if gang.bound or gang.lacking() is None:
            cycle.short_namespaces.add(gang.key.ref.namespace)
        if not gang.bound or gang.succeeded or any(pod.ref in cycle.nominated for pod in gang.pending):
            continue
        since = cycle.short_since[gang.key] = cycle.memory.short_since.get(gang.key, cycle.now)
        grace = job.terms.staleness_grace_seconds
        grace = cycle.settings.staleness_grace_seconds if grace is None else grace
        pods = list(active.values())
        is_stale = (
            cycle.allows(STALE_GANGS, job) and 0 <= grace <= cycle.now - since and gang.root.lacking(active, ()) is None
        )
        if pods and is_stale and cycle.untouchable.isdisjoint(active) and not budgets.refusal(pods):
            budgets.spend(pods)
            reason = f"{gang.key} has had only {len(pods)} of the {plural(gang.minimum, 'pod')} that it needs."
            cycle.clearances.append(Clearance(pods, reason, []))
