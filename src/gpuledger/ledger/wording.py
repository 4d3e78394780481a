"""Numbers and lists as they read in a message."""

from collections.abc import Iterable

from gpuledger.cluster.quantity import Exact


def number(value: Exact, places: int = 2) -> str:
    """Rounded for people, but never so that a part of a card reads as none or as a whole one."""
    if value == int(value):
        return str(int(value))
    while places < 6 and round(value, places) == round(value):
        places += 1
    return f"{float(value):.{places}f}".rstrip("0").rstrip(".")


def plural(count: Exact, noun: str) -> str:
    return f"{number(count)} {noun}{'' if count == 1 else 's'}"


def listing(names: Iterable[object], most: int = 4) -> str:
    texts = [str(name) for name in names]
    if len(texts) > most + 1:
        texts[most:] = [f"{len(texts) - most} more"]
    return " and ".join(filter(None, (", ".join(texts[:-1]), *texts[-1:])))
