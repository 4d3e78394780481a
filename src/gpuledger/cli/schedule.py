"""`gpuledger schedule`."""

import math
import re
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import click

from gpuledger.catalog import kai
from gpuledger.cli.control import Control, control_options
from gpuledger.cli.flags import FILE, time_flag
from gpuledger.cli.options import Options, shared_options
from gpuledger.cli.table import Column, render
from gpuledger.cli.terminal import paint, paragraph
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.scheduling import USAGE_CONFIG_MAP
from gpuledger.cluster.selectors import parse_selector
from gpuledger.cluster.settings import ConfigMap
from gpuledger.errors import InputError
from gpuledger.ledger.wording import listing, number
from gpuledger.simulation.moves import DEFAULT_MOST_MOVES
from gpuledger.simulation.profiles import SchedulerProfile, Strategy

if TYPE_CHECKING:
    from gpuledger.scheduler.plan import Decision, SchedulePlan

_STRATEGY: dict[str, Any] = {
    "type": click.Choice([each.value for each in Strategy]),
    "default": Strategy.LEAST_WASTE.value,
    "show_default": True,
}
_NAME: dict[str, Any] = {"show_default": True, "metavar": "NAME"}


@click.command("schedule", short_help="Schedule gangs through fair-share queues.")
@click.option(
    "--scheduler-name", default="gpuledger", show_default=True, metavar="NAME", help="Take pods that name it."
)
@click.option("--node-selector", default="", metavar="SELECTOR", help="Use only the nodes with these labels.")
@click.option("--allow-shared-nodes", is_flag=True, help="With --apply, also use nodes that no taint fences off.")
@click.option("--gpu-placement", help="For pods that ask for GPUs.", **_STRATEGY)
@click.option("--cpu-placement", help="For the others.", **_STRATEGY)
@time_flag("--reserve-after", default="10m", help="Keep room for a large job that has waited this long.", never=True)
@time_flag("--staleness-grace-period", default="60s", help="Evict a gang this long below its minimum.", never=True)
@click.option(
    "--max-consolidation-preemptees",
    "most_moves",
    type=click.IntRange(min=-1),
    default=DEFAULT_MOST_MOVES,
    show_default=True,
    metavar="N",
    help="The most pods that are moved to make room for one job; -1 has no bound.",
)
@time_flag("--bind-timeout", default="10m", help="How long devices and volumes may take to be ready.", never=True)
@click.option(
    "--reservation-image", default="", metavar="IMAGE", help="gpuledger's own. It lets --apply bind fractions."
)
@click.option("--reservation-namespace", default=kai.RESERVATION_NAMESPACE, help="Where reservation pods run.", **_NAME)
@click.option("--reservation-service-account", default="gpuledger-reservation", help="It may patch them.", **_NAME)
@click.option("--runtime-class", default="nvidia", help="For them and for fractions; empty for none.", **_NAME)
@click.option("--cdi-enabled", is_flag=True, help="Name a fraction's cards as the device plugin does through CDI.")
@click.option("--webhook-listen", metavar="HOST:PORT", help="Serve the webhook that prepares fractions here.")
@click.option("--webhook-cert", type=FILE, help="Its PEM certificate, which is reloaded when it changes.")
@click.option("--webhook-key", type=FILE, help="Its key, unless that is in the same file.")
@shared_options
@control_options(lease="gpuledger-schedule", port=9478, interval="1s")
def command(
    options: Options,
    control: Control,
    scheduler_name: str,
    node_selector: str,
    allow_shared_nodes: bool,
    gpu_placement: str,
    cpu_placement: str,
    reserve_after: float,
    staleness_grace_period: float,
    most_moves: int,
    bind_timeout: float,
    reservation_image: str,
    reservation_namespace: str,
    reservation_service_account: str,
    runtime_class: str,
    cdi_enabled: bool,
    webhook_listen: str | None,
    webhook_cert: str | None,
    webhook_key: str | None,
) -> None:
    """Place the pods whose schedulerName is gpuledger: gangs whole or not at all, queues by their fair share.

    With -f it prints the plan for a saved cluster. On a live one it advises, and with --apply it binds and evicts.
    """
    from gpuledger.policy.past_usage import history_in
    from gpuledger.scheduler.decide import decide
    from gpuledger.scheduler.plan import SchedulerMemory, SchedulerSettings, SharingSettings

    if not re.fullmatch(r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?", scheduler_name):
        raise InputError(f"--scheduler-name {scheduler_name!r} is not a name that a pod could give")
    if control.apply and scheduler_name == "default-scheduler":
        raise InputError("kube-scheduler takes the pods of default-scheduler; give this one a name of its own")
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?", reservation_namespace):
        raise InputError(f"--reservation-namespace {reservation_namespace!r} is not the name of a namespace")
    if (webhook_listen or webhook_cert or webhook_key) and not (webhook_listen and webhook_cert and reservation_image):
        raise InputError("the webhook needs --webhook-listen, --webhook-cert and --reservation-image")
    if webhook_listen and (options.paths or control.once):
        raise InputError("the webhook keeps running on a live cluster, so it does not go with -f, --demo or --once")
    sharing = SharingSettings(
        reservation_image, reservation_namespace, reservation_service_account, runtime_class, cdi_enabled
    )
    strategies = Strategy(gpu_placement), Strategy(cpu_placement)
    is_fenced = control.apply and not allow_shared_nodes
    profile = SchedulerProfile(scheduler_name, parse_selector(node_selector), *strategies, only_fenced_nodes=is_fenced)
    settings = SchedulerSettings(
        profile,
        reserve_after,
        staleness_grace_period,
        math.inf if most_moves < 0 else most_moves,
        sharing=sharing if reservation_image else None,
    )

    def show(decision: "Decision") -> None:
        options.show(decision.plan, table=lambda: _table(decision.plan, options.wide), csv=_csv)

    if control.reads_files(options):
        books = options.books()
        stored = (each for each in books.snapshot.table(ConfigMap).values() if each.ref.name == USAGE_CONFIG_MAP)
        show(decide(books, settings, SchedulerMemory(usage=next(map(history_in, stored), {})), options.clock()))
        return
    from gpuledger.runtime.listener import Listener
    from gpuledger.scheduler.controller import KINDS, Scheduler

    flags, usage = "--webhook-cert and --webhook-key", Ref(control.lease_namespace, f"{control.lease_name}-usage")
    webhook = Listener.parse(webhook_listen, None, webhook_cert, webhook_key, flags) if webhook_listen else None
    control.run(options, KINDS, lambda loop: Scheduler(loop, settings, bind_timeout, usage, webhook), show)


def _csv(data: dict[str, Any]) -> tuple[list[str], list[dict[str, Any]]]:
    actions = {"bindings": "bind", "evictions": "evict", "waiting": "wait"}
    blank: dict[str, Any] = {"node": None, "devices": [], "reason": None}
    rows = [{"action": action, **blank, **row} for key, action in actions.items() for row in data[key]]
    return ["action", "pod", *blank], rows


def _table(plan: "SchedulePlan", wide: bool) -> str:
    blocks = []
    if queues := plan.queues:
        depths: dict[str | None, int] = {None: -1}
        for queue in queues:
            depths[queue.name] = depths[queue.parent] + 1
        figures = ("quota", "limit", "fair_share", "allocated", "pending")
        columns = [
            Column(name.replace("_", " ").upper(), [_figure(getattr(each, name)) for each in queues], numeric=True)
            for name in figures
        ]
        if any(each.past_usage is not None for each in queues):
            used = ["" if each.past_usage is None else f"{number(100 * each.past_usage, 0)}%" for each in queues]
            columns.append(Column("PAST USAGE", used, numeric=True))
        blocks.append(
            render([Column("QUEUE", ["  " * depths[q.name] + q.name for q in queues]), *columns], fit=not wide)
        )
    if bindings := plan.bindings:
        devices = [[each if wide else each.rpartition("/")[2] for each in row.devices] for row in bindings]
        columns = [Column("BIND", [row.pod for row in bindings]), Column("NODE", [row.node for row in bindings])]
        columns += [Column("DEVICES", [", ".join(each) for each in devices])] if any(devices) else []
        blocks.append(render(columns, fit=not wide))
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for eviction in plan.evictions:
        goes = f" Room is kept for it on {eviction.moved_to}." if eviction.moved_to else ""
        groups["Evict", eviction.reason + goes].append(eviction.pod)
    for waiting in plan.waiting:
        groups["Waiting:", waiting.reason].append(waiting.pod)
    for (verb, reason), pods in groups.items():
        head = paragraph(f"{verb} {listing(pods, most=len(pods) if wide else 4)}")
        blocks.append(f"{paint(head, bold=True)}\n{paragraph(reason, '  ')}")
    return "\n\n".join(blocks + ([] if bindings or plan.waiting else ["No pod is waiting for this scheduler."]))


def _figure(value: Exact | None) -> str:
    return "" if value is None else number(value)
