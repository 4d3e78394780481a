"""A router that follows its pool and scrapes it, with or without a server in front."""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from gpuledger.cluster.meta import Ref
from gpuledger.router.endpoints import Endpoint, PoolMembers
from gpuledger.router.pages import Timing
from gpuledger.router.plan import RoutePlan, plan_of
from gpuledger.router.polling import Poller
from gpuledger.router.state import Router
from gpuledger.router.watch import Watch
from gpuledger.runtime.logs import log


class Setup(NamedTuple):
    pool: Ref
    router: Router
    watch: Watch
    timing: Timing

    @asynccontextmanager
    async def polling(self, followers: Sequence[Callable[[Sequence[Endpoint]], None]] = ()) -> AsyncIterator[Poller]:
        """Enters once every page has been tried, so that the first requests are not routed blind.

        `followers` are told the endpoints after each change.
        """
        router, poller = self.router, Poller(self.router, self.watch, self.timing)

        def follow(roster: PoolMembers | None) -> None:
            before = _summary(self) if router.has_pool else ""
            router.follow(roster)
            poller.follow()
            for follower in followers:
                follower(router.endpoints)
            if (summary := _summary(self)) != before:
                (log.info if router.has_pool else log.warning)(summary)

        self.watch.start(follow)
        try:
            await poller.first_round()
            yield poller
        finally:
            await poller.close()
            self.watch.stop()

    def plan(self, poller: Poller, model: str) -> RoutePlan:
        troubles = [*self.watch.gaps, *poller.troubles]
        return plan_of(
            self.pool, self.router.config, self.router.roster, self.router.endpoints, model, time.time(), troubles
        )

    async def plan_once(self, model: str) -> RoutePlan:
        async with self.polling() as poller:
            return self.plan(poller, model)


def _summary(setup: Setup) -> str:
    if not setup.router.has_pool:
        return f"there is no InferencePool {setup.pool}; until there is, no request is served"
    endpoints = setup.router.endpoints
    return f"{sum(not each.member.trouble for each in endpoints)} of {len(endpoints)} endpoints are ready"
