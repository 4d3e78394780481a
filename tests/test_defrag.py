"""`defrag`, and its plans against a search through every arrangement."""

import random
from itertools import combinations, product

import pytest

from tests import builders as b
from tests.builders import GPU, node
from tests.scheduler import builders as kai
from tests.test_what_if import WEB, job, moves, nodes, replica

WAITING = b.pod("big", None, {GPU: 4})


def plan(first, second=None, *others):
    """Each of two nodes of four cards has a pod. The second cannot move unless another is given."""
    second = second or b.pod("bare", "n2", {GPU: 2})
    return b.ledger(*nodes(4, 4), first, second, *others, WAITING).defrag("ml/big")


def test_one_move_makes_room():
    result = plan(replica("a", "n1", 2))
    assert (result.possible, moves(result), result.is_fewest) == (True, {"ml/a": "n2"}, True)
    assert [(each.pod, each.node) for each in result.placements] == [("ml/big", "n1")]


@pytest.mark.parametrize(
    "pod, others",
    [
        (b.pod("a", "n1", {GPU: 2}), []),
        (replica("a", "n1", 2, "Workflow"), []),
        (
            replica(
                "a", "n1", 2, metadata={"annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}}
            ),
            [],
        ),
        (replica("a", "n1", 2, metadata=WEB), [b.budget(0)]),
        (replica("a", "n1", 2, nodeSelector={"kubernetes.io/hostname": "n1"}), []),
        (
            replica("a", "n1", 2, "Job"),
            [b.resource("batch/v1", "Job", "a", "ml", spec=b.job_spec(1) | {"backoffLimit": 0})],
        ),
        (
            replica("a", "n1", 2, "Job", {"annotations": {"pod-group-name": "g"}}),
            [kai.pod_group("g", 2), replica("z", "n2", 0, "Job", {"annotations": {"pod-group-name": "g"}})],
        ),
    ],
)
def test_what_is_never_moved(pod, others):
    result = plan(pod, None, *others)
    assert (result.possible, result.moves) == (False, [])


def test_a_service_moves_before_a_job_and_a_low_priority_before_a_high():
    assert moves(plan(replica("a", "n1", 2, "Job"), replica("z", "n2", 2))) == {"ml/z": "n1"}
    assert moves(plan(replica("a", "n1", 2, priority=5), replica("z", "n2", 2, priority=1))) == {"ml/z": "n1"}


def test_room_for_a_file(save):
    ledger = b.ledger(*nodes(4, 4, 4), *(replica(f"p{at}", f"n{at}", 1) for at in (1, 2, 3)))
    results = [ledger.defrag_for(save([b.deployment(count, {GPU: 4})], "app.json")) for count in (2, 3)]
    assert [(each.possible, len(each.moves)) for each in results] == [(True, 2), (False, 0)]


@pytest.mark.parametrize("retries, is_possible", [(1, False), (2, True)])
def test_no_more_pods_of_a_job_move_than_it_has_retries(retries, is_possible):
    pods = replica("a-0", "n1", 1, "Job"), replica("a-1", "n1", 1, "Job")
    assert plan(pods[0], None, pods[1], job("a", backoffLimit=retries)).possible is is_possible


def test_a_move_comes_after_the_one_that_makes_room_for_it():
    pods = replica("a", "n1", 3), replica("z", "n2", 1)
    result = b.ledger(*nodes(4, 3, 1), *pods, WAITING).defrag("ml/big")
    assert (list(moves(result).items()), result.warnings) == ([("ml/z", "n3"), ("ml/a", "n2")], [])


def test_pods_that_trade_places_are_said_to_move_together():
    pods = replica("a", "n1", 3), replica("z", "n2", 1), b.pod("big", None, {GPU: 2, "example.com/nic": 1})
    first = node("n1", {GPU: 3, "example.com/nic": 1})
    result = b.ledger(first, node("n2", {GPU: 3}), *pods).defrag("ml/big")
    assert (moves(result), ["together" in each for each in result.warnings]) == ({"ml/a": "n2", "ml/z": "n1"}, [True])


@pytest.mark.parametrize("gpus, priority, is_named", [(3, 9, True), (3, -1, False), (8, 9, False)])
def test_a_pod_that_is_ahead_in_line_and_would_take_the_room_is_named(gpus, priority, is_named):
    result = plan(replica("a", "n1", 2), None, b.pod("rival", None, {GPU: gpus}, priority=priority))
    assert (moves(result), any("ml/rival" in each for each in result.warnings)) == ({"ml/a": "n2"}, is_named)


class SmallCase:
    """Nodes of (cards, CPUs), pods of (cards, CPUs, kind, node), and equal pods that do not fit as things are."""

    def __init__(self, seed):
        rng = random.Random(seed)
        while True:
            self.nodes = [(rng.choice([4, 8]), rng.choice([8, 16, 64])) for _ in range(rng.randint(2, 4))]
            self.pods, self.allowed = [], rng.randint(0, 2)
            for _ in range(rng.randint(3, 8)):
                kind = rng.choice(["free", "free", "free", "budget", "bare"])
                self.pods.append(
                    (rng.choice([0, 1, 1, 2, 2, 3, 4]), rng.randint(1, 6), kind, rng.randrange(len(self.nodes)))
                )
            self.wanted = [(rng.choice([3, 4, 6, 8]), rng.randint(1, 8))] * rng.choice([1, 1, 2])
            spare = sum(each[0] for each in self.nodes) - sum(each[0] for each in (*self.pods, *self.wanted))
            if spare >= 0 and self.holds({}, []) and not self.can_move([]):
                return

    def holds(self, moved, homes):
        placed = [(*pod[:2], moved.get(at, pod[3])) for at, pod in enumerate(self.pods)]
        placed += [(*pod, home) for pod, home in zip(self.wanted, homes, strict=False)]
        kinds = [self.pods[at][2] for at in moved]
        return ("bare" not in kinds and kinds.count("budget") <= self.allowed) and all(
            sum(each[part] for each in placed if each[2] == at) <= size[part]
            for at, size in enumerate(self.nodes)
            for part in (0, 1)
        )

    def can_move(self, chosen):
        elsewhere = [[at for at in range(len(self.nodes)) if at != self.pods[each][3]] for each in chosen]
        homes = list(product(range(len(self.nodes)), repeat=len(self.wanted)))
        return any(self.holds(dict(zip(chosen, to, strict=True)), each) for to in product(*elsewhere) for each in homes)

    def fewest(self):
        movable = [at for at, pod in enumerate(self.pods) if pod[2] != "bare"]
        sets = (each for size in range(1, len(movable) + 1) for each in combinations(movable, size))
        return next((len(each) for each in sets if self.can_move(each)), None)

    def defrag(self):
        objects = [node(f"n{at}", {GPU: cards, "cpu": cpu}) for at, (cards, cpu) in enumerate(self.nodes)]
        for at, (cards, cpu, kind, on) in enumerate(self.pods):
            metadata = {} if kind == "bare" else b.owned_by("ReplicaSet", f"r{at}") | (WEB if kind == "budget" else {})
            objects.append(b.pod(f"p{at}", f"n{on}", {GPU: cards, "cpu": cpu}, metadata=metadata))
        for at, (cards, cpu) in enumerate(self.wanted):
            objects.append(b.pod(f"w{at}", None, {GPU: cards, "cpu": cpu}, metadata=b.owned_by("StatefulSet", "w")))
        return b.ledger(*objects, b.budget(self.allowed)).defrag("statefulset/ml/w")


@pytest.mark.parametrize("seeds", [range(120), pytest.param(range(120, 3000), marks=pytest.mark.opt_in)])
def test_every_plan_works_and_is_as_short_as_any(seeds):
    solvable = shortest = 0
    for seed in seeds:
        case = SmallCase(seed)
        result, fewest = case.defrag(), case.fewest()
        if result.possible:
            moved = {int(each.pod.removeprefix("ml/p")): int(each.to[1:]) for each in result.moves}
            assert len(result.placements) == len(case.wanted), seed
            assert case.holds(moved, [int(each.node[1:]) for each in result.placements]), seed
            steps = (dict(list(moved.items())[:count]) for count in range(len(moved)))
            assert result.warnings or all(case.holds(each, []) for each in steps), seed
            assert len(moved) == fewest or not result.is_fewest, seed
        assert result.possible is not False or fewest is None, seed
        solvable += fewest is not None
        shortest += bool(result.possible) and len(result.moves) == fewest
    print(f"{shortest} of {solvable} with a plan got the shortest")
    assert shortest >= 0.99 * solvable > len(seeds) / 5
