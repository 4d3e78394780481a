"""Workloads that ask for GPUs in a way that no node could serve even if it were empty, as after a move to DRA."""

from collections.abc import Hashable, Iterator

from gpuledger.cluster.decode import WORKLOAD_KINDS
from gpuledger.cluster.owners import Workload, top_owner
from gpuledger.cluster.pods import Pod
from gpuledger.errors import InputError
from gpuledger.ledger.books import Books
from gpuledger.ledger.findings import Finding, finding
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.node_filters import check_selection
from gpuledger.placement.pod_request import PodRequest, Survey, shape_key
from gpuledger.placement.reasons import Reason, reasons
from gpuledger.placement.verdicts import Code
from gpuledger.workloads.shapes import shape_of


def unservable(books: Books) -> Iterator[Finding]:
    snapshot = books.snapshot
    if any(map(snapshot.lacks, ("Node", "ResourceSlice", "DeviceClass"))):
        return
    cluster = ClusterState(snapshot, books.catalog)
    answers: dict[Hashable, Reason | None] = {}
    reported: set[Workload] = set()
    for workload, pod in _askers(books):
        key = shape_key(snapshot, pod)
        if key not in answers:
            answers[key] = _why_never(PodRequest(cluster, pod))
        if (reason := answers[key]) and workload not in reported:
            reported.add(workload)
            message = f"No node that it may go on can serve it. {reason.message} {reason.advice}"
            yield finding("unservable-request", workload.kind, workload.ref, message, namespace=workload.ref.namespace)


def _askers(books: Books) -> Iterator[tuple[Workload, Pod]]:
    """Waiting pods, and the pods that workloads in the input would make. A Job that has been created has made its."""
    for waiting in books.waiting:
        yield top_owner(books.snapshot, waiting.pod), waiting.pod
    for obj in (obj for kind in WORKLOAD_KINDS for _, obj in sorted(books.snapshot.table(kind).items())):
        if obj.metadata.owner is None and not (obj.kind == "Job" and obj.metadata.uid):
            try:
                shape = shape_of(obj)
            except InputError:
                continue  # Only its metadata was read.
            for role in shape.roles if shape else ():
                if any(need.amount.gpus or need.amount.unresolved for need in books.demand.of_pod(role.pod)):
                    yield Workload(obj.kind, obj.ref), role.pod


def _why_never(pod_request: PodRequest) -> Reason | None:
    refused = {}
    for name, node in pod_request.cluster.snapshot.nodes.items():
        if check_selection(pod_request.pod.spec, node) is None:
            refusal = pod_request.refusal or pod_request.unoffered_on(node)
            if refusal is None or refusal.code not in (
                Code.MISSING_CLASS,
                Code.NO_DEVICE_OF_CLASS,
                Code.RESOURCE_NOT_OFFERED,
            ):
                return None
            refused[name] = refusal
    return reasons(pod_request, Survey({}, refused))[0] if refused else None
