"""Nothing is held twice: join two counts of the same cards."""

import math
from collections import Counter

from msgspec.structs import replace

from gpuledger.cluster.quantity import Exact, ratio
from gpuledger.ledger.entries import Counts, Holding, Line, Tally, add_up, balanced
from gpuledger.ledger.findings import finding
from gpuledger.ledger.wording import number, plural


def merge(site: str, named: Tally, unnamed: Tally) -> Tally:
    """The larger number of cards, and the holders of both.

    `unnamed` does not say which cards its holders have, so every named line that could be one of them is folded into
    a single line. A Tally with holdings and no lines stands for holders who bring no cards of their own.
    """
    first, second = named.counts, unnamed.counts
    claimed = sum([holding.share for holding in unnamed.holdings])
    findings = named.findings + unnamed.findings
    if not claimed and second.gpus <= first.gpus and not second.unavailable:
        return replace(named, findings=findings)

    gpus, held = max(first.gpus, second.gpus), first.allocated + claimed
    scale = ratio(gpus, held) if held > gpus else 1
    if scale != 1:
        message = f"Its holders add up to {number(held)} of {plural(gpus, 'card')}. The shares are scaled down."
        findings.append(finding("overcommitted", "Node", site, message, node=site))
    allocated = held * scale
    # A card that both call unavailable is taken to be the same card.
    free = max(0, gpus - allocated - max(first.unavailable, second.unavailable))

    can_keep = scale == 1 and len({line.model for line in named.lines}) == 1
    kept = [line for line in named.lines if line.counts.allocated == line.counts.gpus] if can_keep else []
    kept_names = {line.name for line in kept}
    folded = [line for line in named.lines if line.name not in kept_names] or named.lines
    settled = add_up(line.counts for line in kept).gpus
    rest = Line(
        name=f"{site} (other {folded[0].model})" if kept else f"{site} ({folded[0].model})",
        vendor=folded[0].vendor,
        model=" + ".join(sorted({line.model for line in folded})),
        counts=balanced(gpus - settled, allocated - settled, free),
        exact=all(line.exact for line in (named.lines if first.gpus >= second.gpus else unnamed.lines)),
    )
    holdings = [
        holding if holding.line in kept_names else replace(holding, share=holding.share * scale, line=rest.name)
        for holding in named.holdings + unnamed.holdings
    ]
    whole = gpus - _touched(named, first) - _touched(unnamed, second)
    return Tally([*kept, rest], holdings, findings, Counter({rest.model: max(0, math.floor(min(whole, free)))}))


def _touched(tally: Tally, counts: Counts) -> Exact:
    """The most cards that a count could have found in use or out of order."""
    if tally.lines:
        return counts.gpus - tally.whole_free.total()
    return sum(math.ceil(holding.share) for holding in tally.holdings)


def from_holders_alone(site: str, vendor: str, model: str, holdings: list[Holding], at_least: int) -> Tally:
    """Where nothing offers cards and yet pods hold some, there are at least as many as they hold."""
    held = sum([holding.share for holding in holdings])
    gpus = max(math.ceil(held), at_least)
    line = Line(f"{site} ({model})", vendor, model, balanced(gpus, held, gpus - held), exact=False)
    return Tally([line], [replace(holding, line=line.name) for holding in holdings])
