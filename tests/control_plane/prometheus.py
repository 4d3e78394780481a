"""A real Prometheus on loopback. History gets into it through remote write, which takes samples from the past."""

import json
import struct
import subprocess
from collections import defaultdict
from contextlib import contextmanager
from functools import lru_cache

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from tests.control_plane.admin import wait_for
from tests.control_plane.processes import free_port


class Server:
    def __init__(self, url, ca_file, command, log_file):
        self.url = url
        self._command, self._log_file, self._process = command, log_file, None
        self._pools = urllib3.PoolManager(ca_certs=ca_file and str(ca_file), retries=False, timeout=30)

    def start(self):
        """After `stop`, it comes back at the same address with the data that it had."""
        with self._log_file.open("wb") as log:
            process = self._process = subprocess.Popen(self._command, stdout=log, stderr=log)
        wait_for(lambda: process.poll() is not None or self.is_ready(), "Prometheus")
        assert process.poll() is None, self._log_file.read_text()[-2000:]

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def is_ready(self):
        try:
            return self._pools.request("GET", f"{self.url}/-/ready").status == 200
        except urllib3.exceptions.HTTPError:
            return False

    def query(self, expression):
        reply = self._pools.request("GET", f"{self.url}/api/v1/query", fields={"query": expression})
        return reply.json()["data"]["result"]

    def backfill(self, *scrapes):
        """Each is a page, the times at which it was scraped, and the target's labels. Call it once."""
        points = defaultdict(list)
        for page, times, target in scrapes:
            for family in text_string_to_metric_families(page):
                for sample in family.samples:
                    labels = {"__name__": sample.name, **sample.labels, **target}
                    points[tuple(sorted(item for item in labels.items() if item[1]))] += [
                        (at, sample.value) for at in times
                    ]
        self.write(points)

    def write(self, points):
        """Times and values, by a series' sorted labels. Each call must hold later times than the last."""
        # It refuses what is much older than the first sample that it sees.
        oldest_first = sorted(points.items(), key=lambda item: min(item[1]))
        body = b"".join(_field(1, _series(labels, sorted(values))) for labels, values in oldest_first)
        reply = self._pools.request("POST", f"{self.url}/api/v1/write", body=_snappy(body))
        assert reply.status == 204, reply.data


@contextmanager
def prometheus(programs, folder, *, config=None, flags=None, ca=None):
    """With a trustme authority it serves TLS, and `ca.pem` is in the folder."""
    folder.mkdir()
    address = f"127.0.0.1:{free_port()}"
    (folder / "config.json").write_text(json.dumps(config or {}))
    flags = {
        "config.file": folder / "config.json",
        "storage.tsdb.path": folder / "data",
        "storage.tsdb.retention.time": "100y",
        "web.listen-address": address,
        **(flags or {}),
    }
    if ca:
        ca.cert_pem.write_to_path(folder / "ca.pem")
        ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := str(folder / "server.pem"))
        (folder / "web.json").write_text(json.dumps({"tls_server_config": {"cert_file": pem, "key_file": pem}}))
        flags["web.config.file"] = folder / "web.json"
    command = [programs / "prometheus", "--web.enable-remote-write-receiver", *(f"--{k}={v}" for k, v in flags.items())]
    server = Server(f"{'https' if ca else 'http'}://{address}", ca and folder / "ca.pem", command, folder / "log")
    try:
        server.start()
        yield server
    finally:
        server.stop()


def scraping(*, federated=(), **jobs):
    """Options for `prometheus` that scrape each job's addresses twice a second. A federated page keeps its labels."""
    configs = [
        {"job_name": job, "honor_labels": job == "federated", "static_configs": [{"targets": list(addresses)}]}
        for job, addresses in (jobs | {"federated": federated}).items()
    ]
    return {"config": {"global": {"scrape_interval": "500ms"}, "scrape_configs": configs}}


def _series(labels, points):
    """A TimeSeries message of the remote write protocol."""
    names = (_field(1, _field(1, name.encode()) + _field(2, value.encode())) for name, value in labels)
    samples = (_field(2, b"\x09" + struct.pack("<d", v) + _time(at)) for at, v in points)
    return b"".join([*names, *samples])


@lru_cache(maxsize=4096)
def _time(seconds):
    return b"\x10" + _varint(round(seconds * 1000))


def _field(number, data):
    return bytes([number << 3 | 2]) + _varint(len(data)) + data


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _snappy(data):
    """One literal, which is valid and compresses nothing."""
    return _varint(len(data)) + b"\xfc" + struct.pack("<I", len(data) - 1) + data


@contextmanager
def victoria_metrics(program, folder, *scrapes):
    """A real VictoriaMetrics that has seen these scrapes."""
    address = f"127.0.0.1:{free_port()}"
    command = [program, f"-storageDataPath={folder / 'vm'}", "-retentionPeriod=100y", f"-httpListenAddr={address}"]
    server = Server(f"http://{address}", None, command, folder / "vm.log")
    try:
        server.start()
        server.backfill(*scrapes)
        samples = sum(len(times) for page, times, _ in scrapes if "\ngpuledger_stale " in page)

        def has_stored_all():
            urllib3.request("GET", f"{server.url}/internal/force_flush")
            rows = urllib3.request("GET", f"{server.url}/api/v1/export?match[]=gpuledger_stale").data.splitlines()
            return sum(len(json.loads(row)["values"]) for row in rows) == samples

        wait_for(has_stored_all, "VictoriaMetrics to store the samples")
        yield server
    finally:
        server.stop()
