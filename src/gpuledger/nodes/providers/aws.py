"""The provider for AWS: Auto Scaling groups, those of EKS' managed node groups included."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Literal, TypeVar

from gpuledger.catalog.clouds import AWS_GPU_LABEL
from gpuledger.cluster.cloud_groups import (
    CloudGroup,
    CloudGroupSpec,
    CloudGroupStatus,
    CloudInstance,
    LaunchFailure,
    instance_key,
)
from gpuledger.cluster.meta import Metadata
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.times import timestamp
from gpuledger.errors import ClusterError
from gpuledger.nodes.provider import CloudProvider, RefusedError, TryAgainError
from gpuledger.nodes.providers.aws_client import AwsClient
from gpuledger.nodes.providers.aws_templates import AwsTemplates, Data, GroupTemplate, tags_under
from gpuledger.nodes.settings import Range
from gpuledger.policy.node_groups import NodeGroup
from gpuledger.policy.provided_groups import Instance

T = TypeVar("T")

_PAGE_SIZE = 100
# AWS takes no more names in one call unless the page is made larger, and no more filters.
_MAX_NAMES, _MAX_FILTERS = 50, 5
_RECENT_ACTIVITIES = 20
# Instances in these states do not count towards the desired capacity, and are nobody's to terminate.
_SET_ASIDE = ("Standby", "EnteringStandby", "Detach", "Warmed")
_FINISHED = ("Successful", "Failed", "Cancelled")


class Aws(CloudProvider):
    def __init__(self, client: AwsClient, tags: Mapping[str, str], named: Mapping[str, Range]) -> None:
        """It takes the groups that have all the `tags`, where "" is any value, and the `named` with those bounds."""
        self._client, self._templates = client, AwsTemplates(client)
        self._tags, self._named = tags, named

    def groups(self, nodes: Mapping[str, Node]) -> list[CloudGroup]:
        found = {each["AutoScalingGroupName"]: each for each in (*self._tagged(), *self._by_name(list(self._named)))}
        missing = CloudGroupStatus(unsupported=f"{self._client.region} has no Auto Scaling group of that name")
        absent = [CloudGroup(metadata=Metadata(name), status=missing) for name in self._named if name not in found]
        return [*map(self._group, found.values()), *absent]

    def increase(self, group: NodeGroup, nodes: int) -> None:
        self._as_planned(group)
        self._set_size(group, group.size + nodes)

    def cancel(self, group: NodeGroup, nodes: int) -> None:
        """Below the number of its instances, AWS would choose one to terminate, whatever runs there."""
        activities = self._before_writing(self._activities, group.name)
        is_launching = any(_is_launch(each) and each["StatusCode"] not in _FINISHED for each in activities)
        instances = [each for each in self._as_planned(group)["Instances"] if _state(each) == "counted"]
        if is_launching or len(instances) > group.size - nodes:
            raise TryAgainError(f"{group.name} is launching an instance")
        self._set_size(group, group.size - nodes)

    def delete(self, group: NodeGroup, instances: Sequence[Instance], nodes: Mapping[str, Node]) -> None:
        for instance_id in (each.name.rpartition("/")[2] for each in instances):
            found = self._before_writing(self._instance, instance_id)
            if not any(each["AutoScalingGroupName"] == group.name and _state(each) == "counted" for each in found):
                raise TryAgainError(f"{instance_id} is leaving {group.name} already")
            asked = {"InstanceId": instance_id, "ShouldDecrementDesiredCapacity": True}
            self._client.write("terminate_instance_in_auto_scaling_group", **asked)

    def _set_size(self, group: NodeGroup, size: int) -> None:
        self._client.write(
            "set_desired_capacity", AutoScalingGroupName=group.name, DesiredCapacity=size, HonorCooldown=False
        )

    def _as_planned(self, group: NodeGroup) -> Data:
        """A size is set and not added to, so it must not undo what has happened since the plan."""
        found = self._before_writing(self._by_name, [group.name])
        if not found or found[0]["DesiredCapacity"] != group.size:
            raise TryAgainError(f"the size of {group.name} has changed")
        return found[0]

    @staticmethod
    def _before_writing(read: Callable[[T], list[Data]], what: T) -> list[Data]:
        try:
            return read(what)
        except RefusedError:
            raise
        except ClusterError as error:
            raise TryAgainError(str(error)) from error

    def _instance(self, instance_id: str) -> list[Data]:
        answer = self._client.get("autoscaling", "describe_auto_scaling_instances", InstanceIds=[instance_id])
        return list(answer["AutoScalingInstances"])

    def _describe(self, **parameters: object) -> list[Data]:
        action, pages = "describe_auto_scaling_groups", {"PageSize": _PAGE_SIZE}
        return list(self._client.list("autoscaling", action, "AutoScalingGroups", PaginationConfig=pages, **parameters))

    def _by_name(self, names: Sequence[str]) -> list[Data]:
        batches = (names[at : at + _MAX_NAMES] for at in range(0, len(names), _MAX_NAMES))
        return [group for batch in batches for group in self._describe(AutoScalingGroupNames=batch)]

    def _tagged(self) -> list[Data]:
        filters = [
            {"Name": f"tag:{key}", "Values": [value]} if value else {"Name": "tag-key", "Values": [key]}
            for key, value in self._tags.items()
        ]
        found = self._describe(Filters=filters[:_MAX_FILTERS]) if filters else []
        return [each for each in found if all(_has_tag(each, *tag) for tag in self._tags.items())]

    def _activities(self, name: str) -> list[Data]:
        """The newest first."""
        asked = {"AutoScalingGroupName": name, "MaxRecords": _RECENT_ACTIVITIES}
        found = self._client.get("autoscaling", "describe_scaling_activities", **asked)["Activities"]
        return sorted(found, key=lambda each: each["StartTime"], reverse=True)

    def _group(self, told: Data) -> CloudGroup:
        name, size, tags = told["AutoScalingGroupName"], told["DesiredCapacity"], _tags(told)
        template = self._templates.of(told, tags)
        instances = tuple(self._member(each, template) for each in told["Instances"] if _state(each) != "aside")
        warnings, failure = list(template.warnings), None
        try:
            if size > sum(not each.deleting for each in instances):
                failure = _launch_failure(self._activities(name))
        except RefusedError as error:
            warnings.append(f"a launch that fails is not noticed: {error}")
        own = Range(told["MinSize"], told["MaxSize"])
        least, most = self._named.get(name, own)
        if least < own.least or most > own.most:
            warnings.append(f"--nodes is narrowed to the bounds that AWS has for it, {own.least} to {own.most}")
        spec = CloudGroupSpec(
            *(size, max(least, own.least), min(most, own.most), template.node),
            options=tags_under(tags, "autoscaling-options"),
            zones=tuple(sorted(told["AvailabilityZones"])),
            gpu_label=AWS_GPU_LABEL,
        )
        status = CloudGroupStatus(instances, failure, _why_unsupported(told), tuple(warnings))
        return CloudGroup(metadata=Metadata(name), spec=spec, status=status)

    def _member(self, told: Data, template: GroupTemplate) -> CloudInstance:
        provider_id, name = f"aws:///{told['AvailabilityZone']}/{told['InstanceId']}", told.get("InstanceType")
        differs: Literal["", "outdated", "larger"] = ""
        if name and template.type_names and name not in template.type_names:
            differs = "outdated"
        elif name and template.least:
            differs = "larger"
            with suppress(RefusedError, LookupError):
                differs = "" if self._templates.instance_type(name).amounts == template.least.amounts else "larger"
        return CloudInstance(provider_id, instance_key(provider_id), _state(told) == "deleting", differs=differs)


def _tags(group: Data) -> dict[str, str]:
    return {each["Key"]: each.get("Value", "") for each in group.get("Tags", ())}


def _has_tag(group: Data, key: str, value: str) -> bool:
    found = _tags(group).get(key)
    return found is not None and value in ("", found)


def _state(instance: Data) -> Literal["counted", "deleting", "aside"]:
    state = instance["LifecycleState"]
    return "aside" if state.startswith(_SET_ASIDE) else "deleting" if state.startswith("Terminat") else "counted"


def _is_launch(activity: Data) -> bool:
    return not activity.get("Description", "").startswith(("Terminating", "Detaching", "Moving"))


def _launch_failure(activities: Sequence[Data]) -> LaunchFailure | None:
    """Where one zone or type is sold out the group goes on to its others, so only its last attempt counts."""
    launches = list(filter(_is_launch, activities))
    if not launches or any(each["StatusCode"] not in _FINISHED for each in launches):
        return None
    latest = [each for each in launches if (launches[0]["StartTime"] - each["StartTime"]).total_seconds() < 2]
    if failed := next((each for each in latest if each["StatusCode"] != "Successful"), None):
        message = " ".join((failed.get("StatusMessage") or failed["StatusCode"]).split())
        return LaunchFailure(message[:300], timestamp(failed["StartTime"].timestamp()))
    return None


def _why_unsupported(group: Data) -> str:
    overrides = ((group.get("MixedInstancesPolicy") or {}).get("LaunchTemplate") or {}).get("Overrides") or ()
    is_weighted = any((each.get("WeightedCapacity") or "1") != "1" for each in overrides)
    if is_weighted or group.get("DesiredCapacityType", "units") != "units":
        return "its desired capacity is weighted, and so is no number of nodes"
    return "it is being deleted" if group.get("Status", "").startswith("Delete") else ""
