"""Rewrite the v1beta1 shape of DRA objects as v1. v1beta2 already has v1's field names."""

from collections.abc import Callable
from typing import Any, TypeAlias

Data: TypeAlias = dict[str, Any]


def _lift_basic(device: Data) -> Data:
    basic = device.get("basic")
    if not isinstance(basic, dict):
        return device
    return {name: value for name, value in {**device, **basic}.items() if name != "basic"}


def _wrap_exactly(request: Data) -> Data:
    if request.get("exactly"):
        return request
    if request.get("firstAvailable"):
        # v1beta1 may write the empty or defaulted fields of an exact request beside the alternatives.
        defaults = ("deviceClassName", "allocationMode", "count")
        return {name: value for name, value in request.items() if name not in defaults}
    return {"name": request.get("name"), "exactly": {**request, "name": None}}


_REWRITES: dict[str, tuple[tuple[str, ...], Callable[[Data], Data]]] = {
    "ResourceSlice": (("spec", "devices"), _lift_basic),
    "ResourceClaim": (("spec", "devices", "requests"), _wrap_exactly),
    "ResourceClaimTemplate": (("spec", "spec", "devices", "requests"), _wrap_exactly),
}


def even_out(kind: str, data: Data) -> Any:
    """`data` in the v1 shape. It is copied, not changed, because YAML aliases may share its parts."""
    return _rewrite_each(data, *_REWRITES[kind]) if kind in _REWRITES else data


def _rewrite_each(value: Any, path: tuple[str, ...], rewrite: Callable[[Data], Data]) -> Any:
    if path and isinstance(value, dict) and path[0] in value:
        return {**value, path[0]: _rewrite_each(value[path[0]], path[1:], rewrite)}
    if not path and isinstance(value, list):
        return [rewrite(item) if isinstance(item, dict) else item for item in value]
    return value
