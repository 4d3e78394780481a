"""From a cluster and its readings to a plan: analyze each model, place what it needs, then damp."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuledger.cluster.machines import TEMPLATES_CONFIG_MAP
from gpuledger.cluster.meta import Ref, condition
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.scheduling import Queue
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.variants import SATURATION_CONFIG, ZERO_CONFIG
from gpuledger.ledger.books import Books
from gpuledger.ledger.wording import plural
from gpuledger.policy.node_groups import NodeGroup, node_groups
from gpuledger.replicas.bookings import Bookings
from gpuledger.replicas.damping import quiet_seconds
from gpuledger.replicas.limiter import Claim, hand_out
from gpuledger.replicas.memory import ReplicaMemory
from gpuledger.replicas.offered import by_offered_load
from gpuledger.replicas.percent import analyze_percent
from gpuledger.replicas.plan import ReplicaPlan
from gpuledger.replicas.quotas import Quotas
from gpuledger.replicas.roster import VariantReplicas, rosters_of
from gpuledger.replicas.rows import rows_for
from gpuledger.replicas.settings import Configuration, Tuning
from gpuledger.replicas.tokens import analyze_tokens
from gpuledger.replicas.variants import find_variants
from gpuledger.replicas.verdict import Team, Verdict, one_more
from gpuledger.simulation.simulation import Simulation
from gpuledger.telemetry.servers import Backlog, Readings


class ReplicaDecision(NamedTuple):
    plan: ReplicaPlan
    # One for each row of the plan.
    rosters: list[VariantReplicas]

    def to_data(self) -> dict[str, object]:
        return self.plan.to_data()


def decide(
    books: Books,
    readings: Readings,
    config_maps: Mapping[Ref, ConfigMap],
    memory: ReplicaMemory,
    tuning: Tuning,
    now: float,
) -> ReplicaDecision:
    """It does no I/O and reads no clock. `memory` is brought up to date in place."""
    snapshot, warnings = books.snapshot, [*(gap.message for gap in books.snapshot.gaps), *readings.warnings]
    if not 0 <= now - (now if memory.last_pass_at is None else memory.last_pass_at) <= tuning.max_metric_age:
        memory.start_waiting_again()
    if readings.servers and now - readings.at > tuning.max_metric_age:
        warnings.append("the last readings are too old to use")
    readings = readings if now - readings.at <= tuning.max_metric_age else Readings()
    variants = find_variants(books, tuning.scope, warnings)
    rosters = rosters_of(snapshot, variants)
    configuration = Configuration(config_maps, tuning, warnings)
    quotas = Quotas(configuration.quotas(), variants)
    models = _teams(snapshot, rosters, readings, configuration)
    warnings += _misplaced(config_maps, tuning, {model.namespace for model in models})

    groups, coming = _groups(books, config_maps, tuning, now, warnings), list(_about_to_be_bound(books, rosters))
    schedulers = {role.pod.spec.scheduler_name for each in variants for role in each.shape.roles}
    has_queues = snapshot.table(Queue) or snapshot.lacks("Queue")
    simulation = Simulation(books, tuning.profiles, queues_of=schedulers if has_queues else ())
    with simulation.trial():
        room = Bookings(simulation, groups)
        for pod in coming:
            room.take([], [pod])
        for roster in sorted(
            (r for r in rosters if r.unready), key=lambda r: -models[r.variant.model][0].settings.priority
        ):
            roster.place_unready(room)
        for roster in rosters:
            ref = roster.variant.ref
            for seconds in roster.startups(memory.unready_since.get(ref, {}), now, tuning.startup_timeout):
                memory.learn(memory.startups, str(ref), seconds, now)
        memory.unready_since = {
            r.variant.ref: r.note_overdue(memory.unready_since.get(r.variant.ref, {}), now, tuning.startup_timeout)
            for r in rosters
        }
        learns = readings.at != memory.learned_from
        claims = [each for teams in models.values() for each in _claims(teams, memory, tuning, now, learns)]
        hand_out(claims, room, quotas, by_tokens=tuning.analyzer == "tokens")

    rows = dict(each for claim in claims for each in rows_for(claim, memory, tuning, now).items())
    memory.last_pass_at, memory.learned_from = now, readings.at
    memory.forget_old({variant.ref for variant in variants}, models, now)
    plan = ReplicaPlan(
        complete=readings.complete and not snapshot.gaps,
        warnings=list(dict.fromkeys(warnings)),
        analyzer=tuning.analyzer,
        variants=[rows[roster] for roster in rosters],
    )
    return ReplicaDecision(plan, rosters)


def _teams(
    snapshot: Snapshot, rosters: list[VariantReplicas], readings: Readings, configuration: Configuration
) -> dict[Ref, list[Team]]:
    """By model. Prefill comes last."""
    by_role: dict[Ref, dict[str, list[VariantReplicas]]] = defaultdict(lambda: defaultdict(list))
    for roster in rosters:
        roster.read(readings.servers)
        by_role[roster.variant.model][roster.variant.role].append(roster)
    models = {}
    for model, roles in by_role.items():
        keys = {name for each in roles.values() for roster in each for name in roster.variant.router_names}
        backlog = Backlog()
        for key in sorted(keys & readings.backlogs.keys()):
            backlog = backlog.merged(readings.backlogs[key], sum)
        settings = configuration.for_model(model)
        models[model] = [
            Team(model, role, settings, backlog, members, _doubt(snapshot, members, readings))
            for role, members in sorted(roles.items())
        ]
    return models


def _doubt(snapshot: Snapshot, rosters: list[VariantReplicas], readings: Readings) -> str:
    if silent := sum(roster.silent for roster in rosters):
        return f"fresh metrics are missing for {plural(silent, 'ready replica')}"
    if not readings.complete:
        return "not all metrics and settings could be read"
    if snapshot.lacks("Pod", namespace=rosters[0].variant.ref.namespace):
        return "not every pod could be read"
    return "some replicas are still to be stopped" if any(len(r.readings) > r.variant.current for r in rosters) else ""


def _misplaced(config_maps: Mapping[Ref, ConfigMap], tuning: Tuning, namespaces: set[str]) -> list[str]:
    return [
        f"ConfigMap {ref} is not used: it is neither beside a variant nor in --config-namespace"
        for ref in config_maps
        if ref.name in (SATURATION_CONFIG, ZERO_CONFIG) and ref.namespace not in (tuning.config_namespace, *namespaces)
    ]


def _groups(
    books: Books, config_maps: Mapping[Ref, ConfigMap], tuning: Tuning, now: float, warnings: list[str]
) -> list[NodeGroup]:
    if not tuning.count_on_node_groups:
        return []
    remembered = next((each for ref, each in sorted(config_maps.items()) if ref.name == TEMPLATES_CONFIG_MAP), None)
    found = node_groups(books.snapshot, books.catalog, now, remembered=remembered)
    warnings += found.warnings + ([] if found.groups else ["--count-on-node-groups found no node group"])
    return sorted(found.groups, key=lambda group: (group.template.gpus if group.template else 0, group.name))


def _about_to_be_bound(books: Books, rosters: list[VariantReplicas]) -> Iterator[Pod]:
    """Other workloads' pods that no scheduler has turned down yet. They are ahead of any replica that we add."""
    own = {pod.ref for roster in rosters for key in roster.unready for pod in roster.replicas.get(key, ())}
    for pod, _, _ in books.waiting:
        scheduled = condition(pod.status.conditions, "PodScheduled")
        if not (pod.ref in own or pod.metadata.deletion_timestamp or (scheduled and not scheduled.is_true)):
            yield pod


def _claims(teams: Sequence[Team], memory: ReplicaMemory, tuning: Tuning, now: float, learns: bool) -> Iterator[Claim]:
    period, quiet = teams[0].settings.quiet_period, quiet_seconds(teams, memory, now)
    rosters = [roster for team in teams for roster in team.rosters]
    may_sleep = period is not None and not any(r.variant.least or r.variant.is_paused for r in rosters)
    # Variants that only decode, and those that do both, can each answer a request.
    answering = [team for team in teams if team.role != "prefill"]
    is_answered = any(team.is_alive for team in answering)
    for team in teams:
        is_down = not team.is_alive and (team.role == "prefill" or (not is_answered and team is answering[0]))
        if is_down and (team.backlog.size or team.backlog.refused):
            verdict = one_more(team, "requests have come to the router, and no replica is there to serve them")
            verdict.is_wake = True
        elif not team.readings:
            is_asleep = not any(roster.variant.current for roster in team.rosters)
            is_starting = not team.doubt and any(roster.starting for roster in team.rosters)
            words = "no replica is ready yet" if is_starting else "there are no fresh metrics"
            verdict = Verdict("no request is waiting at the router" if is_asleep else words)
        elif may_sleep and period is not None and quiet >= period:
            verdict = Verdict(f"there has been no request for {_span(period)}", cuts=dict.fromkeys(team.rosters, 0))
        elif tuning.analyzer == "percent":
            verdict = analyze_percent(team)
        else:
            verdict = analyze_tokens(team, memory, now, learns=learns)
            verdict = by_offered_load(team, verdict, memory, tuning, now, learns=learns, is_only_team=len(teams) == 1)
        yield Claim(team, verdict, keeps_minimums=bool(team.readings))


def _span(seconds: float) -> str:
    return plural(round(seconds / 60), "minute") if seconds >= 60 and not seconds % 60 else f"{seconds:g} s"
