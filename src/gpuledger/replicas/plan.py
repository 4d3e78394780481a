"""The plan of `scale-replicas`, as it is shown."""

from gpuledger.cluster.quantity import Exact
from gpuledger.views.result import Result, View


class VariantPlan(View, frozen=True, kw_only=True):
    name: str
    model: str
    role: str
    current: int
    ready: int
    # What the load calls for and the cluster has room for.
    target: int
    # The target after damping. This is what is written or exported.
    desired: int
    gpus_per_replica: Exact | None
    # Of claims that all its replicas share.
    shared_gpus: Exact | None
    accelerator: str
    cost: Exact
    # Whether it was refused a replica.
    limited: bool
    reason: str
    # Who sets its replicas: gpuledger, hpa, keda, or unknown where HPAs could not be read.
    scaled_by: str
    workload: str
    # Demand over capacity with `tokens`, the mean use of the KV cache with `percent`. None with no fresh metrics.
    utilization: float | None
    kv_tokens_used: int | None
    kv_tokens: int | None
    # For its model and role, from `tokens`.
    required_tokens: int | None
    spare_tokens: int | None


class ReplicaPlan(Result, frozen=True, kw_only=True):
    analyzer: str
    variants: list[VariantPlan]
