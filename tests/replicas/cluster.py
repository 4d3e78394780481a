"""A small cluster in memory, on which the real `decide` makes pass after pass."""

from gpuledger.api import load_catalog
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.ledger.books import Books
from gpuledger.replicas.decide import decide
from gpuledger.replicas.memory import ReplicaMemory
from gpuledger.replicas.settings import Tuning
from gpuledger.telemetry.servers import Backlog, Readings, Server
from tests import builders as b
from tests.replicas.builders import MODEL, typed

NODE = b.node("n1", {b.GPU: 64})


def load(usage, waiting=0, **figures):
    """With the default settings such a replica has a capacity of 80,000 tokens, and a request is 1,200."""
    usual = {"running": 1, "kv_tokens": 100_000, "prompt_tokens": 1000, "output_tokens": 200, "requests": 5}
    return Server(usage, waiting, **usual | figures)


IDLE, LIGHT, STEADY, FULL = load(0, running=0), load(0.05), load(0.6), load(0.78)


class Cluster:
    def __init__(self, *objects, gaps=(), now=0, **tuning):
        self.snapshot = Snapshot(typed(*objects), gaps)
        self.books = Books(self.snapshot, load_catalog(None), follow=True)
        self.memory, self.tuning, self.now = ReplicaMemory(), Tuning(**tuning), now

    def put(self, *objects):
        for obj in typed(*objects):
            self.snapshot.put(obj)

    def decide(self, loads=None, *, after=0, backlog=None, complete=True):
        """`loads` is one reading for all pods, or readings by the name of a pod or of its variant."""
        self.now += after
        servers = {}
        for ref, pod in self.snapshot.pods.items():
            own = loads.get(ref.name, loads.get(pod.metadata.labels.get("app"))) if isinstance(loads, dict) else loads
            servers |= {ref: own} if own else {}
        backlogs = backlog if isinstance(backlog, dict) else {Ref("ml", MODEL): backlog or Backlog()}
        readings, before = Readings(servers, backlogs, complete, at=self.now), set(map(id, self.snapshot.objects()))
        config_maps = self.snapshot.table(ConfigMap)
        self.plan = decide(self.books, readings, config_maps, self.memory, self.tuning, self.now).plan
        assert set(map(id, self.snapshot.objects())) == before
        self.rows = {row.name.partition("/")[2]: row for row in self.plan.variants}
        return self

    def passes(self, seconds, loads=None, **options):
        """The desired counts of each pass, one every 15 seconds."""
        return [self.decide(loads, after=15, **options).desired for _ in range(seconds // 15)]

    @property
    def targets(self):
        return {name: row.target for name, row in self.rows.items()}

    @property
    def desired(self):
        return {name: row.desired for name, row in self.rows.items()}

    @property
    def limited(self):
        return [name for name, row in self.rows.items() if row.limited]

    @property
    def warnings(self):
        return "\n".join(self.plan.warnings)
