"""How a pod template starts vLLM or SGLang, as far as that says how much one replica can serve."""

import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.cluster.pods import TemplateContainer

_NUMBERS = (
    *("--max-num-batched-tokens", "--max-num-seqs", "--max-running-requests"),
    *("--num-gpu-blocks-override", "--block-size", "--max-total-tokens", "--port"),
)
_NAMES = "--served-model-name"
_LAUNCHERS = {"sglang": re.compile(r"sglang\.launch_server|\bsglang serve\b"), "vllm": re.compile(r"\bvllm\b")}
_VARIABLE = re.compile(r"\$(?:\((\w+)\)|\{(\w+)(?::?-([^}]*))?\}|(\w+))")
_COMMENT = re.compile(r"(?<!\S)#.*")
_WORD = re.compile(r"""[;&|<>\n]|[^\s;&|<>]+""")
_MODEL_NAME = re.compile(r"\w[\w./:@+-]*")
_NUMBER = re.compile(r"(\d{1,12}(?:\.\d{1,6})?)([kKmM]?)", re.A)
_FACTORS = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}


class EngineFlags(NamedTuple):
    """The defaults are vLLM's."""

    batched_tokens: int = 8192
    sequences: int = 256
    # The size of the KV cache, where a flag fixes it.
    kv_tokens: int | None = None
    port: int = 8000
    served_names: tuple[str, ...] = ()


def engine_flags(containers: Iterable[TemplateContainer]) -> EngineFlags:
    """Of the container that looks most like a model server, since a proxy may run beside it."""
    read = [_Started.of(container) for container in containers]
    if not read:
        return EngineFlags()
    started = max(read, key=lambda each: (bool(each.engine), len(each.numbers.keys() - {"--port"})))
    numbers, default = started.numbers, EngineFlags()
    blocks = numbers.get("--num-gpu-blocks-override")
    return EngineFlags(
        numbers.get("--max-num-batched-tokens", default.batched_tokens),
        numbers.get("--max-num-seqs") or numbers.get("--max-running-requests", default.sequences),
        blocks * numbers.get("--block-size", 16) if blocks else numbers.get("--max-total-tokens"),
        numbers.get("--port") or started.declared_port or (30000 if started.engine == "sglang" else default.port),
        started.names,
    )


def only_engine_flags(container: TemplateContainer) -> TemplateContainer:
    """A container that reads the same, and has no image, variables or other arguments, which may be secret."""
    started = _Started.of(container)
    args = [f"{flag}={value}" for flag, value in started.numbers.items()]
    args += [_NAMES, *started.names] if started.names else []
    command = (started.engine, "serve") if started.engine else ()
    return replace(container, image="", command=command, args=tuple(args), env=())


class _Started(NamedTuple):
    engine: str
    numbers: dict[str, int]
    names: tuple[str, ...]
    declared_port: int

    @classmethod
    def of(cls, container: TemplateContainer) -> "_Started":
        words = list(_words(container))
        line = " ".join(words)
        engines = [name for name, launcher in _LAUNCHERS.items() if launcher.search(line)]
        engines += [name for name in _LAUNCHERS if name in container.image]
        numbers: dict[str, int] = {}
        names: tuple[str, ...] = ()
        for at, word in enumerate(words[:-1]):
            if word in _NUMBERS and (match := _NUMBER.fullmatch(words[at + 1])):
                numbers[word] = int(float(match[1]) * _FACTORS[match[2]])
            elif word == _NAMES:
                names = tuple(takewhile(_MODEL_NAME.fullmatch, words[at + 1 :]))
        numbers = {flag: value for flag, value in numbers.items() if value}
        # Any program may have a port.
        if not (engines or names or numbers.keys() - {"--port"}):
            numbers = {}
        ports = (port.container_port for port in container.ports)
        return cls(next(iter(engines), ""), numbers, names, next(ports, 0))


def _words(container: TemplateContainer) -> Iterator[str]:
    """An argument may be a whole shell script, and may name the container's variables."""
    values = {each.name: each.value for each in container.env if each.value}
    for argument in (*container.command, *container.args):
        text = _VARIABLE.sub(lambda m: values.get(m[1] or m[2] or m[4]) or m[3] or m[0], _COMMENT.sub("", argument))
        for word in _WORD.findall(text.replace("\r\n", "\n").replace("\\\n", " ").strip()):
            flag, sign, value = word.strip("\"'").partition("=")
            if flag.startswith("--"):
                yield from filter(None, (flag.replace("_", "-"), value.strip("\"'")))
            else:
                yield flag + sign + value
