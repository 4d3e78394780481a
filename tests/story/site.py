"""A cluster of three vendors with the whole chart at work in it.

Real: the control plane, Prometheus, Envoy, and every component under the chart's own role and arguments.
Stand-ins: kubelets, machines, JobSet's controller, model servers and the GPU exporter.
"""

import json
from contextlib import ExitStack, contextmanager

from tests import builders as b
from tests.control_plane import machines
from tests.control_plane.chart import EVERYTHING, Release
from tests.control_plane.envoy import Envoy
from tests.control_plane.exporter import Exporter, Gpu
from tests.control_plane.job_sets import JOB_SET_CRD, JobSets
from tests.control_plane.prometheus import prometheus
from tests.needs import fetched
from tests.nodes import builders as nodes
from tests.replicas.builders import variant
from tests.router.builders import pool
from tests.scheduler.builders import queue
from tests.story.audit import Audit
from tests.story.models import LABELS, ModelKubelet
from tests.training.builders import replicated, runtime, train_job

AMD, INTEL = "amd.com/gpu", "gpu.intel.com/i915"
PORTS = {"serve": 9477, "schedule": 9478, "scale-nodes": 9479, "scale-replicas": 9480, "train": 9481, "route": 9090}
BURST = nodes.dra(count=4)
QUEUE = "kai.scheduler/queue"


def _values(prometheus_url):
    """Only waiting times differ from what a user would write."""
    lease = "--leader-elect-lease-duration=8s"
    args = {
        "serve": [f"--prometheus={prometheus_url}", "--scrape-interval=2s"],
        "schedule": [lease, "--allow-shared-nodes"],
        "scaleNodes": [
            *(lease, "--scan-interval=500ms", "--gpu-pod-batch-time=1s", "--scale-down-unneeded-time=2s"),
            *("--scale-down-delay-after-add=5s", "--node-delete-delay-after-taint=0s"),
        ],
        "scaleReplicas": [
            *(lease, f"--prometheus={prometheus_url}", "--count-on-node-groups"),
            *("--interval=1s", "--scale-down-delay=4s", "--peak-window=2s", "--rate-window=5s"),
        ],
        "train": [lease],
        "route": ["--refresh-metrics-interval=200ms"],
    }
    values = {key: EVERYTHING.get(key, {}) | {"args": words} for key, words in args.items()}
    return values | {"route": values["route"] | {"pool": "ml/llama"}, "crds": EVERYTHING["crds"]}


def _variant(name, replicas, limits=None, *, cost, most, **spec):
    made = variant(
        name, replicas, cost=cost, most=most, gpus=0, labels={QUEUE: "serving"}, schedulerName="gpuledger", **spec
    )
    template = made["spec"]["template"]
    template["metadata"]["labels"] |= LABELS
    template["spec"]["containers"][0]["resources"]["limits"] |= limits or {}
    return made


def _objects(model_port):
    return [
        *(
            b.node("nvidia"),
            b.resource_slice("nvidia", b.gpus(4)),
            b.node("amd", {AMD: 2}),
            b.node("intel", {INTEL: 2}),
        ),
        *(b.nvidia_class(), b.template("one", b.ask(1)), b.template("two", b.ask(2))),
        *(queue("serving", quota=4), queue("research", quota=4), pool(ports=[model_port], labels=LABELS)),
        nodes.node_group("burst", BURST, most=3),
        runtime(replicated(schedulerName="gpuledger")),
        _variant("llama-intel", 1, {INTEL: 1}, cost=4, most=2),
        _variant("llama-amd", 0, {AMD: 1}, cost=8, most=2),
        _variant("llama-nvidia", 0, cost=10, most=6, templates=["one"]),
    ]


def training(name, node_count=2):
    """Each of its nodes takes two NVIDIA GPUs."""
    return train_job(name, node_count, {"gpus": "two"}, metadata={"labels": {QUEUE: "research"}})


def _parts(name):
    command, _, replica = name.partition("/")
    return command, int(replica or 0)


class Site:
    def __init__(self, plane, folder, *, change_values=lambda values: None, processes=tuple(PORTS)):
        """A process is named by its command, and a further replica as in `route/1`."""
        self.plane, self.admin, self._folder = plane, plane.admin, folder
        self._change_values, self._processes = change_values, processes
        self.running = {}
        self._stacks = {}
        self._stack = ExitStack()

    def __enter__(self):
        with ExitStack() as stack:
            self._build(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.__exit__(*error)

    def _build(self, stack):
        admin, enter = self.admin, stack.enter_context
        exporter = enter(Exporter(gpus=[Gpu(f"GPU-{at}", 30 * at) for at in range(4)], node="nvidia"))
        self.release = self._scraped_release(enter, exporter)
        admin.wipe()
        enter(self._crds())
        self.models = enter(ModelKubelet(admin, self._folder / "models.json"))
        self.machines = enter(machines.Machines(admin, {"burst": BURST}, gpu_delay=2))
        self.job_sets = enter(JobSets(admin))
        admin.create(*_objects(self.models.port))
        stack.callback(lambda: [self.kill(command) for command in list(self._stacks)])
        for name in self._processes:
            self.start(name)
        enter(self.release.webhook())
        self.envoy = enter(Envoy(self.release.port("route", 9002), tls=True))
        self.audit = enter(Audit(admin, lambda: self.running["serve"].api("report?by=node"), self.machines.lost))

    @contextmanager
    def _crds(self):
        crds = [*self.release.of_kind("CustomResourceDefinition"), JOB_SET_CRD, *machines.crds()]
        with machines.installed(self.admin, crds):
            # The garbage collector looks for new kinds only twice a minute.
            self.plane.kill("controllers")
            self.plane.start_controller_manager()
            try:
                yield
            finally:
                self.admin.wipe()

    def _scraped_release(self, enter, exporter):
        """Prometheus scrapes the components as the chart's ServiceMonitor would have it."""
        token, ours, models = (self._folder / name for name in ("token", "ours.json", "models.json"))
        jobs = [
            {"job_name": "ours", "file_sd_configs": [{"files": [str(ours)]}], "bearer_token_file": str(token)},
            {"job_name": "models", "file_sd_configs": [{"files": [str(models)]}]},
            {"job_name": "dcgm", "static_configs": [{"targets": [exporter.address]}]},
        ]
        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}
        self.prometheus = enter(prometheus(fetched("prometheus"), self._folder / "prometheus", config=config))
        self._change_values(values := _values(self.prometheus.url))
        release = Release(self.plane, values, self._folder)
        token.write_text(release.token)
        targets = [
            {"targets": [f"127.0.0.1:{release.port(c, PORTS[c], replica)}"], "labels": {"job": f"gpuledger-{c}"}}
            for c, replica in map(_parts, self._processes)
        ]
        ours.write_text(json.dumps(targets))
        return release

    def start(self, name):
        self._stacks[name] = stack = ExitStack()
        self.running[name] = server = stack.enter_context(self.release.run(*_parts(name)))
        assert server.url, server.log

    def kill(self, name):
        self._stacks.pop(name).close()

    def configure_router(self, text):
        """As an edit of the chart's ConfigMap would. A router reads it when it next starts."""
        (self._folder / "route/etc/gpuledger/config/route.yaml").write_text(text)

    def logs(self):
        return "".join(f"--- {command}\n{self.running[command].log}" for command in self._stacks)

    def totals(self):
        totals = self.running["serve"].api("report")["totals"]
        return {key: totals[key] for key in ("gpus", "allocated", "pending")}

    def ready_replicas(self):
        """By vendor."""
        deployments = self.admin.list("Deployment", "ml")
        return {d["metadata"]["name"].removeprefix("llama-"): d["status"].get("readyReplicas", 0) for d in deployments}

    def figure(self, command, name, **labels):
        samples = (each for family in self.running[command].metrics().values() for each in family)
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())
