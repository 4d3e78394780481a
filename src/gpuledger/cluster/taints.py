"""Taints and tolerations, which nodes and devices use alike."""

from gpuledger.cluster.meta import Part


class Taint(Part, frozen=True):
    key: str = ""
    value: str = ""
    effect: str = ""

    @property
    def blocks(self) -> bool:
        return self.effect in ("NoSchedule", "NoExecute")

    def __str__(self) -> str:
        return f"{self.key}={self.value}:{self.effect}" if self.value else f"{self.key}:{self.effect}"


class Toleration(Part, frozen=True):
    key: str = ""
    operator: str = ""
    value: str = ""
    effect: str = ""
