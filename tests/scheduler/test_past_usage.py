"""Fair share by past usage: the arithmetic, the stored history, and a week of two queues that take turns."""

import json
import random
from collections import Counter
from fractions import Fraction as F
from pathlib import Path

import pytest

from gpuledger.cluster.meta import Metadata
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.times import timestamp
from gpuledger.errors import InputError
from gpuledger.policy.node_pools import UsageWindow
from gpuledger.policy.past_usage import PoolHistory, encode_history, history_in
from gpuledger.scheduler.plan import SchedulerMemory
from tests import builders as b
from tests.scheduler.builders import NOW, Planned, books_of, gpu_node, plan, pod, queue, shard

HOUR, WEEK = 3600, 168 * 3600
SLIDING = UsageWindow(10 * HOUR, 0, None, 1)
STORED = Path(__file__).parents[1] / "stored/v1/gpuledger-schedule-usage.json"


def lived(window, *spells, capacity=10):
    """Each spell is some hours and what queues held then. The last ends now."""
    history, now = PoolHistory(), NOW - HOUR * sum(hours for hours, _ in spells)
    for hours, held in spells:
        for _ in range(hours * 12):
            history = history.after(window, now, {"gpu": capacity}, {name: {"gpu": n} for name, n in held.items()})
            now += 300
    return history.after(window, now, {"gpu": capacity}, {})


def gpus_used(window, history, now=NOW):
    return {name: round(float(each["gpu"]), 3) for name, each in history.usage(window, now).items()}


def stored(text):
    return ConfigMap(metadata=Metadata("usage", "kube-system"), data={"history": text})


@pytest.mark.parametrize(
    ("window", "spells", "used"),
    [
        (SLIDING, [(3, {"a": 8}), (7, {})], {"a": 0.24}),
        (SLIDING, [(9, {"a": 10}), (5, {"b": 10})], {"a": 0.5, "b": 0.5}),
        # The hours before the history began count as idle.
        (SLIDING, [(1, {"a": 10})], {"a": 0.1}),
        (UsageWindow(WEEK, HOUR, None, 1), [(20, {"a": 10}), (1, {"b": 10})], {"a": 0.5, "b": 0.5}),
        (UsageWindow(10 * HOUR, 0, NOW - 22 * HOUR, 1), [(9, {"a": 10}), (1, {"b": 10})], {"a": 0.5, "b": 0.5}),
    ],
)
def test_usage_is_a_part_of_the_capacity_over_the_window(window, spells, used):
    history = lived(window, *spells)
    assert gpus_used(window, history) == pytest.approx(used, abs=0.01) and len(history.periods) < 200
    assert gpus_used(window, history_in(stored(encode_history({"": history})))[""]) == gpus_used(window, history)


def test_a_time_in_which_nobody_looked_counts_for_nothing():
    history = lived(SLIDING, (10, {"a": 5})).after(SLIDING, NOW, {"gpu": 10}, {"a": {"gpu": 10}})
    assert gpus_used(SLIDING, history.after(SLIDING, NOW + HOUR, {"gpu": 10}, {}), NOW + HOUR) == {"a": 0.5}


@pytest.mark.parametrize(("k_value", "shares"), [(1, {"a": 18, "b": 82}), (0, {"a": 50, "b": 50})])
def test_past_usage_moves_the_surplus(k_value, shares):
    memory = SchedulerMemory(usage={"": lived(SLIDING, (10, {"a": 80, "b": 10}), capacity=100)})
    settings = shard(kValue=k_value, usageDBConfig={"usageParams": {"windowSize": "10h"}})
    work = queue("a"), queue("b"), pod("x", 100, queue="a"), pod("y", 100, queue="b")
    result = plan(gpu_node("n1", 100), settings, *work, memory=memory)
    assert result.shares == shares and list(result.bound) == ["y" if k_value else "x"]


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"windowType": "cron"}, "cron"),
        ({"windowSize": "soon"}, "windowSize"),
        ({"windowType": "tumbling"}, "StartTime"),
    ],
)
def test_a_window_that_cannot_be_used_is_named(params, words):
    (warning,) = plan(shard(usageDBConfig={"usageParams": params})).decision.plan.warnings
    assert words in warning and "past usage is not counted" in warning


def test_a_history_of_many_queues_fits_in_a_config_map():
    history = lived(SLIDING, (10, {f"queue-{at}": 1 for at in range(500)}), capacity=1000)
    text = encode_history({"": history})
    assert len(text) < 2**20 and gpus_used(SLIDING, history_in(stored(text))[""]) == gpus_used(SLIDING, history)


@pytest.mark.parametrize("text", ["{", '{"version": 2}', '{"version": 1, "pools": {"": {"capacity": [-1, 0, 0]}}}'])
def test_a_history_that_cannot_be_read_is_bad_input(text):
    with pytest.raises(InputError, match="kube-system/usage"):
        history_in(stored(text))


def test_a_plan_from_files_reads_a_history_of_format_version_1(run, tmp_path):
    cluster = gpu_node("n1", 10), queue("a"), queue("b"), shard(usageDBConfig={"usageParams": {"windowSize": "2h"}})
    (path := tmp_path / "cluster.json").write_text(json.dumps(b.as_list(*cluster)))
    result = run("schedule", "-f", path, "-f", STORED, "--now", timestamp(NOW), "-o", "json")
    assert [each["pastUsage"] for each in json.loads(result.stdout)["queues"]] == [0.4, 0.1]


def taking_turns(settings, hours_of, days):
    """GPU-hours by queue. Each always has a job as large as the cluster waiting, and an evicted job starts over."""
    fixed, memory, held = [gpu_node("n1", 16), queue("a"), queue("b"), *settings], SchedulerMemory(), Counter()
    states = {
        owner: books_of(
            *fixed, *(pod(name, 16, queue=name) for name in "ab"), *(owner and [pod("job", 16, "n1", queue=owner)])
        )
        for owner in ("", "a", "b")
    }
    owner, ends_at = "", 0
    for now in range(NOW, NOW + days * 24 * HOUR, 300):
        owner = owner if now < ends_at else ""
        while True:
            result = Planned(states[owner], memory, now, reserve_after_seconds=WEEK)
            memory = result.memory
            if not (result.bound or result.evicted):
                break
            (owner,) = result.bound or result.nominated
            ends_at = now + HOUR * hours_of(owner)
        held[owner] += F(16, 12)
    return held


@pytest.mark.parametrize("cards", [1, 3])
def test_the_odd_card_changes_hands_but_not_at_every_look(cards):
    """Both queues always want more, and their jobs never end."""
    fixed = gpu_node("n1", cards), queue("a"), queue("b"), shard(usageDBConfig={"usageParams": {"windowSize": "10h"}})
    memory, owner, changes, states = SchedulerMemory(), "a", 0, {}
    for name in "ab":
        running = [pod(f"{each}{at}", 1, "n1", queue=each) for each in "ab" for at in range(cards // 2)]
        waiting = [pod(f"next-{each}", 1, queue=each) for each in "ab"]
        states[name] = books_of(*fixed, *running, *waiting, pod("odd", 1, "n1", queue=name))
    for now in range(NOW, NOW + 10 * HOUR, 240):
        result = Planned(states[owner], memory, now)
        memory = result.memory
        if result.evicted:
            owner, changes = "b" if owner == "a" else "a", changes + 1
    assert 1 <= changes <= 4


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.opt_in)


@pytest.mark.parametrize(
    ("days", "half_life", "hours"),
    [(1, "", (0.25, 0.75)), slow(7, "", (1.5, 4)), *(slow(7, each, (2, 2)) for each in ("", "10m", "1h", "24h"))],
)
def test_two_equal_queues_that_take_turns_get_the_same(days, half_life, hours):
    """With no decay, that holds even where one queue's jobs are longer."""
    rng, settings = random.Random(0), shard(usageDBConfig={"usageParams": {"halfLifePeriod": half_life}})
    held = taking_turns([settings], lambda name: hours[name == "b"] * rng.uniform(0.75, 1.25), days)
    print(f"{days} days, half-life {half_life or 'none'}: {float(held['a']):.0f} and {float(held['b']):.0f} GPU-hours")
    assert held["a"] + held["b"] == 16 * 24 * days and abs(held["a"] - held["b"]) <= max(held.values()) / 20
