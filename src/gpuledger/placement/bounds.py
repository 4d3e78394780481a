"""Quick proofs that several requests cannot all be met, so that the search need not find out the long way."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from gpuledger.cluster.quantity import Exact
from gpuledger.placement.funnel import Candidate, Funnel, room_left


def too_many(requests: Sequence[Sequence[Funnel]]) -> tuple[int, int] | None:
    """(how many devices there are, how many are wanted) for some requests that compete for too few."""
    wanted: Counter[frozenset[object]] = Counter()
    for options in requests:
        candidates = [each for option in options for each in option.candidates]
        if all(each.charges is None for each in candidates) and not any(o.option.ask.admin_access for o in options):
            wanted[frozenset(each.offer.id for each in candidates)] += min(option.need for option in options)
    for devices in (*wanted, frozenset().union(*wanted)):
        need = sum(count for others, count in wanted.items() if others <= devices)
        if need > len(devices):
            return len(devices), need
    return None


def too_much(requests: Sequence[Sequence[Funnel]]) -> bool:
    """Whether the least that the requests could take of some counter or capacity is more than all devices have."""
    candidates = [each for options in requests for option in options for each in option.candidates]
    supply: dict[tuple[str, str], Exact] = defaultdict(int)
    for (_, key), left in {
        (each.state.pool.id, key): each.state.counters.get(key, 0)
        for each in candidates
        for key, _ in each.offer.counters
    }.items():
        supply["counter", key.counter] += max(0, left)
    for each in {each.offer.id: each for each in candidates if each.charges}.values():
        for name, left in room_left(each.offer, each.state).items():
            supply["capacity", name] += max(0, left)
    return any(
        sum(min(option.need * _least(option.candidates, kind, name) for option in options) for options in requests)
        > total
        for (kind, name), total in supply.items()
    )


def _least(candidates: Iterable[Candidate], kind: str, name: str) -> Exact:
    if kind == "capacity":
        return min((each.charges or {}).get(name, 0) for each in candidates)
    # The counters of a shared device are charged only once, so they set no bound.
    return min(
        0 if each.charges is not None else sum(amount for key, amount in each.offer.counters if key.counter == name)
        for each in candidates
    )
