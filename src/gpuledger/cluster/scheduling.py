"""Queues, other projects' PodGroups, and priority classes."""

from gpuledger.cluster.meta import Object

KINDS: tuple[type[Object], ...] = ()
