"""One part of an object laid over another, as operators merge a user's fields into a template."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from gpuledger.cluster.pods import Container, PodSpec, Resources
from gpuledger.cluster.quantity import Quantity

S = TypeVar("S", bound=msgspec.Struct)


def overlay(base: S, top: msgspec.Struct) -> S:
    """The fields that `top` sets win. Maps are merged by key, lists of named things by name, and others replaced."""
    changes = {
        field.name: _merged(getattr(base, field.name), value)
        for field in msgspec.structs.fields(top)
        if hasattr(base, field.name) and (value := getattr(top, field.name)) != field.default
    }
    return replace(base, **changes)


def _merged(base: Any, top: Any) -> Any:
    if isinstance(base, msgspec.Struct) and isinstance(top, msgspec.Struct):
        return overlay(base, top)
    if isinstance(base, Mapping):
        return {**base, **top}
    if isinstance(base, tuple) and base and all(getattr(each, "name", "") for each in (*base, *top)):
        by_name = {each.name: each for each in base}
        by_name |= {each.name: overlay(by_name[each.name], each) if each.name in by_name else each for each in top}
        return tuple(by_name.values())
    return top


def container_of(name: str, requests: Mapping[str, str], limits: Mapping[str, str]) -> Container:
    """A container that an operator adds."""
    asked, most = ({key: Quantity(text) for key, text in each.items()} for each in (requests, limits))
    return Container(name=name, resources=Resources(limits=most, requests=asked))


def with_container(spec: PodSpec, container: Container) -> PodSpec:
    return replace(spec, containers=(*spec.containers, container))
