"""What load leads to which target, where GPUs are plenty."""

from fractions import Fraction
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuledger.cluster.gaps import Gap
from gpuledger.replicas.mix import VariantChoice, cheapest_mix
from gpuledger.telemetry.servers import Backlog
from tests.replicas import builders as r
from tests.replicas.cluster import FULL, IDLE, LIGHT, NODE, STEADY, Cluster, load

BOTH = pytest.mark.parametrize("analyzer", ["tokens", "percent"])


def pair(cheap=2, dear=2, **options):
    return NODE, *r.serving("cheap", cheap, cost=4, **options), *r.serving("dear", dear, cost=10)


@pytest.mark.parametrize(
    ("loads", "cheap", "dear"),
    [
        (load(0.71), 3, 2),
        (load(0.70), 2, 2),
        (load(0.3, 3), 3, 2),
        (load(0.8), 3, 2),
        (load(0.53), 2, 2),
        (load(0.525), 2, 1),
        ({"cheap": load(0.9), "dear": load(0.4)}, 2, 2),
    ],
)
def test_percent(loads, cheap, dear):
    assert Cluster(*pair(), analyzer="percent").decide(loads).targets == {"cheap": cheap, "dear": dear}


def test_percent_waits_for_a_replica_that_is_starting_and_tokens_counts_it():
    objects = NODE, r.variant("a", 2), r.replica("a", "a-0"), r.replica("a", "a-1", ready=False)
    assert Cluster(*objects, analyzer="percent").decide({"a-0": load(1, 99)}).targets == {"a": 2}
    assert Cluster(*objects).decide({"a-0": load(1, 4)}).targets == {"a": 2}
    # 100,000 + 99 x 1,200 over 0.85 is 3.2 replicas of 80,000.
    assert Cluster(*objects).decide({"a-0": load(1, 99)}).targets == {"a": 4}


@BOTH
def test_a_variant_at_its_maximum_is_passed_over(analyzer):
    cluster = Cluster(*pair(most=2), analyzer=analyzer).decide(FULL)
    assert (cluster.targets, cluster.limited) == ({"cheap": 2, "dear": 3}, [])


@BOTH
def test_bounds_are_restored_only_with_metrics(analyzer):
    cluster = Cluster(NODE, *r.serving("few", 1, least=3), *r.serving("many", 4, most=2, model="m"), analyzer=analyzer)
    assert cluster.decide(STEADY).targets == {"few": 3, "many": 2}
    assert cluster.decide().targets == {"few": 1, "many": 4}


@pytest.mark.parametrize(
    ("queued", "cheap", "dear"),
    # Supply is 80,000 + 281,600, and the replicas hold 290,000. So 1,200 tokens a request leave these to be covered:
    [(14, 1, 1), (15, 2, 1), (120, 3, 1), (150, 1, 2), (250, 2, 2)],
    ids=["0", "753", "148,988", "191,341", "332,518"],
)
def test_tokens_adds_the_cheapest_set(queued, cheap, dear):
    loads = {"cheap": load(0.5), "dear": load(0.6, kv_tokens=400_000)}
    assert Cluster(*pair(1, 1)).decide(loads, backlog=Backlog(queued)).targets == {"cheap": cheap, "dear": dear}


def test_tokens_removes_the_dearest_first_and_keeps_one():
    assert Cluster(*pair()).decide(load(0.25)).targets == {"cheap": 2, "dear": 0}
    assert Cluster(*pair()).decide(IDLE).targets == {"cheap": 1, "dear": 0}
    assert Cluster(*pair(cheap=0)).decide(IDLE).targets == {"cheap": 0, "dear": 1}


def test_engine_flags_and_a_long_queue_lower_the_capacity():
    # 20 sequences of 1,100 tokens.
    few = Cluster(NODE, *r.serving("a", 1, args=["--max-num-seqs=20"])).decide(load(0.22))
    assert (few.targets, few.rows["a"].utilization) == ({"a": 2}, 1)
    cluster = Cluster(NODE, *r.serving("a", 2))
    assert cluster.decide(load(0.2)).targets == {"a": 1}
    assert cluster.decide(load(0.3, 5), after=15).targets == {"a": 3}
    assert cluster.decide(load(0.2), after=15).targets == {"a": 2}


def test_a_variant_at_zero_is_sized_from_what_it_showed_or_from_its_flags():
    flood = {"backlog": Backlog(180)}
    assert Cluster(*pair(1, 0)).decide(STEADY, **flood).targets == {"cheap": 5, "dear": 0}
    sized = r.variant("dear", 0, args=["--num-gpu-blocks-override=25000"])
    assert Cluster(*pair(1, 0), sized).decide(STEADY, **flood).targets == {"cheap": 1, "dear": 1}
    cluster = Cluster(*pair(1, 1)).decide({"cheap": STEADY, "dear": load(0.1, kv_tokens=400_000)})
    cluster.snapshot.remove(cluster.snapshot.pods["ml", "dear-0"])
    cluster.put(r.variant("dear", 0))
    assert cluster.decide(STEADY, after=15, **flood).targets == {"cheap": 1, "dear": 1}


@BOTH
def test_prefill_and_decode_are_sized_separately(analyzer):
    objects = NODE, *r.serving("p", 2, role="prefill"), *r.serving("d", 2, role="decode")
    assert Cluster(*objects, analyzer=analyzer).decide({"p": FULL, "d": LIGHT}).targets == {"d": 1, "p": 3}


def test_prefill_is_not_charged_for_answers():
    objects = NODE, *r.serving("p", 1, role="prefill"), *r.serving("d", 1, role="decode")
    assert Cluster(*objects).decide(load(0.63, 4, output_tokens=900)).targets == {"d": 2, "p": 1}


@BOTH
@pytest.mark.parametrize(
    ("loads", "options", "gaps"),
    [
        (None, {}, []),
        ({"a-0": IDLE, "a-1": IDLE}, {}, []),
        ({"a": IDLE, "a-2": load(0, None)}, {}, []),
        ({"a": IDLE, "a-2": load(None)}, {}, []),
        (IDLE, {"complete": False}, []),
        (IDLE, {}, [Gap("stale", "Pod")]),
    ],
)
def test_missing_or_partial_metrics_never_scale_down(analyzer, loads, options, gaps):
    cluster = Cluster(NODE, *r.serving("a", 3), gaps=gaps, analyzer=analyzer, scale_to_zero=True)
    assert cluster.passes(1200, loads, **options) == [{"a": 3}] * 80
    assert cluster.targets == {"a": 3}


@BOTH
def test_pods_that_we_were_not_shown_hold_the_count_too(analyzer):
    made = r.variant("a", 3) | {"status": {"readyReplicas": 3}}
    cluster = Cluster(NODE, made, r.replica("a", "a-0"), r.replica("a", "a-1"), analyzer=analyzer)
    assert cluster.decide(IDLE).targets == {"a": 3}


def test_a_cache_of_unknown_size_can_grow_and_not_shrink():
    cluster = Cluster(NODE, *r.serving("a", 2))
    assert cluster.decide(load(0.78, kv_tokens=None)).targets == {"a": 3}
    assert cluster.decide(load(0, kv_tokens=None)).targets == {"a": 2}
    assert "does not report the size of its KV cache" in cluster.rows["a"].reason


def test_partial_metrics_can_still_scale_up():
    assert Cluster(NODE, *r.serving("a", 2)).decide({"a-0": load(1, 60)}).targets == {"a": 3}


@BOTH
def test_the_extra_pods_of_a_rollout_are_not_spare(analyzer):
    objects = NODE, *r.serving("a", 4), r.variant("a", 2)
    assert Cluster(*objects, analyzer=analyzer).decide(LIGHT).targets == {"a": 2}


@given(
    st.integers(1, 60),
    st.lists(
        st.builds(VariantChoice, st.integers(0, 9).map(Fraction), st.integers(1, 20), st.integers(0, 4)), max_size=4
    ),
)
def test_the_mix_costs_what_trying_every_set_finds(need, choices):
    def total(counts, field):
        return sum(count * getattr(choice, field) for count, choice in zip(counts, choices, strict=True))

    found = cheapest_mix(need, choices)
    enough = [each for each in product(*(range(c.most + 1) for c in choices)) if total(each, "capacity") >= need]
    if enough:
        assert tuple(found) in enough
        assert total(found, "cost") == min(total(each, "cost") for each in enough)
    else:
        assert found == [choice.most for choice in choices]
