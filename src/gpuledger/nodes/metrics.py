"""The autoscaler's own series. The gauges are read from the latest plan."""

from collections import Counter as Tally
from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpuledger.nodes.plan import NodePlan, Outcome
from gpuledger.policy.node_groups import State

_PREFIX = "gpuledger_scale_nodes"


class NodeMetrics(Collector):
    def __init__(self, registry: CollectorRegistry) -> None:
        self.plan: NodePlan | None = None
        self.added = Counter(f"{_PREFIX}_added_nodes", "Nodes that were asked for.", ["group"], registry=registry)
        self.removed = Counter(f"{_PREFIX}_removed_nodes", "Machines that were given up.", ["group"], registry=registry)
        self.evicted = Counter(f"{_PREFIX}_evicted_pods", "Pods that drains evicted.", registry=registry)
        self.failures = Counter(f"{_PREFIX}_failures", "Scale-ups and removals that failed.", ["of"], registry=registry)
        for kind in ("scale-up", "removal"):
            self.failures.labels(kind)
        registry.register(self)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        if (plan := self.plan) is None:
            return
        sizes = GaugeMetricFamily(f"{_PREFIX}_group_size", "A group's sizes, in nodes.", labels=["group", "size"])
        backing_off = GaugeMetricFamily(f"{_PREFIX}_group_backing_off", "1 after a failure.", labels=["group"])
        for group in plan.groups:
            for size in ("current", "target", "min", "max", "on_the_way"):
                sizes.add_metric([group.name, size], getattr(group, size))
            backing_off.add_metric([group.name], group.backing_off)
        yield from (sizes, backing_off)
        yield _counts("nodes", "Nodes by state.", "state", get_args(State), Tally(node.state for node in plan.nodes))
        outcomes = Tally[str](pod.outcome for pod in plan.pods)
        yield _counts("pending_pods", "Pending pods by what is done for them.", "outcome", get_args(Outcome), outcomes)
        yield GaugeMetricFamily(f"{_PREFIX}_unneeded_nodes", "Nodes that could go.", len(plan.unneeded))


def _counts(name: str, about: str, label: str, values: tuple[str, ...], counts: Tally[str]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"{_PREFIX}_{name}", about, labels=[label])
    for value in values:
        family.add_metric([value], counts[value])
    return family
