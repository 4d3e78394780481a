"""InferencePools."""

from gpuledger.cluster.meta import Object

KINDS: tuple[type[Object], ...] = ()
