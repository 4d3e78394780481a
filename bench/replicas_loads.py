"""A simulated model under seeded loads and public traces.

The servers' figures are guesses at an 8B model on an L40S and on an H100. None was measured.
"""

import csv
import heapq
import json
import math
import random
from collections import deque
from collections.abc import Callable
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import NamedTuple, Protocol

START_SECONDS = 120
PASS_SECONDS = 15
# A request is late if its first token takes longer than this. After the second figure its client gives up.
TARGET_SECONDS, PATIENCE_SECONDS = 5, 120
# Every policy starts from the same fleet, and nothing is counted until it has had this long to settle.
SETTLING_SECONDS = 900
MAX_REPLICAS = 16
MAX_SEQUENCES = 256
# The last requests that count must have the time to be late.
_ENDING_SECONDS = PATIENCE_SECONDS + 2
# A trace is repeated to about this many tokens of prompts, as our own loads have.
_TRACE_TOKENS_PER_SECOND = 50_000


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


# The requests of each second, from the start of the settling.
Arrivals = list[list[Request]]


def generated(load: Load, seed: int) -> Arrivals:
    rng, arrivals = random.Random(seed), []
    for now in range(-SETTLING_SECONDS, load.seconds + _ENDING_SECONDS):
        arrivals.append(second := [])
        elapsed = rng.expovariate(rate := load.rate(max(0, now)))
        while elapsed < 1:
            sizes = (round(mean * rng.uniform(0.5, 1.5)) for mean in (load.prompt_tokens, load.output_tokens))
            second.append(Request(now, *sizes))
            elapsed += rng.expovariate(rate)
    return arrivals


def replayed(path: Path) -> Arrivals:
    """One of Azure's CSV files or Mooncake's JSON lines. Each request is repeated, so that the model must grow."""
    with path.open() as file:
        if path.suffix == ".csv":
            rows = [(datetime.fromisoformat(t).timestamp(), int(i), int(o)) for t, i, o in list(csv.reader(file))[1:]]
        else:
            rows = [(r["timestamp"] / 1000, r["input_length"], r["output_length"]) for r in map(json.loads, file)]
    first, last = rows[0][0], rows[-1][0]
    if last - first < 2 * SETTLING_SECONDS:
        raise SystemExit(f"{path} is too short: its first {SETTLING_SECONDS} s do not count, and as many must follow")
    copies = max(1, round(_TRACE_TOKENS_PER_SECOND * (last - first) / sum(row[1] for row in rows)))
    arrivals: Arrivals = [[] for _ in range(int(last - first) + 1)]
    for at, prompt, output in rows:
        arrivals[int(at - first)] += [Request(int(at - first) - SETTLING_SECONDS, prompt, output)] * copies
    return arrivals


class Scrape(NamedTuple):
    kv_usage: float
    waiting: int
    running: int
    # The rest are totals. Tokens count when their request ends, and the time between tokens as they are written.
    finished: int
    prompt_tokens: int
    output_tokens: int
    gap_seconds: float
    gaps: float


class Server:
    """Continuous batching: prompts are read first, and the rest of each second goes to decoding."""

    def __init__(self, name: str, hardware: Hardware, ready_at: int) -> None:
        self.name, self.hardware, self.ready_at = name, hardware, ready_at
        self.waiting: deque[Request] = deque()
        self.running: list[tuple[float, Request]] = []
        self.finished = self.prompt_total = self.output_total = 0
        self.cached = self._steps = self._owed_seconds = self._gap_seconds = self._gaps = 0.0
        self._reserved = 0
        # What Prometheus scraped over five minutes.
        self.scrapes: deque[Scrape] = deque(maxlen=300 // PASS_SECONDS + 1)

    @property
    def pressure(self) -> float:
        return (4 * len(self.waiting) + len(self.running) + 1) / self.hardware.prefill_tokens_per_second

    def scrape(self) -> None:
        use = min(1.0, max(0.0, self.cached / self.hardware.kv_tokens))
        totals = self.finished, self.prompt_total, self.output_total, self._gap_seconds, self._gaps
        self.scrapes.append(Scrape(use, len(self.waiting), len(self.running), *totals))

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
            if now + self._owed_seconds - request.at > TARGET_SECONDS:
                late.append(request)
        reading = min(1.0, self._owed_seconds)
        self._owed_seconds -= reading
        steps = (1 - reading) / (hardware.step_seconds + hardware.seconds_per_cached_token * self.cached)
        self._steps += steps
        self.cached += steps * len(self.running)
        self._gap_seconds += len(self.running)
        self._gaps += steps * len(self.running)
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
    def __call__(self, fleet: Fleet, now: int, offered: float) -> dict[str, int]:
        """`offered` is the requests a second that came to the router since the last pass."""


class Outcome(NamedTuple):
    # Replicas are paid for while they start and drain. The cost is in the variants' own unit, times hours.
    gpu_hours: float
    cost: float
    late_share: float
    changes: float


def simulate(arrivals: Arrivals, policy: Policy) -> Outcome:
    numbers, start, end = count(), -SETTLING_SECONDS, len(arrivals) - SETTLING_SECONDS - _ENDING_SECONDS
    fleet = {each.name: [Server(f"{each.name}-{next(numbers)}", each, start)] for each in HARDWARE}
    draining: list[Server] = []
    gpu_seconds = cost = requests = late = changes = offered = 0
    for now, arrived in enumerate(arrivals, start):
        ready = [server for servers in fleet.values() for server in servers if server.ready_at <= now]
        _route(arrived, ready)
        offered += len(arrived)
        for server in (*ready, *draining):
            late += sum(0 <= request.at < end for request in server.run_second(now))
        draining = [server for server in draining if server.waiting or server.running]
        if is_counted := 0 <= now < end:
            costs = [server.hardware.cost for servers in (*fleet.values(), draining) for server in servers]
            gpu_seconds, cost, requests = gpu_seconds + len(costs), cost + sum(costs), requests + len(arrived)
        if now % PASS_SECONDS == 0:
            for server in ready:
                server.scrape()
            counts, offered = policy(fleet, now, offered / PASS_SECONDS), 0
            for hardware in HARDWARE:
                servers, wanted = fleet[hardware.name], counts[hardware.name]
                changes += is_counted and wanted != len(servers)
                draining += servers[wanted:]
                del servers[wanted:]
                for _ in range(wanted - len(servers)):
                    servers.append(Server(f"{hardware.name}-{next(numbers)}", hardware, now + START_SECONDS))
    return Outcome(gpu_seconds / 3600, cost / 3600, late / requests, changes)


def _route(requests: list[Request], servers: list[Server]) -> None:
    """Each goes to the server under the least pressure that has a cache large enough for it."""
    order = [(server.pressure, at, server) for at, server in enumerate(servers)]
    heapq.heapify(order)
    for request in requests:
        _, at, server = order[0]
        if (size := request.prompt + request.output) > server.hardware.kv_tokens:
            server = min((s for s in servers if size <= s.hardware.kv_tokens), key=lambda each: each.pressure)
        server.waiting.append(request)
        heapq.heapreplace(order, (order[0][2].pressure, at, order[0][2]))
