"""The chart as the real Helm renders it. tests/live/test_chart.py installs it."""

import re
import subprocess
from itertools import product
from pathlib import Path

import pytest
import yaml

from gpuledger.connect.live import LEDGER_KINDS, PLACEMENT_KINDS
from gpuledger.views.needs import TO_ANSWER_ALL
from tests.control_plane.chart import CHART, EVERYTHING, helm, render
from tests.needs import on_path

READING = {"get", "list", "watch"}


def of_kind(objects, *kinds):
    return [obj for obj in objects if obj["kind"] in kinds]


def rules_in(objects):
    return [rule for role in of_kind(objects, "ClusterRole", "Role") for rule in role["rules"]]


def test_by_default_it_installs_only_serve_which_only_lists():
    objects = render()
    assert [obj["kind"] for obj in objects] == [
        *("NetworkPolicy", "ServiceAccount", "Secret", "ClusterRole", "ClusterRoleBinding", "Service", "Deployment")
    ]
    assert {verb for rule in rules_in(objects) for verb in rule["verbs"]} == {"list", "watch"}


def test_serve_may_follow_every_kind_that_it_reads():
    granted = {
        (group, name) for rule in rules_in(render()) for group in rule["apiGroups"] for name in rule["resources"]
    }
    for kind in (*LEDGER_KINDS, *PLACEMENT_KINDS, *TO_ANSWER_ALL):
        name, group = kind.api_kind().lower(), kind.VERSIONS[0].rpartition("/")[0]
        assert granted & {(group, plural) for plural in (f"{name}s", f"{name}es", f"{name[:-1]}ies")}, kind


def containers_in(objects):
    pods = [each["spec"]["template"]["spec"] for each in of_kind(objects, "Deployment")]
    return {container["name"]: container for pod in pods for container in pod["containers"]}


def callers(values):
    """By each port of each container: its peers, "anyone" or "nobody"."""
    objects, found = render(values), {}
    for policy in of_kind(objects, "NetworkPolicy"):
        selector = policy["spec"]["podSelector"]["matchLabels"]
        (deployment,) = [
            each
            for each in of_kind(objects, "Deployment")
            if selector.items() <= each["spec"]["template"]["metadata"]["labels"].items()
        ]
        ((name, container),) = containers_in([deployment]).items()
        rules = {port["port"]: rule for rule in policy["spec"]["ingress"] for port in rule["ports"]}
        for port in container["ports"]:
            rule = rules.pop(port["containerPort"], None)
            found[name, port["name"]] = rule.get("from") or "anyone" if rule else "nobody"
        assert not rules
    return found


def test_ports_that_ask_for_no_credentials_are_closed_to_other_namespaces():
    events = {
        "type": "precise-prefix-cache-producer",
        "parameters": {"kvEventsConfig": {"zmqEndpoint": "tcp://*:5557"}},
    }
    values = {"route": EVERYTHING["route"] | {"config": {"plugins": [events]}}, "train": EVERYTHING["train"]}
    own, edge = [{"podSelector": {}}], [{"namespaceSelector": {"matchLabels": {"name": "edge"}}}]
    unguarded = [("route", "grpc"), ("route", "grpc-health"), ("route", "kv-events")]
    pages, webhook = [("route", "http"), ("serve", "http"), ("train", "http")], ("train", "webhook")
    assert callers(values) == dict.fromkeys(unguarded, own) | dict.fromkeys([*pages, webhook], "anyone")
    assert callers(values | {"token": {"required": False}}) == dict.fromkeys(unguarded + pages, own) | {
        webhook: "anyone"
    }
    chosen = {"gateways": [], "modelServers": [], "readers": edge, "apiServers": edge}
    assert callers(values | {"networkPolicy": chosen}) == (
        dict.fromkeys(unguarded, "nobody") | dict.fromkeys([*pages, webhook], edge)
    )
    assert callers(values | {"networkPolicy": {"enabled": False}}) == {}


def test_the_others_are_told_the_schedulers_name_and_nodes():
    schedule = EVERYTHING["schedule"] | {"args": ["--scheduler-name=gpus", "--node-selector", "pool in (a, b)"]}
    values = EVERYTHING | {"schedule": schedule, "serve": {"args": ["--scheduler-name=other"]}}
    told = {
        name: [word for word in container["args"] if word.startswith("--scheduler-")]
        for name, container in containers_in(render(values)).items()
    }
    name, nodes = "--scheduler-name=gpus", "--scheduler-node-selector=pool in (a, b)"
    assert told == {key: [name, nodes] for key in ("scale-nodes", "scale-replicas", "train")} | {
        "schedule": [name],
        "serve": [nodes, "--scheduler-name=other"],
        "route": [],
    }


def test_a_role_follows_the_flags_that_name_a_lease_or_a_config_map():
    args = ["--namespace", "scaler", "--status-config-map-name=status"]
    args += ["--leader-elect-resource-name=mine", "--leader-elect-resource-namespace=locks"]
    granted = {
        (role["metadata"]["namespace"], resource, name, verb)
        for role in of_kind(render({"scaleNodes": EVERYTHING["scaleNodes"] | {"args": args}}), "Role")
        for rule in role["rules"]
        for resource, name, verb in product(rule["resources"], rule.get("resourceNames", [""]), rule["verbs"])
    }
    assert granted >= {
        *product(["scaler"], ["configmaps"], ["status"], ["get", "patch"]),
        *product(["locks"], ["leases"], ["mine"], ["get", "patch"]),
        *product(["locks"], ["configmaps"], ["gpuledger-scale-nodes-status"], ["get", "patch"]),
        ("scaler", "configmaps", "cluster-autoscaler-priority-expander", "get"),
        ("scaler", "configmaps", "", "create"),
        ("locks", "leases", "", "create"),
    }
    assert {namespace for namespace, *_ in granted} == {"scaler", "locks"}


def test_new_prices_restart_only_those_that_read_them():
    def pods(values):
        deployments = of_kind(render(values), "Deployment")
        return {each["metadata"]["name"]: each["spec"]["template"]["metadata"] for each in deployments}

    before, after = pods(EVERYTHING), pods(EVERYTHING | {"prices": {"version": 1, "gpus": {"H100": 4}}})
    assert {name for name in before if before[name] != after[name]} == {"gpuledger-serve", "gpuledger-scale-nodes"}


def test_until_apply_is_set_no_controller_can_write_or_refuse_anything():
    objects = render(
        {key: values | {"apply": False} if "apply" in values else values for key, values in EVERYTHING.items()}
    )
    assert {verb for rule in rules_in(objects) for verb in rule["verbs"]} <= READING
    assert "--apply" not in str(of_kind(objects, "Deployment"))
    assert not of_kind(objects, "ValidatingWebhookConfiguration")


def test_no_role_has_a_wildcard_reads_a_secret_or_lists_config_maps():
    for rule in rules_in(render(EVERYTHING)):
        assert "*" not in rule["verbs"] + rule["resources"] + rule["apiGroups"]
        assert "secrets" not in rule["resources"] or rule["verbs"] == ["create"]
        assert "configmaps" not in rule["resources"] or {"list", "watch"}.isdisjoint(rule["verbs"])


def test_those_that_elect_a_leader_have_two_replicas_and_each_has_its_own_account():
    deployments = of_kind(render(EVERYTHING), "Deployment")
    assert {each["metadata"]["name"].removeprefix("gpuledger-"): each["spec"]["replicas"] for each in deployments} == {
        "serve": 1,
        **dict.fromkeys(("schedule", "scale-nodes", "scale-replicas", "route", "train"), 2),
    }
    assert all(d["spec"]["template"]["spec"]["serviceAccountName"] == d["metadata"]["name"] for d in deployments)


def test_the_scheduler_may_bind_claims_on_1_36():
    roles = of_kind(render(EVERYTHING), "ClusterRole")
    holders = [role["metadata"]["name"] for role in roles if "resourceclaims/binding" in str(role["rules"])]
    assert holders == ["gpuledger:gpuledger-schedule"]


def test_a_components_own_values_win_even_where_they_are_empty():
    defaults = {"nodeSelector": {"pool": "system"}, "args": ["--request-timeout=5s"]}
    serve = {"resources": {"limits": {"memory": "2Gi"}}, "nodeSelector": {}, "args": ["--idle-below=0.1"]}
    (deployment,) = of_kind(render({"defaults": defaults, "serve": serve}), "Deployment")
    pod = deployment["spec"]["template"]["spec"]
    assert (pod["nodeSelector"], pod["containers"][0]["resources"]) == ({}, serve["resources"])
    assert pod["containers"][0]["args"][-2:] == ["--request-timeout=5s", "--idle-below=0.1"]


def test_with_cert_manager_helm_makes_no_key():
    objects = render({"train": EVERYTHING["train"] | {"webhook": {"certManager": True}}, "token": {"required": False}})
    (certificate,), (hooks,) = of_kind(objects, "Certificate"), of_kind(objects, "ValidatingWebhookConfiguration")
    assert not of_kind(objects, "Secret") and "caBundle" not in str(hooks)
    assert (
        hooks["metadata"]["annotations"]["cert-manager.io/inject-ca-from"]
        == "gpuledger/" + certificate["metadata"]["name"]
    )
    assert certificate["spec"]["dnsNames"] == ["gpuledger-train.gpuledger.svc"]
    assert certificate["spec"]["secretName"] in str(of_kind(objects, "Deployment"))


def test_a_crd_is_left_out_where_its_api_is_said_to_exist():
    def names(*words):
        crds = of_kind(render({"crds": {"scheduling": True}}, *words), "CustomResourceDefinition")
        return sorted(each["spec"]["names"]["kind"] for each in crds)

    assert names() == ["PodGroup", "Queue", "SchedulingShard"]
    assert names("--api-versions=scheduling.run.ai/v2/Queue") == ["PodGroup", "SchedulingShard"]


@pytest.mark.parametrize(
    "values, cause",
    [
        ({"image": {"repository": ""}}, "Set image.repository"),
        ({"scheduler": {"enabled": True}}, "scheduler"),
        ({"schedule": {"aply": True}}, "aply"),
        ({"schedule": {"enabled": True, "apply": "false"}}, "apply"),
        ({"route": {"enabled": True}}, "Set route.pool"),
        # Kubernetes would drop the field, and the empty selector would let in every namespace.
        ({"networkPolicy": {"gateways": [{"namespaceSelector": {"name": "edge"}}]}}, "matchLabels"),
    ],
)
def test_a_slip_in_the_values_is_refused_by_name(values, cause):
    done = helm("template", "gpuledger", CHART, "--kube-version=1.34.0", values=values)
    assert done.returncode and cause in done.stderr


def test_the_values_in_the_manual_render():
    blocks = re.findall(r"```yaml\n(.*?)```", (CHART.parent / "docs/install.md").read_text(), re.S)
    assert blocks and all(render(yaml.safe_load(each)) for each in blocks)


def test_helm_lint():
    done = helm("lint", "--strict", CHART, "--kube-version=1.34.0", values=EVERYTHING)
    assert done.returncode == 0, done.stdout


def test_the_alerts_with_promtool(tmp_path):
    (rule,) = of_kind(render({"monitoring": {"alerts": True}}), "PrometheusRule")
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rule["spec"]))
    for verb, file in (("check", tmp_path / "rules.yaml"), ("test", Path(__file__).with_name("alerts.yaml"))):
        done = subprocess.run([on_path("promtool"), verb, "rules", file], capture_output=True, text=True)
        assert "SUCCESS" in done.stdout and done.returncode == 0, done.stdout + done.stderr
