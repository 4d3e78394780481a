"""`gpuledger fit`."""

from collections.abc import Sequence
from typing import Any

import click

from gpuledger.cli.flags import FILE, manifest_namespace, profile_options
from gpuledger.cli.options import Options, exit_with, field_names, shared_options
from gpuledger.cli.table import Column, render
from gpuledger.cli.terminal import paragraph
from gpuledger.cli.why import describe
from gpuledger.ledger.wording import plural
from gpuledger.placement.reasons import Reason
from gpuledger.placement.verdicts import Code
from gpuledger.simulation.profiles import SchedulerProfile
from gpuledger.views.clusters import joint_fit
from gpuledger.views.fit import ClusterFit, Fit, PodPlacement, RolloutFit, WorkloadFit, fit
from gpuledger.views.needs import kinds_to_apply


@click.command("fit", short_help="Work out whether a manifest would run, if it were applied.")
@click.argument("file", type=FILE)
@manifest_namespace
@click.option("--as-new", is_flag=True, help="Ask for a second copy of a workload that exists, and do not replace it.")
@profile_options
@shared_options
def command(options: Options, file: str, namespace: str | None, as_new: bool, profiles: list[SchedulerProfile]) -> None:
    """Work out whether, after `kubectl apply -f FILE`, all its pods would be admitted and could run at once.

    It also says how many replicas would. FILE may be -, for the output of `helm template` or `kustomize build`. The
    exit status is 1 if they do not fit, and 4 if that cannot be told.
    """
    manifest_for = options.manifest_reader(file, namespace)

    def of_cluster(options: Options) -> Fit:
        manifest = manifest_for(options)
        books = options.books(namespace=namespace, owners=True, for_placement=True, also=kinds_to_apply([manifest]))
        return fit(books, manifest, options.clock(), as_new=as_new, profiles=profiles)

    result = joint_fit(options.ask_each(of_cluster)) if options.has_several_clusters else of_cluster(options)
    options.show(result, table=lambda: _table(result, options.wide), csv=_csv)
    exit_with(result.fits)


def _csv(data: dict[str, Any]) -> tuple[list[str], list[dict[str, Any]]]:
    if "clusters" in data:
        return field_names(ClusterFit), data["clusters"]
    return (field_names(PodPlacement), data["placements"]) if data["fits"] else (field_names(Reason), data["reasons"])


def _room(row: WorkloadFit) -> str:
    if row.replicas is None:
        return paragraph(f"The pods of {row.kind} {row.name} are not known.")
    each = f" of {row.pods_per_replica} pods" if row.pods_per_replica != 1 else ""
    text = f"{row.kind} {row.name} asks for {plural(row.replicas, 'replica')}{each}"
    text += f", as {row.scaled_by} will scale it" if row.scaled_by else ""
    text += f", in place of the {plural(row.replaced_pods, 'pod')} that it has" if row.replaced_pods else ""
    if row.max_replicas or (row.max_replicas == 0 and row.max_replicas_exact):
        text += f"; there is room for {'' if row.max_replicas_exact else 'at least '}{row.max_replicas}"
    return paragraph(f"{text}.{_rollout(row.rollout) if row.rollout else ''}")


def _rollout(rollout: RolloutFit) -> str:
    surge = f"surge of {plural(rollout.surge, 'replica')}"
    if rollout.stalls:
        advice = "Let it stop one first, as with maxUnavailable: 1"
        return f" A rollout would never begin: no new pod has room beside the old ones, and none may stop. {advice}."
    return {
        True: f" A rollout has room for its {surge}.",
        False: f" A rollout has no room for its whole {surge}, so new pods will wait for old ones to stop.",
        None: f" Whether a rollout has room for its {surge} cannot be told.",
    }[rollout.surge_fits]


def placements_table(rows: Sequence[PodPlacement], wide: bool) -> str:
    devices = [",".join(each if wide else each.rpartition("/")[2] for each in row.devices) for row in rows]
    columns = [Column("POD", [row.pod for row in rows]), Column("NODE", [row.node for row in rows])]
    return render([*columns, Column("DEVICES", devices)], fit=not wide)


def _table(result: Fit, wide: bool) -> str:
    verdict = {True: "It fits.", False: "It does not fit.", None: "Cannot tell if it fits."}[result.fits]
    verdict = "It fits only by preemption." if result.victims else verdict
    blocks = ["\n".join([verdict, *map(_room, result.workloads)])]
    if clusters := result.clusters:
        columns = [
            Column("CLUSTER", [each.name for each in clusters]),
            Column("FITS", [{True: "yes", False: "no", None: "?"}[each.fits] for each in clusters]),
            Column(
                "MAX REPLICAS", ["" if e.max_replicas is None else str(e.max_replicas) for e in clusters], numeric=True
            ),
            Column("WHY NOT", [each.error or each.reason or "" for each in clusters]),
        ]
        own = "It does not fit." if result.fits is None and result.reasons[0].code != Code.CANNOT_TELL else verdict
        lead = paragraph(f"In {result.cluster}, which has the most room: {own}")
        blocks = [render(columns, fit=not wide), "\n".join([lead, *map(_room, result.workloads)])]
    blocks += [placements_table(result.placements, wide)] if result.placements else []
    if victims := result.victims:
        columns = [
            Column("WOULD BE EVICTED", [each.pod for each in victims]),
            Column("NODE", [e.node for e in victims]),
        ]
        columns.append(Column("PRIORITY", [str(each.priority) for each in victims], numeric=True))
        blocks.append(
            render([*columns, Column("WORKLOAD", [e.workload for e in victims], optional=True)], fit=not wide)
        )
    return "\n\n".join(blocks + describe(result.reasons[1:] if victims else result.reasons, wide))
