"""What makes a variant, and what its settings are."""

import pytest

from gpuledger.cluster.gaps import Gap
from gpuledger.replicas.variants import Scope
from tests import builders as b
from tests.replicas import builders as r
from tests.replicas.cluster import FULL, LIGHT, NODE, STEADY, Cluster, load

APP = [NODE, r.workload("a", 2), r.replica("a", "a-0"), r.replica("a", "a-1")]
KEDAS_OWN = r.hpa("keda-hpa-a", r.managed(), target="a")
KEDAS_OWN["metadata"] |= b.owned_by("ScaledObject", "a")
FLOOD = load(0.5, 4, prompt_tokens=500_000, output_tokens=None)


@pytest.mark.parametrize(
    ("declared", "name", "scaled_by", "cost", "most"),
    [
        ([r.hpa("h", r.managed(cost=2), target="a", most=4)], "h", "hpa", 2, 4),
        ([r.scaled_object("a", r.managed(), maxReplicaCount=5), KEDAS_OWN], "a", "keda", 10, 5),
        ([r.variant_autoscaling("v", target="a", variantCost="3.0", maxReplicas=6)], "v", "gpuledger", 3, 6),
        ([r.variant_autoscaling("a"), r.hpa("h", target="a", most=3)], "a", "hpa", 10, 3),
        ([r.variant("a", 2, most=7)], "a", "gpuledger", 10, 7),
        ([r.variant("a", 2, most=7), r.hpa("h", r.managed(), target="a", most=8)], "h", "hpa", 10, 8),
    ],
)
def test_each_way_to_declare_one(declared, name, scaled_by, cost, most):
    cluster = Cluster(*APP, *declared).decide(FLOOD)
    assert [(row.name, row.scaled_by, row.cost, row.target) for row in cluster.plan.variants] == [
        (f"ml/{name}", scaled_by, cost, most)
    ]
    assert not cluster.warnings


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (r.hpa("x", r.managed(cost="1,5"), target="b"), "its cost '1,5' is not a number"),
        (r.hpa("x", r.managed(cost="-1"), target="b"), "its cost '-1'"),
        (r.hpa("x", r.managed(cost="1e999999"), target="b"), "its cost"),
        (r.hpa("x", r.managed(model=" "), target="b"), "lacks llm-d.ai/model-id"),
        (r.hpa("x", r.managed()), "Deployment ml/x, was not found"),
        (r.hpa("x", r.managed(), kind="Rollout"), "of the kind apps/v1 Rollout"),
        (r.hpa("x", r.managed(), target="a"), "VariantAutoscaling ml/a has the same target"),
        (r.hpa("a", r.managed(), target="b"), "VariantAutoscaling ml/a has the same name"),
        (r.variant("b", 1, least=3, most=2), "its minimum of 3 is above its maximum of 2"),
        (r.variant("b", 1, most="many"), "'many' is not a whole number"),
        (r.workload("b", 1) | {"metadata": {"name": "b", "namespace": "ml", "annotations": r.managed()}}, "needs the"),
    ],
)
def test_a_bad_one_is_named_and_does_not_stop_the_others(bad, cause):
    cluster = Cluster(*APP, r.workload("b", 1), r.variant_autoscaling("a"), bad).decide(FULL)
    assert cluster.targets == {"a": 3}
    assert cause in cluster.warnings


def test_scalers_that_would_not_follow_the_plan_are_pointed_out():
    on_cpu = r.hpa("a", r.managed())
    on_cpu["spec"]["metrics"] = [{"type": "Resource"}]
    assert "does not read wva_desired_replicas" in Cluster(*APP, on_cpu).decide().warnings
    lenient = r.scaled_object("a", r.managed(), triggers=[{"type": "prometheus"}])
    assert "set ignoreNullValues" in Cluster(*APP, lenient).decide().warnings


@pytest.mark.parametrize("analyzer", ["tokens", "percent"])
@pytest.mark.parametrize("loads", [FULL, LIGHT])
def test_a_paused_one_keeps_its_count(analyzer, loads):
    paused = r.scaled_object("a", r.managed() | {"autoscaling.keda.sh/paused": "true"})
    assert Cluster(*APP, paused, analyzer=analyzer).decide(loads).targets == {"a": 2}


def test_where_hpas_cannot_be_read_nobody_is_known_to_scale_it():
    cluster = Cluster(*APP, r.variant_autoscaling("a"), gaps=[Gap("refused", "HorizontalPodAutoscaler")])
    assert cluster.decide().rows["a"].scaled_by == "unknown"


@pytest.mark.parametrize(
    ("scope", "names"),
    [(Scope(), ["plain"]), (Scope(instance="blue"), ["labelled"]), (Scope("off"), ["excluded"]), (Scope("x"), [])],
)
def test_scope(scope, names):
    objects = (
        r.variant("plain", 0),
        r.variant("labelled", 0, labels={"wva.llmd.ai/controller-instance": "blue"}),
        r.variant("excluded", 0, namespace="off"),
        b.resource("v1", "Namespace", "off", metadata={"annotations": {"wva.llmd.ai/exclude": "true"}}),
    )
    assert list(Cluster(*objects, scope=scope).decide().rows) == names


DRA = [b.nvidia_class(extendedResourceName="example.com/card"), b.template("two", b.ask(2)), b.unallocated("all")]


@pytest.mark.parametrize("analyzer", ["tokens", "percent"])
@pytest.mark.parametrize(
    ("made", "each", "shared"),
    [
        (b.deployment(1, templates=["two"]), 2, 0),
        (b.deployment(1, {"example.com/card": 3}, kind="StatefulSet"), 3, 0),
        (b.deployment(1, {b.GPU: 1}, claims=["all"]), 1, 1),
        (b.leader_worker_set(1, 4, b.pod_template({b.GPU: 8})), 32, 0),
        (b.leader_worker_set(1, 3, b.pod_template(templates=["two"], claims=["all"]), b.pod_template()), 4, 1),
    ],
)
def test_gpus_per_replica(analyzer, made, each, shared):
    declared = r.variant_autoscaling("v", target=made["metadata"]["name"], kind=made["kind"])
    row = Cluster(*DRA, made, declared, analyzer=analyzer).decide().rows["v"]
    assert (row.gpus_per_replica, row.shared_gpus) == (each, shared)


@pytest.mark.parametrize(("plain", "each", "words"), [(2, 2, "only its plain requests"), (0, None, "are not known")])
def test_without_dra_objects_plain_requests_count_and_nothing_is_bought_on_a_guess(plain, each, words):
    gaps = [Gap("refused", "ResourceClaimTemplate")]
    cluster = Cluster(NODE, *r.serving("a", 1, gpus=plain, templates=["two"]), gaps=gaps).decide(FULL)
    assert (cluster.rows["a"].gpus_per_replica, cluster.targets, cluster.limited) == (each, {"a": 1}, ["a"])
    assert words in cluster.warnings
    assert "cannot tell" in cluster.rows["a"].reason


def test_a_plugins_variant_grows_although_dra_objects_cannot_be_read():
    gaps = [Gap("refused", kind) for kind in ("ResourceClaim", "ResourceSlice", "DeviceClass", "ResourceClaimTemplate")]
    assert Cluster(NODE, *r.serving("a", 1), gaps=gaps).decide(FULL).targets == {"a": 2}


EAGER, LAZY = "scaleUpThreshold: 0.5\nscaleDownBoundary: 0.1", "scaleUpThreshold: 0.95\nscaleDownBoundary: 0.3"


@pytest.mark.parametrize(
    ("config_maps", "target"),
    [
        ([], 2),
        ([r.saturation_config(default=EAGER)], 3),
        ([r.saturation_config(default="\ufeff" + EAGER.replace("\n", "\r\n"))], 3),
        ([r.saturation_config(default=EAGER, own=f"model_id: llama\n{LAZY}")], 2),
        ([r.saturation_config(default=EAGER, own=f"model_id: llama\nnamespace: other\n{LAZY}")], 3),
        ([r.saturation_config(default=EAGER, own="model_id: llama\nscaleUpThreshold: 0")], 3),
        ([r.saturation_config(default=EAGER, **{"llama#ml": LAZY})], 2),
        ([r.saturation_config(default=EAGER), r.saturation_config(namespace="ml", default="")], 2),
    ],
)
def test_the_most_particular_setting_holds(config_maps, target):
    cluster = Cluster(NODE, *r.serving("a", 2), *config_maps).decide(STEADY)
    assert (cluster.targets, cluster.warnings) == ({"a": target}, "")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("scaleUpThreshold: 0.5", "must be above scaleDownBoundary"),
        ("kvCacheThreshold: 80", "must be from kvSpareTrigger to 1"),
        ("kvCacheThreshold: 0,8", "kvCacheThreshold: expected float"),
        ("priority: nan", "is no number"),
        ("priority: [", "not valid YAML"),
        ("just words", "expected object"),
    ],
)
def test_a_bad_entry_is_skipped_with_its_cause(text, cause):
    cluster = Cluster(NODE, *r.serving("a", 2), r.saturation_config(default=text)).decide(STEADY)
    assert cluster.targets == {"a": 2}
    assert cause in cluster.warnings


def test_settings_in_the_wrong_namespace_are_pointed_out():
    misplaced = r.saturation_config(namespace="elsewhere", default=EAGER)
    assert "elsewhere/wva-saturation" in Cluster(NODE, *r.serving("a", 2), misplaced).decide(STEADY).warnings
