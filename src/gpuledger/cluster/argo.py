"""Argo's Workflows and their templates."""

from collections.abc import Mapping
from typing import Any, ClassVar

from gpuledger.cluster.affinity import Affinity
from gpuledger.cluster.controllers import Count
from gpuledger.cluster.meta import EMPTY, Metadata, Object, Part
from gpuledger.cluster.pods import Container, Mount, PodClaim
from gpuledger.cluster.storage import Phase, Volume
from gpuledger.cluster.taints import Toleration


class TemplateRef(Part, frozen=True):
    name: str = ""
    template: str = ""
    cluster_scope: bool = False


class StepSequence(Part, frozen=True):
    """A bound may be an expression."""

    count: str | int | None = None
    start: str | int | None = None
    end: str | int | None = None


class WorkflowStep(Part, frozen=True):
    """A step, or a task of a DAG."""

    name: str = ""
    template: str = ""
    template_ref: TemplateRef | None = None
    inline: "StepTemplate | None" = None
    with_items: tuple[Any, ...] | None = None
    with_sequence: StepSequence | None = None
    with_param: str = ""
    dependencies: tuple[str, ...] = ()
    depends: str = ""
    on_exit: str = ""
    hooks: "Mapping[str, WorkflowStep]" = EMPTY


class Dag(Part, frozen=True):
    tasks: tuple[WorkflowStep, ...] = ()


class StepMount(Mount, frozen=True):
    name: str = ""


class StepContainer(Container, frozen=True):
    """A pod gets only the volumes that its containers mount."""

    volume_mounts: tuple[StepMount, ...] = ()


class ContainerSet(Part, frozen=True):
    containers: tuple[StepContainer, ...] = ()
    volume_mounts: tuple[StepMount, ...] = ()


class ResourceAction(Part, frozen=True):
    action: str = ""


class StepPlacement(Part, frozen=True):
    """What a Workflow says of all its pods, and a template of its own."""

    node_selector: Mapping[str, str] = EMPTY
    affinity: Affinity | None = None
    tolerations: tuple[Toleration, ...] = ()
    scheduler_name: str = ""
    resource_claims: tuple[PodClaim, ...] = ()
    volumes: tuple[Volume, ...] = ()
    pod_spec_patch: str = ""
    parallelism: Count = 0


class StepTemplate(StepPlacement, frozen=True):
    name: str = ""
    metadata: Metadata = Metadata()
    priority_class_name: str = ""
    daemon: bool = False
    container: StepContainer | None = None
    script: StepContainer | None = None
    container_set: ContainerSet = ContainerSet()
    init_containers: tuple[StepContainer, ...] = ()
    sidecars: tuple[StepContainer, ...] = ()
    resource: ResourceAction = ResourceAction()
    steps: tuple[tuple[WorkflowStep, ...], ...] = ()
    dag: Dag = Dag()


class WorkflowSpec(StepPlacement, frozen=True):
    entrypoint: str = ""
    hooks: Mapping[str, WorkflowStep] = EMPTY
    pod_metadata: Metadata = Metadata()
    on_exit: str = ""
    templates: tuple[StepTemplate, ...] = ()
    template_defaults: StepTemplate = StepTemplate()
    workflow_template_ref: TemplateRef | None = None
    pod_priority_class_name: str = ""
    suspend: bool = False


class ArgoObject(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("argoproj.io/v1alpha1",)

    spec: WorkflowSpec = WorkflowSpec()


class Workflow(ArgoObject, frozen=True, kw_only=True):
    status: Phase = Phase()


class WorkflowTemplate(ArgoObject, frozen=True):
    pass


class ClusterWorkflowTemplate(ArgoObject, frozen=True):
    NAMESPACED: ClassVar[bool] = False
