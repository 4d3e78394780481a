"""What must hold for any cluster."""

from fractions import Fraction

from hypothesis import assume, given
from hypothesis import strategies as st

from tests import builders as b
from tests.strategies import clusters

GROUPINGS = ("model", "node", "device", "namespace", "workload", "pod", "label=team")


@given(clusters())
def test_the_books_balance(cluster):
    ledger = b.ledger(*cluster)
    totals = ledger.report().totals
    for by in GROUPINGS[:3]:
        rows = [b.figures(row) for row in ledger.report(by=by).rows]
        for gpus, *parts in [*rows, b.figures(totals)]:
            assert gpus == sum(parts)
            assert all(part >= 0 and isinstance(part, int | Fraction) for part in parts)
            assert by == "device" or gpus == int(gpus)
        assert tuple(sum(row[at] for row in rows) for at in range(5)) == b.figures(totals)
    for by in GROUPINGS[3:]:
        rows = ledger.report(by=by).rows
        assert (sum(row.allocated for row in rows), sum(row.pending for row in rows)) == (
            totals.allocated,
            totals.pending,
        )
    for row in ledger.report().rows:
        assert 0 <= row.largest_free_block <= row.free
    for row in ledger.report(by="node").rows:
        here = [each for each in ledger.report(by="pod").rows if row.name in each.nodes]
        assert {each.name for each in here} <= {holder.name for holder in ledger.who(row.name).holders}


@given(clusters(), st.randoms(use_true_random=False))
def test_the_order_of_objects_does_not_matter(cluster, random):
    first, second = b.ledger(*cluster), b.ledger(*random.sample(cluster, len(cluster)))
    for by in GROUPINGS:
        assert first.report(by=by) == second.report(by=by)


@given(clusters(), st.data())
def test_one_more_pod_on_a_shared_claim_changes_no_total(cluster, data):
    names = {each["metadata"]["name"] for each in cluster if each["kind"] == "ResourceClaim"}
    users = [
        (each["spec"].get("nodeName"), entry["resourceClaimName"])
        for each in cluster
        if each["kind"] == "Pod" and each["status"]["phase"] != "Succeeded"
        for entry in each["spec"].get("resourceClaims", [])
        if entry["resourceClaimName"] in names
    ]
    assume(users)
    on, name = data.draw(st.sampled_from(users))
    assert b.ledger(*cluster, b.pod("extra", on, claims=[name])).report().totals == b.ledger(*cluster).report().totals
