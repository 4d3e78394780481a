"""A simulated model under seeded loads, and the HPA that the replica autoscaler is compared with.

The servers' figures are guesses at an 8B model on an L40S and on an H100. None was measured.
"""

import heapq
import math
import random
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import NamedTuple, Protocol

START_SECONDS = 120
PASS_SECONDS = 15
# A request is late if its first token takes longer than this. After the second figure its client gives up.
TARGET_SECONDS, PATIENCE_SECONDS = 5, 120
# Every policy starts from the same fleet, and nothing is counted until it has had this long to settle.
SETTLING_SECONDS = 900
MAX_REPLICAS = 16
MAX_SEQUENCES = 256


class Hardware(NamedTuple):
    name: str
    cost: int
    kv_tokens: int
    prefill_tokens_per_second: int
    # One decoding step takes a fixed time, and more for each token in the cache.
    step_seconds: float
    seconds_per_cached_token: float


HARDWARE = (Hardware("small", 4, 100_000, 8_000, 0.020, 2.5e-7), Hardware("big", 10, 400_000, 24_000, 0.010, 5e-8))


class Load(NamedTuple):
    seconds: int
    # Requests a second, at a time.
    rate: Callable[[float], float]
    prompt_tokens: int = 1000
    output_tokens: int = 200


LOADS = {
    "ramp": Load(5400, lambda t: 8 + 72 * max(0, min(1, t / 1800, (4500 - t) / 1800))),
    "burst": Load(5400, lambda t: 60 if 300 <= t % 1800 < 780 else 12),
    # A day in four hours.
    "daily cycle": Load(14400, lambda t: 34 - 28 * math.cos(2 * math.pi * t / 14400)),
    "long prompts": Load(5400, lambda t: 12 if 600 <= t < 4200 else 2, prompt_tokens=8000, output_tokens=100),
}


class Request(NamedTuple):
    at: int
    prompt: int
    output: int


class Server:
    """Continuous batching: prompts are read first, and the rest of each second goes to decoding."""

    def __init__(self, name: str, hardware: Hardware, ready_at: int) -> None:
        self.name, self.hardware, self.ready_at = name, hardware, ready_at
        self.waiting: deque[Request] = deque()
        self.running: list[tuple[float, Request]] = []
        self.finished = self.prompt_total = self.output_total = 0
        self.cached = self._steps = self._owed_seconds = 0.0
        self._reserved = 0
        # What Prometheus scraped over five minutes: cache use, queue, and the three totals.
        self.scrapes: deque[tuple[float, int, int, int, int]] = deque(maxlen=300 // PASS_SECONDS + 1)

    @property
    def pressure(self) -> float:
        return (4 * len(self.waiting) + len(self.running) + 1) / self.hardware.prefill_tokens_per_second

    def scrape(self) -> None:
        use = min(1.0, max(0.0, self.cached / self.hardware.kv_tokens))
        self.scrapes.append((use, len(self.waiting), self.finished, self.prompt_total, self.output_total))

    def run_second(self, now: int) -> list[Request]:
        """Returns the requests that were late."""
        late, hardware = [], self.hardware
        while self.waiting and now - self.waiting[0].at > PATIENCE_SECONDS:
            late.append(self.waiting.popleft())
        while self.waiting and self._owed_seconds < 1 and len(self.running) < MAX_SEQUENCES:
            request = self.waiting[0]
            if self._reserved + request.prompt + request.output > hardware.kv_tokens:
                break
            self.waiting.popleft()
            self._reserved += request.prompt + request.output
            self.cached += request.prompt
            self._owed_seconds += request.prompt / hardware.prefill_tokens_per_second
            heapq.heappush(self.running, (self._steps + request.output, request))
            late += [request] * (now + self._owed_seconds - request.at > TARGET_SECONDS)
        reading = min(1.0, self._owed_seconds)
        self._owed_seconds -= reading
        steps = (1 - reading) / (hardware.step_seconds + hardware.seconds_per_cached_token * self.cached)
        self._steps += steps
        self.cached += steps * len(self.running)
        while self.running and self.running[0][0] <= self._steps:
            last_step, request = heapq.heappop(self.running)
            self._reserved -= request.prompt + request.output
            self.cached -= request.prompt + request.output + self._steps - last_step
            self.finished += 1
            self.prompt_total += request.prompt
            self.output_total += request.output
        return late


Fleet = dict[str, list[Server]]


class Policy(Protocol):
    def __call__(self, fleet: Fleet, now: int) -> dict[str, int]: ...


class Outcome(NamedTuple):
    # In the variants' own unit of cost, times hours. Replicas are paid for while they start and drain.
    cost: float
    late_share: float
    changes: int


def simulate(load: Load, policy: Policy, seed: int) -> Outcome:
    rng, numbers, start = random.Random(seed), count(), -SETTLING_SECONDS
    fleet = {each.name: [Server(f"{each.name}-{next(numbers)}", each, start)] for each in HARDWARE}
    draining: list[Server] = []
    cost = requests = late = changes = 0
    for now in range(start, load.seconds + PATIENCE_SECONDS + 2):
        ready = [server for servers in fleet.values() for server in servers if server.ready_at <= now]
        elapsed, is_counted = rng.expovariate(rate := load.rate(max(0, now))), 0 <= now < load.seconds
        while elapsed < 1:
            sizes = (round(mean * rng.uniform(0.5, 1.5)) for mean in (load.prompt_tokens, load.output_tokens))
            min(ready, key=lambda server: server.pressure).waiting.append(Request(now, *sizes))
            requests += is_counted
            elapsed += rng.expovariate(rate)
        for server in (*ready, *draining):
            late += sum(0 <= request.at < load.seconds for request in server.run_second(now))
        draining = [server for server in draining if server.waiting or server.running]
        cost += is_counted * sum(server.hardware.cost for servers in (*fleet.values(), draining) for server in servers)
        if now % PASS_SECONDS == 0:
            for server in ready:
                server.scrape()
            for hardware, wanted in zip(HARDWARE, map(policy(fleet, now).get, fleet), strict=True):
                servers = fleet[hardware.name]
                changes += is_counted and wanted != len(servers)
                draining += servers[wanted:]
                del servers[wanted:]
                for _ in range(wanted - len(servers)):
                    servers.append(Server(f"{hardware.name}-{next(numbers)}", hardware, now + START_SECONDS))
    return Outcome(cost / 3600, late / requests, changes)


class QueueHpa:
    """One HPA for each variant, with Kubernetes' default behaviour, that aims at five waiting requests a pod."""

    def __init__(self) -> None:
        self._recent = {each.name: deque[int](maxlen=300 // PASS_SECONDS) for each in HARDWARE}

    def __call__(self, fleet: Fleet, now: int) -> dict[str, int]:
        return {name: self._replicas(servers, self._recent[name]) for name, servers in fleet.items()}

    def _replicas(self, servers: list[Server], recent: deque[int]) -> int:
        current, queues = len(servers), [server.scrapes[-1][1] for server in servers if server.scrapes]
        ratio = sum(queues) / 5 / len(queues)
        # Pods that are not ready count as idle, but only against growth.
        softened = sum(queues) / 5 / current if ratio > 1 else ratio
        is_settled = abs(softened - 1) <= 0.1 or softened < 1 < ratio
        recent.append(wanted := current if is_settled else math.ceil(sum(queues) / 5))
        wanted = min(wanted, max(2 * current, current + 4)) if wanted > current else min(current, max(recent))
        return max(1, min(MAX_REPLICAS, wanted))
