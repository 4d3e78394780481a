"""From files and pages to a printed plan."""

import json

import pytest

from gpuledger.replicas.pages import Pages
from gpuledger.replicas.queries import Windows
from gpuledger.telemetry.series import NO_ENDPOINT
from gpuledger.telemetry.servers import FAILED, SENT
from tests.control_plane.model_server import ModelServer
from tests.control_plane.stand_in import series
from tests.replicas import builders as r
from tests.replicas.cluster import NODE

NOW, NOW_SECONDS = "2026-01-01T00:00:00Z", 1767225600
POD = {"namespace": "ml", "pod": "a-0"}
SGLANG = {
    "sglang:token_usage": 0.7,
    "sglang:num_queue_reqs": 2,
    "sglang:max_total_num_tokens": 100_000,
    "sglang:prompt_tokens_histogram_sum": 5000,
    "sglang:prompt_tokens_histogram_count": 5,
    "sglang:generation_tokens_histogram_sum": 1000,
    "sglang:generation_tokens_histogram_count": 5,
}
VLLM = ModelServer(kv_usage=0.7, waiting=2, blocks=6250, engines=2, labels=POD)
VLLM.finish(5)


def page(figures, labels=POD):
    return "".join(series(name, labels, value) for name, value in figures.items())


@pytest.fixture
def plan(run, save):
    def run_plan(text, *words, objects=None):
        pod = r.replica("a", "a-0", status={"podIP": "127.0.0.9"})
        files = "-f", save([NODE, *(objects or [r.variant("a", 1), pod])]), "--metrics", save(text, "page.prom")
        result = run("scale-replicas", *files, "--now", NOW, "-o", "json", *words)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return run_plan


@pytest.mark.parametrize(
    "text",
    [
        VLLM.page(),
        VLLM.page().replace("vllm:", "vllm_"),
        VLLM.page().replace("kv_cache_usage", "gpu_cache_usage"),
        VLLM.page() + page({"vllm:gpu_cache_usage_perc": 0.99}),
        VLLM.page().replace("\n", "\r\n").encode("utf-16"),
        page(SGLANG),
        page(SGLANG).replace("sglang:", "sglang_"),
        page(
            SGLANG, {"namespace": "monitoring", "pod": "collector", "exported_namespace": "ml", "exported_pod": "a-0"}
        ),
        page(SGLANG, {"instance": "127.0.0.9:8000"}),
    ],
    ids=range(9),
)
def test_every_spelling_reads_the_same(plan, text):
    (row,) = plan(text)["variants"]
    assert (row["utilization"], row["target"], row["kvTokens"]) == ((70_000 + 2 * 1200) / 80_000, 2, 100_000)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (page(SGLANG).replace("\n", f" {(NOW_SECONDS - 301) * 1000}\n"), "has no sample from within 300 s of now"),
        (page(dict.fromkeys(SGLANG, "NaN")), "has no sample"),
        (page(SGLANG, {}), "it needs namespace and pod labels"),
        ("up 1\n", "has no metric of a model server"),
    ],
)
def test_a_page_that_is_of_no_use_says_why(plan, text, warning):
    result = plan(text)
    assert (result["variants"][0]["target"], result["variants"][0]["utilization"]) == (1, None)
    assert warning in result["warnings"][0]


@pytest.mark.parametrize(
    ("name", "labels", "target"),
    [
        (NO_ENDPOINT, {"pool_namespace": "ml", "model_name": "llama", "namespace": "gpuledger"}, 1),
        (NO_ENDPOINT, {"pool_namespace": "other", "model_name": "llama"}, 0),
        ("llm_d_epp_flow_control_queue_size", {"model_name": "llama", "namespace": "ml"}, 1),
        ("inference_extension_flow_control_queue_size", {"model_name": "alias", "target_model_name": "llama"}, 1),
        ("inference_extension_flow_control_queue_size", {"model_name": "llama", "target_model_name": "other"}, 0),
    ],
)
def test_either_router_wakes_a_model(plan, name, labels, target):
    assert plan(page({name: 3}, labels), objects=[r.variant("a", 0)])["variants"][0]["target"] == target
    assert plan(page({name: 0}, labels), objects=[r.variant("a", 0)])["variants"][0]["target"] == 0


def test_a_queue_under_both_its_names_and_two_scrape_jobs_counts_once(plan):
    queues = dict.fromkeys(("llm_d_epp_flow_control_queue_size", "inference_extension_flow_control_queue_size"), 10)
    text = page(SGLANG) + "".join(page(queues, {"model_name": "llama", "job": job}) for job in "ab")
    assert "84,400 tokens" in plan(text)["variants"][0]["reason"]


def test_a_routers_counts_become_the_rate_of_requests_that_it_was_offered(save):
    path = save("", "page.prom")
    pages = Pages([str(path)], Windows(), is_only_look=False)

    def read(now, sent, shed):
        labels, errors = (
            {"namespace": "ml", "target_model_name": "llama"},
            {"ResourceExhausted": shed, "BadRequest": now},
        )
        lines = [page({FAILED: count}, labels | {"error_code": code}) for code, count in errors.items()]
        path.write_text(page({SENT: sent}, labels) + "".join(lines))
        return [each.offered for each in pages.read([], lambda: now).backlogs.values()]

    assert [read(0, 1000, 0), read(15, 1030, 15), read(16, 1033, 15), read(30, 28, 15)] == [[], [3], [3], [2]]
    assert read(500, 9000, 15) == []


def test_pages_read_again_and_again_give_windows(save):
    path, server = save("", "page.prom"), ModelServer(labels=POD, kv_usage=0.9, waiting=9, prompt_tokens=9000)
    pages = Pages([str(path)], Windows(peak=30, rate=60), is_only_look=False)

    def read(now, refused=None):
        server.finish(15)
        counter = page({NO_ENDPOINT: refused}, {"pool_namespace": "ml", "model_name": "llama"}) if refused else ""
        path.write_text(server.page() + counter)
        readings = pages.read([], lambda: now)
        return readings.servers["ml", "a-0"], bool(readings.backlogs)

    assert read(0, 40)[1] is False
    server.kv_usage, server.waiting, server.prompt_tokens = 0.1, 7, 1000
    reading, is_wanted = read(15, 41)
    assert (reading.kv_usage, reading.least_waiting, reading.tokens_per_second, is_wanted) == (0.9, 7, 1200, True)
    assert (reading.token_seconds, reading.waiting, reading.waiting_now) == (pytest.approx(0.02), 9, 7)
    reading, is_wanted = read(50, 41)
    assert (reading.kv_usage, reading.prompt_tokens, is_wanted) == (0.1, 1000, False)
    assert [read(60)[1], read(70, 1)[1]] == [False, True]
    path.unlink()
    assert pages.read([], lambda: 80).complete is False


def test_text_from_the_cluster_stays_text(run, save):
    cluster = save([NODE, r.variant("a", 0, model="=cmd()\x1b[2J")])
    assert "\x1b" not in run("scale-replicas", "-f", cluster, "-o", "wide").stdout
    assert ",=cmd" not in run("scale-replicas", "-f", cluster, "-o", "csv").stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--apply"], "does not go with -f"),
        (["--scrape", "direct"], "with -f nothing is scraped"),
        (["--metrics", "absent.prom"], "absent.prom"),
        (["--prometheus-label", 'a"}=b'], "is not a label and its value"),
        (["--router-pods", "app=router"], "is not a namespace and a selector"),
        (["--scale-down-delay", "soon"], "is not a length of time"),
        (["--config-namespace", "../x"], "is not a name"),
    ],
)
def test_bad_usage(run, save, words, cause):
    result = run("scale-replicas", "-f", save([NODE]), *words)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
