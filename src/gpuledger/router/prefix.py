"""A guess at what each server's prefix cache holds, from the prompts that this router sent it."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from gpuledger.router.endpoints import Endpoint
from gpuledger.router.plugins import Candidate, Count, Plugin, Positive, Request

_TOKEN_BYTES = 4
_LEAST_BLOCK_TOKENS = 64
# Whatever a server says of its cache. This many take about 30 MB.
_MAX_TUNED_BLOCKS = 250_000


class PrefixProducer(Plugin, frozen=True):
    auto_tune: bool = True
    block_size_tokens: Count = 16
    max_prefix_tokens_to_match: Count = 131072
    max_prefix_blocks_to_match: Count = 2048
    lru_capacity_per_server: Positive = 31250


class Blocks(NamedTuple):
    # Each covers its block and all before it.
    hashes: list[int]
    tokens_each: int


class PrefixIndex:
    def __init__(self, settings: PrefixProducer) -> None:
        self._settings = settings
        self._held: dict[Endpoint, OrderedDict[int, None]] = {}

    def blocks_of(self, request: Request, endpoints: Sequence[Endpoint]) -> Blocks:
        settings, prompt = self._settings, request.prompt
        told = max(each.load.block_tokens for each in endpoints) if settings.auto_tune else 0
        tokens = max(_LEAST_BLOCK_TOKENS, told or settings.block_size_tokens)
        most = settings.max_prefix_tokens_to_match // tokens or settings.max_prefix_blocks_to_match
        size, last = tokens * _TOKEN_BYTES, hash((request.model, request.cache_salt))
        # Python's own hash will do, since the index never leaves the process.
        starts = range(0, min(len(prompt) // size, most) * size, size)
        return Blocks([last := hash((last, prompt[at : at + size])) for at in starts], tokens)

    def match(self, blocks: Blocks, candidates: Sequence[Candidate]) -> None:
        hashes = blocks.hashes
        for each in candidates if hashes else ():
            if (held := self._held.get(each.endpoint)) and hashes[0] in held:
                count = _leading(hashes, held)
                each.matched_share, each.matched_tokens = count / len(hashes), count * blocks.tokens_each

    def record(self, blocks: Blocks, endpoint: Endpoint) -> None:
        held = self._held.setdefault(endpoint, OrderedDict())
        # Last block first, so that a prompt is forgotten from its end, and what is held is always a prefix.
        for block in reversed(blocks.hashes):
            held[block] = None
            held.move_to_end(block)
        told = endpoint.load.cache_tokens // blocks.tokens_each if self._settings.auto_tune else 0
        for _ in range(len(held) - (min(told, _MAX_TUNED_BLOCKS) or self._settings.lru_capacity_per_server)):
            held.popitem(last=False)

    def forget(self, endpoint: Endpoint) -> None:
        self._held.pop(endpoint, None)


def _leading(hashes: Sequence[int], held: OrderedDict[int, None]) -> int:
    return bisect_left(hashes, True, key=lambda block: block not in held)
