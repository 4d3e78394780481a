"""A router sees a pod turn Ready later than the API server does. So it waits a moment before it says that none is."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from gpuledger.router.decide import can_serve, candidate_of
from gpuledger.router.state import Router

# A change takes less than this to come through a watch.
_LAG_SECONDS = 1
# A watch that has broken is open again within this time of the API server's return.
_OUTAGE_SECONDS = 10


class CatchUp:
    """For a router without flow control, where nothing else would hold a request."""

    def __init__(self, router: Router, is_stale: Callable[[], object]) -> None:
        self._router, self._is_stale = router, is_stale
        self._changed = asyncio.Event()

    @property
    def is_needed(self) -> bool:
        """In a stale view, endpoints that refuse connections may have been replaced."""
        router, is_stale = self._router, self._is_stale()
        ready = (each for each in router.endpoints if not (each.member.trouble or (is_stale and each.refuses)))
        return not any(can_serve(router.config, [candidate_of(each, 0)]) for each in ready)

    def follow(self, _: object) -> None:
        """Call it whenever the router's endpoints have changed."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def wait(self) -> None:
        """Until there is an endpoint, or the view has been current for long enough to show one."""
        last_moment = time.monotonic() + _OUTAGE_SECONDS
        until = time.monotonic() + _LAG_SECONDS
        while self.is_needed and (left := until - time.monotonic()) > 0:
            was_stale = self._is_stale()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), left)
            if was_stale or self._is_stale():
                until = min(time.monotonic() + _LAG_SECONDS, last_moment)
