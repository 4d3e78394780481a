"""Counts every GPU of a Kubernetes cluster exactly once. Only the names below are public."""

from gpuledger.api import Ledger, load, load_live
from gpuledger.errors import ClusterError, GpuledgerError, InputError
from gpuledger.ledger.findings import Finding
from gpuledger.placement.reasons import Reason
from gpuledger.views.check import Check
from gpuledger.views.defrag import Defrag
from gpuledger.views.diff import Diff
from gpuledger.views.fit import Fit
from gpuledger.views.report import DeviceRow, HolderRow, ModelRow, NodeRow, QueueRow, Report, Totals
from gpuledger.views.size import Size
from gpuledger.views.what_if import WhatIf
from gpuledger.views.who import Who
from gpuledger.views.why import Pending, Why

__all__ = [
    "Check",
    "ClusterError",
    "Defrag",
    "DeviceRow",
    "Diff",
    "Finding",
    "Fit",
    "GpuledgerError",
    "HolderRow",
    "InputError",
    "Ledger",
    "ModelRow",
    "NodeRow",
    "Pending",
    "QueueRow",
    "Reason",
    "Report",
    "Size",
    "Totals",
    "WhatIf",
    "Who",
    "Why",
    "load",
    "load_live",
]
