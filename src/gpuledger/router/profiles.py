"""Profile handlers: which scheduling profiles run for a request, and what the sidecar is told of their picks."""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta

from gpuledger.cluster.meta import CheckedPart
from gpuledger.router.endpoints import Endpoint, joined
from gpuledger.router.plugins import NO_MATCH, Count, HeaderName, Plugin, PluginReference, PrefixSource, RoutingCycle

PREFILL_HEADER = "x-prefiller-host-port"
ENCODERS_HEADER = "x-encoder-hosts-ports"
RANK_HEADER = "x-data-parallel-host-port"
KV_SOURCE_HEADER = "x-kv-cache-source-host-port"
# llm-d's sidecar dials whatever address these name, so a client's own must never reach it.
SIDECAR_HEADERS = (
    *(PREFILL_HEADER, ENCODERS_HEADER, RANK_HEADER, KV_SOURCE_HEADER),
    # A newer sidecar knows three of them by these names as well.
    *("x-llm-d-prefiller-host-port", "x-llm-d-encoder-hosts-ports", "x-llm-d-kv-cache-source-host-port"),
)
PREFER_HEADER = "prefer"

# Runs the profile of that name, and gives its picks.
RunProfile: TypeAlias = Callable[[str], list[Endpoint]]


def is_conditional(prefer: str) -> bool:
    """Whether the value of a Prefer header asks to be served only by a pod that needs no prefill stage."""
    return any(each.partition(";")[0].strip().lower() == "if-available" for each in prefer.split(","))


class StageDecider(Plugin, frozen=True):
    """Says whether a request needs a stage of its own. This one always does."""

    ROLE = "a decider"

    def splits(self, cycle: RoutingCycle, decode: Endpoint | None) -> bool:
        return True


class MediaDecider(StageDecider, frozen=True):
    COUNTS_TOKENS = True

    def splits(self, cycle: RoutingCycle, decode: Endpoint | None) -> bool:
        return bool(cycle.request.media)


class PrefixDecider(StageDecider, frozen=True):
    COUNTS_TOKENS = True

    # 0 is never.
    non_cached_tokens: Count = 0
    prompt_tokens: Count = 0
    prefix_match_info_producer_name: str = ""

    @property
    def references(self) -> Sequence[PluginReference]:
        return [PluginReference(self.prefix_match_info_producer_name, PrefixSource)]

    def splits(self, cycle: RoutingCycle, decode: Endpoint | None) -> bool:
        tokens = cycle.request.tokens
        cached = cycle.matches(self.prefix_match_info_producer_name).get(decode, NO_MATCH).tokens if decode else 0
        return tokens >= self.prompt_tokens and 0 < self.non_cached_tokens <= tokens - cached


class ProfileHandler(Plugin, frozen=True):
    def runnable(self, profiles: Sequence[str]) -> Sequence[str]:
        """Of the config's profiles, those that it may run. Raises ValueError where they do not suit it."""
        if len(profiles) > 1:
            raise ValueError(
                f"there are {len(profiles)} scheduling profiles, {', '.join(profiles)}; "
                "choose among them with a disagg-profile-handler or a header-profile-handler"
            )
        return profiles

    def schedule(self, cycle: RoutingCycle, profiles: Sequence[str], run: RunProfile) -> str:
        """Returns the profile whose picks are the destination."""
        run(profiles[0])
        return profiles[0]

    def addresses(self, destinations: Sequence[Endpoint]) -> list[str]:
        return [each.address for each in destinations]


class DataParallelHandler(ProfileHandler, frozen=True):
    """Sends to a pod's first port, whose sidecar passes the request on to the picked rank."""

    primary_port: Annotated[int, Meta(ge=1, le=65535)] = 8000

    def schedule(self, cycle: RoutingCycle, profiles: Sequence[str], run: RunProfile) -> str:
        if picks := run(profiles[0]):
            cycle.request_headers[RANK_HEADER] = picks[0].address
        return profiles[0]

    def addresses(self, destinations: Sequence[Endpoint]) -> list[str]:
        # Another pod's sidecar would be told of a rank that it does not have, so there are no fallbacks.
        return [joined(each.member.ip, self.primary_port) for each in destinations[:1]]


class HeaderHandler(ProfileHandler, frozen=True):
    # With none, the name that llm-d's coordinator sends now, and the one that it used to send.
    header_name: HeaderName | None = None
    default_profile: str = "decode"

    @property
    def headers(self) -> Sequence[str]:
        return [self.header_name.lower()] if self.header_name else ["x-llm-d-epp-profile", "epp-profile"]

    def runnable(self, profiles: Sequence[str]) -> Sequence[str]:
        return profiles

    def schedule(self, cycle: RoutingCycle, profiles: Sequence[str], run: RunProfile) -> str:
        asked = next(filter(None, (cycle.request.headers.get(each, "").strip() for each in self.headers)), "")
        name = profiles[0] if len(profiles) == 1 else asked or self.default_profile
        if name in profiles:
            run(name)
        return name


class PhaseHeaderHandler(HeaderHandler, frozen=True):
    header_name: HeaderName | None = "EPP-Phase"


class DeciderNames(CheckedPart, frozen=True):
    prefill: str = ""
    encode: str = ""


class StageProfiles(DeciderNames, frozen=True):
    decode: str = ""


class DisaggregationHandler(ProfileHandler, frozen=True):
    """Picks a server to decode and, where a decider says so, others to read the prompt and its media."""

    stage_order: Literal["decode-first", "prefill-first"] = "decode-first"
    profiles: StageProfiles = StageProfiles()
    deciders: DeciderNames = DeciderNames()
    # The same in the flat form, which llm-d's guides still use.
    decode_profile: str = ""
    prefill_profile: str = ""
    encode_profile: str = ""
    decider_plugin_name: str = ""
    prefill_decider_plugin_name: str = ""
    encode_decider_plugin_name: str = ""

    def __post_init__(self) -> None:
        flat = (self.decode_profile, self.prefill_profile, self.encode_profile, self.decider_plugin_name)
        is_flat = any((*flat, self.prefill_decider_plugin_name, self.encode_decider_plugin_name))
        if is_flat and (self.profiles != StageProfiles() or self.deciders != DeciderNames()):
            raise ValueError("give `profiles` and `deciders`, or the flat fields such as deciderPluginName, not both")
        if self.stage_order == "prefill-first" and self._prefill_decider:
            raise ValueError("with stageOrder prefill-first, prefill always runs and takes no decider")

    @property
    def references(self) -> Sequence[PluginReference]:
        return [PluginReference(name, StageDecider) for name in (self._prefill_decider, self._encode_decider) if name]

    @property
    def profile_names(self) -> Sequence[str]:
        decode, prefill, encode = self._stages
        has_prefill = self._prefill_decider or self.stage_order == "prefill-first"
        return [decode, *([prefill] if has_prefill else []), *([encode] if self._encode_decider else [])]

    def runnable(self, profiles: Sequence[str]) -> Sequence[str]:
        return self.profile_names

    def schedule(self, cycle: RoutingCycle, profiles: Sequence[str], run: RunProfile) -> str:
        def splits(decider: str) -> bool:
            return bool(decider) and cycle.context.plugin(decider, StageDecider).splits(cycle, decoder)

        decode, prefill, encode = self._stages
        if self.stage_order == "prefill-first":
            cycle.peer = cycle.prefill = next(iter(run(prefill)), None)
        if (decoder := next(iter(run(decode)), None)) is None:
            return decode
        cycle.peer = decoder
        if splits(self._encode_decider) and (encoders := run(encode)):
            cycle.encoders = encoders
            cycle.request_headers[ENCODERS_HEADER] = ",".join(each.address for each in encoders)
        if splits(self._prefill_decider):
            cycle.prefill = next(iter(run(prefill)), None)
        if cycle.prefill:
            cycle.request_headers[PREFILL_HEADER] = cycle.prefill.address
        return decode

    @property
    def _stages(self) -> tuple[str, str, str]:
        return (
            self.profiles.decode or self.decode_profile or "decode",
            self.profiles.prefill or self.prefill_profile or "prefill",
            self.profiles.encode or self.encode_profile or "encode",
        )

    @property
    def _prefill_decider(self) -> str:
        return self.deciders.prefill or self.prefill_decider_plugin_name or self.decider_plugin_name

    @property
    def _encode_decider(self) -> str:
        return self.deciders.encode or self.encode_decider_plugin_name


class StageHeadersHandler(Plugin, frozen=True):
    """Asks for the headers that a DisaggregationHandler sets in any case."""

    prefill_profile: str = ""
    encode_profile: str = ""

    @property
    def profile_names(self) -> Sequence[str]:
        return [name for name in (self.prefill_profile, self.encode_profile) if name]
