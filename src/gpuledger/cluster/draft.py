"""Changes to a snapshot that can be taken back."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from gpuledger.cluster.meta import Object
from gpuledger.cluster.snapshot import Snapshot


class Draft:
    """It changes the snapshot in place, so a change costs the same in any cluster and every index stays usable.

    Whoever opens a `trial` must own the snapshot until it ends.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        # Grows with every change and every undo, so that a cache can tell whether it is current.
        self.changes = 0
        self._log: list[tuple[Object | None, Object | None]] = []

    def put(self, obj: Object) -> None:
        self._log.append((self._swap(None, obj), obj))

    def delete(self, obj: Object) -> None:
        self._log.append((self._swap(obj, None), None))

    def mark(self) -> int:
        return len(self._log)

    def undo(self, mark: int) -> None:
        while len(self._log) > mark:
            before, after = self._log.pop()
            self._swap(after, before)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Whatever is changed in the block is undone at its end."""
        mark = self.mark()
        try:
            yield
        finally:
            self.undo(mark)

    def _swap(self, old: Object | None, new: Object | None) -> Object | None:
        previous = self.snapshot.put(new) if new else self.snapshot.remove(old) if old else None
        self.changes += 1
        self._changed(previous, new)
        return previous

    def _changed(self, old: Object | None, new: Object | None) -> None:
        """For a subclass that keeps caches."""


@contextmanager
def supposing(snapshot: Snapshot, objects: Iterable[Object]) -> Iterator[None]:
    """Within the block the snapshot also has those of these objects that it lacked."""
    with snapshot.unobserved(), (draft := Draft(snapshot)).trial():
        for obj in objects:
            if snapshot.stored(obj) is None:
                draft.put(obj)
        yield
