"""What the autoscaler needs of whatever makes and removes machines."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from gpuledger.cluster.cloud_groups import CloudGroup
from gpuledger.cluster.gaps import Gap
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.connect.client import StatusError
from gpuledger.errors import ClusterError
from gpuledger.nodes.situation import Mark
from gpuledger.policy.node_groups import NodeGroup
from gpuledger.policy.provided_groups import Instance


class TryAgainError(ClusterError):
    """The write has not happened, because of throttling or because things are no longer as the plan saw them."""


class RefusedError(ClusterError):
    """The write is over and has failed, and would fail again."""


@contextmanager
def api_server_refusals() -> Iterator[None]:
    """Turns the answers that say what became of a write into the two errors above."""
    try:
        yield
    except StatusError as error:
        if error.status in (409, 429):
            raise TryAgainError(str(error)) from error
        if error.status in (400, 403, 404, 422):
            raise RefusedError(str(error)) from error
        raise


class ProviderObjects(NamedTuple):
    """With neither, they are Cluster API's, in the cluster's own snapshot."""

    management: Snapshot | None = None
    cloud: Snapshot | None = None


class Provider(ABC):
    """A write is sent once. After any error but the two above, it may have happened, or may yet."""

    @abstractmethod
    def read(self, nodes: Mapping[str, Node]) -> ProviderObjects:
        """Its groups and instances as they are now."""

    @abstractmethod
    def catch_up(self) -> None:
        """Make sure that `read` shows all that has been written, by an earlier leader too."""

    @abstractmethod
    def increase(self, group: NodeGroup, nodes: int) -> None: ...

    @abstractmethod
    def cancel(self, group: NodeGroup, nodes: int) -> None:
        """Lower the size by replicas that have no instance."""

    @abstractmethod
    def delete(self, group: NodeGroup, instances: Sequence[Instance], nodes: Mapping[str, Node]) -> None:
        """Remove just these, and lower the size by as many. `nodes` has their Nodes, by the instances' names."""

    def mark(self, instance: Instance, mark: Mark) -> None:  # noqa: B027
        """Prepare an instance for `delete`. A cloud needs no such step."""

    def unmark(self, group: NodeGroup | None, instance: Instance) -> None:  # noqa: B027
        """Take `mark` back."""


class CloudProvider(Provider):
    """One that has to be asked, and cannot be watched."""

    # Passes come faster while a node is drained, and a cloud counts its calls.
    max_age_seconds = 0.0
    _groups: list[CloudGroup] | None = None
    _asked_at: float | None = None
    _gaps: Sequence[Gap] = ()

    @abstractmethod
    def groups(self, nodes: Mapping[str, Node]) -> list[CloudGroup]:
        """Asks the cloud."""

    def read(self, nodes: Mapping[str, Node]) -> ProviderObjects:
        """While the cloud fails, its last answer comes with a gap, so that nothing is bought or removed."""
        if self._asked_at is None or time.monotonic() >= self._asked_at + self.max_age_seconds:
            try:
                self._groups, self._gaps = self.groups(nodes), ()
            except ClusterError as error:
                if self._groups is None:
                    raise
                self._gaps = [Gap(str(error), CloudGroup.__name__)]
            self._asked_at = time.monotonic()
        return ProviderObjects(cloud=Snapshot(self._groups or (), self._gaps))

    def catch_up(self) -> None:
        self._asked_at = None
