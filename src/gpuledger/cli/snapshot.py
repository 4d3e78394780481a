"""`gpuledger snapshot`."""

import sys

import click

from gpuledger.cli.formats import as_json, as_yaml
from gpuledger.cli.options import Options, shared_options, warn
from gpuledger.errors import InputError
from gpuledger.views.snapshot import export


@click.command("snapshot", short_help="Save what gpuledger reads of a cluster, without its secrets.")
@click.option("--anonymize", is_flag=True, help="Replace names, labels and UUIDs, the same way wherever they occur.")
@shared_options
def command(options: Options, anonymize: bool) -> None:
    """Print the cluster as a List that -f reads: JSON, or YAML with -o yaml.

    It has only the fields that gpuledger's answers depend on, and so no environment variables, commands, images or
    other annotations.
    """
    if options.output in ("csv", "html"):
        raise InputError(f"a snapshot is JSON or YAML, not {options.output}")
    books = options.books(owners=True, for_placement=True)
    data = export(books.snapshot, books.catalog, anonymize=anonymize)
    sys.stdout.write(as_yaml(data) if options.output == "yaml" else as_json(data))
    warn([gap.message for gap in books.snapshot.gaps])
