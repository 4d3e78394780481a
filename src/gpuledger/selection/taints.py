"""The taints of a device: those in its slice, and those that DeviceTaintRules add out of sight."""

from gpuledger.cluster.devices import TaintSelector, expressions
from gpuledger.cluster.pools import Offer
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.taints import Taint
from gpuledger.selection.matching import selects


def blocking_taints(snapshot: Snapshot, offer: Offer) -> list[Taint]:
    taints = [taint for taint in offer.device.taints if taint.blocks]
    rules = snapshot.taint_rules_by_pool
    for rule in (*rules[None], *rules[offer.id.pool]) if snapshot.taint_rules else ():
        selector = rule.spec.device_selector
        if selector is not None and rule.spec.taint.blocks and _picks(snapshot, selector, offer):
            taints.append(rule.spec.taint)
    return taints


def _picks(snapshot: Snapshot, selector: TaintSelector, offer: Offer) -> bool:
    wanted = (selector.driver, selector.pool, selector.device)
    if any(part not in (None, actual) for part, actual in zip(wanted, offer.id, strict=True)):
        return False
    selectors = selector.selectors
    if selector.device_class_name:
        device_class = snapshot.classes.get(selector.device_class_name)
        if device_class is None:
            return False
        selectors = device_class.spec.selectors + selectors
    return selects(expressions(selectors), offer) is True
