"""What a new node of an Auto Scaling group will be like: from its instance types, its tags and its EKS node group."""

import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from gpuledger.catalog.clouds import AWS_DISK_ZONE_LABEL, NEURON_CORE, ZONE_LABEL, ZONE_LABELS, ec2_resource
from gpuledger.cluster.cloud_groups import DRA_DRIVER_KEY, CloudNode
from gpuledger.cluster.machines import DEVICES_ANNOTATION
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.taints import Taint
from gpuledger.errors import ClusterError
from gpuledger.nodes.provider import RefusedError
from gpuledger.nodes.providers.aws_client import AwsClient, UnreachableError

T = TypeVar("T")
Data: TypeAlias = Mapping[str, Any]

TEMPLATE_TAG = "k8s.io/cluster-autoscaler/node-template/"
_KEEP_SECONDS = 60
_EKS_RETRY_SECONDS = 600
_EFFECTS = {"NO_SCHEDULE": "NoSchedule", "NO_EXECUTE": "NoExecute", "PREFER_NO_SCHEDULE": "PreferNoSchedule"}


class InstanceType(NamedTuple):
    name: str
    # Cores, MiB of memory, and the units of its accelerators' resources.
    amounts: Mapping[str, int]
    architecture: str = "amd64"
    cards: int = 0
    model: str = ""


class GroupTemplate(NamedTuple):
    node: CloudNode
    # Empty where it states requirements and no types.
    type_names: Sequence[str]
    least: InstanceType | None
    warnings: Sequence[str]


def tags_under(tags: Mapping[str, str], kind: str) -> dict[str, str]:
    prefix = f"{TEMPLATE_TAG}{kind}/"
    return {key.removeprefix(prefix): value for key, value in tags.items() if key.startswith(prefix) and key != prefix}


class AwsTemplates:
    def __init__(self, client: AwsClient) -> None:
        self._client = client
        self._types: dict[str, InstanceType] = {}
        self._kept: dict[Hashable, tuple[float, Any]] = {}
        self._eks_failed_at, self._eks_failure = -math.inf, ""

    def of(self, group: Data, tags: Mapping[str, str]) -> GroupTemplate:
        """What AWS refuses to tell is left out with a warning, since a live or remembered node may still tell it."""
        names, least, warnings = list[str](), None, []
        try:
            names, least = self._least(group)
        except (RefusedError, LookupError) as error:
            warnings.append(f"its instance type is not known: {error}")
        zone = min(group["AvailabilityZones"], default="")
        labels = dict.fromkeys((ZONE_LABEL, AWS_DISK_ZONE_LABEL) if zone else (), zone)
        labels["topology.kubernetes.io/region"] = self._client.region
        if least:
            labels["kubernetes.io/arch"] = least.architecture
            labels |= {"node.kubernetes.io/instance-type": least.name} if least.name else {}
        labels |= {key[4:]: value for key, value in tags.items() if key.startswith("eks:")} | tags_under(tags, "label")
        promised = tuple(key for key in tags_under(tags, "label") if key not in ZONE_LABELS)
        stated = ((key, *text.rpartition(":")[::2]) for key, text in tags_under(tags, "taint").items())
        taints = [Taint(*each) for each in stated]
        warnings += [f"the tag for the taint {each.key} is not VALUE:EFFECT" for each in taints if not _is_valid(each)]
        try:
            if managed := self._eks_group(labels.get("cluster-name"), labels.get("nodegroup-name")):
                labels |= _eks_labels(managed)
                for each in managed.get("taints") or ():
                    taints.append(Taint(each["key"], each.get("value", ""), _EFFECTS.get(each["effect"], "")))
                tags = {**tags, **managed.get("tags", {})}
        except RefusedError as error:
            warnings.append(f"the labels and taints of its EKS node group are not known: {error}")
        amounts = least.amounts if least else {}
        allocatable = {name: Quantity(f"{n}Mi" if name == "memory" else str(n)) for name, n in amounts.items() if n}
        for name, text in tags_under(tags, "resources").items():
            try:
                allocatable[name] = Quantity(text)
            except ValueError as error:
                warnings.append(f"the tag for the resource {name} is passed over: {error}")
        node = CloudNode(
            *(labels, tuple(filter(_is_valid, taints)), allocatable),
            cards=least.cards if least else 0,
            model=least.model if least else "",
            dra_driver=tags.get(DRA_DRIVER_KEY, "").strip(),
            devices=tags.get(DEVICES_ANNOTATION),
            promised_labels=promised,
        )
        return GroupTemplate(node, names, least, warnings)

    def instance_type(self, name: str) -> InstanceType:
        if name not in self._types:
            found = self._recent(name, lambda: self._client.get("ec2", "describe_instance_types", InstanceTypes=[name]))
            if not found["InstanceTypes"]:
                raise LookupError(f"EC2 has no {name}")
            self._types[name] = _instance_type(found["InstanceTypes"][0])
        return self._types[name]

    def _least(self, group: Data) -> tuple[list[str], InstanceType]:
        """Its types, and what every one of them has."""
        policy = (group.get("MixedInstancesPolicy") or {}).get("LaunchTemplate") or {}
        choices = policy.get("Overrides") or [{}]
        if name := group.get("LaunchConfigurationName"):
            choices = self._recent(("configuration", name), lambda: self._launch_configurations(name))
        types = []
        for choice in choices:
            if not (choice.get("InstanceType") or choice.get("InstanceRequirements")):
                named = choice.get("LaunchTemplateSpecification") or policy.get("LaunchTemplateSpecification")
                choice = self._launch_template(named or group.get("LaunchTemplate") or {})
            if choice.get("InstanceType"):
                types.append(self.instance_type(choice["InstanceType"]))
            elif choice.get("InstanceRequirements"):
                types.append(_minimums(choice["InstanceRequirements"]))
        if not types:
            raise LookupError("its launch template or configuration names none")
        smallest = min(types, key=lambda each: (each.cards, each.amounts["cpu"], each.amounts["memory"]))
        amounts = {name: min(each.amounts.get(name, 0) for each in types) for name in smallest.amounts}
        model = smallest.model if len({each.model for each in types}) == 1 else ""
        names = [each.name for each in types] if all(each.name for each in types) else []
        return names, smallest._replace(amounts=amounts, model=model)

    def _launch_configurations(self, name: str) -> Any:
        answer = self._client.get("autoscaling", "describe_launch_configurations", LaunchConfigurationNames=[name])
        return answer["LaunchConfigurations"]

    def _launch_template(self, named: Data) -> Data:
        key = next((key for key in ("LaunchTemplateId", "LaunchTemplateName") if named.get(key)), None)
        if key is None:
            return {}
        asked = {key: named[key], "Versions": [named.get("Version") or "$Default"]}
        found = self._recent(repr(asked), lambda: self._client.get("ec2", "describe_launch_template_versions", **asked))
        return next((each["LaunchTemplateData"] for each in found["LaunchTemplateVersions"]), {})

    def _eks_group(self, cluster: str | None, name: str | None) -> Data:
        if not (cluster and name):
            return {}
        asked = {"clusterName": cluster, "nodegroupName": name}
        if (cluster, name) not in self._kept and time.monotonic() < self._eks_failed_at + _EKS_RETRY_SECONDS:
            raise RefusedError(self._eks_failure)
        try:
            found: Data = self._recent((cluster, name), lambda: self._client.get("eks", "describe_nodegroup", **asked))
        except UnreachableError as error:
            # A private cluster often has no route to EKS, and each try would hold up the pass.
            self._eks_failed_at, self._eks_failure = time.monotonic(), str(error)
            raise RefusedError(self._eks_failure) from error
        return found["nodegroup"] or {}

    def _recent(self, key: Hashable, ask: Callable[[], T]) -> T:
        """An answer or a refusal is kept for a minute, and for longer while AWS fails."""
        asked_at, found = self._kept.get(key, (None, None))
        if asked_at is None or time.monotonic() >= asked_at + _KEEP_SECONDS:
            try:
                found = ask()
            except RefusedError as error:
                found = error
            except ClusterError:
                if asked_at is None:
                    raise
            self._kept[key] = time.monotonic(), found
        if isinstance(found, RefusedError):
            raise RefusedError(str(found))
        return found  # type: ignore[return-value]


def _is_valid(taint: Taint) -> bool:
    return taint.effect in _EFFECTS.values()


def _eks_labels(group: Data) -> dict[str, str]:
    own = {"nodegroup": group.get("nodegroupName"), "capacityType": group.get("capacityType")}
    return {f"eks.amazonaws.com/{key}": value for key, value in own.items() if value} | dict(group.get("labels") or {})


def _instance_type(told: Data) -> InstanceType:
    amounts = {"cpu": told["VCpuInfo"]["DefaultVCpus"], "memory": told["MemoryInfo"]["SizeInMiB"]}
    cards, model = 0, ""
    for each in told.get("GpuInfo", {}).get("Gpus", ()):
        if resource := ec2_resource(each["Manufacturer"]):
            # A type with a part of a card has a count of 0, and its plugin offers one unit.
            cards, model = each.get("LogicalGpuCount") or each["Count"], each["Name"]
            amounts[resource] = cards
    for each in told.get("NeuronInfo", {}).get("NeuronDevices", ()):
        cards, model = each["Count"], each["Name"]
        amounts |= {ec2_resource("aws"): cards, NEURON_CORE: cards * each.get("CoreInfo", {}).get("Count", 0)}
    is_arm = "arm64" in told["ProcessorInfo"]["SupportedArchitectures"]
    return InstanceType(told["InstanceType"], amounts, "arm64" if is_arm else "amd64", cards, model)


def _minimums(required: Data) -> InstanceType:
    amounts = {"cpu": required["VCpuCount"]["Min"], "memory": required["MemoryMiB"]["Min"]}
    makers, cards = required.get("AcceleratorManufacturers", ()), 0
    if len(makers) == 1 and (resource := ec2_resource(makers[0])):
        amounts[resource] = cards = required.get("AcceleratorCount", {}).get("Min", 0)
    is_arm = required.get("CpuManufacturers") == ["amazon-web-services"]
    return InstanceType("", amounts, "arm64" if is_arm else "amd64", cards)
