"""What can be told from a selector's text without running it."""

import re
from collections.abc import Callable, Iterable

_TOKEN = re.compile(
    r"""//[^\n]*|[rR](?:\"\"\".*?\"\"\"|'''.*?'''|"[^"]*"|'[^']*')|\"\"\".*?\"\"\"|'''.*?'''"""
    r"""|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\w+|[=!<>]=|&&|\|\||\S""",
    re.S,
)
_PLAIN_STRING = re.compile(r"""(["'])([^"'\\]*)\1""")
_WHOLE_MAP_READERS = re.compile(r"all|exists(_one|One)?|map|filter|size|transform\w+|format|\{")


def tokens(expression: str) -> list[str]:
    return [token for token in _TOKEN.findall(expression) if not token.startswith("//")]


def literal(token: str) -> str | None:
    match = _PLAIN_STRING.fullmatch(token)
    return match[2] if match else None


def replace_literals(expression: str, new_text: Callable[[str], str]) -> str:
    """Comments are dropped on the way."""

    def replaced(match: re.Match[str]) -> str:
        token, text = match[0], literal(match[0])
        return "" if token.startswith("//") else token if text is None else token[0] + new_text(text) + token[0]

    return _TOKEN.sub(replaced, expression)


def for_runtime(expression: str) -> str:
    """In Kubernetes an unknown domain is an empty map, yet is not `in` the map of domains. This rewrite does both.

    It also calls `library`'s versions of some functions, and makes optionals of the lists that `formats` returns.
    """
    pieces: list[str] = []
    closers: list[str] = []
    seen = ["", ""]
    end = 0
    has_addresses = not {"ip", "cidr"}.isdisjoint(tokens(expression))
    for match in _TOKEN.finditer(expression):
        token = match[0]
        if token == "[":
            is_domain = seen[-2] == "." and seen[-1] in ("attributes", "capacity")
            is_domain = is_domain and not expression[match.end() :].lstrip().startswith("?")
            closers.append("].orValue(dyn({}))" if is_domain else "]")
            token = "[?" if is_domain else "["
        elif token in ("indexOf", "lastIndexOf") and expression[match.end() :].lstrip().startswith("("):
            token += "_"
        elif token == "(" and seen[-1] == "string" and has_addresses:
            token = "(string_("
            closers.append("))")
        elif token == "(":
            closers.append(").first()" if seen[-2] == "." and seen[-1] in ("named", "validate") else ")")
        elif token in ("]", ")") and closers and closers[-1][0] == token:
            token = closers.pop()
        pieces += [expression[end : match.start()], token]
        seen.append(match[0])
        end = match.end()
    return "".join(pieces)


def names_read(expression: str) -> frozenset[str] | None:
    """A superset of the attribute and capacity names whose values matter, or None where any of them might."""
    words = [token for token in tokens(expression) if token != "?"]
    for before, word, after, closer in zip(["", *words], words, [*words[1:], ""], [*words[2:], "", ""], strict=False):
        is_index = word == "[" and before != "in" and (before in (")", "]") or before.isidentifier())
        if _WHOLE_MAP_READERS.fullmatch(word) or (is_index and (literal(after) is None or closer != "]")):
            return None
    return frozenset(literal(word) or word for word in words)


def drivers_named(expressions: Iterable[str]) -> set[str]:
    """The drivers that selectors ask for: those compared with `device.driver`, else the domains that they read."""
    compared: set[str] = set()
    domains: set[str] = set()
    for expression in expressions:
        text = " ".join(repr(literal(token)) if literal(token) else token for token in tokens(expression))
        text = re.sub(r"! \( [^()]* \)", "", text)
        for group in re.findall(r"\. driver (?:== ('[^']*')|in \[ ([^\]]*) \])|('[^']*') == \w+ \. driver", text):
            compared.update(re.findall(r"'([^']*)'", "".join(group)))
        domains.update(re.findall(r"\. (?:attributes|capacity) \[ (?:\? )?'([^']*)'", text))
    return compared or domains


def equalities(expression: str) -> list[tuple[str, str]]:
    """Each name that is compared with, or searched for, some text."""
    words = tokens(expression)
    found = []
    for at, word in enumerate(words):
        if (text := literal(word)) is not None:
            match words[max(0, at - 4) : at]:
                case [*_, name, "=="] | [name, ".", "contains" | "startsWith" | "endsWith" | "matches", "("]:
                    found.append((name, text))
    return found
