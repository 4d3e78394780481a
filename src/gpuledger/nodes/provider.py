"""What the autoscaler needs of whatever makes and removes machines."""

from typing import Protocol

from gpuledger.cluster.machines import (
    Machine,
)
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.nodes.situation import Mark
from gpuledger.policy.node_groups import NodeGroup


class Provider(Protocol):
    """Each write fails with a conflict, status 409, if its object is no longer as the plan saw it."""

    def read(self) -> Snapshot | None:
        """The provider's objects as they are now, or None if they are in the cluster's own snapshot."""

    def catch_up(self) -> None:
        """Make sure that `read` shows all that an earlier leader wrote."""

    def resize(self, group: NodeGroup, size: int) -> None: ...

    def mark(self, machine: Machine, mark: Mark) -> None:
        """Make it the one that goes when its group is next made smaller."""

    def is_marked(self, machine: Machine) -> bool:
        """Asks the server."""

    def unmark(self, group: NodeGroup | None, machine: Machine) -> None: ...
