"""The replica autoscaler as a process under the chart's role, on the real control plane with a real Prometheus."""

import json
import time
from contextlib import ExitStack

import pytest

from gpuledger.connect.prometheus import Prometheus
from gpuledger.replicas.queries import Queries, Windows
from gpuledger.telemetry.series import NO_ENDPOINT
from gpuledger.telemetry.servers import FAILED, SENT
from tests import builders as b
from tests.control_plane.admin import wait_for
from tests.control_plane.chart import as_installed
from tests.control_plane.envoy import Envoy
from tests.control_plane.model_pods import ModelPods, Refusals, external_metrics
from tests.control_plane.model_server import ModelServer
from tests.control_plane.processes import free_port
from tests.control_plane.prometheus import prometheus, scraping
from tests.control_plane.relay import relay
from tests.control_plane.stand_in import series
from tests.needs import fetched
from tests.replicas import builders as r
from tests.router.builders import queueing, routing
from tests.serving import serving

QUICK = ("--interval=300ms", "--peak-window=2s", "--rate-window=5s", "--scale-down-delay=2s", "--wake-interval=100ms")
NODE = b.node("n1", {b.GPU: 8})


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def pods(admin, stack):
    return stack.enter_context(ModelPods(admin, a=0.6))


@pytest.fixture
def start_prometheus(stack, tmp_path):
    return lambda **options: stack.enter_context(prometheus(fetched("prometheus"), tmp_path / "prometheus", **options))


@pytest.fixture
def autoscaler(plane, admin):
    def start(*words, apply=True, **options):
        kubeconfig = as_installed(plane, "scale-replicas", apply=apply)
        words = "--kubeconfig", kubeconfig, "--leader-elect-lease-duration=3s", *QUICK, *["--apply"] * apply, *words
        return serving(*words, command="scale-replicas", **options)

    return start


def count(admin, made):
    return admin.get(made)["spec"]["replicas"]


def settles(admin, made, replicas):
    def phases():
        return [pod["status"]["phase"] for pod in admin.list("Pod") if pod["metadata"].get("labels") == labels(pod)]

    def labels(pod):
        return pod["metadata"].get("labels", {}) | {"app": made["metadata"]["name"]}

    wait_for(lambda: count(admin, made) == replicas and phases() == ["Running"] * replicas, f"{replicas} replicas")


def row_of(controller):
    reply = controller.ask("/api/v1/plan")
    return next(iter(reply.json().get("variants", [])), {})


def passes(controller, seconds):
    """Wait for that long, and for some passes however slow the machine is."""

    def done():
        samples = controller.metrics().get("gpuledger_controller_pass_seconds", [])
        return sum(each.value for each in samples if each.name.endswith("_count"))

    first, deadline = done(), time.monotonic() + seconds
    wait_for(lambda: time.monotonic() > deadline and done() >= first + 3, "some passes")


def for_hpas(controller):
    return {name: samples for name, samples in controller.metrics().items() if name.startswith("wva_")}


def test_it_grows_as_far_as_gpus_can_be_placed_shrinks_to_zero_and_wakes(
    admin, pods, stack, start_prometheus, autoscaler
):
    """Of 9 cards a stranger has one. The other 8 are 3 + 4 + 1, which is room for three replicas of two cards."""
    cards = {"n1": 4, "n2": 4, "n3": 1}
    admin.create(*map(b.node, cards), *(b.resource_slice(name, b.gpus(each)) for name, each in cards.items()))
    admin.create(b.nvidia_class(), b.template("one", b.ask(1)), b.template("two", b.ask(2)))
    admin.create(stranger := b.pod("stranger", None, templates=["one"], nodeSelector={"kubernetes.io/hostname": "n1"}))
    wait_for(lambda: admin.get(stranger)["status"]["phase"] == "Running", "the stranger")
    admin.create(made := r.variant("a", 1, gpus=0, templates=["two"]))
    router = stack.enter_context(Refusals())
    server = start_prometheus(**scraping(federated=[pods.address], router=[router.address]))
    with autoscaler("--prometheus", server.url, "--scale-to-zero", "--quiet-period=2s") as controller:
        pods.demand["a"] = 6
        settles(admin, made, 3)
        wait_for(lambda: (row := row_of(controller))["limited"] and row["ready"] == 3, "the limit")
        passes(controller, 1)
        assert admin.get(made)["metadata"]["generation"] <= 3
        assert {pod["status"]["phase"] for pod in admin.list("Pod")} == {"Running"}
        assert "no node has 2 suitable GPUs free" in row_of(controller)["reason"]
        (desired,) = for_hpas(controller)["wva_desired_replicas"]
        assert (desired.value, desired.labels["variant_name"], desired.labels["namespace"]) == (3, "a", "ml")
        pods.demand["a"] = 0.3
        settles(admin, made, 1)
        pods.demand["a"] = 0
        settles(admin, made, 0)
        passes(controller, 1)
        assert count(admin, made) == 0
        router.requests, pods.demand["a"] = 1, 0.3
        settles(admin, made, 1)
    reasons = {event["reason"] for event in admin.list("Event") if event["involvedObject"]["kind"] == "Deployment"}
    assert reasons >= {"ScaledUp", "ResourceConstrained", "ScaledDown", "ScaledToZero"}
    assert "FailedScheduling" not in {event["reason"] for event in admin.list("Event") if "stranger" not in str(event)}


def test_an_outage_a_restart_and_a_new_leader_change_no_count(admin, pods, stack, start_prometheus, autoscaler):
    made, asleep, router = r.variant("a", 3, model="m"), r.variant("asleep", 0), stack.enter_context(Refusals())
    pods.demand["a"], router.requests = 1.8, 40
    admin.create(NODE, made, asleep)
    settles(admin, made, 3)
    server = start_prometheus(**scraping(federated=[pods.address], router=[router.address]))
    wait_for(lambda: len(server.query("vllm:kv_cache_usage_perc == 0.6")) == 3, "the first scrapes")
    words = "--prometheus", server.url, "--scale-to-zero", "--quiet-period=1s"
    with autoscaler(*words) as first:
        wait_for(lambda: for_hpas(first) and row_of(first)["utilization"], "the leader's metrics")
        with autoscaler(*words) as second:
            server.stop()
            pods.demand["a"] = 0
            wait_for(lambda: "cannot read Prometheus" in first.log, "the outage")
            passes(first, 3)
            assert [each.value for each in for_hpas(first)["wva_desired_replicas"]] == [3, 0]
            assert not for_hpas(second)
            first.process.kill()
            assert [each.value for each in wait_for(lambda: for_hpas(second), "a leader")["wva_desired_replicas"]] == [
                3,
                0,
            ]
            pods.demand["a"] = 1.8
            server.start()
            wait_for(lambda: row_of(second)["utilization"], "the metrics to come back")
            passes(second, 2)
    with autoscaler(*words) as third:
        wait_for(lambda: for_hpas(third), "the third to lead")
        passes(third, 3)
    assert [admin.get(each)["metadata"]["generation"] for each in (made, asleep)] == [1, 1]
    stored = admin.get(b.resource("v1", "ConfigMap", "gpuledger-scale-replicas", "kube-system"))["data"]
    assert [name for name, _ in json.loads(stored["capacities.json"])["capacities"]] == ["ml/a"]


def test_advice_scrapes_pods_and_follows_settings_but_writes_and_exports_nothing(admin, pods, autoscaler):
    admin.create(NODE, made := r.variant("a", 1, kind="StatefulSet", port=pods.pod_port))
    with autoscaler("--scrape=direct", apply=False) as advisor:
        wait_for(lambda: row_of(advisor).get("utilization") == 0.75, "the pod's page")
        assert row_of(advisor)["target"] == 1
        admin.create(r.saturation_config(namespace="ml", default="kvCacheThreshold: 0.5"))
        wait_for(lambda: "adding 1" in advisor.log, "the advice")
        passes(advisor, 1)
        assert advisor.log.count("adding 1") == 1
        assert advisor.metrics()["gpuledger_replicas_target"][0].value == 2
        assert not for_hpas(advisor)
    assert count(admin, made) == 1
    assert not [event for event in admin.list("Event") if "gpuledger" in str(event["source"])]


def test_a_real_hpa_follows_the_metric_and_only_the_step_from_zero_is_written(
    admin, pods, stack, start_prometheus, autoscaler
):
    router = stack.enter_context(Refusals())
    metadata = {"labels": {"app": "router"}, "annotations": {"prometheus.io/port": str(router.port)}}
    status = {"podIP": router.host, "conditions": [{"type": "Ready", "status": "True"}]}
    admin.create(
        NODE, made := r.workload("a", 0, port=pods.pod_port), b.pod("router", metadata=metadata, status=status)
    )
    admin.create(hpa := r.hpa("a", r.managed()))
    address, pods.demand["a"] = f"127.0.0.1:{free_port()}", 1.8
    server = start_prometheus(**scraping(autoscaler=[address]))
    with autoscaler("--scrape=direct", "--router-pods=ml:app=router", listen=address) as controller:
        wait_for(lambda: for_hpas(controller), "the first plan")
        router.requests = 1
        wait_for(lambda: row_of(controller)["desired"] == 3, "the model to wake and want more")
        passes(controller, 1)
        assert count(admin, made) == 1
        with external_metrics(admin, server):
            # A change spares the wait for the HPA controller's next round.
            admin.delete(hpa)
            admin.create(hpa)
            settles(admin, made, 3)
    assert admin.get(hpa)["status"]["desiredReplicas"] == 3


def test_a_request_for_a_model_at_zero_waits_wakes_it_and_is_served(plane, admin, pods, autoscaler):
    admin.create(NODE, made := r.variant("a", 0, port=pods.pod_port))
    pool = ["--endpoint-selector=app=a", f"--endpoint-target-ports={pods.pod_port}", "--pool-namespace=ml"]
    with (
        routing("--kubeconfig", as_installed(plane, "route"), *pool, "--config-text", queueing()) as router,
        Envoy(router.grpc_port) as envoy,
        autoscaler("--scrape=direct", "--metrics", f"{router.url}/metrics") as controller,
    ):
        wait_for(lambda: for_hpas(controller), "the first plan")
        assert count(admin, made) == 0
        assert envoy.complete().status == 200
        assert count(admin, made) == 1


def test_it_does_not_apply_beside_upstreams_controller(admin, autoscaler):
    labels = {"app.kubernetes.io/name": "workload-variant-autoscaler"}
    admin.create(NODE, b.pod("wva", metadata={"labels": labels}))
    with autoscaler("--scrape=direct") as refused:
        assert refused.process.wait(60) == 2
        assert "llm-d's autoscaler runs as the pod ml/wva" in refused.log


def test_one_look_through_the_api_servers_proxy(plane, admin, live):
    admin.create(NODE, made := r.variant("a", 1))
    settles(admin, made, 1)
    page = ModelServer(kv_usage=0.75).page().encode()
    with relay(plane, lambda path: (200, page, {}) if ":8000/proxy/metrics" in path else None) as kubeconfig:
        plan = live("scale-replicas", "--once", "--scrape=proxy", kubeconfig=kubeconfig)
    assert (plan["warnings"], plan["variants"][0]["target"]) == ([], 2)


def test_queries(start_prometheus):
    """Each model's counter has another history. Every name and value is one that could break out of a query."""
    odd, now, server = 'x"} or vector(1) # \\ é', time.time() // 1 - 10, start_prometheus()
    escaped = odd.replace("\\", "\\\\").replace('"', '\\"')

    def scrapes(name, labels, values, instance="i"):
        """One every 30 seconds until now. None is no sample."""
        target, ages = {"job": odd, "instance": instance, "cluster": odd}, range(30 * len(values) - 30, -1, -30)
        pairs = zip(ages, values, strict=True)
        return [(series(name, labels, value), [now - age], target) for age, value in pairs if value is not None]

    gap, history = [None] * 20, []
    counters = {
        "steady": ([7] * 24, [1] * 24),
        escaped: ([7] * 23 + [8], [1] * 24),
        "born": ([None] * 23 + [1], [1] * 24),
        "born at a new router": ([None, 1], [1, 1]),
        "back after an outage": ([7, 7, *gap, 7, 7], [1, 1, *gap, 1, 1]),
        "back after failed scrapes": ([7, 7, *gap, 7, 7], [1, 1, *[0] * 20, 1, 1]),
    }
    for at, (model, (values, ups)) in enumerate(counters.items()):
        history += scrapes(NO_ENDPOINT, {"pool_namespace": "ml", "model_name": model}, values, str(at))
        history += scrapes("up", {}, ups, str(at))
    figures = {
        "token_usage": [0.9, 0.9, 0.2, 0.5, 0.3],
        "num_queue_reqs": [0, 0, 8, 8, 6],
        "prompt_tokens_histogram_sum": [10**6 + 9000 * at for at in range(5)],
        "generation_tokens_histogram_sum": [3000 * at for at in range(5)],
        "prompt_tokens_histogram_count": [10 * at for at in range(5)],
        "inter_token_latency_seconds_sum": [60 * at for at in range(5)],
        "inter_token_latency_seconds_count": [3000 * at for at in range(5)],
    }
    for name, labels in ((SENT, {}), *((FAILED, {"error_code": each}) for each in ("ServiceUnavailable", "Internal"))):
        history += scrapes(name, {"namespace": "ml", "model_name": "busy", **labels}, [0, 30, 60, 360])
    for name, values in figures.items():
        history += scrapes(f"sglang:{name}", {"namespace": "ml", "pod": "fresh"}, values)
        history += scrapes(f"sglang:{name}", {"namespace": "ml", "pod": "stale"}, values + [None] * 5)
    history.append((series("sglang:token_usage", {"namespace": "ml", "pod": "far"}, 1), [now], {"cluster": "other"}))
    server.backfill(*history)
    client = Prometheus(server.url, token_file=None, ca_file=None, timeout_seconds=30)
    queries = Queries(client, {"cluster": odd}, Windows(peak=61, rate=121, max_age=120))
    backlogs = queries.backlogs(now)
    assert backlogs.pop(("ml", "busy")) == (0, 0, 0, 20)
    assert {model.name for model in backlogs} == {odd, "born", "born at a new router"}
    ((pod, reading),) = queries.servers(now).items()
    assert (pod.name, reading.kv_usage, reading.waiting, reading.least_waiting) == ("fresh", 0.5, 8, 6)
    assert (reading.prompt_tokens, reading.tokens_per_second) == pytest.approx((900, 400), rel=0.02)
    assert reading.token_seconds == pytest.approx(0.02)


def test_a_replica_that_is_younger_than_the_window_shows_no_limit(start_prometheus):
    """Prometheus spreads what it served over the whole window, however little of that the replica was there for."""
    now, server, history = time.time() // 1 - 10, start_prometheus(), []
    for pod, seconds in (("old", 120), ("young", 15)):
        replica = ModelServer(waiting=9, labels={"namespace": "ml", "pod": pod})
        for age in range(seconds, -1, -15):
            history.append((replica.page(), [now - age], {}))
            replica.finish(150)
    server.backfill(*history)
    client = Prometheus(server.url, token_file=None, ca_file=None, timeout_seconds=30)
    found = Queries(client, {}, Windows()).servers(now)
    old, young = found["ml", "old"], found["ml", "young"]
    assert (old.least_waiting, old.tokens_per_second, old.token_seconds) == pytest.approx((9, 12_000, 0.02))
    assert (young.least_waiting, young.tokens_per_second, young.token_seconds) == (0, pytest.approx(3000), None)


@pytest.mark.shared
def test_upstreams_own_kinds(admin, upstream, stack, autoscaler):
    names = "llmd.ai_variantautoscalings", "leaderworkerset.x-k8s.io_leaderworkersets"
    crds = [crd for name in names for crd in upstream(f"crds/{name}.yaml")]
    admin.install(*crds)
    stack.callback(admin.uninstall, *crds)
    made = b.leader_worker_set(0, 2, b.pod_template({b.GPU: 4}))
    admin.create(NODE, made, declared := r.variant_autoscaling("v", target="lws", kind="LeaderWorkerSet"))
    version, router = admin.get(declared)["metadata"]["resourceVersion"], stack.enter_context(Refusals())
    with autoscaler("--metrics", f"{router.url}/metrics") as controller:
        wait_for(lambda: for_hpas(controller), "the first plan")
        router.requests = 1
        wait_for(lambda: count(admin, made) == 1, "the group")
        assert row_of(controller)["gpusPerReplica"] == 8
    assert admin.get(declared)["metadata"]["resourceVersion"] == version
