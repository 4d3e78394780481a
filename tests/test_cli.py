"""The commands, as a user sees them."""

import csv
import io
import json
import os
import select
import subprocess

import pytest
import yaml

from tests import builders as b
from tests.builders import GPU
from tests.terminal import BIN, on_terminal, read_to_end, start_on_terminal

GROUPINGS = ("model", "node", "device", "namespace", "workload", "pod", "label=team")


@pytest.fixture
def demo(run):
    return lambda *words: json.loads(run(*words, "--demo", "-o", "json").stdout)


def names(rows):
    return [row["name"] for row in rows]


def test_a_bare_command_shows_help(run):
    result = run()
    assert (result.exit_code, "report" in result.stdout) == (0, True)


def test_the_demo_has_the_figures_that_it_was_built_with(demo):
    result = demo("report")
    assert result["schemaVersion"] == 1
    assert result["totals"] == {
        "gpus": 32,
        "queued": 0,
        "allocated": 12.1786,
        "free": 17.1786,
        "unavailable": 2.6429,
        "unknown": 0,
        "pending": 8,
    }


def test_options_may_come_before_the_command(run):
    assert (
        run("-o", "csv", "--demo", "-n", "report", "report").stdout
        == run("report", "--demo", "-ocsv", "-nreport").stdout
    )


def test_a_pipe(run):
    result = run("report", "-f", "-", input=json.dumps(b.node(units={GPU: 3})))
    assert result.stdout.splitlines()[1].split() == [
        "NVIDIA",
        "(unknown",
        "model)",
        "~3",
        "0",
        "3",
        "0",
        "3",
        "..........",
    ]


@pytest.mark.parametrize("by", GROUPINGS)
def test_every_format_has_the_same_rows(by, run, demo):
    data = demo("report", "--by", by)
    text = {form: run("report", "--demo", "--by", by, "-o", form).stdout for form in ("yaml", "csv", "table", "wide")}
    assert yaml.safe_load(text["yaml"]) == data
    rows = list(csv.DictReader(io.StringIO(text["csv"])))
    assert [(row["name"], float(row["allocated"])) for row in rows] == [
        (r["name"], r["allocated"]) for r in data["rows"]
    ]
    assert all(name in text["table"] and name in text["wide"] for name in names(data["rows"]))


def test_workloads_are_top_owners(save, run):
    def owned(name, kind, owner, **labels):
        return b.pod(name, limits={GPU: 1}, metadata=b.owned_by(kind, owner) | {"labels": labels})

    cluster = [
        owned("a", "ReplicaSet", "web-abc", **{"pod-template-hash": "abc"}),
        owned("b", "Job", "set-0", **{"jobset.sigs.k8s.io/jobset-name": "set"}),
        owned("c", "StatefulSet", "lws-0", **{"leaderworkerset.sigs.k8s.io/name": "lws"}),
        owned("d", "RayCluster", "ray-x"),
        b.resource("ray.io/v1", "RayCluster", "ray-x", "ml", b.owned_by("RayService", "ray")),
        owned("e", "Job", "nightly-1"),
        b.resource("batch/v1", "Job", "nightly-1", "ml", b.owned_by("CronJob", "nightly")),
        owned("loop", "Pod", "loop"),
        owned("static", "Node", "n1"),
    ]
    assert [f"{row.kind} {row.name}" for row in b.ledger(*cluster).report(by="workload").rows] == [
        *("Pod ml/loop", "LeaderWorkerSet ml/lws", "CronJob ml/nightly", "RayService ml/ray"),
        *("JobSet ml/set", "Pod ml/static", "Deployment ml/web"),
    ]


def test_filters(demo):
    assert names(demo("report", "--by", "workload", "-n", "serving", "-l", "team in (search,x)")["rows"]) == [
        "serving/embed",
        "serving/rerank",
    ]
    assert [(row["name"], row["inNamespace"]) for row in demo("report", "-n", "research")["rows"]] == [(b.H100, 5)]
    assert demo("report", "-l", "nvidia.com/gpu.count,nvidia.com/gpu.replicas!=4")["totals"]["gpus"] == 4
    assert "unused-claim" not in str(demo("check", "-n", "serving"))
    assert [each["code"] for each in demo("check", "-l", "kubernetes.io/hostname=h100-3")["findings"]] == [
        "dual-allocators"
    ]


def test_sorting(demo):
    assert names(demo("report", "--by", "node", "--sort-by", "free")["rows"])[:2] == ["h100-2", "mi300x-1"]
    assert names(demo("report", "--sort-by", "largestFreeBlock")["rows"])[0] == b.H100


@pytest.mark.parametrize(
    "words, cause",
    [
        (["report", "--by", "colour"], "cannot group by 'colour'"),
        (["report", "--sort-by", "size"], "these rows have name, gpus"),
        (["report", "-l", "a=(b"], "not a label selector"),
        (["report", "--now", "yesterday"], "RFC 3339"),
        (["who", "h100"], "did you mean h100-"),
        (["who", "h100-1", "gpu-9"], "it has gpu-0, gpu-1"),
        (["who", "t4-shared", "0"], "have no names"),
    ],
)
def test_bad_usage(words, cause, run):
    result = run(*words, "--demo")
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


@pytest.mark.parametrize(
    "gpu, holders",
    [
        ("gpu-0", ["ml/whole"]),
        ("gpu.nvidia.com/n1/gpu-0", ["ml/whole"]),
        ("00000000:10:00.0", ["ml/whole"]),
        ("gpu-1", ["ml/large", "ml/small"]),
        ("GPU-1", ["ml/large", "ml/small"]),
        ("gpu-1-mig-1g5gb-0", ["ml/small"]),
    ],
)
def test_who_finds_a_gpu_by_any_of_its_names(gpu, holders):
    slice_ = b.resource_slice("n1", [b.gpu(0), b.mig(1, "3g.20gb"), b.mig(1, "1g.5gb")])
    users = (*b.user("whole", "gpu-0"), *b.user("large", "gpu-1-mig-3g20gb-0"), *b.user("small", "gpu-1-mig-1g5gb-0"))
    assert [holder.name for holder in b.ledger(slice_, *users).who("n1", gpu).holders] == holders


def test_ages_are_counted_to_now(run):
    assert " 3h " in run("who", "h100-3", "--demo", "--now", "2026-01-15T11:30:00Z").stdout


def test_check_fails_on_errors_only_and_says_what_to_do(run, save):
    assert run("check", "--demo").exit_code == 0
    result = run("check", "-f", save([b.claim("c", "gpu-0")]))
    assert result.exit_code == 1
    assert "error missing-device: Device gpu.nvidia.com/n1/gpu-0" in result.stdout
    assert result.stdout.count("What to do:") == 2


def test_size_prints_its_reason(run, save):
    result = run("size", save([b.deployment(2, {GPU: 4}), b.job(1, templates=["lost"])]), "--demo")
    assert result.exit_code == 0
    assert result.stdout.splitlines()[1].split() == ["ml/app", "Deployment", "2", "1", "4", "0", "8"]
    assert "? ml/train: ResourceClaimTemplate ml/lost was not found." in result.stdout


class TestTextStaysText:
    HOSTILE = "=cmd|x;@y\x1b[2J\x9b\u202e\nTOTAL"

    @pytest.mark.parametrize("form", ["table", "wide", "json", "yaml", "csv"])
    @pytest.mark.parametrize(
        "words", [["report", "--by", "label=team"], ["report", "--by", "pod"], ["check"], ["who", "n1"]]
    )
    def test_in_a_terminal(self, form, words, run, save):
        user = b.pod(self.HOSTILE, limits={GPU: 1}, claims=[self.HOSTILE], metadata={"labels": {"team": self.HOSTILE}})
        result = run(*words, "-o", form, "-f", save([user, b.pod(self.HOSTILE + "2", containers=1)]))
        assert "cmd" in result.stdout
        assert (result.stdout + result.stderr).replace("\n", "").isprintable()

    def test_in_a_spreadsheet(self, run, save):
        path = save([b.pod("p", limits={GPU: 1}, metadata={"labels": {"team": self.HOSTILE}})])
        text = run("report", "--by", "label=team", "-o", "csv", "-f", path).stdout
        assert text.splitlines()[1].startswith("'=cmd|x;'@y")


class TestOnATerminal:
    @pytest.mark.parametrize("words", [["report", "--by", by] for by in GROUPINGS[:3]] + [["check"], ["who", "h100-1"]])
    def test_everything_fits_80_columns(self, words):
        lines = on_terminal(*words, "--demo", NO_COLOR="1").splitlines()
        assert len(lines) > 5 and max(map(len, lines)) <= 80

    def test_colour(self):
        assert "\x1b[" in on_terminal("report", "--demo")
        assert "\x1b" not in on_terminal("report", "--demo", NO_COLOR="1")

    def test_a_long_read_shows_progress(self):
        process, screen = start_on_terminal("report", "-f", "-", stdin=subprocess.PIPE, NO_COLOR="1")
        process.stdin.write(json.dumps(b.node(units={GPU: 1})).encode())
        for _ in range(200):
            process.stdin.write(b" " * 2**20)
            if select.select([screen], [], [], 0.2)[0]:
                break
        process.stdin.close()
        output = read_to_end(process, screen)
        assert "\rReading " in output
        assert " \rMODEL" in output


def test_a_closed_pipe_is_no_error_message():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([BIN / "gpuledger", "report", "--demo"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_completion_in_a_real_shell():
    script = """source <(gpuledger completion bash)
        COMP_WORDS=(gpuledger report --by n); COMP_CWORD=3; _gpuledger_completion gpuledger; echo "${COMPREPLY[@]}" """
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    assert subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True).stdout == "node namespace\n"
