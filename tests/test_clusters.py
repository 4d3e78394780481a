"""Several clusters in one answer."""

import json

import pytest

from tests import builders as b
from tests.builders import GPU, node, pod


@pytest.fixture
def ask(run, save):
    """Both have a node n1 and a pod ml/p."""
    east = save([node("n1", {GPU: 8}), pod("p", "n1", {GPU: 7})], "east.json")
    west = save(
        [node("n1", {GPU: 4}, healthy={GPU: 3}), pod("p", "n1", {GPU: 1}), pod("w", None, {GPU: 5})], "west.json"
    )

    def answer(*words):
        result = run(*words, "--cluster", f"east={east}", "--cluster", f"west={west}", "-o", "json")
        return result.exit_code, json.loads(result.stdout)

    return answer


def test_each_is_counted_on_its_own(ask):
    _, found = ask("report", "--by", "cluster")
    assert [(row["name"], row["gpus"], row["allocated"], row["pending"]) for row in found["rows"]] == [
        ("east", 8, 7, 0),
        ("west", 4, 1, 5),
    ]
    assert (found["totals"]["gpus"], found["totals"]["free"]) == (12, 3)
    assert [(row["name"], row["allocated"]) for row in ask("report", "--by", "namespace")[1]["rows"]] == [("ml", 8)]
    assert [(row["cluster"], row["name"]) for row in ask("report", "--by", "node")[1]["rows"]] == [
        ("east", "n1"),
        ("west", "n1"),
    ]
    assert {each["cluster"] for each in ask("check")[1]["findings"]} == {"west"}


def test_fit_says_which_have_room(ask, save):
    code, found = ask("fit", save([b.deployment(2, {GPU: 1})], "app.json"))
    assert (code, found["cluster"]) == (0, "west")
    assert [(each["fits"], each["maxReplicas"]) for each in found["clusters"]] == [(False, 1), (True, 2)]
    assert ask("fit", save([b.deployment(3, {GPU: 1})], "app.json"))[1]["fits"] is False


def test_one_that_cannot_be_read_hides_no_other(ask, save):
    broken = f"lost={save('{', 'lost.json')}"
    _, found = ask("report", "--cluster", broken)
    assert (found["complete"], found["totals"]["gpus"]) == (False, 12)
    assert found["warnings"][0].startswith("lost could not be read")
    assert ask("fit", save([b.deployment(3, {GPU: 1})], "app.json"), "--cluster", broken)[1]["fits"] is None


@pytest.mark.parametrize(
    "words, error",
    [
        (["report", "--cluster", "nameless"], "NAME=PATH"),
        (["why", "--cluster", "a=x", "--cluster", "b=y"], "one cluster"),
    ],
)
def test_bad_use(run, words, error):
    result = run(*words)
    assert (result.exit_code, error in result.stderr) == (2, True), result.stderr
