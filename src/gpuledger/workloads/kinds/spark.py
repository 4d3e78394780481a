"""SparkApplications: the driver and the executors that it starts with."""

import math
import re
from collections.abc import Mapping

from msgspec.structs import replace

from gpuledger.cluster.meta import Metadata
from gpuledger.cluster.pods import PodSpec
from gpuledger.cluster.quantity import parse_quantity
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.spark import SparkApplication, SparkPods
from gpuledger.cluster.volcano import SCHEDULER
from gpuledger.errors import InputError
from gpuledger.workloads.gang import count_in
from gpuledger.workloads.kinds.base import Role, UnknownPodsError, WorkloadKind, role_of
from gpuledger.workloads.kinds.volcano import in_volcano_queue
from gpuledger.workloads.overlay import container_of, overlay

_LEAST_OVERHEAD_MIB = 384
# The operator fills this in, so Spark's own default of 2 never applies.
_DEFAULT_EXECUTORS = 1
_JVM_SIZE = re.compile(r"(\d{1,15})(?:([kmgtp])b?)?", re.A | re.I)


class SparkApplications(WorkloadKind):
    types = (SparkApplication,)

    def roles(self, obj: SparkApplication, snapshot: Snapshot) -> tuple[int, list[Role]]:
        spec = obj.spec
        conf, dynamic, executors = spec.spark_conf, spec.dynamic_allocation, spec.executor.instances
        if spec.driver is None:
            raise InputError(f"SparkApplication {obj.ref} has no driver")
        if key := next((key for key in conf if key.endswith("podTemplateFile")), None):
            raise UnknownPodsError(f"its pods come from the file in {key}")
        if executors is None and "spark.executor.instances" in conf:
            executors = count_in(conf["spark.executor.instances"])
        if dynamic.enabled or conf.get("spark.dynamicAllocation.enabled") == "true":
            in_conf = (
                count_in(conf.get(f"spark.dynamicAllocation.{each}Executors", "")) for each in ("initial", "min")
            )
            executors = max(executors or 0, dynamic.initial_executors, dynamic.min_executors, *in_conf)
        try:
            roles = [
                _role(obj, "driver", spec.driver, 1),
                _role(obj, "executor", spec.executor, _DEFAULT_EXECUTORS if executors is None else executors),
            ]
        except ValueError as error:
            raise InputError(f"SparkApplication {obj.ref}: {error}") from error
        queue = spec.batch_scheduler_options.queue
        if spec.batch_scheduler == SCHEDULER:
            return 1, in_volcano_queue(roles, queue or "default", snapshot, is_sure=True)
        return 1, roles if spec.batch_scheduler else in_volcano_queue(roles, queue, snapshot)

    def is_suspended(self, obj: SparkApplication) -> bool:
        return obj.spec.suspend

    def is_finished(self, obj: SparkApplication) -> bool:
        return obj.status.application_state.state in ("COMPLETED", "FAILED")


def _role(obj: SparkApplication, name: str, pods: SparkPods, count: int) -> Role:
    conf = obj.spec.spark_conf
    cores = str(pods.cores or conf.get(f"spark.{name}.cores", 1))
    requests = {"cpu": pods.core_request or conf.get(f"spark.kubernetes.{name}.request.cores", cores)}
    limits = {"memory": f"{_memory_mib(obj, name, pods)}Mi", **_devices(conf, name)}
    limits |= {"cpu": pods.core_limit} if pods.core_limit else {}
    limits |= {pods.gpu.name: str(pods.gpu.quantity)} if pods.gpu.name and pods.gpu.quantity else {}
    main = container_of(f"spark-kubernetes-{name}", requests, limits)

    spec, metadata = (pods.template.spec, pods.template.metadata) if pods.template else (PodSpec(), Metadata())
    own = next((each for each in spec.containers if each.name == main.name), next(iter(spec.containers), main))
    others = tuple(each for each in spec.containers if each is not own)
    selector = {**spec.node_selector, **_selector(conf, ""), **obj.spec.node_selector, **_selector(conf, f"{name}.")}
    mounted = {each.name for each in pods.volume_mounts}
    volumes = spec.volumes + tuple(each for each in obj.spec.volumes if each.name in mounted)
    placed = overlay(replace(overlay(PodSpec(), spec), node_selector=selector, volumes=volumes), pods)
    placed = replace(placed, containers=(overlay(own, main), *others, *pods.sidecars))
    labels = {**metadata.labels, **pods.labels, "spark-role": name, "sparkoperator.k8s.io/app-name": obj.metadata.name}
    return role_of(obj, name, placed, count, labels, {**metadata.annotations, **pods.annotations})


def _selector(conf: Mapping[str, str], of: str) -> dict[str, str]:
    prefix = f"spark.kubernetes.{of}node.selector."
    return {key.removeprefix(prefix): value for key, value in conf.items() if key.startswith(prefix)}


def _devices(conf: Mapping[str, str], name: str) -> dict[str, str]:
    """Spark itself asks Kubernetes for VENDOR/RESOURCE."""
    found = (re.fullmatch(rf"(spark\.{name}\.resource\.([^.]+)\.)vendor", key) for key in conf)
    return {f"{conf[each[0]]}/{each[2]}": conf.get(f"{each[1]}amount", "0") for each in found if each}


def _memory_mib(obj: SparkApplication, name: str, pods: SparkPods) -> int:
    spec, conf = obj.spec, obj.spec.spark_conf
    heap = _mib(pods.memory or conf.get(f"spark.{name}.memory", "1g"))
    factor = spec.memory_overhead_factor or conf.get(f"spark.{name}.memoryOverheadFactor")
    share = parse_quantity(factor or ("0.1" if spec.type in ("Java", "Scala") else "0.4"))
    stated = pods.memory_overhead or conf.get(f"spark.{name}.memoryOverhead")
    total = heap + (_mib(stated) if stated else max(_LEAST_OVERHEAD_MIB, math.floor(heap * share)))
    if name == "executor" and spec.type == "Python":
        total += _mib(conf.get("spark.executor.pyspark.memory", "0"))
    if name == "executor" and conf.get("spark.memory.offHeap.enabled") == "true":
        total += _mib(conf.get("spark.memory.offHeap.size", "0"), bare_power=0)
    return total


def _mib(text: str, bare_power: int = 2) -> int:
    """`bare_power` is the power of 1,024 that a number with no unit has."""
    if not (match := _JVM_SIZE.fullmatch(text.strip())):
        raise ValueError(f"{text[:40]!r} is not an amount of memory, such as 512m or 4g")
    power = "kmgtp".index(match[2].lower()) + 1 if match[2] else bare_power
    return int(match[1]) << 10 * power >> 20
