"""Evict the pods that share a card whose reservation pod has gone. The kubelet may give that card to any other pod."""

from gpuledger.catalog import kai
from gpuledger.cluster.snapshot import UNBOUND
from gpuledger.ledger.fractions import reservations
from gpuledger.scheduler.cycle import Cycle
from gpuledger.scheduler.plan import Clearance


def run(cycle: Cycle) -> None:
    snapshot, budgets = cycle.simulation.snapshot, cycle.victims.budgets
    for node in (
        [name for name in snapshot.fractional_pods_by_node if name != UNBOUND] if cycle.accounts.may_evict else ()
    ):
        lost = {pod.ref: pod for each in reservations(snapshot, node) if not each.exists for pod, _ in each.sharers}
        for ref, pod in lost.items():
            is_ours = pod.spec.scheduler_name == cycle.settings.profile.name and kai.groups(pod)
            if is_ours and not (pod.metadata.deletion_timestamp or ref in cycle.untouchable or budgets.refusal([pod])):
                budgets.spend([pod])
                cycle.untouchable.add(ref)
                cycle.clearances.append(
                    Clearance([pod], "The reservation pod of the card that it shares has gone.", [])
                )
