"""Every command and controller gives the answer that the scheduler then bears out, and that brute force confirms."""

from dataclasses import replace

import pytest
from hypothesis import settings

from gpuledger.telemetry.servers import Backlog
from gpuledger.training.decide import Decider
from gpuledger.training.feasibility import Feasibility
from gpuledger.training.plan import TrainMemory
from tests import builders as b
from tests.agreement import L4, PROFILES, QUEUE, Generator, Group, Machine, Member, World
from tests.nodes.builders import NOW
from tests.replicas import builders as r
from tests.replicas.cluster import FULL, Cluster
from tests.training import builders as t


def names(pods):
    return {pod.name for pod in pods}


def one_gang(generator, world):
    gang = generator.gang(world if generator.random.random() < 0.5 else None)
    is_possible = world.can_bind(gang.members, gang.in_one_rack)
    waiting = world.copy(groups=[*world.groups, gang]).copy()
    assert world.fit(gang).fits is is_possible
    assert waiting.why(generator.random.choice(gang.members)).schedulable is is_possible
    bought = sum(each.nodes for each in waiting.scale_nodes().purchases)
    assert waiting.schedule() == (names(gang.members) if is_possible else set())

    # It gets the fewest nodes with which it binds, and none if no number would do.
    grown, fewest = world.copy(), 0
    while not grown.can_bind(gang.members, gang.in_one_rack):
        if fewest == len(gang.members) or len(grown.members) == world.most:
            fewest = 0
            break
        grown.add_nodes(1)
        fewest += 1
    assert bought == fewest
    if bought:
        waiting.add_nodes(bought)
        assert waiting.schedule() == names(gang.members)


def a_backlog(generator, world):
    rng = generator.random
    world.groups += [generator.gang() if rng.random() < 0.4 else generator.lone_pod() for _ in range(rng.randint(2, 8))]
    for group in (group for group in world.groups if group.source not in ("", "subgroups") and rng.random() < 0.3):
        group.minimum = rng.randint(1, len(group.members))
    world.schedule()
    assert not world.copy().schedule()
    decision = world.scale_nodes()
    world.add_nodes(bought := sum(each.nodes for each in decision.purchases))
    assert world.schedule() == {pod.ref.name for each in decision.purchases for pod in each.pods}
    assert set(world.members[len(world.members) - bought :]) <= {pod.node for pod in world.pods}


def removals(generator, world):
    world.add_nodes(generator.random.randint(0, 2))
    world.most = max(world.most, len(world.members))
    unneeded = world.scale_nodes().plan.unneeded
    displaced = [pod for pod in world.pods if pod.node in unneeded]
    for name in unneeded:
        del world.nodes[name]
        world.members.remove(name)
    for pod in displaced:
        pod.node, pod.devices = "", ()
    assert world.schedule() == names(displaced)


def replicas(generator, world):
    pod = replace(generator.member("", generator.random.choice("pq")), gpus=generator.random.randint(1, 3))
    spec = {key: value for key, value in pod.spec().items() if key != "limits"}
    made = r.variant(
        "a", 1, gpus=0 if pod.claims else pod.gpus, cpu=pod.cpu, most=99, labels={QUEUE: pod.queue}, **spec
    )
    cluster = Cluster(*world.objects(), made, r.replica("a", "a-0", "elsewhere", 0), profiles=PROFILES)
    granted = cluster.decide(FULL, backlog=Backlog(50_000)).targets["a"] - 1
    world.groups += [Group(f"a{at}", "", [replace(pod, name=f"a{at}")], 1) for at in range(granted + 1)]
    assert len(world.schedule()) == granted


def training(generator, world):
    pod, count = (
        replace(generator.member("", generator.random.choice("pq")), claims=False),
        generator.random.randint(1, 5),
    )
    spec = {key: value for key, value in pod.spec().items() if key != "limits"}
    trainer = {"numNodes": count, "resourcesPerNode": {"limits": b.texts(pod.spec()["limits"])}}
    books = world.books(
        t.runtime(t.replicated(**spec)), t.train_job(**trainer, metadata={"labels": {QUEUE: pod.queue}})
    )
    (job,) = Decider(books, Feasibility(books, NOW, PROFILES), TrainMemory(), NOW, allows_dra=True).plan().view.jobs
    assert job.pods == count
    empty = world.copy(groups=[Group("job", "kai", [replace(pod, name=f"t{at}") for at in range(count)], count)])
    empty.add_nodes(world.most - len(world.members))
    assert bool(job.warnings) == (not empty.schedule())


CHECKS = (one_gang, one_gang, a_backlog, removals, replicas, training)


def agree(seed):
    generator = Generator(seed)
    world = generator.world()
    for check in CHECKS:
        check(generator, world.copy())


# As many fewer under `make test-fast` as there are of Hypothesis' examples.
@pytest.mark.parametrize("seed", range(min(60, settings.default.max_examples * 60 // 100)))
def test_all_agree(seed):
    agree(seed)


@pytest.mark.parametrize("seed", [721, 793, 2887])
def test_they_agree_where_nodes_that_come_or_go_change_how_the_scheduler_packs(seed):
    agree(seed)


def test_a_pod_that_moves_from_dra_to_a_plugin_is_charged_there():
    """Its queue may have no more of the other node's model, so its own node stays."""
    world = World({"h100": Machine(8, 64, b.H100, "a", "plugin")}, {"q": (None, 1)}, most=1)
    world.on_sale = Machine(8, 64, L4, "a", "dra")
    world.add_nodes(1)
    world.groups = [Group("p", "", [Member("p", 2, 2, "q")], 1)]
    assert world.schedule() == {"p"}
    assert world.scale_nodes().plan.unneeded == []


@pytest.mark.opt_in
@pytest.mark.parametrize("seed", range(60, 5000))
def test_many_more(seed):
    agree(seed)
