"""A cloud's groups, with the Node of each instance and what a new node would be like."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial

from msgspec.structs import replace

from gpuledger.catalog.catalog import Catalog
from gpuledger.catalog.clouds import ZONE_LABEL
from gpuledger.cluster.cloud_groups import DRA_DRIVER_KEY, CloudGroup, CloudInstance, CloudNode, instance_key
from gpuledger.cluster.nodes import Node
from gpuledger.policy.node_capacity import Description
from gpuledger.policy.provided_groups import Host, Instance, NodesById, ProvidedGroup


def cloud_groups(
    groups: Iterable[CloudGroup], nodes: Mapping[str, Node], catalog: Catalog, first_seen: Mapping[str, str]
) -> tuple[list[ProvidedGroup], list[str]]:
    """With warnings. `first_seen` has a timestamp for the key of each instance that was seen without a Node."""
    index, found, warnings = NodesById(nodes), [], []
    for group in sorted(groups, key=lambda each: each.ref):
        spec, status = group.spec, group.status
        is_inverted = spec.min_size > spec.max_size
        inverted = f"its minimum size of {spec.min_size} is above its maximum of {spec.max_size}" if is_inverted else ""
        warnings += [f"{group.ref}: {each}" for each in status.warnings]
        if problem := status.unsupported or inverted:
            warnings.append(f"{group.ref} is left alone: {problem}")
        hosts = [_host(each, index, nodes, first_seen) for each in status.instances]
        in_zone = Counter(host.node.metadata.labels.get(ZONE_LABEL) for host in hosts if host.node)
        template = spec.template
        told = sorted(template.labels.items()), sorted((k, v.milli) for k, v in template.allocatable.items())
        made_from = repr((told, sorted(map(str, template.taints)), template.dra_driver, template.devices))
        provided = ProvidedGroup(
            object=group,
            size=spec.size,
            hosts=hosts,
            bounds=None if problem else (spec.min_size, spec.max_size),
            options=spec.options,
            describe=partial(_describe, template, catalog),
            made_from=hashlib.sha256(made_from.encode()).hexdigest()[:16],
            dra_driver=template.dra_driver,
            gpu_label=spec.gpu_label,
            # An Auto Scaling group launches where it has the fewest.
            zones=tuple(sorted(spec.zones, key=lambda zone: in_zone[zone])),
        )
        found.append(provided)
    return found, warnings


def _host(told: CloudInstance, index: NodesById, nodes: Mapping[str, Node], first_seen: Mapping[str, str]) -> Host:
    told = told if told.key else replace(told, key=instance_key(told.provider_id))
    node = nodes.get(told.node_name) if told.node_name else index.get(told.provider_id)
    # Where several Nodes have its id, none is taken for its own, and yet it has joined.
    named = told.node_name or next((each.metadata.name for each in index.similar(told.provider_id)), "")
    instance = Instance(told, told.provider_id, first_seen.get(told.key, ""), told.error, told.deleting, named)
    return Host(instance, node, told.differs == "outdated", told.differs == "larger")


def _describe(told: CloudNode, catalog: Catalog) -> Description:
    """A cloud knows only extended resources. With a DRA driver, those of its vendor stand for as many devices."""
    amounts, count = dict(told.allocatable), told.cards
    if told.dra_driver:
        vendor = catalog.vendor_of_driver(told.dra_driver)
        names = [name for name in amounts if vendor and catalog.vendor_of_resource(name) is vendor]
        units = max((int(amounts.pop(name).value) for name in names), default=0)
        if not ((count := count or units) or told.devices):
            raise ValueError(f"{DRA_DRIVER_KEY}: the provider tells of no GPUs for {told.dra_driver[:80]!r}")
    return Description(
        amounts,
        told.labels,
        told.taints,
        {key: value for key, value in told.labels.items() if key in told.promised_labels},
        cards=count,
        dra_driver=told.dra_driver,
        devices=told.devices,
        model=told.model,
        counts_cards=bool(told.cards),
    )
