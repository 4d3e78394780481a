"""Files as people save them, and files that are wrong."""

import gzip
import json
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import gpuledger
from gpuledger import InputError
from tests import builders as b
from tests.builders import GPU, as_list

OBJECTS = [
    b.node("n1"),
    b.node("n2", {GPU: 8}, b.nvidia_labels(count=2, replicas=4), annotations={"owner": "Zoë"}),
    b.nvidia_class(),
    b.resource_slice("n1", b.gpus(2)),
    *b.user("p", "gpu-0"),
    b.pod("q", "n2", {GPU: 3}),
    b.template("t", b.ask(2)),
    b.pod("waiting", None, templates=["t"]),
]
JSON = json.dumps(as_list(*OBJECTS), indent=4, ensure_ascii=False)
YAML = yaml.safe_dump(as_list(*OBJECTS), allow_unicode=True)
EXPECTED = b.ledger(*OBJECTS).report(by="device")


def typed_list(obj):
    item = {key: value for key, value in obj.items() if key not in ("kind", "apiVersion")}
    return {"apiVersion": obj["apiVersion"], "items": [item], "kind": obj["kind"] + "List"}


def with_noise(value, noise):
    if isinstance(value, list):
        return [with_noise(item, noise) for item in value]
    if isinstance(value, dict):
        is_struct = {"kind", "name", "nodeName", "phase"} & value.keys()
        return (noise if is_struct else {}) | {key: with_noise(item, noise) for key, item in value.items()}
    return value


NULLS = dict.fromkeys(["labels", "status", "initContainers", "resourceClaims", "taints", "nodeSelector", "uid"])
FOREIGN = [
    b.resource("v1", "Secret", "s", "ml", data={"a": "b"}),
    b.resource("longhorn.io/v1beta2", "Node", "n2", "storage", spec={"unschedulable": "very"}),
    b.resource("batch.volcano.sh/v1alpha1", "Job", "j", "ml", spec={"template": 1}),
]
SAVED = {
    "compact": json.dumps(as_list(*OBJECTS)),
    "yaml": YAML,
    "array": json.dumps(OBJECTS),
    "items only": json.dumps({"items": OBJECTS}),
    "yaml documents": "---\n# nothing\n---\n" + yaml.safe_dump_all(OBJECTS) + "---\n",
    "yaml run together": "".join(yaml.safe_dump(as_list(each)) for each in OBJECTS),
    "yaml without quotes": re.sub(r": '([\w:.]+)'", r": \1", YAML),
    "flow yaml": yaml.safe_dump(as_list(*OBJECTS), default_flow_style=True),
    "json run together": "".join(json.dumps(each, indent=2) for each in OBJECTS),
    "joined with a mark each": b"".join(json.dumps(each).encode("utf-16") for each in OBJECTS),
    "json lines": "\n".join(map(json.dumps, OBJECTS)),
    "json between yaml markers": "\n---\n".join(map(json.dumps, OBJECTS)),
    "json with numbers": re.sub(r'"(\d+)"', r"\1", JSON),
    "typed lists": "\n".join(json.dumps(typed_list(each)) for each in OBJECTS),
    "typed lists in yaml": yaml.safe_dump_all(map(typed_list, OBJECTS)),
    "nested lists": json.dumps(as_list(*map(typed_list, OBJECTS), as_list())),
    "nulls": json.dumps(as_list(None, *with_noise(OBJECTS, NULLS))),
    "unknown fields": json.dumps(as_list(*with_noise(OBJECTS, {"future": {"deep": [1]}}))),
    "unknown kinds": json.dumps(as_list(*OBJECTS, *FOREIGN)),
    "twice": json.dumps(as_list(*OBJECTS, *OBJECTS)),
    **{
        f"{name} {form}": encode(text)
        for name, text in (("json", JSON), ("yaml", YAML))
        for form, encode in {
            "bom": lambda text: text.encode("utf-8-sig"),
            "crlf": lambda text: text.replace("\n", "\r\n"),
            "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
            "utf-16 with no bom": lambda text: text.encode("utf-16-be"),
            "gzip": lambda text: gzip.compress(text.encode()),
            "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
        }.items()
    },
}


def test_the_clean_file():
    assert (*b.figures(EXPECTED.totals), EXPECTED.totals.pending) == (4, 1.75, 2.25, 0, 0, 2)


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_the_same_result_as_a_clean_file(content, save):
    assert gpuledger.load(save(content, "saved.txt")).report(by="device") == EXPECTED


def test_a_folder(save, tmp_path):
    for at, each in enumerate(OBJECTS):
        save(json.dumps(each), f"dump/{at % 2}/{at}.{'json' if at % 3 else 'YML'}")
    for name in ("README.md", "._0.json", ".git/x.json"):
        save("not Kubernetes", f"dump/{name}")
    save([], "dump/no-claims.json")
    assert gpuledger.load(tmp_path / "dump").report(by="device") == EXPECTED


def test_yaml_scalars_keep_their_meaning(save):
    text = """
        kind: ResourceSlice
        apiVersion: resource.k8s.io/v1
        metadata: {name: s}
        spec:
          driver: gpu.nvidia.com
          nodeName: 12e4567
          pool: {name: no, generation: 0x10, resourceSliceCount: 1}
          devices:
          - &first {name: y, allowMultipleAllocations: no, attributes: {pcieBusID: {string: 0000:10:00.0}}}
          - {<<: *first, name: =, attributes: {uuid: {string: 1_000}}}
    """
    ledger = gpuledger.load(save(text))
    assert [row.name for row in ledger.report(by="device").rows] == ["gpu.nvidia.com/no/=", "gpu.nvidia.com/no/y"]
    assert [ledger.who("12e4567", name).holders for name in ("0000:10:00.0", "1_000")] == [[], []]


@pytest.mark.parametrize("order", [1, -1])
def test_of_an_object_given_twice_the_newer_stands(order):
    versions = [
        b.pod("q", "n2", {GPU: 1}, phase=p, metadata={"resourceVersion": v})
        for p, v in (("Running", "9"), ("Failed", "10"))
    ]
    assert b.books(OBJECTS[1], *versions[::order])[1] == 0


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
BAD = {
    "empty": ("", "it is empty"),
    "kubectl table": ("NAME  STATUS\nn1    Ready\n", "no Kubernetes object"),
    "compose": ("services:\n  web: {image: x}\n", "no Kubernetes object"),
    "other json": ('{"name": "package"}', "no Kubernetes object"),
    "numbers": ("[1, 2]", "no Kubernetes object"),
    "cut-off json": (JSON[:900], r"line \d+, column \d+: the JSON is cut off"),
    "broken json": (JSON.replace('"kind"', "kind", 1), "line 6, column 13: "),
    "cut-off yaml": (YAML[: YAML.index("- apiVersion: resource")], "line 1: .* cut off"),
    "broken yaml": ("kind: Pod\n\tspec: 1\n", "line 2, column 1: not valid YAML"),
    "helm template": ("kind: Pod\nspec: {{ .Values.spec }}\n", "line 2: .* render it first"),
    "repeated key": ("kind: Pod\nspec: {a: 1}\nspec: {a: 2}\n", "line 3: the key spec is given twice"),
    "misspelt list": (YAML.replace("kind: List", "kind: list"), "misspelt as 'list'"),
    "saved with its error": (YAML + "Error from server (Forbidden): pods is forbidden\n", "pods is forbidden"),
    "cut-off gzip": (gzip.compress(JSON.encode())[:-30], "gzip data is cut off"),
    "cut-off utf-16": (JSON.encode("utf-16")[:-1], "UTF-16"),
    "latin-1 json": (JSON.encode("latin-1"), "not UTF-8"),
    "latin-1 yaml": (YAML.encode("latin-1"), r"byte \d+: .*UTF-8"),
    "zip": (b"PK\x03\x04rest", "zip archive"),
    "binary": (bytes(range(256)), "binary"),
    "server error": (
        '{"kind": "Status", "apiVersion": "v1", "status": "Failure", "message": "forbidden"}',
        "forbidden",
    ),
    "deep json": ("[" * 200_000, "nested deeper than the limit"),
    "deep yaml": ("a: " + "[" * 900, "nested deeper than the limit of 200"),
    "nested lists": ('{"items": [' * 20 + "]}" * 20, "nested deeper than the limit of 10"),
    "alias bomb": (LAUGHS, "aliases repeat more than the limit"),
    "alias loop": ("a: &a [*a]", "alias"),
    "gzip bomb": (gzip.compress(b" " * 2**23) * 100, "500 times its size"),
}


@pytest.mark.parametrize("content, cause", BAD.values(), ids=BAD)
def test_bad_input_gets_one_line_with_the_file_and_the_cause(content, cause, save, run):
    result = run("report", "-f", save(OBJECTS), "-f", save(content, "bad.txt"))
    assert (result.exit_code, result.stdout) == (2, "")
    assert re.fullmatch(rf"error: \S*bad.txt: .*{cause}.*\n", result.stderr)


def test_a_file_past_the_size_limit_is_refused_unread(save):
    with (path := save("{")).open("r+b") as file:
        file.truncate(9 * 2**30)
    with pytest.raises(InputError, match="larger than the limit of 8 GiB"):
        gpuledger.load(path)


def test_paths_with_nothing_to_read(tmp_path):
    with pytest.raises(InputError, match=r"absent\.json: No such file"):
        gpuledger.load(tmp_path / "absent.json")
    with pytest.raises(InputError, match="the folder has no"):
        gpuledger.load(tmp_path)


@pytest.mark.parametrize(
    "bad, named, unknown",
    [
        (
            b.pod("bad", "n2", {GPU: "two"}),
            r"Pod ml/bad .*spec.containers\[0\].resources.limits.*'two' is not a quantity",
            1.25,
        ),
        (b.pod("bad", "n2", {GPU: "-1"}), "negative", 1.25),
        (b.pod("bad", None, containers="x"), "Pod ml/bad", 0),
        (b.pod("bad") | {"spec": 7}, "Pod ml/bad", 1.25),
        (b.pod("bad", "n2") | {"kind": "pod"}, "Pod ml/bad .* misspelt", 1.25),
        (b.deployment(1) | {"apiVersion": "v1"}, "v1 is not supported; use apps/v1", 0),
        (b.pod("", "n2"), "no metadata.name", 1.25),
        (b.claim("bad", "gpu-1", asks=[b.ask("many")]), "ResourceClaim ml/bad", 1),
        (b.claim("bad", "gpu-1", on="n9", asks=[b.ask("many")]), "ResourceClaim ml/bad", 0),
        (b.claim("bad", "gpu-1") | {"apiVersion": "resource.k8s.io/v1alpha2"}, "v1alpha2 is not supported", 1),
        (b.resource_slice("n9", [{"attributes": {}}]), "ResourceSlice n9-.* missing required field name", 0),
        ({"metadata": {"name": "bad"}, "spec": {}}, "it has no kind", 2.25),
        (json.dumps(b.pod("bad"), sort_keys=True), "is not an object", 2.25),
        (b.template("bad") | {"spec": b.claim_spec()}, "missing required field spec", 0),
        ("stray text", "'stray text' is not an object", 0),
    ],
)
def test_a_malformed_object_is_named_and_hides_nothing_else(bad, named, unknown, save, run):
    result = run("report", "-o", "json", "-f", save([*OBJECTS[:3], bad, *OBJECTS[3:]]))
    data = json.loads(result.stdout)
    assert (result.exit_code, data["complete"]) == (0, False)
    assert (data["totals"]["gpus"], data["totals"]["allocated"], data["totals"]["unknown"]) == (4, 1.75, unknown)
    assert re.search(rf"cluster.json: item 4: .*{named}", result.stderr)


def test_one_page_of_a_longer_list_is_incomplete(save):
    page = typed_list(b.pod("r", "n2")) | {"metadata": {"continue": "token"}}
    cluster, first, last = (
        save(OBJECTS),
        save(json.dumps(page), "1.json"),
        save(json.dumps(typed_list(b.pod("s"))), "2.json"),
    )
    assert gpuledger.load(cluster, first).report().totals.unknown == 1.25
    assert gpuledger.load(cluster, first, last).report().complete


JUNK = st.sampled_from([None, True, -1, 1.5, 10**30, "", "x", "1e99", [], [None], [[]], {}, {"x": {}}, [{"name": []}]])


@given(st.data())
def test_no_wrong_value_anywhere_causes_a_crash(data):
    objects = json.loads(json.dumps(OBJECTS))
    parent, key = objects, data.draw(st.integers(0, len(objects) - 1))
    while isinstance(value := parent[key], dict | list) and value and data.draw(st.integers(0, 5)):
        parent, key = value, data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    parent[key] = data.draw(JUNK)
    gpus, *parts = b.figures(b.ledger(*objects).report(by="workload").totals)
    assert gpus == sum(parts)


class TestLargeIndentedLists:
    """Past a few megabytes, JSON is decoded a block at a time."""

    PODS = tuple(b.pod(f"p{n}", "n1", {GPU: 1}, metadata={"annotations": {"a": "},\n" * 1500}}) for n in range(1000))
    NODE = b.node("n1", {GPU: 2000})

    @pytest.mark.parametrize("indent, newline", [(4, "\n"), (2, "\r\n"), ("\t", "\n"), (0, "\n")])
    def test_layouts(self, indent, newline, save):
        text = json.dumps(as_list(*self.PODS[:500], *FOREIGN, *self.PODS[500:]), indent=indent)
        text += "\n---\n" * (indent == 2) + json.dumps(as_list(self.NODE, self.NODE), indent=indent)
        assert b.figures(gpuledger.load(save(text.replace("\n", newline))).report().totals)[:2] == (2000, 1000)

    def test_items_whose_kind_comes_after_them(self, save):
        pods = typed_list(self.PODS[0]) | {"items": [typed_list(each)["items"][0] for each in self.PODS]}
        assert gpuledger.load(save(json.dumps(pods, indent=4))).report().totals.allocated == 1000

    def test_a_malformed_item_keeps_its_number(self, save):
        result = gpuledger.load(save([*self.PODS[:900], b.pod("bad", containers=1), *self.PODS[900:]])).report()
        assert result.totals.allocated == 1000
        assert "item 901: Pod ml/bad" in result.warnings[0]

    def test_a_syntax_error_keeps_its_place(self, save):
        text = json.dumps(as_list(*self.PODS), indent=4).replace('"p900"', "?")
        with pytest.raises(InputError, match=f"byte {text.index('?')}: invalid character"):
            gpuledger.load(save(text))
