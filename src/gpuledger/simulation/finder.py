"""The best node for one pod. Placement decides whether it fits there; this decides where to ask, and remembers."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from functools import partial
from operator import itemgetter

from gpuledger.catalog import kai
from gpuledger.cluster.meta import EMPTY, NEW
from gpuledger.cluster.owners import owner_chain
from gpuledger.cluster.pods import Pod
from gpuledger.placement.funnel import STEPS
from gpuledger.placement.node_filters import check_selection, check_taints
from gpuledger.placement.pending_claims import ClaimReader
from gpuledger.placement.pod_request import PodRequest, Survey, shape_key
from gpuledger.placement.shares import has_lost_reservation
from gpuledger.placement.verdicts import Code, Placement, Refusal, cannot_tell
from gpuledger.policy.node_pools import PoolSettings, pool_of, settings_by_pool
from gpuledger.policy.queues import CPU, MEMORY
from gpuledger.simulation.headroom import CARD
from gpuledger.simulation.least_waste import LeastWaste
from gpuledger.simulation.preferences import SoftRules, dislike
from gpuledger.simulation.profiles import Strategy
from gpuledger.simulation.ranking import Ranking, Score
from gpuledger.simulation.requests import Area
from gpuledger.simulation.shapes import DeviceVerdicts, PodFamily, PodShape, hardware_of, state_of, use_of_devices
from gpuledger.simulation.state import SimulationState

NO_ROOM = Refusal(Code.SHORTFALL)
# Refusals that placing more pods can lift.
PASSING = (Code.POD_AFFINITY, Code.TOPOLOGY_SPREAD)
# Refusals that hold until the node itself changes.
_OF_DEVICES = frozenset({*STEPS, Code.NO_DEVICE_OF_CLASS, Code.TOO_FEW_DEVICES, Code.REQUESTS_COMPETE})
_OF_RESOURCES = frozenset({Code.RESOURCE_IN_USE, Code.RESOURCE_TOO_SMALL, Code.RESOURCE_NOT_OFFERED})
_OF_NODES = frozenset(
    {Code.NODE_SELECTOR, Code.NODE_AFFINITY, Code.NODE_TAINT, Code.CORDONED, Code.HOST_PORT, *_OF_RESOURCES}
    | {Code.SHARE_TOO_LARGE, Code.SHARES_IN_USE, Code.CANNOT_TELL}
)
_MAX_RANKINGS = 200


def is_of_devices(refusal: Refusal) -> bool:
    """Whether every pod that asks for the same devices would be refused too."""
    if refusal.code in _OF_RESOURCES:
        return "/" in str(refusal.subject)
    return refusal.code in _OF_DEVICES or (refusal.code == Code.SHARES_IN_USE and refusal.subject == kai.NAME)


class NodeFinder:
    def __init__(self, state: SimulationState, preference: Mapping[str, int] = EMPTY) -> None:
        """`preference` orders the nodes for the pods of schedulers whose scoring is not known."""
        self.state = state
        self._preference = preference
        self._likeness: dict[Hashable, int | None] = {}
        self._numbers: dict[Hashable, int] = {}
        self._with_cards: dict[int, list[str]] = {}
        self._rankings: dict[Hashable, Ranking] = {}
        self._families: dict[Hashable, PodFamily] = {}
        self._shapes: dict[Hashable, PodShape] = {}
        # Each with a pod, whose being kept keeps the ids in its key from being used again.
        self._shape_of: dict[Hashable, tuple[PodShape, Hashable, Pod]] = {}
        self._ranking_of: dict[PodShape, Ranking] = {}
        self._devices: dict[Hashable, DeviceVerdicts] = defaultdict(DeviceVerdicts)
        # By a shape's `filter_key`, the versions of nodes that were passed over for their taints or devices.
        self._unfit: dict[Hashable, set[int]] = defaultdict(set)
        self._hardware: dict[Hashable, int | None] = {}
        self._device_states: dict[Hashable, int | None] = {}
        self._least_waste: dict[Hashable, LeastWaste] = {}
        self._successors: Collection[Pod] = ()
        self._pools = settings_by_pool(state.snapshot)

    def forget_pods(self) -> None:
        if len(self._rankings) > _MAX_RANKINGS:
            self._rankings.clear()
            self._likeness.clear()
        for table in (self._shapes, self._shape_of, self._ranking_of, self._devices, self._device_states):
            table.clear()
        self._families.clear()
        self._unfit.clear()
        self.state.cluster.claim_reader = ClaimReader(self.state.snapshot)

    def read_mix_again(self, successors: Collection[Pod] = ()) -> None:
        """Score nodes as a new pass of our scheduler would, with the nodes and pods that there are now."""
        self._least_waste, self._successors = {}, successors

    def shape(self, pod: Pod) -> PodShape:
        return self._known(pod)[0]

    def key(self, pod: Pod) -> Hashable:
        """Equal for two pods that fit on the same nodes for the same reasons."""
        return self._known(pod)[:2]

    def identity(self, pod: Pod) -> Hashable:
        """What of its name and labels could change a verdict."""
        return self._known(pod)[1]

    def _known(self, pod: Pod) -> tuple[PodShape, Hashable, Pod]:
        metadata, state = pod.metadata, self.state
        is_new = NEW in metadata.name
        own = (id(pod.spec), id(metadata.annotations), metadata.namespace, self._pool_of(pod)) if is_new else id(pod)
        if own not in self._shape_of:
            (spec, size, identity), pool = shape_key(state.snapshot, pod), self._pool_of(pod)
            if (shape := self._shapes.get((spec, pool, size))) is None:
                first = PodRequest(state.cluster, pod)
                if (family := self._families.get((spec, pool))) is None:
                    profile = state.profile(pod.spec.scheduler_name)
                    if pool is not None:
                        profile = profile.for_pool(pool, self._pools.get(pool, PoolSettings()))
                    family = self._families[spec, pool] = PodFamily(
                        state, first, profile, self._devices[first.device_key]
                    )
                shape = PodShape(state, first, family.profile, family, family.devices, node_changes=state.node_changes)
                self._shapes[spec, pool, size] = shape
            self._shape_of[own] = shape, identity, pod
        return self._shape_of[own]

    def _pool_of(self, pod: Pod) -> str | None:
        """None for a scheduler that knows no node pools."""
        state = self.state
        if job := state.job_of(pod):
            return job.pool
        if not state.profile(pod.spec.scheduler_name).has_queues:
            return None
        owners = [owner for _, owner in owner_chain(state.snapshot, pod) if owner]
        return next(filter(None, map(pool_of, reversed([pod, *owners]))), "")

    def refusal_of(self, shape: PodShape, request: PodRequest) -> Refusal | None:
        """What rules out every node."""
        pod, accounts = request.pod, self.state.accounts.get(request.pod.spec.scheduler_name)
        if request.refusal:
            return request.refusal
        if shape.profile.is_ours and pod.metadata.annotations and (fault := kai.fault(pod)):
            return Refusal(Code.UNSUPPORTED_FRACTION, fault)
        if accounts and (hold := accounts.hold_of.get(pod.ref)):
            is_unread = self.state.snapshot.lacks("Queue")
            return (
                cannot_tell("not every Queue could be read") if is_unread else Refusal(Code.MISSING_QUEUE, detail=hold)
            )
        if not shape.was_checked_for_errors:
            shape.was_checked_for_errors = True
            if self.state.is_lazy:
                self.ranking(shape)
            elif shape.may_raise_error:
                self.survey(pod)
        return shape.error

    def place(self, pod: Pod, area: Area = None, avoid: Collection[str] = ()) -> Refusal | None:
        """Put the pod on the best node. Where there is room that its queue cannot pay for, the refusal says so."""
        state, shape = self.state, self.shape(pod)
        request, job = shape.request(pod), state.job_of(pod)
        if refusal := self.refusal_of(shape, request):
            return refusal
        too_dear: dict[Hashable, Refusal] = {}
        for placement in self._placements(shape, request, area, avoid, too_dear):
            if (refusal := state.bind(request, placement)) is None:
                return None
            too_dear[job and state.headroom(placement.node).models] = refusal
        return shape.error or next(iter(too_dear.values()), NO_ROOM)

    def place_on(self, pod: Pod, name: str) -> Refusal | None:
        shape = self.shape(pod)
        # What its family asks for is read from the first pod, which must not have its devices by then.
        request, _ = shape.request(pod), shape.gpus
        verdict = self.refusal_of(shape, request) or self.closed(shape, name) or self.verdict(shape, request, name)
        return verdict if isinstance(verdict, Refusal) else self.state.bind(request, verdict)

    def _placements(
        self, shape: PodShape, request: PodRequest, area: Area, avoid: Collection[str], too_dear: Collection[Hashable]
    ) -> Iterator[Placement]:
        """Nodes on which the pod gets a later alternative of a request come after all those with an earlier one."""
        state, later = self.state, list[tuple[int, int, str]]()
        for name in self.candidates(shape, request, area, avoid):
            if too_dear and state.headroom(name).models in too_dear:
                continue
            version = state.versions[name]
            if version not in shape.ranks and isinstance(verdict := self.verdict(shape, request, name), Placement):
                if not (rank := sum(sum(grant.ranks) for grant in verdict.grants)):
                    yield verdict
                    continue
                shape.ranks[version] = rank
            if shape.error:
                return
            if version in shape.ranks:
                later.append((shape.ranks[version], len(later), name))
        for _, _, name in sorted(later):
            if isinstance(verdict := self.verdict(shape, request, name), Placement):
                yield verdict

    def candidates(self, shape: PodShape, request: PodRequest, area: Area, avoid: Collection[str]) -> Iterator[str]:
        """Best first, the nodes that are not known to refuse the shape."""
        versions, refused = self.state.versions, shape.refused
        names = self._in_order(shape, request, area)
        if shape.profile.is_ours and SoftRules.apply_to(request.pod.spec):
            names = SoftRules(self.state.cluster, request.pod).in_order(names)
        for name in names:
            if (version := versions[name]) in refused or name in avoid:
                continue
            likeness = self._likeness.get((version, shape.attributes)) if shape.by_likeness else None
            if likeness in shape.by_likeness and name not in self.state.snapshot.pods_by_node:
                self._remember(shape, name, shape.by_likeness[likeness])
            elif not self.closed(shape, name):
                yield name

    def _in_order(self, shape: PodShape, request: PodRequest, area: Area) -> Iterator[str]:
        """Without the nodes that counting, or the verdict for another pod or a like node, rules out."""
        state, short, states = self.state, shape.devices.short, shape.devices.short_states
        versions, least = state.versions, shape.least_cards

        def is_short(name: str) -> bool:
            if versions[name] in short or (least and state.headroom(name).most_cards < least):
                return True
            return bool(states) and self.device_state(shape, name) in states

        def ranked() -> Iterator[str]:
            return map(itemgetter(-1), self.ranking(shape).within(area))

        if shape.strategy is Strategy.LEAST_WASTE:
            among = ranked() if state.is_lazy else state.snapshot.nodes if area is None else area
            return self._packing(shape).nodes(shape, request, area, is_short, among)
        nodes, (_, cpu, memory), free = state.snapshot.nodes, shape.size, state.cluster.free_milli
        # Empty nodes share their verdicts by likeness.
        lacking, in_use = shape.lacking, state.snapshot.pods_by_node
        unfit, spec = self._unfit[shape.filter_key], request.pod.spec

        def has_room(name: str) -> bool:
            if (cpu and free(nodes[name], CPU) < cpu) or (memory and free(nodes[name], MEMORY) < memory):
                lacking.add(versions[name])
            elif check_taints(spec, nodes[name]) or (
                states and name in in_use and self.device_state(shape, name) in states
            ):
                unfit.add(versions[name])
            else:
                return True
            return False

        return (
            name
            for name in ranked()
            if (at := versions[name]) not in short and at not in unfit and at not in lacking and has_room(name)
        )

    def _packing(self, shape: PodShape) -> LeastWaste:
        if (key := (shape.profile.name, shape.profile.pool)) not in self._least_waste:
            self._least_waste[key] = LeastWaste(self.state, shape.profile, self._successors)
        return self._least_waste[key]

    def closed(self, shape: PodShape, name: str) -> Refusal | None:
        """Why its scheduler would not put it there, however much room there is."""
        state = self.state
        if not shape.profile.has_queues:
            return None
        if name not in state.snapshot.nodes:
            return NO_ROOM
        if refusal := shape.profile.excludes(state.snapshot.nodes[name]):
            return refusal
        if not shape.profile.is_ours:
            return None
        if shape.wants_gpus and has_lost_reservation(state.snapshot, name):
            return Refusal(Code.ROOM_RESERVED, "the pods that share a card whose reservation pod has gone")
        if name in state.reserved and shape.first.pod.may_use_devices():
            return Refusal(Code.ROOM_RESERVED, state.reserved[name])
        if state.first_headroom(name).has_two_allocators and shape.wants_gpus:
            return Refusal(Code.DUAL_ALLOCATORS)
        return (
            Refusal(Code.SHARED_BY_SCHEME) if state.cluster.inventory.shared_pool(name) and shape.wants_gpus else None
        )

    def verdict(
        self, shape: PodShape, request: PodRequest, name: str, *, explains: bool = False
    ) -> Placement | Refusal:
        """With `explains`, a refusal is that of the first step which fails, and any devices will do."""
        state = self.state
        node, version, spec = state.snapshot.nodes[name], state.versions[name], request.pod.spec
        if known := shape.refused.get(version):
            return known
        known = shape.short_of_devices.get(version)
        if known and not (explains and (check_selection(spec, node) or check_taints(spec, node))):
            return known
        if not explains and (refusal := request.neighbours.check(node)):
            return refusal
        # A refusal names the devices and pods that are in the way, so only nodes with none can share one.
        is_empty = not state.is_lazy and shape.is_local and name not in state.snapshot.pods_by_node
        is_like_others = is_empty and not (request.fraction or check_selection(spec, node))
        likeness = self.likeness(name, shape.attributes) if is_like_others and shape.by_likeness else None
        if shape.strategy is Strategy.LEAST_WASTE and not explains and shape.size.gpu % CARD:
            request.best_room = self._packing(shape).room_on_best_card(name, shape.size)
        is_choosy = not (explains or name in state.with_equal_devices)
        verdict = shape.by_likeness.get(likeness or 0) or request.try_node(node, choosy=is_choosy)
        if isinstance(verdict, Placement):
            return verdict
        if verdict.fatal:
            shape.error = verdict
        elif verdict.code in _OF_NODES or (verdict.code in _OF_DEVICES and not state.cluster.reaches_far(name)):
            self._remember(shape, name, verdict)
            if is_like_others and (likeness := self.likeness(name, shape.attributes)):
                shape.by_likeness[likeness] = verdict
        return verdict

    def _remember(self, shape: PodShape, name: str, refusal: Refusal) -> None:
        (shape.short_of_devices if is_of_devices(refusal) else shape.refused)[self.state.versions[name]] = refusal
        if refusal.code is Code.CANNOT_TELL:
            shape.doubts[name] = refusal
        elif refusal.code in _OF_DEVICES and not self.state.is_lazy and (alike := self.device_state(shape, name)):
            shape.devices.short_states.add(alike)

    def device_state(self, shape: PodShape, name: str) -> int | None:
        """A number that a node shares with those whose devices the shape's claims cannot tell from its own."""
        state, first, attributes = self.state, shape.first, shape.attributes
        if not first.pending_claims or first.classes or first.allocated:
            return None
        if (key := (state.versions[name], attributes)) not in self._device_states:
            # A node's devices change only with the node.
            if (own := (name, state.added.get(name), attributes)) not in self._hardware:
                self._hardware[own] = self._number(hardware_of(state.cluster, name, attributes))
            use = use_of_devices(state.cluster, name) if self._hardware[own] else None
            self._device_states[key] = None if use is None else self._number((self._hardware[own], use))
        return self._device_states[key]

    def _number(self, key: Hashable | None) -> int | None:
        return None if key is None else self._numbers.setdefault(key, len(self._numbers) + 1)

    def likeness(self, name: str, attributes: frozenset[str] | None) -> int | None:
        """A number that a node shares with those in the same state, as far as these attributes of devices show."""
        if (key := (self.state.versions[name], attributes)) not in self._likeness:
            self._likeness[key] = self._number(state_of(self.state.cluster, name, attributes))
        return self._likeness[key]

    def survey(self, pod: Pod, area: Area = None) -> Survey:
        """The verdict of every node for this pod alone."""
        shape, nodes = self.shape(pod), self.state.snapshot.nodes
        request, survey = shape.request(pod), Survey({}, {})
        # A reason names what is in the way only on the first of the nodes that share a refusal.
        by_state: dict[int | None, Refusal] = {}
        spec, shares = pod.spec, not (self.state.is_lazy or request.features)
        for name in sorted(nodes if area is None else area):
            excluded = shape.profile.excludes(nodes[name]) if shape.profile.has_queues else None
            alike = self.device_state(shape, name) if shares else None
            if alike in by_state and not excluded:
                verdict: Placement | Refusal = by_state[alike]
                if check_selection(spec, nodes[name]) or check_taints(spec, nodes[name]):
                    verdict = self.verdict(shape, request, name, explains=True)
            else:
                verdict = request.refusal or excluded or self.verdict(shape, request, name, explains=True)
                if alike and isinstance(verdict, Refusal) and verdict.code in _OF_DEVICES and not verdict.fatal:
                    by_state[alike] = verdict
            if isinstance(verdict, Placement):
                verdict = self.closed(shape, name) or verdict
            if isinstance(verdict, Placement):
                survey.fitting[name] = verdict
            else:
                survey.refused[name] = verdict
        error = shape.error
        return Survey({}, survey.refused | dict.fromkeys(survey.fitting, error)) if error else survey

    def ranking(self, shape: PodShape) -> Ranking:
        """Shapes that select and score nodes alike share one."""
        if shape not in self._ranking_of:
            state, spec, least = self.state, shape.first.pod.spec, shape.least_cards
            key: Hashable = shape
            if not state.is_lazy:
                tastes = (spec.tolerations, shape.wants_gpus) if shape.profile.is_ours else ()
                key = repr(
                    (
                        shape.profile.name,
                        shape.profile.pool,
                        least,
                        spec.node_name,
                        spec.node_selector,
                        spec.affinity.node_affinity,
                        tastes,
                    )
                )
            if key not in self._rankings:
                changes = state.changed if state.is_lazy or shape.profile.is_ours else state.opened
                self._rankings[key] = Ranking(self._nodes_with(least), partial(self._score, shape), changes)
            self._ranking_of[shape] = self._rankings[key]
        return self._ranking_of[shape]

    def _nodes_with(self, cards: int) -> set[str]:
        state = self.state
        if cards not in self._with_cards:
            self._with_cards[cards] = [
                name for name in state.snapshot.nodes if not cards or state.most_cards(name) >= cards
            ]
        return {*self._with_cards[cards], *state.opened}

    def _score(self, shape: PodShape, name: str) -> Score | None:
        state, spec, profile = self.state, shape.first.pod.spec, shape.profile
        node = state.snapshot.nodes.get(name)
        if node is None or check_selection(spec, node) or (profile.has_queues and profile.excludes(node)):
            return None
        if state.is_lazy and not state.has_changed(name):
            self.verdict(shape, shape.first, name, explains=True)
            version = state.versions[name]
            if version in shape.refused or version in shape.short_of_devices:
                return None
        if not profile.is_ours:
            return self._first_fit_score(shape, name)
        room = state.headroom(name)
        if room.most_cards < shape.least_cards:
            return None
        free_cpu, spreads = state.cluster.free_milli(node, CPU), shape.strategy is Strategy.SPREAD
        if shape.wants_gpus:
            fill = (-float(room.free / (room.cards or 1)) if spreads else float(room.free)), free_cpu
        else:
            cpus = node.allocatable[CPU].milli if CPU in node.allocatable else 0
            # A pod that wants no GPU leaves the CPUs of GPU nodes to those that do, if it can.
            fill = room.cards > 0, -free_cpu * 10**6 // (cpus or 1) if spreads else free_cpu
        # The older of two equal nodes comes first, so that one which is yet to be named changes no choice.
        return (
            *dislike(spec, node),
            *fill,
            name in state.added,
            "" if name in state.added else node.metadata.creation_timestamp,
            name,
        )

    def _first_fit_score(self, shape: PodShape, name: str) -> Score | None:
        """Sound nodes that exist, then the fewest free cards, which leaves whole nodes whole."""
        state = self.state
        if name in state.added:
            return math.inf, state.added[name], name
        if shape.least_cards and state.most_cards(name) < shape.least_cards:
            return None
        if name in self._preference:
            return self._preference[name], name
        room = state.first_headroom(name)
        return -1, room.has_two_allocators, room.free == room.cards > 0, room.free, name
