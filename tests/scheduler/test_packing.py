"""Where pods go by default, and that what is shared between shapes and nodes changes no answer."""

import random

import pytest
from msgspec.structs import replace

from gpuledger.cluster.pods import Resources
from gpuledger.cluster.quantity import Quantity
from gpuledger.ledger.charges import cards_by_pod
from gpuledger.placement import pod_request
from gpuledger.placement.reasons import reasons
from gpuledger.simulation.headroom import Headroom
from gpuledger.simulation.profiles import Strategy
from gpuledger.simulation.requests import GangRequest, Placed
from gpuledger.simulation.simulation import Simulation
from gpuledger.simulation.surveyor import Surveyor
from tests import builders as b
from tests.random_clusters import HOST, REQUIRED, ZONE, Generator
from tests.scheduler.builders import Planned, books_of, dra_node, gpu_node, plan, pod, pods, queue


def shared_node(name, cards):
    devices = [b.gpu(at, capacity={"memory": 100}, shared=True) for at in range(cards)]
    return b.node(name), b.resource_slice(name, devices)


def sharer(name, part, on=None, card=0):
    asks = [b.ask(capacity={"requests": {"memory": str(part)}})]
    held = b.share(f"gpu-{card}", name, memory=part)
    return pod(name, on=on, claims=[name]), b.claim(name, held, on=on, asks=asks) if on else b.unallocated(name, *asks)


def test_like_pods_fill_one_node_before_the_next():
    result = plan(*(gpu_node(f"n{at}", 8, cpu=96) for at in range(4)), *pods("p", 12, 1, limits={"cpu": 10}))
    assert sorted(result.bound.values()) == ["n0"] * 8 + ["n1"] * 4


def test_a_cluster_with_room_to_spare_keeps_whole_nodes_free():
    rng, nodes = random.Random(0), [gpu_node(f"n{at}", 8, cpu=96) for at in range(20)]
    result = plan(*nodes, *(pod(f"p{at}", 1, limits={"cpu": rng.choice([2, 8, 12, 16])}) for at in range(64)))
    assert len(set(result.bound.values())) <= 12


def test_a_pod_that_needs_much_cpu_strands_no_cards():
    cluster = gpu_node("lean", 4, cpu=32), gpu_node("rich", 8, cpu=128)
    work = pod("a-hungry", 1, limits={"cpu": 30}), *pods("p", 11, 1, limits={"cpu": 8})
    assert not plan(*cluster, *work).waiting
    assert len(plan(*cluster, *work, gpu_placement=Strategy.BINPACK).waiting) == 3


def test_a_share_goes_on_the_card_where_what_is_left_is_still_of_use():
    """The tightest card would be left with 30, which nothing else here asks for."""
    running = *sharer("x", 50, "n1", 0), *sharer("y", 30, "n1", 1)
    waiting = *sharer("a", 20), *sharer("b", 50), *sharer("c", 50)
    result = plan(b.nvidia_class(), *shared_node("n1", 2), *running, *waiting)
    assert result.devices["a"] == ["gpu-1"] and not result.waiting


def test_a_scarce_model_is_kept_for_the_pods_that_name_it():
    cluster = gpu_node("t4", 2, labels={"model": "t4"}), gpu_node("h100", 8)
    result = plan(*cluster, *pods("any", 2, 1), *pods("picky", 2, 1, nodeSelector={"model": "t4"}))
    assert result.bound == {"any-0": "h100", "any-1": "h100", "picky-0": "t4", "picky-1": "t4"}


@pytest.mark.parametrize(("key", "count"), [(HOST, 60), (ZONE, 6)])
def test_pods_that_keep_apart_get_every_domain_and_one_that_is_given_back(key, count):
    nodes = [gpu_node(f"n{at}", 8, labels={HOST: f"n{at}", ZONE: f"z{at % 6}"}) for at in range(60)]
    rule = {"podAntiAffinity": {REQUIRED: [{"labelSelector": {"matchLabels": {"app": "a"}}, "topologyKey": key}]}}
    books = books_of(*nodes, *pods("p", 70, 1, labels={"app": "a"}, affinity=rule))
    simulation, waiting = Simulation(books), list(books.snapshot.pods.values())
    with simulation.trial():
        assert sum(isinstance(simulation.place(GangRequest([each])), Placed) for each in waiting) == count
        simulation.evict(books.snapshot.pods[waiting[0].ref])
        assert isinstance(simulation.place(GangRequest(waiting[-1:])), Placed)


@pytest.mark.parametrize("through_dra", [True, False])
def test_a_full_cluster_is_asked_no_more_for_pods_that_differ(through_dra, monkeypatch):
    objects = [b.nvidia_class(), b.template("eight", b.ask(8))]
    for name in (f"n{at}" for at in range(20)):
        objects += dra_node(name, 8) if through_dra else [gpu_node(name, 8)]
        for card, priority in enumerate((125, 10)):
            holds = {"claims": [f"{name}-{card}"]} if through_dra else {"gpus": 1}
            objects.append(pod(f"{name}-{card}", on=name, priority=priority, **holds))
            objects += [b.claim(f"{name}-{card}", f"gpu-{card}", on=name)] if through_dra else []
    asks, tries, try_node = (
        {"templates": ["eight"]} if through_dra else {"gpus": 8},
        [],
        pod_request.PodRequest.try_node,
    )
    monkeypatch.setattr(pod_request.PodRequest, "try_node", lambda *a, **k: tries.append(a) or try_node(*a, **k))
    result = plan(*objects, *(pod(f"p{at}", limits={"cpu": at + 1}, **asks) for at in range(30)))
    assert len(result.waiting) == 30 and all("at most 6 on one node" in each for each in result.waiting.values())
    assert len(tries) <= 20


@pytest.mark.parametrize("seed", range(25))
def test_a_shared_survey_says_what_a_survey_of_its_own_says(seed):
    books, rng = books_of(*Generator(seed).cluster(6, 8)), random.Random(seed)
    simulation = Simulation(books)
    surveyor = Surveyor(simulation)
    for waiting in list(books.snapshot.pods_by_node[""]) * 3:
        first = waiting.spec.containers[0]
        sizes = {"cpu": Quantity(rng.choice(["0", "1", "60", "900"])), "memory": Quantity(rng.choice(["0", "9Ti"]))}
        first = replace(first, resources=Resources({**first.requests, **sizes}, claims=first.resources.claims))
        sized = replace(waiting, spec=replace(waiting.spec, containers=(first, *waiting.spec.containers[1:])))
        alone = Simulation(books, lazy=True).finder
        survey, summary = alone.survey(sized), surveyor.summary(sized)
        assert (summary.schedulable, sorted(summary.fitting)) == (survey.schedulable, sorted(survey.fitting))
        assert list(summary.reasons) == reasons(alone.shape(sized).request(sized), survey)


@pytest.mark.parametrize("seed", range(25))
def test_a_pod_is_placed_wherever_it_fits_and_the_books_agree_after_each_change(seed):
    rng, objects = random.Random(seed), Generator(seed).cluster(4, 8)
    if seed % 2:
        objects = [b.nvidia_class(), b.template("two", b.ask(2)), *dra_node("d", 4), gpu_node("p", 8), queue("q")]
        objects += [pod(f"p{at}", queue="q", **rng.choice([{"gpus": 1}, {"templates": ["two"]}])) for at in range(12)]
    for each in (each for each in objects if each["kind"] == "Pod"):
        each["spec"]["schedulerName"] = "gpuledger"
    books = books_of(*objects)
    simulation = Simulation(books, queues_of=["gpuledger"])
    simulation.warm_up()
    with simulation.trial():
        for waiting in list(books.snapshot.pods_by_node[""]):
            fitting = simulation.finder.survey(waiting).fitting
            found = simulation.place(GangRequest([waiting]))
            assert (found.nodes[waiting.ref] in fitting) if isinstance(found, Placed) else not fitting
            if simulation.placed and rng.random() < 0.3:
                simulation.evict(books.snapshot.pods[rng.choice(list(simulation.placed))])
            simulation.charge_queues()
            for name in books.snapshot.nodes:
                account = simulation.count(name)
                assert simulation.headroom(name) == Headroom.of(simulation.cluster.inventory, name, account)
                assert simulation.accounts["gpuledger"].cards.get(name, {}) == cards_by_pod(account)


def test_pods_that_each_name_a_claim_of_their_own_are_one_shape():
    books = books_of(b.nvidia_class(), *shared_node("n1", 1), *(o for at in range(3) for o in sharer(f"p{at}", 40)))
    assert len(set(map(Simulation(books).finder.shape, books.snapshot.pods.values()))) == 1
    assert len(Planned(books).bound) == 2
