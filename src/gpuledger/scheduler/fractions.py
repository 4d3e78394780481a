"""Give pods their parts of a device plugin's cards, by KAI Scheduler's reservation protocol.

A reservation pod takes a card from the plugin and says which one it got. Its sharers carry its group's label, and are
told of the card through two ConfigMaps. The label is written first, so every step can be read back after a crash.
"""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gpuledger.catalog import kai
from gpuledger.cluster.meta import NEW, Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.settings import ConfigMap
from gpuledger.connect.client import JSON, StatusError
from gpuledger.errors import GpuledgerError
from gpuledger.ledger.fractions import reservations
from gpuledger.ledger.wording import number
from gpuledger.runtime.logs import log
from gpuledger.scheduler.plan import SharingSettings
from gpuledger.scheduler.readiness import MANAGED, unneeded_reservations
from gpuledger.scheduler.writes import ChangedError, PreparationError, Writes
from gpuledger.simulation.requests import Binding

_SWEEP_SECONDS = 60
# One that is stopped as its node shuts down has succeeded, whatever its restart policy.
_FINISHED = "status.phase!=Pending,status.phase!=Running,status.phase!=Unknown"
_GONE = "its reservation pod failed, or was deleted"


class _Sharer(NamedTuple):
    pod: Pod
    node: str
    groups: list[str]


class FractionBinder:
    def __init__(self, writes: Writes, settings: SharingSettings) -> None:
        self._writes, self._settings = writes, settings
        self._writer, self._snapshot = writes.writer, writes.snapshot
        # By the UID of a pod that is not bound yet: the groups that it had when last seen, and what it was told.
        self._groups: dict[str, list[str]] = {}
        self._told: dict[str, Mapping[str, str]] = {}
        self._deleted: set[str] = set()
        self._sweep_at = 0.0

    def reserve(self, bindings: Sequence[Binding], planned: Mapping[Ref, Sequence[str]]) -> dict[Ref, GpuledgerError]:
        """Label each pod with its groups, and start the reservation pods of new ones. Returns what went wrong."""
        fresh: dict[tuple[str, str], str] = defaultdict(lambda: str(uuid.uuid4()))
        errors: dict[Ref, GpuledgerError] = {}
        sharers, reserved = [], self._reserved_groups() if planned else set()
        for pod, node in ((each.pod, each.node) for each in bindings if each.pod.ref in planned):
            groups = sorted(fresh[node, each] if NEW in each else each for each in planned[pod.ref])
            if not reserved.issuperset(self._groups.get(pod.metadata.uid, ())):
                errors[pod.ref], self._sweep_at = PreparationError(_GONE), 0.0
            elif (current := self._snapshot.pods.get(pod.ref)) and not current.spec.node_name:
                sharers.append(_Sharer(current, node, groups))
        relabelled = [each for each in sharers if each.groups != kai.groups(each.pod)]
        for sharer, outcome in self._writes.each(lambda each: self._label(each.pod, each.groups), relabelled):
            errors |= {sharer.pod.ref: outcome} if isinstance(outcome, GpuledgerError) else {}
        users: dict[tuple[str, str], list[Ref]] = defaultdict(list)
        is_new = set(fresh.values()).__contains__
        for pod, node, groups in (each for each in sharers if each.pod.ref not in errors):
            for group in filter(is_new, groups):
                users[node, group].append(pod.ref)
        for key, made in self._writes.each(lambda key: self._writer.create(self._manifest(*key)).typed(Pod), users):
            if isinstance(made, GpuledgerError):
                self._writes.doubt(kai.reservation(*key, self._settings.namespace), made)
                errors |= dict.fromkeys(users[key], made)
        self._groups = {each.pod.metadata.uid: each.groups for each in sharers if each.pod.ref not in errors}
        self._told = {uid: told for uid, told in self._told.items() if uid in self._groups}
        return errors

    def tell(self, bindings: Iterable[Binding]) -> tuple[dict[Ref, str], dict[Ref, GpuledgerError]]:
        """Write the ConfigMaps of the pods whose cards are known. Returns what the others wait for, and failures."""
        waits: dict[Ref, str] = {}
        errors: dict[Ref, GpuledgerError] = {}
        due, joining = [], defaultdict[str, Exact](int)
        for binding in (each for each in bindings if each.pod.asks_for_fraction):
            try:
                if (data := self._variables(binding, joining)) is None:
                    waits[binding.pod.ref] = "a reservation pod to name its GPU"
                elif self._told.get(binding.pod.metadata.uid) != data:
                    due.append((binding.pod, data))
            except ChangedError as error:
                errors[binding.pod.ref] = error
        for (pod, data), failure in self._writes.each(lambda each: self._write_config_maps(*each), due):
            self._told[pod.metadata.uid] = {} if failure else data
            errors |= {pod.ref: failure} if failure else {}
        return waits, errors

    def release(self, pods: Iterable[Pod]) -> None:
        """Take unbound pods out of their groups. What cannot be done now is found again by the next plan."""
        current = (self._snapshot.pods.get(pod.ref) for pod in pods)
        labelled = [pod for pod in current if pod and not pod.spec.node_name and kai.groups(pod)]
        for pod, _ in self._writes.each(lambda each: self._label(each, []), labelled):
            self._groups.pop(pod.metadata.uid, None)

    def clean_up(self) -> None:
        """Delete the reservation pods that nobody needs."""
        unneeded = unneeded_reservations(self._snapshot, self._settings.namespace, self._writes.loop.clock())
        self._deleted &= {pod.metadata.uid for pod in unneeded}
        due = [pod for pod in unneeded if pod.metadata.uid not in self._deleted]
        for pod, error in self._writes.each(self._writer.delete, due):
            if error:
                log.warning(f"the reservation pod {pod.ref} is not deleted yet: {error}")
            else:
                self._deleted.add(pod.metadata.uid)
        if time.monotonic() >= self._sweep_at:
            self._delete_finished()

    def _delete_finished(self) -> None:
        """Watches leave finished pods out, and nothing else removes one that a kubelet has turned away or ended."""
        self._sweep_at, loop = time.monotonic() + _SWEEP_SECONDS, self._writes.loop
        query = {"labelSelector": f"app={kai.RESERVATION_APP}", "fieldSelector": _FINISHED}
        try:
            path = f"/api/v1/namespaces/{self._settings.namespace}/pods"
            loop.client.send("DELETE", path, b"{}", JSON, query, loop.permit())
        except GpuledgerError as error:
            log.warning(f"reservation pods that have ended are not deleted yet: {error}")

    def _reserved_groups(self) -> set[str]:
        return {group for pod in self._snapshot.pods.values() if kai.is_reservation(pod) for group in kai.groups(pod)}

    def _variables(self, binding: Binding, joining: dict[str, Exact]) -> dict[str, str] | None:
        """None while a card is not known. `joining` adds up the parts of the pods that were asked about before."""
        pod, node = self._snapshot.pods.get(binding.pod.ref), self._snapshot.nodes.get(binding.node)
        request = kai.request(binding.pod)
        portion = request and kai.portion(request.share, node)
        if pod is None or not portion or kai.groups(pod) != self._groups.get(pod.metadata.uid):
            raise ChangedError(f"{binding.pod.ref} or its node has changed")
        reserved, cards = {each.group: each for each in reservations(self._snapshot, binding.node)}, []
        for group in kai.groups(pod):
            if not (found := reserved.get(group)) or not found.exists or found.placeholder.metadata.deletion_timestamp:
                self._sweep_at = 0.0
                raise PreparationError(_GONE)
            joining[group] += portion
            if joining[group] + sum(part or 1 for other, part in found.sharers if other.ref != pod.ref) > 1:
                raise ChangedError(f"someone else has taken its part of a card on {binding.node}")
            cards.append(found.placeholder.metadata.annotations.get(kai.CARD_ANNOTATION, ""))
        variables = kai.variables(cards, number(portion, 4), cdi=self._settings.uses_cdi)
        return variables | kai.memory_limit(portion, node) if all(cards) else None

    def _label(self, pod: Pod, groups: list[str]) -> Pod:
        """The guard keeps a pod that was bound a moment ago in its groups."""
        old = dict.fromkeys(key for key in pod.metadata.labels if key.partition("/")[0] == kai.GROUP_LABEL)
        metadata = {"resourceVersion": pod.metadata.resource_version, "labels": old | kai.group_labels(groups)}
        return self._writer.patch(pod, {"metadata": metadata}).typed(Pod)

    def _write_config_maps(self, pod: Pod, variables: Mapping[str, str]) -> None:
        metadata, (first, second) = pod.metadata, kai.config_maps(pod)
        owner = {"apiVersion": "v1", "kind": "Pod", "name": metadata.name, "uid": metadata.uid}
        for name, data in ((first, variables), (second, {})):
            about = {"name": name, "namespace": metadata.namespace, "ownerReferences": [owner]}
            try:
                self._writer.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": about, "data": data})
            except StatusError as error:
                found = self._writer.read(ConfigMap, Ref(metadata.namespace, name)) if error.status == 409 else None
                if found is None:
                    raise
                # The name comes from an annotation, which may have been made to name someone else's.
                if not any(map(pod.is_named_by, found.metadata.owner_references)):
                    raise PreparationError(f"the ConfigMap {found.ref} belongs to something else") from error
                if found.data != data:
                    self._writer.patch(found, {"metadata": {"uid": found.metadata.uid}, "data": data})

    def _manifest(self, node: str, group: str) -> dict[str, Any]:
        settings, ref = self._settings, kai.reservation(node, group, self._settings.namespace).ref
        fields = {"POD_NAME": "metadata.name", "POD_NAMESPACE": "metadata.namespace"}
        container = {
            "name": "resource-reservation",
            "image": settings.image,
            "command": ["gpuledger", "reserve-gpu"],
            "env": [
                *({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in fields.items()),
                *({"name": name, "value": value} for name, value in kai.RESERVATION_VARIABLES.items()),
            ],
            "resources": {"limits": {kai.RESOURCE: "1"}},
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
                "runAsNonRoot": True,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        }
        spec = {
            "nodeName": node,
            "serviceAccountName": settings.service_account,
            "runtimeClassName": settings.runtime_class or None,
            "tolerations": [{"operator": "Exists"}],
            "enableServiceLinks": False,
            "containers": [container],
        }
        metadata = {
            **ref._asdict(),
            "labels": {"app": kai.RESERVATION_APP, kai.GROUP_LABEL: group, **MANAGED},
            "annotations": {"karpenter.sh/do-not-disrupt": "true"},
        }
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
