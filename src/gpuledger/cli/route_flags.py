"""The flags of `gpuledger route`. Where llm-d's picker has the same one, it has the same name."""

import os
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from gpuledger.cli.flags import FILE, switch, time_flag, together
from gpuledger.cli.options import Options
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.selectors import parse_selector
from gpuledger.connect.files import display_name, read_document
from gpuledger.errors import InputError

if TYPE_CHECKING:
    from gpuledger.router.config import Config
    from gpuledger.router.endpoints import EndpointPool

_PORT: dict[str, Any] = {"metavar": "PORT", "show_default": True, "type": click.IntRange(0, 65535)}
_IGNORED: dict[str, Any] = {"hidden": True, "expose_value": False}


@dataclass(frozen=True)
class Flags:
    pool: str | None
    pool_namespace: str | None
    endpoint_selector: str | None
    endpoint_target_ports: tuple[str, ...]
    endpoints: tuple[str, ...]
    config_file: str | None
    config_text: str | None
    once: bool
    models: tuple[str, ...]
    priorities: dict[str, int]
    refresh_metrics_interval: float
    metrics_staleness_threshold: float
    host: str | None
    grpc_port: int
    grpc_health_port: int
    metrics_port: int
    token_file: str | None
    health_checking: bool
    secure_serving: bool
    cert_path: str | None
    drain_timeout: float
    max_body_size: int
    body_mode: str
    metrics_endpoint_auth: bool
    tracing: bool
    ha_enable_leader_election: bool

    @property
    def warnings(self) -> list[str]:
        """For what llm-d's chart may ask of a picker, and this one does not do."""
        notes = {
            "--tracing has no effect: no traces are exported": self.tracing,
            "--ha-enable-leader-election has no effect: every replica serves": self.ha_enable_leader_election,
        }
        return [words for words, applies in notes.items() if applies]


def _priorities(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, int]:
    found = [re.fullmatch(r"(.+)=(-?[0-9]{1,9})", text) for text in texts]
    if not all(found):
        raise click.BadParameter("write NAME=PRIORITY, such as batch=-1")
    return {match[1]: int(match[2]) for match in found if match}


def _size(_: click.Context, __: click.Parameter, text: str) -> int:
    try:
        size = int(Quantity(text).value)
    except ValueError:
        size = 0
    if not 0 < size <= 2**30:
        raise click.BadParameter(f"{text!r} is not a size of up to 1Gi, such as 32Mi")
    return size


route_options = together(
    click.option("--pool", "--pool-name", "pool", metavar="[NAMESPACE/]NAME", help="The InferencePool to serve."),
    click.option("--pool-namespace", metavar="NAME", help="Its namespace. [default: $NAMESPACE, else the context's]"),
    click.option("--endpoint-selector", metavar="LABELS", help="In place of a pool: the pods with these labels."),
    click.option("--endpoint-target-ports", metavar="PORTS", multiple=True, help="Their ports, with commas between."),
    click.option(
        "--endpoint", "endpoints", metavar="IP:PORT", multiple=True, help="In place of a cluster. Repeatable."
    ),
    click.option("--config", "--config-file", "config_file", type=FILE, help="An EndpointPickerConfig."),
    click.option("--config-text", metavar="YAML", help="The same, as text."),
    click.option("--once", is_flag=True, help="Scrape once, show where a request would go, and exit."),
    click.option(
        "--model",
        "models",
        metavar="NAME",
        multiple=True,
        help="A model of the pool, whose counter then starts at 0. A plan is for the first. Repeatable.",
    ),
    click.option(
        "--objective",
        "priorities",
        metavar="NAME=PRIORITY",
        multiple=True,
        callback=_priorities,
        help="As an InferenceObjective. Below 0, its requests are the first to be shed. Repeatable.",
    ),
    time_flag("--refresh-metrics-interval", default="50ms", help="How often to scrape."),
    time_flag("--metrics-staleness-threshold", default="2s", help="How long an overdue reading counts."),
    click.option("--host", metavar="IP", help="Where to listen. [default: everywhere inside a pod, else 127.0.0.1]"),
    click.option("--grpc-port", default=9002, help="For ext_proc.", **_PORT),
    click.option("--grpc-health-port", default=9003, help="For gRPC health, without TLS.", **_PORT),
    click.option("--metrics-port", default=9090, help="For /metrics, /api/v1/route, /healthz and /readyz.", **_PORT),
    click.option("--token-file", type=FILE, help="Require the bearer token in this file on the metrics port."),
    switch("--health-checking", default=False, help="Answer health checks on the ext_proc port too."),
    switch("--secure-serving", default=True, help="TLS on the ext_proc port. [default: on]"),
    click.option(
        "--cert-path", metavar="FOLDER", help="With tls.crt and tls.key. [default: a self-signed certificate]"
    ),
    time_flag("--drain-timeout", default="30s", help="How long requests may go on after SIGTERM."),
    click.option(
        "--max-body-size", default="32Mi", metavar="BYTES", show_default=True, callback=_size, help="Past it, 413."
    ),
    click.option(
        "--body-mode",
        type=click.Choice(["full-duplex", "buffered", "none"]),
        default="full-duplex",
        show_default=True,
        help="For a proxy that does not say how it sends bodies. Envoy does.",
    ),
    switch("--metrics-endpoint-auth", default=False, hidden=True),
    switch("--tracing", default=False, hidden=True),
    switch("--ha-enable-leader-election", default=False, hidden=True),
    switch("--enable-pprof", **_IGNORED),
    switch("--enable-grpc-stream-metrics", **_IGNORED),
    switch("--zap-devel", **_IGNORED),
    switch("--allow-experimental-plugins", **_IGNORED),
    switch("--enable-cert-reload", **_IGNORED),
    click.option("--pool-group", type=click.Choice(["inference.networking.k8s.io"]), **_IGNORED),
    click.option("--zap-encoder", "--zap-log-level", "--v", "-v", **_IGNORED),
    click.option("--refresh-prometheus-metrics-interval", **_IGNORED),
)


def config_of(flags: Flags) -> "Config":
    from gpuledger.router.config import default_config, parse_config, parse_config_text

    if flags.config_file is not None and flags.config_text is not None:
        raise InputError("give --config or --config-text, not both")
    if flags.config_file is not None:
        return parse_config(read_document(flags.config_file), display_name(flags.config_file))
    return default_config() if flags.config_text is None else parse_config_text(flags.config_text, "--config-text")


def pool_of(options: Options, flags: Flags) -> "EndpointPool":
    from gpuledger.router.endpoints import EndpointPool, port_in

    if bool(flags.pool) + bool(flags.endpoint_selector) + bool(flags.endpoints) != 1:
        raise InputError("give one of --pool, --endpoint-selector and --endpoint")
    ports = tuple(port_in(each.strip()) for text in flags.endpoint_target_ports for each in text.split(","))
    if bool(ports) != bool(flags.endpoint_selector) or 0 in ports:
        raise InputError("--endpoint-selector goes with --endpoint-target-ports, such as 8000 or 8000,8001")
    namespace, _, name = (flags.pool or "").rpartition("/")
    if "/" in namespace or (flags.pool and not name):
        raise InputError(f"{flags.pool!r} is not NAMESPACE/NAME")
    if namespace and flags.pool_namespace not in (None, namespace):
        raise InputError("--pool and --pool-namespace name different namespaces")
    namespace = namespace or flags.pool_namespace or ""
    if not (namespace or flags.endpoints):
        namespace = os.environ.get("NAMESPACE") or options.default_namespace
    selector = parse_selector(flags.endpoint_selector) if flags.endpoint_selector else None
    if selector and not selector.requirements:
        raise InputError("an empty --endpoint-selector would send requests to every pod")
    return EndpointPool(Ref(namespace, name), selector, ports)
