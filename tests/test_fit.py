"""`fit`, and the what-if view under it."""

import json
from collections import Counter

import pytest

from gpuledger import InputError
from gpuledger.cluster.meta import Ref
from gpuledger.ledger.books import Books
from gpuledger.placement.pod_request import PodRequest
from gpuledger.placement.verdicts import Placement
from tests import builders as b
from tests.builders import GPU, NVIDIA, ask, gpu, gpus, node, pod, resource_slice, user
from tests.random_clusters import HOST, REQUIRED, ZONE, Generator
from tests.test_allocator import state_of

CLASSES = (b.nvidia_class(), b.nvidia_class("mig", "mig"))
OURS = {"labelSelector": {"matchLabels": {"app": "x"}}}


def fit(*manifest, cluster):
    return b.ask_about("fit", manifest, *CLASSES, *cluster)


def dra_nodes(*counts):
    return [each for at, count in enumerate(counts) for each in (node(f"n{at}"), resource_slice(f"n{at}", gpus(count)))]


def zones(*counts):
    return [node(f"n{at}", {GPU: count}, {ZONE: "ab"[at // 2]}) for at, count in enumerate(counts)]


def spread(**fields):
    return {"topologySpreadConstraints": [OURS | {"topologyKey": ZONE, "maxSkew": 1, **fields}]}


@pytest.mark.parametrize(
    "spec, most",
    [
        ({}, 10),
        ({"affinity": {"podAntiAffinity": {REQUIRED: [OURS | {"topologyKey": HOST}]}}}, 4),
        ({"affinity": {"podAffinity": {REQUIRED: [OURS | {"topologyKey": ZONE}]}}}, 7),
        (spread(), 7),
        (spread(minDomains=3), 2),
        ({"hostNetwork": True, "containers": [b.container({GPU: 1}, ports=[{"containerPort": 80}])]}, 4),
        ({"containers": [b.container({GPU: 2})]}, 4),
        ({"nodeName": "n3"}, 4),
    ],
)
def test_the_most_replicas(spec, most):
    results = [
        fit(b.deployment(count, {GPU: 1}, labels={"app": "x"}, **spec), cluster=zones(1, 2, 3, 4))
        for count in (most, most + 1)
    ]
    assert [(each.fits, len(each.placements), each.max_replicas) for each in results] == [
        (True, most, most),
        (False, 0, most),
    ]
    assert results[0].workloads[0].max_replicas_exact


def test_a_shortfall_says_how_far_it_got_and_why():
    result = fit(b.job(3, templates=["t"]), b.template("t", ask(4)), cluster=dra_nodes(8, 3, 1))
    assert "room for 2 of 3 pods" in result.reasons[0].message
    assert "the workload's own pods" in result.reasons[1].advice
    assert sorted(name for reason in result.reasons for name in reason.nodes) == ["n0", "n1", "n2"]


def test_a_shared_claim_goes_where_the_most_pods_fit_beside_it():
    cluster = [*dra_nodes(1, 8), pod("busy", "n0", {"cpu": 50})]
    result = fit(b.deployment(3, {"cpu": 10}, claims=["c"]), b.unallocated("c"), cluster=cluster)
    assert ({(each.node, *each.devices) for each in result.placements}, result.max_replicas) == (
        {("n1", f"{NVIDIA}/n1/gpu-0")},
        6,
    )


def test_an_arrangement_that_the_greedy_order_misses():
    jobs = {"a": (2, b.job_spec(1, {GPU: 3})), "b": (4, b.job_spec(1, {GPU: 2}))}
    result = fit(b.job_set(**jobs), cluster=zones(7, 7))
    assert (result.fits, Counter(each.node for each in result.placements)) == (True, {"n0": 3, "n1": 3})


def test_earlier_pods_give_up_the_devices_that_a_later_one_needs():
    cluster = (node(), resource_slice("n1", [gpu(0), gpu(1, b.A100), gpu(2, b.A100)]))
    picky = ask(where=f"device.attributes['{NVIDIA}'].productName == '{b.H100}'")
    group = b.leader_worker_set(1, 2, b.pod_template(templates=["picky"]), b.pod_template(templates=["any"]))
    result = fit(group, b.template("any", ask(2)), b.template("picky", picky), cluster=cluster)
    assert [[name[-1] for name in each.devices] for each in result.placements] == [["1", "2"], ["0"]]


def test_roles_that_want_the_same_devices_are_bounded_together_on_a_large_cluster():
    roles = (b.pod_template({"cpu": cpu}, templates=["t"]) for cpu in (1, 2))
    result = fit(b.leader_worker_set(31, 2, *roles), b.template("t", ask(4)), cluster=dra_nodes(*[7] * 61))
    assert (result.fits, result.max_replicas, result.workloads[0].max_replicas_exact) == (False, 30, True)


def test_whole_cards_and_whole_nodes_are_kept_free():
    (first, sets), (second, more_sets) = b.dynamic_mig(0), b.dynamic_mig(1)
    cluster = [
        node(),
        resource_slice("n1", first + second, counters=sets | more_sets),
        *user("a", "gpu-1-mig-3g20gb-4"),
    ]
    assert (
        "gpu-1-mig"
        in fit(b.deployment(1, templates=["t"]), b.template("t", ask(of="mig")), cluster=cluster)
        .placements[0]
        .devices[0]
    )
    cluster = [*dra_nodes(2, 8, 8), *user("a", "gpu-0", on="n2")]
    assert fit(b.deployment(1, templates=["t"]), b.template("t"), cluster=cluster).placements[0].node == "n2"


def test_each_pod_of_a_stateful_set_needs_a_volume_of_its_own():
    stateful = b.deployment(2, kind="StatefulSet")
    stateful["spec"]["volumeClaimTemplates"] = [b.volume_claim("data", of="local")]
    volumes = [b.volume(f"v{at}", of="local", reach=b.only_node(name)) for at, name in enumerate(("n0", "n0", "n1"))]
    result = fit(
        stateful, cluster=[*zones(1, 1, 1), b.storage_class("local", "kubernetes.io/no-provisioner"), *volumes]
    )
    assert (result.fits, result.max_replicas) == (True, 3)


def test_several_workloads_must_fit_together():
    result = fit(b.deployment(2, {GPU: 1}), b.job(2, {GPU: 1}), cluster=zones(3))
    assert (result.fits, result.max_replicas, [each.max_replicas for each in result.workloads]) == (False, None, [3, 1])


def test_a_constraint_that_a_webhook_would_add_cannot_be_told(run, save):
    group = b.leader_worker_set(1, 2, b.pod_template({GPU: 1}))
    group["metadata"]["annotations"] = {"leaderworkerset.sigs.k8s.io/exclusive-topology": ZONE}
    result = run("fit", save([group], "group.json"), "-f", save(zones(2)), "-o", "json")
    assert (result.exit_code, json.loads(result.stdout)["fits"]) == (4, None)


def test_too_many_pods_are_refused():
    with pytest.raises(InputError, match="limit of 150,000 pods"):
        fit(b.deployment(2_000_000_000), cluster=[node()])


class TestClusterState:
    def fitting(self, state, name):
        request = PodRequest(state, state.snapshot.pods[Ref("ml", name)])
        return [key for key, each in state.snapshot.nodes.items() if isinstance(request.try_node(each), Placement)]

    def test_removing_one_of_two_sharers_frees_nothing(self):
        sharers = [pod(name, "n0", claims=["c"]) for name in "ab"]
        state = state_of(
            [
                *CLASSES,
                *dra_nodes(1),
                b.claim("c", "gpu-0", on="n0"),
                *sharers,
                b.template("t"),
                pod("p", None, templates=["t"]),
            ]
        )
        seen = [self.fitting(state, "p")]
        with state.trial():
            for name in "ab":
                state.remove(state.snapshot.pods[Ref("ml", name)])
                seen.append(self.fitting(state, "p"))
        assert [*seen, self.fitting(state, "p")] == [[], [], ["n0"], []]

    def test_an_added_node_takes_pods_until_it_is_undone(self):
        state, other = (
            state_of([*CLASSES, b.template("t"), pod("p", None, templates=["t"])]),
            state_of(dra_nodes(1)).snapshot,
        )
        mark = state.mark()
        state.add_node(other.nodes["n0"], other.slices_by_site["n0"])
        assert self.fitting(state, "p") == ["n0"]
        state.undo(mark)
        assert self.fitting(state, "p") == []

    @pytest.mark.parametrize("seed", range(8))
    def test_placing_keeps_the_books_sound_and_undo_restores_everything(self, seed):
        generator = Generator(seed)
        state = state_of(generator.cluster(nodes=6, pods=30))
        snapshot, catalog = state.snapshot, state.inventory.catalog

        def picture():
            return sorted(map(repr, snapshot.objects())), [self.fitting(state, name) for name in generator.claim_specs]

        def errors():
            return [each for each in Books(snapshot, catalog).findings if each.severity == "error"]

        before, errors_before = picture(), errors()
        with state.trial():
            for name in generator.claim_specs:
                request = PodRequest(state, snapshot.pods[Ref("ml", name)])
                verdicts = [request.refusal or request.try_node(each) for each in snapshot.nodes.values()]
                if placement := next((each for each in verdicts if isinstance(each, Placement)), None):
                    state.place(request.pod, placement)
            assert state.mark() > 0
            assert errors() == errors_before
        assert picture() == before


def test_a_running_pods_anti_affinity_tells_equal_pods_apart():
    guard = pod("guard", "n0", affinity={"podAntiAffinity": {REQUIRED: [OURS | {"topologyKey": ZONE}]}})
    welcome, repelled = (b.deployment(1, {GPU: 1}, name=app, labels={"app": app}) for app in "wx")
    for manifest, most in (((welcome, repelled), [8, 0]), ((repelled, welcome), [0, 8])):
        result = fit(*manifest, cluster=[*zones(8), guard])
        assert (result.fits, [each.max_replicas for each in result.workloads]) == (False, most)


@pytest.mark.parametrize("field", ["matchLabelKeys", "mismatchLabelKeys"])
@pytest.mark.parametrize("replicas, fits", [(2, None), (3, False)])
def test_a_rule_on_a_label_that_differs_by_group_is_not_guessed(field, replicas, fits):
    term = OURS | {"topologyKey": ZONE, field: ["leaderworkerset.sigs.k8s.io/group-index"]}
    worker = b.pod_template({GPU: 4}, labels={"app": "x"}, affinity={"podAffinity": {REQUIRED: [term]}})
    result = fit(b.leader_worker_set(replicas, 2, worker), cluster=zones(8, 0, 8))
    assert (result.fits, result.max_replicas) == (fits, None)


def test_leaders_and_workers_that_avoid_each_other_are_counted_together():
    apart = {"podAntiAffinity": {REQUIRED: [OURS | {"topologyKey": HOST}]}}
    worker = b.pod_template({GPU: 1}, labels={"app": "x"}, affinity=apart)
    result = fit(b.leader_worker_set(6, 2, worker), cluster=[node(f"n{at}", {GPU: 8}) for at in range(10)])
    assert (result.fits, result.max_replicas, result.workloads[0].max_replicas_exact) == (False, 5, True)


def test_devices_are_added_up_over_different_templates():
    templates = [b.template("one", ask(1)), b.template("two", ask(2))]
    leader, worker = (b.pod_template(templates=[name]) for name in ("one", "two"))
    result = fit(b.leader_worker_set(27, 2, worker, leader), *templates, cluster=dra_nodes(*[8] * 10))
    assert (result.fits, result.max_replicas, result.workloads[0].max_replicas_exact) == (False, 26, True)


def test_no_is_not_said_where_another_choice_of_volume_would_do():
    only_first = b.only_node("n0")
    cluster = [
        *zones(1, 1),
        b.storage_class("static", "kubernetes.io/no-provisioner"),
        b.volume("anywhere", of="static"),
        b.volume("first", of="static", size=20, reach=only_first),
    ]
    workload = b.deployment(2, {GPU: 1}, kind="StatefulSet")
    workload["spec"]["volumeClaimTemplates"] = [b.volume_claim("data", of="static")]
    result = fit(workload, cluster=cluster)
    assert (result.fits, result.workloads[0].max_replicas_exact) == (None, False)


@pytest.mark.parametrize("replicas, verdicts", [(2, (True, None)), (3, (False,))])
def test_no_is_not_said_where_another_choice_of_pool_would_do(replicas, verdicts):
    pools = [resource_slice(name, gpus(1)) for name in ("all", "rack")]
    for pool, reach in zip(pools, ({"allNodes": True}, {"nodeSelector": rack_of_first()}), strict=True):
        del pool["spec"]["nodeName"]
        pool["spec"] |= reach
    nodes = [node("n0", {GPU: 1}, {ZONE: "a"}), node("n1", {GPU: 1}, {ZONE: "b"})]
    workload = b.deployment(replicas, {GPU: 1}, templates=["one"])
    assert fit(workload, b.template("one", ask()), cluster=[*nodes, *pools]).fits in verdicts


def rack_of_first():
    return {"nodeSelectorTerms": [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["a"]}]}]}


def test_a_pod_groups_claim_is_counted_once_for_all_shapes():
    entry = {"name": "t0", "resourceClaimTemplateName": "one"}
    group = b.resource("scheduling.k8s.io/v1alpha2", "PodGroup", "g", "ml", spec={"resourceClaims": [entry]})
    member = {"templates": ["one"], "schedulingGroup": {"podGroupName": "g"}}
    jobs = [b.deployment(count, {"cpu": cpus}, name=f"d{cpus}", **member) for count, cpus in ((3, 3), (6, 2))]
    cluster = [node(f"n{at}", {"cpu": 7}) for at in range(3)]
    cluster += [group, b.template("one", ask()), resource_slice(None, gpus(1), pool="all", allNodes=True)]
    assert fit(*jobs, cluster=cluster).fits is True
