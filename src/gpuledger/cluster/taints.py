"""Taints and tolerations, which nodes and devices use alike."""

import re
from collections.abc import Iterable, Sequence

from gpuledger.cluster.meta import Part

_DECIMAL = re.compile(r"0|-?[1-9]\d{0,18}", re.A)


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

    def tolerates(self, taint: Taint) -> bool:
        if self.effect not in ("", taint.effect) or self.key not in ("", taint.key):
            return False
        if self.operator in ("Gt", "Lt"):
            if not (_DECIMAL.fullmatch(self.value) and _DECIMAL.fullmatch(taint.value)):
                return False
            return int(taint.value) > int(self.value) if self.operator == "Gt" else int(taint.value) < int(self.value)
        return self.operator == "Exists" or (self.operator in ("", "Equal") and self.value == taint.value)


def first_untolerated(taints: Iterable[Taint], tolerations: Sequence[Toleration]) -> Taint | None:
    for taint in taints:
        if taint.blocks and not any(toleration.tolerates(taint) for toleration in tolerations):
            return taint
    return None
