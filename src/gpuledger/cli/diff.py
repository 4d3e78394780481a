"""`gpuledger diff`."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import click

from gpuledger.cli.flags import FILE, profile_options
from gpuledger.cli.options import Options, filter_options, shared_options
from gpuledger.cli.report import grouping_option
from gpuledger.cli.table import Column, render
from gpuledger.cli.terminal import paragraph
from gpuledger.cli.what_if import totals_table
from gpuledger.errors import InputError
from gpuledger.ledger.wording import listing, number, plural
from gpuledger.simulation.profiles import SchedulerProfile
from gpuledger.views.diff import OF_HARDWARE, OF_HOLDERS, CardChange, Diff, DiffRow, diff
from gpuledger.views.needs import kinds_to_report, needs_owners
from gpuledger.views.report import HARDWARE_GROUPINGS, check_grouping


@click.command("diff", short_help="Show what changed between two snapshots.")
@click.argument("old", type=FILE)
@click.argument("new", type=FILE, required=False)
@grouping_option
@filter_options("nodes by label in rows of hardware, and pods in the others")
@profile_options
@shared_options
def command(
    options: Options,
    old: str,
    new: str | None,
    by: str,
    namespace: str | None,
    selector: str | None,
    profiles: list[SchedulerProfile],
) -> None:
    """Show which cards appeared, went or turned unavailable between OLD and NEW, and who gained and lost.

    Each is a file or folder as for -f. Without NEW, OLD is compared with the live cluster.
    """
    check_grouping(by)
    if new and (options.paths or options.context):
        raise InputError("NEW is the cluster to compare with, so it does not go with -f, --demo or --context")
    saved = replace(options, demo=False, kubeconfig=None, contexts=(), cluster_files={})
    before = replace(saved, files=(old,)).books()
    after = (replace(saved, files=(new,)) if new else options).books(owners=needs_owners(by), also=kinds_to_report(by))
    result = diff(before, after, by=by, namespace=namespace, selector=selector, profiles=profiles)
    options.show(result, table=lambda: _table(result, options.wide), csv=_csv)


def _fields(by: str) -> tuple[str, ...]:
    return OF_HARDWARE if by in HARDWARE_GROUPINGS else OF_HOLDERS


def _csv(data: dict[str, Any]) -> tuple[list[str], list[dict[str, Any]]]:
    pairs = {side + name.title(): (side, name) for name in _fields(data["by"]) for side in ("before", "after")}
    rows = [row | {field: row[side][name] for field, (side, name) in pairs.items()} for row in data["rows"]]
    return ["name", "kind", *pairs], rows


def _cell(row: DiffRow, name: str) -> str:
    before, after = row.before[name], row.after[name]
    change = (
        f" ({'+' if after > before else '-'}{number(max(after - before, before - after))})" if after != before else ""
    )
    return number(after) + change


def _table(result: Diff, wide: bool) -> str:
    blocks, rows = [totals_table(result.before, result.after)], result.rows
    if rows:
        columns = [Column(result.by.removeprefix("label=").upper(), [row.name for row in rows])]
        columns += [Column("KIND", [row.kind for row in rows], optional=True)] if result.by == "workload" else []
        for name in _fields(result.by):
            if wide or any(row.before[name] or row.after[name] for row in rows):
                columns.append(Column(name.upper(), [_cell(row, name) for row in rows], numeric=True))
        blocks.append(render(columns, fit=not wide))
    else:
        blocks.append(paragraph(f"No {result.by.removeprefix('label=')} differs."))
    groups: dict[tuple[str, str], list[CardChange]] = defaultdict(list)
    for each in result.cards:
        groups[each.change, each.model].append(each)
    lines = [
        paragraph(
            f"{plural(sum(each.gpus for each in own), 'GPU')} {change.replace('-', ' ')}: {model} on "
            f"{listing((each.node for each in own), len(own) if wide else 4)}."
        )
        for (change, model), own in sorted(groups.items())
    ]
    return "\n\n".join([*blocks, "\n".join(lines)] if lines else blocks)
