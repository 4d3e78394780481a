"""Which of several groups to grow."""

import hashlib
import math
import re
from collections.abc import Callable, Sequence

import yaml

from gpuledger.cluster.machines import PRIORITIES_CONFIG_MAP
from gpuledger.cluster.settings import ConfigMap
from gpuledger.ledger.wording import listing
from gpuledger.nodes.situation import Situation
from gpuledger.policy.node_groups import NodeGroup
from gpuledger.policy.node_templates import Template
from gpuledger.policy.prices import Prices
from gpuledger.simulation.estimator import Expansion

_MAX_CHARACTERS = 65_536


class Expanders:
    def __init__(self, situation: Situation, priorities: ConfigMap | None) -> None:
        names, groups = situation.settings.expanders, situation.groups
        self.warnings: list[str] = []
        self._ranks: dict[NodeGroup, int] = {}
        if "priority" in names:
            try:
                self._ranks = _ranks(priorities, groups)
            except ValueError as error:
                self.warnings.append(f"the priority expander is passed over: {PRIORITIES_CONFIG_MAP}: {error}")
        self._prices: dict[NodeGroup, float] = {}
        if "price" in names:
            prices = {group: _price(group.template, situation.settings.prices) for group in groups if group.template}
            self._prices = {group: price for group, price in prices.items() if price is not None}
            if unpriced := [group.name for group in prices if group not in self._prices]:
                self.warnings.append(f"--prices has neither the instance type nor the GPUs of {listing(unpriced)}")
        keys: dict[str, Callable[[Expansion], object]] = {
            "least-waste": lambda option: option.waste,
            "priority": lambda option: self.rank(option.groups[0]),
            "price": self._price_per_pod,
            "most-pods": lambda option: -option.pod_count,
            "least-nodes": lambda option: option.nodes.total(),
            # Drawn from the time of the pass, so that `--now` replays it.
            "random": lambda option: hashlib.sha256(f"{int(situation.now)}/{option.groups[0].name}".encode()).digest(),
        }
        # What the chain leaves open is not left to chance, so that a plan can be replayed.
        self._keys = [keys[name] for name in (*names, "least-waste", "most-pods", "least-nodes")]

    def rank(self, group: NodeGroup) -> tuple[bool, int]:
        """Lower is better. A group that no pattern matches comes last."""
        return group not in self._ranks, -self._ranks.get(group, 0)

    def standing(self, group: NodeGroup) -> tuple[object, ...]:
        """What the chain thinks of a group, whatever it would be bought for. Lower is better."""
        return self.rank(group), self._prices.get(group, math.inf)

    def _price_per_pod(self, option: Expansion) -> float:
        """Offers serve different pods, so their totals cannot be compared. A group with no price comes last."""
        total = sum(nodes * self._prices.get(group, math.inf) for group, nodes in option.nodes.items() if nodes)
        return round(total / option.pod_count, 9) if option.pod_count else math.inf

    def key(self, option: Expansion) -> tuple[object, ...]:
        """Lower is better."""
        return *(key(option) for key in self._keys), option.groups[0].name


def _price(template: Template, prices: Prices) -> float | None:
    """For an hour of one node: that of its instance type, or else of its cards."""
    labels = template.node.metadata.labels
    if (price := prices.of_node(labels.get("node.kubernetes.io/instance-type", ""))) is not None:
        return price
    of_cards = [
        each * float(cards.gpus) for cards in template.cards if (each := prices.of_gpu(cards.model)) is not None
    ]
    return sum(of_cards) if of_cards and len(of_cards) == len(template.cards) else None


def _ranks(config: ConfigMap | None, groups: Sequence[NodeGroup]) -> dict[NodeGroup, int]:
    text = config.data.get("priorities") if config else None
    if text is None:
        raise ValueError("it was not found, or has no key `priorities`")
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"it is longer than {_MAX_CHARACTERS} characters")
    try:
        levels = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError("it is not YAML") from error
    if not (isinstance(levels, dict) and all(isinstance(each, list) for each in levels.values())):
        raise ValueError("it must map whole numbers to lists of regular expressions")
    ranks: dict[NodeGroup, int] = {}
    for level, patterns in levels.items():
        if not re.fullmatch(r"-?\d{1,18}", level, re.A):
            raise ValueError(f"{level[:40]!r} is not a whole number")
        for pattern in patterns:
            try:
                search = re.compile(pattern).search
            except (re.error, TypeError, OverflowError) as error:
                raise ValueError(f"an entry under {level} is not a regular expression") from error
            for group in groups:
                if search(group.name if group.is_cloud else f"{group.object.kind}/{group.name}"):
                    ranks[group] = max(ranks.get(group, int(level)), int(level))
    return ranks
