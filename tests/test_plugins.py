"""Rules 3, 6 and 7 for device plugins, alone and beside DRA."""

from fractions import Fraction as F

import pytest

from tests import builders as b
from tests.builders import GPU, books, codes, container, gpus, held, ledger, node, pod, resource_slice, user


def h100s(count, **options):
    return node(units={GPU: count}, labels=b.nvidia_labels(count=count), **options)


def block(*objects):
    return ledger(*objects).report().rows[0].largest_free_block


@pytest.mark.parametrize(
    "fields, holds",
    [({"phase": phase}, 1) for phase in ("Pending", "Running", "Unknown")]
    + [({"phase": phase}, 0) for phase in ("Succeeded", "Failed")]
    + [({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}, 1), ({"on": None}, 0)],
)
def test_a_bound_pod_holds_its_units_until_it_has_finished(fields, holds):
    assert books(h100s(2), pod("p", limits={GPU: 1}, **fields))[1] == holds


def sidecar(count):
    return container({GPU: count}, restartPolicy="Always")


@pytest.mark.parametrize(
    "spec, holds",
    [
        ({"containers": [container({GPU: 1}), container({GPU: 2})]}, 3),
        ({"initContainers": [container({GPU: 3})]}, 3),
        ({"initContainers": [container({GPU: 1}), container({GPU: 1})]}, 2),
        ({"initContainers": [sidecar(1)]}, 3),
        ({"initContainers": [sidecar(1), container({GPU: 4}), sidecar(1)]}, 5),
        ({"overhead": {GPU: "1"}}, 3),
        ({"ephemeralContainers": [container({GPU: 4})]}, 2),
        ({"containers": [{"resources": {"requests": {GPU: "1"}}}]}, 1),
    ],
)
def test_the_effective_request(spec, holds):
    assert held(h100s(8), pod("p", limits={GPU: 2}, **spec)) == {"ml/p": holds}


def test_unhealthy_units_are_unavailable_unless_they_are_held():
    ill = h100s(4, healthy={GPU: 3})
    assert books(ill, pod("p", limits={GPU: 1})) == (4, 1, 2, 1, 0)
    assert books(ill, pod("p", limits={GPU: 4})) == (4, 4, 0, 0, 0)
    assert codes(ill, pod("p", limits={GPU: 4})) == ["unhealthy-device"]


def test_holders_of_more_than_exists_are_scaled_down():
    cluster = (h100s(2), pod("a", limits={GPU: 1}), pod("b", limits={GPU: 3}))
    assert held(*cluster) == {"ml/a": 0.5, "ml/b": 1.5}
    assert codes(*cluster) == ["overcommitted"]


def test_labels_without_an_offer_add_a_finding_and_no_cards():
    cluster = node(units={GPU: 0}, labels=b.nvidia_labels(count=8))
    assert books(cluster) == (0, 0, 0, 0, 0)
    assert codes(cluster) == ["driver-not-ready"]
    assert codes(node(units={"gpu.intel.com/i915": 1}, labels=b.nvidia_labels(count=8))) == ["driver-not-ready"]
    assert codes(cluster, resource_slice(None, gpus(8), pool="rack", allNodes=True)) == []


def test_pods_that_outlive_their_plugin_are_evidence_of_cards():
    (row,) = ledger(node(units={GPU: 0}, labels=b.nvidia_labels(count=8)), pod("p", limits={GPU: 2})).report().rows
    assert (row.name, b.figures(row), row.exact) == (b.H100, (2, 2, 0, 0, 0), False)


def test_pods_of_a_node_that_the_input_lacks_still_count():
    assert books(pod("p", limits={"nvidia.com/mig-3g.20gb": 1})) == (1, F(3, 7), 0, 0, F(4, 7))


def test_the_largest_free_block_counts_only_cards_that_must_be_untouched():
    sliced = node(units={GPU: 16}, labels=b.nvidia_labels(count=4, replicas=4))
    assert block(sliced) == 4
    assert block(sliced, pod("p", limits={GPU: 3})) == 1
    assert block(h100s(8, healthy={GPU: 7}), pod("p", limits={GPU: 2})) == 5
    assert block(h100s(8, unschedulable=True)) == 0


class TestPluginAndDraOnOneNode:
    def cluster(self, plugin_cards, dra_cards, plugin_held, dra_held, **options):
        holders = [pod("old", limits={GPU: plugin_held})] if plugin_held else []
        holders += user("new", *(f"gpu-{at}" for at in range(dra_held))) if dra_held else []
        return h100s(plugin_cards, **options), resource_slice("n1", gpus(dra_cards)), *holders

    @pytest.mark.parametrize(
        "given, expected",
        [((8, 8, 0, 0), (8, 0, 8)), ((8, 8, 2, 3), (8, 5, 3)), ((8, 4, 1, 1), (8, 2, 6)), ((2, 4, 2, 1), (4, 3, 1))],
    )
    def test_the_larger_count_and_the_holders_of_both(self, given, expected):
        cluster = self.cluster(*given)
        assert books(*cluster) == (*expected, 0, 0)
        assert block(*cluster) == expected[2]
        assert codes(*cluster) == ["dual-allocators"]

    def test_too_many_holders_are_scaled_down(self):
        cluster = self.cluster(4, 4, 4, 2)
        assert held(*cluster) == {"ml/old": F(8, 3), "ml/new": F(4, 3)}
        assert codes(*cluster) == ["overcommitted", "dual-allocators"]

    def test_they_are_scaled_once(self):
        assert held(*self.cluster(2, 2, 4, 1)) == {"ml/old": F(8, 5), "ml/new": F(2, 5)}

    def test_a_plugin_with_nothing_allocatable_offers_nothing(self):
        cluster = self.cluster(8, 8, 1, 0, healthy={GPU: 0})
        assert (books(*cluster), codes(*cluster)) == ((8, 1, 7, 0, 0), [])

    def test_no_named_card_is_called_free_while_the_plugin_holds_some(self):
        rows = ledger(*self.cluster(4, 4, 1, 1)).report(by="device").rows
        assert [(row.name, row.gpus, row.free) for row in rows] == [
            ("gpu.nvidia.com/n1/gpu-0", 1, 0),
            (f"n1 (other {b.H100})", 3, 2),
        ]

    def test_a_card_that_either_calls_unhealthy_is_unavailable(self):
        assert books(*self.cluster(4, 4, 0, 0, healthy={GPU: 3})) == (4, 0, 3, 1, 0)

    def test_different_vendors_add_up(self):
        cluster = (node(units={"amd.com/gpu": 2}), resource_slice("n1", gpus(4)))
        assert books(*cluster)[0] == 6
        assert codes(*cluster) == []

    def test_a_pod_from_before_the_migration_still_holds_its_card(self):
        cluster = (node(units={GPU: 0}), resource_slice("n1", gpus(4)), pod("old", limits={GPU: 1}))
        assert books(*cluster) == (4, 1, 3, 0, 0)
