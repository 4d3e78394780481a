"""Pods, pod templates and PodGroups, and the effective request of a pod."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec import field

from gpuledger.cluster.affinity import Affinity, Spread
from gpuledger.cluster.meta import EMPTY, Condition, Metadata, Object, Part, condition
from gpuledger.cluster.quantity import Exact, Quantity
from gpuledger.cluster.storage import Named, Volume
from gpuledger.cluster.taints import Toleration

# With these a pod asks its scheduler for a part of a card, and names no resource.
FRACTION_ANNOTATIONS = ("gpu-fraction", "gpu-memory")


class ContainerClaim(Part, frozen=True):
    name: str = ""
    request: str = ""


class Resources(Part, frozen=True):
    limits: Mapping[str, Quantity] = EMPTY
    requests: Mapping[str, Quantity] = EMPTY
    claims: tuple[ContainerClaim, ...] = ()


class Port(Part, frozen=True, rename={"container_port": "containerPort", "host_port": "hostPort", "host_ip": "hostIP"}):
    container_port: int = 0
    host_port: int = 0
    host_ip: str = ""
    protocol: str = "TCP"


class RestartRule(Part, frozen=True):
    action: str = ""


class Mount(Part, frozen=True):
    bind_mount_options: tuple[str, ...] = ()


class Container(Part, frozen=True):
    ports: tuple[Port, ...] = ()
    resources: Resources = Resources()
    restart_policy: str = ""
    name: str = ""
    restart_policy_rules: tuple[RestartRule, ...] = ()
    volume_mounts: tuple[Mount, ...] = ()

    @property
    def requests(self) -> Mapping[str, Quantity]:
        """A missing request defaults to the limit. The API server does that for pods, but not for templates."""
        return {**self.resources.limits, **self.resources.requests}


class PodClaim(Part, frozen=True):
    """An entry of `resourceClaims` or, with no template name, of `resourceClaimStatuses`."""

    name: str = ""
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class SchedulingGroup(Part, frozen=True):
    pod_group_name: str = ""


class PodSpec(Part, frozen=True):
    node_name: str = ""
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    overhead: Mapping[str, Quantity] = EMPTY
    resource_claims: tuple[PodClaim, ...] = ()
    scheduling_group: SchedulingGroup = SchedulingGroup()
    resources: Resources | None = None
    scheduling_gates: tuple[Named, ...] = ()
    node_selector: Mapping[str, str] = EMPTY
    affinity: Affinity = Affinity()
    topology_spread_constraints: tuple[Spread, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    host_network: bool = False
    host_users: bool = True
    volumes: tuple[Volume, ...] = ()
    scheduler_name: str = ""
    priority: int | None = None
    priority_class_name: str = ""
    preemption_policy: str = ""
    termination_grace_period_seconds: int = 30
    runtime_class_name: str = ""
    active_deadline_seconds: int | None = None

    def names_extended_resource(self) -> bool:
        """A quick test that lets the many pods with only CPU and memory be passed over."""
        for container in self.containers + self.init_containers:
            resources = container.resources
            if "/" in "".join(resources.limits) or "/" in "".join(resources.requests):
                return True
        return "/" in "".join(self.overhead)

    def needed_features(self) -> list[str]:
        """What a node has to declare in its status to run the pod."""
        containers = self.containers + self.init_containers
        needs = {
            "RestartAllContainersOnContainerExits": any(
                rule.action == "RestartAllContainers" for each in containers for rule in each.restart_policy_rules
            ),
            "UserNamespacesHostNetworkSupport": self.host_network and not self.host_users,
            "VolumeBindMountOptions": any(
                mount.bind_mount_options for each in containers for mount in each.volume_mounts
            ),
        }
        return [name for name, is_needed in needs.items() if is_needed]

    def effective_requests(self) -> dict[str, Exact]:
        """The most of each resource that the pod needs at any moment of its life."""
        steady: dict[str, Exact] = {}
        peak: dict[str, Exact] = {}
        for container in self.init_containers:
            for name, amount in container.requests.items():
                # Here `steady` holds only the sidecars that start before this container.
                needed = steady.get(name, 0) + amount.value
                peak[name] = max(peak.get(name, 0), needed)
                if container.restart_policy == "Always":
                    steady[name] = needed
        for container in self.containers:
            for name, amount in container.requests.items():
                # Adding even 0 to a Fraction is slow.
                steady[name] = steady[name] + amount.value if name in steady else amount.value
        for name, needed in peak.items():
            steady[name] = max(steady.get(name, 0), needed)
        if self.resources:
            # Kubernetes takes only CPU, memory and huge pages at the level of the pod.
            limits = {name: amount for name, amount in self.resources.limits.items() if name not in steady}
            steady |= {
                name: amount.value
                for name, amount in (limits | dict(self.resources.requests)).items()
                if "/" not in name
            }
        for name, amount in self.overhead.items():
            steady[name] = steady.get(name, 0) + amount.value
        return steady


class RequestMapping(Part, frozen=True):
    resource_name: str = ""


class ExtendedClaimStatus(Part, frozen=True):
    resource_claim_name: str = ""
    request_mappings: tuple[RequestMapping, ...] = ()


class DeviceHealth(Part, frozen=True):
    resource_id: str = field(default="", name="resourceID")
    health: str = ""


class ResourceHealth(Part, frozen=True):
    # An extended resource, or `claim:NAME/REQUEST`.
    name: str = ""
    resources: tuple[DeviceHealth, ...] = ()


class InUse(Part, frozen=True):
    requests: Mapping[str, Quantity] = EMPTY


class ContainerStatus(Part, frozen=True):
    name: str = ""
    # During a resize, what the kubelet has granted and what is in force may both differ from the spec.
    allocated_resources: Mapping[str, Quantity] = EMPTY
    resources: InUse = InUse()
    allocated_resources_status: tuple[ResourceHealth, ...] = ()


class ClaimedAmount(Part, frozen=True):
    name: str = ""
    quantity: Quantity | None = None
    per_pod: Quantity | None = None
    per_container: Quantity | None = None


class ClaimedResources(Part, frozen=True):
    """The CPU and memory that come with a claim's devices. Kubernetes 1.36 has only `resources`."""

    containers: tuple[str, ...] = ()
    resources: Mapping[str, Quantity] = EMPTY
    mapping: tuple[ClaimedAmount, ...] = ()
    overhead: tuple[ClaimedAmount, ...] = ()


class PodStatus(Part, frozen=True):
    phase: str = ""
    resource_claim_statuses: tuple[PodClaim, ...] = ()
    extended_resource_claim_status: ExtendedClaimStatus = ExtendedClaimStatus()
    conditions: tuple[Condition, ...] = ()
    start_time: str = ""
    nominated_node_name: str = ""
    pod_ip: str = field(default="", name="podIP")
    host_ip: str = field(default="", name="hostIP")
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    allocated_resources: Mapping[str, Quantity] = EMPTY
    resources: InUse = InUse()
    node_allocatable_resource_claim_statuses: tuple[ClaimedResources, ...] = ()


class Pod(Object, frozen=True, kw_only=True):
    spec: PodSpec
    status: PodStatus = PodStatus()

    @property
    def finished(self) -> bool:
        """A terminating pod is not finished: it holds what it has until it is gone."""
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def asks_for_fraction(self) -> bool:
        notes = self.metadata.annotations
        return FRACTION_ANNOTATIONS[0] in notes or FRACTION_ANNOTATIONS[1] in notes

    @property
    def names_another_scheduler(self) -> bool:
        """Than kube-scheduler."""
        return self.spec.scheduler_name not in ("", "default-scheduler")

    def may_use_devices(self) -> bool:
        return bool(self.spec.resource_claims) or self.spec.names_extended_resource() or self.asks_for_fraction

    @property
    def ready(self) -> bool:
        found = condition(self.status.conditions, "Ready")
        return found is not None and found.is_true


class EnvVar(Part, frozen=True):
    name: str = ""
    value: str = ""


class TemplateContainer(Container, frozen=True):
    """These fields say how a model server is set up. They may be secret, and are not read for each running pod."""

    image: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[EnvVar, ...] = ()


class TemplatePodSpec(PodSpec, frozen=True):
    containers: tuple[TemplateContainer, ...] = ()


class PodTemplate(Part, frozen=True):
    spec: TemplatePodSpec
    metadata: Metadata = Metadata()


class GangPolicy(Part, frozen=True):
    min_count: int = 0


class GroupPolicy(Part, frozen=True):
    gang: GangPolicy = GangPolicy()


class TopologyKey(Part, frozen=True):
    key: str = ""


class GroupConstraints(Part, frozen=True):
    topology: tuple[TopologyKey, ...] = ()


class PodGroupSpec(Part, frozen=True):
    resource_claims: tuple[PodClaim, ...] = ()
    scheduling_policy: GroupPolicy = GroupPolicy()
    scheduling_constraints: GroupConstraints = GroupConstraints()
    priority_class_name: str = ""
    priority: int | None = None
    # `{all: {}}` or `{single: {}}`; in v1alpha2, PodGroup or Pod.
    disruption_mode: str | dict[str, dict[str, str]] = ""
    parent_composite_pod_group_name: str = ""


class PodGroupStatus(Part, frozen=True):
    resource_claim_statuses: tuple[PodClaim, ...] = ()


class PodGroup(Object, frozen=True, kw_only=True):
    """Kubernetes' own PodGroup. Other projects have kinds of the same name in other API groups."""

    VERSIONS: ClassVar[tuple[str, ...]] = tuple(
        f"scheduling.k8s.io/{version}" for version in ("v1", "v1beta1", "v1alpha3", "v1alpha2", "v1alpha1")
    )

    spec: PodGroupSpec = PodGroupSpec()
    status: PodGroupStatus = PodGroupStatus()
