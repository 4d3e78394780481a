"""`gpuledger defrag`."""

import click

from gpuledger.cli.fit import placements_table
from gpuledger.cli.flags import FILE, profile_options
from gpuledger.cli.options import Options, exit_with, field_names, shared_options
from gpuledger.cli.terminal import paragraph
from gpuledger.cli.what_if import moves_table
from gpuledger.cli.why import describe
from gpuledger.ledger.wording import plural
from gpuledger.simulation.profiles import SchedulerProfile
from gpuledger.views.defrag import Defrag, defrag, defrag_for
from gpuledger.views.needs import TO_MOVE, kinds_to_apply, kinds_to_explain
from gpuledger.views.what_if import PodMove


@click.command("defrag", short_help="Find the fewest pods to move so that a workload can start.")
@click.argument("name", metavar="[NAMESPACE/POD | KIND/NAMESPACE/NAME]", required=False)
@click.option("--for", "file", type=FILE, help="Make room for this manifest, in place of something that waits.")
@click.option("-n", "--namespace", metavar="NAME", help="For a pod, workload or manifest that names none.")
@profile_options
@shared_options
def command(
    options: Options, name: str | None, file: str | None, namespace: str | None, profiles: list[SchedulerProfile]
) -> None:
    """Print the fewest and cheapest moves that make room for a waiting pod or workload. Nothing is moved.

    The exit status is 1 if no moves help, and 4 if that cannot be told.
    """
    if bool(name) == bool(file):
        raise click.UsageError("name a pod or workload, or give --for FILE, but not both")
    manifests = [options.manifest(file, namespace)] if file else []
    books = options.books(
        owners=True, for_placement=True, also=[*TO_MOVE, *kinds_to_apply(manifests), *kinds_to_explain(name)]
    )
    if name:
        result = defrag(books, name, namespace=namespace or options.default_namespace, profiles=profiles)
    else:
        result = defrag_for(books, manifests[0], profiles=profiles)
    options.show(result, table=lambda: _table(result, options.wide), csv=lambda d: (field_names(PodMove), d["moves"]))
    exit_with(result.possible)


def _table(result: Defrag, wide: bool) -> str:
    if not result.possible:
        head = (
            "No moves make room for it." if result.possible is False else "Cannot tell if any moves make room for it."
        )
        return "\n\n".join([head, *describe(result.reasons, wide)])
    if not result.placements:
        return "Nothing of it is waiting."
    if not result.moves:
        return f"It fits now, with no moves.\n\n{placements_table(result.placements, wide)}"
    fewest = "No plan is shorter." if result.is_fewest else "A shorter plan may exist."
    head = paragraph(f"It fits after {plural(len(result.moves), 'move')}. {fewest}")
    how = (
        "Nothing was changed. Cordon the node that a pod leaves until the pod runs again, or it may go back there. Its "
        "scheduler may choose another place than this, so ask again after each move."
    )
    return "\n\n".join(
        [head, moves_table(result.moves, wide), placements_table(result.placements, wide), paragraph(how)]
    )
