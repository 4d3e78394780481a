"""`gpuledger report`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import click
from click.shell_completion import CompletionItem
from msgspec.structs import replace

from gpuledger.cli.check import summary
from gpuledger.cli.flags import prices_option, profile_options
from gpuledger.cli.options import Options, field_names, filter_options, shared_options, warn
from gpuledger.cli.sorting import sort_attribute, sort_option, sorted_by
from gpuledger.cli.table import Column, render, usage_bar
from gpuledger.cli.telemetry import telemetry_columns
from gpuledger.cli.terminal import paragraph
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.times import moment_of
from gpuledger.errors import GpuledgerError, InputError
from gpuledger.ledger.books import Books
from gpuledger.ledger.wording import listing, number, plural
from gpuledger.policy.prices import Prices
from gpuledger.simulation.profiles import SchedulerProfile
from gpuledger.views.clusters import joint_report
from gpuledger.views.needs import TO_EXPLAIN, kinds_to_report, needs_owners
from gpuledger.views.report import (
    HARDWARE_GROUPINGS,
    HOLDER_GROUPINGS,
    HardwareRow,
    HolderRow,
    Report,
    check_grouping,
    report,
    row_type_of,
)


def _complete_grouping(_: click.Context, __: click.Parameter, start: str) -> list[CompletionItem]:
    return [CompletionItem(by) for by in (*HARDWARE_GROUPINGS, *HOLDER_GROUPINGS, "label=") if by.startswith(start)]


grouping_option = click.option(
    "--by",
    default="model",
    metavar="GROUPING",
    shell_complete=_complete_grouping,
    help="model (the default), node, device, cluster, namespace, workload, pod, queue or label=KEY.",
)


@click.command("report", short_help="Show which GPUs exist, who holds them and what is free.")
@grouping_option
@filter_options("nodes by label in rows of hardware, and pods in the others")
@sort_option
@click.option("-w", "--watch", "watching", is_flag=True, help="Keep running, and print again on every change.")
@prices_option
@profile_options
@shared_options
def command(
    options: Options,
    by: str,
    namespace: str | None,
    selector: str | None,
    sort_by: str | None,
    watching: bool,
    prices: Prices,
    profiles: list[SchedulerProfile],
) -> None:
    """Show which GPUs exist, who holds them and what is free.

    The unit is one physical card: a MIG slice, a partition or a time-sliced replica is a fraction of one.
    """
    check_grouping(by)
    row_type = row_type_of(by)
    order = sort_attribute(row_type, sort_by or "name", by)
    fields = field_names(row_type, without=() if namespace else ("inNamespace",))

    needs: dict[str, Any] = {"namespace": namespace, "owners": needs_owners(by), "also": kinds_to_report(by)}

    def view(options: Options, books: Books) -> Report:
        telemetry, name = options.telemetry(books), options.cluster_name if by == "cluster" else ""
        return report(
            books, by=by, namespace=namespace, selector=selector, telemetry=telemetry, profiles=profiles, cluster=name
        )

    def of_cluster(options: Options) -> Report:
        return view(options, options.books(**needs))

    def show(result: Report) -> None:
        result = replace(result, rows=sorted_by(result.rows, order))
        options.show(result, table=lambda: _table(result, namespace, options.wide), csv=lambda d: (fields, d["rows"]))

    if options.output == "html":
        if watching or namespace or selector:
            raise InputError("the page shows the whole cluster once; `gpuledger serve` keeps it current")
        _write_page(options, prices, profiles)
    elif not watching:
        show(joint_report(options.ask_each(of_cluster)) if options.has_several_clusters else of_cluster(options))
    elif options.has_several_clusters or options.paths:
        raise InputError("--watch follows one live cluster, so it does not go with -f, --demo or several")
    else:
        from gpuledger.cli.watch import watch

        watch(options, partial(view, options), show, **needs)


def _write_page(options: Options, prices: Prices, profiles: list[SchedulerProfile]) -> None:
    from gpuledger.views.fleet import fleet, page_backlog
    from gpuledger.views.page import page

    def of_cluster(options: Options) -> dict[str, Any]:
        books = options.books(owners=True, for_placement=True, also=TO_EXPLAIN)
        telemetry, when = options.telemetry(books), moment_of(books.snapshot.taken_at) or options.clock()
        shown = fleet(books, telemetry, cluster=options.cluster_name, now=when, prices=prices, profiles=profiles)
        return {"fleet": shown.to_data(), "backlog": page_backlog(books, telemetry, profiles).to_data()}

    answers = options.ask_each(of_cluster)
    errors = {name: each for name, each in answers.items() if isinstance(each, GpuledgerError)}
    if len(errors) == len(answers):
        raise next(iter(errors.values()))
    read = {name: each for name, each in answers.items() if not isinstance(each, GpuledgerError)}
    click.echo(page({**read, **{name: {"error": str(error)} for name, error in errors.items()}}), nl=False)
    warn(
        [
            *(f"{name}: {error}" for name, error in errors.items()),
            *(w for e in read.values() for w in e["fleet"]["warnings"]),
        ]
    )


def _table(result: Report, namespace: str | None, wide: bool) -> str:
    hardware = [row for row in result.rows if isinstance(row, HardwareRow)]
    holders = [row for row in result.rows if isinstance(row, HolderRow)]
    totals, notes = result.totals, []
    if hardware:
        table = render(
            _with_cluster(_hardware_columns(result.by, hardware, namespace, wide), result), fit=not wide, bold_last=True
        )
        if not all(row.exact for row in hardware):
            notes.append("~ inferred: the cluster does not say how many cards these units are.")
        if result.by in ("model", "cluster"):
            notes.append("BLOCK is the most whole free cards on one node.")
    elif holders:
        table = render(_with_cluster(_holder_columns(result.by, holders, wide), result), fit=not wide, bold_last=True)
    else:
        table = "Nothing matches." if totals.gpus or totals.pending or totals.queued else "No GPUs found."
    if totals.gpus and (namespace or not hardware):
        columns = ("allocated", "free", "unavailable", "unknown")
        parts = [f"{number(getattr(totals, name))} {name}" for name in columns if getattr(totals, name)]
        notes.append(f"In all there are {plural(totals.gpus, 'GPU')}: {listing(parts)}.")
    if totals.pending and not holders and result.by != "cluster":
        notes.append(f"Pending pods ask for {plural(totals.pending, 'GPU')}.")
    if totals.queued and not holders and result.by != "cluster":
        notes.append(f"Suspended and unadmitted workloads ask for {plural(totals.queued, 'GPU')}.")
    if not result.complete:
        notes.append("The input is incomplete, so some figures may be too low.")
    if result.findings:
        notes.append(f"Findings: {summary(result.findings)}. See `gpuledger check`.")
    return "\n".join([table, *([""] if notes else []), *map(paragraph, notes)])


def _with_cluster(columns: list[Column], result: Report) -> list[Column]:
    if result.by == "cluster" or not result.rows[0].cluster:
        return columns
    return [columns[0], Column("CLUSTER", [*(row.cluster or "" for row in result.rows), " "]), *columns[1:]]


def _summed(header: str, rows: Sequence[Any], attribute: str) -> Column:
    values = [getattr(row, attribute) for row in rows]
    return Column(header, [*map(number, values), number(sum(values))], numeric=True)


def _detail(header: str, rows: Sequence[Any], text: Callable[[Any], str], *, numeric: bool = False) -> Column:
    return Column(header, [*map(text, rows), " "], numeric=numeric, optional=not numeric)


def _hardware_columns(by: str, rows: Sequence[HardwareRow], namespace: str | None, wide: bool) -> list[Column]:
    gpus = _summed("GPUS", rows, "gpus")
    exact = [*(row.exact for row in rows), all(row.exact for row in rows)]
    columns = [
        Column(by.upper(), [*(row.name for row in rows), "TOTAL"]),
        gpus._replace(values=[text if sure else f"~{text}" for text, sure in zip(gpus.values, exact, strict=True)]),
        _summed("ALLOCATED", rows, "allocated"),
        _summed("FREE", rows, "free"),
        _summed("UNAVAIL", rows, "unavailable"),
    ]
    if wide or any(row.unknown for row in rows):
        columns.append(_summed("UNKNOWN", rows, "unknown"))
    if namespace:
        columns.insert(3, _summed(f"BY {namespace}", rows, "in_namespace"))
    if by == "cluster":
        columns += [_summed("PENDING", rows, "pending"), _summed("QUEUED", rows, "queued")]
    if by in ("model", "cluster"):
        columns.append(_detail("BLOCK", rows, lambda row: str(row.largest_free_block), numeric=True))
    columns += telemetry_columns(rows, wide=wide, has_total=True)
    if by != "device":
        parts = [(row.allocated, row.free, row.unavailable, row.unknown) for row in rows]
        bars = [*map(usage_bar, parts), usage_bar([sum(column) for column in zip(*parts, strict=True)])]
        columns.append(Column("USAGE", bars, optional=True, is_bar=True))
    if wide and by == "model":
        columns.append(_detail("NODES", rows, lambda row: str(row.nodes), numeric=True))
        columns.append(_detail("VENDOR", rows, lambda row: row.vendor))
    if wide and by == "node":
        columns.append(_detail("STATE", rows, lambda row: row.state))
        columns.append(_detail("MODELS", rows, lambda row: ", ".join(row.models)))
    if wide and by == "device":
        columns.append(_detail("MODEL", rows, lambda row: row.model))
        columns.append(_detail("HOLDERS", rows, lambda row: ",".join(row.holders)))
    return columns


def _holder_columns(by: str, rows: list[HolderRow], wide: bool) -> list[Column]:
    columns = [
        Column(by.removeprefix("label=").upper(), [*(row.name for row in rows), "TOTAL"]),
        _summed("ALLOCATED", rows, "allocated"),
        _summed("PENDING", rows, "pending"),
        *([_summed("QUEUED", rows, "queued")] if wide or by == "queue" or any(row.queued for row in rows) else []),
        *telemetry_columns(rows, wide=wide, has_total=True),
    ]
    if by == "workload" or (by == "pod" and any(row.kind != "Pod" for row in rows)):
        columns.insert(1, _detail("KIND", rows, lambda row: row.kind))
    if by == "queue":
        columns.insert(1, _detail("SYSTEM", rows, lambda row: row.kind))
        columns.append(_detail("QUOTA", rows, lambda row: _bound(row.quota), numeric=True))
        columns.append(_detail("LIMIT", rows, lambda row: _bound(row.limit), numeric=True))
        columns.append(_detail("PARENT", rows, lambda row: row.parent or ""))
    if wide:
        columns.append(_detail("NODES", rows, lambda row: listing(row.nodes, most=2)))
        columns.append(
            _detail("MODELS", rows, lambda row: ", ".join(f"{number(n)} {name}" for name, n in row.models.items()))
        )
    return columns


def _bound(cards: Exact | None) -> str:
    return "" if cards is None else number(cards)
