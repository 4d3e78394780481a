"""A simulated pool in which some GPUs have a busy neighbour. The picks are the router's own; the servers are a model.

A server decodes its whole batch in steps, admits requests while its KV cache has room, and stops decoding while it
reads a prompt. A neighbour on its GPU halves its speed. Utilisation is a duty cycle, as NVIDIA's is: the share of a
second in which the server or its neighbour ran anything. The constants are guesses at an 8B model on one large GPU.
"""

import heapq
import itertools
import math
import statistics
from collections import deque
from random import Random
from typing import NamedTuple

from gpuledger.router.config import parse_config_text
from gpuledger.router.endpoints import GpuLoad, Load, PoolMembers, listed_member
from gpuledger.router.plugins import InferenceRequest
from gpuledger.router.state import Router
from tests.router.builders import config, gpu_filter, gpu_scorer

_SERVERS, _SECONDS, _TICK_SECONDS, _SEEDS = 8, 600, 0.05, range(3)
_STEP_SECONDS, _STEP_SECONDS_PER_REQUEST, _PROMPT_SECONDS_PER_TOKEN = 0.008, 0.0002, 0.00004
_KV_TOKENS = 100_000
# A neighbour is there for a quarter of the time.
_BUSY_SECONDS, _QUIET_SECONDS = 60, 180
_REQUESTS_PER_SECOND = (1, 4, 16, 48)


class _Policy(NamedTuple):
    # None is round-robin.
    config: str | None
    exporter_seconds: int = 1


_LOAD = ("queue-scorer", "kv-cache-utilization-scorer")
_WITH_GPU = config(*_LOAD, "dcgm-data-source", gpu_scorer())
_POLICIES = {
    "round-robin": _Policy(None),
    "queue + KV": _Policy(config(*_LOAD)),
    "+ GPU, exporter at 1 s": _Policy(_WITH_GPU),
    "+ GPU, exporter at 30 s": _Policy(_WITH_GPU, 30),
    "+ GPU and a 90% filter, 1 s": _Policy(
        config(*_LOAD, "dcgm-data-source", gpu_filter(fallbackOnEmpty=True), gpu_scorer())
    ),
}


class _Server:
    def __init__(self, chance: Random) -> None:
        self._chance = chance
        self.has_neighbour = chance.random() < _BUSY_SECONDS / (_BUSY_SECONDS + _QUIET_SECONDS)
        self.waiting: deque[tuple[float, int, int]] = deque()
        # By the step at which each ends: its arrival, and its tokens.
        self.running: list[tuple[float, float, int]] = []
        self.kv_tokens, self._steps, self._prompt_seconds = 0, 0.0, 0.0
        self.duty = deque([0.0], maxlen=round(1 / _TICK_SECONDS))

    def tick(self, now: float, latencies: list[float]) -> None:
        if self._chance.random() < _TICK_SECONDS / (_BUSY_SECONDS if self.has_neighbour else _QUIET_SECONDS):
            self.has_neighbour = not self.has_neighbour
        while self.waiting and self.kv_tokens + sum(self.waiting[0][1:]) <= _KV_TOKENS:
            arrival, prompt, output = self.waiting.popleft()
            heapq.heappush(self.running, (self._steps + output, arrival, prompt + output))
            self.kv_tokens += prompt + output
            self._prompt_seconds += prompt * _PROMPT_SECONDS_PER_TOKEN
        self.duty.append(bool(self.running) or self.has_neighbour)
        seconds = _TICK_SECONDS / (2 if self.has_neighbour else 1)
        reading = min(seconds, self._prompt_seconds)
        self._prompt_seconds -= reading
        self._steps += (seconds - reading) / (_STEP_SECONDS + _STEP_SECONDS_PER_REQUEST * len(self.running))
        while self.running and self.running[0][0] <= self._steps:
            _, arrival, tokens = heapq.heappop(self.running)
            self.kv_tokens -= tokens
            latencies.append(now - arrival)


def _latencies(policy: _Policy, rate: float, seed: int) -> list[float]:
    """With one seed, every policy meets the same requests and the same neighbours."""
    arrivals, servers = Random(seed), [_Server(Random(f"{seed} {n}")) for n in range(_SERVERS)]
    router = Router(parse_config_text(policy.config or config(), "the policy"), seed=seed)
    router.follow(PoolMembers([listed_member(f"127.0.0.1:{n + 1}") for n in range(_SERVERS)]))
    by_endpoint, in_turn = dict(zip(router.endpoints, servers, strict=True)), itertools.cycle(servers)
    latencies: list[float] = []
    arrival, tick = arrivals.expovariate(rate), 0
    while arrival < _SECONDS or any(each.running or each.waiting for each in servers):
        now = (tick := tick + 1) * _TICK_SECONDS
        while arrival < min(now, _SECONDS):
            prompt, output = (min(8000, int(arrivals.lognormvariate(math.log(n), 0.5))) for n in (1000, 200))
            server = by_endpoint[router.route(InferenceRequest(), now).picks[0]] if policy.config else next(in_turn)
            server.waiting.append((arrival, prompt, output))
            arrival += arrivals.expovariate(rate)
        for endpoint, server in by_endpoint.items():
            server.tick(now, latencies)
            used = server.kv_tokens / _KV_TOKENS
            endpoint.load = Load(len(server.waiting), len(server.running), used, read_at=now, good_until=math.inf)
            if tick % round(policy.exporter_seconds / _TICK_SECONDS) == 0:
                endpoint.gpu = GpuLoad(statistics.fmean(server.duty), read_at=now, good_until=math.inf)
    return latencies


def report() -> None:
    print(f"SIMULATION: seconds to a whole answer, p50 / p99, on {_SERVERS} servers, by requests a second")
    print(f"{'':28}" + "".join(f"{rate:>16}" for rate in _REQUESTS_PER_SECOND))
    for name, policy in _POLICIES.items():
        runs = [[each for seed in _SEEDS for each in _latencies(policy, rate, seed)] for rate in _REQUESTS_PER_SECOND]
        cuts = [statistics.quantiles(each, n=100) for each in runs]
        print(f"{name:28}" + "".join(f"{each[49]:.1f} / {each[98]:.1f}".rjust(16) for each in cuts), flush=True)


if __name__ == "__main__":
    report()
