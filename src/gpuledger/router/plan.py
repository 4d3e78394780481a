"""A decision as a result: where a request with no prompt would go, and why."""

from collections import defaultdict
from collections.abc import Sequence
from random import Random

from gpuledger.cluster.meta import Ref
from gpuledger.ledger.books import Books
from gpuledger.ledger.wording import listing
from gpuledger.router.config import Config
from gpuledger.router.decide import candidate_of, decide
from gpuledger.router.endpoints import NO_GPU_LOAD, NO_LOAD, Endpoint, Load, PoolMember, PoolMembers
from gpuledger.router.gpu_load import Gpus
from gpuledger.router.pages import GpuSource, Timing
from gpuledger.router.plugins import InferenceRequest, RoutingCycle
from gpuledger.router.server_load import LoadReader
from gpuledger.router.state import new_context
from gpuledger.telemetry.metrics import pod_named
from gpuledger.telemetry.scanner import Sample
from gpuledger.views.result import Result, View


class EndpointRow(View, frozen=True, kw_only=True):
    pod: str
    address: str
    eligible: bool
    # Why it is not.
    reason: str
    score: float | None
    # By scorer, after weighting. They add up to `score`.
    scores: dict[str, float]
    gpu_utilization: float | None
    waiting: float | None
    running: float | None
    kv_cache_usage: float | None
    in_flight: int
    # If so, it is picked only where all are.
    saturated: bool
    # `answer` for the destination, `prefill` where reading the prompt is a stage of its own, or "".
    picked_for: str


class RoutePlan(Result, frozen=True, kw_only=True):
    # None for a selector or a list.
    pool: str | None
    endpoints: list[EndpointRow]
    pick: str | None
    # The value of the destination header.
    destination: str | None
    # What the model would be rewritten to. Of a split, one draw.
    target_model: str | None


def plan_of(
    pool: Ref,
    config: Config,
    roster: PoolMembers,
    endpoints: Sequence[Endpoint],
    model: str,
    now: float,
    troubles: Sequence[str],
) -> RoutePlan:
    # The same input gives the same plan, ties and random pickers included.
    split = roster.split_for(model) if model else None
    target = split.draw(Random(0)) if split else None
    decision = decide(
        config, cycle := RoutingCycle(InferenceRequest(target or model), endpoints, now, new_context(config, Random(0)))
    )
    scorers = config.profiles[decision.profile].scorers if decision.parts else ()
    places = {each.endpoint: at for at, each in enumerate(decision.eligible)}
    rows = []
    for endpoint in endpoints:
        at, seen = places.get(endpoint), candidate_of(endpoint, now)
        parts = zip(scorers, decision.parts, strict=False)
        row = EndpointRow(
            pod=str(endpoint.member.pod),
            address=endpoint.address,
            eligible=at is not None,
            reason=decision.left_out.get(endpoint, ""),
            score=None if at is None else decision.scores[at],
            scores={} if at is None else {name: round(weight * part[at], 4) for (name, _, weight), part in parts},
            gpu_utilization=seen.gpu_utilization,
            waiting=seen.load.waiting,
            running=seen.load.running,
            kv_cache_usage=seen.load.kv_usage,
            in_flight=endpoint.in_flight,
            saturated=config.detector.is_saturated(seen),
            picked_for="answer" if endpoint in decision.picks[:1] else "prefill" if endpoint is cycle.prefill else "",
        )
        rows.append(row)
    unread = {
        "its model server": [c for c in decision.eligible if config.load_reader and c.load is NO_LOAD],
        "its GPUs": [c for c in decision.eligible if config.gpu_sources and c.gpu_utilization is None],
    }
    warnings = [
        f"{listing(dict.fromkeys(each.endpoint.member.pod for each in lacking))}: no fresh reading of {what}"
        for what, lacking in unread.items()
        if lacking
    ]
    return RoutePlan(
        complete=not troubles,
        warnings=[*troubles, *config.warnings, *warnings],
        pool=str(pool) if pool.name else None,
        endpoints=rows,
        pick=str(decision.picks[0].member.pod) if decision.picks else None,
        destination=",".join(config.handler.addresses(decision.picks)) or None,
        target_model=target,
    )


def endpoints_from(
    books: Books,
    roster: PoolMembers,
    config: Config,
    samples: Sequence[Sample],
    now: float,
    timing: Timing,
) -> list[Endpoint]:
    """With their readings from series that name their pods, in place of scrapes."""
    gpus = Gpus(books)
    members = gpus.without_failed(roster).members
    gpu_lifetime = max(map(timing.lifetime_seconds, config.gpu_sources or [GpuSource()]))
    of_pod: dict[Ref | None, list[Sample]] = defaultdict(list)
    for sample in samples:
        of_pod[pod_named(sample.labels)].append(sample)
    endpoints = []
    for member, gpu in zip(members, gpus.loads(samples, members, now, gpu_lifetime), strict=True):
        endpoints.append(endpoint := Endpoint(member))
        endpoint.gpu = gpu or NO_GPU_LOAD
        if config.metrics_source and config.load_reader:
            others = tuple(f":{each.port}" for each in members if each.pod == member.pod and each.port != member.port)
            own = [each for each in of_pod[member.pod] if not each.labels.get("instance", "").endswith(others)]
            lifetime = timing.lifetime_seconds(config.metrics_source)
            endpoint.load = _load(config.load_reader, own, member, now, lifetime)
    return endpoints


def _load(
    reader: LoadReader, samples: Sequence[Sample], member: PoolMember, now: float, lifetime_seconds: float
) -> Load:
    try:
        return reader.read(lambda name: [s for s in samples if s.name == name], member.labels, now, lifetime_seconds)
    except ValueError:
        return NO_LOAD
