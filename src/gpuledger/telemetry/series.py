"""The series that one command exports and another reads back. Their names and labels are a public interface."""

import re

GPUS = "gpuledger_gpus"
ALLOCATED = "gpuledger_allocated_gpus"
MEASURED = "gpuledger_measured_gpus"
IDLE = "gpuledger_idle_gpus"
PENDING = "gpuledger_pending_gpus"
QUEUED = "gpuledger_queued_gpus"
FINDINGS = "gpuledger_findings"
COMPLETE = "gpuledger_complete"
STALE = "gpuledger_stale"
# Its one label tells replicas of one ledger from the ledgers of two clusters.
CLUSTER = "gpuledger_cluster_info"
CLUSTER_LABEL = "cluster_uid"
STATES = ("allocated", "free", "unavailable", "unknown")
# Past a limit on their number, the smallest series are summed under this name.
OTHER = "(other)"
GPU_LABELS = ("vendor", "model", "state")
# Prometheus gives the label `namespace` to the pod that it scraped.
HOLDER_LABELS = ("workload_namespace", "workload_kind", "workload", "model")

# The same three figures by queue, and by each label that a holder has or inherits. Every holder is under some queue.
BY_QUEUE = tuple(f"gpuledger_queue_{figure}_gpus" for figure in ("allocated", "measured", "idle"))
BY_LABEL = tuple(f"gpuledger_label_{figure}_gpus" for figure in ("allocated", "measured", "idle"))
QUEUE_LABELS = ("workload_namespace", "workload_queue", "model")
LABEL_LABELS = ("workload_namespace", "label_key", "label_value", "model")
# Controllers give these a new value for each pod or workload, so they are not exported.
GENERATED_LABEL = re.compile(
    r".*(-hash|-uid|-index|job-name|pod-name|-revision|-generation)|runai-gpu-group.*|spark-app-.*"
    r"|(jobset|leaderworkerset)\.sigs\.k8s\.io/.*|(training\.kubeflow\.org|ray\.io|volcano\.sh|workflows\.argoproj\.io)/.*"
    r"|kubernetes\.io/metadata\.name"
)

# From `route`: requests that found no ready endpoint, which is how `scale-replicas` learns to wake a model from zero.
# A model's series begins with its first such request, so a query must also count a series that has just appeared.
NO_ENDPOINT = "gpuledger_router_no_endpoint_requests_total"
NO_ENDPOINT_LABELS = ("pool_namespace", "pool", "model_name")
# Clients choose the names of models, so the router keeps only so many. The rest are counted under this one.
OTHER_MODELS = "(other)"
