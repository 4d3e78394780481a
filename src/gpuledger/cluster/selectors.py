"""Label selectors and node selectors, in their object form and in kubectl's `-l` syntax."""

import re
from collections.abc import Mapping

from gpuledger.cluster.meta import EMPTY, Part
from gpuledger.errors import InputError

_INTEGER = re.compile(r"[+-]?\d{1,19}", re.A)
_KEY = r"[\w./-]+"
_SET_CLAUSE = re.compile(rf"({_KEY})\s+(in|notin)\s*\(([\w.,\s-]*)\)")
_VALUE_CLAUSE = re.compile(rf"({_KEY})\s*(==|!=|=|<|>)\s*([\w.-]*)")
_EXISTS_CLAUSE = re.compile(rf"(!?)\s*({_KEY})")
_SIGNS = {"In": "=", "NotIn": "!=", "Gt": ">", "Lt": "<"}
_OPERATORS = {"=": "In", "==": "In", "in": "In", "!=": "NotIn", "notin": "NotIn", ">": "Gt", "<": "Lt"}


class Requirement(Part, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.operator in ("Exists", "DoesNotExist"):
            return self.key if self.operator == "Exists" else f"!{self.key}"
        if len(self.values) == 1 and self.operator in _SIGNS:
            return f"{self.key}{_SIGNS[self.operator]}{self.values[0]}"
        return f"{self.key} {self.operator.lower()} ({','.join(self.values)})"

    def matches(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
            case "Gt" | "Lt" if value and len(self.values) == 1:
                if not (_INTEGER.fullmatch(value) and _INTEGER.fullmatch(self.values[0])):
                    return False
                difference = int(value) - int(self.values[0])
                return difference > 0 if self.operator == "Gt" else difference < 0
        return False


class LabelSelector(Part, frozen=True):
    """An empty selector matches everything."""

    match_labels: Mapping[str, str] = EMPTY
    match_expressions: tuple[Requirement, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        for key, value in self.match_labels.items():
            if labels.get(key) != value:
                return False
        return not self.match_expressions or all(each.matches(labels) for each in self.match_expressions)

    @property
    def requirements(self) -> tuple[Requirement, ...]:
        """The same selector in one form, which can be hashed."""
        equal = (Requirement(key, "In", (value,)) for key, value in sorted(self.match_labels.items()))
        return (*equal, *self.match_expressions)


class NodeSelectorTerm(Part, frozen=True):
    """Unlike a label selector, an empty term matches nothing."""

    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()

    def matches(self, name: str, labels: Mapping[str, str]) -> bool:
        return (
            bool(self.match_expressions or self.match_fields)
            and all(each.matches(labels) for each in self.match_expressions)
            and all(each.matches({"metadata.name": name}) for each in self.match_fields)
        )


class NodeSelector(Part, frozen=True):
    node_selector_terms: tuple[NodeSelectorTerm, ...] = ()

    def matches(self, name: str, labels: Mapping[str, str]) -> bool:
        return any(term.matches(name, labels) for term in self.node_selector_terms)

    @property
    def only_node(self) -> str:
        """The node that the selector picks by name, or "" where it may match several."""
        if len(self.node_selector_terms) == 1:
            for field in self.node_selector_terms[0].match_fields:
                if field.key == "metadata.name" and field.operator == "In" and len(field.values) == 1:
                    return field.values[0]
        return ""


def parse_selector(text: str) -> LabelSelector:
    """Read a selector as kubectl's `-l` does."""
    clauses = re.findall(r"(?:[^,(]|\([^)]*\)?)+", text) if text.strip() else []
    return LabelSelector(match_expressions=tuple(_parse_clause(clause.strip()) for clause in clauses))


def _parse_clause(clause: str) -> Requirement:
    if match := _SET_CLAUSE.fullmatch(clause) or _VALUE_CLAUSE.fullmatch(clause):
        return Requirement(match[1], _OPERATORS[match[2]], tuple(value.strip() for value in match[3].split(",")))
    if match := _EXISTS_CLAUSE.fullmatch(clause):
        return Requirement(match[2], "DoesNotExist" if match[1] else "Exists")
    raise InputError(f"{clause!r} is not a label selector; write key=value, key!=value, key in (a,b), key or !key")
