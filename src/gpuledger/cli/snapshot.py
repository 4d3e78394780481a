"""`gpuledger snapshot`."""

import sys
from typing import TYPE_CHECKING, Any

import click

from gpuledger.api import connect
from gpuledger.cli.formats import as_json, as_yaml
from gpuledger.cli.options import Options, shared_options, warn
from gpuledger.cli.scale_nodes_flags import provider_of, provider_options
from gpuledger.cluster import machines
from gpuledger.cluster.cloud_groups import CloudGroup
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.times import timestamp
from gpuledger.errors import ClusterError, InputError
from gpuledger.views.needs import TO_ANSWER_ALL
from gpuledger.views.snapshot import CONFIG_MAPS, DECISION_KINDS, export

if TYPE_CHECKING:
    from gpuledger.nodes.providers.choice import ProviderChoice


@click.command("snapshot", short_help="Save what gpuledger reads of a cluster, without its secrets.")
@click.option("--anonymize", is_flag=True, help="Replace names, labels and UUIDs, the same way wherever they occur.")
@click.option("--controllers", is_flag=True, help="Add what the controllers read, so that their plans can be replayed.")
@provider_options
@shared_options
def command(options: Options, anonymize: bool, controllers: bool, **flags: Any) -> None:
    """Print the cluster as a List that -f reads: JSON, or YAML with -o yaml.

    It has only the fields that gpuledger's answers depend on, and so no environment variables, commands, images or
    other annotations. With --controllers, give it the options that name the provider of `scale-nodes`.
    """
    if options.output in ("csv", "html"):
        raise InputError(f"a snapshot is JSON or YAML, not {options.output}")
    if anonymize and controllers:
        raise InputError("--anonymize does not go with --controllers, whose settings hold names in free-form text")
    if not controllers and any(value not in (None, (), "clusterapi") for value in flags.values()):
        raise InputError("node groups are saved only with --controllers")
    choice = provider_of(flags) if controllers else None
    elsewhere = machines.SERVED_KINDS if choice and (choice.is_cloud or choice.cloud_config) else ()
    unlisted = (ConfigMap, machines.MachineType, CloudGroup, *elsewhere)
    listed = [kind for kind in DECISION_KINDS if controllers and kind not in unlisted]
    books = options.books(owners=True, for_placement=True, also=[*TO_ANSWER_ALL, *listed])
    if controllers and not options.paths:
        from gpuledger.connect.live import read_named

        read_named(options.lister(None), books.snapshot, ConfigMap, CONFIG_MAPS)
    problems = _add_groups(books.snapshot, choice, options) if choice else []
    taken_at = books.snapshot.taken_at if options.paths and not options.fixed_time else timestamp(options.clock())
    data = export(books.snapshot, books.catalog, anonymize=anonymize, controllers=controllers, taken_at=taken_at)
    sys.stdout.write(as_yaml(data) if options.output == "yaml" else as_json(data))
    warn([*(gap.message for gap in books.snapshot.gaps), *problems])


def _add_groups(snapshot: Snapshot, choice: "ProviderChoice", options: Options) -> list[str]:
    """What `scale-nodes` reads outside the cluster's lists. Returns warnings."""
    from gpuledger.connect.api_objects import Reader
    from gpuledger.connect.live import read_kinds
    from gpuledger.nodes.providers.cluster_api import autoscaled_groups, read_machine_type
    from gpuledger.policy.node_groups import GroupOptions

    if choice.is_cloud:
        for group in choice.cloud(GroupOptions()).groups(snapshot.nodes):
            snapshot.put(group)
    if choice.is_cloud or (options.paths and not choice.cloud_config):
        return []
    lister = (
        connect(choice.cloud_config, None, options.request_timeout) if choice.cloud_config else options.lister(None)
    )
    if choice.cloud_config:
        management = read_kinds(lister, machines.SERVED_KINDS).snapshot
        snapshot.gaps += management.gaps
        for obj in management.objects():
            snapshot.put(obj)
    reader, problems = Reader(lister.client), []
    for ref, scalable in autoscaled_groups(snapshot).items():
        try:
            if found := read_machine_type(reader, scalable):
                snapshot.put(found)
        except (ClusterError, ValueError) as error:
            problems.append(f"the capacity in {ref.name} is not saved: {error}")
    return problems
