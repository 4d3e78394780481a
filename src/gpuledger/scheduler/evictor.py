"""Carry out a plan's evictions, through the Eviction API."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import takewhile

from gpuledger.cluster.disruption import PodDisruptionBudget
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.times import timestamp
from gpuledger.errors import GpuledgerError
from gpuledger.policy.budgets import Budgets
from gpuledger.runtime.logs import log
from gpuledger.scheduler.plan import Clearance
from gpuledger.scheduler.writes import Writes


def rehearse(writes: Writes, clearances: Sequence[Clearance]) -> tuple[list[Clearance], dict[Ref, GpuledgerError]]:
    """Those that can go ahead, and the pods that were refused.

    A claimant may count on room that was left over from an earlier one's victims, so none after a refusal goes ahead.
    """
    victims = [pod for each in clearances for pod in each.victims]
    known = Budgets(writes.snapshot)
    refs = {budget.ref for pod in victims for budget in known.covering(pod)}
    # A dry run judges each pod alone, so the sum is checked on the budgets as they are this moment.
    for _, outcome in writes.each(lambda ref: writes.writer.read(PodDisruptionBudget, ref), refs):
        if isinstance(outcome, GpuledgerError):
            raise outcome
    tried = writes.each(lambda pod: writes.writer.evict(pod, dry_run=True), victims)
    refused = {pod.ref: error for pod, error in tried if error}
    budgets = Budgets(writes.snapshot)

    def can_go(clearance: Clearance) -> bool:
        if any(pod.ref in refused for pod in clearance.victims) or budgets.refusal(clearance.victims):
            return False
        budgets.spend(clearance.victims)
        return True

    return list(takewhile(can_go, clearances)), refused


def evict(writes: Writes, clearances: Sequence[Clearance]) -> list[Pod]:
    """Returns the pods that were evicted."""
    budgets, loop = Budgets(writes.snapshot), writes.loop
    # Evictions under one budget would conflict with each other, so they go one after another.
    lanes: dict[Hashable, list[tuple[Pod, str]]] = defaultdict(list)
    for clearance in clearances:
        for pod in clearance.victims:
            lanes[tuple(each.ref for each in budgets.covering(pod)) or pod.ref].append((pod, clearance.reason))
    evicted: list[tuple[Pod, str]] = []

    def run(lane: list[tuple[Pod, str]]) -> None:
        for pod, reason in lane:
            writes.writer.evict(pod)
            evicted.append((pod, reason))

    for lane, error in writes.each(run, lanes.values()):
        if error:
            log.warning(f"an eviction failed: {error}")
            for pod, _ in lane:
                writes.doubt(pod, error)
    for pod, reason in evicted:
        writes.expect(pod, deleted_at=timestamp(loop.clock() + pod.spec.termination_grace_period_seconds))
        loop.events.record(pod, "Preempted", reason, warning=True)
        log.info(f"evicted {pod.ref}: {reason}")
    return [pod for pod, _ in evicted]
