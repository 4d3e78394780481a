"""What queues and labels hold, from which `usage` bills teams."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from typing import TypeAlias

from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.ledger.books import Books
from gpuledger.ledger.entries import Holder
from gpuledger.simulation.profiles import SchedulerProfile
from gpuledger.telemetry.series import GENERATED_LABEL, OTHER
from gpuledger.views.groupings import Grouping, inherited_labels
from gpuledger.views.holdings import HeldCards

# The keys with the fewest values come first. Past this many series, all values of a key are summed under OTHER.
MAX_LABEL_SERIES = 5000
MAX_LABEL_KEYS = 200

# By the values of a series' labels: allocated, measured and idle.
Figures: TypeAlias = dict[tuple[str, ...], list[float]]


def team_figures(
    books: Books, held: Iterable[HeldCards], profiles: Sequence[SchedulerProfile]
) -> tuple[Figures, Figures]:
    """By queue, and by label."""
    alike: dict[Hashable, tuple[Holder, str, list[float]]] = {}
    for holder, model, *figures in held:
        metadata = holder.metadata
        labels = tuple([item for item in metadata.labels.items() if not _is_generated(item[0])])
        # A pod of another scheduler may name a PodGroup or a queue of its own.
        own = metadata.name if isinstance(holder, Pod) and holder.names_another_scheduler else metadata.owner
        likeness = metadata.namespace, own or metadata.name, labels, model
        _add(alike.setdefault(likeness, (holder, model, _zeros()))[2], figures)
    grouping = Grouping(books, "queue", profiles)
    by_queue: Figures = defaultdict(_zeros)
    by_key: dict[str, Figures] = defaultdict(lambda: defaultdict(_zeros))
    for holder, model, sums in alike.values():
        namespace = holder.metadata.namespace
        _add(by_queue[namespace, grouping.row_of(holder).name, model], sums)
        for key, value in inherited_labels(books.snapshot, holder).items():
            if not _is_generated(key):
                _add(by_key[key][namespace, key, value, model], sums)
    widest = sorted(by_key.values(), key=lambda each: -sum(figures[0] for figures in each.values()))[:MAX_LABEL_KEYS]
    by_label: Figures = defaultdict(_zeros)
    for of_key in sorted(widest, key=len):
        is_folded = len(by_label) + len(of_key) > MAX_LABEL_SERIES
        for (namespace, key, value, model), sums in of_key.items():
            _add(by_label[namespace, key, OTHER if is_folded else value, model], sums)
    return by_queue, by_label


@lru_cache(maxsize=4096)
def _is_generated(key: str) -> bool:
    return GENERATED_LABEL.fullmatch(key) is not None


def _zeros() -> list[float]:
    return [0.0, 0.0, 0.0]


def _add(sums: list[float], figures: Sequence[Exact | float]) -> None:
    sums[0] += figures[0]
    sums[1] += figures[1]
    sums[2] += figures[2]
