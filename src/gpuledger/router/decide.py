"""One request's decision: who may take it, their scores, and the order in which to try them. No I/O and no clock."""

from collections.abc import Sequence
from enum import Enum
from random import Random

from msgspec import Struct

from gpuledger.router.config import Config
from gpuledger.router.endpoints import NO_LOAD, Endpoint
from gpuledger.router.gpu_load import FAILED_GPU
from gpuledger.router.plugins import EndpointState, InferenceRequest
from gpuledger.router.prefix import Blocks, PrefixIndex


class Denial(Enum):
    """The HTTP status, and the reason as llm-d's clients know it. In lower case, the name is a metric's label."""

    BAD_REQUEST = 400, ""
    TOO_LARGE = 413, ""
    SHED = 429, "rejected-saturated"
    FILTERED = 429, ""
    FAILED = 500, ""
    NO_ENDPOINT = 503, "rejected-no-endpoints"
    OVERLOADED = 503, ""


class Routing(Struct):
    # The first is the pick, and the rest are its fallbacks.
    picks: list[Endpoint] = []
    refusal: Denial | None = None
    left_out: dict[Endpoint, str] = {}
    eligible: list[EndpointState] = []
    scores: list[float] = []
    # For each of the config's scorers, its score of each eligible endpoint before weighting.
    parts: list[list[float]] = []
    blocks: Blocks | None = None


def candidate_of(endpoint: Endpoint, now: float) -> EndpointState:
    load = endpoint.load if now <= endpoint.load.good_until else NO_LOAD
    gpu_utilization = endpoint.gpu.utilization if now <= endpoint.gpu.good_until else None
    return EndpointState(endpoint, load, now - load.read_at, gpu_utilization)


def decide(
    config: Config,
    endpoints: Sequence[Endpoint],
    request: InferenceRequest,
    index: PrefixIndex | None,
    now: float,
    chance: Random,
) -> Routing:
    decision, candidates = Routing(), []
    for endpoint in endpoints:
        if trouble := trouble_of(endpoint, now, request.subset):
            decision.left_out[endpoint] = trouble
        else:
            candidates.append(candidate_of(endpoint, now))
    if not candidates:
        decision.refusal = Denial.NO_ENDPOINT
        return decision
    if request.priority < 0 and config.load_reader and config.detector.saturation(candidates) >= 1:
        decision.refusal = Denial.SHED
        return decision

    # Envoy may reach what we cannot, so this never leaves none.
    listening = [each for each in candidates if not each.endpoint.refuses] or candidates
    candidates = _narrowed(candidates, listening, "it refuses connections", decision)
    for name, plugin in config.filters:
        if not (candidates := _narrowed(candidates, plugin.keep(candidates), f"filtered by {name}", decision)):
            decision.refusal = Denial.FILTERED
            return decision

    if index and request.prompt:
        decision.blocks = index.blocks_of(request, endpoints)
        index.match(decision.blocks, candidates)
    scores = [0.0] * len(candidates)
    for _, scorer, weight in config.scorers:
        decision.parts.append(part := scorer.scores(candidates, request))
        scores = [total + weight * score for total, score in zip(scores, part, strict=True)]
    ranks = [
        (not config.detector.is_saturated(each), config.picker.rank(score, chance))
        for each, score in zip(candidates, scores, strict=True)
    ]
    order = sorted(range(len(ranks)), key=ranks.__getitem__, reverse=True)
    decision.picks = [candidates[at].endpoint for at in order[: config.picker.max_num_of_endpoints or 1]]
    decision.eligible, decision.scores = candidates, scores
    return decision


def trouble_of(endpoint: Endpoint, now: float, subset: frozenset[str] | None = None) -> str:
    if endpoint.gpu.failed and now <= endpoint.gpu.good_until:
        return FAILED_GPU
    if subset is not None and endpoint.address not in subset and endpoint.member.ip not in subset:
        return "not in the gateway's subset"
    return endpoint.member.trouble


def _narrowed(
    before: list[EndpointState], after: list[EndpointState], why: str, decision: Routing
) -> list[EndpointState]:
    if len(after) < len(before):
        kept = {each.endpoint for each in after}
        decision.left_out |= {each.endpoint: why for each in before if each.endpoint not in kept}
    return after
