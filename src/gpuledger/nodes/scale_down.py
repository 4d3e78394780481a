"""Which nodes could all go together, and why each other one stays."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from gpuledger.cluster.claims import ResourceClaim
from gpuledger.cluster.machines import AUTOSCALER_PREFIX
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.ledger.wording import plural
from gpuledger.nodes.blockers import Blockers, occupants
from gpuledger.nodes.limits import Limits
from gpuledger.nodes.memory import NodeMemory
from gpuledger.nodes.situation import Situation, is_leaving, is_lowered_for, mark_of, tainted_at
from gpuledger.policy.budgets import Budgets
from gpuledger.policy.node_groups import Member, NodeGroup
from gpuledger.simulation.requests import GangRequest
from gpuledger.simulation.turns import place_in_turn
from gpuledger.workloads.gangs import gangs_of, key_of
from gpuledger.workloads.pod_groups import GROUP_KINDS

# A pass imagines moving about this many pods. Nodes that are left over are first in line for the next.
MAX_MOVES = 1000


def why_not_shrink(group: NodeGroup) -> str:
    """Unless lowering the size is certain to remove just the instances that are chosen."""
    staying = group.staying
    if group.is_cloud:
        is_shrinking = len(staying) > group.size
        return f"its group has {plural(len(staying), 'instance')} for a size of {group.size}" if is_shrinking else ""
    if group.provided.is_rolling_out:
        return "its group is rolling out"
    if any(member.instance is None for member in staying):
        return "its MachinePool has no Machines, so the node that goes cannot be chosen"
    if not 0 <= len(staying) - group.size <= sum(mark_of(member.instance) is not None for member in staying):
        return f"its group has {plural(len(staying), 'Machine')} for {plural(group.size, 'replica')}"
    for member in staying:
        if member.instance and member.instance.mark is not None and not mark_of(member.instance):
            return f"something else has marked the Machine {member.instance.name} for deletion"
    return ""


class ScaleDown:
    """The cheap tests are made at once, on the real cluster. `simulate` makes the rest."""

    def __init__(self, situation: Situation, limits: Limits, utilizations: Mapping[str, Exact | None]) -> None:
        self._situation = situation
        self._limits = limits
        self._utilizations = utilizations
        self._budgets = Budgets(situation.snapshot)
        self._going: Counter[NodeGroup] = Counter()
        self.unneeded: list[str] = []
        # By node, why it stays.
        self.reasons = {name: why for name, member in situation.members.items() if (why := self._why_keep(member))}
        # By candidate, the pods that would have to be evicted.
        self.moving = {
            name: [p for p in occupants(situation.snapshot.pods_by_node[name], situation.now) if not _is_ending(p)]
            for name in situation.members
            if name not in self.reasons
        }
        blockers = Blockers(situation, self._budgets, {name for name, pods in self.moving.items() if pods})
        paused = {group: situation.no_shrinking or why_not_shrink(group) for group in situation.groups}
        # By node that could go but for a pause, whether it is empty. A purchase pauses its group, and if that changed
        # where pods are placed, the next pass might find less room for them and buy again.
        self._may_go: dict[str, bool] = {}
        for name, pods in list(self.moving.items()):
            if not (blocked := next((f"{pod.ref} {why}" for pod in pods if (why := blockers.why(pod))), "")):
                self._may_go[name] = not pods
            if why := paused[situation.group_of[name]] or blocked:
                self.reasons[name] = why
                del self.moving[name]
        snapshot, pods = situation.snapshot, [pod for each in self.moving.values() for pod in each]
        self._gangs = gangs_of(snapshot, [pod for pod in pods if key_of(snapshot, pod).kind in GROUP_KINDS])

    def preference(self, name: str) -> tuple[object, ...]:
        """Pods go to nodes that stay before those that might not, and to the fullest first."""
        is_draining = tainted_at(self._situation.members[name].node) is not None
        return is_draining, name in self._may_go, self._may_go.get(name), -(self._utilizations[name] or 0), name

    def simulate(self, closed: set[str], expected: Mapping[str, Pod], memory: NodeMemory) -> None:
        """No pod is moved to a node that is `closed`."""
        situation, simulation, receiving = self._situation, self._situation.simulation, dict(expected)
        start, gone = simulation.mark(), set(closed)

        def order(name: str) -> tuple[object, ...]:
            """Those found unneeded before come first, so that their waiting time runs on."""
            member = situation.members[name]
            since = memory.unneeded_since.get(name, float("inf"))
            turn = memory.simulated_at.get(name, 0) if is_crowded and self.moving[name] else 0
            use = self._utilizations[name] or 0
            return tainted_at(member.node) is None, since, member.state == "ready", turn, use, len(self.moving[name])

        moves, is_crowded = 0, sum(map(len, self.moving.values())) > MAX_MOVES
        memory.simulated_at = {name: at for name, at in memory.simulated_at.items() if name in self.moving}
        for name in sorted(sorted(self.moving), key=order):
            if pod := receiving.get(name):
                self.reasons[name] = f"it is needed for {pod.ref}"
            elif why := self._is_needed_for_bounds(name) or self._budget_refusal(name):
                self.reasons[name] = why
            elif self.moving[name] and moves >= MAX_MOVES:
                self.reasons[name] = "it was not looked at in this pass"
            else:
                moves += len(self.moving[name])
                memory.simulated_at[name] = situation.now
                gone.add(name)
                if stranded := self._vacate([name], gone):
                    gone -= {name} - closed
                    self.reasons[name] = f"{stranded.ref} fits on no other node"
                else:
                    receiving |= {simulation.placed[pod.ref][1].node: pod for pod in self.moving[name]}
                    self._accept(name)
        # Our scheduler takes the pods of all those nodes in an order of its own, and may then find less room.
        while drained := [name for name in self.unneeded if any(map(simulation.job_of, self.moving[name]))]:
            simulation.undo(start)
            if not (stranded := self._vacate(self.unneeded, {*closed, *self.unneeded}, is_exact=True)):
                break
            for name in drained[-max(1, len(drained) // 4) :]:
                self.unneeded.remove(name)
                self.reasons[name] = f"{stranded.ref} would find no room once the unneeded nodes had gone"
        memory.unneeded_since = {name: memory.unneeded_since.get(name, situation.now) for name in self.unneeded}

    def _why_keep(self, member: Member) -> str:
        situation, name = self._situation, member.name
        group, node = situation.group_of.get(name), member.node
        assert node is not None
        if group is None:
            return "it is in no group"
        if is_leaving(member) and (member.deleting or not mark_of(member.instance) or is_lowered_for(group, member)):
            return "it is being deleted"
        is_new = member.state == "starting" or member.is_initializing
        is_given_back = is_new and (situation.is_half_bought(group, member) or tainted_at(node) is not None)
        if member.state == "starting" and not is_given_back:
            return member.lack
        if member.state == "unready" and not situation.settings.scale_down_unready_enabled:
            return "unready nodes are not removed"
        if node.metadata.annotations.get(f"{AUTOSCALER_PREFIX}scale-down-disabled") == "true":
            return "it has scale-down-disabled: true"
        options, use = group.options, self._utilizations[name]
        has_gpus = situation.has_gpus(name)
        threshold = (
            options.scale_down_gpu_utilization_threshold if has_gpus else options.scale_down_utilization_threshold
        )
        # The pods of a node that is not Ready hold its cards until the node has gone.
        if node.ready and use is not None and float(use) > threshold:
            return f"its {'GPU ' if has_gpus else ''}utilisation is above {threshold:g}"
        for holding in situation.accounts[name].holdings:
            if isinstance(holding.holder, ResourceClaim):
                return f"the claim {holding.holder.ref} holds a GPU of it"
        if member.is_initializing and group.name in situation.record.orders and not is_given_back:
            return "it is new, and not yet as its group describes it"
        return "" if situation.settings.scale_down_enabled else "scale-down is switched off"

    def _is_needed_for_bounds(self, name: str) -> str:
        group = self._situation.group_of[name]
        if group.size - self._going[group] <= group.min_size:
            return f"its group's minimum size is {group.min_size}"
        return (flag := self._limits.needs(name)) and f"it is needed for {flag}"

    def _budget_refusal(self, name: str) -> str:
        """A drain that has begun uses up the budget itself, and the API server guards the rest of it."""
        is_draining = tainted_at(self._situation.members[name].node) is not None
        return "" if is_draining else self._budgets.refusal(self.moving[name])

    def _vacate(self, names: Sequence[str], avoid: Collection[str], *, is_exact: bool = False) -> Pod | None:
        """Remove the nodes and place their pods elsewhere. Or else change nothing, and return a pod with no room."""
        simulation, mark = self._situation.simulation, self._situation.simulation.mark()
        for name in names if is_exact else filter(self.moving.get, names):
            simulation.remove_node(name)
        pods = [simulation.unbound(pod) for name in names for pod in self.moving[name]]
        ours = [pod for pod in pods if simulation.profile(pod.spec.scheduler_name).is_ours]
        others = {pod.ref: pod for pod in pods if not simulation.profile(pod.spec.scheduler_name).is_ours}
        for pod in simulation.hardest_first([others[ref] for ref in sorted(others)]):
            gang = self._gangs.get(pod.ref)
            simulation.place(
                GangRequest.of(simulation.snapshot, gang, [pod]) if gang else GangRequest([pod]), avoid=avoid
            )
            if pod.ref not in simulation.placed:
                simulation.undo(mark)
                return pod
        place_in_turn(simulation, ours, avoid, is_exact=is_exact)
        if stranded := next((pod for pod in ours if pod.ref not in simulation.placed), None):
            simulation.undo(mark)
        return stranded

    def _accept(self, name: str) -> None:
        self.unneeded.append(name)
        self._going[self._situation.group_of[name]] += 1
        self._limits.remove(name)
        self._budgets.spend(self.moving[name])


def _is_ending(pod: Pod) -> bool:
    return bool(pod.metadata.deletion_timestamp)
