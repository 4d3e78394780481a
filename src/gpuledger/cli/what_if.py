"""`gpuledger what-if`."""

from collections.abc import Sequence
from typing import Any

import click

from gpuledger.cli.flags import FILE, profile_options
from gpuledger.cli.options import Options, exit_with, shared_options
from gpuledger.cli.table import Column, render
from gpuledger.cli.terminal import paint, paragraph
from gpuledger.ledger.wording import listing, number, plural
from gpuledger.simulation.profiles import SchedulerProfile
from gpuledger.views.needs import TO_MOVE, kinds_to_apply, kinds_to_explain
from gpuledger.views.report import Totals
from gpuledger.views.what_if import Changes, PodMove, StuckPod, WhatIf, node_counts, what_if

_MOST_ROWS = 30
_LISTS = ("moves", "stranded", "blocked", "starts", "waiting")


@click.command("what-if", short_help="See what a drain, more nodes, or another workload would do.")
@click.option("--drain", multiple=True, metavar="NODE", help="Cordon this node and evict its pods.")
@click.option("--add-nodes", multiple=True, metavar="NODE=N", help="Add N empty nodes like NODE.")
@click.option("--delete", multiple=True, metavar="KIND/NAMESPACE/NAME", help="Delete this workload and its pods.")
@click.option("--with", "manifests", multiple=True, type=FILE, help="Apply this manifest.")
@click.option("-n", "--namespace", metavar="NAME", help="For a workload or manifest that names none.")
@profile_options
@shared_options
def command(
    options: Options,
    drain: tuple[str, ...],
    add_nodes: tuple[str, ...],
    delete: tuple[str, ...],
    manifests: tuple[str, ...],
    namespace: str | None,
    profiles: list[SchedulerProfile],
) -> None:
    """Work out what some changes would do. Nothing is changed in the cluster.

    Each option can be repeated, and they can be mixed. The exit status is 1 if a pod would be stranded, or a disruption
    budget would block its eviction, and 4 if not all pods of a drained node, or their Jobs, could be read.
    """
    if not (drain or add_nodes or delete or manifests):
        raise click.UsageError("give at least one of --drain, --add-nodes, --delete and --with")
    nodes = [name.removeprefix("node/") for name in drain]
    changes = Changes(nodes, node_counts(add_nodes), delete, [options.manifest(each, namespace) for each in manifests])
    kinds = [*TO_MOVE, *kinds_to_apply(changes.apply), *(kind for each in delete for kind in kinds_to_explain(each))]
    books = options.books(owners=True, for_placement=True, also=kinds)
    result = what_if(books, changes, namespace=namespace or options.default_namespace, profiles=profiles)
    options.show(result, table=lambda: _table(result, options.wide), csv=_csv)
    exit_with(result.safe)


def _csv(data: dict[str, Any]) -> tuple[list[str], list[dict[str, Any]]]:
    fields = ["outcome", "pod", "from", "to", "reason"]
    rows = [dict.fromkeys(fields) | {"outcome": name, "to": e.get("node")} | e for name in _LISTS for e in data[name]]
    return fields, rows


def totals_table(before: Totals, after: Totals) -> str:
    always = ("gpus", "allocated", "free", "unavailable", "pending")
    names = [
        each for each in Totals.__struct_fields__ if each in always or getattr(before, each) or getattr(after, each)
    ]
    columns = [
        Column(name.upper(), [number(getattr(each, name)) for each in (before, after)], numeric=True) for name in names
    ]
    return render([Column(" ", ["before", "after"]), *columns])


def moves_table(moves: Sequence[PodMove], wide: bool) -> str:
    columns = [Column("MOVE", [each.pod for each in moves]), Column("FROM", [each.source for each in moves])]
    return render([*columns, Column("TO", [each.to for each in moves])], fit=not wide)


def _grouped(word: str, pods: Sequence[StuckPod], wide: bool) -> list[str]:
    names: dict[str, list[str]] = {}
    for each in pods:
        names.setdefault(each.reason, []).append(each.pod)
    return [
        paint(paragraph(f"{word}: {listing(own, len(own) if wide else 5)}"), bold=True) + "\n" + paragraph(reason, "  ")
        for reason, own in names.items()
    ]


def _table(result: WhatIf, wide: bool) -> str:
    counts: dict[str, Sequence[object]] = {
        "move": result.moves,
        "be stranded": result.stranded,
        "be blocked by a disruption budget": result.blocked,
        "start": result.starts,
    }
    parts = [f"{plural(len(pods), 'pod')} would {verb}" for verb, pods in counts.items() if pods]
    head = f"{listing(parts) or 'No pod would move or start'}."
    if result.safe is None:
        doubt = "Cannot tell if the drain is safe, since not all pods or their Jobs could be read."
        head = f"{doubt} {head}" if parts else doubt
    blocks = [paragraph(head), totals_table(result.before, result.after)]
    blocks += _grouped("stranded", result.stranded, wide) + _grouped("blocked", result.blocked, wide)
    most = None if wide else _MOST_ROWS
    moves, starts = result.moves[:most], result.starts[:most]
    blocks += [moves_table(moves, wide)] if moves else []
    if starts:
        blocks.append(
            render([Column("START", [e.pod for e in starts]), Column("NODE", [e.node for e in starts])], fit=not wide)
        )
    if len(moves) + len(starts) < len(result.moves) + len(result.starts):
        blocks.append("`-o wide` lists every pod.")
    return "\n\n".join(blocks + _grouped("waiting", result.waiting, wide))
