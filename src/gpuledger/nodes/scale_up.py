"""Seat the waiting pods on nodes that exist or are on their way, and buy nodes for the rest."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.ledger.wording import listing, plural
from gpuledger.nodes.expanders import Expanders
from gpuledger.nodes.limits import Limits
from gpuledger.nodes.memory import pod_id
from gpuledger.nodes.packing import Market, Option, seat_together
from gpuledger.nodes.plan import Outcome, Purchase
from gpuledger.nodes.seating import PASSING, Seating, Shape
from gpuledger.nodes.shortlist import best_offer
from gpuledger.nodes.situation import Situation, mark_of
from gpuledger.nodes.waiting import Bundle, Waiting, age_of
from gpuledger.placement.pod_request import Survey
from gpuledger.placement.reasons import reasons
from gpuledger.placement.verdicts import Code, Placement, Refusal
from gpuledger.policy.node_groups import NodeGroup

# Pods of one workload appear over a moment, and are better packed together.
_BATCH_SECONDS = 2
_MOST_REASONS = 3


class ScaleUp:
    def __init__(self, situation: Situation, limits: Limits, expanders: Expanders, seating: Seating) -> None:
        """`seating` has the nodes that can take pods now."""
        self._situation = situation
        self._cluster = situation.cluster
        self._limits = limits
        self._expanders = expanders
        self._seating = seating
        self._coming: dict[str, NodeGroup] = {}
        self.notes: dict[Ref, tuple[Outcome, str]] = {}
        self.purchases: list[Purchase] = []
        # By group, the bound that keeps it from serving more pods.
        self.bounds: dict[NodeGroup, str] = {}
        # By node, a pod that is about to go there.
        self.expected: dict[str, Pod] = {}

    def run(self, waiting: Waiting) -> None:
        situation, seating = self._situation, self._seating
        self.notes = dict(waiting.notes)
        for want in waiting.nominated:
            node = self._cluster.snapshot.nodes[want.pod.status.nominated_node_name]
            if not Seating(self._cluster, [node]).seat(want):
                self._cluster.put(replace(want.pod, spec=replace(want.pod.spec, node_name=node.ref.name)))
            self.expected[node.ref.name] = want.pod
        left = self._seat(waiting.bundles) if waiting.bundles else []
        checkpoint = seating.checkpoint()
        market = Market(seating, self._limits, {}, situation.settings.max_nodes_per_scaleup)
        pods = self._buy(market, self._worth_buying_for(left))
        self._note_purchases(market, pods)
        self.expected |= {node.ref.name: pod for pod, node in seating.seats}
        seating.roll_back(checkpoint)
        for want in waiting.arriving:
            if taken := seating.seat(want):
                self.expected[taken.ref.name] = want.pod

    def _seat(self, bundles: list[Bundle]) -> list[Bundle]:
        """Returns those that find no room, and that nothing has been bought for."""
        situation, seating = self._situation, self._seating
        for group in situation.groups:
            for node in group.add_coming(self._cluster, unfilled=group not in situation.overdue):
                self._coming[node.ref.name] = group
                seating.nodes.append(node)
        ordered_from = {each: name for name, order in situation.record.orders.items() for each in order.pods}
        orders = {
            each: [ordered_from.get(pod_id(pod), "") for pod in each.pods] if ordered_from else [""] for each in bundles
        }

        def urgency(bundle: Bundle) -> tuple[object, ...]:
            shape = bundle.wants[0].shape
            return any(orders[bundle]), -bundle.priority, -shape.gpus, -shape.first.needs_milli.get("cpu", 0)

        others = {
            name: {node for node, group in self._coming.items() if group.name != name}
            for name in situation.record.orders
        }
        left = []
        for bundle in self._seat_on_bought(sorted(bundles, key=urgency), orders):
            groups = set(orders[bundle])
            # A pod keeps to the nodes that were bought for it, or it might take those of a choosier pod.
            seating.closed = others.get(next(iter(groups)), set()) if len(groups) == 1 else set()
            if _seat_bundle(seating, bundle):
                continue
            if "" in groups:
                left.append(bundle)
            else:
                self._note(bundle, "coming", f"nodes of {listing(sorted(groups))} have been bought for it")
        seating.closed = set()
        for pod, node in seating.seats:
            if of_group := self._coming.get(node.ref.name):
                self.notes[pod.ref] = "coming", f"it fits on a node of {of_group.name} that is on its way"
            else:
                self.notes[pod.ref] = "fits", f"it fits on {node.ref.name}"
        return left

    def _seat_on_bought(self, bundles: list[Bundle], orders: Mapping[Bundle, list[str]]) -> list[Bundle]:
        """Returns the rest. `orders` has, for each pod, the group that was grown for it, or "".

        Pods that were bought for take those nodes first and any other room last. That room was counted on for other
        pods, which would otherwise be bought for in their turn.
        """
        coming = [(node, group.name) for node in self._seating.nodes if (group := self._coming.get(node.ref.name))]
        seatings = {
            groups: Seating(self._cluster, (node for node, group in coming if group in groups))
            for groups in dict.fromkeys(frozenset(orders[bundle]) for bundle in bundles if all(orders[bundle]))
        }
        rest = []
        for bundle in bundles:
            seating = seatings.get(frozenset(orders[bundle]))
            if seating is None or not _seat_bundle(seating, bundle):
                rest.append(bundle)
        self._seating.seats += [seat for each in seatings.values() for seat in each.seats]
        return rest

    def _worth_buying_for(self, bundles: list[Bundle]) -> list[Bundle]:
        situation, doubts = self._situation, self._seating.doubts
        wants = [want for bundle in bundles for want in bundle.wants]
        batch_seconds = situation.settings.gpu_pod_batch_time
        oldest = max((age_of(want.pod, situation.now) for want in wants), default=0)
        of_gpus = [age_of(want.pod, situation.now) for want in wants if want.pod.may_use_devices()]
        is_new = oldest < min(_BATCH_SECONDS, batch_seconds) or (bool(of_gpus) and max(of_gpus) < batch_seconds)
        kept = []
        for bundle in bundles:
            doubtful = next((want for want in bundle.wants if want.shape in doubts), None)
            if situation.no_growth:
                self._note(bundle, "waits", f"nothing is bought while {situation.no_growth}")
            elif doubtful:
                refusal = doubts[doubtful.shape]
                why = f"cannot tell if it fits now: {refusal.subject}" if refusal.unsure else _ERROR
                self._note(bundle, "waits" if refusal.unsure else "unhelped", why)
            elif is_new and batch_seconds:
                self._note(bundle, "waits", f"new pods are gathered for up to {batch_seconds:g} s before buying")
            else:
                kept.append(bundle)
        return kept

    def _buy(self, market: Market, bundles: list[Bundle]) -> dict[NodeGroup, list[Pod]]:
        pods: dict[NodeGroup, list[Pod]] = defaultdict(list)
        if not bundles:
            return pods
        groups = [group for group in self._situation.groups if not self._situation.why_not_grow(group)]
        shapes = {want.shape: want.pod for bundle in bundles for want in bundle.wants}
        refusals = self._refusals(shapes)
        for group in groups:
            market.suits[group] = {
                shape for shape in shapes if (no := refusals[shape].get(group)) is None or no.code in PASSING
            }

        def take(option: Option) -> list[Bundle]:
            option = market.accept(option)
            for group, served in option.pods.items():
                pods[group] += served
            helped = set(option.helped)
            return [bundle for bundle in bundles if bundle not in helped]

        for is_last_round in (False, True):
            while best := best_offer(market, self._expanders, bundles):
                before, bundles = len(bundles), take(best)
                if len(bundles) == before:
                    break
            # Pods that share a claim are best kept together, but some of them are better than none.
            apart = [each for each in bundles if each.gang is None and len(each.wants) > 1]
            if is_last_round or not apart:
                break
            bundles = [part for each in bundles for part in (each.split() if each in apart else [each])]
        # A gang may need several groups: a leader without GPUs, or more workers than one group may have.
        ranked = sorted(groups, key=lambda each: (self._expanders.rank(each), each.template and each.template.gpus))
        for bundle in [each for each in bundles if len(each.wants) > 1 and len(ranked) > 1]:
            if (option := market.offer(ranked, [bundle])).nodes:
                bundles = take(option)
        self._explain(market, bundles, refusals)
        return pods

    def _samples(self) -> dict[NodeGroup, Node]:
        return {group: group.add_node(self._cluster, 0) for group in self._situation.groups if group.template}

    def _refusals(self, shapes: Mapping[Shape, Pod]) -> dict[Shape, dict[NodeGroup, Refusal]]:
        """What an empty node of each group says to each shape."""
        found: dict[Shape, dict[NodeGroup, Refusal]] = {}
        with self._cluster.trial():
            samples = self._samples()
            for shape, pod in shapes.items():
                pod_request = shape.pod_request(pod)
                verdicts = {g: pod_request.refusal or pod_request.try_node(n, choosy=False) for g, n in samples.items()}
                found[shape] = {group: each for group, each in verdicts.items() if not isinstance(each, Placement)}
                shape.nodes_seen = -1
        return found

    def _explain(
        self, market: Market, bundles: Sequence[Bundle], refusals: Mapping[Shape, Mapping[NodeGroup, Refusal]]
    ) -> None:
        known: dict[tuple[object, ...], str] = {}
        with self._cluster.trial():
            samples = self._samples() if bundles else {}
            for bundle in bundles:
                # The member that the fewest groups suit is the one to explain.
                pod, shape = max(bundle.wants, key=lambda want: len(refusals[want.shape]))
                key = shape, len(bundle.wants), bundle.topology
                if key not in known:
                    refused = {samples[group].ref.name: refusal for group, refusal in refusals[shape].items()}
                    parts = [
                        f"{group.name}: {self._obstacle(market, group, bundle)}."
                        for group in sorted(self._situation.groups, key=lambda group: group.template is None)
                        if group not in refusals[shape]
                    ]
                    for reason in reasons(shape.pod_request(pod), Survey({}, refused)) if refused else ():
                        names = listing((name.removesuffix(" #0") for name in reason.nodes), most=3)
                        parts.append(f"{names}: {reason.message.replace(' #0', '')}")
                    if any(no.code in _UNDESCRIBED and _is_described(g) for g, no in refusals[shape].items()):
                        parts.insert(_MOST_REASONS - 1, _DESCRIBE)
                    known[key] = " ".join(parts[:_MOST_REASONS]) or "there is no node group"
                self._note(bundle, "unhelped", known[key])

    def _obstacle(self, market: Market, group: NodeGroup, bundle: Bundle) -> str:
        """Why a group whose node would suit one pod was not grown."""
        if why := self._situation.why_not_grow(group):
            return why
        room, bound = market.room_for(group)
        if room < 1:
            self.bounds[group] = bound
            return f"{bound} allows no more nodes"
        if bundle.gang and len(bundle.wants) > 1:
            together = f"the {len(bundle.wants)} pods of {bundle.gang.key} must start together"
            if market.offer([group], [bundle]).is_limited:
                self.bounds[group] = bound
                return f"{together}, and {bound} allows only {plural(room, 'more node')}"
            return f"{together}, and its nodes cannot take them all"
        return "a new node would not be where the pod's topology, affinity or shared claim needs it"

    def _note_purchases(self, market: Market, pods: dict[NodeGroup, list[Pod]]) -> None:
        situation = self._situation
        for group in situation.groups:
            nodes, served = market.bought[group], pods.get(group, [])
            reason = f"{plural(nodes, 'node')} for {plural(len(served), 'pod')}"
            short = group.min_size - group.size - nodes if situation.settings.enforce_node_group_min_size else 0
            is_allowed = short > 0 and not (situation.no_growth or situation.why_not_grow(group))
            if is_allowed and (extra := min(short, market.room_for(group)[0])):
                market.charge(group, extra)
                reason = f"{reason}, and " * bool(nodes) + f"{plural(extra, 'node')} to reach its minimum size"
                nodes += extra
            if nodes:
                self.purchases.append(Purchase(group, nodes, served, reason))
                self.notes |= {pod.ref: ("buy", f"{group.name} grows to {group.size + nodes}") for pod in served}
        # Raising a group's replicas before its marked Machine has gone would only bring that Machine back.
        if busy := next((each.group for each in self.purchases if _is_shrinking(each.group)), None):
            held = (pod for purchase in self.purchases for pod in purchase.pods)
            self.notes |= {pod.ref: ("waits", f"{busy.name} is just removing a Machine") for pod in held}
            self.purchases = []

    def _note(self, bundle: Bundle, outcome: Outcome, reason: str) -> None:
        self.notes |= {pod.ref: (outcome, reason) for pod in bundle.pods}


_ERROR = "its claim raises an error on a node, which keeps it off all nodes; `gpuledger why` tells more"
_UNDESCRIBED = (Code.SELECTOR_ERROR, Code.NO_DEVICE_MATCHES, Code.DEVICE_TOO_SMALL)
_DESCRIBE = "A group with no node has only the device attributes and capacities that gpuledger/devices gives it."


def _seat_bundle(seating: Seating, bundle: Bundle) -> bool:
    values = [bundle.domain]
    if bundle.topology and bundle.domain is None:
        labelled = (node.metadata.labels.get(bundle.topology) for node in seating.nodes)
        values = [value for value in dict.fromkeys(labelled) if value is not None]
    for value in values:
        checkpoint = seating.checkpoint()
        if seat_together(bundle, seating.seat, value):
            return True
        if len(seating.seats) > checkpoint.seats:
            seating.roll_back(checkpoint)
    return False


def _is_described(group: NodeGroup) -> bool:
    return group.template is not None and group.template.source == "annotations"


def _is_shrinking(group: NodeGroup) -> bool:
    return any(mark_of(member.machine) for member in group.staying)
