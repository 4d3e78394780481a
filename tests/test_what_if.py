"""`what-if` and `diff`."""

import json

import pytest

from gpuledger import InputError
from gpuledger.api import Ledger
from gpuledger.cluster.gaps import Gap
from tests import builders as b
from tests import queues as q
from tests.builders import GPU, node
from tests.scheduler import builders as kai
from tests.scheduler.builders import books_of

WEB = {"labels": {"app": "web"}}


def replica(name, on, gpus, kind="ReplicaSet", metadata=None, **spec):
    return b.pod(name, on, {GPU: gpus}, metadata=b.owned_by(kind, name.split("-")[0]) | (metadata or {}), **spec)


def nodes(*counts):
    return [node(f"n{at}", {GPU: count}) for at, count in enumerate(counts, 1)]


def moves(result):
    return {each.pod: each.to for each in result.moves}


def test_a_drain_says_where_each_pod_goes_and_which_are_stranded():
    pods = replica("big", "n1", 4), replica("small", "n1", 2), b.pod("bare", "n1", {GPU: 1})
    daemon = replica("agent", "n1", 0, "DaemonSet")
    result = b.ledger(*nodes(8, 2, 4), *pods, daemon).what_if(drain=["n1"])
    assert moves(result) == {"ml/big": "n3", "ml/small": "n2"}
    assert [(each.pod, "no controller" in each.reason) for each in result.stranded] == [("ml/bare", True)]
    assert [(each.allocated, each.free) for each in (result.before, result.after)] == [(7, 7), (6, 0)]


def test_a_pod_with_nowhere_to_go_is_left_pending():
    result = b.ledger(*nodes(8, 2), replica("big", "n1", 4)).what_if(drain=["n1"])
    assert ([each.pod for each in result.stranded], result.after.pending, result.after.allocated) == (["ml/big"], 4, 0)


@pytest.mark.parametrize("asks, words", [({GPU: 4}, "GPUs"), ({GPU: 1, "cpu": 8}, "cpu"), ({"cpu": 8}, "cpu")])
def test_a_stranded_pod_is_told_what_the_other_nodes_lack(asks, words):
    pod = b.pod("p", "n1", asks, metadata=b.owned_by("ReplicaSet", "p"))
    (found,) = b.ledger(*nodes(8), node("n2", {GPU: 2, "cpu": 4}), pod).what_if(drain=["n1"]).stranded
    assert words in found.reason and "cordoned" not in found.reason


def test_a_pod_gets_a_new_claim_from_its_template():
    cards = [each for name in ("n1", "n2") for each in (node(name), b.resource_slice(name, b.gpus(1)))]
    pod = replica("p", "n1", 0, templates=["one"], status=b.generated("p-0"))
    claim = b.claim("p-0", "gpu-0", metadata=b.owned_by("Pod", "p"))
    result = b.ledger(*cards, b.nvidia_class(), b.template("one"), pod, claim).what_if(drain=["n1"])
    assert (moves(result), result.after.allocated, result.after.unavailable) == ({"ml/p": "n2"}, 1, 1)


@pytest.mark.parametrize("allowed, room, blocked, is_slowed", [(0, 8, 2, False), (1, 8, 0, True), (1, 0, 1, False)])
def test_a_budget_blocks_a_drain_only_where_waiting_would_not_help(allowed, room, blocked, is_slowed):
    pods = (replica(f"web-{at}", "n1", 1, metadata=WEB) for at in range(2))
    result = b.ledger(*nodes(8, room), *pods, b.budget(allowed)).what_if(drain=["n1"])
    assert (len(result.blocked), bool(result.warnings)) == (blocked, is_slowed)
    assert all("ml/web" in each.reason for each in result.blocked)


def test_added_nodes_start_pending_pods_by_priority_and_keep_their_daemons():
    daemons = b.resource("apps/v1", "DaemonSet", "agent", "ml", spec={"template": b.pod_template({"cpu": 60})})
    running = replica("old", "n1", 8), b.pod("agent-1", "n1", {"cpu": 60}, metadata=b.owned_by("DaemonSet", "agent"))
    waiting = [b.pod(f"p{at}", None, {GPU: 8}, priority=at) for at in range(3)]
    hungry = b.pod("hungry", None, {GPU: 1, "cpu": 5}, priority=9)
    result = b.ledger(*nodes(8), daemons, *running, *waiting, hungry).what_if(add_nodes={"n1": 2})
    assert [each.pod for each in result.starts] == ["ml/p1", "ml/p2"]
    assert (result.after.gpus, result.after.allocated, result.after.pending) == (24, 24, 9)


def test_half_a_gang_does_not_start():
    ledger = b.ledger(kai.gpu_node("n1", 4), kai.pod("old", 4, "n1"), *kai.gang("train", 2, 4))
    assert [len(ledger.what_if(add_nodes={"n1": count}).starts) for count in (1, 2)] == [0, 2]


def test_deleting_a_job_gives_its_quota_to_the_next_in_kueue():
    cluster = *nodes(8), q.flavor(), *q.kueue_queue(any=4), *q.running_under_kueue("old", 4)
    ledger = b.ledger(*cluster, q.kueue_job("next", 2, 2), q.kueue_workload("next", 2, 2))
    assert ledger.what_if(add_nodes={"n1": 1}).starts == []
    result = ledger.what_if(delete=["job/ml/old"])
    assert (len(result.starts), result.before.queued, result.after.queued, result.after.allocated) == (2, 4, 0, 4)


def test_all_changes_at_once_leave_the_ledger_as_it_was(save):
    ledger = b.ledger(*nodes(4, 4), replica("a", "n1", 4), replica("z", "n2", 4))
    before, file = ledger.report(by="pod"), save([b.deployment(3, {GPU: 2})], "app.json")
    result = ledger.what_if(drain=["n1"], add_nodes={"n2": 1}, delete=["ml/z"], apply=[file])
    assert (len(result.moves), len(result.starts), len(result.waiting), result.after.pending) == (1, 2, 1, 2)
    assert ledger.report(by="pod") == before


def test_slips_get_a_suggestion(run):
    with pytest.raises(InputError, match=r"no node gpu-nod-1.*did you mean gpu-node-1"):
        b.ledger(node("gpu-node-1")).what_if(drain=["gpu-nod-1"])
    assert "what-if" in run("whatif").stderr
    assert "h100-1" in run("who", "h10-1", "--demo").stderr


def test_diff_gives_the_cards_that_changed_and_who_gained_and_lost(run, save):
    old = [*nodes(8, 8, 4), replica("a", "n1", 4), replica("same", "n1", 1, namespace="x")]
    new = [*nodes(8), node("n2", {GPU: 8}, healthy={GPU: 6}), node("n4", {GPU: 2}), old[-1]]
    files = save(old, "old.json"), save([*new, replica("a", "n1", 2, namespace="web")], "new.json")
    found = json.loads(run("diff", *files, "--by", "namespace", "-o", "json").stdout)
    assert [(each["node"], each["change"], each["gpus"]) for each in found["cards"]] == [
        ("n2", "turned-unavailable", 2),
        ("n3", "went", 4),
        ("n4", "appeared", 2),
    ]
    assert {row["name"]: (row["before"]["allocated"], row["after"]["allocated"]) for row in found["rows"]} == {
        "ml": (4, 0),
        "web": (0, 2),
    }
    assert "turned" in run("diff", *files).stdout


def job(name, failed=0, **spec):
    return b.resource("batch/v1", "Job", name, "ml", spec=b.job_spec(8) | spec, status={"failed": failed})


def fails_on(operator, code):
    return {"action": "FailJob", "onExitCodes": {"operator": operator, "values": [code]}}


IGNORES_EVICTIONS = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}


@pytest.mark.parametrize(
    "owner, pods, stranded",
    [
        (job("train"), 6, 0),
        (job("train"), 7, 7),
        (job("train", failed=2, backoffLimit=3), 2, 2),
        (job("train", backoffLimitPerIndex=1), 8, 0),
        (job("train", podFailurePolicy=IGNORES_EVICTIONS), 8, 0),
        (job("train", podFailurePolicy={"rules": [fails_on("In", 42)]}), 1, 0),
        (job("train", podFailurePolicy={"rules": [fails_on("NotIn", 42), *IGNORES_EVICTIONS["rules"]]}), 1, 1),
        (job("train", podFailurePolicy={"rules": [*IGNORES_EVICTIONS["rules"], fails_on("In", 137)]}), 1, 0),
    ],
)
def test_each_evicted_pod_of_a_job_takes_one_of_its_retries(owner, pods, stranded):
    running = (replica(f"train-{at}", "n1", 1, "Job") for at in range(pods))
    result = b.ledger(*nodes(8, 8), owner, *running).what_if(drain=["n1"])
    assert (len(result.stranded), len(result.moves)) == (stranded, pods - stranded)
    assert all("would fail" in each.reason for each in result.stranded)


def test_a_drain_of_a_jobs_pod_is_not_called_safe_where_jobs_were_not_read():
    gap = Gap("Jobs could not be read", "Job")
    answers = []
    for kind in ("Job", "ReplicaSet"):
        books = books_of(*nodes(8, 8), replica("train-0", "n1", 1, kind))
        books.snapshot.gaps.append(gap)
        answers.append(Ledger(books).what_if(drain=["n1"]).safe)
    assert answers == [None, True]


def test_a_pod_whose_template_names_its_node_cannot_move():
    owners = (
        b.deployment(1, {GPU: 1}, nodeName="n1"),
        b.resource("apps/v1", "ReplicaSet", "set", "ml", b.owned_by("Deployment", "app")),
    )
    result = b.ledger(*nodes(8, 8), *owners, replica("set-1", "n1", 1)).what_if(drain=["n1"])
    assert (result.moves, ["names the node n1" in each.reason for each in result.stranded]) == ([], [True])


def test_a_drain_that_kubectl_refuses_for_an_empty_dir_says_so():
    scratch = {"volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}]}
    pods = replica("a", "n1", 1, **scratch), replica("agent", "n1", 0, "DaemonSet", **scratch), replica("z", "n1", 1)
    (warning,) = b.ledger(*nodes(8, 8), *pods).what_if(drain=["n1"]).warnings
    assert "--delete-emptydir-data" in warning and "ml/a" in warning and "agent" not in warning


def test_a_drain_is_not_called_safe_where_the_pods_were_not_read(run, save):
    real = nodes(8, 8)
    for each in real:
        each["status"]["nodeInfo"] = {"kubeletVersion": "v1.35.0"}
    result = run("what-if", "-f", save([*real, replica("a", "n2", 1)]), "--drain", "n1")
    assert (result.exit_code, result.stdout.startswith("Cannot tell")) == (4, True)
