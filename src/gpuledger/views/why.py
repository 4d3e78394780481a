"""`why`: where a pod fits now, and why it does not fit elsewhere."""

import math
from collections.abc import Hashable
from typing import Any

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.owners import top_owner
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.selectors import parse_selector
from gpuledger.errors import InputError
from gpuledger.ledger.books import Books
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.group import nearest
from gpuledger.placement.nominated import keep_room_for_nominated
from gpuledger.placement.pod_request import PodRequest, shape_key
from gpuledger.placement.reasons import Reason, reasons
from gpuledger.placement.verdicts import Code
from gpuledger.views.result import Result, View


class Why(Result, frozen=True, kw_only=True):
    pod: str
    # None where we cannot tell.
    schedulable: bool | None
    nodes: list[str]
    reasons: list[Reason]
    bound_to: str | None = None


class PendingPod(View, frozen=True, kw_only=True):
    name: str
    workload: str
    gpus: Exact
    schedulable: bool | None
    fitting_nodes: int
    # The first reason alone, without its nodes. It is None for a pod that fits.
    code: str | None
    message: str | None
    advice: str | None


class Pending(Result, frozen=True, kw_only=True):
    # False if any pod does not fit, else None if we cannot tell for some.
    schedulable: bool | None
    pods: list[PendingPod]


_NOT_JUDGED = Why(
    complete=True,
    warnings=[],
    pod="",
    schedulable=None,
    nodes=[],
    reasons=[
        Reason(Code.CANNOT_TELL, "Too many different pods wait to judge them all here.", "Run `gpuledger why`.", [])
    ],
)


def why(books: Books, name: str, *, namespace: str = "default") -> Why:
    given_namespace, _, pod_name = name.removeprefix("pod/").rpartition("/")
    ref = Ref(given_namespace or namespace, pod_name)
    if name.startswith("pod/") and Ref("pod", pod_name) in books.snapshot.pods:
        ref = Ref("pod", pod_name)
    pod = books.snapshot.pods.get(ref)
    if pod is None or pod.finished:
        waiting = nearest(str(ref), (str(each.ref) for each in list(books.snapshot.pods_by_node[""])[:2000]))
        raise InputError(
            f"there is no unfinished pod {ref}" + (f"; the nearest Pending one is {waiting}" if waiting else "")
        )
    return _why(ClusterState(books.snapshot, books.catalog), pod)


def _why(cluster: ClusterState, pod: Pod) -> Why:
    gaps, node = cluster.snapshot.gaps, pod.spec.node_name
    common: dict[str, Any] = {"complete": not gaps, "warnings": [gap.message for gap in gaps], "pod": str(pod.ref)}
    if node:
        return Why(**common, schedulable=True, nodes=[node], reasons=[], bound_to=node)
    with cluster.trial():
        keep_room_for_nominated(cluster, pod)
        pod_request = PodRequest(cluster, pod)
        survey = pod_request.survey()
        schedulable, found = survey.schedulable, reasons(pod_request, survey)
    if schedulable is False and not pod_request.refusal and cluster.snapshot.lacks("Node"):
        schedulable = None
        found.insert(0, Reason(Code.CANNOT_TELL, "Cannot tell: not every Node could be read.", "", []))
    return Why(**common, schedulable=schedulable, nodes=list(survey.fitting), reasons=found)


def pending(
    books: Books, *, namespace: str | None = None, selector: str | None = None, most_shapes: float = math.inf
) -> Pending:
    """Every waiting pod that asks for GPUs, each as if it were the only one. Pods of one shape share their answer."""
    snapshot, picks = books.snapshot, parse_selector(selector or "")
    cluster = ClusterState(snapshot, books.catalog)
    answers: dict[Hashable, Why] = {}
    rows = []
    for pod in sorted(snapshot.pods_by_node[""], key=lambda pod: pod.ref):
        if namespace not in (None, pod.metadata.namespace) or not picks.matches(pod.metadata.labels):
            continue
        amounts = [need.amount for need in books.demand.of_pod(pod)]
        if not any(amount.gpus or amount.unresolved for amount in amounts):
            continue
        key = shape_key(snapshot, pod), pod.ref if pod.status.nominated_node_name else None
        if key not in answers and len(answers) < most_shapes:
            answers[key] = _why(cluster, pod)
        answer = answers.get(key, _NOT_JUDGED)
        first, workload = None if answer.schedulable else answer.reasons[0], top_owner(snapshot, pod)
        rows.append(
            PendingPod(
                name=str(pod.ref),
                workload=f"{workload.kind}/{workload.ref.name}",
                gpus=sum(amount.gpus for amount in amounts),
                schedulable=answer.schedulable,
                fitting_nodes=len(answer.nodes),
                code=first.code if first else None,
                message=first.message if first else None,
                advice=first.advice if first else None,
            )
        )
    verdicts = {row.schedulable for row in rows}
    return Pending(
        complete=not snapshot.gaps,
        warnings=[gap.message for gap in snapshot.gaps],
        schedulable=False if False in verdicts else None if None in verdicts else True,
        pods=rows,
    )
