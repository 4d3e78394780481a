"""`gpuledger snapshot`."""

import sys

import click

from gpuledger.cli.formats import as_json, as_yaml
from gpuledger.cli.options import Options, shared_options, warn
from gpuledger.cluster.machines import MachineType
from gpuledger.cluster.settings import ConfigMap
from gpuledger.errors import InputError
from gpuledger.views.snapshot import CONFIG_MAPS, DECISION_KINDS, export


@click.command("snapshot", short_help="Save what gpuledger reads of a cluster, without its secrets.")
@click.option("--anonymize", is_flag=True, help="Replace names, labels and UUIDs, the same way wherever they occur.")
@click.option("--controllers", is_flag=True, help="Add what the controllers read, so that their plans can be replayed.")
@shared_options
def command(options: Options, anonymize: bool, controllers: bool) -> None:
    """Print the cluster as a List that -f reads: JSON, or YAML with -o yaml.

    It has only the fields that gpuledger's answers depend on, and so no environment variables, commands, images or
    other annotations.
    """
    if options.output in ("csv", "html"):
        raise InputError(f"a snapshot is JSON or YAML, not {options.output}")
    if anonymize and controllers:
        raise InputError("--anonymize does not go with --controllers, whose settings hold names in free-form text")
    listed = [kind for kind in DECISION_KINDS if controllers and kind not in (ConfigMap, MachineType)]
    books = options.books(owners=True, for_placement=True, also=listed)
    if controllers and not options.paths:
        from gpuledger.connect.live import read_named

        read_named(options.lister(None), books.snapshot, ConfigMap, CONFIG_MAPS)
    data = export(books.snapshot, books.catalog, anonymize=anonymize, controllers=controllers)
    sys.stdout.write(as_yaml(data) if options.output == "yaml" else as_json(data))
    warn([gap.message for gap in books.snapshot.gaps])
