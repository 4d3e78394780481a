"""`gpuledger train`."""

from typing import TYPE_CHECKING, Any

import click

from gpuledger.cli.control import Control, control_options
from gpuledger.cli.flags import FILE, profile_options
from gpuledger.cli.options import Options, exit_with, field_names, shared_options
from gpuledger.cli.table import Column, render
from gpuledger.cli.terminal import paragraph
from gpuledger.errors import InputError
from gpuledger.ledger.wording import number
from gpuledger.simulation.profiles import SchedulerProfile

if TYPE_CHECKING:
    from gpuledger.training.plan import Training, TrainPlan


@click.command("train", short_help="Check Kubeflow TrainJobs, and run them as JobSets.")
@profile_options
@shared_options
@control_options(lease="gpuledger-train", port=9481, interval="1s")
@click.option(
    "--feature-gates", multiple=True, metavar="NAME=BOOL", help="DynamicResourceAllocation=false refuses claims."
)
@click.option("--webhook-listen", metavar="HOST:PORT", help="Serve the validating webhook here.")
@click.option("--webhook-cert", type=FILE, help="Its PEM certificate, which is reloaded when it changes.")
@click.option("--webhook-key", type=FILE, help="Its key, unless that is in the same file.")
@click.option("--own-namespace", default="", metavar="NAME", help="A namespace that the webhook leaves alone.")
def command(
    options: Options,
    control: Control,
    feature_gates: tuple[str, ...],
    webhook_listen: str | None,
    webhook_cert: str | None,
    webhook_key: str | None,
    own_namespace: str,
    profiles: list[SchedulerProfile],
) -> None:
    """Check TrainJobs against their runtimes and the cluster, and render them into JobSets.

    With -f it prints the plan, and the exit status is 1 if a job or runtime is rejected. On a live cluster it advises,
    and with --apply it is the TrainJob controller.
    """
    from gpuledger.training.rules import allows_dra

    dra = allows_dra(",".join(feature_gates))
    if bool(webhook_listen) != bool(webhook_cert) or (webhook_key and not webhook_cert):
        raise InputError("the webhook needs both --webhook-listen and --webhook-cert")
    if webhook_listen and (options.paths or control.once):
        raise InputError("the webhook keeps running on a live cluster, so it does not go with -f, --demo or --once")

    def show(plan: "TrainPlan") -> None:
        options.show(plan.view, table=lambda: _table(plan.view, options.wide), csv=_csv)

    plan: TrainPlan | None
    if control.reads_files(options):
        from gpuledger.training.decide import Decider
        from gpuledger.training.feasibility import Feasibility
        from gpuledger.training.plan import TrainMemory

        books = options.books()
        show(
            plan := Decider(
                books, Feasibility(books, options.clock(), profiles), TrainMemory(), options.clock(), allows_dra=dra
            ).plan()
        )
    else:
        from gpuledger.cluster.trainjobs import KINDS
        from gpuledger.policy.node_groups import KINDS as GROUP_KINDS
        from gpuledger.runtime.listener import Listener
        from gpuledger.training.controller import TrainController, TrainSettings

        flags = "--webhook-cert and --webhook-key"
        webhook = Listener.parse(webhook_listen, None, webhook_cert, webhook_key, flags) if webhook_listen else None
        settings = TrainSettings(dra, webhook, own_namespace, profiles)
        plan = control.run(options, (*KINDS, *GROUP_KINDS), lambda loop: TrainController(loop, settings), show)
    exit_with(not (plan and plan.view.rejected))


def _csv(data: dict[str, Any]) -> tuple[list[str], list[dict[str, Any]]]:
    from gpuledger.training.plan import JobRow

    return field_names(JobRow), data["jobs"]


def _table(result: "Training", wide: bool) -> str:
    rows = result.jobs
    columns = [
        Column("JOB", [row.name for row in rows]),
        Column("STATE", [row.state for row in rows]),
        Column("JOBSET", [row.action or "" for row in rows]),
        Column("PODS", ["" if row.pods is None else str(row.pods) for row in rows], numeric=True),
        Column(
            "GPUS", ["" if r.pods is None else "?" if r.gpus is None else number(r.gpus) for r in rows], numeric=True
        ),
        Column("PROCESSES EACH", [row.processes_per_node or "" for row in rows], numeric=True, optional=True),
    ]
    quiet = ("rejected",) if wide else ("rejected", "complete")
    notes = [f"{row.name}: {row.message}" for row in rows if row.message and row.state not in quiet]
    notes += [
        f"{each.kind} {each.name} is rejected: {': '.join(filter(None, (each.field, each.message)))}."
        for each in result.rejected
    ]
    table = render(columns, fit=not wide) if rows else "There are no TrainJobs."
    return "\n\n".join(filter(None, (table, "\n".join(map(paragraph, notes)))))
