"""The answers of several clusters as one. One that could not be read hides no other."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from msgspec import UNSET
from msgspec.structs import asdict, replace

from gpuledger.errors import GpuledgerError
from gpuledger.ledger.findings import Finding, by_urgency
from gpuledger.views.check import Check
from gpuledger.views.fit import ClusterFit, Fit
from gpuledger.views.report import HolderRow, ModelRow, Report, Row, Totals
from gpuledger.views.result import ClusterStatus, Result

R = TypeVar("R", bound=Result)
# By cluster, in the order in which they were named.
Answers: TypeAlias = Mapping[str, R | GpuledgerError]

# A model, a namespace or a team is the same thing in every cluster. A node, a pod or a queue is not.
_ACROSS_CLUSTERS = ("model", "namespace", "label")
_SUMMED = ("gpus", "allocated", "free", "unavailable", "unknown", "pending", "queued", "in_namespace")


def joint_report(answers: Answers[Report]) -> Report:
    read = _read(answers)
    first = next(iter(read.values()))
    rows: list[Row] = [replace(row, cluster=name) for name, each in read.items() for row in each.rows]
    if first.by.partition("=")[0] in _ACROSS_CLUSTERS:
        groups: dict[str, list[Row]] = {}
        for row in rows:
            groups.setdefault(row.name, []).append(row)
        rows = list(map(_added, groups.values()))
    figures = [asdict(each.totals) for each in read.values()]
    return replace(
        first,
        **_common(answers),
        clusters=_statuses(answers),
        totals=Totals(**{name: sum(each[name] for each in figures) for name in figures[0]}),
        rows=sorted(rows, key=lambda row: row.name),
        findings=_findings({name: each.findings for name, each in read.items()}),
    )


def joint_check(answers: Answers[Check]) -> Check:
    findings = _findings({name: each.findings for name, each in _read(answers).items()})
    return Check(**_common(answers), clusters=_statuses(answers), findings=findings)


def joint_fit(answers: Answers[Fit]) -> Fit:
    """The details are those of the cluster with the most room. It fits if it does in any one."""
    read = _read(answers)
    name, best = max(read.items(), key=lambda e: (e[1].fits is True, e[1].fits is None, e[1].max_replicas or 0))
    rows = []
    for status in _statuses(answers):
        found = read.get(status.name)
        reason = next((each.message for each in found.reasons if each.nodes), None) if found else None
        reason = reason or (found.reasons[0].message if found and found.reasons else None)
        fits, most = (found.fits, found.max_replicas) if found else (None, None)
        rows.append(ClusterFit(**asdict(status), fits=fits, max_replicas=most, reason=reason))
    is_in_doubt = best.fits is False and len(read) < len(answers)
    return replace(best, **_common(answers), fits=None if is_in_doubt else best.fits, cluster=name, clusters=rows)


def _read(answers: Answers[R]) -> dict[str, R]:
    """Where none could be read there is no answer."""
    read = {name: each for name, each in answers.items() if not isinstance(each, GpuledgerError)}
    errors = {name: each for name, each in answers.items() if isinstance(each, GpuledgerError)}
    if not read:
        raise type(next(iter(errors.values())))("; ".join(f"{name}: {error}" for name, error in errors.items()))
    return read


def _common(answers: Answers[R]) -> dict[str, Any]:
    errors = [f"{name} could not be read: {each}" for name, each in answers.items() if isinstance(each, GpuledgerError)]
    read = _read(answers)
    return {
        "complete": not errors and all(each.complete for each in read.values()),
        "warnings": errors + [f"{name}: {warning}" for name, each in read.items() for warning in each.warnings],
    }


def _statuses(answers: Answers[R]) -> list[ClusterStatus]:
    return [
        ClusterStatus(name=name, complete=False, error=str(each))
        if isinstance(each, GpuledgerError)
        else ClusterStatus(name=name, complete=each.complete, error=None)
        for name, each in answers.items()
    ]


def _findings(by_cluster: Mapping[str, Iterable[Finding]]) -> list[Finding]:
    return sorted((replace(each, cluster=name) for name, found in by_cluster.items() for each in found), key=by_urgency)


def _added(rows: Sequence[Any]) -> Row:
    first: Row = rows[0]
    figures = {
        name: sum(getattr(row, name) for row in rows) for name in _SUMMED if getattr(first, name, UNSET) is not UNSET
    }
    if isinstance(first, ModelRow):
        figures["nodes"] = sum(row.nodes for row in rows)
        figures["largest_free_block"] = max(row.largest_free_block for row in rows)
        figures["exact"] = all(row.exact for row in rows)
    if not isinstance(first, HolderRow):
        return replace(first, **figures, cluster=UNSET)
    models = dict(sorted(sum((Counter(row.models) for row in rows), Counter[str]()).items()))
    nodes = [f"{row.cluster}/{node}" for row in rows for node in row.nodes]
    return replace(first, **figures, cluster=UNSET, models=models, nodes=nodes)
