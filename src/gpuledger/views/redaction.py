"""The spec of a TrainJob or runtime without its secrets.

Such a spec is kept whole, and is refused for a field that should not be there. So every field stays, and every text is
replaced but for those that are known to decide whether a job is accepted, how large it is and where it can run.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from gpuledger.workloads.json_types import with_json_types

HIDDEN = "hidden"
# All that lies under one of these is kept.
_KEPT_TREES = frozenset({
    "affinity", "coordinator", "dependsOn", "emptyDir", "ephemeral", "failurePolicy", "labels", "mlPolicy", "network",
    "nodeSelector", "overhead", "persistentVolumeClaim", "podGroupPolicy", "ports", "resourceClaims",
    "resourceClaimsPerNode", "resources", "resourcesPerNode", "runtimeRef", "schedulingGates", "schedulingGroup",
    "startupPolicy", "successPolicy", "tolerations", "topologySpreadConstraints",
})  # fmt: skip
_KEPT_TEXTS = frozenset({
    "completionMode", "managedBy", "manager", "mountPath", "name", "nodeName", "preemptionPolicy", "priorityClassName",
    "restartPolicy", "runtimeClassName", "schedulerName", "time",
})  # fmt: skip
# In these even a number may be a secret.
_FREE_FORM = ("args", "command", "value")
_UNSUPPORTED_COMMAND = ["tune", "run"]


def redacted(spec: Mapping[str, Any], is_allowed: Callable[[str], bool]) -> Any:
    """`is_allowed` says which annotations keep their values."""

    def copy(value: Any, name: str) -> Any:
        if name in _KEPT_TREES or value == "":
            return value
        if isinstance(value, dict):
            if name == "annotations":
                return {key: text if is_allowed(key) else HIDDEN for key, text in value.items()}
            return {key: copy(item, key) for key, item in value.items()}
        if isinstance(value, list):
            start = _UNSUPPORTED_COMMAND if name == "command" and value[:2] == _UNSUPPORTED_COMMAND else []
            return start + [copy(item, name) for item in value[len(start) :]]
        if name == "storageUri" and (scheme := re.match(r"[A-Za-z][A-Za-z0-9+.-]{0,20}://", str(value))):
            return scheme[0] + HIDDEN
        return HIDDEN if name in _FREE_FORM or (isinstance(value, str) and name not in _KEPT_TEXTS) else value

    try:
        return copy(with_json_types(dict(spec)), "")
    except ValueError:
        return {}
