"""Bounds on the whole cluster: nodes, cards, cores and memory."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Literal, NamedTuple

from gpuledger.catalog.vendor import names_model
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.quantity import Exact, ratio
from gpuledger.nodes.settings import Range
from gpuledger.nodes.situation import Situation, is_leaving
from gpuledger.policy.cluster_api import ACCELERATOR_LABEL
from gpuledger.policy.node_groups import NodeGroup
from gpuledger.policy.node_templates import Cards, cards_in


class _Limit(NamedTuple):
    flag: str
    bounds: Range
    measure: Callable[[Node | None, tuple[Cards, ...]], Exact]
    counts: Literal["nodes", "cards", "resource"] = "resource"


class Limits:
    """Towards a maximum counts all that is paid for or ordered, and towards a minimum only what works and stays."""

    def __init__(self, situation: Situation) -> None:
        self._situation = situation
        self._limits = list(_limits(situation))
        self._paid: list[Exact] = [0] * len(self._limits)
        self._working: list[Exact] = [0] * len(self._limits)
        self._of_new = {group: self._measure_new(group) for group in situation.groups}
        self._of_node: dict[str, list[Exact]] = {}
        for site, account in situation.accounts.items() if self._limits else ():
            member, group = situation.members.get(site), situation.group_of.get(site)
            amounts = self._measure(member.node if member else None, cards_in(account.lines))
            if member is None or (member.state == "ready" and not is_leaving(member)):
                self._of_node[site] = amounts
                self._working = _plus(self._working, amounts)
            if group and member and member.state != "ready":
                amounts = list(map(max, amounts, self._of_new[group]))
            self._paid = _plus(self._paid, amounts)
        for group in situation.groups:
            absent = group.unfilled + sum(member.node is None for member in group.staying)
            self._paid = _plus(self._paid, self._of_new[group], absent)

    @property
    def warnings(self) -> list[str]:
        """A limit that is misspelt, or names a model that an empty group does not state, would hold nothing back."""
        return [
            f"{limit.flag} counts no card of any node or group; an empty group can state its model in gpuledger/devices"
            for at, limit in enumerate(self._limits)
            if limit.counts == "cards" and not (self._paid[at] or any(new[at] for new in self._of_new.values()))
        ]

    def room_for(self, group: NodeGroup, bought: Counter[NodeGroup]) -> tuple[float, str]:
        """How many more of its nodes may be added, and the flag that says so."""
        totals = self._paid
        for each, nodes in bought.items() if self._limits else ():
            totals = _plus(totals, self._of_new[each], nodes)
        rooms = [
            (float(max(0, (limit.bounds.most - paid) // amount)), limit.flag)
            for limit, paid, amount in zip(self._limits, totals, self._of_new[group], strict=True)
            if amount
        ]
        most = self._situation.settings.max_nodes_per_scaleup
        return min([(most - bought.total(), f"--max-nodes-per-scaleup {most}"), *rooms], key=lambda each: each[0])

    def needs(self, node: str) -> str:
        """The flag whose minimum the node is needed for, or ""."""
        for limit, total, amount in zip(self._limits, self._working, self._of_node.get(node, ()), strict=False):
            if amount and total - amount < limit.bounds.least:
                return limit.flag
        return ""

    def remove(self, node: str) -> None:
        if amounts := self._of_node.pop(node, None):
            self._working = _plus(self._working, amounts, -1)

    def _measure(self, node: Node | None, cards: tuple[Cards, ...]) -> list[Exact]:
        return [limit.measure(node, cards) for limit in self._limits]

    def _measure_new(self, group: NodeGroup) -> list[Exact]:
        if group.template:
            return self._measure(group.template.node, group.template.cards)
        return [int(limit.counts == "nodes") for limit in self._limits]


def _plus(totals: list[Exact], amounts: list[Exact], times: int = 1) -> list[Exact]:
    return [total + times * amount for total, amount in zip(totals, amounts, strict=True)]


def _limits(situation: Situation) -> Iterator[_Limit]:
    settings = situation.settings
    if most := settings.max_nodes_total:
        yield _Limit(f"--max-nodes-total {most}", Range(0, most), lambda node, _: int(node is not None), "nodes")
    labels = {ACCELERATOR_LABEL, *(group.provided.gpu_label for group in situation.groups)}
    for kind, bounds in settings.gpu_totals:
        yield _Limit(f"--gpu-total {kind}:{bounds.least}:{bounds.most}", bounds, _cards_of(kind, labels), "cards")
    for flag, resource, unit, stated in (
        ("--cores-total", "cpu", 1, settings.cores_total),
        ("--memory-total", "memory", 2**30, settings.memory_total),
    ):
        if stated:
            yield _Limit(f"{flag} {stated.least}:{stated.most}", stated, _amount_of(resource, unit))


def _amount_of(resource: str, unit: int) -> Callable[[Node | None, tuple[Cards, ...]], Exact]:
    def measure(node: Node | None, _: tuple[Cards, ...]) -> Exact:
        amount = node.status.capacity.get(resource) if node else None
        return ratio(amount.value, unit) if amount else 0

    return measure


def _cards_of(kind: str, labels: Collection[str]) -> Callable[[Node | None, tuple[Cards, ...]], Exact]:
    def measure(node: Node | None, cards: tuple[Cards, ...]) -> Exact:
        takes_all = kind == "*" or (node is not None and kind in map(node.metadata.labels.get, labels))
        return sum(
            each.gpus for each in cards if takes_all or kind.lower() == each.vendor or names_model(kind, each.model)
        )

    return measure
