"""Files as people save them, turned into plain UTF-8."""

import codecs
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO

from gpuledger.errors import InputError

# A dump of the largest cluster that Kubernetes supports is about 2 GiB, and shrinks some 30 times under gzip.
MAX_BYTES = 8 * 2**30
MAX_COMPRESSION_RATIO = 500
BLOCK_BYTES = 2**20
_RATIO_CHECKED_FROM_BYTES = 32 * 2**20
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_ARCHIVES = {b"PK\x03\x04": "zip", b"\xfd7zXZ": "xz", b"BZh9": "bzip2", b"\x28\xb5\x2f\xfd": "zstd"}
# POSIX's and GNU's. Without the zero, a word in a text could pass for one.
_TAR_MARKS = (b"ustar\0", b"ustar  \0")


class _Counted(io.RawIOBase):
    def __init__(self, file: BinaryIO, on_read: Callable[[int], None]) -> None:
        self._file = file
        self._on_read = on_read
        self.head = b""
        self.total = 0

    def read(self, size: int = -1) -> bytes:
        if self.head:
            data, self.head = self.head[:size], self.head[size:]
            return data
        data = self._file.read(size)
        self.total += len(data)
        self._on_read(len(data))
        return data


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_BYTES // 2**30} GiB")


def utf8_blocks(file: BinaryIO, on_read: Callable[[int], None]) -> Iterator[bytes]:
    """The file's text in blocks, unzipped, with no byte order mark. `on_read` is told of every raw byte."""
    for block in _decoded_blocks(_unzipped_blocks(_Counted(file, on_read))):
        # Files that were joined have a mark each. Looking for one byte first is many times quicker.
        yield block.replace(codecs.BOM_UTF8, b"") if b"\xef" in block else block


def _decoded_blocks(blocks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(blocks, b"")
    encoding = _encoding(first)
    if encoding == "utf-8":
        yield first
        yield from blocks
        return
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        yield decoder.decode(first).encode()
        for block in blocks:
            yield decoder.decode(block).encode()
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        raise InputError(f"it starts as {encoding.upper()} text, but does not go on so: {error.reason}") from error


def _unzipped_blocks(raw: _Counted) -> Iterator[bytes]:
    raw.head = raw.read(BLOCK_BYTES)
    source = gzip.GzipFile(fileobj=raw, mode="rb") if raw.head.startswith(b"\x1f\x8b") else raw
    total = 0
    try:
        while block := source.read(BLOCK_BYTES):
            total += len(block)
            check_size(total)
            if total > _RATIO_CHECKED_FROM_BYTES and total > MAX_COMPRESSION_RATIO * (raw.total - len(raw.head)):
                raise InputError(f"it unzips to more than the limit of {MAX_COMPRESSION_RATIO} times its size")
            yield block
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"after {total} bytes, the gzip data is cut off or damaged") from error


def _encoding(start: bytes) -> str:
    for bom, encoding in _BOMS:
        if start.startswith(bom):
            return encoding
    archive = next((name for magic, name in _ARCHIVES.items() if start.startswith(magic)), None)
    if archive or start[257:265].startswith(_TAR_MARKS):
        raise InputError(f"it is a {archive or 'tar'} archive; unpack it first (only gzip is read as it is)")
    if len(start) >= 4 and start[:4].count(0) == 2 and start[0:3:2].count(0) != 1:
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    if b"\x00" in start[:1024]:
        raise InputError("it is binary, not text")
    return "utf-8"
