"""Loopback servers that stand between a client and the real API server."""

import json
import select
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import urllib3


class _Server(ThreadingHTTPServer):
    # Past the default of 5, a client waits a second to connect again.
    request_queue_size = 128


@contextmanager
def serving(handler):
    handler.log_message = lambda *_: None
    server = _Server(("127.0.0.1", 0), handler)
    server.handle_error = lambda *_: None  # Clients are killed in mid-request.
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


def status(code, message="", **headers):
    return code, json.dumps({"kind": "Status", "code": code, "message": message}).encode(), headers


@contextmanager
def relay(plane, intercept):
    """Yields a kubeconfig. `intercept(path)` runs before each request is passed on, and may answer in its place."""
    pools = urllib3.PoolManager(ca_certs=str(plane.ca_file), maxsize=16, retries=False)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(OSError, urllib3.exceptions.HTTPError):
                if answer := intercept(self.path):
                    self._answer(answer[0], [answer[1]], answer[2])
                else:
                    # The client sends no token over plain HTTP.
                    headers = {"Accept": self.headers["Accept"], "Authorization": f"Bearer {plane.tokens['admin']}"}
                    response = pools.request("GET", plane.url + self.path, headers=headers, preload_content=False)
                    self._answer(response.status, iter(lambda: response.read1(65536), b""), {})

        def _answer(self, code, blocks, headers):
            self.send_response(code)
            for name, value in headers.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            for block in blocks:
                self.wfile.write(block)

    with serving(Handler) as url:
        yield plane.kubeconfig(server=url)


@contextmanager
def tunnel(plane, seen):
    """An HTTP proxy that takes every CONNECT to the test's API server, whatever it asks for, and notes it in `seen`."""

    class Handler(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            seen.append((self.path, self.headers["Proxy-Authorization"]))
            self.send_response(200)
            self.end_headers()
            with socket.create_connection(("127.0.0.1", plane.port)) as server, suppress(OSError):
                other = {server: self.connection, self.connection: server}
                while (ready := select.select(list(other), [], [], 5)[0]) and (data := ready[0].recv(65536)):
                    other[ready[0]].sendall(data)

    with serving(Handler) as url:
        yield url
