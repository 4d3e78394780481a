"""The flags of Cluster Autoscaler that set nothing here. Each is either passed over, or refused with a reason."""

from typing import NamedTuple

import click

from gpuledger.cli.flags import Flag, together

# They tune its own workings, so a command line that has them means the same without.
IGNORED = (
    *("v", "stderrthreshold", "logtostderr", "alsologtostderr", "logging-format", "scheduler-verbosity", "profiling"),
    *("vmodule", "add-dir-header", "skip-headers", "skip-log-headers", "one-output", "log-backtrace-at", "log-dir"),
    *("log-file", "log-file-max-size", "log-flush-frequency", "log-json-info-buffer-size", "log-json-split-stream"),
    *("log-text-info-buffer-size", "log-text-split-stream"),
    *("cluster-name", "user-agent", "kube-api-content-type", "kube-client-burst", "kube-client-qps", "estimator"),
    *("max-inactivity", "max-failing-time", "max-startup-time", "frequent-loops-enabled", "parallel-scale-up"),
    *("salvo-scale-up", "salvo-scale-up-budget", "max-binpacking-time", "max-nodegroup-binpacking-duration"),
    *("fastpath-binpacking-enabled", "predicate-parallelism", "cluster-snapshot-parallelism", "force-ds"),
    *("enable-inter-pod-affinity-hostname-fast-path", "scaleup-simulation-for-skipped-node-groups-enabled"),
    *("scale-down-non-empty-candidates-count", "scale-down-candidates-pool-ratio", "scale-down-simulation-timeout"),
    *("scale-down-candidates-pool-min-count", "unremovable-node-recheck-timeout", "node-deletion-batcher-interval"),
    *("max-bulk-soft-taint-count", "max-bulk-soft-taint-time", "node-deletion-candidate-ttl"),
    *("cordon-node-before-terminating", "dynamic-node-delete-delay-after-taint-enabled", "node-info-cache-expire-time"),
    *("emit-per-nodegroup-metrics", "record-duplicated-events", "debugging-snapshot-enabled"),
    *(
        "node-removal-latency-tracking-enabled",
        "max-node-skip-eval-time-tracker-enabled",
        "enable-graceful-degradation",
    ),
    *("memory-difference-ratio", "max-free-difference-ratio", "aws-use-static-instance-list", "pod-injection-limit"),
    *("provisioning-request-initial-backoff-time", "provisioning-request-max-backoff-time"),
    *(
        "provisioning-request-max-backoff-cache-size",
        "check-capacity-batch-processing",
        "pending-pods-batching-timeout",
    ),
    *("check-capacity-provisioning-request-max-batch-size", "check-capacity-provisioning-request-batch-timebox"),
    *(
        "clusterapi-cloud-config-authoritative",
        "capacity-buffer-pod-dry-run-enabled",
        "enable-csi-node-aware-scheduling",
    ),
    *("leader-elect-renew-deadline", "leader-elect-retry-period", "leader-elect-resource-lock"),
)


class RefusedFlag(NamedTuple):
    reason: str
    # The value that asks for what gpuledger does anyway.
    harmless: str | None = None


def _all(names: str, reason: str, harmless: str | None = None) -> dict[str, RefusedFlag]:
    return dict.fromkeys(names.split(), RefusedFlag(reason, harmless))


REFUSED = {
    **_all("address", "use --listen"),
    **_all("kubernetes", "use --kubeconfig"),
    **_all("max-empty-bulk-delete", "use --max-scale-down-parallelism"),
    **_all("scale-up-from-zero", "give a group a minimum size to keep it from zero", "true"),
    **_all("enable-dynamic-resource-allocation", "DRA is always read", "true"),
    **_all("scale-down-delay-type-local", "the delays hold for the whole cluster", "false"),
    **_all("ignore-mirror-pods-utilization", "--ignore-daemonsets-utilization covers static pods too", "false"),
    **_all(
        "daemonset-eviction-for-empty-nodes daemonset-eviction-for-occupied-nodes",
        "DaemonSet pods end with their node",
        "false",
    ),
    **_all("min-replica-count", "use a disruption budget", "0"),
    **_all("drain-priority-config", "pods are evicted together, under --max-graceful-termination-sec", ""),
    **_all("force-delete-unregistered-nodes force-delete-failed-nodes", "no group is taken below its minimum", "false"),
    **_all("enable-proactive-scaleup", "nodes are bought only for pods and ProvisioningRequests that exist", "false"),
    **_all("scale-from-unschedulable", "a cordoned node is never counted as room", "false"),
    **_all(
        "bypassed-scheduler-names allowed-scheduler-names", "the pods that any scheduler marks Unschedulable count", ""
    ),
    **_all(
        "grpc-expander-url grpc-expander-cert", "there is no gRPC expander, since a plan must replay from a file", ""
    ),
    **_all("check-capacity-processor-instance", "requests that name a processorInstance are left alone", ""),
    **_all(
        "capacity-buffer-controller-enabled capacity-buffer-pod-injection-enabled capacity-quotas-enabled",
        "CapacityBuffers and CapacityQuotas are not read",
        "false",
    ),
    **_all("feature-gates scheduler-config-file", "it sets up kube-scheduler's code, which is not used", ""),
    **_all("async-node-groups", "groups are never created", "false"),
    **_all(
        "regional bulk-mig-instances-listing-enabled gce-concurrent-refreshes gce-mig-instances-min-refresh-wait-time "
        "cloud-provider-gce-l7lb-src-cidrs cloud-provider-gce-lb-src-cidrs",
        "it is for GCE, which is reached only through externalgrpc",
    ),
}


def _refuse(_: click.Context, flag: click.Parameter, value: str | None) -> None:
    reason, harmless = REFUSED[flag.opts[0].removeprefix("--")]
    if value is not None and value.lower() != harmless:
        raise click.UsageError(f"{flag.opts[0]} of Cluster Autoscaler is not taken: {reason}")


def _hidden(name: str) -> Flag:
    callback = _refuse if name in REFUSED else None
    return click.option(
        f"--{name}", hidden=True, expose_value=False, is_flag=False, flag_value="true", callback=callback
    )


foreign_options = together(*map(_hidden, (*IGNORED, *REFUSED)))
