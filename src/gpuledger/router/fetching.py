"""One page, fetched over and over on a connection that stays open.

Scrapes share the event loop with picks, and a general client costs three times as much for each. This one follows no
redirect, uses no proxy and asks for no compression, which would only take the model server's time.
"""

import asyncio
import ssl

import httptools

from gpuledger.connect.scraping import MAX_POD_PAGE_BYTES
from gpuledger.router.pages import Location

_FETCH_SECONDS = 1
_HEADERS = "Accept: text/plain\r\nAccept-Encoding: identity\r\nUser-Agent: gpuledger\r\n"


class _ClosedError(ValueError):
    """Before the first byte of an answer."""


class _Connection(asyncio.Protocol):
    """The methods that begin with `on_` are the parser's callbacks."""

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._transport: asyncio.Transport | None = None
        self._answer: asyncio.Future[bytes] | None = None
        self._blocks: list[bytes] = []
        self._size = self._status = 0
        self._says_its_length = False

    def ask(self, request: bytes) -> asyncio.Future[bytes]:
        answer = self._answer = asyncio.get_running_loop().create_future()
        self._size, self._status, self._says_its_length = 0, 0, False
        if self._transport:
            self._transport.write(request)
        else:
            self.connection_lost(None)
        return answer

    def close(self) -> None:
        transport, self._transport = self._transport, None
        if transport:
            transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._size += len(data)
        if self._size > MAX_POD_PAGE_BYTES:
            self._end(ValueError(f"it is larger than the limit of {MAX_POD_PAGE_BYTES // 2**20} MiB"))
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._end(ValueError("its answer is not HTTP/1.1"))

    def connection_lost(self, error: Exception | None) -> None:
        self._transport = None
        # Python's own exporters answer in HTTP/1.0, where a page may end with its connection.
        if self._status and not self._says_its_length and error is None:
            self.on_message_complete()
        else:
            self._end(ValueError("its answer was cut off") if self._size else _ClosedError("it closed the connection"))

    def on_header(self, name: bytes, _: bytes) -> None:
        self._says_its_length |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, block: bytes) -> None:
        self._blocks.append(block)

    def on_message_complete(self) -> None:
        self._end(b"".join(self._blocks) if self._status == 200 else ValueError(f"it answered {self._status}"))

    def _end(self, outcome: bytes | Exception) -> None:
        answer, self._answer, self._blocks = self._answer, None, []
        if answer is None or isinstance(outcome, Exception) or not self._parser.should_keep_alive():
            self.close()
        if answer and not answer.done():
            answer.set_exception(outcome) if isinstance(outcome, Exception) else answer.set_result(outcome)


class Fetcher:
    def __init__(self, location: Location, tls: ssl.SSLContext | None) -> None:
        self._location, self._tls = location, tls
        self._request = f"GET {location.path} HTTP/1.1\r\nHost: {location.address}\r\n{_HEADERS}\r\n".encode()
        self._connection: _Connection | None = None

    async def page(self) -> bytes:
        """Raises OSError or ValueError."""
        try:
            async with asyncio.timeout(_FETCH_SECONDS):
                try:
                    if self._connection:
                        return await self._connection.ask(self._request)
                except _ClosedError:
                    pass  # A server may close a connection that is idle.
                ip, port, loop = self._location.ip, self._location.port, asyncio.get_running_loop()
                _, self._connection = await loop.create_connection(_Connection, ip, port, ssl=self._tls)
                return await self._connection.ask(self._request)
        except TimeoutError:
            self.close()
            raise ValueError(f"no answer within {_FETCH_SECONDS} s") from None

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()
