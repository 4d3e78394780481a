"""What the books are made of."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, TypeAlias

from msgspec import Struct, field
from msgspec.structs import replace

from gpuledger.cluster.claims import ResourceClaim
from gpuledger.cluster.devices import DeviceId
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.ledger.findings import Finding

Holder: TypeAlias = Pod | ResourceClaim


class Counts(Struct, frozen=True, gc=False):
    """Physical cards. `gpus` is the sum of the other four."""

    gpus: Exact = 0
    allocated: Exact = 0
    free: Exact = 0
    unavailable: Exact = 0
    unknown: Exact = 0


def balanced(gpus: Exact, allocated: Exact, free: Exact) -> Counts:
    """Whatever is neither held nor free is unavailable."""
    return Counts(gpus, allocated, free, gpus - allocated - free)


def negated(counts: Counts) -> Counts:
    return Counts(-counts.gpus, -counts.allocated, -counts.free, -counts.unavailable, -counts.unknown)


def add_up(many: Iterable[Counts]) -> Counts:
    gpus: Exact = 0
    allocated: Exact = 0
    free: Exact = 0
    unknown: Exact = 0
    for each in many:
        gpus += each.gpus
        allocated += each.allocated
        free += each.free
        unknown += each.unknown
    return Counts(gpus, allocated, free, gpus - allocated - free - unknown, unknown)


class Line(Struct, frozen=True, gc=False):
    """One DRA device, or several cards that cannot be told apart. A site's lines add up to its cards."""

    name: str
    vendor: str
    model: str
    counts: Counts
    exact: bool
    # For a DRA device, and the rest of its card: a name that the lines of one card share.
    card: str = ""
    device: DeviceId | None = None


class Holding(Struct, frozen=True, gc=False):
    holder: Holder
    share: Exact
    # The name of the line whose `allocated` this is part of.
    line: str
    # Set for a DRA device. A plugin's units have no names, though a sharing plugin may name the card.
    device: DeviceId | None = None
    card_id: str = ""


class Tally(Struct):
    """The count of some of a site's cards."""

    lines: list[Line] = []
    holdings: list[Holding] = []
    findings: list[Finding] = []
    # By model, the cards that are certain to be free as a whole.
    whole_free: Counter[str] = field(default_factory=Counter)

    @property
    def counts(self) -> Counts:
        return add_up(line.counts for line in self.lines)

    def extend(self, other: "Tally") -> None:
        self.lines += other.lines
        self.holdings += other.holdings
        self.findings += other.findings
        for model, cards in other.whole_free.items():
            self.whole_free[model] += cards

    def withhold_free(self, column: Literal["unavailable", "unknown"]) -> None:
        self.whole_free.clear()
        for at, line in enumerate(self.lines):
            counts = line.counts
            moved = replace(counts, free=0, **{column: getattr(counts, column) + counts.free})
            self.lines[at] = replace(line, counts=moved)
