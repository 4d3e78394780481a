"""How long a request waits for an endpoint where there is no flow control."""

import asyncio

import pytest

from gpuledger.router import catching_up
from gpuledger.router.catching_up import CatchUp
from gpuledger.router.endpoints import PoolMembers, listed_member
from gpuledger.router.protocol import Exchange
from tests.router.test_protocol import ADDRESSES, BODY, chunk, headers, outcome, wire_with


def waiting(wire, is_stale):
    wire.catch_up, exchange = CatchUp(wire.router, lambda: is_stale), Exchange(wire)
    assert [*exchange.answer(headers()), *exchange.answer(chunk(BODY))] == [] and exchange.must_wait
    return asyncio.create_task(exchange.finish_pick())


@pytest.mark.parametrize("has_dead_endpoint", [False, True])
def test_an_endpoint_that_is_seen_a_moment_later_gets_the_request(has_dead_endpoint, monkeypatch):
    monkeypatch.setattr(catching_up, "_LAG_SECONDS", 60)

    async def run():
        for each in (wire := wire_with(ADDRESSES[:has_dead_endpoint])).router.endpoints:
            each.refuses = True
        picking = waiting(wire, is_stale=has_dead_endpoint)
        await asyncio.sleep(0.01)
        assert wire.held_bytes == len(BODY)
        wire.router.follow(PoolMembers([listed_member(ADDRESSES[1])]))
        wire.catch_up.follow(())
        assert (outcome((await asyncio.wait_for(picking, 30))[0]), wire.held_bytes) == ([ADDRESSES[1]], 0)

    asyncio.run(run())


@pytest.mark.parametrize("is_stale", [False, True])
def test_with_none_it_gets_503_and_is_counted_once(is_stale, monkeypatch):
    monkeypatch.setattr(catching_up, "_LAG_SECONDS", 0.01)
    monkeypatch.setattr(catching_up, "_OUTAGE_SECONDS", 0.05)

    async def run():
        (reply,) = await waiting(wire := wire_with([]), is_stale)
        assert (outcome(reply), wire.router.unserved.counts["llama"], wire.held_bytes) == (503, 1, 0)

    asyncio.run(run())
