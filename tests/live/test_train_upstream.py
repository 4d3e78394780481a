"""`train` with upstream's own CRDs and stock runtimes, and with APIs missing."""

import json

import pytest

from gpuledger.workloads.json_types import with_json_types
from tests.builders import GPU, node
from tests.control_plane.admin import path_to, wait_for
from tests.control_plane.chart import as_installed
from tests.control_plane.job_sets import JobSets
from tests.live.test_train import conditions_of, events, job_set_of, passes, running, status_of
from tests.serving import serving
from tests.training.builders import CLAIMS, CRDS, runtime, train_job
from tests.training.test_render import as_text

STOCK = ("torch", "jax", "xgboost", "deepspeed", "mlx")
TRAINER = [f"trainer.kubeflow.org_{name}" for name in ("trainjobs", "trainingruntimes", "clustertrainingruntimes")]


@pytest.fixture
def install(admin):
    installed = []

    def add(*crds):
        installed.extend(crds)
        admin.install(*crds)

    yield add
    admin.wipe()
    admin.uninstall(*installed)


@pytest.fixture
def theirs(upstream):
    return lambda *names: [upstream(f"crds/{name}.yaml")[0] for name in names]


def controller(plane):
    return serving("--apply", "--no-leader-elect", "--kubeconfig", as_installed(plane, "train"), command="train")


def test_without_the_job_set_api_it_says_so_and_so_does_the_job(plane, admin, install):
    install(*CRDS)
    admin.create(runtime(), train_job())
    with controller(plane) as server:
        assert ("the JobSet API" in server.log, "lacks the DRA fields" in server.log) == (True, False)
        wait_for(lambda: conditions_of(admin) == {"BuildFailed": ("True", "Refused")}, "the status")
        assert "does not serve JobSet" in status_of(admin)["conditions"][0]["message"]


@pytest.mark.shared
def test_what_stock_runtimes_become_is_accepted_whole_by_upstreams_job_set_crd(
    admin, install, theirs, upstream, run, save
):
    install(*CRDS, *theirs("jobset.x-k8s.io_jobsets"))
    admin.create(*CLAIMS)
    (tune,) = upstream("runtimes/torchtune_llama3_2_1B.yaml")
    stocks = [(each, 3, {}) for name in STOCK for each in upstream(f"runtimes/{name}_distributed.yaml")]
    stocks += [(tune, 1, {}), (tune, 1, {"command": ["tune", "run"]}), (runtime(policy={"flux": {}}), 3, {})]
    for stock, nodes, more in stocks:
        of = stock["metadata"]["name"]
        stock = admin.get(stock) or admin.create(stock)[0]
        job = train_job("job", nodes, {"gpu": "four"}, of=of, env=[{"name": "A", "value": "1"}], **more)
        result = run("train", "-f", save([*CLAIMS, stock, job]), "-o", "json")
        objects = json.loads(result.stdout)["objects"]
        assert (result.exit_code, result.stderr, objects[0]["kind"]) == (0, "", "JobSet")
        for obj in objects:
            admin.call("POST", path_to(obj).rpartition("/")[0] + "?fieldValidation=Strict&dryRun=All", obj)


@pytest.mark.shared
def test_with_upstreams_crds_it_names_the_missing_fields_and_runs_jobs(plane, admin, install, theirs, upstream):
    install(*theirs(*TRAINER, "jobset.x-k8s.io_jobsets"))
    job = train_job("job", 2, of="deepspeed-distributed", resourcesPerNode={"limits": {GPU: 4}}, spec={"suspend": True})
    admin.create(node("n1", {GPU: 8}), *upstream("runtimes/deepspeed_distributed.yaml"), job)
    with JobSets(admin) as job_sets, controller(plane) as server:
        assert "lacks the DRA fields (resourceClaimsPerNode" in server.log
        wait_for(lambda: job_set_of(admin) and "Suspended" in conditions_of(admin), "the JobSet")
        admin.patch(job, {"spec": {"suspend": False}})
        running(job_sets, 2)
        wait_for(lambda: "node-0 on n1: 4 GPUs; launcher-0 on n1: 4 GPUs" in events(admin, "DevicesAllocated"), "it")
        wait_for(lambda: [each["ready"] for each in status_of(admin)["jobsStatus"]] == [1, 1], "the counts")
        # A status that is written again and again would show here, although the server drops it.
        written, before = status_writes(admin), passes(server)
        wait_for(lambda: passes(server) >= before + 2, "more passes")
        assert status_writes(admin) == written
        job_sets.finish("job")
        wait_for(lambda: "Complete" in conditions_of(admin), "the end")


def status_writes(admin):
    lines = admin.call("GET", "/metrics").decode().splitlines()
    found = [each for each in lines if each.startswith("apiserver_request_total") and '"trainjobs"' in each]
    return sum(float(each.split()[-1]) for each in found if '"status"' in each)


def sample_of(schema):
    if "properties" in schema:
        return {name: sample_of(each) for name, each in schema["properties"].items()}
    if "items" in schema:
        return [sample_of(schema["items"])]
    if "additionalProperties" in schema:
        return {"port": sample_of(schema["additionalProperties"])}
    return {"integer": 1, "boolean": True, "string": "word" if "enum" in schema else "1"}.get(
        schema.get("type"), "name"
    )


@pytest.mark.shared
def test_every_field_of_upstreams_schemas_gets_its_type_back(theirs):
    for crd in theirs(*TRAINER):
        sample = sample_of(crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"])
        assert json.dumps(with_json_types(as_text(sample)), indent=1) == json.dumps(sample, indent=1)
