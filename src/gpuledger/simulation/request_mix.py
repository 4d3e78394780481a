"""The mix of requests that a cluster has seen, and how much of a node's free capacity such requests could use.

Placing each pod where that falls least is fragmentation gradient descent (Weng et al., USENIX ATC 2023). Two terms are
added to it: CPU and memory count before they run out, and scarce models are kept for the pods that need them. All of
it only orders nodes, so it is done in floats.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, TypeAlias

from gpuledger.catalog import kai
from gpuledger.cluster.claims import ClaimSpec
from gpuledger.cluster.devices import expressions
from gpuledger.cluster.links import claims_of
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod, PodSpec
from gpuledger.cluster.quantity import to_milli
from gpuledger.cluster.selectors import NodeSelector
from gpuledger.placement.node_filters import check_selection
from gpuledger.placement.pending_claims import encoded
from gpuledger.placement.pod_request import share_notes
from gpuledger.selection.matching import selects
from gpuledger.simulation.headroom import CARD, FreeCards
from gpuledger.simulation.state import SimulationState

_SAMPLE_PODS = 2000
_MOST_DEMANDS = 32
_MOST_SIZES = 64
# These were tuned on Alibaba's 2023 trace. A free card is given this multiple of the mix's mean CPU and memory, and
# past `_PLENTY` times that, more of them adds nothing.
_MARGIN = 1.3
_PLENTY = 1.4
_WEIGHT_OF_BALANCE = 0.6

# A bit for each of the mix's hardware demands that a node meets.
Suitability: TypeAlias = int


class PodSize(NamedTuple):
    """In thousandths of a card, a core and a byte. From one card up, `gpu` is a number of whole cards."""

    gpu: int
    cpu: float
    memory: float

    @classmethod
    def of(cls, gpus: float, cpu: float, memory: float) -> "PodSize":
        return cls(math.ceil(gpus) * CARD if gpus > 1 else math.ceil(gpus * CARD * (1 - 1e-12)), cpu, memory)


class _HardwareDemand(NamedTuple):
    """What ties a pod to some nodes whatever room they have."""

    labels: tuple[tuple[str, str], ...]
    affinity: NodeSelector | None
    resources: tuple[str, ...]
    selectors: tuple[tuple[str, ...], ...]


@dataclass
class _Seen:
    pods: int = 0
    cpu: float = 0
    memory: float = 0


class _Usable(NamedTuple):
    """What some free cards are worth to the mix, before CPU and memory are looked at."""

    total: float
    # For each size that the cards could take: its CPU, its memory, and its part of `total`.
    parts: list[tuple[float, float, float]]
    most_cpu: float
    most_memory: float
    # What the demand for this kind of node adds.
    scarcity: float


class RequestMix:
    """It is read from a sample of one scheduler's unfinished pods, so a restart loses nothing."""

    def __init__(self, state: SimulationState, scheduler_name: str, successors: Iterable[Pod] = ()) -> None:
        """`successors` stand for pods that the plan has evicted."""
        self._state = state
        self._seen: dict[tuple[_HardwareDemand, int, int], _Seen] = defaultdict(_Seen)
        self._asks: dict[bytes, tuple[float, _HardwareDemand]] = {}
        known = state.snapshot.pods
        everyone = chain(known.values(), (pod for pod in successors if pod.ref not in known))
        pods = [pod for pod in everyone if pod.spec.scheduler_name == scheduler_name]
        pods = [pod for pod in pods if not pod.finished and pod.may_use_devices()]
        if len(pods) > _SAMPLE_PODS:
            pods.sort(key=lambda pod: (pod.metadata.creation_timestamp, pod.metadata.name))
            pods = [pods[at * len(pods) // _SAMPLE_PODS] for at in range(_SAMPLE_PODS)]
        for pod in pods:
            self._observe(pod)

        gpus: dict[_HardwareDemand, int] = defaultdict(int)
        for (demand, gpu, _), seen in self._seen.items():
            gpus[demand] += gpu * seen.pods
        self._demands = sorted(gpus, key=lambda each: (-gpus[each], repr(each)))[:_MOST_DEMANDS]
        bits = {demand: 1 << at for at, demand in enumerate(self._demands)}
        common = [(seen, gpu, bits[demand]) for (demand, gpu, _), seen in self._seen.items() if demand in bits]
        common = sorted(common, key=lambda each: (-each[0].pods, *each[1:], each[0].cpu))[:_MOST_SIZES]
        count, all_gpus = sum(seen.pods for seen, _, _ in common), sum(gpus.values()) or 1
        self._sizes = [
            (PodSize(gpu, seen.cpu / seen.pods, seen.memory / seen.pods), bit, seen.pods / count)
            for seen, gpu, bit in common
        ]
        self._cpu_per_gpu = _MARGIN * sum(seen.cpu for seen in self._seen.values()) / all_gpus
        self._memory_per_gpu = _MARGIN * sum(seen.memory for seen in self._seen.values()) / all_gpus
        self._suitability: dict[str, Suitability] = {}
        self._usable: dict[tuple[Suitability, FreeCards], _Usable] = {}
        self._pressures = self._pressure_of([gpus[each] / all_gpus for each in self._demands])

    def suitability(self, name: str) -> Suitability:
        # A node that the plan adds may be taken back, and its name used for another.
        if name not in self._suitability or name in self._state.added:
            self._suitability[name] = sum(self._meets(name, each) << at for at, each in enumerate(self._demands))
        return self._suitability[name]

    def worth(self, suitability: Suitability, cards: FreeCards, cpu: float, memory: float) -> float:
        """Of a node with this much free, in thousandths of a card."""
        usable = self._usable.get((suitability, cards)) or self._usable_of(suitability, cards)
        total, parts, most_cpu, most_memory, worth = usable
        if not total:
            return worth
        if cpu >= most_cpu and memory >= most_memory:
            worth += total
        else:
            worth += sum([part for its_cpu, its_memory, part in parts if its_cpu <= cpu and its_memory <= memory])
        # The cards that its CPU and memory could serve.
        served = _PLENTY * total
        if cpu < served * self._cpu_per_gpu:
            served = cpu / self._cpu_per_gpu if cpu > 0 else 0
        if memory < served * self._memory_per_gpu:
            served = memory / self._memory_per_gpu if memory > 0 else 0
        return worth + _WEIGHT_OF_BALANCE * total * served / (total + served)

    def loss_on_card(self, suitability: Suitability, free: int, gpu: int) -> float:
        """What a share takes of the worth of one card, where CPU and memory are plenty."""
        before, after = (self.worth(suitability, (each,), math.inf, math.inf) for each in (free, free - gpu))
        return before - after

    def _usable_of(self, suitability: Suitability, cards: FreeCards) -> _Usable:
        whole, parts = CARD * cards.count(CARD), []
        for (gpu, cpu, memory), bit, weight in self._sizes:
            if bit & suitability and (gpu <= whole or (gpu < CARD and cards and gpu <= cards[-1])):
                parts.append((cpu, memory, weight * (whole if gpu >= CARD else sum([c for c in cards if c >= gpu]))))
        cpus, memories, worths = zip(*parts, strict=True) if parts else ((0,), (0,), (0,))
        pressure = sum([each for at, each in enumerate(self._pressures) if suitability >> at & 1])
        found = _Usable(sum(worths), parts, max(cpus), max(memories), pressure * sum(cards))
        self._usable[suitability, cards] = found
        return found

    def _pressure_of(self, shares: list[float]) -> list[float]:
        """For each hardware demand, its part of all GPUs that are asked for over its part of all that exist."""
        if len(shares) < 2:
            return []
        inventory = self._state.cluster.inventory
        cards: dict[Suitability, float] = defaultdict(float)
        for name in self._state.snapshot.nodes:
            of_plugins = sum(each.count for each in inventory.plugin_cards(name).values())
            if count := len(inventory.dra_cards(name)) or of_plugins:
                cards[self.suitability(name)] += count
        supplies = [sum(count for bits, count in cards.items() if bits >> at & 1) for at in range(len(shares))]
        return [share * sum(cards.values()) / max(1, supply) for share, supply in zip(shares, supplies, strict=True)]

    def _observe(self, pod: Pod) -> None:
        spec, claims = pod.spec, list(self._claims(pod))
        requests = spec.effective_requests()
        extended = [(name, str(amount)) for name, amount in requests.items() if amount and "/" in name]
        key = encoded((extended, claims, spec.node_selector, spec.affinity.node_affinity.required, share_notes(pod)))
        if key not in self._asks:
            gpus = float(sum([need.amount.gpus for need in self._state.demand.of_pod(pod)]))
            self._asks[key] = gpus, self._demand_of(pod, [name for name, _ in extended], claims)
        gpus, demand = self._asks[key]
        if not gpus:
            return
        size = PodSize.of(gpus, to_milli(requests.get("cpu", 0)), to_milli(requests.get("memory", 0)))
        # Pods whose CPU is within a factor of about 1.4 are taken together.
        seen = self._seen[demand, size.gpu, int(2 * math.log2(size.cpu + 1))]
        seen.pods += 1
        seen.cpu += size.cpu
        seen.memory += size.memory

    def _demand_of(self, pod: Pod, resources: list[str], claims: list[ClaimSpec]) -> _HardwareDemand:
        classes = self._state.snapshot.classes
        asks = (ask for claim in claims for each in claim.devices.requests for ask in each.alternatives[:1])
        return _HardwareDemand(
            tuple(sorted(pod.spec.node_selector.items())),
            pod.spec.affinity.node_affinity.required,
            (kai.RESOURCE,) if pod.asks_for_fraction else tuple(sorted(resources)),
            tuple(
                expressions(classes[ask.device_class_name].spec.selectors + ask.selectors)
                for ask in asks
                if ask.device_class_name in classes
            ),
        )

    def _claims(self, pod: Pod) -> Iterator[ClaimSpec]:
        snapshot = self._state.snapshot
        for link in claims_of(snapshot, pod) if pod.spec.resource_claims else ():
            if link.claim and not link.extended:
                yield link.claim.spec
            elif template := snapshot.templates.get(Ref(pod.metadata.namespace, link.template)):
                yield template.spec.spec

    def _meets(self, name: str, demand: _HardwareDemand) -> bool:
        snapshot = self._state.snapshot
        node = snapshot.nodes[name]
        if demand.affinity and not demand.affinity.matches(name, node.metadata.labels):
            return False
        if demand.labels and check_selection(PodSpec(node_selector=dict(demand.labels)), node):
            return False
        if not all(each in node.allocatable or snapshot.class_serving(each) for each in demand.resources):
            return False
        devices = self._state.cluster.devices_at(name) if demand.selectors else ()
        return all(any(selects(s, offer) for _, offers in devices for offer in offers) for s in demand.selectors)
