"""The series that `serve` exports and `usage` reads back. Their names and labels are a public interface."""

GPUS = "gpuledger_gpus"
ALLOCATED = "gpuledger_allocated_gpus"
MEASURED = "gpuledger_measured_gpus"
IDLE = "gpuledger_idle_gpus"
PENDING = "gpuledger_pending_gpus"
FINDINGS = "gpuledger_findings"
COMPLETE = "gpuledger_complete"
STALE = "gpuledger_stale"

STATES = ("allocated", "free", "unavailable", "unknown")
GPU_LABELS = ("vendor", "model", "state")
# Prometheus gives the label `namespace` to the pod that it scraped.
HOLDER_LABELS = ("workload_namespace", "workload_kind", "workload", "model")
