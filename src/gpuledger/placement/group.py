"""The refusals that make one reason."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any, TypeAlias

from gpuledger.cluster.quantity import Exact
from gpuledger.ledger.wording import number
from gpuledger.placement.pod_request import PodRequest
from gpuledger.placement.verdicts import Refusal


def distinct(refusals: Mapping[str, Refusal]) -> dict[str, Refusal]:
    """Nodes that are alike share one refusal, which is kept for the first of them."""
    firsts: dict[int, str] = {}
    for node, refusal in refusals.items():
        firsts.setdefault(id(refusal), node)
    return {node: refusals[node] for node in firsts.values()}


class Group:
    def __init__(self, pod_request: PodRequest, refusals: Mapping[str, Refusal], total: Exact | None = None) -> None:
        """`total` is what all its nodes have, where `refusals` gives only the closest."""
        self._total = total
        self.pod_request = pod_request
        self.snapshot = pod_request.cluster.snapshot
        self.refusals = refusals
        # The node that comes closest.
        self.node, self.best = min(distinct(refusals).items(), key=lambda item: item[1].need - item[1].have)
        self.subject: Any = self.best.subject
        self.detail: Any = self.best.detail

    @property
    def total(self) -> Exact:
        return sum(refusal.have for refusal in self.refusals.values()) if self._total is None else self._total

    @property
    def short(self) -> Exact:
        return self.best.need - self.best.have


# Gives a message and advice, both without a full stop.
Explainer: TypeAlias = Callable[[Group], tuple[str, str]]


def nearest(wanted: str, known: Iterable[str]) -> str | None:
    """Text that contains what was typed is nearer than text that merely looks like it."""
    return max(
        sorted(set(known)),
        key=lambda text: (
            wanted.lower() in text.lower(),
            difflib.SequenceMatcher(None, wanted.lower(), text.lower()).ratio(),
        ),
        default=None,
    )


def amount(name: str, value: Exact) -> str:
    """A quantity as people would write it for this resource or capacity."""
    if any(word in name.lower() for word in ("memory", "storage", "hugepages")):
        for power, suffix in ((40, "Ti"), (30, "Gi"), (20, "Mi")):
            if value >= 2**power:
                return f"{number(Fraction(value, 2**power))}{suffix}"
    return number(value, 3)
