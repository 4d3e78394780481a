"""The webhook's answers. They are worked out beside the worker, so that no pass keeps `kubectl apply` waiting.

That is safe because the snapshot is only looked into by name, and its objects never change. `kubectl apply` of one file
can outrun the watches, so nothing is refused or called missing before the API server has been asked.
"""

from collections import ChainMap
from contextlib import suppress
from typing import NamedTuple

from gpuledger.cluster.claims import ResourceClaimTemplate
from gpuledger.cluster.controllers import JobSet
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.trainjobs import Runtime, TrainJob
from gpuledger.connect.api_objects import Reader
from gpuledger.errors import ClusterError
from gpuledger.training.feasibility import ClaimSources
from gpuledger.training.frozen import belongs_to, copy_ref, thaw
from gpuledger.training.rules import dra_fields, merge_checked, refuse_dra, update_problems
from gpuledger.workloads.shapes import WorkloadShape
from gpuledger.workloads.train_checks import read_job, read_runtime
from gpuledger.workloads.train_specs import MANAGER, InvalidError, refuse
from gpuledger.workloads.trainjob import Merged, no_such_runtime, runtime_named, stored_runtime


class Accepted(NamedTuple):
    warnings: tuple[str, ...] = ()
    # The pods to look ahead for, and their claims.
    ahead: tuple[WorkloadShape, ClaimSources] | None = None


class Admission:
    def __init__(self, snapshot: Snapshot, reader: Reader, *, allows_dra: bool) -> None:
        self._snapshot = snapshot
        self._reader = reader
        self._allows_dra = allows_dra

    def review(self, new: TrainJob | Runtime, old: TrainJob | Runtime | None) -> Accepted:
        """Raises InvalidError to refuse. Labels, finalizers and suspending are never refused."""
        if new.metadata.deletion_timestamp or (old and {**old.spec, "suspend": 0} == {**new.spec, "suspend": 0}):
            return Accepted()
        if isinstance(new, Runtime):
            read_runtime(new)
            return Accepted()
        spec, data = read_job(new)
        used_dra = False
        if isinstance(old, TrainJob):
            try:
                old_spec, old_data = read_job(old)
            except InvalidError:
                pass  # It came in while no webhook answered, and this mends it.
            else:
                used_dra = bool(dra_fields(old_spec))
                refuse(update_problems(old_data, data, self._job_set(new)))
        if not (self._allows_dra or used_dra):
            refuse_dra(spec)
        if spec.managed_by != MANAGER:
            return Accepted()
        merged = self._merged(new, *runtime_named(new, spec.runtime_ref), is_update=old is not None)
        return self._with_templates(merged) if merged else Accepted()

    def _job_set(self, job: TrainJob) -> JobSet | None:
        found = self._reader.read(JobSet, job.ref)
        return found if found and belongs_to(found, job) else None

    def _merged(self, job: TrainJob, kind: type[Runtime], ref: Ref, *, is_update: bool) -> Merged | None:
        templates = self._snapshot.templates
        if is_update and (copy := self._reader.read(ConfigMap, copy_ref(job))) and belongs_to(copy, job):
            return merge_checked(job, thaw(copy, kind, ref), templates)
        with suppress(InvalidError):
            if runtime := stored_runtime(self._snapshot, kind, ref):
                return merge_checked(job, runtime, templates)
        if runtime := self._reader.read(kind, ref):
            return merge_checked(job, runtime, templates)
        if is_update:
            return None
        raise no_such_runtime(kind, ref)

    def _with_templates(self, merged: Merged) -> Accepted:
        shape, known, fetched = merged.shape(), self._snapshot.templates, {}
        names = {entry.resource_claim_template_name for role in shape.roles for entry in role.pod.spec.resource_claims}
        for ref in (Ref(shape.ref.namespace, name) for name in names if name):
            with suppress(ClusterError):
                if ref not in known and (template := self._reader.read(ResourceClaimTemplate, ref)):
                    fetched[ref] = template
        sources = ClaimSources(ChainMap(fetched, self._snapshot.table(ResourceClaimTemplate)), self._snapshot.claims)
        return Accepted(tuple(merged.warnings), (shape, sources))
