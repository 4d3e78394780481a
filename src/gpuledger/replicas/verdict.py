"""What an analyzer is asked about, and what it answers."""

from dataclasses import dataclass, field

from gpuledger.cluster.meta import Ref
from gpuledger.replicas.roster import VariantReplicas
from gpuledger.replicas.settings import ModelSettings
from gpuledger.telemetry.servers import Backlog, Server


@dataclass(eq=False)
class Team:
    """The variants of one model that have one role. They can stand in for each other."""

    model: Ref
    role: str
    settings: ModelSettings
    backlog: Backlog
    rosters: list[VariantReplicas]
    # Why its load may be higher than it reads, or "". Nothing is removed in doubt.
    doubt: str = ""

    @property
    def readings(self) -> list[Server]:
        return [server for roster in self.rosters for server in roster.readings.values()]

    @property
    def is_alive(self) -> bool:
        return any(roster.ready or roster.starting for roster in self.rosters)


@dataclass
class Verdict:
    # What was seen, for a person to read.
    words: str
    # The capacity to add, and what one replica of each variant brings.
    need: int = 0
    capacities: dict[VariantReplicas, int] = field(default_factory=dict)
    # The counts that are enough, where they are lower than the current ones.
    cuts: dict[VariantReplicas, int] = field(default_factory=dict)
    # Whether the replicas that serve are enough, so that stuck ones need not be waited for.
    is_covered: bool = False
    is_wake: bool = False
    # From `percent`: the KV cache that is left below its threshold.
    spare_kv: float = 0
    # From `tokens`: what could go, and the demand on each variant's replicas.
    spare_tokens: float = 0
    demands: dict[VariantReplicas, float] = field(default_factory=dict)


def one_more(team: Team, words: str) -> Verdict:
    """Any variant will do, so the cheapest is taken."""
    return Verdict(words, 1, dict.fromkeys(team.rosters, 1))
