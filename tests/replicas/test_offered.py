"""`tokens` over time: what a replica can serve, and the load that is coming."""

import pytest

from bench.replicas import Autoscaler
from bench.replicas_hpa import PLAIN, Hpa
from bench.replicas_loads import Load, generated, simulate
from gpuledger.telemetry.servers import Backlog
from tests.replicas import builders as r
from tests.replicas.cluster import NODE, Cluster, load

# A request is 1,200 tokens, so this replica serves ten a second.
FLAT_OUT = load(0.8, 50, least_waiting=20, waiting_now=50, tokens_per_second=12_000)


def serving(requests, **figures):
    """One replica's reading, with a nearly empty cache."""
    return load(0.05, **{"least_waiting": 0, "tokens_per_second": 1200 * requests} | figures)


def knowing(*objects, **tuning):
    """It has seen the limit of a replica, and has been restarted since."""
    cluster = Cluster(NODE, *objects, now=30, **tuning)
    cluster.memory.restore(Cluster(NODE, *r.serving("a", 1)).decide(FLAT_OUT).memory.stored())
    return cluster


def offer(cluster, *rates, through_router=True):
    """One pass for each rate of requests. The replicas share them, up to their limit."""
    for rate in rates:
        reading = serving(min(10, rate / len(cluster.snapshot.pods)))
        cluster.decide(reading, after=15, backlog=Backlog(offered=rate if through_router else 0))
    return cluster.targets["a"]


@pytest.mark.parametrize("through_router", [True, False])
def test_replicas_that_the_load_needs_stay_though_their_caches_are_empty(through_router):
    assert offer(Cluster(NODE, *r.serving("a", 4)), *[32] * 4) == 1
    cluster = knowing(*r.serving("a", 4))
    assert [offer(cluster, *[rate] * 8, through_router=through_router) for rate in (32, 15)] == [4, 2]
    assert "It is offered 18,000 tokens a second, 38% of capacity; removing 2" in cluster.rows["a"].reason


def test_a_limit_holds_only_for_a_like_mix_of_prompts_and_answers():
    assert knowing(*r.serving("a", 4)).passes(600, serving(8, prompt_tokens=20_000))[-1] == {"a": 1}


def test_falling_speed_shows_the_limit_before_it_is_reached():
    """Answers would stand still at 10 requests a second, and the cache is full at a little under 8."""
    cluster = Cluster(NODE, *r.serving("a", 4))
    for rate in (2, 3, 4, 3):
        cluster.passes(120, serving(rate, token_seconds=0.01 / (1 - rate / 10)))
    ((_, (limit,)),) = cluster.memory.estimates.values()
    assert limit == pytest.approx(1200 / (1 / 10 + 200 / 100 / (80_000 / 1200)), rel=0.03)
    assert cluster.targets == {"a": 2}


def test_the_router_shows_a_burst_before_any_server_does():
    cluster = knowing(*r.serving("a", 2))
    assert offer(cluster, *[15] * 12) == 2
    assert cluster.decide(serving(7.5), after=15, backlog=Backlog(offered=50)).desired == {"a": 7}


def test_requests_that_pass_no_router_count_too():
    cluster = knowing(*r.serving("a", 4))
    assert cluster.passes(600, serving(8), backlog=Backlog(offered=2))[-1] == {"a": 4}


def test_requests_that_are_no_work_for_the_servers_keep_no_replicas():
    """The router counts 80 a second, of which the servers answer 16 and reject the rest."""
    cluster = knowing(*r.serving("a", 4))
    for _ in range(60):
        cluster.decide(serving(16 / len(cluster.snapshot.pods)), after=15, backlog=Backlog(offered=80))
    assert cluster.rows["a"].desired <= 3
    # Now all of them are work.
    for waiting in range(900, 4500, 900):
        cluster.decide(FLAT_OUT._replace(waiting=waiting, waiting_now=waiting), after=15, backlog=Backlog(offered=80))
    assert cluster.rows["a"].desired >= 8


def test_a_backlog_that_the_starting_replicas_will_clear_adds_no_more():
    cluster = knowing(*r.serving("a", 1), r.variant("a", 5))
    assert cluster.passes(60, FLAT_OUT._replace(waiting=400, waiting_now=400))[-1] == {"a": 5}


def test_clients_that_wait_for_their_answers_are_seen_by_their_queue():
    cluster = knowing(*r.serving("a", 1))
    assert cluster.passes(60, FLAT_OUT._replace(waiting=400, waiting_now=400))[-1] == {"a": 9}


@pytest.mark.parametrize("seconds, target", [(30, 4), (600, 6)])
def test_a_trend_is_followed_as_far_ahead_as_a_replica_was_seen_to_take(seconds, target):
    cluster = knowing(*r.serving("a", 4), r.replica("a", "a-3", ready=False))
    cluster.passes(seconds, serving(1))
    cluster.put(r.replica("a", "a-3"))
    assert offer(cluster, *(10 + at / 2 for at in range(48))) == target
    assert cluster.memory.startups["ml/a"].values == (seconds,)


@pytest.mark.parametrize("bursts, memory, kept", [(1, 3600, 1), (2, 3600, 4), (2, 0, 1)])
def test_room_is_kept_for_bursts_that_recur_until_they_stop(bursts, memory, kept):
    cluster = knowing(*r.serving("a", 4), burst_memory=memory)
    assert offer(cluster, *([5] * 30 + [35] * 20) * bursts, *[5] * 30) == kept
    assert ("bursts have lately reached 42,000" in cluster.rows["a"].reason) == (kept > 1)
    assert offer(cluster, *[5] * 240) == 1


def test_bursts_that_end_before_a_replica_could_start_are_not_chased_unless_one_is_far_higher():
    cluster = knowing(*r.serving("a", 2))
    assert offer(cluster, *([5] * 20 + [40]) * 4) == 2
    assert offer(cluster, *[5] * 20, 90) == 10


def test_lower_thresholds_keep_more_room():
    settings = r.saturation_config(default={"scaleUpThreshold": 0.5, "scaleDownBoundary": 0.4})
    assert [offer(knowing(*r.serving("a", 4), *more), *[32] * 8) for more in ([], [settings])] == [4, 6]


def test_in_simulation_it_meets_bursts_better_than_a_plain_hpa_on_fewer_gpus():
    arrivals = generated(Load(1800, lambda t: 45 if 100 <= t % 600 < 300 else 10), seed=2)
    ours, theirs = simulate(arrivals, Autoscaler()), simulate(arrivals, Hpa(PLAIN))
    assert ours.gpu_hours < theirs.gpu_hours
    assert ours.late_share < theirs.late_share
