"""A stand-in for the sockets on which vLLM publishes its KV-cache events, and replays them."""

import threading

import msgspec
import zmq


def stored(names, tokens, parent=None, medium="GPU", lora=None, *more):
    """A BlockStored event, as a list. `names` are the engine's hashes."""
    return ["BlockStored", names, parent, tokens, len(tokens) // len(names), None, medium, lora, *more]


def batch(*events):
    return msgspec.msgpack.encode([1.5, events, 0])


class KvPublisher:
    def __init__(self, topic, host="127.0.0.1", *, replays_topics=True):
        self._topic, self._replays_topics = topic.encode(), replays_topics
        self._context = zmq.Context()
        # An XPUB is a PUB that also says who has subscribed.
        self.socket, self._replays = self._context.socket(zmq.XPUB), self._context.socket(zmq.ROUTER)
        self.port, self.replay_port = (s.bind_to_random_port(f"tcp://{host}") for s in (self.socket, self._replays))
        self.batches = []
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._replay)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()
        self._context.destroy(0)

    def wait_for_subscriber(self):
        assert self.socket.poll(60_000) and self.socket.recv()

    def publish(self, payload, *, is_lost=False):
        self.batches.append(payload)
        if not is_lost:
            self.socket.send_multipart([self._topic, (len(self.batches) - 1).to_bytes(8), payload])

    def _replay(self):
        while not self._stopping.is_set():
            if self._replays.poll(20):
                client, _, first = self._replays.recv_multipart()
                head = [client, b"", *([self._topic] if self._replays_topics else [])]
                for number, payload in list(enumerate(self.batches))[int.from_bytes(first) :]:
                    self._replays.send_multipart([*head, number.to_bytes(8), payload])
                self._replays.send_multipart([*head, b"\xff" * 8, b""])
