"""Concurrent writes, and keeping our view true until the watches show them."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from msgspec.structs import replace

from gpuledger.cluster.claims import ResourceClaim
from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.pods import Pod
from gpuledger.connect.client import StatusError
from gpuledger.errors import GpuledgerError
from gpuledger.runtime.control import Loop

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 16
_FENCE = "gpuledger/fence"


class ChangedError(GpuledgerError):
    """The cluster is no longer as the plan took it to be. A new plan is the cure."""


class PreparationError(ChangedError):
    """A device or a volume could not be made ready."""


def is_definite(error: GpuledgerError) -> bool:
    """Whether the write is known not to have happened. One that timed out may have, or still may."""
    return isinstance(error, ChangedError) or (isinstance(error, StatusError) and error.status < 500)


class Writes:
    """Only the steps given to `each` run off the worker, and they must not touch the snapshot."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.writer = loop.writer
        self.snapshot = loop.books.snapshot
        # Objects with a write whose outcome we do not know.
        self.doubts: dict[tuple[str, Ref], Pod | ResourceClaim] = {}
        self._pool = ThreadPoolExecutor(_THREADS, "write")
        # The answer to a binding or an eviction is not the pod, so these are as we expect the watch to show them.
        self._expected: dict[Ref, Pod] = {}

    def each(self, step: Callable[[T], R], items: Iterable[T]) -> list[tuple[T, R | GpuledgerError]]:
        """An object that a step returns is taken into the snapshot."""

        def attempt(item: T) -> tuple[T, R | GpuledgerError]:
            try:
                return item, step(item)
            except GpuledgerError as error:
                return item, error

        done = list(self._pool.map(attempt, items))
        for _, outcome in done:
            if isinstance(outcome, Object):
                self.loop.informer.take(outcome)
        return done

    def doubt(self, obj: Pod | ResourceClaim, error: GpuledgerError) -> None:
        if not is_definite(error):
            self.doubts[obj.kind, obj.ref] = obj

    def settle_doubts(self) -> None:
        """Until this succeeds no device is given out, since a claim that we see as empty may hold it.

        Changing a claim makes a write to it that is still under way fail on its resourceVersion.
        """

        def read(obj: Pod | ResourceClaim) -> Pod | ResourceClaim | None:
            if isinstance(obj, Pod):
                return self.writer.read(Pod, obj.ref)
            try:
                return self.writer.mark(obj, annotations={_FENCE: obj.metadata.resource_version}).typed(ResourceClaim)
            except StatusError as error:
                if error.status != 404:
                    raise
                return None

        outcomes = self.each(read, list(self.doubts.values()))
        self.doubts = {(obj.kind, obj.ref): obj for obj, found in outcomes if isinstance(found, GpuledgerError)}
        for _, outcome in outcomes:
            if isinstance(outcome, GpuledgerError):
                raise outcome

    def expect(self, pod: Pod, *, node: str = "", deleted_at: str = "") -> None:
        spec, metadata = replace(pod.spec, node_name=node or pod.spec.node_name), pod.metadata
        self._expected[pod.ref] = replace(pod, spec=spec, metadata=replace(metadata, deletion_timestamp=deleted_at))

    def overlay(self) -> None:
        """Call it before each decision: an event from before our write may have taken a pod back."""
        for ref, expected in list(self._expected.items()):
            pod = self.snapshot.pods.get(ref)
            if pod is expected:
                continue
            deleted_at = expected.metadata.deletion_timestamp
            is_shown = pod and pod.spec.node_name and (pod.metadata.deletion_timestamp or not deleted_at)
            if pod is None or is_shown or pod.metadata.uid != expected.metadata.uid:
                del self._expected[ref]
            else:
                self.expect(pod, node=expected.spec.node_name, deleted_at=pod.metadata.deletion_timestamp or deleted_at)
                self.snapshot.put(self._expected[ref])
