"""The Python API: the same answers as the commands give, as typed data with exact numbers."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from gpuledger.catalog.catalog import Catalog
from gpuledger.catalog.config import parse_config
from gpuledger.cluster.meta import Object
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.connect.files import AnyPath, Progress, display_name, read_document, read_manifest, read_snapshot
from gpuledger.errors import InputError
from gpuledger.ledger.books import Books
from gpuledger.views.check import Check, check
from gpuledger.views.defrag import Defrag, defrag, defrag_for
from gpuledger.views.diff import Diff, diff
from gpuledger.views.fit import Fit, fit
from gpuledger.views.needs import TO_ANSWER_ALL
from gpuledger.views.report import Report, report
from gpuledger.views.size import Size, size
from gpuledger.views.what_if import Changes, WhatIf, what_if
from gpuledger.views.who import Who, who
from gpuledger.views.why import Pending, Why, pending, why
from gpuledger.workloads.gangs import too_few_to_start
from gpuledger.workloads.manifest import Manifest

if TYPE_CHECKING:
    from gpuledger.connect.listing import Lister

# The API server itself gives up on a list after 60 s.
DEFAULT_TIMEOUT_SECONDS = 70


class Ledger:
    """The books of one cluster at one moment. Get one from `load` or `load_live`. It is for one thread at a time."""

    def __init__(self, books: Books) -> None:
        self._books = books

    def report(self, *, by: str = "model", namespace: str | None = None, selector: str | None = None) -> Report:
        """Totals, and rows by model, node, device, namespace, workload, pod, queue or label=KEY."""
        return report(self._books, by=by, namespace=namespace, selector=selector)

    def who(
        self, node: str, gpu: str | None = None, *, namespace: str | None = None, selector: str | None = None
    ) -> Who:
        """The holders of a node's cards, or of the one with this device name, UUID or PCI address."""
        return who(self._books, node, gpu, namespace=namespace, selector=selector)

    def check(self, *, namespace: str | None = None, selector: str | None = None) -> Check:
        """What is wrong, and what to do about it."""
        return check(self._books, namespace=namespace, selector=selector)

    def size(self, manifest: AnyPath) -> Size:
        """How many GPUs each workload in a file needs."""
        return size(self._books, load_manifest(manifest))

    def why(self, pod: str) -> Why:
        """Whether `namespace/pod` or `kind/namespace/name` could start now, and what stops it."""
        return why(self._books, pod)

    def pending(self, *, namespace: str | None = None, selector: str | None = None) -> Pending:
        """The same in short, for every waiting pod and workload that asks for GPUs."""
        return pending(self._books, namespace=namespace, selector=selector)

    def fit(self, manifest: AnyPath, *, namespace: str | None = None, as_new: bool = False) -> Fit:
        """Whether all pods of a file would be admitted and fit at once if it were applied, and how many would."""
        return fit(self._books, load_manifest(manifest, namespace), time.time(), as_new=as_new)

    def what_if(
        self,
        *,
        drain: Sequence[str] = (),
        add_nodes: Mapping[str, int] | None = None,
        delete: Sequence[str] = (),
        apply: Sequence[AnyPath] = (),
    ) -> WhatIf:
        """Which pods would move, be stranded or start after these changes."""
        return what_if(self._books, Changes(drain, add_nodes or {}, delete, [load_manifest(each) for each in apply]))

    def defrag(self, name: str) -> Defrag:
        """The fewest moves that make room for `namespace/pod` or `kind/namespace/name`."""
        return defrag(self._books, name)

    def defrag_for(self, manifest: AnyPath, *, namespace: str | None = None) -> Defrag:
        """The same for the workloads in a file."""
        return defrag_for(self._books, load_manifest(manifest, namespace))

    def diff(self, new: "Ledger", *, by: str = "model") -> Diff:
        """What has changed from this ledger to a later one."""
        return diff(self._books, new._books, by=by)


def load(*files: AnyPath, catalog: AnyPath | None = None) -> Ledger:
    """Read a cluster from files or folders. Raises InputError for one that cannot be read."""
    if not files:
        raise InputError("name at least one file or folder; `load_live` reads a live cluster")
    known = load_catalog(catalog)
    return Ledger(Books(read_snapshot(files), known))


def load_live(
    *, kubeconfig: AnyPath | None = None, context: str | None = None, catalog: AnyPath | None = None
) -> Ledger:
    """Read the cluster that kubectl would. Raises ClusterError if it cannot be reached."""
    known = load_catalog(catalog)
    snapshot = read_once(connect(kubeconfig, context), owners=True, for_placement=True, also=TO_ANSWER_ALL)
    return Ledger(Books(snapshot, known))


def read_once(lister: "Lister", *, owners: bool, for_placement: bool, also: Iterable[type[Object]] = ()) -> Snapshot:
    from gpuledger.connect.live import read_cluster, read_succeeded

    snapshot = read_cluster(lister, owners=owners, for_placement=for_placement, also=also).snapshot
    for pod in read_succeeded(lister, too_few_to_start(snapshot)) if for_placement else ():
        snapshot.put(pod)
    return snapshot


def connect(
    kubeconfig: AnyPath | None,
    context: str | None,
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
    namespace: str | None = None,
    progress: Progress | None = None,
) -> "Lister":
    # Imported here, and in this order, because the HTTP client takes longer to load than a small file to count.
    from gpuledger.connect.kubeconfig import find_target

    target = find_target(os.fspath(kubeconfig) if kubeconfig else None, context)

    from gpuledger.connect.client import Client
    from gpuledger.connect.listing import Lister

    client = Client(target, timeout_seconds=timeout_seconds)
    return Lister(client, namespaces=[namespace] if namespace else [], progress=progress)


def load_catalog(path: AnyPath | None) -> Catalog:
    if path is None:
        return Catalog()
    return Catalog(parse_config(read_document(path), display_name(path)), display_name(path))


def load_manifest(path: AnyPath, namespace: str | None = None) -> Manifest:
    return Manifest(display_name(path), *read_manifest(path), namespace=namespace)
