"""Everything that a pass needs besides the snapshot: readings from all sources, and the ConfigMaps."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.selectors import LabelSelector
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.connect.api_objects import Reader
from gpuledger.errors import GpuledgerError
from gpuledger.replicas.pages import Pages, ScrapeTarget
from gpuledger.replicas.queries import Queries
from gpuledger.replicas.roster import VariantReplicas
from gpuledger.telemetry.servers import Readings

_PORT_ANNOTATION = "prometheus.io/port"
_ROUTER_PORT = 9090


class Gatherer(NamedTuple):
    pages: Pages
    queries: Queries | None
    # Whether the variants' pods are scraped, and the namespaces and labels of the routers that are.
    scrapes: bool
    routers: Sequence[tuple[str, LabelSelector]]
    # Whether a Prometheus that fails is an error. Otherwise it is a time without metrics.
    is_only_look: bool
    clock: Callable[[], float]

    def endpoints(self, snapshot: Snapshot, rosters: Iterable[VariantReplicas]) -> list[ScrapeTarget]:
        found = [
            ScrapeTarget(pods[0].ref, pods[0].status.pod_ip, _port(pods[0], roster.variant.flags.port))
            for roster in (rosters if self.scrapes else ())
            for pods in roster.replicas.values()
            if pods[0].ready
        ]
        return found + [
            ScrapeTarget(pod.ref, pod.status.pod_ip, _port(pod, _ROUTER_PORT), is_router=True)
            for namespace, selector in self.routers
            for pod in snapshot.pods_by_namespace[namespace]
            if pod.ready and not pod.metadata.deletion_timestamp and selector.matches(pod.metadata.labels)
        ]

    def read(self, endpoints: Sequence[ScrapeTarget], *, routers_only: bool = False) -> Readings:
        begun_at = self.clock()
        readings = self.pages.read([each for each in endpoints if each.is_router or not routers_only], self.clock)
        if self.queries is None:
            return readings
        prometheus, now = self.queries.prometheus, self.clock()
        prometheus.warnings.clear()
        try:
            backlogs, servers = self.queries.backlogs(now), {} if routers_only else self.queries.servers(now)
        except GpuledgerError as error:
            if self.is_only_look:
                raise
            return readings._replace(complete=False, warnings=(*readings.warnings, str(error)))
        for model, backlog in readings.backlogs.items():
            backlogs[model] = backlog.merged(backlogs.get(model, backlog), max)
        is_complete = readings.complete and not prometheus.warnings
        warnings = *readings.warnings, *prometheus.warnings
        return Readings(servers | dict(readings.servers), backlogs, is_complete, warnings, begun_at)


class ConfigMaps:
    """Read by name, since listing them would show every one in the cluster. A failed read keeps the last."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._known: dict[Ref, ConfigMap | None] = {}

    def read(self, refs: Iterable[Ref], readings: Readings) -> tuple[Mapping[Ref, ConfigMap], Readings]:
        """The readings come back with a warning for each failure, and incomplete while one has never been read."""
        known, failures, refs = {}, [], list(refs)
        for ref in refs:
            try:
                known[ref] = self._reader.read(ConfigMap, ref)
            except GpuledgerError as error:
                failures.append(f"ConfigMap {ref} could not be read: {error}")
                known |= {ref: self._known[ref]} if ref in self._known else {}
        self._known = known
        is_complete = readings.complete and all(ref in known for ref in refs)
        found = {ref: each for ref, each in known.items() if each}
        return found, readings._replace(complete=is_complete, warnings=(*readings.warnings, *failures))


def _port(pod: Pod, default: int) -> int:
    text = pod.metadata.annotations.get(_PORT_ANNOTATION, "").strip()
    return int(text) if text.isdecimal() and len(text) <= 5 else default
