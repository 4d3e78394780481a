"""The size of each kind of workload, and what becomes of kinds that are not known."""

import pytest

from gpuledger import InputError
from tests import builders as b
from tests import queues as q
from tests.builders import GPU


def of(gpus):
    return b.pod_template({GPU: gpus} if gpus else None)


def made(api_version, kind, name="w", metadata=None, **spec):
    return b.resource(api_version, kind, name, "ml", metadata, spec=spec)


def kubeflow(kind, field, version="v1", **roles):
    specs = {role: {"replicas": count, "template": of(gpus)} for role, (count, gpus) in roles.items()}
    return made(f"kubeflow.org/{version}", kind, **{field: specs})


def ray(head=0, **group):
    return {
        "headGroupSpec": {"template": of(head)},
        "workerGroupSpecs": [{"groupName": "g", "template": of(2), **group}],
    }


def inference(**predictor):
    return made("serving.kserve.io/v1beta1", "InferenceService", predictor=predictor)


def llm(kind="LLMInferenceService", name="w", **spec):
    return made("serving.kserve.io/v1alpha1", kind, name, **spec)


def workflow(*templates, **spec):
    steps = [{"name": f"g{gpus}", "container": b.container({GPU: gpus})} for gpus in (1, 2, 4)]
    return made("argoproj.io/v1alpha1", "Workflow", entrypoint="main", templates=[*steps, *templates], **spec)


def steps(*groups):
    return {"name": "main", "steps": [[{"name": f"s{at}", **each} for at, each in enumerate(it)] for it in groups]}


def dag(**tasks):
    listed = [{"name": name, "template": each[0], "dependencies": list(each[1:])} for name, each in tasks.items()]
    return {"name": "main", "dag": {"tasks": listed}}


def spark(executor, **spec):
    return made("sparkoperator.k8s.io/v1beta2", "SparkApplication", driver={"cores": 1}, executor=executor, **spec)


def daemons(**spec):
    return made("apps/v1", "DaemonSet", template=b.pod_template({GPU: 1}, **spec))


def total(*manifest, cluster=()):
    (row,) = b.ask_about("size", manifest, *cluster).workloads
    return row.total_gpus if row.total_gpus is not None else row.reason


ONE, TWO = ({"template": f"g{gpus}"} for gpus in (1, 2))
MODEL = {"modelFormat": {"name": "huggingface"}}
ON_GPUS = {"resources": {"limits": {GPU: "2"}}}
SPARK_GPU = {"gpu": {"name": GPU, "quantity": 1}}
RUNTIME = b.resource(
    "serving.kserve.io/v1alpha1",
    "ClusterServingRuntime",
    "vllm",
    spec={
        "supportedModelFormats": [{"name": "huggingface", "autoSelect": True}],
        "containers": [b.container({GPU: 4}, "kserve-container")],
    },
)


@pytest.mark.parametrize(
    "manifest, gpus",
    [
        ([kubeflow("PyTorchJob", "pytorchReplicaSpecs", Master=(1, 8), Worker=(3, 8))], 32),
        ([kubeflow("TFJob", "tfReplicaSpecs", PS=(2, 0), Worker=(4, 1))], 4),
        ([kubeflow("MPIJob", "mpiReplicaSpecs", "v2beta1", Launcher=(1, 0), Worker=(2, 4))], 8),
        ([kubeflow("XGBoostJob", "xgbReplicaSpecs", Master=(1, 1), Worker=(2, 1))], 3),
        ([kubeflow("JAXJob", "jaxReplicaSpecs", Worker=(2, 8))], 16),
        ([made("kubeflow.org/v1", "Notebook", template=of(1))], 1),
        ([made("ray.io/v1", "RayCluster", **ray(1, replicas=3))], 7),
        ([made("ray.io/v1", "RayCluster", **ray(replicas=1, minReplicas=2, numOfHosts=4))], 16),
        ([made("ray.io/v1", "RayCluster", **ray(replicas=9, maxReplicas=3))], 6),
        ([made("ray.io/v1", "RayCluster", **ray(1, replicas=3, suspend=True))], 1),
        ([made("ray.io/v1", "RayJob", rayClusterSpec=ray(replicas=2))], 4),
        ([made("ray.io/v1", "RayService", rayClusterConfig=ray(1, replicas=1))], 3),
        ([q.volcano_job(3, 2)], 6),
        ([inference(model=MODEL | ON_GPUS, minReplicas=3)], 6),
        ([inference(model=MODEL | ON_GPUS, minReplicas=0)], 2),
        ([inference(model=MODEL), RUNTIME], 4),
        ([inference(model=MODEL | ON_GPUS), RUNTIME], 2),
        ([inference(pytorch=ON_GPUS)], 2),
        ([llm(replicas=2, template=of(1)["spec"], prefill={"replicas": 3, "template": of(2)["spec"]})], 8),
        ([llm(template=of(8)["spec"], worker=of(8)["spec"], parallelism={"data": 32, "dataLocal": 8})], 32),
        (
            [
                llm(baseRefs=[{"name": "base"}], replicas=3),
                llm("LLMInferenceServiceConfig", "base", template=of(2)["spec"]),
            ],
            6,
        ),
        ([workflow(steps([TWO], [ONE, TWO, TWO], [ONE]))], 5),
        ([workflow(steps([TWO | {"withItems": list("abcde")}]))], 10),
        ([workflow(steps([TWO | {"withItems": list("abcde")}]), parallelism=2)], 4),
        ([workflow(dag(a=["g4"], b=["g2", "a"], c=["g1", "a"], d=["g2"]))], 6),
        ([spark({"instances": 3, **SPARK_GPU})], 3),
        ([spark(SPARK_GPU, dynamicAllocation={"enabled": True, "minExecutors": 5})], 5),
        ([made("workload.codeflare.dev/v1beta2", "AppWrapper", components=[{"template": b.job(2, {GPU: 4})}])], 8),
        ([b.job(8, {GPU: 1}, completions=3)], 3),
    ],
)
def test_the_gpus_of_each_kind(manifest, gpus):
    assert total(*manifest) == gpus
    results = [b.ask_about("fit", manifest, b.node("n1", {GPU: n}), q.volcano_queue()) for n in (gpus, gpus - 1)]
    assert [each.fits for each in results] == [True, False]


@pytest.mark.parametrize(
    "manifest, words",
    [
        (inference(model=MODEL), "ServingRuntime for huggingface was not found"),
        (llm(baseRefs=[{"name": "base"}]), "base was not found"),
        (workflow(steps([ONE | {"withParam": "{{inputs.parameters.list}}"}])), "known only once it has started"),
        (workflow(steps([{"template": "main"}])), "calls itself"),
        (made("example.com/v1", "Trainer", worker={"resources": {"limits": {"amd.com/gpu": 1}}}), "amd.com/gpu"),
        (made("example.com/v1", "Deployment", replicas=1, template=of(1)), "does not know the kind Deployment"),
        (made("example.com/v1", "Model", numGPUs=2), "numGPUs"),
        (made("argoproj.io/v1alpha1", "CronWorkflow", workflowSpec={"workflowTemplateRef": {"name": "t"}}), "template"),
        (
            made(
                "argoproj.io/v1alpha1",
                "CronWorkflow",
                workflowSpec={"templates": [steps([{"templateRef": {"name": "t", "template": "g1"}}])]},
            ),
            "template",
        ),
    ],
)
def test_what_cannot_be_worked_out_is_never_said_to_fit(manifest, words):
    assert words in total(manifest)
    result = b.ask_about("fit", [b.deployment(1, {GPU: 1}), manifest], b.node("n1", {GPU: 64}))
    assert (result.fits, result.reasons[0].code) == (None, "cannot-tell")


def test_an_unknown_kind_with_no_gpus_is_passed_over():
    others = made("example.com/v1", "Cache", template=of(0)), made("v1", "Service", ports=[])
    result = b.ask_about("fit", [b.deployment(1, {GPU: 1}), *others], b.node("n1", {GPU: 1}))
    assert (result.fits, len(result.warnings)) == (True, 1)
    with pytest.raises(InputError, match=r"Cache ml/w .* left out"):
        b.ask_about("fit", others, b.node())


def test_a_daemon_set_needs_room_on_each_of_its_nodes():
    nodes = [b.node(f"n{at}", {GPU: 2}, {"pool": "ab"[at // 2]}) for at in range(3)]
    cluster = [*nodes, b.node("tainted", taints=[b.taint()]), b.pod("full", "n2", {GPU: 2})]
    assert [total(each, cluster=cluster) for each in (daemons(), daemons(nodeSelector={"pool": "a"}))] == [3, 2]
    assert b.ask_about("fit", [daemons(nodeSelector={"pool": "a"})], *cluster).fits
    assert "room on 2 of the DaemonSet's 3 nodes" in b.ask_about("fit", [daemons()], *cluster).reasons[0].message


def test_two_objects_with_one_generate_name_are_two():
    job = b.job(1, {GPU: 2}) | {"metadata": {"generateName": "run-"}}
    assert [b.ask_about("fit", [job, job], b.node("n1", {GPU: count})).fits for count in (3, 4)] == [False, True]


def test_the_pods_of_a_ray_job_are_held_by_it():
    cluster = made("ray.io/v1", "RayCluster", "c", b.owned_by("RayJob", "tune"), **ray(replicas=1))
    pod = b.pod("p", "n1", {GPU: 2}, metadata=b.owned_by("RayCluster", "c"))
    (row,) = b.ledger(b.node("n1", {GPU: 2}), cluster, pod).report(by="workload").rows
    assert (row.kind, row.name, row.allocated) == ("RayJob", "ml/tune", 2)


def test_an_operators_default_count_is_used():
    roles = {"Launcher": {"template": of(1)}, "Worker": {"template": of(4)}}
    mpi = made("kubeflow.org/v2beta1", "MPIJob", mpiReplicaSpecs=roles)
    assert [total(each) for each in (spark(SPARK_GPU), mpi)] == [1, 1]


def test_admission_does_not_change_which_nodes_a_daemon_set_is_for():
    managed = {"cloud.google.com/gke-nodepool": "a"}
    tainted, full = b.node("a", {GPU: 1}, managed, taints=[b.taint(GPU)]), b.node("n1", {GPU: 1}, managed)
    assert b.ask_about("fit", [daemons()], tainted, full, b.pod("p", "n1", {GPU: 1})).fits is False
    nodes = [b.node(pool, {GPU: 1}, {"pool": pool}) for pool in "ab"]
    runtime = q.runtime_class(nodeSelector={"pool": "a"})
    assert b.ask_about("fit", [daemons(runtimeClassName="sandbox")], *nodes, runtime).fits is False


ACCELERATOR = "cloud.google.com/gke-accelerator"


@pytest.mark.parametrize(
    "manifest",
    [
        inference(model=MODEL | ON_GPUS, annotations={"serving.kserve.io/gke-accelerator": "l4"}),
        spark(SPARK_GPU, sparkConf={f"spark.kubernetes.node.selector.{ACCELERATOR}": "l4"}),
        spark(SPARK_GPU, sparkConf={f"spark.kubernetes.executor.node.selector.{ACCELERATOR}": "l4"}),
    ],
)
def test_a_node_selector_that_the_operator_adds(manifest, run, save):
    assert '"l4"' in run("snapshot", "--controllers", "-f", save([manifest])).stdout
    nodes = [b.node("n1", {GPU: 8}, {ACCELERATOR: model}) for model in ("l4", "t4")]
    assert [b.ask_about("fit", [manifest], each).fits for each in nodes] == [True, False]


DATA = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "absent"}}]}
MOUNTS = {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}


@pytest.mark.parametrize(
    "manifest, codes",
    [
        (q.volcano_job(1, volumes=[{"mountPath": "/data", "volumeClaimName": "absent"}]), ["missing-volume"]),
        (spark(SPARK_GPU | MOUNTS, **DATA), ["missing-volume"]),
        (spark(SPARK_GPU, **DATA), []),
        (workflow({"name": "main", "container": b.container({GPU: 1}) | MOUNTS}, **DATA), ["missing-volume"]),
        (workflow({"name": "main", "script": b.container({GPU: 1}) | MOUNTS, **DATA}), ["missing-volume"]),
        (workflow(steps([ONE]), **DATA), []),
    ],
)
def test_a_volume_that_is_named_outside_the_pod_template(manifest, codes):
    result = b.ask_about("fit", [manifest], b.node("n1", {GPU: 8}))
    assert [each.code for each in result.reasons if each.code != "shortfall"] == codes


def on_cpus(cpus, **fields):
    return {"name": "prepare", "container": b.container({"cpu": cpus}), **fields}


@pytest.mark.parametrize(
    "manifest, fits",
    [
        (workflow(steps([{"template": "prepare"}], [ONE]), on_cpus(8)), True),
        (workflow(steps([{"template": "prepare"}], [ONE]), on_cpus(500)), None),
        (workflow(steps([{"template": "prepare"}], [ONE]), on_cpus(8, nodeSelector={"pool": "none"})), None),
        (workflow(steps([ONE]), nodeSelector={"pool": "{{workflow.parameters.pool}}"}), None),
        (workflow(steps([ONE]), podPriorityClassName="{{workflow.parameters.class}}"), None),
        (workflow(steps([ONE]), hooks={"exit": {"template": "g4"}}), None),
        (workflow(steps([ONE | {"onExit": "g4"}])), None),
        (workflow(steps([ONE | {"hooks": {"exit": {"template": "prepare"}}}]), on_cpus(1)), True),
    ],
)
def test_all_of_a_workflow_counts_and_its_parameters_are_not_guessed(manifest, fits):
    assert b.ask_about("fit", [manifest], b.node("n1", {GPU: 2})).fits is fits


def wrapper(*objects):
    return made("workload.codeflare.dev/v1beta2", "AppWrapper", components=[{"template": each} for each in objects])


def test_an_app_wrapper_brings_its_templates_and_hides_no_train_job():
    wrapped = wrapper(b.template("two", b.ask(2)), b.job(2, templates=["two"]))
    assert b.ask_about("fit", [wrapped], b.node(), b.resource_slice("n1", b.gpus(4)), b.nvidia_class()).fits
    job = made("trainer.kubeflow.org/v1alpha1", "TrainJob", runtimeRef={"name": "on-gpus"})
    assert "wraps a TrainJob" in total(wrapper(job))
