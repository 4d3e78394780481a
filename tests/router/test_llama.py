"""Streamed chat through a real Envoy and the router to real llama-server processes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.control_plane.admin import wait_for
from tests.control_plane.envoy import Envoy
from tests.control_plane.llama import LlamaServer, chat
from tests.router.builders import config, figure, plugin, routing

pytestmark = pytest.mark.opt_in

SETTINGS = config("prefix-cache-scorer", "active-request-scorer", plugin("max-score-picker", maxNumOfEndpoints=2))


def test_a_real_model_answers_from_its_cache_and_a_killed_server_fails_no_request_that_had_not_begun():
    with (
        LlamaServer() as one,
        LlamaServer() as other,
        routing("--config-text", SETTINGS, servers=[one, other]) as router,
        Envoy(
            router.grpc_port, servers=[one.address, other.address], response_body_mode="FULL_DUPLEX_STREAMED"
        ) as envoy,
        ThreadPoolExecutor(4) as clients,
    ):
        wait_for(lambda: [row["waiting"] for row in router.api("route")["endpoints"]] == [0, 0], "their metrics")
        system = "You are a teacher of geography, and your answers are short. " * 8
        first, second = (chat(envoy, system, f"What is the capital of {each}?", 12) for each in ("France", "Italy"))
        assert ("Paris" in first.text, "Rome" in second.text) == (True, True)
        assert (first.cached_tokens, second.cached_tokens > 100) == (0, True)

        asked = [clients.submit(chat, envoy, "Be brief.", f"Say {n}.") for n in range(24)]
        asked[3].result()
        wait_for(lambda: figure(router, "endpoint_in_flight_requests", target_pod=one.address), "it to have a request")
        one.kill()
        answers = [each.result() for each in asked]
    assert {each.status for each in answers} == {200}
    # Only a stream that the killed server had begun can be cut off.
    assert sum(not each.is_whole for each in answers) <= 4
    assert all(each.is_whole for each in answers[-8:])
