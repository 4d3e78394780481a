"""What `why`, `fit`, `snapshot` and the controllers say of gangs, queues and the scheduler's own rules."""

import json

import pytest

from gpuledger.placement import search
from tests import builders as b
from tests.nodes import builders as n
from tests.scheduler.builders import dra_node, gang, gpu_node, plan, pod, pod_group, pods, queue
from tests.training import builders as t

RACK = "example.com/rack"
DUAL = (gpu_node("dual", 8), b.resource_slice("dual", b.gpus(8)))
OURS = {"schedulerName": "gpuledger"}


def why(name, *objects):
    result = b.ledger(*objects).why(f"ml/{name}")
    return result.schedulable, result.reasons[0].code if result.reasons else None


def gap(kind):
    return {
        "apiVersion": "gpuledger/v1",
        "kind": "Gap",
        "metadata": {"name": "g"},
        "spec": {"message": "m", "kind": kind},
    }


def kubeflow(kind="PyTorchJob", field="pytorch", version="v1", status=None, gpus=4, **spec):
    roles = {"Launcher" if kind == "MPIJob" else "Master": 1, "Worker": 2}
    specs = {
        name: {"replicas": count, "template": b.pod_template({b.GPU: gpus}, **OURS)} for name, count in roles.items()
    }
    return b.resource(
        f"kubeflow.org/{version}", kind, "j", "ml", spec={f"{field}ReplicaSpecs": specs, **spec}, status=status or {}
    )


def members_of(job, count, **options):
    owner = {"apiVersion": job["apiVersion"], "kind": job["kind"], "name": "j", "controller": True}
    return pods("j", count, 4, metadata={"ownerReferences": [owner]}, **options)


def native(minimum, **spec):
    policy = {"gang": {"minCount": minimum}}
    return b.resource("scheduling.k8s.io/v1beta1", "PodGroup", "g", "ml", spec={"schedulingPolicy": policy, **spec})


@pytest.mark.parametrize(
    ("objects", "answer"),
    [
        (gang("g", 2, 4), (True, None)),
        (gang("g", 3, 4), (False, "shortfall")),
        (gang("g", 2, 1, minimum=3), (False, "gang-incomplete")),
        (gang("g", 2, 1, spec={"topologyConstraint": {"requiredTopologyLevel": RACK}}), (False, "topology-key")),
        (pods("g", 2, 1, group="absent"), (False, "gang-incomplete")),
        ([*pods("g", 2, 1, group="absent"), gap("KaiPodGroup")], (None, "cannot-tell")),
        (pods("g", 2, 1, group="absent", schedulerName="kai-scheduler"), (None, "cannot-tell")),
        (pods("g", 2, 1, group="absent", schedulerName="default-scheduler"), (True, None)),
        ([queue("q", 0, 3), pod("g-0", 4, queue="q")], (False, "queue-limit")),
        ([queue("q", 0, 3), pod("g-0", 4, queue="q", schedulerName="kai-scheduler")], (False, "queue-limit")),
        ([queue("q", 0, 3), pod("g-0", 4, queue="q", schedulerName="default-scheduler")], (True, None)),
        ([queue("q", 2), pod("g-0", 4, queue="q", priority=100)], (False, "queue-quota")),
        ([queue("q", notes={"gpuledger/model-limit": "H100=3"}), pod("g-0", 4, queue="q")], (False, "queue-limit")),
        ([queue("q"), pod("g-0", 4, queue="other")], (False, "missing-queue")),
        ([gap("Queue"), pod("g-0", 4)], (None, "cannot-tell")),
        ([gap("Queue"), pod("g-0", 4, schedulerName="default-scheduler")], (True, None)),
        ([pod("g-0", notes={"gpu-fraction": "1.5"})], (False, "unsupported-fraction")),
        (
            [native(3), *pods("g", 3, 4, schedulingGroup={"podGroupName": "g"}, schedulerName="default-scheduler")],
            (False, "shortfall"),
        ),
        (
            [native(1, parentCompositePodGroupName="c"), pod("g-0", 1, schedulingGroup={"podGroupName": "g"})],
            (None, "cannot-tell"),
        ),
        (
            [
                pod_group("g", 3),
                pod("done", 4, "n1", group="g", phase="Succeeded"),
                pod("on", 4, "n1", group="g"),
                pod("g-0", 4, group="g"),
            ],
            (True, None),
        ),
    ],
)
def test_why_answers_for_the_gang_and_its_queue(objects, answer):
    assert why("g-0", gpu_node("n1", 8), *objects) == answer


def test_only_our_scheduler_refuses_a_node_with_two_allocators():
    assert why("p", *DUAL, pod("p", 1)) == (False, "dual-allocators")
    assert why("p", *DUAL, pod("p", 1, schedulerName="default-scheduler")) == (True, None)
    assert why("p", *DUAL, pod("p")) == (True, None)


def test_why_names_the_nodes_where_the_pod_alone_fits(run, save):
    result = run("why", "ml/g-0", "-f", save([gpu_node("n1", 8), *gang("g", 3, 4)]))
    assert result.exit_code == 1
    words = " ".join(result.stdout.split())
    assert "alone fits on n1, but it cannot start" in words
    assert "PodGroup ml/g needs 3 pods together, and there is room for 2" in words


def test_commands_learn_the_schedulers_name_and_node_selector(run, save):
    waiting = n.pending("p", {b.GPU: 4}, schedulerName="batch")
    cluster = save([b.node("free", {b.GPU: 4}), *n.fleet("a", n.plugin(), capacity={"labels": "pool=gpu"}), waiting])
    flags = ("--scheduler-name", "batch", "--scheduler-node-selector", "pool=gpu")
    for given, status, target in (((), 0, 0), (flags, 1, 1)):
        assert run("why", "ml/p", "-f", cluster, *given).exit_code == status
        found = json.loads(run("scale-nodes", "-f", cluster, "--now", n.ago(0), "-o", "json", *given).stdout)
        assert found["groups"][0]["target"] == target
    assert run("why", "ml/p", "-f", cluster, "--scheduler-node-selector", "a=b=(").exit_code == 2


@pytest.mark.parametrize(
    ("job", "waiting", "bound"),
    [
        (kubeflow(), 3, 0),
        (kubeflow("TFJob", "tf"), 3, 0),
        (kubeflow("XGBoostJob", "xgb"), 3, 0),
        (kubeflow("JAXJob", "jax"), 3, 0),
        (kubeflow("MPIJob", "mpi", "v2beta1"), 3, 0),
        (kubeflow("MPIJob", "mpi", "v2beta1"), 2, 0),
        (kubeflow("MPIJob", "mpi", "v2beta1", launcherCreationPolicy="WaitForWorkersReady"), 2, 2),
        (kubeflow(elasticPolicy={"minReplicas": 2}), 3, 2),
        (kubeflow(runPolicy={"schedulingPolicy": {"minAvailable": 2}}), 3, 2),
        (kubeflow(status={"replicaStatuses": {"Worker": {"succeeded": 1}}}), 2, 2),
    ],
)
def test_kubeflows_jobs_are_gangs(job, waiting, bound):
    assert len(plan(gpu_node("n1", 8), job, *members_of(job, waiting)).bound) == bound


def test_a_kubeflow_job_is_sized_and_fitted():
    assert b.ask_about("size", [kubeflow()], gpu_node("n1", 8)).workloads[0].total_gpus == 12
    assert [b.ask_about("fit", [kubeflow()], gpu_node("n1", cards)).fits for cards in (11, 12)] == [False, True]


@pytest.mark.parametrize(("mode", "evicted"), [({"single": {}}, 1), ({"all": {}}, 4), ("PodGroup", 4)])
def test_a_group_that_is_disrupted_as_one_loses_no_pod_alone(mode, evicted):
    running = pods("g", 4, 2, "n1", schedulingGroup={"podGroupName": "g"}, priority=10)
    result = plan(gpu_node("n1", 8), native(2, disruptionMode=mode), *running, pod("urgent", 2, priority=90))
    assert len(result.evicted) == evicted


def test_the_most_replicas_are_bounded_by_a_topology_and_a_queue():
    racks = [gpu_node(f"n{at}", 8, labels={RACK: rack}) for at, rack in enumerate("aabbbc")]
    made = b.leader_worker_set(1, 2, b.pod_template({b.GPU: 8}, **OURS))
    assert b.ask_about("fit", [made], *racks).max_replicas == 3
    made["metadata"]["annotations"] = {"kai.scheduler/topology-required-placement": RACK}
    (row,) = b.ask_about("fit", [made], *racks).workloads
    assert (row.max_replicas, row.max_replicas_exact) == (2, True)
    result = b.ask_about("fit", [b.deployment(40, {b.GPU: 1}, **OURS)], *racks, queue("default-queue", -1, 37))
    assert (result.fits, result.max_replicas, result.reasons[0].code) == (False, 37, "queue-limit")


def test_a_question_has_one_budget_however_many_nodes_there_are(monkeypatch):
    asks = [b.ask(where=f"device.attributes['{b.NVIDIA}'].uuid != 'GPU-{at}'") for at in range(17)]
    claim = b.template("t", *asks, constraints=[{"distinctAttribute": f"{b.NVIDIA}/slot"}])
    devices = [b.gpu(at, attributes={"slot": at % 16}) for at in range(32)]
    cluster = [obj for at in range(10) for obj in (b.node(f"n{at}"), b.resource_slice(f"n{at}", devices))]
    budgets, start = [], search.Search.__init__

    def note(self, slots, budget, **options):
        budgets.append(budget.steps)
        start(self, slots, budget, **options)

    monkeypatch.setattr(search.Search, "__init__", note)
    assert why("p", b.nvidia_class(), claim, *cluster, b.pod("p", None, templates=["t"])) == (None, "cannot-tell")
    assert budgets[0] > 0 and set(budgets[1:]) == {0}


@pytest.mark.parametrize("name", ["A100-80GB", "a100 80gb", "NVIDIA-A100-SXM4-80GB"])
def test_a_model_is_named_in_one_way(run, save, name):
    labels = b.nvidia_labels("NVIDIA-A100-SXM4-80GB", count=8)
    group, busy = n.fleet("a", n.plugin(units=8, labels=labels), 1), n.running("r", "a-0", {b.GPU: 8})
    cluster = save([*group, busy, n.pending("p", {b.GPU: 1})])
    found = run("scale-nodes", "-f", cluster, "--now", n.ago(0), "-o", "json", f"--gpu-total={name}:0:8")
    assert json.loads(found.stdout)["groups"][0]["target"] == 1
    limited = queue("default-queue", notes={"gpuledger/model-limit": f"{name}=1"})
    assert why("p", *group, limited, pod("p", 2)) == (False, "queue-limit")


def test_no_node_is_bought_for_the_elastic_pods_of_a_gang_that_cannot_start(run, save):
    marks = {"annotations": {"pod-group-name": "g"}, **OURS}
    members = [n.pending("g0", {b.GPU: 9}, **marks), *n.many(3, {b.GPU: 1}, "g1", **marks)]
    found = run(
        "scale-nodes",
        "-f",
        save([*n.fleet("a", n.plugin()), pod_group("g", 2), *members]),
        "--now",
        n.ago(0),
        "-o",
        "json",
    )
    assert json.loads(found.stdout)["groups"][0]["target"] == 0


@pytest.mark.parametrize(
    ("cluster", "words"),
    [
        ([gpu_node("n1", 6), gpu_node("n2", 6)], "room for 2 of its 3 pods"),
        ([gpu_node("n1", 16), queue("default-queue", 0, 8)], "limit of 8 GPUs"),
        (n.fleet("a", n.plugin(), most=2), "No node group could add"),
        (n.fleet("a", n.plugin(), most=3), None),
    ],
)
def test_train_warns_of_a_job_that_could_never_start(cluster, words):
    job = t.train_job(nodes=3, resourcesPerNode={"limits": {b.GPU: "4"}})
    (row,) = t.plan(t.runtime(t.replicated(**OURS)), job, *cluster)["jobs"]
    assert [words in each for each in row["warnings"]] == ([True] if words else [])


def test_a_snapshot_keeps_what_gangs_need_and_an_anonymous_one_admits_that_it_does_not(run, save):
    job = kubeflow()
    job["metadata"]["labels"] = {"kai.scheduler/queue": "q"}
    job["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]["containers"][0]["env"] = [
        {"name": "K", "value": "secret"}
    ]
    objects = [*dra_node("n0", 1), gpu_node("n1", 16), queue("q", 0, 11), job, *members_of(job, 3)]
    for flags, answer in (((), False), (("--controllers",), False), (("--anonymize",), None)):
        text = run("snapshot", "-f", save(objects), "-o", "json", *flags).stdout
        assert "secret" not in text
        assert b.ledger(*json.loads(text)["items"]).pending().schedulable is answer


def test_a_gang_that_is_too_hard_to_arrange_gets_a_node(run, save):
    """Each node takes two of these pods, which adding up their CPUs does not show."""
    nodes = [b.node(f"n{at}", {"cpu": 100 + at}) for at in range(12)]
    members = [
        n.pending(f"g{at}", {"cpu": f"{38_000 + at}m"}, annotations={"pod-group-name": "g"}, **OURS) for at in range(25)
    ]
    cluster = [*nodes, *n.fleet("a", n.Hardware(cpu=100)), pod_group("g", 25), *members]
    assert why("g0", *cluster) == (None, "cannot-tell")
    found = run("scale-nodes", "-f", save(cluster), "--now", n.ago(0), "-o", "json")
    assert json.loads(found.stdout)["groups"][0]["target"] == 1
