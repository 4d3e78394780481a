"""`fit` names the pods that `schedule` then evicts."""

import json
import random

import pytest

from gpuledger.cluster.gaps import Gap
from gpuledger.connect.files import read_manifest_bytes
from gpuledger.views.fit import fit
from gpuledger.workloads.manifest import Manifest
from tests import builders as b
from tests.scheduler.builders import NOW, books_of, dra_node, gang, gpu_node, plan, pod, pods, queue, shard


def victims(books, *objects, now=NOW):
    found = fit(books, Manifest("file", *read_manifest_bytes(json.dumps(objects).encode(), "file")), now)
    assert not found.victims or (found.fits, found.reasons[0].code) == (False, "needs-preemption")
    return sorted(each.pod.partition("/")[2] for each in found.victims)


def borrowed(**lender):
    return gpu_node("n1", 4), queue("a", **lender), queue("b", 2), pod("a", 4, "n1", queue="a")


@pytest.mark.parametrize("scheduler", ["gpuledger", "kai-scheduler"])
def test_a_queue_would_take_back_its_quota(scheduler):
    cluster = (
        gpu_node("n1", 4),
        queue("a", 2),
        queue("b", 2),
        *pods("a", 4, 1, "n1", queue="a", schedulerName=scheduler),
    )
    books = books_of(*cluster)
    assert len(victims(books, *gang("new", 2, 1, queue="b", schedulerName=scheduler))) == 2
    assert victims(books, *gang("new", 3, 1, queue="b", schedulerName=scheduler)) == []


def test_with_no_queue_a_higher_priority_still_preempts():
    books = books_of(gpu_node("n1", 2), pod("low", 2, "n1", priority=10))
    assert (victims(books, pod("new", 1)), victims(books, pod("new", 1, preemptionPolicy="Never"))) == (["low"], [])


def test_a_minimum_runtime_counts_to_the_time_of_the_question():
    young = pod("a", 4, "n1", queue="a", status={"startTime": "2026-09-01T11:59:00Z"})
    books, new = books_of(*borrowed(reclaimMinRuntime="2m")[:3], young), pod("new", 2, queue="b")
    assert (victims(books, new), victims(books, new, now=NOW + 61)) == ([], ["a"])


def test_a_share_that_depends_on_past_usage_is_not_guessed():
    books = books_of(*borrowed(weight=0), shard(usageDBConfig={"clientType": "prometheus"}))
    assert [victims(books, pod("new", gpus, queue="b")) for gpus in (2, 3)] == [["a"], []]
    assert victims(books_of(*borrowed(weight=0)), pod("new", 3, queue="b")) == ["a"]


@pytest.mark.parametrize("kind", ["PodDisruptionBudget", "PriorityClass"])
def test_no_victim_is_named_on_a_doubt(kind):
    books = books_of(*borrowed())
    books.snapshot.gaps.append(Gap(f"{kind} could not be read", kind))
    assert victims(books, pod("new", 2, queue="b")) == []


def random_case(rng):
    through_dra, cluster = rng.random() < 0.5, [b.nvidia_class(), *(b.template(f"t{n}", b.ask(n)) for n in (1, 2, 4))]
    cluster += [queue(name, rng.choice([0, 2, 4, 6]), rng.choice([-1, -1, 6])) for name in "abc"]
    for node in ("n1", "n2", "n3"):
        cluster += dra_node(node, 4) if through_dra else [gpu_node(node, 4)]
        card = 0
        while (card := card + (size := rng.choice([1, 1, 2]))) <= 4:
            name, cards = f"{node}-{card}", [f"gpu-{at}" for at in range(card - size, card)]
            holds = {"claims": [name]} if through_dra else {"gpus": size}
            terms = {"queue": rng.choice("abc"), "priority": rng.choice([10, 50, 60, 100]), "labels": {"app": "web"}}
            cluster += [b.claim(name, *cards, on=node)] * through_dra
            cluster.append(pod(name, on=node, metadata=b.owned_by("StatefulSet", name), **terms, **holds))
    cluster += [b.budget(rng.randint(0, 2))] * (rng.random() < 0.3)
    size = rng.choice([1, 2, 4])
    asks = {"templates": [f"t{size}"]} if through_dra else {"gpus": size}
    return cluster, gang("new", rng.randint(1, 3), queue=rng.choice("abc"), **asks)


def test_they_are_the_pods_that_the_scheduler_evicts():
    plans = []
    for seed in range(150):
        cluster, new = random_case(random.Random(seed))
        plans.append(planned := plan(*cluster, *new))
        assert victims(books_of(*cluster), *new) == planned.evicted, f"seed {seed}"
    reasons = {each.reason.split()[0] for planned in plans for each in planned.decision.plan.evictions}
    assert reasons == {"Moved", "Reclaimed", "Preempted"}
