"""Books that follow changes must always equal books counted from scratch."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuledger.api import load_catalog
from gpuledger.cluster.snapshot import Event, Snapshot
from gpuledger.connect.files import DEMO, read_bytes, read_snapshot
from gpuledger.ledger.books import Books
from gpuledger.views.report import report
from tests import builders as b
from tests.random_clusters import Generator
from tests.strategies import clusters

CATALOG = load_catalog(None)
GROUPINGS = ("model", "node", "device", "pod", "workload")


def decoded(cluster):
    return list(read_bytes(json.dumps(b.as_list(*cluster)).encode(), "test")[0])


def follow(first, others, rng, events):
    """Put and delete objects of several clusters that use the same names, reading a part of the books now and then."""
    books, known = Books(Snapshot(first), CATALOG, follow=True), [*first, *others]
    present = {(obj.kind, obj.ref): obj for obj in first}
    for step in range(events):
        if step == 0 or rng.random() < 0.5:
            getattr(books, rng.choice(["counts", "waiting", "findings", "complete"]))
        obj, deleted = rng.choice(known), rng.random() < 0.3
        books.snapshot.apply(Event(obj, deleted))
        present.pop((obj.kind, obj.ref), None)
        present |= {} if deleted else {(obj.kind, obj.ref): obj}
        if rng.random() < 0.4:
            scratch = Books(Snapshot(present.values()), CATALOG)
            assert books.counts == scratch.counts
            by = rng.choice(GROUPINGS)
            assert report(books, by=by) == report(scratch, by=by)


@given(clusters(), clusters(), st.integers(0, 999))
def test_any_events_on_clusters_that_should_never_arise(first, second, seed):
    follow(decoded(first), decoded(second), random.Random(seed), 30)


@pytest.mark.parametrize("seed", range(6))
def test_events_on_clusters_with_templates_and_taint_rules(seed):
    first, second = (decoded(Generator(seed + at).cluster(4, 8)) for at in (0, 100))
    follow(first, second, random.Random(seed), 100)


@pytest.mark.parametrize("seed", range(6))
def test_events_on_the_demo(seed):
    follow(list(read_snapshot([DEMO]).objects()), [], random.Random(seed), 100)
