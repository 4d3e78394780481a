"""Counts every GPU of a Kubernetes cluster exactly once. Only the names below are public."""

from gpuledger.api import Ledger, load, load_live
from gpuledger.errors import ClusterError, GpuledgerError, InputError
from gpuledger.ledger.findings import Finding
from gpuledger.placement.reasons import Reason
from gpuledger.views.check import Check
from gpuledger.views.fit import Fit
from gpuledger.views.report import DeviceRow, HolderRow, ModelRow, NodeRow, Report, Totals
from gpuledger.views.size import Size
from gpuledger.views.who import Who
from gpuledger.views.why import Pending, Why

__all__ = [
    "Check",
    "ClusterError",
    "DeviceRow",
    "Finding",
    "Fit",
    "GpuledgerError",
    "HolderRow",
    "InputError",
    "Ledger",
    "ModelRow",
    "NodeRow",
    "Pending",
    "Reason",
    "Report",
    "Size",
    "Totals",
    "Who",
    "Why",
    "load",
    "load_live",
]
