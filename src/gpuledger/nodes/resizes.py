"""A cloud's groups as they will be once it shows what it has been asked for.

A cloud has no version that a write could be conditional on, its answers may lag, and a call that timed out may still
take effect. So each resize is recorded before it is sent, and counts as done until the cloud shows it or time is up.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from gpuledger.cluster.cloud_groups import CloudGroup
from gpuledger.nodes.memory import Record, Resize


def as_asked(
    groups: Iterable[CloudGroup], record: Record, now: float, wait_seconds: float
) -> tuple[list[CloudGroup], dict[str, Resize]]:
    """Also returns the resizes that never showed. It drops from `record` what is settled."""
    resizes, deleted, found, lost = record.resizes, record.deleted, [], {}
    record.resizes, record.deleted = {}, {}
    for group in groups:
        name, size = group.metadata.name, group.spec.size
        if (resize := resizes.get(name)) and not resize.is_shown_by(size):
            if now < resize.at + wait_seconds:
                record.resizes[name], size = resize, resize.after
            else:
                lost[name] = resize
        # A size that has been lowered shows the deletion too, where a provider lists an instance until it has gone.
        instances, is_lowered = [], sum(not each.deleting for each in group.status.instances) > group.spec.size
        for instance in group.status.instances:
            if (at := deleted.get(instance.key)) is not None and is_lowered and now >= at + wait_seconds / 2:
                at = now
            if at is not None and now < at + wait_seconds:
                record.deleted[instance.key] = at
            is_deleted = instance.key in record.deleted
            instances.append(replace(instance, deleting=True) if is_deleted else instance)
        status = replace(group.status, instances=tuple(instances))
        found.append(replace(group, spec=replace(group.spec, size=size), status=status))
    return found, lost
