"""Holders by label, and `usage` over a folder of snapshots."""

import gzip
import json
from datetime import datetime

import pytest

from gpuledger.cli.calendar import edges_between, span_of, zone_named
from tests import builders as b
from tests.builders import GPU, node, pod

BERLIN = zone_named("Europe/Berlin")
NODE = node("n1", {GPU: 8}, b.nvidia_labels())


def team(name):
    return {"labels": {"team": name}}


def test_a_pod_without_the_label_takes_its_workloads_and_then_its_namespaces():
    objects = [
        b.resource("v1", "Namespace", "ml", metadata=team("namespace")),
        b.job(2) | {"metadata": {"name": "train", "namespace": "ml", **team("workload")}},
        pod("own", "n1", {GPU: 1}, metadata=team("own") | b.owned_by("Job", "train")),
        pod("owned", "n1", {GPU: 2}, metadata=b.owned_by("Job", "train")),
        pod("bare", "n1", {GPU: 3}),
        pod("other", "n1", {GPU: 1}, namespace="other"),
    ]
    assert b.held(NODE, *objects, by="label=team") == {"own": 1, "workload": 2, "namespace": 3, "(none)": 1}


@pytest.mark.parametrize(
    "text, start, end",
    [
        ("2026-03", "2026-03-01T00:00+01:00", "2026-04-01T00:00+02:00"),
        ("2026-03-29", "2026-03-29T00:00+01:00", "2026-03-30T00:00+02:00"),
        ("last-month", "2026-03-01T00:00+01:00", "2026-04-01T00:00+02:00"),
        ("yesterday", "2026-04-01T00:00+02:00", "2026-04-02T00:00+02:00"),
        ("7d", "2026-03-26T09:00+01:00", "2026-04-02T10:00+02:00"),
        ("2026-03-01 14:00", "2026-03-01T14:00+01:00", "2026-03-01T14:00+01:00"),
        ("2026-03-01T14:00:00Z", "2026-03-01T15:00+01:00", "2026-03-01T15:00+01:00"),
    ],
)
def test_times_as_people_type_them(text, start, end):
    found = span_of(text, datetime(2026, 4, 2, 10, tzinfo=BERLIN), "--for")
    assert [each.isoformat(timespec="minutes") for each in found] == [start, end]


def test_weeks_start_on_monday():
    edges = edges_between(datetime(2026, 3, 18, tzinfo=BERLIN), datetime(2026, 4, 1, tzinfo=BERLIN), "week")
    assert [each.day for each in edges] == [18, 23, 30, 1]


@pytest.fixture
def usage(run, save, tmp_path):
    """A snapshot every six hours from 28 to 30 March 2026. Team a holds 2 cards, and on the 29th team z holds 4."""
    for day in (28, 29, 30):
        for hour in range(0, 24, 6):
            pods = [pod("a", "n1", {GPU: 2}, metadata=team("<a>")), pod("z", "n1", {GPU: 4}, metadata=team("z"))]
            save([NODE, *pods[: 1 + (day == 29)]], f"saved/gpus-2026-03-{day}T{hour:02}00Z.json")
    return lambda *words: run("usage", "-f", tmp_path / "saved", "--by", "label=team", *words)


def hours(rows):
    return {row["name"]: row["gpuHours"] for row in rows}


def test_each_snapshot_stands_until_the_next(usage, save):
    prices = save("version: 1\ncurrency: EUR\ngpus:\n  H100: 2.5\n  '*': 9\n", "prices.yaml")
    found = json.loads(usage("--from", "2026-03-28", "--to", "2026-03-31", "--prices", prices, "-o", "json").stdout)
    assert [(row["name"], row["gpuHours"], row["cost"]) for row in found["rows"]] == [("<a>", 144, 360), ("z", 96, 240)]
    assert (found["complete"], found["currency"], found["totals"]["gpus"]) == (True, "EUR", 576)


def test_a_price_on_the_command_line_wins_over_a_longer_name_in_the_file(usage, save):
    prices = save("version: 1\ngpus:\n  H100 80GB: 2.5\n", "prices.yaml")
    words = "--from", "2026-03-28", "--to", "2026-03-31", "--prices", prices, "-o", "json"
    costs = [json.loads(usage(*words, "--price", each).stdout)["rows"][0]["cost"] for each in ("H100=1", "*=1")]
    assert costs == [144, 360]


def test_days_are_those_of_the_time_zone(usage):
    words = "--from", "2026-03-29", "--to", "2026-03-31", "--every", "day", "--timezone", "Europe/Berlin", "-o", "json"
    periods = json.loads(usage(*words).stdout)["periods"]
    assert [hours(each["rows"]) for each in periods] == [{"<a>": 46, "z": 88}, {"<a>": 48, "z": 8}]


def test_time_without_snapshots_is_a_gap_and_not_billed(usage, tmp_path):
    for file in tmp_path.glob("saved/*-29T*"):
        file.unlink()
    found = json.loads(usage("--for", "2026-03", "-o", "json").stdout)
    assert (found["complete"], hours(found["rows"])) == (False, {"<a>": 96})
    assert [gap["from"][:10] for gap in found["gaps"]] == ["2026-03-01", "2026-03-29", "2026-03-31"]


def test_a_snapshot_says_when_it_was_taken_and_another_file_needs_its_name_to(run, save):
    dump = save([NODE, pod("a", "n1", {GPU: 2})])
    assert "name it like" in run("usage", "-f", dump, "--for", "2026-03").stderr
    saved = run("snapshot", "-f", dump, "--now", "2026-03-05T10:00:00Z").stdout
    found = run("usage", "-f", save(saved, "any.json"), "--for", "2026-03-05", "-o", "json")
    assert hours(json.loads(found.stdout)["rows"]) == {"ml": 2}


@pytest.mark.parametrize("suffix, nothing", [("json", b""), ("json.gz", gzip.compress(b""))], ids=["plain", "gzip"])
def test_the_empty_file_of_a_snapshot_that_failed_does_not_stop_the_bill(usage, tmp_path, suffix, nothing):
    (tmp_path / f"saved/gpus-2026-03-29T0300Z.{suffix}").write_bytes(nothing)
    result = usage("--for", "2026-03-29", "-o", "json")
    assert result.exit_code == 0, result.stderr
    assert (hours(json.loads(result.stdout)["rows"]), "T0300Z" in result.stderr) == ({"<a>": 48, "z": 96}, True)


@pytest.mark.parametrize("slow, fast", [(28, 29), (29, 28)])
def test_a_change_of_pace_is_no_gap(run, save, tmp_path, slow, fast):
    for day, every in ((slow, 3), (fast, 1)):
        for hour in range(0, 24, every):
            save([NODE, pod("a", "n1", {GPU: 2})], f"saved/2026-03-{day}T{hour:02}00.json")
    words = "--from", "2026-03-28", "--to", "2026-03-30", "-o", "json"
    found = json.loads(run("usage", "-f", tmp_path / "saved", *words).stdout)
    assert (hours(found["rows"]), found["gaps"]) == ({"ml": 96}, [])


@pytest.mark.parametrize("clusters, status", [("abab", 2), ("aabb", 0)])
def test_snapshots_of_two_clusters_are_refused_unless_one_replaced_the_other(run, save, tmp_path, clusters, status):
    for hour, uid in enumerate(clusters):
        system = b.resource("v1", "Namespace", "kube-system", None, {"uid": uid})
        saved = run("snapshot", "-f", save([NODE, system]), "--now", f"2026-03-05T0{hour}:00:00Z").stdout
        save(saved, f"saved/{hour}.json")
    result = run("usage", "-f", tmp_path / "saved", "--for", "2026-03-05")
    assert (result.exit_code, "two clusters" in result.stderr) == (status, bool(status))


def test_the_other_outputs(usage):
    table, csv, html = (
        usage("--for", "2026-03-29", "--every", "day", *each).stdout for each in ((), ("-o", "csv"), ("-o", "html"))
    )
    assert "TOTAL" in table and "192.00 GPU-hours" in table
    assert csv.splitlines()[2].startswith("2026-03-29T00:00:00+00:00,2026-03-30T00:00:00+00:00,z,Label,96")
    assert "&lt;a&gt;" in html and "<a>" not in html and "<svg" in html


@pytest.mark.parametrize(
    "words, error",
    [
        (["--for", "March"], "is not a time"),
        (["--for", "0001-01"], "is not a time"),
        (["--from", "2026-03", "--to", "9999-12-30"], "is not a time"),
        (["--for", "20260329"], "--for '20260329' is one moment"),
        (["--for", "2026-03", "--timezone", "Europe/Berln"], "did you mean Europe/Berlin"),
        (["--for", "2026-03", "--by", "namspace"], "did you mean namespace"),
        (["--from", "2020-01", "--to", "2026-01", "--every", "day"], "limit of 750 periods"),
        (["--for", "2026-03-29", "--price", "NVIDIA H100 80GB HMB3=1"], "did you mean"),
    ],
)
def test_slips(usage, words, error):
    assert error in usage(*words).stderr
