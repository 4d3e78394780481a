"""The exporters' metrics and labels. Outside `catalog`, vendors are known only here."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from gpuledger.catalog.mig import find_profile
from gpuledger.catalog.vendor import pci_address
from gpuledger.cluster.devices import DeviceId
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod

UTILIZATION, MEMORY_USED, MEMORY_FREE, MEMORY_RESERVED, MEMORY_TOTAL, POWER, TEMPERATURE, HEALTH = range(8)
_MIB = 2**20
# A measure has several names. Where a page has more than one, the first listed wins.
_TABLE: dict[str, dict[int, dict[str, float]]] = {
    "nvidia": {
        UTILIZATION: {
            "DCGM_FI_DEV_GPU_UTIL_RATIO": 1,
            "DCGM_FI_DEV_GPU_UTIL": 0.01,
            "DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO": 1,
            "DCGM_FI_PROF_GR_ENGINE_ACTIVE": 1,
        },
        MEMORY_USED: {"DCGM_FI_DEV_FB_USED_BYTES": 1, "DCGM_FI_DEV_FB_USED": _MIB},
        MEMORY_FREE: {"DCGM_FI_DEV_FB_FREE_BYTES": 1, "DCGM_FI_DEV_FB_FREE": _MIB},
        MEMORY_RESERVED: {"DCGM_FI_DEV_FB_RESERVED_BYTES": 1, "DCGM_FI_DEV_FB_RESERVED": _MIB},
        MEMORY_TOTAL: {"DCGM_FI_DEV_FB_CAPACITY_BYTES": 1, "DCGM_FI_DEV_FB_TOTAL": _MIB},
        POWER: {"DCGM_FI_DEV_BOARD_POWER_WATTS": 1, "DCGM_FI_DEV_POWER_USAGE": 1},
        TEMPERATURE: {"DCGM_FI_DEV_GPU_TEMP_CELSIUS": 1, "DCGM_FI_DEV_GPU_TEMP": 1},
        HEALTH: dict.fromkeys(
            (
                *("DCGM_EXP_GPU_HEALTH_STATUS", "DCGM_FI_DEV_XID_ERROR", "DCGM_FI_DEV_XID_ERRORS"),
                *("DCGM_FI_DEV_ROW_REMAP_FAILED", "DCGM_FI_DEV_ROW_REMAP_FAILURE"),
            ),
            1,
        ),
    },
    "amd": {
        UTILIZATION: {"gpu_gfx_activity": 0.01, "gpu_gfx_busy_instantaneous": 0.01},
        # Documented as MB, and taken to mean MiB.
        MEMORY_USED: {"gpu_used_vram": _MIB},
        MEMORY_TOTAL: {"gpu_total_vram": _MIB},
        POWER: {"gpu_power_usage": 1, "gpu_package_power": 1, "gpu_average_package_power": 1},
        TEMPERATURE: {"gpu_junction_temperature": 1, "gpu_edge_temperature": 1},
        HEALTH: {"gpu_health": 1},
    },
    "intel": {
        UTILIZATION: {"xpum_engine_ratio": 1, "xpum_engine_group_ratio": 1, "hw_gpu_utilization_ratio": 1},
        MEMORY_USED: {"xpum_memory_used_bytes": 1, "hw_memory_usage_bytes": 1},
        MEMORY_TOTAL: {"hw_memory_size_bytes": 1},
        POWER: {"xpum_power_watts": 1, "hw_power_watts": 1},
        TEMPERATURE: {"xpum_temperature_celsius": 1, "hw_temperature_celsius": 1},
        HEALTH: {"hw_status": 1},
    },
}
# DCGM writes these, plus 0 to 3, where it has no value. The largest is past a float's precision.
_BLANKS = (2147483632, 140737488355328, 9223372036854775792)
# Codes that mean a failure of the whole card. Most others can be a program's own fault.
_FATAL_XIDS = (79, 95)
_NODE_LABELS = ("node", "kubernetes_node", "nodename", "exported_node", "Hostname", "hostname")
_POD_LABELS = (
    ("exported_namespace", "exported_pod"),
    ("pod_namespace", "pod_name"),
    ("kube_namespace", "kube_pod"),
    ("namespace", "pod"),
)
_EXPORTERS = (
    (re.compile(r"dcgm-exporter"), 9400),
    (re.compile(r"(amd|device).*metrics-exporter|^default-metrics-exporter"), 5000),
    (re.compile(r"xpumd"), 8080),
    (re.compile(r"xpu-?manager"), 29999),
)


class Metric(NamedTuple):
    name: str
    vendor: str
    measure: int
    scale: float
    rank: int


_METRICS = {
    name.lower(): Metric(name, vendor, measure, scale, rank)
    for vendor, measures in _TABLE.items()
    for measure, names in measures.items()
    for rank, (name, scale) in enumerate(names.items())
}


@lru_cache(maxsize=4096)
def metric_called(name: str) -> Metric | None:
    if found := _METRICS.get(name.lower()):
        return found
    # A colon marks a recording rule, which may be any function of the series.
    prefixed = (
        m for each, m in _METRICS.items() if m.vendor == "amd" and name.endswith(f"_{each}") and ":" not in name
    )
    return next(prefixed, None)


class Identity(NamedTuple):
    """What a series' labels say about which GPU it describes."""

    # Equal for all series of one card.
    card: tuple[str, ...]
    # Set for a MIG instance or a partition.
    part: str = ""
    profile: str = ""
    uuid: str = ""
    pci: str = ""
    device: DeviceId | None = None
    part_uuid: str = ""


def identify(vendor: str, labels: Mapping[str, str], node: str) -> Identity | None:
    """`node` is anything that tells the nodes apart."""

    def label(*names: str) -> str:
        return next((value for name in names if (value := labels.get(name, "")) not in ("", "<<<NULL>>>", "N/A")), "")

    if vendor == "nvidia":
        uuid, pci = label("UUID", "uuid"), pci_address(label("pci_bus_id"))
        named = DeviceId(label("dra_driver_name"), label("dra_pool_name"), label("dra_device_name"))
        card = (uuid,) if uuid else (node, pci or label("gpu"))
        part, profile = label("GPU_I_ID"), label("dra_mig_profile", "GPU_I_PROFILE")
        identity = Identity(card, part, profile, uuid, pci, named if all(named) else None, label("dra_mig_device_uuid"))
    elif vendor == "amd":
        is_split = label("gpu_compute_partition_type").lower() not in ("", "spx", "none", "na")
        # Partitions have a gpu_id each, and their card's serial number.
        card = (node, label("serial_number", "gpu_id") if is_split else label("gpu_id", "serial_number"))
        identity = Identity(card, (label("gpu_partition_id", "gpu_id") if is_split else ""))
    else:
        pci = pci_address(label("pci_bdf"))
        identity = Identity((node, pci), pci=pci)
    return identity if identity.card[-1] else None


def value_of(metric: Metric, labels: Mapping[str, str], value: float, identity: Identity) -> float | None:
    """In our units, or None where the series says nothing about this card or part. Health is 1 or 0."""
    if (
        not math.isfinite(value)
        or value < 0
        or any(0 <= value - blank <= 3 or value == float(blank) for blank in _BLANKS)
    ):
        return None
    name = metric.name
    # On a part these are absent, stuck at 0, or the whole card's.
    if identity.part and (name.startswith("DCGM_FI_DEV_GPU_UTIL") or name == "gpu_gfx_activity"):
        return None
    if name == "xpum_engine_group_ratio" and labels.get("type") != "compute":
        return None
    if metric.measure == HEALTH:
        return _health(name, labels, value)
    if metric.measure == UTILIZATION:
        # Profiling ratios can pass 1 a little. Far past it, the unit is not what the name says.
        return min(1.0, value * metric.scale) if value * metric.scale < 2 else None
    return value * metric.scale


def _health(name: str, labels: Mapping[str, str], value: float) -> float:
    if name == "gpu_health":
        return float(value > 0)
    if name == "hw_status":
        return float(not value or labels.get("hw_state") in ("ok", "unknown"))
    return float(value not in _FATAL_XIDS if "XID" in name else value < 20 if "STATUS" in name else not value)


def facet(labels: Mapping[str, str]) -> tuple[str, str]:
    """The tile and the engine, where a card's figure comes as several series."""
    tile = labels.get("sub_dev") or labels.get("com_intel_subdevice_id") or labels.get("xcc_index") or ""
    return tile, labels.get("hw_gpu_task", "")


def is_per_pod(labels: Mapping[str, str]) -> bool:
    return bool(labels.get("vgpu") and labels.get("pod_uid"))


def pod_named(labels: Mapping[str, str]) -> Ref | None:
    """It may still be the exporter's own pod, so the join checks that it holds a GPU."""
    return next((Ref(labels[n], labels[p]) for n, p in _POD_LABELS if labels.get(n) and labels.get(p)), None)


def nodes_named(labels: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(labels[name] for name in _NODE_LABELS if labels.get(name))


def weight_of(identity: Identity) -> int:
    """The size of a part among its card's parts."""
    profile = find_profile(identity.profile)
    return profile.compute_slices if profile else 1


def exporter_port(pod: Pod) -> int | None:
    """The port of a pod that is one of the exporters, going by its DaemonSet's name."""
    owner = pod.metadata.owner
    if owner is None or owner.kind != "DaemonSet" or pod.status.phase != "Running":
        return None
    return next((port for name, port in _EXPORTERS if name.search(owner.name)), None)
