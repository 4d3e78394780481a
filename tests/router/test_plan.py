"""Filters, scorers and readings, through `route -f`."""

import json
import subprocess
import sys
from datetime import datetime

import pytest

from tests.builders import A100, GPU, claim, gpu, gpus, mig, node, nvidia_class, resource_slice, taint
from tests.control_plane.stand_in import series
from tests.router.builders import (
    config,
    dcgm,
    gpu_filter,
    gpu_scorer,
    of_pod,
    plugin,
    pool,
    profiles,
    rewrite,
    server_pod,
    vllm,
)

NOW = "2026-01-15T08:30:00Z"
SOURCE = "dcgm-data-source"


def pods(*names, **fields):
    return [server_pod(name, f"127.0.1.{at + 1}", **fields) for at, name in enumerate(names)]


def ago(seconds):
    return int((datetime.fromisoformat(NOW).timestamp() - seconds) * 1000)


def stamped(page, seconds):
    return page.replace("\n", f" {ago(seconds)}\n")


@pytest.fixture
def route(run, save):
    def plan(page, *plugins, objects=None, words=(), output="json", **sections):
        objects = [pool(), *pods("a", "b", "c")] if objects is None else objects
        settings = ["--config", save(config(*plugins, **sections), "config.yaml")] if plugins else []
        files = ["-f", save(objects), "--metrics", save(page or "# empty\n", "page.prom"), *settings]
        return run("route", "--pool", "ml/llama", *files, "--now", NOW, "-o", output, *words)

    return plan


def column(result, name="score"):
    assert result.stdout, result.stderr
    return [row[name] for row in json.loads(result.stdout)["endpoints"]]


LOADS = vllm("a", 10, 1, 0.2) + vllm("b", 4, 5, 0.5) + vllm("c", 2, 3, 0.9)


@pytest.mark.parametrize(
    "plugins, scores",
    [
        ((), [1.6, 2.5, 2.2]),
        (["queue-scorer"], [0, 0.75, 1]),
        (["running-requests-size-scorer"], [1, 0, 0.5]),
        (["kv-cache-utilization-scorer"], [0.8, 0.5, 0.1]),
        ([plugin("load-aware-scorer", threshold=8)], [0, 0.25, 0.375]),
        (["active-request-scorer", "prefix-cache-scorer"], [1, 1, 1]),
        (["utilization-detector", "queue-scorer"], [None, 1, None]),
        ([plugin("utilization-detector", headroom=0.2), "queue-scorer"], [None, 0, 1]),
        ([plugin("utilization-detector", queueDepthThreshold=1), "queue-scorer"], [0, 0.75, 1]),
    ],
)
def test_scores(plugins, scores, route):
    assert column(route(LOADS, *plugins)) == scores


@pytest.mark.parametrize("kind", ["queue", "running-requests-size", "kv-cache-utilization", "load-aware"])
@pytest.mark.parametrize("of_c", ["", stamped(vllm("c"), 10), vllm("c", "NaN", -1, "+Inf")])
def test_an_endpoint_with_no_fresh_reading_gets_no_points(kind, of_c, route):
    result = route(vllm("a", 3, 3, 0.5) + stamped(vllm("b", 3, 3, 0.5), 1) + of_c, f"{kind}-scorer")
    a, b, c = column(result)
    assert a == b > c == 0
    assert "ml/c: no fresh reading of its model server" in result.stderr


def test_engines_add_up_and_repeated_series_do_not(route):
    page = vllm("a", 1, 2, 0.2, engine=0) + vllm("a", 3, 4, 0.6, engine=1) + vllm("a", 3, 4, 0.6, engine=1, job="twice")
    for rank in range(2):
        page += of_pod("b", "sglang_num_queue_reqs", 5, tp_rank=rank) + of_pod("b", "sglang:token_usage", 0.3)
    page += of_pod("c", "vllm:gpu_cache_usage_perc", 0.7)
    result = route(page)
    assert column(result, "waiting") == [4, 5, None]
    assert column(result, "running") == [6, None, None]
    assert column(result, "kvCacheUsage") == [0.4, 0.3, 0.7]


def test_an_engine_label_and_specs_of_ones_own(route):
    engine = {"name": "mine", "queuedRequestsSpec": 'jobs{state="queued", kind=llm}'}
    engine["customMetrics"] = [{"attributeKey": "heat", "metricSpec": "heat"}]
    scorer = plugin("endpoint-attribute-scorer", attributeKey="heat", algorithm={"type": "linear_higher_is_better"})
    objects = [pool(), *pods("a", "b", labels={"llm-d.ai/engine-type": "mine"})]
    objects.append(server_pod("c", labels={"inference.networking.k8s.io/engine-type": "triton-tensorrt-llm"}))
    page = vllm("a", 99) + of_pod("a", "jobs", 2, state="queued", kind="llm") + of_pod("a", "jobs", 7, state="done")
    page += of_pod("a", "heat", -4) + of_pod("b", "heat", 6)
    page += of_pod("c", "nv_trt_llm_request_metrics", 3, request_type="waiting")
    result = route(page, plugin("core-metrics-extractor", engineConfigs=[engine]), scorer, objects=objects)
    assert (column(result, "waiting"), column(result)) == ([2, None, 3], [0, 1, 0])


def test_lora(route):
    def lora(name, at, running, waiting=""):
        labels = {"running_lora_adapters": running, "waiting_lora_adapters": waiting, "max_lora": 2}
        return vllm(name) + of_pod(name, "vllm:lora_requests_info", at, **labels)

    page = (
        lora("a", 9, "x, sql")
        + lora("b", 9, "x")
        + lora("c", 9, "x", "sql")
        + lora("d", 9, "x,y")
        + lora("d", 1, "sql")
    )
    result = route(page, "lora-affinity-scorer", objects=[pool(), *pods(*"abcde")], words=["--model", "sql"])
    assert column(result) == [1, 0.8, 0.6, 0, 0]


BUSY = dcgm("a", 70) + dcgm("b", 20)


@pytest.mark.parametrize(
    "plugins, scores",
    [
        ([gpu_scorer()], [0.3, 0.8, 0]),
        ([gpu_scorer("linear_higher_is_better", fixedRange={"min": 0.3, "max": 0.5})], [1, 0, 0]),
        ([gpu_scorer(adaptiveRange={})], [0, 1, 0]),
        ([gpu_filter(0.7)], [0, 0, 0]),
        ([gpu_filter(0.7, "LessThan", onMissing="Fail")], [None, 0, None]),
        ([gpu_filter(0.7, "Equal", onMissing="Fail"), gpu_scorer(adaptiveRange={})], [1, None, None]),
        ([gpu_filter(0.1, onMissing="Fail", fallbackOnEmpty=True), gpu_scorer()], [0.3, 0.8, 0]),
    ],
)
def test_the_gpu_attribute(plugins, scores, route):
    assert column(route(BUSY, SOURCE, *plugins)) == scores


def test_no_endpoint_to_pick_exits_1(route):
    result = route(BUSY, SOURCE, gpu_filter(0.1, onMissing="Fail"), output="table")
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (1, "A request would get 429.")
    result = route("", objects=[pool()])
    assert (result.exit_code, json.loads(result.stdout)["pick"]) == (1, None)


def utilization(route, page, *objects):
    return column(route(page, SOURCE, gpu_scorer(), objects=[pool(), *objects]), "gpuUtilization")


@pytest.mark.parametrize(
    "page, expected",
    [
        (dcgm("a", 30) + dcgm("a", 60, UUID="GPU-2"), 0.6),
        (dcgm("a", 30) + dcgm("a", 99, namespace="staging", UUID="GPU-2") + dcgm("", 98), 0.3),
        (dcgm("a", 30) + dcgm("a", 99, Hostname="n2", UUID="GPU-2"), 0.3),
        (dcgm("exporter", 30, exported_namespace="ml", exported_pod="a"), 0.3),
        (dcgm("a", 0.4).replace("GPU_UTIL", "GPU_UTIL_RATIO"), 0.4),
        (of_pod("a", "amd_gpu_gfx_activity", 45, gpu_id=0, hostname="n1"), 0.45),
        (series("xpum_engine_ratio", {"pci_bdf": "0000:04:00.0", "kube_pod": "a", "kube_namespace": "ml"}, 0.25), 0.25),
        (stamped(dcgm("a", 30), 1), 0.3),
        (stamped(dcgm("a", 30), 30), None),
        (dcgm("a", 9223372036854775794), None),
        (dcgm("", 98), None),
        ("# TYPE DCGM_FI_DEV_GPU_UTIL untyped\n" + dcgm("a", 30), 0.3),
        ("# TYPE DCGM_FI_DEV_GPU_UTIL counter\n" + dcgm("a", 30), None),
    ],
)
def test_a_pod_has_the_highest_of_its_own_gpus(page, expected, route):
    nodes = [node(name, units={GPU: 4}) for name in ("n1", "n2")]
    assert utilization(route, page, *nodes, server_pod("a", limits={GPU: 2})) == [expected]


def with_claims(devices, **held):
    users = [each for name, device in held.items() for each in (server_pod(name, claims=[name]), claim(name, device))]
    return [node(), nvidia_class(), resource_slice(devices=devices), *users]


def test_the_ledger_says_whose_an_unlabelled_gpu_is(route):
    page = "".join(dcgm("", percent, UUID=f"GPU-{at}") for at, percent in enumerate((10, 20, 99)))
    assert utilization(route, page, *with_claims(gpus(3), a="gpu-1", b="gpu-0")) == [0.2, 0.1]


SLICES = [mig(0, "3g.20gb"), mig(0, "1g.5gb", 4), gpu(1, A100)]
SLICE_HOLDERS = {"a": SLICES[0]["name"], "b": SLICES[1]["name"], "c": "gpu-1"}
SLICE_PAGE = "".join(
    series(name, {"UUID": "GPU-0", "GPU_I_ID": at, "GPU_I_PROFILE": profile}, value)
    for at, (profile, busy) in enumerate({"3g.20gb": 0.7, "1g.5gb": 0.2}.items())
    for name, value in {"DCGM_FI_PROF_GR_ENGINE_ACTIVE": busy, "DCGM_FI_DEV_GPU_UTIL": 0}.items()
)


def test_a_mig_slice_has_its_own_activity(route):
    assert utilization(route, SLICE_PAGE, *with_claims(SLICES, **SLICE_HOLDERS)) == [0.7, 0.2, None]


@pytest.mark.parametrize("xid, eligible", [(79, [False, False, True]), (31, [True] * 3)])
def test_slices_fail_with_their_card(xid, eligible, route):
    page = SLICE_PAGE + series("DCGM_FI_DEV_XID_ERRORS", {"UUID": "GPU-0"}, xid)
    assert column(route(page, objects=[pool(), *with_claims(SLICES, **SLICE_HOLDERS)]), "eligible") == eligible


def test_a_gpu_that_its_driver_calls_failed(route):
    devices = [gpu(0, taints=[taint("gpu.nvidia.com/xid")]), gpu(1, taints=[taint("example.com/maintenance")])]
    result = route("", objects=[pool(), *with_claims(devices, a="gpu-0", b="gpu-1")])
    assert column(result, "reason") == ["its GPU has failed", ""]


@pytest.mark.parametrize(
    "kept, which",
    [
        ("abc", "decode-filter"),
        ("bd", "prefill-filter"),
        ("cd", plugin("by-label", label="llm-d.ai/role", validValues=["prefill"], allowsNoLabel=True)),
        ("a", plugin("label-selector-filter", matchLabels={"llm-d.ai/role": "decode"})),
        ("c", plugin("by-label-selector", matchExpressions=[{"key": "llm-d.ai/role", "operator": "DoesNotExist"}])),
    ],
)
def test_label_filters(kept, which, route):
    roles = {"a": "decode", "b": "both", "c": None, "d": "prefill"}
    objects = [pool(), *(server_pod(name, labels=role and {"llm-d.ai/role": role}) for name, role in roles.items())]
    assert column(route("", which, objects=objects), "eligible") == [name in kept for name in roles]


def test_which_pods_and_ports_are_endpoints(route):
    objects = [
        pool(ports=[8000, 8001]),
        server_pod("both", "fd00:0::1"),
        server_pod("narrow", metadata={"annotations": {"llm-d.ai/active-ports": "8001, 9000"}}),
        server_pod("off", "127.0.1.2", metadata={"annotations": {"inference.networking.k8s.io/active-ports": ""}}),
        *(
            server_pod(name, metadata={"annotations": {"llm-d.ai/active-ports": "8000"}} | metadata, **fields)
            for name, metadata, fields in (
                ("x-going", {"deletionTimestamp": NOW}, {}),
                ("x-named", {}, {"ip": "example.invalid"}),
                ("x-unready", {}, {"ready": False}),
            )
        ),
        server_pod("elsewhere", namespace="staging"),
        server_pod("ended", phase="Failed"),
        server_pod("other", labels={"app": "web"}),
    ]
    result = route(
        vllm("both", 1, instance="[fd00::1]:8000") + vllm("both", 2, instance="[fd00::1]:8001"), objects=objects
    )
    assert column(result, "address")[:3] == ["[fd00::1]:8000", "[fd00::1]:8001", "127.0.1.1:8001"]
    assert column(result, "waiting")[:2] == [1, 2]
    assert column(result, "reason") == ["", "", "", "being deleted", "no address", "not Ready"]


def test_a_pool_with_no_selector_has_no_pods(route):
    assert column(route("", objects=[pool(labels={}), *pods("a")])) == []


def test_the_fallback_list_is_in_order_of_score(route):
    loads = vllm("a", 4) + vllm("b", 3) + vllm("c", 2)
    plan = json.loads(route(loads, "queue-scorer", plugin("max-score-picker", maxNumOfEndpoints=2)).stdout)
    assert (plan["pick"], plan["destination"]) == ("ml/c", "127.0.1.3:8000,127.0.1.2:8000")


@pytest.mark.parametrize(
    "output, shown", [("csv", "ml/b,127.0.1.2:8000,true"), ("wide", "QUEUE-SCORER"), ("yaml", "pick:")]
)
def test_formats(output, shown, route):
    assert shown in route(LOADS, output=output).stdout


@pytest.mark.parametrize(
    "words, message",
    [
        (["--pool", "ml/lama"], "no InferencePool ml/lama, only ml/llama"),
        (["--pool", "a/b/c"], "not NAMESPACE/NAME"),
        (["--pool-namespace", "other"], "different namespaces"),
        (["--endpoint-selector", "a=b"], "give one of"),
        (["--endpoint-target-ports", "80"], "goes with"),
        (["--endpoint", "127.0.0.1:1"], "does not go with -f"),
        (["--objective", "batch"], "NAME=PRIORITY"),
        (["--max-body-size", "2Gi"], "up to 1Gi"),
        (["--config-text", "{"], "--config-text: line"),
    ],
)
def test_bad_flags(words, message, route):
    result = route("", words=words)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


def test_upstreams_flags_are_taken(route):
    words = ["--allow-experimental-plugins", "--secure-serving=false", "--zap-encoder", "json", "--v=4"]
    assert route(LOADS, words=[*words, "--pool-group", "inference.networking.k8s.io"]).exit_code == 0


def test_without_the_extra_a_plan_works_and_serving_says_what_to_install(save):
    script = "import sys; sys.modules.update(grpc=None, envoy=None, uvloop=None, httptools=None)\n"
    script += "import gpuledger.cli; gpuledger.cli.main()"

    def bare(*words):
        return subprocess.run([sys.executable, "-c", script, "route", *words], capture_output=True, text=True)

    assert "would go to ml/a" in bare("--pool=ml/llama", "-f", save([pool(), *pods("a")])).stdout
    served = bare("--endpoint=127.0.0.1:1")
    assert (served.returncode, "pip install '.[router]'" in served.stderr) == (2, True)


def test_a_saturated_pod_is_eligible_and_not_picked(route):
    page = vllm("a", 0, kv=0.8) + vllm("b", 4, kv=0.7) + vllm("c", 5)
    result = route(page, "queue-scorer")
    assert (column(result), column(result, "saturated")) == ([1, 0.2, 0], [True, False, True])
    assert json.loads(result.stdout)["pick"] == "ml/b"


def test_a_plan_shows_both_stages(route):
    roles = [server_pod(r, f"127.0.1.{n}", labels={"llm-d.ai/role": r}) for n, r in ((1, "decode"), (2, "prefill"))]
    handler = plugin("disagg-profile-handler", deciderPluginName="always-disagg-pd-decider")
    plugins = (handler, "always-disagg-pd-decider", "decode-filter", "prefill-filter")
    stages = profiles(decode=["decode-filter"], prefill=["prefill-filter"])
    result = route("", *plugins, objects=[pool(), *roles], output="table", **stages)
    assert "picked for prefill" in result.stdout
    assert "A request would go to ml/decode." in result.stdout


@pytest.mark.parametrize("asked, target", [("chat", "old"), ("code", "exact"), ("else", "any")])
def test_an_exact_rewrite_beats_one_for_all_and_then_the_oldest_wins(asked, target, route):
    rewrites = [
        rewrite("a", (["chat", "code"], {"exact": 1}), created="2026-01-02T00:00:00Z"),
        rewrite(
            "b", ([], {"any": 1}), (["chat"], {"old": 1}), (["chat"], {"later": 1}), created="2026-01-01T00:00:00Z"
        ),
        rewrite("c", (["else"], {"another pool's": 1}), of="mistral"),
    ]
    result = route("", objects=[pool(), *pods("a"), *rewrites], words=["--model", asked])
    assert json.loads(result.stdout)["targetModel"] == target


def test_llama_cpp(route):
    page = of_pod("a", "llamacpp:requests_deferred", 3) + of_pod("a", "llamacpp:requests_processing", 4)
    result = route(page, objects=[pool(), *pods("a")])
    assert [column(result, name) for name in ("waiting", "running", "kvCacheUsage")] == [[3], [4], [None]]
