"""`gpuledger check`."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

import click

from gpuledger.cli.options import Options, exit_with, field_names, filter_options, shared_options
from gpuledger.cli.terminal import COLOURS, paint, paragraph, printable
from gpuledger.ledger.findings import SEVERITIES, Finding
from gpuledger.ledger.wording import listing, plural
from gpuledger.views.check import Check, check
from gpuledger.views.clusters import joint_check

_MOST_PER_CODE = 10


@click.command("check", short_help="List what is wrong; exit 1 if there is an error.")
@filter_options("nodes by label")
@shared_options
def command(options: Options, namespace: str | None, selector: str | None) -> None:
    """List what is wrong with the cluster's GPUs, and what to do about it.

    The exit status is 1 if any finding is an error. Warnings leave it at 0.
    """

    def of_cluster(options: Options) -> Check:
        books = options.books(namespace=namespace)
        return check(books, namespace=namespace, selector=selector, telemetry=options.telemetry(books))

    result = joint_check(options.ask_each(of_cluster)) if options.has_several_clusters else of_cluster(options)
    findings = result.findings
    options.show(
        result,
        table=lambda: f"{describe(findings, options.wide)}\n\n{summary(findings)}." if findings else "No findings.",
        csv=lambda data: (field_names(Finding), data["findings"]),
    )
    exit_with(not result.has_errors)


def summary(findings: Sequence[Finding]) -> str:
    counts = Counter(finding.severity for finding in findings)
    return listing(plural(counts[each], "note" if each == "info" else each) for each in SEVERITIES if counts[each])


def describe(findings: Sequence[Finding], wide: bool) -> str:
    """Findings of one code share their advice, so they are printed together."""
    blocks = []
    for _, of_code in groupby(findings, key=lambda finding: finding.code):
        group = list(of_code)
        shown = group if wide else group[:_MOST_PER_CODE]
        lines = []
        for finding in shown:
            severity = paint(finding.severity, COLOURS[finding.severity], bold=True)
            where = f" in {finding.cluster}" if finding.cluster else ""
            lines.append(f"{severity} {finding.code}: {printable(f'{finding.kind} {finding.object}{where}')}")
            lines.append(paragraph(finding.message, "  "))
        if len(shown) < len(group):
            lines.append(f"... and {len(group) - len(shown)} more, which `-o wide` lists")
        blocks.append("\n".join([*lines, paragraph(f"What to do: {group[0].advice}", "  ")]))
    return "\n\n".join(blocks)
