"""The copy of its runtime that a job keeps, so that later edits do not reach it. The format is upstream's."""

import msgspec

from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.trainjobs import API_VERSION, Runtime, TrainJob
from gpuledger.connect.files import read_bytes
from gpuledger.errors import InputError
from gpuledger.training.render import owned
from gpuledger.workloads.json_types import Json
from gpuledger.workloads.train_specs import InvalidError, Problem, plain

_KEY = "runtime"


def copy_ref(job: TrainJob) -> Ref:
    return Ref(job.metadata.namespace, f"{job.metadata.name}-runtime-snapshot")


def belongs_to(obj: Object, job: TrainJob) -> bool:
    return obj.metadata.owner is not None and job.is_named_by(obj.metadata.owner)


def name_taken(kind: str, ref: Ref) -> str:
    return f"{kind} {ref} exists and is not this job's; one of an earlier job of this name will soon go"


def freeze(job: TrainJob, runtime: Runtime) -> Json:
    metadata = {"name": runtime.metadata.name, "labels": dict(runtime.metadata.labels)}
    metadata |= {"namespace": runtime.metadata.namespace} if runtime.NAMESPACED else {}
    data = {"apiVersion": API_VERSION, "kind": runtime.kind, "metadata": metadata, "spec": plain(runtime.spec)}
    # JSON is YAML, which is what upstream expects here.
    text = msgspec.json.format(msgspec.json.encode(data), indent=1).decode()
    return owned(job, "v1", "ConfigMap", copy_ref(job).name) | {"immutable": True, "data": {_KEY: text}}


def thaw(copy: ConfigMap, kind: type[Runtime], ref: Ref) -> Runtime:
    try:
        objects = read_bytes(copy.data.get(_KEY, "").encode(), _KEY).objects
    except InputError:
        objects = []
    if len(objects) == 1 and isinstance(objects[0], kind) and objects[0].metadata.name == ref.name:
        return objects[0]
    message = f"ConfigMap {copy.ref} does not hold {kind.__name__} {ref.name}; delete it to use the current one"
    raise InvalidError(Problem("spec.runtimeRef", message))
