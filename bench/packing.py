"""How full the scheduler gets a real cluster: the test of Weng et al., USENIX ATC 2023, on Alibaba's 2023 trace.

Tasks are shuffled, more are drawn until they ask for all of the cluster's GPUs, and none ends. The trace is read from
`traces/alibaba-gpu-2023` in the folder that SHARED names, and without it the benchmark is skipped.
"""

import csv
import gzip
import json
import os
import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

from bench.measure import ROOT, target
from gpuledger.api import load_catalog
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.times import timestamp
from gpuledger.connect.files import read_snapshot
from gpuledger.ledger.books import Books
from gpuledger.simulation.requests import GangRequest, Placed
from gpuledger.simulation.simulation import Simulation
from tests import builders as b
from tests.scheduler.builders import NOW, Planned, books_of, pod

DATA = Path(os.environ.get("SHARED", ROOT.parent / "shared"), "traces/alibaba-gpu-2023")
# Per cent of the GPUs that the paper's fragmentation gradient descent hands out.
PUBLISHED = {"default": 95.23, "cpu250": 93.20, "gpushare100": 86.64, "gpuspec33": 87.84, "multigpu50": 97.09}
SEEDS = (0, 1, 2)


def _rows(name: str) -> list[dict[str, str]]:
    with gzip.open(DATA / f"{name}.csv.gz", "rt") as file:
        return list(csv.DictReader(file))


def _milli(task: dict[str, str]) -> int:
    return int(task["num_gpu"]) * int(task["gpu_milli"])


class Trace:
    def __init__(self, name: str, seed: int, times: int = 1) -> None:
        self.nodes = {f"{row['sn']}-{copy}": row for copy in range(times) for row in _rows("openb_node_list_gpu_node")}
        self.capacity = 1000 * sum(int(node["gpu"]) for node in self.nodes.values())
        rng, tasks, asked = random.Random(seed), _rows(f"openb_pod_list_{name}"), 0
        queue, self.tasks = rng.sample(tasks, len(tasks)), {}
        while asked < self.capacity:
            task = self.tasks[f"task-{len(self.tasks):06}"] = queue.pop() if queue else rng.choice(tasks)
            asked += _milli(task)

    def hardware(self) -> list[dict]:
        found = [b.nvidia_class()]
        for name, node in self.nodes.items():
            room = {"cpu": f"{node['cpu_milli']}m", "memory": f"{node['memory_mib']}Mi", "pods": 1000}
            cards = [
                b.gpu(at, node["model"], None, {"memory": "1000Mi"}, shared=True) for at in range(int(node["gpu"]))
            ]
            found += [b.node(name, room, {"model": node["model"]}), b.resource_slice(name, cards)]
        return found

    def work(self) -> list[dict]:
        found = []
        for at, (name, task) in enumerate(self.tasks.items()):
            spec = {"limits": {"cpu": f"{task['cpu_milli']}m", "memory": f"{task['memory_mib']}Mi"}}
            if models := task.get("gpu_spec"):
                term = {"matchExpressions": [{"key": "model", "operator": "In", "values": models.split("|")}]}
                required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
                spec["affinity"] = {"nodeAffinity": required}
            if _milli(task):
                share = {"requests": {"memory": f"{task['gpu_milli']}Mi"}}
                found.append(b.unallocated(name, b.ask(int(task["num_gpu"]), capacity=share)))
                spec["claims"] = [name]
            found.append(pod(name, metadata={"creationTimestamp": timestamp(NOW - len(self.tasks) + at)}, **spec))
        return found

    def per_cent(self, places: dict[str, tuple[str, list[str]]]) -> float:
        """Of the GPUs, after a check that no node and no card is overfilled."""
        used = Counter()
        for name, (on, devices) in places.items():
            task, node = self.tasks[name], self.nodes[on]
            assert len(set(devices)) == (int(task["num_gpu"]) if _milli(task) else 0)
            assert node["model"] in (task.get("gpu_spec") or node["model"]).split("|")
            for column in ("cpu_milli", "memory_mib"):
                used[on, column] += int(task[column])
                assert used[on, column] <= int(node[column])
            for device in devices:
                used[on, device] += int(task["gpu_milli"])
                assert used[on, device] <= 1000
        return 100 * sum(_milli(self.tasks[name]) for name in places) / self.capacity

    def in_one_plan(self) -> tuple[float, float]:
        """Per cent, and seconds of CPU from reading the file to the plan."""
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "cluster.json")).write_text(json.dumps(b.as_list(*self.hardware(), *self.work())))
            start = time.process_time()
            plan = Planned(Books(read_snapshot([path]), load_catalog(None)))
            seconds = time.process_time() - start
        return self.per_cent({name: (node, plan.devices[name]) for name, node in plan.bound.items()}), seconds

    def one_at_a_time(self) -> float:
        """No task is in the cluster before its turn. The mix is read anew whenever a twentieth more have arrived."""
        simulation = Simulation(books_of(*self.hardware()))
        to_come, places, read_at = books_of(*self.work()).snapshot, {}, 0
        with simulation.trial():
            for at, task in enumerate(sorted(to_come.table(Pod).values(), key=lambda each: each.ref)):
                for each in filter(None, (to_come.claims.get(task.ref), task)):
                    simulation.cluster.put(each)
                if at > 1.05 * read_at:
                    simulation.prefer()
                    read_at = at
                if isinstance(simulation.place(GangRequest([task])), Placed):
                    binding = simulation.binding(task.ref)
                    places[task.metadata.name] = binding.node, binding.devices
        return self.per_cent(places)

    def best_fit(self) -> float:
        """The paper's rival, with none of gpuledger's code: the node with the least free, and its fullest cards.

        Free CPU is weighed against 128 cores, and free GPUs against 8 cards.
        """
        cpu, memory = ({name: int(row[key]) for name, row in self.nodes.items()} for key in ("cpu_milli", "memory_mib"))
        cards, places = {name: [1000] * int(row["gpu"]) for name, row in self.nodes.items()}, {}
        for name, task in self.tasks.items():
            cores, mib, share = (int(task[key]) for key in ("cpu_milli", "memory_mib", "gpu_milli"))
            count, models = int(task["num_gpu"]) if share else 0, task.get("gpu_spec")
            fitting = (
                on
                for on, node in self.nodes.items()
                if cpu[on] >= cores
                and memory[on] >= mib
                and (not models or node["model"] in models.split("|"))
                and sum(free >= share for free in cards[on]) >= count
            )
            if on := min(fitting, key=lambda on: cpu[on] / 128 + sum(cards[on]) / 8, default=None):
                taken = sorted((free, at) for at, free in enumerate(cards[on]) if free >= share)[:count]
                for _, at in taken:
                    cards[on][at] -= share
                cpu[on], memory[on] = cpu[on] - cores, memory[on] - mib
                places[name] = on, [f"gpu-{at}" for _, at in taken]
        return self.per_cent(places)


def main() -> bool:
    if not DATA.is_dir():
        print(f"      skipped: the trace is not in {DATA}")
        return True
    met = []
    for name, published in PUBLISHED.items():
        traces = [Trace(name, seed) for seed in SEEDS]
        shares, seconds = zip(*(each.in_one_plan() for each in traces), strict=True)
        met.append(
            target(
                f"hundredths of a per cent above the published share, {name}",
                round(100 * (statistics.mean(shares) - published)),
                at_least=0,
            )
        )
        ours, rival = (statistics.mean(map(run, traces)) for run in (Trace.one_at_a_time, Trace.best_fit))
        print(f"      {statistics.mean(shares):.2f}% in one plan; one at a time {ours:.2f}%, and best fit {rival:.2f}%")
        met.append(
            target(f"the same with tasks arriving one at a time, {name}", round(100 * (ours - published)), at_least=0)
        )
        if name == "default":
            met.append(target("seconds of CPU for the default trace", seconds[0], at_most=30))
            larger = Trace(name, 0, times=10).in_one_plan()[1]
            met.append(target("ten times the nodes and tasks, over that", larger / seconds[0], at_most=15))
    return all(met)
