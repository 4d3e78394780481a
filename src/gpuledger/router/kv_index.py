"""The precise prefix index: what each server's cache holds, by the server's own events.

An engine's hashes cannot be reproduced here. So the tokens of each event are hashed again, in the way of a request's,
and the engine's hash serves only to find a block's parent and to remove it.
"""

from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from itertools import takewhile
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from gpuledger.cluster.meta import CheckedPart
from gpuledger.cluster.selectors import parse_selector
from gpuledger.cluster.times import parse_duration
from gpuledger.router.endpoints import Endpoint
from gpuledger.router.plugins import (
    TOKEN_BYTES,
    CacheIndex,
    Count,
    InferenceRequest,
    Lookup,
    Name,
    Positive,
    PrefixMatch,
    PrefixSource,
    Share,
)

_GPU, _CPU, _SPECULATIVE = "gpu", "cpu", "speculative"
_FIELDS = {
    "BlockStored": (
        *("block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium", "lora_name"),
        *("extra_keys", "group_idx", "kv_cache_spec_kind"),
    ),
    "BlockRemoved": ("block_hashes", "medium", "group_idx"),
}
# A sliding window's or a state-space layer's blocks say nothing of a whole prefix.
_WHOLE_PREFIX_KINDS = (None, "", "full_attention", "mla_attention", "sink_full_attention")
_MAX_TIERS = 8


class TokenBlocks(CheckedPart, frozen=True):
    block_size_tokens: Count = 0
    block_size: Count = 0
    # The hashes never leave the process, so neither changes a match.
    hash_seed: str = ""
    hash_algorithm: str = ""


class IndexSize(CheckedPart, frozen=True):
    # The blocks of one endpoint. It matters only where removals are lost.
    size: Positive = 500_000
    # Every endpoint that holds a block is known, however many do.
    pod_cache_size: Count = 0


class BlockIndexSettings(CheckedPart, frozen=True):
    in_memory_config: IndexSize = IndexSize()
    # The index's metrics are always exported, and never logged.
    enable_metrics: bool = True
    metrics_logging_interval: str = ""


class CacheTier(CheckedPart, frozen=True):
    name: Name
    weight: Share


class IndexerSettings(CheckedPart, frozen=True):
    kv_block_index_config: BlockIndexSettings = BlockIndexSettings()
    kv_cache_backend_configs: tuple[CacheTier, ...] = (CacheTier(_GPU, 1), CacheTier(_CPU, 0.8))


class EventPorts(CheckedPart, frozen=True):
    """Which pods the router connects to, and where. Each port is that of a pod's first rank."""

    socket_port: Annotated[int, Meta(ge=1, le=65500)] = 5557
    replay_socket_port: Annotated[int, Meta(ge=0, le=65500)] = 0
    pod_label_selector: str = ""

    def __post_init__(self) -> None:
        parse_selector(self.pod_label_selector)


class EventSettings(CheckedPart, frozen=True):
    topic_filter: str = "kv@"
    # Both engines' events are read alike, and in the router's one thread.
    engine_type: Literal["vllm", "sglang"] = "vllm"
    concurrency: Count = 1
    # Where the router listens for servers that connect to it. Without it, the router connects to each server.
    zmq_endpoint: str = ""
    discover_pods: bool | None = None
    pod_discovery_config: EventPorts = EventPorts()

    def __post_init__(self) -> None:
        if not (self.zmq_endpoint or self.dials):
            raise ValueError("with discoverPods off and no zmqEndpoint, no event would come")

    @property
    def dials(self) -> bool:
        return not self.zmq_endpoint if self.discover_pods is None else self.discover_pods


class PreciseProducer(PrefixSource, frozen=True):
    token_processor_config: TokenBlocks = TokenBlocks()
    indexer_config: IndexerSettings = IndexerSettings()
    kv_events_config: EventSettings = EventSettings()
    # Takes a pick to hold its prompt for a while, until the server's own event comes.
    speculative_indexing: bool = False
    speculativeTTL: str = "2s"

    def __post_init__(self) -> None:
        parse_duration(self.speculativeTTL)

    def new_index(self) -> CacheIndex:
        return PreciseIndex(self)


class _Event(msgspec.Struct, gc=False):
    type: str
    block_hashes: list[int | bytes] = []
    parent_block_hash: int | bytes | None = None
    # With speculative decoding, SGLang pairs each token with the next.
    token_ids: list[int | tuple[int, int]] | None = None
    block_size: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    # SGLang's. vLLM has it among the first block's extra keys.
    cache_salt: str | None = None


class _EngineBlock(NamedTuple):
    """One of the engine's blocks, which may be larger or smaller than ours."""

    # The chain's hash at its end, and the tokens that have not filled a block of ours yet.
    chain: int
    rest: bytes
    # Our blocks that end in it.
    keys: tuple[int, ...]
    # A tier's name for each time that it was stored.
    copies: tuple[str, ...] = ()


class _ServerCache:
    def __init__(self) -> None:
        self.blocks: dict[int | bytes, _EngineBlock] = {}
        # By tier and by our hash, the copies; and by our hash, what its best tier is worth.
        self.tiers: dict[str, Counter[int]] = defaultdict(Counter)
        self.weights: dict[int, float] = {}
        self.skipped_groups: set[int | None] = set()


class PreciseIndex(CacheIndex):
    def __init__(self, settings: PreciseProducer) -> None:
        self.settings = settings
        blocks, indexer = settings.token_processor_config, settings.indexer_config
        self._block_tokens = blocks.block_size_tokens or blocks.block_size or 16
        self._weights = {each.name.lower(): each.weight for each in indexer.kv_cache_backend_configs}
        self._most_blocks = indexer.kv_block_index_config.in_memory_config.size
        self._caches: dict[Endpoint, _ServerCache] = defaultdict(_ServerCache)
        self._guesses: deque[tuple[float, _ServerCache, list[int]]] = deque()
        self.admissions = self.evictions = self.lookups = self.hit_blocks = 0

    @property
    def blocks(self) -> int:
        return sum(len(cache.weights) for cache in self._caches.values())

    def look_up(self, request: InferenceRequest, endpoints: Sequence[Endpoint], now: float) -> Lookup:
        while self._guesses and self._guesses[0][0] < now:
            _, cache, guessed = self._guesses.popleft()
            self._count(cache, _SPECULATIVE, guessed, -1)
        # A prompt's bytes can match no event, but they can match a guess.
        keys, _ = self._chain(_salted(hash(request.model), _salt_of(request)), request.prompt)
        matches, size = {}, self._block_tokens
        for endpoint, cache in self._caches.items():
            if held := list(takewhile(cache.weights.__contains__, keys)):
                offered = len(list(takewhile(cache.tiers.get(_CPU, {}).__contains__, keys)))
                share = sum(map(cache.weights.__getitem__, held)) / len(keys)
                matches[endpoint] = PrefixMatch(share, len(held) * size, offered * size)
        self.lookups += 1
        self.hit_blocks += max((each.tokens for each in matches.values()), default=0) // size

        def record(endpoint: Endpoint) -> None:
            if self.settings.speculative_indexing:
                self._count(self._caches[endpoint], _SPECULATIVE, keys, 1)
                self._guesses.append((now + parse_duration(self.settings.speculativeTTL), self._caches[endpoint], keys))

        return Lookup(matches, record)

    def forget(self, endpoint: Endpoint) -> None:
        self._caches.pop(endpoint, None)

    def note_outage(self, endpoint: Endpoint) -> None:
        """A restart shows in the events' numbers. What a server still holds would never be announced again."""

    def take(self, endpoint: Endpoint, model: str, payload: bytes) -> None:
        """One batch of events. Raises ValueError where it cannot be read."""
        for event in _events(payload):
            cache, tier = self._caches[endpoint], (event.medium or _GPU).lower()
            if event.type == "AllBlocksCleared":
                self.forget(endpoint)
            elif event.kv_cache_spec_kind not in _WHOLE_PREFIX_KINDS:
                cache.skipped_groups.add(event.group_idx)
            elif event.type == "BlockStored" and (tier in cache.tiers or len(cache.tiers) < _MAX_TIERS):
                self._store(cache, event, model, tier)
            elif event.type == "BlockRemoved" and event.group_idx not in cache.skipped_groups:
                for name in event.block_hashes:
                    self._remove(cache, name, tier)

    def _store(self, cache: _ServerCache, event: _Event, model: str, tier: str) -> None:
        salt = [repr(event.cache_salt)] if event.cache_salt and not event.extra_keys else []
        root = _EngineBlock(_salted(hash(event.lora_name or model), salt), b"", ())
        parent = cache.blocks.get(event.parent_block_hash) if event.parent_block_hash else root
        tokens = packed([each if isinstance(each, int) else each[0] for each in event.token_ids or ()])
        size = (event.block_size or 0) * TOKEN_BYTES
        # An event with no tokens tells of another copy, in another tier.
        has_tokens = size > 0 and len(tokens) == size * len(event.block_hashes)
        for at, name in enumerate(event.block_hashes):
            if (block := cache.blocks.get(name)) is None:
                if parent is None or not has_tokens:
                    parent = None
                    continue
                extras = event.extra_keys[at] if event.extra_keys and at < len(event.extra_keys) else None
                chain = _salted(parent.chain, [repr(each) for each in extras or () if each != event.lora_name])
                keys, rest = self._chain(chain, parent.rest + tokens[at * size : (at + 1) * size])
                block = _EngineBlock(keys[-1] if keys else chain, rest, tuple(keys))
            cache.blocks[name] = parent = block._replace(copies=(*block.copies, tier))
            self._count(cache, tier, block.keys, 1)
            self.admissions += len(block.keys)
        while len(cache.blocks) > self._most_blocks:
            # The newest goes, since a prefix is of no use without its start.
            _, block = cache.blocks.popitem()
            for each in block.copies:
                self._count(cache, each, block.keys, -1)

    def _remove(self, cache: _ServerCache, name: int | bytes, tier: str) -> None:
        if (block := cache.blocks.get(name)) and tier in block.copies:
            at = block.copies.index(tier)
            if copies := block.copies[:at] + block.copies[at + 1 :]:
                cache.blocks[name] = block._replace(copies=copies)
            else:
                del cache.blocks[name]
            self._count(cache, tier, block.keys, -1)
            self.evictions += len(block.keys)

    def _count(self, cache: _ServerCache, tier: str, keys: Sequence[int], change: int) -> None:
        copies = cache.tiers[tier]
        for key in keys:
            copies[key] += change
            if copies[key] <= 0:
                del copies[key]
            if weights := [self._weights.get(name, 1) for name, held in cache.tiers.items() if key in held]:
                cache.weights[key] = max(weights)
            else:
                cache.weights.pop(key, None)

    def _chain(self, last: int, tokens: bytes) -> tuple[list[int], bytes]:
        """The hash of each whole block, and the tokens that are left over."""
        size = self._block_tokens * TOKEN_BYTES
        whole = len(tokens) - len(tokens) % size
        return [last := hash((last, tokens[at : at + size])) for at in range(0, whole, size)], tokens[whole:]


def packed(tokens: Sequence[int]) -> bytes:
    """Raises ValueError for a number that is no token."""
    try:
        return array("I", tokens).tobytes()
    except OverflowError as error:
        raise ValueError("a token is out of range") from error


def _salted(chain: int, extras: Sequence[Hashable]) -> int:
    return hash((chain, *extras)) if extras else chain


def _salt_of(request: InferenceRequest) -> list[str]:
    try:
        salt = msgspec.json.decode(request.cache_salt or b"null", type=str | None)
    except ValueError:
        salt = None
    return [repr(salt)] if salt else []


def _events(payload: bytes) -> list[_Event]:
    """An event is a list that starts with its tag, or a map. Either may lack fields, or have newer ones."""
    match msgspec.msgpack.decode(payload):
        case [_, list(events), *_]:
            return msgspec.convert(list(map(_named, events)), list[_Event])
    raise ValueError("it is not a batch of events")


def _named(event: Any) -> Mapping[str, Any] | Any:
    match event:
        case [str(tag), *values]:
            return dict(zip(_FIELDS.get(tag, ()), values, strict=False), type=tag)
    return event
