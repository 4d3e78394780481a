"""RayClusters, and the RayJobs and RayServices that make one. A cluster's gang is its head and each group's minimum."""

from msgspec.structs import replace

from gpuledger.cluster import ray
from gpuledger.cluster.meta import EMPTY, Object, Ref
from gpuledger.cluster.pods import Container, Pod, PodSpec
from gpuledger.cluster.ray import RayCluster, RayClusterSpec, RayJob, RayService, WorkerGroup
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.workloads.gang import Gang, GangKey, Subgroup, sorted_by, stated_topology
from gpuledger.workloads.kinds.base import Role, Rollout, WorkloadKind, role, role_of
from gpuledger.workloads.kinds.volcano import in_volcano_queue
from gpuledger.workloads.overlay import container_of, with_container

_CLUSTER, _GROUP, _TYPE = "ray.io/cluster", "ray.io/group", "ray.io/node-type"
_HEAD_GROUP = "headgroup"
_VOLCANO_QUEUE = "volcano.sh/queue-name"
_AUTOSCALER = container_of("autoscaler", {}, {"cpu": "500m", "memory": "512Mi"})
_SUBMITTER = container_of("ray-job-submitter", {"cpu": "500m", "memory": "200Mi"}, {"cpu": "1", "memory": "1Gi"})


class RayWorkloads(WorkloadKind):
    types = ray.KINDS
    varying_labels = ("worker-group-replica-name", "worker-group-replica-index", "replica-host-index")

    def roles(self, obj: RayCluster | RayJob | RayService, snapshot: Snapshot) -> tuple[int, list[Role]]:
        queue = obj.metadata.labels.get(_VOLCANO_QUEUE, "")
        if not isinstance(obj, RayJob):
            roles = _roles(obj, obj.spec if isinstance(obj, RayCluster) else obj.spec.ray_cluster_config)
            return 1, in_volcano_queue(roles, queue, snapshot)
        spec = obj.spec
        sidecars = [_SUBMITTER] if spec.submission_mode == "SidecarMode" else []
        roles = _roles(obj, spec.ray_cluster_spec, *sidecars) if spec.ray_cluster_spec else []
        if spec.submission_mode == "K8sJobMode" and spec.submitter_pod_template:
            roles.append(role(obj, "submitter", spec.submitter_pod_template, 1))
        elif spec.submission_mode == "K8sJobMode":
            roles.append(role_of(obj, "submitter", PodSpec(containers=(_SUBMITTER,)), 1, EMPTY, EMPTY))
        return 1, in_volcano_queue(roles, queue, snapshot)

    def is_suspended(self, obj: RayCluster | RayJob | RayService) -> bool:
        return obj.spec.suspend or (isinstance(obj, RayService) and obj.spec.ray_cluster_config.suspend)

    def is_finished(self, obj: RayCluster | RayJob | RayService) -> bool:
        return isinstance(obj, RayJob) and obj.status.job_deployment_status in ("Complete", "Failed")

    def keeps_pods(self, obj: RayCluster | RayJob | RayService) -> bool:
        return isinstance(obj, RayCluster)

    def rollout(self, obj: RayCluster | RayJob | RayService, replicas: int) -> Rollout | None:
        """A service brings up a whole second cluster before it lets the first go."""
        is_doubled = isinstance(obj, RayService) and obj.spec.upgrade_strategy.type == "NewCluster"
        return Rollout(replicas, 0) if is_doubled else None

    def gang_key(self, snapshot: Snapshot, pod: Pod) -> GangKey | None:
        owner = pod.metadata.owner
        if owner and owner.kind == "RayCluster":
            return GangKey("RayCluster", Ref(pod.metadata.namespace, owner.name))
        return None

    def read_gang(self, snapshot: Snapshot, gang: Gang, succeeded: list[Pod]) -> None:
        cluster = snapshot.table(RayCluster).get(gang.key.ref)
        if cluster is None or cluster.spec.head_group_spec.template is None:
            gang.note_absent(snapshot)
            return
        least = {_HEAD_GROUP: 1}
        for group in cluster.spec.worker_group_specs:
            least[group.group_name] = min(_replicas(group), group.min_replicas or _replicas(group)) * group.num_of_hosts
        pods, gang.succeeded = sorted_by(gang.pods, _GROUP), 0
        children = [Subgroup(count, pods=pods.pop(name, [])) for name, count in least.items()]
        for child in (each for each in children if each.pods):
            child.topology = stated_topology(child.pods[0].metadata.annotations)
        gang.root = Subgroup(0, len(children), [pod for others in pods.values() for pod in others], children)


def _replicas(group: WorkerGroup) -> int:
    return 0 if group.suspend else max(group.min_replicas, min(group.replicas, group.max_replicas))


def _roles(obj: Object, spec: RayClusterSpec, *sidecars: Container) -> list[Role]:
    labels = {_CLUSTER: obj.metadata.name if isinstance(obj, RayCluster) else f"{obj.metadata.name} (new)"}
    head = role(obj, "head", spec.head_group_spec.template, 1, labels | {_GROUP: _HEAD_GROUP, _TYPE: "head"})
    if spec.enable_in_tree_autoscaling:
        sidecars += (replace(_AUTOSCALER, resources=spec.autoscaler_options.resources or _AUTOSCALER.resources),)
    for sidecar in sidecars:
        head = head._replace(pod=replace(head.pod, spec=with_container(head.pod.spec, sidecar)))
    workers = [
        role(
            obj,
            f"{group.group_name}-worker",
            group.template,
            _replicas(group) * group.num_of_hosts,
            labels | {_GROUP: group.group_name, _TYPE: "worker"},
        )
        for group in spec.worker_group_specs
    ]
    return [head, *workers]
