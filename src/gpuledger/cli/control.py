"""The options that controllers share, and the way from them to a plan or a running loop."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, TypeVar

import click

from gpuledger.api import load_catalog
from gpuledger.cli.flags import FILE, Command, Flag, time_flag, together
from gpuledger.cli.options import Options
from gpuledger.cluster.meta import Object, Ref
from gpuledger.errors import InputError
from gpuledger.ledger.books import Books

if TYPE_CHECKING:
    from gpuledger.runtime.control import Controller, Loop, Plan

P = TypeVar("P", bound="Plan")


@dataclass(frozen=True)
class Control:
    apply: bool
    once: bool
    interval: float
    listen: str
    token_file: str | None
    tls_cert: str | None
    tls_key: str | None
    leader_elect: bool
    lease_namespace: str
    lease_name: str
    lease_duration: float

    def reads_files(self, options: Options) -> bool:
        """If so, the command makes its plan from `options.books()`, and does not call `run`."""
        if self.apply and (options.paths or self.once):
            raise InputError("--apply keeps running on a live cluster, so it does not go with -f, --demo or --once")
        return bool(options.paths)

    def run(
        self,
        options: Options,
        kinds: Iterable[type[Object]],
        controller_for: "Callable[[Loop], Controller[P]]",
        show: Callable[[P], None],
    ) -> P | None:
        """Follow what placement needs, owners, and `kinds`. With `--once`, returns the plan that it showed."""
        # Imported here, so that a plan from files does not load an HTTP server.
        from gpuledger.connect.live import read_cluster
        from gpuledger.connect.watching import Informer
        from gpuledger.runtime.control import Loop
        from gpuledger.runtime.lease import Lease
        from gpuledger.runtime.listener import Listener
        from gpuledger.runtime.logs import log, start_logging
        from gpuledger.runtime.memory import collect_from_now_on

        listener = Listener.parse(self.listen, self.token_file, self.tls_cert, self.tls_key)
        catalog, lister = load_catalog(options.catalog), options.lister(None)
        start_logging()
        informer = Informer(lister, read_cluster(lister, owners=True, for_placement=True, also=kinds))
        books = Books(informer.snapshot, catalog, follow=True)
        elects = self.apply and self.leader_elect
        lease = (
            Lease(lister.client, Ref(self.lease_namespace, self.lease_name), self.lease_duration) if elects else None
        )
        name = str(click.get_current_context().command.name)
        loop = Loop(name, books, informer, lister.client, options.clock, applies=self.apply, lease=lease)
        controller = controller_for(loop)
        if self.once:
            informer.stop()
            controller.check()
            show(plan := controller.decide())
            return plan
        for gap in informer.snapshot.gaps:
            log.warning(gap.message)
        collect_from_now_on()
        loop.run(controller, listener, self.interval, show)
        return None


def listener_options(port: int) -> Flag:
    return together(
        click.option(
            "--listen", default=f"127.0.0.1:{port}", show_default=True, metavar="HOST:PORT", help="Where to listen."
        ),
        click.option("--token-file", type=FILE, help="Require the bearer token in this file."),
        click.option("--tls-cert", type=FILE, help="Serve HTTPS with this PEM certificate."),
        click.option("--tls-key", type=FILE, help="Its key, unless that is in the same file."),
    )


def control_options(*, lease: str, port: int, interval: str, interval_flag: str = "--interval") -> Flag:
    """Put it under `shared_options`. The command gets a Control after its Options."""
    name: dict[str, Any] = {"show_default": True, "metavar": "NAME"}
    add = together(
        click.option("--apply", is_flag=True, help="Carry the plans out. Without it, they are only shown."),
        click.option("--once", is_flag=True, help="Show one plan for the live cluster, and exit."),
        time_flag(interval_flag, "interval", default=interval, help="The longest time between two passes."),
        listener_options(port),
        click.option(
            "--leader-elect/--no-leader-elect", default=True, help="With --apply, write only while holding a Lease."
        ),
        click.option(
            "--leader-elect-resource-namespace",
            "lease_namespace",
            default="kube-system",
            help="The Lease's namespace.",
            **name,
        ),
        click.option("--leader-elect-resource-name", "lease_name", default=lease, help="Its name.", **name),
        time_flag(
            "--leader-elect-lease-duration", "lease_duration", default="15s", help="How long it outlasts a dead leader."
        ),
    )

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(options: Options, **values: Any) -> None:
            command(options, Control(**{field.name: values.pop(field.name) for field in fields(Control)}), **values)

        return add(run)

    return decorate
