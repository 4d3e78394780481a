"""Writes, against servers that answer in every way that HTTP allows and some that it does not."""

import socket
import threading
from contextlib import contextmanager

import pytest

from gpuledger.api import connect
from gpuledger.connect.client import StatusError
from gpuledger.errors import ClusterError

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"
CHUNKED = b"HTTP/1.1 201 Created\r\nTransfer-Encoding: Chunked\r\n\r\n1;x=y\r\n{\r\n1\r\n}\r\n"


@pytest.fixture
def client(save):
    @contextmanager
    def start(*connections):
        """Each connection gives its answers in turn, and is then closed. Yields `send`, and the requests so far."""
        seen, closed = [], threading.Semaphore(0)

        def serve():
            for answers in connections:
                with server.accept()[0] as peer:
                    for answer in answers:
                        request = b""
                        while not request.endswith(b"BODY"):
                            request += peer.recv(65536)
                        seen.append(request)
                        peer.recv(1) if answer is None else peer.sendall(answer)
                closed.release()

        def send(path="/api", after_close=False):
            assert not after_close or closed.acquire(timeout=10)
            return made.send("POST", path, b"BODY", "text/plain", {}, 0.1 if [None] in connections else 10)

        with socket.create_server(("127.0.0.1", 0)) as server:
            threading.Thread(target=serve, daemon=True).start()
            url = f"http://127.0.0.1:{server.getsockname()[1]}/k8s/one"
            config = "{current-context: a, contexts: [{name: a, context: {cluster: a}}], clusters: [%s]}"
            made = connect(save(config % f"{{name: a, cluster: {{server: '{url}'}}}}"), None, 10).client
            yield send, seen

    return start


@pytest.mark.parametrize("first", [OK, CHUNKED + b"0\r\nA: b\r\n\r\n", b"HTTP/1.1 100 Continue\r\n\r\n" + OK])
def test_a_connection_is_used_again_until_the_server_closes_it(client, first):
    with client([first, OK], [b"HTTP/1.0 200 OK\r\n\r\n{}"]) as (send, seen):
        assert [send(), send(), send(after_close=True)] == [b"{}"] * 3
    assert [each.partition(b"\r\n")[0] for each in seen] == [b"POST /k8s/one/api HTTP/1.1"] * 3


@pytest.mark.parametrize("answer", [b"", b"SSH-2.0\r\n", OK[:-1], OK[:25], CHUNKED, CHUNKED + b"-1\r\n", None])
def test_a_broken_answer_is_an_error_and_the_write_is_not_repeated(client, answer):
    words = "the connection broke" if answer is not None else "did not answer in time"
    with client([answer]) as (send, seen), pytest.raises(ClusterError, match=words):
        send()
    assert len(seen) <= 1


def test_a_refusal_has_its_status_and_a_401_is_tried_again(client):
    def refusal(status):
        return b'HTTP/1.1 %d No\r\nContent-Length: 17\r\n\r\n{"message": "no"}' % status

    with client([refusal(409), refusal(401)], [OK]) as (send, _):
        with pytest.raises(StatusError, match="answered 409 for /api: no"):
            send()
        assert send() == b"{}"


def test_a_path_cannot_add_a_header(client):
    with client([OK]) as (send, seen), pytest.raises(ClusterError):
        send("/api HTTP/1.1\r\nImpersonate-User: admin")
    assert seen == []
