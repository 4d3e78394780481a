"""The books of a whole cluster."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from gpuledger.catalog.catalog import Catalog
from gpuledger.cluster.decode import (
    ADMISSION_KINDS,
    CONTROLLER_KINDS,
    TEMPLATE_KINDS,
    WORKLOAD_KINDS,
)
from gpuledger.cluster.gaps import Gap
from gpuledger.cluster.meta import Object
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.pools import is_node
from gpuledger.cluster.quantity import Exact, ratio
from gpuledger.cluster.snapshot import UNBOUND, Snapshot
from gpuledger.cluster.storage import STORAGE_KINDS
from gpuledger.ledger.audit import audit_claim, audit_drivers, audit_pool
from gpuledger.ledger.changes import Outdated
from gpuledger.ledger.demand import Demand
from gpuledger.ledger.entries import Counts, add_up, negated
from gpuledger.ledger.findings import Finding, by_urgency, finding
from gpuledger.ledger.inventory import Inventory
from gpuledger.ledger.queued import OF_BACKLOG, Queued, queued_in
from gpuledger.ledger.site import Account, SiteCounter
from gpuledger.ledger.wording import listing

_NOT_COUNTED = {
    "Namespace",
    "ComputeDomain",
    *(
        kind.__name__
        for kind in (*STORAGE_KINDS, *CONTROLLER_KINDS, *WORKLOAD_KINDS, *ADMISSION_KINDS, *TEMPLATE_KINDS)
    ),
}
# One of these that is malformed is reported all the same, since it may have named a row.
_OWNERS = ("Deployment", "ReplicaSet", "StatefulSet", "CronJob")


class Waiting(NamedTuple):
    pod: Pod
    gpus: Exact
    # What of its request could not be resolved, and so counts as nothing.
    problems: tuple[str, ...]


def waiting_in(snapshot: Snapshot, demand: Demand) -> list[Waiting]:
    pods = sorted(snapshot.pods_by_node[UNBOUND], key=lambda pod: pod.ref)
    needs = [(pod, [need for need in demand.of_pod(pod) if not need.allocated]) for pod in pods]
    sharers = Counter(need.claim for _, of_pod in needs for need in of_pod)
    found = []
    for pod, of_pod in needs:
        gpus = sum([ratio(need.amount.gpus, sharers[need.claim] if need.claim else 1) for need in of_pod])
        problems = tuple(need.amount.doubt for need in of_pod if need.amount.unresolved)
        if gpus or problems:
            found.append(Waiting(pod, gpus, problems))
    return found


class Books:
    """Everything is worked out on first use. Unless the books `follow` it, the snapshot must not change afterwards.

    Books that follow note what each change makes out of date, and recount just that when they are next read, with
    the same functions that count from scratch.
    """

    def __init__(self, snapshot: Snapshot, catalog: Catalog, *, follow: bool = False) -> None:
        self.snapshot = snapshot
        self.catalog = catalog
        self.follows = follow
        self._start_over()
        if follow:
            snapshot.observers.append(self._changed)

    def _start_over(self) -> None:
        self._gaps = list(self.snapshot.gaps)
        self._outdated = Outdated()
        self._inventory = Inventory(self.snapshot, self.catalog)
        self._demand = Demand(self._inventory)
        self._accounts: dict[str, Account] | None = None
        self._counts = Counts()
        self._lacking_claims: set[str] = set()
        self._with_unknown_holders: set[str] = set()
        self._far_sites: set[str] = set()
        self._far_sites_outdated = False
        self._audits: dict[Hashable, list[Finding]] | None = None
        self._waiting: list[Waiting] | None = None
        self._queued: list[Queued] | None = None

    def _changed(self, old: Object | None, new: Object | None) -> None:
        self._outdated.note(self._inventory, old, new)
        # Of a pod, it matters only whether it is there.
        if not (isinstance(old, Pod) and isinstance(new, Pod) and old.finished == new.finished):
            self._queued = None

    def _catch_up(self) -> None:
        outdated = self._outdated
        if outdated.everything or self._gaps != self.snapshot.gaps:
            self._start_over()
            return
        if outdated.hardware:
            self._demand, self._far_sites_outdated = Demand(self._inventory), True
        if outdated.hardware or outdated.waiting:
            self._waiting = None
        outdated.hardware = outdated.waiting = False

    @property
    def inventory(self) -> Inventory:
        self._catch_up()
        return self._inventory

    @property
    def demand(self) -> Demand:
        self._catch_up()
        return self._demand

    @property
    def accounts(self) -> Mapping[str, Account]:
        """By site: a node's name or, for devices that several nodes reach, their pool in brackets."""
        self._catch_up()
        if self._accounts is None:
            self._accounts, self._outdated.sites = {}, set(self._inventory.sites())
        if sites := self._outdated.sites:
            self._outdated.sites = set()
            was_lacking = set(self._lacking_claims)
            self._far_sites.update(site for site in sites if not is_node(site))
            self._recount(self._accounts, sorted(filter(is_node, sites)))
            affects_all = self._far_sites_outdated or was_lacking != self._lacking_claims
            self._recount(self._accounts, sorted(self._far_sites if affects_all else self._far_sites & sites))
            self._far_sites_outdated = False
        # So that books which are read only for their totals do not gather a list of all that ever changed.
        if len(self._outdated.claims) + len(self._outdated.pools) > 2 * len(self.snapshot.claims) + 1000:
            self._audits, self._outdated.claims, self._outdated.pools = None, set(), set()
        return self._accounts

    def _recount(self, accounts: dict[str, Account], sites: Iterable[str]) -> None:
        snapshot, changes = self.snapshot, [self._counts]
        for site in sites:
            if (old := accounts.pop(site, None)) and old.lines:
                changes.append(negated(old.counts))
            self._lacking_claims.discard(site)
            self._with_unknown_holders.discard(site)
            if site in snapshot.nodes or site in snapshot.slices_by_site or site in snapshot.pods_by_node:
                counter = SiteCounter(self._inventory, site)
                account = accounts[site] = counter.count(neighbour_lacks_claim=self._is_near_missing_claim(site))
                changes.append(account.counts)
                if account.lacks_claim:
                    self._lacking_claims.add(site)
                if account.has_unknown_holder:
                    self._with_unknown_holders.add(site)
            else:
                self._inventory.forget_site(site)
        self._counts = add_up(changes)

    def _is_near_missing_claim(self, site: str) -> bool:
        if is_node(site) or not self._lacking_claims:
            return False
        reaching = {node.metadata.name for node in self._inventory.nodes_reaching(site)}
        # A node that the input lacks may reach anything.
        return any(name in reaching or name not in self.snapshot.nodes for name in self._lacking_claims)

    @property
    def counts(self) -> Counts:
        return self._counts if self.accounts else Counts()

    @property
    def gaps(self) -> list[Gap]:
        """Those in kinds that only placement or a controller reads change no count."""
        gaps = self.snapshot.gaps
        return [gap for gap in gaps if gap.kind not in _NOT_COUNTED or (gap.object and gap.kind in _OWNERS)]

    @property
    def complete(self) -> bool:
        return not self.gaps and not (self.accounts and (self._lacking_claims or self._with_unknown_holders))

    @property
    def waiting(self) -> list[Waiting]:
        """The unbound, unfinished pods that ask for GPUs, or for something that could not be resolved."""
        demand = self.demand
        if self._waiting is None:
            self._waiting = waiting_in(self.snapshot, demand)
        return self._waiting

    @property
    def queued(self) -> list[Queued]:
        demand = self.demand
        if self._queued is None:
            self._queued = queued_in(self.snapshot, demand)
        return self._queued

    @property
    def findings(self) -> list[Finding]:
        found = [each for account in self.accounts.values() for each in account.findings]
        found += [each for audit in self._current_audits().values() for each in audit]
        found += audit_drivers(self.snapshot, self.catalog)
        found += [
            finding("incomplete-input", g.kind or "Object", g.object or "(list)", f"{g.message}.") for g in self.gaps
        ]
        return sorted(found, key=by_urgency)

    def _current_audits(self) -> dict[Hashable, list[Finding]]:
        snapshot, outdated = self.snapshot, self._outdated
        if self._audits is None:
            self._audits = {}
            outdated.pools, outdated.claims = {*snapshot.slices_by_pool, *snapshot.claims_by_pool}, set(snapshot.claims)
        fresh: list[tuple[Hashable, list[Finding]]] = [
            (("pool", each), list(audit_pool(snapshot, self.catalog, each))) for each in outdated.pools
        ]
        for ref in outdated.claims:
            fresh.append(
                (("claim", ref), list(audit_claim(snapshot, snapshot.claims[ref])) if ref in snapshot.claims else [])
            )
        for key, findings in fresh:
            self._audits.pop(key, None)
            self._audits.update({key: findings} if findings else {})
        outdated.pools, outdated.claims = set(), set()
        return self._audits

    @property
    def warnings(self) -> list[str]:
        """Why a figure may be too low."""
        askers = defaultdict(list)
        for waiting in self.waiting:
            for problem in waiting.problems:
                askers[problem, "pending"].append(waiting.pod.ref)
        for queued in self.queued:
            for problem in queued.problems:
                askers[problem, "queued"].append(queued.shape.ref)
        return [
            *(gap.message for gap in self.gaps),
            *(f"{gap.message}, so `queued` may be too low" for gap in self.snapshot.gaps if gap.kind in OF_BACKLOG),
            *(
                f"{problem}, so `{figure}` may be too low for {listing(refs, most=2)}"
                for (problem, figure), refs in askers.items()
            ),
        ]
