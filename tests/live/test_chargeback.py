"""A month's bill from a real Prometheus, against the jobs' true start and end times."""

import json
import random
from collections import Counter, defaultdict
from datetime import UTC, datetime

import pytest

from gpuledger.api import load_catalog
from gpuledger.cluster.snapshot import Event
from gpuledger.connect.files import read_snapshot
from gpuledger.ledger.books import Books
from gpuledger.server.metrics import families
from tests import builders as b
from tests.builders import GPU
from tests.control_plane.prometheus import prometheus
from tests.needs import fetched

START, DAY = datetime(2026, 3, 1, tzinfo=UTC).timestamp(), 86_400
END, SCRAPE_SECONDS = START + 31 * DAY, 30
TEAMS, JOBS, NODES = 50, 20_000, 200


def random_jobs(rng):
    """Team, GPUs, start and end. One team in five runs only jobs of one to ten minutes, and the rest some of days."""
    for number in range(JOBS):
        team = number % TEAMS
        is_short = team % 5 == 0 or rng.random() < 0.7
        seconds = rng.uniform(60, 600) if is_short else rng.lognormvariate(9, 1.2)
        start = rng.uniform(START - DAY / 4, END)
        yield f"team-{team}", rng.choice([1, 1, 2, 4, 8]), start, start + seconds


def scrapes(books, changes):
    """A day at a time: what `serve` would have shown at each scrape, by series."""
    shown, at = [], START - 7
    while at < END:
        points = defaultdict(list)
        for _ in range(DAY // SCRAPE_SECONDS):
            while changes and changes[-1][0] <= at:
                books.snapshot.apply(changes.pop()[1])
                shown = []
            shown = shown or [
                (tuple(sorted(item for item in {"__name__": s.name, **s.labels}.items() if item[1])), s.value)
                for family in families(books)
                for s in family.samples
            ]
            for labels, value in shown:
                points[labels].append((at, value))
            at += SCRAPE_SECONDS
        yield points


@pytest.mark.opt_in
def test_each_teams_hours_are_within_a_percent_of_the_truth(run, save, tmp_path):
    jobs, truth, changes = list(random_jobs(random.Random(0))), Counter(), []
    # Several teams share each namespace, so only the label tells them apart. No node is ever full.
    pods = [
        b.pod(f"p{at}", f"n{at % NODES}", {GPU: gpus}, namespace=f"ns-{at % 10}", metadata={"labels": {"team": team}})
        for at, (team, gpus, *_) in enumerate(jobs)
    ]
    decoded = {ref.name: pod for ref, pod in read_snapshot([save(pods, "pods.json")]).pods.items()}
    for at, (team, gpus, start, end) in enumerate(jobs):
        truth[team] += gpus * max(0, min(end, END) - max(start, START)) / 3600
        changes += [(start, Event(decoded[f"p{at}"], False)), (end, Event(decoded[f"p{at}"], True))]
    changes.sort(key=lambda each: -each[0])
    snapshot = read_snapshot([save([b.node(f"n{at}", {GPU: 64}) for at in range(NODES)])])
    with prometheus(fetched("prometheus"), tmp_path / "prometheus") as server:
        for points in scrapes(Books(snapshot, load_catalog(None), follow=True), changes):
            server.write(points)
        result = run("usage", "--prometheus", server.url, "--for", "2026-03", "--by", "label=team", "-o", "json")
    assert result.exit_code == 0, result.stderr
    bill = json.loads(result.stdout)
    errors = {row["name"]: abs(row["gpuHours"] / truth[row["name"]] - 1) for row in bill["rows"]}
    print(f"the worst of {len(errors)} teams is off by {max(errors.values()):.2%}")
    assert (bill["complete"], bill["warnings"], len(errors)) == (True, [], TEAMS)
    assert max(errors.values()) < 0.01
