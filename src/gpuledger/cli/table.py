"""Plain tables that fit the screen. They have to be quick at 40,000 rows, which table libraries are not."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from gpuledger.cli.terminal import cells, paint, printable, screen_width
from gpuledger.cluster.quantity import Exact

_GAP = "  "
_NARROWEST_TEXT = 12
_BAR_CELLS = 10
# Allocated, free, unavailable, unknown.
_BAR_ASCII, _BAR_BLOCKS, _BAR_COLOURS = "#.x?", "█░x?", ("cyan", "green", "red", "yellow")


class Column(NamedTuple):
    header: str
    values: Sequence[str]
    numeric: bool = False
    # The first to go on a narrow screen.
    optional: bool = False
    # Values that `usage_bar` made, which are already safe and may hold colour.
    is_bar: bool = False


def render(columns: Sequence[Column], *, fit: bool = True, bold_last: bool = False) -> str:
    shown = [
        column if column.is_bar else column._replace(values=[printable(value) or "-" for value in column.values])
        for column in columns
    ]
    widths = [_BAR_CELLS if c.is_bar else max(map(cells, (c.header, *c.values))) for c in shown]
    if fit and (screen := screen_width()):
        _shrink(shown, widths, screen)
    padded = [
        [_pad(column.header, width, column), *(v if column.is_bar else _pad(v, width, column) for v in column.values)]
        for column, width in zip(shown, widths, strict=True)
    ]
    lines = [_GAP.join(row).rstrip() for row in zip(*padded, strict=True)]
    for at in (0, -1) if bold_last else (0,):
        lines[at] = paint(lines[at], bold=True)
    return "\n".join(lines)


def _shrink(columns: list[Column], widths: list[int], screen: int) -> None:
    """Drop optional columns from the right, then shorten the widest text. Numbers are never cut."""
    for at in reversed(range(len(columns))):
        if columns[at].optional and sum(widths) + len(_GAP) * (len(widths) - 1) > screen:
            del columns[at], widths[at]
    texts = [at for at, column in enumerate(columns) if not (column.numeric or column.is_bar)]
    for _ in range(sum(widths) + len(_GAP) * (len(widths) - 1) - screen if texts else 0):
        widest = max(texts, key=widths.__getitem__)
        if widths[widest] <= _NARROWEST_TEXT:
            break
        widths[widest] -= 1


def _pad(text: str, width: int, column: Column) -> str:
    if cells(text) > width:
        # Names differ mostly at their ends.
        head, tail = text[: width // 3], text[-width:]
        while cells(f"{head}..{tail}") > width:
            tail = tail[1:]
        text = f"{head}..{tail}"
    space = " " * (width - cells(text))
    return space + text if column.numeric else text + space


def usage_bar(parts: Sequence[Exact]) -> str:
    """Allocated, free, unavailable and unknown in proportion. Any that is not 0 gets at least one cell."""
    total = sum(parts)
    if not total:
        return " " * _BAR_CELLS
    exact = [float(part) * _BAR_CELLS / float(total) for part in parts]
    sizes = [max(1, round(size)) if size else 0 for size in exact]
    sizes[sizes.index(max(sizes))] += _BAR_CELLS - sum(sizes)
    marks = _BAR_BLOCKS if sys.stdout.isatty() and "utf" in sys.stdout.encoding.lower() else _BAR_ASCII
    return "".join(paint(mark * size, colour) for mark, size, colour in zip(marks, sizes, _BAR_COLOURS, strict=True))
