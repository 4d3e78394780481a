"""`train` as a real process under the chart's role, with its webhook and a stand-in for JobSet's controller."""

import base64
import json
import re
import subprocess
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml

from tests.builders import as_list, ask, gpus, node, pod, resource, resource_slice, template
from tests.control_plane.admin import ApiError, path_to, wait_for
from tests.control_plane.chart import CHART, as_installed
from tests.control_plane.job_sets import API_VERSION, JOB_SET_CRD, JobSets, open_crd
from tests.serving import serving
from tests.training.builders import (
    CLAIMS,
    CRDS,
    container,
    env_in,
    mpi_runtime,
    patch,
    pod_in,
    replicated,
    runtime,
    train_job,
)
from tests.training.sdk import run_with_sdk

VOLCANO = "scheduling.volcano.sh/v1beta1"
HARDWARE = [each for name in ("n1", "n2") for each in (node(name), resource_slice(name, gpus(4)))]


@pytest.fixture(scope="module", autouse=True)
def _crds(plane):
    crds = *CRDS, JOB_SET_CRD, open_crd(VOLCANO, "PodGroup")
    plane.admin.install(*crds)
    # The garbage collector looks for new kinds only twice a minute.
    plane.kill("controllers")
    plane.start_controller_manager()
    yield
    plane.admin.wipe()
    plane.admin.uninstall(*crds)


@pytest.fixture(scope="module")
def kubeconfig(plane):
    return as_installed(plane, "train")


@pytest.fixture
def job_sets(admin):
    admin.create(*HARDWARE, *CLAIMS)
    with JobSets(admin) as stand_in:
        yield stand_in


@pytest.fixture
def controller(plane, kubeconfig):
    def start(*words, elect=False):
        election = [] if elect else ["--no-leader-elect"]
        return serving("--apply", "--kubeconfig", kubeconfig, *election, *words, command="train")

    return start


@pytest.fixture
def webhook(plane, admin, controller):
    @contextmanager
    def start(*words):
        with controller(
            "--webhook-listen=127.0.0.1:0", "--webhook-cert", plane.folder / "server.pem", *words
        ) as server:
            port = re.search(r"the webhook answers at \S+ on port (\d+)", server.log)[1]
            (hook,) = yaml.safe_load((CHART / "files/webhooks.yaml").read_text())["webhooks"]
            url = f"https://127.0.0.1:{port}{hook['clientConfig']['service']['path']}"
            hook["clientConfig"] = {"url": url, "caBundle": base64.b64encode(plane.ca_file.read_bytes()).decode()}
            hooks = resource("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", "t", webhooks=[hook])
            admin.create(hooks)
            try:
                wait_for(lambda: refusal(admin, train_job("probe", of="absent")), "the webhook to be called")
                yield server
            finally:
                admin.delete(hooks)

    return start


@pytest.fixture
def apply(plane, save):
    return lambda *objects: subprocess.run(
        plane.kubectl("apply", "-f", save(json.dumps(as_list(*objects)))), capture_output=True, text=True
    )


def refusal(admin, obj):
    try:
        admin.call("POST", path_to(obj).rpartition("/")[0] + "?dryRun=All", obj)
    except ApiError as error:
        return str(error)
    return ""


def job_set_of(admin, name="job"):
    return admin.get(resource(API_VERSION, "JobSet", name, "ml"))


def status_of(admin, name="job"):
    return admin.get(train_job(name)).get("status", {})


def conditions_of(admin, name="job"):
    return {each["type"]: (each["status"], each["reason"]) for each in status_of(admin, name).get("conditions", [])}


def events(admin, reason):
    return [each["message"] for each in admin.list("Event", "ml") if each["reason"] == reason]


def passes(server):
    samples = server.metrics()["gpuledger_controller_pass_seconds"]
    return sum(each.value for each in samples if each.name.endswith("_count"))


def running(job_sets, count, name="job"):
    def check():
        pods = job_sets.pods(name)
        return [each["status"]["phase"] for each in pods] == ["Running"] * count and pods

    return wait_for(check, f"{count} pods to run")


def test_a_job_with_claims_runs_to_its_end_and_a_restart_duplicates_nothing(admin, job_sets, webhook, apply, live):
    with webhook():
        done = apply(runtime(), train_job("job", 2, {"gpu": "four"}))
        assert (done.returncode, done.stderr) == (0, "")
        pods = running(job_sets, 2)
        assert {each["spec"]["nodeName"] for each in pods} == {"n1", "n2"}
        (row,) = live("report", "--by", "workload")["rows"]
        assert (row["name"], row["kind"], row["allocated"]) == ("ml/job", "TrainJob", 8)
        wait_for(lambda: len(status_of(admin).get("allocations", [])) == 2, "the devices in the status")
        for each in status_of(admin)["allocations"]:
            assert each["devices"] == [f"gpu.nvidia.com/{each['node']}/gpu-{at}" for at in range(4)]
            assert (each["name"] in ("node-0", "node-1"), each["gpus"]) == (True, "4")
        assert "gpu-0,gpu-1,gpu-2,gpu-3" in wait_for(lambda: events(admin, "DevicesAllocated"), "the event")[0]
        wait_for(lambda: status_of(admin)["jobsStatus"][0]["ready"] == 1, "the counts")
        assert conditions_of(admin) == {}
        before = job_set_of(admin)["metadata"], admin.get(train_job())["metadata"]
    with webhook() as server:
        wait_for(lambda: passes(server) >= 3, "some passes")
        assert (job_set_of(admin)["metadata"], admin.get(train_job())["metadata"]) == before
        assert [each["metadata"]["uid"] for each in job_sets.pods("job")] == [each["metadata"]["uid"] for each in pods]
        job_sets.finish("job")
        wait_for(lambda: conditions_of(admin) == {"Complete": ("True", "AllJobsCompleted")}, "the end")
        wait_for(lambda: live("report")["totals"]["allocated"] == 0, "the GPUs to be free")
        assert len(status_of(admin)["allocations"]) == 2
        assert len(events(admin, "JobSetCreated")) == 1
        admin.delete(train_job())
        copy = resource("v1", "ConfigMap", "job-runtime-snapshot", "ml")
        wait_for(lambda: not (job_set_of(admin) or admin.get(copy)), "what it owned to go")
        assert "WARNING" not in server.log and "ERROR" not in server.log


def test_bad_jobs_are_refused_with_their_field_paths_and_warnings_never_refuse(admin, job_sets, webhook, apply):
    admin.create(runtime(), template("nine", ask(9)))
    dangling = patch(containers=[{"name": "node", "resources": {"claims": [{"name": "gone"}]}}])
    with webhook("--own-namespace=ours") as server:
        for obj, path in [
            (train_job(resourcesPerNode={"claims": [{"name": "gpu"}]}), "spec.trainer.resourcesPerNode.claims"),
            (train_job(claims={"Not_A_Label": "four"}), "spec.trainer.resourceClaimsPerNode[0].name"),
            (train_job(patches=[dangling]), "containers[0].resources.claims[0].name: container node of job node"),
            (train_job(patches=[patch(schedulerName="x")]), "template.spec.template.spec.schedulerName"),
            (train_job(of="absent"), "spec.runtimeRef.name: ClusterTrainingRuntime absent was not found"),
            (runtime(replicated(containers=[container(resources={"claims": [{"name": "x"}]})])), "resources.claims[0]"),
        ]:
            done = apply(obj)
            assert (done.returncode, path in done.stderr) == (1, True), done.stderr
        done = apply(train_job("lost", 1, {"gpu": "absent"}), train_job("huge", 1, {"gpu": "nine"}))
        assert done.returncode == 0
        assert "Warning: ResourceClaimTemplate ml/absent was not found" in done.stderr
        assert "Warning: no node could take a pod of the job node, even if empty" in done.stderr
        wait_for(lambda: "absent" in status_of(admin, "lost").get("waiting", ""), "the reason")
        wait_for(lambda: any("ResourceClaimTemplate" in each for each in events(admin, "Waiting")), "the event")
        admin.create(template("absent", ask(1)))
        running(job_sets, 1, "lost")
        wait_for(lambda: "waiting" not in status_of(admin, "lost"), "the reason to go")

        admin.namespace("ours")
        assert refusal(admin, train_job(of="absent", namespace="ours")) == ""
        admin.patch(train_job("huge"), {"metadata": {"finalizers": ["example.com/hold"]}})
        admin.delete(runtime())
        admin.patch(train_job("huge"), {"spec": {"suspend": True}})
        admin.delete(train_job("huge"))
        admin.patch(train_job("huge"), {"metadata": {"finalizers": None}})
        assert admin.get(train_job("huge")) is None
        server.process.kill()
        assert refusal(admin, train_job(of="absent")) == ""


def test_suspending_patching_and_resuming_keep_the_frozen_runtime(admin, job_sets, webhook):
    def set_spec(**spec):
        admin.patch(train_job(), {"spec": spec})

    def suspend():
        set_spec(suspend=True)
        wait_for(lambda: not job_sets.pods("job") and not status_of(admin)["jobsStatus"][0]["active"], "it to stop")
        assert conditions_of(admin) == {"Suspended": ("True", "Suspended")}

    steer = patch(nodeSelector={"kubernetes.io/hostname": "n2"})
    with webhook():
        admin.create(runtime(), train_job("job", 1, {"gpu": "two"}))
        running(job_sets, 1)
        uid = job_set_of(admin)["metadata"]["uid"]
        with pytest.raises(ApiError, match="only while the job is suspended"):
            set_spec(runtimePatches=[steer])
        with pytest.raises(ApiError, match=r"spec.trainer.*cannot be changed"):
            set_spec(trainer={"numNodes": 2})
        admin.patch(runtime(), runtime(replicated(containers=[container(image="example.com/edited")])))
        suspend()
        set_spec(suspend=False, runtimePatches=[steer])
        assert running(job_sets, 1)[0]["spec"]["nodeName"] == "n2"
        assert job_set_of(admin)["metadata"]["uid"] == uid
        wait_for(lambda: conditions_of(admin) == {"Suspended": ("False", "Resumed")}, "the condition")

        suspend()
        set_spec(suspend=False, runtimePatches=[patch(volumes=[{"name": "scratch", "emptyDir": {}}])])
        (spec,) = [each["spec"] for each in running(job_sets, 1)]
        assert (spec["volumes"][0]["name"], spec["containers"][0]["image"]) == ("scratch", "example.com/node")
        assert "nodeSelector" not in spec
        assert job_set_of(admin)["metadata"]["uid"] != uid


def test_with_the_gate_off_older_jobs_keep_their_claims(admin, job_sets, controller, webhook):
    with controller():
        admin.create(runtime(), train_job("old", 1, {"gpu": "two"}, spec={"suspend": True}))
        admin.create(train_job("plain", spec={"suspend": True}))
        wait_for(lambda: job_set_of(admin, "old"), "the JobSet")
    admin.delete(job_set_of(admin, "old"))
    with webhook("--feature-gates=TrainJobDynamicResourceAllocation=false"):
        assert "spec.trainer.resourceClaimsPerNode" in refusal(admin, train_job("new", 1, {"gpu": "two"}))
        claims = patch(resourceClaims=[{"name": "nic", "resourceClaimTemplateName": "nic"}])
        with pytest.raises(ApiError, match="resourceClaims: it needs the feature gate"):
            admin.patch(train_job("plain"), {"spec": {"runtimePatches": [claims]}})
        admin.patch(train_job("old"), {"spec": {"suspend": False, "runtimePatches": [patch(tolerations=[])]}})
        assert running(job_sets, 1, "old")[0]["spec"]["resourceClaims"][0]["resourceClaimTemplateName"] == "two"


def test_deadlines_failures_and_build_errors_reach_the_status(admin, job_sets, controller):
    coscheduled = runtime(name="gang", gang={"coscheduling": {}})
    fragile = runtime(replicated(job={"backoffLimit": 0}, restartPolicy="Never"), name="fragile")
    admin.create(runtime(), coscheduled, fragile, runtime(name="flux", policy={"flux": {}}))
    taken = resource(API_VERSION, "JobSet", "taken", "ml", spec={"replicatedJobs": []})
    with controller() as server:
        admin.create(taken, train_job("taken"), train_job("late", spec={"activeDeadlineSeconds": 3}))
        admin.create(train_job("early", of="later"), train_job("flux", of="flux"), train_job("gang", of="gang"))
        admin.create(train_job("alien", spec={"runtimeRef": {"name": "torch", "apiGroup": "example.com"}}))
        admin.create(train_job("remote", spec={"managedBy": "kueue.x-k8s.io/multikueue"}), train_job(of="fragile"))
        running(job_sets, 1)
        job_sets.finish("job", phase="Failed")
        for name, expected in {
            "job": {"Failed": ("True", "FailedJobs")},
            "late": {"Failed": ("True", "DeadlineExceeded")},
            "alien": {"Failed": ("True", "TrainingRuntimeNotSupported")},
            "early": {"BuildFailed": ("True", "Invalid")},
            "gang": {"BuildFailed": ("True", "Refused")},
            "taken": {"BuildFailed": ("True", "NameTaken")},
        }.items():
            wait_for(lambda n=name, e=expected: conditions_of(admin, n) == e, f"the status of {name}")
        running(job_sets, 1, "flux")
        assert list(admin.get(resource("v1", "Secret", "flux-flux-curve", "ml"))["data"]) == ["curve.cert"]
        assert "entrypoint.sh" in admin.get(resource("v1", "ConfigMap", "flux-flux-entrypoint", "ml"))["data"]
        assert "does not serve PodGroup" in status_of(admin, "gang")["conditions"][0]["message"]
        wait_for(lambda: len(events(admin, "TrainJobResourcesCreationFailed")) == 3, "the events")
        admin.create(runtime(name="later"))
        running(job_sets, 1, "early")
        wait_for(lambda: conditions_of(admin, "early") == {}, "the error to go")
        wait_for(lambda: not job_set_of(admin, "late") and not job_sets.pods("late"), "the overdue JobSet to go")
        assert (status_of(admin, "remote"), job_set_of(admin, "remote")) == ({}, None)
        assert job_set_of(admin, "taken")["spec"] == taken["spec"]
        assert {each.labels["state"]: each.value for each in server.metrics()["gpuledger_train_jobs"]}["failed"] == 3


def test_an_mpi_job_waits_for_its_template_and_keeps_its_key_under_a_new_leader(admin, job_sets, controller):
    secret = resource("v1", "Secret", "mpi-mpi-ssh-auth", "ml")
    with controller(elect=True) as first, controller(elect=True) as second:
        admin.create(mpi_runtime(gang={"volcano": {}}, runLauncherAsNode=True), train_job("mpi", 2, {"gpu": "three"}))
        wait_for(lambda: "once its GPUs can be counted" in status_of(admin, "mpi").get("waiting", ""), "the reason")
        assert job_set_of(admin, "mpi") is None
        admin.create(template("three", ask(3)))
        running(job_sets, 2, "mpi")
        hostfile = admin.get(resource("v1", "ConfigMap", "mpi-mpi-hostfile", "ml"))["data"]["hostfile"]
        assert hostfile == "mpi-node-0-0.mpi slots=3\nmpi-launcher-0-0.mpi slots=3\n"
        assert admin.get(resource(VOLCANO, "PodGroup", "mpi", "ml"))["spec"]["minMember"] == 1
        keys, lost = admin.get(secret)["data"], job_set_of(admin, "mpi")
        assert base64.b64decode(keys["ssh-publickey"]).startswith(b"ecdsa-sha2-nistp521 ")
        assert "its JobSet was" not in second.log
        first.process.terminate()
        first.process.wait(30)
        admin.delete(lost)
        again = wait_for(lambda: job_set_of(admin, "mpi"), "the second to make it again")
        assert (again["spec"], admin.get(secret)["data"]) == (lost["spec"], keys)


def test_it_refuses_to_apply_beside_upstreams_controller_and_still_advises(plane, admin, controller, live):
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    held = {"holderIdentity": "theirs", "renewTime": now}
    lease = resource("coordination.k8s.io/v1", "Lease", "trainer.kubeflow.org", "kubeflow-system", spec=held)
    labels = {"name": "trainer", "part-of": "kubeflow", "component": "manager"}
    manager = pod("manager", None, metadata={"labels": {f"app.kubernetes.io/{k}": v for k, v in labels.items()}})
    admin.create(runtime(), train_job())
    for sign, words in ((lease, "Lease kubeflow-system/trainer.kubeflow.org"), (manager, "pod ml/manager")):
        admin.create(sign)
        with controller() as server:
            assert (server.process.wait(30), words in server.log) == (2, True)
    (job_set,) = live("train", "--once")["objects"]
    assert env_in(job_set)["PET_NNODES"] == "1"
    assert (job_set_of(admin), status_of(admin)) == (None, {})


def test_a_template_comes_through_the_same_from_yaml_and_live(plane, admin, live, run):
    example = Path(__file__).parents[1] / "training/typed.yaml"
    admin.namespace("ml")
    subprocess.run(plane.kubectl("apply", "-f", example), check=True, capture_output=True)
    (from_file,) = json.loads(run("train", "-f", example, "-o", "json").stdout)["objects"]
    (from_server,) = live("train", "--once")["objects"]
    assert json.dumps(from_server["spec"], sort_keys=True) == json.dumps(from_file["spec"], sort_keys=True)
    spec = from_file["spec"]["replicatedJobs"][0]["template"]["spec"]
    assert refusal(admin, resource("batch/v1", "Job", "typed", "ml", spec=spec)) == ""
    assert pod_in(from_file)["hostIPC"] is True


def test_size_and_fit_find_the_runtime_in_the_cluster(admin, job_sets, live, save):
    admin.create(runtime())
    manifest = save([train_job("job", 2, {"gpu": "four"})])
    assert live("size", manifest)["workloads"][0]["totalGpus"] == 8
    assert {each["node"] for each in live("fit", manifest)["placements"]} == {"n1", "n2"}


_SDK_SCRIPT = """
from kubeflow.trainer import CustomTrainerContainer
trainer = CustomTrainerContainer(image="example.com/mine", num_nodes=2, resources_per_node={"cpu": 3}, env={"A": "1"})
name = client.train(runtime="torch", trainer=trainer)
jobs = [client.wait_for_job_status(each, {"Running"}, timeout=60, polling_interval=1) for each in (name, "claims")]
print(json.dumps({job.name: [job.status, job.num_nodes, sorted(step.name for step in job.steps)] for job in jobs}))
"""


def test_the_real_sdk_submits_a_job_and_reads_it_back(plane, admin, job_sets, webhook):
    with webhook():
        admin.create(runtime(), train_job("claims", 2, {"gpu": "four"}))
        jobs = json.loads(run_with_sdk(plane, _SDK_SCRIPT))
    assert list(jobs.values()) == [["Running", 2, ["node-0", "node-1"]]] * 2
    env = env_in(job_set_of(admin, next(iter(jobs))))
    assert (env["PET_NPROC_PER_NODE"], env["A"]) == ("3", "1")
