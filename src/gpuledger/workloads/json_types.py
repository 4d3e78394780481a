"""Give the scalars of a whole spec their JSON types.

YAML scalars reach us as text, and a spec that is kept whole has no type to ask for more. But in a TrainJob, a runtime
and the pod template within, a field's name says its type. So `containerPort: 80` becomes a number and `value: 1` stays
text, whether or not they were quoted. The tests hold these tables against the API's own schemas.
"""

from typing import Any, TypeAlias

from gpuledger.cluster.coerce import coerce

Json: TypeAlias = dict[str, Any]

MAX_DEPTH = 60
_BOOLEANS = frozenset({
    "allowPrivilegeEscalation", "automountServiceAccountToken", "blockOwnerDeletion", "chapAuthDiscovery",
    "chapAuthSession", "controller", "enableDNSHostnames", "enableServiceLinks", "hostIPC", "hostNetwork", "hostPID",
    "hostProcess", "hostUsers", "manualSelector", "optional", "privileged", "publishNotReadyAddresses", "readOnly",
    "readOnlyRootFilesystem", "runAsNonRoot", "runLauncherAsNode", "setHostnameAsFQDN", "shareProcessNamespace",
    "sslEnabled", "stdin", "stdinOnce", "suspend", "tty",
})  # fmt: skip
# `port` may also be a word, which stays as it is.
_INTEGERS = frozenset({
    "backoffLimit", "backoffLimitPerIndex", "completions", "containerPort", "defaultMode", "defaultUser",
    "failureThreshold", "fsGroup", "generation", "highestTierAllowed", "hostPort", "jobIndex", "lun",
    "maxFailedIndexes", "maxRestarts", "maxSkew", "minCount", "minDomains", "numNodes", "numProcPerNode",
    "parallelism", "partition", "podIndex", "port", "priority", "replicas", "runAsGroup", "runAsUser", "seconds",
    "succeededCount", "successThreshold", "supplementalGroups", "ttlSecondsAfterFinished", "weight",
})  # fmt: skip
# These are text under any other parent.
_INTEGERS_WITHIN = {
    "mode": ("items", "emptyDir"),
    "user": ("items", "clusterTrustBundle", "podCertificate", "serviceAccountToken"),
    "values": ("onExitCodes", "exitCodes"),
}
# Their keys are the user's own, so they say nothing of a type.
_TEXT_MAPS = frozenset({
    "allocatedResourceStatuses", "annotations", "labels", "matchLabels", "nodeSelector", "options", "userAnnotations",
    "volumeAttributes",
})  # fmt: skip
_QUANTITY_MAPS = ("allocatedResources", "capacity", "limits", "overhead", "requests")


def with_json_types(spec: Any) -> Any:
    """A deep copy, without the nulls that an API server would drop. Raises ValueError past MAX_DEPTH."""
    return _copy(spec, "", "", 0)


def _copy(value: Any, name: str, parent: str, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH} levels")
    if isinstance(value, list):
        return [_copy(item, name, parent, depth + 1) for item in value]
    if isinstance(value, dict):
        if name in _TEXT_MAPS:
            return {key: "" if item is None else item for key, item in value.items()}
        if name in _QUANTITY_MAPS:
            return {key: _quantity(item) for key, item in value.items() if item is not None}
        return {key: _copy(item, key, name, depth + 1) for key, item in value.items() if item is not None}
    if name in _BOOLEANS:
        return coerce(value, bool, [])
    if name in _INTEGERS or name.endswith("Seconds") or parent in _INTEGERS_WITHIN.get(name, ()):
        return coerce(value, int, [])
    return _quantity(value) if name in ("divisor", "sizeLimit") else value


def _quantity(value: Any) -> Any:
    """Text, as Kubernetes writes one. The Python SDK sends 2 as 2.0."""
    if type(value) is float and value.is_integer():
        value = int(value)
    return str(value) if type(value) in (int, float) else value
