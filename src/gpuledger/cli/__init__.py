"""The command line: options in, tables out. Each command has a module, which is imported only when it is needed."""

import gc
import importlib
import io
import os
import sys
import traceback
from typing import Any, NoReturn

import click

from gpuledger.cli.terminal import say
from gpuledger.errors import ClusterError, GpuledgerError, suggestion

_LOOKING = ("report", "who", "check", "size", "why", "fit", "what-if", "defrag", "diff", "snapshot", "serve", "usage")
_ACTING = ("schedule", "scale-nodes", "scale-replicas", "route", "train")
_COMMANDS = (*_LOOKING, *_ACTING, "completion")
# Only reservation pods run the last, so it is not listed.
_ALL_COMMANDS = (*_COMMANDS, "reserve-gpu")
_EXIT_BAD_INPUT = 2
_EXIT_UNREADABLE = 3
_EXIT_BUG = 70
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _ALL_COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"gpuledger.cli.{cmd_name.replace('-', '_')}").command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _ALL_COMMANDS and not (ctx.resilient_parsing or args[0].startswith("-")):
            ctx.fail(f"there is no command {args[0]!r}{suggestion(args[0], _COMMANDS)}")
        return super().resolve_command(ctx, args)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """As with kubectl, options may come before the command."""
        at = 0
        while at < len(args) and args[at].startswith("-") and args[at] not in ("-h", "--help", "--version"):
            takes_value = (
                args[at] not in ("--demo", "--exporters", "--apply", "--once", "-A", "--all-contexts", "--as-new")
                and "=" not in args[at]
                and (args[at][:2] == "--" or len(args[at]) == 2)
            )
            at += 1 + takes_value
        if 0 < at < len(args) and args[at] in _COMMANDS:
            args = [args[at], *args[:at], *args[at + 1 :]]
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except GpuledgerError as error:
            say("error", str(error))
            ctx.exit(_EXIT_UNREADABLE if isinstance(error, ClusterError) else _EXIT_BAD_INPUT)
        except BrokenPipeError:
            ctx.exit(_EXIT_BROKEN_PIPE)
        except KeyboardInterrupt:
            ctx.exit(_EXIT_INTERRUPTED)


@click.group(cls=_Commands, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gpuledger", message="gpuledger %(version)s")
@click.pass_context
def gpuledger(ctx: click.Context) -> None:
    """Count every GPU of a Kubernetes cluster exactly once.

    \b
    Try it:
      gpuledger report --demo    a made-up cluster
      gpuledger report           the cluster that kubectl would show
    """
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())


def main() -> NoReturn:
    # What a command reads lives until it ends. Looking for cycles among millions of such objects, and freeing them
    # one by one at exit, would take a fifth of the run.
    gc.set_threshold(200_000, 100, 100)
    keep_alive: list[object] = []
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    name = "kubectl gpuledger" if "kubectl-gpuledger" in sys.argv[0] else "gpuledger"
    status = 0
    try:
        gpuledger.main(prog_name=name, complete_var="_GPULEDGER_COMPLETE", obj=keep_alive)
    except SystemExit as done:
        status = done.code if isinstance(done.code, int) else 0
    except Exception:
        # Python's own status, 1, would read as "the answer is no".
        traceback.print_exc()
        status = _EXIT_BUG
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except BrokenPipeError:
        status = _EXIT_BROKEN_PIPE
    os._exit(status)
