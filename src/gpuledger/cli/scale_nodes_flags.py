"""The flags of `gpuledger scale-nodes`. Those that Cluster Autoscaler has keep its names and defaults."""

from typing import TYPE_CHECKING, Any

import click

from gpuledger.cli.flags import FILE, Flag, prices_option, switch, time_flag, together
from gpuledger.cli.scale_nodes_foreign_flags import foreign_options
from gpuledger.errors import InputError

if TYPE_CHECKING:
    from gpuledger.nodes.providers.choice import ProviderChoice
    from gpuledger.nodes.settings import NodeSettings


def _flag(name: str, default: object, about: str, **options: Any) -> Flag:
    return click.option(f"--{name}", default=default, show_default=default not in (None, ()), help=about, **options)


def _time(name: str, default: str, about: str) -> Flag:
    return time_flag(f"--{name}", default=default, help=about, zero=True)


def _count(name: str, default: int, about: str, least: int = 0) -> Flag:
    return _flag(name, default, about, metavar="N", type=click.IntRange(least))


def _many(name: str, metavar: str, about: str) -> Flag:
    return _flag(name, (), f"{about} Repeatable.", metavar=metavar, multiple=True)


def _switch(name: str, default: bool, about: str) -> Flag:
    return switch(f"--{name}", default=default, show_default=True, help=about)


_FRACTION: dict[str, Any] = {"type": click.FloatRange(0, 1), "metavar": "0..1"}
provider_options = together(
    _flag(
        "cloud-provider", "clusterapi", "Whose node groups.", type=click.Choice(["clusterapi", "aws", "externalgrpc"])
    ),
    _flag(
        "cloud-config",
        None,
        "A management cluster's kubeconfig, or Cluster Autoscaler's file for the cloud.",
        type=FILE,
    ),
    _many("node-group-auto-discovery", "FILTER", "Use groups by clusterapi:KEY=VALUE,... or asg:tag=KEY[=VALUE],..."),
    _many("nodes", "MIN:MAX:NAME", "Use this Auto Scaling group, within these bounds."),
)
node_options = together(
    provider_options,
    _many("node-group", "NAME", "Use only this group, which in Cluster API is NAMESPACE/NAME."),
    _flag("namespace", "kube-system", "Where Cluster Autoscaler's status and priority ConfigMaps are.", metavar="NAME"),
    _switch("write-status-configmap", True, "Write a status as Cluster Autoscaler does."),
    _flag("status-config-map-name", "cluster-autoscaler-status", "The name of that ConfigMap.", metavar="NAME"),
    _switch("enable-provisioning-requests", False, "Answer ProvisioningRequests, and buy nodes for them."),
    _flag(
        "expander",
        "least-waste",
        "A chain of least-waste, priority, price, most-pods, least-nodes and random.",
        metavar="NAMES",
    ),
    prices_option,
    _switch("balance-similar-node-groups", False, "Spread a purchase over groups that differ only in zone."),
    _many("balancing-ignore-label", "KEY", "Similar groups may differ in this label too."),
    _many("balancing-label", "KEY", "Groups are similar if they agree in just these labels."),
    _flag("max-allocatable-difference-ratio", 0.05, "How far their CPU and memory may differ.", **_FRACTION),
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
    _time("resize-wait-time", "5m", "How long a cloud may take to show a resize, before it may be sent again."),
    _time("max-node-provision-time", "15m", "How long a machine may take to join."),
    _time("max-node-startup-time", "15m", "How long a node may then take to be Ready and show its GPUs."),
    _many("startup-taint", "KEY", "A node with this taint is still starting."),
    click.option("--ignore-taint", multiple=True, hidden=True),
    _many("startup-taint-prefix", "PREFIX", "Likewise, by the start of the key."),
    _many("status-taint", "KEY", "A taint that new nodes will not have."),
    _time("initial-node-group-backoff-duration", "5m", "How long a group is passed over after a failure."),
    _time("max-node-group-backoff-duration", "30m", "The longest that this doubles to."),
    _time("node-group-backoff-reset-timeout", "3h", "When a failure is forgotten."),
    _count("ok-total-unready-count", 3, "Unready nodes that never halt scaling."),
    _flag("max-total-unready-percentage", 45.0, "Beyond those, halt above this.", type=click.FloatRange(0, 100)),
    _switch("scale-down-enabled", True, "Remove nodes."),
    _switch("scale-down-unready-enabled", True, "Remove unready nodes too."),
    _count("max-scale-down-parallelism", 1000, "The most nodes that are removed at once.", least=1),
    _count("max-drain-parallelism", 1, "The most of them that may have pods to evict.", least=1),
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
    foreign_options,
)


def provider_of(flags: dict[str, Any]) -> "ProviderChoice":
    """It takes its flags out."""
    from gpuledger.nodes.providers.choice import ProviderChoice

    names = ("cloud_provider", "cloud_config", "node_group_auto_discovery", "nodes")
    (choice := ProviderChoice(*(flags.pop(name) for name in names))).check()
    return choice


def settings_of(flags: dict[str, Any], provider: "ProviderChoice") -> "NodeSettings":
    from gpuledger.nodes.settings import NodeSettings, parse_discovery, parse_expanders, parse_gpu_total, parse_range
    from gpuledger.policy.node_groups import GroupOptions, GroupRules
    from gpuledger.policy.node_templates import TaintRules

    for name in flags["node_group"]:
        if name.count("/") != 1 and not provider.is_cloud:
            raise InputError(f"--node-group: {name!r} must be NAMESPACE/NAME")
    if "" in flags["startup_taint_prefix"]:
        raise InputError("--startup-taint-prefix must not be empty")
    if flags["balancing_label"] and flags["balancing_ignore_label"]:
        raise InputError("--balancing-label names all the labels that count, so --balancing-ignore-label has no use")
    flags["startup_taint"] += flags.pop("ignore_taint")
    rules = GroupRules(
        GroupOptions(*(flags.pop(name) for name in GroupOptions._fields)),
        TaintRules(*(flags.pop(name) for name in ("startup_taint", "startup_taint_prefix", "status_taint"))),
        () if provider.is_cloud else tuple(map(parse_discovery, provider.discovery)),
        flags.pop("node_group"),
    )
    for name in ("cores_total", "memory_total"):
        flags[name] = parse_range(f"--{name.replace('_', '-')}", flags[name]) if flags[name] else None
    expanders = parse_expanders(flags.pop("expander"))
    if "price" in expanders and not (flags["prices"].gpus or flags["prices"].nodes):
        raise InputError("--expander: price needs a file of prices; name it with --prices")
    return NodeSettings(
        rules=rules,
        expanders=expanders,
        gpu_totals=tuple(map(parse_gpu_total, flags.pop("gpu_total"))),
        **flags,
    )
