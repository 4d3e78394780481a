"""`gpuledger report`."""

from collections.abc import Callable, Sequence
from typing import Any

import click
from click.shell_completion import CompletionItem
from msgspec.structs import replace

from gpuledger.cli.check import summary
from gpuledger.cli.options import Options, field_names, filter_options, shared_options, warn
from gpuledger.cli.sorting import sort_attribute, sort_option, sorted_by
from gpuledger.cli.table import Column, render, usage_bar
from gpuledger.cli.telemetry import telemetry_columns
from gpuledger.cli.terminal import paragraph
from gpuledger.errors import InputError
from gpuledger.ledger.books import Books
from gpuledger.ledger.wording import listing, number, plural
from gpuledger.views.report import (
    HARDWARE_GROUPINGS,
    HOLDER_GROUPINGS,
    DeviceRow,
    HardwareRow,
    HolderRow,
    ModelRow,
    NodeRow,
    Report,
    check_grouping,
    report,
)
from gpuledger.views.result import View

_ROW_TYPES: dict[str, type[View]] = {"model": ModelRow, "node": NodeRow, "device": DeviceRow}


def _complete_grouping(_: click.Context, __: click.Parameter, start: str) -> list[CompletionItem]:
    return [CompletionItem(by) for by in (*HARDWARE_GROUPINGS, *HOLDER_GROUPINGS, "label=") if by.startswith(start)]


@click.command("report", short_help="Show which GPUs exist, who holds them and what is free.")
@click.option(
    "--by",
    default="model",
    metavar="GROUPING",
    shell_complete=_complete_grouping,
    help="model (the default), node, device, namespace, workload, pod or label=KEY.",
)
@filter_options("nodes by label in rows of hardware, and pods in the others")
@sort_option
@click.option("-w", "--watch", "watching", is_flag=True, help="Keep running, and print again on every change.")
@shared_options
def command(
    options: Options, by: str, namespace: str | None, selector: str | None, sort_by: str | None, watching: bool
) -> None:
    """Show which GPUs exist, who holds them and what is free.

    The unit is one physical card: a MIG slice, a partition or a time-sliced replica is a fraction of one.
    """
    check_grouping(by)
    row_type = _ROW_TYPES.get(by, HolderRow)
    order = sort_attribute(row_type, sort_by or "name", by)
    fields = field_names(row_type, without=() if namespace else ("inNamespace",))

    def view(books: Books) -> Report:
        result = report(books, by=by, namespace=namespace, selector=selector, telemetry=options.telemetry(books))
        return replace(result, rows=sorted_by(result.rows, order))

    def show(result: Report) -> None:
        options.show(result, table=lambda: _table(result, namespace, options.wide), csv=lambda d: (fields, d["rows"]))

    if options.output == "html":
        if watching or namespace or selector:
            raise InputError("the page shows the whole cluster once; `gpuledger serve` keeps it current")
        _write_page(options)
    elif not watching:
        show(view(options.books(namespace=namespace, owners=by == "workload")))
    elif options.paths:
        raise InputError("--watch follows a live cluster, so it does not go with -f or --demo")
    else:
        from gpuledger.cli.watch import watch

        watch(options, view, show, namespace=namespace, owners=by == "workload")


def _write_page(options: Options) -> None:
    from gpuledger.views.fleet import fleet
    from gpuledger.views.page import page

    books = options.books(owners=True, for_placement=True)
    result = fleet(books, options.telemetry(books))
    click.echo(page(result), nl=False)
    warn(result.warnings)


def _table(result: Report, namespace: str | None, wide: bool) -> str:
    hardware = [row for row in result.rows if isinstance(row, HardwareRow)]
    holders = [row for row in result.rows if isinstance(row, HolderRow)]
    totals, notes = result.totals, []
    if hardware:
        table = render(_hardware_columns(result.by, hardware, namespace, wide), fit=not wide, bold_last=True)
        if not all(row.exact for row in hardware):
            notes.append("~ inferred: the cluster does not say how many cards these units are.")
        if result.by == "model":
            notes.append("BLOCK is the most whole free cards on one node.")
    elif holders:
        table = render(_holder_columns(result.by, holders, wide), fit=not wide, bold_last=True)
    else:
        table = "Nothing matches." if totals.gpus or totals.pending else "No GPUs found."
    if totals.gpus and (namespace or not hardware):
        columns = ("allocated", "free", "unavailable", "unknown")
        parts = [f"{number(getattr(totals, name))} {name}" for name in columns if getattr(totals, name)]
        notes.append(f"In all there are {plural(totals.gpus, 'GPU')}: {listing(parts)}.")
    if totals.pending and not holders:
        notes.append(f"Pending pods ask for {plural(totals.pending, 'GPU')}.")
    if not result.complete:
        notes.append("The input is incomplete, so some figures may be too low.")
    if result.findings:
        notes.append(f"Findings: {summary(result.findings)}. See `gpuledger check`.")
    return "\n".join([table, *([""] if notes else []), *map(paragraph, notes)])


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
    if by == "model":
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
        *telemetry_columns(rows, wide=wide, has_total=True),
    ]
    if by == "workload" or (by == "pod" and any(row.kind != "Pod" for row in rows)):
        columns.insert(1, _detail("KIND", rows, lambda row: row.kind))
    if wide:
        columns.append(_detail("NODES", rows, lambda row: listing(row.nodes, most=2)))
        columns.append(
            _detail("MODELS", rows, lambda row: ", ".join(f"{number(n)} {name}" for name, n in row.models.items()))
        )
    return columns
