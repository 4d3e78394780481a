"""KubeRay's clusters, jobs and services."""

from typing import ClassVar

from gpuledger.cluster.controllers import Count
from gpuledger.cluster.meta import Object, Part
from gpuledger.cluster.pods import PodTemplate, Resources


class HeadGroup(Part, frozen=True):
    template: PodTemplate | None = None


class WorkerGroup(Part, frozen=True):
    group_name: str = ""
    template: PodTemplate | None = None
    replicas: Count = 0
    min_replicas: Count = 0
    max_replicas: Count = 2**31 - 1
    num_of_hosts: Count = 1
    suspend: bool = False


class AutoscalerOptions(Part, frozen=True):
    resources: Resources | None = None


class RayClusterSpec(Part, frozen=True):
    head_group_spec: HeadGroup = HeadGroup()
    worker_group_specs: tuple[WorkerGroup, ...] = ()
    enable_in_tree_autoscaling: bool = False
    autoscaler_options: AutoscalerOptions = AutoscalerOptions()
    suspend: bool = False


class RayObject(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("ray.io/v1", "ray.io/v1alpha1")


class RayCluster(RayObject, frozen=True, kw_only=True):
    spec: RayClusterSpec = RayClusterSpec()


class RayJobSpec(Part, frozen=True):
    # None for a job that runs on a cluster which exists.
    ray_cluster_spec: RayClusterSpec | None = None
    submission_mode: str = "K8sJobMode"
    submitter_pod_template: PodTemplate | None = None
    suspend: bool = False


class RayJobStatus(Part, frozen=True):
    job_deployment_status: str = ""


class RayJob(RayObject, frozen=True, kw_only=True):
    spec: RayJobSpec = RayJobSpec()
    status: RayJobStatus = RayJobStatus()


class UpgradeStrategy(Part, frozen=True):
    type: str = "NewCluster"


class RayServiceSpec(Part, frozen=True):
    ray_cluster_config: RayClusterSpec = RayClusterSpec()
    upgrade_strategy: UpgradeStrategy = UpgradeStrategy()
    suspend: bool = False


class RayService(RayObject, frozen=True, kw_only=True):
    spec: RayServiceSpec = RayServiceSpec()


KINDS: tuple[type[Object], ...] = (RayCluster, RayJob, RayService)
