"""Nodes in order of some score, kept in order at a cost that follows the changes and not the size of the cluster."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from gpuledger.simulation.requests import Area

# Lower is better. Its last item is the node's name.
Score: TypeAlias = tuple[Any, ...]


class Ranking:
    """A node that scores None is left out. It is scored again when `changes`, which only grows, names it."""

    def __init__(self, nodes: Iterable[str], score: Callable[[str], Score | None], changes: Sequence[str]) -> None:
        self._score = score
        self._changes = changes
        self._seen = len(changes)
        self._scores = {name: found for name in nodes if (found := score(name))}
        self._sorted = sorted(self._scores.values())
        self._by_area: dict[Area, list[Score]] = {}

    def within(self, area: Area) -> Sequence[Score]:
        """It holds until the next call."""
        if self._seen < len(self._changes):
            due, self._seen = set(self._changes[self._seen :]), len(self._changes)
            for name in due:
                self.rescore(name)
        if area is not None and area not in self._by_area:
            self._by_area[area] = sorted(filter(None, map(self._scores.get, area)))
        return self._sorted if area is None else self._by_area[area]

    def rescore(self, name: str) -> None:
        self._by_area.clear()
        if old := self._scores.pop(name, None):
            del self._sorted[bisect_left(self._sorted, old)]
        if new := self._score(name):
            self._scores[name] = new
            insort(self._sorted, new)
