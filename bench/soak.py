"""The story's cluster under seeded churn and kills: `python -m bench.soak [MINUTES [SEED]]`.

The seed fixes the choices and the pauses, but not how the programs interleave. The exit status is 1 if the audit
finds a breach, a request is lost while a replica is ready, a process ends by itself or logs a traceback, a scenario
gets stuck, or the cluster does not come back to rest.
"""

import itertools
import random
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from bench.soak_client import ANSWERED, Client
from bench.soak_site import GPUS_AT_REST, PROCESSES, ROUTERS, router_config, service, soak_site
from tests.control_plane.admin import ApiError, wait_for
from tests.story.census import Census
from tests.story.site import Site, training

# `serve` is spared, because the audit reads its books, and so that one process shows its memory over the whole run.
CONTROLLERS = [name for name in PROCESSES if name != "serve"]
QUIET_LOAD, MOST_JOBS = 0.3, 3
FRACTIONS = (0.25, 0.3, 0.5, 0.7)
_STUCK_SECONDS = 180

# Words for what a scenario waits for, and the test of it.
Stage = tuple[str, Callable[[], object]]


class Scenario:
    """A script that is played again and again between the random steps, which may disturb it."""

    def __init__(self, script: Callable[[], Iterator[Stage]], rest_seconds: float) -> None:
        self.name, self._script, self._rest_seconds = script.__name__, script, rest_seconds
        self._stages: Iterator[Stage] | None = None
        self._stage: Stage = "", bool
        self._since = time.monotonic() - rest_seconds / 2
        self.rounds = 0

    @property
    def is_playing(self) -> bool:
        return self._stages is not None

    def advance(self, *, may_begin: bool) -> None:
        waited, (what, has_come) = time.monotonic() - self._since, self._stage
        if self._stages is None:
            if not (may_begin and waited > self._rest_seconds):
                return
            self._stages = self._script()
        elif not has_come():
            if waited > _STUCK_SECONDS:
                raise TimeoutError(f"{self.name} is still waiting for {what} after {_STUCK_SECONDS} s")
            return
        if stage := next(self._stages, None):
            self._stage = stage
        else:
            self._stages, self.rounds = None, self.rounds + 1
        self._since = time.monotonic()


class Soak:
    def __init__(self, site: Site, client: Client, seed: int) -> None:
        self._site, self._client, self._rng = site, client, random.Random(seed)
        self._jobs: list[str] = []
        self._names = (f"job-{number}" for number in itertools.count())
        self._victims = itertools.cycle(self._rng.sample(CONTROLLERS, len(CONTROLLERS)))
        self._has_flow_control = False
        self.scenarios = [Scenario(self.wake_from_zero, 100), Scenario(self.consolidate, 20)]
        self.done = Counter[str]()
        self.faults: list[str] = []
        # By process, its resident MiB after each step.
        self.memory: defaultdict[str, list[float]] = defaultdict(list)
        site.admin.create(*(service(f"notebook-{at}", fraction=each) for at, each in enumerate(FRACTIONS)))

    def step(self) -> None:
        weights = {
            self.change_load: 6,
            self.change_fractions: 4,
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
        end = time.monotonic() + pause
        while time.monotonic() < end:
            self._play(may_begin=True)
        for name, server in self._site.running.items():
            assert server.process.poll() is None, f"{name} ended by itself:\n{server.log}"
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            self.memory[name].append(int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) / 1024)

    def _play(self, *, may_begin: bool) -> bool:
        """Returns whether no scenario is under way."""
        for scenario in self.scenarios:
            scenario.advance(may_begin=may_begin)
        time.sleep(0.2)
        return not any(each.is_playing for each in self.scenarios)

    def change_load(self, choice: float) -> bool:
        if not self._client.is_paused:
            self._site.models.load = (QUIET_LOAD, 2, 5, 20)[int(choice * 4)]
        return not self._client.is_paused

    def change_fractions(self, choice: float) -> bool:
        """Together they may ask for more than the two cards."""
        replicas, at = divmod(int(choice * 4 * len(FRACTIONS)), len(FRACTIONS))
        self._site.admin.patch(service(f"notebook-{at}"), {"spec": {"replicas": replicas}})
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
        self._read_log(name := next(self._victims))
        note_kill = self._client.note_kill if name in ROUTERS else lambda: None
        note_kill()
        self._site.kill(name)
        note_kill()
        time.sleep(2 * choice)
        self._site.start(name)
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

    def wake_from_zero(self) -> Iterator[Stage]:
        """Every other time with flow control, which the routers get by a rolling restart."""
        site, client = self._site, self._client
        self._has_flow_control = not self._has_flow_control
        site.configure_router(router_config(has_flow_control=self._has_flow_control))
        for name in ROUTERS:
            site.running[name].process.terminate()
            assert site.running[name].process.wait(60) == 0, site.running[name].log
            self._read_log(name)
            site.kill(name)
            site.start(name)
        client.pause()
        site.models.load = QUIET_LOAD
        yield "the model to go to zero", lambda: not any(self._wanted_replicas()) and not site.models.servers
        client.resume()
        answered = client.outcomes[ANSWERED]
        yield "an answer", lambda: client.outcomes[ANSWERED] > answered
        if self._has_flow_control and not str(client.first_outcome).startswith((ANSWERED, "cut off")):
            self.faults.append(f"with flow control, the request that woke the model {client.first_outcome}")

    def consolidate(self) -> Iterator[Stage]:
        """Each of two nodes is left with one of its two cards held, and then a pod asks for two."""
        admin = self._site.admin
        services = {name: service(name, cards=1) for name in ("first", "filler", "second")}
        for name, each in services.items():
            admin.create(each)
            yield f"{name} to run", lambda name=name: self._node_of(name)  # type: ignore[misc]
        admin.delete(services.pop("filler"))
        yield "filler to go", lambda: not self._node_of("filler")
        # A deleted pod may have left them on one node.
        self.done["fragmented"] += len({"left", "right"} & {self._node_of(name) for name in services}) == 2
        admin.create(services.setdefault("large", service("large", cards=2)))
        yield "all three to run", lambda: all(map(self._node_of, services))
        for each in services.values():
            admin.delete(each)
        yield "them to go", lambda: not any(map(self._node_of, services))

    def _node_of(self, app: str) -> str | None:
        pods = (pod for pod in self._site.admin.list("Pod", "ml") if pod["metadata"]["labels"].get("app") == app)
        return next((pod["spec"]["nodeName"] for pod in pods if pod["status"]["phase"] == "Running"), None)

    def _wanted_replicas(self) -> list[int]:
        deployments = self._site.admin.list("Deployment", "ml")
        return [each["spec"]["replicas"] for each in deployments if each["metadata"]["name"].startswith("llama-")]

    def come_to_rest(self) -> float:
        """Returns the seconds that it took."""
        site = self._site
        while not self._play(may_begin=False):
            pass
        site.models.load, start = QUIET_LOAD, time.monotonic()
        while self._jobs:
            self.end_job(1)
        for at in range(len(FRACTIONS)):
            site.admin.delete(service(f"notebook-{at}"))

        def is_at_rest() -> bool:
            census = Census(site.admin)
            return (
                census.totals() == (GPUS_AT_REST, 1)
                and site.totals() == {"gpus": GPUS_AT_REST, "allocated": 1, "pending": 0}
                and site.ready_replicas() == {"intel": 1, "amd": 0, "nvidia": 0}
                and not (census.devices_held or census.reserved)
                and not any(node["spec"].get("taints") for node in site.admin.list("Node"))
                and sorted(site.machines.created) == sorted(site.machines.deleted)
            )

        wait_for(is_at_rest, "the cluster to come to rest", _STUCK_SECONDS)
        return time.monotonic() - start

    def all_faults(self) -> list[str]:
        site = self._site
        for name in PROCESSES:
            self._read_log(name)
        found = [*sorted(site.audit.breaches), *self._client.lost, *self.faults]
        found += [f"the kubelet saw {card} overfilled" for card in site.models.overfilled]
        found += [f"the kubelet had no card for {name}" for name in site.models.turned_away]
        # A soak in which nothing happened, or a ledger that always said that it was out of date, would otherwise pass.
        signs = {
            "no card was ever shared": site.audit.shared_rounds,
            "no pod had to be moved": self.done["fragmented"],
            "the ledger seldom had the audit's figures": site.audit.agreements > site.audit.rounds / 2,
        }
        return found + [words for words, sign in signs.items() if not sign]

    def _read_log(self, name: str) -> None:
        if "Traceback" in (log := self._site.running[name].log):
            self.faults.append(f"{name} logged a traceback:\n{log[log.index('Traceback') :][:4000]}")


def main(minutes: float = 10, seed: float = 0) -> bool:
    with soak_site() as (site, envoy):
        wait_for(lambda: envoy.complete().status == 200, "the first answer")
        with Client(site, envoy) as client:
            soak, end = Soak(site, client, int(seed)), time.monotonic() + 60 * minutes
            try:
                while time.monotonic() < end:
                    soak.step()
                print(f"At rest after {soak.come_to_rest():.0f} s.")
            except TimeoutError as error:
                soak.faults.append(f"{error}: {site.totals()}, {site.ready_replicas()}")
        if faults := soak.all_faults():
            print(site.logs(), file=sys.stderr)
        done, audit = soak.done + Counter({each.name: each.rounds for each in soak.scenarios}), site.audit
        print("Done:", ", ".join(f"{name.replace('_', ' ')} {times}" for name, times in sorted(done.items())))
        print(f"{len(site.machines.created)} machines were bought.")
        print(
            f"{audit.rounds} audits, {audit.shared_rounds} with a shared card; the ledger agreed in {audit.agreements}."
        )
        print("Requests:", ", ".join(f"{times} {outcome}" for outcome, times in client.outcomes.most_common()))
    print(f"{'Resident MiB':<16}{'after a fifth':>14}{'at the end':>12}{'highest':>9}")
    for name, samples in soak.memory.items():
        print(f"{name:<16}{samples[len(samples) // 5]:14.0f}{samples[-1]:12.0f}{max(samples):9.0f}")
    print(*(f"FAULT  {fault}" for fault in faults) if faults else ["No fault."], sep="\n")
    return not faults


if __name__ == "__main__":
    sys.exit(not main(*map(float, sys.argv[1:])))
