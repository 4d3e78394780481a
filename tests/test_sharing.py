"""Cards that a scheduler shares out: counted, sized and placed card by card."""

import json
from fractions import Fraction as F
from functools import cache
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import builders as b
from tests.builders import GPU, ask_about, books, codes, held, node, pod
from tests.sharing import SCHEMES, Gpushare
from tests.test_snapshot import saved_again

HAMI, KAI, KOORDINATOR = SCHEMES["Hami"], SCHEMES["Kai"], SCHEMES["Koordinator"]
MEMORY, CORES = "nvidia.com/gpumem", "nvidia.com/gpucores"
each_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
# For each card, what its holders take.
loads = st.lists(st.lists(st.integers(1, 9), max_size=3).filter(lambda each: sum(each) <= 10), min_size=1, max_size=3)


def cluster_of(scheme, cards):
    return [scheme.node(len(cards)), *scheme.running([(at, each) for at, load in enumerate(cards) for each in load])]


@cache
def most_pods(rooms, tenths, cards):
    """By trying every choice of cards for every pod."""
    choices = combinations([at for at, room in enumerate(rooms) if room >= tenths], cards)
    after = (tuple(sorted(room - tenths * (at in each) for at, room in enumerate(rooms))) for each in choices)
    return max((1 + most_pods(each, tenths, cards) for each in after), default=0)


@each_scheme
@settings(max_examples=25)
@given(cards=loads, tenths=st.integers(1, 9), at_once=st.integers(1, 2))
def test_the_books_balance_and_fit_fills_cards_without_overfilling_any(scheme, cards, tenths, at_once):
    cluster, at_once = cluster_of(scheme, cards), 1 if isinstance(scheme, Gpushare) else at_once
    taken = [F(each, 10) for load in cards for each in load]
    assert books(*cluster) == (len(cards), sum(taken), len(cards) - sum(taken), 0, 0)
    assert held(*cluster) == {f"ml/p{at}": each for at, each in enumerate(taken)}
    most = most_pods(tuple(10 - sum(load) for load in cards), tenths, at_once)
    manifest = [scheme.deployment(2, tenths, at_once)]
    result = ask_about("fit", manifest, *cluster)
    assert (result.fits, result.max_replicas) == (most >= 2, most)
    assert ask_about("size", manifest, *cluster).workloads[0].total_gpus == F(2 * at_once * tenths, 10)


@each_scheme
@settings(max_examples=25)
@given(cards=loads, data=st.data(), new=st.sampled_from(["example.com/vgpu-x", "example.com/dongle"]))
def test_renaming_resources_to_unknown_ones_never_raises_free(scheme, cards, data, new):
    cluster = cluster_of(scheme, cards)
    names = sorted({*scheme.asks(1)[0], *(name for name in cluster[0]["status"]["capacity"] if "/" in name)})
    text = json.dumps(cluster)
    for at, name in enumerate(data.draw(st.lists(st.sampled_from(names), min_size=1, unique=True))):
        text = text.replace(f'"{name}"', f'"{new}{at}"')
    gpus, *parts = books(*json.loads(text))
    assert parts[1] <= books(*cluster)[2]
    assert sum(parts) == gpus and min(parts) >= 0


@each_scheme
def test_a_snapshot_keeps_the_shares(scheme):
    original = b.ledger(*cluster_of(scheme, [[3, 4], [5]]))
    for anonymize in (False, True):
        assert saved_again(original, anonymize=anonymize).report().totals == original.report().totals


@pytest.mark.parametrize("scheme", [HAMI, KOORDINATOR, KAI])
def test_a_pod_that_asks_for_whole_cards_needs_empty_ones(scheme):
    result = ask_about("fit", [b.deployment(2, {GPU: 1})], *cluster_of(scheme, [[1], [1], []]))
    assert (result.fits, result.max_replicas) == (False, 1)


@each_scheme
def test_why_names_the_holders_and_never_a_placeholder(scheme):
    limits, notes = scheme.asks(6)
    waiting = pod("next", None, limits, metadata={"annotations": notes})
    ledger = b.ledger(*cluster_of(scheme, [[5], [7]]), waiting)
    assert ledger.report().totals.pending == F(6, 10)
    (reason,) = ledger.why("ml/next").reasons
    assert reason.code == "shares-in-use"
    assert reason.advice == "Free a card on n1, from ml/p0 and ml/p1."


def hami_pod(given, limits, **spec):
    return pod("p", limits=limits, metadata={"annotations": {"hami.io/vgpu-devices-allocated": given}}, **spec)


@pytest.mark.parametrize("policy, holds", [({}, F(1, 2)), ({"restartPolicy": "Always"}, F(3, 4))])
def test_an_init_container_adds_only_what_exceeds_the_rest(policy, holds):
    spec = {"initContainers": [b.container({GPU: 1, MEMORY: 8000}, "init", **policy)]}
    limits = {GPU: 1, MEMORY: 4000}
    assert books(HAMI.node(1), hami_pod("GPU-0,NVIDIA,8000,0:;GPU-0,NVIDIA,4000,0:;", limits, **spec))[1] == holds
    assert b.ledger(HAMI.node(1), pod("p", None, limits, **spec)).report().totals.pending == holds
    assert ask_about("fit", [b.deployment(1, limits, **spec)], HAMI.node(1)).max_replicas == 1 // holds


def test_a_card_whose_cores_are_all_taken_takes_no_more():
    cluster = HAMI.node(1), hami_pod("GPU-0,NVIDIA,1000,100:;", {GPU: 1, MEMORY: 1000, CORES: 100})
    assert books(*cluster) == (1, 1, 0, 0, 0)
    assert ask_about("fit", [HAMI.deployment(1, 1)], *cluster).fits is False


def test_task_slots_limit_small_shares():
    assert ask_about("fit", [b.deployment(1, {GPU: 1, MEMORY: 10})], HAMI.node(2)).max_replicas == 20


def test_the_containers_of_a_pod_are_placed_together():
    spec = {"containers": [b.container({GPU: 1, MEMORY: each}, f"c{each}") for each in (4800, 6400, 4801)]}
    assert ask_about("fit", [b.deployment(1, **spec)], *cluster_of(HAMI, [[6], [3]])).fits is True
    assert ask_about("fit", [b.deployment(1, **spec)], *cluster_of(HAMI, [[6], [5]])).fits is False


@pytest.mark.parametrize(
    "notes, fits",
    [
        ({"nvidia.com/use-gputype": "A100,t4"}, True),
        ({"nvidia.com/nouse-gputype": "T4"}, False),
        ({"nvidia.com/use-gpuuuid": "GPU-0"}, False),
        ({"nvidia.com/nouse-gpuuuid": "GPU-0"}, True),
        ({"nvidia.com/vgpu-mode": "mig"}, False),
        ({"nvidia.com/numa-bind": "true"}, None),
    ],
)
def test_a_pod_chooses_among_hamis_cards(notes, fits):
    waiting = pod("next", None, HAMI.asks(5)[0], metadata={"annotations": notes})
    assert b.ledger(*cluster_of(HAMI, [[9], []]), waiting).why("ml/next").schedulable is fits


def test_a_renamed_resource_is_found_by_its_number_of_units():
    renamed = HAMI.node(2, resource="example.com/slot")
    assert books(renamed, hami_pod("GPU-1,NVIDIA,8000,0:;", {"example.com/slot": 1})) == (2, F(1, 2), F(3, 2), 0, 0)
    manifest = [b.deployment(1, {"example.com/slot": 1, MEMORY: 4000})]
    assert ask_about("size", manifest, renamed).workloads[0].total_gpus == F(1, 4)
    assert ask_about("fit", manifest, renamed).max_replicas == 8
    assert ask_about("fit", [b.deployment(1, {"example.com/slot": 1, "example.com/gpumem": 1})], renamed).fits is None


def test_a_share_with_no_record_of_its_card_leaves_fit_in_doubt():
    cluster = HAMI.node(2), pod("p", limits=HAMI.asks(5)[0])
    assert books(*cluster) == (2, F(1, 2), F(3, 2), 0, 0)
    assert ask_about("fit", [HAMI.deployment(1, 6)], *cluster).fits is None


def test_shares_on_a_node_whose_list_of_cards_is_lost_make_its_cards_unknown():
    cluster = node(units={GPU: 20}, labels=b.nvidia_labels(count=2)), hami_pod("GPU-0,NVIDIA,16000,0:;", {GPU: 1})
    assert books(*cluster)[2:] == (0, 0, F(19, 10))
    assert ask_about("fit", [b.deployment(1, {GPU: 1})], *cluster).fits is None


def test_koordinator_shares_another_vendors_cards_by_bytes():
    units = {"amd.com/gpu": 2, KOORDINATOR.RATIO: 200, "koordinator.sh/gpu-memory": "32Gi"}
    report = b.ledger(node(units=units), pod("p", None, {"koordinator.sh/gpu-memory": "4Gi"})).report()
    assert (report.rows[0].vendor, report.totals.gpus, report.totals.pending) == ("amd", 2, F(1, 4))


def test_kai_fractions_outlive_their_reservation_and_a_reservation_holds_nothing():
    sharer, placeholder = KAI.running([(0, 5)])
    assert books(KAI.node(2), sharer) == (2, F(1, 2), F(3, 2), 0, 0)
    assert ask_about("fit", [b.deployment(1, {GPU: 1})], KAI.node(2), sharer).max_replicas == 1
    assert books(KAI.node(2), placeholder) == (2, 0, 1, 1, 0)
    assert codes(*cluster_of(KAI, [[7, 5]])) == ["overcommitted"]


def test_a_kai_pod_holds_its_fraction_of_each_of_several_cards():
    metadata = {"labels": {f"runai-gpu-group/g{at}": f"g{at}" for at in range(2)}, "annotations": KAI.asks(3, 2)[1]}
    assert held(KAI.node(4), pod("p", metadata=metadata), *KAI.placeholders({0, 1}, "n1")) == {"ml/p": F(6, 10)}


def test_our_scheduler_leaves_shared_cards_to_their_own(run, save):
    waiting = pod("next", None, HAMI.asks(1)[0], schedulerName="gpuledger")
    plan = json.loads(run("schedule", "-f", save([HAMI.node(2), waiting]), "-o", "json").stdout)
    assert plan["bindings"] == []
    assert "another scheduler shares out" in plan["waiting"][0]["reason"]


@pytest.mark.parametrize("strategy, cards, fits", [("time-sharing", 1, False), ("mps", 2, False), ("mps", 1, True)])
def test_gke_gives_a_container_one_unit(strategy, cards, fits):
    labels = {"accelerator": "nvidia-l4", "gpu-sharing-strategy": strategy, "max-shared-clients-per-gpu": 4}
    shared = node(units={GPU: 4 * cards}, labels={f"cloud.google.com/gke-{key}": each for key, each in labels.items()})
    assert ask_about("fit", [b.deployment(1, {GPU: 2})], shared).fits is fits
    two = {"containers": [b.container({GPU: 1}, name) for name in "ab"]}
    assert ask_about("fit", [b.deployment(1, **two)], shared).max_replicas == 2 * cards


@pytest.mark.parametrize(
    "resource, model, exact",
    [
        ("nvidia.com/GH100_H100_SXM5_80GB", "NVIDIA H100 SXM5 80GB", True),
        ("nvidia.com/TU104GL_TESLA_T4", "NVIDIA Tesla T4", True),
        ("nvidia.com/NVIDIA_A10-12Q", "NVIDIA A10 12Q", False),
    ],
)
def test_a_launcher_pod_holds_the_cards_of_its_virtual_machine(resource, model, exact):
    units = {resource: 2, GPU: 2, "nvidia.com/GH100_H100_NVSWITCH": 4, "devices.kubevirt.io/kvm": "1k"}
    cluster = node(units=units, healthy={GPU: 0}), pod("virt-launcher-a", limits={resource: 1})
    report = b.ledger(*cluster).report()
    assert [(row.name, row.gpus, row.allocated, row.exact) for row in report.rows] == [(model, 2, 1, exact)]
    assert report.findings == []
    assert ask_about("fit", [b.deployment(1, {resource: 1})], *cluster).max_replicas == 1


def test_an_amount_of_memory_has_no_size_where_no_card_is_known():
    by_memory, by_part = {b.GPU: 2, "nvidia.com/gpumem": 1024}, {b.GPU: 2, "nvidia.com/gpumem-percentage": 25}
    rows = [ask_about("size", [b.deployment(1, each)], b.node()).workloads[0] for each in (by_memory, by_part)]
    assert [row.total_gpus for row in rows] == [None, F(1, 2)]
    assert "no card" in rows[0].reason
