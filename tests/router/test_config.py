"""A config that would not work is refused by name, before anything else is read."""

import pytest

from gpuledger.errors import InputError
from gpuledger.router.config import parse_config_text
from gpuledger.router.pages import Timing
from tests.router.builders import config, gpu_filter, gpu_scorer, plugin

SOURCE = "dcgm-data-source"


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
            config("token-producer", "pd-profile-handler"),
            "no plugin type token-producer, pd-profile-handler; the types",
        ),
        (config("queue-scorer", "queue-scorer"), "two plugins are named queue-scorer"),
        (config(plugin("queue-scorer", depth=3)), "plugin queue-scorer: the field depth"),
        (config(schedulingProfile=[profile("x")]), "the field schedulingProfile is unknown"),
        (config(schedulingProfiles=[profile("ghost")]), "no plugin is named ghost"),
        (config(schedulingProfiles=[profile("prefill"), profile("decode")]), "2: prefill, decode"),
        (config("random-picker", "max-score-picker"), "only one picker"),
        (config(featureGates=["flowControl"]), "feature gate flowControl"),
        (config(flowControl={"maxBytes": "1Gi"}), "flowControl.maxBytes"),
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
    assert [(name, weight) for name, _, weight in read.scorers] == [("queue-scorer", 0.5)]
    assert (type(read.picker).__name__, read.filters, read.prefix) == ("WeightedRandomPicker", [], None)
    assert (read.metrics_source.port, read.metrics_source.insecure_skip_verify) == (8002, False)
    assert Timing().period_seconds(read.metrics_source) == pytest.approx(60.05)
    assert (read.detector.kv_cache_util_threshold, read.reads_bodies) == (0.5, False)
