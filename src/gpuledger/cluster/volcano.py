"""Volcano's jobs and queues. Its PodGroup is in `scheduling`."""

from collections.abc import Mapping
from typing import ClassVar

from gpuledger.cluster.controllers import Count
from gpuledger.cluster.meta import EMPTY, Object, Part
from gpuledger.cluster.pods import PodTemplate
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.scheduling import NetworkTopology
from gpuledger.cluster.storage import Phase

SCHEDULER = "volcano"
# The first is what users write, and the second what Volcano's own controller does.
QUEUE_ANNOTATIONS = ("scheduling.volcano.sh/queue-name", "volcano.sh/queue-name")


class PartitionPolicy(Part, frozen=True):
    network_topology: NetworkTopology | None = None


class VolcanoTask(Part, frozen=True):
    name: str = ""
    replicas: Count = 0
    min_available: Count | None = None
    template: PodTemplate | None = None
    partition_policy: PartitionPolicy = PartitionPolicy()


class VolcanoVolume(Part, frozen=True):
    # Empty for a claim that Volcano is still to create.
    volume_claim_name: str = ""


class VolcanoJobSpec(Part, frozen=True):
    min_available: Count = 0
    volumes: tuple[VolcanoVolume, ...] = ()
    tasks: tuple[VolcanoTask, ...] = ()
    scheduler_name: str = SCHEDULER
    queue: str = "default"
    priority_class_name: str = ""
    network_topology: NetworkTopology | None = None


class VolcanoJobStatus(Part, frozen=True):
    state: Phase = Phase()
    succeeded: int = 0


class VolcanoJob(Object, frozen=True, kw_only=True, tag="Job"):
    VERSIONS: ClassVar[tuple[str, ...]] = ("batch.volcano.sh/v1alpha1",)

    spec: VolcanoJobSpec = VolcanoJobSpec()
    status: VolcanoJobStatus = VolcanoJobStatus()


class Guarantee(Part, frozen=True):
    resource: Mapping[str, Quantity] = EMPTY


class VolcanoQueueSpec(Part, frozen=True):
    guarantee: Guarantee = Guarantee()
    capability: Mapping[str, Quantity] = EMPTY
    deserved: Mapping[str, Quantity] = EMPTY
    parent: str = ""


class VolcanoQueueStatus(Part, frozen=True):
    state: str = "Open"
    allocated: Mapping[str, Quantity] = EMPTY


class VolcanoQueue(Object, frozen=True, kw_only=True, tag="Queue"):
    VERSIONS: ClassVar[tuple[str, ...]] = ("scheduling.volcano.sh/v1beta1",)
    NAMESPACED: ClassVar[bool] = False

    spec: VolcanoQueueSpec = VolcanoQueueSpec()
    status: VolcanoQueueStatus = VolcanoQueueStatus()
