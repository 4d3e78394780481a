import pytest

from gpuledger.cluster.gaps import Gap
from gpuledger.connect.files import read_snapshot
from gpuledger.policy.budgets import Budgets
from tests.builders import budget, pod

NOT_READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "False"}]}


def web(name, **options):
    return pod(name, metadata={"labels": {"app": "web"}}, **options)


@pytest.mark.parametrize(
    "objects, refusal",
    [
        ([web("a"), web("b")], ""),
        ([web("a"), web("b"), budget(2)], ""),
        ([web("a"), web("b"), budget(1)], "ml/web allows only 1 more"),
        ([web("a"), budget(0)], "ml/web allows no more"),
        ([pod("a"), budget(0)], ""),
        ([web("a", namespace="other"), budget(0)], ""),
        ([pod("a"), budget(0, selector={})], "allows no more"),
        ([web("a"), budget(0, selector=None)], ""),
        ([web("a", phase="Pending"), budget(0)], ""),
        ([web("a", status=NOT_READY), budget(0)], "allows no more"),
        ([web("a", status=NOT_READY), budget(0, unhealthyPodEvictionPolicy="AlwaysAllow")], ""),
        ([web("a"), budget(5), budget(5, name="second")], "more than one"),
        ([web("a"), budget(5) | {"metadata": {"name": "web", "namespace": "ml", "generation": 2}}], "allows no more"),
    ],
)
def test_all_pods_at_once(objects, refusal, save):
    snapshot = read_snapshot([save(objects)])
    found = Budgets(snapshot).refusal(snapshot.pods.values())
    assert refusal in found and bool(found) == bool(refusal)


def test_what_a_plan_has_spent_is_gone(save):
    snapshot = read_snapshot([save([web("a"), web("b"), budget(1)])])
    budgets, (first, second) = Budgets(snapshot), snapshot.pods.values()
    assert not budgets.refusal([second])
    budgets.spend([first])
    assert budgets.refusal([second])


def test_budgets_that_could_not_be_read_forbid_every_eviction(save):
    snapshot = read_snapshot([save([web("a")])])
    snapshot.gaps.append(Gap("forbidden", "PodDisruptionBudget"))
    assert "could not be read" in Budgets(snapshot).refusal(snapshot.pods.values())
