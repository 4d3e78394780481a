"""Which server is asked for a request's tokens, and what it is sent."""

import asyncio
import json
import threading

import pytest

from gpuledger.cluster.meta import Ref
from gpuledger.router.endpoints import PoolMember, PoolMembers
from gpuledger.router.kv_index import packed
from gpuledger.router.plugins import InferenceRequest
from gpuledger.router.rendering import Renderer
from tests.control_plane.stand_in import StandIn
from tests.router.builders import config, plugin, router_of


class RenderServer(StandIn):
    """Its one token is its port. With no status, it does not answer."""

    def __init__(self, status=200):
        super().__init__()
        self.status, self.asked, self.released = status, [], threading.Event()

    @property
    def tokens(self):
        return packed([self.member().port])

    def member(self, **fields):
        host, port = self.address.split(":")
        return PoolMember(Ref("ml", port), host, int(port))._replace(**fields)

    def post(self, exchange):
        self.asked.append((exchange.path, json.loads(exchange.body())))
        if self.status:
            exchange.answer(json.dumps({"token_ids": [self.member().port]}).encode(), self.status)
        else:
            self.released.wait(60)


def rendered(members, times=1, path="/v1/completions", body=None, **vllm):
    async def run():
        renderer = Renderer(router, router.config.tokens.server, "")
        request, text = InferenceRequest(prompt=b"bytes", headers={":path": path}), json.dumps(body or {}).encode()
        try:
            return [(await renderer.tokenized(request, text)).prompt for _ in range(times)]
        finally:
            await renderer.close()

    router = router_of(config(plugin("token-producer", vllm={"endpointDiscovery": {}} | vllm), "prefix-cache-scorer"))
    router.follow(PoolMembers(members))
    return asyncio.run(run())


def test_the_ready_servers_take_turns():
    with RenderServer() as one, RenderServer() as other, RenderServer() as unready:
        found = rendered([one.member(), other.member(), unready.member(trouble="not ready")], 4)
    assert found in ([one.tokens, other.tokens] * 2, [other.tokens, one.tokens] * 2)
    assert rendered([]) == [b"bytes"]


def test_a_rule_gives_the_pods_and_the_port_of_their_first_rank():
    with RenderServer() as prefill, RenderServer() as decode:
        rule = {"selector": {"matchLabels": {"role": "prefill"}}, "basePort": prefill.member().port - 2}
        members = [prefill.member(port=8002, rank=2, labels={"role": "prefill"}), decode.member()]
        assert rendered(members, 2, endpointDiscovery={"portRules": [rule]}) == [prefill.tokens] * 2


@pytest.mark.parametrize("status, is_retried", [(503, True), (429, True), (None, True), (400, False)])
def test_one_more_server_is_asked_unless_the_request_is_at_fault(status, is_retried):
    with RenderServer(status) as failing, RenderServer() as sound:
        found = rendered(
            [failing.member(), sound.member()], 2, timeout="60s", endpointDiscovery={"attemptTimeout": "2s"}
        )
        failing.released.set()
    assert (set(found), len(failing.asked)) == ({sound.tokens} if is_retried else {sound.tokens, b"bytes"}, 1)


def test_the_timeout_covers_all_attempts():
    with RenderServer(None) as one, RenderServer(None) as other:
        assert rendered([one.member(), other.member()], timeout="100ms") == [b"bytes"]
        one.released.set()
        other.released.set()
    assert len(one.asked + other.asked) <= 1


@pytest.mark.parametrize(
    "path, setting, body, changes",
    [
        ("/v1/messages", {"messagesRenderMode": "native"}, {"max_tokens": 9}, {}),
        ("/v1/responses", {"prefillOnly": True}, {}, {"max_output_tokens": 1}),
        ("/v1/completions", {"prefillOnly": True}, {"min_tokens": 5}, {"max_tokens": 1, "min_tokens": 0}),
        ("/v1/completions", {"prefillOnly": True}, {"max_tokens": 9, "truncate_prompt_tokens": -1}, {}),
        ("/v1/chat/completions", {"omitMMKwargs": True}, {}, {"mm_payload": "none", "return_mm_kwargs": False}),
    ],
)
def test_what_the_renderer_is_sent(path, setting, body, changes):
    with RenderServer() as server:
        assert rendered([server.member()], path=path, body=body, **setting) == [server.tokens]
    assert server.asked == [(f"{path}/render", body | changes)]
