"""The objects that make a workload a variant of a model."""

from gpuledger.cluster.meta import Object

KINDS: tuple[type[Object], ...] = ()
