"""An HTTP server on loopback that a test can start, stop and start again, as a pod comes and goes."""

import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def series(name, labels, value):
    """One line of a metrics page."""
    pairs = ",".join(f'{key}="{text}"' for key, text in labels.items())
    return f"{name}{{{pairs}}} {value}\n"


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        with suppress(OSError, ValueError):  # The client has hung up.
            super().handle()
        self.server.connections.discard(self.connection)

    def do_GET(self):
        self.server.stand_in.get(self)

    def do_POST(self):
        self.server.stand_in.post(self)

    def log_message(self, *_):
        pass

    def body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.trailers = list(iter(lambda: self.rfile.readline().strip(), b""))
        return b"".join(chunks)

    def answer(self, body, status=200, headers=None):
        """`body` is bytes, or chunks of them to stream."""
        self.send_response(status)
        length = {"Content-Length": len(body)} if isinstance(body, bytes) else {"Transfer-Encoding": "chunked"}
        for key, value in (length | (headers or {})).items():
            self.send_header(key, value)
        self.end_headers()
        if isinstance(body, bytes):
            self.wfile.write(body)
            return
        for chunk in body:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def server_bind(self):
        # Its parent would look the address up by name.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)


class StandIn:
    """Subclasses give `page()`, the text at /metrics. `host` is any 127.x.y.z, and port 0 takes a free one."""

    def __init__(self, host="127.0.0.1", port=0):
        self.host, self.port = host, port
        self.scrapes = 0
        self._server = None

    @property
    def address(self):
        return f"{self.host}:{self.port}"

    @property
    def url(self):
        return f"http://{self.address}"

    def start(self, tls=None):
        server = self._server = _Server((self.host, self.port), Exchange)
        server.stand_in, server.connections = self, set()
        self.port = server.socket.getsockname()[1]
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def stop(self):
        """Open connections are cut too."""
        server, self._server = self._server, None
        if server:
            server.shutdown()
            server.server_close()
            for connection in list(server.connections):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def get(self, exchange):
        if exchange.path != "/metrics":
            exchange.answer(b"", 404)
            return
        self.scrapes += 1
        exchange.answer(self.page().encode(), headers={"Content-Type": "text/plain; version=0.0.4"})

    def post(self, exchange):
        exchange.answer(b"", 405)
