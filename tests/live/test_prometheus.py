"""`usage` and `--prometheus` against a real Prometheus. The ledger's pages come from the real `gpuledger serve`."""

import csv
import io
import json
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from itertools import count

import pytest
import trustme
import urllib3

from tests import builders as b
from tests import queues as q
from tests.builders import GPU, H100, gpus, node, pod, resource_slice, user
from tests.control_plane.admin import wait_for
from tests.control_plane.processes import free_port
from tests.control_plane.prometheus import prometheus, victoria_metrics
from tests.needs import fetched, on_path

START = datetime(2026, 3, 2, 8, tzinfo=UTC).timestamp()
L4 = "NVIDIA L4"
# 4 H100 under DRA and 2 L4 under the plugin.
HARDWARE = (node(), resource_slice("n1", gpus(4)), node("n2", {GPU: 2}, b.nvidia_labels("NVIDIA-L4")))
TRAIN = (pod("train-0", claims=["c"], metadata=b.owned_by("Job", "train")), b.claim("c", "gpu-0", "gpu-1"))
CHAT = pod("chat", "n2", {GPU: 1}, namespace="web")
A, B = {"job": "gpuledger", "instance": "a"}, {"job": "gpuledger", "instance": "b"}


def utilization(*percents):
    return "".join(f'DCGM_FI_DEV_GPU_UTIL{{UUID="GPU-{at}"}} {value}\n' for at, value in enumerate(percents))


def minutes(first, last, offset=0):
    """A scrape every 30 s."""
    return [START + offset + 30 * half for half in range(2 * first, 2 * last)]


def clock(minute):
    return text_of(START + 60 * minute)


def text_of(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def column(result, name):
    return {row["name"]: row[name] for row in result["rows"]}


@pytest.fixture(scope="module")
def program():
    return fetched("prometheus")


@pytest.fixture
def start(program, tmp_path):
    """Start a Prometheus that has seen these scrapes."""
    numbers = count()
    with ExitStack() as stack:

        def started(*scrapes, **options):
            server = stack.enter_context(prometheus(program, tmp_path / f"prometheus-{next(numbers)}", **options))
            if scrapes:
                server.backfill(*scrapes)
            return server

        yield started


@contextmanager
def serve(folder, *objects):
    """Yields the address of a real `serve`, on whose cluster gpu-0 is busy and gpu-1 is idle."""
    address = f"127.0.0.1:{free_port()}"
    (folder / "cluster.json").write_text(json.dumps(b.as_list(*objects)))
    (folder / "dcgm.prom").write_text(utilization(90, 0))
    words = ["serve", "-f", folder / "cluster.json", "--metrics", folder / "dcgm.prom", "--listen", address]
    with subprocess.Popen([sys.executable, "-m", "gpuledger", *words], stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: "gpuledger_idle_gpus{" in page_of(address), "serve")
            yield address
        finally:
            process.kill()


def page_of(address):
    try:
        return urllib3.request("GET", f"http://{address}/metrics", retries=False, timeout=30).data.decode()
    except urllib3.exceptions.HTTPError:
        return ""


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """The page while `train` and `chat` run."""
    with serve(tmp_path_factory.mktemp("serve"), *HARDWARE, *TRAIN, CHAT) as address:
        return page_of(address)


@pytest.fixture(scope="module")
def train_only(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("serve"), *HARDWARE, *TRAIN) as address:
        return page_of(address)


@pytest.fixture
def usage(run):
    """The JSON for the first two hours, unless told otherwise."""

    def run_usage(server, *words, output="json"):
        result = run("usage", "--prometheus", server.url, "--from", clock(0), "--to", clock(120), "-o", output, *words)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout) if output == "json" else result

    return run_usage


def changed(page, name, old, new):
    assert f"\n{name} {old}.0\n" in page
    return page.replace(f"\n{name} {old}.0\n", f"\n{name} {new}.0\n")


def test_hours_add_up_to_the_capacity_in_every_grouping(start, usage, both, train_only):
    server = start((both, minutes(0, 30, 1), A), (train_only, minutes(30, 120, 1), A))
    expected = {
        "namespace": {"ml": 4, "web": 0.5},
        "workload": {"ml/train": 4, "web/chat": 0.5},
        "model": {H100: 4, L4: 0.5},
    }
    for by, hours in expected.items():
        result = usage(server, "--by", by)
        assert column(result, "gpuHours") == hours
        assert result["totals"] == {"gpus": 12, "allocated": 4.5, "free": 7.5, "unavailable": 0, "unknown": 0}
        assert (result["complete"], result["gaps"], result["warnings"]) == (True, [], [])
    assert column(usage(server, "--by", "workload"), "kind") == {"ml/train": "Job", "web/chat": "Pod"}
    assert column(usage(server, "--by", "model", "-n", "web"), "gpuHours") == {L4: 0.5}


def test_idle_hours_are_unknown_where_nothing_was_measured(start, usage, both):
    result = usage(start((both, minutes(0, 120), A)))
    assert column(result, "measuredGpuHours") == {"ml": 4, "web": 0}
    assert column(result, "idleGpuHours") == {"ml": 2, "web": None}


def test_two_replicas_count_once_and_cover_for_each_other(start, usage, both):
    result = usage(start((both, minutes(0, 80), A), (both, minutes(40, 120, 7), B)))
    assert (column(result, "gpuHours"), result["totals"]["gpus"], result["gaps"]) == ({"ml": 4, "web": 2}, 12, [])


def test_a_stale_replica_gives_way_to_a_current_one(start, usage, both, train_only):
    stale = changed(both, "gpuledger_stale", 0, 1)
    result = usage(start((stale, minutes(0, 120), A), (train_only, minutes(0, 60), B)))
    assert result["gaps"] == [{"from": clock(62), "to": clock(120), "reason": "the ledger was stale", "cluster": None}]
    assert column(result, "gpuHours") == {"ml": round(2 * 62 / 60, 4)}


def test_an_incomplete_ledger_is_counted_and_said_to_be_so(start, usage, both):
    result = usage(start((changed(both, "gpuledger_complete", 1, 0), minutes(0, 120), A)))
    assert (result["complete"], result["totals"]["gpus"]) == (False, 12)
    assert "incomplete" in result["warnings"][0]


def test_clusters_are_added_up_and_have_their_own_gaps(start, usage, both):
    result = usage(start((both, minutes(0, 120), A | {"cluster": "x"}), (both, minutes(60, 120), A | {"cluster": "y"})))
    assert result["totals"]["gpus"] == 18
    assert result["gaps"] == [{"from": clock(0), "to": clock(60), "reason": "no data", "cluster": "y"}]
    assert "cluster y" in result["warnings"][0]


@pytest.mark.parametrize("step", ["10s", "1m", "30m", "2h"])
def test_a_job_that_is_shorter_than_a_step_counts_for_as_long_as_it_ran(start, usage, both, train_only, step):
    server = start((train_only, minutes(0, 3) + minutes(6, 120), A), (both, minutes(3, 6), A))
    assert column(usage(server, "--step", step), "gpuHours") == {"ml": 4, "web": 0.05}


def test_a_gap_that_is_shorter_than_a_step_adds_no_hours(start, usage, both):
    result = usage(start((both, minutes(0, 4) + minutes(12, 120), A)), "--step", "1h")
    assert [(gap["from"], gap["to"]) for gap in result["gaps"]] == [(clock(6), clock(12))]
    assert result["totals"]["gpus"] == 11.4


def test_the_minutes_before_a_cluster_is_read_take_nothing_from_the_rest_of_their_step(start, usage, both):
    """One of several clusters has only these two series after a restart of `serve`, until it has been read."""
    unread = "gpuledger_complete 0\ngpuledger_stale 1\n"
    server = start((both, minutes(0, 30, 1) + minutes(45, 120, 1), A), (unread, minutes(30, 45, 1), A))
    result = usage(server, "--step", "30m")
    assert [(gap["from"], gap["to"]) for gap in result["gaps"]] == [(clock(30), clock(45))]
    assert column(result, "gpuHours") == {"ml": 3.5, "web": 1.75}


def test_two_clusters_with_no_cluster_label_are_told_apart_by_their_figures(start, usage, both, train_only):
    server = start(
        (both, minutes(0, 120), A), (train_only, minutes(0, 120), B), (both, minutes(0, 120), B | {"pod": "c"})
    )
    result = usage(server)
    assert (column(result, "gpuHours"), result["totals"]["gpus"]) == ({"ml": 8, "web": 2}, 24)
    assert "give each cluster's series a `cluster` label" in result["warnings"][0]


def test_two_clusters_with_the_same_figures_are_told_apart_by_their_uids(start, usage, tmp_path):
    pages = []
    for uid in ("east", "west"):
        with serve(tmp_path, *HARDWARE, *TRAIN, b.resource("v1", "Namespace", "kube-system", None, {"uid": uid})) as at:
            pages.append(page_of(at))
    result = usage(start((pages[0], minutes(0, 120), A), (pages[1], minutes(60, 120), B)))
    assert (result["totals"]["gpus"], [gap["cluster"] for gap in result["gaps"]]) == (18, ["west"])


def test_victoria_metrics_gives_what_prometheus_gives(start, usage, ask, both, train_only, tmp_path):
    scrapes = (
        (both, minutes(0, 20, 3) + minutes(70, 73, 3), A),
        (train_only, minutes(20, 40, 3) + minutes(60, 70, 3) + minutes(73, 90, 3), A),
        (train_only, minutes(80, 120, 11), B),
        (utilization(90, 0), minutes(0, 120), A),
    )
    prometheus_server = start(*scrapes)
    with victoria_metrics(on_path("victoria-metrics"), tmp_path, *scrapes) as victoria:
        for words in ([], ["--step", "7m", "--by", "workload"], ["--from", text_of(START + 17), "--step", "20s"]):
            expected = usage(prometheus_server, *words)
            assert len(expected["gaps"]) == 1
            assert usage(victoria, *words) == expected
        expected, got = (
            json.loads(ask(each, "report", "--by", "pod").stdout) for each in (prometheus_server, victoria)
        )
        assert (got["rows"], got["findings"]) == (expected["rows"], expected["findings"])


def test_a_gap_is_listed_and_not_filled(start, usage, both):
    """A scrape stands for two minutes, and not for the five of Prometheus."""
    result = usage(start((both, minutes(0, 28) + minutes(60, 120), A)))
    assert result["gaps"] == [{"from": clock(30), "to": clock(60), "reason": "no data", "cluster": None}]
    assert (column(result, "gpuHours"), result["totals"]["gpus"]) == ({"ml": 3, "web": 1.5}, 9)
    assert not result["complete"]


def test_gaps_past_the_first_ten_are_counted(start, usage, both):
    result = usage(start((both, [START + 600 * each for each in range(12)], A)))
    assert len(result["gaps"]) == 12
    assert "2 more gaps" in result["warnings"][-1]


@pytest.mark.parametrize(("seconds", "step"), [(3599.99, "1m"), (3541.017, "1m"), (7000, "7m"), (10_500.4, "1s")])
def test_a_period_that_is_no_whole_number_of_steps_loses_none(start, usage, train_only, seconds, step):
    result = usage(start((train_only, minutes(0, 176), A)), "--to", text_of(START + seconds), "--step", step)
    assert result["gaps"] == []
    assert result["totals"]["gpus"] == pytest.approx(6 * seconds / 3600, abs=1e-4)


def test_rows_that_do_not_add_up_are_said_not_to(start, usage, both):
    """As when a relabelling rule drops one of the series."""
    lines = [line for line in both.splitlines(keepends=True) if 'workload="chat"' not in line]
    result = usage(start(("".join(lines), minutes(0, 120), A)))
    assert not result["complete"]
    assert "add up to 4.00 GPU-hours, but 6.00 were allocated" in result["warnings"][0]


def test_prices_csv_and_table(start, usage, both):
    server = start((both, minutes(0, 120), A))
    priced = usage(server, "--price", f"{H100.lower()}=2.5", "--price", "*=0.5")
    assert (column(priced, "cost"), column(priced, "idleCost")) == ({"ml": 10, "web": 1}, {"ml": 5, "web": None})
    assert priced["warnings"] == []

    partly = usage(server, "--price", f"{H100}=2.5", "--price", "L40=1")
    assert column(partly, "cost") == {"ml": 10, "web": None}
    assert L4 in partly["warnings"][0]

    rows = csv.DictReader(io.StringIO(usage(server, "--price", f"{L4}=0.8", output="csv").stdout))
    assert [(row["name"], float(row["gpuHours"]), row["cost"]) for row in rows] == [("ml", 4, ""), ("web", 2, "1.6")]

    lines = usage(server, "--sort-by", "idleGpuHours", output="table").stdout.splitlines()
    assert [line.split() for line in lines[1:3]] == [["ml", "4.00", "4.00", "2.00"], ["web", "2.00", "0.00", "-"]]
    assert "12.00 GPU-hours: 6.00 allocated, 6.00 free" in " ".join(lines[4:])


def test_two_running_replicas_that_prometheus_really_scrapes(start, usage, tmp_path):
    with serve(tmp_path, *HARDWARE, *TRAIN, CHAT) as one, serve(tmp_path, *HARDWARE, *TRAIN, CHAT) as two:
        job = {"job_name": "gpuledger", "scrape_interval": "1s", "static_configs": [{"targets": [one, two]}]}
        server = start(config={"scrape_configs": [job]})
        wait_for(lambda: len(server.query("gpuledger_stale")) == 2, "both replicas to be scraped")
        first = time.time()
        wait_for(lambda: len(server.query(f"timestamp(gpuledger_stale) > {first + 3}")) == 2, "more scrapes")
    result = usage(server, "--from", text_of(first), "--to", text_of(first + 3), "--step", "1s")
    assert (result["gaps"], result["totals"]["gpus"], result["totals"]["allocated"]) == ([], 6 / 1200, 3 / 1200)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--price", "L4=0,80"], "is not MODEL=NUMBER"),
        (["--price", "L4=-1"], "is not MODEL=NUMBER"),
        (["--price", "L4=1", "--price", "l4=2"], "two prices"),
        (["--to", clock(-1)], "--to must be after --from"),
        (["--step", "100ms"], "at least 1s"),
        (["--step", "1s", "--to", clock(9000)], "limit of 100,000 steps"),
        (["--prometheus", "127.0.0.1:1"], "starts with http"),
        (["--prometheus", "http://[::1"], "not a valid"),
    ],
)
def test_bad_options_are_refused_before_any_query(run, words, message):
    nobody = f"http://127.0.0.1:{free_port()}"
    result = run("usage", "--prometheus", nobody, "--from", clock(0), "--to", clock(60), *words)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


@pytest.fixture
def ask(run, save):
    """Run a command at minute 120 on a node whose first two cards are held."""

    def run_asking(server, *words, objects=TRAIN):
        dump = save([*HARDWARE, *objects])
        return run(*words, "-f", dump, "--prometheus", server.url, "--now", clock(120), "-o", "json")

    return run_asking


def idle_messages(result):
    assert result.exit_code == 0, result.stderr
    return [each["message"] for each in json.loads(result.stdout)["findings"] if each["code"] == "idle-gpu"]


def test_readings_have_the_age_of_their_sample(start, ask):
    newer = 'DCGM_FI_DEV_GPU_UTIL_RATIO{UUID="GPU-1"} 0.25\ndcgm_fi_dev_fb_used{UUID="GPU-1"} 1024\n'
    old = 'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-2"} 50\n'
    server = start((utilization(90), minutes(100, 120), A), (newer, minutes(100, 118), A), (old, minutes(100, 114), A))
    rows = json.loads(ask(server, "report", "--by", "device").stdout)["rows"][:3]
    figures = [(row["utilization"], row["memoryUsedBytes"], row["ageSeconds"]) for row in rows]
    assert figures == [(0.9, None, 30), (0.25, 2**30, 150), (None, None, None)]


def test_amd_series_are_found_under_a_prefix(start, ask):
    page = 'amd_gpu_gfx_activity{gpu_id="0",hostname="a1"} 40\nteam:amd_gpu_gfx_activity{gpu_id="0",hostname="a1"} 99\n'
    server = start((page, minutes(110, 120), A))
    result = ask(server, "report", "--by", "node", objects=[node("a1", {"amd.com/gpu": 1})])
    assert column(json.loads(result.stdout), "utilization")["a1"] == 0.4


def test_idle_through_the_window_says_the_hours_lost(start, ask):
    server = start((utilization(0, 1, 0), minutes(0, 120), A))
    (hour,) = idle_messages(ask(server, "check"))
    assert "2 GPUs" in hour and "2 GPU-hours lost" in hour
    (longer,) = idle_messages(ask(server, "check", "--idle-window", "90m"))
    assert "3 GPU-hours lost" in longer


def test_one_busy_scrape_in_the_window_clears_that_card(start, ask):
    quiet = minutes(0, 70) + minutes(71, 120)
    server = start((utilization(0, 0), quiet, A), (utilization(80, 0), [START + 70 * 60], A))
    (message,) = idle_messages(ask(server, "check"))
    assert "(gpu-1)" in message and "1 GPU-hour lost" in message


@pytest.mark.parametrize("times", [minutes(100, 120), minutes(0, 70) + minutes(95, 120)], ids=["short", "holed"])
def test_with_part_of_the_window_missing_it_says_only_idle_now(start, ask, times):
    (message,) = idle_messages(ask(start((utilization(0, 90), times, A)), "check"))
    assert "idle now" in message and "lost" not in message


def test_a_holder_younger_than_the_window_is_not_blamed(start, ask):
    server = start((utilization(0), minutes(0, 120), A))
    for minute, findings in ((110, 0), (10, 1)):
        holder = pod("p", claims=["p"], metadata={"creationTimestamp": clock(minute)})
        assert len(idle_messages(ask(server, "check", objects=[holder, user("p", "gpu-0")[1]]))) == findings


def test_an_empty_prometheus_is_unknown_and_not_zero(start, ask, usage):
    server = start()
    report = json.loads(ask(server, "report", "--by", "pod").stdout)
    assert (column(report, "utilization"), report["findings"]) == ({"ml/train-0": None}, [])
    assert report["warnings"] == [f"Prometheus at {server.url} has no GPU metrics"]
    result = usage(server)
    assert (result["complete"], result["rows"]) == (False, [])
    assert [(gap["from"], gap["to"]) for gap in result["gaps"]] == [(clock(0), clock(120))]
    assert "gpuledger serve" in result["warnings"][0]


def test_a_refused_query_exits_3_with_the_reason(start, ask, run, both):
    server = start((utilization(1, 2, 3) + both, minutes(0, 120), A), flags={"query.max-samples": 1})
    hours = run("usage", "--prometheus", server.url, "--from", clock(0), "--to", clock(60))
    for result in (ask(server, "report"), hours):
        assert (result.exit_code, result.stdout) == (3, "")
        assert "too many samples" in result.stderr


def test_a_wrong_path_exits_3(start, run):
    result = run("usage", "--prometheus", f"{start().url}/elsewhere", "--from", clock(0), "--to", clock(60))
    assert (result.exit_code, "answered 404" in result.stderr) == (3, True)


def test_the_warnings_of_prometheus_are_passed_on(start, ask, usage, both):
    dead_storage = {"remote_read": [{"url": f"http://127.0.0.1:{free_port()}/read", "read_recent": True}]}
    server = start((utilization(90) + both, minutes(0, 120), A), config=dead_storage)
    report, hours = json.loads(ask(server, "report", "--by", "pod").stdout), usage(server)
    assert (column(report, "utilization"), hours["totals"]["gpus"]) == ({"ml/train-0": 0.9}, 12)
    for result in (report, hours):
        assert "warns: " in result["warnings"][0] and "remote_read" in result["warnings"][0]
    assert not hours["complete"]


def test_tls_needs_the_right_authority(start, ask, save, tmp_path):
    server = start((utilization(90), minutes(110, 120), A), ca=trustme.CA())
    trusted = ask(server, "report", "--by", "pod", "--prometheus-ca-file", tmp_path / "prometheus-0" / "ca.pem")
    assert column(json.loads(trusted.stdout), "utilization") == {"ml/train-0": 0.9}
    untrusted = ask(server, "report")
    assert (untrusted.exit_code, "TLS failed" in untrusted.stderr) == (3, True)
    broken = ask(server, "report", "--prometheus-ca-file", save("no certificate", "ca.txt"))
    assert (broken.exit_code, "ca.txt" in broken.stderr) == (2, True)


def test_hours_by_label_and_by_queue(start, usage, tmp_path):
    team = b.resource("v1", "Namespace", "web", None, {"labels": {"team": "chat"}})
    job = b.job(1) | {"metadata": {"name": "train", "namespace": "ml", "labels": {"team": "vision"}}}
    queued = pod("other", "n2", {GPU: 1}, metadata={"labels": {"kueue.x-k8s.io/queue-name": "main"}})
    with serve(tmp_path, *HARDWARE, *TRAIN, CHAT, team, job, queued, *q.kueue_queue(any=4)) as address:
        server = start((page_of(address), minutes(0, 120), A))
    by_team = usage(server, "--by", "label=team", "--every", "hour")
    assert column(by_team, "gpuHours") == {"vision": 4, "chat": 2, "(none)": 2}
    assert [column(each, "gpuHours")["vision"] for each in by_team["periods"]] == [2, 2]
    assert column(by_team, "idleGpuHours")["vision"] == 2
    assert column(usage(server, "--by", "queue"), "gpuHours") == {"main": 2, "(none)": 6}
