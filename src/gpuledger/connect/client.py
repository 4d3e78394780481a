"""GET requests to an API server: retries, time-outs, fresh credentials, and errors that say what happened."""

import ipaddress
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote, urlencode, urlsplit

import msgspec
import requests.utils
import urllib3
from urllib3.exceptions import HTTPError, MaxRetryError, NewConnectionError, ProxyError, SSLError

from gpuledger.connect.credentials import Access, authenticate
from gpuledger.connect.kubeconfig import Target
from gpuledger.errors import ClusterError, InputError

JSON = "application/json"
PARALLEL_REQUESTS = 8
_CONNECT_SECONDS = 10
_MAX_RETRY_AFTER_SECONDS = 30
_MAX_EVENT_BYTES = 64 * 2**20


class StatusError(ClusterError):
    """The server answered, but not with what was asked for."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """Safe to use from several threads."""

    def __init__(self, target: Target, *, timeout_seconds: float) -> None:
        server = target.cluster["server"].rstrip("/")
        self._url = server if "://" in server else f"https://{server}"
        self._target = target._replace(cluster=target.cluster | {"server": self._url})
        self._timeout_seconds = timeout_seconds
        self._lock = threading.Lock()
        self._session: tuple[Access, urllib3.PoolManager] | None = None
        self.namespace = target.namespace
        self.server = _without_password(self._url)

    def get(self, path: str, query: Mapping[str, object] | None = None, *, accept: str = JSON) -> bytes:
        with self._translated():
            return self._request(path, query or {}, accept, self._timeout_seconds, stream=False).data

    @contextmanager
    def stream(
        self, path: str, query: Mapping[str, object], *, accept: str, silence_seconds: float
    ) -> Iterator[Iterator[bytes]]:
        """The lines of a watch, as they come."""
        with self._translated():
            response = self._request(path, query, accept, silence_seconds, stream=True)
            try:
                yield _lines(response)
            finally:
                response.close()

    def _request(
        self, path: str, query: Mapping[str, object], accept: str, seconds: float, *, stream: bool
    ) -> urllib3.BaseHTTPResponse:
        retries = urllib3.Retry(
            total=6,
            connect=0,
            read=1,
            other=0,
            status_forcelist=(429, 502, 503, 504),
            backoff_factor=0.1,
            retry_after_max=_MAX_RETRY_AFTER_SECONDS,
            raise_on_status=False,
        )
        rejected = None
        while True:
            access, pools = self._current_session(rejected)
            headers = urllib3.HTTPHeaderDict([("Accept", accept), ("User-Agent", "gpuledger"), *access.headers])
            if not stream and not self._target.cluster.get("disable-compression"):
                headers["Accept-Encoding"] = "gzip"
            response = pools.request(
                "GET",
                f"{self._url}{path}?{urlencode(query)}" if query else self._url + path,
                headers=headers,
                timeout=urllib3.Timeout(connect=min(seconds, _CONNECT_SECONDS), read=seconds),
                retries=retries,
                redirect=False,
                preload_content=not stream,
            )
            if response.status == 200:
                return response
            error = self._status_error(response.status, response.data, path, access)
            if response.status != 401 or rejected:
                raise error
            rejected = access

    def _current_session(self, rejected: Access | None) -> tuple[Access, urllib3.PoolManager]:
        with self._lock:
            if self._session is None or self._session[0] is rejected or time.time() > self._session[0].good_until:
                access = authenticate(self._target)
                self._session = access, self._new_pools(access)
            return self._session

    def _new_pools(self, access: Access) -> urllib3.PoolManager:
        options: dict[str, Any] = {"maxsize": PARALLEL_REQUESTS}
        if self._url.startswith("https"):
            options |= {"ssl_context": access.tls, "server_hostname": self._target.cluster.get("tls-server-name")}
            if access.tls.verify_mode == ssl.CERT_NONE:
                options["cert_reqs"] = "CERT_NONE"
                urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
        proxy = str(self._target.cluster.get("proxy-url") or _proxy_from_environment(self._url) or "")
        if not proxy:
            return urllib3.PoolManager(**options)
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        if parts.scheme in ("socks5", "socks5h"):
            from urllib3.contrib.socks import SOCKSProxyManager

            # kubectl leaves it to the proxy to look up the server's name.
            return SOCKSProxyManager(parts._replace(scheme="socks5h").geturl(), **options)
        if parts.scheme not in ("http", "https"):
            raise InputError(f"the proxy {_without_password(proxy)} is not an http, https or socks5 URL")
        login = unquote(f"{parts.username}:{parts.password or ''}") if parts.username else None
        headers = urllib3.make_headers(proxy_basic_auth=login)
        return urllib3.ProxyManager(_without_password(parts.geturl()), proxy_headers=headers, **options)

    def _status_error(self, status: int, body: bytes, path: str, access: Access) -> StatusError:
        if status == 401:
            return StatusError(status, f"{self.server} did not accept the credentials (401); log in again")
        detail = ""
        with suppress(msgspec.DecodeError, KeyError, TypeError):
            detail = f": {msgspec.json.decode(body)['message']}"
        for name, value in access.headers:
            if name == "Authorization":
                detail = detail.replace(value.rpartition(" ")[2], "(hidden)")
        return StatusError(status, f"{self.server} answered {status} for {path}{detail[:400]}")

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except HTTPError as error:
            raise ClusterError(f"cannot reach {self.server}: {_cause(error)}") from None


def _lines(response: urllib3.BaseHTTPResponse) -> Iterator[bytes]:
    rest = b""
    while block := response.read1(2**16):
        *lines, rest = (rest + block).split(b"\n")
        if len(rest) > _MAX_EVENT_BYTES:
            raise ClusterError("a watch sent a line with no end")
        yield from filter(None, lines)


def _cause(error: BaseException) -> str:
    if isinstance(error, MaxRetryError) and error.reason:
        return _cause(error.reason)
    if isinstance(error, ProxyError):
        return f"the proxy failed: {_cause(error.original_error)}"
    if isinstance(error, NewConnectionError):
        return getattr(error.__cause__, "strerror", None) or "no connection could be made"
    if isinstance(error, urllib3.exceptions.TimeoutError):
        return "it did not answer in time"
    if isinstance(error, SSLError):
        return f"TLS failed: {getattr(error.args[0], 'verify_message', None) or error}"
    if isinstance(error, urllib3.exceptions.LocationValueError):
        return "that is not a valid address"
    return "the connection broke" if isinstance(error, urllib3.exceptions.ProtocolError) else str(error)


def _proxy_from_environment(url: str) -> str | None:
    """HTTPS_PROXY and NO_PROXY. As in Go, they never apply to loopback."""
    host = urllib3.util.parse_url(url).host or ""
    with suppress(ValueError):
        if host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback:
            return None
    return requests.utils.get_environ_proxies(url).get(url.partition(":")[0])


def _without_password(url: str) -> str:
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2]}"
