"""Cluster Autoscaler's status ConfigMap. It shows whether that program runs, and we write it for what reads it."""

import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import yaml

from gpuledger.cluster.machines import AUTOSCALER_PREFIX
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.times import moment_of, timestamp
from gpuledger.connect.client import StatusError
from gpuledger.errors import InputError
from gpuledger.nodes.plan import NodeDecision
from gpuledger.nodes.settings import NodeSettings
from gpuledger.policy.node_groups import Member
from gpuledger.runtime.control import Loop
from gpuledger.runtime.logs import log

_UPDATED = f"{AUTOSCALER_PREFIX}last-updated"
# The value that we last gave to the annotation above. Cluster Autoscaler would change that one, and leave this.
_UPDATED_BY_US = "gpuledger/last-updated"
# It writes its status in every scan, which is every 10 s by default.
_RIVAL_FRESH_SECONDS = 300
_HEARTBEAT_SECONDS = 60


class AutoscalerStatus:
    def __init__(self, loop: Loop, settings: NodeSettings, namespace: str) -> None:
        self._loop, self._settings = loop, settings
        self._ref = Ref(namespace, settings.status_config_map_name)
        # With `--node-group` it may run beside us, and its own ConfigMap is left to it.
        is_shared = settings.rules.names and self._ref.name == NodeSettings.status_config_map_name
        self._writes = settings.write_status_configmap and not is_shared
        self._seen: ConfigMap | None = None
        self._written: dict[str, Any] = {}
        self._written_at = 0.0
        # By group and part, its status and since when it has had that.
        self._since: dict[tuple[str, str], tuple[str, str]] = {}

    @property
    def config_map(self) -> ConfigMap | None:
        """Where we write it."""
        return (self._seen or ConfigMap.empty(self._ref)) if self._writes else None

    def refuse_rival(self) -> None:
        if self._settings.rules.names:
            return
        advice = "stop it, or list the groups that are gpuledger's with --node-group"
        try:
            self._seen = status = self._loop.writer.read(ConfigMap, self._ref)
        except StatusError as error:
            if error.status != 403:
                raise
            raise InputError(f"cannot tell if Cluster Autoscaler runs: {error}; if it does, {advice}") from error
        notes = status.metadata.annotations if status else {}
        is_fresh = self._loop.clock() - _moment(notes.get(_UPDATED, "")) < _RIVAL_FRESH_SECONDS
        if is_fresh and notes.get(_UPDATED_BY_US) != notes.get(_UPDATED):
            raise InputError(f"Cluster Autoscaler is running (see {self._ref}) and scales the same groups; {advice}")

    def save(self, decision: NodeDecision) -> None:
        now, status = self._loop.clock(), _status_of(decision, self._settings) if self._writes else {}
        if not status or (status == self._written and now < self._written_at + _HEARTBEAT_SECONDS):
            return
        time = datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%d %H:%M:%S.%f +0000 UTC")
        earlier, self._since = self._since, {}

        def timed(parts: dict[str, Any]) -> dict[str, Any]:
            parts = dict(parts)
            for key in ("health", "scaleUp", "scaleDown"):
                state, since = earlier.get(at := (parts.get("name", ""), key), ("", ""))
                self._since[at] = parts[key]["status"], since if state == parts[key]["status"] else timestamp(now)
                parts[key] = parts[key] | {"lastProbeTime": timestamp(now), "lastTransitionTime": self._since[at][1]}
            return parts

        shown = {"time": time, "autoscalerStatus": "Running", "clusterWide": timed(status["clusterWide"])}
        text = yaml.safe_dump(shown | {"nodeGroups": list(map(timed, status["nodeGroups"]))}, sort_keys=False)
        try:
            self._write({"annotations": {_UPDATED: time, _UPDATED_BY_US: time}}, {"status": text})
        except StatusError as error:
            if error.status == 403:
                self._writes = False
                log.warning(f"{self._ref} is not written: {error}")
            elif error.status != 409:
                raise
        else:
            self._written, self._written_at = status, now

    def _write(self, metadata: dict[str, Any], data: dict[str, str]) -> None:
        """Only over what `refuse_rival` saw, so that no write of Cluster Autoscaler's goes unnoticed."""
        writer = self._loop.writer
        if seen := writer.read(ConfigMap, self._ref) if self._settings.rules.names else self._seen:
            metadata = metadata | {"resourceVersion": seen.metadata.resource_version}
            reply = writer.patch(seen, {"metadata": metadata, "data": data})
        else:
            metadata = metadata | self._ref._asdict()
            reply = writer.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
        self._seen = reply.typed(ConfigMap)


def _status_of(decision: NodeDecision, settings: NodeSettings) -> dict[str, Any]:
    unneeded, groups = set(decision.plan.unneeded), list[dict[str, Any]]()
    for group, row in zip(decision.groups, decision.plan.groups, strict=True):
        unready = sum(member.state == "unready" for member in group.staying)
        health = _health(group.members, settings.too_many_unready(unready, len(group.staying)))
        health |= {"cloudProviderTarget": row.target, "minSize": row.min, "maxSize": row.max}
        up: dict[str, Any] = {"status": "InProgress" if row.on_the_way or row.target > row.current else "NoActivity"}
        if row.backing_off:
            backoff = decision.memory.record.backoffs[row.name]
            code = "timeout" if backoff.timed_out else "cloudProviderError"
            up = {"status": "Backoff", "backoffInfo": {"errorCode": code, "errorMessage": backoff.cause}}
        down = _scale_down(sum(member.name in unneeded for member in group.members))
        groups.append({"name": row.name, "health": health, "scaleUp": up, "scaleDown": down})
    unjoined = [member for group in decision.groups for member in group.members if not member.node]
    is_growing = any(each["scaleUp"]["status"] == "InProgress" for each in groups)
    whole = {
        "health": _health([*decision.members.values(), *unjoined], bool(decision.unhealthy)),
        "scaleUp": {"status": "InProgress" if is_growing else "NoActivity"},
        "scaleDown": _scale_down(len(unneeded)),
    }
    return {"clusterWide": whole, "nodeGroups": groups}


def _health(members: Collection[Member], is_unhealthy: bool) -> dict[str, Any]:
    states = Counter("deleting" if each.deleting else each.state for each in members if each.node)
    unjoined = Counter(each.state for each in members if not (each.node or each.deleting))
    lacking = sum(each.state == "unready" and not each.deleting and each.node.ready for each in members if each.node)
    registered = {
        "total": states.total(),
        "ready": states["ready"],
        "notStarted": states["starting"],
        "beingDeleted": states["deleting"],
        "unready": {"total": states["unready"], "resourceUnready": lacking},
    }
    counts = {"registered": registered, "longUnregistered": unjoined["unready"], "unregistered": unjoined["starting"]}
    return {"status": "Unhealthy" if is_unhealthy else "Healthy", "nodeCounts": counts}


def _scale_down(candidates: int) -> dict[str, Any]:
    return {"status": "CandidatesPresent", "candidates": candidates} if candidates else {"status": "NoCandidates"}


def _moment(text: str) -> float:
    """Its times are in Go's default form: `2026-01-15 08:30:00.123456789 +0000 UTC`."""
    if match := re.match(r"(\S+ [\d:]+)(?:\.\d+)? ([+-]\d{4})", text):
        with suppress(ValueError):
            return datetime.strptime(" ".join(match.groups()), "%Y-%m-%d %H:%M:%S %z").timestamp()
    return moment_of(text) or 0
