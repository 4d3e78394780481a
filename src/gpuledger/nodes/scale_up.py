"""Place the waiting pods on nodes that exist or are on their way, and buy nodes for the rest."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.ledger.wording import listing, plural
from gpuledger.nodes.balancing import Balancer
from gpuledger.nodes.expanders import Expanders
from gpuledger.nodes.limits import Limits
from gpuledger.nodes.memory import pod_id
from gpuledger.nodes.obstacles import Obstacles
from gpuledger.nodes.plan import Outcome, Purchase
from gpuledger.nodes.provisioning import OpenRequest, Provisioning
from gpuledger.nodes.situation import Situation, mark_of
from gpuledger.nodes.waiting import WaitingPods, age_of
from gpuledger.policy.node_groups import NodeGroup
from gpuledger.simulation.estimator import Bundle, Estimator, Expansion
from gpuledger.simulation.explain import reasons_for, shortfall
from gpuledger.simulation.node_supply import NodeSupply
from gpuledger.simulation.requests import CannotTell, GangRequest, Placed, Refused, Unplaced
from gpuledger.simulation.shortlist import best_offer
from gpuledger.simulation.turns import place_in_turn

# Pods of one workload appear over a moment, and are better packed together.
_BATCH_SECONDS = 2
# How often a purchase is topped up because our scheduler packs less tightly than the estimate.
_MOST_ROUNDS = 8
_ERROR = "its claim raises an error on a node, which keeps it off all nodes; `gpuledger why` tells more"


class ScaleUp:
    def __init__(self, situation: Situation, limits: Limits, expanders: Expanders, leaving: Collection[str]) -> None:
        self._situation, self._simulation = situation, situation.simulation
        self._expanders, self._avoid = expanders, set(leaving)
        self._supply = NodeSupply(self._simulation, situation.groups, limits.room_for)
        self._estimator = Estimator(self._supply, self._avoid)
        self._growing = [group for group in situation.groups if not situation.why_not_grow(group)]
        self._served: dict[NodeGroup, list[Pod]] = defaultdict(list)
        self._balancer = Balancer(situation, self._estimator, self._growing, expanders)
        self._ordered_from = {each: name for name, order in situation.record.orders.items() for each in order.pods}
        self.obstacles = Obstacles(situation, self._estimator)
        self.coming: dict[str, NodeGroup] = {}
        self.notes: dict[Ref, tuple[Outcome, str]] = {}
        self.purchases: list[Purchase] = []
        # By node, a pod that is about to go there.
        self.expected: dict[str, Pod] = {}

    def run(self, waiting: WaitingPods, provisioning: Provisioning) -> None:
        situation, simulation, nominated = self._situation, self._simulation, {pod.ref for pod in waiting.nominated}
        self.notes = dict(waiting.notes)
        simulation.hold_nominated(lambda pod: pod.ref in nominated)
        self.expected = {pod.status.nominated_node_name: pod for pod in waiting.nominated}
        for group in situation.groups if waiting.bundles or provisioning.open or provisioning.booked else ():
            self.coming |= dict.fromkeys(self._supply.add_coming(group, unfilled=group not in situation.overdue), group)
        for booking in provisioning.booked.values():
            # Where other pods have taken some of its room, it keeps what it can.
            if not isinstance(simulation.place(booking, avoid=self._avoid), Placed):
                for pod in booking.pods:
                    simulation.place(GangRequest([pod]), avoid=self._avoid)
        requests = [each for each in provisioning.open if not self._is_on_its_way(each, provisioning)]
        ours = [
            pod
            for pod in (*(p for each in waiting.bundles for p in each.pods), *waiting.arriving)
            if self._is_ours(pod)
        ]
        place_in_turn(simulation, ours, self._avoid)
        left = self._worth_buying_for(self._place(waiting.bundles))
        with simulation.trial():
            unhelped = self._buy(
                [each for each in left if not self._is_ours(each.pods[0])], self._served, places_all=bool(ours)
            )
            if bundles := [each for each in left if self._is_ours(each.pods[0])]:
                unhelped += self._buy_in_turn(bundles, [pod for pod in ours if pod.ref not in simulation.placed])
            for bundle in unhelped:
                self._note(bundle.pods, *self.obstacles.of(bundle))
            for request in requests:
                self._provide(request, provisioning)
            gangs = [*(each.request for each in left if each.request.name), *(each.gang for each in requests)]
            self._note_purchases({pod.ref for gang in gangs if len(gang.pods) > 1 for pod in gang.pods})
            self.expected |= {placement.node: request.pod for request, placement in simulation.placed.values()}
        for pod in (pod for pod in waiting.arriving if not self._is_ours(pod)):
            if isinstance(found := simulation.place(GangRequest([pod]), avoid=self._avoid), Placed):
                self.expected[found.nodes[pod.ref]] = pod

    def _is_ours(self, pod: Pod) -> bool:
        return self._simulation.profile(pod.spec.scheduler_name).is_ours

    def _orders_of(self, pods: Iterable[Pod]) -> frozenset[str]:
        """The groups that have been grown for them, with "" for pods that none has been grown for."""
        return frozenset([self._ordered_from.get(pod_id(pod), "") for pod in pods] if self._ordered_from else [""])

    def _await(self, groups: Collection[str], pod: Pod) -> None:
        """Keep the new nodes of these groups for a pod that does not fit on them as they are now."""
        situation = self._situation
        for group in (each for each in situation.groups if each.name in groups):
            new = [each.name for each in group.staying if situation.is_half_bought(group, each)]
            self.expected |= dict.fromkeys([*group.coming(), *new], pod)

    def _is_on_its_way(self, request: OpenRequest, provisioning: Provisioning) -> bool:
        """Let a request that nodes were bought for take them, before anything else does."""
        simulation, gang = self._simulation, request.gang
        orders = self._orders_of(gang.pods)
        if not request.may_buy or (orders == {""} and not request.awaits_nodes):
            return False
        if isinstance(simulation.place(gang, avoid=self._avoid | self.coming.keys()), Placed):
            provisioning.grant(request)
            return True
        others = {node for node, group in self.coming.items() if group.name not in orders}
        if not any(isinstance(simulation.place(gang, avoid=self._avoid | each), Placed) for each in (others, set())):
            if "" in orders:
                return False
            self._await(orders, gang.pods[0])
        provisioning.await_nodes(request)
        return True

    def _provide(self, request: OpenRequest, provisioning: Provisioning) -> None:
        situation, simulation, gang = self._situation, self._simulation, request.gang
        found = simulation.place(gang, avoid={*self._avoid, *self.coming, *simulation.added})
        if isinstance(found, Placed):
            provisioning.grant(request)
        elif isinstance(found, CannotTell) and not (found.is_too_hard and request.may_buy):
            provisioning.doubt(request, f"cannot tell if its pods fit: {found.cause}")
        elif not request.may_buy:
            reasons = [each.message for each in reasons_for(simulation, found)[:1]]
            why = " ".join(filter(None, (shortfall(found), *reasons)))
            provisioning.deny(request, why or "The nodes that would take its pods are starting or leaving.")
        elif simulation.added and isinstance(simulation.place(gang, avoid=self._avoid), Placed):
            provisioning.await_nodes(request)
        elif situation.no_growth:
            provisioning.doubt(request, f"nothing is bought while {situation.no_growth}")
        elif self._buy([bundle := Bundle(simulation, gang)], self._served, places_all=True):
            provisioning.deny(request, f"No group can help. {self.obstacles.of(bundle)[1]}")
        else:
            provisioning.await_nodes(request)

    def _place(self, bundles: list[Bundle]) -> dict[Bundle, Placed | Unplaced | None]:
        """Returns those that find no room, and that nothing has been bought for."""
        simulation = self._simulation
        left: dict[Bundle, Placed | Unplaced | None] = {}
        orders = {each: self._orders_of(each.pods) for each in bundles}
        bought = {
            names: frozenset(node for node, group in self.coming.items() if group.name in names)
            for names in set(orders.values())
        }
        others = {
            names: self._avoid | (self.coming.keys() - nodes) for names, nodes in bought.items() if "" not in names
        }

        def urgency(bundle: Bundle) -> tuple[object, ...]:
            cpu = bundle.shape.first.needs_milli.get("cpu", 0)
            return bool(bundle.after), any(orders[bundle]), -bundle.priority, -bundle.shape.gpus, -cpu

        bundles = sorted(bundles, key=urgency)
        # Pods that were bought for take those nodes first and any other room last. That room was counted on for other
        # pods, which would otherwise be bought for in their turn.
        for bundle in (each for each in bundles if all(orders[each]) and not self._is_ours(each.pods[0])):
            if bundle.may_start(simulation):
                simulation.place(bundle.request, within=bought[orders[bundle]])
        # Room only gets scarcer here, so where a plain pod finds none, neither do those like it.
        refused: dict[Hashable, Refused] = {}
        for bundle in bundles:
            found = None
            if bundle.pods[0].ref not in simulation.placed and bundle.may_start(simulation):
                mark = simulation.mark()
                # A pod keeps to the nodes that were bought for it, or it might take those of a choosier pod.
                is_plain = bundle.is_plain and not self._is_ours(bundle.pods[0])
                like = (simulation.finder.key(bundle.pods[0]), orders[bundle]) if is_plain else bundle
                found = refused.get(like) or simulation.place(
                    bundle.request, avoid=others.get(orders[bundle], self._avoid)
                )
                if isinstance(found, Refused) and not found.is_held_by_queue:
                    refused[like] = found
                if self._is_ours(bundle.pods[0]):
                    # Our scheduler's pods have had their turn. This only tells why they were left.
                    simulation.undo(mark)
            if not all(pod.ref in simulation.placed for pod in bundle.pods):
                if "" in orders[bundle]:
                    left[bundle] = found
                else:
                    self._await(orders[bundle], bundle.pods[0])
                    self._note(
                        bundle.pods, "coming", f"nodes of {listing(sorted(orders[bundle]))} have been bought for it"
                    )
            for pod in (pod for pod in bundle.pods if pod.ref in simulation.placed):
                if group := self.coming.get(node := simulation.placed[pod.ref][1].node):
                    self._note([pod], "coming", f"it fits on a node of {group.name} that is on its way")
                else:
                    self._note([pod], "fits", f"it fits on {node}")
        return left

    def _worth_buying_for(self, left: dict[Bundle, Placed | Unplaced | None]) -> list[Bundle]:
        situation, pods, kept = self._situation, [pod for bundle in left for pod in bundle.pods], []
        batch_seconds = situation.settings.gpu_pod_batch_time
        oldest = max((age_of(pod, situation.now) for pod in pods), default=0)
        of_gpus = [age_of(pod, situation.now) for pod in pods if pod.may_use_devices()]
        is_new = oldest < min(_BATCH_SECONDS, batch_seconds) or (bool(of_gpus) and max(of_gpus) < batch_seconds)
        for bundle, found in left.items():
            if situation.no_growth:
                self._note(bundle.pods, "waits", f"nothing is bought while {situation.no_growth}")
            elif isinstance(found, CannotTell) and not found.is_too_hard:
                self._note(bundle.pods, "waits", f"cannot tell if it fits now: {found.cause}")
            elif isinstance(found, Unplaced) and found.is_error:
                self._note(bundle.pods, "unhelped", _ERROR)
            elif is_new and batch_seconds:
                self._note(bundle.pods, "waits", f"new pods are gathered for up to {batch_seconds:g} s before buying")
            else:
                kept.append(bundle)
        return sorted(kept, key=lambda each: (each.pods[0].metadata.creation_timestamp, each.pods[0].ref))

    def _buy(
        self, bundles: list[Bundle], served: dict[NodeGroup, list[Pod]], *, places_all: bool = False
    ) -> list[Bundle]:
        """Returns those that no group can help."""
        estimator, groups = self._estimator, self._growing
        self._supply.try_samples(pod for bundle in bundles for pod in bundle.pods)

        def take(offer: Expansion) -> list[Bundle]:
            offer = self._balancer.accept(offer, places_all=places_all)
            for group, pods in offer.pods.items():
                served[group] += pods
            helped = set(offer.helped)
            return [bundle for bundle in bundles if bundle not in helped]

        for is_last_round in (False, True):
            while best := best_offer(estimator, groups, bundles, self._expanders.key):
                before, bundles = len(bundles), take(best)
                if len(bundles) == before:
                    break
            # Pods that share a claim are best kept together, but some of them are better than none.
            apart = [each for each in bundles if not each.request.name and len(each.pods) > 1]
            if is_last_round or not apart:
                break
            bundles = [each for each in bundles if each not in apart]
            bundles += [Bundle(self._simulation, GangRequest([pod])) for each in apart for pod in each.pods]
        # A gang may need several groups: a leader without GPUs, or more workers than one group may have.
        ranked = sorted(groups, key=lambda each: (self._expanders.standing(each), each.template and each.template.gpus))
        for bundle in [each for each in bundles if len(each.pods) > 1 and len(ranked) > 1]:
            if (offer := estimator.offer(ranked, [bundle])).nodes:
                bundles = take(offer)
        return bundles

    def _buy_in_turn(self, bundles: list[Bundle], pods: Sequence[Pod]) -> list[Bundle]:
        """Buy for our scheduler's pods and let them take turns, until it would use every node and need no more."""
        simulation, supply, placed = self._simulation, self._supply, self._simulation.placed
        mark, before, rounds = simulation.mark(), supply.bought.copy(), 0
        left, nodes = bundles, list[str]()
        while True:
            used = {placed[pod.ref][1].node for pod in pods if pod.ref in placed}
            wanted = [supply.group_of[name] for name in nodes if name in used]
            if len(wanted) == len(nodes):
                with simulation.trial():
                    self._buy(left if rounds < _MOST_ROUNDS else [], defaultdict(list))
                    wanted, rounds = list((supply.bought - before).elements()), rounds + 1
                if len(wanted) == len(nodes):
                    break
            simulation.undo(mark)
            nodes = [name for group in wanted if (name := supply.add(group))]
            place_in_turn(simulation, pods, self._avoid)
            left = [each for each in bundles if not any(pod.ref in placed for pod in each.pods)]
        for bundle in [each for each in bundles if any(pod.ref in placed for pod in each.pods)]:
            groups = {pod.ref: supply.group_of.get(placed[pod.ref][1].node) for pod in bundle.pods if pod.ref in placed}
            bought = [group for group in (*groups.values(), *supply.bought) if group and supply.bought[group]]
            for pod in bundle.pods:
                if pod.ref in placed and bought:
                    self._served[own if (own := groups[pod.ref]) and own in bought else bought[0]].append(pod)
                elif pod.ref not in placed:
                    left.append(Bundle(simulation, GangRequest([pod])))
        return left

    def _note_purchases(self, in_gangs: Collection[Ref]) -> None:
        situation, supply = self._situation, self._supply
        for group in situation.groups:
            nodes, served = supply.bought[group], self._served.get(group, [])
            reasons = [f"{plural(nodes, 'node')} for {plural(len(served), 'pod')}"] if nodes else []
            short = group.min_size - group.size - nodes if situation.settings.enforce_node_group_min_size else 0
            is_allowed = short > 0 and not situation.no_growth and group in self._growing
            if is_allowed and (extra := min(short, supply.room_for(group)[0])):
                supply.charge(group, extra)
                reasons.append(f"{plural(extra, 'node')} to reach its minimum size")
                nodes += extra
            if nodes:
                is_for_gang = any(pod.ref in in_gangs for pod in served)
                self.purchases.append(Purchase(group, nodes, served, ", and ".join(reasons), is_for_gang))
                self._note(served, "buy", f"{group.name} grows to {group.size + nodes}")
        # Raising a group's replicas before its marked Machine has gone would only bring that Machine back.
        shrinking = (each.group for each in self.purchases if any(mark_of(m.instance) for m in each.group.staying))
        if busy := next(shrinking, None):
            self._note(
                (pod for each in self.purchases for pod in each.pods),
                "waits",
                f"{busy.name} is just removing a Machine",
            )
            self.purchases = []

    def _note(self, pods: Iterable[Pod], outcome: Outcome, reason: str) -> None:
        self.notes |= {pod.ref: (outcome, reason) for pod in pods}
