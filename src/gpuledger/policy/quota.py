"""Gangs in their queues, charged from the ledger."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.ledger.books import Books
from gpuledger.ledger.charges import Cards, cards_asked, cards_by_pod
from gpuledger.ledger.demand import Demand
from gpuledger.policy.node_pools import PoolSettings
from gpuledger.policy.queues import GPU, Amounts, Hold, Queues, QueueState, cpu_and_memory, total
from gpuledger.policy.terms import Terms, terms_of
from gpuledger.workloads.gang import Gang
from gpuledger.workloads.gangs import find_gangs

# Without all of one of these, who is owed what is in doubt.
_NEEDED_TO_EVICT = ("Pod", "Node", "ResourceClaim", "ResourceSlice", "Queue", "PriorityClass", "SchedulingShard", None)


@dataclass(eq=False)
class QueuedGang:
    """A gang in a queue that can take it."""

    gang: Gang
    terms: Terms
    queue: QueueState
    accounts: "QueueAccounts"

    def charge(self, amounts: Amounts, sign: int = 1) -> None:
        self.queue.charge(amounts, sign, preemptible=self.terms.preemptible)

    def ask(self, amounts: Amounts, sign: int = 1) -> None:
        for resource, amount in amounts.items():
            for queue in self.queue.path:
                queue.asked[resource] += sign * amount

    @property
    def pool(self) -> str:
        return self.terms.pool or self.queue.pool

    @property
    def pool_settings(self) -> PoolSettings:
        return self.accounts.queues.settings(self.pool)

    def refusal(self, amounts: Amounts, *, charged: bool = False) -> Hold | None:
        return self.queue.refusal(amounts, preemptible=self.terms.preemptible, charged=charged)


class QueueAccounts:
    """One scheduler's jobs. Each queue's `used` and `asked` are filled in."""

    def __init__(self, books: Books, scheduler_name: str) -> None:
        self._snapshot = snapshot = books.snapshot
        self.queues = Queues(snapshot)
        self.may_evict = not any(gap.kind in _NEEDED_TO_EVICT and not gap.object for gap in snapshot.gaps)
        self.job_of: dict[Ref, QueuedGang] = {}
        # For the pods of gangs that no queue can take.
        self.hold_of: dict[Ref, Hold] = {}
        self.sizes: dict[Ref, Amounts] = {}
        self.asks: dict[Ref, Amounts] = {}
        self.gangs = find_gangs(snapshot, lambda pod: pod.spec.scheduler_name == scheduler_name)
        self.jobs = [job for gang in self.gangs if (job := self._admit(gang))]
        # By site, then by pod: every scheduler's.
        self.cards: dict[str, Mapping[Ref, Cards]] = {}
        for site, account in books.accounts.items():
            self.recharge(site, cards_by_pod(account))
        self.estimate([pod for job in self.jobs for pod in job.gang.pending], books.demand)
        for job in self.jobs:
            if job.terms.preemptible:
                job.queue.lowest_priority = min(job.queue.lowest_priority, job.terms.priority)
            for pod in job.gang.pods:
                if pod.spec.node_name:
                    job.charge(self.sizes[pod.ref])
            # What another queueing system still holds back, as Kueue does, earns its queue no share.
            if job.gang.pending:
                job.ask(self.asked_by(pod for pod in job.gang.pending if not pod.spec.scheduling_gates))

    def submit(self, gang: Gang, demand: Demand) -> QueuedGang | None:
        """Take in a gang whose pods do not exist. It adds nothing to what its queue asks for."""
        if job := self._admit(gang):
            self.estimate(gang.pods, demand)
        return job

    def withdraw(self, gang: Gang) -> None:
        for pod in gang.pods:
            for table in (self.job_of, self.hold_of, self.sizes, self.asks):
                table.pop(pod.ref, None)

    def estimate(self, pods: Sequence[Pod], demand: Demand) -> None:
        """Work out what unbound pods ask for."""
        gpus = cards_asked(self._snapshot, demand, pods)
        self.asks |= {pod.ref: {GPU: gpus.get(pod.ref, 0), **self.sizes[pod.ref]} for pod in pods}

    def _admit(self, gang: Gang) -> QueuedGang | None:
        terms = terms_of(self._snapshot, gang)
        if isinstance(queue := self.queues.leaf(terms.queue, terms.pool), Hold):
            self.hold_of |= {pod.ref: queue for pod in gang.pods}
            return None
        job = QueuedGang(gang, terms, queue, self)
        for pod in gang.pods:
            self.job_of[pod.ref], self.sizes[pod.ref] = job, cpu_and_memory(pod)
        return job

    def recharge(self, site: str, held: Mapping[Ref, Cards]) -> None:
        """Take in who now holds a site's cards. One more pod on a shared claim changes what the others pay."""
        before = self.cards.get(site, {})
        self.cards[site] = held
        for sign, cards, others in ((-1, before, held), (1, held, before)):
            for ref, own in cards.items():
                if own != others.get(ref) and (job := self.job_of.get(ref)):
                    job.charge(self.queues.of_cards(own), sign)

    def asked_by(self, pods: Iterable[Pod]) -> dict[str, Exact]:
        """An estimate: what pending pods cost is known only once their devices are chosen."""
        return total(self.asks[pod.ref] for pod in pods)
