"""Keep the requests of a burst that share a prompt on one endpoint, before any cache can show that prompt.

No request waits for the rest of its burst. The first goes where the other scorers send it, and the rest follow.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta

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

# -1 is no limit.
_Limit: TypeAlias = Annotated[int, Meta(ge=-1, le=10**9)]
_DEFAULT_BLOCKS = 2048


class BurstProducer(PrefixSource, frozen=True):
    window_duration_ms: Annotated[int, Meta(ge=1, le=10_000)] = 100
    max_per_replica: _Limit = -1
    block_size_tokens: Positive = 64
    max_prefix_tokens_to_match: Count = 0
    min_colocate_blocks: Count = 0
    max_batch_size: _Limit = 1000
    balance_by: Literal["requests", "tokens"] = "requests"

    def new_index(self) -> CacheIndex:
        return BurstIndex(self)


class BurstIndex(CacheIndex):
    """It holds one window, which begins with a request and is forgotten as a whole."""

    def __init__(self, settings: BurstProducer) -> None:
        self._settings = settings
        self._ends_at, self._requests = -math.inf, 0
        # By the hash of a whole prompt, and of the start that is worth sharing: how many each endpoint was sent.
        self._groups: dict[int, Counter[Endpoint]] = defaultdict(Counter)
        self._starts: dict[int, Counter[Endpoint]] = defaultdict(Counter)
        self._loads = Counter[Endpoint]()

    @property
    def blocks(self) -> int:
        return len(self._groups)

    def look_up(self, request: InferenceRequest, endpoints: Sequence[Endpoint], now: float) -> Lookup:
        settings, size = self._settings, self._settings.block_size_tokens
        if now > self._ends_at:
            self._ends_at, self._requests = now + settings.window_duration_ms / 1000, 0
            for table in (self._groups, self._starts, self._loads):
                table.clear()
        count = min(request.tokens // size, settings.max_prefix_tokens_to_match // size or _DEFAULT_BLOCKS)
        group, start = (
            hash((request.model, request.cache_salt, request.prompt[: blocks * size * TOKEN_BYTES]))
            for blocks in (count, settings.min_colocate_blocks)
        )
        shares_start, load = 0 < settings.min_colocate_blocks <= count, count if settings.balance_by == "tokens" else 1

        def record(endpoint: Endpoint) -> None:
            if count and self._requests != settings.max_batch_size:
                self._requests += 1
                self._loads[endpoint] += (
                    0 if settings.balance_by == "tokens" and self._groups[group][endpoint] else load
                )
                self._groups[group][endpoint] += 1
                self._starts[start][endpoint] += 1

        sent = self._groups.get(group, Counter())
        homes = [each for each, members in sent.items() if not 0 < settings.max_per_replica <= members]
        if shares_start and not sent:
            fair_share = (self._loads.total() + load) / len(endpoints)
            homes = [each for each in self._starts.get(start, ()) if self._loads[each] <= max(fair_share, load)]
        return Lookup(dict.fromkeys(homes[:1], PrefixMatch(1, count * size)), record)

    def forget(self, endpoint: Endpoint) -> None:
        for sent in (*self._groups.values(), *self._starts.values()):
            sent.pop(endpoint, None)
