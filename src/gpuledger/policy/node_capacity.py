"""A template from what a group says about its nodes: Cluster Autoscaler's capacity annotations, and one of ours."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from gpuledger.catalog.catalog import Catalog
from gpuledger.catalog.vendor import model_name
from gpuledger.cluster.coerce import explain
from gpuledger.cluster.devices import ResourceSlice
from gpuledger.cluster.machines import CAPACITY_PREFIX, DEVICES_ANNOTATION, MachineTypeStatus, Scalable
from gpuledger.cluster.meta import Metadata
from gpuledger.cluster.nodes import Node, NodeSpec, NodeStatus
from gpuledger.cluster.quantity import Quantity, ratio
from gpuledger.cluster.taints import Taint
from gpuledger.policy.node_templates import HOSTNAME_LABEL, NAME, TaintRules, Template, count_cards, typed

_VERSION = 1
_MAX_DEVICES = 1024
_RESOURCES = {"cpu": "cpu", "memory": "memory", "ephemeral-disk": "ephemeral-storage", "maxPods": "pods"}
_ATTRIBUTE_TYPES = {str: "string", int: "int", bool: "bool"}
# Cluster API copies the labels of these domains from a Machine to its Node.
_COPIED_DOMAINS = ("node-role.kubernetes.io", "node-restriction.kubernetes.io", "node.cluster.x-k8s.io")


class _Devices(Struct, forbid_unknown_fields=True, rename="camel"):
    """Equal devices."""

    driver: str = ""
    count: Annotated[int, Meta(ge=1, le=_MAX_DEVICES)] | None = None
    attributes: dict[str, str | int | bool | dict[str, Any]] = {}
    capacity: dict[str, str | int | dict[str, Any]] = {}
    allow_multiple_allocations: bool = False


class _Extras(Struct, forbid_unknown_fields=True, rename="camel"):
    version: int
    model: str = ""
    units_per_card: Annotated[int, Meta(ge=1, le=_MAX_DEVICES)] = 1
    resources: dict[str, Annotated[int, Meta(ge=0, lt=2**31)]] = {}
    devices: Annotated[list[_Devices], Meta(max_length=32)] = []


def described(group: Scalable, machine_type: MachineTypeStatus, catalog: Catalog, rules: TaintRules) -> Template:
    """It may lack CPU and memory. A ValueError names the annotation that is wrong."""
    annotations = group.metadata.annotations
    told = {key.removeprefix(CAPACITY_PREFIX): v for key, v in annotations.items() if key.startswith(CAPACITY_PREFIX)}
    extras = _extras(annotations.get(DEVICES_ANNOTATION))
    amounts = {"pods": Quantity("110"), **machine_type.capacity}
    amounts |= {resource: _quantity(key, told[key]) for key, resource in _RESOURCES.items() if told.get(key)}
    count = _quantity("gpu-count", told.get("gpu-count") or "0").value
    driver = told.get("dra-driver", "").strip()
    if count != int(count) or (driver and count > _MAX_DEVICES):
        raise ValueError(f"{CAPACITY_PREFIX}gpu-count: {told['gpu-count']!r} is not a whole number up to 1,024")
    if count and (resource := told.get("gpu-type", "").strip()):
        amounts[resource] = Quantity.of(count * extras.units_per_card)
    amounts |= {name: Quantity.of(units) for name, units in extras.resources.items()}
    spec = group.spec.template.spec
    taints = {(each.key, each.effect): each for each in (*spec.taints, *_taints(told.get("taints", "")))}
    node = Node(
        api_version="v1",
        metadata=Metadata(NAME, labels=_labels(group, machine_type) | labels_promised(group)),
        spec=NodeSpec(taints=rules.lasting(taints.values())),
        status=NodeStatus(amounts),
    )
    slices = tuple(_slices(extras.devices or ([_Devices()] if driver and count else []), driver, int(count), catalog))
    cards = count_cards(node, slices, catalog)
    if len(cards) == 1:
        brand = next(vendor.brand for vendor in catalog.vendors if vendor.name == cards[0].vendor)
        # Unless labels tell the ledger of the sharing, it has taken each unit for a card.
        is_uncounted = cards[0].gpus == count * extras.units_per_card
        gpus = ratio(cards[0].gpus, extras.units_per_card) if is_uncounted else cards[0].gpus
        cards = (cards[0]._replace(model=model_name(brand, extras.model) or cards[0].model, gpus=gpus),)
    return Template("annotations", node, slices, cards)


def labels_promised(group: Scalable) -> dict[str, str]:
    items = (item.partition("=") for item in group.metadata.annotations.get(f"{CAPACITY_PREFIX}labels", "").split(","))
    return {key.strip(): value.strip() for key, sign, value in items if sign}


def _labels(group: Scalable, machine_type: MachineTypeStatus) -> dict[str, str]:
    info, template = machine_type.node_info, group.spec.template
    copied = {k: v for k, v in template.metadata.labels.items() if k.partition("/")[0].endswith(_COPIED_DOMAINS)}
    return copied | {
        HOSTNAME_LABEL: NAME,
        "kubernetes.io/os": info.operating_system or "linux",
        "kubernetes.io/arch": info.architecture or "amd64",
    }


def _taints(text: str) -> Iterator[Taint]:
    for item in text.split(","):
        pair, _, effect = item.strip().rpartition(":")
        key, _, value = pair.partition("=")
        if key:
            yield Taint(key, value, effect)


def _quantity(key: str, text: str) -> Quantity:
    try:
        return Quantity(text)
    except ValueError as error:
        raise ValueError(f"{CAPACITY_PREFIX}{key}: {error}") from error


def _extras(text: str | None) -> _Extras:
    if text is None:
        return _Extras(_VERSION)
    try:
        extras = msgspec.json.decode(text, type=_Extras)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"{DEVICES_ANNOTATION}: {explain(error)}") from error
    if extras.version != _VERSION:
        raise ValueError(f"{DEVICES_ANNOTATION}: version {extras.version} is not known; use {_VERSION}")
    return extras


def _slices(kinds: list[_Devices], own_driver: str, own_count: int, catalog: Catalog) -> Iterator[ResourceSlice]:
    by_driver: dict[str, list[dict[str, Any]]] = {}
    for at, kind in enumerate(kinds):
        driver, count = kind.driver or own_driver, kind.count or own_count
        if not (driver and count):
            raise ValueError(f"{DEVICES_ANNOTATION}: devices[{at}] needs a driver and a count, or the group does")
        vendor = catalog.vendor_of_driver(driver)
        typical = {"type": vendor.card_type if vendor else "gpu"} if vendor or driver == own_driver else {}
        devices = by_driver.setdefault(driver, [])
        body = _device(kind, {**typical, **kind.attributes})
        devices += [{"name": f"gpu-{len(devices) + number}", **body} for number in range(count)]
    for driver, devices in by_driver.items():
        pool = {"name": NAME, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": driver, "nodeName": NAME, "pool": pool, "devices": devices}
        try:
            slice_ = typed({"metadata": {"name": f"{NAME}-{driver}"}, "spec": spec}, ResourceSlice)
        except ValueError as error:
            raise ValueError(f"{DEVICES_ANNOTATION}: {str(error).removeprefix('spec.')}") from error
        if slice_.unread_fields:
            raise ValueError(f"{DEVICES_ANNOTATION}: {slice_.unread_fields[0].removeprefix('spec.')} is not known")
        yield slice_


def _device(kind: _Devices, attributes: Mapping[str, object]) -> dict[str, Any]:
    """A plain value is short for the form that a ResourceSlice has."""
    return {
        "attributes": {k: v if isinstance(v, dict) else {_ATTRIBUTE_TYPES[type(v)]: v} for k, v in attributes.items()},
        "capacity": {k: v if isinstance(v, dict) else {"value": v} for k, v in kind.capacity.items()},
        "allowMultipleAllocations": kind.allow_multiple_allocations,
    }
