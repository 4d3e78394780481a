"""Configs as llm-d's earlier releases wrote them."""

import pytest

from gpuledger.router.profiles import PREFILL_HEADER
from tests.router.builders import config, plugin, profiles, router_of
from tests.router.test_plugins import ROLE, send, tokens

DECIDER = plugin("prefix-based-pd-decider", nonCachedTokens=100)


@pytest.mark.parametrize(
    "parameters, more, expected",
    [
        ({}, [], [True, True, True]),
        ({"threshold": 0, "hashBlockSize": 5, "primaryPort": 0}, [DECIDER], [True, True, True]),
        ({"threshold": 256}, [], [False, True, False]),
        ({"threshold": 252}, [], [True, True, False]),
        ({}, [DECIDER], [False, True, False]),
        ({"deciderPluginName": "all"}, [DECIDER, plugin("always-disagg-pd-decider", "all")], [True, True, True]),
    ],
)
def test_which_prompts_a_pd_profile_handler_sends_to_prefill(parameters, more, expected):
    handler = plugin("pd-profile-handler", prefillProfile="read", **parameters)
    stages = profiles(decode=["decode-filter"], read=["prefill-filter"])
    text = config(handler, "decode-filter", "prefill-filter", *more, featureGates=["prepareDataPlugins"], **stages)
    router = router_of(text, {ROLE: "decode"}, {ROLE: "prefill"})
    sent = [send(router, tokens("a", count)).cycle.request_headers for count in (63, 128, 128)]
    assert [each.get(PREFILL_HEADER) == "127.0.1.2:8000" for each in sent] == expected


def test_scorers_that_describe_an_index_have_one_each():
    small = plugin("prefix-cache-scorer", "small", autoTune=False, lruCapacityPerServer=1)
    short = plugin("prefix-cache-scorer", "short", maxPrefixBlocksToMatch=2)
    router = router_of(config(small, short, plugin("prefix-cache-scorer", "plain")), {})
    send(router, tokens("a", 192))
    assert send(router, tokens("a", 256)).parts == [[0.25], [1], [0.75]]
    assert router.config.warnings == []
