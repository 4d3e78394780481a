"""`who`: the holders of a node's cards, or of one of them."""

from collections import defaultdict
from collections.abc import Iterable

from gpuledger.catalog.vendor import pci_address
from gpuledger.cluster.devices import DeviceId
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.owners import top_owner
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.pools import is_node
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.selectors import parse_selector
from gpuledger.cluster.usage import uses_by_device
from gpuledger.errors import InputError, suggestion
from gpuledger.ledger.books import Books
from gpuledger.ledger.dra import holders_of
from gpuledger.ledger.entries import Holding
from gpuledger.ledger.findings import Finding
from gpuledger.ledger.wording import listing
from gpuledger.telemetry.join import Measurements, Telemetry
from gpuledger.telemetry.readings import Reading
from gpuledger.views.check import relevant_findings
from gpuledger.views.measured import Measured, columns, measure, telemetry_warnings
from gpuledger.views.result import Result


class User(Measured, frozen=True, kw_only=True):
    name: str
    kind: str
    allocated: Exact
    devices: list[str]
    workload: str
    created: str | None


class Who(Result, frozen=True, kw_only=True):
    node: str
    gpu: str | None
    holders: list[User]
    # Those with admin access, who hold nothing.
    observers: list[User]
    findings: list[Finding]


def who(
    books: Books,
    node: str,
    gpu: str | None = None,
    *,
    namespace: str | None = None,
    selector: str | None = None,
    telemetry: Telemetry | None = None,
) -> Who:
    if node not in books.accounts:
        raise InputError(f"there is no node {node}{suggestion(node, books.accounts) or ' in the input'}")
    # A pod also holds here what it has from a pool that several nodes reach.
    sites = [node, *(site for site in books.accounts if not is_node(site) and site != node)]
    chosen = _devices_called(books, sites, gpu) if gpu else None
    picks, measurements = parse_selector(selector or ""), measure(books, telemetry)

    def users(site_holdings: Iterable[tuple[str, Holding]]) -> list[User]:
        return _users(
            books,
            measurements,
            (
                (site, holding)
                for site, holding in site_holdings
                if (site == node or (isinstance(holding.holder, Pod) and holding.holder.spec.node_name == node))
                and (chosen is None or (holding.device or holding.card_id) in chosen)
                and namespace in (None, holding.holder.metadata.namespace)
                and picks.matches(holding.holder.metadata.labels)
            ),
        )

    return Who(
        complete=books.complete,
        warnings=[gap.message for gap in books.gaps] + telemetry_warnings(telemetry, measurements),
        node=node,
        gpu=gpu,
        holders=users((site, holding) for site in sites for holding in books.accounts[site].holdings),
        observers=users((site, holding) for site in sites for holding in _observations(books, site)),
        findings=[each for each in relevant_findings(books, None, {node}, telemetry, measurements) if each.node],
    )


def _observations(books: Books, site: str) -> Iterable[Holding]:
    snapshot = books.snapshot
    accelerators = {entry.offer.id for card in books.inventory.dra_cards(site) for entry in card.entries}
    for pool in snapshot.pools_at(site):
        for name, uses in uses_by_device(snapshot, pool.id, admin=True).items():
            if (device := DeviceId(*pool.id, name)) in accelerators:
                yield from (
                    Holding(holder, 0, "", device) for use in uses for holder in holders_of(snapshot, use.claim)
                )


def _users(books: Books, measurements: Measurements | None, holdings: Iterable[tuple[str, Holding]]) -> list[User]:
    grouped: dict[tuple[Ref, str], list[tuple[str, Holding]]] = defaultdict(list)
    for site, holding in holdings:
        grouped[holding.holder.ref, holding.holder.kind].append((site, holding))
    return [
        _user(books, [holding for _, holding in group], measurements.of_holder(group) if measurements else None)
        for _, group in sorted(grouped.items())
    ]


def _user(books: Books, holdings: list[Holding], reading: Reading | None) -> User:
    holder = holdings[0].holder
    workload = top_owner(books.snapshot, holder)
    return User(
        name=str(holder.ref),
        kind=holder.kind,
        allocated=sum(holding.share for holding in holdings),
        devices=sorted({str(holding.device) for holding in holdings if holding.device}),
        workload=f"{workload.kind}/{workload.ref.name}",
        created=holder.metadata.creation_timestamp or None,
        **columns(reading),
    )


def _devices_called(books: Books, sites: list[str], gpu: str) -> set[DeviceId | str]:
    """The name or id of a card selects all its entries; that of a partition selects only the partition."""
    wanted = pci_address(gpu) or gpu.lower()
    chosen: set[DeviceId | str] = set()
    names = []
    for card in (card for site in sites for card in books.inventory.dra_cards(site)):
        for entry in card.entries:
            device, about = entry.offer.id, entry.about
            names.append(device.device)
            is_named = wanted in map(str.lower, (device.device, str(device), *about.own_ids))
            if (is_named and entry.share == 1) or wanted in map(str.lower, (*about.card_ids, about.card_name)):
                chosen.update(each.offer.id for each in card.entries)
            elif is_named:
                chosen.add(device)
    for cards in books.inventory.plugin_cards(sites[0]).values():
        ids = [card.id for card in cards.shared.cards if card.id] if cards.shared else []
        names += ids
        chosen.update(each for each in ids if each.lower() == wanted)
    if not chosen:
        known = (
            f"it has {listing(names, most=8)}" if names else "a device plugin's cards have no names, so leave it out"
        )
        raise InputError(f"node {sites[0]} has no GPU called {gpu}; {known}")
    return chosen
