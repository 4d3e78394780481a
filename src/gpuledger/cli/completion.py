"""`gpuledger completion`."""

import click
from click.shell_completion import BashComplete, FishComplete, ShellComplete, ZshComplete

_SHELLS: dict[str, type[ShellComplete]] = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command("completion", short_help="Print a shell completion script.")
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def command(ctx: click.Context, shell: str) -> None:
    """Print a completion script for a shell.

    \b
    bash:  source <(gpuledger completion bash)
    zsh:   source <(gpuledger completion zsh)
    fish:  gpuledger completion fish | source
    """
    click.echo(_SHELLS[shell](ctx.find_root().command, {}, "gpuledger", "_GPULEDGER_COMPLETE").source())
