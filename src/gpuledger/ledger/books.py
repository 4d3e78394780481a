"""The books of a whole cluster."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from gpuledger.catalog.catalog import Catalog
from gpuledger.cluster.gaps import Gap
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.pools import is_node
from gpuledger.cluster.quantity import Exact, ratio
from gpuledger.cluster.snapshot import UNBOUND, Snapshot
from gpuledger.cluster.storage import STORAGE_KINDS
from gpuledger.ledger.audit import audit_claim, audit_drivers, audit_pool
from gpuledger.ledger.demand import Demand
from gpuledger.ledger.entries import Counts, add_up
from gpuledger.ledger.findings import Finding, by_urgency, finding
from gpuledger.ledger.inventory import Inventory
from gpuledger.ledger.site import Account, SiteCounter
from gpuledger.ledger.wording import listing

_NOT_COUNTED = ("Namespace", *(kind.__name__ for kind in STORAGE_KINDS))


class Waiting(NamedTuple):
    pod: Pod
    gpus: Exact
    # What of its request could not be resolved, and so counts as nothing.
    problems: tuple[str, ...]


class Books:
    """Everything is worked out on first use. The snapshot must not change afterwards."""

    def __init__(self, snapshot: Snapshot, catalog: Catalog) -> None:
        self.snapshot = snapshot
        self.catalog = catalog
        self.inventory = Inventory(snapshot, catalog)
        self.demand = Demand(self.inventory)

    @cached_property
    def accounts(self) -> dict[str, Account]:
        """By site: a node's name or, for devices that several nodes reach, their pool in brackets."""
        sites = self.inventory.sites()
        accounts = {site: SiteCounter(self.inventory, site).count() for site in sites if is_node(site)}
        in_doubt = {site for site, account in accounts.items() if account.lacks_claim}
        for site in sites:
            if not is_node(site):
                # A node that the input lacks may reach anything.
                near = in_doubt - self.snapshot.nodes.keys()
                near |= in_doubt and in_doubt & {node.metadata.name for node in self.inventory.nodes_reaching(site)}
                accounts[site] = SiteCounter(self.inventory, site).count(neighbour_lacks_claim=bool(near))
        return accounts

    @cached_property
    def counts(self) -> Counts:
        return add_up(line.counts for account in self.accounts.values() for line in account.lines)

    @property
    def gaps(self) -> list[Gap]:
        """Those in kinds that only placement reads change no count."""
        return [gap for gap in self.snapshot.gaps if gap.kind not in _NOT_COUNTED]

    @cached_property
    def complete(self) -> bool:
        return not self.gaps and not any(account.lacks_claim for account in self.accounts.values())

    @cached_property
    def waiting(self) -> list[Waiting]:
        """The unbound, unfinished pods that ask for GPUs, or for something that could not be resolved."""
        pods = sorted(self.snapshot.pods_by_node[UNBOUND], key=lambda pod: pod.ref)
        needs = [(pod, [need for need in self.demand.of_pod(pod) if not need.allocated]) for pod in pods]
        sharers = Counter(need.claim for _, of_pod in needs for need in of_pod)
        waiting = []
        for pod, of_pod in needs:
            gpus = sum([ratio(need.amount.gpus, sharers[need.claim] if need.claim else 1) for need in of_pod])
            problems = tuple(need.amount.doubt for need in of_pod if need.amount.unresolved)
            if gpus or problems:
                waiting.append(Waiting(pod, gpus, problems))
        return waiting

    @cached_property
    def findings(self) -> list[Finding]:
        return sorted(self._findings(), key=by_urgency)

    @cached_property
    def warnings(self) -> list[str]:
        """Why a figure may be too low."""
        pods = defaultdict(list)
        for waiting in self.waiting:
            for problem in waiting.problems:
                pods[problem].append(waiting.pod.ref)
        return [gap.message for gap in self.gaps] + [
            f"{problem}, so `pending` may be too low for {listing(refs, most=2)}" for problem, refs in pods.items()
        ]

    def _findings(self) -> Iterator[Finding]:
        snapshot = self.snapshot
        for account in self.accounts.values():
            yield from account.findings
        for pool_id in {*snapshot.slices_by_pool, *snapshot.claims_by_pool}:
            yield from audit_pool(snapshot, self.catalog, pool_id)
        for claim in snapshot.claims.values():
            yield from audit_claim(snapshot, claim)
        yield from audit_drivers(snapshot, self.catalog)
        for gap in self.gaps:
            yield finding("incomplete-input", gap.kind or "Object", gap.object or "(list)", f"{gap.message}.")
