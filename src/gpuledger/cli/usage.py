"""`gpuledger usage`."""

import gzip
import math
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from gpuledger.api import load_catalog
from gpuledger.catalog.vendor import names_model
from gpuledger.cli.calendar import UNITS, edges_between, span_of, time_in_name, zone_named
from gpuledger.cli.flags import prices_option, profile_options, time_flag
from gpuledger.cli.options import Options, field_names, shared_options, warn
from gpuledger.cli.progress import progress_bar
from gpuledger.cli.sorting import sort_attribute, sort_option, sorted_by
from gpuledger.cli.table import Column, render
from gpuledger.cli.terminal import paragraph, printable
from gpuledger.cluster.times import moment_of
from gpuledger.connect.files import files_in, read_snapshot
from gpuledger.errors import InputError, suggestion
from gpuledger.ledger.books import Books
from gpuledger.ledger.wording import listing, plural
from gpuledger.policy.prices import ANY_MODEL, Prices
from gpuledger.simulation.profiles import SchedulerProfile
from gpuledger.telemetry import series
from gpuledger.views.history import Period
from gpuledger.views.hours import Count, Hours, Snapshots, hours_in_prometheus
from gpuledger.views.usage import GROUPINGS, Usage, UsageGap, UsageRow, short_time, usage

_MOST_GAPS = 10
# A snapshot whose name puts it further than this outside the period is not read.
_MARGIN = timedelta(days=8)


@click.command("usage", short_help="Add up GPU-hours held and idle over a period, and their cost.")
@click.option(
    "--for", "span", metavar="PERIOD", help="A whole month or day: 2026-03, 2026-03-01, last-month, yesterday."
)
@click.option(
    "--from", "start", metavar="TIME", help="Or the start: 2026-03-01, '2026-03-01 14:00', 7d for a week ago."
)
@click.option("--to", "end", metavar="TIME", help="The end, which is not included. The default is now.")
@click.option("--timezone", default="UTC", show_default=True, metavar="ZONE", help="Where days start: Europe/Berlin.")
@click.option(
    "--by",
    default="namespace",
    metavar="GROUPING",
    help="namespace (the default), workload, model, queue or label=KEY.",
)
@click.option("--every", type=click.Choice(UNITS), help="Give the rows of each such period too.")
@click.option("-n", "--namespace", metavar="NAME", help="Only this namespace's hours in the rows.")
@prices_option
@click.option("--price", "rates", multiple=True, metavar="MODEL=NUMBER", help="Of a GPU-hour; * is any other model.")
@time_flag("--step", default=None, help="How finely to read the period. At least 1m by default.")
@sort_option
@profile_options
@shared_options
def command(
    options: Options,
    span: str | None,
    start: str | None,
    end: str | None,
    timezone: str,
    by: str,
    every: str | None,
    namespace: str | None,
    prices: Prices,
    rates: tuple[str, ...],
    step: float | None,
    sort_by: str | None,
    profiles: list[SchedulerProfile],
) -> None:
    """Add up GPU-hours from the series that `gpuledger serve` exported to --prometheus, or from -f's snapshots."""
    if by not in GROUPINGS and not re.fullmatch(r"label=[\w./-]+", by, re.A):
        hint = suggestion(by, GROUPINGS) or f"; use {', '.join(GROUPINGS)} or label=KEY"
        raise InputError(f"cannot group by {by!r}{hint}")
    order, prices = sort_attribute(UsageRow, sort_by or "name", by), _with_rates(prices, rates)
    first, last = _period(span, start, end, options.now.astimezone(zone_named(timezone)))
    if options.output == "html" and not every:
        days = (last - first).days
        every = "hour" if days < 3 else "day" if days < 95 else "week" if days < 400 else "month"
    edges, prometheus = edges_between(first, last, every), options.prometheus_server()
    Period.between(first, last, step)
    read: Callable[[Period], Hours]
    empty: list[str] = []
    if bool(prometheus) == bool(options.paths) or options.demo:
        raise InputError("usage reads its history from --prometheus URL, or from a folder of snapshots with -f")
    if prometheus is None:
        snapshots = Snapshots(list(_counts(options, first, last, by, profiles, empty)))
        read, step = snapshots.hours, step or max(60, min(snapshots.usual_seconds, (last - first).total_seconds()))
    elif by.startswith("label=") and series.GENERATED_LABEL.fullmatch(by.removeprefix("label=")):
        raise InputError(
            f"controllers set {by} anew for each workload, so `serve` does not export it; use --by workload"
        )
    else:
        read = partial(hours_in_prometheus, prometheus.query_range, by)
    result = usage(read, edges, by=by, namespace=namespace, prices=prices, step_seconds=step, with_periods=bool(every))
    # It warns where part of its storage did not answer.
    troubles = list(dict.fromkeys(prometheus.warnings)) if prometheus else []
    if prometheus and not result.totals.gpus and all(gap.reason == "no data" for gap in result.gaps) and result.gaps:
        troubles.insert(0, f"Prometheus has no {series.STALE} in this period; does it scrape `gpuledger serve`?")
    skipped = [f"left out {plural(len(empty), 'empty file')}: {listing(empty, 3)}"] if empty else []
    result = replace(
        result,
        rows=sorted_by(result.rows, order),
        periods=result.periods and [replace(each, rows=sorted_by(each.rows, order)) for each in result.periods],
        complete=result.complete and not troubles,
        warnings=[*troubles, *skipped, *result.warnings, *_gap_warnings(result.gaps)],
    )
    if options.output == "html":
        from gpuledger.views.usage_page import usage_page

        click.echo(usage_page(result, timezone), nl=False)
        warn(result.warnings)
    else:
        options.show(result, table=lambda: _table(result, bool(prices.gpus), timezone), csv=_csv)


def _period(span: str | None, start: str | None, end: str | None, now: datetime) -> tuple[datetime, datetime]:
    if span and not (start or end):
        first, last = span_of(span, now, "--for")
        if first == last:
            raise InputError(f"--for {span!r} is one moment; give a month or day, such as 2026-03 or 2026-03-01")
        return first, min(last, now) if first < now else last
    if span or not start:
        raise click.UsageError("give either --for, or --from with or without --to")
    return span_of(start, now, "--from")[0], span_of(end, now, "--to")[0] if end else now


def _counts(
    options: Options, first: datetime, last: datetime, by: str, profiles: list[SchedulerProfile], empty: list[str]
) -> Iterator[Count]:
    """One file at a time, so that only one cluster is in memory. When a file was changed says nothing after a copy.

    A `snapshot > FILE` that failed, or still runs, leaves an empty file. Those are added to `empty`.
    """
    catalog, files = load_catalog(options.catalog), [file for path in options.paths for file in files_in(str(path))]
    with progress_bar("files", 1) as progress:
        for done, file in enumerate(dict.fromkeys(files)):
            named = time_in_name(Path(file).name, first.tzinfo or UTC)
            if named and not first - _MARGIN <= named <= last + _MARGIN:
                continue
            if len(files) > 1 and _is_empty(file):
                empty.append(file)
                continue
            snapshot = read_snapshot([file])
            if (at := moment_of(snapshot.taken_at) or (named.timestamp() if named else None)) is None:
                raise InputError(f"{file}: it does not say when it was taken; name it like 2026-03-01T1400.json")
            yield Count.of(Books(snapshot, catalog), at, by, profiles)
            if progress:
                progress(done + 1, len(files))


def _is_empty(file: str) -> bool:
    """What is wrong with one that cannot be read is for the reader to say. A pipe can be read only once."""
    try:
        if not Path(file).is_file():
            return False
        with gzip.open(file) if file.lower().endswith(".gz") else Path(file).open("rb") as stream:
            return not stream.read(1)
    except (OSError, EOFError, zlib.error):
        return False


def _gap_warnings(gaps: Sequence[UsageGap]) -> Iterator[str]:
    for gap in gaps[:_MOST_GAPS]:
        where = f" for cluster {gap.cluster}" if gap.cluster else ""
        yield f"nothing is counted{where} from {gap.start} to {gap.end}: {gap.reason}"
    if len(gaps) > _MOST_GAPS:
        yield f"`gaps` in `-o json` has {plural(len(gaps) - _MOST_GAPS, 'more gap')}"


def _with_rates(prices: Prices, stated: Sequence[str]) -> Prices:
    """Those of the command line win over the file's."""
    rates: dict[str, float] = {}
    for price in stated:
        model, _, text = price.rpartition("=")
        try:
            rate = float(text)
        except ValueError:
            rate = math.nan
        if not 0 <= rate < math.inf:
            raise InputError(f"--price {price!r} is not MODEL=NUMBER, such as 'NVIDIA L4=0.80'")
        if rates.setdefault(model.strip().lower() or ANY_MODEL, rate) != rate:
            raise InputError(f"--price gives {model.strip() or ANY_MODEL!r} two prices")
    # A longer name in the file would win over the flag's.
    kept = {name: rate for name, rate in prices.gpus.items() if not any(names_model(each, name) for each in rates)}
    return replace(prices, gpus={name: rate for name, rate in kept.items() if name.lower() not in rates} | rates)


def _csv(data: dict[str, Any]) -> tuple[list[str], list[dict[str, Any]]]:
    if "periods" not in data:
        return field_names(UsageRow), data["rows"]
    rows = [{"from": each["from"], "to": each["to"], **row} for each in data["periods"] for row in each["rows"]]
    return ["from", "to", *field_names(UsageRow)], rows


def _table(result: Usage, has_prices: bool, timezone: str) -> str:
    dated = [(each.start, row) for each in result.periods or () for row in each.rows]
    rows = [row for _, row in dated] + result.rows

    def figures(header: str, name: str) -> Column:
        return Column(header, ["" if (v := getattr(row, name)) is None else f"{v:,.2f}" for row in rows], numeric=True)

    columns = [Column(result.by.removeprefix("label=").upper(), [row.name for row in rows])]
    if result.periods:
        columns.insert(0, Column("FROM", [short_time(start) for start, _ in dated] + ["TOTAL"] * len(result.rows)))
    columns += [
        figures("GPU-HOURS", "gpu_hours"),
        figures("MEASURED", "measured_gpu_hours"),
        figures("IDLE", "idle_gpu_hours"),
    ]
    cost = f"COST ({printable(result.currency)})" if result.currency else "COST"
    columns += [figures(cost, "cost"), figures("IDLE COST", "idle_cost")] if has_prices else []
    parts = ", ".join(f"{getattr(result.totals, state):,.2f} {state}" for state in series.STATES)
    period = f"From {short_time(result.start)} to {short_time(result.end)} ({timezone})"
    return "\n\n".join(
        [render(columns), paragraph(f"{period} there were {result.totals.gpus:,.2f} GPU-hours: {parts}.")]
    )
