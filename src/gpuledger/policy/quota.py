"""Gangs in their queues, charged from the ledger; and which pending pods more nodes would not help."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.ledger.books import Books
from gpuledger.ledger.charges import Cards, cards_asked, cards_by_pod
from gpuledger.policy.queues import GPU, Amounts, Hold, Queues, QueueState, cpu_and_memory, total
from gpuledger.policy.terms import Terms, terms_of
from gpuledger.workloads.gang import Gang
from gpuledger.workloads.gangs import find_gangs

SCHEDULER_NAME = "gpuledger"


@dataclass(eq=False)
class QueuedGang:
    """A gang in a queue that can take it."""

    gang: Gang
    terms: Terms
    queue: QueueState

    def charge(self, amounts: Amounts, sign: int = 1) -> None:
        self.queue.charge(amounts, sign, preemptible=self.terms.preemptible)

    def refusal(self, amounts: Amounts, *, charged: bool = False) -> Hold | None:
        return self.queue.refusal(amounts, preemptible=self.terms.preemptible, charged=charged)


class QueueAccounts:
    """One scheduler's jobs. Each queue's `used` and `asked` are filled in."""

    def __init__(self, books: Books, scheduler_name: str) -> None:
        snapshot = books.snapshot
        self.queues = Queues(snapshot)
        self.jobs: list[QueuedGang] = []
        self.job_of: dict[Ref, QueuedGang] = {}
        self.without_queue: list[tuple[Gang, Hold]] = []
        for gang in find_gangs(snapshot, lambda pod: pod.spec.scheduler_name == scheduler_name):
            terms = terms_of(snapshot, gang)
            queue = self.queues.leaf(terms.queue)
            if isinstance(queue, Hold):
                self.without_queue.append((gang, queue))
            else:
                self.jobs.append(job := QueuedGang(gang, terms, queue))
                if terms.preemptible:
                    queue.lowest_priority = min(queue.lowest_priority, terms.priority)
                self.job_of |= {pod.ref: job for pod in gang.pods}

        # By site, then by pod: every scheduler's.
        self.cards: dict[str, Mapping[Ref, Cards]] = {}
        for site, account in books.accounts.items():
            self.recharge(site, cards_by_pod(account))
        self.sizes = {pod.ref: cpu_and_memory(pod) for job in self.jobs for pod in job.gang.pods}
        pending = [pod for job in self.jobs for pod in job.gang.pending]
        gpus = cards_asked(books, pending)
        self.asks: dict[Ref, Amounts] = {pod.ref: {GPU: gpus.get(pod.ref, 0), **self.sizes[pod.ref]} for pod in pending}
        for job in self.jobs:
            for pod in job.gang.pods:
                if pod.spec.node_name:
                    job.charge(self.sizes[pod.ref])
            for resource, amount in self.asked_by(job.gang.pending).items():
                for queue in job.queue.path:
                    queue.asked[resource] += amount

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


def held_back(books: Books, scheduler_names: Collection[str] = (SCHEDULER_NAME,)) -> dict[Ref, str]:
    """The pending pods that would wait however much room there was, each with the reason.

    Those ahead in a queue use up its limit first: under a limit of 4, six of ten one-GPU pods are held back.
    """
    found: dict[Ref, str] = {}
    for name in scheduler_names:
        roster = QueueAccounts(books, name)
        for gang, hold in roster.without_queue:
            found |= {pod.ref: hold.message for pod in gang.pending}
        for job in sorted(roster.jobs, key=lambda job: (-job.terms.priority, job.terms.created, job.gang.key)):
            together = job.gang.lacking() or []
            refs = {pod.ref for pod in together}
            for pods in (together, *([pod] for pod in job.gang.pending if pod.ref not in refs)):
                amounts = roster.asked_by(pods)
                if not (refusal := job.refusal(amounts)):
                    job.charge(amounts)
                    continue
                found |= {pod.ref: refusal.message for pod in (job.gang.pending if pods is together else pods)}
                if pods is together:
                    break
    return found
