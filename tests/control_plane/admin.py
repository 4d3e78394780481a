"""Write to the test cluster as its administrator. It shares no code with the client under test."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import urllib3

# In the order in which they are wiped.
KINDS = {
    "HorizontalPodAutoscaler": "autoscaling/v2",
    "PodDisruptionBudget": "policy/v1",
    "DaemonSet": "apps/v1",
    "StatefulSet": "apps/v1",
    "Deployment": "apps/v1",
    "ReplicaSet": "apps/v1",
    "CronJob": "batch/v1",
    "Job": "batch/v1",
    "Pod": "v1",
    "ResourceClaim": "resource.k8s.io/v1",
    "ResourceClaimTemplate": "resource.k8s.io/v1",
    "ResourceSlice": "resource.k8s.io/v1",
    "DeviceClass": "resource.k8s.io/v1",
    "DeviceTaintRule": "resource.k8s.io/v1alpha3",
    "ResourceQuota": "v1",
    "LimitRange": "v1",
    "PersistentVolumeClaim": "v1",
    "PersistentVolume": "v1",
    "StorageClass": "storage.k8s.io/v1",
    "CSINode": "storage.k8s.io/v1",
    "CSIDriver": "storage.k8s.io/v1",
    "CSIStorageCapacity": "storage.k8s.io/v1",
    "Node": "v1",
}
_NOT_SYSTEM = "fieldSelector=metadata.name!=system-cluster-critical,metadata.name!=system-node-critical"
_IRREGULAR = {"CSIStorageCapacity": "csistoragecapacities"}


def wait_for(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting for {what} after {seconds} s")
        time.sleep(0.05)
    return result


class ApiError(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status = status


def path_of(kind, name="", namespace="", api_version=None):
    api_version = api_version or KINDS.get(kind, "v1")
    plural = _IRREGULAR.get(kind) or kind.lower() + ("es" if kind.endswith("s") else "s")
    parts = (
        "apis" if "/" in api_version else "api",
        api_version,
        namespace and f"namespaces/{namespace}",
        plural,
        name,
    )
    return "/" + "/".join(filter(None, parts))


def path_to(obj):
    metadata = obj["metadata"]
    return path_of(obj["kind"], metadata["name"], metadata.get("namespace", ""), obj["apiVersion"])


class Admin:
    def __init__(self, url, ca_file, token):
        self._url = url
        self._headers = {"Authorization": f"Bearer {token}"}
        self._pools = urllib3.PoolManager(ca_certs=str(ca_file), maxsize=8, retries=False, timeout=60)
        self._namespaces = set()
        self._custom_kinds = {}

    def call(self, method, path, body=None, *, missing_ok=False):
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        response = self._pools.request(
            method,
            self._url + path,
            body=None if body is None else json.dumps(body),
            headers=self._headers | {"Content-Type": content_type},
        )
        if response.status >= 300 and not (missing_ok and response.status == 404):
            raise ApiError(response.status, response.data.decode()[:800])
        return response.json() if "json" in response.headers.get("Content-Type", "") else response.data

    def install(self, *crds):
        """Create or replace CRDs. Their objects are wiped from then on."""
        for crd in crds:
            path, spec = path_to(crd), crd["spec"]
            existing = self.call("GET", path, missing_ok=True)
            if existing["kind"] == crd["kind"]:
                self.uninstall(existing)
            self.call("POST", path.rpartition("/")[0], crd)
            stored = next(version["name"] for version in spec["versions"] if version["storage"])
            kind, api_version = spec["names"]["kind"], f"{spec['group']}/{stored}"
            wait_for(lambda k=kind, v=api_version: self._serves(k, v), f"{kind} to be served")
            self._custom_kinds[crd["metadata"]["name"]] = kind, api_version

    def uninstall(self, *crds):
        for crd in crds:
            self._custom_kinds.pop(crd["metadata"]["name"], None)
            self.delete(crd)
            wait_for(lambda c=crd: self.call("GET", path_to(c), missing_ok=True)["kind"] == "Status", "a CRD to go")

    def _serves(self, kind, api_version):
        found = self.call("GET", f"/apis/{api_version}", missing_ok=True)
        listed = isinstance(found, dict) and kind in [each["kind"] for each in found.get("resources", [])]
        page = listed and self.call("GET", path_of(kind, api_version=api_version), missing_ok=True)
        return isinstance(page, dict) and "items" in page

    def get(self, obj):
        """Its current state, or None."""
        found = self.call("GET", path_to(obj), missing_ok=True)
        return found if isinstance(found, dict) and found["kind"] != "Status" else None

    def list(self, kind, namespace="", api_version=None):
        page = self.call("GET", path_of(kind, namespace=namespace, api_version=api_version))
        return [{"apiVersion": page["apiVersion"], "kind": kind, **item} for item in page["items"]]

    def create(self, *objects, parallel=False):
        """Objects are created as they are given, status included."""
        for namespace in {obj["metadata"].get("namespace") for obj in objects} - {None, *self._namespaces}:
            self.namespace(namespace)
        with ThreadPoolExecutor(8 if parallel else 1) as pool:
            return list(pool.map(self._create, objects))

    def _create(self, obj):
        created = self.call("POST", path_to(obj).rpartition("/")[0], obj)
        if obj.get("status") and obj["kind"] != "Node" and obj["status"] != {"phase": "Pending"}:
            created = self.patch(obj, {"status": obj["status"]}, "/status")
        return created

    def namespace(self, name, labels=None):
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels or {}}}
        try:
            self._create(namespace)
        except ApiError as error:
            if error.status != 409:
                raise
            self.patch(namespace, {"metadata": {"labels": labels or {}}})
        self._namespaces.add(name)

    def patch(self, obj, changes, subresource=""):
        return self.call("PATCH", path_to(obj) + subresource, changes)

    def delete(self, obj):
        self.call("DELETE", path_to(obj), {"gracePeriodSeconds": 0, "propagationPolicy": "Background"}, missing_ok=True)

    def wipe(self):
        def remove(obj):
            self.delete(obj)
            if obj["metadata"].get("finalizers"):
                try:
                    self.call("PATCH", path_to(obj), {"metadata": {"finalizers": None}}, missing_ok=True)
                except ApiError as error:
                    # A claim that is going away can refuse the patch. If it stays, the next round finds it.
                    if error.status != 422:
                        raise

        def is_empty():
            found = False
            with ThreadPoolExecutor(8) as pool:
                for kind, api_version in (*self._custom_kinds.values(), *KINDS.items()):
                    found |= bool(list(pool.map(remove, self.list(kind, api_version=api_version))))
            return not found

        wait_for(is_empty, "an empty cluster")
        self.call("DELETE", path_of("PriorityClass", api_version="scheduling.k8s.io/v1") + f"?{_NOT_SYSTEM}")
        for namespace in {"default", *self._namespaces}:
            self.call("DELETE", path_of("Event", namespace=namespace))
        for kind, api_version in (("Lease", "coordination.k8s.io/v1"), ("ConfigMap", "v1")):
            for obj in self.list(kind, api_version=api_version):
                if not obj["metadata"]["name"].startswith(("kube-", "extension-apiserver-", "apiserver-")):
                    self.delete(obj)
