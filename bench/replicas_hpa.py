"""The HorizontalPodAutoscaler that the replica autoscaler is compared with, in every tuning of a grid."""

import math
from collections import deque
from typing import NamedTuple

from bench.replicas_loads import HARDWARE, MAX_REPLICAS, PASS_SECONDS, Fleet, Server

_METRICS = {
    "queue": (lambda scrape: scrape.waiting, (1, 2, 5, 20, 100)),
    "KV cache": (lambda scrape: scrape.kv_usage, (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7)),
    "requests": (lambda scrape: scrape.waiting + scrape.running, (5, 10, 20, 35, 50, 75, 100, 150, 200)),
}


class HpaTuning(NamedTuple):
    metric: str
    # For each pod.
    target: float
    down_seconds: int = 300
    # Otherwise only the big variant has an HPA, since that is the cheaper by the token.
    scales_both: bool = False
    min_replicas: int = 1

    def __str__(self) -> str:
        notes = ", both" * self.scales_both + f", min {self.min_replicas}" * (self.min_replicas > 1)
        return f"{self.metric} {self.target:g}, {self.down_seconds} s{notes}"


PLAIN = HpaTuning("queue", 5, scales_both=True)
TUNINGS = [
    PLAIN,
    *(
        HpaTuning(metric, target, seconds)
        for metric, (_, targets) in _METRICS.items()
        for target in targets
        for seconds in (60, 300, 1800)
    ),
    # A floor that is chosen with hindsight, with targets high enough that it matters. The last never grows.
    *(
        HpaTuning(metric, target, 300, min_replicas=least)
        for metric, target in (
            ("KV cache", 0.4),
            ("KV cache", 0.7),
            ("requests", 100),
            ("requests", 200),
            ("queue", 1e9),
        )
        for least in range(2, 7)
    ),
]


class Hpa:
    """Kubernetes' algorithm, with its default tolerance and its default limit on growth."""

    def __init__(self, tuning: HpaTuning) -> None:
        self._tuning = tuning
        self._recent = {each.name: deque[int](maxlen=tuning.down_seconds // PASS_SECONDS) for each in HARDWARE}

    def __call__(self, fleet: Fleet, now: int, offered: float) -> dict[str, int]:
        counts = {name: self._replicas(servers, self._recent[name]) for name, servers in fleet.items()}
        return counts if self._tuning.scales_both else counts | {"small": 1}

    def _replicas(self, servers: list[Server], recent: deque[int]) -> int:
        read, current = _METRICS[self._tuning.metric][0], len(servers)
        values = [read(server.scrapes[-1]) / self._tuning.target for server in servers if server.scrapes]
        ratio = sum(values) / len(values)
        # Pods that are not ready count as idle, but only against growth.
        softened = sum(values) / current if ratio > 1 else ratio
        is_settled = abs(softened - 1) <= 0.1 or softened < 1 < ratio
        recent.append(wanted := current if is_settled else math.ceil(sum(values)))
        wanted = min(wanted, max(2 * current, current + 4)) if wanted > current else min(current, max(recent))
        return max(self._tuning.min_replicas, min(MAX_REPLICAS, wanted))
