"""`snapshot` from files. The live tests cover it on a real cluster."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings

import gpuledger
from gpuledger.connect.files import DEMO
from gpuledger.views.snapshot import export
from tests import builders as b
from tests.nodes.builders import fleet, plugin
from tests.replicas.builders import config_map, scaled_object, variant
from tests.strategies import clusters

GROUPINGS = ("model", "node", "device", "namespace", "workload", "pod")


def saved_again(ledger, **options):
    return b.ledger(*export(ledger._books.snapshot, ledger._books.catalog, **options)["items"])


def without_names(ledger):
    rows = {
        by: Counter(row.allocated for row in ledger.report(by=by).rows)
        for by in ("model", "namespace", "workload", "pod")
    }
    report = ledger.report()
    return rows, report.totals, report.rows, report.complete, sorted(finding.code for finding in report.findings)


@settings(max_examples=40)
@given(clusters())
def test_a_snapshot_gives_the_same_answers(cluster):
    original = b.ledger(*cluster)
    copy = saved_again(original)
    assert [copy.report(by=by) for by in GROUPINGS] == [original.report(by=by) for by in GROUPINGS]
    assert without_names(saved_again(original, anonymize=True)) == without_names(original)


def test_anonymizing_leaves_no_name_and_changes_no_figure(run, save):
    uuid = "GPU-dbabb552-a092-0ca9-0580-8d4fe378eb02"
    more = [
        b.node("acme-hq", labels={"acme.example/site": "zurich"}, taints=[b.taint("acme.example/team")]),
        b.resource_slice("acme-hq", [b.mig(0, "3g.20gb"), b.gpu(1, attributes={"uuid": uuid, "host": "acme-hq"})]),
        b.resource_slice("acme-hq", [b.device("nic", {"ipv4": "198.51.100.7"})], driver="dra.net"),
        b.template(
            "acme-one", b.ask(where=f"device.attributes['{b.NVIDIA}'].uuid == '{uuid}' // acme"), namespace="acme"
        ),
        b.pod("acme-waits", None, namespace="acme", templates=["acme-one"], metadata=b.owned_by("Thing", "acme-thing")),
        b.resource("acme.invalid/v1", "Unrelated", "acme-other", "acme", b.owned_by("Thing", "acme-thing")),
        b.pod("acme-broken", "acme-hq", containers=1),
    ]
    path = save(more, "acme.json")
    text = run("snapshot", "--anonymize", "--demo", "-f", path).stdout
    private = "acme|zurich|dbabb552|198.51|research|serving|finetune|chat|h100-1|a100-mig|nlp|7c9d8b6f5|00000000-0000"
    assert re.findall(private, text) == []
    assert without_names(gpuledger.load(save(text))) == without_names(gpuledger.load(DEMO, path))


def test_cloud_identifiers_are_replaced_and_answers_stay_the_same(run, save):
    def disk(name):
        return [{"name": "d", "iscsi": {"iqn": f"iqn.2026.example:hush-{name}", "targetPortal": "hush"}}]

    account = {"kubernetes.azure.com/network-subscription": "hush-0000-0000"}
    cluster = [
        b.node("n1", labels=account, providerID="azure:///subscriptions/hush/virtualMachineScaleSets/a/0"),
        b.node("n2", providerID="gce://hush/zone/n2"),
        b.volume("disk") | {"spec": {"csi": {"driver": "d", "volumeHandle": "projects/hush/disks/a"}}},
        b.pod("holder", volumes=disk("a")),
        *(b.pod(name, None, volumes=disk(name), nodeSelector=account) for name in "ab"),
    ]
    text = run("snapshot", "-f", save(cluster)).stdout
    assert "hush" not in text
    assert [gpuledger.load(save(text)).why(f"ml/{name}").nodes for name in "ab"] == [[], ["n1"]]


@pytest.mark.parametrize("form", ["aws:///{kind}/hush-{name}", "proxmox://hush-{kind}/{name[2]}"])
def test_machines_find_the_same_nodes_in_a_snapshot(run, save, form):
    cluster = fleet("a", plugin(), 3)
    for each in (each for each in cluster if each["kind"] in ("Node", "Machine")):
        each["spec"]["providerID"] = form.format(kind=each["kind"], name=each["metadata"]["name"])
        each["status"].pop("nodeRef", None)
    text = run("snapshot", "--controllers", "-f", save(cluster)).stdout
    before, after = (
        run("scale-nodes", "-f", save(each), "--now=2026-03-01T12:00:00Z").stdout for each in (cluster, text)
    )
    assert ("hush" in text, after) == (False, before)


def test_a_snapshot_of_a_snapshot_is_the_same(run, save):
    first = run("snapshot", "--demo").stdout
    assert run("snapshot", "-f", save(first)).stdout == first


def test_unknown_fields_of_claims_are_remembered_by_path_alone(run, save):
    text = run("snapshot", "-f", save([b.unallocated("c", b.ask(future="secret"))])).stdout
    assert json.loads(text)["items"][0]["unreadFields"] == ["spec.devices.requests[0].exactly.future"]
    assert "secret" not in text


def test_version_1_opens(save):
    stored = {
        "apiVersion": "v1",
        "kind": "List",
        "schemaVersion": 1,
        "items": [
            {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n"}, "status": {"capacity": {b.GPU: "2"}}},
            {
                "apiVersion": "gpuledger/v1",
                "kind": "Gap",
                "spec": {"message": "refused", "kind": "Pod", "nodes": ["n"]},
            },
        ],
    }
    report = gpuledger.load(save(json.dumps(stored))).report()
    assert (report.totals.unknown, report.warnings) == (2, ["refused"])
    with pytest.raises(gpuledger.InputError, match="version 2, which needs a newer gpuledger"):
        gpuledger.load(save(json.dumps(stored | {"schemaVersion": 2})))


def test_anonymizing_keeps_what_placement_joins_or_compares(run, save):
    large = {"key": "acme/memory", "operator": "Gt", "values": ["40000000000"]}
    required = {
        "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchExpressions": [large]}]}
    }
    scratch = {"name": "data", "ephemeral": {"volumeClaimTemplate": {"spec": {}}}}
    cluster = (
        b.node("n1", {b.GPU: 1}, {"acme/memory": "80000000000", "node-role.kubernetes.io/acme": ""}),
        b.pod("acme", None, {b.GPU: 1}, affinity={"nodeAffinity": required}, volumes=[scratch]),
        b.volume_claim("acme-data", volume="disk"),
        b.volume("disk", claim="acme-data"),
    )
    hidden = run("snapshot", "--anonymize", "-f", save(cluster)).stdout
    assert "acme" not in hidden
    assert json.loads(run("why", "-f", save(hidden), "-o", "json").stdout)["schedulable"] is True


@pytest.mark.parametrize(
    "cards", ["acme-0,2,100,100,T4,0,true:", '[{"id": "acme-0", "count": 2, "devmem": 100, "health": true}]']
)
def test_anonymizing_renames_hami_cards_that_have_no_uuid(cards, run, save):
    given = {"annotations": {"hami.io/vgpu-devices-allocated": "acme-0,NVIDIA,50,0:;"}}
    node = b.node("n1", {b.GPU: 2}, annotations={"hami.io/node-nvidia-register": cards})
    path = save([node, b.pod("p", limits={b.GPU: 1}, metadata=given)])
    before = json.loads(run("report", "-f", path, "-o", "json").stdout)["totals"]
    hidden = run("snapshot", "--anonymize", "-f", path).stdout
    assert "acme" not in hidden
    assert json.loads(run("report", "-f", save(hidden), "-o", "json").stdout)["totals"] == before


@pytest.mark.parametrize(
    "command, example, words",
    [
        ("schedule", "schedule.yaml", ""),
        ("scale-nodes", "scale-nodes.yaml", ""),
        ("scale-replicas", "serving.yaml", "--metrics=examples/serving.prom"),
        ("route", "serving.yaml", "--metrics=examples/serving.prom --pool=ml/llama"),
    ],
)
def test_with_controllers_it_replays_their_plans(command, example, words, run, save, monkeypatch):
    monkeypatch.chdir(Path(__file__).parent.parent)
    saved = save(run("snapshot", "--controllers", "-f", f"examples/{example}").stdout)
    words = *words.split(), "--now=2026-01-15T12:00:00Z", "-o", "json"
    before, after = (json.loads(run(command, "-f", file, *words).stdout) for file in (f"examples/{example}", saved))
    assert after == before


def test_with_controllers_it_replays_train_jobs_without_their_secrets(run, save):
    example = Path(__file__).parent.parent / "examples/train.yaml"
    objects = list(yaml.safe_load_all(example.read_text()))
    job = next(each for each in objects if each["kind"] == "TrainJob")
    secrets = {
        "image": "hush",
        "command": ["sh", "hush"],
        "args": ["918273"],
        "env": [{"name": "A", "value": "918273"}],
    }
    job["spec"]["trainer"] |= secrets
    for name, spec in (
        ("unknown", {"future": {"token": "hush"}}),
        ("tune", {"trainer": {"command": ["tune", "run", "hush"]}}),
        ("data", {"initializer": {"model": {"storageUri": "s3://key:hush@bucket"}}}),
    ):
        objects.append(job | {"metadata": job["metadata"] | {"name": name}, "spec": job["spec"] | spec})
    text = run("snapshot", "--controllers", "-f", save(objects)).stdout
    before, after = (json.loads(run("train", "-f", save(each), "-o", "json").stdout) for each in (objects, text))
    assert ("hush" in text, "918273" in text, len(before["rejected"]) > 1) == (False, False, True)
    assert after | {"objects": len(after["objects"])} == before | {"objects": len(before["objects"])}


def test_with_controllers_it_keeps_engine_flags_and_no_secret(run, save):
    made = variant("a", 1, args=["--max-num-seqs=7", "--api-key=hush", "--hf-token", "hush"])
    made["metadata"]["annotations"]["note"] = "hush"
    made["spec"]["template"]["spec"]["containers"][0]["env"] = [{"name": "TOKEN", "value": "hush"}]
    scaler = scaled_object("a", triggers=[{"type": "prometheus", "metadata": {"customHeaders": "hush"}}])
    file = save([made, scaler, config_map("other", key="hush")])
    text = run("snapshot", "--controllers", "-f", file).stdout
    assert ("max-num-seqs" in text, "ScaledObject" in text, "hush" in text) == (True, True, False)
    assert run("snapshot", "--controllers", "--anonymize", "-f", file).exit_code == 2
