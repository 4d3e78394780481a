"""A progress bar on standard error, which appears only on a terminal and only once a read has taken a while."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from gpuledger.connect.files import Progress

_QUIET_SECONDS = 0.5
_REDRAW_SECONDS = 0.1
_BAR_CELLS = 30


@contextmanager
def progress_bar(unit: str = "MiB", per_unit: int = 2**20) -> Iterator[Progress | None]:
    if not sys.stderr.isatty() or threading.current_thread() is not threading.main_thread():
        yield None
        return
    next_draw = time.monotonic() + _QUIET_SECONDS
    drawn = 0

    def draw(done: int, total: int | None) -> None:
        nonlocal next_draw, drawn
        if time.monotonic() >= next_draw:
            next_draw = time.monotonic() + _REDRAW_SECONDS
            text = f"Reading {done // per_unit:,} {unit}"
            if total:
                bar = "#" * (_BAR_CELLS * min(done, total) // total)
                text = f"Reading [{bar:<{_BAR_CELLS}}] {done // per_unit:,} of {total // per_unit:,} {unit}"
            drawn = max(drawn, len(text))
            print(f"\r{text:<{drawn}}", end="", file=sys.stderr, flush=True)

    try:
        yield draw
    finally:
        if drawn:
            print(f"\r{'':<{drawn}}\r", end="", file=sys.stderr, flush=True)
