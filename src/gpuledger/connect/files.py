"""Read a cluster from files, folders and standard input."""

import gc
import io
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from gpuledger.cluster.decode import Document
from gpuledger.cluster.gaps import Gap
from gpuledger.cluster.meta import Object, Other
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.connect.collector import Collector
from gpuledger.connect.dumps import Dump, left_out, refuse_two_clusters
from gpuledger.connect.json_files import JsonSyntaxError, read_json
from gpuledger.connect.streams import check_size, utf8_blocks
from gpuledger.errors import InputError

AnyPath: TypeAlias = str | os.PathLike[str]
# Told the bytes read so far, and the total if that is known.
Progress: TypeAlias = Callable[[int, int | None], None]

STDIN = "-"
DEMO = Path(__file__).with_name("demo.yaml")
DEMO_METRICS = DEMO.with_suffix(".prom")
_SUFFIXES = re.compile(r"\.(json|jsonl|ndjson|yaml|yml)(\.gz)?$", re.I)
# Signs that a file which starts like JSON is YAML: a bare first key, a document marker or a comment.
_FLOW_YAML = re.compile(rb"\A[\s\[]*\{\s*[\w']|^(---|\.\.\.)\s*$|^\s*#", re.M)


class Contents(NamedTuple):
    objects: list[Object]
    gaps: list[Gap]


class Documents(NamedTuple):
    documents: list[Document]
    gaps: list[Gap]


def read_manifest(path: AnyPath) -> Documents:
    collector = _collect([path], None, Collector(as_written=True))
    return Documents(collector.documents, collector.gaps)


def _collect(paths: Sequence[AnyPath], progress: Progress | None, collector: Collector) -> Collector:
    files = [file for path in dict.fromkeys(paths) for file in files_in(os.fspath(path))]
    sizes = [_size(file) for file in files]
    total, done = sum(sizes) if all(sizes) else None, 0

    def on_read(count: int) -> None:
        nonlocal done
        done += count
        if progress:
            progress(done, total)

    with _no_garbage_collection():
        for file in files:
            with _opened(file, on_read) as blocks:
                collector.begin(display_name(file))
                _read_objects(blocks, collector)
                collector.end()
    return collector


def read_snapshot(paths: Sequence[AnyPath], progress: Progress | None = None, *, for_good: bool = False) -> Snapshot:
    """Of an object given twice, the higher resourceVersion stands; failing that, the later one.

    `for_good` says that it lives as long as the process, so that the garbage collector need never look through it.
    """
    with _no_garbage_collection():
        collector = _collect(paths, progress, Collector())
        snapshot, twins = Snapshot(gaps=dict.fromkeys(collector.gaps)), []
        for obj in collector.objects:
            if isinstance(obj, Other) and not (obj.metadata.owner_references or obj.metadata.labels):
                continue
            if (previous := snapshot.put(obj)) is None:
                continue
            if "" != previous.metadata.uid != obj.metadata.uid != "":
                twins.append((previous, obj))
            if _version(previous) > _version(obj):
                snapshot.put(previous)
        if for_good and len(collector.objects) > 10_000:
            gc.freeze()
    if twins:
        refuse_two_clusters([Dump(source, collector.objects[part]) for source, part in collector.parts], twins)
    snapshot.taken_at = collector.taken_at
    if not collector.has_snapshot:
        snapshot.gaps += left_out(snapshot)
    return snapshot


def read_document(path: AnyPath) -> Any:
    """The one document of a settings file, as plain data whose scalars are text."""
    from gpuledger.connect.yaml_files import documents

    with _opened(os.fspath(path), lambda _: None) as blocks:
        found = [document.data for document in documents(blocks) if document.data is not None]
        if len(found) != 1:
            raise InputError(f"it must hold one document, not {len(found)}")
    return found[0]


def read_text(path: AnyPath) -> str:
    with _opened(os.fspath(path), lambda _: None) as blocks:
        return b"".join(blocks).decode(errors="replace")


def read_bytes(data: bytes, source: str) -> Contents:
    collector = _collect_bytes(data, source, Collector())
    return Contents(collector.objects, collector.gaps)


def read_manifest_bytes(data: bytes, source: str) -> Documents:
    collector = _collect_bytes(data, source, Collector(as_written=True))
    return Documents(collector.documents, collector.gaps)


def _collect_bytes(data: bytes, source: str, collector: Collector) -> Collector:
    collector.begin(source)
    _read_objects(utf8_blocks(io.BytesIO(data), lambda _: None), collector)
    collector.end()
    return collector


def display_name(path: AnyPath) -> str:
    return "standard input" if path == STDIN else os.fspath(path)


@contextmanager
def _opened(file: str, on_read: Callable[[int], None]) -> Iterator[Iterator[bytes]]:
    """Any error in the block comes out with the file's name in front."""
    try:
        with nullcontext(sys.stdin.buffer) if file == STDIN else Path(file).open("rb") as stream:
            check_size(_size(file))
            yield utf8_blocks(stream, on_read)
    except OSError as error:
        raise InputError(f"{display_name(file)}: {error.strerror}") from error
    except InputError as error:
        raise InputError(f"{display_name(file)}: {error}") from error


def _read_objects(blocks: Iterator[bytes], collector: Collector) -> None:
    first = next((block for block in blocks if block.strip()), b"")
    if not first:
        raise InputError("it is empty; did the command that wrote it fail?")
    blocks = itertools.chain([first], blocks)
    if first.lstrip()[:1] in b"{[":
        try:
            return read_json(blocks, collector)
        except JsonSyntaxError as error:
            if not _FLOW_YAML.search(error.text):
                raise
            blocks = iter([bytes(error.text)])
    # Imported here, so that reading JSON does not pay for it.
    from gpuledger.connect.yaml_files import read_yaml

    return read_yaml(blocks, collector)


def files_in(path: str) -> list[str]:
    """The path itself, unless it is a folder."""
    folder = Path(path)
    if path == STDIN or not path or not folder.is_dir():
        return [path]
    files = sorted(
        str(file)
        for file in folder.rglob("*")
        if _SUFFIXES.search(file.name)
        and not file.is_dir()
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    )
    if not files:
        raise InputError(f"{path}: the folder has no .json, .yaml or .yml file")
    return files


def _size(file: str) -> int:
    """0 for a pipe, and for a file that will fail to open."""
    try:
        return (os.fstat(sys.stdin.fileno()) if file == STDIN else Path(file).stat()).st_size
    except (OSError, ValueError):
        return 0


def _version(obj: Object) -> int:
    text = obj.metadata.resource_version
    return int(text) if text.isascii() and text.isdigit() and len(text) < 40 else 0


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Millions of new objects, none of them garbage, would set off one full collection after another."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
