"""Stand between a controller and the real API server, to act at the moment of one of its writes."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import urllib3

from tests.control_plane.admin import ApiError, path_of
from tests.control_plane.relay import serving

# For `on_write` to return: the server gets the write, and the client is told that it timed out.
LOSE_REPLY = "lose the reply"


@contextmanager
def meddling(plane, kubeconfig, on_write):
    """Yields a kubeconfig with the rights of the one given. `on_write(path)` may return a status to answer with."""
    token = json.loads(Path(kubeconfig).read_text())["users"][0]["user"]["token"]
    pools = urllib3.PoolManager(ca_certs=str(plane.ca_file), maxsize=64, retries=False)

    class Handler(BaseHTTPRequestHandler):
        def pass_on(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            verdict = on_write(self.path) if self.command != "GET" else None
            headers = {name: self.headers[name] for name in ("Accept", "Content-Type") if name in self.headers}
            headers["Authorization"] = f"Bearer {token}"
            with suppress(OSError, urllib3.exceptions.HTTPError):
                if verdict in (None, LOSE_REPLY):
                    url, options = plane.url + self.path, {"headers": headers, "preload_content": False}
                    response = pools.request(self.command, url, body=body or None, **options)
                if verdict is None:
                    self.answer(response.status, iter(lambda: response.read1(65536), b""))
                else:
                    self.answer(504 if verdict == LOSE_REPLY else verdict, [b'{"message": "meddled with"}'])

        def answer(self, code, blocks):
            self.send_response(code)
            self.end_headers()
            for block in blocks:
                self.wfile.write(block)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = pass_on

    with serving(Handler) as url:
        yield plane.kubeconfig(server=url)


class DeviceAudit:
    """Follows every change to every claim, and notes each moment at which two of them hold one exclusive device."""

    def __init__(self, plane):
        self._plane = plane
        self._pools = urllib3.PoolManager(ca_certs=str(plane.ca_file), retries=False)
        self._held = {}
        self._stopped = threading.Event()
        self.held_twice = []
        self.allocations_seen = 0

    def __enter__(self):
        threading.Thread(target=self._run, args=(self._list(),), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._stopped.set()

    def _list(self):
        page, self._held = self._plane.admin.call("GET", path_of("ResourceClaim")), {}
        for claim in page["items"]:
            self._note(claim)
        return page["metadata"]["resourceVersion"]

    def _run(self, version):
        headers = {"Authorization": f"Bearer {self._plane.tokens['admin']}"}
        while not self._stopped.is_set():
            try:
                query = f"?watch=1&timeoutSeconds=5&resourceVersion={version or self._list()}"
                url, version = self._plane.url + path_of("ResourceClaim") + query, None
                for line in self._pools.request("GET", url, headers=headers, preload_content=False):
                    event = json.loads(line)
                    version = event.get("type", "ERROR") != "ERROR" and event["object"]["metadata"]["resourceVersion"]
                    if version:
                        self._note(event["object"], event["type"] == "DELETED")
            except (ApiError, ValueError, urllib3.exceptions.HTTPError):
                time.sleep(0.05)

    def _note(self, claim, is_deleted=False):
        uid, results = claim["metadata"]["uid"], claim["status"].get("allocation", {}).get("devices", {}).get("results")
        exclusive = (each for each in results or () if not (each.get("shareID") or each.get("adminAccess")))
        devices = set() if is_deleted else {(each["driver"], each["pool"], each["device"]) for each in exclusive}
        self.allocations_seen += bool(devices) and not self._held.pop(uid, None)
        self._held.pop(uid, None)
        self.held_twice += [device for others in self._held.values() for device in devices & others]
        self._held[uid] = devices
