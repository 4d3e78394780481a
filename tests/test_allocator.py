"""The allocator against brute force, on small random cases."""

import itertools
import sys

import pytest

from gpuledger.cluster.meta import Ref
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.pod_request import PodRequest
from gpuledger.placement.verdicts import Placement
from tests import builders as b
from tests import oracle
from tests.random_clusters import Generator


def state_of(objects):
    books = b.ledger(*objects)._books
    return ClusterState(books.snapshot, books.catalog)


def results_of(placement):
    return [[(each.request, tuple(each.device_id)) for each in grant.results] for grant in placement.grants]


def test_the_oracle_does_not_use_placement():
    modules = {getattr(value, "__module__", "") for value in vars(oracle).values()}
    assert "gpuledger.selection.matching" in modules
    assert not [name for name in modules & sys.modules.keys() if "placement" in name]


@pytest.mark.parametrize("seed", range(25))
def test_verdicts_agree_with_brute_force_and_allocations_are_valid(seed):
    generator = Generator(seed, devices_only=True)
    objects = generator.cluster(nodes=4, pods=25)
    state, rules = state_of(objects), oracle.Oracle(objects)
    verdicts = set()
    for name, specs in generator.claim_specs.items():
        request = PodRequest(state, state.snapshot.pods[Ref("ml", name)])
        for node in state.snapshot.nodes.values():
            verdict = request.try_node(node)
            fits = isinstance(verdict, Placement)
            if fits or not verdict.fatal:
                verdicts.add(fits)
                assert fits == rules.can_allocate(node.metadata.name, specs), (name, node.ref, verdict)
                assert not fits or rules.is_valid(node.metadata.name, specs, results_of(verdict))
    assert verdicts == {True, False}


@pytest.mark.parametrize("seed", range(40))
def test_fit_agrees_with_brute_force(seed):
    """A group of a leader and a worker, against every way to deal its pods onto two nodes."""
    generator = Generator(seed, devices_only=True)
    objects = [each for each in generator.cluster(nodes=2, pods=0) if "rack" not in str(each)]
    specs = []
    while len(specs) < 2:
        spec = generator.template(f"t{len(specs)}")
        usable = len(spec["devices"]["requests"]) == 1 and not any(
            word in str(spec) for word in ("All", "admin", "fpga")
        )
        specs += [spec] * usable
        objects += generator.objects[-1:] * usable
    rules = oracle.Oracle(objects)

    def fits(groups):
        return any(
            rules.can_allocate("n0", [specs[0]] * leaders + [specs[1]] * workers)
            and rules.can_allocate("n1", [specs[0]] * (groups - leaders) + [specs[1]] * (groups - workers))
            for leaders, workers in itertools.product(range(groups + 1), repeat=2)
        )

    manifest = b.leader_worker_set(2, 2, b.pod_template(templates=["t1"]), b.pod_template(templates=["t0"]))
    result = b.ask_about("fit", [manifest], *objects)
    assert result.fits == fits(2)
    assert result.workloads[0].max_replicas_exact
    assert min(result.max_replicas, 3) == sum(map(fits, (1, 2, 3)))
