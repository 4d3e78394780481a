"""What the flags say. Times are in seconds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpuledger.errors import InputError
from gpuledger.policy.cluster_api import Discovery
from gpuledger.policy.node_groups import GroupRules
from gpuledger.policy.prices import Prices
from gpuledger.simulation.profiles import DEFAULT_PROFILES, SchedulerProfile

EXPANDERS = ("least-waste", "priority", "most-pods", "least-nodes", "price", "random")


class Range(NamedTuple):
    least: int
    most: int


@dataclass(frozen=True, kw_only=True)
class NodeSettings:
    rules: GroupRules = GroupRules()  # noqa: RUF009
    profiles: Sequence[SchedulerProfile] = DEFAULT_PROFILES
    expanders: tuple[str, ...] = ("least-waste",)
    prices: Prices = Prices()  # noqa: RUF009
    balance_similar_node_groups: bool = False
    balancing_label: tuple[str, ...] = ()
    balancing_ignore_label: tuple[str, ...] = ()
    max_allocatable_difference_ratio: float = 0.05
    enable_provisioning_requests: bool = False
    gpu_totals: tuple[tuple[str, Range], ...] = ()
    cores_total: Range | None = None
    memory_total: Range | None = None
    max_nodes_total: int = 0
    max_nodes_per_scaleup: int = 1000
    enforce_node_group_min_size: bool = False
    expendable_pods_priority_cutoff: int = -10
    new_pod_scale_up_delay: float = 0
    gpu_pod_batch_time: float = 30
    bind_wait_time: float = 30
    resize_wait_time: float = 300
    initial_node_group_backoff_duration: float = 300
    max_node_group_backoff_duration: float = 1800
    node_group_backoff_reset_timeout: float = 10800
    ok_total_unready_count: int = 3
    max_total_unready_percentage: float = 45
    scale_down_enabled: bool = True
    scale_down_unready_enabled: bool = True
    scale_down_delay_after_add: float = 600
    scale_down_delay_after_delete: float = 0
    scale_down_delay_after_failure: float = 180
    skip_nodes_with_system_pods: bool = True
    skip_nodes_with_local_storage: bool = True
    skip_nodes_with_custom_controller_pods: bool = True
    blocking_system_pod_distruption_timeout: float = 3600
    max_scale_down_parallelism: int = 1000
    max_drain_parallelism: int = 1
    node_delete_delay_after_taint: float = 5
    max_pod_eviction_time: float = 120
    max_graceful_termination_sec: int = 600
    node_deletion_delay_timeout: float = 120
    write_status_configmap: bool = True
    status_config_map_name: str = "cluster-autoscaler-status"

    def too_many_unready(self, unready: int, total: int) -> bool:
        return unready > self.ok_total_unready_count and 100 * unready > self.max_total_unready_percentage * total


def parse_range(flag: str, text: str) -> Range:
    match = re.fullmatch(r"(\d{1,12}):(\d{1,12})", text, re.A)
    if not match or int(match[1]) > int(match[2]):
        raise InputError(f"{flag}: {text!r} must be MIN:MAX, two whole numbers of which the first is not the larger")
    return Range(int(match[1]), int(match[2]))


def parse_gpu_total(text: str) -> tuple[str, Range]:
    kind, *bounds = text.rsplit(":", 2)
    if len(bounds) < 2 or not kind.strip():
        raise InputError(f"--gpu-total: {text!r} must be TYPE:MIN:MAX, such as nvidia:0:64")
    return kind.strip(), parse_range("--gpu-total", ":".join(bounds))


def parse_expanders(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(","))
    for name in names:
        if name not in EXPANDERS:
            raise InputError(f"--expander: {name!r} is not one of {', '.join(EXPANDERS)}")
    return names


def parse_discovery(text: str) -> Discovery:
    provider, _, filters = text.partition(":")
    items = [item.partition("=") for item in filters.split(",") if item]
    if provider != "clusterapi" or not all(key and value for key, _, value in items):
        example = "clusterapi:namespace=fleet,clusterName=prod"
        other = "; asg: needs --cloud-provider=aws" if provider == "asg" else ""
        raise InputError(f"--node-group-auto-discovery: {text!r} must be like {example}{other}")
    values = {key: value for key, _, value in items}
    return Discovery(values.pop("namespace", ""), values.pop("clusterName", ""), tuple(values.items()))
