"""A response's body, where the gateway sends it: its counts of tokens, and the model's name as the client knows it."""

import re
from typing import NamedTuple

import msgspec

# A response's counts come at its end.
_TAIL_BYTES = 2048
_COUNTS = [
    re.compile(rb'"(?:%s)": ?(\d{1,9})' % names)
    for names in (b"prompt_tokens|input_tokens", b"completion_tokens|output_tokens", b"cached_tokens")
]


class TokenUsage(NamedTuple):
    """None is a count that the response lacks."""

    prompt: int | None = None
    output: int | None = None
    cached: int | None = None


class ResponseBody:
    def __init__(self, served_model: str, asked_model: str) -> None:
        self.size = 0
        self._tail = self._held = b""
        served, asked = msgspec.json.encode(served_model), msgspec.json.encode(asked_model)
        # Within a JSON string every quote is escaped, so an answer's own text cannot match.
        self._renames = [(key + served, key + asked) for key in (b'"model":', b'"model": ') if served != asked]

    @property
    def usage(self) -> TokenUsage:
        return TokenUsage(*(int(found[-1]) if (found := each.findall(self._tail)) else None for each in _COUNTS))

    def note(self, data: bytes) -> None:
        self.size += len(data)
        self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]

    def renamed(self, data: bytes, *, may_hold: bool) -> bytes:
        """With `may_hold`, an end that could be the start of the name waits for the next chunk."""
        data, held = self._held + data, 0
        if may_hold:
            starts = (n for old, _ in self._renames for n in range(1, len(old)) if data.endswith(old[:n]))
            held = 0 if data.endswith(tuple(old for old, _ in self._renames)) else max(starts, default=0)
        data, self._held = data[: len(data) - held], data[len(data) - held :]
        for old, new in self._renames:
            data = data.replace(old, new)
        return data
