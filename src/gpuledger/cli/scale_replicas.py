"""`gpuledger scale-replicas`."""

import dataclasses
import re
from typing import TYPE_CHECKING, Any

import click

from gpuledger.cli.control import Control, control_options
from gpuledger.cli.flags import FILE, Flag, profile_options, time_flag
from gpuledger.cli.options import Options, field_names, shared_options
from gpuledger.cli.table import Column, render
from gpuledger.cli.terminal import paragraph, say
from gpuledger.cluster import admission, variants
from gpuledger.cluster.meta import Object
from gpuledger.cluster.selectors import LabelSelector, parse_selector
from gpuledger.cluster.settings import ConfigMap
from gpuledger.errors import InputError
from gpuledger.ledger.wording import number
from gpuledger.replicas.plan import ReplicaPlan, VariantPlan

if TYPE_CHECKING:
    from gpuledger.replicas.decide import ReplicaDecision
    from gpuledger.replicas.gathering import Gatherer
    from gpuledger.replicas.settings import Tuning


def _name(*flags: str, text: str, **more: Any) -> Flag:
    def parse(_: click.Context, __: click.Parameter, value: str) -> str:
        if not re.fullmatch(r"([\w][\w.-]{0,62})?", value, re.A):
            raise click.BadParameter(f"{value!r} is not a name")
        return value

    return click.option(*flags, metavar="NAME", callback=parse, help=text, **{"default": "", **more})


def _labels(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    for value in values:
        if not re.match(r"[a-zA-Z_]\w*=", value, re.A) or not value.isprintable():
            raise click.BadParameter(f"{value!r} is not a label and its value, such as cluster=prod")
    return {value.partition("=")[0]: value.partition("=")[2] for value in values}


def _routers(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[tuple[str, LabelSelector]]:
    for value in values:
        if not re.fullmatch(r"[a-z0-9-]+:.*\S.*", value):
            raise click.BadParameter(f"{value!r} is not a namespace and a selector, such as llm:app=router")
    return [(value.partition(":")[0], parse_selector(value.partition(":")[2])) for value in values]


@click.command("scale-replicas", short_help="Scale model servers by load, at least cost, onto GPUs that exist.")
@profile_options
@shared_options
@control_options(lease="gpuledger-scale-replicas", port=9480, interval="15s")
@click.option(
    "--analyzer",
    type=click.Choice(["tokens", "percent"]),
    default="tokens",
    show_default=True,
    help="Size by tokens, or step one replica at a time by percentages.",
)
@click.option("--count-on-node-groups", is_flag=True, help="Also grant replicas that fit on nodes yet to be added.")
@click.option(
    "--scrape",
    type=click.Choice(["direct", "proxy"]),
    help="Read the model servers' own pages: at their IP addresses, or through the API server.",
)
@click.option(
    "--router-pods",
    multiple=True,
    metavar="NAMESPACE:LABELS",
    callback=_routers,
    help="Read these routers' pages too. Repeatable.",
)
@click.option("--router-token-file", type=FILE, help="A bearer token for them.")
@click.option(
    "--prometheus-label",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_labels,
    help="Read only series with this label, where Prometheus holds several clusters. Repeatable.",
)
@_name("-n", "--namespace", text="Scale only this namespace's variants.", envvar="WATCH_NAMESPACE")
@_name("--controller-instance", text="Scale only variants labelled with this instance.", envvar="CONTROLLER_INSTANCE")
@_name(
    "--config-namespace",
    text="Where the cluster's settings ConfigMaps are.",
    default="workload-variant-autoscaler-system",
    show_default=True,
)
@click.option(
    "--scale-to-zero", is_flag=True, envvar="WVA_SCALE_TO_ZERO", help="Allow it where no ConfigMap says otherwise."
)
@time_flag("--quiet-period", default="10m", help="How long without a request before that, where no ConfigMap says.")
@time_flag("--scale-up-delay", default="0s", help="How long a higher target must hold.", zero=True)
@time_flag("--scale-down-delay", default="5m", help="How long a lower target must hold.", zero=True)
@time_flag("--burst-memory", default="1h", help="For how long room is kept for bursts that recur.", zero=True)
@time_flag("--startup-timeout", default="15m", help="How long a replica that is not ready counts as on its way.")
@time_flag(
    "--peak-window", default="1m", help="The window for peaks of caches and queues, rates, and refused requests."
)
@time_flag("--rate-window", default="5m", help="The window for mean tokens and the hit rate.")
@time_flag("--max-metric-age", default=None, help="Older samples are not used.  [default: 2m, or 5m for a single plan]")
@time_flag("--wake-interval", default="1s", help="How often routers are read while a model is at zero.")
def command(options: Options, control: Control, **flags: Any) -> None:
    """Work out how many replicas each variant of each model needs, and can really get.

    Give it the metrics of vLLM or SGLang with --prometheus, --scrape or --metrics. With -f it prints one plan. On a
    live cluster it advises, and with --apply it exports wva_desired_replicas for HPAs and scales what no HPA owns.
    """
    from gpuledger.policy.node_groups import KINDS as GROUP_KINDS
    from gpuledger.replicas.controller import Autoscaler, Pace
    from gpuledger.replicas.variants import TARGET_KINDS

    from_files = control.reads_files(options)
    tuning = _tuning(flags, is_only_look=from_files or control.once)
    gatherer = _gatherer(options, control, flags, tuning.max_metric_age)
    if from_files:
        _show(options, _plan_from_files(options, gatherer, tuning))
        return
    if not control.once and 2 * control.interval > tuning.max_metric_age:
        raise InputError("--interval must be at most half of --max-metric-age")
    shown: list[object] = []

    def show(decision: "ReplicaDecision") -> None:
        # The figures in a reason change with every reading.
        plan = decision.plan
        gist = [plan.warnings, *((r.name, r.current, r.target, r.desired, r.limited) for r in plan.variants)]
        if gist != shown:
            shown[:] = gist
            _show(options, plan, is_running=not control.once)

    kinds: tuple[type[Object], ...] = (*variants.KINDS, *TARGET_KINDS, *admission.KINDS)
    kinds += GROUP_KINDS if tuning.count_on_node_groups else ()
    pace = Pace(control.interval, flags["wake_interval"])
    # Each reading starts a pass, so the loop's own timer is only for when none comes.
    dataclasses.replace(control, interval=2 * control.interval).run(
        options, kinds, lambda loop: Autoscaler(loop, gatherer, tuning, pace, control.lease_namespace), show
    )


def _tuning(flags: dict[str, Any], *, is_only_look: bool) -> "Tuning":
    from gpuledger.replicas.settings import Tuning
    from gpuledger.replicas.variants import Scope

    return Tuning(
        **{name: flags[name] for name in Tuning._fields if name in flags and name != "max_metric_age"},
        scope=Scope(flags["namespace"], flags["controller_instance"]),
        up_delay=flags["scale_up_delay"],
        down_delay=flags["scale_down_delay"],
        max_metric_age=flags["max_metric_age"] or (300 if is_only_look else 120),
    )


def _gatherer(options: Options, control: Control, flags: dict[str, Any], max_age: float) -> "Gatherer":
    from gpuledger.connect.prometheus import read_token
    from gpuledger.replicas.gathering import Gatherer
    from gpuledger.replicas.pages import Pages
    from gpuledger.replicas.queries import Queries, Windows

    scrape, routers, token_file = flags["scrape"], flags["router_pods"], flags["router_token_file"]
    if options.exporters:
        raise InputError("--exporters reads GPUs, and scale-replicas needs model servers; use --scrape")
    if options.paths and (scrape or routers):
        raise InputError("with -f nothing is scraped; give the pages with --metrics")
    if token_file and (scrape == "proxy" or not routers):
        raise InputError("--router-token-file needs --router-pods, and does not go with --scrape proxy")
    if not (scrape or options.metrics or options.prometheus):
        if control.apply:
            raise InputError("--apply needs metrics: give --prometheus, --scrape or --metrics")
        say("note", "without --prometheus, --scrape or --metrics, every count stays as it is")
    for path in filter(None, (token_file, options.prometheus_token_file)):
        read_token(path)
    is_only_look, prometheus = bool(options.paths) or control.once, options.prometheus_server()
    windows = Windows(flags["peak_window"], flags["rate_window"], max_age)
    proxy = options.lister(None).client if scrape == "proxy" else None
    pages = Pages(options.metrics, windows, is_only_look=is_only_look, proxy=proxy, router_token_file=token_file)
    queries = Queries(prometheus, flags["prometheus_label"], windows) if prometheus else None
    return Gatherer(pages, queries, bool(scrape), routers, is_only_look, options.clock)


def _plan_from_files(options: Options, gatherer: "Gatherer", tuning: "Tuning") -> ReplicaPlan:
    from gpuledger.policy.node_groups import config_map_named
    from gpuledger.replicas.decide import decide
    from gpuledger.replicas.memory import ReplicaMemory
    from gpuledger.replicas.state import restore

    books, memory = options.books(), ReplicaMemory()
    warning = restore(memory, config_map_named(books.snapshot, variants.STATE_CONFIG), tuning.scope)
    readings = gatherer.read([])
    readings = readings._replace(warnings=(*readings.warnings, *filter(None, [warning])))
    return decide(books, readings, books.snapshot.table(ConfigMap), memory, tuning, readings.at).plan


def _show(options: Options, plan: ReplicaPlan, *, is_running: bool = False) -> None:
    options.show(
        plan,
        table=lambda: _table(plan.variants, options.wide, is_running),
        csv=lambda data: (field_names(VariantPlan), data["variants"]),
    )


def _table(rows: list[VariantPlan], wide: bool, is_running: bool) -> str:
    if not rows:
        return f"No variant was found. Annotate an HPA or ScaledObject with {variants.MANAGED} and {variants.MODEL_ID}."

    def counts(header: str, name: str, *, optional: bool = False) -> Column:
        values = [getattr(row, name) for row in rows]
        return Column(header, ["?" if each is None else number(each) for each in values], True, optional)

    columns = [
        Column("VARIANT", [row.name for row in rows]),
        counts("GPUS EACH", "gpus_per_replica"),
        counts("COST", "cost", optional=True),
        Column("LOAD", ["" if row.utilization is None else f"{row.utilization:.0%}" for row in rows], True, True),
        counts("READY", "ready", optional=True),
        counts("CURRENT", "current"),
        counts("TARGET", "target"),
        *([counts("DAMPED", "desired")] if is_running else []),
        Column("LIMITED", [("yes" if row.limited else "") for row in rows]),
    ]
    if wide:
        names = {
            "MODEL": "model",
            "ROLE": "role",
            "GPU": "accelerator",
            "WORKLOAD": "workload",
            "SCALED BY": "scaled_by",
        }
        columns += [Column(header, [getattr(row, name) for row in rows]) for header, name in names.items()]
    reasons = [paragraph(f"{row.name}: {row.reason}") for row in rows]
    return "\n".join([render(columns, fit=not wide), "", *reasons, *([""] if is_running else [])])
