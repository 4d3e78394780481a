"""Plugins that go by a request's prompt, session or stages, in a router with no server in front."""

import json
from collections import Counter

import pytest

from gpuledger.router.decide import Denial
from gpuledger.router.endpoints import Load
from gpuledger.router.media import with_media
from gpuledger.router.plugins import InferenceRequest
from gpuledger.router.profiles import ENCODERS_HEADER, KV_SOURCE_HEADER, PREFILL_HEADER, RANK_HEADER
from gpuledger.router.prompts import with_body
from gpuledger.telemetry.scanner import scan
from tests.router.builders import config, plugin, profiles, router_of

ROLE, REVISION = "llm-d.ai/role", "disaggregatedset.x-k8s.io/revision"
AFFINITY, HANDLER, ALWAYS = "prefix-cache-affinity-filter", "disagg-profile-handler", "always-disagg-pd-decider"
THREE = ({}, {}, {})


def send(router, prompt=b"", to=None, now=0, **fields):
    subset = None if to is None else frozenset([router.endpoints[to].address])
    return router.route(InferenceRequest("llama", prompt, subset=subset, **fields), now)


def tokens(letter, count):
    return letter.encode() * 4 * count


def place(router, routing):
    return router.endpoints.index(routing.picks[0])


def load(router, at, **figures):
    router.endpoints[at].load = Load(**figures, read_at=0, good_until=2)


def with_images(router, *urls, kind="image_url", **headers):
    parts = [{"type": "text", "text": "What is it?"}, *({"type": kind, kind: {"url": url}} for url in urls)]
    body = json.dumps({"model": "llama", "messages": [{"role": "user", "content": parts}]}).encode()
    request = with_body(InferenceRequest(headers=headers), body, strict=True)
    return with_media(request, body, router.config.tokens.estimate)


def staged(*more, labels=("decode", "prefill"), steps=(), **handler):
    names = ("decode", "prefill", "encode")
    stages = profiles(**{name: [f"{name}-filter", *steps] for name in names})
    text = config(plugin(HANDLER, **handler), *(f"{name}-filter" for name in names), *more, **stages)
    return router_of(text, *({ROLE: each} if isinstance(each, str) else each for each in labels))


def test_a_prompt_stays_with_its_cache_until_the_wait_there_is_too_long():
    router = router_of(config(plugin(AFFINITY, peakPrefillThroughput=1000, maxTTFTPenaltyMs=2000)), *THREE)
    router.finish(send(router, tokens("a", 640), 1))
    assert len(send(router, tokens("a", 640) + tokens("b", 128)).eligible) == 1
    assert router.endpoints[1].in_flight_tokens == 128
    assert len(send(router, tokens("a", 640) + tokens("c", 192), 0).eligible) == 1
    router = router_of(config(plugin(AFFINITY, peakPrefillThroughput=1000, maxTTFTPenaltyMs=2000)), *THREE)
    first = send(router, tokens("a", 2048), 1)
    router.finish_prompt(first)
    assert len(send(router, tokens("a", 2048)).eligible) == 1
    send(router, tokens("z", 2048), 1)
    assert len(send(router, tokens("a", 2048)).eligible) == 3


def test_a_match_under_the_threshold_holds_nothing():
    router = router_of(config(AFFINITY), *THREE)
    send(router, tokens("a", 640), 1)
    assert len(send(router, tokens("a", 640) + tokens("b", 192)).eligible) == 3


def test_affinity_gives_way_where_the_cache_is_on_a_saturated_endpoint():
    router = router_of(config(AFFINITY, "token-load-scorer"), {}, {})
    send(router, tokens("a", 640), 0)
    load(router, 0, waiting=100, kv_usage=0.99)
    assert {place(router, send(router, tokens("a", 640))) for _ in range(20)} == {1}


def test_token_load_counts_what_is_in_flight_and_what_is_not_cached():
    producer = plugin("inflight-load-producer", addEstimatedOutputTokens=True, maxEstimatedOutputTokens=100)
    scorer = plugin("token-load-scorer", queueThresholdTokens=1000)
    router = router_of(config(scorer, producer, "approx-prefix-cache-producer"), *THREE)
    first, second = send(router, tokens("a", 256), 0), send(router, tokens("b", 200), 1)
    router.finish_prompt(first)
    third = send(router, tokens("a", 320))
    assert third.scores == pytest.approx([1 - 0.1 - 0.064, 1 - 0.3 - 0.32, 1 - 0.32])
    for each in (first, second, third):
        router.finish(each)
    assert [(each.in_flight, each.in_flight_tokens) for each in router.endpoints] == [(0, 0)] * 3


def test_cold_prompts_take_turns_and_a_warm_one_does_not():
    router = router_of(config("no-hit-lru-scorer"), *THREE)
    assert [place(router, send(router, tokens(letter, 64))) for letter in "abcd"] == [0, 1, 2, 0]
    assert send(router, tokens("a", 64)).scores == [0.5] * 3


def test_two_indexes_keep_as_much_as_each_is_told():
    producers = [plugin("approx-prefix-cache-producer", f"tier{n}", lruCapacityPerServer=n) for n in (2, 9)]
    scorers = [plugin("prefix-cache-scorer", f"s{n}", prefixMatchInfoProducerName=f"tier{n}") for n in (2, 9)]
    router = router_of(config(*producers, *scorers), {})
    for letter in "ab":
        send(router, tokens(letter, 128))
    assert send(router, tokens("a", 128)).parts == [[0], [1]]


def test_a_peer_with_more_of_the_prompt_is_named_as_the_source():
    router = router_of(config(plugin("p2p-source-producer", minCachedTokenDelta=128)), *THREE)
    send(router, tokens("a", 128), 0)
    send(router, tokens("a", 64), 1)
    assert send(router, tokens("a", 128), 2).cycle.request_headers == {KV_SOURCE_HEADER: router.endpoints[0].address}
    assert send(router, tokens("a", 128), 1).cycle.request_headers == {}


def test_a_burst_of_one_prompt_stays_together_up_to_its_limit_and_for_its_window():
    router = router_of(config(plugin("burst-prefix-cache-producer", maxPerReplica=2), "prefix-cache-scorer"), *THREE)
    send(router, tokens("a", 128), 1)
    assert send(router, tokens("a", 64) + tokens("b", 64), 0).scores == [0]
    assert [send(router, tokens("a", 128)).scores for _ in range(2)] == [[0, 1, 0], [0, 0, 0]]
    assert send(router, tokens("a", 64) + tokens("b", 64), now=0.2).scores == [0, 0, 0]


def test_bursts_that_share_a_start_stay_together_within_a_fair_share():
    router = router_of(
        config(plugin("burst-prefix-cache-producer", minColocateBlocks=1), "prefix-cache-scorer"), *THREE
    )
    send(router, tokens("a", 64) + tokens("b", 64), 1)
    assert [send(router, tokens("a", 64) + tokens(each, 64)).scores for each in "cd"] == [[0, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize("kind", ["scorer", "filter"])
def test_a_session_token_leads_back_to_its_endpoint(kind):
    router = router_of(config(f"session-affinity-{kind}"), *THREE)
    token = send(router, to=2).cycle.response_headers
    assert token == {"x-session-token": "bWwvcDItcmFuay0w"}
    assert {place(router, send(router, headers=token)) for _ in range(10)} == {2}
    assert len(send(router, headers={"x-session-token": "nonsense"}).eligible) == 3


@pytest.mark.parametrize(
    "source, header", [({"header": "X-Chat"}, "x-chat"), ({"attribute": "agent-identity"}, "session-id")]
)
def test_a_session_id_is_remembered_until_it_expires(source, header):
    scorer = plugin("session-affinity-scorer", strategy="session_id", sessionIdConfig={"sources": [source]})
    router = router_of(config(scorer), *THREE)
    send(router, to=1, headers={header: "one"})
    assert header in router.config.headers
    assert send(router, headers={header: "two"}).scores == [0, 0, 0]
    assert send(router, now=300, headers={header: "one"}).scores == [0, 1, 0]
    assert send(router, now=601, headers={header: "one"}).scores == [0, 0, 0]


def test_a_header_can_ask_for_a_label():
    router = router_of(
        config(plugin("header-label-affinity-scorer", headerName="X-Slice", labelKey="s")), {"s": "a"}, {}
    )
    assert [send(router, headers=each).scores for each in ({"x-slice": "a"}, {})] == [[1, 0], [0, 0]]


def test_context_lengths():
    ranges = [{"llm-d.ai/context-length-range": each} for each in ("0-1000", "2000-12000", "junk")]
    scores = send(router_of(config("context-length-aware"), *ranges, {}), tokens("a", 2000)).scores
    assert scores == pytest.approx([0.15, 0.3 + 0.7 * (0.35 + 0.3), 0, 0.5])
    router = router_of(config(plugin("context-length-aware", enableFiltering=True)), *ranges, {})
    assert [each.endpoint for each in send(router, tokens("a", 1000)).eligible] == router.endpoints[::3]


def test_caps_on_load():
    caps = [{"metric": "waiting-queue", "maxValue": 2}, {"metric": "active-requests", "maxValue": 0}]
    router = router_of(config(plugin("utilization-filter", conditions=caps)), *THREE)
    load(router, 0, waiting=3)
    load(router, 1, waiting=2)
    assert (place(router, send(router)), send(router).refusal) == (1, Denial.FILTERED)


def test_low_priority_is_shed_more_often_as_the_pool_fills():
    router = router_of(config("probabilistic-admitter"), {})
    for usage, share in ((0.04, 0), (0.24, 0.73), (0.3, 1)):
        load(router, 0, kv_usage=usage)
        shed = sum(send(router, priority=-1).refusal is Denial.SHED for _ in range(1000))
        assert shed / 1000 == pytest.approx(share, abs=0.04)
        assert send(router).picks


def test_an_image_counts_as_its_tokens_and_not_as_its_bytes():
    video = {"frames": {"sampled": {"sampleFPS": 2, "temporalPatchSize": 2}}, "maxVideoTokens": 5000}
    estimate = {"image": {"defaultResolution": {"width": 1280, "height": 720}}, "video": video}
    router = router_of(config(plugin("token-producer", estimate=estimate), "token-load-scorer"), {})
    text = with_images(router).tokens
    assert with_images(router, "data:" + "A" * 500_000).tokens - text == pytest.approx(900, abs=2)
    assert with_images(router, "a").prompt != with_images(router, "b").prompt
    for seconds, expected in (("junk", 2250), ("4", 900), ("600", 5000)):
        request = with_images(router, "a", kind="video_url", **{"x-llm-d-video-duration-seconds": seconds})
        assert request.tokens - text == pytest.approx(expected, abs=2)
    assert with_images(router, *map(str, range(3000))).tokens < 400_000


def test_an_image_goes_where_it_was_encoded():
    producer = plugin("mm-embeddings-cache-producer", cacheSizeInMBPerServer=4)
    router = router_of(config(producer, "mm-embeddings-cache-scorer"), {}, {})
    for url in "abc":
        send(router, to=1, media=with_images(router, url).media)
    assert router.route(with_images(router, "a", "b", "c", "d"), 0).scores == [0, 0.5]


def test_prefill_is_a_stage_of_its_own_only_for_what_the_decoder_lacks():
    decider = plugin("prefix-based-pd-decider", "d", nonCachedTokens=100)
    router = staged(decider, deciders={"prefill": "d"})
    decode, prefill = router.endpoints
    routing = send(router, tokens("a", 128))
    assert (routing.picks, routing.cycle.request_headers) == ([decode], {PREFILL_HEADER: prefill.address})
    assert (decode.in_flight, prefill.in_flight, router.in_flight) == (1, 1, 1)
    router.finish_stages(routing)
    assert (decode.in_flight, prefill.in_flight, prefill.in_flight_tokens) == (1, 0, 0)
    assert send(router, tokens("a", 128) + tokens("b", 99)).cycle.request_headers == {}
    assert send(router, tokens("c", 99)).cycle.request_headers == {}


def test_with_no_prefill_server_the_decoder_does_both_and_with_no_decoder_the_model_is_asleep():
    assert send(staged(ALWAYS, labels=["decode"], deciderPluginName=ALWAYS)).cycle.request_headers == {}
    router = staged(ALWAYS, labels=["prefill"], deciderPluginName=ALWAYS)
    assert (send(router).refusal, router.unserved.counts["llama"]) == (Denial.NO_ENDPOINT, 1)


def test_only_a_request_with_media_has_an_encoder():
    decider = "always-disagg-multimodal-decider"
    router = staged(decider, labels=["decode", "encode"], deciders={"encode": decider})
    assert router.route(with_images(router), 0).cycle.request_headers == {}
    assert router.route(with_images(router, "a"), 0).cycle.request_headers == {ENCODERS_HEADER: "127.0.1.2:8000"}


@pytest.mark.parametrize("kind", ["filter", "scorer"])
@pytest.mark.parametrize("first, second", [("decode", "prefill"), ("prefill", "decode")])
def test_the_second_stage_is_near_the_first(kind, first, second):
    host, near = "kubernetes.io/hostname", f"topology-affinity-{kind}"
    labels = [{ROLE: first, host: "n1"}, {ROLE: second, host: "n2"}, {ROLE: second, host: "n1"}, {ROLE: second}]
    handler = {"deciderPluginName": ALWAYS} if first == "decode" else {"stageOrder": "prefill-first"}
    router = staged(ALWAYS, near, labels=labels, steps=[near], **handler)
    assert {send(router).cycle.picks[second][0] for _ in range(10)} == {router.endpoints[2]}


@pytest.mark.parametrize("mode, share", [("max-role", 0.25), ("sum", 1 / 3)])
def test_both_stages_are_of_one_revision_that_has_both(mode, share):
    pods = [("a", "prefill"), *[("a", "decode")] * 3, ("b", "prefill"), ("b", "decode"), ("c", "decode")]
    labels = [{REVISION: r, ROLE: role, "disaggregatedset.x-k8s.io/role": role, "set": "x"} for r, role in pods]
    screener = plugin(
        "disaggregatedset-rollout-screener",
        scope={"labelSelector": "set=x"},
        revisionGating={"mode": mode, "requiredRoles": ["prefill", "decode"]},
        headerSelectors=[{"headerName": "x-revision", "labelKey": REVISION, "mode": "strict"}],
    )
    router = staged(ALWAYS, screener, labels=labels, deciderPluginName=ALWAYS)
    cycles = [send(router).cycle for _ in range(1000)]
    pairs = Counter(tuple(e.member.labels[REVISION] for e in (c.prefill, c.destinations[0])) for c in cycles)
    assert set(pairs) == {("a", "a"), ("b", "b")}
    assert pairs["b", "b"] / 1000 == pytest.approx(share, abs=0.04)
    assert send(router, headers={"x-revision": "b"}).cycle.response_headers == {"x-revision": "b"}
    assert send(router, headers={"x-revision": "c"}).refusal is Denial.NO_ENDPOINT


@pytest.mark.parametrize(
    "handler, header, unread",
    [
        ("header-profile-handler", "x-llm-d-epp-profile", "epp-phase"),
        ("header-profile-handler", "epp-profile", "epp-phase"),
        (plugin("header-profile-handler", headerName="Stage"), "stage", "x-llm-d-epp-profile"),
        ("header-phase-profile-handler", "epp-phase", "epp-profile"),
    ],
)
def test_a_header_chooses_the_profile(handler, header, unread):
    stages = profiles(decode=["decode-filter"], prefill=["prefill-filter"])
    text = config(handler, "decode-filter", "prefill-filter", **stages)
    router = router_of(text, {ROLE: "decode"}, {ROLE: "prefill"})
    assert [place(router, send(router, headers=each)) for each in ({unread: "prefill"}, {header: "prefill"})] == [0, 1]
    assert header in router.config.headers
    assert send(router, headers={header: "encode"}).refusal is Denial.UNKNOWN_PROFILE


def test_a_rank_is_reached_through_its_pods_first_port():
    router = router_of(config(plugin("data-parallel-profile-handler", primaryPort=7000)), {})
    routing = send(router)
    assert router.config.handler.addresses(routing.picks) == ["127.0.1.1:7000"]
    assert routing.cycle.request_headers == {RANK_HEADER: "127.0.1.1:8000"}


def test_with_both_limits_at_0_the_whole_prompt_is_matched():
    producer = plugin("approx-prefix-cache-producer", maxPrefixTokensToMatch=0, maxPrefixBlocksToMatch=0)
    router = router_of(config(producer, "prefix-cache-scorer"), {})
    send(router, tokens("a", 2**18))
    assert send(router, tokens("a", 2**19)).scores == [0.5]


def test_the_uncached_part_of_a_prompt_is_multiplied_by_the_load():
    router = router_of(config("lmetric-scorer"), *THREE)
    assert send(router, tokens("a", 192), 0).scores == [1]
    send(router, to=1)
    assert send(router, tokens("a", 256)).scores == pytest.approx([1, 0, 2 / 3])


@pytest.mark.parametrize("policy, expected", [("saturated", [1, 0.7]), ("ignore", [0, 0.4])])
def test_what_an_endpoint_with_no_fresh_reading_adds_to_saturation(policy, expected):
    router = router_of(config(plugin("utilization-detector", stalenessPolicy=policy)), {}, {})
    unread = router.saturation(0)["decode"]
    load(router, 0, waiting=2)
    assert [unread, router.saturation(0)["decode"]] == pytest.approx(expected)


def test_tokenspeeds_metrics_are_read():
    reader = router_of(config(plugin("core-metrics-extractor", defaultEngine="tokenspeed"))).config.load_reader
    page = "tokenspeed:num_requests_waiting 3\ntokenspeed:num_requests_running 7\ntokenspeed:kv_cache_usage_perc 0.5\n"
    samples = list(scan(page, reader.names.__contains__))
    found = reader.read(lambda name: [each for each in samples if each.name == name], {}, 0, 2)
    assert (found.waiting, found.running, found.kv_usage) == (3, 7, 0.5)
