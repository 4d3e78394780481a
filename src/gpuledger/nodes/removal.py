"""The next step of each removal: taint, evict, mark the Machine, lower the replicas.

How far a removal has come is read from the taint and the mark alone, so any process can finish it or call it off.
"""

from collections.abc import Iterator

from gpuledger.cluster.machines import AUTOSCALER_PREFIX, Machine
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.times import timestamp
from gpuledger.ledger.wording import plural
from gpuledger.nodes.blockers import occupants
from gpuledger.nodes.memory import NodeMemory
from gpuledger.nodes.plan import Action, RemovalStep
from gpuledger.nodes.scale_down import ScaleDown, why_not_shrink
from gpuledger.nodes.situation import Mark, Situation, mark_of, tainted_at
from gpuledger.policy.node_groups import Member, NodeGroup

# How long a pod may take to go beyond its grace period.
_SLACK_SECONDS = 30


class Removals:
    def __init__(self, situation: Situation, verdicts: ScaleDown, memory: NodeMemory) -> None:
        """Make it once the cluster is as it really is again."""
        self._situation = situation
        self._settings = settings = situation.settings
        self._now = situation.now
        self._verdicts = verdicts
        self._memory = memory
        self._eviction_seconds = settings.node_delete_delay_after_taint + settings.max_pod_eviction_time
        self._most_seconds = self._eviction_seconds + _SLACK_SECONDS
        self._most_seconds += settings.max_graceful_termination_sec + settings.node_deletion_delay_timeout

    def pause(self, *, is_buying: bool) -> str:
        """Why no drain may begin now."""
        record, settings = self._situation.record, self._settings
        if self._situation.no_shrinking or is_buying:
            return self._situation.no_shrinking or "nodes are being bought"
        until, event = max(
            (record.added_at + settings.scale_down_delay_after_add, "a scale-up"),
            (record.deleted_at + settings.scale_down_delay_after_delete, "a removal"),
            (record.failed_at + settings.scale_down_delay_after_failure, "a removal that failed"),
        )
        return f"it waits until {timestamp(until)} after {event}" if self._now < until else ""

    def due_at(self, name: str) -> float:
        options, is_ready = self._situation.group_of[name].options, self._situation.members[name].state == "ready"
        wait = options.scale_down_unneeded_time if is_ready else options.scale_down_unready_time
        return self._memory.unneeded_since[name] + wait

    def steps(self, *, may_begin: bool) -> list[RemovalStep]:
        emptied_at, self._memory.emptied_at = self._memory.emptied_at, {}
        steps = [
            self._go_on(group, member, emptied_at.get(member.name, self._now))
            for group in self._situation.groups
            for member in group.staying
            if mark_of(member.machine) or tainted_at(member.node) is not None
        ]
        # There is one at most, unless two processes have run at once.
        active = [step for step in steps if step.action not in ("wait", "release")]
        for step in active[1:]:
            steps[steps.index(step)] = step._replace(action="wait", reason="another removal is under way", pods=())
        steps += self._strays()
        return steps or list(filter(None, [self._give_up_machine() or (self._begin() if may_begin else None)]))

    def _begin(self) -> RemovalStep | None:
        situation, moving = self._situation, self._verdicts.moving
        due = [name for name in self._verdicts.unneeded if self.due_at(name) <= self._now]
        if not due:
            return None
        name = min(due, key=lambda name: bool(moving[name]))
        member = situation.members[name]
        why = f"its {plural(len(moving[name]), 'pod')} can run elsewhere" if moving[name] else "it is empty"
        return RemovalStep("taint", situation.group_of[name], member.machine, member.node, why)

    def _give_up_machine(self) -> RemovalStep | None:
        """One that never joined. A Machine that names a Node may have pods, even if we cannot see that Node."""
        situation = self._situation
        for group in situation.groups if self._settings.scale_down_enabled and not situation.no_shrinking else ():
            late = next((member for member in group.staying if self._is_lost(member)), None)
            is_rested = self._now >= situation.record.failed_at + self._settings.scale_down_delay_after_failure
            if late and is_rested and group.size > group.min_size and not why_not_shrink(group):
                return RemovalStep("mark", group, late.machine, None, f"it did not come up: {late.lack}")
        return None

    def _is_lost(self, member: Member) -> bool:
        machine = member.machine
        return bool(machine and not (member.node or machine.status.node_ref.name) and member.state == "unready")

    def _go_on(self, group: NodeGroup, member: Member, emptied_at: float) -> RemovalStep:
        def step(action: Action, reason: str, *, failed: bool = False) -> RemovalStep:
            return RemovalStep(action, group, member.machine, member.node, reason, failed=failed)

        situation, node, now = self._situation, member.node, self._now
        mark, since = mark_of(member.machine), tainted_at(node)
        if mark and len(group.staying) > group.size:
            # Without the mark, Cluster API would now delete some other Machine.
            return step("wait", "Cluster API has yet to delete the Machine")
        if mark and mark.size != group.size:
            return step("release", "the size of its group has changed, and the Machine is still there", failed=True)
        began = mark.at if mark else since or 0
        if not began - self._most_seconds <= now <= began + self._most_seconds:
            return step("release", "the removal took too long", failed=True)
        if situation.no_shrinking:
            return step("wait", situation.no_shrinking)
        if node is None:
            why = why_not_shrink(group) or ("" if self._is_lost(member) else "the Machine has joined after all")
            why = why or ("its group is at its minimum size" if group.size <= group.min_size else "")
            return step("release", why) if why else step("lower", f"it did not come up: {member.lack}")
        if since is None:
            return step("release", "its taint has been taken off")
        if why := self._verdicts.reasons.get(member.name, ""):
            return step("release", why)
        if now < since + self._settings.node_delete_delay_after_taint:
            return step("wait", "schedulers are given time to see its taint")
        if pods := self._verdicts.moving[member.name]:
            if mark or now > since + self._eviction_seconds:
                return step("release", f"{pods[0].ref} could not be evicted in time", failed=True)
            return step("evict", f"{plural(len(pods), 'pod')} must leave")._replace(pods=tuple(pods))
        if ending := occupants(situation.snapshot.pods_by_node[member.name], now):
            return step("wait", f"{ending[0].ref} is terminating")
        self._memory.emptied_at[member.name] = emptied_at
        asked = next((key for key in node.metadata.annotations if key.startswith(_DELAY_PREFIX)), None)
        if asked and not mark and now < emptied_at + self._settings.node_deletion_delay_timeout:
            return step("wait", f"it has the annotation {asked}")
        return step("lower" if mark else "mark", "it is empty")

    def _strays(self) -> Iterator[RemovalStep]:
        """What was begun in a group that is no longer ours. It is left for a while, as it may be another's now."""
        situation = self._situation
        ours = {group.object.ref for group in situation.groups}
        hosts = [(host, each) for each in situation.families if each.group.ref not in ours for host in each.hosts]
        seen = {host.node.ref.name for host, _ in hosts if host.node} | situation.group_of.keys()
        found: list[tuple[Machine | None, Node | None]] = [
            (None, member.node) for name, member in situation.members.items() if name not in seen
        ]
        for (machine, node, _), family in hosts:
            mark = mark_of(machine)
            is_settled = machine and (
                machine.metadata.deletion_timestamp or _is_lowered(mark, family.group.spec.replicas)
            )
            found += [] if is_settled else [(machine, node)]
        for machine, node in found if situation.complete else ():
            began = mark.at if (mark := mark_of(machine)) else tainted_at(node)
            if began is not None and self._now > began + self._most_seconds:
                yield RemovalStep("release", None, machine, node, "its group is no longer managed")


_DELAY_PREFIX = f"delay-deletion.{AUTOSCALER_PREFIX}"


def _is_lowered(mark: Mark | None, replicas: int | None) -> bool:
    return mark is not None and (replicas or 0) < mark.size
