"""NVIDIA cards that are passed through to virtual machines. Their plugin names each resource after the product."""

import re
from collections.abc import Mapping

from gpuledger.catalog.vendor import PluginCards, model_name, spread

# `GA102GL_A10`, from the PCI database, which names switches and a card's other functions in the same way.
_CARD = re.compile(
    r"nvidia\.com/(?:pgpu|(?:G[A-Z]|TU|AD)\d{2,3}[A-Z]*_(?!.*(?:SWITCH|AUDIO|USB|BRIDGE))(?P<model>[\w.-]+))"
)
# `NVIDIA_A10-12Q` or `GRID_A100-1-5C`.
_VGPU = re.compile(r"nvidia\.com/(?P<model>(?:NVIDIA|GRID)_[\w.-]+-\d+[ABCQ](?:ME)?)")


def is_passed_through(resource: str) -> bool:
    return bool(_CARD.fullmatch(resource) or _VGPU.fullmatch(resource))


def plugin_cards(units: Mapping[str, int], labelled_cards: int) -> PluginCards:
    """A vGPU counts as a card, unless a label says how many cards there are."""
    matches = [match for name in units if (match := _CARD.fullmatch(name) or _VGPU.fullmatch(name))]
    names = {model_name("NVIDIA", (each["model"] or "").replace("TESLA", "Tesla")) for each in matches}
    is_virtual = any(each.re is _VGPU for each in matches)
    cards = spread(units, count=labelled_cards) if is_virtual else spread(units, units_per_card=1)
    model = " + ".join(sorted(names - {""}))
    return PluginCards(count=cards.count, shares=cards.shares, exact=cards.exact, model=model)
