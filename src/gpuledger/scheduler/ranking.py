"""Nodes in order of some score, kept in order at a cost that follows the changes and not the size of the cluster."""

import heapq
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeAlias

from gpuledger.scheduler.board import Board

Score: TypeAlias = tuple[Any, ...]


class Ranking:
    """A node that has been handed out stays out until it changes or is put back. One that scores None is left out."""

    def __init__(self, board: Board, nodes: Collection[str], score: Callable[[str], Score | None]) -> None:
        self._board = board
        self._nodes = nodes
        self._score = score
        self._heap: list[tuple[Score, str, int]] = []
        self._queued: dict[str, int] = {}
        self._due = set(nodes)
        self._seen = len(board.touched)

    def __iter__(self) -> Iterator[str]:
        touched, versions, heap = self._board.touched, self._board.versions, self._heap
        due, self._due = self._due.union(touched[self._seen :]), set()
        self._seen = len(touched)
        for name in due:
            if name in self._nodes and self._queued.get(name) != versions[name]:
                self.rescore(name)
        while heap:
            _, name, version = heapq.heappop(heap)
            if self._queued.get(name) == version:
                del self._queued[name]
                if version == versions[name]:
                    yield name

    def put_back(self, name: str) -> None:
        """For the next time round."""
        self._due.add(name)

    def rescore(self, name: str) -> None:
        """Put it back at once."""
        if (score := self._score(name)) is not None:
            self._queued[name] = version = self._board.versions[name]
            heapq.heappush(self._heap, (score, name, version))
