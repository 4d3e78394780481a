"""One pass, with no I/O and no clock: from the books, the settings and what was remembered, to a plan."""

from msgspec.structs import replace

from gpuledger.cluster.machines import PRIORITIES_CONFIG_MAP, STATUS_CONFIG_MAP
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.times import timestamp
from gpuledger.ledger.books import Books
from gpuledger.ledger.wording import listing, plural
from gpuledger.nodes.expanders import Expanders
from gpuledger.nodes.limits import Limits
from gpuledger.nodes.memory import RECORD_KEY, NodeMemory, Record
from gpuledger.nodes.plan import GroupRow, NodeDecision, NodePlan, NodeStateRow, PodRow, RemovalRow, RemovalStep
from gpuledger.nodes.provisioning import Provisioning
from gpuledger.nodes.removal import Removals
from gpuledger.nodes.scale_down import ScaleDown
from gpuledger.nodes.scale_up import ScaleUp
from gpuledger.nodes.settings import NodeSettings
from gpuledger.nodes.situation import OutsideSources, Situation, is_leaving, tainted_at
from gpuledger.nodes.waiting import waiting_pods
from gpuledger.policy.node_groups import NodeGroup, config_map_named
from gpuledger.policy.node_templates import DRAIN_TAINT


def decide_from_files(books: Books, settings: NodeSettings, now: float, cloud: Snapshot | None = None) -> NodeDecision:
    status, record, warnings = config_map_named(books.snapshot, STATUS_CONFIG_MAP), Record(), []
    try:
        if status and RECORD_KEY in status.data:
            record = replace(Record.decode(status.data[RECORD_KEY]), backoffs={})
    except ValueError as error:
        warnings.append(f"{STATUS_CONFIG_MAP} cannot be read: {error}")
    priorities = config_map_named(books.snapshot, PRIORITIES_CONFIG_MAP)
    sources = OutsideSources(cloud=cloud, priorities=priorities, backs_off=False)
    decision = decide(books, sources, settings, NodeMemory(record), now)
    decision.plan.warnings.extend(warnings)
    return decision


def decide(
    books: Books, sources: OutsideSources, settings: NodeSettings, memory: NodeMemory, now: float
) -> NodeDecision:
    """The snapshot is left as it was, and so is `memory`."""
    memory = replace(memory, record=memory.record.copy(), simulated_at=dict(memory.simulated_at))
    snapshot = books.snapshot
    situation = Situation(books, sources, settings, memory.record, now)
    limits, expanders = Limits(situation), Expanders(situation, sources.priorities)
    provisioning = Provisioning(situation)
    warnings = [*limits.warnings, *expanders.warnings]
    with situation.simulation.trial():
        utilizations = situation.utilizations()
        down = ScaleDown(situation, limits, utilizations)
        leaving = _open_nodes(situation, down)
        up = ScaleUp(situation, limits, expanders, leaving)
        up.run(waiting_pods(situation, provisioning.booked), provisioning)
        # No pod is evicted for a node that is not there yet, or that is itself being drained.
        closed = {
            name for name, m in situation.members.items() if m.state == "starting" or tainted_at(m.node) is not None
        }
        down.simulate({*leaving, *up.coming, *closed}, up.expected, memory)

    removals = Removals(situation, down, memory, up.expected)
    pause = removals.pause(is_buying=bool(up.purchases))
    steps = removals.steps(may_begin=not pause, growing={each.group for each in up.purchases})
    # A point in time and not a countdown, so that advice is not printed anew in every pass.
    reasons = down.reasons | {
        name: f"unneeded; it may go from {timestamp(removals.due_at(name))}" for name in down.unneeded
    }
    nodes = [
        NodeStateRow(
            name,
            member.state,
            utilizations[name],
            group.name if (group := situation.group_of.get(name)) else None,
            "; ".join(dict.fromkeys(filter(None, (member.lack, reasons[name])))),
        )
        for name, member in sorted(situation.members.items())
    ]
    if not situation.groups:
        kinds = "MachineDeployment, MachineSet or MachinePool with a maximum size"
        warnings.append(f"no {'node group' if sources.cloud else kinds} was found")
    # The others are those of ProvisioningRequests.
    notes = {ref: note for ref, note in up.notes.items() if ref in snapshot.pods}
    plan = NodePlan(
        complete=situation.complete,
        warnings=situation.warnings + warnings,
        groups=[_group_row(situation, up, group) for group in situation.groups],
        unneeded=sorted(down.unneeded),
        nodes=nodes,
        pods=[PodRow(str(ref), *note) for ref, note in sorted(notes.items())],
        provisioning_requests=provisioning.rows(),
        removals=list(map(_removal_row, steps)),
        scale_down_paused=pause or None,
    )
    return NodeDecision(
        *(plan, memory, situation.groups, [each.object for each in situation.provided], up.purchases, steps),
        unhelped=[(snapshot.pods[ref], why) for ref, (outcome, why) in notes.items() if outcome == "unhelped"],
        conditions=provisioning.changes(),
        members=situation.members,
        unhealthy=situation.unhealthy,
    )


def _open_nodes(situation: Situation, down: ScaleDown) -> set[str]:
    """Returns those that are leaving. One that is being drained loses its taint: to keep it is better than to buy."""
    simulation = situation.simulation
    simulation.prefer({name: at for at, name in enumerate(sorted(situation.members, key=down.preference))})
    for name, member in situation.members.items():
        if (node := member.node) and name in situation.group_of and tainted_at(node) is not None:
            taints = tuple(taint for taint in node.spec.taints if taint.key != DRAIN_TAINT)
            simulation.update_node(replace(node, spec=replace(node.spec, taints=taints)))
    return {name for name, member in situation.members.items() if is_leaving(member)}


def _group_row(situation: Situation, up: ScaleUp, group: NodeGroup) -> GroupRow:
    purchase = next((each for each in up.purchases if each.group is group), None)
    coming, template = situation.on_the_way(group), group.template
    unready = [member for member in group.staying if member.state == "unready"]
    parts = (
        purchase and purchase.reason,
        group in up.obstacles.bounds and f"held by {up.obstacles.bounds[group]}",
        coming and f"{plural(coming, 'node')} on the way",
        situation.why_not_grow(group),
        unready and not situation.is_backing_off(group) and f"unready: {listing((m.name for m in unready), most=2)}",
    )
    return GroupRow(
        group.name,
        group.size,
        group.size + (purchase.nodes if purchase else 0),
        "; ".join(str(part) for part in parts if part) or "no Pending pod needs it",
        group.object.kind,
        group.min_size,
        group.max_size,
        coming,
        template.source if template else None,
        template.gpus if template else None,
        situation.is_backing_off(group),
    )


def _removal_row(step: RemovalStep) -> RemovalRow:
    node, machine = step.node.metadata.name if step.node else None, step.instance.full_name if step.instance else None
    return RemovalRow(node, machine, step.action, step.reason, step.group.name if step.group else None)
