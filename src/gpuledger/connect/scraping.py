"""Fetch metric pages. A page that is dead, slow or endless is lost alone."""

import ssl
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING
from urllib.parse import quote, urlsplit

import urllib3
from urllib3.exceptions import HTTPError

from gpuledger.cluster.meta import EMPTY, Ref
from gpuledger.connect.transport import cause_of, is_valid_url, login_in, pools_for, without_password
from gpuledger.errors import ClusterError, GpuledgerError, InputError

if TYPE_CHECKING:
    from gpuledger.connect.client import Client

PAGE_SECONDS = 5.0
# A federated page for 40,000 cards is about a quarter of this.
MAX_PAGE_BYTES = 256 * 2**20
# One node's page is well under 1 MiB, and many are read at once.
MAX_POD_PAGE_BYTES = 8 * 2**20
_PARALLEL_PAGES = 32


def fetch(
    url: str,
    *,
    seconds: float,
    ca_file: str | None = None,
    token: str = "",
    max_bytes: int | None = None,
    extra_headers: Mapping[str, str] = EMPTY,
) -> tuple[int, bytes]:
    """The status and the body. A user and password in the URL are sent as basic authentication."""
    if not is_valid_url(url):
        raise ClusterError("that is not a valid address")
    name, parts = without_password(url), urlsplit(url)
    headers = urllib3.make_headers(accept_encoding="gzip", basic_auth=login_in(parts), user_agent="gpuledger")
    headers |= {"authorization": f"Bearer {token}"} if token else {}
    headers |= extra_headers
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
                return response.status, _whole(
                    iter(partial(response.read1, 2**20), b""), deadline, max_bytes or MAX_PAGE_BYTES
                )
            finally:
                response.close()
    except HTTPError as error:
        raise ClusterError(cause_of(error)) from None


def page_at(url: str, *, token: str = "", max_bytes: int | None = None) -> bytes:
    status, body = fetch(url, seconds=PAGE_SECONDS, token=token, max_bytes=max_bytes)
    if status != 200:
        raise ClusterError(f"it answered {status}")
    return body


def page_of_pod(client: "Client", pod: Ref, port: int) -> bytes:
    """Through the API server's proxy, which works from a laptop too."""
    path = f"/api/v1/namespaces/{quote(pod.namespace, safe='')}/pods/{quote(pod.name, safe='')}:{port}/proxy/metrics"
    deadline = time.monotonic() + PAGE_SECONDS
    with client.stream(path, {}, accept="*/*", silence_seconds=PAGE_SECONDS, retry=False) as lines:
        return _whole((line + b"\n" for line in lines), deadline, MAX_POD_PAGE_BYTES)


def _whole(blocks: Iterable[bytes], deadline: float, limit: int) -> bytes:
    body = bytearray()
    for block in blocks:
        body += block
        if len(body) > limit:
            raise ClusterError(f"it is larger than the limit of {limit // 2**20} MiB")
        if time.monotonic() > deadline:
            raise ClusterError("it did not end in time")
    return bytes(body)


def fetch_all(pages: Mapping[str, Callable[[], bytes]]) -> Iterator[tuple[str, bytes | GpuledgerError]]:
    """By name, each page as it comes, and then why the others did not, in the order given."""
    answers: SimpleQueue[tuple[str, bytes | Exception]] = SimpleQueue()
    waiting, deadlines, failures = iter(pages), dict[str, float](), dict[str, GpuledgerError]()

    def get(name: str) -> None:
        try:
            answers.put((name, pages[name]()))
        except Exception as error:
            answers.put((name, error))

    while True:
        # A server can trickle its headers, which no time-out of the client's covers. So there is no pool of threads:
        # one that is overdue is left behind, and gives up its place.
        for name in islice(waiting, _PARALLEL_PAGES - len(deadlines)):
            deadlines[name] = time.monotonic() + 2 * PAGE_SECONDS
            threading.Thread(target=get, args=(name,), daemon=True).start()
        if not deadlines:
            break
        oldest = next(iter(deadlines))
        try:
            name, answer = answers.get(timeout=max(0, deadlines[oldest] - time.monotonic()))
        except Empty:
            name, answer = oldest, ClusterError("it did not answer in time")
        if deadlines.pop(name, None) is None:
            continue
        if isinstance(answer, bytes):
            yield name, answer
        elif isinstance(answer, GpuledgerError):
            failures[name] = answer
        else:
            raise answer
    yield from ((name, failures[name]) for name in pages if name in failures)
