"""Receive the servers' KV-cache events over ZeroMQ, and give them to a precise index."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import zmq
import zmq.asyncio

from gpuledger.cluster.selectors import parse_selector
from gpuledger.errors import InputError
from gpuledger.router.endpoints import Endpoint, joined
from gpuledger.router.kv_index import PreciseIndex
from gpuledger.runtime.logs import log

_MAX_MESSAGE_BYTES = 64 * 2**20
_REPLAY_SECONDS = 2
_REPEAT_SECONDS = 10
_REPLAY_PAUSE_SECONDS = 30
_QUIET_SECONDS = 60
# A node that dies closes no connection, and its pod's successor may have the same address.
_OPTIONS = {zmq.LINGER: 0, zmq.MAXMSGSIZE: _MAX_MESSAGE_BYTES, zmq.TCP_KEEPALIVE: 1, zmq.TCP_KEEPALIVE_IDLE: 30}


class EventSubscriber:
    def __init__(self, index: PreciseIndex) -> None:
        """Raises InputError where it cannot listen."""
        self._index, self._settings = index, index.settings.kv_events_config
        self._publishers = parse_selector(self._settings.pod_discovery_config.pod_label_selector)
        self._context = zmq.asyncio.Context()
        self._tasks: dict[Endpoint | None, asyncio.Task[None]] = {}
        # By each name under which a server may appear in a topic.
        self._named: dict[str, Endpoint] = {}
        # By endpoint: the number of the last batch that was taken, and of the last that came live.
        self._taken: dict[Endpoint, int] = {}
        self._heard: dict[Endpoint, int] = {}
        self._replayed_at: dict[Endpoint, float] = {}
        self._replay_failed_at: dict[Endpoint, float] = {}
        self._warned_at = -math.inf
        # By what became of them.
        self.batches = Counter(dict.fromkeys(("taken", "lost", "unreadable", "unknown_source"), 0))
        if address := self._settings.zmq_endpoint:
            socket = self._subscription(address)
            try:
                socket.bind(address)
            except zmq.ZMQError as error:
                self._context.destroy()
                raise InputError(f"cannot listen for KV-cache events on {address}: {error.strerror}") from error
            self._tasks[None] = asyncio.create_task(self._listen(socket, None))

    def follow(self, endpoints: Sequence[Endpoint]) -> None:
        """Call it whenever the router's endpoints have changed. One that is not ready yet is listened to as well."""
        known = dict.fromkeys(each for each in endpoints if each.member.ip)
        self._named = {name: e for e in reversed(known) for name in (e.member.pod.name, e.member.ip, e.address)}
        dialled = dict.fromkeys(e for e in known if self._settings.dials and self._publishers.matches(e.member.labels))
        for endpoint in [each for each in self._tasks if each and each not in dialled]:
            self._tasks.pop(endpoint).cancel()
            # It may only have lost a label. Its removals would no longer be heard.
            self._index.forget(endpoint)
            self._taken.pop(endpoint, None)
        for table in (self._taken, self._heard, self._replayed_at, self._replay_failed_at):
            for endpoint in table.keys() - known:
                del table[endpoint]
        for endpoint in dialled:
            if endpoint not in self._tasks:
                self._tasks[endpoint] = asyncio.create_task(self._dial(endpoint))

    async def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        self._context.destroy()

    async def _dial(self, endpoint: Endpoint) -> None:
        address = _address(endpoint, self._settings.pod_discovery_config.socket_port)
        with self._subscription(address) as socket:
            socket.connect(address)
            await self._replay(endpoint)
            await self._listen(socket, endpoint)

    async def _listen(self, socket: zmq.asyncio.Socket, dialled: Endpoint | None) -> None:
        while True:
            frames = await socket.recv_multipart()
            with self._unreadable_noted():
                topic, number, payload = frames
                _, source, model = _parts(topic)
                if endpoint := dialled or self._named.get(source):
                    await self._on_batch(endpoint, model, int.from_bytes(number), payload)
                else:
                    self._note("unknown_source", f"{source[:100]!r} sends KV-cache events, and is not in the pool")
            # A socket that always has more would otherwise hold up every pick.
            await asyncio.sleep(0)

    async def _on_batch(self, endpoint: Endpoint, model: str, number: int, payload: bytes) -> None:
        # Just after a replay, a batch may come a second time.
        may_repeat = time.monotonic() < self._replayed_at.get(endpoint, -math.inf) + _REPEAT_SECONDS
        if number <= (self._heard if may_repeat else self._taken).get(endpoint, -1):
            # The server has started again.
            self._index.forget(endpoint)
            self._taken.pop(endpoint, None)
        self._heard[endpoint] = number
        if number > self._taken.get(endpoint, -1) + 1:
            await self._replay(endpoint, model)
        self._take(endpoint, model, number, payload)

    def _take(self, endpoint: Endpoint, model: str, number: int, payload: bytes) -> None:
        if (missed := number - self._taken.get(endpoint, -1) - 1) >= 0 and endpoint.address in self._named:
            self._taken[endpoint] = number
            self.batches["lost"] += missed
            self._index.take(endpoint, model, payload)
            self.batches["taken"] += 1

    async def _replay(self, endpoint: Endpoint, model: str = "") -> None:
        """Ask for the batches that were missed. An older vLLM sends them with no topic, so `model` stands in."""
        port = self._settings.pod_discovery_config.replay_socket_port
        if not port or time.monotonic() < self._replay_failed_at.get(endpoint, -math.inf) + _REPLAY_PAUSE_SECONDS:
            return
        while await self._ask_for_replay(endpoint, _address(endpoint, port), model):
            pass

    async def _ask_for_replay(self, endpoint: Endpoint, address: str, model: str) -> bool:
        """Returns whether to ask again. A server drops what we have no room for yet, the mark of the end included."""
        before = self._taken.get(endpoint, -1)
        with self._socket(zmq.DEALER, address) as socket, self._unreadable_noted():
            socket.connect(address)
            await socket.send_multipart([b"", (before + 1).to_bytes(8)])
            while await socket.poll(_REPLAY_SECONDS * 1000):
                *_, topic, digits, payload = await socket.recv_multipart()
                if not (payload and (topic or model)):
                    return False
                number = int.from_bytes(digits)
                # Only a gap at the start is of batches that the server no longer has.
                if before < self._taken.get(endpoint, -1) < number - 1:
                    return True
                with self._unreadable_noted():
                    self._take(endpoint, _parts(topic)[2] if topic else model, number, payload)
                self._replayed_at[endpoint] = time.monotonic()
                await asyncio.sleep(0)
            if self._taken.get(endpoint, -1) > before:
                return True
            # A server that is still starting is asked again at its first event.
            if model:
                self._replay_failed_at[endpoint] = time.monotonic()
                log.warning(f"{address} does not replay KV-cache events")
        return False

    def _subscription(self, address: str) -> zmq.asyncio.Socket:
        socket = self._socket(zmq.SUB, address)
        socket.subscribe(self._settings.topic_filter)
        return socket

    def _socket(self, kind: int, address: str) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        for option, value in (*_OPTIONS.items(), (zmq.IPV6, "[" in address)):
            socket.setsockopt(option, int(value))
        return socket

    @contextmanager
    def _unreadable_noted(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, RecursionError) as error:
            self._note("unreadable", f"a batch of KV-cache events cannot be read: {str(error)[:200]}")

    def _note(self, outcome: str, words: str) -> None:
        self.batches[outcome] += 1
        if time.monotonic() > self._warned_at + _QUIET_SECONDS:
            self._warned_at = time.monotonic()
            log.warning(words)


def _address(endpoint: Endpoint, first_port: int) -> str:
    return f"tcp://{joined(endpoint.member.ip, first_port + endpoint.member.rank)}"


def _parts(topic: bytes) -> list[str]:
    if len(parts := topic.decode().split("@", 2)) < 3:
        raise ValueError("its topic is not kv@POD@MODEL")
    return parts
