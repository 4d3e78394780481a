"""A config that would not work is refused by name, before anything else is read."""

from pathlib import Path

import pytest

from gpuledger.errors import InputError
from gpuledger.router.config import parse_config_text
from gpuledger.router.pages import Timing
from gpuledger.router.plugin_types import TYPES
from tests.router.builders import config, gpu_filter, gpu_scorer, plugin, queueing

ROOT = Path(__file__).parents[2]
SOURCE, HANDLER = "dcgm-data-source", "disagg-profile-handler"
PRECISE = "precise-prefix-cache-producer", "prefix-cache-scorer"


def profile(*names):
    return {"name": names[0], "plugins": [{"pluginRef": name} for name in names]}


def feed(source, *extractors):
    return {"sources": [{"pluginRef": source, "extractors": [{"pluginRef": name} for name in extractors]}]}


@pytest.mark.parametrize(
    "text, message",
    [
        ("kind: ConfigMap\napiVersion: v1", "kind: EndpointPickerConfig"),
        (config().replace("v1alpha1", "v9"), "apiVersion: invalid enum value 'llm-d.ai/v9'"),
        (config("queue-scorr"), "no plugin type queue-scorr; did you mean queue-scorer?"),
        (
            config("latency-scorer", "file-discovery", dataLayer={"discovery": {"pluginRef": "file-discovery"}}),
            "no plugin type latency-scorer, file-discovery; the types",
        ),
        (config("queue-scorer", "queue-scorer"), "two plugins are named queue-scorer"),
        (config(plugin("queue-scorer", depth=3)), "plugin queue-scorer: the field depth"),
        (config(schedulingProfile=[profile("x")]), "the field schedulingProfile is unknown"),
        (config(schedulingProfiles=[profile("ghost")]), "no plugin is named ghost"),
        (config(schedulingProfiles=[profile("prefill"), profile("decode")]), "2 scheduling profiles, prefill, decode"),
        (config(schedulingProfiles=[profile("a"), profile("a")]), "have the same name"),
        (config("single-profile-handler", "header-profile-handler"), "only one profile handler"),
        (config(HANDLER), "plugin disagg-profile-handler: there is no scheduling profile decode"),
        (config(plugin(HANDLER, deciderPluginName="a", deciders={"encode": "b"})), "not both"),
        (config(plugin(HANDLER, deciderPluginName="a", stageOrder="prefill-first")), "takes no decider"),
        (config(plugin("prefix-cache-affinity-filter", ttftSource="latencyPredictor")), "'latencyPredictor'"),
        (config(plugin("session-affinity-scorer", encodedEndpointHeaderConfig={"header": "a\nb"})), "header"),
        (config("token-producer", *PRECISE), "needs real tokens"),
        (config(plugin("token-producer", vllm={"url": "render:8000"})), "must start with http"),
        (config(plugin(PRECISE[0], kvEventsConfig={"discoverPods": False})), "no event would come"),
        (config(plugin(PRECISE[0], indexerConfig={"kvBlockIndexConfig": {"redisConfig": {"a": 1}}})), "redisConfig"),
        (config(plugin("token-producer", vllm={"url": "http://a", "endpointDiscovery": {}})), "not both"),
        (config(plugin("token-producer", vllm={"messagesRenderMode": "legacy"})), "messagesRenderMode: invalid"),
        (config("tokenizer"), "no plugin type tokenizer; use a token-producer with `vllm.url`"),
        (config(plugin("pd-profile-handler", primaryPort=8000)), "plugin pd-profile-handler: primaryPort is not"),
        (config(plugin("pd-profile-handler", threshold=0, deciderPluginName="a")), "not both"),
        (config(plugin(PRECISE[1], autoTune=False, prefixMatchInfoProducerName="a")), "the field autoTune"),
        (config(featureGates=["prepareDataPlugins=false"]), "feature gate prepareDataPlugins=false"),
        (config("random-picker", "max-score-picker"), "only one picker"),
        (config(featureGates=["flowCtl"]), "feature gate flowCtl"),
        (queueing(maxBytes="lots"), "flowControl: 'lots'"),
        (queueing(defaultRequestTTL="-1s"), "not a length of time"),
        (queueing(priorityBands=[{"priority": 1}, {"priority": 1}]), "the same priority"),
        (queueing("queue-scorer", defaultPriorityBand={"fairnessPolicyRef": "queue-scorer"}), "not a fairness policy"),
        (config(featureGates=["flowControl"], dataLayer={"injectDefaults": False}), "needs a concurrency-detector"),
        (config("queue-scorer", saturationDetector={"pluginRef": "queue-scorer"}), "not a utilization-detector"),
        (config(plugin(SOURCE, scheme="ftp")), "plugin dcgm-data-source: scheme: invalid enum value 'ftp'"),
        (config(plugin(SOURCE, path="metrics")), "path 'metrics' must start with a slash"),
        (config(plugin(SOURCE, path="/a b")), "path '/a b'"),
        (config(plugin(SOURCE, path="")), "path ''"),
        (config(plugin(SOURCE, port=0, useNodeAddress=True)), "port: expected int >= 1"),
        (config(plugin("metrics-data-source", port=65536)), "port: expected int <= 65535"),
        (config(plugin(SOURCE, port="http")), "port: expected int"),
        (config(plugin(SOURCE, interval=5)), "interval '5' is not a length of time"),
        (config(SOURCE, dataLayer=feed(SOURCE)), "must have one extractor"),
        (config(SOURCE, "core-metrics-extractor", dataLayer=feed(SOURCE, "core-metrics-extractor")), "not a dcgm-extr"),
        (config(gpu_scorer()), "nothing produces the attribute GPUUtilization of dcgm-extractor; list a dcgm-data"),
        (config(SOURCE, gpu_scorer(), dataLayer={}), "nothing produces the attribute GPUUtilization"),
        (config(SOURCE, gpu_filter(producer="")), "write `producer: dcgm-extractor`"),
        (config(SOURCE, gpu_filter(attribute="GPUHeat")), "GPUHeat of dcgm-extractor; there are: GPUUtilization"),
        (config(SOURCE, gpu_filter(attribute="a/b", producer="")), "has a slash"),
        (config("queue-scorer", dataLayer={"injectDefaults": False}), "plugin queue-scorer: nothing produces"),
        (config(SOURCE, gpu_filter(operator="Below")), "the operator Below is none of"),
        (config(SOURCE, gpu_filter("NaN")), "threshold.value"),
        (config(SOURCE, gpu_scorer(fixedRange={"min": 1, "max": 1})), "min must be less than max"),
        (config(SOURCE, gpu_scorer(fixedRange={"max": 1}, adaptiveRange={})), "not both"),
        (config(plugin("core-metrics-extractor", defaultEngine="tgi")), "defaultEngine tgi"),
        (config(plugin("core-metrics-extractor", engineConfigs=[{"name": "x", "kvUsageSpec": "a{b"}])), "'a{b' is"),
        (config(plugin("prefix-cache-scorer", prefixMatchInfoProducerName="precise")), "no plugin is named precise"),
        (config(plugin("by-label", label="a")), "would keep no endpoint"),
        (config(plugin("label-selector-filter", matchExpressions=[{"key": "a", "operator": "In"}])), "In needs values"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(InputError) as caught:
        parse_config_text(text, "epp.yaml")
    assert str(caught.value).startswith("epp.yaml: ")
    assert message in str(caught.value)


def test_defaults_and_the_older_layout():
    text = """
    apiVersion: inference.networking.x-k8s.io/v1alpha1
    kind: EndpointPickerConfig
    featureGates: [flowControl=false]
    plugins:
      - {type: metrics-data-source, parameters: {port: 8002, insecureSkipVerify: no, interval: 1m0.03s}}
      - {type: weighted-random-picker, parameters: null}
      - {type: utilization-detector, name: full, parameters: {kvCacheUtilThreshold: .5}}
      - {type: queue-scorer}
      - {type: passthrough-parser}
    schedulingProfiles: [{name: default, plugins: [{pluginRef: queue-scorer, weight: 0.5}]}]
    saturationDetector: {pluginRef: full}
    parser: {pluginRef: passthrough-parser}
    """
    read = parse_config_text(text, "")
    filters, scorers, picker = read.profiles["default"]
    assert [(name, weight) for name, _, weight in scorers] == [("queue-scorer", 0.5)]
    assert (type(picker).__name__, filters, read.flow_control, read.warnings) == ("WeightedRandomPicker", [], None, [])
    assert (read.metrics_source.port, read.metrics_source.insecure_skip_verify) == (8002, False)
    assert Timing().period_seconds(read.metrics_source) == pytest.approx(60.05)
    assert (read.detector.kv_cache_util_threshold, read.reads_bodies) == (0.5, False)


@pytest.mark.parametrize(
    "text, words",
    [
        (config("queue-scorer", "decode-filter", schedulingProfiles=[profile("queue-scorer")]), "decode-filter has no"),
        (config("edf-ordering-policy"), "edf-ordering-policy has no effect"),
        (config("concurrency-detector", "queue-scorer", schedulingProfiles=[profile("queue-scorer")]), "concurrency-"),
        (config("disagg-headers-handler"), "disagg-headers-handler has no effect"),
        (config("queue-scorer", "token-producer"), "token-producer has no effect"),
        (config(flowControl={"maxRequests": 5}), "without `featureGates: [flowControl]`"),
        (config(HANDLER, schedulingProfiles=[{"name": "decode"}, {"name": "prefill"}]), "for the profile prefill"),
    ],
)
def test_what_is_written_and_has_no_effect_is_named(text, words):
    (warning,) = parse_config_text(text, "").warnings
    assert words in warning


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/route/[!e]*.yaml")), ids=lambda path: path.name)
def test_all_of_each_example_is_in_use(path):
    assert parse_config_text(path.read_text(), "").warnings == []


def test_the_manual_lists_every_type():
    manual = (ROOT / "docs/route-plugins.md").read_text()
    assert [name for name in TYPES if f"`{name}`" not in manual] == []
