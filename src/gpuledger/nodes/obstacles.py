"""Words for why no node is bought for some pods."""

from collections.abc import Hashable

from gpuledger.ledger.wording import listing, plural
from gpuledger.nodes.plan import Outcome
from gpuledger.nodes.situation import Situation
from gpuledger.policy.node_groups import NodeGroup
from gpuledger.simulation.estimator import Bundle, Estimator
from gpuledger.simulation.requests import Unplaced

_MOST_REASONS = 3
_DESCRIBE = "A group with no node has only the device attributes and capacities that gpuledger/devices gives it."


class Obstacles:
    """Ask it once all purchases have been made."""

    def __init__(self, situation: Situation, estimator: Estimator) -> None:
        self._situation, self._supply, self._avoid = situation, estimator.supply, estimator.avoid
        self._known: dict[Hashable, tuple[Outcome, str]] = {}
        # By group, the bound that keeps it from serving more pods.
        self.bounds: dict[NodeGroup, str] = {}

    def of(self, bundle: Bundle) -> tuple[Outcome, str]:
        simulation, request = self._situation.simulation, bundle.request
        if bundle.after and not bundle.may_start(simulation):
            return self.of(bundle.after)
        job = simulation.job_of(bundle.pods[0])
        is_alone = len(bundle.pods) == 1 and not request.has_topology
        queue = (job.queue, job.terms.preemptible) if job else simulation.is_without_queue(bundle.pods[0])
        if (key := (bundle.shape, queue) if is_alone and queue is not True else bundle) not in self._known:
            self._known[key] = self._explain(bundle)
        return self._known[key]

    def _explain(self, bundle: Bundle) -> tuple[Outcome, str]:
        simulation, supply = self._situation.simulation, self._supply
        with simulation.trial():
            found = simulation.place(bundle.request, avoid=self._avoid)
        # The member that the fewest groups suit is the one to explain.
        pod = max(bundle.pods, key=lambda pod: len(supply.refusals(pod)))
        suits_none = 0 < len(supply.groups) == len(supply.refusals(pod))
        if isinstance(found, Unplaced) and found.is_held_by_queue and not suits_none:
            return "waits", f"it waits for its queue: {found.hold.message}"
        groups = sorted(self._situation.groups, key=lambda group: group.template is None)
        parts = [
            f"{group.name}: {self._of_group(group, bundle)}." for group in groups if group not in supply.refusals(pod)
        ]
        reasons, is_undescribed = supply.explain(pod)
        parts += [f"{listing(reason.nodes, most=3)}: {reason.message}" for reason in reasons]
        if is_undescribed:
            parts.insert(_MOST_REASONS - 1, _DESCRIBE)
        return "unhelped", " ".join(parts[:_MOST_REASONS]) or "there is no node group"

    def _of_group(self, group: NodeGroup, bundle: Bundle) -> str:
        """Why a group whose node would suit one pod was not grown."""
        if why := self._situation.why_not_grow(group):
            return why
        if group.spans_zones and bundle.needs_one_zone:
            return "the pods must be in one zone, and it launches in several"
        supply = self._supply
        (room, bound), times_limited = supply.room_for(group), supply.times_limited
        with supply.simulation.trial():
            found = supply.place(bundle.request, [group], self._avoid)
        if isinstance(found, Unplaced) and found.is_held_by_queue:
            return found.hold.message.removesuffix(".")
        if is_limited := supply.times_limited > times_limited:
            self.bounds[group] = bound
        if room < 1:
            return f"{bound} allows no more nodes"
        if bundle.request.name and len(bundle.pods) > 1:
            but = f"{bound} allows only {plural(room, 'more node')}" if is_limited else "its nodes cannot take them all"
            return f"the {len(bundle.pods)} pods of {bundle.request.name} must start together, and {but}"
        return "a new node would not be where the pod's topology, affinity or shared claim needs it"
