"""A quick run of the comparison with kube-scheduler. docs/placement.md has a long one."""

from collections import Counter

import pytest

from tests.control_plane.differential import AGREE, compare


@pytest.fixture(scope="module")
def plane_without_scheduler(plane):
    plane.kill("scheduler")
    yield plane
    plane.admin.wipe()
    plane.start_scheduler()


@pytest.mark.parametrize("seed", [0, 7])
def test_every_verdict_is_the_schedulers_or_differs_by_a_known_fault(seed, plane_without_scheduler):
    verdicts = list(compare(plane_without_scheduler, seed))
    assert [detail for outcome, detail in verdicts if outcome.isupper()] == []
    outcomes = Counter(outcome for outcome, _ in verdicts)
    assert all(outcomes[each] > 10 for each in AGREE)
