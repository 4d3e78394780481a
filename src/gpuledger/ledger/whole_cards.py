"""What one pod holds of a node that offers only whole cards, so that placing it needs no new count of the node."""

from gpuledger.cluster.links import claims_of
from gpuledger.cluster.pods import Pod
from gpuledger.ledger.inventory import Inventory
from gpuledger.ledger.requests import unclaimed_requests


def whole_cards_held(inventory: Inventory, pod: Pod) -> int | None:
    """For a bound pod. None where it shares a claim, or holds anything but such cards."""
    snapshot, site, held = inventory.snapshot, pod.spec.node_name, 0
    links = claims_of(snapshot, pod)
    cards = {entry.offer.id for card in inventory.dra_cards(site) for entry in card.entries} if links else ()
    for link in links:
        claim = link.claim
        if claim is None or link.key.kind == "PodGroup":
            return None
        if any(user.metadata.name != pod.metadata.name for user in snapshot.pods_by_claim_name[claim.ref]):
            return None
        if (link.shared and claim.metadata.owner) or any(
            r.admin_access or r.device_id not in cards for r in claim.results
        ):
            return None
        held += len(claim.results)
    for resource, units in unclaimed_requests(snapshot, pod, links).items():
        if not isinstance(units, int) or not any(
            resource in each.shares for each in inventory.plugin_cards(site).values()
        ):
            return None
        held += units
    return held
