"""The next step of each removal: taint, evict, mark the Machine if it is Cluster API's, and lower the size.

How far a removal has come is read from the taint and the mark alone, so any process can finish it or call it off.
"""

from collections import Counter
from collections.abc import Collection, Iterator

from gpuledger.cluster.machines import AUTOSCALER_PREFIX
from gpuledger.cluster.times import timestamp
from gpuledger.ledger.wording import plural
from gpuledger.nodes.blockers import occupants
from gpuledger.nodes.memory import NodeMemory
from gpuledger.nodes.plan import Action, RemovalStep
from gpuledger.nodes.scale_down import ScaleDown, why_not_shrink
from gpuledger.nodes.situation import Situation, is_lowered_for, mark_of, tainted_at
from gpuledger.policy.node_groups import Member, NodeGroup
from gpuledger.policy.provided_groups import Host

# How long a pod may take to go beyond its grace period.
_SLACK_SECONDS = 30
_DELAY_PREFIX = f"delay-deletion.{AUTOSCALER_PREFIX}"
_GIVEN_BACK = "the purchase that it came with has failed in part, and no pod needs it"


class Removals:
    def __init__(self, situation: Situation, verdicts: ScaleDown, memory: NodeMemory, needed: Collection[str]) -> None:
        """Make it once the cluster is as it really is again. `needed` has the nodes that pods await."""
        self._situation = situation
        self._settings = settings = situation.settings
        self._now = situation.now
        self._verdicts = verdicts
        self._memory = memory
        self._needed = needed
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
        group, member = self._situation.group_of[name], self._situation.members[name]
        wait = group.options.scale_down_unready_time if member.state == "unready" else None
        wait = group.options.scale_down_unneeded_time if wait is None else wait
        return self._memory.unneeded_since[name] + (0 if self._is_given_back(name) else wait)

    def steps(self, *, may_begin: bool, growing: Collection[NodeGroup]) -> list[RemovalStep]:
        emptied_at, self._memory.emptied_at = self._memory.emptied_at, {}
        steps, is_under_way = list[RemovalStep](), False
        for group in self._situation.groups:
            replicas, unwanted = self._without_nodes(group)
            begun = [each for each in group.staying if mark_of(each.instance) or tainted_at(each.node) is not None]
            is_under_way |= any(each.node and not is_lowered_for(group, each) for each in begun)
            own = [self._go_on(group, each, emptied_at.get(each.name, self._now), unwanted) for each in begun]
            own += self._give_up(group, replicas, unwanted)
            steps += self._in_order(group, own, is_growing=group in growing)
        # The pods of a drain that is under way may need the room that later passes see as free.
        begun_now = [] if is_under_way else self._begin(may_begin=may_begin)
        return [*steps, *begun_now, *self._strays()]

    def _is_given_back(self, name: str) -> bool:
        situation = self._situation
        group, member = situation.group_of[name], situation.members[name]
        return situation.is_half_bought(group, member) and not self._verdicts.moving[name]

    def _begin(self, *, may_begin: bool) -> list[RemovalStep]:
        """Any of the unneeded nodes may go together, since their pods and budgets were checked together."""
        situation, moving, steps, drains = self._situation, self._verdicts.moving, list[RemovalStep](), 0
        for name in sorted(self._verdicts.unneeded, key=lambda name: bool(moving[name])):
            group, member, is_given_back = situation.group_of[name], situation.members[name], self._is_given_back(name)
            is_due = (may_begin or is_given_back) and self.due_at(name) <= self._now
            if is_due and len(group.staying) <= group.size and not situation.why_busy(group):
                drains += bool(moving[name])
                if drains > self._settings.max_drain_parallelism:
                    break
                why = f"its {plural(len(moving[name]), 'pod')} can run elsewhere" if moving[name] else "it is empty"
                why = _GIVEN_BACK if is_given_back else why
                steps.append(RemovalStep("taint", group, member.instance, member.node, why))
        return steps[: self._settings.max_scale_down_parallelism]

    def _without_nodes(self, group: NodeGroup) -> tuple[int, dict[str, str]]:
        """How many replicas with no instance are unwanted; and by name, why each instance that never joined is.

        An instance that names a Node may have pods, even if we cannot see that Node.
        """
        situation = self._situation
        unjoined = [
            member
            for member in group.staying
            if not member.node
            and member.instance
            and not member.instance.node_name
            and situation.belongs_here(group, member.instance)
            and not situation.may_have_joined(member.instance)
        ]
        unwanted = {each.name: f"it did not come up: {each.lack}" for each in unjoined if each.state == "unready"}
        replicas = group.unfilled if group in situation.overdue else 0
        if situation.is_half_bought(group):
            coming = group.coming(unfilled=group not in situation.overdue)
            spare = sum(name not in self._needed and name not in situation.members for name in coming)
            unfilled = min(spare, group.unfilled - replicas)
            new = [each for each in unjoined if each.state == "starting" and situation.is_half_bought(group, each)]
            new.sort(key=lambda each: mark_of(each.instance) is None)
            unwanted |= {each.name: _GIVEN_BACK for each in new[: spare - unfilled]}
            replicas += unfilled
        return replicas if group.is_cloud and situation.belongs_here(group) else 0, unwanted

    def _give_up(self, group: NodeGroup, replicas: int, unwanted: dict[str, str]) -> Iterator[RemovalStep]:
        situation, settings = self._situation, self._settings
        failed_at = max(situation.record.failed_at, situation.record.refused_at.get(group.name, 0))
        is_rested = self._now >= failed_at + settings.scale_down_delay_after_failure
        if not (replicas or unwanted) or situation.no_shrinking or not is_rested or why_not_shrink(group):
            return
        if replicas := min(replicas, max(0, group.size - group.min_size)):
            failure = situation.overdue.get(group)
            why = failure.cause if failure else "their purchase has failed in part, and no pod needs them"
            yield RemovalStep("cancel", group, None, None, why, replicas=replicas)
        if settings.scale_down_enabled:
            members = [each for each in group.staying if each.name in unwanted and not mark_of(each.instance)]
            for member in members[: min(settings.max_scale_down_parallelism, max(0, group.size - group.min_size))]:
                action: Action = "lower" if group.is_cloud else "mark"
                yield RemovalStep(action, group, member.instance, None, unwanted[member.name])

    def _in_order(self, group: NodeGroup, steps: list[RemovalStep], *, is_growing: bool) -> list[RemovalStep]:
        """Hold back those that must not be taken together, or now. A group's size is changed in one way at a time."""
        actions, held = Counter(step.action for step in steps), dict[Action, str]()
        marked = sum(mark_of(step.instance) is not None for step in steps)
        if why := self._situation.why_busy(group) or ("its group is being grown" if is_growing else ""):
            held = {"mark": why, "lower": why, "cancel": why}
        elif actions["cancel"]:
            held["lower"] = "replicas with no instance are taken back first"
        elif marked:
            held["mark"] = "the Machines that are marked already go first"
            # Cluster API would choose among all that are marked.
            if actions["lower"] != marked:
                held["lower"] = "another marked Machine of its group is not ready to go"
        room, ordered = group.size - group.min_size, []
        for step in steps:
            why = held.get(step.action, "")
            if not why and step.action in ("mark", "lower") and (room := room - 1) < 0:
                why = f"its group's minimum size is {group.min_size}"
            ordered.append(step._replace(action="wait", reason=why) if why else step)
        if marked and room < 0:
            why = f"its group's minimum size is {group.min_size}"
            return [step._replace(action="release", reason=why) if mark_of(step.instance) else step for step in steps]
        return ordered

    def _go_on(self, group: NodeGroup, member: Member, emptied_at: float, unwanted: dict[str, str]) -> RemovalStep:
        def step(action: Action, reason: str, *, failed: bool = False) -> RemovalStep:
            return RemovalStep(action, group, member.instance, member.node, reason, failed=failed)

        situation, node, now = self._situation, member.node, self._now
        mark, since = mark_of(member.instance), tainted_at(node)
        if is_lowered_for(group, member):
            return step("wait", "Cluster API has yet to delete the Machine")
        if mark and mark.size != group.size:
            return step("release", "the size of its group has changed, and the Machine is still there", failed=True)
        began = mark.at if mark else since or 0
        if not began - self._most_seconds <= now <= began + self._most_seconds:
            return step("release", "the removal took too long", failed=True)
        if situation.no_shrinking:
            return step("wait", situation.no_shrinking)
        if node is None:
            why = why_not_shrink(group) or ("" if member.name in unwanted else "the Machine is wanted after all")
            return step("release", why) if why else step("lower", unwanted[member.name])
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
        return step("lower" if mark or group.is_cloud else "mark", "it is empty")

    def _strays(self) -> Iterator[RemovalStep]:
        """What was begun in a group that is no longer ours. It is left for a while, as it may be another's now."""
        situation = self._situation
        ours = {group.name for group in situation.groups}
        hosts = [(host, each.size) for each in situation.provided if each.name not in ours for host in each.hosts]
        seen = {host.name for host, _ in hosts} | situation.group_of.keys()
        # A Node that has outlasted its instance keeps the taint, which tells it from one that has failed.
        nodes = (member.node for name, member in situation.members.items() if name not in seen)
        hosts += [(Host(None, node), 0) for node in nodes if node and node.ready]
        for (instance, node, *_), size in hosts if situation.complete else ():
            began = mark.at if (mark := mark_of(instance)) else tainted_at(node)
            is_settled = instance and (instance.deleting or (mark and size < mark.size))
            if began is not None and not is_settled and self._now > began + self._most_seconds:
                yield RemovalStep("release", None, instance, node, "its group is no longer managed")
