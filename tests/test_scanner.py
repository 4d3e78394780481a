"""The scanner, mostly against prometheus_client's parser."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from gpuledger.telemetry.scanner import Sample, scan

WANTED = ("gpu", "gpu_util", "GPU:rule")
NOW_MS = 1_772_438_400_000
BLANK, SOME_BLANK = st.sampled_from(["", "", " ", "\t"]), st.sampled_from([" ", " ", "\t", "  "])
LABELS = st.dictionaries(
    st.sampled_from(["a", "UUID", "_b", "pod_1", "gpu"]),
    st.text(st.sampled_from([*'\\"\n{},=# \tnab1', "é", "\u2028", "😀"]), max_size=8),
    max_size=4,
)
VALUES = st.floats().map(repr) | st.integers(-(2**53), 2**53).map(str) | st.sampled_from(["NaN", "+Inf", "-Inf", "1E3"])


@st.composite
def series_lines(draw):
    line = draw(BLANK) + draw(st.sampled_from([*WANTED, "gpu_util_ratio", "my_gpu", "g"]))
    pairs = []
    for name, value in draw(LABELS).items():
        escaped = value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
        pairs.append(f'{draw(BLANK)}{name}{draw(BLANK)}={draw(BLANK)}"{escaped}"{draw(BLANK)}')
    if pairs or draw(st.booleans()):
        line += f"{draw(BLANK)}{{{','.join(pairs)}{',' if pairs and draw(st.booleans()) else ''}}}"
    gap = draw(SOME_BLANK)
    line += gap + draw(VALUES)
    line += f"{gap}{NOW_MS + draw(st.integers(0, 10**9))}" if draw(st.booleans()) else ""
    return line + draw(BLANK)


COMMENTS = st.sampled_from(["", " ", "# gpu 1", "# HELP gpu_util gpu 3", "# TYPE gpu gauge", '#gpu{a="b"} 2'])


def scanned(text):
    return list(scan(text, WANTED.__contains__))


@given(st.lists(series_lines() | COMMENTS, max_size=8), st.sampled_from(["\n", "\r\n"]))
def test_it_reads_what_prometheus_client_reads(lines, end):
    text = "".join(line + end for line in lines)
    expected = [
        (sample.name, sample.labels, repr(float(sample.value)), sample.timestamp)
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name in WANTED
    ]
    assert [(name, labels, repr(value), at) for name, labels, value, at in scanned(text)] == expected


@given(series_lines(), st.data())
def test_a_line_cut_inside_its_labels_is_never_read(line, data):
    if "{" in line:
        cut = line[: data.draw(st.integers(line.index("{") + 1, line.rindex("}")))]
        with pytest.raises(ValueError, match="line 2"):
            list(scan(f"# comment\n{cut}\n", lambda _: True))


@pytest.mark.parametrize(
    ("line", "sample"),
    [
        ("gpu 1 1772438400.5", Sample("gpu", {}, 1, 1772438400.5)),
        ('gpu{a="b"} 1 # {trace="x"} 7', Sample("gpu", {"a": "b"}, 1)),
        ('gpu{"k8s.pod"="p",a="b"} 1', Sample("gpu", {"k8s.pod": "p", "a": "b"}, 1)),
    ],
    ids=["seconds", "exemplar", "quoted label name"],
)
def test_openmetrics_and_prometheus_3(line, sample):
    assert scanned(f"{line}\n# EOF\n") == [sample]


@pytest.mark.parametrize(
    "rest",
    ["", " one", " 0,5", " 1_0", ' {a="b} 1', "{a=b} 1", " 1 2 3", "{" + 'a="b"   ' * 60 + "x} 1", " " * 10**5],
    ids=lambda rest: rest[:12],
)
def test_only_a_wanted_line_can_be_malformed(rest):
    assert scanned(f"other{rest}\ngpu 1\n") == [Sample("gpu", {}, 1)]
    with pytest.raises(ValueError, match="line 2: gpu is malformed"):
        scanned(f"other 1\ngpu{rest}\n")
