"""`diff`: how two saved states of a cluster differ."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from gpuledger.cluster.quantity import Exact
from gpuledger.ledger.books import Books
from gpuledger.ledger.entries import Counts, add_up
from gpuledger.simulation.profiles import DEFAULT_PROFILES, SchedulerProfile
from gpuledger.views.report import HARDWARE_GROUPINGS, HolderRow, Report, Totals, report
from gpuledger.views.result import Result, View

OF_HARDWARE = ("gpus", "allocated", "free", "unavailable", "unknown")
OF_HOLDERS = ("allocated", "pending", "queued")


class DiffRow(View, frozen=True, kw_only=True):
    name: str
    # Empty in a row of hardware.
    kind: str
    before: Mapping[str, Exact]
    after: Mapping[str, Exact]


class CardChange(View, frozen=True, kw_only=True):
    node: str
    model: str
    # "appeared", "went", "turned-unavailable" or "recovered".
    change: str
    gpus: Exact


class Diff(Result, frozen=True, kw_only=True):
    by: str
    before: Totals
    after: Totals
    rows: list[DiffRow]
    cards: list[CardChange]


def diff(
    old: Books,
    new: Books,
    *,
    by: str = "model",
    namespace: str | None = None,
    selector: str | None = None,
    profiles: Sequence[SchedulerProfile] = DEFAULT_PROFILES,
) -> Diff:
    before, after = (
        report(each, by=by, namespace=namespace, selector=selector, profiles=profiles, with_findings=False)
        for each in (old, new)
    )
    fields = OF_HARDWARE if by in HARDWARE_GROUPINGS else OF_HOLDERS
    first, second, zeros = _figures(before, fields), _figures(after, fields), dict.fromkeys(fields, 0)
    return Diff(
        complete=before.complete and after.complete,
        warnings=[*(f"before: {each}" for each in before.warnings), *(f"after: {each}" for each in after.warnings)],
        by=by,
        before=before.totals,
        after=after.totals,
        rows=[
            DiffRow(name=key[0], kind=key[1], before=first.get(key, zeros), after=second.get(key, zeros))
            for key in sorted({*first, *second})
            if first.get(key, zeros) != second.get(key, zeros)
        ],
        cards=list(_card_changes(_by_node_and_model(old), _by_node_and_model(new))),
    )


def _figures(result: Report, fields: Sequence[str]) -> dict[tuple[str, str], dict[str, Exact]]:
    return {
        (row.name, row.kind if isinstance(row, HolderRow) else ""): {name: getattr(row, name) for name in fields}
        for row in result.rows
    }


def _by_node_and_model(books: Books) -> dict[tuple[str, str], Counts]:
    lines = defaultdict(list)
    for site, account in books.accounts.items():
        for line in account.lines:
            lines[site, line.model].append(line.counts)
    return {key: add_up(counts) for key, counts in lines.items()}


def _card_changes(old: Mapping[tuple[str, str], Counts], new: Mapping[tuple[str, str], Counts]) -> Iterator[CardChange]:
    """An unavailable card that has gone has not recovered."""
    for key in sorted({*old, *new}):
        before, after = old.get(key, Counts()), new.get(key, Counts())
        went = max(0, before.gpus - after.gpus)
        figures = {
            "appeared": after.gpus - before.gpus,
            "went": went,
            "turned-unavailable": after.unavailable - before.unavailable,
            "recovered": before.unavailable - after.unavailable - went,
        }
        yield from (CardChange(node=key[0], model=key[1], change=name, gpus=n) for name, n in figures.items() if n > 0)
