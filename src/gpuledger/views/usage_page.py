"""`usage -o html`: one file with a chart over time and the rows. It has no script, and loads nothing."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files

from gpuledger.views.usage import Usage, UsagePeriod, UsageRow, short_time

_STYLE = "".join((files(__package__) / "web" / name).read_text("utf-8") for name in ("page.css", "usage.css"))
# Each has a colour and a pattern. The rest share one more.
_MOST_NAMED = 8
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _TOP = 960, 340, 64, 28, 12
_STROKES = ("", "M0 8L8 0", "M0 4H8", "M0 0L8 8", "M4 0V8", "M0 8L8 0M0 0L8 8", "M3 4H5", "M0 4H8M4 0V8", "")


def usage_page(result: Usage, timezone: str) -> str:
    by, largest = result.by.removeprefix("label="), sorted(result.rows, key=lambda row: -row.gpu_hours)
    named = {(row.name, row.kind): at for at, row in enumerate(largest[:_MOST_NAMED])}
    title = escape(f"GPU-hours by {by}, {short_time(result.start)} to {short_time(result.end)} ({timezone})")
    keys = [
        *((at, name) for (name, _), at in named.items()),
        *([(_MOST_NAMED, "all others")] if largest[_MOST_NAMED:] else []),
    ]
    legend = "".join(
        f'<li><svg aria-hidden="true" width="16" height="16"><rect width="16" height="16" fill="url(#p{at})"/></svg> '
        f"{escape(name)}</li>"
        for at, name in keys
    )
    totals = "".join(
        f"<li><b>{getattr(result.totals, name):,.0f}</b> {'in all' if name == 'gpus' else name}</li>"
        for name in result.totals.__struct_fields__
    )
    warnings = "".join(f'<p class="notice">{escape(each[:1].upper() + each[1:])}.</p>' for each in result.warnings)
    periods = "".join(
        f"<details><summary>{short_time(each.start)}</summary>"
        f"{_table(each.rows, by, result.currency, each.start)}</details>"
        for each in result.periods or ()
    )
    page = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,"><title>{title}</title><style>{_STYLE}</style></head>
<body><main><h1>{title}</h1>{warnings}<ul class="totals">{totals}</ul>
<section class="panel"><ul class="legend">{legend}</ul>
<div class="scroll" tabindex="0" role="region" aria-label="Chart">
<svg class="chart" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="GPU-hours over time">
{"".join(_chart(result.periods or [], named))}</svg></div></section>
<h2>The whole period</h2>{_table(result.rows, by, result.currency, "all")}
<h2>Each period</h2>{periods}</main></body></html>
"""
    return page.encode("ascii", "xmlcharrefreplace").decode()


def _chart(periods: Sequence[UsagePeriod], named: dict[tuple[str, str], int]) -> Iterator[str]:
    """Stacked bars."""
    for at, stroke in enumerate(_STROKES):
        colour = f"c{at}" if at < _MOST_NAMED else "c-other"
        tile = f'<rect width="8" height="8" class="{colour}"/><path d="{stroke or "M0 0"}"/>'
        yield f'<pattern id="p{at}" width="8" height="8" patternUnits="userSpaceOnUse">{tile}</pattern>'
    highest = max((sum(row.gpu_hours for row in each.rows) for each in periods), default=0) or 1
    unit = 10 ** math.floor(math.log10(highest / 4))
    tick = next(each * unit for each in (1, 2, 5, 10) if each * unit * 5 >= highest)
    ticks = math.ceil(highest / tick)
    scale, floor, width = (
        (_HEIGHT - _BOTTOM - _TOP) / (ticks * tick),
        _HEIGHT - _BOTTOM,
        (_WIDTH - _LEFT) / len(periods),
    )
    for at in range(ticks + 1):
        y = floor - at * tick * scale
        yield f'<line x1="{_LEFT}" x2="{_WIDTH}" y1="{y:.1f}" y2="{y:.1f}"/>'
        yield f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{at * tick:,.10g}</text>'
    names = {at: name for (name, _), at in named.items()}
    for position, period in enumerate(periods):
        x, y, stack = _LEFT + position * width, float(floor), [0.0] * (_MOST_NAMED + 1)
        for row in period.rows:
            stack[named.get((row.name, row.kind), _MOST_NAMED)] += row.gpu_hours
        for at, hours in (each for each in enumerate(stack) if each[1]):
            y -= hours * scale
            box = f'x="{x + width * 0.1:.1f}" y="{y:.1f}" width="{width * 0.8:.1f}" height="{hours * scale:.1f}"'
            about = escape(f"{short_time(period.start)}, {names.get(at, 'all others')}: {hours:,.1f}")
            yield f'<rect {box} fill="url(#p{at})"><title>{about}</title></rect>'
        if position % math.ceil(120 / width) == 0 and x + 100 < _WIDTH + width:
            yield f'<text x="{x + width * 0.1:.1f}" y="{_HEIGHT - 8}">{short_time(period.start)}</text>'


def _table(rows: Sequence[UsageRow], by: str, currency: str, name: str) -> str:
    headers = {"gpu_hours": "GPU-hours", "measured_gpu_hours": "Measured", "idle_gpu_hours": "Idle"}
    if any(row.cost is not None for row in rows):
        headers |= {"cost": f"Cost {currency}", "idle_cost": f"Idle cost {currency}"}

    def cells(row: UsageRow) -> str:
        figures = (getattr(row, field) for field in headers)
        return "".join(f'<td class="number">{"-" if each is None else f"{each:,.2f}"}</td>' for each in figures)

    head = f"<th>{escape(by.title())}</th>" + "".join(f'<th class="number">{escape(e)}</th>' for e in headers.values())
    body = "".join(f"<tr><td>{escape(row.name)}</td>{cells(row)}</tr>" for row in rows)
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div class="scroll panel" tabindex="0" role="region" aria-label="Rows of {name}">{table}</div>'
