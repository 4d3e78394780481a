"""`gpuledger why`."""

from collections import defaultdict
from collections.abc import Sequence

import click

from gpuledger.cli.flags import profile_options
from gpuledger.cli.options import Options, exit_with, field_names, filter_options, shared_options
from gpuledger.cli.table import Column, render
from gpuledger.cli.terminal import paint, paragraph
from gpuledger.ledger.wording import listing, number, plural
from gpuledger.placement.reasons import Reason
from gpuledger.simulation.profiles import SchedulerProfile
from gpuledger.views.needs import kinds_to_explain
from gpuledger.views.why import Pending, WaitingWorkload, Why, pending, why
from gpuledger.workloads.subjects import namespace_in

_MOST_NAMES = 5
_MOST_ROWS = 40
_MOST_REASONS = 10


@click.command("why", short_help="Explain why a pod or workload waits, or list all that do.")
@click.argument("name", metavar="[NAMESPACE/POD | KIND/NAMESPACE/NAME]", required=False)
@filter_options("by the labels of pods, when nothing is named")
@profile_options
@shared_options
def command(
    options: Options, name: str | None, namespace: str | None, selector: str | None, profiles: list[SchedulerProfile]
) -> None:
    """Show whether a pod or workload could start now, and what stops it: its queue, a quota, its gang or the nodes.

    With nothing named, list every waiting workload that asks for GPUs. The exit status is 1 if something cannot start,
    and 4 if that cannot be told.
    """
    scope = (namespace_in(name) if name else None) or namespace
    books = options.books(namespace=scope, owners=True, for_placement=True, also=kinds_to_explain(name))
    telemetry = options.telemetry(books)
    if name:
        one = why(books, name, namespace=namespace or options.default_namespace, profiles=profiles, telemetry=telemetry)
        options.show(
            one, table=lambda: _one(one, options.wide), csv=lambda data: (field_names(Reason), data["reasons"])
        )
        exit_with(one.schedulable)
    else:
        many = pending(books, namespace=namespace, selector=selector, profiles=profiles, telemetry=telemetry)
        options.show(
            many,
            table=lambda: _many(many, options.wide),
            csv=lambda data: (field_names(WaitingWorkload, without=("starting",)), data["workloads"]),
        )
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
    if counts := result.pods:
        figures = ((counts.bound, "bound"), (counts.pending, "Pending"), (counts.absent, "not created"))
        parts = listing(f"{plural(count, 'pod')} {state}" for count, state in figures if count)
        has = f"{result.kind} {result.pod} has {parts}"
        verdicts = {
            True: "What waits could start now",
            False: "What waits cannot start",
            None: "Cannot tell if it can start",
        }
        head = f"{has}. {verdicts[result.schedulable]}."
        if not (counts.pending or counts.absent) and result.schedulable:
            head = f"Nothing of {result.kind} {result.pod} is waiting. It has {plural(counts.bound, 'pod')} bound."
        elif not (counts.pending or counts.absent):
            head = f"Cannot tell what {result.kind} {result.pod} is waiting for."
    elif result.bound_to:
        head = f"{result.pod} is bound to {result.bound_to}, so it is not waiting for the scheduler."
    elif result.schedulable and result.nodes:
        head = f"{result.pod} fits on {plural(len(result.nodes), 'node')} now: {_names(result.nodes, wide)}."
    elif result.schedulable:
        head = f"{result.pod} waits for Kueue, which could admit it now."
    elif result.nodes:
        verdict = "it cannot start" if result.schedulable is False else "whether it can start cannot be told"
        head = f"{result.pod} alone fits on {_names(result.nodes, wide)}, but {verdict}."
    elif result.schedulable is None:
        head = f"Cannot tell if {result.pod} fits."
    else:
        head = f"{result.pod} {'fits on no node' if any(each.nodes for each in result.reasons) else 'cannot start'}."
    return "\n\n".join([paragraph(head), *describe(result.reasons, wide)])


def _many(result: Pending, wide: bool) -> str:
    if not result.workloads:
        return "No waiting pod or workload asks for GPUs."
    rows = sorted(result.workloads, key=lambda row: -row.gpus)
    shown = rows if wide else rows[:_MOST_ROWS]
    columns = [
        Column("WORKLOAD", [row.name for row in shown]),
        Column("KIND", [row.kind for row in shown]),
        Column("STATE", [row.state for row in shown], optional=True),
        Column("PODS", [str(row.pods) for row in shown], numeric=True),
        Column("GPUS", [number(row.gpus) for row in shown], numeric=True),
        Column("STOPPED BY", [row.code or "nothing" for row in shown]),
    ]
    groups: dict[tuple[str | None, ...], list[WaitingWorkload]] = defaultdict(list)
    for row in (row for row in rows if row.code):
        groups[row.code, row.message, row.advice].append(row)
    blocks = []
    for (code, message, advice), group in sorted(groups.items(), key=lambda item: -sum(row.gpus for row in item[1])):
        lines = [paint(paragraph(f"{code}: {_names([row.name for row in group], wide)}"), bold=True)]
        lines += [paragraph(text, "  ") for text in (message, advice and f"To help: {advice}") if text]
        blocks.append("\n".join(lines))
    note = "Each workload is judged alone. `gpuledger why KIND/NAMESPACE/NAME` gives all its reasons."
    if not wide and (len(rows) > _MOST_ROWS or len(blocks) > _MOST_REASONS):
        total = f"{plural(len(rows), 'workload')} ask for {plural(sum(row.gpus for row in rows), 'GPU')}"
        blocks, note = blocks[:_MOST_REASONS], f"In all, {total}; `-o wide` lists every one. {note}"
    return "\n\n".join([render(columns, fit=not wide), *blocks, paragraph(note)])
