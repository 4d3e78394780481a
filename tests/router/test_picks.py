"""What depends on earlier requests or on chance."""

import json
from collections import Counter

import pytest

from gpuledger.router.config import parse_config_text
from gpuledger.router.decide import Denial
from gpuledger.router.endpoints import GpuLoad, Load, PoolMembers, listed_member
from gpuledger.router.plugins import InferenceRequest
from gpuledger.router.prompts import with_body
from gpuledger.router.state import MAX_MODELS, Router, Unserved
from tests.router.builders import config, plugin

MEMBERS = [listed_member(f"127.0.1.{n}:8000") for n in (1, 2, 3)]
BLOCK = 256


def router_with(*plugins, loads=()):
    router = Router(parse_config_text(config(*plugins), ""), seed=1)
    router.follow(PoolMembers(MEMBERS))
    for endpoint, figures in zip(router.endpoints, loads, strict=False):
        endpoint.load = Load(**figures, read_at=0, good_until=2)
    return router


def send(router, prompt, to=None, model="llama", **fields):
    subset = None if to is None else frozenset([MEMBERS[to].address])
    return router.route(InferenceRequest(model, prompt, subset=subset, **fields), 0)


def blocks(letters):
    return b"".join(letter.encode() * BLOCK for letter in letters)


def shares(router, count=3000):
    picks = Counter(send(router, b"").picks[0] for _ in range(count))
    return [picks[each] / count for each in router.endpoints]


@pytest.mark.parametrize(
    "picker, expected",
    [("max-score", [0.5, 0.5, 0]), ("random", [1 / 3] * 3), ("weighted-random", [0.4, 0.4, 0.2])],
)
def test_pickers(picker, expected):
    loads = [{"kv_usage": used} for used in (0.2, 0.2, 0.6)]
    router = router_with("kv-cache-utilization-scorer", f"{picker}-picker", loads=loads)
    assert shares(router) == pytest.approx(expected, abs=0.03)


def test_a_weighted_pick_takes_a_score_of_0_only_if_all_are():
    plugins = ("kv-cache-utilization-scorer", "weighted-random-picker")
    assert shares(router_with(*plugins, loads=[{"kv_usage": 0.79}]), 200) == [1, 0, 0]
    assert shares(router_with(*plugins)) == pytest.approx([1 / 3] * 3, abs=0.03)


@pytest.mark.parametrize("picker", ["max-score", "random", "weighted-random"])
@pytest.mark.parametrize("load", [{"waiting": 5}, {"kv_usage": 0.8}])
def test_a_saturated_endpoint_keeps_its_score_and_is_passed_over(picker, load):
    router = router_with("prefix-cache-scorer", f"{picker}-picker", loads=[load, {"waiting": 4}, load])
    send(router, blocks("ab"), 0)
    assert send(router, blocks("ab")).scores == [1, 0, 0]
    assert {send(router, blocks("ab")).picks[0] for _ in range(100)} == {router.endpoints[1]}


def test_where_all_are_saturated_the_score_decides():
    router = router_with("queue-scorer", loads=[{"waiting": n} for n in (9, 6, 7)])
    assert shares(router, 20) == [0, 1, 0]


@pytest.mark.parametrize("count", [1, 2])
def test_a_tie_goes_to_the_endpoint_with_the_fewest_requests(count):
    router = router_with(plugin("max-score-picker", maxNumOfEndpoints=count))
    assert shares(router, 30) == [1 / 3] * 3


def test_active_requests():
    router = router_with(plugin("active-request-scorer", idleThreshold=1, maxBusyScore=0.5))
    for to in (0, 1, 1, 2, 2, 2, 2):
        send(router, b"", to)
    assert send(router, b"").scores == [1, 0.25, 0]


def test_a_prefix_scores_by_the_blocks_that_lead_it():
    router = router_with("prefix-cache-scorer")
    send(router, blocks("abcX"), 0)
    send(router, blocks("aXcd"), 1)
    send(router, blocks("abcd"), 2, model="mistral")
    send(router, blocks("abcd"), 2, cache_salt=b"private")
    assert send(router, blocks("abcd") + b"tail").scores == [0.75, 0.25, 0]


@pytest.mark.parametrize("shared", [64, 65, 127, 333, 1023, 1500, 2048])
def test_a_long_match_is_at_most_3_percent_short(shared):
    router = router_with("prefix-cache-scorer")
    send(router, blocks("a" * shared + "b" * (2048 - shared)), 0)
    assert 0.97 * shared <= send(router, blocks("a" * 2048)).scores[0] * 2048 <= shared


def test_the_length_of_a_match_can_count():
    router = router_with(plugin("prefix-cache-scorer", matchLengthWeight=0.5, matchLengthScaleTokens=256))
    send(router, blocks("ab"), 0)
    assert send(router, blocks("abcdefgh")).scores[0] == 0.5 * 0.25 + 0.5 * 0.5**2


@pytest.mark.parametrize(
    "settings, load",
    [({"lruCapacityPerServer": 6}, {}), ({}, {"cache_tokens": 6 * 64}), ({"maxPrefixTokensToMatch": 64 * 4}, {})],
)
def test_a_full_cache_forgets_the_oldest_prompt_from_its_end(settings, load):
    router = router_with("prefix-cache-scorer", plugin("approx-prefix-cache-producer", **settings), loads=[load])
    send(router, blocks("abcd"), 0)
    send(router, blocks("wxyz"), 0)
    is_capped = "maxPrefixTokensToMatch" in settings
    assert send(router, blocks("abcdefgh")).scores[0] == (1 if is_capped else 0.25)


def test_a_server_that_was_unready_has_an_empty_cache_and_keeps_its_count():
    router = router_with("prefix-cache-scorer")
    send(router, blocks("ab"), 0)
    router.follow(PoolMembers([MEMBERS[0]._replace(trouble="not Ready")]))
    router.follow(PoolMembers(MEMBERS))
    assert router.endpoints[0].in_flight == 1
    assert send(router, blocks("ab")).scores == [0, 0, 0]


def test_a_later_turn_of_a_chat_extends_the_prompt_of_an_earlier_one():
    def prompt(*turns, **fields):
        body = {**fields, "messages": [{"role": "user", "content": turn} for turn in turns], "model": "llama"}
        return with_body(InferenceRequest(), json.dumps(body | {"system": "Be brief."}).encode(), strict=True).prompt

    assert prompt("one", "two", temperature=1).startswith(prompt("one", seed=4)[:-1])
    assert prompt("one").startswith(b'"Be brief."')


@pytest.mark.parametrize(
    "loads, now, is_shed",
    [
        ([{"waiting": 5}, {"kv_usage": 0.8}, {"waiting": 5}], 0, True),
        ([{"waiting": 4}, {"kv_usage": 0.8}, {"waiting": 5}], 0, False),
        ([{"waiting": 15}, {"waiting": 0}, {"waiting": 0}], 0, True),
        ([{"waiting": 0}] * 3, 0.3, True),
    ],
)
def test_shedding(loads, now, is_shed):
    router = router_with(loads=loads)
    assert (router.route(InferenceRequest(priority=-1), now).refusal is Denial.SHED) == is_shed
    assert router.route(InferenceRequest(), now).picks


def test_a_report_of_a_failed_gpu_expires_like_any_other():
    router = router_with()
    for endpoint in router.endpoints:
        endpoint.gpu = GpuLoad(failed=True, read_at=0, good_until=3)
    assert router.route(InferenceRequest(), 3).refusal is Denial.NO_ENDPOINT
    assert router.route(InferenceRequest(), 4).picks


def test_clients_cannot_fill_the_count_of_unserved_models():
    unserved = Unserved(["given"])
    for name in ("", "x" * 300, "a\nb", *map(str, range(1000))):
        unserved.count(name, 0)
    unserved.trust(["scraped", "0"])
    for name in ("given", "scraped", "1"):
        unserved.count(name, 1800)
    assert len(unserved.counts) == MAX_MODELS + 3
    assert sum(unserved.counts.values()) == 1006
    unserved.count("late", 3601)
    assert unserved.counts == {"given": 1, "(other)": 803, "0": 1, "1": 2, "scraped": 1, "late": 1}
