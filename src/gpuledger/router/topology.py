"""Keep the stages of one request near each other, since its KV cache travels between them."""

from collections.abc import Sequence
from typing import Literal

from gpuledger.router.endpoints import Endpoint
from gpuledger.router.plugins import EndpointState, Filter, Name, Plugin, PluginReference, RoutingCycle, Scorer

# From the nearest, with llm-d's scores.
_LEVELS = {"host": 1, "rack": 0.2, "zone": 0.05, "region": 0.02}


class TopologyExtractor(Plugin, frozen=True):
    """The labels of a pod that say where it is. A pod with no host label is on its node."""

    ROLE = "a topology-extractor"

    hostname: Name = "kubernetes.io/hostname"
    rack: Name = "topology.kubernetes.io/rack"
    zone: Name = "topology.kubernetes.io/zone"
    region: Name = "topology.kubernetes.io/region"

    def nearness(self, candidates: Sequence[EndpointState], peer: Endpoint | None) -> list[float]:
        own = self._domains(peer) if peer else ()
        return [
            max((s for s, a, b in zip(_LEVELS.values(), own, theirs, strict=False) if a and a == b), default=0)
            for theirs in (self._domains(each.endpoint) for each in candidates)
        ]

    def _domains(self, endpoint: Endpoint) -> tuple[str | None, ...]:
        labels = endpoint.member.labels
        return labels.get(self.hostname) or endpoint.member.node, *map(labels.get, (self.rack, self.zone, self.region))


class TopologyScorer(Scorer, frozen=True):
    topology_producer_name: str = ""

    @property
    def references(self) -> Sequence[PluginReference]:
        return [PluginReference(self.topology_producer_name, TopologyExtractor)]

    def scores(self, candidates: Sequence[EndpointState], cycle: RoutingCycle) -> list[float]:
        return cycle.context.plugin(self.topology_producer_name, TopologyExtractor).nearness(candidates, cycle.peer)


class TopologyFilter(Filter, frozen=True):
    IS_PREFERENCE = True

    min_affinity: Literal["host", "rack", "zone", "region"] = "host"
    topology_producer_name: str = ""

    @property
    def references(self) -> Sequence[PluginReference]:
        return [PluginReference(self.topology_producer_name, TopologyExtractor)]

    def keep(self, candidates: list[EndpointState], cycle: RoutingCycle) -> list[EndpointState]:
        scores = cycle.context.plugin(self.topology_producer_name, TopologyExtractor).nearness(candidates, cycle.peer)
        return [c for c, s in zip(candidates, scores, strict=True) if s >= _LEVELS[self.min_affinity]] or candidates
