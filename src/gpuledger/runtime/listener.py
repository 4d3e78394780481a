"""Serve an application until a signal comes: loopback by default, with a token and TLS if asked, and probes."""

import asyncio
import base64
import hmac
import ipaddress
import os
import signal
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Protocol

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from gpuledger.connect.prometheus import read_token
from gpuledger.errors import InputError
from gpuledger.runtime.certificate import Certificate
from gpuledger.runtime.logs import log

_PROBES = ("/healthz", "/readyz")
# An application's page that holds no data, and can ask for the token itself.
SIGN_IN_PAGE = web.AppKey[Handler]("sign_in_page")
_DRAIN_SECONDS = 10
_CHECK_SECONDS = 0.5


class Backend(Protocol):
    """What runs behind a listener."""

    @property
    def alive(self) -> bool: ...

    @property
    def stale(self) -> str: ...

    def start(self) -> None: ...

    def stop(self) -> None: ...


class Listener(NamedTuple):
    host: str
    port: int
    token_file: str | None = None
    tls: ssl.SSLContext | None = None

    @classmethod
    def parse(
        cls,
        address: str,
        token_file: str | None,
        cert_file: str | None,
        key_file: str | None,
        flags: str = "--tls-cert and --tls-key",
    ) -> "Listener":
        host, _, port = address.rpartition(":")
        if not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536):
            raise InputError(f"{address!r} is not HOST:PORT")
        if token_file:
            read_token(token_file)
        tls = Certificate(cert_file or "", key_file, flags).context if cert_file or key_file else None
        return cls(host.strip("[]") or "127.0.0.1", int(port), token_file, tls)

    def serve(self, app: web.Application, worker: Backend) -> None:
        """Ends on a signal, or with the worker's error if it fails."""
        worker.start()
        try:
            asyncio.run(self._serve(app, worker))
        finally:
            worker.stop()

    async def start(
        self, app: web.Application, *, dead: Callable[[], str], unready: Callable[[], str]
    ) -> web.AppRunner:
        """For a caller with an event loop of its own. Each probe fails while its function names a trouble."""
        app.middlewares.insert(0, self._guard())
        app.router.add_get("/healthz", _probe(dead))
        app.router.add_get("/readyz", _probe(unready))
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=_DRAIN_SECONDS, handler_cancellation=True)
        await runner.setup()
        try:
            await web.TCPSite(runner, self.host, self.port, ssl_context=self.tls).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise InputError(f"cannot listen on {self.host}:{self.port}: {cause}") from error
        host = f"[{self.host}]" if ":" in self.host else self.host
        log.info(f"listening on {'https' if self.tls else 'http'}://{host}:{runner.addresses[0][1]}")
        if not (self.token_file or _is_loopback(self.host)):
            log.warning("anyone who can reach this address can read it; see --token-file")
        return runner

    async def _serve(self, app: web.Application, worker: Backend) -> None:
        loop, stopping = asyncio.get_running_loop(), asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(stopping.set))
        runner = await self.start(
            app, dead=lambda: "" if worker.alive else "the worker has stopped", unready=lambda: worker.stale
        )
        while worker.alive and not stopping.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), _CHECK_SECONDS)
        await runner.cleanup()
        log.info("stopped")

    def _guard(self) -> Middleware:
        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            if request.path in _PROBES:
                return await handler(request)
            if self.token_file and not hmac.compare_digest(_token_in(request), _expected(self.token_file)):
                return await _refusal(request)
            # Otherwise a page elsewhere could point its own name at loopback, and read from us.
            if not self.token_file and _is_loopback(self.host) and not _is_loopback(_host_in(request)):
                raise web.HTTPMisdirectedRequest(text="Use localhost, or start gpuledger with --token-file.\n")
            return await handler(request)

        return guard


async def _refusal(request: web.Request) -> web.StreamResponse:
    """A Basic challenge makes a browser ask for the token in a dialog. Our own page has a form, and wants none."""
    page = request.app.get(SIGN_IN_PAGE) if request.path == "/" else None
    is_ours = page or "X-Gpuledger-Page" in request.headers
    response = await page(request) if page else web.Response(text="401: Unauthorized")
    response.set_status(web.HTTPUnauthorized.status_code)
    response.headers["WWW-Authenticate"] = "Bearer" if is_ours else 'Basic realm="Give the token as the password"'
    return response


def _expected(token_file: str) -> bytes:
    """Read each time, so that it can be replaced. While there is none, nobody gets in."""
    try:
        return read_token(token_file).encode()
    except InputError as error:
        log.error(str(error))
        raise web.HTTPServiceUnavailable(text="The server cannot read its token file.\n") from error


def _host_in(request: web.Request) -> str:
    with suppress(ValueError):
        return request.url.host or ""
    return ""


def _token_in(request: web.Request) -> bytes:
    """A browser cannot be asked for a bearer token, so it may come as a password."""
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    with suppress(ValueError):
        if scheme.lower() == "basic":
            return base64.b64decode(value).partition(b":")[2]
    return value.encode(errors="replace") if scheme.lower() == "bearer" else b""


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _probe(trouble: Callable[[], str]) -> Handler:
    """Probes need no token, so they do not say what the trouble is, and they never wait for the worker."""

    async def answer(_: web.Request) -> web.Response:
        return web.Response(status=503, text="not ok\n") if trouble() else web.Response(text="ok\n")

    return answer
