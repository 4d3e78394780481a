"""What a job and its runtime become."""

import copy
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kubernetes.client import models

from gpuledger.workloads.json_types import with_json_types
from tests.builders import GPU, ask, ask_about, device_class, gpus, node, resource_slice, template, unallocated
from tests.training.builders import (
    CLAIMS,
    container,
    container_in,
    env_in,
    job_in,
    mpi_runtime,
    patch,
    plan,
    pod_in,
    rendered,
    replicated,
    runtime,
    train_job,
)

RANK = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
AMD = device_class("amd", "device.driver == 'gpu.amd.com'"), template("amd", ask(3, "amd"))


def variables(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def from_template(**claims):
    return [{"name": name, "resourceClaimTemplateName": each} for name, each in claims.items()]


def with_claims(*used, policy=None, **declared):
    main = container(resources={"claims": list(used)})
    return runtime(replicated(containers=[main], resourceClaims=from_template(**declared)), policy=policy)


def initializers(**options):
    jobs = [replicated(name, name, containers=[container(name, env=variables(STORAGE_URI="hf://a", KEEP="1"))])
            for name in ("dataset-initializer", "model-initializer")]  # fmt: skip
    return runtime(*jobs, replicated(after={job["name"]: "Complete" for job in jobs}), **options)


def test_the_job_set_takes_its_name_and_owner_from_the_job_and_its_labels_from_the_runtime():
    of = runtime(metadata={"labels": {"a": "runtime", "b": "runtime"}})
    labels = patch(metadata={"labels": {"b": "patch"}})
    job = train_job(patches=[labels], spec={"suspend": True}, metadata={"uid": "u", "labels": {"c": "job"}})
    job_set = rendered(of, job)
    assert (job_set["metadata"]["labels"], job_set["spec"]["suspend"]) == ({"a": "runtime", "b": "patch"}, True)
    (owner,) = job_set["metadata"]["ownerReferences"]
    assert (owner["kind"], owner["name"], owner["uid"], owner["controller"]) == ("TrainJob", "job", "u", True)


def test_a_namespaced_runtime_is_taken_from_the_jobs_own_namespace():
    runtimes = [runtime(replicated(hostname=name or "cluster"), namespace=name) for name in (None, "ml", "other")]
    job = train_job(spec={"runtimeRef": {"name": "torch", "kind": "TrainingRuntime"}})
    assert pod_in(rendered(*runtimes, job))["hostname"] == "ml"


def test_the_trainer_overrides_only_what_it_names():
    resources = {"requests": {"cpu": "4", "memory": "8Gi"}, "limits": {GPU: "2"}}
    env = [*variables(A="runtime"), {"name": "B", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}]
    of = runtime(replicated(containers=[container(command=["a"], args=["b"], env=env, resources=resources)]))
    own = {"requests": {"memory": "64Gi"}, "limits": {"cpu": 8.0}}
    job_set = rendered(of, train_job("job", 3, image="mine", args=[], env=variables(B="job"), resourcesPerNode=own))
    main = container_in(job_set)
    assert (main["image"], main["command"], main["args"]) == ("mine", ["a"], [])
    assert main["resources"] == {"requests": {"cpu": "4", "memory": "64Gi"}, "limits": {GPU: "2", "cpu": "8"}}
    assert main["env"][-2:] == variables(A="runtime", B="job")
    assert (job_in(job_set)["parallelism"], job_in(job_set)["completions"]) == (3, 3)
    assert env_in(job_set)["PET_NPROC_PER_NODE"] == "auto"


def test_initializers_get_their_uri_variables_and_secret():
    dataset = {"storageUri": "s3://data", "env": variables(A="1"), "secretRef": {"name": "keys"}}
    job_set = rendered(initializers(), train_job(spec={"initializer": {"dataset": dataset}}))
    first, second = ("dataset-initializer",) * 2, ("model-initializer",) * 2
    assert env_in(job_set, *first) == {"STORAGE_URI": "s3://data", "KEEP": "1", "A": "1"}
    assert container_in(job_set, *first)["envFrom"] == [{"secretRef": {"name": "keys"}}]
    assert env_in(job_set, *second) == {"STORAGE_URI": "hf://a", "KEEP": "1"}


@pytest.mark.parametrize(
    "key, before, patched, after",
    [
        ("nodeSelector", {"a": "1", "b": "1"}, {"b": "2"}, {"a": "1", "b": "2"}),
        ("tolerations", [{"key": "a"}], [{"key": "b"}], [{"key": "b"}]),
        ("schedulingGates", [{"name": "a"}], [{"name": "b"}], [{"name": "a"}, {"name": "b"}]),
        ("imagePullSecrets", [{"name": "a"}], [{"name": "a"}], [{"name": "a"}]),
        ("securityContext", {"fsGroup": 1}, {"runAsUser": 2}, {"fsGroup": 1, "runAsUser": 2}),
        ("affinity", {"nodeAffinity": {}}, {"podAffinity": {}}, {"nodeAffinity": {}, "podAffinity": {}}),
        ("volumes", [{"name": "v", "emptyDir": {}}], [{"name": "v", "nfs": {}}], [{"name": "v", "nfs": {}}]),
        (
            "volumes",
            [{"name": "v", "emptyDir": {"medium": "Memory"}}],
            [{"name": "v", "emptyDir": {"sizeLimit": "1Gi"}}],
            [{"name": "v", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}}],
        ),
        ("resourceClaims", from_template(a="two"), [{"name": "a", "resourceClaimName": "c"}], None),
    ],
)
def test_how_a_patch_merges_into_a_pod(key, before, patched, after):
    job_set = rendered(runtime(replicated(**{key: before})), train_job(patches=[patch(**{key: patched})]))
    assert pod_in(job_set)[key] == (after or patched)


def test_patches_apply_in_list_order_and_below_the_trainer():
    def sidecar(**fields):
        return {"name": "side", **fields}

    mounts = [{"name": "v", "mountPath": path} for path in ("/a", "/b")]
    side = container(
        "side", env=variables(A="0", B="0"), volumeMounts=mounts[:1], resources={"claims": [{"name": "a"}]}
    )
    of = runtime(replicated(containers=[container(), side], resourceClaims=from_template(a="nic")))
    memory = {"name": "node", "resources": {"limits": {"memory": "1Gi", "cpu": "1"}}}
    patches = [
        patch(containers=[sidecar(env=variables(A="1"), volumeMounts=mounts[1:]), memory]) | {"time": "2030-01-01"},
        patch("node", "b", containers=[sidecar(env=variables(A="2"), resources={"claims": [{"name": "gpu"}]})]),
    ]
    job = train_job(claims={"gpu": "two"}, patches=patches, resourcesPerNode={"limits": {"memory": "2Gi"}})
    job_set = rendered(of, job)
    merged = {"env": variables(A="2", B="0"), "volumeMounts": mounts, "resources": {"claims": [{"name": "gpu"}]}}
    assert container_in(job_set, name="side") == side | merged
    assert container_in(job_set)["resources"]["limits"] == {"memory": "2Gi", "cpu": "1"}


@pytest.mark.parametrize("new, kept", [("nic-and-four", True), ("absent", True), ("two", False)])
def test_the_jobs_claims_come_first_and_keep_a_request_that_may_exist(new, kept):
    of = with_claims({"name": "nic", "request": "r0"}, {"name": "gpu", "request": "r1"}, nic="nic", gpu="x")
    result = plan(*CLAIMS, of, train_job(claims={"extra": "two", "gpu": new}))
    (job_set,) = result["objects"]
    assert pod_in(job_set)["resourceClaims"] == from_template(nic="nic", gpu=new, extra="two")
    gpu = {"name": "gpu"} | ({"request": "r1"} if kept else {})
    assert container_in(job_set)["resources"]["claims"] == [{"name": "extra"}, gpu, {"name": "nic", "request": "r0"}]
    assert any("has no request r1" in each for each in result["warnings"]) != kept


@pytest.mark.parametrize(
    "trainer, processes",
    [
        ({}, "1"),
        ({"resourcesPerNode": {"requests": {"cpu": "2500m"}, "limits": {"cpu": 8}}}, "3"),
        ({"resourcesPerNode": {"limits": {"cpu": 8}}, "claims": {"nic": "nic"}}, "8"),
        ({"resourcesPerNode": {"limits": {"cpu": 8, "example.com/gpu-licence": 1}}}, "8"),
        ({"resourcesPerNode": {"limits": {"nvidia.com/mig-1g.10gb": 1}}}, "auto"),
        ({"claims": {"nic": "nic", "cards": "amd"}}, "auto"),
        ({"claims": {"cards": "absent"}}, "auto"),
        ({"claims": {"cards": "four"}, "numProcPerNode": 2}, "2"),
    ],
)
def test_torchs_processes(trainer, processes):
    assert env_in(rendered(*CLAIMS, *AMD, runtime(), train_job(**trainer)))["PET_NPROC_PER_NODE"] == processes


def test_torchs_variables_name_the_real_first_pod_and_reach_injection_targets():
    injection = {"envInjection": {"targets": [{"jobName": "worker", "containerNames": ["check"]}]}}
    job = replicated("worker", initContainers=[container("check"), container("other")])
    job_set = rendered(
        runtime(job, policy={"torch": injection, "numNodes": 2}, network={"subdomain": "s"}), train_job()
    )
    expected = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "1", "PET_NODE_RANK": RANK}
    expected |= {"PET_MASTER_ADDR": "job-worker-0-0.s", "PET_MASTER_PORT": "29500"}
    assert env_in(job_set, "worker") == env_in(job_set, "worker", "check") == expected
    assert container_in(job_set, "worker", "other") == container("other")
    assert container_in(job_set, "worker")["ports"] == [{"containerPort": 29500}]


def test_jaxs_variables_give_way_to_the_jobs():
    job_set = rendered(runtime(policy={"jax": {}}), train_job("job", 4, env=variables(JAX_NUM_PROCESSES="8")))
    address = "job-node-0-0.job:29500"
    assert env_in(job_set) == {"JAX_NUM_PROCESSES": "8", "JAX_PROCESS_ID": RANK, "JAX_COORDINATOR_ADDRESS": address}


@pytest.mark.parametrize(
    "used, trainer, each",
    [
        ([], {}, 1),
        ([{"name": "both"}], {}, 4),
        ([{"name": "both", "request": "r0"}], {}, 1),
        ([{"name": "both", "request": "r1"}], {"claims": {"more": "amd"}}, 7),
        ([], {"claims": {"a": "two", "b": "two"}, "resourcesPerNode": {"limits": {GPU: 1}}}, 5),
    ],
)
def test_xgboost_has_a_worker_for_each_gpu_of_the_node_container(used, trainer, each):
    of = with_claims(*used, policy={"xgboost": {}}, both="nic-and-four")
    assert env_in(rendered(*CLAIMS, *AMD, of, train_job("job", 3, **trainer))) == {
        "DMLC_TRACKER_URI": "job-node-0-0.job",
        "DMLC_TRACKER_PORT": "29500",
        "DMLC_TASK_ID": RANK,
        "DMLC_NUM_WORKER": str(3 * each),
    }


def test_a_shared_claim_that_is_named_twice_counts_once():
    claims = [{"name": name, "resourceClaimName": "shared"} for name in "ab"]
    uses = patch(
        resourceClaims=claims, containers=[{"name": "node", "resources": {"claims": [{"name": n} for n in "ab"]}}]
    )
    objects = *CLAIMS, unallocated("shared", ask(2)), runtime(policy={"xgboost": {}}), train_job(patches=[uses])
    assert env_in(rendered(*objects))["DMLC_NUM_WORKER"] == "2"


@pytest.mark.parametrize(
    "mpi, trainer, hosts, slots",
    [
        ({}, {}, ["node-0-0", "node-0-1", "node-0-2"], 4),
        ({"runLauncherAsNode": True}, {}, ["node-0-0", "node-0-1", "launcher-0-0"], 4),
        ({"numProcPerNode": 2}, {}, ["node-0-0", "node-0-1", "node-0-2"], 2),
        ({"numProcPerNode": 2}, {"numProcPerNode": 1}, ["node-0-0", "node-0-1", "node-0-2"], 1),
    ],
)
def test_mpis_hosts_and_slots(mpi, trainer, hosts, slots):
    job = train_job("job", 3, {"gpu": "four"}, command=["mpirun"], **trainer)
    job_set, hostfile = plan(*CLAIMS, mpi_runtime(**mpi), job)["objects"]
    assert hostfile["data"] == {"hostfile": "".join(f"job-{host}.job slots={slots}\n" for host in hosts)}
    assert env_in(job_set, "launcher")["OMPI_MCA_orte_set_default_slots"] == str(slots)
    assert ("resourceClaims" in pod_in(job_set), "command" in container_in(job_set)) == (True, False)
    assert ("resourceClaims" in pod_in(job_set, "launcher")) == ("launcher-0-0" in hosts)
    assert job_in(job_set, "launcher").get("parallelism", 1) == 1
    mounts = [
        [each["mountPath"] for each in container_in(job_set, name)["volumeMounts"]] for name in ("node", "launcher")
    ]
    assert mounts == [["/root/.ssh"], ["/root/.ssh", "/etc/mpi"]]


def test_a_gang_has_the_pods_that_start_together_at_the_jobs_own_size():
    job = train_job("job", 3, resourcesPerNode={"limits": {GPU: 2, "cpu": "1500m"}})
    job_set, group = plan(initializers(gang={"coscheduling": {}}), job)["objects"]
    assert group["apiVersion"] == "scheduling.x-k8s.io/v1alpha1"
    resources = {GPU: "6", "cpu": "4500m"}
    assert group["spec"] == {"minMember": 3, "minResources": resources, "scheduleTimeoutSeconds": 60}
    assert job_in(job_set)["template"]["metadata"] == {"labels": {"scheduling.x-k8s.io/pod-group": "job"}}
    assert "metadata" not in job_in(job_set, "model-initializer")["template"]


def test_volcanos_group_has_the_queue_priority_and_topology():
    jobs = replicated(priorityClassName="high"), replicated("helper", None, job={"parallelism": 2})
    queue = patch(metadata={"annotations": {"scheduling.volcano.sh/queue-name": "q"}})
    of = runtime(*jobs, gang={"volcano": {"networkTopology": {"mode": "soft"}}})
    job_set, group = plan(of, train_job("job", 4, patches=[queue]))["objects"]
    topology = {"mode": "soft", "highestTierAllowed": 1}
    expected = {"minMember": 6, "queue": "q", "priorityClassName": "high", "networkTopology": topology}
    assert group["spec"] == expected | {"minResources": {}}
    assert job_in(job_set, "helper")["template"]["metadata"] == {"annotations": {"scheduling.k8s.io/group-name": "job"}}


_KEYS = st.text("abc", min_size=1).map("future".__add__)
_VALUES = st.recursive(
    st.booleans() | st.integers(-9, 9) | st.sampled_from(["1", "true", "", "null"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=2),
    max_leaves=5,
)


@given(*[st.dictionaries(_KEYS, _VALUES, max_size=2)] * 4)
def test_fields_that_we_do_not_know_come_through_a_runtime_unchanged(in_set, in_job, in_pod, in_container):
    of = runtime(replicated(containers=[container(**in_container)], job=in_job, **in_pod), **in_set)
    job_set = rendered(of, train_job("job", 2, {"gpu": "two"}, patches=[patch(nodeSelector={"a": "b"})]))
    places = job_set["spec"], job_in(job_set), pod_in(job_set), container_in(job_set)
    for place, written in zip(places, (in_set, in_job, in_pod, in_container), strict=True):
        assert json.dumps({key: place[key] for key in written}) == json.dumps(written)


def test_one_job_leaves_no_trace_in_the_next():
    of = runtime(replicated(nodeSelector={"a": "1"}))
    noisy = train_job("a", 2, {"gpu": "two"}, patches=[patch(nodeSelector={"b": "2"})], env=variables(A="1"))
    assert plan(of, noisy, train_job())["objects"][1] == rendered(of, train_job())


def test_yaml_scalars_get_their_json_types(run):
    (job_set,) = json.loads(run("train", "-f", Path(__file__).with_name("typed.yaml"), "-o", "json").stdout)["objects"]
    pod, main = pod_in(job_set), container_in(job_set)
    assert (pod["hostIPC"], pod["nodeSelector"], pod["volumes"][0]["secret"]["defaultMode"]) == (
        True,
        {"priority": "1"},
        0o440,
    )
    assert (main["readinessProbe"]["httpGet"], main["livenessProbe"]["tcpSocket"]) == (
        {"port": 8080},
        {"port": "metrics"},
    )
    assert main["args"] == ["--epochs", "3", "--rate", "1e-4", "null", ""]
    assert main["env"][-3:] == variables(ONE="1", NO="no", SEED="007")


def sample_of(type_name, depth=0):
    """A value with every field that the Kubernetes client knows of a type."""
    kind, _, inner = type_name.replace("(", "[").partition("[")
    if kind.lower() == "list":
        return [sample_of(inner[:-1], depth)]
    if kind.lower() == "dict":
        return {"key": sample_of(inner[:-1].partition(", ")[2], depth)}
    if model := getattr(models, type_name, None):
        return {model.attribute_map[name]: sample_of(each, depth + 1) for name, each in model.openapi_types.items()}
    return {"int": 1, "bool": True, "object": "name"}.get(type_name, "1")


def as_text(value):
    if isinstance(value, dict):
        return {key: as_text(item) for key, item in value.items()}
    return [as_text(item) for item in value] if isinstance(value, list) else str(value).lower()


def test_every_field_of_a_job_gets_its_type_back():
    sample = sample_of("V1JobTemplateSpec")
    assert sample["spec"]["template"]["spec"]["containers"][0]["ports"][0]["containerPort"] == 1
    before = copy.deepcopy(text := as_text(sample))
    assert json.dumps(with_json_types(text), indent=1) == json.dumps(sample, indent=1)
    assert text == before


def test_size_and_fit_see_the_jobs_pods():
    hardware = [each for name in "abc" for each in (node(name), resource_slice(name, gpus(4)))]
    job = train_job("job", 3, {"nic": "two", "gpu": "two"})
    (row,) = ask_about("size", [job], *CLAIMS, runtime()).workloads
    assert (row.kind, row.name, row.replicas, row.pods_per_replica, row.total_gpus) == ("TrainJob", "ml/job", 1, 3, 12)
    (row,) = ask_about("size", [job, mpi_runtime()], *CLAIMS, runtime()).workloads
    assert [(each.name, each.pods, each.gpus_per_pod) for each in row.roles] == [("node", 3, 4), ("launcher", 1, 0)]
    assert [each.node for each in ask_about("fit", [job, runtime()], *CLAIMS, *hardware).placements] == list("abc")
    assert ask_about("fit", [job, runtime()], *CLAIMS, *hardware[:4]).fits is False
    assert ask_about("size", [job, runtime()]).workloads[0].total_gpus is None


def test_size_names_a_missing_runtime(run, save):
    result = run("size", save([train_job()], "job.json"), "-f", save(CLAIMS))
    assert (result.exit_code, "ClusterTrainingRuntime torch was not found" in result.stderr) == (2, True)
