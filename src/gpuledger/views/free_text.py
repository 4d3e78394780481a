"""The fields of operators' workloads that may hold anything, cut down to what decides their pods."""

import re
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from gpuledger.cluster.app_wrappers import AppWrapperSpec
from gpuledger.cluster.argo import StepPlacement, WorkflowStep
from gpuledger.cluster.spark import SparkSpec
from gpuledger.workloads.kinds.workflows import PATCHES_PLACEMENT

_SPARK_SETTINGS = re.compile(
    r"spark\.((kubernetes\.)?(driver|executor)\.(instances|(request\.)?cores|(pyspark\.)?memory\w*)"
    r"|(driver|executor)\.resource\.\w+\.(vendor|amount)|dynamicAllocation\.(enabled|\w+Executors)|memory\.offHeap\.\w+"
    r"|kubernetes\.((driver|executor)\.)?node\.selector\..+)"
)


def without_free_text(part: Struct, is_allowed: Callable[[str], bool]) -> dict[str, Any]:
    """The new value of each such field of this part."""
    changes: dict[str, Any] = {}
    if notes := getattr(part, "annotations", None):
        changes["annotations"] = {key: value for key, value in notes.items() if is_allowed(key)}
    match part:
        case SparkSpec(spark_conf=conf) if conf:
            changes["spark_conf"] = {key: value for key, value in conf.items() if _SPARK_SETTINGS.fullmatch(key)}
            changes["spark_conf"] |= {"podTemplateFile": ""} if any("podTemplateFile" in key for key in conf) else {}
        case WorkflowStep():
            changes["with_items"] = part.with_items and (0,) * len(part.with_items)
            changes["with_param"] = part.with_param and "(hidden)"
        case StepPlacement():
            changes["pod_spec_patch"] = "resources" if PATCHES_PLACEMENT.search(part.pod_spec_patch) else ""
        case AppWrapperSpec():
            changes["components"] = ()
    return changes
