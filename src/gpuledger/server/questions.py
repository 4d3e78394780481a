"""The routes of the JSON API, each as the view that the command of its name shows."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gpuledger.connect.files import read_manifest_bytes
from gpuledger.errors import InputError
from gpuledger.ledger.books import Books
from gpuledger.server.clusters import ServedCluster
from gpuledger.views.check import check
from gpuledger.views.clusters import joint_check, joint_fit, joint_report
from gpuledger.views.defrag import defrag, defrag_for
from gpuledger.views.fit import fit
from gpuledger.views.report import report
from gpuledger.views.result import Result
from gpuledger.views.size import size
from gpuledger.views.what_if import Changes, node_counts, what_if
from gpuledger.views.who import who
from gpuledger.views.why import pending, why
from gpuledger.workloads.manifest import Manifest

_SOURCE = "the request"
_FILTERS = ("namespace", "selector")
_CHANGES = ("drain", "addNodes", "delete", "namespace")


class Question(NamedTuple):
    """A request, on the worker of one cluster."""

    books: Books
    cluster: ServedCluster
    # The values of each parameter, and of each part of the path.
    values: Mapping[str, Sequence[str]]
    body: bytes

    def options(self, *names: str) -> dict[str, Any]:
        return {name: self.values[name][-1] for name in names if name in self.values}

    @property
    def context(self) -> dict[str, Any]:
        return {"profiles": self.cluster.profiles, "telemetry": self.cluster.scraper.readings()}

    @property
    def subject(self) -> str:
        return "/".join(self.options("kind", "namespace", "name").values())

    @property
    def manifest(self) -> Manifest:
        try:
            contents = read_manifest_bytes(self.body, _SOURCE)
        except InputError as error:
            raise InputError(f"{_SOURCE}: {error}") from error
        return Manifest(_SOURCE, *contents, **self.options("namespace"))

    def is_set(self, name: str) -> bool:
        if (text := self.options(name).get(name, "false")) not in ("true", "false"):
            raise InputError(f"{name} must be true or false")
        return bool(text == "true")


class Route(NamedTuple):
    method: str
    path: str
    answer: Callable[[Question], Result]
    parameters: Sequence[str] = ()
    # How the answers of several clusters become one. Without it, the request must choose a cluster.
    join: Callable[[Any], Result] | None = None


def _what_if(asked: Question) -> Result:
    drain, nodes, delete = (asked.values.get(name, ()) for name in _CHANGES[:3])
    changes = Changes(drain, node_counts(nodes), delete, [asked.manifest] if asked.body else [])
    return what_if(asked.books, changes, **asked.options("namespace"), profiles=asked.cluster.profiles)


def _report(asked: Question) -> Result:
    return report(asked.books, **asked.options("by", *_FILTERS), **asked.context, cluster=asked.cluster.name)


def _check(asked: Question) -> Result:
    return check(asked.books, **asked.options(*_FILTERS), telemetry=asked.context["telemetry"])


def _who(asked: Question) -> Result:
    return who(asked.books, **asked.options("node", "gpu", *_FILTERS), telemetry=asked.context["telemetry"])


def _fit(asked: Question) -> Result:
    return fit(asked.books, asked.manifest, time.time(), as_new=asked.is_set("asNew"), profiles=asked.cluster.profiles)


_OF_ONE = ("{namespace}/{name}", "{kind}/{namespace}/{name}")
ROUTES = (
    Route("GET", "report", _report, ("by", *_FILTERS), joint_report),
    Route("GET", "check", _check, _FILTERS, joint_check),
    Route("GET", "who/{node}", _who, ("gpu", *_FILTERS)),
    Route("GET", "why", lambda q: pending(q.books, **q.options(*_FILTERS), **q.context), _FILTERS),
    *(Route("GET", f"why/{path}", lambda q: why(q.books, q.subject, **q.context)) for path in _OF_ONE),
    Route("POST", "size", lambda q: size(q.books, q.manifest), ("namespace",)),
    Route("POST", "fit", _fit, ("namespace", "asNew"), joint_fit),
    *(Route(method, "what-if", _what_if, _CHANGES) for method in ("GET", "POST")),
    *(
        Route("GET", f"defrag/{path}", lambda q: defrag(q.books, q.subject, profiles=q.cluster.profiles))
        for path in _OF_ONE
    ),
    Route("POST", "defrag", lambda q: defrag_for(q.books, q.manifest, profiles=q.cluster.profiles), ("namespace",)),
)
