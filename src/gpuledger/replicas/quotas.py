"""Caps on the GPUs of each type that the variants may hold, in the cluster or in a namespace."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gpuledger.cluster.quantity import Exact
from gpuledger.ledger.wording import number
from gpuledger.replicas.settings import DEFAULT, Limiter
from gpuledger.replicas.variants import UNRESOLVED, Variant

_UNLIMITED = -1


class Quotas:
    """A type that a quota does not list is not allowed."""

    def __init__(self, limiters: Sequence[Limiter], variants: Iterable[Variant]) -> None:
        self._limiters = limiters
        # By namespace ("" for all) and type.
        self._used: dict[tuple[str, str], Exact] = defaultdict(int)
        for variant in variants:
            self.charge(variant, variant.current)

    def charge(self, variant: Variant, replicas: int) -> None:
        for namespace in ("", variant.ref.namespace):
            self._used[namespace, variant.accelerator] += replicas * (variant.gpus or 0)

    def refusal(self, variant: Variant) -> str:
        """Why it may not have one more replica, or ""."""
        kind = variant.accelerator
        for name, namespace, caps in self._covering(variant) if variant.gpus != 0 else ():
            cap, used = caps.get(kind, 0), self._used[namespace, kind]
            if cap == _UNLIMITED:
                continue
            if variant.gpus is None or (kind == UNRESOLVED and not cap):
                return f"the quota {name} needs the type and number of its GPUs, which are not known"
            if used + variant.gpus > cap:
                return f"the quota {name} allows {cap} {kind} GPUs, and {number(used)} are taken"
        return ""

    def _covering(self, variant: Variant) -> Iterator[tuple[str, str, Mapping[str, int]]]:
        namespace = variant.ref.namespace
        for at, limiter in enumerate(self._limiters):
            name, by_namespace = limiter.name or f"#{at + 1}", limiter.namespace_quotas
            if limiter.scope == "cluster":
                yield name, "", limiter.quotas
            elif namespace not in limiter.exclude:
                yield name, namespace, by_namespace.get(namespace, by_namespace.get(DEFAULT, {}))
