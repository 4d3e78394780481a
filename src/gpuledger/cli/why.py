"""`gpuledger why`."""

from collections import defaultdict
from collections.abc import Sequence

import click

from gpuledger.cli.flags import profile_options
from gpuledger.cli.options import Options, exit_with, field_names, filter_options, shared_options
from gpuledger.cli.terminal import paint, paragraph, printable
from gpuledger.ledger.wording import listing, plural
from gpuledger.placement.reasons import Reason
from gpuledger.simulation.profiles import SchedulerProfile
from gpuledger.views.why import Pending, PendingPod, Why, pending, why

_MOST_NAMES = 5


@click.command("why", short_help="Explain why a pod is Pending.")
@click.argument("pod", metavar="[NAMESPACE/POD]", required=False)
@filter_options("pods by label, when none is named")
@profile_options
@shared_options
def command(
    options: Options, pod: str | None, namespace: str | None, selector: str | None, profiles: list[SchedulerProfile]
) -> None:
    """Show where a pod fits now, and why it does not fit elsewhere.

    With no pod named, sum up every Pending pod that asks for GPUs. The exit status is 1 if a pod does not fit, and 4
    if that cannot be told.
    """
    own_namespace = pod.removeprefix("pod/").rpartition("/")[0] if pod else None
    books = options.books(namespace=own_namespace or namespace, owners=not pod, for_placement=True)
    if pod:
        one = why(books, pod, namespace=namespace or options.default_namespace, profiles=profiles)
        options.show(
            one, table=lambda: _one(one, options.wide), csv=lambda data: (field_names(Reason), data["reasons"])
        )
        exit_with(one.schedulable)
    else:
        many = pending(books, namespace=namespace, selector=selector, profiles=profiles)
        options.show(many, table=lambda: _many(many, options.wide), csv=lambda d: (field_names(PendingPod), d["pods"]))
        exit_with(many.schedulable)


def _names(names: Sequence[str], wide: bool) -> str:
    return listing(names, most=len(names) if wide else _MOST_NAMES)


def describe(reasons: Sequence[Reason], wide: bool) -> list[str]:
    blocks = []
    for reason in reasons:
        where = f" on {plural(len(reason.nodes), 'node')}: {_names(reason.nodes, wide)}" if reason.nodes else ""
        lines = [paint(paragraph(reason.code + where), bold=True), paragraph(reason.message, "  ")]
        if reason.advice:
            lines.append(paragraph(f"To help: {reason.advice}", "  "))
        blocks.append("\n".join(lines))
    return blocks


def _one(result: Why, wide: bool) -> str:
    if result.bound_to:
        head = f"{result.pod} is bound to {result.bound_to}, so it is not waiting for the scheduler."
    elif result.schedulable:
        head = f"{result.pod} fits on {plural(len(result.nodes), 'node')} now: {_names(result.nodes, wide)}."
    elif result.nodes:
        verdict = "it cannot start" if result.schedulable is False else "whether it can start cannot be told"
        head = f"{result.pod} alone fits on {_names(result.nodes, wide)}, but {verdict}."
    else:
        head = f"{result.pod} fits on no node." if result.schedulable is False else f"Cannot tell if {result.pod} fits."
    return "\n\n".join([paragraph(head), *describe(result.reasons, wide)])


def _many(result: Pending, wide: bool) -> str:
    groups: dict[tuple[str | None, ...], list[PendingPod]] = defaultdict(list)
    for pod in result.pods:
        groups[pod.code, pod.message, pod.advice].append(pod)
    blocks = []
    for (code, message, advice), pods in sorted(groups.items(), key=lambda item: -len(item[1])):
        head = f"{code or 'fits now'}: {plural(len(pods), 'pod')}, {plural(sum(pod.gpus for pod in pods), 'GPU')}"
        lines = [paint(printable(head), bold=True), paragraph(_names([pod.name for pod in pods], wide), "  ")]
        lines += [paragraph(text, "  ") for text in (message, advice and f"To help: {advice}") if text]
        blocks.append("\n".join(lines))
    if not blocks:
        return "No Pending pod asks for GPUs."
    return "\n\n".join(
        [*blocks, "Each pod or gang is judged alone. `gpuledger why NAMESPACE/POD` gives all its reasons."]
    )
