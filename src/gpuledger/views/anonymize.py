"""Replace names consistently, so that a snapshot gives the same figures and tells nothing of whose it is.

Every text is replaced unless it is listed here, so a field that is added later starts out hidden.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gpuledger.catalog import kai
from gpuledger.catalog.catalog import SHARING_ANNOTATIONS, Catalog
from gpuledger.cluster.affinity import Affinity, AffinityTerm, Spread
from gpuledger.cluster.claims import EXTENDED_CLAIM_ANNOTATION, Constraint, DeviceResult
from gpuledger.cluster.devices import Attribute, CelSelector, Device, DeviceClass, PoolId, ResourceSlice
from gpuledger.cluster.gaps import Gap
from gpuledger.cluster.meta import Metadata, Object
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import ClaimedAmount, DeviceHealth, Pod, PodSpec, Port, ResourceHealth, TopologyKey
from gpuledger.cluster.selectors import LabelSelector, Requirement
from gpuledger.cluster.storage import DEFAULT_CLASS_ANNOTATION, NodeDriver, TopologyValues
from gpuledger.cluster.taints import Taint, Toleration
from gpuledger.selection.syntax import replace_literals

# Fields that hold Kubernetes' or a driver's words, not the user's.
_PUBLIC_FIELDS = {
    *("api_version", "kind", "real_kind", "resource_version", "creation_timestamp", "deletion_timestamp"),
    *("phase", "type", "status", "operator", "effect", "restart_policy", "resource", "unread_fields"),
    *("driver", "device", "device_class_name", "extended_resource_name", "resource_name", "allocation_mode"),
    *("match_attribute", "distinct_attribute", "version", "versions"),
    *("protocol", "when_unsatisfiable", "node_affinity_policy", "node_taints_policy"),
    *("access_modes", "volume_mode", "volume_binding_mode", "provisioner"),
    *("reason", "start_time", "preemption_policy", "medium"),
    *("disruption_mode", "action", "declared_features", "health", "bind_mount_options"),
}
# In the two domains that are left out, users make up the names.
_PUBLIC_KEY = re.compile(
    r"(?!.*node-(role|restriction)\.)([\w.-]+\.)?(kubernetes\.io|(x-)?k8s\.io)/.+|pod-template-hash|metadata\.name"
)
_PUBLIC_SCHEDULERS = ("default-scheduler", "gpuledger", "kai-scheduler")
_SMALL_NUMBER = re.compile(r"-?\d{1,6}")
_UUID = re.compile(r"(?:[A-Z]+-)?[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4,12}){4}")


def _compared(affinity: Affinity) -> list[str]:
    required = affinity.node_affinity.required
    terms = required.node_selector_terms if required else ()
    return [each.key for term in terms for each in term.match_expressions if each.operator in ("Gt", "Lt")]


class Anonymizer:
    def __init__(self, objects: Sequence[Object], catalog: Catalog) -> None:
        self._catalog = catalog
        self._aliases = {"": ""}
        self._counts: Counter[str] = Counter()
        self._hidden_values: dict[str, str] = {}
        pods = [obj for obj in objects if isinstance(obj, Pod)]
        # Labels that some pod compares by size.
        self._numeric = {key for pod in pods for key in _compared(pod.spec.affinity)}
        self._numeric |= {each.key for pod in pods for each in pod.spec.tolerations if each.operator in ("Gt", "Lt")}
        # Naming these first gives them aliases that say what they are.
        for obj in objects:
            if isinstance(obj, Node):
                self._alias(obj.metadata.name, "node")
        for obj in objects:
            self._alias(obj.metadata.namespace, "namespace")
        for obj in objects:
            self._keep_link_to_deployment(obj)
        for pod in pods:
            self._keep_link_to_volumes(pod)
        for obj in objects:
            self._alias(obj.metadata.name, obj.kind.lower())
        self._choose_hidden_values([obj for obj in objects if isinstance(obj, ResourceSlice)])

    def object(self, obj: Object) -> Object:
        hidden: Object = self._walk(obj)
        if isinstance(obj, DeviceClass):
            return replace(hidden, metadata=replace(hidden.metadata, name=obj.metadata.name))
        return hidden

    def gap(self, gap: Gap) -> Gap:
        hidden: Gap = self._walk(replace(gap, message="", object="", pools=None))
        return replace(
            hidden,
            message=f"{gap.kind or 'Some'} objects could not be read when this snapshot was taken",
            object=self._path(gap.object),
            pools=gap.pools and tuple(PoolId(driver, self._alias(pool)) for driver, pool in gap.pools),
        )

    def _alias(self, text: str, prefix: str = "name") -> str:
        """Small numbers stay, because selectors compare them by size."""
        if text not in self._aliases and _SMALL_NUMBER.fullmatch(text):
            return text
        if text not in self._aliases:
            self._counts[prefix] += 1
            self._aliases[text] = f"{prefix}-{self._counts[prefix]}"
        return self._aliases[text]

    def _path(self, text: str) -> str:
        return "/".join(map(self._alias, text.split("/")))

    def _keep_link_to_deployment(self, obj: Object) -> None:
        """A ReplicaSet's name is its Deployment's with the template's hash at the end, and `top_owner` reads that."""
        owner, digest = obj.metadata.owner, obj.metadata.labels.get("pod-template-hash")
        if owner and digest and owner.name.endswith(f"-{digest}"):
            deployment = self._alias(owner.name.removesuffix(f"-{digest}"), "deployment")
            self._aliases.setdefault(owner.name, f"{deployment}-{self._label_value('', digest)}")

    def _keep_link_to_volumes(self, pod: Pod) -> None:
        """An ephemeral volume's claim is found by the names of the pod and the volume."""
        for volume in (each for each in pod.spec.volumes if each.ephemeral):
            alias = f"{self._alias(pod.metadata.name, 'pod')}-{self._alias(volume.name)}"
            self._aliases.setdefault(f"{pod.metadata.name}-{volume.name}", alias)

    def _choose_hidden_values(self, slices: list[ResourceSlice]) -> None:
        """Selectors quote attribute values, so a value is hidden everywhere or nowhere."""
        public = {slice_.spec.driver for slice_ in slices}
        values: dict[str, None] = {}
        for device in (device for slice_ in slices for device in slice_.spec.devices):
            for name, attribute in device.attributes.items():
                texts = (attribute.string or "", *(attribute.strings or ()))
                public.update(name.split("/"), texts if self._catalog.is_public_attribute(name) else ())
                values |= dict.fromkeys(texts)
        self._hidden_values = {value: self._alias(value, "id") for value in values if value not in public}

    def _label_key(self, key: str) -> str:
        if key.partition("/")[0] == kai.GROUP_LABEL:
            return "/".join([kai.GROUP_LABEL, *map(self._alias, key.split("/")[1:])])
        return key if _PUBLIC_KEY.fullmatch(key) or self._catalog.is_public_label(key) else self._alias(key, "key")

    def _label_value(self, key: str, value: str) -> str:
        """A volume's label may list several zones, joined by two underscores."""
        return (
            value
            if self._catalog.is_public_label(key) or (key in self._numeric and value.lstrip("-").isdigit())
            else "__".join(self._alias(e, "value") for e in value.split("__"))
        )

    def _labels(self, labels: Mapping[str, str]) -> Mapping[str, str]:
        return {self._label_key(key): self._label_value(key, value) for key, value in labels.items()} or labels

    def _annotation(self, key: str, value: str) -> str:
        if key in SHARING_ANNOTATIONS:
            return SHARING_ANNOTATIONS[key](value, lambda card: self._alias(card, "id"))
        return value if key in (EXTENDED_CLAIM_ANNOTATION, DEFAULT_CLASS_ANNOTATION) else self._alias(value)

    def _special_fields(self, part: Struct) -> dict[str, Any]:
        hide = self._hidden_values.get
        match part:
            case Metadata(labels=labels, annotations=notes):
                hidden = {key: self._annotation(key, value) for key, value in notes.items()}
                return {"labels": self._labels(labels), "annotations": hidden or notes}
            case LabelSelector():
                return {"match_labels": self._labels(part.match_labels)}
            case Requirement(key=key, values=values) | TopologyValues(key=key, values=values):
                return {"key": self._label_key(key), "values": tuple(self._label_value(key, each) for each in values)}
            case Taint(key=key, value=value) | Toleration(key=key, value=value):
                return {"key": self._label_key(key), "value": self._label_value(key, value)}
            case PodSpec():
                name = part.scheduler_name
                scheduler = name if name in _PUBLIC_SCHEDULERS else self._alias(name)
                return {"node_selector": self._labels(part.node_selector), "scheduler_name": scheduler}
            case ClaimedAmount():
                return {"name": part.name}
            case ResourceHealth(name=name) if name.startswith("claim:"):
                return {"name": f"claim:{self._path(name.removeprefix('claim:'))}"}
            case ResourceHealth():
                return {"name": part.name}
            case DeviceHealth(resource_id=name) if name.count("/") == 2:
                driver, pool, device = name.split("/")
                return {"resource_id": f"{driver}/{self._alias(pool)}/{device}"}
            case AffinityTerm() | Spread():
                names = [name for name in part.__struct_fields__ if name.endswith("label_keys")]
                keys = {name: tuple(map(self._label_key, getattr(part, name))) for name in names}
                return {"topology_key": self._label_key(part.topology_key), **keys}
            case TopologyKey():
                return {"key": self._label_key(part.key)}
            case Port():
                return {"host_ip": part.host_ip if part.host_ip == "0.0.0.0" else self._alias(part.host_ip)}
            case Device() | NodeDriver():
                return {"name": part.name}
            case Attribute(string=text, strings=texts):
                return {"string": text and hide(text, text), "strings": texts and tuple(hide(t, t) for t in texts)}
            case CelSelector():
                return {"expression": replace_literals(part.expression, self._literal)}
            case DeviceResult():
                return {"request": self._path(part.request)}
            case Constraint():
                return {"requests": tuple(map(self._path, part.requests))}
        return {}

    def _literal(self, text: str) -> str:
        return self._hidden_values.get(text) or (self._alias(text, "id") if _UUID.fullmatch(text) else text)

    def _walk(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._alias(value)
        if isinstance(value, tuple):
            return tuple(map(self._walk, value))
        if isinstance(value, dict):
            # The keys that are left are the names of resources, attributes and counters.
            return {key: self._walk(item) for key, item in value.items()}
        if not isinstance(value, Struct):
            return value
        changes = self._special_fields(value)
        for name in value.__struct_fields__:
            if name not in changes and not (name in _PUBLIC_FIELDS and not isinstance(getattr(value, name), Struct)):
                changes[name] = self._walk(getattr(value, name))
        return replace(value, **{name: new for name, new in changes.items() if new != getattr(value, name)})
