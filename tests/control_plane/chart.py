"""The chart, rendered by the real Helm. Components run as processes, under its roles and with its arguments."""

import base64
import copy
import json
import os
import re
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import yaml

from tests.control_plane.admin import path_to, wait_for
from tests.control_plane.install import CACHE
from tests.control_plane.processes import free_port
from tests.needs import fetched
from tests.serving import serving

CHART = Path(__file__).parents[2] / "chart"
NAMESPACE = "gpuledger"
KEYS = {"scale-nodes": "scaleNodes", "scale-replicas": "scaleReplicas"}
EVERYTHING = {
    **{key: {"enabled": True, "apply": True} for key in ("schedule", "scaleNodes", "scaleReplicas", "train")},
    "route": {"enabled": True, "pool": "ml/pool"},
    "crds": {"scheduling": True, "trainer": True, "inference": True},
}
_ACCESS = ("ServiceAccount", "ClusterRole", "ClusterRoleBinding", "Role", "RoleBinding")


def helm(*words, values=None, namespace=NAMESPACE):
    """Returns the finished process. It can find no cluster but that of a `--kubeconfig` among the words."""
    home = str(CACHE / "helm-home")
    env = {"PATH": os.environ["PATH"], "HOME": home, "KUBECONFIG": os.devnull}
    command = [fetched("helm") / "helm", *words, "--namespace", namespace, *([] if values is None else ["--values=-"])]
    text = json.dumps({"image": {"repository": "example.com/gpuledger"}} | (values or {}))
    return subprocess.run(command, input=text, env=env, capture_output=True, text=True)


def render(values=None, *words):
    return list(filter(None, yaml.load_all(_rendered(json.dumps(values or {}), words), yaml.CSafeLoader)))


@cache
def _rendered(values, words):
    done = helm("template", "gpuledger", CHART, "--kube-version=1.34.0", *words, values=json.loads(values))
    assert done.returncode == 0, done.stderr
    return done.stdout


def values_for(command, **values):
    """Those that switch on one component, and let it write."""
    own = {"route": {"pool": "ml/pool"}, "serve": {}}.get(command, {"apply": True})
    return {"serve": {"enabled": False}, KEYS.get(command, command): {"enabled": True, **own, **values}}


def as_installed(plane, command, **values):
    """The kubeconfig of the component's ServiceAccount, with the roles that these values of its own give it."""
    grant(plane, render(values_for(command, **values)))
    return kubeconfig_of(plane, command)


def grant(plane, objects):
    """Bring the accounts and roles among the objects into force, in place of any earlier ones of those accounts."""
    admin, objects = plane.admin, [obj for obj in objects if obj["kind"] in _ACCESS]
    names = {obj["metadata"]["name"] for obj in objects}
    for kind in ("ClusterRole", "Role"):
        for role in admin.list(kind, api_version="rbac.authorization.k8s.io/v1"):
            if role["metadata"]["name"] in names and path_to(role) not in map(path_to, objects):
                admin.delete(role)
    for obj in objects:
        if admin.get(obj) is None:
            admin.create(obj)
        elif "rules" in obj:
            admin.patch(obj, {"rules": obj["rules"]})
    for role in (obj for obj in objects if "rules" in obj):
        rule, (group, (resource, _, part)) = role["rules"][-1], _last_resource(role)
        asked = {"verb": rule["verbs"][0], "group": group, "resource": resource, "subresource": part}
        asked |= {"name": rule.get("resourceNames", [""])[0], "namespace": role["metadata"].get("namespace")}
        review = {"user": f"system:serviceaccount:{role['metadata']['name']}", "resourceAttributes": asked}
        wait_for(lambda spec=review: plane.is_allowed(spec), "the chart's role to take effect")


def _last_resource(role):
    rule = role["rules"][-1]
    return rule["apiGroups"][0], rule["resources"][0].partition("/")


def kubeconfig_of(plane, command):
    path = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/gpuledger-{command}/token"
    token = plane.admin.call("POST", path, {"spec": {"expirationSeconds": 7200}})["status"]["token"]
    return plane.kubeconfig({"token": token}, namespace=NAMESPACE)


class Release:
    """Stands in for the kubelet and the Services of a release: its containers are processes on loopback."""

    def __init__(self, plane, values, folder):
        self._plane, self._folder, objects = plane, folder, render(values)
        self._objects = {(obj["kind"], obj["metadata"]["name"]): obj for obj in objects}
        self.token = _files_in(self._objects["Secret", "gpuledger-token"])["token"].decode()
        # The port on loopback for each of the components' own, so that one which is started again keeps its address.
        self._ports = {}
        # Roles in two namespaces may have one name.
        grant(plane, objects)

    def of_kind(self, kind):
        return [obj for (its_kind, _), obj in self._objects.items() if its_kind == kind]

    def port(self, command, port, replica=0):
        return self._ports.setdefault((command, int(port), replica), free_port())

    def run(self, command, replica=0):
        """A context manager for the process."""
        pod = self._objects["Deployment", f"gpuledger-{command}"]["spec"]["template"]["spec"]
        (container,), root = pod["containers"], self._folder / command
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        for mount in container["volumeMounts"]:
            volume, folder = volumes[mount["name"]], Path(f"{root}{mount['mountPath']}")
            folder.mkdir(parents=True, exist_ok=True)
            secret, config = volume.get("secret", {}).get("secretName"), volume.get("configMap", {}).get("name")
            source = self._objects["Secret", secret] if secret else config and self._objects["ConfigMap", config]
            for name, content in _files_in(source or {}).items():
                if not (folder / name).exists():
                    (folder / name).write_bytes(content)

        def on_loopback(word):
            word = word.replace("=/etc/", f"={root}/etc/").replace("=0.0.0.0", "=127.0.0.1")
            return re.sub(
                r"(listen=127.0.0.1:|-port=)(\d+)", lambda m: f"{m[1]}{self.port(command, m[2], replica)}", word
            )

        name, *words = map(on_loopback, container["args"])
        kubeconfig = kubeconfig_of(self._plane, command)
        return serving(*words, "--kubeconfig", kubeconfig, command=name, listen=None, token=self.token)

    @contextmanager
    def webhook(self):
        """The API server checks the certificate against the Service's name, wherever that leads."""
        admin, (hooks,) = self._plane.admin, copy.deepcopy(self.of_kind("ValidatingWebhookConfiguration"))
        service = self._objects["Service", "gpuledger-train"] | {
            "spec": {"type": "ExternalName", "externalName": "localhost"}
        }
        for hook in hooks["webhooks"]:
            hook["clientConfig"]["service"]["port"] = self.port("train", 9443)
        admin.create(service, hooks)
        try:
            yield
        finally:
            admin.delete(hooks)
            admin.delete(service)


def _files_in(source):
    decode = base64.b64decode if source.get("kind") == "Secret" else str.encode
    return {name: decode(text) for name, text in source.get("data", {}).items()}
