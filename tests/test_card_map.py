"""The page's cards add up to the ledger's figures, for every way of sharing."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from gpuledger.views.fleet import fleet
from tests import builders as b
from tests.sharing import SCHEMES
from tests.strategies import clusters


def check(objects):
    ledger = b.ledger(*objects)
    shown, held = fleet(ledger._books, None, cluster="c", now=0), Counter()
    for node in shown.nodes:
        drawn = Counter()
        for card in node.cards:
            assert sum(piece.share for piece in card) == 1
            for share, holder, *_ in card:
                drawn[holder if isinstance(holder, str) else "held"] += share
                held[holder] += share
        figures = len(node.cards), drawn["held"], drawn["free"] + drawn["part"], drawn["unavailable"], drawn["unknown"]
        assert figures == node.counts
        assert drawn["free"] == ledger._books.accounts[node.name].whole_free.total()
    assert [held[at] for at in range(len(shown.holders))] == [each.allocated for each in shown.holders]
    assert sum(len(node.cards) for node in shown.nodes) == shown.totals.gpus


@given(clusters())
def test_under_dra_and_device_plugins(cluster):
    check(cluster)


@given(st.sampled_from(sorted(SCHEMES)), st.lists(st.tuples(st.integers(0, 2), st.integers(1, 7)), max_size=6))
def test_under_each_sharing_scheme(name, holders):
    check([SCHEMES[name].node(3), *SCHEMES[name].running(holders)])
