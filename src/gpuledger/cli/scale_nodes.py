"""`gpuledger scale-nodes`."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import click

from gpuledger.api import connect
from gpuledger.cli.control import Control, control_options
from gpuledger.cli.flags import profile_options
from gpuledger.cli.options import Options, field_names, shared_options
from gpuledger.cli.scale_nodes_flags import node_options, provider_of, settings_of
from gpuledger.cli.table import Column, render
from gpuledger.cli.terminal import paint, paragraph
from gpuledger.errors import InputError
from gpuledger.ledger.wording import listing, number, plural

if TYPE_CHECKING:
    from gpuledger.nodes.controller import NodeAutoscaler
    from gpuledger.nodes.plan import NodeDecision, NodePlan
    from gpuledger.nodes.provider import Provider
    from gpuledger.runtime.control import Loop

_MOST_NODES = 30
_HEADINGS = {
    "buy": "Nodes would be bought for",
    "coming": "Nodes are on their way for",
    "fits": "There is room now for",
    "waits": "Nothing is bought yet for",
    "unhelped": "No group can help",
}


@click.command("scale-nodes", short_help="Grow and shrink node groups.")
@node_options
@profile_options
@shared_options
@control_options(lease="gpuledger-scale-nodes", port=9479, interval="10s", interval_flag="--scan-interval")
def command(options: Options, control: Control, namespace: str, **flags: Any) -> None:
    """Buy nodes for Pending pods, and remove those whose pods fit elsewhere, for GPUs of any vendor.

    With -f or --once it shows one plan. On a live cluster it advises, and only --apply writes.
    """
    from gpuledger.nodes.plan import GroupRow

    choice = provider_of(flags)
    settings = settings_of(flags, choice)
    rules = settings.rules

    def show(decision: "NodeDecision") -> None:
        plan = decision.plan
        options.show(plan, table=lambda: _table(plan, options.wide), csv=lambda d: (field_names(GroupRow), d["groups"]))

    if control.reads_files(options):
        from gpuledger.nodes.decide import decide_from_files

        if choice.cloud_config and not choice.is_cloud:
            raise InputError("--cloud-config names a live cluster; with -f, give its objects in one more file")
        books = options.books()
        cloud = choice.cloud(rules.options).read(books.snapshot.nodes).cloud if choice.is_cloud else None
        show(decide_from_files(books, settings, options.clock(), cloud))
        return

    from gpuledger.nodes.controller import NodeAutoscaler, cluster_api, kinds_to_follow

    is_separate = choice.cloud_config is not None and not choice.is_cloud
    management = connect(choice.cloud_config, None, options.request_timeout) if is_separate else None
    namespaces = {name.partition("/")[0] for name in rules.names} or {each.namespace for each in rules.discovery}

    def provider_for(loop: "Loop") -> "Provider":
        if not choice.is_cloud:
            return cluster_api(loop, management, namespaces.pop() if len(namespaces) == 1 else "")
        cloud = choice.cloud(rules.options, loop.permit)
        cloud.max_age_seconds = control.interval / 2
        return cloud

    def make(loop: "Loop") -> "NodeAutoscaler":
        own_namespace = control.lease_namespace
        return NodeAutoscaler(loop, provider_for(loop), settings, own_namespace=own_namespace, namespace=namespace)

    control.run(options, kinds_to_follow(settings, with_cluster_api=not (is_separate or choice.is_cloud)), make, show)


def _table(plan: "NodePlan", wide: bool) -> str:
    groups = plan.groups
    columns = [
        Column("GROUP", [each.name for each in groups]),
        Column("GPUS/NODE", [number(each.gpus_per_node) if each.gpus_per_node else "" for each in groups], True, True),
        Column("CURRENT", [str(each.current) for each in groups], numeric=True),
        Column("TARGET", [str(each.target) for each in groups], numeric=True),
        Column("BOUNDS", [f"{each.min}-{each.max}" for each in groups], optional=True),
        *([Column("TEMPLATE", [each.template or "" for each in groups])] if wide else []),
        Column("WHY", [each.reason for each in groups]),
    ]
    blocks = [render(columns, fit=not wide) if groups else "There are no node groups.", *_nodes(plan, wide)]
    pods: dict[tuple[str, str], list[str]] = defaultdict(list)
    for pod in plan.pods:
        pods[pod.outcome, pod.reason].append(pod.pod)
    for (outcome, reason), names in sorted(pods.items(), key=lambda item: list(_HEADINGS).index(item[0][0])):
        head = f"{_HEADINGS[outcome]} {listing(names, most=len(names) if wide else 3)}"
        text = reason if reason.endswith(".") else f"{reason}."
        blocks.append(f"{paint(paragraph(head), bold=True)}\n{paragraph(text, '  ')}")
    for request in plan.provisioning_requests:
        head = f"ProvisioningRequest {request.request}: {request.condition}={request.status}, {request.reason}"
        blocks.append(f"{paint(paragraph(head), bold=True)}\n{paragraph(request.message, '  ')}")
    removals: dict[tuple[str, str], list[str]] = defaultdict(list)
    for each in plan.removals:
        removals[each.step, each.reason].append(each.node or each.machine or f"replicas of {each.group}")
    for (step, reason), names in removals.items():
        blocks.append(
            paragraph(f"Next step in removing {listing(names, most=len(names) if wide else 3)}: {step} ({reason}).")
        )
    if plan.scale_down_paused and plan.unneeded:
        blocks.append(paragraph(f"No drain begins now: {plan.scale_down_paused}."))
    return "\n\n".join(blocks)


def _nodes(plan: "NodePlan", wide: bool) -> list[str]:
    unneeded = set(plan.unneeded)
    nodes = [node for node in plan.nodes if wide or node.group]
    left_out = 0 if wide else max(0, len(nodes) - _MOST_NODES)
    if left_out:
        nodes.sort(key=lambda node: (node.name not in unneeded and node.state == "ready", node.utilization or 0))
        del nodes[_MOST_NODES:]
    columns = [
        Column("NODE", [each.name for each in nodes]),
        Column("GROUP", [each.group or "" for each in nodes], optional=True),
        Column("STATE", [each.state for each in nodes]),
        Column("USE", ["" if n.utilization is None else f"{float(n.utilization):.0%}" for n in nodes], numeric=True),
        Column("WHY", [each.reason for each in nodes]),
    ]
    more = f"\n`-o wide` shows {plural(left_out, 'more node')}." if left_out else ""
    return [render(columns, fit=not wide) + more] if nodes else []
