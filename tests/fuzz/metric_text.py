"""Metric text: `scan` against prometheus_client's parser, and `find` against `scan`."""

import re
from itertools import groupby

from prometheus_client.parser import text_string_to_metric_families

from gpuledger.telemetry.scanner import declared_types, find, scan

SEEDS = [
    b'# HELP gpu Use.\n# TYPE gpu gauge\ngpu{UUID="GPU-1",pod="a\\"b\\\\c\\n"} 1.5e3\ngpu{a="2",} NaN\nother 2\n',
    b'gpu 1 1772438400000\r\ngpu { a = "b" } -Inf\r\n',
    b'gpu{"k8s.pod"="p"} 1 1772438400.5 # {trace="x"} 7\n# EOF\n',
    b'gpu_total 3\ngpu{a="} 1"} 2\n',
    b'{"gpu",a="b"} 1\n{a="b","gpu"} 2\n',
]
WORDS = [
    b"gpu",
    b'{a="b"}',
    b'="',
    b'",',
    b'"} ',
    b"\\\\",
    b'\\"',
    b"\\n",
    b" # ",
    b"+Inf",
    b"\ngpu",
    b"\r\n",
    b'"gpu"',
]
WORDS += ["\N{NO-BREAK SPACE}".encode(), "\N{ARABIC-INDIC DIGIT ONE}".encode()]


def scanned(text):
    try:
        return list(scan(text, "gpu".__eq__))
    except ValueError as error:
        assert re.fullmatch(r"line \d+: gpu is malformed", str(error))
        return None


def reference(line):
    try:
        return [
            each for family in text_string_to_metric_families(line) for each in family.samples if each.name == "gpu"
        ]
    except (ValueError, IndexError, OverflowError):
        return None


def plain(samples):
    # Adding 0 evens out the sign of zero, which the reference drops.
    return [(each.labels, repr(float(each.value) + 0)) for each in samples]


def written(sample):
    def quoted(text):
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

    labels = ",".join(f"{quoted(name)}={quoted(value)}" for name, value in sample.labels.items())
    return f"gpu{{{labels}}} {sample.value}\n"


def check(data):
    text = data.decode(errors="replace")
    declared_types(text)
    for line in text.split("\n"):
        ours, theirs = scanned(line + "\n"), reference(line + "\n")
        assert all(each.at is None or abs(each.at) < float("inf") for each in ours or ())
        # Each forgives some faults that the other refuses. What both read must be the same.
        if ours and theirs:
            assert plain(ours) == plain(theirs)
        if theirs and abs(theirs[0].value) < 1e308:
            assert plain(scanned(written(theirs[0]))) == plain(theirs)
            assert ours != [] or not re.match(r'gpu[{ ]|\{"gpu"(?![ \t]*=)', line)
    try:
        found = find(data, "gpu")
    except ValueError:
        found = None
    # `find` is for a page as a server writes it, with a metric's lines together and at the margin.
    is_wanted = [bool(re.match(rb"gpu[{ \t]", line)) for line in data.split(b"\n")]
    if b"\n" in data and sum(wanted for wanted, _ in groupby(is_wanted)) <= 1:
        expected = scanned("".join(line + "\n" for line, kept in zip(text.split("\n"), is_wanted, strict=True) if kept))
        assert repr(found) == repr(expected)
