"""A guess at what each server's prefix cache holds, from the prompts that this router sent it."""

from bisect import bisect_left, bisect_right
from collections import OrderedDict, defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from gpuledger.router.endpoints import Endpoint
from gpuledger.router.plugins import (
    TOKEN_BYTES,
    CacheIndex,
    Count,
    InferenceRequest,
    Lookup,
    Positive,
    PrefixMatch,
    PrefixSource,
)

_LEAST_BLOCK_TOKENS = 64
# Whatever a server says of its cache. This many take about 30 MB.
_MAX_TUNED_BLOCKS = 250_000
# The first 64 blocks are hashed one by one, and after that the step doubles whenever the length does. So a long prompt
# costs a few hundred entries and not thousands, and a match is never more than 3% short.
_STEPS = [1] * 32 + [2**power for power in range(20) for _ in range(32)]
_ENDS = list(accumulate(_STEPS))


class PrefixProducer(PrefixSource, frozen=True):
    auto_tune: bool = True
    block_size_tokens: Count = 16
    max_prefix_tokens_to_match: Count = 131072
    max_prefix_blocks_to_match: Count = 2048
    lru_capacity_per_server: Positive = 31250
    # The former name of blockSizeTokens.
    block_size: Count = 0

    def new_index(self) -> CacheIndex:
        return PrefixIndex(self)


class Blocks(NamedTuple):
    # Each covers the prompt up to one of `ends`, which are counted in blocks.
    hashes: list[int]
    ends: list[int]
    tokens_each: int


@dataclass
class _Cache:
    # By hash, the blocks that it adds to the one before; the least recently used first.
    sizes: OrderedDict[int, int] = field(default_factory=OrderedDict)
    blocks: int = 0


class PrefixIndex(CacheIndex):
    def __init__(self, settings: PrefixProducer) -> None:
        self._settings = settings
        self._caches: dict[Endpoint, _Cache] = defaultdict(_Cache)

    @property
    def blocks(self) -> int:
        return sum(cache.blocks for cache in self._caches.values())

    def look_up(self, request: InferenceRequest, endpoints: Sequence[Endpoint], now: float) -> Lookup:
        hashes, ends, tokens_each = blocks = self._blocks_of(request, endpoints)
        matches, held = {}, 0
        for endpoint, cache in self._caches.items() if hashes else ():
            if hashes[0] in (sizes := cache.sizes):
                # Endpoints mostly have the same part of a prompt, so the last one's is tried first.
                if not (held and hashes[held - 1] in sizes and (held == len(hashes) or hashes[held] not in sizes)):
                    held = _leading(hashes, sizes)
                count = ends[held - 1]
                matches[endpoint] = PrefixMatch(count / ends[-1], count * tokens_each, count * tokens_each)
        return Lookup(matches, partial(self._record, blocks))

    def _blocks_of(self, request: InferenceRequest, endpoints: Sequence[Endpoint]) -> Blocks:
        settings, prompt = self._settings, request.prompt
        told = max([each.load.block_tokens for each in endpoints]) if settings.auto_tune else 0
        tokens = max(_LEAST_BLOCK_TOKENS, told or settings.block_size or settings.block_size_tokens)
        most = settings.max_prefix_tokens_to_match // tokens or settings.max_prefix_blocks_to_match
        # With both limits at 0 there is none.
        most = most or _ENDS[-1]
        size, last = tokens * TOKEN_BYTES, hash((request.model, request.cache_salt))
        ends = _ENDS[: bisect_right(_ENDS, min(len(prompt) // size, most))]
        # Python's own hash will do, since the index never leaves the process.
        hashes = [last := hash((last, prompt[start * size : end * size])) for start, end in pairwise((0, *ends))]
        return Blocks(hashes, ends, tokens)

    def _record(self, blocks: Blocks, endpoint: Endpoint) -> None:
        cache = self._caches[endpoint]
        sizes = cache.sizes
        # Last block first, so that a prompt is forgotten from its end, and what is held is always a prefix.
        for at in reversed(range(len(blocks.hashes))):
            if (key := blocks.hashes[at]) in sizes:
                sizes.move_to_end(key)
            else:
                sizes[key] = _STEPS[at]
                cache.blocks += _STEPS[at]
        told = endpoint.load.cache_tokens // blocks.tokens_each if self._settings.auto_tune else 0
        capacity = min(told, _MAX_TUNED_BLOCKS) or self._settings.lru_capacity_per_server
        while cache.blocks > capacity:
            cache.blocks -= sizes.popitem(last=False)[1]

    def forget(self, endpoint: Endpoint) -> None:
        self._caches.pop(endpoint, None)


def _leading(hashes: Sequence[int], held: Container[int]) -> int:
    return bisect_left(hashes, True, key=lambda block: block not in held)
