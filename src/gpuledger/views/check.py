"""`check`: the findings alone."""

from collections.abc import Set

from msgspec import UNSET, UnsetType

from gpuledger.cluster.selectors import parse_selector
from gpuledger.ledger.books import Books
from gpuledger.ledger.findings import Finding, by_urgency
from gpuledger.placement.unservable import unservable
from gpuledger.telemetry.idleness import idle_findings
from gpuledger.telemetry.join import Measurements, Telemetry
from gpuledger.views.measured import measure, telemetry_warnings
from gpuledger.views.result import ClusterStatus, Result


class Check(Result, frozen=True, kw_only=True):
    findings: list[Finding]
    clusters: list[ClusterStatus] | UnsetType = UNSET

    @property
    def has_errors(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)


def check(
    books: Books, *, namespace: str | None = None, selector: str | None = None, telemetry: Telemetry | None = None
) -> Check:
    measurements = measure(books, telemetry)
    return Check(
        complete=books.complete,
        warnings=books.warnings + telemetry_warnings(telemetry, measurements),
        findings=relevant_findings(books, namespace, nodes_matching(books, selector), telemetry, measurements),
    )


def nodes_matching(books: Books, selector: str | None) -> set[str] | None:
    if not selector:
        return None
    picks = parse_selector(selector)
    return {name for name, node in books.snapshot.nodes.items() if picks.matches(node.metadata.labels)}


def relevant_findings(
    books: Books,
    namespace: str | None,
    nodes: Set[str] | None,
    telemetry: Telemetry | None,
    measurements: Measurements | None,
) -> list[Finding]:
    """Leave out what is known to be about another namespace or node."""
    idle = idle_findings(books, telemetry, measurements) if telemetry and measurements else ()
    return [
        finding
        for finding in sorted([*books.findings, *unservable(books), *idle], key=by_urgency)
        if (namespace is None or finding.namespace in (None, namespace))
        and (nodes is None or finding.node is None or finding.node in nodes)
    ]
