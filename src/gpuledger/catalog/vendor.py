"""What the catalog needs to know about a vendor, and the answers that it gives to the ledger."""

import math
import re
from collections.abc import Hashable, Mapping
from functools import lru_cache

from msgspec import Struct

from gpuledger.catalog.scheme import SharedPool
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pools import Offer
from gpuledger.cluster.quantity import Exact, ratio

PCI_ATTRIBUTE = "resource.kubernetes.io/pciBusID"
_PCI_ADDRESS = re.compile(r"(?:0*([0-9a-f]{4}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")


class Accelerator(Struct, frozen=True, gc=False, kw_only=True):
    """What a vendor makes of one DRA device."""

    model: str = ""
    # The part of a card that it is. None leaves that to its counters or, with none, to the number of its siblings.
    share: Exact | None = 1
    # Devices of one site that have a key in common are on one card.
    card_keys: tuple[Hashable, ...] = ()
    # Tells apart the entries that each stand for the same whole card, such as a passthrough twin.
    role: str = ""
    # What a user may call the device, and the card that it is on: UUIDs and PCI addresses.
    own_ids: tuple[str, ...] = ()
    card_ids: tuple[str, ...] = ()
    # The name that the whole card would have as a device, where a partition's name tells.
    card_name: str = ""
    # What its driver says is wrong with it.
    illness: str = ""
    exact: bool = True


class PluginCards(Struct, frozen=True, gc=False, kw_only=True):
    """The cards behind the extended resources of one vendor on one node."""

    count: int
    # The part of a card that one unit of each resource is.
    shares: Mapping[str, Exact]
    exact: bool = True
    # True where every resource stands for all of the hardware, as devices and cores do.
    overlapping: bool = False
    # Set where a scheduler of its own shares the cards out.
    shared: SharedPool | None = None
    # Whether the plugin fails a container that asks for several units.
    one_unit_each: bool = False
    model: str = ""


class Vendor:
    """One family of accelerators. These defaults fit a vendor whose every unit and device is one card."""

    name = ""
    # How its models' names begin.
    brand = ""
    # What to call a card when nothing gives its model.
    fallback_model = "(unknown model)"
    drivers: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()
    # The `type` attribute that its driver gives to a whole card.
    card_type = "gpu"
    # What describes a kind of hardware and not whose it is, and so stays in an anonymized snapshot: how the keys of
    # such labels and taints begin, and the names of such attributes.
    public_labels: tuple[str, ...] = ()
    public_attributes: tuple[str, ...] = ()

    @property
    def unnamed_model(self) -> str:
        return f"{self.brand} {self.fallback_model.removeprefix(self.brand).strip()}"

    def share_by_name(self, resource: str) -> Exact | None:
        """The share of a card that a resource's name alone promises, or None if it is not one of this vendor's."""
        return 1 if resource in self.resources else None

    def share_in_name(self, name: str) -> Exact:
        """The share of a card that the name of a class or device of this vendor promises."""
        return 1

    def labelled_model(self, node: Node) -> str:
        return ""

    def labelled_count(self, node: Node) -> int:
        """How many cards the node's labels say it has; 0 if they do not say."""
        return 0

    def promises_cards(self, node: Node) -> bool:
        return bool(self.labelled_count(node) or self.labelled_model(node))

    def plugin_cards(self, node: Node, units: Mapping[str, int]) -> PluginCards:
        """`units` is the node's capacity of this vendor's resources, none of them 0."""
        return spread(units, count=self.labelled_count(node))

    def describe(self, offer: Offer) -> Accelerator | None:
        """None for a device of this vendor's driver that is not an accelerator."""
        return Accelerator()

    def share_on(self, offer: Offer, model: str) -> Exact | None:
        """The share of a partition that names no model, once that of its card is known."""
        return None

    def card_in_name(self, device: str) -> str:
        """The card that a device is on, where its name alone tells."""
        return ""


def spread(units: Mapping[str, int], *, count: int = 0, units_per_card: int = 0) -> PluginCards:
    """Divide equal units over cards, from whichever figure is known. With neither, a unit has to count as a card."""
    total = sum(units.values())
    if units_per_card:
        count, exact = math.ceil(total / units_per_card), total % units_per_card == 0
    elif count:
        units_per_card, exact = math.ceil(total / count), total < count or total % count == 0
    else:
        count, units_per_card, exact = total, 1, False
    return PluginCards(count=count, shares=dict.fromkeys(units, ratio(1, units_per_card)), exact=exact)


def whole_number(text: str | None) -> int:
    """A count from a label, which anyone may have written; 0 for anything that is not one."""
    return int(text) if text and text.isascii() and text.isdigit() and len(text) < 10 else 0


@lru_cache(maxsize=1024)
def model_name(brand: str, text: str) -> str:
    """One spelling for `NVIDIA-A100-SXM4-40GB` in a label and `NVIDIA A100-SXM4-40GB` in a slice."""
    words = [word for word in re.split(r"[\s_-]+", re.sub(r"\((?:R|TM)\)|[()]", "", text)) if word]
    while words and words[0].lower() == brand.lower():
        del words[0]
    return " ".join([brand, *words]) if words else ""


@lru_cache(maxsize=1024)
def pci_address(text: str) -> str:
    """A PCI address as the kernel writes it, or "" for other text."""
    match = _PCI_ADDRESS.fullmatch(text.lower())
    return f"{match[1] or '0000'}:{match[2]}" if match else ""


def counter_keys(offer: Offer) -> tuple[Hashable, ...]:
    """A card key for the first counter set that a device draws on."""
    return tuple((offer.id.pool, key.slice, key.counter_set) for key, _ in offer.counters[:1])


def present(*texts: str) -> tuple[str, ...]:
    return tuple(filter(None, texts))


def numbered_card(device: str) -> str:
    """`gpu-3` for a device of that name, or for one whose name goes on from there."""
    match = re.match(r"gpu-\d+(?=-|$)", device)
    return match[0] if match else ""


def side_by_side(first: PluginCards, second: PluginCards) -> PluginCards:
    shares = {**first.shares, **second.shares}
    return PluginCards(count=first.count + second.count, shares=shares, exact=first.exact and second.exact)


@lru_cache(maxsize=4096)
def names_model(name: str, model: str) -> bool:
    """A name stands for the models that have all its words, so `A100-80GB` is an A100 SXM4 80GB and `L4` no L40S."""
    wanted, words = (set(re.findall(r"[a-z0-9]+", text.lower())) for text in (name, model))
    return bool(wanted) and wanted <= words
