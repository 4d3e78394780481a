"""What becomes of a job that has a past."""

import pytest
import yaml

from tests.builders import GPU, ask, generated, gpus, node, owned_by, pod, resource, resource_slice, unallocated, user
from tests.training.builders import (
    CLAIMS,
    container,
    container_in,
    patch,
    plan,
    rendered,
    replicated,
    runtime,
    train_job,
)

EARLIER, JUST_NOW = "2026-03-02T11:00:00Z", "2026-03-02T11:59:55Z"
OWNED = owned_by("TrainJob", "job", "u")
VOLUME = patch(volumes=[{"name": "v", "emptyDir": {}}])


def job(*conditions, counts=None, **fields):
    """A condition is a type, a status, a reason and a time."""
    keys = "type", "status", "reason", "lastTransitionTime"
    status = {"conditions": [dict(zip(keys, each, strict=True)) for each in conditions], "jobsStatus": counts}
    return train_job(metadata={"uid": "u", "creationTimestamp": EARLIER}, **fields) | {"status": status}


def job_set(of=None, *, suspend=False, verdict=None, created=EARLIER, **counts):
    made = rendered(of or runtime(), job(spec={"suspend": suspend}))
    made["metadata"]["creationTimestamp"] = created
    conditions = [{"type": verdict, "status": "True", "reason": "Some"}] if verdict else []
    return made | {
        "status": {"conditions": conditions, "replicatedJobsStatus": [{"name": "node", **counts}] if counts else []}
    }


def outcome(*objects):
    (row,) = plan(runtime(), *objects)["jobs"]
    return row["state"], row["action"]


def deadline(seconds, **spec):
    return {"activeDeadlineSeconds": seconds, **spec}


@pytest.mark.parametrize(
    "objects, expected",
    [
        (lambda: [job()], ("new", "create")),
        (lambda: [job(spec={"managedBy": "kueue.x-k8s.io/multikueue"})], ("elsewhere", None)),
        (lambda: [job(), job_set() | {"metadata": {"name": "job", "namespace": "ml"}}], ("blocked", None)),
        (lambda: [job(), job_set() | {"spec": "unreadable"}], ("unknown", None)),
        (lambda: [job(), job_set(verdict="Completed")], ("complete", None)),
        (lambda: [job(("Complete", "True", "Some", EARLIER))], ("complete", None)),
        (lambda: [job(spec={"suspend": True}), job_set()], ("suspended", "suspend")),
        (lambda: [job(of="absent", numNode=1, spec={"suspend": True}), job_set()], ("suspended", "suspend")),
        (lambda: [job(of="absent"), job_set(suspend=True)], ("suspended", "resume")),
        (lambda: [job(patches=[patch(nodeSelector={"a": "b"})]), job_set(suspend=True)], ("suspended", "resume")),
        (lambda: [job(patches=[VOLUME]), job_set(suspend=True)], ("suspended", "replace")),
        (lambda: [job(patches=[VOLUME]), job_set(suspend=True, active=1)], ("suspended", None)),
        (lambda: [job(patches=[VOLUME]), job_set(suspend=True, succeeded=1)], ("rejected", None)),
        # The failure is written before the JobSet is deleted.
        (lambda: [job(spec=deadline(3600)), job_set()], ("failed", None)),
        (lambda: [job(("Failed", "True", "DeadlineExceeded", EARLIER)), job_set()], ("failed", "delete")),
        (lambda: [job(("Failed", "True", "FailedJobs", EARLIER)), job_set()], ("failed", None)),
        (lambda: [job(spec=deadline(3601))], ("new", "create")),
        (lambda: [job(spec=deadline(60)), job_set(verdict="Completed")], ("complete", None)),
        (lambda: [job(spec=deadline(60, suspend=True)), job_set(suspend=True)], ("suspended", None)),
        (lambda: [job(("Suspended", "True", "Suspended", EARLIER), spec=deadline(60))], ("new", "create")),
        (lambda: [job(("Suspended", "False", "Resumed", JUST_NOW), spec=deadline(6))], ("new", "create")),
        (lambda: [job(("Suspended", "False", "Resumed", JUST_NOW), spec=deadline(5))], ("failed", None)),
        # A JobSet that may have cleaned itself up is not run a second time.
        (lambda: [job(counts=[{"name": "node"}])], ("new", "create")),
        (lambda: [job(counts=[{"name": "node"}]), runtime(ttlSecondsAfterFinished=0)], ("failed", None)),
        (lambda: [job(), runtime(ttlSecondsAfterFinished=0)], ("new", "create")),
    ],
)
def test_state_and_action(objects, expected):
    assert outcome(*objects()) == expected


def frozen(text, metadata=OWNED):
    return resource("v1", "ConfigMap", "job-runtime-snapshot", "ml", metadata, data={"runtime": text})


def test_a_frozen_runtime_counts_only_for_its_own_job_and_outlasts_the_gate():
    text = yaml.safe_dump(runtime(replicated(containers=[container(image="frozen")])))
    assert container_in(rendered(runtime(), job(), frozen(text)))["image"] == "frozen"
    of_another = frozen(text, owned_by("TrainJob", "job", "earlier"))
    assert container_in(rendered(runtime(), job(), of_another))["image"] == "example.com/node"
    result = plan(job(claims={"gpu": "two"}), frozen(text), words=["--feature-gates=DynamicResourceAllocation=false"])
    assert container_in(result["objects"][0])["resources"] == {"claims": [{"name": "gpu"}]}
    assert "does not hold" in plan(runtime(), job(), frozen("{"))["rejected"][0]["message"]


def waiting_pod(index, created=EARLIER):
    labels = {"jobset.sigs.k8s.io/jobset-name": "job", "jobset.sigs.k8s.io/replicatedjob-name": "node"}
    metadata, name = {"labels": labels, "creationTimestamp": created}, f"job-node-0-{index}"
    made = pod(name, None, templates=["four"], metadata=metadata, status=generated(name), schedulerName="s")
    return made, unallocated(name, ask(4), metadata=owned_by("Pod", name))


@pytest.mark.parametrize(
    "objects, words",
    [
        (lambda: [job_set(), *waiting_pod(0), *waiting_pod(1)], "There is room for 1 of its 2 waiting pods."),
        (lambda: [job_set(), *waiting_pod(0), *user("notebook", "gpu-0")], "ml/notebook"),
        (lambda: [job_set(), *waiting_pod(0)], "the scheduler s has not placed them"),
        (lambda: [job_set(), *waiting_pod(0, JUST_NOW)], ""),
        (lambda: [job_set()], "JobSet's controller has made no Jobs"),
        (lambda: [job_set(created=JUST_NOW)], ""),
        (lambda: [job_set(active=0)], "ResourceQuota"),
    ],
)
def test_why_a_job_waits(objects, words):
    (row,) = plan(*CLAIMS, node(), resource_slice("n1", gpus(4)), job(), *objects())["jobs"]
    assert (row["state"], words in row["message"], bool(row["message"])) == ("waiting", True, bool(words)), row


@pytest.mark.parametrize(
    "cordoned, words",
    [({}, "largest of these nodes has 4"), ({GPU: 6}, "largest of these nodes has 6"), ({GPU: 8}, "cordoned")],
)
def test_a_cordon_is_named_only_where_lifting_it_would_help(cordoned, words):
    nodes = node("n1", {GPU: 4}), node("n2", cordoned, unschedulable=True)
    (row,) = plan(runtime(), *nodes, train_job(resourcesPerNode={"limits": {GPU: 8}}))["jobs"]
    assert words in row["warnings"][0]


@pytest.mark.parametrize("output", ["table", "wide", "yaml", "csv"])
def test_every_format_names_the_job_and_keeps_its_text_harmless(run, save, output):
    result = run("train", "-f", save([runtime(), train_job(of="\x1b[2J")]), "-o", output)
    assert (result.exit_code, "ml/job" in result.stdout, "\x1b" in result.stdout) == (1, True, False)
