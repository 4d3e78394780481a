"""Checks all the time what must always hold, and that the ledger's figures are those of a count of its own."""

import time
from collections import defaultdict
from itertools import pairwise

from urllib3.exceptions import HTTPError

from tests.control_plane.admin import ApiError
from tests.control_plane.looping import Looping
from tests.story.census import Census

_STATES = ("allocated", "free", "unavailable", "unknown")
# The ledger follows watches, so it may show a change this much later than a list does.
LAG_SECONDS = 3


class Audit(Looping):
    poll_seconds = 0.25

    def __init__(self, admin, report, lost):
        """`report` returns the JSON of `report --by node`. `lost` lists the nodes that have been made to fail."""
        self._admin, self._report, self._lost = admin, report, lost
        self.breaches = set()
        # All looks; those in which the ledger had the census's figures for every node; and those with a shared card.
        self.rounds = self.agreements = self.shared_rounds = 0
        # By a node and both figures for it, since when they have differed.
        self._differences = {}
        # By Deployment, each count that it has had.
        self.replicas = defaultdict(list)

    def turns(self, name):
        """How often a Deployment went from growing to shrinking, or back."""
        counts = self.replicas[name]
        rises = [after > before for before, after in pairwise(counts)]
        return sum(before != after for before, after in pairwise(rises))

    def sync(self):
        try:
            self.breaches.update(self._look())
            self.rounds += 1
        except (ApiError, HTTPError):
            self._differences = {}
            raise
        except Exception as error:
            self.breaches.add(f"the audit itself failed: {error!r}")

    def _look(self):
        admin, census = self._admin, Census(self._admin)
        yield from census.overfilled()
        self.shared_rounds += census.has_shared_card
        for deployment in admin.list("Deployment", "ml"):
            counts, now = self.replicas[deployment["metadata"]["name"]], deployment["spec"]["replicas"]
            counts += [now] * (counts[-1:] != [now])
        report = self._report()
        yield from self._compare(census.by_node(), report)
        for row in (report["totals"], *report["rows"]):
            if row["gpus"] != sum(row[state] for state in _STATES) or min(row[state] for state in _STATES) < 0:
                yield f"the books do not balance: {row}"
        for each in report["findings"]:
            is_true = each["code"] == "missing-device" and each["node"] in self._lost
            if each["severity"] == "error" and not is_true:
                yield f"{each['object']}: {each['message']}"

    def _compare(self, counted, report):
        """A ledger that says that it is out of date is not held to its figures."""
        booked, now = (
            {row["name"]: (row["gpus"], row["allocated"]) for row in report["rows"] if row["gpus"]},
            time.time(),
        )
        self.agreements += counted == booked
        figures = [(node, counted.get(node), booked.get(node)) for node in counted | booked if report["complete"]]
        self._differences = {each: self._differences.get(each, now) for each in figures if each[1] != each[2]}
        for (node, ours, theirs), since in self._differences.items():
            if now - since > LAG_SECONDS:
                yield f"{node} has (GPUs, held) {ours}, and the ledger says {theirs}"
