"""Follow a pool in the cluster. The snapshot belongs to a worker, so that no event or count holds up a pick."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from gpuledger.catalog.catalog import Catalog
from gpuledger.cluster.claims import ResourceClaim
from gpuledger.cluster.devices import DeviceClass, ResourceSlice
from gpuledger.cluster.inference import KINDS as POOL_KINDS
from gpuledger.cluster.meta import Object
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.errors import ClusterError
from gpuledger.ledger.books import Books
from gpuledger.router.endpoints import EndpointPool, PoolMembers
from gpuledger.router.gpu_load import Gpus
from gpuledger.runtime.worker import Worker

if TYPE_CHECKING:
    from gpuledger.connect.listing import Lister
    from gpuledger.connect.live import ClusterListing
    from gpuledger.connect.watching import Informer

T = TypeVar("T")


def read_pool(lister: "Lister", pool: EndpointPool, *, with_gpus: bool) -> "ClusterListing":
    from gpuledger.connect.live import read_kinds

    kinds: list[type[Object]] = [Pod]
    kinds += POOL_KINDS if pool.selector is None else ()
    kinds += [ResourceClaim, ResourceSlice, DeviceClass, Node] if with_gpus else []
    reading = read_kinds(lister, kinds, scopes={kind: pool.ref.namespace for kind in kinds if kind.NAMESPACED})
    if missing := _missing_list(reading.snapshot):
        raise ClusterError(missing)
    return reading


def _missing_list(snapshot: Snapshot) -> str:
    return next((gap.message for gap in snapshot.gaps if gap.kind in ("Pod", "InferencePool") and not gap.object), "")


class Watch:
    def __init__(
        self, source: EndpointPool | PoolMembers, informer: "Informer | None", catalog: Catalog, *, with_gpus: bool
    ) -> None:
        """A fixed list of members needs no informer."""
        self._source, self._with_gpus = source, with_gpus
        self.is_live = informer is not None
        self._books = Books(informer.snapshot if informer else Snapshot(), catalog, follow=with_gpus)
        self._gpus = Gpus(self._books)
        self.worker = Worker(informer, self._look)
        self._updates = 0
        self._tell: Callable[[PoolMembers | None], object] = lambda _: None
        # Any thread may read these two.
        self.roster = self._current()
        self.gaps = [gap.message for gap in self._books.snapshot.gaps]

    def start(self, on_change: Callable[[PoolMembers | None], None]) -> None:
        """`on_change` is called in the caller's event loop, now and after each change."""
        loop = asyncio.get_running_loop()
        on_change(self.roster)
        self._tell = lambda roster: loop.call_soon_threadsafe(on_change, roster)
        self.worker.start()

    def stop(self) -> None:
        self._tell = lambda _: None
        self.worker.stop()

    async def ask(self, job: Callable[[Gpus], T]) -> T:
        return await asyncio.wrap_future(self.worker.submit(lambda: job(self._gpus)))

    def _look(self) -> None:
        if self._updates == self.worker.updates:
            return
        self._updates, self._gpus = self.worker.updates, Gpus(self._books)
        self.gaps = [gap.message for gap in self._books.snapshot.gaps]
        roster = self._current()
        # Losing a permission empties a list, but not the pool.
        is_hidden = not (roster and roster.members) and _missing_list(self._books.snapshot)
        if roster != self.roster and not is_hidden:
            self.roster = roster
            self._tell(roster)

    def _current(self) -> PoolMembers | None:
        roster = self._source.roster(self._books.snapshot) if isinstance(self._source, EndpointPool) else self._source
        return self._gpus.without_failed(roster) if roster and self._with_gpus else roster
