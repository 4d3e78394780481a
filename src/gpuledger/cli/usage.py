"""`gpuledger usage`."""

import math
from collections.abc import Iterator, Sequence
from datetime import datetime

import click
from msgspec.structs import replace

from gpuledger.cli.flags import moment, time_flag
from gpuledger.cli.options import Options, field_names, shared_options
from gpuledger.cli.sorting import sort_attribute, sort_option, sorted_by
from gpuledger.cli.table import Column, render
from gpuledger.cli.terminal import paragraph
from gpuledger.errors import InputError
from gpuledger.ledger.wording import plural
from gpuledger.views.history import Period
from gpuledger.views.usage import GROUPINGS, Usage, UsageGap, UsageRow, usage

_MOST_GAPS = 10


@click.command("usage", short_help="Add up GPU-hours held and idle over a period.")
@click.option("--from", "start", required=True, metavar="RFC3339", callback=moment, help="The start of the period.")
@click.option("--to", "end", metavar="RFC3339", callback=moment, help="Its end. The default is now.")
@click.option("--by", type=click.Choice(GROUPINGS), default="namespace", show_default=True)
@click.option("-n", "--namespace", metavar="NAME", help="Only this namespace's rows.")
@click.option("--price", "prices", multiple=True, metavar="MODEL=NUMBER", help="Of a GPU-hour; * is any other model.")
@time_flag("--step", default=None, help="How finely to read the period. At least 1m by default.")
@sort_option
@shared_options
def command(
    options: Options,
    start: datetime,
    end: datetime | None,
    by: str,
    namespace: str | None,
    prices: tuple[str, ...],
    step: float | None,
    sort_by: str | None,
) -> None:
    """Add up GPU-hours from the series that `gpuledger serve` exported to Prometheus."""
    order, rates = sort_attribute(UsageRow, sort_by or "name", by), _rates(prices)
    prometheus = options.prometheus_server()
    if prometheus is None:
        raise InputError("usage reads its history from --prometheus URL")
    period = Period.between(start, end or options.now, step)
    result = usage(prometheus.query_range, period, by=by, namespace=namespace, prices=rates)
    result = replace(
        result,
        rows=sorted_by(result.rows, order),
        # It warns where part of its storage did not answer.
        complete=result.complete and not prometheus.warnings,
        warnings=[*result.warnings, *prometheus.warnings, *_gap_warnings(result.gaps)],
    )
    options.show(
        result, table=lambda: _table(result, bool(rates)), csv=lambda data: (field_names(UsageRow), data["rows"])
    )


def _gap_warnings(gaps: Sequence[UsageGap]) -> Iterator[str]:
    for gap in gaps[:_MOST_GAPS]:
        where = f" for cluster {gap.cluster}" if gap.cluster else ""
        yield f"nothing is counted{where} from {gap.start} to {gap.end}: {gap.reason}"
    if len(gaps) > _MOST_GAPS:
        yield f"`gaps` in `-o json` has {plural(len(gaps) - _MOST_GAPS, 'more gap')}"


def _rates(prices: Sequence[str]) -> dict[str, float]:
    rates: dict[str, float] = {}
    for price in prices:
        model, _, text = price.rpartition("=")
        try:
            rate = float(text)
        except ValueError:
            rate = math.nan
        if not 0 <= rate < math.inf:
            raise InputError(f"--price {price!r} is not MODEL=NUMBER, such as 'NVIDIA L4=0.80'")
        if rates.setdefault(model.strip().lower() or "*", rate) != rate:
            raise InputError(f"--price gives {model.strip() or '*'!r} two prices")
    return rates


def _table(result: Usage, has_prices: bool) -> str:
    def figures(header: str, name: str) -> Column:
        return Column(
            header, ["" if (v := getattr(row, name)) is None else f"{v:,.2f}" for row in result.rows], numeric=True
        )

    columns = [Column(result.by.upper(), [row.name for row in result.rows])]
    columns += [
        figures("GPU-HOURS", "gpu_hours"),
        figures("MEASURED", "measured_gpu_hours"),
        figures("IDLE", "idle_gpu_hours"),
    ]
    columns += [figures("COST", "cost"), figures("IDLE COST", "idle_cost")] if has_prices else []
    totals = result.totals
    parts = ", ".join(
        f"{getattr(totals, state):,.2f} {state}" for state in ("allocated", "free", "unavailable", "unknown")
    )
    return "\n\n".join([render(columns), paragraph(f"In all there were {totals.gpus:,.2f} GPU-hours: {parts}.")])
