"""JSON read a few bytes at a time, against Python's json on the whole text. The first byte is the size of a block."""

import json
from unittest.mock import patch

from gpuledger.connect import json_files
from gpuledger.connect.collector import Collector
from gpuledger.errors import InputError
from tests import builders as b

_ITEMS = [b.resource("v1", "Node", "a"), b.resource("v1", "Pod", "b", "n", spec={"containers": [{"name": "c"}] * 2})]
_KINDLESS = [{"metadata": {"name": name}} for name in "abc"]
_LISTS = [b.as_list(*_ITEMS, _ITEMS[0]), {"items": _KINDLESS, "kind": "NodeList", "apiVersion": "v1"}]
_TEXTS = [json.dumps(each, indent=indent) for each in _LISTS for indent in (0, 1, "\t")]
SEEDS = [b"\x08" + each.encode() for each in [*_TEXTS, f"{_TEXTS[1]}\n{_TEXTS[4]}", _TEXTS[1].replace("\n", "\r\n")]]
WORDS = [b'"items": [\n', b"\n  },", b'"kind": "Pod",\n', b'"kind": "List",\n', b'"spec": {\n', b"\n---\n", b"null"]
WORDS += [b"{}", b"[]", b'"items": [],', b'"items": null,', b"\n}", b"\n ]", b"\\ud800", b"1e999", b'"metadata": {']


def read(blocks, *, as_written=False):
    """The objects and how many gaps there are, or None for a refusal."""
    collector = Collector(as_written=as_written)
    try:
        json_files.read_json(iter(blocks), collector)
    except InputError:
        return None
    found = [each.data for each in collector.documents] if as_written else collector.objects
    return sorted(map(repr, found)), len(collector.gaps)


def check(data):
    size, text = 1 + data[0] if data else 1, data[1:]
    # Streaming begins only once the start of the list has come.
    first = min(len(text), 64 + size)
    blocks = [text[:first]] + [text[at : at + size] for at in range(first, len(text), size)]
    for as_written in (False, True):
        whole = read([text], as_written=as_written)
        with patch.object(json_files, "_STREAMED_FROM_BYTES", 0):
            streamed = read(blocks, as_written=as_written)
        # Documents with `---` between them go to the YAML reader, unless some were streamed already.
        assert streamed in (whole, None) or (whole is None and b"---" in text)
    try:
        expected = json.loads(text.decode())
        again = json.dumps(expected, allow_nan=False)
    except (ValueError, RecursionError):
        return
    clean = read([again.encode()], as_written=True)
    assert streamed is None or streamed == clean
    if isinstance(expected, dict) and expected.get("kind") == "List" and clean is not None:
        with patch.object(json_files, "_STREAMED_FROM_BYTES", 0):
            assert read([json.dumps(expected, indent=4).encode()], as_written=True) == clean
