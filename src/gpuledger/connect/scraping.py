"""Fetch metric pages. A page that is dead, slow or endless is lost alone."""

import ssl
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlsplit

import urllib3
from urllib3.exceptions import HTTPError

from gpuledger.cluster.meta import Ref
from gpuledger.connect.transport import cause_of, pools_for, without_password
from gpuledger.errors import ClusterError, GpuledgerError, InputError

if TYPE_CHECKING:
    from gpuledger.connect.client import Client

PAGE_SECONDS = 5.0
# A federated page for 40,000 cards is about a quarter of this.
MAX_PAGE_BYTES = 256 * 2**20
_PARALLEL_PAGES = 32


def fetch(url: str, *, seconds: float = PAGE_SECONDS, ca_file: str | None = None, token: str = "") -> tuple[int, bytes]:
    """The status and the body. A user and password in the URL are sent as basic authentication."""
    name, parts = without_password(url), urlsplit(url)
    login = unquote(f"{parts.username}:{parts.password or ''}") if parts.username else None
    headers = urllib3.make_headers(accept_encoding="gzip", basic_auth=login, user_agent="gpuledger")
    headers |= {"authorization": f"Bearer {token}"} if token else {}
    try:
        options = {"ssl_context": ssl.create_default_context(cafile=ca_file)} if parts.scheme == "https" else {}
    except OSError as error:
        raise InputError(f"{ca_file}: it is not a readable PEM certificate") from error
    try:
        with pools_for(name, None, options) as pools:
            deadline = time.monotonic() + seconds
            response = pools.request(
                "GET", name, headers=headers, timeout=seconds, retries=False, preload_content=False
            )
            try:
                return response.status, _whole(iter(partial(response.read1, 2**20), b""), deadline)
            finally:
                response.close()
    except HTTPError as error:
        raise ClusterError(cause_of(error)) from None


def page_at(url: str) -> bytes:
    status, body = fetch(url)
    if status != 200:
        raise ClusterError(f"it answered {status}")
    return body


def page_of_pod(client: "Client", pod: Ref, port: int) -> bytes:
    """Through the API server's proxy, which works from a laptop too."""
    path = f"/api/v1/namespaces/{quote(pod.namespace, safe='')}/pods/{quote(pod.name, safe='')}:{port}/proxy/metrics"
    deadline = time.monotonic() + PAGE_SECONDS
    with client.stream(path, {}, accept="*/*", silence_seconds=PAGE_SECONDS, retry=False) as lines:
        return _whole((line + b"\n" for line in lines), deadline)


def _whole(blocks: Iterable[bytes], deadline: float) -> bytes:
    body = bytearray()
    for block in blocks:
        body += block
        if len(body) > MAX_PAGE_BYTES:
            raise ClusterError(f"it is larger than the limit of {MAX_PAGE_BYTES // 2**20} MiB")
        if time.monotonic() > deadline:
            raise ClusterError("it did not end in time")
    return bytes(body)


def fetch_all(pages: Mapping[str, Callable[[], bytes]]) -> Iterator[tuple[str, bytes | GpuledgerError]]:
    """By name, each page or why there is none."""
    pool = ThreadPoolExecutor(_PARALLEL_PAGES)
    futures = {name: pool.submit(get) for name, get in pages.items()}
    try:
        for name, future in futures.items():
            # A server can also trickle its headers, which no time-out of the client's covers.
            if not wait([future], timeout=2 * PAGE_SECONDS).done:
                yield name, ClusterError("it did not answer in time")
            elif isinstance(error := future.exception(), GpuledgerError):
                yield name, error
            else:
                yield name, future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
