"""What pods hold and ask for, in the form in which queues are charged."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from gpuledger.cluster.links import ClaimKey, claims_of
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact, ratio
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.ledger.demand import Demand
from gpuledger.ledger.dra import holders_of
from gpuledger.ledger.entries import Tally

# Cards by model.
Cards: TypeAlias = dict[str, Exact]


def cards_by_pod(account: Tally) -> dict[Ref, Cards]:
    """What a claim holds with no bound pod is nobody's."""
    models = {line.name: line.model for line in account.lines}
    found: dict[Ref, Cards] = {}
    for holding in account.holdings:
        if isinstance(holding.holder, Pod):
            cards, model = found.setdefault(holding.holder.ref, {}), models.get(holding.line, "")
            cards[model] = cards.get(model, 0) + holding.share
    return found


def cards_asked(snapshot: Snapshot, demand: Demand, pods: Sequence[Pod]) -> dict[Ref, Exact]:
    """What binding these pods would add: each claim once, split evenly, and none that a bound pod holds already."""
    needs = [(pod, demand.of_pod(pod)) for pod in pods if pod.may_use_devices()]
    sharers = Counter(need.claim for _, of_pod in needs for need in of_pod if need.shared)
    held = _held_claims(snapshot, (pod for pod, of_pod in needs if any(need.allocated for need in of_pod)))
    return {
        pod.ref: sum([ratio(need.amount.gpus, sharers[need.claim] or 1) for need in of_pod if need.claim not in held])
        for pod, of_pod in needs
    }


def _held_claims(snapshot: Snapshot, pods: Iterable[Pod]) -> set[ClaimKey]:
    claims = {link.key: link.claim for pod in pods for link in claims_of(snapshot, pod) if link.shared and link.claim}
    return {key for key, claim in claims.items() if isinstance(holders_of(snapshot, claim)[0], Pod)}


def sites_of(snapshot: Snapshot, pod: Pod) -> set[str]:
    """Those whose accounts change when a bound pod comes or goes."""
    sites = {pod.spec.node_name}
    for link in claims_of(snapshot, pod):
        for result in link.claim.results if link.claim else ():
            if offer := snapshot.offer(result.device_id):
                sites.add(offer.site)
    return sites
