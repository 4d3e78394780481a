"""The columns that telemetry adds to a table."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import UNSET

from gpuledger.cli.table import Column
from gpuledger.views.measured import Measured


def telemetry_columns(rows: Sequence[Measured], *, wide: bool, has_total: bool) -> list[Column]:
    if not rows or rows[0].utilization is UNSET:
        return []

    def column(header: str, name: str, text: Callable[[Any], str], *, optional: bool = True) -> Column:
        values = ["" if (value := getattr(row, name)) is None else text(value) for row in rows]
        return Column(header, values + ([" "] if has_total else []), numeric=True, optional=optional)

    columns = [
        column("UTIL", "utilization", lambda value: f"{value:.0%}", optional=False),
        column("MEMORY", "memory_used_bytes", lambda value: f"{value / 2**30:.1f}Gi"),
        column("POWER", "power_watts", lambda value: f"{value:.0f}W"),
        column("TEMP", "temperature_celsius", lambda value: f"{value:.0f}C"),
        column("HEALTHY", "healthy", lambda value: "yes" if value else "NO"),
        column("READ", "age_seconds", lambda value: f"{value:.0f}s ago"),
    ]
    return columns if wide else columns[:2]
