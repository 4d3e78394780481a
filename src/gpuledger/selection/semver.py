"""Semantic versions, with the strictness and the ordering of Kubernetes' CEL library."""

import re
from typing import NamedTuple

_NUMBER = r"(0|[1-9]\d{0,18})"
_WORD = r"(?:0|[1-9]\d*|\d*[A-Za-z-][0-9A-Za-z-]*)"
_SYNTAX = re.compile(
    rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}(?:-({_WORD}(?:\.{_WORD})*))?(?:\+[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*)?", re.A
)


class Semver(NamedTuple):
    """Sorts by precedence. Build metadata plays no part."""

    major: int
    minor: int
    patch: int
    released: bool
    prerelease: tuple[tuple[bool, int, str], ...]

    def __str__(self) -> str:
        words = ".".join(word for *_, word in self.prerelease)
        return f"{self.major}.{self.minor}.{self.patch}{'-' if words else ''}{words}"


def parse_semver(text: str, normalize: bool = False) -> Semver:
    """Normalising forgives a leading v, leading zeros, and a missing minor or patch number."""
    if normalize:
        parts = [re.sub(r"^0+(?=\d)", "", part) for part in text.removeprefix("v").split(".", 2)]
        text = ".".join(parts + ["0"] * (3 - len(parts)) if parts[-1].isdigit() else parts)
    match = _SYNTAX.fullmatch(text)
    if match is None:
        raise ValueError(f"{text[:64]!r} is not a semantic version")
    words = match[4].split(".") if match[4] else []
    prerelease = tuple((not word.isdigit(), int(word) if word.isdigit() else 0, word) for word in words)
    return Semver(int(match[1]), int(match[2]), int(match[3]), not words, prerelease)
