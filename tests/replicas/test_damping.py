"""Targets over time: slow down, to zero and back, and what outlasts a restart."""

import pytest

from gpuledger.cluster.meta import Ref
from gpuledger.replicas.decide import decide
from gpuledger.replicas.memory import ReplicaMemory
from gpuledger.telemetry.servers import Backlog, Readings
from tests import builders as b
from tests.replicas import builders as r
from tests.replicas.cluster import FULL, IDLE, LIGHT, NODE, STEADY, Cluster, load

BOTH = pytest.mark.parametrize("analyzer", ["tokens", "percent"])


def first_change(counts):
    """In seconds after the first of the passes."""
    return next((15 * at for at, each in enumerate(counts) if each != counts[0]), None)


def test_up_is_quick_and_down_is_slow():
    cluster = Cluster(NODE, *r.serving("a", 3))
    assert cluster.decide(FULL).desired == {"a": 4}
    assert first_change(cluster.passes(600, LIGHT)) == 300
    assert cluster.desired == {"a": 1}


def test_up_can_be_delayed():
    assert first_change(Cluster(NODE, *r.serving("a", 3), up_delay=60).passes(120, FULL)) == 60


@pytest.mark.parametrize("interruption", [{"loads": STEADY}, {"loads": None}, {"loads": LIGHT, "after": 301}])
def test_load_an_outage_or_a_pause_starts_the_wait_again(interruption):
    cluster = Cluster(NODE, *r.serving("a", 3))
    cluster.passes(285, LIGHT)
    assert cluster.decide(**interruption).desired == {"a": 3}
    assert first_change(cluster.passes(600, LIGHT)) == 300


def test_a_count_that_someone_raised_gets_the_full_wait():
    cluster = Cluster(NODE, *r.serving("a", 1))
    cluster.passes(600, LIGHT)
    cluster.put(*r.serving("a", 5))
    assert first_change(cluster.passes(600, LIGHT)) == 315


def test_readings_that_are_no_longer_renewed_stop_counting():
    cluster = Cluster(NODE, *r.serving("a", 3), max_metric_age=120)
    frozen = Readings(dict.fromkeys(cluster.snapshot.pods, LIGHT), at=0)
    plans = [decide(cluster.books, frozen, {}, cluster.memory, cluster.tuning, now).plan for now in range(0, 900, 15)]
    assert {plan.variants[0].desired for plan in plans} == {3}


def zero_config(**entries):
    return r.config_map("wva-model-scale-to-zero-config", **entries)


@BOTH
@pytest.mark.parametrize(
    ("objects", "tuning", "seconds"),
    [
        ([], {}, None),
        ([], {"scale_to_zero": True}, 600),
        ([r.variant("a", 1, least=1)], {"scale_to_zero": True}, None),
        ([zero_config(default={"enable_scale_to_zero": True, "retention_period": "1m30s"})], {}, 90),
        ([zero_config(own={"model_id": "llama", "enable_scale_to_zero": False})], {"scale_to_zero": True}, None),
        ([r.saturation_config(default={"scaleToZero": {"enabled": True}})], {}, 600),
    ],
)
def test_to_zero_after_the_quiet_period(analyzer, objects, tuning, seconds):
    cluster = Cluster(NODE, *r.serving("a", 1), *objects, analyzer=analyzer, down_delay=0, **tuning)
    assert first_change(cluster.passes(900, IDLE)) == seconds


@pytest.mark.parametrize(
    "sign_of_life",
    [
        {"loads": IDLE._replace(requests=6)},
        {"loads": IDLE._replace(running=1)},
        {"loads": IDLE._replace(requests=None)},
        {"loads": IDLE, "backlog": Backlog(refused=1)},
        {"loads": None},
    ],
)
def test_a_request_or_a_gap_ends_the_quiet(sign_of_life):
    cluster = Cluster(NODE, *r.serving("a", 1), scale_to_zero=True, down_delay=0)
    cluster.passes(585, IDLE)
    cluster.decide(after=15, **sign_of_life)
    assert cluster.passes(585, IDLE) == [{"a": 1}] * 39


@BOTH
@pytest.mark.parametrize("backlog", [Backlog(size=900), Backlog(refused=1)])
def test_demand_wakes_only_the_cheapest_variant_that_fits(analyzer, backlog):
    variants = r.variant("huge", 0, cost=1, gpus=99), r.variant("cheap", 0, cost=2), r.variant("dear", 0, least=1)
    cluster = Cluster(NODE, *variants, analyzer=analyzer, up_delay=60)
    assert cluster.decide().desired == {"cheap": 0, "dear": 0, "huge": 0}
    assert cluster.decide(backlog=backlog).desired == {"cheap": 1, "dear": 0, "huge": 0}
    cluster.put(r.variant("cheap", 1, cost=2))
    assert cluster.decide(backlog=backlog).desired == {"cheap": 1, "dear": 0, "huge": 0}


@pytest.mark.parametrize(
    ("model", "wakes"),
    [(("ml", "llama"), 1), (("", "llama"), 1), (("ml", "alias"), 1), (("x", "llama"), 0), (("ml", "x"), 0)],
)
def test_whose_demand_wakes_it(model, wakes):
    cluster = Cluster(NODE, r.variant("a", 0, args=["--served-model-name", "alias"]))
    assert cluster.decide(backlog={Ref(*model): Backlog(1)}).desired == {"a": wakes}


@pytest.mark.parametrize(("cards", "woken"), [(3, {"d": 1, "p": 1}), (1, {"d": 0, "p": 0})])
def test_prefill_wakes_only_with_decode(cards, woken):
    objects = b.node("n1", {b.GPU: cards}), r.variant("p", 0, role="prefill"), r.variant("d", 0, role="decode", gpus=2)
    assert Cluster(*objects).decide(backlog=Backlog(1)).desired == woken


def test_a_model_at_zero_gets_the_last_gpu_before_one_that_serves():
    objects = b.node("n1", {b.GPU: 2}), *r.serving("busy", 1, model="a"), r.variant("asleep", 0)
    assert Cluster(*objects).decide(load(1, 500), backlog=Backlog(1)).targets == {"asleep": 1, "busy": 1}


@pytest.mark.parametrize(
    "text", ["", "[]", '{"version": 2}', '{"version":1,"limits":[],"rates":[],"capacities":[["ml/a",[0,[0,0]]]]}']
)
def test_a_stored_memory_that_makes_no_sense_is_refused(text):
    with pytest.raises(ValueError, match=r"."):
        ReplicaMemory().restore(text)
