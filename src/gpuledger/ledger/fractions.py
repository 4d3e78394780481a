"""The units that KAI Scheduler's reservation pods stand on, and the pods that really hold them."""

from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.catalog import kai
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.ledger.entries import Tally, balanced
from gpuledger.ledger.findings import finding
from gpuledger.ledger.sharing import by_capacity
from gpuledger.ledger.wording import listing


class Reservation(NamedTuple):
    group: str
    placeholder: Pod
    # False where the sharers have outlived their reservation pod, so that Kubernetes takes the unit for free.
    exists: bool
    # Each with its part of the unit, or None where that cannot be known.
    sharers: list[tuple[Pod, Exact | None]]


def is_placeholder(pod: Pod) -> bool:
    return kai.GROUP_LABEL in pod.metadata.labels and not pod.asks_for_fraction


def reservations(snapshot: Snapshot, site: str) -> list[Reservation]:
    found = {
        group: Reservation(group, pod, True, [])
        for pod in sorted(filter(is_placeholder, snapshot.pods_by_node[site]), key=lambda pod: pod.ref)
        if pod.spec.effective_requests().get(kai.RESOURCE) == 1
        for group in kai.groups(pod)[:1]
    }
    for pod in sorted(snapshot.fractional_pods_by_node[site], key=lambda pod: pod.ref):
        request, groups = kai.request(pod), kai.groups(pod)
        # To kube-scheduler the annotation means nothing.
        if request is None or not (groups or pod.names_another_scheduler):
            continue
        for group in groups or [f"{pod.ref}/{at}" for at in range(min(request.cards, 64))]:
            if group not in found:
                found[group] = Reservation(group, kai.reservation(site, group), False, [])
            found[group].sharers.append((pod, kai.portion(request.share, snapshot.nodes.get(site))))
    return list(found.values())


def pass_to_sharers(tally: Tally, site: str, reserved: list[Reservation], *, can_take_more: bool) -> None:
    """What the placeholders were counted as holding goes to the sharers. A unit with none is on its way back."""
    by_placeholder = {each.placeholder.ref: each for each in reserved}
    lines, holdings = {line.name: at for at, line in enumerate(tally.lines)}, []
    for holding in tally.holdings:
        found = by_placeholder.get(holding.holder.ref) if not holding.device else None
        if found is None:
            holdings.append(holding)
            continue
        division = by_capacity([{"unit": part or 0} for _, part in found.sharers], {"unit": 1})
        pods = [pod for pod, _ in found.sharers]
        holdings += [
            replace(holding, holder=pod, share=holding.share * part)
            for pod, part in zip(pods, division.parts, strict=True)
        ]
        rest, line = holding.share * (1 - sum(division.parts)), tally.lines[lines[holding.line]]
        free = line.counts.free + (rest if pods and can_take_more else 0)
        tally.lines[lines[line.name]] = replace(
            line, counts=balanced(line.counts.gpus, line.counts.allocated - rest, free)
        )
        if division.exceeded:
            message = f"The fractions of {listing(pod.ref for pod in pods)} add up to more than the card they share."
            tally.findings.append(finding("overcommitted", "Node", site, message, node=site))
    tally.holdings = holdings
