"""The story's cluster under seeded churn and kills: `python -m bench.soak [MINUTES [SEED]]`.

The seed fixes the choices and the pauses, but not how the programs interleave. The exit status is 1 if the audit
finds a breach, a process ends by itself or logs a traceback, or the cluster does not come back to rest.
"""

import itertools
import random
import re
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from urllib3.exceptions import HTTPError

from tests.control_plane.admin import ApiError, wait_for
from tests.control_plane.looping import Looping
from tests.control_plane.processes import ControlPlane
from tests.needs import fetched
from tests.story.audit import devices_held
from tests.story.site import PORTS, Site, training

# `serve` is spared, because the audit reads its books, and so that one process shows its memory over the whole run.
CONTROLLERS = [command for command in PORTS if command != "serve"]
QUIET_LOAD, MOST_JOBS = 0.3, 3


class Client(Looping):
    def __init__(self, site: Site) -> None:
        self._site = site
        self.outcomes = Counter[str]()
        self.is_router_down = False

    def sync(self) -> None:
        was_down, had_replica = self.is_router_down, bool(self._site.models.servers)
        try:
            response = self._site.envoy.complete(f"Question {time.time()}")
            outcome = "200" if response.status == 200 else f"{response.status} {response.data.decode()[:120]}"
        except HTTPError as error:
            outcome = type(error).__name__
        if outcome != "200" and not (had_replica and self._site.models.servers):
            outcome = "failed while no replica ran"
        if not (was_down or self.is_router_down):
            self.outcomes[outcome] += 1


class Soak:
    def __init__(self, site: Site, client: Client, seed: int) -> None:
        self._site, self._client, self._rng = site, client, random.Random(seed)
        self._jobs: list[str] = []
        self._names = (f"job-{number}" for number in itertools.count())
        self._victims = itertools.cycle(self._rng.sample(CONTROLLERS, len(CONTROLLERS)))
        self.done = Counter[str]()
        self.faults: list[str] = []
        # By command, its resident MiB after each step.
        self.memory: defaultdict[str, list[float]] = defaultdict(list)

    def step(self) -> None:
        weights = {
            self.change_load: 6,
            self.submit_job: 5,
            self.end_job: 4,
            self.delete_pod: 4,
            self.lose_machine: 2,
            self.kill_controller: 5,
            self.restart_api_server: 1,
        }
        (action,) = self._rng.choices(list(weights), list(weights.values()))
        # Drawn here, so that what the cluster holds does not shift later choices.
        choice, pause = self._rng.random(), self._rng.uniform(1, 6)
        # Its object has gone meanwhile, or the webhook is not yet back.
        with suppress(ApiError):
            self.done[action.__name__] += action(choice)
        time.sleep(pause)
        for command, server in self._site.running.items():
            assert server.process.poll() is None, f"{command} ended by itself:\n{server.log}"
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            self.memory[command].append(int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) / 1024)

    def change_load(self, choice: float) -> bool:
        self._site.models.load = (QUIET_LOAD, 2, 5, 20)[int(choice * 4)]
        return True

    def submit_job(self, choice: float) -> bool:
        if len(self._jobs) >= MOST_JOBS:
            return False
        self._site.admin.create(training(name := next(self._names), 1 + int(choice * 3)))
        self._jobs.append(name)
        return True

    def end_job(self, choice: float) -> bool:
        """Half of them finish before they are deleted."""
        if not self._jobs:
            return False
        if choice < 0.5:
            self._site.job_sets.finish(self._jobs[0])
            time.sleep(1)
        self._site.admin.delete(training(self._jobs[0]))
        del self._jobs[0]
        return True

    def delete_pod(self, choice: float) -> bool:
        pods = self._site.admin.list("Pod", "ml")
        if pods:
            self._site.admin.delete(pods[int(choice * len(pods))])
        return bool(pods)

    def lose_machine(self, choice: float) -> bool:
        machines = self._site.machines
        alive = [name for name in machines.created if name not in machines.deleted + machines.lost]
        if alive:
            machines.lost.append(alive[int(choice * len(alive))])
        return bool(alive)

    def kill_controller(self, choice: float) -> bool:
        command = next(self._victims)
        self._read_log(command)
        self._client.is_router_down = command == "route"
        self._site.kill(command)
        time.sleep(2 * choice)
        self._site.start(command)
        if command == "route":
            wait_for(lambda: self._site.envoy.complete().status == 200, "Envoy to reach the router again")
        self._client.is_router_down = False
        return True

    def restart_api_server(self, choice: float) -> bool:
        plane = self._site.plane
        plane.kill("api")
        plane.kill("controllers")
        time.sleep(3 * choice)
        plane.start_api_server()
        # A new one does not back off for up to a minute, as the old one's watches would.
        plane.start_controller_manager()
        return True

    def come_to_rest(self) -> float:
        """Returns the seconds that it took."""
        site, start = self._site, time.monotonic()
        site.models.load = QUIET_LOAD
        while self._jobs:
            self.end_job(1)

        def is_at_rest() -> bool:
            return (
                site.totals() == {"gpus": 8, "allocated": 1, "pending": 0}
                and site.ready_replicas() == {"intel": 1, "amd": 0, "nvidia": 0}
                and not devices_held(site.admin)
                and not any(node["spec"].get("taints") for node in site.admin.list("Node"))
                and sorted(site.machines.created) == sorted(site.machines.deleted)
            )

        try:
            wait_for(is_at_rest, "the cluster to come to rest", 180)
        except TimeoutError:
            self.faults.append(f"not at rest: {site.totals()}, {site.ready_replicas()}\n{site.logs()}")
        for command in PORTS:
            self._read_log(command)
        return time.monotonic() - start

    def _read_log(self, command: str) -> None:
        if "Traceback" in (log := self._site.running[command].log):
            self.faults.append(f"{command} logged a traceback:\n{log[log.index('Traceback') :][:4000]}")


def main(minutes: float = 10, seed: float = 0) -> bool:
    with (
        tempfile.TemporaryDirectory() as plane_folder,
        tempfile.TemporaryDirectory() as site_folder,
        ControlPlane(fetched(), Path(plane_folder)) as plane,
        Site(plane, Path(site_folder)) as site,
    ):
        wait_for(lambda: site.envoy.complete().status == 200, "the first answer")
        with Client(site) as client:
            soak, end = Soak(site, client, int(seed)), time.monotonic() + 60 * minutes
            while time.monotonic() < end:
                soak.step()
            seconds = soak.come_to_rest()
        faults = [*sorted(site.audit.breaches), *soak.faults]
        print("Done:", ", ".join(f"{name.replace('_', ' ')} {times}" for name, times in sorted(soak.done.items())))
        print(f"{len(site.machines.created)} machines, {site.audit.rounds} audits. At rest after {seconds:.0f} s.")
        print("Requests while the router was up:", dict(sorted(client.outcomes.items())))
    print(f"{'Resident MiB':<16}{'after a fifth':>14}{'at the end':>12}{'highest':>9}")
    for command, samples in soak.memory.items():
        print(f"{command:<16}{samples[len(samples) // 5]:14.0f}{samples[-1]:12.0f}{max(samples):9.0f}")
    print(*(f"FAULT  {fault}" for fault in faults) if faults else ["No fault."], sep="\n")
    return not faults


if __name__ == "__main__":
    sys.exit(not main(*map(float, sys.argv[1:])))
