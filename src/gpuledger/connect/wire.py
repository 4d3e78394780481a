"""Writes on connections that stay open, each in one system call.

A scheduler makes four for every pod, and through a general client they take half of its CPU. This one uses no proxy,
follows no redirect and asks for no compression. It raises urllib3's errors, as every other request does.
"""

import re
import socket
import ssl
from collections import deque
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import BinaryIO, NamedTuple

from urllib3 import exceptions
from urllib3.connection import HTTPConnection
from urllib3.util import wait_for_read

_STATUS = re.compile(rb"HTTP/1\.([01]) (\d{3})")
_MAX_LINE_BYTES, _MAX_HEADERS = 2**16, 200


class _Line(NamedTuple):
    socket: socket.socket
    reader: BinaryIO

    def close(self) -> None:
        self.reader.close()
        self.socket.close()


class Wire:
    """Safe to use from several threads."""

    def __init__(self, new: Callable[[float], HTTPConnection], headers: Iterable[tuple[str, str]]) -> None:
        """`new` makes a connection, which may take that many seconds to open."""
        self._new = new
        self._headers = list(headers)
        self._idle: deque[_Line] = deque()

    @cached_property
    def _head(self) -> str:
        return "".join(f"{_one_line(name)}: {_one_line(value)}\r\n" for name, value in self._headers)

    def send(self, method: str, target: str, content_type: str, body: bytes, seconds: float) -> tuple[int, bytes]:
        head = f"{method} {_one_line(target)} HTTP/1.1\r\n{self._head}Content-Type: {content_type}\r\n"
        line, stays_open = None, False
        try:
            line = self._take(seconds)
            line.socket.settimeout(seconds)
            line.socket.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
            status, answer, stays_open = _read(line.reader)
            return status, answer
        except TimeoutError as error:
            raise exceptions.TimeoutError from error
        except ssl.SSLCertVerificationError as error:
            raise exceptions.SSLError(error) from error
        except (OSError, ValueError) as error:
            raise exceptions.ProtocolError from error
        finally:
            if line:
                self._idle.append(line) if stays_open else line.close()

    def _take(self, seconds: float) -> _Line:
        while True:
            try:
                line = self._idle.pop()
            except IndexError:
                (connection := self._new(seconds)).connect()
                return _Line(connection.sock, connection.sock.makefile("rb"))
            # A write is tried only once, so it must not go to a connection that the server has closed.
            if not wait_for_read(line.socket, 0):
                return line
            line.close()


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise exceptions.ProtocolError
    return text


def _read(reader: BinaryIO) -> tuple[int, bytes, bool]:
    """The status, the body, and whether the connection can be used again."""
    if not (start := _STATUS.match(reader.readline(_MAX_LINE_BYTES))):
        raise ValueError("it is not HTTP")
    headers, status = _fields(reader), int(start[2])
    if status < 200:
        return _read(reader)
    stays_open = start[1] == b"1" and headers.get(b"connection") != b"close"
    if headers.get(b"transfer-encoding") == b"chunked":
        chunks = []
        while size := int(reader.readline(_MAX_LINE_BYTES).partition(b";")[0], 16):
            chunks.append(_exactly(reader, size))
            _exactly(reader, 2)
        _fields(reader)
        return status, b"".join(chunks), stays_open
    if b"content-length" in headers or status in (204, 304):
        return status, _exactly(reader, int(headers.get(b"content-length", 0))), stays_open
    return status, reader.read(), False


def _fields(reader: BinaryIO) -> dict[bytes, bytes]:
    found: dict[bytes, bytes] = {}
    for _count in range(_MAX_HEADERS):
        if (line := reader.readline(_MAX_LINE_BYTES)) in (b"\r\n", b"\n"):
            return found
        name, _, value = line.lower().partition(b":")
        found[name] = value.strip()
    raise ValueError("its headers have no end")


def _exactly(reader: BinaryIO, size: int) -> bytes:
    if not 0 <= size < 2**28 or len(data := reader.read(size)) != size:
        raise ValueError("it was cut off")
    return data
