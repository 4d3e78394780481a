"""What the queues of `gpuledger schedule` would let through. A replica past its queue's limit would stay Pending."""

from collections.abc import Sequence

from gpuledger.cluster.meta import condition
from gpuledger.cluster.owners import Workload
from gpuledger.cluster.scheduling import Queue
from gpuledger.ledger.books import Books
from gpuledger.policy import quota
from gpuledger.policy.queues import Amounts, Hold, cpu_and_memory, total
from gpuledger.policy.terms import terms_of
from gpuledger.replicas.roster import VariantReplicas
from gpuledger.replicas.variants import Variant
from gpuledger.workloads.gang import Gang, GangKey


class QueueLimits:
    def __init__(self, books: Books, rosters: Sequence[VariantReplicas]) -> None:
        # By variant: its place in a queue and what one replica costs there.
        self._jobs: dict[Variant, tuple[quota.QueuedGang, Amounts]] = {}
        self._without_queue: dict[Variant, Hold] = {}
        ours = [r for r in rosters if r.variant.shape.roles[0].pod.spec.scheduler_name == quota.SCHEDULER_NAME]
        if not (ours and books.snapshot.table(Queue)):
            return
        charged = quota.QueueAccounts(books, quota.SCHEDULER_NAME)
        for job in charged.jobs:
            # Pods that the scheduler has yet to look at are ahead of any that we add.
            unseen = (pod for pod in job.gang.pending if not condition(pod.status.conditions, "PodScheduled"))
            job.charge(charged.asked_by(unseen))
        for roster in ours:
            variant, roles = roster.variant, roster.variant.shape.roles
            workload = Workload(variant.target.kind, variant.target.ref)
            gang = Gang(GangKey(*workload), [roles[0].pod], owners=[(workload, variant.target)])
            terms = terms_of(books.snapshot, gang)
            if isinstance(queue := charged.queues.leaf(terms.queue), Hold):
                self._without_queue[variant] = queue
                continue
            cards = charged.queues.of_cards({variant.accelerator: variant.gpus or 0})
            cost = total([cards, *(cpu_and_memory(role.pod) for role in roles for _ in range(role.pods))])
            self._jobs[variant] = quota.QueuedGang(gang, terms, queue), cost
            self.charge(variant, max(0, variant.current - len(roster.replicas)))

    def charge(self, variant: Variant, replicas: int) -> None:
        if variant in self._jobs:
            job, cost = self._jobs[variant]
            job.charge(cost, replicas)

    def refusal(self, variant: Variant) -> str:
        """Why it may not have one more replica, or ""."""
        hold = self._without_queue.get(variant)
        if variant in self._jobs:
            job, cost = self._jobs[variant]
            hold = job.refusal(cost)
        return f"{hold.message[0].lower()}{hold.message[1:].removesuffix('.')}" if hold else ""
