"""`gpuledger scale-nodes`. Flags that Cluster Autoscaler has keep its names and defaults."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from gpuledger.api import connect
from gpuledger.cli.control import Control, control_options
from gpuledger.cli.options import FILE, Command, Options, field_names, shared_options
from gpuledger.cli.table import Column, render
from gpuledger.cli.terminal import paint, paragraph
from gpuledger.errors import InputError
from gpuledger.ledger.wording import listing, number, plural

if TYPE_CHECKING:
    from gpuledger.nodes.controller import NodeAutoscaler
    from gpuledger.nodes.plan import Decision, Plan
    from gpuledger.nodes.settings import Settings
    from gpuledger.runtime.control import Loop

_MOST_NODES = 30
_HEADINGS = {
    "buy": "Nodes would be bought for",
    "coming": "Nodes are on their way for",
    "fits": "There is room now for",
    "waits": "Nothing is bought yet for",
    "unhelped": "No group can help",
}


def _seconds(_: click.Context, __: click.Parameter, text: str) -> float:
    from gpuledger.policy.node_groups import parse_duration

    try:
        return parse_duration(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


def _flag(name: str, default: object, about: str, **options: Any) -> Callable[[Command], Command]:
    return click.option(f"--{name}", default=default, show_default=default not in (None, ()), help=about, **options)


def _time(name: str, default: str, about: str) -> Callable[[Command], Command]:
    return _flag(name, default, about, metavar="TIME", callback=_seconds)


def _count(name: str, default: int, about: str, least: int = 0) -> Callable[[Command], Command]:
    return _flag(name, default, about, metavar="N", type=click.IntRange(least))


def _many(name: str, metavar: str, about: str) -> Callable[[Command], Command]:
    return _flag(name, (), f"{about} Repeatable.", metavar=metavar, multiple=True)


def _switch(name: str, default: bool, about: str) -> Callable[[Command], Command]:
    """As in Go, it is given alone or as `--name=false`."""
    return _flag(name, default, about, metavar="[=BOOL]", type=bool, is_flag=False, flag_value="true")


_FRACTION: dict[str, Any] = {"type": click.FloatRange(0, 1), "metavar": "0..1"}
_FLAGS = (
    click.option("--cloud-provider", type=click.Choice(["clusterapi"]), hidden=True, expose_value=False),
    _flag("cloud-config", None, "The kubeconfig of a separate management cluster.", type=FILE),
    _many("node-group", "NAMESPACE/NAME", "Use only this group."),
    _many("node-group-auto-discovery", "clusterapi:KEY=VALUE,...", "Use groups by namespace, clusterName or labels."),
    _flag("namespace", "kube-system", "Where Cluster Autoscaler's status and priority ConfigMaps are.", metavar="NAME"),
    _flag("scheduler-name", ("gpuledger",), "Whose pods are subject to queues.", metavar="NAME", multiple=True),
    _flag("expander", "least-waste", "A chain of least-waste, priority, most-pods and least-nodes.", metavar="NAMES"),
    _many("gpu-total", "TYPE:MIN:MAX", "Bound the cards of an accelerator label's value, a model, a vendor or *."),
    _flag("cores-total", None, "Bound the cluster's cores.", metavar="MIN:MAX"),
    _flag("memory-total", None, "Bound its memory, in GiB.", metavar="MIN:MAX"),
    _count("max-nodes-total", 0, "The most nodes in the cluster; 0 for no limit."),
    _count("max-nodes-per-scaleup", 1000, "The most nodes that one pass buys.", least=1),
    _switch("enforce-node-group-min-size", False, "Grow a group that is below its minimum."),
    _flag("expendable-pods-priority-cutoff", -10, "Buy nothing for pods below this priority.", metavar="N"),
    _time("new-pod-scale-up-delay", "0s", "Buy nothing for younger pods."),
    _time("gpu-pod-batch-time", "30s", "Gather Pending GPU pods for this long before buying."),
    _time("bind-wait-time", "30s", "How long pods get to be bound to the nodes bought for them."),
    _time("max-node-provision-time", "15m", "How long a Machine may take to join."),
    _time("max-node-startup-time", "15m", "How long a node may then take to be Ready and show its GPUs."),
    _many("startup-taint", "KEY", "A node with this taint is still starting."),
    _many("startup-taint-prefix", "PREFIX", "Likewise, by the start of the key."),
    _many("status-taint", "KEY", "A taint that new nodes will not have."),
    _time("initial-node-group-backoff-duration", "5m", "How long a group is passed over after a failure."),
    _time("max-node-group-backoff-duration", "30m", "The longest that this doubles to."),
    _time("node-group-backoff-reset-timeout", "3h", "When a failure is forgotten."),
    _count("ok-total-unready-count", 3, "Unready nodes that never halt scaling."),
    _flag("max-total-unready-percentage", 45.0, "Beyond those, halt above this.", type=click.FloatRange(0, 100)),
    _switch("scale-down-enabled", True, "Remove nodes."),
    _flag("scale-down-gpu-utilization-threshold", 0.5, "A GPU node at or below it may go.", **_FRACTION),
    _flag("scale-down-utilization-threshold", 0.5, "Likewise for other nodes, by CPU and memory.", **_FRACTION),
    _switch("ignore-daemonsets-utilization", False, "Leave DaemonSet and static pods out of the latter."),
    _time("scale-down-unneeded-time", "10m", "How long a node is unneeded before it goes."),
    _time("scale-down-unready-time", "20m", "Likewise for an unready one."),
    _time("scale-down-delay-after-add", "10m", "Begin no drain for this long after a scale-up."),
    _time("scale-down-delay-after-delete", "0s", "Likewise after a removal."),
    _time("scale-down-delay-after-failure", "3m", "Likewise after a removal that failed."),
    _switch("skip-nodes-with-system-pods", True, "A new kube-system pod with no budget keeps its node."),
    _time("blocking-system-pod-distruption-timeout", "1h", "For how long it is new."),
    _switch("skip-nodes-with-local-storage", True, "A hostPath or emptyDir on disk keeps its node."),
    _switch("skip-nodes-with-custom-controller-pods", True, "The pod of an unknown controller keeps its node."),
    _time("node-delete-delay-after-taint", "5s", "The pause between the taint and the evictions."),
    _time("max-pod-eviction-time", "2m", "For how long refused evictions are tried again."),
    _count("max-graceful-termination-sec", 600, "The longest grace period that an evicted pod gets.", least=1),
    _time("node-deletion-delay-timeout", "2m", "How long a delay-deletion annotation holds a drained node."),
)


def _flags(command: Command) -> Command:
    return functools.reduce(lambda wrapped, option: option(wrapped), reversed(_FLAGS), command)


@click.command("scale-nodes", short_help="Grow and shrink Cluster API node groups.")
@_flags
@shared_options
@control_options(lease="gpuledger-scale-nodes", port=9479, interval="10s", interval_flag="--scan-interval")
def command(options: Options, control: Control, cloud_config: str | None, namespace: str, **flags: Any) -> None:
    """Buy nodes for Pending pods, and remove those whose pods fit elsewhere, for GPUs of any vendor.

    With -f or --once it shows one plan. On a live cluster it advises, and only --apply writes.
    """
    from gpuledger.nodes.plan import GroupRow

    settings = _settings(flags)

    def show(decision: "Decision") -> None:
        plan = decision.plan
        options.show(plan, table=lambda: _table(plan, options.wide), csv=lambda d: (field_names(GroupRow), d["groups"]))

    if control.reads_files(options):
        from gpuledger.nodes.decide import decide_from_files

        if cloud_config:
            raise InputError("--cloud-config names a live cluster; with -f, give its objects in one more file")
        show(decide_from_files(options.books(), settings, options.clock()))
        return

    from gpuledger.nodes.controller import NodeAutoscaler, cluster_api, kinds_to_follow

    management = connect(cloud_config, None, options.request_timeout) if cloud_config else None
    rules = settings.rules
    namespaces = {name.partition("/")[0] for name in rules.names} or {each.namespace for each in rules.discovery}

    def make(loop: "Loop") -> "NodeAutoscaler":
        provider = cluster_api(loop, management, namespaces.pop() if len(namespaces) == 1 else "")
        return NodeAutoscaler(loop, provider, settings, own_namespace=control.lease_namespace, namespace=namespace)

    control.run(options, kinds_to_follow(has_management_cluster=management is not None), make, show)


def _settings(flags: dict[str, Any]) -> "Settings":
    from gpuledger.nodes.settings import Settings, parse_discovery, parse_expanders, parse_gpu_total, parse_range
    from gpuledger.policy.node_groups import GroupOptions, GroupRules
    from gpuledger.policy.node_templates import TaintRules

    for name in flags["node_group"]:
        if name.count("/") != 1:
            raise InputError(f"--node-group: {name!r} must be NAMESPACE/NAME")
    if "" in flags["startup_taint_prefix"]:
        raise InputError("--startup-taint-prefix must not be empty")
    rules = GroupRules(
        GroupOptions(*(flags.pop(name) for name in GroupOptions._fields)),
        TaintRules(*(flags.pop(name) for name in ("startup_taint", "startup_taint_prefix", "status_taint"))),
        tuple(map(parse_discovery, flags.pop("node_group_auto_discovery"))),
        flags.pop("node_group"),
    )
    for name in ("cores_total", "memory_total"):
        flags[name] = parse_range(f"--{name.replace('_', '-')}", flags[name]) if flags[name] else None
    return Settings(
        rules=rules,
        scheduler_names=flags.pop("scheduler_name"),
        expanders=parse_expanders(flags.pop("expander")),
        gpu_totals=tuple(map(parse_gpu_total, flags.pop("gpu_total"))),
        **flags,
    )


def _table(plan: "Plan", wide: bool) -> str:
    groups = plan.groups
    columns = [
        Column("GROUP", [each.name for each in groups]),
        Column("GPUS/NODE", [number(each.gpus_per_node) if each.gpus_per_node else "" for each in groups], True, True),
        Column("CURRENT", [str(each.current) for each in groups], numeric=True),
        Column("TARGET", [str(each.target) for each in groups], numeric=True),
        Column("BOUNDS", [f"{each.min}-{each.max}" for each in groups], optional=True),
        *[Column("TEMPLATE", [each.template or "" for each in groups])] * wide,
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
    for each in plan.removals:
        blocks.append(paragraph(f"Next step in removing {each.node or each.machine}: {each.step} ({each.reason})."))
    if plan.scale_down_paused and plan.unneeded:
        blocks.append(paragraph(f"No drain begins now: {plan.scale_down_paused}."))
    return "\n\n".join(blocks)


def _nodes(plan: "Plan", wide: bool) -> list[str]:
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
