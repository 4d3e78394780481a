"""The answers that placement gives for one pod and one node."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from gpuledger.cluster.claims import Result
from gpuledger.cluster.links import Link
from gpuledger.cluster.meta import EMPTY, Object
from gpuledger.cluster.quantity import Exact

CANNOT_TELL = "cannot-tell"
# No real name has this, so a pod that is only imagined never replaces one that exists.
NEW = " (new)"


class Refusal(Struct, frozen=True, gc=False):
    """Why a pod does not go on a node. Refusals with the same code and subject make one reason."""

    code: str
    subject: Hashable = None
    # How much the node has of what is wanted, and how much is wanted.
    have: Exact = 0
    need: Exact = 0
    # An example of what is in the way on this node.
    detail: Any = None
    # As in kube-scheduler, an error on one candidate node keeps the pod off all of them.
    fatal: bool = False

    @property
    def unsure(self) -> bool:
        return self.code == CANNOT_TELL


def cannot_tell(cause: str) -> Refusal:
    return Refusal(CANNOT_TELL, cause)


class Grant(NamedTuple):
    """The devices chosen for a claim that had none."""

    link: Link
    results: tuple[Result, ...]
    # The position of each alternative that was taken. Earlier ones are preferred.
    ranks: tuple[int, ...] = ()


class Shares(NamedTuple):
    """How a pod's shares of cards are recorded once it is placed."""

    labels: Mapping[str, str] = EMPTY
    annotations: Mapping[str, str] = EMPTY
    placeholders: tuple[Object, ...] = ()


class Placement(NamedTuple):
    node: str
    grants: tuple[Grant, ...] = ()
    # Volume claims and volumes as they will be once the pod is there.
    storage: tuple[Object, ...] = ()
    shares: Shares | None = None
