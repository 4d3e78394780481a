"""Plugins as llm-d's earlier releases wrote them, restated as the plugins that took over their work."""

import math
from collections.abc import Sequence

from gpuledger.cluster.meta import CheckedPart
from gpuledger.router.config_file import PluginDeclaration, converted, errors_about
from gpuledger.router.plugins import TOKEN_BYTES, Count

_PREFIX_DECIDER, _PRODUCER_FIELD = "prefix-based-pd-decider", "prefixMatchInfoProducerName"
_MAX_BLOCKS, _MAX_TOKENS = "maxPrefixBlocksToMatch", "maxPrefixTokensToMatch"
_INDEX_FIELDS = frozenset(
    ("autoTune", "blockSize", "blockSizeTokens", "lruCapacityPerServer", _MAX_BLOCKS, _MAX_TOKENS)
)


class _PdParameters(CheckedPart, frozen=True):
    decode_profile: str = ""
    prefill_profile: str = ""
    decider_plugin_name: str = ""
    # The uncached bytes from which a prompt is read by a prefill pod.
    threshold: Count | None = None
    # It turns matched blocks into bytes, and the index here knows the size of its own.
    hash_block_size: Count = 0
    primary_port: Count = 0

    def __post_init__(self) -> None:
        if self.decider_plugin_name and self.threshold is not None:
            raise ValueError("give a threshold or a deciderPluginName, not both")
        if self.primary_port:
            raise ValueError("primaryPort is not supported; list each rank's port in the pool")


def restated(declarations: Sequence[PluginDeclaration]) -> tuple[PluginDeclaration, ...]:
    """Each keeps its name, so references to it still hold. Raises InputError."""
    scorers = [each for each in declarations if each.type == "prefix-cache-scorer"]
    # Where one scorer describes an index, the config dates from when each had its own.
    scorers_have_indexes = any(_INDEX_FIELDS & each.parameters.keys() for each in scorers)
    names = {each.name or each.type for each in declarations}
    current = []
    for each in declarations:
        with errors_about(f"plugin {each.name or each.type}"):
            if each.type == "pd-profile-handler":
                current += _handler_and_decider(each, has_decider=_PREFIX_DECIDER in names)
            elif scorers_have_indexes and each in scorers and _PRODUCER_FIELD not in each.parameters:
                current += _scorer_and_producer(each)
            else:
                current.append(each)
    return tuple(current)


def _handler_and_decider(handler: PluginDeclaration, *, has_decider: bool) -> list[PluginDeclaration]:
    name, written = handler.name or handler.type, converted(dict(handler.parameters), _PdParameters)
    decider, added = f"{name}-decider", []
    if written.threshold:
        tokens = math.ceil(written.threshold / TOKEN_BYTES)
        added = [PluginDeclaration(_PREFIX_DECIDER, decider, {"nonCachedTokens": tokens})]
    elif written.decider_plugin_name or (has_decider and written.threshold is None):
        decider = written.decider_plugin_name or _PREFIX_DECIDER
    else:
        added = [PluginDeclaration("always-disagg-pd-decider", decider)]
    parameters = {
        "profiles": {"decode": written.decode_profile, "prefill": written.prefill_profile},
        "deciders": {"prefill": decider},
    }
    return [*added, PluginDeclaration("disagg-profile-handler", name, parameters)]


def _scorer_and_producer(scorer: PluginDeclaration) -> list[PluginDeclaration]:
    name = scorer.name or scorer.type
    index = {key: value for key, value in scorer.parameters.items() if key in _INDEX_FIELDS}
    rest = {key: value for key, value in scorer.parameters.items() if key not in _INDEX_FIELDS}
    if _MAX_BLOCKS in index:
        # The producer's default for this one would override it.
        index.setdefault(_MAX_TOKENS, 0)
    producer = PluginDeclaration("approx-prefix-cache-producer", f"{name}-producer", index)
    return [producer, PluginDeclaration(scorer.type, name, {**rest, _PRODUCER_FIELD: producer.name})]
