"""A stand-in for JobSet's controller, and a minimal CRD for it. The Jobs that it makes are run by the real controller.

It knows defaults, labels, `dependsOn`, suspension, the success policy and counts. It has no restarts or Service.
"""

import copy
import hashlib
from datetime import UTC, datetime

from tests.control_plane.looping import Looping

API_VERSION = "jobset.x-k8s.io/v1alpha2"
PREFIX = "jobset.sigs.k8s.io"
_STEERING = ("nodeSelector", "tolerations", "schedulingGates")


def open_crd(api_version, kind):
    """A namespaced kind that takes any content."""
    (group, version), plural = api_version.split("/"), f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": version, "served": True, "storage": True, "subresources": {"status": {}}, "schema": schema}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [served]}
    head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    return head | {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}


JOB_SET_CRD = open_crd(API_VERSION, "JobSet")


class JobSets(Looping):
    def __init__(self, admin):
        self._admin = admin

    def pods(self, name, namespace="ml"):
        """The unfinished pods of a JobSet."""
        pods = [pod for pod in self._admin.list("Pod", namespace) if pod["status"]["phase"] in ("Pending", "Running")]
        return [pod for pod in pods if pod["metadata"].get("labels", {}).get(f"{PREFIX}/jobset-name") == name]

    def finish(self, name, namespace="ml", phase="Succeeded"):
        """End them, as their kubelets would."""
        for pod in self.pods(name, namespace):
            self._admin.patch(pod, {"status": {"phase": phase}}, "/status")

    def sync(self):
        for job_set in self._admin.list("JobSet", api_version=API_VERSION):
            self._sync(job_set)

    def _sync(self, job_set):
        metadata, spec, status = job_set["metadata"], job_set["spec"], job_set.get("status", {})
        if metadata.get("deletionTimestamp") or status.get("terminalState"):
            return
        owned = {
            job["metadata"]["name"]: job
            for job in self._admin.list("Job", metadata["namespace"])
            if job["metadata"].get("labels", {}).get(f"{PREFIX}/jobset-uid") == metadata["uid"]
        }
        counts = {}
        for replicated in spec["replicatedJobs"]:
            wanted = [_job(job_set, replicated, index) for index in range(replicated.get("replicas", 1))]
            existing = [owned[name] for job in wanted if (name := job["metadata"]["name"]) in owned]
            counts[replicated["name"]] = _counts(existing) | {"of": len(wanted)}
            if all(_has_reached(counts[each["name"]], each["status"]) for each in replicated.get("dependsOn", [])):
                for job in wanted:
                    self._bring_about(job, owned.get(job["metadata"]["name"]))
        self._report(job_set, counts)

    def _bring_about(self, wanted, job):
        suspend = wanted["spec"]["suspend"]
        if job is None:
            self._admin.create(wanted)
        elif job["spec"].get("suspend", False) != suspend:
            changes = {"suspend": suspend}
            if not suspend:
                # Kubernetes lets the template of a suspended Job change only while it has no start time.
                self._admin.patch(job, {"status": {"startTime": None}}, "/status")
                pod = wanted["spec"]["template"]
                steering = {key: pod["spec"].get(key) for key in _STEERING}
                changes["template"] = {"metadata": pod["metadata"], "spec": steering}
            self._admin.patch(job, {"spec": changes})

    def _report(self, job_set, counts):
        rows = [{"name": name} | {k: n for k, n in each.items() if k != "of"} for name, each in counts.items()]
        targets = job_set["spec"].get("successPolicy", {}).get("targetReplicatedJobs") or counts
        status, verdict = {"replicatedJobsStatus": rows}, None
        if any(each["failed"] for each in counts.values()):
            verdict = "Failed", "FailedJobs", "A Job has failed."
        elif all(_has_reached(counts[name], "Complete") for name in targets):
            verdict = "Completed", "AllJobsCompleted", "Its Jobs have completed."
        if verdict:
            stamp = {"status": "True", "lastTransitionTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")}
            condition = dict(zip(("type", "reason", "message"), verdict, strict=True)) | stamp
            status |= {"conditions": [condition], "terminalState": verdict[0]}
        if any(job_set.get("status", {}).get(key) != value for key, value in status.items()):
            self._admin.patch(job_set, {"status": status}, "/status")


def _job(job_set, replicated, index):
    metadata, spec, name = job_set["metadata"], job_set["spec"], replicated["name"]
    job_name, job = f"{metadata['name']}-{name}-{index}", copy.deepcopy(replicated["template"])
    group = replicated.get("groupName", "default")
    everyone = [(each, at) for each in spec["replicatedJobs"] for at in range(each.get("replicas", 1))]
    in_group = [pair for pair in everyone if pair[0].get("groupName", "default") == group]
    marks = {
        "jobset-name": metadata["name"],
        "jobset-uid": metadata["uid"],
        "replicatedjob-name": name,
        "replicatedjob-replicas": replicated.get("replicas", 1),
        "job-index": index,
        "job-global-index": everyone.index((replicated, index)),
        "global-replicas": len(everyone),
        "job-key": hashlib.sha1(f"{metadata['namespace']}/{job_name}".encode()).hexdigest(),
        "restart-attempt": 0,
        "group-name": group,
        "group-replicas": len(in_group),
        "job-group-index": in_group.index((replicated, index)),
    }
    pod = job["spec"]["template"]
    for part in (job, pod):
        for key in ("labels", "annotations"):
            part.setdefault("metadata", {}).setdefault(key, {}).update(
                {f"{PREFIX}/{k}": str(v) for k, v in marks.items()}
            )
    subdomain = spec.get("network", {}).get("subdomain", metadata["name"])
    pod["spec"] = {"restartPolicy": "OnFailure", "subdomain": subdomain} | pod["spec"]
    job["spec"] = {"completionMode": "Indexed"} | job["spec"] | {"suspend": spec.get("suspend", False)}
    owner = {"apiVersion": API_VERSION, "kind": "JobSet", "name": metadata["name"], "uid": metadata["uid"]}
    owners = [owner | {"controller": True, "blockOwnerDeletion": True}]
    job["metadata"] |= {"name": job_name, "namespace": metadata["namespace"], "ownerReferences": owners}
    return {"apiVersion": "batch/v1", "kind": "Job", **job}


def _counts(jobs):
    def holds(job, type_):
        return any((each["type"], each["status"]) == (type_, "True") for each in job["status"].get("conditions", []))

    going = [job for job in jobs if not (holds(job, "Complete") or holds(job, "Failed"))]
    return {
        "ready": sum(job["status"].get("ready", 0) >= job["spec"]["parallelism"] for job in going),
        "active": sum(bool(job["status"].get("active")) for job in going),
        "suspended": sum(job["spec"].get("suspend", False) for job in going),
        "succeeded": sum(holds(job, "Complete") for job in jobs),
        "failed": sum(holds(job, "Failed") for job in jobs),
    }


def _has_reached(counts, status):
    return counts["succeeded"] + (counts["ready"] if status == "Ready" else 0) >= counts["of"]
