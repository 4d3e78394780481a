"""One request's decision: who may take it, their scores, and the order in which to try them. No I/O and no clock."""

from collections.abc import Iterable, Sequence
from enum import Enum
from itertools import repeat
from operator import add, mul

from msgspec import Struct

from gpuledger.router.config import Config, RoutingProfile
from gpuledger.router.detectors import SaturationDetector
from gpuledger.router.endpoints import NO_LOAD, Endpoint
from gpuledger.router.filters import stage_of
from gpuledger.router.gpu_load import FAILED_GPU
from gpuledger.router.plugins import EndpointState, RoutingCycle
from gpuledger.router.profiles import PREFER_HEADER, DisaggregationHandler, is_conditional


class Denial(Enum):
    """The HTTP status, the reason as llm-d's clients know it, and words.

    In lower case, the name is a metric's label.
    """

    BAD_REQUEST = 400, "", "the request cannot be read"
    UNKNOWN_PROFILE = 400, "", "the request does not name a scheduling profile that the endpoint picker has"
    NOT_CACHED = 412, "", "the picked model server is not known to have enough of the prompt in its cache"
    TOO_LARGE = 413, "", "the body is too large"
    SHED = 429, "rejected-saturated", "the pool is saturated, and this request's priority is below 0"
    FULL = 429, "rejected-saturated", "the pool is saturated, and too many requests are waiting"
    EXPIRED = 429, "rejected-ttl-expired", "the pool is saturated, and this request has waited too long"
    EVICTED = 429, "evicted-priority", "this request was ended to make room for one of a higher priority"
    FILTERED = 429, "", "every model server was filtered out"
    FAILED = 500, "", "the endpoint picker failed"
    NO_ENDPOINT = 503, "rejected-no-endpoints", "no model server is ready for this request"
    OVERLOADED = 503, "", "the endpoint picker is holding too many unfinished bodies"
    SHUTTING_DOWN = 503, "rejected-shutting-down", "the endpoint picker is shutting down"


class Routing(Struct):
    """What one profile made of the candidates. A request's is that of the profile that gives its destination."""

    # The first is the pick, and the rest are its fallbacks.
    picks: list[Endpoint] = []
    refusal: Denial | None = None
    left_out: dict[Endpoint, str] = {}
    eligible: list[EndpointState] = []
    scores: list[float] = []
    # For each of the profile's scorers, its score of each eligible endpoint before weighting.
    parts: list[list[float]] = []
    profile: str = ""
    cycle: RoutingCycle | None = None
    # What the request adds to the load of each endpoint that works on it, the destination first.
    shares: "list[LoadShare]" = []
    # What it took to decide.
    seconds: float = 0


class LoadShare(Struct, gc=False):
    endpoint: Endpoint
    # Counted until the answer begins, and until it ends.
    prompt_tokens: int = 0
    output_tokens: int = 0


def candidate_of(endpoint: Endpoint, now: float) -> EndpointState:
    load, gpu = endpoint.load, endpoint.gpu
    load = load if now <= load.good_until else NO_LOAD
    return EndpointState(endpoint, load, now - load.read_at, gpu.utilization if now <= gpu.good_until else None)


def decide(config: Config, cycle: RoutingCycle) -> Routing:
    request, now, subset = cycle.request, cycle.now, cycle.request.subset
    # Few endpoints have any trouble, and finding which takes longer.
    doubtful = [each for each in cycle.endpoints if subset is not None or each.gpu.failed or each.member.trouble]
    left_out = {each: trouble for each in doubtful if (trouble := trouble_of(each, now, subset))}
    candidates = [candidate_of(each, now) for each in cycle.endpoints if each not in left_out]
    for screener in config.screeners:
        candidates = _narrowed(candidates, screener.screen(candidates, cycle), "not of the chosen revision", left_out)
    if not can_serve(config, candidates):
        return Routing(refusal=Denial.NO_ENDPOINT, left_out=left_out)
    if request.priority < 0 and _is_shed(config, candidates, cycle):
        return Routing(refusal=Denial.SHED, left_out=left_out)
    runs: dict[str, Routing] = {}

    def run(name: str) -> list[Endpoint]:
        runs[name] = _run(config.profiles[name], config.detector, candidates, cycle)
        cycle.picks[name] = runs[name].picks
        return runs[name].picks

    name = config.handler.schedule(cycle, list(config.profiles), run)
    routing = runs.get(name) or Routing(refusal=Denial.UNKNOWN_PROFILE)
    if PREFER_HEADER in request.headers and routing.picks and _is_declined(config, cycle, routing.picks[0]):
        routing = Routing(refusal=Denial.NOT_CACHED)
    routing.profile, routing.cycle, cycle.destinations = name, cycle, routing.picks
    routing.left_out |= left_out
    return routing


def can_serve(config: Config, candidates: Sequence[EndpointState]) -> bool:
    """Servers that only read prompts can answer nothing by themselves."""
    if isinstance(config.handler, DisaggregationHandler):
        return any(stage_of(each) == "decode" for each in candidates)
    return bool(candidates)


def trouble_of(endpoint: Endpoint, now: float, subset: frozenset[str] | None = None) -> str:
    if endpoint.gpu.failed and now <= endpoint.gpu.good_until:
        return FAILED_GPU
    if subset is not None and endpoint.address not in subset and endpoint.member.ip not in subset:
        return "not in the gateway's subset"
    return endpoint.member.trouble


def _is_shed(config: Config, candidates: Sequence[EndpointState], cycle: RoutingCycle) -> bool:
    """With flow control, a request has already waited for room."""
    can_tell = config.load_reader or not config.detector.needs
    if can_tell and not config.flow_control and config.detector.saturation(candidates) >= 1:
        return True
    return any(each.sheds(candidates, cycle) for each in config.admitters)


def _is_declined(config: Config, cycle: RoutingCycle, pick: Endpoint) -> bool:
    """A coordinator tries a decode pod first, and on 412 runs every stage. With no decider to ask, it always should."""
    if not is_conditional(cycle.request.headers[PREFER_HEADER]):
        return False
    return not config.prefix_deciders or any(each.splits(cycle, pick) for each in config.prefix_deciders)


def _run(
    profile: RoutingProfile, detector: SaturationDetector, candidates: list[EndpointState], cycle: RoutingCycle
) -> Routing:
    routing, is_saturated = Routing(), detector.is_saturated
    # Envoy may reach what we cannot, so this never leaves none.
    listening = [each for each in candidates if not each.endpoint.refuses] or candidates
    candidates = _narrowed(candidates, listening, "it refuses connections", routing.left_out)
    for name, plugin in profile.filters:
        kept = cycle.timed("Filter", name, plugin.keep, candidates)
        if plugin.IS_PREFERENCE and all(map(is_saturated, kept)) and not all(map(is_saturated, candidates)):
            continue
        if not (candidates := _narrowed(candidates, kept, f"filtered by {name}", routing.left_out)):
            routing.refusal = Denial.FILTERED
            return routing

    total: Iterable[float] = repeat(0.0, len(candidates))
    for name, scorer, weight in profile.scorers:
        routing.parts.append(part := cycle.timed("Scorer", name, scorer.scores, candidates))
        total = map(add, total, part if weight == 1 else map(mul, part, repeat(weight)))
    scores, count, chance = list(total), profile.picker.max_num_of_endpoints or 1, cycle.context.chance
    if count > 1 or is_saturated(candidates[(order := [profile.picker.first(scores, candidates, chance)])[0]]):
        ranks = [
            (not is_saturated(c), profile.picker.rank(s, c, chance)) for c, s in zip(candidates, scores, strict=True)
        ]
        order = sorted(range(len(ranks)), key=ranks.__getitem__, reverse=True)
    routing.picks = [candidates[at].endpoint for at in order[:count]]
    routing.eligible, routing.scores = candidates, scores
    return routing


def _narrowed(
    before: list[EndpointState], after: list[EndpointState], why: str, left_out: dict[Endpoint, str]
) -> list[EndpointState]:
    if len(after) < len(before):
        kept = {each.endpoint for each in after}
        left_out |= {each.endpoint: why for each in before if each.endpoint not in kept}
    return after
