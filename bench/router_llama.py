"""The router against Envoy's own balancing, in front of real llama-server processes, with prompts that are shared."""

import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from random import Random
from typing import NamedTuple

from bench.measure import target
from tests.control_plane.envoy import LEAST_REQUEST, ROUND_ROBIN, Envoy
from tests.control_plane.llama import LlamaServer, chat
from tests.router.builders import config, routing

_SERVERS, _CLIENTS, _SYSTEM_PROMPTS, _QUESTIONS, _WORDS = 3, 2, 8, 6, 120
_VOCABULARY = "order refund parcel invoice customer delivery warranty account price address within days never always"
# A router's flags, or one of Envoy's policies.
_POLICIES: dict[str, list[str] | str] = {
    "round robin": ROUND_ROBIN,
    "least request": LEAST_REQUEST,
    "our default": [],
    "llm-d's default guide": ["--config-text", config("prefix-cache-affinity-filter", "token-load-scorer")],
}


class _Figures(NamedTuple):
    hit_rate: float
    # To the first token.
    mean_seconds: float
    median_seconds: float


def _requests() -> list[tuple[str, str]]:
    chance = Random(0)
    systems = [" ".join(chance.choices(_VOCABULARY.split(), k=_WORDS)) for _ in range(_SYSTEM_PROMPTS)]
    requests = [(system, f"What about order {n}?") for system in systems for n in range(_QUESTIONS)]
    chance.shuffle(requests)
    return requests


def _measured(policy: list[str] | str) -> _Figures:
    """Each policy gets new servers, and the same requests."""
    with ExitStack() as stack, ThreadPoolExecutor(_CLIENTS) as clients:
        servers = [stack.enter_context(LlamaServer()) for _ in range(_SERVERS)]
        addresses = [each.address for each in servers]
        if isinstance(policy, str):
            envoy = stack.enter_context(Envoy(None, servers=addresses, fallback=policy))
        else:
            router = stack.enter_context(routing(*policy, servers=servers))
            envoy = stack.enter_context(Envoy(router.grpc_port, servers=addresses))
        answers = list(clients.map(lambda request: chat(envoy, *request), _requests()))
    assert all(each.is_whole for each in answers), answers
    cached, waits = sum(each.cached_tokens for each in answers), [each.first_token_seconds for each in answers]
    hit_rate = cached / (cached + sum(each.read_tokens for each in answers))
    return _Figures(hit_rate, statistics.fmean(waits), statistics.median(waits))


def main() -> bool:
    print(f"{_SERVERS} servers, {_CLIENTS} clients, {_SYSTEM_PROMPTS} system prompts with {_QUESTIONS} questions each")
    found = {}
    for name, policy in _POLICIES.items():
        hit_rate, mean, median = found[name] = _measured(policy)
        print(f"{name:24}{hit_rate:5.0%} cached; first token: mean {mean:.2f} s, median {median:.2f} s", flush=True)
    ours, *envoys = (found[name] for name in ("our default", "round robin", "least request"))
    hits = ours.hit_rate / max(each.hit_rate for each in envoys)
    wait = ours.mean_seconds / min(each.mean_seconds for each in envoys)
    met = [target("hit rate against Envoy's best", hits, at_least=1), target("and the mean wait", wait, at_most=1)]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
