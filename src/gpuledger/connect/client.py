"""Requests to an API server: retries, time-outs, fresh credentials, and errors that say what happened."""

import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import urlencode

import msgspec
import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import HTTPError

from gpuledger.connect.credentials import Access, authenticate
from gpuledger.connect.kubeconfig import Target
from gpuledger.connect.transport import cause_of, pools_for, without_password
from gpuledger.connect.wire import Wire
from gpuledger.errors import ClusterError, InputError

JSON = "application/json"
PARALLEL_REQUESTS = 8
_KEPT_CONNECTIONS = 64
_CONNECT_SECONDS = 10
# As in client-go.
_MAX_RETRIES = 10
_MAX_RETRY_AFTER_SECONDS = 60
_MAX_EVENT_BYTES = 64 * 2**20


class StatusError(ClusterError):
    """The server answered, but not with what was asked for."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _Retry(urllib3.Retry):
    RETRY_AFTER_STATUS_CODES = frozenset({429, *range(500, 600)})


class _Write(NamedTuple):
    method: str
    body: bytes
    content_type: str


class _Session(NamedTuple):
    access: Access
    pools: urllib3.PoolManager
    # None behind a proxy.
    wire: Wire | None


class Client:
    """Safe to use from several threads."""

    def __init__(self, target: Target, *, timeout_seconds: float) -> None:
        server = target.cluster["server"].rstrip("/")
        self._url = server if "://" in server else f"https://{server}"
        self._target = target._replace(cluster=target.cluster | {"server": self._url})
        self._timeout_seconds = timeout_seconds
        self._lock = threading.Lock()
        self._session: _Session | None = None
        # As behind Rancher, where a cluster is at a path of the server.
        self._prefix = "".join(self._url.partition("://")[2].partition("/")[1:])
        self.namespace = target.namespace
        self.server = without_password(self._url)

    def get(self, path: str, query: Mapping[str, object] | None = None, *, accept: str = JSON) -> bytes:
        with self._translated():
            return self._request(path, query or {}, accept, self._timeout_seconds, stream=False).data

    def send(
        self, method: str, path: str, body: bytes, content_type: str, query: Mapping[str, object], seconds: float
    ) -> bytes:
        """A write is tried once: whether it is still right a moment later is for the next pass to decide."""
        with self._translated():
            seconds = min(seconds, self._timeout_seconds)
            session = self._current_session(None)
            if session.wire:
                target = self._prefix + (f"{path}?{urlencode(query)}" if query else path)
                status, answer = session.wire.send(method, target, content_type, body, seconds)
                if status in (200, 201, 202):
                    return answer
                # After a 401 nothing was written, and the other way knows how to log in again.
                if status != 401:
                    raise self._status_error(status, answer, path, session.access)
            write = _Write(method, body, content_type)
            return self._request(path, query, JSON, seconds, stream=False, retry=False, write=write).data

    @contextmanager
    def stream(
        self, path: str, query: Mapping[str, object], *, accept: str, silence_seconds: float, retry: bool = True
    ) -> Iterator[Iterator[bytes]]:
        """The lines of a watch, as they come."""
        with self._translated():
            response = self._request(path, query, accept, silence_seconds, stream=True, retry=retry)
            try:
                yield _lines(response)
            finally:
                response.close()

    def _request(
        self,
        path: str,
        query: Mapping[str, object],
        accept: str,
        seconds: float,
        *,
        stream: bool,
        retry: bool = True,
        write: _Write | None = None,
    ) -> urllib3.BaseHTTPResponse:
        retries = _Retry(
            total=_MAX_RETRIES if retry else 0,
            connect=0,
            read=1,
            other=0,
            status_forcelist=(429, 502, 503, 504),
            backoff_factor=0.1,
            backoff_max=1,
            retry_after_max=_MAX_RETRY_AFTER_SECONDS,
            raise_on_status=False,
        )
        rejected = None
        while True:
            access, pools, _ = self._current_session(rejected)
            headers = urllib3.HTTPHeaderDict([("Accept", accept), ("User-Agent", "gpuledger"), *access.headers])
            if not stream and not self._target.cluster.get("disable-compression"):
                headers["Accept-Encoding"] = "gzip"
            if write:
                headers["Content-Type"] = write.content_type
            response = pools.urlopen(
                write.method if write else "GET",
                f"{self._url}{path}?{urlencode(query)}" if query else self._url + path,
                body=write and write.body,
                headers=headers,
                timeout=urllib3.Timeout(connect=min(seconds, _CONNECT_SECONDS), read=seconds),
                retries=retries,
                redirect=False,
                preload_content=not stream,
            )
            if response.status == 200 or (write and response.status in (201, 202)):
                return response
            # Behind the proxy is any pod, whose answer may have no end.
            body = response.read(2**16) if stream else response.data
            if stream:
                response.close()
            error = self._status_error(response.status, body, path, access)
            if response.status != 401 or rejected:
                raise error
            rejected = access

    def _current_session(self, rejected: Access | None) -> _Session:
        with self._lock:
            if (
                self._session is None
                or self._session.access is rejected
                or time.time() > self._session.access.good_until
            ):
                access = authenticate(self._target)
                pools = self._new_pools(access)
                self._session = _Session(access, pools, self._new_wire(access, pools))
            return self._session

    def _new_wire(self, access: Access, pools: urllib3.PoolManager) -> Wire | None:
        url = urllib3.util.parse_url(self._url)
        if type(pools) is not urllib3.PoolManager or not url.host:
            return None
        host, options = url.host.strip("[]"), {k: v for k, v in pools.connection_pool_kw.items() if k != "maxsize"}
        kind = HTTPSConnection if url.scheme == "https" else HTTPConnection
        headers = ("Host", url.netloc or host), ("Accept", JSON), ("User-Agent", "gpuledger"), *access.headers
        return Wire(lambda seconds: kind(host, url.port, timeout=min(seconds, _CONNECT_SECONDS), **options), headers)

    def _new_pools(self, access: Access) -> urllib3.PoolManager:
        options: dict[str, Any] = {"maxsize": _KEPT_CONNECTIONS}
        if self._url.startswith("https"):
            options |= {"ssl_context": access.tls, "server_hostname": self._target.cluster.get("tls-server-name")}
            if access.tls.verify_mode == ssl.CERT_NONE:
                options["cert_reqs"] = "CERT_NONE"
                urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
        try:
            return pools_for(self._url, self._target.cluster.get("proxy-url"), options)
        except ValueError:
            raise InputError("the proxy is not a valid URL") from None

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
            raise ClusterError(f"cannot reach {self.server}: {cause_of(error)}") from None


def _lines(response: urllib3.BaseHTTPResponse) -> Iterator[bytes]:
    rest = b""
    while block := response.read1(2**16):
        *lines, rest = (rest + block).split(b"\n")
        if len(rest) > _MAX_EVENT_BYTES:
            raise ClusterError("it sent a line with no end")
        yield from filter(None, lines)
    yield from filter(None, [rest])
