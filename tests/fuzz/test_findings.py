"""Inputs that the fuzzer found, with what is right for each. Every harness also runs on its seeds here."""

import importlib
import json
from fractions import Fraction

import pytest

from gpuledger.cluster.quantity import Quantity, parse_quantity
from gpuledger.connect.files import read_bytes
from gpuledger.connect.protobuf import with_metadata
from gpuledger.errors import InputError
from gpuledger.telemetry.scanner import Sample, scan
from tests import builders as b
from tests.fuzz import HARNESSES
from tests.sharing import SCHEMES


@pytest.mark.parametrize("name", HARNESSES)
def test_a_harness_passes_its_seeds(name):
    harness = importlib.import_module(f"tests.fuzz.{name}")
    assert harness.SEEDS
    for seed in harness.SEEDS:
        harness.check(seed)


def test_a_quantity_that_is_read_can_be_written_again():
    assert Quantity.of(parse_quantity("13e45") + parse_quantity("1n")).text == f"13{'0' * 53}1n"
    with pytest.raises(ValueError, match="too large"):
        parse_quantity("13e93")


@pytest.mark.parametrize(
    "envelope, cause",
    [
        (b"", "no object"),
        (b"\x12\x05ab", "cut short"),
        (b"\x10\x00", "not Kubernetes'"),
        (b"\x02\x00", "not Kubernetes'"),
    ],
)
def test_a_damaged_message_is_not_sent_back_as_a_whole_one(envelope, cause):
    with pytest.raises(ValueError, match=cause):
        with_metadata(b"k8s\0" + envelope, "1", {}, ["finalizer"])


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ('"kind": "List"', '"kind": "Lits"', "'Lits' and not a List"),
        ('"kind": "List"', '"items": [], "kind": "List"', "given twice"),
        ("\n    ],", ",\n    ],", "trailing comma"),
    ],
)
def test_a_list_that_is_streamed_is_never_read_in_part(monkeypatch, old, new, cause):
    monkeypatch.setattr("gpuledger.connect.json_files._STREAMED_FROM_BYTES", 0)
    text = json.dumps(b.as_list(b.node("a"), b.node("b")), indent=4)
    assert len(read_bytes(text.encode(), "dump").objects) == 2
    with pytest.raises(InputError, match=cause):
        read_bytes(text.replace(old, new).encode(), "dump")


def test_a_streamed_item_takes_its_version_from_its_list(monkeypatch):
    items = [{"kind": "Node", "metadata": {"name": name}} for name in "ab"]
    text = json.dumps({"items": items, "kind": "NodeList", "apiVersion": "v2"}, indent=4).encode()
    whole = read_bytes(text, "dump")
    monkeypatch.setattr("gpuledger.connect.json_files._STREAMED_FROM_BYTES", 0)
    assert (read_bytes(text, "dump"), len(whole.gaps)) == (whole, 2)


def test_a_word_in_a_dump_does_not_make_it_a_tar_archive():
    text = '{"note": "'.ljust(256) + 'mustard", ' + json.dumps(b.node())[1:]
    assert len(read_bytes(text.encode(), "dump").objects) == 1


@pytest.mark.parametrize("line", ['{"gpu",a="b"} 1', '{a="b", "gpu"} 1', '{ "gpu" , "a"="b" } 1'])
def test_a_metrics_name_may_stand_among_its_labels(line):
    assert list(scan(f'{{"other"}} 2\n{line}\n', "gpu".__eq__)) == [Sample("gpu", {"a": "b"}, 1)]


def test_a_quoted_label_name_may_have_escapes():
    assert list(scan(r'gpu{"\"a\\"="b"} 1', "gpu".__eq__)) == [Sample("gpu", {'"a\\': "b"}, 1)]


@pytest.mark.parametrize("line", ["gpu 1 nan", "gpu 1 1e999", '{"gpu"\xa0,a="b"} 1'])
def test_a_wanted_line_that_is_malformed_is_refused(line):
    with pytest.raises(ValueError, match="line 1: gpu is malformed"):
        list(scan(f"{line}\n", "gpu".__eq__))


@pytest.mark.parametrize("name", ["Hami", "Volcano"])
@pytest.mark.parametrize(
    "record, tenths",
    [
        ("GPU-0,NVIDIA,48\x000,0:;", 6),
        ("GPU-0,NVIDIA,4800,0:GPU-1,NVI", 6),
        ("GPU-0,NVIDIA,4800,0:GPU-1,NVIDIA,-4800,0:;", 6),
        (",,0,0:;GPU-0,NVIDIA,8000,0:GPU-1,NVIDIA,8000,0:;", 10),
    ],
)
def test_a_pod_whose_record_is_damaged_holds_what_it_asks_for(name, record, tenths):
    scheme = SCHEMES[name]
    (key,) = scheme.record(0, 0)["annotations"]
    pod = b.pod("p", "n1", scheme.asks(3, cards=2)[0], metadata={"annotations": {key: record}})
    assert b.held(scheme.node(2), pod) == {"ml/p": Fraction(tenths, 10)}


def test_a_damaged_row_of_a_nodes_cards_is_no_free_card_and_moves_no_share():
    rows = ",10,8000,100,T4,0,true:GPU-0,10,16000,100,T4,0,true:GPU-1,,9999,1e,T4:"
    node = b.node("n1", {b.GPU: 20}, annotations={"hami.io/node-nvidia-register": rows})
    assert b.books(node, *SCHEMES["Hami"].running([(0, 3)])) == (2, Fraction(3, 10), Fraction(7, 10), 1, 0)
