"""What a snapshot is known to lack."""

from gpuledger.cluster.devices import PoolId
from gpuledger.cluster.meta import Part

# The format of `gpuledger snapshot`, in which a gap is an item of its own.
SNAPSHOT_VERSION = 1
GAP_API_VERSION = f"gpuledger/v{SNAPSHOT_VERSION}"


class Gap(Part, frozen=True):
    """An object that could not be read, or a list that is missing in whole or in part.

    The other fields narrow down where the lost objects could have been. None means anywhere.
    """

    message: str
    kind: str | None = None
    object: str = ""
    nodes: tuple[str, ...] | None = None
    pools: tuple[PoolId, ...] | None = None
    namespaces: tuple[str, ...] | None = None
    # Namespaces that were read in full, although the cluster-wide list was not.
    except_namespaces: tuple[str, ...] = ()

    def hides(self, kind: str, *, node: str | None = None, namespace: str | None = None) -> bool:
        return (
            self.kind in (kind, None)
            and (node is None or self.nodes is None or node in self.nodes)
            and (namespace is None or self.namespaces is None or namespace in self.namespaces)
            and namespace not in self.except_namespaces
        )
