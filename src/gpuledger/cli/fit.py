"""`gpuledger fit`."""

from typing import Any

import click

from gpuledger.cli.flags import FILE, profile_options
from gpuledger.cli.options import Options, exit_with, field_names, shared_options
from gpuledger.cli.table import Column, render
from gpuledger.cli.terminal import paragraph
from gpuledger.cli.why import describe
from gpuledger.ledger.wording import plural
from gpuledger.placement.reasons import Reason
from gpuledger.simulation.profiles import SchedulerProfile
from gpuledger.views.fit import Fit, PodPlacement, WorkloadFit, fit


@click.command("fit", short_help="Work out whether a manifest's pods fit, all at once.")
@click.argument("file", type=FILE)
@profile_options
@shared_options
def command(options: Options, file: str, profiles: list[SchedulerProfile]) -> None:
    """Work out whether all pods of the workloads in FILE fit at once, beside those that run now.

    It also says how many replicas would. The exit status is 1 if they do not fit, and 4 if that cannot be told.
    """
    manifest = options.manifest(file)
    result = fit(options.books(for_placement=True, also=manifest.needs), manifest, profiles=profiles)
    options.show(result, table=lambda: _table(result, options.wide), csv=_csv)
    exit_with(result.fits)


def _csv(data: dict[str, Any]) -> tuple[list[str], list[dict[str, Any]]]:
    return (field_names(PodPlacement), data["placements"]) if data["fits"] else (field_names(Reason), data["reasons"])


def _room(row: WorkloadFit) -> str:
    each = f" of {row.pods_per_replica} pods" if row.pods_per_replica != 1 else ""
    room = f"{'' if row.max_replicas_exact else 'at least '}{row.max_replicas}"
    asks = f"{row.kind} {row.name} asks for {plural(row.replicas, 'replica')}{each}"
    return paragraph(f"{asks}; there is room for {room}." if row.max_replicas is not None else f"{asks}.")


def _table(result: Fit, wide: bool) -> str:
    verdict = {True: "It fits.", False: "It does not fit.", None: "Cannot tell if it fits."}[result.fits]
    blocks = ["\n".join([verdict, *map(_room, result.workloads)])]
    if rows := result.placements:
        devices = [",".join(each if wide else each.rpartition("/")[2] for each in row.devices) for row in rows]
        columns = [Column("POD", [row.pod for row in rows]), Column("NODE", [row.node for row in rows])]
        blocks.append(render([*columns, Column("DEVICES", devices)], fit=not wide))
    return "\n\n".join(blocks + describe(result.reasons, wide))
