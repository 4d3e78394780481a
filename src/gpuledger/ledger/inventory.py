"""The cards of each site, as the catalog reads them."""

from functools import cached_property

from gpuledger.catalog.cards import Card
from gpuledger.catalog.catalog import Catalog
from gpuledger.catalog.scheme import SharedPool
from gpuledger.catalog.vendor import PluginCards, Vendor
from gpuledger.cluster.devices import ResourceSlice
from gpuledger.cluster.meta import Object
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pools import is_node, site_of
from gpuledger.cluster.snapshot import UNBOUND, Snapshot


class Inventory:
    def __init__(self, snapshot: Snapshot, catalog: Catalog) -> None:
        self.snapshot = snapshot
        self.catalog = catalog
        self._dra: dict[str, list[Card]] = {}
        self._plugin: dict[str, dict[Vendor, PluginCards]] = {}
        self._promised: dict[str, list[Vendor]] = {}

    def copy(self) -> "Inventory":
        """It starts with what this one has worked out, and then goes its own way."""
        other = Inventory(self.snapshot, self.catalog)
        other._dra, other._plugin, other._promised = dict(self._dra), dict(self._plugin), dict(self._promised)
        return other

    def sites(self) -> list[str]:
        """Every node that any object names, and every pool whose devices belong to no single node."""
        snapshot = self.snapshot
        return sorted({*snapshot.nodes, *snapshot.slices_by_site, *snapshot.pods_by_node} - {UNBOUND})

    def forget(self, obj: Object) -> set[str]:
        """Drop what was worked out from an object that has changed, and return the sites that it touches."""
        sites: set[str] = set()
        if isinstance(obj, Node):
            sites = {obj.metadata.name}
        elif isinstance(obj, ResourceSlice):
            # A slice can outdate, or complete, the others of its pool.
            slices = (obj, *self.snapshot.slices_by_pool[obj.pool_id])
            sites = {site_of(each, device) for each in slices for device in each.spec.devices}
        for site in sites:
            self.forget_site(site)
            self.__dict__.pop("reached_from_afar", None)
        return sites

    def forget_site(self, site: str) -> None:
        for cache in (self._dra, self._plugin, self._promised):
            cache.pop(site, None)

    def promised(self, site: str) -> list[Vendor]:
        if site not in self._promised:
            node = self.snapshot.nodes.get(site)
            self._promised[site] = self.catalog.promising(node) if node else []
        return self._promised[site]

    def dra_cards(self, site: str) -> list[Card]:
        if site not in self._dra:
            pools = self.snapshot.pools_at(site)
            offers = ((offer, pool) for pool in pools for offer in pool.offers.values() if offer.site == site)
            self._dra[site] = self.catalog.dra_cards(offers, self.snapshot.nodes.get(site))
        return self._dra[site]

    def plugin_cards(self, site: str) -> dict[Vendor, PluginCards]:
        if site not in self._plugin:
            node = self.snapshot.nodes.get(site)
            self._plugin[site] = self.catalog.plugin_cards(node) if node else {}
        return self._plugin[site]

    def shared_pool(self, site: str) -> SharedPool | None:
        for cards in self.plugin_cards(site).values():
            if cards.shared:
                return cards.shared
        return None

    def nodes_reaching(self, site: str) -> list[Node]:
        """The nodes that can use some card of a pool that belongs to no single node."""
        selectors = {entry.offer.node_selector for card in self.dra_cards(site) for entry in card.entries}
        return list({node.ref: node for each in selectors for node in self.snapshot.nodes_selected_by(each)}.values())

    @cached_property
    def reached_from_afar(self) -> set[tuple[Vendor, str]]:
        """The vendors and nodes for which such a pool has cards."""
        return {
            (vendor, node.metadata.name)
            for site in self.snapshot.slices_by_site
            if not is_node(site)
            for vendor in {card.vendor for card in self.dra_cards(site)}
            for node in self.nodes_reaching(site)
        }
