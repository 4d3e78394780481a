"""`gpuledger who`."""

from datetime import datetime
from typing import Any

import click
from msgspec.structs import replace

from gpuledger.cli.check import describe
from gpuledger.cli.options import Options, field_names, filter_options, shared_options
from gpuledger.cli.sorting import sort_attribute, sort_option, sorted_by
from gpuledger.cli.table import Column, render
from gpuledger.cli.telemetry import telemetry_columns
from gpuledger.cli.terminal import paragraph
from gpuledger.ledger.wording import number
from gpuledger.views.who import User, Who, who

_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


@click.command("who", short_help="Show who holds the GPUs of a node.")
@click.argument("node")
@click.argument("gpu", required=False)
@filter_options("holders by label")
@sort_option
@shared_options
def command(
    options: Options, node: str, gpu: str | None, namespace: str | None, selector: str | None, sort_by: str | None
) -> None:
    """Show who holds the GPUs of NODE.

    GPU narrows it to one: a device name, a UUID or a PCI address. A card selects its partitions too.
    """
    order = sort_attribute(User, sort_by or "name", "holder")
    books = options.books(namespace=namespace, owners=True)
    telemetry = options.telemetry(books)
    result = who(books, node.removeprefix("node/"), gpu, namespace=namespace, selector=selector, telemetry=telemetry)
    result = replace(result, holders=sorted_by(result.holders, order), observers=sorted_by(result.observers, order))
    options.show(result, table=lambda: _table(result, options), csv=_csv)


def _csv(data: dict[str, Any]) -> tuple[list[str], list[dict[str, Any]]]:
    rows = [{**user, "role": role} for role in ("holder", "observer") for user in data[f"{role}s"]]
    return [*field_names(User), "role"], rows


def _table(result: Who, options: Options) -> str:
    nobody = f"No holder of {result.gpu or 'any GPU'} on {result.node} was found."
    blocks = [_users("HOLDER", result.holders, options) if result.holders else paragraph(nobody)]
    if result.observers:
        blocks.append(_users("OBSERVER (ADMIN ACCESS)", result.observers, options))
    if result.findings:
        blocks.append(describe(result.findings, options.wide))
    return "\n\n".join(blocks)


def _users(header: str, users: list[User], options: Options) -> str:
    def devices(user: User) -> str:
        return ",".join(device if options.wide else device.rpartition("/")[2] for device in user.devices)

    columns = [
        Column(header, [user.name for user in users]),
        Column("KIND", [user.kind for user in users], optional=True),
        Column("ALLOCATED", [number(user.allocated) for user in users], numeric=True),
        Column("AGE", [_age(user.created, options.now) for user in users], numeric=True, optional=True),
        *telemetry_columns(users, wide=options.wide, has_total=False),
        Column("DEVICES", [devices(user) for user in users]),
    ]
    if options.wide:
        columns.insert(2, Column("WORKLOAD", [user.workload for user in users]))
    return render(columns, fit=not options.wide)


def _age(created: str | None, now: datetime) -> str:
    try:
        seconds = int((now - datetime.fromisoformat(created or "")).total_seconds())
    except (ValueError, TypeError):
        return ""
    return next((f"{seconds // size}{unit}" for unit, size in _UNITS if seconds >= 2 * size), "0s")
