"""What users stored with a release opens whole. The files in stored/v1 are format version 1, and never change."""

import json
from fractions import Fraction as F
from pathlib import Path

import pytest

import gpuledger
from gpuledger.connect.files import read_bytes
from gpuledger.nodes.memory import RECORD_KEY, Record
from gpuledger.replicas.memory import ReplicaMemory
from gpuledger.replicas.state import restore
from gpuledger.replicas.variants import Scope
from tests import builders as b
from tests.nodes import builders as n

V1 = Path(__file__).parent / "stored" / "v1"


def config_map(name):
    return read_bytes((V1 / f"gpuledger-{name}.json").read_bytes(), name).objects[0]


@pytest.mark.parametrize("name", ["snapshot", "snapshot-anonymized", "snapshot-controllers"])
def test_a_snapshot_loses_nothing(run, name):
    path = V1 / f"{name}.json"
    texts = run("snapshot", "--controllers", "-f", path).stdout, path.read_text()
    again, stored = (sorted(json.dumps(item, sort_keys=True) for item in json.loads(text)["items"]) for text in texts)
    assert again == stored


@pytest.mark.parametrize("name", ["snapshot", "snapshot-anonymized"])
def test_a_snapshot_counts_as_it_did(name):
    report = gpuledger.load(V1 / f"{name}.json").report()
    assert (report.complete, b.figures(report.totals)) == (True, (32, F(341, 28), F(481, 28), F(37, 14), 0))


def test_a_catalog_file():
    cluster = (
        b.node("a", {"acme.example/npu": 8}, {"acme.example/cards": 2}),
        b.node("b", {"gpu.intel.com/i915": 30}, {"pool": "media"}),
        b.resource_slice("a", [b.device("f")], driver="fpga.example"),
    )
    report = b.ledger(*cluster, catalog=(V1 / "catalog.yaml").read_text()).report()
    assert ([(row.name, row.gpus) for row in report.rows], report.findings) == (
        [("Acme X1", 2), ("Intel Arc A770", 3)],
        [],
    )


def test_the_node_autoscalers_record():
    text = config_map("scale-nodes-status").data[RECORD_KEY]
    record = Record.decode(text)
    assert record.backoffs["fleet/h100"].cause == "no capacity"
    assert json.loads(record.encode()).items() >= json.loads(text).items()


def target_for_three_h100s(run, save, group, *more):
    wanted = b.template("t", b.ask(where=f"device.attributes['{b.NVIDIA}'].productName == '{b.H100}'"))
    cluster = [b.nvidia_class(), wanted, *group, *n.many(3, templates=["t"])]
    result = run("scale-nodes", "-f", save(cluster), *more, f"--now={n.ago(0)}", "-o", "json")
    return json.loads(result.stdout)["groups"][0]["target"]


def test_a_remembered_node_lets_its_group_grow_from_zero(run, save):
    group = n.fleet("h100", n.dra(count=2), described=False)
    assert target_for_three_h100s(run, save, group) == 0
    assert target_for_three_h100s(run, save, group, "-f", V1 / "gpuledger-node-templates.json") == 2


def test_the_devices_annotation(run, save):
    group = n.fleet("h100", n.dra(count=2))
    group[0]["metadata"]["annotations"]["gpuledger/devices"] = (V1 / "devices.json").read_text()
    assert target_for_three_h100s(run, save, group) == 2


def test_the_replica_autoscalers_capacities():
    stored, memory = config_map("scale-replicas"), ReplicaMemory()
    assert restore(memory, stored, Scope()) == ""
    assert memory.capacities["ml/llama"].values == (72000, 120000)
    assert json.loads(memory.stored()) == json.loads(stored.data["capacities.json"])
