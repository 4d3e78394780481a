"""The chart, rendered by the real Helm. Components run as processes, under its roles and with its arguments."""

import json
import os
import subprocess
from functools import cache
from pathlib import Path

import yaml

from tests.control_plane.admin import path_to, wait_for
from tests.control_plane.install import CACHE, programs

CHART = Path(__file__).parents[2] / "chart"
NAMESPACE = "gpuledger"
KEYS = {"scale-nodes": "scaleNodes", "scale-replicas": "scaleReplicas"}
_ACCESS = ("ServiceAccount", "ClusterRole", "ClusterRoleBinding", "Role", "RoleBinding")


def helm(*words, values=None, namespace=NAMESPACE):
    """Returns the finished process. It can find no cluster but that of a `--kubeconfig` among the words."""
    home = str(CACHE / "helm-home")
    env = {"PATH": os.environ["PATH"], "HOME": home, "KUBECONFIG": os.devnull}
    command = [programs("helm") / "helm", *words, "--namespace", namespace, *([] if values is None else ["--values=-"])]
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
