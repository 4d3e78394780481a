"""A template from what a provider says about a group's nodes, and from our annotation `gpuledger/devices`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from gpuledger.catalog.catalog import Catalog
from gpuledger.catalog.vendor import model_name
from gpuledger.cluster.coerce import explain
from gpuledger.cluster.devices import ResourceSlice
from gpuledger.cluster.machines import DEVICES_ANNOTATION
from gpuledger.cluster.meta import EMPTY, Metadata
from gpuledger.cluster.nodes import Node, NodeSpec, NodeStatus
from gpuledger.cluster.quantity import Quantity, ratio
from gpuledger.cluster.taints import Taint
from gpuledger.policy.node_templates import HOSTNAME_LABEL, NAME, TaintRules, Template, count_cards, typed

_VERSION = 1
_MAX_DEVICES = 1024
_ATTRIBUTE_TYPES = {str: "string", int: "int", bool: "bool"}


class Description(NamedTuple):
    amounts: Mapping[str, Quantity]
    labels: Mapping[str, str]
    taints: Sequence[Taint]
    # Those of the labels that a node lacks only until it has been set up.
    promised_labels: Mapping[str, str] = EMPTY
    # How many there are of the resource `gpu_type`, or of the devices of `dra_driver`.
    cards: int = 0
    gpu_type: str = ""
    dra_driver: str = ""
    # The value of gpuledger/devices.
    devices: str | None = None
    model: str = ""
    # Whether `cards` is known to be the number of physical cards, whatever the resources suggest.
    counts_cards: bool = False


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


def described(told: Description, catalog: Catalog, rules: TaintRules) -> Template:
    """It may lack CPU and memory. A ValueError names what is wrong."""
    extras, count, driver = _extras(told.devices), told.cards, told.dra_driver
    if driver and count > _MAX_DEVICES:
        raise ValueError(f"its gpu-count of {count} is above 1,024")
    amounts = {"pods": Quantity("110"), **told.amounts}
    if count and told.gpu_type:
        amounts[told.gpu_type] = Quantity.of(count * extras.units_per_card)
    amounts |= {name: Quantity.of(units) for name, units in extras.resources.items()}
    taints = {(each.key, each.effect): each for each in told.taints}
    labels = {"kubernetes.io/os": "linux", **told.labels, HOSTNAME_LABEL: NAME, **told.promised_labels}
    node = Node(
        api_version="v1",
        metadata=Metadata(NAME, labels=labels),
        spec=NodeSpec(taints=rules.lasting(taints.values())),
        status=NodeStatus(amounts),
    )
    slices = tuple(_slices(extras.devices or ([_Devices()] if driver and count else []), driver, count, catalog))
    cards = count_cards(node, slices, catalog)
    if len(cards) == 1:
        vendor = next(vendor for vendor in catalog.vendors if vendor.name == cards[0].vendor)
        # Unless labels tell the ledger of the sharing, it has taken each unit for a card.
        is_uncounted = cards[0].gpus == count * extras.units_per_card
        gpus = ratio(cards[0].gpus, extras.units_per_card) if is_uncounted else cards[0].gpus
        model = extras.model or (told.model if cards[0].model == vendor.unnamed_model else "")
        named = model_name(vendor.brand, model) or cards[0].model
        cards = (cards[0]._replace(model=named, gpus=count if told.counts_cards else gpus),)
    return Template("annotations", node, slices, cards)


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
