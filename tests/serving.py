"""Run `gpuledger serve`, or a controller, as a real process on loopback."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from tests.control_plane.admin import wait_for
from tests.terminal import BIN


class Server:
    def __init__(self, process, log_file, ca_file, token=None):
        self.process = process
        self._log_file = log_file
        headers = {"Authorization": f"Bearer {token}"} if token else None
        self._pools = urllib3.PoolManager(headers=headers, ca_certs=ca_file, retries=False, timeout=60, maxsize=4)
        wait_for(lambda: "listening on" in self.log or process.poll() is not None, "serve to listen")
        found = re.search(r"listening on (\S+)", self.log)
        self.url = found and found[1]

    @property
    def log(self):
        return self._log_file.read_text()

    def ask(self, path, method="GET", **options):
        assert self.url, self.log
        return self._pools.request(method, self.url + path, **options)

    def api(self, path, method="GET", **options):
        response = self.ask(f"/api/v1/{path}", method, **options)
        assert response.status == 200, response.data
        return response.json()

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics").data.decode())
        return {family.name: family.samples for family in families}


@contextmanager
def serving(*words, command="serve", listen="127.0.0.1:0", ca_file=None, token=None, program=(BIN / "gpuledger",)):
    """Its standard output goes to the log too."""
    command = [*program, command, *(["--listen", listen] if listen else []), *words]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("wb") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            yield Server(process, Path(log.name), ca_file, token)
        finally:
            process.kill()
            process.wait()
