"""Cluster API's groups and Machines."""

from gpuledger.cluster.meta import Object

KINDS: tuple[type[Object], ...] = ()
