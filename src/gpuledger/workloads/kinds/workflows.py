"""Argo's Workflows, as the pods of their widest step: the most GPUs that can be in use at one moment.

A step with a `when` is taken to run.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import TypeAlias

from msgspec.structs import replace

from gpuledger.cluster.argo import (
    ClusterWorkflowTemplate,
    StepTemplate,
    TemplateRef,
    Workflow,
    WorkflowSpec,
    WorkflowStep,
    WorkflowTemplate,
)
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod, PodSpec
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.taints import Toleration
from gpuledger.errors import InputError
from gpuledger.workloads.kinds.base import Role, UnknownPodsError, WorkloadKind, role_of
from gpuledger.workloads.overlay import overlay

# How many pods of each template run at once.
_Width: TypeAlias = Counter[str]
_MAX_DEPTH = 50
_MAX_CHOICES = 20_000
_MAX_GPU_TASKS = 300
PATCHES_PLACEMENT = re.compile(r"resources|resourceClaims|nodeSelector|affinity|tolerations|runtimeClass|^\s*\{\{")


class Workflows(WorkloadKind):
    types = (Workflow,)
    needs = (WorkflowTemplate, ClusterWorkflowTemplate)

    def roles(self, obj: Workflow, snapshot: Snapshot) -> tuple[int, list[Role]]:
        steps = _Steps(obj, snapshot)
        return 1, [Role(name, steps.pods[name], count) for name, count in steps.widest().items()]

    def hidden_constraint(self, obj: Workflow, snapshot: Snapshot) -> str:
        steps = _Steps(obj, snapshot)
        widest = [steps.pods[name].spec for name in steps.widest()]
        if steps.unresolved:
            return f"a parameter that says where its step {steps.unresolved[0]} runs"
        for name, pod in steps.pods.items():
            if steps.devices[name] and not any(_covers(each, pod.spec) for each in widest):
                return f"its step {name}, which needs other nodes than its widest step does"
        return ""

    def other_steps(self, obj: Workflow, snapshot: Snapshot) -> list[Role]:
        steps = _Steps(obj, snapshot)
        widest = steps.widest()
        return [Role(name, pod, 1) for name, pod in steps.pods.items() if not (steps.devices[name] or name in widest)]

    def is_suspended(self, obj: Workflow) -> bool:
        return obj.spec.suspend

    def is_finished(self, obj: Workflow) -> bool:
        return obj.status.phase in ("Succeeded", "Failed", "Error")


class _Steps:
    def __init__(self, workflow: Workflow, snapshot: Snapshot) -> None:
        self._workflow, self._snapshot = workflow, snapshot
        spec = workflow.spec
        self._spec = overlay(self._library(spec.workflow_template_ref), spec) if spec.workflow_template_ref else spec
        self.pods: dict[str, Pod] = {}
        self.devices: dict[str, Exact] = {}
        # The templates whose pods lack a part, because it is an expression that Argo fills in.
        self.unresolved: list[str] = []
        # By the id of a template; None while it is being worked out.
        self._widths: dict[int, _Width | None] = {}
        self._depth = 0

    def widest(self) -> _Width:
        spec = self._spec
        if not spec.entrypoint:
            raise InputError(f"Workflow {self._workflow.ref} has no entrypoint")
        widths = [self._of_step(WorkflowStep(template=name), spec) for name in (spec.entrypoint, spec.on_exit) if name]
        self._check_hooks(spec.hooks.values(), spec)
        return self._at_most(max(widths, key=self._weight), spec.parallelism)

    def _check_hooks(self, hooks: Iterable[WorkflowStep], scope: WorkflowSpec) -> None:
        if any(self._weight(self._of_step(each, scope))[0] for each in hooks):
            raise UnknownPodsError("a hook of it asks for GPUs, and may run beside other steps")

    def _weight(self, width: _Width) -> tuple[Exact, int]:
        return sum(self.devices[name] * count for name, count in width.items()), width.total()

    def _at_most(self, width: _Width, parallelism: int) -> _Width:
        kept: _Width = Counter()
        for name in sorted(width, key=lambda name: -self.devices[name]) if parallelism else ():
            kept[name] = min(width[name], parallelism - kept.total())
        return +kept if parallelism else width

    def _library(self, ref: TemplateRef) -> WorkflowSpec:
        found = (
            self._snapshot.table(ClusterWorkflowTemplate).get(ref.name)
            if ref.cluster_scope
            else self._snapshot.table(WorkflowTemplate).get(Ref(self._workflow.metadata.namespace, ref.name))
        )
        if found is None:
            raise UnknownPodsError(
                f"its {'Cluster' if ref.cluster_scope else ''}WorkflowTemplate {ref.name} was not found"
            )
        return found.spec

    def _of_step(self, step: WorkflowStep, scope: WorkflowSpec) -> _Width:
        self._check_hooks(
            [*step.hooks.values(), *([WorkflowStep(template=step.on_exit)] if step.on_exit else [])], scope
        )
        name, template = step.template or step.name, step.inline
        if step.template_ref:
            name, scope = step.template_ref.template, self._library(step.template_ref)
        template = template or next((each for each in scope.templates if each.name == name), None)
        if template is None:
            raise UnknownPodsError(f"its template {name} was not found")
        if id(template) not in self._widths and self._depth < _MAX_DEPTH:
            self._widths[id(template)], self._depth = None, self._depth + 1
            self._widths[id(template)] = self._of_template(name, template, scope)
            self._depth -= 1
        if (width := self._widths.get(id(template))) is None:
            raise UnknownPodsError(f"its template {name} calls itself, or is nested too deeply")
        if (copies := _copies(step)) is None and self._weight(width)[0]:
            raise UnknownPodsError(f"how often its step {step.name} runs is known only once it has started")
        return +Counter({key: count * (1 if copies is None else copies) for key, count in width.items()})

    def _of_template(self, name: str, template: StepTemplate, scope: WorkflowSpec) -> _Width:
        if template.resource.action in ("create", "apply"):
            raise UnknownPodsError(f"its template {name} creates an object, which may have pods of its own")
        if template.container or template.script or template.container_set.containers:
            return Counter([self._add_pod(name, overlay(self._spec.template_defaults, template))])
        groups = [[self._of_step(step, scope) for step in group] for group in template.steps]
        groups += [self._side_by_side(template.dag.tasks, scope)]
        # The limit is on steps, each of which may be several pods.
        is_heavy = any(self._weight(each)[0] for group in groups for each in group)
        if template.parallelism and is_heavy and any(each.total() > 1 for each in self._children(template, scope)):
            raise UnknownPodsError(f"its template {name} limits the parallelism of nested steps")
        return max((self._at_most(sum(each, Counter()), template.parallelism) for each in groups), key=self._weight)

    def _children(self, template: StepTemplate, scope: WorkflowSpec) -> list[_Width]:
        """One run of each of its steps."""
        steps = (*(step for group in template.steps for step in group), *template.dag.tasks)
        return [
            self._of_step(replace(each, with_items=None, with_sequence=None, with_param=""), scope) for each in steps
        ]

    def _side_by_side(self, tasks: Sequence[WorkflowStep], scope: WorkflowSpec) -> list[_Width]:
        """The heaviest set of a DAG's tasks of which none waits for another."""
        widths = {task.name: self._of_step(task, scope) for task in tasks}
        weights = {name: self._weight(width)[0] for name, width in widths.items()}
        heavy = [name for name, weight in weights.items() if weight]
        if len(heavy) > _MAX_GPU_TASKS:
            raise UnknownPodsError(f"a DAG of it has more than the limit of {_MAX_GPU_TASKS} tasks with GPUs")
        needs = {task.name: _dependencies(task) for task in tasks}
        before = {name: _ancestors(name, needs) for name in heavy}

        @cache
        def best(names: tuple[str, ...]) -> tuple[str, ...]:
            if best.cache_info().currsize > _MAX_CHOICES:
                raise UnknownPodsError("a DAG of it is too tangled to find its widest step")
            if not names:
                return ()
            first, rest = names[0], names[1:]
            beside = tuple(each for each in rest if each not in before[first] and first not in before[each])
            choices = [(first, *best(beside)), *([best(rest)] if beside != rest else [])]
            return max(choices, key=lambda chosen: sum(weights[each] for each in chosen))

        return [widths[name] for name in best(tuple(heavy)) or [each for each in needs if not needs[each]]]

    def _add_pod(self, name: str, template: StepTemplate) -> str:
        spec = self._spec
        if any(PATCHES_PLACEMENT.search(each) for each in (spec.pod_spec_patch, template.pod_spec_patch)):
            raise UnknownPodsError(f"a podSpecPatch changes what its template {name} asks for")
        main = [each for each in (template.container, template.script, *template.container_set.containers) if each]
        mounted = {
            it.name for each in (*main, *template.sidecars, *template.init_containers) for it in each.volume_mounts
        }
        mounted |= {each.name for each in template.container_set.volume_mounts}
        volumes = {each.name: each for each in (*spec.volumes, *template.volumes) if each.name in mounted}
        pod = PodSpec(
            containers=(*main, *template.sidecars),
            init_containers=template.init_containers,
            volumes=tuple(volumes.values()),
            node_selector=template.node_selector or spec.node_selector,
            affinity=template.affinity or spec.affinity or PodSpec().affinity,
            tolerations=template.tolerations or spec.tolerations,
            resource_claims=template.resource_claims or spec.resource_claims,
            scheduler_name=template.scheduler_name or spec.scheduler_name,
            priority_class_name=template.priority_class_name or spec.pod_priority_class_name,
        )
        devices = len(pod.resource_claims) + sum(n for key, n in pod.effective_requests().items() if "/" in key)
        if devices and template.daemon:
            raise UnknownPodsError(f"its template {name} is a daemon, which holds its GPUs beside later steps")
        name = f"{name}-{len(self.pods)}" if name in self.pods else name
        metadata, self.devices[name] = overlay(spec.pod_metadata, template.metadata), devices
        if (known := _without_expressions(pod)) != pod:
            self.unresolved.append(name)
        self.pods[name] = role_of(self._workflow, name, known, 1, metadata.labels, metadata.annotations).pod
        return name


def _copies(step: WorkflowStep) -> int | None:
    if step.with_items is not None:
        return len(step.with_items)
    if (sequence := step.with_sequence) is None:
        return None if step.with_param else 1
    try:
        if sequence.count is not None:
            return max(0, int(sequence.count))
        return abs(int(sequence.end or 0) - int(sequence.start or 0)) + 1
    except ValueError:
        return None


def _dependencies(task: WorkflowStep) -> set[str]:
    """Where any one of several tasks may let it start, it is sure to wait for none of them."""
    named = {each.partition(".")[0] for each in re.findall(r"[\w.-]+", task.depends)}
    return {*task.dependencies, *(() if "||" in task.depends and len(named) > 1 else named)}


def _ancestors(name: str, needs: Mapping[str, set[str]]) -> set[str]:
    found, todo = set[str](), [name]
    while todo:
        new = needs.get(todo.pop(), set()) - found
        found |= new
        todo += new
    return found


def _without_expressions(pod: PodSpec) -> PodSpec:
    """Less constrained, so that a no still holds."""

    def is_known(part: object) -> bool:
        return "{{" not in repr(part)

    return replace(
        pod,
        node_selector={key: value for key, value in pod.node_selector.items() if is_known(key + value)},
        affinity=pod.affinity if is_known(pod.affinity) else PodSpec().affinity,
        tolerations=pod.tolerations if is_known(pod.tolerations) else (Toleration(operator="Exists"),),
        volumes=tuple(each for each in pod.volumes if is_known(each.persistent_volume_claim)),
        scheduler_name=pod.scheduler_name if is_known(pod.scheduler_name) else "",
        priority_class_name=pod.priority_class_name if is_known(pod.priority_class_name) else "",
    )


def _covers(large: PodSpec, small: PodSpec) -> bool:
    """Whether room for the first is room for the second."""
    room = large.effective_requests()
    alike = ("node_selector", "affinity", "tolerations", "resource_claims")
    return all(getattr(large, name) == getattr(small, name) for name in alike) and all(
        amount <= room.get(name, 0) for name, amount in small.effective_requests().items()
    )
