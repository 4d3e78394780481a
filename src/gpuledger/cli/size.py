"""`gpuledger size`."""

import click

from gpuledger.cli.flags import FILE, manifest_namespace
from gpuledger.cli.options import Options, field_names, shared_options
from gpuledger.cli.table import Column, render
from gpuledger.cli.terminal import paragraph
from gpuledger.cluster.quantity import Exact
from gpuledger.ledger.wording import number
from gpuledger.views.size import Size, WorkloadSize, size


@click.command("size", short_help="Work out how many GPUs a manifest needs.")
@click.argument("file", type=FILE)
@manifest_namespace
@shared_options
def command(options: Options, file: str, namespace: str | None) -> None:
    """Work out how many GPUs the workloads in FILE need.

    It knows Kubernetes' own kinds, and those of JobSet, LeaderWorkerSet, Kubeflow, Ray, Volcano, KServe, Argo, Spark
    and AppWrapper. Claim templates, device classes and runtimes come from FILE, or else from the cluster.
    """
    manifest = options.manifest(file, namespace)
    result = size(options.books(cluster_optional=True, also=manifest.needs), manifest)
    options.show(
        result,
        table=lambda: _table(result, options.wide),
        csv=lambda data: (field_names(WorkloadSize, without=("roles",)), data["workloads"]),
    )


def _figure(value: Exact | None) -> str:
    return "?" if value is None else number(value)


def _roles(row: WorkloadSize) -> str:
    return ", ".join(f"{role.pods} {role.name or 'pod'} x {_figure(role.gpus_per_pod)}" for role in row.roles)


def _table(result: Size, wide: bool) -> str:
    rows = result.workloads
    columns = [
        Column("WORKLOAD", [row.name for row in rows]),
        Column("KIND", [row.kind for row in rows], optional=True),
        Column("REPLICAS", [_figure(row.replicas) for row in rows], numeric=True),
        Column("PODS EACH", [_figure(row.pods_per_replica) for row in rows], numeric=True),
        Column("GPUS EACH", [_figure(row.gpus_per_replica) for row in rows], numeric=True),
        Column("SHARED", [_figure(row.shared_gpus) for row in rows], numeric=True),
        Column("TOTAL", [_figure(row.total_gpus) for row in rows], numeric=True),
    ]
    if wide:
        columns.append(Column("ONE REPLICA", [_roles(row) for row in rows]))
    reasons = [paragraph(f"? {row.name}: {row.reason}.") for row in rows if row.reason]
    return "\n".join([render(columns, fit=not wide), *([""] if reasons else []), *reasons])
