"""What the queues of `gpuledger schedule` would let through. A replica past its queue's limit would stay Pending."""

from collections.abc import Sequence

from gpuledger.cluster.meta import condition
from gpuledger.cluster.owners import Workload
from gpuledger.cluster.scheduling import Queue
from gpuledger.ledger.books import Books
from gpuledger.policy import quota
from gpuledger.policy.queues import Amounts, Hold, cpu_and_memory, total
from gpuledger.policy.terms import terms_of
from gpuledger.replicas.roster import Roster
from gpuledger.replicas.variants import Variant
from gpuledger.workloads.gangs import Gang, GangKey


class QueueLimits:
    def __init__(self, books: Books, rosters: Sequence[Roster]) -> None:
        # By variant: its place in a queue and what one replica costs there, or why it has no queue.
        self._jobs: dict[Variant, tuple[quota.Job, Amounts] | Hold] = {}
        ours = [r for r in rosters if r.variant.shape.roles[0].pod.spec.scheduler_name == quota.SCHEDULER_NAME]
        if not (ours and books.snapshot.table(Queue)):
            return
        charged = quota.Roster(books, quota.SCHEDULER_NAME)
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
                self._jobs[variant] = queue
                continue
            cards = charged.queues.of_cards({variant.accelerator: variant.gpus or 0})
            cost = total([cards, *(cpu_and_memory(role.pod) for role in roles for _ in range(role.pods))])
            self._jobs[variant] = quota.Job(gang, terms, queue), cost
            self.charge(variant, max(0, variant.current - len(roster.replicas)))

    def charge(self, variant: Variant, replicas: int) -> None:
        if (found := self._jobs.get(variant)) and not isinstance(found, Hold):
            found[0].charge(found[1], replicas)

    def refusal(self, variant: Variant) -> str:
        """Why it may not have one more replica, or ""."""
        found = self._jobs.get(variant)
        hold = found if found is None or isinstance(found, Hold) else found[0].refusal(found[1])
        return f"{hold.message[0].lower()}{hold.message[1:].removesuffix('.')}" if hold else ""
