"""The precise prefix index, and its events over real ZeroMQ sockets."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from gpuledger.errors import InputError
from gpuledger.router.endpoints import PoolMembers
from gpuledger.router.kv_events import EventSubscriber
from gpuledger.router.kv_index import packed
from gpuledger.router.plugins import InferenceRequest
from tests.control_plane.kv_publisher import KvPublisher, batch, stored
from tests.control_plane.processes import free_port
from tests.router.builders import config, plugin, router_of

TOKENS = list(range(100, 116))
FIRST, SECOND = stored([1, 2], TOKENS[:8]), stored([3, 4], TOKENS[8:], 2)


def precise(size=4, **parameters):
    producer = plugin("precise-prefix-cache-producer", tokenProcessorConfig={"blockSizeTokens": size}, **parameters)
    return router_of(config(producer, "prefix-cache-scorer"), {})


def score(router, model="llama", salt=b"", now=0):
    return router.route(InferenceRequest(model, packed(TOKENS), salt), now).scores[0]


def removed(*names, medium="GPU", group=None):
    return ["BlockRemoved", names, medium, group]


def after(*events, **options):
    router = precise(**options)
    router.indexes[0].take(router.endpoints[0], "llama", batch(*events))
    return router


@pytest.mark.parametrize(
    "events, expected",
    [
        ([FIRST], 0.5),
        ([FIRST, SECOND], 1),
        ([SECOND], 0),
        ([FIRST[:5]], 0.5),
        (
            [{"type": "BlockStored", "block_hashes": [b"\1" * 32], "token_ids": TOKENS[:4], "block_size": 4, "x": 1}],
            0.25,
        ),
        ([stored([2**64 - 1], TOKENS[:4]), ["BlockShuffled", 1]], 0.25),
        ([FIRST, SECOND, removed(2)], 0.25),
        ([FIRST, FIRST, removed(1, 2)], 0.5),
        ([FIRST, FIRST, removed(1, 2), removed(1, 2), removed(1, 9)], 0),
        ([FIRST, ["AllBlocksCleared"]], 0),
        ([FIRST, stored([1, 2], [], None, "CPU"), removed(1, 2)], 0.4),
        ([FIRST, removed(1, medium="CPU")], 0.5),
        ([FIRST, stored([1, 2], TOKENS[:8], None, "GPU", None, None, 1, "sliding_window"), removed(1, group=1)], 0.5),
        ([stored([1, 2], TOKENS[:8], None, "GPU", None, [None, [["image", 0]]])], 0.25),
    ],
)
def test_what_a_server_holds(events, expected):
    assert score(after(*events)) == pytest.approx(expected)


@pytest.mark.parametrize("size, expected", [(2, 0.75), (8, 0.5), (5, 2 / 3)])
def test_the_servers_blocks_may_be_of_another_size(size, expected):
    assert score(after(FIRST, SECOND, removed(4), size=size)) == pytest.approx(expected)


def test_an_adapter_or_a_salt_has_a_cache_of_its_own():
    adapted = stored([7], TOKENS[:4], None, "GPU", "sql", [["sql"]])
    router = after(FIRST, SECOND, adapted, stored([8, 9], TOKENS[:8], None, "GPU", None, [["secret"], None]))
    assert [score(router, "sql"), score(router, "other")] == [0.25, 0]
    assert [score(router, salt=each) for each in (b'"secret"', b'"guess"', b"null")] == [0.5, 0, 1]


def test_sglang_with_speculative_decoding_pairs_each_token_with_the_next():
    assert score(after(stored([-1, 2], [[each, each + 1] for each in TOKENS[:8]]))) == 0.5


def test_sglang_names_a_salt_in_every_event():
    event = {"type": "BlockStored", "block_size": 4, "cache_salt": "secret"}
    first = event | {"block_hashes": [1, 2], "token_ids": TOKENS[:8]}
    router = after(first, event | {"block_hashes": [3], "token_ids": TOKENS[8:12], "parent_block_hash": 2})
    assert [score(router, salt=each) for each in (b'"secret"', b'"guess"', b"null")] == [0.75, 0, 0]


def test_a_pick_is_taken_to_hold_its_prompt_for_a_while():
    router = after(FIRST, speculativeIndexing=True)
    assert [score(router, now=now) for now in (0, 2, 4.5)] == [0.5, 1, 0.5]


def test_lost_removals_cannot_fill_the_memory():
    router = after(FIRST, SECOND, indexerConfig={"kvBlockIndexConfig": {"inMemoryConfig": {"size": 3}}})
    assert (score(router), router.indexes[0].blocks) == (0.75, 3)


@pytest.mark.parametrize(
    "payload", [b"", b"\xc1", b"\x90", batch(7), batch(stored([1], [-1])), batch(stored([1], ["a"]))]
)
def test_a_bad_batch_is_refused(payload):
    router = precise()
    with pytest.raises(ValueError):
        router.indexes[0].take(router.endpoints[0], "llama", payload)


def subscribed(router, steps):
    """Runs each step in a thread, and then waits until the score is the one that it returned."""

    async def run():
        subscriber = EventSubscriber(router.indexes[0])
        subscriber.follow(router.endpoints)
        try:
            async with asyncio.timeout(60):
                while (expected := await asyncio.to_thread(next, steps, None)) is not None:
                    while score(router) != expected:
                        await asyncio.sleep(0.005)
        finally:
            await subscriber.close()
        return subscriber.batches

    return asyncio.run(run())


@pytest.mark.parametrize("replays_topics", [True, False])
def test_a_late_start_and_a_gap_are_replayed_and_a_restart_is_noticed(replays_topics):
    def steps():
        server.wait_for_subscriber()
        server.publish(batch(stored([3], TOKENS[8:12], 2)))
        yield 0.75
        server.publish(batch(removed(3, 2)), is_lost=True)
        server.publish(b"junk")
        yield 0.25
        server.batches = []
        server.publish(batch(stored([5, 6], TOKENS[:8]), removed(5)))
        yield 0

    with KvPublisher("kv@any@llama", "127.0.1.1", replays_topics=replays_topics) as server:
        server.publish(batch(FIRST), is_lost=True)
        ports = {"socketPort": server.port, "replaySocketPort": server.replay_port}
        batches = subscribed(precise(kvEventsConfig={"podDiscoveryConfig": ports}), steps())
    assert (batches["taken"], batches["lost"], batches["unreadable"]) == (4, 0, 1)


@asynccontextmanager
async def after_first_batch(router, server):
    """A subscriber to the server, which has just published one batch. The block has a minute."""
    subscriber = EventSubscriber(router.indexes[0])
    subscriber.follow(router.endpoints)
    try:
        async with asyncio.timeout(60):
            await asyncio.to_thread(server.wait_for_subscriber)
            server.publish(batch(FIRST))
            yield subscriber
    finally:
        await subscriber.close()


def test_a_replay_of_vllms_whole_buffer_loses_nothing():
    """Its socket drops what a slow reader has no room for, and the mark of the end with it."""

    async def run(router):
        async with after_first_batch(router, server) as subscriber:
            while subscriber.batches.total() < 10_000:
                await asyncio.sleep(0.005)
        return subscriber.batches["taken"], subscriber.batches["lost"]

    with KvPublisher("kv@any@llama", "127.0.1.1") as server:
        server.batches = [batch(stored([10 + at], [70_000 + at] * 1024)) for at in range(9999)]
        ports = {"socketPort": server.port, "replaySocketPort": server.replay_port}
        assert asyncio.run(run(precise(512, kvEventsConfig={"podDiscoveryConfig": ports}))) == (10_000, 0)


def test_a_batch_that_cannot_be_read_does_not_end_a_replay():
    def steps():
        server.wait_for_subscriber()
        server.publish(batch(FIRST))
        yield 0.5

    with KvPublisher("kv@any@llama", "127.0.1.1", replays_topics=False) as server:
        server.batches = [b"junk", batch(removed(9))]
        ports = {"socketPort": server.port, "replaySocketPort": server.replay_port}
        assert subscribed(precise(kvEventsConfig={"podDiscoveryConfig": ports}), steps())["lost"] == 0


def test_servers_that_connect_are_known_by_their_topic():
    def steps():
        server.socket.connect(address)
        server.wait_for_subscriber()
        server.socket.send_multipart([b"kv@stranger@llama", bytes(8), batch(FIRST, SECOND)])
        server.publish(batch(FIRST))
        yield 0.5

    address = f"tcp://127.0.0.1:{free_port()}"
    with KvPublisher("kv@127.0.1.1:8000@llama") as server:
        assert subscribed(precise(kvEventsConfig={"zmqEndpoint": address}), steps())["unknown_source"] == 1
        with pytest.raises(InputError, match="cannot listen for KV-cache events"):
            subscribed(precise(kvEventsConfig={"zmqEndpoint": f"tcp://127.0.0.1:{server.port}"}), iter(()))


def test_only_pods_with_the_selectors_labels_are_listened_to():
    async def run(router):
        async with after_first_batch(router, server) as subscriber:
            while score(router) != 0.5:
                await asyncio.sleep(0.005)
            router.follow(PoolMembers([router.endpoints[0].member._replace(labels={"role": "decode"})]))
            subscriber.follow(router.endpoints)
            server.publish(batch(FIRST))
            await asyncio.sleep(0.05)
        return score(router), subscriber.batches["taken"]

    with KvPublisher("kv@any@llama", "127.0.1.1") as server:
        discovery = {"socketPort": server.port, "podLabelSelector": "role=prefill"}
        router = precise(kvEventsConfig={"podDiscoveryConfig": discovery})
        router.follow(PoolMembers([router.endpoints[0].member._replace(labels={"role": "prefill"})]))
        assert asyncio.run(run(router)) == (0, 1)
