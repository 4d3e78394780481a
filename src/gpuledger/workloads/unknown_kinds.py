"""Whether an object of a kind that we do not know seems to ask for GPUs, so that it must not be passed over."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from gpuledger.cluster.pods import FRACTION_ANNOTATIONS

_GPU_FIELD = re.compile(r"(num|number|n)?[_-]?(of)?(gpu|accelerator)s?[_-]?(count|num|per\w+)?", re.I | re.A)
_AMOUNT_FIELDS = ("count", "quantity", "num", "number")
# Something above zero, or an expression that will be filled in.
_SOME = re.compile(r"[\d.]*[1-9][\d.]*[a-zA-Z]{0,2}|.*(\{\{|\$[({]).*")


def device_request_in(data: Mapping[str, Any]) -> str:
    """Words for the first such request, or ""."""
    return next(_requests(data, is_in_resources=False), "")


def has_pod_template(value: Any) -> bool:
    if isinstance(value, Mapping):
        return isinstance(value.get("containers"), list) or any(map(has_pod_template, value.values()))
    return isinstance(value, list) and any(map(has_pod_template, value))


def _requests(value: Any, *, is_in_resources: bool) -> Iterator[str]:
    for item in value if isinstance(value, list) else ():
        yield from _requests(item, is_in_resources=is_in_resources)
    for key, item in value.items() if isinstance(value, Mapping) else ():
        name = str(key)
        if name == "resourceClaims" and isinstance(item, list) and item:
            yield "devices through resourceClaims"
        elif isinstance(item, Mapping) and (
            name == "workflowTemplateRef" or (name == "templateRef" and "template" in item)
        ):
            yield f"whatever Argo's template {item.get('name')} asks for"
        elif (is_in_resources and "/" in name) or name in FRACTION_ANNOTATIONS or _GPU_FIELD.fullmatch(name):
            amounts = [item.get(field) for field in _AMOUNT_FIELDS] if isinstance(item, Mapping) else [item]
            if any(isinstance(each, str | int | float) and _SOME.fullmatch(str(each)) for each in amounts):
                yield name
        if name != "status":
            is_below = name not in ("metadata", "nodeSelector") and (is_in_resources or "resource" in name.lower())
            yield from _requests(item, is_in_resources=is_below)
