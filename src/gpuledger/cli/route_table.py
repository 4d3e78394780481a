"""The table of `gpuledger route`."""

from gpuledger.cli.table import Column, render
from gpuledger.cli.terminal import paragraph
from gpuledger.router.plan import EndpointRow, RoutePlan


def table(plan: RoutePlan, wide: bool) -> str:
    rows = plan.endpoints
    if not rows:
        return "The pool has no pods, so a request would get 503."

    def figures(header: str, values: list[float | None], form: str) -> Column:
        return Column(header, ["" if value is None else format(value, form) for value in values], numeric=True)

    def note(row: EndpointRow) -> str:
        if row.picked_for:
            return "picked" if row.picked_for == "answer" else f"picked for {row.picked_for}"
        return row.reason or ("saturated" if row.saturated else " ")

    names = dict.fromkeys(name for row in rows for name in row.scores) if wide else {}
    columns = [
        Column("POD", [row.pod for row in rows]),
        *([Column("ADDRESS", [row.address for row in rows], optional=True)] if rows[0].pod != rows[0].address else []),
        figures("GPU", [row.gpu_utilization for row in rows], ".0%"),
        figures("WAITING", [row.waiting for row in rows], "g"),
        figures("RUNNING", [row.running for row in rows], "g"),
        figures("KV", [row.kv_cache_usage for row in rows], ".0%"),
        *(figures(name.upper(), [row.scores.get(name) for row in rows], ".2f") for name in names),
        figures("SCORE", [row.score for row in rows], ".2f"),
        Column("NOTE", list(map(note, rows))),
    ]
    is_filtered = any(row.reason.startswith("filtered") for row in rows)
    verdict = f"go to {plan.pick}" if plan.pick else f"get {429 if is_filtered else 503}"
    verdict += f", for the model {plan.target_model}" if plan.pick and plan.target_model else ""
    return f"{render(columns, fit=not wide)}\n\n{paragraph(f'A request would {verdict}.')}"
