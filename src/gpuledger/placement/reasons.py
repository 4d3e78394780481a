"""Refusals, grouped over nodes and put into words: what ran out, who has it, and what would help."""

from collections import defaultdict
from collections.abc import Hashable

from msgspec import Struct

from gpuledger.placement import device_advice, node_advice
from gpuledger.placement.group import Group, distinct
from gpuledger.placement.pod_request import PodRequest, Survey
from gpuledger.placement.verdicts import Code, Refusal

_EXPLAINERS = node_advice.EXPLAINERS | device_advice.EXPLAINERS
# Nodes that were never meant for the pod come last, so that the first reason is the one to act on.
_IRRELEVANT = (
    Code.NO_DEVICE_OF_CLASS,
    Code.RESOURCE_NOT_OFFERED,
    Code.NODE_TAINT,
    Code.NODE_SELECTOR,
    Code.NODE_AFFINITY,
    Code.NODE_NAME,
    Code.NODE_POOL,
    Code.SCHEDULER_NODE_SELECTOR,
)


class Reason(Struct, frozen=True):
    code: str
    message: str
    # The smallest change that gets the pod past this step on one of these nodes.
    advice: str
    nodes: list[str]


def reasons(pod_request: PodRequest, survey: Survey) -> list[Reason]:
    groups: dict[Hashable, dict[str, Refusal]] = defaultdict(dict)
    for node, refusal in sorted(survey.refused.items()):
        groups[refusal.code, refusal.subject][node] = refusal
    if not (survey.fitting or survey.refused):
        if pod_request.refusal is None:
            return [
                Reason(Code.NO_NODES.value, "There are no nodes.", "Add Nodes to the input, or to the cluster.", [])
            ]
        return [reason_for(pod_request, pod_request.refusal)]
    ordered = sorted(
        groups.values(), key=lambda refusals: (min(map(relevance_of, distinct(refusals).values())), -len(refusals))
    )
    return [reason_for_group(Group(pod_request, refusals), list(refusals)) for refusals in ordered]


def cannot_tell_reason(cause: str) -> Reason:
    return Reason(Code.CANNOT_TELL.value, f"Cannot tell: {cause}.", "", [])


def reason_for(pod_request: PodRequest, refusal: Refusal) -> Reason:
    """For a refusal that is about no node."""
    return reason_for_group(Group(pod_request, {"": refusal}), [])


def relevance_of(refusal: Refusal) -> tuple[int, bool, float]:
    relevance = _IRRELEVANT.index(refusal.code) + 1 if refusal.code in _IRRELEVANT else -refusal.fatal
    needs_other_nodes = refusal.code in (
        Code.NO_DEVICE_MATCHES,
        Code.TOO_FEW_DEVICES,
        Code.RESOURCE_TOO_SMALL,
        Code.CORDONED,
    )
    return relevance, needs_other_nodes, float(1 - refusal.have / refusal.need) if refusal.need > refusal.have else 0


def reason_for_group(group: Group, nodes: list[str]) -> Reason:
    message, advice = _EXPLAINERS[group.best.code](group)
    return Reason(group.best.code.value, f"{message}.", f"{advice}." if advice else "", nodes)
